// RUN: kopt %s -p 'vectorize{lanes=4}' --split-input-file --verify-diagnostics | filecheck %s
// RUN: not kopt %s -p 'vectorize{lanes=3}' --split-input-file 2>&1 | filecheck %s --check-prefix=ODD
// RUN: kopt %s -p 'vectorize{lanes=4 long_rows=true}' --split-input-file --verify-diagnostics | filecheck %s --check-prefix=LONG
// RUN: kopt %s -p 'vectorize{lanes=32}' --split-input-file --verify-diagnostics | filecheck %s --check-prefix=WIDE
// RUN: not kopt %s -p 'vectorize{lanes=1}' --split-input-file | filecheck %s --check-prefix=ONE

// ODD: the number of lanes must be a power of two

!floats = !kernel.array<f32[?], [4]>

// The mask leaves out the lanes beyond the end of the launch. A load from a padded array needs none,
// but what it finds there is dropped. In a long row, the last group moves back to stay within the row.
// LONG-LABEL:  @contiguous
// LONG:        %[[FIRST:.*]] = kernel.min
// LONG:        kernel.le %{{.*}} : vector<4xi1>
// LONG:        %[[AT:.*]] = kernel.address %x[%[[FIRST]]] : i64
// LONG-NEXT:   %[[V:.*]] = simd.load %[[AT]]
// LONG-NOT:    kernel.select
// LONG:        kernel.mul %[[V]]
// CHECK-LABEL: @contiguous
// CHECK-SAME:  lanes = 4
// CHECK:       %[[ALL:.*]] = kernel.constant 1 : vector<4xi1>
// CHECK:       %[[I:.*]] = kernel.thread_id
// CHECK:       %[[MASK:.*]] = kernel.lt %{{.*}} : vector<4xi1>
// CHECK-NEXT:  %[[FULL:.*]] = kernel.le
// CHECK-NEXT:  %[[AT:.*]] = kernel.address %x[%[[I]]] : i64
// CHECK-NEXT:  %[[LOADED:.*]] = simd.load %[[AT]], %[[ALL]] : vector<4xf32>
// CHECK-NEXT:  %[[V:.*]] = kernel.select %[[MASK]], %[[LOADED]]
// CHECK-NEXT:  %[[ROOT:.*]] = kernel.sqrt %c : f32
// CHECK-NEXT:  %[[ROOTS:.*]] = simd.splat %[[ROOT]]
// CHECK-NEXT:  %[[P:.*]] = kernel.mul %[[V]], %[[ROOTS]] : vector<4xf32>
// CHECK-NEXT:  kernel.if %[[FULL]] {
// CHECK-NEXT:    simd.store %[[AT]], %[[ALL]], %[[P]]
// CHECK:         simd.store %[[AT]], %[[MASK]], %[[P]]
kernel.func @contiguous(%x: !kernel.array<f32[?], [4], padded>, %c: f32) attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  %at = kernel.address %x[%i] : i64
  %v = machine.load %at : f32
  %root = kernel.sqrt %c : f32
  %p = kernel.mul %v, %root : f32
  machine.store %at, %p
  kernel.yield
}

// A row is fetched and written back four columns at a time.
// CHECK-LABEL: @row
// CHECK:       kernel.loop %{{.*}} < %n {
// CHECK:         kernel.if
// CHECK:           simd.store %{{[0-9]+}}, %{{[0-9]+}}, %{{[0-9]+}}, %{{[0-9]+}}, %{{[0-9]+}}, %{{[0-9]+}}
// CHECK:           simd.load {{.*}} : vector<4xf32>, vector<4xf32>, vector<4xf32>, vector<4xf32>
// CHECK:         %[[V:.*]] = kernel.get %[[COLUMNS:[0-9]+]], %[[SLOT:[0-9]+]] {row_of = 0
// CHECK-NEXT:    %[[W:.*]] = kernel.neg %[[V]]
// CHECK-NEXT:    kernel.set %[[COLUMNS]], %[[SLOT]], %[[W]]
// CHECK:       kernel.loop
// CHECK:         simd.store
kernel.func @row(%x: !kernel.array<f32[?, ?], [?, 4], padded>, %n: i32, %go: i1) attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  kernel.loop %j < %n {
    %at = kernel.address %x[%i, %j] : i64
    %v = machine.load %at : f32
    %w = kernel.neg %v : f32
    machine.store %at, %w
    kernel.yield %go
  }
  kernel.yield
}

