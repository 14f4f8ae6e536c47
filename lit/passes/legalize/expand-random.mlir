// RUN: kopt %s -p expand-random --split-input-file --verify-diagnostics | filecheck %s
// RUN: kopt %s -p 'expand-random{key_in_memory=true}' --split-input-file --verify-diagnostics \
// RUN:   | filecheck %s --check-prefix=LOADED

// In straight code the number of earlier draws is a constant. An f32 is 24 bits over 2^24.
// CHECK-LABEL: @straight(%a: f32, %seed: ui64, %launch: ui64)
// CHECK-SAME:  names = ["a", "seed", "launch"]
// CHECK:       %[[ULP:.*]] = kernel.constant 5.960464477539063e-08 : f32
// CHECK:       kernel.thread_id
// CHECK:       %[[U:.*]] = kernel.mul %{{.*}}, %[[ULP]]
// CHECK-NEXT:  kernel.print %[[U]]
// LOADED-LABEL: @straight(%a: f32, %key: !kernel.array<ui64[2], [8]>, %launch: ui64)
// LOADED:       %{{.*}}, %[[EARLIER:.*]] = kernel.load %key[]
// LOADED-NEXT:  kernel.add %[[EARLIER]], %launch
kernel.func @straight(%a: f32) attributes {names = ["a"]} {
  %u = kernel.random {kind = "uniform"} : f32
  kernel.print %u {message = "{}"}
  kernel.yield
}

// The count goes through the loop and the branch that draw, and past those that do not.
// CHECK-LABEL: @carried
// CHECK-DAG:   %[[ZERO:.*]] = kernel.constant 0 : ui64
// CHECK-DAG:   %[[ONE:.*]] = kernel.constant 1 : ui64
// CHECK:       %[[TOTAL:.*]] = kernel.loop %{{.*}} < %n (%[[BEFORE:.*]] = %[[ZERO]]) {
// CHECK-NEXT:    %[[AFTER:.*]] = kernel.if %c : ui64 {
// CHECK-NEXT:      %[[MORE:.*]] = kernel.add %[[BEFORE]], %[[ONE]]
// CHECK:           kernel.log
// CHECK:           kernel.yield %[[MORE]]
// CHECK-NEXT:    } else {
// CHECK-NEXT:      kernel.yield %[[BEFORE]]
// CHECK:         kernel.if %c {
// CHECK:         kernel.yield %c, %[[AFTER]]
// CHECK:       kernel.convert %[[TOTAL]] : ui32
kernel.func @carried(%n: i32, %c: i1) {
  kernel.loop %trip < %n {
    kernel.if %c {
      %z = kernel.random {kind = "normal"} : f64
      kernel.print %z {message = "{}"}
      kernel.yield
    }
    kernel.if %c {
      kernel.print %trip {message = "{}"}
      kernel.yield
    }
    kernel.yield %c
  }
  %u = kernel.random {kind = "uniform"} : f64
  kernel.print %u {message = "{}"}
  kernel.yield
}

// CHECK-LABEL: @no_draws(%a: f32) attributes
kernel.func @no_draws(%a: f32) {
  kernel.yield
}

// -----

kernel.func @integer() {
  // expected-error @below {{the result must be a float, not i32}}
  %n = kernel.random {kind = "uniform"} : i32
  kernel.yield
}

// -----

kernel.func @unknown_kind() {
  // expected-error @below {{the kind must be uniform or normal}}
  %x = kernel.random {kind = "poisson"} : f32
  kernel.yield
}

// -----

// expected-error @below {{expand-random: it takes a function at stage thread}}
kernel.func @lowered(%address: i64, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  machine.store %address, %v
  kernel.yield
}
