// RUN: kopt %s -p math-to-libdevice --split-input-file --verify-diagnostics | kopt --split-input-file | filecheck %s

// CHECK-LABEL: @functions
// CHECK-NEXT:  %[[SIN:.*]] = machine.function %x {callee = "__nv_sinf"} : f32
// CHECK-NEXT:  %[[POW:.*]] = machine.function %y, %y {callee = "__nv_pow"} : f64
// CHECK-NEXT:  kernel.sqrt %[[SIN]]
// CHECK-NEXT:  kernel.floor %[[POW]]
kernel.func @functions(%x: f32, %y: f64) attributes {stage = #kernel.stage<addressed>} {
  %sine = kernel.sin %x : f32
  %power = kernel.pow %y, %y : f64
  %root = kernel.sqrt %sine : f32
  %whole = kernel.floor %power : f64
  kernel.yield
}

// -----

// expected-error @below {{it takes a function at stage addressed or cuda_thread, not simd}}
kernel.func @lanes(%x: f32) attributes {stage = #kernel.stage<simd>} {
  %v = simd.splat %x : vector<4xf32>
  %y = kernel.exp %v : vector<4xf32>
  kernel.yield
}
