// RUN: kopt %s -p legalize-arithmetic --split-input-file --verify-diagnostics | kopt --split-input-file | filecheck %s

// CHECK-LABEL: @power_of_two
// CHECK-DAG:   %[[THREE:.*]] = kernel.constant 3 : i32
// CHECK-DAG:   %[[SEVEN:.*]] = kernel.constant 7 : i32
// CHECK:       %[[Q:.*]] = kernel.shr %x, %[[THREE]]
// CHECK:       %[[R:.*]] = kernel.and %x, %[[SEVEN]]
// CHECK:       machine.store %a, %[[Q]], %[[R]]
kernel.func @power_of_two(%a: i64, %x: i32) attributes {stage = #kernel.stage<addressed>} {
  %eight = kernel.constant 8 : i32
  %q = kernel.floordiv %x, %eight : i32
  %r = kernel.mod %x, %eight : i32
  machine.store %a, %q, %r
  kernel.yield
}

// -----

// The machine never divides by 0, or by -1, which traps for the least integer.
// CHECK-LABEL: @any_divisor
// CHECK-DAG:   %[[ZERO:.*]] = kernel.constant 0 : i32
// CHECK-DAG:   %[[MINUS_ONE:.*]] = kernel.constant -1 : i32
// CHECK-DAG:   %[[ONE:.*]] = kernel.constant 1 : i32
// CHECK-DAG:   %[[IS_ZERO:.*]] = kernel.eq %y, %[[ZERO]]
// CHECK-DAG:   %[[IS_MINUS_ONE:.*]] = kernel.eq %y, %[[MINUS_ONE]]
// CHECK:       %[[TRAPS:.*]] = kernel.or %[[IS_ZERO]], %[[IS_MINUS_ONE]]
// CHECK:       %[[SAFE:.*]] = kernel.select %[[TRAPS]], %[[ONE]], %y
// CHECK:       machine.quotient %x, %[[SAFE]] : i32
// CHECK-NOT:   kernel.floordiv
kernel.func @any_divisor(%a: i64, %x: i32, %y: i32) attributes {stage = #kernel.stage<addressed>} {
  %q = kernel.floordiv %x, %y : i32
  machine.store %a, %q
  kernel.yield
}

// -----

// CHECK-LABEL: @unsigned
// CHECK:       %[[SAFE:.*]] = kernel.max %y,
// CHECK-NEXT:  %[[Q:.*]] = machine.quotient %x, %[[SAFE]] : ui64
// CHECK-NEXT:  machine.store %a, %[[Q]]
kernel.func @unsigned(%a: i64, %x: ui64, %y: ui64) attributes {stage = #kernel.stage<addressed>} {
  %q = kernel.floordiv %x, %y : ui64
  machine.store %a, %q
  kernel.yield
}

// -----

// CHECK-LABEL: @floats
// CHECK:       kernel.fmod %x, %y : f32
// CHECK-NOT:   kernel.mod
// CHECK:       machine.to_int %{{.*}} : i8
// CHECK-NOT:   kernel.convert
// CHECK:       machine.store
kernel.func @floats(%a: i64, %x: f32, %y: f32) attributes {stage = #kernel.stage<addressed>} {
  %r = kernel.mod %x, %y : f32
  %n = kernel.convert %r : i8
  machine.store %a, %n
  kernel.yield
}

// -----

kernel.func @mixed(%x: f32, %y: i32) attributes {stage = #kernel.stage<addressed>} {
  // expected-error @below {{the operands must be (f32, f32), not (f32, i32)}}
  %r = kernel.mod %x, %y : f32
  kernel.yield
}
