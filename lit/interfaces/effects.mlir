// simplify does not reuse a load across an op that may write its array, and never drops such an op.
// RUN: %python %S/Inputs/kopt_with_test_ops.py %s -p simplify | filecheck %s

!floats = !kernel.array<f32[?], [4]>

// CHECK-LABEL: @unknown_effects
// CHECK-NEXT:  %[[A:.*]] = kernel.load %x[%i]
// CHECK-NEXT:  test.barrier
// CHECK-NEXT:  %[[B:.*]] = kernel.load %x[%i]
// CHECK-NEXT:  kernel.print %[[A]], %[[B]]
kernel.func @unknown_effects(%x: !floats, %i: i32) {
  %a = kernel.load %x[%i] : f32
  test.barrier
  %b = kernel.load %x[%i] : f32
  kernel.print %a, %b {message = "{} {}"}
  kernel.yield
}

// CHECK-LABEL: @later_in_a_loop
// CHECK:       kernel.loop
// CHECK-NEXT:  %[[B:.*]] = kernel.load %x[%i]
// CHECK-NEXT:  kernel.print %[[B]]
// CHECK-NEXT:  test.barrier
kernel.func @later_in_a_loop(%x: !floats, %i: i32, %v: f32, %go: i1) {
  kernel.store %x[%i], %v
  kernel.loop %j < %i {
    %b = kernel.load %x[%i] : f32
    kernel.print %b {message = "{}"}
    test.barrier
    kernel.yield %go
  }
  kernel.yield
}

// What an op declares is believed: the load of the other array is reused.
// CHECK-LABEL: @declared_effects
// CHECK-NEXT:  %[[A:.*]] = kernel.load %x[%i]
// CHECK-NEXT:  %[[C:.*]] = kernel.load %y[%i]
// CHECK-NEXT:  test.clear %x
// CHECK-NEXT:  %[[B:.*]] = kernel.load %x[%i]
// CHECK-NEXT:  kernel.print %[[A]], %[[B]], %[[C]], %[[C]]
kernel.func @declared_effects(%x: !floats, %y: !floats, %i: i32) {
  %a = kernel.load %x[%i] : f32
  %c = kernel.load %y[%i] : f32
  test.clear %x
  %b = kernel.load %x[%i] : f32
  %d = kernel.load %y[%i] : f32
  %dead = test.group_sum %d : f32
  kernel.print %a, %b, %c, %d {message = "{} {} {} {}"}
  kernel.yield
}

// CHECK-LABEL: @local
// CHECK:       kernel.set
// CHECK-NEXT:  test.clear
// CHECK-NEXT:  kernel.get
kernel.func @local(%i: i32, %v: f32) {
  %l = kernel.local : !kernel.local<f32, 4>
  kernel.set %l, %i, %v
  test.clear %l
  %w = kernel.get %l, %i : f32
  kernel.print %w {message = "{}"}
  kernel.yield
}