// The row gets no cache, since the store may reach what the load would have cached.
// CHECK-LABEL: @row_with_a_rival
// CHECK-NOT:   row_of
kernel.func @row_with_a_rival(%x: !kernel.array<f32[?, ?], [?, 4], padded>, %n: i32, %go: i1) attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  kernel.loop %j < %n {
    %at = kernel.address %x[%i, %j] : i64
    %v = machine.load %at : f32
    %diagonal = kernel.address %x[%i, %i] : i64
    machine.store %diagonal, %v
    kernel.yield %go
  }
  kernel.yield
}

// Neighbouring gathers share one vector of addresses, in which idle lanes repeat a running one.
// CHECK-LABEL: @neighbours
// CHECK:       %[[FILLED:.*]] = simd.fill
// CHECK:       %[[SHARED:.*]] = kernel.address %x[%[[FILLED]]] : vector<4xi64>
// CHECK-NOT:   simd.fill
// CHECK:       kernel.add %[[SHARED]], %{{.*}} : vector<4xi64>
kernel.func @neighbours(%x: !floats, %keys: !kernel.array<i32[?], [4]>) attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  %one = kernel.constant 1 : i32
  %key = kernel.address %keys[%i] : i64
  %j = machine.load %key : i32
  %next = kernel.add %j, %one : i32
  %here = kernel.address %x[%j] : i64
  %a = machine.load %here : f32
  %there = kernel.address %x[%next] : i64
  %b = machine.load %there : f32
  kernel.print %a, %b {message = "{} {}"}
  kernel.yield
}

// A clamped index is tested at run time for a stride of 1.
// CHECK-LABEL: @clamped
// CHECK:       simd.reduce %{{.*}} {kind = "all"}
// CHECK:       simd.load %{{.*}} : vector<4xf32>
// CHECK:       } else {
// CHECK:       simd.load
kernel.func @clamped(%x: !kernel.array<f32[?], [4], padded>, %n: i32) attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.min %i, %n : i32
  %at = kernel.address %x[%j] : i64
  %v = machine.load %at : f32
  kernel.print %v {message = "{}"}
  kernel.yield
}

// Each lane adds to its own element and the next. Only the last lane's second term is left over.
// CHECK-LABEL: @overlapping
// CHECK:       simd.shift %{{.*}} {by = 1 : i64}
// CHECK:       simd.add_to
// CHECK:       simd.shift %{{.*}} {by = -3 : i64}
// CHECK:       machine.add_to
kernel.func @overlapping(%x: !floats, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  %at = kernel.address %x[%i] : i64
  machine.add_to %at, %v, %v
  kernel.yield
}

// CHECK-LABEL: @gathers
// CHECK:       %[[SPACED:.*]] = kernel.address %x[%{{.*}}] : vector<4xi64>
// CHECK-NEXT:  simd.load %[[SPACED]],
// CHECK:       %[[BACKWARD:.*]] = kernel.address %x[%{{.*}}] : vector<4xi64>
// CHECK-NEXT:  simd.load %[[BACKWARD]],
// CHECK:       %[[UNKNOWN:.*]] = kernel.address %view[%{{.*}}] : vector<4xi64>
// CHECK-NEXT:  simd.load %[[UNKNOWN]],
// CHECK:       machine.load %{{.*}} : f32
kernel.func @gathers(%x: !floats, %view: !kernel.array<f32[?], [?]>, %n: i32) attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  %twice = kernel.add %i, %i : i32
  %spaced = kernel.address %x[%twice] : i64
  %a = machine.load %spaced : f32
  %mirror = kernel.sub %n, %i : i32
  %backward = kernel.address %x[%mirror] : i64
  %b = machine.load %backward : f32
  %unknown = kernel.address %view[%i] : i64
  %c = machine.load %unknown : f32
  %shared = kernel.address %x[%n] : i64
  %d = machine.load %shared : f32
  kernel.print %a, %b, %c, %d {message = "{} {} {} {}"}
  kernel.yield
}

