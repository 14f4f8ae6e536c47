// A pass that must know which elements a kernel touches refuses an op that does not say.
// DEFINE: %{opt} = %python %S/Inputs/kopt_with_test_ops.py %s --split-input-file --verify-diagnostics
// RUN: %{opt} -p insert-bounds-checks | filecheck %s
// RUN: %{opt} -p print-footprints
// RUN: %{opt} -p plan-accumulation | filecheck %s --check-prefix=PLAN
// RUN: %{opt} -p 'inspect-writes{arrays=0}'
// RUN: %{opt} -p mark-accesses

// A new kind of access is checked, and a sum is not held back past it.
// CHECK-LABEL: @access
// CHECK:       kernel.check
// CHECK-NEXT:  kernel.accumulate
// CHECK:       kernel.check
// CHECK-NEXT:  test.stream
// PLAN:        kernel.accumulate %x[%i], %v {plan = {{.*}}atomic
kernel.func @access(%x: !kernel.array<f32[?], [4]>, %i: i32, %j: i32, %v: f32) {
  kernel.accumulate %x[%i], %v
  test.stream %x[%j], %v
  kernel.yield
}

// -----

kernel.func @anything(%x: !kernel.array<f32[?], [4]>) {
  // expected-error @below {{the memory effects of test.barrier are not known}}
  test.barrier
  kernel.yield
}

// -----

kernel.func @anywhere(%x: !kernel.array<f32[?], [4]>) {
  // expected-error @below {{the memory effects of test.clear are not known}}
  test.clear %x
  kernel.yield
}
