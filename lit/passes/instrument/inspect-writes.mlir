// RUN: kopt %s -p 'inspect-writes{arrays=0},simplify' --split-input-file --verify-diagnostics | filecheck %s
// RUN: kopt %s -p 'inspect-writes{arrays=0 output=stores},simplify' --split-input-file --verify-diagnostics | filecheck %s --check-prefix STORES
// RUN: not kopt %s -p 'inspect-writes{output=table}' --split-input-file 2>&1 | filecheck %s --check-prefix OPTION

// OPTION: output must be one of list, stores

// CHECK-LABEL: @scale
// CHECK-SAME:  extras = [#kernel.extra<count 0>, #kernel.extra<places 0>, #kernel.extra<values 0>]
// CHECK:       %[[J:.*]] = kernel.load %at[
// CHECK-NEXT:  %[[OLD:.*]] = kernel.load %x[%[[J]]]
// CHECK-NEXT:  %[[N:.*]] = kernel.atomic %count_0_[], {{.*}} {kind = "add"}
// CHECK:       kernel.if
// CHECK-NEXT:    kernel.store %places_0_[%[[N]]], %[[J]]
// CHECK-NEXT:    kernel.store %values_0_[%[[N]]], %[[OLD]]
// CHECK-NOT:   kernel.store
// CHECK-NOT:   kernel.sin
// STORES-LABEL: @scale
// STORES:       %[[ZERO:.*]] = kernel.constant 0.0
// STORES:       %[[J:.*]] = kernel.load %at[
// STORES-NEXT:  kernel.store %x[%[[J]]], %[[ZERO]]
// STORES-NEXT:  kernel.yield
kernel.func @scale(%x: !kernel.array<f32[?], [4]>, %at: !kernel.array<i32[?], [4]>, %v: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.load %at[%i] : i32
  %s = kernel.sin %v : f32
  kernel.store %x[%j], %s
  kernel.store %at[%i], %i
  kernel.yield
}

// -----

kernel.func @append(%x: !kernel.array<f32[?], [4]>, %used: !kernel.array<i32[], []>, %v: f32) {
  %one = kernel.constant 1 : i32
  // expected-error @below {{where the kernel writes depends on this}}
  %slot = kernel.atomic %used[], %one {kind = "add"} : i32
  kernel.store %x[%slot], %v
  kernel.yield
}

// -----

// expected-error @below {{there is no array 0}}
kernel.func @nothing() {
  kernel.yield
}

// -----

kernel.func @cannot_be_replayed(%x: !kernel.array<f32[?], [4]>, %i: i32) {
  // expected-error @below {{kernel.random can be neither replayed nor left out}}
  %u = kernel.random {kind = "uniform"} : f32
  kernel.store %x[%i], %u
  kernel.yield
}
