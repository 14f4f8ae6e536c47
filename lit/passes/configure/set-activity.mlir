// RUN: kopt %s -p 'set-activity{active=1}' --split-input-file --verify-diagnostics | filecheck %s
// RUN: kopt %s -p 'set-activity{active seeded=0,1}' --split-input-file --verify-diagnostics | filecheck %s --check-prefix EMPTY

// CHECK: @copy({{.*}}active = [1 : i64]
// CHECK-NOT: seeded
// EMPTY: @copy({{.*}}active = [], seeded = [0 : i64, 1 : i64]
kernel.func @copy(%x: !kernel.array<f32[?], [4]>, %y: !kernel.array<f32[?], [4]>) {
  %i = kernel.thread_id {axis = 0} : i32
  %v = kernel.load %y[%i] : f32
  kernel.store %x[%i], %v
  kernel.store %y[%i], %v
  kernel.yield
}

// -----

// expected-error @below {{there is no array 1}}
kernel.func @short(%x: !kernel.array<f32[?], [4]>) {
  kernel.yield
}
