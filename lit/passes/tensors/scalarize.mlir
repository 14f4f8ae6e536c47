// RUN: kopt %s -p scalarize --split-input-file --verify-diagnostics | filecheck %s

// CHECK-LABEL: @product
// CHECK: %[[A:\w+]], %[[B:\w+]], %[[C:\w+]], %[[D:\w+]] = kernel.load %m[] : f32, f32, f32, f32
// CHECK-NEXT: %[[X:\w+]], %[[Y:\w+]] = kernel.load %v[] : f32, f32
// CHECK-NEXT: %[[AX:\w+]] = kernel.mul %[[A]], %[[X]]
// CHECK-NEXT: %[[CY:\w+]] = kernel.mul %[[C]], %[[Y]]
// CHECK-NEXT: %[[FIRST:\w+]] = kernel.add %[[AX]], %[[CY]]
// CHECK-NEXT: %[[BX:\w+]] = kernel.mul %[[B]], %[[X]]
// CHECK-NEXT: %[[DY:\w+]] = kernel.mul %[[D]], %[[Y]]
// CHECK-NEXT: %[[SECOND:\w+]] = kernel.add %[[BX]], %[[DY]]
// CHECK-NEXT: kernel.store %v[], %[[FIRST]], %[[SECOND]]
kernel.func @product(%m: !kernel.array<f32[2, 2], [8, 4]>, %v: !kernel.array<f32[2], [4]>) {
  %zero = kernel.constant 0 : i32
  %a = kernel.load %m[] : tensor<2x2xf32>
  %x = kernel.load %v[] : tensor<2xf32>
  %t = tensor.extract %a, %zero, %zero {steps = #tensor.integers<[0, 1], [1, 0]>} : tensor<2x2xf32>
  %y = tensor.matmul %t, %x : tensor<2xf32>
  kernel.store %v[], %y
  kernel.yield
}

// -----

// A loop carries the components, and a run-time index selects among them.
// CHECK-LABEL: @indexed
// CHECK: kernel.loop %{{\w+}} < %n (%[[P:\w+]] = %s, %[[Q:\w+]] = %s) {
// CHECK: %[[NEW_P:\w+]] = kernel.select %{{\w+}}, %{{\w+}}, %[[P]]
// CHECK: %[[NEW_Q:\w+]] = kernel.select %{{\w+}}, %{{\w+}}, %[[Q]]
// CHECK-NEXT: kernel.yield %{{\w+}}, %[[NEW_P]], %[[NEW_Q]]
kernel.func @indexed(%s: f32, %n: i32) {
  %go = kernel.constant true : i1
  %start = tensor.splat %s : tensor<2xf32>
  %end = kernel.loop %k < %n (%old = %start) {
    %new = tensor.insert %old, %s, %k {add} : tensor<2xf32>
    kernel.yield %go, %new
  }
  kernel.yield
}

// -----

// A large tensor stays, with its small operands packed and its small results unpacked.
// CHECK-LABEL: @large
// CHECK: %[[W:\w+]] = kernel.load %w[] : tensor<2x40xf32>
// CHECK: %[[V:\w+]] = tensor.pack %s, %r : tensor<2xf32>
// CHECK-NEXT: %[[H:\w+]] = tensor.matmul %[[V]], %[[W]] : tensor<40xf32>
// CHECK-NEXT: %[[Y:\w+]] = tensor.matmul %[[W]], %[[H]] : tensor<2xf32>
// CHECK-NEXT: tensor.unpack %[[Y]] : f32, f32
kernel.func @large(%w: !kernel.array<f32[2, 40], [160, 4]>, %s: f32, %r: f32) {
  %m = kernel.load %w[] : tensor<2x40xf32>
  %v = tensor.pack %s, %r : tensor<2xf32>
  %h = tensor.matmul %v, %m : tensor<40xf32>
  %y = tensor.matmul %m, %h : tensor<2xf32>
  kernel.yield
}

// -----

// expected-error @below {{it takes a function at stage thread, not addressed}}
kernel.func @too_late() attributes {stage = #kernel.stage<addressed>} {
  kernel.yield
}
