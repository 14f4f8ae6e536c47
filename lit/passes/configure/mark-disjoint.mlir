// RUN: kopt %s -p 'mark-disjoint{arrays=1}' --split-input-file --verify-diagnostics | filecheck %s

// CHECK:      kernel.store %x[%i], %v{{$}}
// CHECK-NEXT: kernel.store %y[%i], %v {resolved}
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
