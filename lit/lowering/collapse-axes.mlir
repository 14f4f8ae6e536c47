// RUN: kopt %s -p collapse-axes --split-input-file --verify-diagnostics | filecheck %s

// CHECK-LABEL: @six
// CHECK-SAME:  %[[E0:[a-z0-9_]+]]: i32, %[[E1:[a-z0-9_]+]]: i32, %[[E2:[a-z0-9_]+]]: i32) attributes {rank = 4 : i64}
// CHECK-NEXT:  %[[T:.*]] = kernel.thread_id {axis = 0 : i64}
// CHECK-NEXT:  %[[ROW:.*]] = kernel.floordiv %[[T]], %[[E2]]
// CHECK-NEXT:  %[[A:.*]] = kernel.floordiv %[[ROW]], %[[E1]]
// CHECK-NEXT:  %[[B:.*]] = kernel.mod %[[ROW]], %[[E1]]
// CHECK-NEXT:  %[[C:.*]] = kernel.mod %[[T]], %[[E2]]
// CHECK-NEXT:  %[[D:.*]] = kernel.thread_id {axis = 1 : i64}
// CHECK-NEXT:  %[[N:.*]] = kernel.launch_dim {axis = 3 : i64}
// CHECK-NEXT:  kernel.print %[[A]], %[[B]], %[[C]], %[[D]], %[[E0]], %[[N]]
kernel.func @six() attributes {rank = 6, batch_axes = [0, 1]} {
  %a = kernel.thread_id {axis = 0} : i32
  %b = kernel.thread_id {axis = 1} : i32
  %c = kernel.thread_id {axis = 2} : i32
  %d = kernel.thread_id {axis = 3} : i32
  %m = kernel.launch_dim {axis = 0} : i32
  %n = kernel.launch_dim {axis = 5} : i32
  kernel.print %a, %b, %c, %d, %m, %n {message = "{} {} {} {} {} {}"}
  kernel.yield
}

// -----

// CHECK-LABEL: @four()
// CHECK-NEXT:  kernel.thread_id {axis = 3 : i64}
kernel.func @four() attributes {rank = 4} {
  %a = kernel.thread_id {axis = 3} : i32
  kernel.yield
}

// -----

// expected-error @below {{it takes a function at stage thread}}
kernel.func @late() attributes {stage = #kernel.stage<addressed>} {
  kernel.yield
}
