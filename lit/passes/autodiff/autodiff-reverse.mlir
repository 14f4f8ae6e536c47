// RUN: kopt %s -p autodiff-reverse,simplify --split-input-file --verify-diagnostics | filecheck %s

!floats = !kernel.array<f32[?], [4]>

// CHECK-LABEL: @chain_rule
// CHECK-SAME:  extras = [#kernel.extra<shadow 0>, #kernel.extra<shadow 1>]
// CHECK-NEXT:  %[[V:.*]] = kernel.load %x[%i]
// CHECK-NEXT:  %[[D:.*]] = kernel.load %y_shadow[%i]
// CHECK-NEXT:  %[[SLOPE:.*]] = kernel.cos %[[V]]
// CHECK-NEXT:  %[[E:.*]] = kernel.scale %[[D]], %[[SLOPE]]
// CHECK-NEXT:  kernel.accumulate %x_shadow[%i], %[[E]]
// CHECK-NEXT:  kernel.yield
kernel.func @chain_rule(%x: !floats, %y: !floats, %i: i32) {
  %v = kernel.load %x[%i] : f32
  %s = kernel.sin %v : f32
  kernel.print %s {message = "{}"}
  kernel.accumulate %y[%i], %s
  kernel.yield
}

// The store's adjoint must clear the shadow before the load's adjoint adds to it.
// CHECK-LABEL: @in_place
// CHECK:       %[[ZERO:.*]] = kernel.constant 0.0
// CHECK:       %[[D:.*]] = kernel.load %x_shadow[%[[I:.*]]] : f32
// CHECK-NEXT:  kernel.store %x_shadow[%[[I]]], %[[ZERO]]
// CHECK-NEXT:  %[[E:.*]] = kernel.neg %[[D]]
// CHECK-NEXT:  kernel.accumulate %x_shadow[%[[I]]], %[[E]]
kernel.func @in_place(%x: !floats) {
  %i = kernel.thread_id {axis = 0} : i32
  %v = kernel.load %x[%i] : f32
  %minus = kernel.neg %v : f32
  kernel.store %x[%i], %minus
  kernel.yield
}

// A tie goes to the first operand, and what is not active gets no shadow.
// CHECK-LABEL: @tie
// CHECK-SAME:  extras = [#kernel.extra<shadow 0>, #kernel.extra<shadow 2>]
// CHECK:       %[[ZERO:.*]] = kernel.constant 0.0
// CHECK-NEXT:  %[[V:.*]] = kernel.load %x[%i]
// CHECK-NEXT:  %[[W:.*]] = kernel.load %c[%i]
// CHECK-NEXT:  %[[D:.*]] = kernel.load %y_shadow[%i]
// CHECK-NEXT:  %[[LOSES:.*]] = kernel.lt %[[W]], %[[V]]
// CHECK-NEXT:  kernel.select %[[LOSES]], %[[ZERO]], %[[D]]
kernel.func @tie(%x: !floats, %c: !floats, %y: !floats, %i: i32) attributes {active = [0]} {
  %v = kernel.load %x[%i] : f32
  %w = kernel.load %c[%i] : f32
  %least = kernel.min %v, %w : f32
  kernel.accumulate %y[%i], %least
  kernel.yield
}

// At the kink the derivative is dropped. Multiplied by 0, the infinite one of sqrt(abs(x)) would be a NaN.
// CHECK-LABEL: @kink
// CHECK:       %[[ZERO:.*]] = kernel.constant 0.0
// CHECK:       %[[V:.*]] = kernel.load %x[%i]
// CHECK:       %[[SMOOTH:.*]] = kernel.ne %[[V]], %[[ZERO]]
// CHECK-NEXT:  %[[D:.*]] = kernel.select %[[SMOOTH]], %{{.*}}, %[[ZERO]]
// CHECK:       kernel.scale %[[D]],
kernel.func @kink(%x: !floats, %y: !floats, %i: i32) {
  %v = kernel.load %x[%i] : f32
  %size = kernel.abs %v : f32
  kernel.accumulate %y[%i], %size
  kernel.yield
}

