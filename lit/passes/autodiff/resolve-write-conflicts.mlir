// RUN: kopt %s -p resolve-write-conflicts --split-input-file --verify-diagnostics | filecheck %s
// RUN: kopt %s -p 'resolve-write-conflicts{mode=forward}' --split-input-file --verify-diagnostics | filecheck %s --check-prefix FORWARD
// RUN: not kopt %s -p 'resolve-write-conflicts{mode=both}' --split-input-file 2>&1 | filecheck %s --check-prefix MODE

// MODE: the mode must be forward or reverse

!floats = !kernel.array<f32[?], [4]>
!ints = !kernel.array<i32[?], [4]>
!points = !kernel.array<f32[?, 2], [8, 4]>

// CHECK-LABEL: @scatter
// CHECK-SAME:  %y_owner: !kernel.array<ui32[?], [4]>
// CHECK-SAME:  extras = [#kernel.extra<owner 1>]
// CHECK-DAG:   %[[NOBODY:.*]] = kernel.constant 0 : ui32
// CHECK:       %[[FIRST:.*]] = kernel.atomic %y_owner[%j], %[[NOBODY]], %[[ME:.*]] {kind = "cas"}
// CHECK-NEXT:  %[[FREE:.*]] = kernel.eq %[[FIRST]], %[[NOBODY]]
// CHECK-NEXT:  %[[MINE:.*]] = kernel.eq %[[FIRST]], %[[ME]]
// CHECK-NEXT:  %[[WINS:.*]] = kernel.or %[[FREE]], %[[MINE]]
// CHECK-NEXT:  kernel.if %[[WINS]] {
// CHECK-NEXT:    kernel.store %y[%j], %v {resolved}
kernel.func @scatter(%x: !floats, %y: !floats, %j: i32) {
  %i = kernel.thread_id {axis = 0} : i32
  %v = kernel.load %x[%i] : f32
  kernel.store %y[%j], %v
  kernel.yield
}

// A constant can overwrite a value that has a derivative, so its store needs an owner too.
// CHECK-LABEL: @whole_blocks
// CHECK:       kernel.atomic %y_owner[%j,
// CHECK-NOT:   kernel.atomic
// CHECK:       kernel.store %y[%j], %v, %v {resolved}
// CHECK:       kernel.atomic %y_owner[%k,
// CHECK:       kernel.store %y[%k], %c, %c {resolved}
kernel.func @whole_blocks(%x: !floats, %y: !points, %j: i32, %k: i32, %c: f32) {
  %v = kernel.load %x[%j] : f32
  kernel.store %y[%j], %v, %v
  kernel.store %y[%k], %c, %c
  kernel.yield
}

// CHECK-LABEL: @a_block_and_a_part
// CHECK-COUNT-3: kernel.atomic %y_owner[
kernel.func @a_block_and_a_part(%x: !floats, %y: !points, %j: i32, %k: i32) {
  %v = kernel.load %x[%j] : f32
  kernel.store %y[%j], %v, %v
  kernel.store %y[%k, %j], %v
  kernel.yield
}

// CHECK-LABEL: @overlapping_views
// CHECK-SAME:  aliases = [0 : i64, 1 : i64, 1 : i64, 3 : i64, 3 : i64]
// CHECK:       kernel.atomic %y_owner[%i]
// CHECK:       kernel.atomic %z_owner[%i]
kernel.func @overlapping_views(%x: !floats, %y: !floats, %z: !floats) attributes {aliases = [0, 1, 1]} {
  %i = kernel.thread_id {axis = 0} : i32
  %v = kernel.load %x[%i] : f32
  kernel.store %y[%i], %v
  kernel.store %z[%i], %v
  kernel.yield
}

// A tie leaves the element alone, so it is not marked. The modes differ only in their tables.
// CHECK-LABEL: @maximum
// CHECK-SAME:  extras = [#kernel.extra<final 1>]
// CHECK:       %old = kernel.atomic %y[%j], %v {kind = "max", resolved}
// CHECK:       %[[ABOVE:.*]] = kernel.lt %old, %v
// CHECK-NEXT:  %[[WROTE:.*]] = kernel.or %[[ABOVE]],
// CHECK-NEXT:  kernel.if %[[WROTE]] {
// CHECK-NEXT:    kernel.mark_winner %y[%j], %v {compare = "values"}
// FORWARD-LABEL: @maximum
// FORWARD-SAME:  extras = [#kernel.extra<owner 1>]
// FORWARD:       kernel.mark_winner %y[%j], %v {compare = "values"}
kernel.func @maximum(%x: !floats, %y: !floats, %j: i32) {
  %v = kernel.load %x[%j] : f32
  %old = kernel.atomic %y[%j], %v {kind = "max"} : f32
  kernel.yield
}

// CHECK-LABEL: @exchange
// CHECK:       kernel.atomic %y[%j], %v {kind = "exch", resolved}
// CHECK-NEXT:  kernel.mark_winner %y[%j], %v {compare = "bits"}
kernel.func @exchange(%y: !floats, %j: i32, %v: f32) {
  %old = kernel.atomic %y[%j], %v {kind = "exch"} : f32
  kernel.yield
}

// A load shows that the element is the thread's own, so that a value need not stay to have a derivative.
// CHECK-LABEL: @read_back
// CHECK-SAME:  extras = [#kernel.extra<final 1>, #kernel.extra<final_owner 1>, #kernel.extra<owner 1>]
// CHECK:       kernel.mark_winner %y[%j], %v
// CHECK:       kernel.store %y_owner[%j]
// CHECK-NEXT:  %w = kernel.load %y[%j]
kernel.func @read_back(%x: !floats, %y: !floats, %z: !floats, %j: i32) {
  %v = kernel.load %x[%j] : f32
  %old = kernel.atomic %y[%j], %v {kind = "max"} : f32
  %w = kernel.load %y[%j] : f32
  kernel.accumulate %z[%j], %w
  kernel.yield
}

// CHECK-LABEL: @no_conflict
// CHECK-NOT:   {{extras|resolved}}
// CHECK:       kernel.yield
kernel.func @no_conflict(%x: !floats, %own: !floats, %flat: !floats, %sum: !floats, %n: !ints, %j: i32, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %v = kernel.load %x[%i] : f32
  kernel.store %own[%i], %v
  kernel.store %flat[%j], %c
  %old = kernel.atomic %sum[%j], %v {kind = "add"} : f32
  kernel.store %n[%j], %i
  kernel.yield
}

// -----

// expected-error @below {{resolve-write-conflicts: it takes a function at stage thread}}
kernel.func @lowered(%address: i64, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  machine.store %address, %v
  kernel.yield
}
