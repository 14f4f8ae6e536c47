// RUN: kopt %s -p split-interiors --split-input-file --verify-diagnostics | filecheck %s

// A trip that passes all four tests runs with no branch. The loop is still seen to run to its end.
// CHECK-LABEL:   @stencil
// CHECK:         kernel.loop %[[U:.*]] < %count (
// CHECK-NEXT:      %[[A:.*]] = kernel.in_range %[[U]], %n0
// CHECK-NEXT:      %[[B:.*]] = kernel.in_range %[[U]], %n1
// CHECK-NEXT:      %[[AB:.*]] = kernel.and %[[A]], %[[B]]
// CHECK-NEXT:      %[[C:.*]] = kernel.in_range %[[U]], %n2
// CHECK-NEXT:      %[[ABC:.*]] = kernel.and %[[AB]], %[[C]]
// CHECK-NEXT:      %[[D:.*]] = kernel.in_range %[[U]], %n3
// CHECK-NEXT:      %[[ALL:.*]] = kernel.and %[[ABC]], %[[D]]
// CHECK-NEXT:      %[[BORDER:.*]] = kernel.not %[[ALL]]
// CHECK-NEXT:      %[[COLD:.*]] = kernel.unlikely %[[BORDER]]
// CHECK-NEXT:      kernel.if %[[COLD]]
// CHECK-COUNT-4:     kernel.if
// CHECK:             } else {
// CHECK:           } else {
// CHECK-NOT:         kernel.if
// CHECK:           kernel.yield %true,
// CHECK-NOT:       kernel.if
kernel.func @stencil(%at: i64, %count: i32, %n0: i32, %n1: i32, %n2: i32, %n3: i32, %start: f32) attributes {stage = #kernel.stage<simd>} {
  %true = kernel.constant 1 : i1
  %sum = kernel.loop %u < %count (%s0 = %start) {
    %in0 = kernel.in_range %u, %n0 : i1
    %s1 = kernel.if %in0 : f32 {
      %v0 = machine.load %at : f32
      kernel.yield %v0
    } else {
      kernel.yield %s0
    }
    %in1 = kernel.in_range %u, %n1 : i1
    %s2 = kernel.if %in1 : f32 {
      %v1 = machine.load %at : f32
      kernel.yield %v1
    } else {
      kernel.yield %s1
    }
    %in2 = kernel.in_range %u, %n2 : i1
    %s3 = kernel.if %in2 : f32 {
      %v2 = machine.load %at : f32
      kernel.yield %v2
    } else {
      kernel.yield %s2
    }
    %in3 = kernel.in_range %u, %n3 : i1
    %s4 = kernel.if %in3 : f32 {
      %v3 = machine.load %at : f32
      kernel.yield %v3
    } else {
      kernel.yield %s3
    }
    kernel.yield %true, %s4
  }
  machine.store %at, %sum
  kernel.yield
}

// Three tests are too few. Each function below has those, and a fourth that does not count.
// CHECK-LABEL: @three_tests
// CHECK-NOT:   kernel.unlikely
kernel.func @three_tests(%at: i64, %count: i32, %n0: i32, %n1: i32, %n2: i32, %n3: i32, %start: f32) attributes {stage = #kernel.stage<simd>} {
  %true = kernel.constant 1 : i1
  %sum = kernel.loop %u < %count (%s0 = %start) {
    %in0 = kernel.in_range %u, %n0 : i1
    %s1 = kernel.if %in0 : f32 {
      %v0 = machine.load %at : f32
      kernel.yield %v0
    } else {
      kernel.yield %s0
    }
    %in1 = kernel.in_range %u, %n1 : i1
    %s2 = kernel.if %in1 : f32 {
      %v1 = machine.load %at : f32
      kernel.yield %v1
    } else {
      kernel.yield %s1
    }
    %in2 = kernel.in_range %u, %n2 : i1
    %s3 = kernel.if %in2 : f32 {
      %v2 = machine.load %at : f32
      kernel.yield %v2
    } else {
      kernel.yield %s2
    }
    kernel.yield %true, %s3
  }
  machine.store %at, %sum
  kernel.yield
}

// A load cannot rise to the start of the trip.
// CHECK-LABEL: @loaded
// CHECK-NOT:   kernel.unlikely
kernel.func @loaded(%at: i64, %count: i32, %n0: i32, %n1: i32, %n2: i32, %n3: i32, %start: f32) attributes {stage = #kernel.stage<simd>} {
  %true = kernel.constant 1 : i1
  %sum = kernel.loop %u < %count (%s0 = %start) {
    %m = machine.load %at : i32
    %in0 = kernel.in_range %u, %n0 : i1
    %s1 = kernel.if %in0 : f32 {
      %v0 = machine.load %at : f32
      kernel.yield %v0
    } else {
      kernel.yield %s0
    }
    %in1 = kernel.in_range %u, %n1 : i1
    %s2 = kernel.if %in1 : f32 {
      %v1 = machine.load %at : f32
      kernel.yield %v1
    } else {
      kernel.yield %s1
    }
    %in2 = kernel.in_range %u, %n2 : i1
    %s3 = kernel.if %in2 : f32 {
      %v2 = machine.load %at : f32
      kernel.yield %v2
    } else {
      kernel.yield %s2
    }
    %in3 = kernel.in_range %u, %m : i1
    %s4 = kernel.if %in3 : f32 {
      %v3 = machine.load %at : f32
      kernel.yield %v3
    } else {
      kernel.yield %s3
    }
    kernel.yield %true, %s4
  }
  machine.store %at, %sum
  kernel.yield
}

