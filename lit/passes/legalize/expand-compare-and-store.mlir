// RUN: kopt %s -p expand-compare-and-store --split-input-file --verify-diagnostics | filecheck %s

!floats = !kernel.array<f32[?], [4]>
!locks = !kernel.array<ui32[?], [4]>

// The lock is released in the trip that takes it, and a thread whose value is gone does not try again.
// CHECK-LABEL: @values
// CHECK-DAG:   %[[FREE:.*]] = kernel.constant 0 : ui32
// CHECK-DAG:   %[[TAKEN:.*]] = kernel.constant 1 : ui32
// CHECK:       kernel.loop
// CHECK-NEXT:    kernel.atomic %locks[%j], %[[TAKEN]] {kind = "exch"}
// CHECK:         %[[RETRY:.*]] = kernel.if
// CHECK-NEXT:      kernel.fence
// CHECK-NEXT:      kernel.load %y[%j] {relaxed}
// CHECK-NEXT:      %[[SAME:.*]] = kernel.eq
// CHECK-NEXT:      kernel.if %[[SAME]]
// CHECK-NEXT:        kernel.store %d[%j], %t
// CHECK:           kernel.fence
// CHECK-NEXT:      kernel.atomic %locks[%j], %[[FREE]] {kind = "exch"}
// CHECK:           kernel.load %y[%j] {relaxed}
// CHECK-NEXT:      %[[STILL:.*]] = kernel.eq
// CHECK-NEXT:      kernel.yield %[[STILL]]
// CHECK:         kernel.yield %[[RETRY]]
kernel.func @values(%d: !floats, %y: !floats, %locks: !locks, %j: i32, %t: f32, %v: f32) {
  kernel.compare_and_store %d[%j], %t, %y, %v, %locks {compare = "values"}
  kernel.yield
}

// CHECK-LABEL: @bits
// CHECK:       kernel.load %y[%j]
// CHECK-NEXT:  kernel.bit_cast
kernel.func @bits(%d: !floats, %y: !floats, %locks: !locks, %j: i32, %t: f32, %v: f32) {
  kernel.compare_and_store %d[%j], %t, %y, %v, %locks {compare = "bits"}
  kernel.yield
}

// -----

// expected-error @below {{it takes a function at stage thread, not addressed}}
kernel.func @lowered(%address: i64, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  machine.store %address, %v
  kernel.yield
}