// An unlikely branch is tested without the mask first, and only then with it.
// CHECK-LABEL: @unlikely
// CHECK:       %[[RARE:.*]] = kernel.unlikely %{{.*}} : vector<4xi1>
// CHECK-NEXT:  %[[ANY:.*]] = simd.reduce %[[RARE]] {kind = "any"}
// CHECK-NEXT:  %[[POSSIBLE:.*]] = kernel.unlikely %[[ANY]] : i1
// CHECK-NEXT:  kernel.if %[[POSSIBLE]] {
// CHECK-NEXT:    %[[TAKEN:.*]] = kernel.and %{{.*}}, %[[RARE]]
// CHECK-NEXT:    simd.reduce %[[TAKEN]] {kind = "any"}
kernel.func @unlikely(%at: i64, %n: i32) attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  %low = kernel.lt %i, %n : i1
  %rare = kernel.unlikely %low : i1
  kernel.if %rare {
    machine.store %at, %n
    kernel.yield
  }
  kernel.yield
}

// The uniform store must not run unless some lane takes the branch.
// CHECK-LABEL: @branches
// CHECK:       %[[MASK:.*]] = kernel.lt
// CHECK:       kernel.if %c {
// CHECK:         %[[LOW:.*]] = kernel.lt
// CHECK-NEXT:    %[[TAKEN:.*]] = kernel.and %[[MASK]], %[[LOW]]
// CHECK-NEXT:    %[[ANY:.*]] = simd.reduce %[[TAKEN]] {kind = "any"}
// CHECK-NEXT:    kernel.if %[[ANY]] {
// CHECK-NEXT:      machine.store %at, %n
kernel.func @branches(%at: i64, %n: i32, %c: i1) attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  kernel.if %c {
    %low = kernel.lt %i, %n : i1
    kernel.if %low {
      machine.store %at, %n
      kernel.yield
    }
    kernel.yield
  }
  kernel.yield
}

// CHECK-LABEL: @uniform_loop
// CHECK:       kernel.loop %{{.*}} < %n (%[[S:[0-9]+]] = %{{[0-9]+}}) {
// CHECK-NEXT:    %[[NEXT:.*]] = kernel.mul %[[S]], %[[S]] : vector<4xi32>
// CHECK-NEXT:    kernel.yield %go, %[[NEXT]]
kernel.func @uniform_loop(%at: i64, %n: i32, %go: i1) attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  %last = kernel.loop %j < %n (%s = %i) {
    %next = kernel.mul %s, %s : i32
    kernel.yield %go, %next
  }
  machine.store %at, %last
  kernel.yield
}

// A lane that has left a divergent loop keeps its result.
// CHECK-LABEL: @ragged_loop
// CHECK:       %[[LONGEST:.*]] = simd.reduce %{{.*}} {kind = "max"}
// CHECK:       kernel.loop %{{.*}} < %[[LONGEST]] (%[[ON:[0-9]+]] = %{{[0-9]+}}, %[[S:[0-9]+]] = %{{[0-9]+}}) {
// CHECK-NEXT:    %[[NEXT:.*]] = kernel.mul %[[S]], %[[S]]
// CHECK-NEXT:    %[[KEPT:.*]] = kernel.select %[[ON]], %[[NEXT]], %[[S]]
// CHECK:         %[[STILL:.*]] = kernel.and %[[ON]],
// CHECK-NEXT:    kernel.yield %{{.*}}, %[[STILL]], %[[KEPT]]
kernel.func @ragged_loop(%at: i64) attributes {stage = #kernel.stage<addressed>} {
  %go = kernel.constant true : i1
  %i = kernel.thread_id {axis = 0} : i32
  %last = kernel.loop %j < %i (%s = %i) {
    %next = kernel.mul %s, %s : i32
    kernel.yield %go, %next
  }
  machine.store %at, %last
  kernel.yield
}

