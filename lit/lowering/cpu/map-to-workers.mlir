// RUN: kopt %s -p map-to-workers --split-input-file --verify-diagnostics | filecheck %s

// The kernel's second argument is word 9, after the header's eight.
// CHECK-LABEL: @chunks(%arguments: i64, %context: i64, %worker: i64, %workers: i64)
// CHECK-SAME:  stage = #kernel.stage<cpu_worker>
// CHECK-DAG:   %[[OFFSET:.*]] = kernel.constant 72 : i64
// CHECK-DAG:   %[[FOUR:.*]] = kernel.constant 4 : i32
// CHECK:       %[[WORD:.*]] = kernel.add %arguments, %[[OFFSET]]
// CHECK-NEXT:  %at = machine.load %[[WORD]] {invariant} : i64
// CHECK:       kernel.loop
// CHECK-NEXT:    %[[TAKE:.*]] = machine.load %context
// CHECK-NEXT:    machine.callback %[[TAKE]], %context,
// CHECK:         %[[I:.*]] = kernel.mul %{{.*}}, %[[FOUR]]
// CHECK-NEXT:    machine.store %at, %[[I]]
// CHECK-NEXT:    machine.store %at, %worker
kernel.func @chunks(%unused: f32, %at: i64) attributes {lanes = 4, stage = #kernel.stage<simd>} {
  %i = kernel.thread_id {axis = 0} : i32
  %me = machine.worker : i64
  machine.store %at, %i
  machine.store %at, %me
  kernel.yield
}

// CHECK-LABEL: @two_axes
// CHECK:       machine.callback
// CHECK:       %[[ROW:.*]] = machine.quotient
// CHECK:       %[[I:.*]] = kernel.convert %[[ROW]] : i32
// CHECK:       kernel.loop %[[STEP:[0-9]+]] <
// CHECK:         %[[J:.*]] = kernel.add %{{.*}}, %[[STEP]]
// CHECK-NEXT:    machine.store %at, %[[I]], %[[J]]
kernel.func @two_axes(%at: i64) attributes {rank = 2, stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.thread_id {axis = 1} : i32
  machine.store %at, %i, %j
  kernel.yield
}

// With this order, the innermost loop runs along the first axis.
// CHECK-LABEL: @interchanged
// CHECK:       machine.callback
// CHECK:       %[[ROW:.*]] = machine.quotient
// CHECK:       %[[J:.*]] = kernel.convert %[[ROW]] : i32
// CHECK:       kernel.loop %[[STEP:[0-9]+]] <
// CHECK:         %[[I:.*]] = kernel.add %{{.*}}, %[[STEP]]
// CHECK-NEXT:    machine.store %at, %[[I]], %[[J]]
kernel.func @interchanged(%at: i64) attributes {rank = 2, order = [1, 0], vector_axis = 0, stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.thread_id {axis = 1} : i32
  machine.store %at, %i, %j
  kernel.yield
}

// The body runs three rows and four columns, so the rows are counted in threes, rounded up.
// CHECK-LABEL: @jammed
// CHECK-DAG:   %[[TWO:.*]] = kernel.constant 2 : i64
// CHECK-DAG:   %[[HEIGHT:.*]] = kernel.constant 3 : i64
// CHECK-DAG:   %[[THREE:.*]] = kernel.constant 3 : i32
// CHECK-DAG:   %[[FOUR:.*]] = kernel.constant 4 : i32
// CHECK:       %[[ROWS:.*]] = machine.load %arguments
// CHECK:       %[[PADDED:.*]] = kernel.add %[[ROWS]], %[[TWO]]
// CHECK-NEXT:  machine.quotient %[[PADDED]], %[[HEIGHT]]
// CHECK:       machine.callback
// CHECK:       %[[I:.*]] = kernel.mul %{{.*}}, %[[THREE]]
// CHECK:       kernel.loop
// CHECK:         %[[J:.*]] = kernel.mul %{{.*}}, %[[FOUR]]
// CHECK-NEXT:    machine.store %at, %[[I]], %[[J]]
kernel.func @jammed(%at: i64) attributes {rank = 2, jam = [0, 3], lanes = 4, stage = #kernel.stage<simd>} {
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.thread_id {axis = 1} : i32
  machine.store %at, %i, %j
  kernel.yield
}

// Each step covers up to eight groups of four threads.
// CHECK-LABEL: @batches
// CHECK-DAG:   %[[EIGHT:.*]] = kernel.constant 8 : i32
// CHECK:       kernel.loop %[[STEP:[0-9]+]] < %{{[0-9]+}} {
// CHECK:         kernel.mul %{{.*}}, %[[EIGHT]]
// CHECK:         %[[COVERED:.*]] = kernel.min %{{.*}}, %[[EIGHT]]
// CHECK-NEXT:    machine.store %at, %{{.*}}, %[[COVERED]]
kernel.func @batches(%at: i64) attributes {lanes = 4, batch = 8, stage = #kernel.stage<simd>} {
  %i = kernel.thread_id {axis = 0} : i32
  %groups = machine.batch : i32
  machine.store %at, %i, %groups
  kernel.yield
}

