// RUN: kopt %s -p lower-tensors --split-input-file --verify-diagnostics | filecheck %s

// Element-wise ops are fused, and the load is read in place.
// CHECK-LABEL: @fused
// CHECK-NOT: kernel.local
// CHECK: kernel.loop %[[C:\w+]] <
// CHECK-NEXT: %[[V:\w+]] = kernel.load %x[%[[I:\w+]], %[[C]]] : f32
// CHECK-NEXT: %[[S:\w+]] = kernel.sin %[[V]] : f32
// CHECK-NEXT: %[[P:\w+]] = kernel.mul %[[S]], %[[V]] : f32
// CHECK-NEXT: kernel.store %y[%[[I]], %[[C]]], %[[P]]
kernel.func @fused(%x: !kernel.array<f32[?, 64], [256, 4]>, %y: !kernel.array<f32[?, 64], [256, 4]>) {
  %i = kernel.thread_id {axis = 0} : i32
  %v = kernel.load %x[%i] : tensor<64xf32>
  %s = kernel.sin %v : tensor<64xf32>
  %p = kernel.mul %s, %v : tensor<64xf32>
  kernel.store %y[%i], %p
  kernel.yield
}

// -----

// One local serves the loop, the branch and the insertion.
// CHECK-LABEL: @in_place
// CHECK: %[[LOCAL:\w+]] = kernel.local : !kernel.local<f32, 64>
// CHECK-NOT: kernel.local
// CHECK: kernel.if %c {
// CHECK-NOT: kernel.loop
// CHECK: kernel.set %[[LOCAL]], %{{\w+}}, %s
// CHECK-NOT: kernel.local
// CHECK: kernel.store
kernel.func @in_place(%y: !kernel.array<f32[], []>, %s: f32, %n: i32, %c: i1) {
  %go = kernel.constant true : i1
  %zeros = kernel.constant 0.0 : tensor<64xf32>
  %end = kernel.loop %k < %n (%old = %zeros) {
    %new = kernel.if %c : tensor<64xf32> {
      %set = tensor.insert %old, %s, %k : tensor<64xf32>
      kernel.yield %set
    } else {
      kernel.yield %old
    }
    kernel.yield %go, %new
  }
  %v = tensor.extract %end, %n : f32
  kernel.store %y[], %v
  kernel.yield
}

// -----

// A tensor that is read after an insertion is copied first.
// CHECK-LABEL: @copied
// CHECK: %[[OLD:\w+]] = kernel.local
// CHECK: %[[NEW:\w+]] = kernel.local
// CHECK: kernel.set %[[NEW]], %{{\w+}}, %s
// CHECK: kernel.get %[[OLD]]
// CHECK: kernel.get %[[NEW]]
kernel.func @copied(%x: !kernel.array<f32[64], [4]>, %s: f32, %n: i32) {
  %old = kernel.load %x[] : tensor<64xf32>
  %new = tensor.insert %old, %s, %n : tensor<64xf32>
  %sum = kernel.add %old, %new : tensor<64xf32>
  kernel.store %x[], %sum
  kernel.yield
}

// -----

// Eight rows share each component of the vector.
// CHECK-LABEL: @blocked
// CHECK-SAME: product_bits = 32
// CHECK: kernel.get
// CHECK-COUNT-8: kernel.fma
// CHECK-NOT: kernel.fma
// CHECK: kernel.store
kernel.func @blocked(%w: !kernel.array<f32[64, 32], [128, 4]>, %x: !kernel.array<f32[?, 32], [128, 4]>, %y: !kernel.array<f32[?, 64], [256, 4]>) {
  %i = kernel.thread_id {axis = 0} : i32
  %m = kernel.load %w[] : tensor<64x32xf32>
  %v = kernel.load %x[%i] : tensor<32xf32>
  %p = tensor.matmul %m, %v : tensor<64xf32>
  kernel.store %y[%i], %p
  kernel.yield
}

// -----

// An outer product that is added to a shared matrix is never made.
// CHECK-LABEL: @outer
// CHECK: %[[ROWS:\w+]] = kernel.local : !kernel.local<f32, 64>
// CHECK: %[[COLUMNS:\w+]] = kernel.local : !kernel.local<f32, 32>
// CHECK: tensor.accumulate_outer %w[], %[[ROWS]], %[[COLUMNS]]
kernel.func @outer(%w: !kernel.array<f32[64, 32], [128, 4]>, %d: !kernel.array<f32[?, 64, 1], [256, 4, 4]>, %x: !kernel.array<f32[?, 1, 32], [128, 128, 4]>) {
  %i = kernel.thread_id {axis = 0} : i32
  %column = kernel.load %d[%i] : tensor<64x1xf32>
  %row = kernel.load %x[%i] : tensor<1x32xf32>
  %p = tensor.matmul %column, %row : tensor<64x32xf32>
  kernel.accumulate %w[], %p {plan = #kernel.plan<privatized>}
  kernel.yield
}

// -----

kernel.func @call(%s: f32) {
  // expected-error @below {{must be inlined first}}
  %f = kernel.function {name = "f"} (%v: tensor<64xf32>) {
    kernel.yield
  }
  %v = tensor.splat %s : tensor<64xf32>
  kernel.call %f, %v
  kernel.yield
}
