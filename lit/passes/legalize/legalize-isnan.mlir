// RUN: kopt %s -p legalize-isnan --split-input-file --verify-diagnostics | filecheck %s

// CHECK-LABEL: @classes
// CHECK-DAG:   %[[INF:.*]] = kernel.constant inf : f32
// CHECK-DAG:   %[[ZERO:.*]] = kernel.constant 0 : i64
// CHECK:       %[[NAN:.*]] = kernel.ne %x, %x
// CHECK-NEXT:  %[[SIZE:.*]] = kernel.abs %x
// CHECK-NEXT:  %[[INFINITE:.*]] = kernel.eq %[[SIZE]], %[[INF]]
// CHECK-NEXT:  %[[FINITE:.*]] = kernel.lt %[[SIZE]], %[[INF]]
// CHECK-NEXT:  %[[BITS:.*]] = kernel.bit_cast %y : i64
// CHECK-NEXT:  %[[SIGN:.*]] = kernel.lt %[[BITS]], %[[ZERO]]
// CHECK-NEXT:  kernel.print %[[NAN]], %[[INFINITE]], %[[FINITE]], %[[SIGN]]
kernel.func @classes(%x: f32, %y: f64) {
  %nan = kernel.isnan %x : i1
  %infinite = kernel.isinf %x : i1
  %finite = kernel.isfinite %x : i1
  %sign = kernel.signbit %y : i1
  kernel.print %nan, %infinite, %finite, %sign {message = "{} {} {} {}"}
  kernel.yield
}

// A float may differ from itself.
// CHECK-LABEL: @comparison_stays
// CHECK-NEXT:  %same = kernel.eq %x, %x
kernel.func @comparison_stays(%x: f32) {
  %same = kernel.eq %x, %x : i1
  kernel.print %same {message = "{}"}
  kernel.yield
}

// -----

kernel.func @integer(%n: i32) {
  // expected-error @below {{the operand must be a float, not i32}}
  %nan = kernel.isnan %n : i1
  kernel.yield
}

// -----

// expected-error @below {{legalize-isnan: it takes a function at stage thread}}
kernel.func @lowered(%address: i64, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  machine.store %address, %v
  kernel.yield
}