// CHECK-LABEL: @cast_to_its_own_type
// CHECK-NEXT:  %[[D:.*]] = kernel.load %y_shadow[%i]
// CHECK-NEXT:  kernel.accumulate %x_shadow[%i], %[[D]]
kernel.func @cast_to_its_own_type(%x: !floats, %y: !floats, %i: i32) {
  %v = kernel.load %x[%i] : f32
  %same = kernel.bit_cast %v : f32
  kernel.accumulate %y[%i], %same
  kernel.yield
}

// CHECK-LABEL: @branch
// CHECK-NEXT:  %[[D:.*]] = kernel.load %y_shadow[%i]
// CHECK-NEXT:  kernel.if %c {
// CHECK-NEXT:    kernel.accumulate %x_shadow[%i], %[[D]]
// CHECK-NEXT:    kernel.yield
// CHECK-NEXT:  }
// CHECK-NEXT:  kernel.yield
kernel.func @branch(%x: !floats, %y: !floats, %i: i32, %c: i1, %other: f32) {
  %r = kernel.if %c : f32 {
    %v = kernel.load %x[%i] : f32
    kernel.yield %v
  } else {
    kernel.yield %other
  }
  kernel.accumulate %y[%i], %r
  kernel.yield
}

// CHECK-LABEL: @sum
// CHECK-NEXT:  %[[D:.*]] = kernel.load %y_shadow[%n]
// CHECK-NEXT:  kernel.loop %[[J:.*]] < %n {
// CHECK-NEXT:    kernel.accumulate %x_shadow[%[[J]]], %[[D]]
// CHECK-NEXT:    kernel.yield %go
kernel.func @sum(%x: !floats, %y: !floats, %n: i32, %start: f32, %go: i1) {
  %total = kernel.loop %j < %n (%s = %start) {
    %v = kernel.load %x[%j] : f32
    %next = kernel.add %s, %v : f32
    kernel.yield %go, %next
  }
  kernel.accumulate %y[%n], %total
  kernel.yield
}

// Trips that store to elements of their own are not reversed either.
// CHECK-LABEL: @independent_trips
// CHECK-NOT:   kernel.local
// CHECK:       kernel.loop %[[J:.*]] < %n {
// CHECK-NEXT:    %[[D:.*]] = kernel.load %y_shadow[%{{.*}}, %[[J]]]
// CHECK:         kernel.accumulate %x_shadow[%[[J]]], %[[D]]
kernel.func @independent_trips(%x: !floats, %y: !kernel.array<f32[?, ?], [?, 4]>, %n: i32, %go: i1) {
  %i = kernel.thread_id {axis = 0} : i32
  kernel.loop %j < %n {
    %v = kernel.load %x[%j] : f32
    kernel.store %y[%i, %j], %v
    kernel.yield %go
  }
  kernel.yield
}

// They are if one reads what another has stored, or overwrites it.
// CHECK-LABEL: @shifted_trips
// CHECK:       kernel.common_bound
kernel.func @shifted_trips(%y: !kernel.array<f32[?, ?], [?, 4]>, %n: i32, %go: i1) {
  %i = kernel.thread_id {axis = 0} : i32
  %one = kernel.constant 1 : i32
  kernel.loop %j < %n {
    %next = kernel.add %j, %one : i32
    %v = kernel.load %y[%i, %j] : f32
    kernel.store %y[%i, %next], %v
    kernel.yield %go
  }
  kernel.yield
}

// CHECK-LABEL: @overwriting_trips
// CHECK:       kernel.common_bound
kernel.func @overwriting_trips(%x: !floats, %y: !kernel.array<f32[?, ?], [?, 4]>, %n: i32, %go: i1) {
  %i = kernel.thread_id {axis = 0} : i32
  kernel.loop %j < %n {
    %v = kernel.load %x[%j] : f32
    kernel.store %y[%i, %n], %v
    kernel.yield %go
  }
  kernel.yield
}

