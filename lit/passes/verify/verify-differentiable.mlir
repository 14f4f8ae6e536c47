// RUN: kopt %s -p verify-differentiable --split-input-file --verify-diagnostics | filecheck %s

!floats = !kernel.array<f32[?], [4]>
!ints = !kernel.array<i32[?], [4]>

// Bits that only choose an element, and a cast back that is detached, block nothing.
// CHECK-LABEL: @bits_off_the_path
kernel.func @bits_off_the_path(%x: !floats, %y: !floats, %i: i32) {
  %v = kernel.load %x[%i] : f32
  %bits = kernel.bit_cast %v : i32
  %hash = kernel.mul %bits, %bits : i32
  %w = kernel.load %x[%hash] : f32
  %noise = kernel.bit_cast %hash : f32
  %constant = kernel.detach %noise : f32
  %p = kernel.mul %w, %constant : f32
  kernel.store %y[%i], %p
  kernel.yield
}

// CHECK-LABEL: @output_not_seeded
kernel.func @output_not_seeded(%x: !floats, %y: !floats, %z: !floats, %i: i32) attributes {seeded = [2]} {
  %v = kernel.load %x[%i] : f32
  %old = kernel.atomic %x[%i], %v {kind = "add"} : f32
  kernel.store %y[%i], %old
  kernel.store %z[%i], %v
  kernel.yield
}

// CHECK-LABEL: @integer_atomic
kernel.func @integer_atomic(%x: !floats, %y: !floats, %n: !ints, %i: i32) {
  %slot = kernel.atomic %n[%i], %i {kind = "add"} : i32
  %v = kernel.load %x[%i] : f32
  kernel.store %y[%slot], %v
  kernel.yield
}

// -----

!floats = !kernel.array<f32[?], [4]>
kernel.func @shifted_bits(%x: !floats, %y: !floats, %i: i32) {
  %v = kernel.load %x[%i] : f32
  %bits = kernel.bit_cast %v : i32
  %shifted = kernel.shr %bits, %i : i32
  // expected-error-re @below {{cast from bits{{.*}}kg.detach{{.*}}defjvp}}
  %w = kernel.bit_cast %shifted : f32
  kernel.store %y[%i], %w
  kernel.yield
}

// -----

!floats = !kernel.array<f32[?], [4]>
!ints = !kernel.array<i32[?], [4]>
kernel.func @bits_through_memory(%x: !floats, %y: !floats, %n: !ints, %i: i32, %j: i32) {
  %v = kernel.load %x[%i] : f32
  %bits = kernel.bit_cast %v : i32
  kernel.store %n[%i], %bits
  %again = kernel.load %n[%j] : i32
  // expected-error @below {{cast from bits}}
  %w = kernel.bit_cast %again : f32
  kernel.store %y[%i], %w
  kernel.yield
}

// -----

!floats = !kernel.array<f32[?], [4]>
kernel.func @old_value(%x: !floats, %sum: !floats, %y: !floats, %i: i32) attributes {active = [0]} {
  %v = kernel.load %x[%i] : f32
  // expected-error @below {{the old value of a float atomic}}
  %old = kernel.atomic %sum[%i], %v {kind = "add"} : f32
  kernel.store %y[%i], %old
  kernel.yield
}

// -----

!floats = !kernel.array<f32[?], [4]>
kernel.func @maximum_and_sum(%x: !floats, %y: !floats, %i: i32, %j: i32) {
  %v = kernel.load %x[%i] : f32
  // expected-error @below {{atomic_max, but the launch may also store or add to the same element}}
  %old = kernel.atomic %y[%i], %v {kind = "max"} : f32
  kernel.accumulate %y[%j], %v
  kernel.yield
}

// -----

// expected-error @below {{verify-differentiable: it takes a function at stage thread}}
kernel.func @lowered(%address: i64, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  machine.store %address, %v
  kernel.yield
}
