// RUN: kopt %s -p 'cache-lane-sums{long_rows=true}' --split-input-file --verify-diagnostics | filecheck %s
// RUN: kopt %s -p cache-lane-sums --split-input-file --verify-diagnostics | filecheck %s --check-prefix=SMALL

// SMALL-NOT: {cached}

!floats = !kernel.array<f32[?], [4]>

// Only a sum for a private copy may wait, and only if its record has at most 16 scalars.
// CHECK-LABEL: @sums
// CHECK:       simd.add_totals %in_copy, %v, %v {cached}
// CHECK-NOT:   {cached}
kernel.func @sums(%x: !floats, %at: i64, %term: f64) attributes {lanes = 4, stage = #kernel.stage<simd>} {
  %v = simd.splat %term : vector<4xf64>
  %present, %origin = kernel.scratch %x : i1, i64
  %in_copy = kernel.add %origin, %at : i64
  %in_array = kernel.add %at, %at : i64
  simd.add_totals %in_copy, %v, %v
  simd.add_totals %in_array, %v
  simd.add_totals %at, %v
  simd.add_totals %in_copy, %v, %v, %v, %v, %v, %v, %v, %v, %v, %v, %v, %v, %v, %v, %v, %v, %v
  kernel.yield
}

// A tile has summed its terms in registers already.
// CHECK-LABEL: @jammed
// CHECK-NOT:   {cached}
kernel.func @jammed(%x: !floats, %at: i64, %term: f64) attributes {rank = 2, jam = [0, 2], lanes = 4, stage = #kernel.stage<simd>} {
  %v = simd.splat %term : vector<4xf64>
  %present, %origin = kernel.scratch %x : i1, i64
  %in_copy = kernel.add %origin, %at : i64
  simd.add_totals %in_copy, %v
  kernel.yield
}

// -----

// expected-error @below {{cache-lane-sums: it takes a function at stage}}
kernel.func @too_early() {
  kernel.yield
}
