// RUN: kopt %s -p test-before-atomics --split-input-file --verify-diagnostics | filecheck %s

!ints = !kernel.array<i32[?], [4]>

// CHECK-LABEL: @least
// CHECK-NEXT:  %[[SEEN:.*]] = kernel.load %x[%i]
// CHECK-NEXT:  %[[STAYS:.*]] = kernel.le %[[SEEN]], %v
// CHECK-NEXT:  %[[CHANGES:.*]] = kernel.not %[[STAYS]]
// CHECK-NEXT:  %[[OLD:.*]] = kernel.if %[[CHANGES]]
// CHECK-NEXT:    %[[FOUND:.*]] = kernel.atomic %x[%i], %v {kind = "min"}
// CHECK-NEXT:    kernel.yield %[[FOUND]]
// CHECK-NEXT:  } else {
// CHECK-NEXT:    kernel.yield %[[SEEN]]
// CHECK:       kernel.print %[[OLD]]
kernel.func @least(%x: !ints, %i: i32, %v: i32) {
  %old = kernel.atomic %x[%i], %v {kind = "min"} : i32
  kernel.print %old {message = "{}"}
  kernel.yield
}

// A NaN or a tie of zeros takes the atomic.
// CHECK-LABEL: @greatest_float
// CHECK:       %[[ZERO:.*]] = kernel.constant 0.0 : f32
// CHECK:       %[[SEEN:.*]] = kernel.load %x[%i]
// CHECK-NEXT:  %[[LESS:.*]] = kernel.lt %v, %[[SEEN]]
// CHECK-NEXT:  %[[SAME:.*]] = kernel.eq %v, %[[SEEN]]
// CHECK-NEXT:  %[[NONZERO:.*]] = kernel.ne %v, %[[ZERO]]
// CHECK-NEXT:  %[[TIE:.*]] = kernel.and %[[SAME]], %[[NONZERO]]
// CHECK-NEXT:  %[[STAYS:.*]] = kernel.or %[[LESS]], %[[TIE]]
// CHECK-NEXT:  %[[CHANGES:.*]] = kernel.not %[[STAYS]]
// CHECK-NEXT:  kernel.if %[[CHANGES]]
// CHECK-NEXT:    kernel.atomic %x[%i], %v {kind = "max"}
kernel.func @greatest_float(%x: !kernel.array<f32[?], [4]>, %i: i32, %v: f32) {
  %old = kernel.atomic %x[%i], %v {kind = "max"} : f32
  kernel.yield
}

// CHECK-LABEL: @other_kinds
// CHECK-NOT:   kernel.load
kernel.func @other_kinds(%x: !ints, %i: i32, %v: i32) {
  %a = kernel.atomic %x[%i], %v {kind = "add"} : i32
  %b = kernel.atomic %x[%i], %v, %a {kind = "cas"} : i32
  kernel.yield
}

// The kernels below rely on the order of their atomics.
// CHECK-LABEL: @fenced
// CHECK-NOT:   kernel.load
kernel.func @fenced(%x: !ints, %i: i32, %v: i32) {
  kernel.fence
  %old = kernel.atomic %x[%i], %v {kind = "min"} : i32
  kernel.yield
}

// CHECK-LABEL: @waits
// CHECK-NOT:   kernel.load
kernel.func @waits(%x: !ints, %i: i32, %v: i32) {
  %old = kernel.atomic %x[%i], %v {kind = "min"} : i32
  kernel.pause
  kernel.yield
}

// CHECK-LABEL: @in_order
// CHECK-NOT:   kernel.load
kernel.func @in_order(%x: !ints, %i: i32, %v: i32) attributes {sequential} {
  %old = kernel.atomic %x[%i], %v {kind = "min"} : i32
  kernel.yield
}

// -----

// expected-error @below {{test-before-atomics: it takes a function at stage thread}}
kernel.func @lowered() attributes {stage = #kernel.stage<addressed>} {
  kernel.yield
}
