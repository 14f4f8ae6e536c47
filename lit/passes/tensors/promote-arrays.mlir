// RUN: kopt %s -p promote-arrays --split-input-file --verify-diagnostics | filecheck %s

// A loop that writes the array carries its contents, and each access is checked.
// CHECK-LABEL: @histogram
// CHECK-NOT: tensor.alloc
// CHECK: %[[START:\w+]] = tensor.splat %v : tensor<40xf32>
// CHECK-NEXT: %[[END:\w+]] = kernel.loop %[[K:\w+]] < %n (%[[OLD:\w+]] = %[[START]]) {
// CHECK-NEXT: kernel.in_range %[[K]]
// CHECK-NEXT: kernel.check {{.*}}out of bounds for bins
// CHECK-NEXT: %[[NEW:\w+]] = tensor.insert %[[OLD]], %v, %[[K]] {add}
// CHECK-NEXT: kernel.yield %{{\w+}}, %[[NEW]]
// CHECK: %[[READ:\w+]] = tensor.extract %[[END]], %n : f32
// CHECK-NEXT: kernel.store %y[], %[[READ]]
kernel.func @histogram(%y: !kernel.array<f32[], []>, %v: f32, %n: i32) {
  %bins = tensor.alloc {name = "bins", number = 9, extents = #tensor.integers<[40]>} : !kernel.array<f32[?], [?], local>
  %go = kernel.constant true : i1
  tensor.fill %bins, %v
  kernel.loop %k < %n {
    kernel.accumulate %bins[%k], %v
    kernel.yield %go
  }
  %read = kernel.load %bins[%n] : f32
  kernel.store %y[], %read
  kernel.yield
}

// -----

// A function that shares the array is inlined, and an atomic on it is a plain update.
// CHECK-LABEL: @shared
// CHECK-NOT: kernel.function
// CHECK: %[[ALL:\w+]] = tensor.splat %n
// CHECK-NEXT: %[[MOST:\w+]] = kernel.max %n, %n
// CHECK-NEXT: tensor.insert %[[ALL]], %[[MOST]], %n
kernel.func @shared(%n: i32) attributes {unchecked} {
  %a = tensor.alloc {name = "a", number = 9, extents = #tensor.integers<[4]>} : !kernel.array<i32[?], [?], local>
  %raise = kernel.function {name = "raise"} (%j: i32) {
    %old = kernel.atomic %a[%j], %j {kind = "max"} : i32
    kernel.yield
  }
  tensor.fill %a, %n
  kernel.call %raise, %n
  kernel.yield
}

// -----

kernel.func @no_extent() {
  // expected-error @below {{an extent for each open axis}}
  %a = tensor.alloc {name = "a", number = 9, extents = #tensor.integers<[4]>} : !kernel.array<i32[?, ?], [?, ?], local>
  kernel.yield
}
