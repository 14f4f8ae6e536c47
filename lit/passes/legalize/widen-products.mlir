// RUN: kopt %s -p widen-products --split-input-file --verify-diagnostics | filecheck %s

!floats = !kernel.array<f32[?], [4]>
!ints = !kernel.array<i32[?], [4]>

// The integer product stays for the store that wants an integer.
// CHECK-LABEL: @product
// CHECK:       %[[N:.*]] = kernel.convert %n : f64
// CHECK-NEXT:  %[[D:.*]] = kernel.convert %{{.*}} : f64
// CHECK-NEXT:  %[[WIDE:.*]] = kernel.mul %[[N]], %[[D]] : f64
// CHECK-NEXT:  %[[P:.*]] = kernel.mul %n, %{{.*}} : i32
// CHECK-NEXT:  %[[WHOLE:.*]] = kernel.add %[[WIDE]]
// CHECK-NEXT:  %[[X:.*]] = kernel.convert %[[WHOLE]] : f32
// CHECK-NEXT:  kernel.store %y[%n], %[[X]]
// CHECK-NEXT:  kernel.store %z[%n], %[[P]]
kernel.func @product(%y: !floats, %z: !ints, %n: i32) {
  %d = kernel.dim %y {axis = 0} : i32
  %p = kernel.mul %n, %d : i32
  %x = kernel.convert %p : f32
  kernel.store %y[%n], %x
  kernel.store %z[%n], %p
  kernel.yield
}

// CHECK-LABEL: @power
// CHECK:       kernel.loop
// CHECK:       %[[WIDE:.*]] = kernel.mul %{{.*}} : f64
// CHECK-NEXT:  %[[NEXT:.*]] = kernel.mul %{{.*}}, %n : i32
// CHECK-NEXT:  kernel.yield %{{.*}}, %[[NEXT]], %[[WIDE]]
kernel.func @power(%y: !floats, %n: i32, %rank: i32) {
  %one = kernel.constant 1 : i32
  %go = kernel.constant 1 : i1
  %cells = kernel.loop %k < %rank (%p = %one) {
    %next = kernel.mul %p, %n : i32
    kernel.yield %go, %next
  }
  %x = kernel.convert %cells : f32
  kernel.store %y[%n], %x
  kernel.yield
}

// Hashes wrap, and so does a product of data.
// CHECK-LABEL: @kept
// CHECK-NOT:   f64
kernel.func @kept(%y: !floats, %n: i32) {
  %large = kernel.constant 747796405 : i32
  %i = kernel.thread_id {axis = 0} : i32
  %p = kernel.mul %n, %n : i32
  %mixed = kernel.xor %p, %i : i32
  %scrambled = kernel.mul %n, %large : i32
  %data = kernel.mul %i, %n : i32
  %a = kernel.convert %mixed : f32
  %b = kernel.convert %scrambled : f32
  %c = kernel.convert %data : f32
  kernel.accumulate %y[%i], %a
  kernel.accumulate %y[%i], %b
  kernel.accumulate %y[%i], %c
  kernel.yield
}

// -----

// expected-error @below {{widen-products: it takes a function at stage thread}}
kernel.func @lowered(%address: i64, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  machine.store %address, %v
  kernel.yield
}
