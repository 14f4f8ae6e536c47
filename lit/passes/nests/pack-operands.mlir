// RUN: kopt %s -p 'pack-operands{arrays=1 axes=1}' --split-input-file --verify-diagnostics | filecheck %s
// RUN: not kopt %s -p 'pack-operands{arrays=0,1 axes=0,1}' --split-input-file | filecheck %s --check-prefix=BOTH
// RUN: not kopt %s -p 'pack-operands{arrays=0,1 axes=0}' --split-input-file 2>&1 | filecheck %s --check-prefix=UNEVEN

// UNEVEN: it takes one axis for each array

// Positions count only arrays. The accesses keep their indices.
// CHECK-LABEL: @transposed
// CHECK-SAME:  (%x: !kernel.array<f32[?, ?], [?, 4]>, %i: i32, %w: !kernel.array<f32[?, ?], [?, 4], padded>, %j: i32)
// CHECK-NEXT:  %v = kernel.load %w[%i, %j]
// BOTH-LABEL:  @transposed
// BOTH-SAME:   (%x: !kernel.array<f32[?, ?], [4, ?]>, %i: i32, %w: !kernel.array<f32[?, ?], [?, 4], padded>, %j: i32)
kernel.func @transposed(%x: !kernel.array<f32[?, ?], [?, 4]>, %i: i32, %w: !kernel.array<f32[?, ?], [4, ?], padded>, %j: i32) {
  %v = kernel.load %w[%i, %j] : f32
  kernel.store %x[%i, %j], %v
  kernel.yield
}

// The scalars of an element come to lie together.
// CHECK-LABEL: @matrices
// CHECK-SAME:  %w: !kernel.array<f64[?, ?, 2, 3], [?, 48, 24, 8]>
kernel.func @matrices(%x: !kernel.array<f32[?], [4]>, %w: !kernel.array<f64[?, ?, 2, 3], [8, ?, ?, ?]>) {
  kernel.yield
}

// -----

// expected-error @below {{w has no axis 1 to pack along}}
kernel.func @components(%x: !kernel.array<f32[?], [4]>, %w: !kernel.array<f32[?, 3], [12, 4]>) {
  kernel.yield
}

// -----

// expected-error @below {{there is no array 1}}
kernel.func @one_array(%x: !kernel.array<f32[?], [4]>, %n: i32) {
  kernel.yield
}