// Each running lane adds its term, even if the terms are equal.
// CHECK-LABEL: @effects_of_each_thread
// CHECK:       %[[MASK:.*]] = kernel.lt
// CHECK:       %[[TERMS:.*]] = kernel.select %[[MASK]],
// CHECK-NEXT:  machine.sum %at, %[[TERMS]]
// CHECK-NEXT:  %[[TOTAL:.*]] = simd.reduce %[[TERMS]] {kind = "add"}
// CHECK-NEXT:  machine.atomic %at, %[[TOTAL]] {kind = "add"}
// CHECK:       %[[BITS:.*]] = simd.bits %[[MASK]]
// CHECK-NEXT:  kernel.loop %{{.*}} (%[[WAITING:.*]] = %[[BITS]])
// CHECK-NEXT:    simd.lowest %[[WAITING]]
// CHECK-NEXT:    %[[TICKET:.*]] = machine.atomic %at, %n {kind = "add"}
// CHECK:         machine.store %{{.*}}, %[[TICKET]]
// CHECK:       kernel.loop
// CHECK:         %[[OWN:.*]] = machine.load
// CHECK-NEXT:    kernel.print %[[OWN]]
kernel.func @effects_of_each_thread(%at: i64, %n: i32) attributes {stage = #kernel.stage<addressed>} {
  machine.sum %at, %n
  %unused = machine.atomic %at, %n {kind = "add"} : i32
  %ticket = machine.atomic %at, %n {kind = "add"} : i32
  kernel.print %ticket {message = "{}"}
  kernel.yield
}

// A wide group masks the terms of a sum only if it is not full.
// WIDE-LABEL: @wide_sum
// WIDE:       %[[TERMS:.*]] = simd.splat %term
// WIDE:       %[[PARTIAL:.*]] = kernel.unlikely
// WIDE-NEXT:  %[[SUMMED:.*]] = kernel.if %[[PARTIAL]]
// WIDE:         %[[MASKED:.*]] = kernel.select %{{.*}}, %[[TERMS]],
// WIDE-NEXT:    kernel.yield %[[MASKED]]
// WIDE:         kernel.yield %[[TERMS]]
// WIDE:       machine.sum %at, %[[SUMMED]]
kernel.func @wide_sum(%at: i64, %term: f32) attributes {stage = #kernel.stage<addressed>} {
  machine.sum %at, %term
  kernel.yield
}

// A buffered addition of the lanes' total has a thread's number only if just one lane runs.
// CHECK-LABEL: @buffered_adds
// CHECK:       %[[ALONE:.*]] = kernel.eq
// CHECK:       %[[THREAD:.*]] = kernel.select %[[ALONE]],
// CHECK:       %[[TOTAL:.*]] = simd.reduce {{.*}} : f32
// CHECK-NEXT:  machine.buffered_add %at, %[[TOTAL]], %[[THREAD]]
kernel.func @buffered_adds(%at: i64, %v: f32) attributes {stage = #kernel.stage<cpu_thread>} {
  %i = kernel.thread_id {axis = 0} : i32
  %thread = kernel.convert %i : i64
  machine.buffered_add %at, %v, %thread
  kernel.yield
}

// CHECK-LABEL: @bounds_of_both_ends
// CHECK-COUNT-2: kernel.in_range %{{.*}}, %n : i1
// CHECK:       kernel.if
// CHECK:         simd.reduce %{{.*}} {kind = "any"}
// CHECK:           %[[INDEX:.*]] = simd.extract
// CHECK-NEXT:      kernel.check %{{.*}}, %[[INDEX]]
kernel.func @bounds_of_both_ends(%n: i32) attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  %ok = kernel.in_range %i, %n : i1
  kernel.check %ok, %i {error = "bounds", message = "{}"}
  kernel.yield
}

