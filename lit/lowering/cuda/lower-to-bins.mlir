// RUN: kopt %s -p plan-accumulation,lower-to-bins --split-input-file --verify-diagnostics | kopt --split-input-file | filecheck %s

// A scattered sum finds its bins by arithmetic or in a hash table. Integers need none.
// CHECK-LABEL: @scatter
// CHECK-NOT:   sequential
// CHECK-NOT:   match.any
// CHECK:       kernel.scratch %y
// CHECK:       callee = "kerngrad_find_bins"
// CHECK:       callee = "kerngrad_add_digits"
// CHECK:       machine.atomic %{{.*}} {kind = "add"} : i32
kernel.func @scatter(%index: !kernel.array<i32[?], [4]>, %y: !kernel.array<f32[?], [4]>, %n: !kernel.array<i32[?], [4]>, %v: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.load %index[%i] : i32
  kernel.accumulate %y[%j], %v
  kernel.accumulate %n[%j], %i
  kernel.yield
}

// -----

// Lanes that add to one element sum their digits first.
// CHECK-LABEL: @shared_element
// CHECK:       llvm.nvvm.match.any
// CHECK:       callee = "kerngrad_add_digits"
kernel.func @shared_element(%y: !kernel.array<f64[?], [8]>, %n: i32, %v: f64) {
  kernel.loop %j < %n {
    kernel.accumulate %y[%j], %v
    %true = kernel.constant 1 : i1
    kernel.yield %true
  }
  kernel.yield
}

// -----

// CHECK-LABEL: @reduction
// CHECK:       kernel.scratch %loss
// CHECK:       machine.sum %{{.*}}, %v {binned}
kernel.func @reduction(%loss: !kernel.array<f32[], []>, %v: f32) {
  kernel.accumulate %loss[], %v
  kernel.yield
}

// -----

// A sum that the kernel may read cannot wait for the end of the launch.
// CHECK-LABEL: @observed
// CHECK-SAME:  sequential
// CHECK:       machine.atomic
kernel.func @observed(%index: !kernel.array<i32[?], [4]>, %y: !kernel.array<f32[?], [4]>) {
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.load %index[%i] : i32
  %v = kernel.load %y[%i] : f32
  kernel.accumulate %y[%j], %v
  kernel.yield
}

// -----

// expected-error @below {{it takes a function at stage}}
kernel.func @lowered() attributes {stage = #kernel.stage<addressed>} {
  kernel.yield
}
