// RUN: kopt %s --split-input-file --verify-diagnostics

// Schedules, hints and guards that do not verify. passes/verify/verify-kernel.mlir has the other ops.

// expected-error @below {{the order must have each axis once}}
kernel.func @repeated_axis() attributes {rank = 2, order = [1, 1]} { kernel.yield }

// -----

// expected-error @below {{the order must have each axis once}}
kernel.func @missing_axis() attributes {rank = 3, order = [1, 2]} { kernel.yield }

// -----

// expected-error @below {{the order must have each axis once}}
kernel.func @lanes_beyond_the_rank() attributes {rank = 2, vector_axis = 2} { kernel.yield }

// -----

// expected-error @below {{a jam is an axis along which the lanes do not lie, and a factor}}
kernel.func @jam_along_the_lanes() attributes {rank = 2, jam = [1, 4]} { kernel.yield }

// -----

// expected-error @below {{a jam is an axis along which the lanes do not lie, and a factor}}
kernel.func @jam_beyond_the_rank() attributes {rank = 2, jam = [2, 4]} { kernel.yield }

// -----

// expected-error @below {{a jam is an axis along which the lanes do not lie, and a factor}}
kernel.func @jam_of_no_threads() attributes {rank = 2, jam = [0, 0]} { kernel.yield }

// -----

// expected-error @below {{a jam is an axis along which the lanes do not lie, and a factor}}
kernel.func @jam_without_a_factor() attributes {rank = 2, jam = [0]} { kernel.yield }

// -----

// expected-error @below {{a jam is an axis along which the lanes do not lie, and a factor}}
kernel.func @empty_jam() attributes {rank = 2, jam = []} { kernel.yield }

// -----

kernel.func @guard_of_integers(%n: i32) {
  // expected-error @below {{must be a float}}
  %g = kernel.guard %n, %n : i32
  kernel.yield
}

// -----

kernel.func @mixed_guard(%d: f32, %x: f64) {
  // expected-error @below {{(f32, f32), not (f32, f64)}}
  %g = kernel.guard %d, %x : f32
  kernel.yield
}

// -----

kernel.func @prefetch_without_rows(%x: !kernel.array<f32[?], [4]>, %i: i32) {
  // expected-error @below {{it takes the indices of a row}}
  kernel.prefetch %x[%i] {rows = 1, most = 64}
  kernel.yield
}

// -----

kernel.func @prefetch_of_everything(%x: !kernel.array<f32[?, ?], [?, 4]>) {
  // expected-error @below {{it takes the indices of a row}}
  kernel.prefetch %x[] {rows = 1, most = 64}
  kernel.yield
}

// -----

kernel.func @prefetch_at_a_float(%x: !kernel.array<f32[?, ?], [?, 4]>, %v: f32) {
  // expected-error @below {{an index must be}}
  kernel.prefetch %x[%v] {rows = 1, most = 64}
  kernel.yield
}

// -----

kernel.func @prefetch_of_a_scalar(%i: i32) {
  // expected-error @below {{the first operand must be an array}}
  kernel.prefetch %i[%i] {rows = 1, most = 64}
  kernel.yield
}

// -----

kernel.func @prefetch_on_a_gpu(%x: !kernel.array<f32[?, ?], [?, 4]>, %i: i32) attributes {stage = #kernel.stage<cuda_thread>} {
  // expected-error @below {{it is not legal at stage cuda_thread}}
  kernel.prefetch %x[%i] {rows = 1, most = 64}
  kernel.yield
}

// -----

kernel.func @line_with_a_value() {
  // expected-error @below {{unit}}
  %ahead = kernel.local {line = 8} : !kernel.local<f32, 8>
  kernel.yield
}