// CHECK-LABEL: @local_set_by_some
// CHECK:       %[[STACK:.*]] = kernel.local : !kernel.local<vector<4xi32>, 8>
// CHECK:       %[[OLD:.*]] = kernel.get %[[STACK]], %n
// CHECK-NEXT:  %[[NEW:.*]] = kernel.select %{{.*}}, %{{.*}}, %[[OLD]]
// CHECK-NEXT:  kernel.set %[[STACK]], %n, %[[NEW]]
kernel.func @local_set_by_some(%n: i32) attributes {stage = #kernel.stage<addressed>} {
  %stack = kernel.local : !kernel.local<i32, 8>
  %i = kernel.thread_id {axis = 0} : i32
  %low = kernel.lt %i, %n : i1
  kernel.if %low {
    kernel.set %stack, %n, %n
    kernel.yield
  }
  kernel.yield
}

// CHECK-LABEL: @totals
// CHECK:       simd.add_totals %at, %{{.*}}, %{{.*}}
kernel.func @totals(%at: i64, %c: f32) attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  %v = kernel.convert %i : f32
  machine.add_to %at, %v, %c
  kernel.yield
}

// Threads start the loop, queue for the rest of it, go through that in rounds,
// and return to their places for a vector store.
// CHECK-LABEL: @regrouped
// CHECK-SAME:  batch = 256
// CHECK:       %[[GROUPS:.*]] = machine.batch
// CHECK:       kernel.loop %{{.*}} < %[[GROUPS]]
// CHECK:         kernel.shr %{{.*}} : vector<4xi32>
// CHECK:         simd.pack
// CHECK:       kernel.loop
// CHECK:         kernel.loop
// CHECK:           kernel.loop
// CHECK:             kernel.shr %{{.*}} : vector<4xi32>
// CHECK:           simd.pack
// CHECK:       kernel.loop %{{.*}} < %[[GROUPS]]
// CHECK:         %[[AT:.*]] = kernel.address %x[%{{.*}}] : i64
// CHECK:         simd.store %[[AT]]
kernel.func @regrouped(%x: !kernel.array<i32[?], [4]>, %n: i32) attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  %last = kernel.loop %k < %n (%v = %i) {
    %next = kernel.shr %v, %k : i32
    %go = kernel.lt %k, %next : i1
    kernel.yield %go, %next
  } {regroup = 2}
  %at = kernel.address %x[%i] : i64
  machine.store %at, %last
  kernel.yield
}

// -----

kernel.func @regrouped_in_step(%n: i32, %go: i1) attributes {stage = #kernel.stage<addressed>} {
  // expected-error @below {{cannot be regrouped: it is nested, or all threads make the same trips}}
  kernel.loop %k < %n {
    kernel.yield %go
  } {regroup = 2}
  kernel.yield
}

// -----

kernel.func @regrouped_never(%go: i1) attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  // expected-error @below {{after every 1 to 127 trips}}
  kernel.loop %k < %i {
    kernel.yield %go
  } {regroup = 0}
  kernel.yield
}

// -----

!floats = !kernel.array<f32[?], [4]>
// expected-error @below {{it takes a function at stage addressed or cpu_thread, not thread}}
kernel.func @too_early(%x: !floats, %i: i32) {
  %v = kernel.load %x[%i] : f32
  kernel.yield
}

// -----

// expected-error @below {{it takes a function at stage addressed or cpu_thread, not simd}}
kernel.func @twice() attributes {lanes = 4, stage = #kernel.stage<simd>} {
  kernel.yield
}

// -----

// expected-error @below {{a thread may keep 2097152 bytes for its loops, and this needs 2097160}}
kernel.func @overflows() attributes {stage = #kernel.stage<addressed>} {
  %a = kernel.local : !kernel.local<f64, 65536>
  %b = kernel.local : !kernel.local<f64, 65536>
  %c = kernel.local : !kernel.local<f64, 65536>
  %d = kernel.local : !kernel.local<f64, 65536>
  %e = kernel.local : !kernel.local<f64, 1>
  kernel.yield
}

