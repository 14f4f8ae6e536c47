// RUN: kopt %s -p unroll --split-input-file --verify-diagnostics | filecheck %s

!floats = !kernel.array<f32[?], [4]>

// CHECK-LABEL: @nested
// CHECK-NOT:   kernel.loop
// CHECK:       %[[FIRST:.*]] = kernel.mul %v, %v
// CHECK-NEXT:  kernel.accumulate %y[%{{.*}}], %[[FIRST]]
// CHECK-NEXT:  %[[SECOND:.*]] = kernel.mul %[[FIRST]], %v
// CHECK-NEXT:  kernel.accumulate %y[%{{.*}}], %[[SECOND]]
// CHECK-COUNT-2: kernel.accumulate
// CHECK-NEXT:  kernel.yield
kernel.func @nested(%y: !floats, %v: f32) {
  %two = kernel.constant 2 : i32
  %go = kernel.constant 1 : i1
  kernel.loop %a < %two {
    %last = kernel.loop %b < %two (%p = %v) {
      %j = kernel.add %a, %b : i32
      %next = kernel.mul %p, %v : f32
      kernel.accumulate %y[%j], %next
      kernel.yield %go, %next
    }
    kernel.yield %go
  }
  kernel.yield
}

// One is long, one has no constant count, one may stop early, and one has no use for its counter.
// CHECK-LABEL: @kept
// CHECK-COUNT-4: kernel.loop
kernel.func @kept(%y: !floats, %v: f32, %n: i32, %maybe: i1) {
  %two = kernel.constant 2 : i32
  %many = kernel.constant 100 : i32
  %go = kernel.constant 1 : i1
  kernel.loop %a < %many {
    kernel.accumulate %y[%a], %v
    kernel.yield %go
  }
  kernel.loop %b < %n {
    kernel.accumulate %y[%b], %v
    kernel.yield %go
  }
  kernel.loop %c < %two {
    kernel.accumulate %y[%c], %v
    kernel.yield %maybe
  }
  kernel.loop %d < %two {
    kernel.accumulate %y[%n], %v
    kernel.yield %go
  }
  kernel.yield
}

// Each copy of the inner loop would need checkpoints of its own.
// CHECK-LABEL: @around_a_loop
// CHECK:       kernel.loop
// CHECK-NEXT:    kernel.loop %{{.*}} < %n
kernel.func @around_a_loop(%y: !floats, %v: f32, %n: i32) {
  %two = kernel.constant 2 : i32
  %go = kernel.constant 1 : i1
  kernel.loop %a < %two {
    kernel.loop %b < %n {
      kernel.accumulate %y[%a], %v
      kernel.yield %go
    }
    kernel.yield %go
  }
  kernel.yield
}

// -----

// expected-error @below {{unroll: it takes a function at stage thread}}
kernel.func @lowered(%address: i64, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  machine.store %address, %v
  kernel.yield
}
