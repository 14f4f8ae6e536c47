// RUN: kopt %s -p simplify --split-input-file --verify-diagnostics | filecheck %s
// RUN: kopt %s -p 'simplify{race_free=true}' --split-input-file --verify-diagnostics | filecheck %s --check-prefix=RACE-FREE

!floats = !kernel.array<f32[?], [4]>

// CHECK-LABEL: @folds_and_shares
// CHECK-NEXT:  %[[SIX:.*]] = kernel.constant 6.0
// CHECK-NEXT:  %[[S:.*]] = kernel.add %x, %y
// CHECK-NEXT:  kernel.print %[[SIX]], %[[S]], %[[S]]
kernel.func @folds_and_shares(%x: f32, %y: f32) {
  %one = kernel.constant 1.0 : f32
  %five = kernel.constant 5.0 : f32
  %six = kernel.add %one, %five : f32
  %same = kernel.mul %one, %x : f32
  %a = kernel.add %same, %y : f32
  %b = kernel.add %y, %x : f32
  %unused = kernel.sin %a : f32
  kernel.print %six, %a, %b {message = "{} {} {}"}
  kernel.yield
}

// Each of these would be wrong to fold for a NaN, an infinity or a negative zero.
// CHECK-LABEL: @special_values
// CHECK:       kernel.add %x,
// CHECK-NEXT:  kernel.mul %x,
// CHECK-NEXT:  kernel.sub %x, %x
// CHECK-NEXT:  kernel.eq %x, %x
kernel.func @special_values(%x: f32) {
  %zero = kernel.constant 0.0 : f32
  %a = kernel.add %x, %zero : f32
  %b = kernel.mul %x, %zero : f32
  %c = kernel.sub %x, %x : f32
  %d = kernel.eq %x, %x : i1
  kernel.print %a, %b, %c, %d {message = "{} {} {} {}"}
  kernel.yield
}

// CHECK-LABEL: @forwards
// CHECK-NOT:   kernel.load
// CHECK:       kernel.print %v
kernel.func @forwards(%x: !floats, %y: !floats, %v: f32, %w: f32) {
  %zero = kernel.constant 0 : i32
  %one = kernel.constant 1 : i32
  kernel.store %x[%zero], %v
  kernel.store %x[%one], %w
  kernel.store %y[%zero], %w
  %again = kernel.load %x[%zero] : f32
  kernel.print %again {message = "{}"}
  kernel.yield
}

// CHECK-LABEL: @may_be_overwritten
// CHECK:       kernel.store %x[%j]
// CHECK-NEXT:  kernel.load %x[%i]
// CHECK-NEXT:  kernel.accumulate %view[%i]
// CHECK-NEXT:  kernel.load %x[%i]
// CHECK-NEXT:  kernel.if
// CHECK:       }
// CHECK-NEXT:  kernel.load %x[%i]
// CHECK-NEXT:  kernel.loop
// CHECK-NEXT:    kernel.load %x[%i]
kernel.func @may_be_overwritten(%x: !floats, %view: !floats, %i: i32, %j: i32, %v: f32, %w: f32, %c: i1)
    attributes {aliases = [0, 0]} {
  kernel.store %x[%i], %v
  kernel.store %x[%j], %w
  %0 = kernel.load %x[%i] : f32
  kernel.accumulate %view[%i], %0
  %1 = kernel.load %x[%i] : f32
  kernel.if %c {
    kernel.store %x[%i], %w
    kernel.yield
  }
  %2 = kernel.load %x[%i] : f32
  kernel.loop %k < %j {
    %3 = kernel.load %x[%i] : f32
    %4 = kernel.fma %1, %2, %3 : f32
    kernel.store %x[%i], %4
    kernel.yield %c
  }
  kernel.yield
}

// CHECK-LABEL: @one_element_under_two_indices
// CHECK:       kernel.load
kernel.func @one_element_under_two_indices(%x: !kernel.array<f32[?], [0], overlapping>, %v: f32, %w: f32) {
  %zero = kernel.constant 0 : i32
  %one = kernel.constant 1 : i32
  kernel.store %x[%zero], %v
  kernel.store %x[%one], %w
  %again = kernel.load %x[%zero] : f32
  kernel.print %again {message = "{}"}
  kernel.yield
}

// Only the first branch is both cheap and safe to run for every thread.
// CHECK-LABEL: @branches
// CHECK-NEXT:  %[[MINUS:.*]] = kernel.neg %v
// CHECK-NEXT:  kernel.select %c, %[[MINUS]], %v
// CHECK-NEXT:  kernel.if %c
// CHECK-NEXT:    kernel.sin
// CHECK:       kernel.if %c
// CHECK-NEXT:    kernel.load
kernel.func @branches(%x: !floats, %i: i32, %v: f32, %c: i1) {
  %cheap = kernel.if %c : f32 {
    %r = kernel.neg %v : f32
    kernel.yield %r
  } else { kernel.yield %v }
  %costly = kernel.if %c : f32 {
    %r = kernel.sin %v : f32
    kernel.yield %r
  } else { kernel.yield %v }
  %unsafe = kernel.if %c : f32 {
    %r = kernel.load %x[%i] : f32
    kernel.yield %r
  } else { kernel.yield %v }
  kernel.print %cheap, %costly, %unsafe {message = "{} {} {}"}
  kernel.yield
}