// -----

kernel.func @no_rule(%n: i32) attributes {stage = #kernel.stage<cpu_thread>} {
  // expected-error @below {{it cannot take this machine.call}}
  machine.call %n {callee = "effect"}
  kernel.yield
}

// -----

// A function gets a masked version for each pattern of strides. An index that counts up goes as its first lane.
// CHECK-LABEL: @callees
// CHECK:       %[[DENSE:.*]] = kernel.function {name = "read"} (%{{.*}}: vector<{{[0-9]+}}xi1>, %[[FIRST:.*]]: i32) {
// CHECK:         kernel.address %x[%[[FIRST]]] : i64
// CHECK:       %[[ANY:.*]] = kernel.function {name = "read"} (%{{.*}}: vector<{{[0-9]+}}xi1>, %{{.*}}: vector<{{[0-9]+}}xi32>) {
// CHECK:       %[[AT:.*]] = kernel.call %[[DENSE]], %[[MASK:[0-9]+]],
// CHECK-NEXT:  kernel.call %[[ANY]], %[[MASK]], %[[AT]]
kernel.func @callees(%x: !kernel.array<i32[?], [4]>) attributes {stage = #kernel.stage<addressed>} {
  %read = kernel.function {name = "read"} (%n: i32) {
    %a = kernel.address %x[%n] : i64
    %v = machine.load %a : i32
    kernel.yield %v
  }
  %i = kernel.thread_id {axis = 0} : i32
  %at = kernel.call %read, %i : i32
  %y = kernel.call %read, %at : i32
  kernel.print %y {message = "{}"}
  kernel.yield
}

// -----

// The uniform half of a conjunction is tested as a scalar, and stays out of the mask.
// CHECK-LABEL: @conjuncts
// CHECK:       %[[RUNNING:.*]] = kernel.lt %{{.*}} : vector<4xi1>
// CHECK:       %[[COLUMN:.*]] = kernel.in_range %{{.*}} : vector<4xi1>
// CHECK:       %[[MASK:.*]] = kernel.and %[[RUNNING]], %[[COLUMN]]
// CHECK:       %[[ANY:.*]] = simd.reduce %[[MASK]] {kind = "any"}
// CHECK-NEXT:  %[[RUNS:.*]] = kernel.and %row, %[[ANY]] : i1
// CHECK-NEXT:  kernel.if %[[RUNS]] {
// CHECK:         simd.store %{{.*}}, %[[MASK]],
kernel.func @conjuncts(%x: !kernel.array<f32[?], [4]>, %n: i32, %row: i1, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  %column = kernel.in_range %i, %n : i1
  %inside = kernel.and %row, %column : i1
  kernel.if %inside {
    %at = kernel.address %x[%i] : i64
    machine.store %at, %v
    kernel.yield
  }
  kernel.yield
}

// With an else, the lanes that fail either half have work to do, so the whole condition is the mask.
// CHECK-LABEL: @conjuncts_with_an_else
// CHECK:       simd.splat %row
// CHECK-NOT:   kernel.and %row
// CHECK:       kernel.print
kernel.func @conjuncts_with_an_else(%x: !kernel.array<f32[?], [4]>, %n: i32, %row: i1, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  %column = kernel.in_range %i, %n : i1
  %inside = kernel.and %row, %column : i1
  kernel.if %inside {
    %at = kernel.address %x[%i] : i64
    machine.store %at, %v
    kernel.yield
  } else {
    kernel.print {message = "outside"}
    kernel.yield
  }
  kernel.yield
}

