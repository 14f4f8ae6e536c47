// RUN: kopt %s -p sink-loads --split-input-file --verify-diagnostics | filecheck %s

// The weights are loaded, and transposed, in the loop. The state is written, so its load stays.
// CHECK-LABEL: @recurrent
// CHECK-NOT: kernel.load %weights
// CHECK: kernel.load %state[]
// CHECK-NEXT: kernel.loop
// CHECK-NEXT: %[[W:\w+]] = kernel.load %weights[]
// CHECK-NEXT: %[[T:\w+]] = tensor.extract %[[W]]
// CHECK-NEXT: tensor.matmul %[[T]]
kernel.func @recurrent(%weights: !kernel.array<f32[20, 20], [80, 4]>, %state: !kernel.array<f32[20], [4]>, %n: i32) {
  %go = kernel.constant true : i1
  %zero = kernel.constant 0 : i32
  %w = kernel.load %weights[] : tensor<20x20xf32>
  %t = tensor.extract %w, %zero, %zero {steps = #tensor.integers<[0, 1], [1, 0]>} : tensor<20x20xf32>
  %x = kernel.load %state[] : tensor<20xf32>
  %y = kernel.loop %k < %n (%h = %x) {
    %next = tensor.matmul %t, %h : tensor<20xf32>
    kernel.yield %go, %next
  }
  kernel.store %state[], %y
  kernel.yield
}

// -----

// expected-error @below {{it takes a function at stage thread, not addressed}}
kernel.func @too_late() attributes {stage = #kernel.stage<addressed>} {
  kernel.yield
}
