// RUN: kopt %s -p 'plan-loop-lanes{loops=1 register=4}' --split-input-file --verify-diagnostics | filecheck %s
// RUN: kopt %s -p 'plan-loop-lanes{loops=2 register=32}' --split-input-file --verify-diagnostics | filecheck %s --check-prefix=ALL
// RUN: not kopt %s -p plan-loop-lanes --split-input-file | filecheck %s --check-prefix=OFF
// RUN: not kopt %s -p 'plan-loop-lanes{loops=3}' --split-input-file 2>&1 | filecheck %s --check-prefix=BAD

// OFF:     @along_a_row
// OFF-NOT: lanes =
// BAD:     the loops are 0 for none, 1 for those along rows, or 2 for all

!rows = !kernel.array<f32[?, ?], [?, 4]>

// A strip fills two registers.
// CHECK-LABEL: @along_a_row(
// CHECK:       } {lanes = 8 : i64}
kernel.func @along_a_row(%x: !rows, %y: !rows, %n: i32, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  kernel.loop %j < %n {
    %v = kernel.load %x[%i, %j] : f32
    kernel.store %y[%i, %j], %v
    kernel.yield %yes
  }
  kernel.yield
}

// With doubles, it has half as many trips.
// CHECK-LABEL: @doubles(
// CHECK:       } {lanes = 4 : i64}
kernel.func @doubles(%x: !kernel.array<f64[?, ?], [?, 8]>, %y: !kernel.array<f64[?, ?], [?, 8]>, %n: i32, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  kernel.loop %j < %n {
    %v = kernel.load %x[%i, %j] : f64
    kernel.store %y[%i, %j], %v
    kernel.yield %yes
  }
  kernel.yield
}

// Each trip updates an element of its own.
// CHECK-LABEL: @in_place(
// CHECK:       } {lanes = 8 : i64}
kernel.func @in_place(%x: !rows, %y: !rows, %n: i32, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  kernel.loop %j < %n {
    %v = kernel.load %y[%i, %j] : f32
    %w = kernel.mul %v, %c : f32
    kernel.store %y[%i, %j], %w
    kernel.yield %yes
  }
  kernel.yield
}

// Trips may meet in memory that they only add to.
// CHECK-LABEL: @additions(
// CHECK:       } {lanes = 8 : i64}
kernel.func @additions(%x: !rows, %y: !rows, %n: i32, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  kernel.loop %j < %n {
    %v = kernel.load %x[%i, %j] : f32
    kernel.accumulate %y[%i, %n], %v
    kernel.yield %yes
  }
  kernel.yield
}

// The order of a sum of cotangents decides no forward branch.
// CHECK-LABEL: @cotangents(
// CHECK:       } {lanes = 8 : i64}
kernel.func @cotangents(%x: !rows, %y: !rows, %n: i32, %c: f32, %dy: !rows) attributes {extras = [#kernel.extra<shadow 1>]} {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  %total = kernel.loop %j < %n (%sum = %c) {
    %v = kernel.load %dy[%i, %j] : f32
    %next = kernel.add %sum, %v : f32
    kernel.yield %yes, %next
  }
  kernel.yield
}

