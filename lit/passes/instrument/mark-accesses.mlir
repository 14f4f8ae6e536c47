// RUN: kopt %s -p mark-accesses --split-input-file --verify-diagnostics | filecheck %s

// Only x can race: `at` is never written, and each thread has its own element of y. Of the kernel's own
// accesses, only the load of the index remains. The table has an address, a load and a store in each row.
// CHECK-LABEL: @follow
// CHECK-SAME:  %marks_3_: !kernel.array<i64[?, 3], [24, 8]>
// CHECK-SAME:  extras = [#kernel.extra<marks 0>, #kernel.extra<marks 1>, #kernel.extra<marks 2>, #kernel.extra<marks 3>, #kernel.extra<marks 4>]
// CHECK-NOT:   {{%x\[|%y\[}}
// CHECK:       kernel.load %at[
// CHECK-NOT:   {{%x\[|%y\[}}
// CHECK:       kernel.store %marks_4_[
// CHECK-NOT:   {{%x\[|%y\[}}
kernel.func @follow(
  %x: !kernel.array<f32[?], [4]>, %at: !kernel.array<i32[?], [4]>, %y: !kernel.array<f32[?], [4]>
) {
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.load %at[%i] : i32
  %v = kernel.load %x[%j] : f32
  kernel.store %x[%i], %v
  %w = kernel.load %y[%i] : f32
  kernel.store %y[%i], %w
  kernel.yield
}

// -----

// What is stored to `next` decides an index, so the table keeps it, in a fourth column.
// CHECK-LABEL: @chase
// CHECK-SAME:  %marks_3_: !kernel.array<i64[?, 4], [32, 8]>
// CHECK-NOT:   kernel.store %next[
kernel.func @chase(%next: !kernel.array<i32[?], [4]>) {
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.load %next[%i] : i32
  kernel.store %next[%j], %i
  kernel.yield
}

// -----

// expected-error @below {{it takes a function at stage thread, not simd}}
kernel.func @lowered() attributes {lanes = 4, stage = #kernel.stage<simd>} {
  kernel.yield
}
