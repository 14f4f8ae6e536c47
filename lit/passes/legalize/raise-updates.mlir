// RUN: kopt %s -p raise-updates --split-input-file --verify-diagnostics | filecheck %s

!floats = !kernel.array<f32[?], [4]>
!ints = !kernel.array<i32[?], [4]>

// The two loads of the index are equal.
// CHECK-LABEL: @histogram
// CHECK-NOT:   kernel.load %h
// CHECK:       %[[MINUS:.*]] = kernel.neg %v
// CHECK-NEXT:  kernel.accumulate %h[%{{.*}}], %u
// CHECK-NEXT:  kernel.accumulate %h[%{{.*}}], %[[MINUS]]
// CHECK-NEXT:  kernel.yield
kernel.func @histogram(%h: !floats, %at: !ints, %u: f32, %v: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %k = kernel.load %at[%i] : i32
  %old = kernel.load %h[%k] : f32
  %more = kernel.add %u, %old : f32
  %new = kernel.sub %more, %v : f32
  %again = kernel.load %at[%i] : i32
  kernel.store %h[%again], %new
  kernel.yield
}

// CHECK-LABEL: @bits
// CHECK-NEXT:  kernel.atomic %h[%k], %v {kind = "or"}
// CHECK-NEXT:  kernel.yield
kernel.func @bits(%h: !ints, %k: i32, %v: i32) {
  %old = kernel.load %h[%k] : i32
  %new = kernel.or %old, %v : i32
  kernel.store %h[%k], %new
  kernel.yield
}

// If the indices are equal, the second store undoes the first.
// CHECK-LABEL: @interleaved
// CHECK:       kernel.accumulate %h[%k], %u
// CHECK-NEXT:  %[[SAME:.*]] = kernel.eq %j, %k
// CHECK-NEXT:  %[[UNDONE:.*]] = kernel.select %[[SAME]], %u
// CHECK-NEXT:  %[[TERM:.*]] = kernel.sub %v, %[[UNDONE]]
// CHECK-NEXT:  kernel.accumulate %h[%j], %[[TERM]]
kernel.func @interleaved(%h: !ints, %k: i32, %j: i32, %u: i32, %v: i32) {
  %a = kernel.load %h[%k] : i32
  %b = kernel.load %h[%j] : i32
  %c = kernel.add %a, %u : i32
  %d = kernel.add %b, %v : i32
  kernel.store %h[%k], %c
  kernel.store %h[%j], %d
  kernel.yield
}

// In turn: a thread's own element, a term that depends on the element, a sum that has another use, and a
// store in between.
// CHECK-LABEL: @kept
// CHECK-NOT:   kernel.accumulate
kernel.func @kept(%a: !floats, %b: !floats, %c: !floats, %d: !floats, %k: i32, %j: i32, %v: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %own = kernel.load %a[%i] : f32
  %own_sum = kernel.add %own, %v : f32
  kernel.store %a[%i], %own_sum

  %first = kernel.load %b[%k] : f32
  %second = kernel.load %b[%k] : f32
  %term = kernel.mul %second, %v : f32
  %grown = kernel.add %first, %term : f32
  kernel.store %b[%k], %grown

  %count = kernel.load %c[%k] : f32
  %ticket = kernel.add %count, %v : f32
  kernel.store %c[%k], %ticket
  kernel.store %a[%i], %ticket

  %stale = kernel.load %d[%k] : f32
  kernel.store %d[%j], %v
  %late = kernel.add %stale, %v : f32
  kernel.store %d[%k], %late
  kernel.yield
}

// CHECK-LABEL: @digits_of_the_thread
// CHECK-NOT:   kernel.accumulate
kernel.func @digits_of_the_thread(%a: !kernel.array<f32[?, ?], [?, 4]>, %m: i32, %v: f32) {
  %t = kernel.thread_id {axis = 0} : i32
  %i = kernel.floordiv %t, %m : i32
  %j = kernel.mod %t, %m : i32
  %old = kernel.load %a[%i, %j] : f32
  %new = kernel.add %old, %v : f32
  kernel.store %a[%i, %j], %new
  kernel.yield
}

// -----

// expected-error @below {{raise-updates: it takes a function at stage thread}}
kernel.func @lowered(%address: i64, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  machine.store %address, %v
  kernel.yield
}
