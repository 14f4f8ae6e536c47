// RUN: kopt %s -p print-activity --split-input-file --verify-diagnostics | filecheck %s

!floats = !kernel.array<f32[?], [4]>

// CHECK-LABEL: @verdicts
kernel.func @verdicts(%x: !floats, %c: !floats, %y: !floats, %z: !floats, %i: i32)
    attributes {active = [0], seeded = [2]} {
  // CHECK-NEXT: %v = {{.*}} ["active"]
  %v = kernel.load %x[%i] : f32
  // CHECK-NEXT: %k = {{.*}} ["constant"]
  %k = kernel.load %c[%i] : f32
  // CHECK-NEXT: %unseeded = {{.*}} ["varied"]
  %unseeded = kernel.sin %v : f32
  // CHECK-NEXT: %cut = {{.*}} ["constant"]
  %cut = kernel.detach %v : f32
  // CHECK-NEXT: %step = {{.*}} ["constant"]
  %step = kernel.floor %v : f32
  // CHECK-NEXT: %bits = {{.*}} ["varied"]
  %bits = kernel.bit_cast %v : i32
  // CHECK-NEXT: %nan = {{.*}} ["constant"]
  %nan = kernel.isnan %v : i1
  // CHECK-NEXT: %factor = {{.*}} ["constant"]
  %factor = kernel.select %nan, %cut, %step : f32
  // CHECK-NEXT: %r = {{.*}} ["active"]
  %r = kernel.fma %v, %factor, %k : f32
  kernel.store %y[%bits], %r
  kernel.store %z[%i], %unseeded
  kernel.yield
}

// The derivative reaches %a only on the second trip.
// CHECK-LABEL: @around_a_loop
// CHECK:       %s = {{.*}} ["active"]
kernel.func @around_a_loop(%x: !floats, %y: !floats, %n: i32, %c: f32, %go: i1) attributes {active = [0]} {
  %first, %second = kernel.loop %j < %n (%a = %c, %b = %c) {
    %s = kernel.sin %b : f32
    %v = kernel.load %x[%j] : f32
    kernel.yield %go, %s, %v
  }
  kernel.store %y[%n], %first
  kernel.yield
}

// CHECK-LABEL: @through_memory
// CHECK:       %before = {{.*}} ["constant"]
// CHECK:       %after = {{.*}} ["active"]
kernel.func @through_memory(%x: !floats, %t: !floats, %y: !floats, %i: i32, %j: i32)
    attributes {active = [0], seeded = [2]} {
  %before = kernel.load %t[%j] : f32
  %v = kernel.load %x[%i] : f32
  kernel.store %t[%i], %v
  %after = kernel.load %t[%j] : f32
  %r = kernel.add %before, %after : f32
  kernel.store %y[%i], %r
  kernel.yield
}

// CHECK-LABEL: @overlap
// CHECK-NEXT:  %v = {{.*}} ["active"]
kernel.func @overlap(%x: !floats, %view: !floats, %y: !floats, %i: i32)
    attributes {aliases = [0, 0, 2], active = [0], seeded = [2]} {
  %v = kernel.load %view[%i] : f32
  kernel.store %y[%i], %v
  kernel.yield
}

// -----

// expected-error @below {{print-activity: it takes a function at stage thread}}
kernel.func @lowered(%address: i64, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  machine.store %address, %v
  kernel.yield
}
