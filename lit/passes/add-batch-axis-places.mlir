// RUN: kopt %s -p 'add-batch-axis{arrays=0 axis=last seed_step=7}' | filecheck %s --check-prefix LAST
// RUN: kopt %s -p 'add-batch-axis{arrays=0 axis=only}' | filecheck %s --check-prefix ONLY
// RUN: kopt %s -p 'add-batch-axis{arrays=0},add-batch-axis{arrays=0}' | filecheck %s --check-prefix TWICE

// LAST:       batch_axes = [1
// LAST:       %[[STEP:.*]] = kernel.constant 7 : ui64
// LAST:       %slice = kernel.thread_id {axis = 1 : i64}
// LAST-NEXT:  %[[I:.*]] = kernel.thread_id {axis = 0 : i64}
// LAST-NEXT:  %[[WIDE:.*]] = kernel.convert %slice : ui64
// LAST-NEXT:  %[[OFFSET:.*]] = kernel.mul %[[WIDE]], %[[STEP]]
// LAST-NEXT:  %[[SEED:.*]] = kernel.add %seed, %[[OFFSET]]
// LAST-NEXT:  kernel.store %x[%slice, %[[I]]], %[[SEED]]

// ONLY:       rank = 1
// ONLY:       %[[ZERO:.*]] = kernel.constant 0 : i32
// ONLY:       kernel.store %x[%slice, %[[ZERO]]], %seed

// TWICE:      rank = 3
// TWICE-SAME: batch_axes = [0{{[^,]*}}, 1
// TWICE-NEXT: %[[OUTER:.*]] = kernel.thread_id {axis = 0 : i64}
// TWICE-NEXT: %[[INNER:.*]] = kernel.thread_id {axis = 1 : i64}
// TWICE-NEXT: %[[I:.*]] = kernel.thread_id {axis = 2 : i64}
// TWICE-NEXT: kernel.store %x[%[[OUTER]], %[[INNER]], %[[I]]], %seed
kernel.func @keep_seed(%x: !kernel.array<ui64[?], [8]>, %seed: ui64, %launch: ui64) {
  %i = kernel.thread_id {axis = 0} : i32
  kernel.store %x[%i], %seed
  kernel.yield
}
