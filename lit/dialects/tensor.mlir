// Every op of the tensor dialect prints as it was parsed, and its verifier refuses what is malformed.
// RUN: kopt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK-LABEL: @values
kernel.func @values(%x: !kernel.array<f32[?, 2, 3], [24, 12, 4]>, %s: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %zero = kernel.constant 0 : i32
  // CHECK: %m = kernel.load %x[%i] : tensor<2x3xf32>
  %m = kernel.load %x[%i] : tensor<2x3xf32>
  // CHECK-NEXT: %v = tensor.splat %s : tensor<3xf32>
  %v = tensor.splat %s : tensor<3xf32>
  // CHECK-NEXT: %p = tensor.matmul %m, %v {strong_zero} : tensor<2xf32>
  %p = tensor.matmul %m, %v {strong_zero} : tensor<2xf32>
  // CHECK-NEXT: %linear = tensor.matmul %m, %v {slope = 0 : i64} : tensor<2xf32>
  %linear = tensor.matmul %m, %v {slope = 0} : tensor<2xf32>
  // CHECK-NEXT: %a, %b = tensor.unpack %p : f32, f32
  %a, %b = tensor.unpack %p : f32, f32
  // CHECK-NEXT: %q = tensor.pack %b, %a : tensor<2xf32>
  %q = tensor.pack %b, %a : tensor<2xf32>
  // CHECK-NEXT: %row = tensor.extract %m, %i, %zero {steps = #tensor.integers<[0, 1]>} : tensor<3xf32>
  %row = tensor.extract %m, %i, %zero {steps = #tensor.integers<[0, 1]>} : tensor<3xf32>
  // CHECK-NEXT: %total = tensor.sum %row : f32
  %total = tensor.sum %row : f32
  // CHECK-NEXT: %r, %c = tensor.locate %m {kind = "max"} : i32, i32
  %r, %c = tensor.locate %m {kind = "max"} : i32, i32
  // CHECK-NEXT: %n = tensor.insert %m, %total, %r, %c {add} : tensor<2x3xf32>
  %n = tensor.insert %m, %total, %r, %c {add} : tensor<2x3xf32>
  // CHECK-NEXT: %junk = tensor.empty : tensor<3xf32>
  %junk = tensor.empty : tensor<3xf32>
  // CHECK-NEXT: %sines = kernel.sin %n : tensor<2x3xf32>
  %sines = kernel.sin %n : tensor<2x3xf32>
  // CHECK-NEXT: kernel.store %x[%i], %sines
  kernel.store %x[%i], %sines
  kernel.yield
}

// -----

// CHECK-LABEL: @arrays
kernel.func @arrays(%w: !kernel.array<f32[2, 3], [12, 4]>, %s: f32) {
  // CHECK: %a = tensor.alloc {name = "a", number = 7 : i64, extents = #tensor.integers<[8]>} : !kernel.array<f32[?], [?], local>
  %a = tensor.alloc {name = "a", number = 7, extents = #tensor.integers<[8]>} : !kernel.array<f32[?], [?], local>
  // CHECK-NEXT: tensor.fill %a, %s
  tensor.fill %a, %s
  %rows = kernel.local : !kernel.local<f32, 2>
  %columns = kernel.local : !kernel.local<f32, 3>
  // CHECK: tensor.accumulate_outer %w[], %rows, %columns {plan = #kernel.plan<privatized>}
  tensor.accumulate_outer %w[], %rows, %columns {plan = #kernel.plan<privatized>}
  kernel.yield
}

// -----

kernel.func @mismatch(%s: f32) {
  %v = tensor.splat %s : tensor<3xf32>
  %m = tensor.splat %s : tensor<3x2xf32>
  // expected-error @below {{the shapes do not match}}
  %p = tensor.matmul %m, %v : tensor<3xf32>
  kernel.yield
}

// -----

kernel.func @too_long(%s: f32, %k: i32) {
  %v = tensor.splat %s : tensor<3xf32>
  // expected-error @below {{the part does not fit in the tensor}}
  %p = tensor.extract %v, %k {steps = #tensor.integers<[2]>} : tensor<3xf32>
  kernel.yield
}

// -----

kernel.func @no_start(%s: f32) {
  %v = tensor.splat %s : tensor<3xf32>
  // expected-error @below {{the starts must be (i32), not ()}}
  %p = tensor.insert %v, %s : tensor<3xf32>
  kernel.yield
}

// -----

kernel.func @too_few(%s: f32) {
  // expected-error @below {{it takes 3 components, not 2}}
  %v = tensor.pack %s, %s : tensor<3xf32>
  kernel.yield
}

// -----

kernel.func @reshaping(%s: f32) {
  %v = tensor.splat %s : tensor<3xf32>
  // expected-error @below {{the shapes must match}}
  %w = kernel.convert %v : f64
  kernel.yield
}

// -----

kernel.func @large_block(%x: !kernel.array<f32[17], [4]>) {
  // expected-error @below {{the results must be (tensor<17xf32>)}}
  %v = kernel.load %x[] : f32
  kernel.yield
}

// -----

kernel.func @argument(%x: !kernel.array<f32[?], [4]>, %s: f32) {
  // expected-error @below {{the array must be local}}
  tensor.fill %x, %s
  kernel.yield
}
