// RUN: kopt %s -p 'set-aliasing{groups=0,0 must_alias=0,0}' --split-input-file --verify-diagnostics | filecheck %s
// RUN: not kopt %s -p 'set-aliasing{groups=1,1}' --split-input-file 2>&1 | filecheck %s --check-prefix ORDER

// ORDER: an entry of groups must name its own array or an earlier one

// CHECK: @copy({{.*}}aliases = [0 : i64, 0 : i64]
// CHECK: kernel.check {{.*}}out of bounds for y
// CHECK-NEXT: %v = kernel.load %x[%i]
// CHECK-NOT: %y
kernel.func @copy(%x: !kernel.array<f32[?], [4]>, %y: !kernel.array<f32[?], [4]>) {
  %i = kernel.thread_id {axis = 0} : i32
  %v = kernel.load %y[%i] : f32
  kernel.store %x[%i], %v
  kernel.store %y[%i], %v
  kernel.yield
}

// -----

// expected-error @below {{groups needs one entry for each of the 1 arrays}}
kernel.func @short(%x: !kernel.array<f32[?], [4]>) {
  kernel.yield
}
