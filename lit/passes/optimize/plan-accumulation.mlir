// RUN: kopt %s -p plan-accumulation --split-input-file --verify-diagnostics | filecheck %s

!floats = !kernel.array<f32[?], [4]>
!ints = !kernel.array<i32[?], [4]>

// CHECK-LABEL: @own_element
// CHECK:       %[[OLD:.*]] = kernel.load %x[%j, %i]
// CHECK-NEXT:  %[[NEW:.*]] = kernel.add %[[OLD]], %v
// CHECK-NEXT:  kernel.store %x[%j, %i], %[[NEW]]
kernel.func @own_element(%x: !kernel.array<f32[?, ?], [?, 4]>, %v: f32) attributes {rank = 2} {
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.thread_id {axis = 1} : i32
  kernel.accumulate %x[%j, %i], %v
  kernel.yield
}

// The terms are summed by blocks, and reach the element after the loop, if there were any.
// CHECK-LABEL: @promoted
// CHECK:       kernel.loop
// CHECK-NOT:     kernel.load
// CHECK:         %[[ENDS:.*]] = kernel.eq
// CHECK-NEXT:    kernel.if %[[ENDS]]
// CHECK:       %[[SOME:.*]] = kernel.ne %[[SUM:[0-9]+]],
// CHECK-NEXT:  kernel.if %[[SOME]]
// CHECK:         %[[OLD:.*]] = kernel.load %x
// CHECK-NEXT:    kernel.add %[[OLD]], %[[SUM]]
kernel.func @promoted(%x: !floats, %n: i32, %v: f32) {
  %go = kernel.constant 1 : i1
  kernel.loop %k < %n {
    %i = kernel.thread_id {axis = 0} : i32
    kernel.accumulate %x[%i], %v
    kernel.yield %go
  }
  kernel.yield
}

// The loop looks at the element, so each addition is made at once, and leaves a compensation term for the next.
// CHECK-LABEL: @compensated
// CHECK:       %[[RESIDUAL:.*]] = kernel.local
// CHECK:       kernel.loop
// CHECK:         kernel.get %[[RESIDUAL]]
// CHECK:         kernel.set %[[RESIDUAL]]
// CHECK-NEXT:    kernel.store %x[%i]
// CHECK-NEXT:    %seen = kernel.load %x[%i]
kernel.func @compensated(%x: !floats, %n: i32, %v: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  kernel.loop %k < %n {
    kernel.accumulate %x[%i], %v
    %seen = kernel.load %x[%i] : f32
    %go = kernel.lt %seen, %v : i1
    kernel.yield %go
  }
  kernel.yield
}

// One loop reaches each element once. The other comes back to them, and only a launch can tell how often.
// CHECK-LABEL: @revisited
// CHECK:       kernel.store %x[%i, %k]
// CHECK:       kernel.accumulate %y[%i, %j], %v {plan = #kernel.plan<maybe_privatized>}
kernel.func @revisited(%x: !kernel.array<f32[?, ?], [?, 4]>, %y: !kernel.array<f32[?, ?], [?, 4]>, %n: i32, %v: f32) {
  %go = kernel.constant 1 : i1
  %seven = kernel.constant 7 : i32
  %i = kernel.thread_id {axis = 0} : i32
  kernel.loop %k < %n {
    kernel.accumulate %x[%i, %k], %v
    %j = kernel.and %k, %seven : i32
    kernel.accumulate %y[%i, %j], %v
    kernel.yield %go
  }
  kernel.yield
}

// CHECK-LABEL: @plans
kernel.func @plans(%loss: !kernel.array<f32[], []>, %x: !floats, %n: !ints, %index: !ints, %k: i32, %v: f32) {
  %j = kernel.load %index[%k] : i32
  %half = kernel.floordiv %k, %k : i32
  // CHECK: %loss[], %v {plan = #kernel.plan<reduction>}
  kernel.accumulate %loss[], %v
  // CHECK-NEXT: %x[%k], %v {plan = #kernel.plan<reduction>}
  kernel.accumulate %x[%k], %v
  // CHECK-NEXT: %x[%j], %v {plan = #kernel.plan<maybe_privatized>}
  kernel.accumulate %x[%j], %v
  // A division cannot be moved out of the thread's program.
  // CHECK-NEXT: %x[%half], %v {plan = #kernel.plan<maybe_privatized>}
  kernel.accumulate %x[%half], %v
  // CHECK-NEXT: %n[%j], %k {plan = #kernel.plan<atomic>}
  kernel.accumulate %n[%j], %k
  kernel.yield
}

// CHECK-LABEL: @neighbours
// CHECK:       %x[%i], %v {plan = #kernel.plan<maybe_privatized>}
// CHECK-NEXT:  %x[%next], %v {plan = #kernel.plan<maybe_privatized>}
kernel.func @neighbours(%x: !floats, %v: f32) {
  %one = kernel.constant 1 : i32
  %i = kernel.thread_id {axis = 0} : i32
  %next = kernel.add %i, %one : i32
  kernel.accumulate %x[%i], %v
  kernel.accumulate %x[%next], %v
  kernel.yield
}

// CHECK-LABEL: @broadcast
// CHECK:       {plan = #kernel.plan<maybe_privatized>}
kernel.func @broadcast(%x: !kernel.array<f32[?], [?], overlapping>, %v: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  kernel.accumulate %x[%i], %v
  kernel.yield
}

// The load must see the sum, so that cannot wait for the end of the launch.
// CHECK-LABEL: @read_back
// CHECK-NEXT:  {plan = #kernel.plan<atomic>}
kernel.func @read_back(%x: !floats, %view: !floats, %k: i32, %v: f32) attributes {aliases = [0, 0]} {
  kernel.accumulate %x[%k], %v
  %seen = kernel.load %view[%k] : f32
  kernel.yield
}

// CHECK-LABEL: @reads_another_element
// CHECK:       {plan = #kernel.plan<reduction>}
kernel.func @reads_another_element(%x: !floats) {
  %zero = kernel.constant 0 : i32
  %one = kernel.constant 1 : i32
  %v = kernel.load %x[%one] : f32
  kernel.accumulate %x[%zero], %v
  kernel.yield
}

// -----

// expected-error @below {{plan-accumulation: it takes a function at stage thread}}
kernel.func @lowered(%address: i64, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  machine.store %address, %v
  kernel.yield
}
