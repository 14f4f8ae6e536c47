// RUN: kopt %s -p print-footprints --split-input-file --verify-diagnostics | filecheck %s

// CHECK-LABEL: @step
kernel.func @step(%x: !kernel.array<f32[?, ?], [?, 4]>, %at: !kernel.array<i32[?], [4]>, %t: i32) {
  %i = kernel.thread_id {axis = 0} : i32
  %one = kernel.constant 1 : i32
  %n = kernel.dim %x {axis = 1} : i32
  %next = kernel.add %t, %one : i32
  // CHECK: kernel.load %at[%i] {at = "thread0", certain = "yes"}
  %j = kernel.load %at[%i] : i32
  // CHECK: {at = "argument0, unknown", certain = "no"}
  %v = kernel.load %x[%t, %j] : f32
  %go = kernel.constant 1 : i1
  kernel.loop %k < %n {
    // CHECK: {at = "add(argument0, 1), counter(extent0_1)", certain = "yes"}
    kernel.store %x[%next, %k], %v
    kernel.yield %go
  }
  // Where it lies is known, but not whether it happens.
  %small = kernel.lt %j, %one : i1
  kernel.if %small {
    // CHECK: {at = "argument0, thread0", certain = "no"}
    kernel.accumulate %x[%t, %i], %v
    kernel.yield
  }
  kernel.yield
}

// -----

// expected-error @below {{it takes a function at stage thread, not simd}}
kernel.func @lowered() attributes {lanes = 4, stage = #kernel.stage<simd>} {
  kernel.yield
}
