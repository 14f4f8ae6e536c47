// RUN: kopt %s -p 'drop-prints' --split-input-file --verify-diagnostics | filecheck %s

// CHECK:      kernel.load
// CHECK-NEXT: kernel.store %x[%i], %v
kernel.func @copy(%x: !kernel.array<f32[?], [4]>, %y: !kernel.array<f32[?], [4]>) {
  %i = kernel.thread_id {axis = 0} : i32
  %v = kernel.load %y[%i] : f32
  kernel.print %v {message = "{}"}
  kernel.store %x[%i], %v
  kernel.store %y[%i], %v
  kernel.yield
}

// -----

// expected-error @below {{it takes a function at stage thread, not simd}}
kernel.func @lowered() attributes {lanes = 4, stage = #kernel.stage<simd>} {
  kernel.yield
}
