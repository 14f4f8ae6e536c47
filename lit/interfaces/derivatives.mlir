// Both modes refuse an op whose derivative or effects they do not know.
// DEFINE: %{opt} = %python %S/Inputs/kopt_with_test_ops.py %s --split-input-file --verify-diagnostics
// RUN: %{opt} -p autodiff-reverse,simplify | filecheck %s --check-prefix=REVERSE
// RUN: %{opt} -p autodiff-forward,simplify | filecheck %s --check-prefix=FORWARD
// RUN: %{opt} -p reverse
// RUN: %{opt} -p forward

// A registered op needs no change to any pass.
// REVERSE-LABEL: @registered
// REVERSE:       %[[D:.*]] = kernel.load %y_shadow[%[[I:.*]]] :
// REVERSE-NEXT:  %[[E:.*]] = kernel.neg %[[D]]
// REVERSE-NEXT:  kernel.accumulate %x_shadow[%[[I]]], %[[E]]
// FORWARD-LABEL: @registered
// FORWARD:       %[[D:.*]] = kernel.load %x_tangent[%[[I:.*]]] :
// FORWARD:       %[[E:.*]] = kernel.neg %[[D]]
// FORWARD:       kernel.accumulate %y_tangent[%[[I]]], %[[E]]
kernel.func @registered(%x: !kernel.array<f32[?], [4]>, %y: !kernel.array<f32[?], [4]>) {
  %i = kernel.thread_id {axis = 0} : i32
  %v = kernel.load %x[%i] : f32
  %w = test.flip %v : f32
  kernel.accumulate %y[%i], %w
  kernel.yield
}

// An unregistered pure op is a constant if its operands are.
// REVERSE-LABEL: @constant_operand
// REVERSE:       %[[S:.*]] = test.group_sum %c
// REVERSE:       kernel.scale %{{.*}}, %[[S]]
// FORWARD-LABEL: @constant_operand
// FORWARD:       %[[S:.*]] = test.group_sum %c
// FORWARD:       kernel.scale %{{.*}}, %[[S]]
kernel.func @constant_operand(%x: !kernel.array<f32[?], [4]>, %y: !kernel.array<f32[?], [4]>, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %v = kernel.load %x[%i] : f32
  %s = test.group_sum %c : f32
  %w = kernel.mul %v, %s : f32
  kernel.accumulate %y[%i], %w
  kernel.yield
}

// -----

// As a constant, it would silently drop the derivative.
kernel.func @varied_operand(%x: !kernel.array<f32[?], [4]>, %y: !kernel.array<f32[?], [4]>) {
  %i = kernel.thread_id {axis = 0} : i32
  %v = kernel.load %x[%i] : f32
  // expected-error @below {{the derivative of test.group_sum is not known}}
  %s = test.group_sum %v : f32
  kernel.accumulate %y[%i], %s
  kernel.yield
}

// -----

kernel.func @varied_in_a_later_trip(%x: !kernel.array<f32[?], [4]>, %y: !kernel.array<f32[?], [4]>, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %last = kernel.loop %j < %i (%s = %c) {
    // expected-error @below {{the derivative of test.group_sum is not known}}
    %t = test.group_sum %s : f32
    %v = kernel.load %x[%j] : f32
    %next = kernel.add %t, %v : f32
    %go = kernel.constant true : i1
    kernel.yield %go, %next
  }
  kernel.accumulate %y[%i], %last
  kernel.yield
}

// -----

kernel.func @new_kind_of_store(%y: !kernel.array<f32[?], [4]>) {
  %i = kernel.thread_id {axis = 0} : i32
  %v = kernel.load %y[%i] : f32
  %w = kernel.sin %v : f32
  // expected-error @below {{the derivative of test.stream is not known}}
  test.stream %y[%i], %w
  kernel.yield
}

// -----

// A replay would leave the barrier out of the adjoint.
kernel.func @barrier(%x: !kernel.array<f32[?], [4]>, %y: !kernel.array<f32[?], [4]>) {
  %i = kernel.thread_id {axis = 0} : i32
  %v = kernel.load %x[%i] : f32
  // expected-error @below {{the memory effects of test.barrier are not known}}
  test.barrier
  kernel.accumulate %y[%i], %v
  kernel.yield
}

// -----

// To know the effects is not to know what the adjoint must do in their place.
kernel.func @fence(%x: !kernel.array<f32[?], [4]>, %y: !kernel.array<f32[?], [4]>) {
  %i = kernel.thread_id {axis = 0} : i32
  %v = kernel.load %x[%i] : f32
  // expected-error @below {{the derivative of test.fence is not known}}
  test.fence
  kernel.accumulate %y[%i], %v
  kernel.yield
}