// Unlikely work stays behind its branch, however little it is.
// CHECK-LABEL: @unlikely
// CHECK-NEXT:  %[[RARE:.*]] = kernel.unlikely %c
// CHECK-NEXT:  kernel.if %[[RARE]]
kernel.func @unlikely(%v: f32, %c: i1) {
  %rare = kernel.unlikely %c : i1
  %result = kernel.if %rare : f32 {
    %square = kernel.mul %v, %v : f32
    kernel.yield %square
  } else { kernel.yield %v }
  kernel.print %result {message = "{}"}
  kernel.yield
}

// CHECK-LABEL: @carried_values
// CHECK-NEXT:  %[[R:[0-9]+]] = kernel.loop %{{.*}} < %n (%[[S:[0-9]+]] = %v) {
// CHECK-NEXT:    kernel.add %[[S]], %v
// CHECK-NEXT:    kernel.yield
// CHECK-NEXT:  }
// CHECK-NEXT:  kernel.print %[[R]], %v
kernel.func @carried_values(%n: i32, %v: f32, %go: i1) {
  %used, %fixed, %dead = kernel.loop %j < %n (%a = %v, %b = %v, %c = %v) {
    %more = kernel.add %a, %b : f32
    %spin = kernel.sin %c : f32
    kernel.yield %go, %more, %b, %spin
  }
  kernel.print %used, %fixed {message = "{} {}"}
  kernel.yield
}

// A check covers the later ones only if it is sure to have run.
// CHECK-LABEL: @checks
// CHECK:       "in a branch"
// CHECK:       "first"
// CHECK-NEXT:  kernel.yield
kernel.func @checks(%ok: i1, %c: i1) {
  kernel.if %c {
    kernel.check %ok {error = "kernel", message = "in a branch"}
    kernel.yield
  }
  kernel.check %ok {error = "kernel", message = "first"}
  kernel.check %ok {error = "kernel", message = "second"}
  kernel.yield
}

// CHECK-LABEL: @unused_old_values
// CHECK-NEXT:  kernel.accumulate %x[%i], %v
// CHECK-NEXT:  kernel.atomic %x[%i], %v {kind = "min"}
kernel.func @unused_old_values(%x: !floats, %i: i32, %v: f32) {
  %a = kernel.atomic %x[%i], %v {kind = "add"} : f32
  %b = kernel.atomic %x[%i], %v {kind = "min"} : f32
  kernel.yield
}

// Once races are not looked for, an addition to a zero is a store. It still turns -0.0 into 0.0.
// CHECK-LABEL:     @just_zeroed
// CHECK:           kernel.accumulate
// RACE-FREE-LABEL: @just_zeroed
// RACE-FREE:       %[[ZERO:.*]] = kernel.constant 0.0
// RACE-FREE:       %[[SUM:.*]] = kernel.add %v, %[[ZERO]]
// RACE-FREE-NEXT:  kernel.store %x[%i], %[[SUM]]
// RACE-FREE-NEXT:  kernel.yield
kernel.func @just_zeroed(%x: !floats, %i: i32, %j: i32, %v: f32) {
  %zero = kernel.constant 0.0 : f32
  kernel.store %x[%i], %zero
  kernel.accumulate %x[%i], %v
  kernel.yield
}

// RACE-FREE-LABEL: @not_zeroed
// RACE-FREE:       kernel.accumulate
kernel.func @not_zeroed(%x: !floats, %i: i32, %j: i32, %v: f32) {
  %zero = kernel.constant 0.0 : f32
  kernel.store %x[%i], %v
  kernel.accumulate %x[%i], %v
  kernel.yield
}

// RACE-FREE-LABEL: @maybe_overwritten
// RACE-FREE:       kernel.accumulate
kernel.func @maybe_overwritten(%x: !floats, %i: i32, %j: i32, %v: f32) {
  %zero = kernel.constant 0.0 : f32
  kernel.store %x[%i], %zero
  kernel.store %x[%j], %v
  kernel.accumulate %x[%i], %v
  kernel.yield
}

// RACE-FREE-LABEL: @zeroed_before_a_fence
// RACE-FREE:       kernel.accumulate
kernel.func @zeroed_before_a_fence(%x: !floats, %i: i32, %j: i32, %v: f32) {
  %zero = kernel.constant 0.0 : f32
  kernel.store %x[%i], %zero
  kernel.fence
  kernel.accumulate %x[%i], %v
  kernel.yield
}

// RACE-FREE-LABEL: @zeroed_in_order
// RACE-FREE:       kernel.accumulate
kernel.func @zeroed_in_order(%x: !floats, %i: i32, %j: i32, %v: f32) attributes {sequential} {
  %zero = kernel.constant 0.0 : f32
  kernel.store %x[%i], %zero
  kernel.accumulate %x[%i], %v
  kernel.yield
}

// -----

// expected-error @below {{simplify: it takes a function at stage thread}}
kernel.func @lowered(%address: i64, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  machine.store %address, %v
  kernel.yield
}