// A block of such a sum ends where a strip does.
// CHECK-LABEL: @blocked_sum(
// CHECK:       } {lanes = 8 : i64}
kernel.func @blocked_sum(%x: !rows, %y: !rows, %n: i32, %c: f32, %dy: !rows) attributes {extras = [#kernel.extra<shadow 1>]} {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  %last = kernel.constant 63 : i32
  %slot = kernel.constant 0 : i32
  %blocks = kernel.local : !kernel.local<f32, 1>
  kernel.set %blocks, %slot, %c
  %total = kernel.loop %j < %n (%sum = %c) {
    %v = kernel.load %dy[%i, %j] : f32
    %more = kernel.add %sum, %v : f32
    %low = kernel.and %j, %last : i32
    %ends = kernel.eq %low, %last : i1
    %next = kernel.if %ends : f32 {
      %before = kernel.get %blocks, %slot : f32
      %after = kernel.add %before, %more : f32
      kernel.set %blocks, %slot, %after
      kernel.yield %c
    } else {
      kernel.yield %more
    }
    kernel.yield %yes, %next
  }
  kernel.yield
}

// All threads walk the same row, so their lanes do well unless there are too few. No strip has over 32 trips.
// ALL-LABEL:   @shared_row(
// ALL:         } {lanes = 32 : i64}
// CHECK-LABEL: @shared_row(
// CHECK-NOT:   lanes =
kernel.func @shared_row(%x: !rows, %y: !rows, %n: i32, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  kernel.loop %j < %n {
    %v = kernel.load %x[%n, %j] : f32
    kernel.accumulate %y[%i, %n], %v
    kernel.yield %yes
  }
  kernel.yield
}

// Neighbouring threads lie side by side, and trips do not.
// ALL-LABEL:   @down_a_column(
// ALL-NOT:     lanes =
// CHECK-LABEL: @down_a_column(
// CHECK-NOT:   lanes =
kernel.func @down_a_column(%x: !rows, %y: !rows, %n: i32, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  kernel.loop %j < %n {
    %v = kernel.load %x[%j, %i] : f32
    kernel.store %y[%j, %i], %v
    kernel.yield %yes
  }
  kernel.yield
}

// The user's own sum keeps its order.
// CHECK-LABEL: @own_sum(
// CHECK-NOT:   lanes =
kernel.func @own_sum(%x: !rows, %y: !rows, %n: i32, %c: f32, %dy: !rows) attributes {extras = [#kernel.extra<shadow 1>]} {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  %total = kernel.loop %j < %n (%sum = %c) {
    %v = kernel.load %x[%i, %j] : f32
    %next = kernel.add %sum, %v : f32
    kernel.yield %yes, %next
  }
  kernel.yield
}

// CHECK-LABEL: @running_sum(
// CHECK-NOT:   lanes =
kernel.func @running_sum(%x: !rows, %y: !rows, %n: i32, %c: f32, %dy: !rows) attributes {extras = [#kernel.extra<shadow 1>]} {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  %total = kernel.loop %j < %n (%sum = %c) {
    %v = kernel.load %dy[%i, %j] : f32
    %next = kernel.add %sum, %v : f32
    kernel.store %x[%i, %j], %next
    kernel.yield %yes, %next
  }
  kernel.yield
}

// CHECK-LABEL: @recurrence(
// CHECK-NOT:   lanes =
kernel.func @recurrence(%x: !rows, %y: !rows, %n: i32, %c: f32, %dy: !rows) attributes {extras = [#kernel.extra<shadow 1>]} {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  %total = kernel.loop %j < %n (%sum = %c) {
    %v = kernel.load %dy[%i, %j] : f32
    %next = kernel.fma %sum, %c, %v : f32
    kernel.yield %yes, %next
  }
  kernel.yield
}

// A strip would do this only for its last trip.
// CHECK-LABEL: @work_between_block_ends(
// CHECK-NOT:   lanes =
kernel.func @work_between_block_ends(%x: !rows, %y: !rows, %n: i32, %c: f32, %dy: !rows) attributes {extras = [#kernel.extra<shadow 1>]} {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  %last = kernel.constant 63 : i32
  %slot = kernel.constant 0 : i32
  %blocks = kernel.local : !kernel.local<f32, 1>
  kernel.set %blocks, %slot, %c
  %total = kernel.loop %j < %n (%sum = %c) {
    %v = kernel.load %dy[%i, %j] : f32
    %more = kernel.add %sum, %v : f32
    %low = kernel.and %j, %last : i32
    %ends = kernel.eq %low, %last : i1
    %next = kernel.if %ends : f32 {
      %before = kernel.get %blocks, %slot : f32
      %after = kernel.add %before, %more : f32
      kernel.set %blocks, %slot, %after
      kernel.yield %c
    } else {
      %old = kernel.get %blocks, %slot : f32
      %new = kernel.mul %old, %c : f32
      kernel.set %blocks, %slot, %new
      kernel.yield %more
    }
    kernel.yield %yes, %next
  }
  kernel.yield
}

// CHECK-LABEL: @reads_an_earlier_trip(
// CHECK-NOT:   lanes =
kernel.func @reads_an_earlier_trip(%x: !rows, %y: !rows, %n: i32, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  %one = kernel.constant 1 : i32
  kernel.loop %j < %n {
    %v = kernel.load %y[%i, %j] : f32
    %k = kernel.add %j, %one : i32
    kernel.store %y[%i, %k], %v
    kernel.yield %yes
  }
  kernel.yield
}

// CHECK-LABEL: @stores_to_one_element(
// CHECK-NOT:   lanes =
kernel.func @stores_to_one_element(%x: !rows, %y: !rows, %n: i32, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  kernel.loop %j < %n {
    %v = kernel.load %x[%i, %j] : f32
    kernel.store %y[%i, %n], %v
    kernel.yield %yes
  }
  kernel.yield
}

// CHECK-LABEL: @aliases(
// CHECK-NOT:   lanes =
kernel.func @aliases(%x: !rows, %y: !rows, %n: i32, %c: f32) attributes {aliases = [0, 0]} {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  kernel.loop %j < %n {
    %v = kernel.load %x[%i, %j] : f32
    kernel.store %y[%i, %j], %v
    kernel.yield %yes
  }
  kernel.yield
}

// CHECK-LABEL: @short(
// CHECK-NOT:   lanes =
kernel.func @short(%x: !rows, %y: !rows, %n: i32, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  %few = kernel.constant 23 : i32
  kernel.loop %j < %few {
    %v = kernel.load %x[%i, %j] : f32
    kernel.store %y[%i, %j], %v
    kernel.yield %yes
  }
  kernel.yield
}

// CHECK-LABEL: @ragged(
// CHECK-NOT:   lanes =
kernel.func @ragged(%x: !rows, %y: !rows, %n: i32, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  kernel.loop %j < %i {
    %v = kernel.load %x[%i, %j] : f32
    kernel.store %y[%i, %j], %v
    kernel.yield %yes
  }
  kernel.yield
}

// CHECK-LABEL: @leaves_early(
// CHECK-NOT:   lanes =
kernel.func @leaves_early(%x: !rows, %y: !rows, %n: i32, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  kernel.loop %j < %n {
    %v = kernel.load %x[%i, %j] : f32
    kernel.store %y[%i, %j], %v
    %go = kernel.lt %v, %c : i1
    kernel.yield %go
  }
  kernel.yield
}

// CHECK-LABEL: @prints(
// CHECK-NOT:   lanes =
kernel.func @prints(%x: !rows, %y: !rows, %n: i32, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  kernel.loop %j < %n {
    %v = kernel.load %x[%i, %j] : f32
    kernel.store %y[%i, %j], %v
    kernel.print %v {message = "{}"}
    kernel.yield %yes
  }
  kernel.yield
}

// CHECK-LABEL: @fenced(
// CHECK-NOT:   lanes =
kernel.func @fenced(%x: !rows, %y: !rows, %n: i32, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  kernel.loop %j < %n {
    %v = kernel.load %x[%i, %j] : f32
    kernel.store %y[%i, %j], %v
    kernel.yield %yes
  }
  kernel.fence
  kernel.yield
}

// CHECK-LABEL: @sequential(
// CHECK-NOT:   lanes =
kernel.func @sequential(%x: !rows, %y: !rows, %n: i32, %c: f32) attributes {sequential} {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  kernel.loop %j < %n {
    %v = kernel.load %x[%i, %j] : f32
    kernel.store %y[%i, %j], %v
    kernel.yield %yes
  }
  kernel.yield
}

// -----

// expected-error @below {{it takes a function at stage}}
kernel.func @too_late() attributes {stage = #kernel.stage<addressed>} {
  kernel.yield
}
