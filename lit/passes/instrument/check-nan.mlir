// RUN: kopt %s -p check-nan --split-input-file --verify-diagnostics | filecheck %s

!floats = !kernel.array<f32[?], [4]>

// The quotient is the origin unless an operand has one, and the select passes on only the origin of what it picks.
// CHECK-LABEL: @quotient
// CHECK:       %[[VERDICT:.*]] = kernel.local : !kernel.local<i32, 1>
// CHECK:       %[[I:.*]] = kernel.thread_id
// CHECK:       %[[Q:.*]] = kernel.div %a, %b
// CHECK-NEXT:  %[[FINITE:.*]] = kernel.isfinite %[[Q]]
// CHECK-NEXT:  %[[ORIGIN:.*]] = kernel.select %[[FINITE]], %[[NONE:.*]], %[[LINE:.*]] : i32
// CHECK-NEXT:  %[[D:.*]] = kernel.select %keep, %[[Q]], %a
// CHECK-NEXT:  kernel.select %keep, %[[ORIGIN]], %[[NONE]] : i32
// CHECK:       kernel.accumulate %x_shadow[%[[I]]], %[[D]]
// CHECK:       kernel.set %[[VERDICT]]
// CHECK:       %[[FOUND:.*]] = kernel.get %[[VERDICT]]
// CHECK-NEXT:  %[[SAME:.*]] = kernel.eq %[[FOUND]], %[[LINE]]
// CHECK-NEXT:  %[[OTHER:.*]] = kernel.not %[[SAME]]
// CHECK-NEXT:  kernel.check %[[OTHER]], %[[I]] {error = "gradient", message = "{{.*}} thread {} of kernel `quotient`{{.*}}"}
kernel.func @quotient(%x: !floats, %a: f32, %b: f32, %keep: i1, %x_shadow: !floats)
    attributes {extras = [#kernel.extra<shadow 0>]} {
  %i = kernel.thread_id {axis = 0} : i32
  %q = kernel.div %a, %b : f32
  %d = kernel.select %keep, %q, %a : f32
  kernel.accumulate %x_shadow[%i], %d
  kernel.yield
}

// CHECK-LABEL: @carried
// CHECK:       kernel.loop %{{.*}} < %n (%{{.*}} = %a, %[[ORIGIN:.*]] = %{{.*}}) {
// CHECK:         kernel.eq %[[ORIGIN]]
kernel.func @carried(%x: !floats, %a: f32, %n: i32, %x_shadow: !floats) attributes {extras = [#kernel.extra<shadow 0>]} {
  %true = kernel.constant 1 : i1
  %d = kernel.loop %k < %n (%s = %a) {
    %t = kernel.mul %s, %s : f32
    kernel.yield %true, %t
  }
  kernel.accumulate %x_shadow[%n], %d
  kernel.yield
}

// -----

// expected-error @below {{it takes an adjoint}}
kernel.func @primal(%x: !kernel.array<f32[?], [4]>) {
  kernel.yield
}
