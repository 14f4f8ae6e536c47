// RUN: kopt %s -p 'interchange-axes{order=1,0}' --split-input-file --verify-diagnostics | filecheck %s
// RUN: kopt %s -p 'interchange-axes{order=1,0 lane_axis=1}' --split-input-file --verify-diagnostics | filecheck %s --check-prefix=OUTER
// RUN: not kopt %s -p 'interchange-axes{order=0,1}' --split-input-file | filecheck %s --check-prefix=SAME
// RUN: kopt %s -p interchange-axes --split-input-file | filecheck %s --check-prefix=OFF
// RUN: not kopt %s -p 'interchange-axes{order=1,1}' --split-input-file 2>&1 | filecheck %s --check-prefix=BAD
// RUN: not kopt %s -p 'interchange-axes{order=1,0 lane_axis=2}' --split-input-file 2>&1 | filecheck %s --check-prefix=BAD

// OFF-NOT: {{order|vector_axis}} =
// BAD:     the order must have each axis of the launch once, the lanes' among them
// BAD-NEXT: @transpose

// Only attributes change. The lanes lie along the innermost loop unless they are told otherwise.
// CHECK-LABEL: @transpose
// CHECK-SAME:  order = [1 : i64, 0 : i64], vector_axis = 0
// CHECK-NEXT:  %i = kernel.thread_id {axis = 0
// CHECK-NEXT:  %j = kernel.thread_id {axis = 1
// CHECK-NEXT:  kernel.store %y[%j, %i], %v
// OUTER-LABEL: @transpose
// OUTER-SAME:  order = [1 : i64, 0 : i64], vector_axis = 1
kernel.func @transpose(%y: !kernel.array<f32[?, ?], [?, 4]>, %v: f32) attributes {rank = 2} {
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.thread_id {axis = 1} : i32
  kernel.store %y[%j, %i], %v
  kernel.yield
}

// -----

// SAME-LABEL: @colored
// SAME-SAME:  order = [0 : i64, 1 : i64], vector_axis = 1
kernel.func @colored(%y: !kernel.array<f32[?], [4]>, %v: f32) attributes {rank = 2} {
  %i = kernel.thread_id {axis = 0} : i32
  // expected-error @below {{two-colouring needs the first axis as the outermost loop}}
  kernel.accumulate %y[%i], %v {plan = #kernel.plan<colored>}
  kernel.yield
}

// -----

// expected-error @below {{the order must have each axis of the launch once}}
kernel.func @three_axes() attributes {rank = 3} {
  kernel.yield
}

// -----

// expected-error @below {{it would change the order of a sequential kernel's threads}}
kernel.func @in_order() attributes {rank = 2, sequential} {
  kernel.yield
}