// Both terms go to one f64 total, which reaches memory once, and only if it is not zero.
// CHECK-LABEL: @sums
// CHECK:       %[[TOTAL:.*]] = kernel.local : !kernel.local<f64, 1>
// CHECK:       machine.callback
// CHECK-COUNT-2: kernel.set %[[TOTAL]]
// CHECK:       %[[WIDE:.*]] = kernel.get %[[TOTAL]]
// CHECK-NEXT:  %[[TERM:.*]] = kernel.convert %[[WIDE]] : f32
// CHECK-NEXT:  %[[SOME:.*]] = kernel.ne %[[TERM]],
// CHECK-NEXT:  kernel.if %[[SOME]] {
// CHECK-NEXT:    machine.atomic %at, %[[TERM]] {kind = "add"}
kernel.func @sums(%at: i64, %v: f32, %w: f32) attributes {stage = #kernel.stage<addressed>} {
  machine.sum %at, %v
  machine.sum %at, %w
  kernel.yield
}

// An f32 argument is passed as an f64, and its atomic addition is buffered, under one thread's number.
// CHECK-LABEL: @atomic_f32
// CHECK:       %[[WIDE:.*]] = machine.load %{{.*}} : f64
// CHECK-NEXT:  %v = kernel.convert %[[WIDE]] : f32
// CHECK:       %[[OLD:.*]] = machine.callback %{{[0-9]+}}, %{{[0-9]+}}, %at, %v, %{{[0-9]+}} : f32
// CHECK-NEXT:  machine.store %at, %[[OLD]]
kernel.func @atomic_f32(%at: i64, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  %old = machine.atomic %at, %v {kind = "add"} : f32
  machine.store %at, %old
  kernel.yield
}

// CHECK-LABEL: @buffered_adds
// CHECK:       machine.callback %{{[0-9]+}}, %{{[0-9]+}}, %at, %v, %thread
kernel.func @buffered_adds(%at: i64, %v: f32, %thread: i64) attributes {stage = #kernel.stage<cpu_thread>} {
  machine.buffered_add %at, %v, %thread
  kernel.yield
}

// A shared addition passes its address and its terms, as f64, on the stack.
// CHECK-LABEL: @shared_adds
// CHECK:       %[[WIDE:.*]] = kernel.convert %v : f64
// CHECK:       kernel.set %[[PLACE:.*]], %{{.*}}, %at
// CHECK-NEXT:  %[[PLACES:.*]] = machine.address_of %[[PLACE]]
// CHECK:       kernel.set %[[TERM:.*]], %{{.*}}, %[[WIDE]]
// CHECK-NEXT:  %[[TERMS:.*]] = machine.address_of %[[TERM]]
// CHECK-NEXT:  machine.callback %{{.*}}, %[[PLACES]], %[[TERMS]], {{.*}}, %origin
kernel.func @shared_adds(%at: i64, %origin: i64, %v: f32) attributes {stage = #kernel.stage<cpu_thread>} {
  machine.shared_add %at, %origin, %v
  kernel.yield
}

// A cached sum is reduced when its line is replaced, and when the worker ends.
// CHECK-LABEL: @cached_sums
// CHECK:       %[[TAGS:.*]] = kernel.local : !kernel.local<i64, 128>
// CHECK:       %[[SUMS:.*]] = kernel.local : !kernel.local<vector<4xf32>, 128>
// CHECK:       machine.callback
// CHECK:         %[[TAG:.*]] = kernel.get %[[TAGS]], %[[LINE:.*]] : i64
// CHECK-NEXT:    kernel.eq %at, %[[TAG]]
// CHECK:           %[[HELD:.*]] = kernel.get %[[SUMS]], %[[LINE]]
// CHECK-NEXT:      kernel.add %[[HELD]], %terms
// CHECK:         } else {
// CHECK:           simd.add_totals
// CHECK:           kernel.set %[[TAGS]], %[[LINE]], %at
// CHECK:       kernel.loop
// CHECK-NEXT:    %[[LAST:.*]] = kernel.get %[[TAGS]],
// CHECK:         simd.add_totals %[[LAST]],
kernel.func @cached_sums(%at: i64, %v: f32) attributes {lanes = 4, stage = #kernel.stage<simd>} {
  %terms = simd.splat %v : vector<4xf32>
  %wide = kernel.convert %terms : vector<4xf64>
  simd.add_totals %at, %wide {cached}
  kernel.yield
}

// -----

// CHECK:       kernel.sites = [{{.*}}hello{{.*}}too small
// CHECK:       %[[ANSWER:.*]] = machine.callback %{{.*}}, %context, {{.*}} : i32
// CHECK-NEXT:  %[[STOPS:.*]] = kernel.ne %[[ANSWER]]
// CHECK-NEXT:  kernel.if %[[STOPS]] {
// CHECK-NEXT:    machine.exit
// CHECK:       %[[FAILED:.*]] = kernel.not %ok
// CHECK-NEXT:  kernel.if %[[FAILED]] {
// CHECK:         machine.callback
// CHECK-NEXT:    machine.exit
kernel.func @reports(%ok: i1, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  kernel.print {message = "hello"}
  kernel.check %ok, %v {error = "kernel", message = "{} is too small"}
  kernel.yield
}

// -----

// expected-error @below {{without arrays, as lower-arrays gives}}
kernel.func @too_early(%x: !kernel.array<f32[?], [4]>) attributes {stage = #kernel.stage<addressed>} {
  kernel.yield
}

// -----

// expected-error @below {{or simd, not cpu_worker}}
kernel.func @twice() attributes {stage = #kernel.stage<cpu_worker>} {
  kernel.yield
}

// -----

kernel.func @sum_at_a_loaded_address(%table: i64, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  %at = machine.load %table : i64
  // expected-error @below {{the address of a sum must}}
  machine.sum %at, %v
  kernel.yield
}
