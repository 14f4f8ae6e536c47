// RUN: kopt %s -p 'add-batch-axis{arrays=1,2 packed=2}' --split-input-file --verify-diagnostics | filecheck %s

// CHECK-LABEL: @weigh
// CHECK-SAME:  %w: !kernel.array<f32[?], [4]>, %y: !kernel.array<f32[?, ?], [?, 4]>, %total: !kernel.array<f32[?], [4]>
// CHECK-SAME:  rank = 2
// CHECK-SAME:  batch_axes = [0
// CHECK-NEXT:  %slice = kernel.thread_id {axis = 0 : i64}
// CHECK-NEXT:  %[[I:.*]] = kernel.thread_id {axis = 1 : i64}
// CHECK-NEXT:  %[[N:.*]] = kernel.launch_dim {axis = 1 : i64}
// CHECK-NEXT:  %[[M:.*]] = kernel.dim %y {axis = 1 : i64}
// CHECK:       %[[V:.*]] = kernel.load %w[%[[I]]]
// CHECK-NEXT:  kernel.store %y[%slice, %{{.*}}], %[[V]]
// CHECK-NEXT:  kernel.accumulate %total[%slice], %[[V]]
kernel.func @weigh(%w: !kernel.array<f32[?], [4]>, %y: !kernel.array<f32[?], [4]>, %total: !kernel.array<f32[], []>) {
  %i = kernel.thread_id {axis = 0} : i32
  %n = kernel.launch_dim {axis = 0} : i32
  %m = kernel.dim %y {axis = 0} : i32
  %last = kernel.min %n, %m : i32
  %j = kernel.sub %last, %i : i32
  %v = kernel.load %w[%i] : f32
  kernel.store %y[%j], %v
  kernel.accumulate %total[], %v
  kernel.yield
}

// -----

// A rule reads the slice of its thread, and one that nothing calls is dropped.

// CHECK-LABEL: @with_rule
// CHECK:       rules
// CHECK-NEXT:  kernel.func @snap_jvp({{.*}}%slope: !kernel.array<f32[?], [4]>
// CHECK-NEXT:  %[[SLICE:.*]] = kernel.thread_id {axis = 0 : i64}
// CHECK-NEXT:  kernel.load %slope[%[[SLICE]]]
// CHECK-NOT:   @unused
kernel.func @with_rule(%x: !kernel.array<f32[], []>, %y: !kernel.array<f32[], []>, %s: !kernel.array<f32[], []>) {
  %v = kernel.load %x[] : f32
  %inner = kernel.custom_begin %v : f32
  %value = kernel.floor %inner : f32
  %r = kernel.custom %v, %value, %s {arity = 1, jvp = @snap_jvp} : f32
  kernel.store %y[], %r
  kernel.yield
} rules {
  kernel.func @snap_jvp(%a: f32, %b: f32, %slope: !kernel.array<f32[], []>, %da: f32) {
    %k = kernel.load %slope[] : f32
    %db = kernel.mul %k, %da : f32
    kernel.yield %db
  }
  kernel.func @unused(%c: f32) {
    kernel.yield %c
  }
}

// -----

kernel.func @shared(%x: !kernel.array<f32[], []>, %y: !kernel.array<f32[], []>, %z: !kernel.array<f32[], []>) {
  %v = kernel.load %y[] : f32
  // expected-error @below {{all slices would write `x`}}
  kernel.store %x[], %v
  kernel.yield
}

// -----

kernel.func @draws(%x: !kernel.array<f32[], []>, %y: !kernel.array<f32[], []>, %z: !kernel.array<f32[], []>) {
  // expected-error @below {{it takes a kernel whose draws have been expanded}}
  %v = kernel.random {kind = "uniform"} : f32
  kernel.store %y[], %v
  kernel.yield
}

// -----

// expected-error @below {{there is no array 1}}
kernel.func @short(%x: !kernel.array<f32[?], [4]>) {
  kernel.yield
}