// Of a minimum, only the trip that won is reversed.
// CHECK-LABEL: @minimum
// CHECK-NOT:   kernel.local
// CHECK:       kernel.loop %{{.*}} < %n
// CHECK-NOT:     kernel.accumulate
// CHECK:       }
// CHECK:       kernel.load %y_shadow[%n]
// CHECK:       %[[WINNER:.*]] = kernel.min %{{.*}} : i32
// CHECK:       kernel.accumulate %x_shadow[%[[WINNER]]]
kernel.func @minimum(%x: !floats, %y: !floats, %n: i32, %start: f32, %go: i1) {
  %least = kernel.loop %j < %n (%m = %start) {
    %v = kernel.load %x[%j] : f32
    %next = kernel.min %m, %v : f32
    kernel.yield %go, %next
  }
  kernel.accumulate %y[%n], %least
  kernel.yield
}

// Each of these looks like a sum, but a trip's derivative depends on the later trips.
// CHECK-LABEL: @alternating
// CHECK:       kernel.common_bound
kernel.func @alternating(%x: !floats, %y: !floats, %n: i32, %start: f32, %go: i1) {
  %total = kernel.loop %j < %n (%s = %start) {
    %v = kernel.load %x[%j] : f32
    %next = kernel.sub %v, %s : f32
    kernel.yield %go, %next
  }
  kernel.accumulate %y[%n], %total
  kernel.yield
}

// CHECK-LABEL: @sum_with_resets
// CHECK:       kernel.common_bound
kernel.func @sum_with_resets(%x: !floats, %y: !floats, %n: i32, %start: f32, %go: i1) {
  %total = kernel.loop %j < %n (%s = %start) {
    %v = kernel.load %x[%j] : f32
    %more = kernel.add %s, %v : f32
    %reset = kernel.isnan %v : i1
    %next = kernel.select %reset, %start, %more : f32
    kernel.yield %go, %next
  }
  kernel.accumulate %y[%n], %total
  kernel.yield
}

// CHECK-LABEL: @prefix_sums
// CHECK:       kernel.common_bound
kernel.func @prefix_sums(%x: !floats, %y: !floats, %n: i32, %start: f32, %go: i1) {
  %total = kernel.loop %j < %n (%s = %start) {
    %v = kernel.load %x[%j] : f32
    %next = kernel.add %s, %v : f32
    kernel.accumulate %y[%j], %next
    kernel.yield %go, %next
  }
  kernel.yield
}

// CHECK-LABEL: @product
// CHECK:       %[[STACK:.*]] = kernel.local : !kernel.local<f32, 1025>
// CHECK:       kernel.loop %{{.*}} < %n (%[[S:[0-9]+]] = %start
// CHECK:         kernel.set %[[STACK]], %{{.*}}, %[[S]]
// CHECK:       kernel.load %y_shadow[%n]
// CHECK:       kernel.get %[[STACK]]
// CHECK:       kernel.accumulate %x_shadow[
kernel.func @product(%x: !floats, %y: !floats, %n: i32, %start: f32, %go: i1) {
  %total = kernel.loop %j < %n (%s = %start) {
    %v = kernel.load %x[%j] : f32
    %next = kernel.mul %s, %v : f32
    kernel.yield %go, %next
  }
  kernel.accumulate %y[%n], %total
  kernel.yield
}

