// RUN: kopt %s -p insert-bounds-checks --split-input-file --verify-diagnostics | filecheck %s

!floats = !kernel.array<f32[?], [4]>

// CHECK-LABEL: @named_as_the_user_did
// CHECK-NEXT:  %[[N:.*]] = kernel.dim %x {axis = 0
// CHECK-NEXT:  %[[OK:.*]] = kernel.in_range %i, %[[N]]
// CHECK-NEXT:  kernel.check %[[OK]], %i, %[[N]] {error = "bounds", message = "index {} is out of bounds for self.x, which has shape ({},)"}
// CHECK-NEXT:  kernel.load %x[%i]
kernel.func @named_as_the_user_did(%x: !floats, %i: i32) attributes {names = ["self.x", "i"]} {
  %v = kernel.load %x[%i] : f32
  kernel.yield
}

// CHECK-LABEL: @every_access
// CHECK:       kernel.check %{{.*}}, %i,
// CHECK-NEXT:  kernel.store
// CHECK:       kernel.check %{{.*}}, %j,
// CHECK-NEXT:  kernel.accumulate
// CHECK:       kernel.if %c
// CHECK:       kernel.check %{{.*}}, %k,
// CHECK-NEXT:  kernel.atomic
kernel.func @every_access(%x: !floats, %i: i32, %j: i32, %k: i32, %v: f32, %c: i1) {
  kernel.store %x[%i], %v
  kernel.accumulate %x[%j], %v
  kernel.if %c {
    %old = kernel.atomic %x[%k], %v {kind = "max"} : f32
    kernel.yield
  }
  kernel.yield
}

// CHECK-LABEL: @every_axis
// CHECK:       %[[ROWS:.*]] = kernel.dim %x {axis = 0
// CHECK:       %[[COLUMNS:.*]] = kernel.dim %x {axis = 1
// CHECK:       kernel.in_range %i, %[[ROWS]]
// CHECK-NEXT:  index ({}, {}) is out of bounds for x, which has shape ({}, {})
// CHECK-NEXT:  kernel.in_range %j, %[[COLUMNS]]
// CHECK-NEXT:  index ({}, {}) is out of bounds for x
// CHECK-NEXT:  kernel.in_range %k,
// CHECK-NEXT:  index {} is out of bounds for an element of x
kernel.func @every_axis(%x: !kernel.array<f32[?, ?, 3], [?, 12, 4]>, %i: i32, %j: i32, %k: i32) {
  %v = kernel.load %x[%i, %j, %k] : f32
  kernel.yield
}

// Narrowing the index could wrap it into range, so the extent is widened.
// CHECK-LABEL: @wide_index
// CHECK:       %[[N:.*]] = kernel.convert %{{.*}} : i64
// CHECK-NEXT:  kernel.in_range %i, %[[N]]
kernel.func @wide_index(%x: !floats, %i: i64) {
  %v = kernel.load %x[%i] : f32
  kernel.yield
}

// CHECK-LABEL: @shadow_is_measured_by_its_array
// CHECK-NEXT:  kernel.dim %x {axis = 0
kernel.func @shadow_is_measured_by_its_array(%x: !floats, %i: i32, %d: !floats) attributes {extras = [#kernel.extra<shadow 0>]} {
  %v = kernel.load %d[%i] : f32
  kernel.yield
}

// CHECK-LABEL: @cannot_fail
// CHECK-NOT:   kernel.check
kernel.func @cannot_fail(%x: !kernel.array<f32[3], [4]>, %loss: !kernel.array<f32[], []>) {
  %two = kernel.constant 2 : i32
  %v = kernel.load %x[%two] : f32
  kernel.accumulate %loss[], %v
  kernel.yield
}

// CHECK-LABEL: @opted_out
// CHECK-NEXT:  kernel.load
kernel.func @opted_out(%x: !floats, %i: i32) attributes {unchecked} {
  %v = kernel.load %x[%i] : f32
  kernel.yield
}

// -----

// expected-error @below {{insert-bounds-checks: it takes a function at stage thread}}
kernel.func @lowered(%address: i64, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  machine.store %address, %v
  kernel.yield
}
