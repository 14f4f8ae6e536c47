// RUN: kopt %s -p multiply-in-warps --split-input-file --verify-diagnostics | kopt --split-input-file | filecheck %s

// A lane holds two of the 40 columns. Each takes 31 shuffles to gather, and each row 31 more.
// CHECK-LABEL:    @wide
// CHECK:          llvm.nvvm.match.any
// CHECK:          kernel.if
// CHECK-COUNT-62: llvm.nvvm.shfl.sync.bfly
// CHECK:          kernel.loop
// CHECK-COUNT-31: llvm.nvvm.shfl.sync.bfly
// CHECK-NOT:      llvm.nvvm.shfl
// CHECK-COUNT-2:  machine.add_to
// CHECK:          } else {
// CHECK-NOT:      llvm.nvvm
// CHECK:          machine.add_to
// CHECK-NOT:      machine.add_outer
kernel.func @wide(%a: i64) attributes {stage = #kernel.stage<addressed>} {
  %rows = kernel.local : !kernel.local<f32, 20>
  %columns = kernel.local : !kernel.local<f32, 40>
  machine.add_outer %a, %rows, %columns
  kernel.yield
}

// -----

// Three columns would leave most lanes idle, so the lanes share out the rows.
// CHECK-LABEL:    @narrow
// CHECK-COUNT-32: kernel.get %rows
// CHECK:          kernel.get %columns
kernel.func @narrow(%a: i64) attributes {stage = #kernel.stage<addressed>} {
  %rows = kernel.local : !kernel.local<f32, 20>
  %columns = kernel.local : !kernel.local<f32, 3>
  machine.add_outer %a, %rows, %columns
  kernel.yield
}

// -----

// expected-error @below {{not simd}}
kernel.func @vectorized(%v: f32) attributes {lanes = 4, stage = #kernel.stage<simd>} {
  kernel.yield
}
