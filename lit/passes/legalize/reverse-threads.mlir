// RUN: kopt %s -p reverse-threads --split-input-file --verify-diagnostics | filecheck %s

// CHECK-LABEL: @mirrored
// CHECK-NOT:   descending
// CHECK:       %[[ROWS:.*]] = kernel.launch_dim {axis = 0 : i64}
// CHECK-NEXT:  %[[LAST:.*]] = kernel.sub %[[ROWS]],
// CHECK-NEXT:  %[[T:.*]] = kernel.thread_id {axis = 0 : i64}
// CHECK-NEXT:  %[[I:.*]] = kernel.sub %[[LAST]], %[[T]]
// CHECK:       %[[U:.*]] = kernel.thread_id {axis = 1 : i64}
// CHECK-NEXT:  %[[J:.*]] = kernel.sub %{{.*}}, %[[U]]
// CHECK-NEXT:  kernel.store %y[%[[I]]], %[[J]]
kernel.func @mirrored(%y: !kernel.array<i32[?], [4]>) attributes {rank = 2, sequential, descending} {
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.thread_id {axis = 1} : i32
  kernel.store %y[%i], %j
  kernel.yield
}

// CHECK-LABEL: @rising
// CHECK-NEXT:  %i = kernel.thread_id
// CHECK-NEXT:  kernel.store %y[%i], %i
kernel.func @rising(%y: !kernel.array<i32[?], [4]>) attributes {sequential} {
  %i = kernel.thread_id {axis = 0} : i32
  kernel.store %y[%i], %i
  kernel.yield
}

// -----

// expected-error @below {{only a sequential kernel is lockstep or descending}}
kernel.func @unordered() attributes {descending} {
  kernel.yield
}
