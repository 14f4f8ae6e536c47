// RUN: kopt %s -p demote-atomics --split-input-file --verify-diagnostics | filecheck %s

!floats = !kernel.array<f32[?], [4]>
!ints = !kernel.array<i32[?], [4]>

// CHECK-LABEL: @own_element
// CHECK:       %[[OLD:.*]] = kernel.load %x[%i]
// CHECK-NEXT:  %[[NEW:.*]] = kernel.xor %[[OLD]], %v
// CHECK-NEXT:  kernel.store %x[%i], %[[NEW]]
// CHECK-NEXT:  kernel.store %y[%i], %[[OLD]]
kernel.func @own_element(%x: !ints, %y: !ints, %v: i32) {
  %i = kernel.thread_id {axis = 0} : i32
  %old = kernel.atomic %x[%i], %v {kind = "xor"} : i32
  kernel.store %y[%i], %old
  kernel.yield
}

// As with the atomic, a number replaces a NaN.
// CHECK-LABEL: @float_maximum
// CHECK:       %[[OLD:.*]] = kernel.load %x[%i]
// CHECK-NEXT:  %[[NAN:.*]] = kernel.isnan %[[OLD]]
// CHECK-NEXT:  %[[MAX:.*]] = kernel.max %[[OLD]], %v
// CHECK-NEXT:  kernel.select %[[NAN]], %v, %[[MAX]]
kernel.func @float_maximum(%x: !floats, %v: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %old = kernel.atomic %x[%i], %v {kind = "max"} : f32
  kernel.yield
}

// CHECK-LABEL: @compares_bits
// CHECK:       %[[OLD:.*]] = kernel.load %x[%i]
// CHECK-NEXT:  %[[A:.*]] = kernel.bit_cast %[[OLD]]
// CHECK-NEXT:  %[[B:.*]] = kernel.bit_cast %expected
// CHECK-NEXT:  %[[SAME:.*]] = kernel.eq %[[A]], %[[B]]
// CHECK-NEXT:  kernel.select %[[SAME]], %v, %[[OLD]]
kernel.func @compares_bits(%x: !floats, %expected: f32, %v: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %old = kernel.atomic %x[%i], %expected, %v {kind = "cas"} : f32
  kernel.yield
}

// Elements 3 * i to 3 * i + 2 of %x are the thread's own. The fourth of %y is its neighbour's too.
// CHECK-LABEL: @own_range
// CHECK:       kernel.store %x[
// CHECK:       kernel.atomic %y[
kernel.func @own_range(%x: !ints, %y: !ints, %v: i32, %go: i1) {
  %three = kernel.constant 3 : i32
  %four = kernel.constant 4 : i32
  %i = kernel.thread_id {axis = 0} : i32
  %base = kernel.mul %i, %three : i32
  kernel.loop %j < %three {
    %at = kernel.add %base, %j : i32
    %old = kernel.atomic %x[%at], %v {kind = "add"} : i32
    kernel.yield %go
  }
  kernel.loop %j < %four {
    %at = kernel.add %base, %j : i32
    %old = kernel.atomic %y[%at], %v {kind = "add"} : i32
    kernel.yield %go
  }
  kernel.yield
}

// CHECK-LABEL: @shared_by_a_row
// CHECK:       kernel.atomic
kernel.func @shared_by_a_row(%x: !ints, %v: i32) attributes {rank = 2} {
  %i = kernel.thread_id {axis = 0} : i32
  %old = kernel.atomic %x[%i], %v {kind = "add"} : i32
  kernel.yield
}

// CHECK-LABEL: @others_add_to_it
// CHECK:       kernel.atomic
kernel.func @others_add_to_it(%x: !ints, %j: i32) {
  %i = kernel.thread_id {axis = 0} : i32
  %old = kernel.atomic %x[%i], %j {kind = "add"} : i32
  kernel.accumulate %x[%j], %j
  kernel.yield
}

// CHECK-LABEL: @overlapping_views
// CHECK-COUNT-2: kernel.atomic
kernel.func @overlapping_views(%x: !ints, %y: !ints, %v: i32) attributes {aliases = [0, 0]} {
  %i = kernel.thread_id {axis = 0} : i32
  %a = kernel.atomic %x[%i], %v {kind = "add"} : i32
  %b = kernel.atomic %y[%i], %v {kind = "add"} : i32
  kernel.yield
}

// -----

// expected-error @below {{demote-atomics: it takes a function at stage thread}}
kernel.func @lowered(%address: i64, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  machine.store %address, %v
  kernel.yield
}