// An equality seldom holds.
// CHECK-LABEL: @equality
// CHECK-NOT:   kernel.unlikely
kernel.func @equality(%at: i64, %count: i32, %n0: i32, %n1: i32, %n2: i32, %n3: i32, %start: f32) attributes {stage = #kernel.stage<simd>} {
  %true = kernel.constant 1 : i1
  %sum = kernel.loop %u < %count (%s0 = %start) {
    %in0 = kernel.in_range %u, %n0 : i1
    %s1 = kernel.if %in0 : f32 {
      %v0 = machine.load %at : f32
      kernel.yield %v0
    } else {
      kernel.yield %s0
    }
    %in1 = kernel.in_range %u, %n1 : i1
    %s2 = kernel.if %in1 : f32 {
      %v1 = machine.load %at : f32
      kernel.yield %v1
    } else {
      kernel.yield %s1
    }
    %in2 = kernel.in_range %u, %n2 : i1
    %s3 = kernel.if %in2 : f32 {
      %v2 = machine.load %at : f32
      kernel.yield %v2
    } else {
      kernel.yield %s2
    }
    %in3 = kernel.eq %u, %n3 : i1
    %s4 = kernel.if %in3 : f32 {
      %v3 = machine.load %at : f32
      kernel.yield %v3
    } else {
      kernel.yield %s3
    }
    kernel.yield %true, %s4
  }
  machine.store %at, %sum
  kernel.yield
}

// A test of a carried value says nothing of borders.
// CHECK-LABEL: @carried
// CHECK-NOT:   kernel.unlikely
kernel.func @carried(%at: i64, %count: i32, %n0: i32, %n1: i32, %n2: i32, %n3: i32, %start: f32) attributes {stage = #kernel.stage<simd>} {
  %true = kernel.constant 1 : i1
  %sum = kernel.loop %u < %count (%s0 = %start) {
    %in0 = kernel.in_range %u, %n0 : i1
    %s1 = kernel.if %in0 : f32 {
      %v0 = machine.load %at : f32
      kernel.yield %v0
    } else {
      kernel.yield %s0
    }
    %in1 = kernel.in_range %u, %n1 : i1
    %s2 = kernel.if %in1 : f32 {
      %v1 = machine.load %at : f32
      kernel.yield %v1
    } else {
      kernel.yield %s1
    }
    %in2 = kernel.in_range %u, %n2 : i1
    %s3 = kernel.if %in2 : f32 {
      %v2 = machine.load %at : f32
      kernel.yield %v2
    } else {
      kernel.yield %s2
    }
    %in3 = kernel.lt %s0, %start : i1
    %s4 = kernel.if %in3 : f32 {
      %v3 = machine.load %at : f32
      kernel.yield %v3
    } else {
      kernel.yield %s3
    }
    kernel.yield %true, %s4
  }
  machine.store %at, %sum
  kernel.yield
}

// Nor does one of floats.
// CHECK-LABEL: @of_floats
// CHECK-NOT:   kernel.unlikely
kernel.func @of_floats(%at: i64, %count: i32, %n0: i32, %n1: i32, %n2: i32, %n3: i32, %start: f32) attributes {stage = #kernel.stage<simd>} {
  %true = kernel.constant 1 : i1
  %sum = kernel.loop %u < %count (%s0 = %start) {
    %in0 = kernel.in_range %u, %n0 : i1
    %s1 = kernel.if %in0 : f32 {
      %v0 = machine.load %at : f32
      kernel.yield %v0
    } else {
      kernel.yield %s0
    }
    %in1 = kernel.in_range %u, %n1 : i1
    %s2 = kernel.if %in1 : f32 {
      %v1 = machine.load %at : f32
      kernel.yield %v1
    } else {
      kernel.yield %s1
    }
    %in2 = kernel.in_range %u, %n2 : i1
    %s3 = kernel.if %in2 : f32 {
      %v2 = machine.load %at : f32
      kernel.yield %v2
    } else {
      kernel.yield %s2
    }
    %x = kernel.convert %u : f32
    %in3 = kernel.lt %x, %start : i1
    %s4 = kernel.if %in3 : f32 {
      %v3 = machine.load %at : f32
      kernel.yield %v3
    } else {
      kernel.yield %s3
    }
    kernel.yield %true, %s4
  }
  machine.store %at, %sum
  kernel.yield
}

// Nor does one with work on both sides.
// CHECK-LABEL: @two_sides
// CHECK-NOT:   kernel.unlikely
kernel.func @two_sides(%at: i64, %count: i32, %n0: i32, %n1: i32, %n2: i32, %n3: i32, %start: f32) attributes {stage = #kernel.stage<simd>} {
  %true = kernel.constant 1 : i1
  %sum = kernel.loop %u < %count (%s0 = %start) {
    %in0 = kernel.in_range %u, %n0 : i1
    %s1 = kernel.if %in0 : f32 {
      %v0 = machine.load %at : f32
      kernel.yield %v0
    } else {
      kernel.yield %s0
    }
    %in1 = kernel.in_range %u, %n1 : i1
    %s2 = kernel.if %in1 : f32 {
      %v1 = machine.load %at : f32
      kernel.yield %v1
    } else {
      kernel.yield %s1
    }
    %in2 = kernel.in_range %u, %n2 : i1
    %s3 = kernel.if %in2 : f32 {
      %v2 = machine.load %at : f32
      kernel.yield %v2
    } else {
      kernel.yield %s2
    }
    %in3 = kernel.in_range %u, %n3 : i1
    %s4 = kernel.if %in3 : f32 {
      %v3 = machine.load %at : f32
      kernel.yield %v3
    } else {
      machine.store %at, %start
      kernel.yield %s3
    }
    kernel.yield %true, %s4
  }
  machine.store %at, %sum
  kernel.yield
}

// -----

// expected-error @below {{split-interiors: it takes a function at stage}}
kernel.func @too_early() {
  kernel.yield
}
