// RUN: kopt %s -p speculate-guards --split-input-file --verify-diagnostics | filecheck %s

!floats = !kernel.array<f32[?], [4]>

// The loop runs without its guard, and again with it if the sum is NaN.
// CHECK-LABEL: @sum
// CHECK-NEXT:  %[[QUICK:.*]] = kernel.loop
// CHECK-NEXT:    %[[V:.*]] = kernel.load
// CHECK-NEXT:    kernel.fma %d, %[[V]],
// CHECK:       %[[NAN:.*]] = kernel.ne %[[QUICK]], %[[QUICK]]
// CHECK-NEXT:  %[[FAILED:.*]] = kernel.unlikely %[[NAN]]
// CHECK-NEXT:  %[[SUM:.*]] = kernel.if %[[FAILED]]
// CHECK-NEXT:    %[[SAFE:.*]] = kernel.loop
// CHECK:           kernel.guard
// CHECK:         kernel.yield %[[SAFE]]
// CHECK-NEXT:  } else {
// CHECK-NEXT:    kernel.yield %[[QUICK]]
// CHECK:       kernel.print %[[SUM]]
kernel.func @sum(%x: !floats, %n: i32, %d: f32, %go: i1) {
  %sum = kernel.loop %j < %n (%s = %d) {
    %v = kernel.load %x[%j] : f32
    %g = kernel.guard %d, %v : f32
    %more = kernel.fma %d, %g, %s : f32
    kernel.yield %go, %more
  }
  kernel.print %sum {message = "{}"}
  kernel.yield
}

// Only the guard whose NaN would reach the result is dropped.
// CHECK-LABEL: @one_of_two
// CHECK:       %[[V:.*]] = kernel.load
// CHECK-NEXT:  kernel.guard %e, %[[V]]
// CHECK:       kernel.fma %d, %[[V]],
// CHECK:       kernel.unlikely
kernel.func @one_of_two(%x: !floats, %n: i32, %d: f32, %go: i1, %e: f32) {
  %sum = kernel.loop %j < %n (%s = %d) {
    %v = kernel.load %x[%j] : f32
    %g = kernel.guard %d, %v : f32
    %h = kernel.guard %e, %v : f32
    %p = kernel.mul %e, %h : f32
    %on = kernel.lt %p, %d : i1
    %more = kernel.fma %d, %g, %s : f32
    kernel.yield %on, %more
  }
  kernel.print %sum {message = "{}"}
  kernel.yield
}

// A NaN would take the other branch and leave no trace.
// CHECK-LABEL: @compared
// CHECK-NOT:   kernel.unlikely
kernel.func @compared(%x: !floats, %n: i32, %d: f32, %go: i1) {
  %sum = kernel.loop %j < %n (%s = %d) {
    %v = kernel.load %x[%j] : f32
    %g = kernel.guard %d, %v : f32
    %p = kernel.mul %d, %g : f32
    %less = kernel.lt %p, %s : i1
    %more = kernel.select %less, %p, %s : f32
    kernel.yield %go, %more
  }
  kernel.print %sum {message = "{}"}
  kernel.yield
}

// A second run would repeat the loop's effects.
// CHECK-LABEL: @stores
// CHECK-NOT:   kernel.unlikely
kernel.func @stores(%x: !floats, %n: i32, %d: f32, %go: i1) {
  %sum = kernel.loop %j < %n (%s = %d) {
    %v = kernel.load %x[%j] : f32
    %g = kernel.guard %d, %v : f32
    %more = kernel.fma %d, %g, %s : f32
    kernel.store %x[%j], %d
    kernel.yield %go, %more
  }
  kernel.print %sum {message = "{}"}
  kernel.yield
}

// The guard is too small a part of the work.
// CHECK-LABEL: @costly
// CHECK-NOT:   kernel.unlikely
kernel.func @costly(%x: !floats, %n: i32, %d: f32, %go: i1) {
  %sum = kernel.loop %j < %n (%s = %d) {
    %v = kernel.load %x[%j] : f32
    %g = kernel.guard %d, %v : f32
    %w = kernel.pow %v, %v : f32
    %t = kernel.add %s, %w : f32
    %more = kernel.fma %d, %g, %t : f32
    kernel.yield %go, %more
  }
  kernel.print %sum {message = "{}"}
  kernel.yield
}

// A sum of four products is tested before it is added, once.
// CHECK-LABEL:   @long_sum
// CHECK-NOT:     kernel.guard
// CHECK:         %[[QUICK:.*]] = kernel.fma %e,
// CHECK-NEXT:    kernel.ne %[[QUICK]], %[[QUICK]]
// CHECK:         %[[SUM:.*]] = kernel.if
// CHECK-COUNT-4:   kernel.guard
// CHECK:         } else {
// CHECK-NEXT:      kernel.yield %[[QUICK]]
// CHECK-NEXT:    }
// CHECK-NEXT:    kernel.accumulate %y[%j], %[[SUM]]
// CHECK-NEXT:    kernel.yield %go
kernel.func @long_sum(%x: !floats, %y: !floats, %n: i32, %go: i1, %a: f32, %b: f32, %c: f32, %e: f32) {
  kernel.loop %j < %n {
    %v = kernel.load %x[%j] : f32
    %g0 = kernel.guard %a, %v : f32
    %s0 = kernel.mul %a, %g0 : f32
    %g1 = kernel.guard %b, %v : f32
    %s1 = kernel.fma %b, %g1, %s0 : f32
    %g2 = kernel.guard %c, %v : f32
    %s2 = kernel.fma %c, %g2, %s1 : f32
    %g3 = kernel.guard %e, %v : f32
    %s3 = kernel.fma %e, %g3, %s2 : f32
    kernel.accumulate %y[%j], %s3
    kernel.yield %go
  }
  kernel.yield
}

// CHECK-LABEL: @short_sum
// CHECK-NOT:   kernel.unlikely
kernel.func @short_sum(%x: !floats, %y: !floats, %n: i32, %go: i1, %a: f32, %b: f32, %c: f32) {
  kernel.loop %j < %n {
    %v = kernel.load %x[%j] : f32
    %g0 = kernel.guard %a, %v : f32
    %s0 = kernel.mul %a, %g0 : f32
    %g1 = kernel.guard %b, %v : f32
    %s1 = kernel.fma %b, %g1, %s0 : f32
    %g2 = kernel.guard %c, %v : f32
    %s2 = kernel.fma %c, %g2, %s1 : f32
    kernel.accumulate %y[%j], %s2
    kernel.yield %go
  }
  kernel.yield
}

// -----

// expected-error @below {{speculate-guards: it takes a function at stage thread}}
kernel.func @lowered() attributes {stage = #kernel.stage<addressed>} {
  kernel.yield
}