// Idle lanes add zeros to the shared copy. At a uniform address, the lanes are summed first.
// CHECK-LABEL: @shared_adds
// CHECK:       %[[TERMS:.*]] = kernel.select %{{.*}} : vector<4xf32>
// CHECK:       machine.shared_add %{{[0-9]+}}, %origin, %[[TERMS]]
// CHECK:       %[[TOTAL:.*]] = simd.reduce %{{.*}} {kind = "add"}
// CHECK-NEXT:  machine.shared_add %one, %origin, %[[TOTAL]]
kernel.func @shared_adds(%x: !kernel.array<f32[?], [4]>, %one: i64, %origin: i64, %v: f32) attributes {stage = #kernel.stage<cpu_thread>} {
  %i = kernel.thread_id {axis = 0} : i32
  %at = kernel.address %x[%i] : i64
  machine.shared_add %at, %origin, %v
  machine.shared_add %one, %origin, %v
  kernel.yield
}

// An index that wraps around adds in runs, each of which starts from the address of a running lane.
// WIDE-LABEL: @wrapped_addition
// WIDE:       simd.shift
// WIDE:       kernel.loop %{{.*}} (%[[WAITING:.*]] = %{{.*}}) {
// WIDE-NEXT:    %[[BITS:.*]] = simd.bits %[[WAITING]]
// WIDE-NEXT:    %[[LANE:.*]] = simd.lowest %[[BITS]]
// WIDE:         simd.extract %{{.*}}, %[[LANE]] : i64
// WIDE:         %[[OWN:.*]] = kernel.and %{{.*}}, %[[WAITING]]
// WIDE-NEXT:    simd.add_to %{{.*}}, %[[OWN]],
kernel.func @wrapped_addition(%x: !kernel.array<f32[?], [4]>, %n: i32, %v: f32) attributes {stage = #kernel.stage<cpu_thread>} {
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.mod %i, %n : i32
  %at = kernel.address %x[%j] : i64
  machine.add_to %at, %v
  kernel.yield
}

// Each running thread in turn runs a marked loop in strips, which have the loop's width and not the kernel's.
// CHECK-LABEL: @trips_as_lanes
// CHECK:       simd.bits
// CHECK:         simd.lowest
// CHECK:         %[[ROW:.*]] = machine.load %{{.*}} : i32
// CHECK:         kernel.loop %{{.*}} (%[[BEFORE:.*]] = %zero) {
// CHECK:           %[[MASK:.*]] = kernel.lt %{{.*}} : vector<8xi1>
// CHECK:           %[[AT:.*]] = kernel.address %x[%[[ROW]], %{{.*}}] : i64
// CHECK:           simd.load %[[AT]], %[[MASK]] : vector<8xf32>
// CHECK:           %[[TERMS:.*]] = kernel.select %[[MASK]],
// CHECK-NEXT:      %[[STRIP:.*]] = simd.reduce %[[TERMS]] {kind = "add"}
// CHECK-NEXT:      kernel.add %[[BEFORE]], %[[STRIP]]
// CHECK:         } {in_strips}
// ONE-LABEL:   @trips_as_lanes
// ONE-SAME:    stage<simd>
// ONE-NOT:     simd.bits
// ONE:           simd.load %{{.*}} : vector<8xf32>
// ONE:         } {in_strips}
// ONE:         machine.store
kernel.func @trips_as_lanes(%x: !kernel.array<f32[?, ?], [?, 4]>, %y: !kernel.array<f32[?], [4]>, %n: i32, %zero: f32) attributes {stage = #kernel.stage<cpu_thread>} {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  %total = kernel.loop %j < %n (%sum = %zero) {
    %at = kernel.address %x[%i, %j] : i64
    %v = machine.load %at : f32
    %next = kernel.add %sum, %v : f32
    kernel.yield %yes, %next
  } {lanes = 8}
  %to = kernel.address %y[%i] : i64
  machine.store %to, %total
  kernel.yield
}

// -----

kernel.func @odd_strips(%n: i32) attributes {stage = #kernel.stage<cpu_thread>} {
  %yes = kernel.constant 1 : i1
  // expected-error @below {{a loop's lanes must be a power of two, from 2 to 32}}
  kernel.loop %j < %n {
    kernel.yield %yes
  } {lanes = 6}
  kernel.yield
}
