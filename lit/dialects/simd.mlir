// RUN: kopt %s --split-input-file --verify-diagnostics | kopt --split-input-file | filecheck %s

// Each op prints as it was written.
kernel.func @all(%a: i64, %x: f32, %lane: i32) attributes {stage = #kernel.stage<simd>} {
  // CHECK: %v = simd.splat %x : vector<4xf32>
  %v = simd.splat %x : vector<4xf32>
  // CHECK: %lanes = simd.iota : vector<4xi64>
  %lanes = simd.iota : vector<4xi64>
  // CHECK: %one = simd.extract %v, %lane : f32
  %one = simd.extract %v, %lane : f32
  // CHECK: %w = simd.insert %v, %lane, %one : vector<4xf32>
  %w = simd.insert %v, %lane, %one : vector<4xf32>
  // CHECK: %total = simd.reduce %w {kind = "add"} : f32
  %total = simd.reduce %w {kind = "add"} : f32
  // CHECK: %halves = simd.fold %w : vector<2xf64>
  %halves = simd.fold %w : vector<2xf64>
  // CHECK: %narrow = simd.fold %w : vector<2xf32>
  %narrow = simd.fold %w : vector<2xf32>
  %mask = kernel.constant 1 : vector<4xi1>
  // CHECK: %p, %q = simd.load %a, %mask : vector<4xf32>, vector<4xf32>
  %p, %q = simd.load %a, %mask : vector<4xf32>, vector<4xf32>
  // CHECK: simd.store %lanes, %mask, %p, %q
  simd.store %lanes, %mask, %p, %q
  // CHECK: simd.add_to %a, %mask, %p
  simd.add_to %a, %mask, %p
  // CHECK: simd.add_totals %a, %p, %q
  simd.add_totals %a, %p, %q
  // CHECK: simd.add_totals %a, %p {cached}
  simd.add_totals %a, %p {cached}
  // CHECK: simd.pack %a, %mask, %p
  simd.pack %a, %mask, %p
  // CHECK: %bits = simd.bits %mask : ui64
  %bits = simd.bits %mask : ui64
  // CHECK: %first = simd.lowest %bits : i32
  %first = simd.lowest %bits : i32
  // CHECK: %spaced = simd.ramp %a, %a : vector<4xi64>
  %spaced = simd.ramp %a, %a : vector<4xi64>
  kernel.yield
}

// -----

kernel.func @splat(%x: f32) attributes {stage = #kernel.stage<simd>} {
  // expected-error @below {{the operand must be (f64), not (f32)}}
  %v = simd.splat %x : vector<4xf64>
  kernel.yield
}

// -----

kernel.func @iota() attributes {stage = #kernel.stage<simd>} {
  // expected-error @below {{i32 is not a vector}}
  %v = simd.iota : i32
  kernel.yield
}

// -----

kernel.func @extract(%x: f32, %lane: i32) attributes {stage = #kernel.stage<simd>} {
  %v = simd.splat %x : vector<4xf32>
  // expected-error @below {{the result must be (f32), not (i32)}}
  %y = simd.extract %v, %lane : i32
  kernel.yield
}

// -----

kernel.func @insert(%x: f32, %lane: i32) attributes {stage = #kernel.stage<simd>} {
  %v = simd.splat %x : vector<4xf32>
  // expected-error @below {{the scalar must be (f32), not (i32)}}
  %w = simd.insert %v, %lane, %lane : vector<4xf32>
  kernel.yield
}

// -----

kernel.func @fold(%x: f32) attributes {stage = #kernel.stage<simd>} {
  %v = simd.splat %x : vector<4xf32>
  // expected-error @below {{the result's length must divide the other's}}
  %y = simd.fold %v : vector<8xf64>
  kernel.yield
}

// -----

kernel.func @narrowing_fold(%x: f64) attributes {stage = #kernel.stage<simd>} {
  %v = simd.splat %x : vector<4xf64>
  // expected-error @below {{the result's floats must be no narrower}}
  %y = simd.fold %v : vector<2xf32>
  kernel.yield
}

// -----

kernel.func @reduce(%x: f32) attributes {stage = #kernel.stage<simd>} {
  %v = simd.splat %x : vector<4xf32>
  // expected-error @below {{each lane must be a boolean}}
  %y = simd.reduce %v {kind = "any"} : f32
  kernel.yield
}

// -----

kernel.func @short_mask(%a: i64) attributes {stage = #kernel.stage<simd>} {
  %mask = kernel.constant 1 : vector<4xi1>
  // expected-error @below {{it must move vectors as long as the mask}}
  %v = simd.load %a, %mask : vector<8xf32>
  kernel.yield
}

// -----

kernel.func @address(%x: f32) attributes {stage = #kernel.stage<simd>} {
  %v = simd.splat %x : vector<4xf32>
  %mask = kernel.constant 1 : vector<4xi1>
  // expected-error @below {{the address must be i64, or one per lane}}
  simd.store %v, %mask, %v
  kernel.yield
}

// -----

kernel.func @mask(%a: i64, %x: f32) attributes {stage = #kernel.stage<simd>} {
  %v = simd.splat %x : vector<4xf32>
  // expected-error @below {{each lane must be a boolean}}
  simd.add_to %a, %v, %v
  kernel.yield
}

// -----

kernel.func @odd_totals(%a: i64, %x: f32) attributes {stage = #kernel.stage<simd>} {
  %v = simd.splat %x : vector<6xf32>
  // expected-error @below {{it takes vectors of 4, 8, 16 or more lanes}}
  simd.add_totals %a, %v
  kernel.yield
}

// -----

kernel.func @cached_with_a_value(%a: i64, %x: f32) attributes {stage = #kernel.stage<simd>} {
  %v = simd.splat %x : vector<4xf32>
  // expected-error @below {{unit}}
  simd.add_totals %a, %v {cached = 1}
  kernel.yield
}

// -----

kernel.func @bits_of_numbers() attributes {stage = #kernel.stage<simd>} {
  %v = simd.iota : vector<4xi32>
  // expected-error @below {{vector<4xi32>}}
  %bits = simd.bits %v : ui64
  kernel.yield
}

// -----

kernel.func @narrow_bits() attributes {stage = #kernel.stage<simd>} {
  %mask = kernel.constant 1 : vector<4xi1>
  // expected-error @below {{the result must be (ui64), not (i32)}}
  %bits = simd.bits %mask : i32
  kernel.yield
}

// -----

kernel.func @lowest(%bits: ui64) attributes {stage = #kernel.stage<simd>} {
  // expected-error @below {{the result must be (i32), not (i64)}}
  %lane = simd.lowest %bits : i64
  kernel.yield
}

// -----

kernel.func @ramp(%p: i64) attributes {stage = #kernel.stage<simd>} {
  // expected-error @below {{the result must be (vector<4xi64>), not (vector<4xi32>)}}
  %spaced = simd.ramp %p, %p : vector<4xi32>
  kernel.yield
}
