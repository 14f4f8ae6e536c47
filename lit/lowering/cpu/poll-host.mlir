// RUN: kopt %s -p poll-host --split-input-file --verify-diagnostics | filecheck %s

// The inner loop is short, so the outer one burns fuel for its 4 trips of 2 ops, and for its own 2.
// CHECK-LABEL: @nested
// CHECK-DAG:   %[[FULL:.*]] = kernel.constant 262144 : i64
// CHECK-DAG:   %[[COST:.*]] = kernel.constant 10 : i64
// CHECK:       %[[FUEL:.*]] = kernel.local : !kernel.local<i64, 1>
// CHECK:       kernel.loop %i < %workers {
// CHECK-NEXT:    %[[HAD:.*]] = kernel.get %[[FUEL]]
// CHECK-NEXT:    %[[LEFT:.*]] = kernel.sub %[[HAD]], %[[COST]]
// CHECK-NEXT:    kernel.set %[[FUEL]], %{{.*}}, %[[LEFT]]
// CHECK-NEXT:    %[[EMPTY:.*]] = kernel.lt %[[LEFT]]
// CHECK-NEXT:    kernel.if %[[EMPTY]] {
// CHECK-NEXT:      kernel.set %[[FUEL]], %{{.*}}, %[[FULL]]
// CHECK:           machine.callback %{{.*}}, %counter,
// CHECK:           machine.exit
// CHECK:         kernel.loop %j < %four {
// CHECK-NEXT:      machine.store %counter, %j
kernel.func @nested(%arguments: i64, %counter: i64, %worker: i64, %workers: i64) attributes {stage = #kernel.stage<cpu_worker>} {
  %true = kernel.constant 1 : i1
  %zero = kernel.constant 0 : i32
  %four = kernel.constant 4 : i32
  kernel.loop %i < %workers {
    kernel.loop %j < %four {
      machine.store %counter, %j
      kernel.yield %true
    }
    kernel.yield %true
  }
  kernel.yield %zero
}

// CHECK-LABEL: @constant_but_long
// CHECK:       kernel.loop %i < %many {
// CHECK:         machine.callback
// CHECK:         machine.store %counter, %i
kernel.func @constant_but_long(%arguments: i64, %counter: i64, %worker: i64, %workers: i64)
    attributes {stage = #kernel.stage<cpu_worker>} {
  %true = kernel.constant 1 : i1
  %zero = kernel.constant 0 : i32
  %many = kernel.constant 1000000 : i32
  kernel.loop %i < %many {
    machine.store %counter, %i
    kernel.yield %true
  }
  kernel.yield %zero
}

// A call costs what its function does. A loop that delegates leaves the polls to those inside it.
// CHECK-LABEL: @calls
// CHECK-DAG:   %[[COST:.*]] = kernel.constant 5 : i64
// CHECK:       kernel.function
// CHECK-NEXT:    machine.store
// CHECK:       kernel.loop %i < %workers {
// CHECK-NEXT:    kernel.loop %j < %workers {
// CHECK-NEXT:      %[[HAD:.*]] = kernel.get
// CHECK-NEXT:      kernel.sub %[[HAD]], %[[COST]]
kernel.func @calls(%arguments: i64, %counter: i64, %worker: i64, %workers: i64) attributes {stage = #kernel.stage<cpu_worker>} {
  %true = kernel.constant 1 : i1
  %f = kernel.function {name = "f"} (%n: i64) {
    machine.store %counter, %n
    machine.store %counter, %n
    kernel.yield
  }
  kernel.loop %i < %workers {
    kernel.loop %j < %workers {
      kernel.call %f, %j
      kernel.yield %true
    }
    kernel.yield %true
  } {delegates}
  kernel.yield
}

// A loop that carries 256 bytes of vectors runs in strips, each of which pays before it starts.
// CHECK-LABEL: @crowded
// CHECK-DAG:   %[[LENGTH:.*]] = kernel.constant 65536 : i64
// CHECK:       kernel.loop %[[STRIP:.*]] < %{{.*}} (%[[SO_FAR:.*]] = %zeros) {
// CHECK-NEXT:    %[[START:.*]] = kernel.mul %[[STRIP]], %[[LENGTH]]
// CHECK-NEXT:    %[[LEFT:.*]] = kernel.sub %workers, %[[START]]
// CHECK-NEXT:    %[[TRIPS:.*]] = kernel.min %[[LEFT]], %[[LENGTH]]
// CHECK:         machine.callback
// CHECK:         %[[MORE:.*]] = kernel.lt %[[LENGTH]], %[[LEFT]]
// CHECK-NEXT:    %[[SUMS:.*]] = kernel.loop %i < %[[TRIPS]] (%s = %[[SO_FAR]]) {
// CHECK-NEXT:      %[[WHOLE:.*]] = kernel.add %i, %[[START]]
// CHECK-NEXT:      machine.store %counter, %[[WHOLE]]
// CHECK:         kernel.yield %[[MORE]], %[[SUMS]]
kernel.func @crowded(%arguments: i64, %counter: i64, %worker: i64, %workers: i64) attributes {stage = #kernel.stage<cpu_worker>} {
  %true = kernel.constant 1 : i1
  %zeros = kernel.constant 0.0 : vector<64xf32>
  %sums = kernel.loop %i < %workers (%s = %zeros) {
    machine.store %counter, %i
    %more = kernel.add %s, %s : vector<64xf32>
    kernel.yield %true, %more
  }
  kernel.yield
}

// The next strip would not know of a break.
// CHECK-LABEL: @crowded_with_a_break
// CHECK:       kernel.loop %i < %workers
// CHECK:         machine.callback
// CHECK:         machine.store %counter, %i
kernel.func @crowded_with_a_break(%arguments: i64, %counter: i64, %worker: i64, %workers: i64) attributes {stage = #kernel.stage<cpu_worker>} {
  %true = kernel.constant 1 : i1
  %zeros = kernel.constant 0.0 : vector<64xf32>
  %sums = kernel.loop %i < %workers (%s = %zeros) {
    machine.store %counter, %i
    %more = kernel.add %s, %s : vector<64xf32>
    %go = kernel.lt %i, %worker : i1
    kernel.yield %go, %more
  }
  kernel.yield
}

// -----

// expected-error @below {{it takes a function at stage cpu_worker, not thread}}
kernel.func @one_thread(%x: f32) {
  kernel.yield
}

// -----

// expected-error @below {{as map-to-workers gives}}
kernel.func @other_arguments(%x: f32) attributes {stage = #kernel.stage<cpu_worker>} {
  kernel.yield
}
