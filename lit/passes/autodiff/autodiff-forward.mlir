// RUN: kopt %s -p autodiff-forward,simplify --split-input-file --verify-diagnostics | filecheck %s

!floats = !kernel.array<f32[?], [4]>

// CHECK-LABEL: @sine
// CHECK-SAME:  extras = [#kernel.extra<tangent 0>, #kernel.extra<tangent 2>]
// CHECK:       %[[V:.*]] = kernel.load %x[%[[I:.*]]]
// CHECK-NEXT:  %[[DV:.*]] = kernel.load %x_tangent[%[[I]]]
// CHECK-NEXT:  kernel.load %c[
// CHECK:       %[[COS:.*]] = kernel.cos %[[V]]
// CHECK-NEXT:  %[[DS:.*]] = kernel.scale %[[DV]], %[[COS]]
// CHECK:       kernel.store %y_tangent[%[[I]]], %[[DS]]
kernel.func @sine(%x: !floats, %c: !floats, %y: !floats) attributes {active = [0]} {
  %i = kernel.thread_id {axis = 0} : i32
  %v = kernel.load %x[%i] : f32
  %w = kernel.load %c[%i] : f32
  %s = kernel.sin %v : f32
  %t = kernel.add %s, %w : f32
  kernel.store %y[%i], %t
  kernel.yield
}

// -----

// A loop carries the tangent too, and a constant that is stored clears one.
// CHECK-LABEL: @power
// CHECK:       kernel.loop {{.*}} (%[[P:.*]] = %{{.*}}, %[[DP:.*]] = %[[ZERO:.*]]) {
// CHECK:         kernel.scale %[[DP]],
// CHECK:       kernel.store %x_tangent[%{{.*}}], %[[ZERO]]
kernel.func @power(%x: !kernel.array<f32[?], [4]>, %y: !kernel.array<f32[?], [4]>, %n: i32) {
  %i = kernel.thread_id {axis = 0} : i32
  %one = kernel.constant 1.0 : f32
  %go = kernel.constant 1 : i1
  %v = kernel.load %x[%i] : f32
  %r = kernel.loop %j < %n (%p = %one) {
    %q = kernel.mul %p, %v : f32
    kernel.yield %go, %q
  }
  kernel.accumulate %y[%i], %r
  kernel.store %x[%i], %one
  kernel.yield
}

// -----

!floats = !kernel.array<f32[?], [4]>

// CHECK-LABEL: @exchange
// CHECK-SAME:  extras = [#kernel.extra<owner 1>, #kernel.extra<tangent 0>, #kernel.extra<tangent 1>]
// CHECK:       %[[V:.*]] = kernel.load %x[%j]
// CHECK-NEXT:  %[[DV:.*]] = kernel.load %x_tangent[%j]
// CHECK-NEXT:  kernel.atomic %y[%j], %[[V]] {kind = "exch"}
// CHECK-NEXT:  kernel.compare_and_store %y_tangent[%j], %[[DV]], %y, %[[V]], %y_owner {compare = "bits"}
// CHECK-NEXT:  kernel.yield
kernel.func @exchange(%x: !floats, %y: !floats, %j: i32, %y_owner: !kernel.array<ui32[?], [4]>) attributes {extras = [#kernel.extra<owner 1>]} {
  %v = kernel.load %x[%j] : f32
  %old = kernel.atomic %y[%j], %v {kind = "exch", resolved} : f32
  kernel.mark_winner %y[%j], %v {compare = "bits"}
  kernel.yield
}

// -----

kernel.func @no_locks(%y: !kernel.array<f32[], []>, %v: f32) {
  // expected-error @below {{has no owner array}}
  kernel.mark_winner %y[], %v {compare = "bits"}
  kernel.yield
}

// -----

kernel.func @unmarked(%y: !kernel.array<f32[], []>, %v: f32) {
  // expected-error @below {{run resolve-write-conflicts first}}
  %old = kernel.atomic %y[], %v {kind = "max"} : f32
  kernel.yield
}

// -----

kernel.func @again(%d: !kernel.array<f32[], []>, %y: !kernel.array<f32[], []>, %locks: !kernel.array<ui32[], []>, %v: f32) {
  // expected-error @below {{has no tangent of its own}}
  kernel.compare_and_store %d[], %v, %y, %v, %locks {compare = "bits", resolved}
  kernel.yield
}

// -----

kernel.func @unclaimed(%x: !kernel.array<f32[?], [4]>, %y: !kernel.array<f32[], []>) {
  %i = kernel.thread_id {axis = 0} : i32
  %v = kernel.load %x[%i] : f32
  // expected-error @below {{run resolve-write-conflicts first}}
  kernel.store %y[], %v
  kernel.yield
}

// -----

kernel.func @running(%x: !kernel.array<f32[?], [4]>, %total: !kernel.array<f32[], []>) {
  %i = kernel.thread_id {axis = 0} : i32
  %v = kernel.load %x[%i] : f32
  // expected-error @below {{depends on the order}}
  %old = kernel.atomic %total[], %v {kind = "add"} : f32
  kernel.store %x[%i], %old
  kernel.yield
}

// -----

kernel.func @unexpanded_gradient(%x: f32) {
  // expected-error @below {{run expand-gradients first}}
  %v = kernel.grad_begin %x : f32
  %g = kernel.gradient %v, %v : f32
  kernel.yield
}
