// RUN: kopt %s -p 'fold-last-axis{narrow=true},vectorize{lanes=4}' --split-input-file --verify-diagnostics | filecheck %s
// RUN: kopt %s -p fold-last-axis --split-input-file | filecheck %s --check-prefix=BROAD

// BROAD-NOT: folded

// The lanes lie along the first axis, and so share the weight of a channel.
// CHECK-LABEL: @channels
// CHECK-SAME:  folded
// CHECK:       kernel.thread_id {axis = 0
// CHECK:       %[[N:.*]] = kernel.launch_dim {axis = 1
// CHECK:       kernel.loop %[[C:.*]] < %[[N]] {
// CHECK:         %[[AT:.*]] = kernel.address %w[%[[C]]] : i64
// CHECK-NEXT:    machine.load %[[AT]] : f32
// CHECK:         simd.store
kernel.func @channels(%w: !kernel.array<f32[?], [4]>, %y: !kernel.array<f32[?, ?], [?, 4]>) attributes {rank = 2, stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  %c = kernel.thread_id {axis = 1} : i32
  %from = kernel.address %w[%c] : i64
  %v = machine.load %from : f32
  %to = kernel.address %y[%i, %c] : i64
  machine.store %to, %v
  kernel.yield
}

// -----

// expected-error @below {{it takes the program of one thread, in a launch of two or more axes}}
kernel.func @line() attributes {stage = #kernel.stage<addressed>} {
  kernel.yield
}
