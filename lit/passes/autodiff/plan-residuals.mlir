// RUN: kopt %s -p plan-residuals --split-input-file --verify-diagnostics | filecheck %s

!floats = !kernel.array<f32[?], [4]>
!ints = !kernel.array<i32[?], [4]>

// The adjoint needs the slot, but not the tally.
// CHECK-LABEL: @append
// CHECK:       %slot = kernel.atomic %n[%i], %i {kind = "add", residual}
// CHECK-NEXT:  %tally = kernel.atomic %n[%i], %i {kind = "max"}
kernel.func @append(%x: !floats, %y: !floats, %n: !ints, %i: i32) {
  %slot = kernel.atomic %n[%i], %i {kind = "add"} : i32
  %tally = kernel.atomic %n[%i], %i {kind = "max"} : i32
  %v = kernel.load %x[%i] : f32
  kernel.accumulate %y[%slot], %v
  kernel.print %tally {message = "{}"}
  kernel.yield
}

// Only a slope needs a value, and only a load after a write cannot be recomputed.
// CHECK-LABEL: @own_writes
// CHECK:       %before = kernel.load %t[%j] : f32
// CHECK:       %factor = kernel.load %t[%j] {residual}
// CHECK-NEXT:  %term = kernel.load %t[%k] : f32
kernel.func @own_writes(%t: !floats, %y: !floats, %i: i32, %j: i32, %k: i32) {
  %before = kernel.load %t[%j] : f32
  kernel.accumulate %t[%i], %before
  %factor = kernel.load %t[%j] : f32
  %term = kernel.load %t[%k] : f32
  %r = kernel.fma %before, %factor, %term : f32
  kernel.accumulate %y[%i], %r
  kernel.yield
}

// CHECK-LABEL: @earlier_trip
// CHECK:       %v = kernel.load %x[%i] {residual}
kernel.func @earlier_trip(%x: !floats, %n: i32, %go: i1) {
  %i = kernel.thread_id {axis = 0} : i32
  kernel.loop %j < %n {
    %v = kernel.load %x[%i] : f32
    %s = kernel.sin %v : f32
    kernel.store %x[%i], %s
    kernel.yield %go
  }
  kernel.yield
}

// CHECK-LABEL: @decides_a_branch
// CHECK:       %ticket = kernel.atomic {{.*}} residual}
kernel.func @decides_a_branch(%x: !floats, %y: !floats, %n: !ints, %i: i32) {
  %ticket = kernel.atomic %n[%i], %i {kind = "add"} : i32
  %early = kernel.lt %ticket, %i : i1
  kernel.if %early {
    %v = kernel.load %x[%i] : f32
    kernel.accumulate %y[%i], %v
    kernel.yield
  }
  kernel.yield
}

// CHECK-LABEL: @another_element
// CHECK-NOT:   residual
// CHECK:       kernel.yield
kernel.func @another_element(%x: !floats, %y: !floats, %i: i32, %c: f32) {
  %one = kernel.constant 1 : i32
  %next = kernel.add %i, %one : i32
  kernel.store %x[%i], %c
  %v = kernel.load %x[%next] : f32
  %s = kernel.sin %v : f32
  kernel.accumulate %y[%i], %s
  kernel.yield
}

// -----

// expected-error @below {{plan-residuals: it takes a function at stage thread}}
kernel.func @lowered(%address: i64, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  machine.store %address, %v
  kernel.yield
}