// Of the threads that wrote the final value, only the first finds a derivative there.
// CHECK-LABEL: @winner
// CHECK:       %[[V:.*]] = kernel.load %x[%i]
// CHECK-NEXT:  %[[FINAL:.*]] = kernel.load %y_final[%i]
// CHECK-NEXT:  %[[WON:.*]] = kernel.eq %[[FINAL]], %[[V]]
// CHECK-NEXT:  %[[D:.*]] = kernel.if %[[WON]]
// CHECK-NEXT:    kernel.atomic %y_shadow[%i], %{{.*}} {kind = "exch"}
// CHECK:       kernel.accumulate %x_shadow[%i], %[[D]]
kernel.func @winner(%x: !floats, %y: !floats, %i: i32, %y_final: !floats) attributes {extras = [#kernel.extra<final 1>]} {
  %v = kernel.load %x[%i] : f32
  kernel.mark_winner %y[%i], %v {compare = "values"}
  kernel.yield
}

// A tangent has won only if its value has too.
// CHECK-LABEL: @winning_tangent
// CHECK:       kernel.load %d_final[%i]
// CHECK:       kernel.load %y_final[%i]
// CHECK:       %[[WON:.*]] = kernel.and
// CHECK-NEXT:  kernel.if %[[WON]]
// CHECK-NEXT:    kernel.atomic %d_shadow[%i], %{{.*}} {kind = "exch"}
kernel.func @winning_tangent(%d: !floats, %y: !floats, %locks: !kernel.array<ui32[?], [4]>, %i: i32, %v: f32, %d_final: !floats, %y_final: !floats) attributes {extras = [#kernel.extra<final 0>, #kernel.extra<final 1>]} {
  kernel.compare_and_store %d[%i], %v, %y, %v, %locks {compare = "values", resolved}
  kernel.yield
}

// CHECK-LABEL: @detached
// CHECK-NOT:   extras
// CHECK-NEXT:  kernel.yield
kernel.func @detached(%x: !floats, %y: !floats, %i: i32) attributes {active = [0], seeded = [1]} {
  %v = kernel.load %x[%i] : f32
  %cut = kernel.detach %v : f32
  kernel.accumulate %y[%i], %cut
  kernel.yield
}

// -----

!floats = !kernel.array<f32[?], [4]>
kernel.func @colliding(%x: !floats, %y: !floats, %i: i32) {
  %v = kernel.load %x[%i] : f32
  // expected-error @below {{run resolve-write-conflicts first}}
  kernel.store %y[%i], %v
  kernel.yield
}

// -----

!floats = !kernel.array<f32[?], [4]>
kernel.func @overwritten(%x: !floats, %y: !floats, %i: i32, %c: f32) {
  kernel.accumulate %x[%i], %c
  // expected-error @below {{run plan-residuals and load-residuals first}}
  %v = kernel.load %x[%i] : f32
  %s = kernel.sin %v : f32
  kernel.accumulate %y[%i], %s
  kernel.yield
}

// -----

!floats = !kernel.array<f32[?], [4]>
kernel.func @bit_work(%x: !floats, %y: !floats, %i: i32) {
  %v = kernel.load %x[%i] : f32
  %bits = kernel.bit_cast %v : i32
  %more = kernel.add %bits, %i : i32
  // expected-error @below {{cast from bits}}
  %w = kernel.bit_cast %more : f32
  kernel.accumulate %y[%i], %w
  kernel.yield
}

// -----

!floats = !kernel.array<f32[?], [4]>
kernel.func @local(%x: !floats, %y: !floats, %i: i32) {
  %stack = kernel.local : !kernel.local<f32, 4>
  %v = kernel.load %x[%i] : f32
  kernel.set %stack, %i, %v
  // expected-error @below {{locals of an adjoint cannot be reversed again}}
  %w = kernel.get %stack, %i : f32
  kernel.accumulate %y[%i], %w
  kernel.yield
}

// -----

// expected-error @below {{autodiff-reverse: it takes a function at stage thread}}
kernel.func @lowered(%address: i64, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  machine.store %address, %v
  kernel.yield
}

// -----

kernel.func @unexpanded_draw() {
  // expected-error @below {{a random number cannot be replayed: run expand-random first}}
  %u = kernel.random {kind = "uniform"} : f32
  kernel.yield
}

// -----

kernel.func @unexpanded_gradient(%x: f32) {
  // expected-error @below {{run expand-gradients first}}
  %v = kernel.grad_begin %x : f32
  %g = kernel.gradient %v, %v : f32
  kernel.yield
}
