// RUN: kopt %s -p 'plan-compaction{register=8}' --split-input-file --verify-diagnostics | filecheck %s
// RUN: kopt %s -p 'plan-compaction{register=4}' --split-input-file --verify-diagnostics | filecheck %s --check-prefix=NARROW

// NARROW-NOT: regroup

!floats = !kernel.array<f32[?], [4]>

// A trip of four ops moves three values, so a round makes many trips.
// CHECK-LABEL: @until_large
// CHECK:       } {regroup = 24 : i64}
kernel.func @until_large(%x: !floats, %n: i32, %limit: f32) attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  %at = kernel.address %x[%i] : i64
  %start = machine.load %at : f32
  %last = kernel.loop %k < %n (%v = %start) {
    %square = kernel.mul %v, %v : f32
    %next = kernel.add %square, %v : f32
    %go = kernel.lt %next, %limit : i1
    kernel.yield %go, %next
  }
  machine.store %at, %last
  kernel.yield
}

// A gather is as quick whichever threads are in the lanes, so it does not prevent compaction.
// CHECK-LABEL: @chasing
// CHECK:       regroup
kernel.func @chasing(%links: !kernel.array<i32[?], [4]>, %n: i32) attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  %last = kernel.loop %k < %n (%j = %i) {
    %at = kernel.address %links[%j] : i64
    %next = machine.load %at : i32
    %go = kernel.ne %next, %j : i1
    kernel.yield %go, %next
  }
  kernel.yield
}

// CHECK-LABEL: @in_step
// CHECK-NOT:   regroup
kernel.func @in_step(%n: i32) attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  %last = kernel.loop %k < %n (%j = %i) {
    %next = kernel.add %j, %k : i32
    kernel.yield %yes, %next
  }
  kernel.yield
}

// This loop is not regrouped, since its vector load would become a gather.
// CHECK-LABEL: @by_thread
// CHECK-NOT:   regroup
kernel.func @by_thread(%x: !floats, %n: i32, %limit: f32) attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  kernel.loop %k < %n {
    %j = kernel.add %i, %k : i32
    %at = kernel.address %x[%j] : i64
    %v = machine.load %at : f32
    %go = kernel.lt %v, %limit : i1
    kernel.yield %go
  }
  kernel.yield
}

// CHECK-LABEL: @nested
// CHECK-NOT:   regroup
kernel.func @nested() attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  %j = kernel.add %i, %i : i32
  kernel.loop %k < %i {
    kernel.loop %l < %j {
      kernel.yield %yes
    }
    kernel.yield %yes
  }
  kernel.yield
}

// CHECK-LABEL: @with_a_local
// CHECK-NOT:   regroup
kernel.func @with_a_local() attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  %stack = kernel.local : !kernel.local<i32, 8>
  kernel.loop %k < %i {
    kernel.set %stack, %k, %k
    kernel.yield %yes
  }
  kernel.yield
}

// -----

// expected-error @below {{it takes a function at stage addressed or cpu_thread, not simd}}
kernel.func @too_late() attributes {lanes = 4, stage = #kernel.stage<simd>} {
  kernel.yield
}
