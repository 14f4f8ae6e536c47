// RUN: kopt %s -p lower-accesses,merge-in-warps --split-input-file --verify-diagnostics | kopt --split-input-file | filecheck %s

// The components of one element find their peers once, and only the first peer adds.
// CHECK-LABEL:   @shared_element
// CHECK:         llvm.nvvm.match.any
// CHECK:         kernel.loop
// CHECK-COUNT-3: llvm.nvvm.shfl.sync.idx
// CHECK:         llvm.nvvm.vote.any
// CHECK-NOT:     llvm.nvvm.match.any
// CHECK:         kernel.if
// CHECK-COUNT-2: machine.atomic
// CHECK-NEXT:    kernel.yield
kernel.func @shared_element(%x: !kernel.array<f32[?, 2], [8, 4]>, %j: i32, %v: f32) {
  kernel.accumulate %x[%j], %v, %v
  kernel.yield
}

// -----

// Neither addition is aggregated: in one the address varies, and the other's old value is used.
// CHECK-LABEL: @left_alone
// CHECK-NOT:   llvm.nvvm
kernel.func @left_alone(%x: !kernel.array<f32[?], [4]>, %j: i32, %v: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  kernel.accumulate %x[%i], %v
  %old = kernel.atomic %x[%j], %v {kind = "add"} : f32
  kernel.print %old {message = "{}"}
  kernel.yield
}

// -----

// expected-error @below {{not simd}}
kernel.func @vectorized(%v: f32) attributes {lanes = 4, stage = #kernel.stage<simd>} {
  kernel.yield
}
