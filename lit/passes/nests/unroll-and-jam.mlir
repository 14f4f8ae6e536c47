// RUN: kopt %s -p 'unroll-and-jam{axis=0 factor=2 divides=true}' --split-input-file --verify-diagnostics | filecheck %s
// RUN: kopt %s -p 'unroll-and-jam{axis=0 factor=2}' --split-input-file --verify-diagnostics | filecheck %s --check-prefix=REST
// RUN: kopt %s -p unroll-and-jam --split-input-file | filecheck %s --check-prefix=OFF
// RUN: not kopt %s -p 'unroll-and-jam{axis=0 factor=17}' --split-input-file 2>&1 | filecheck %s --check-prefix=MANY
// RUN: not kopt %s -p 'unroll-and-jam{axis=2 factor=2}' --split-input-file 2>&1 | filecheck %s --check-prefix=BEYOND

// OFF-LABEL:   @product
// OFF-NOT:     jam =
// OFF-LABEL:   @twice
// MANY:        the factor must be from 1 to 16
// BEYOND:      it takes one axis of the launch
// BEYOND-NEXT: @product

!matrix = !kernel.array<f32[?, ?], [?, 4]>

// One loop carries both sums and loads %w once. The store runs in a loop over the two threads.
// CHECK-LABEL: @product
// CHECK-SAME:  jam = [0 : i64, 2 : i64]
// CHECK-DAG:   %[[ONE:.*]] = kernel.constant 1 : i32
// CHECK-DAG:   %[[TWO:.*]] = kernel.constant 2 : i32
// CHECK:       %[[I:.*]] = kernel.thread_id {axis = 0
// CHECK-NEXT:  %[[NEXT:.*]] = kernel.add %[[I]], %[[ONE]]
// CHECK-NEXT:  %[[J:.*]] = kernel.thread_id {axis = 1
// CHECK-NEXT:  %[[S0:.*]], %[[S1:.*]] = kernel.loop %[[K:.*]] < %n (%[[T0:.*]] = %{{.*}}, %[[T1:.*]] = %{{.*}}) {
// CHECK-NEXT:    %[[A0:.*]] = kernel.load %x[%[[I]], %[[K]]]
// CHECK-NEXT:    %[[A1:.*]] = kernel.load %x[%[[NEXT]], %[[K]]]
// CHECK-NEXT:    %[[B:.*]] = kernel.load %w[%[[K]], %[[J]]]
// CHECK-NEXT:    kernel.fma %[[A0]], %[[B]], %[[T0]]
// CHECK-NEXT:    kernel.fma %[[A1]], %[[B]], %[[T1]]
// CHECK:       %[[SUMS:.*]] = kernel.local : !kernel.local<f32, 2>
// CHECK-NEXT:  kernel.set %[[SUMS]], %{{.*}}, %[[S0]]
// CHECK-NEXT:  kernel.set %[[SUMS]], %[[ONE]], %[[S1]]
// CHECK-NEXT:  kernel.loop %[[U:.*]] < %[[TWO]] {
// CHECK-NEXT:    %[[ROW:.*]] = kernel.add %[[I]], %[[U]]
// CHECK-NEXT:    %[[S:.*]] = kernel.get %[[SUMS]], %[[U]]
// CHECK-NEXT:    kernel.store %y[%[[ROW]], %[[J]]], %[[S]]

// Threads that are left over at the end of the axis run one by one.
// REST-LABEL:  @product
// REST:        %[[TWO:.*]] = kernel.constant 2 : i32
// REST:        %[[I:.*]] = kernel.thread_id {axis = 0
// REST-NEXT:   %[[ROWS:.*]] = kernel.launch_dim {axis = 0
// REST-NEXT:   %[[LEFT:.*]] = kernel.sub %[[ROWS]], %[[I]]
// REST-NEXT:   %[[FULL:.*]] = kernel.le %[[TWO]], %[[LEFT]]
// REST-NEXT:   kernel.if %[[FULL]] {
// REST-COUNT-2:  kernel.fma
// REST:        } else {
// REST-NEXT:     kernel.loop %[[U:.*]] < %[[LEFT]] {
// REST-NEXT:       %[[ROW:.*]] = kernel.add %[[I]], %[[U]]
// REST:            kernel.load %x[%[[ROW]],
// REST:            kernel.store %y[%[[ROW]],
kernel.func @product(%x: !matrix, %w: !matrix, %y: !matrix, %n: i32) attributes {rank = 2} {
  %true = kernel.constant 1 : i1
  %zero = kernel.constant 0.0 : f32
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.thread_id {axis = 1} : i32
  %sum = kernel.loop %k < %n (%s = %zero) {
    %a = kernel.load %x[%i, %k] : f32
    %b = kernel.load %w[%k, %j] : f32
    %more = kernel.fma %a, %b, %s : f32
    kernel.yield %true, %more
  }
  kernel.store %y[%i, %j], %sum
  kernel.yield
}

// Terms for one element are summed first. Each thread adds a term, even where all have the same.
// CHECK-LABEL: @one_element
// CHECK:       %[[A0:.*]] = kernel.load %x[
// CHECK-NEXT:  %[[A1:.*]] = kernel.load %x[
// CHECK-NEXT:  %[[P:.*]] = kernel.mul %[[A0]], %d
// CHECK-NEXT:  %[[SUM:.*]] = kernel.fma %[[A1]], %d, %[[P]]
// CHECK-NEXT:  kernel.accumulate %w[%k, %{{.*}}], %[[SUM]]
// CHECK-NEXT:  %[[TWICE:.*]] = kernel.add %d, %d
// CHECK-NEXT:  kernel.accumulate %w[%{{.*}}, %k], %[[TWICE]]
// CHECK-NOT:   kernel.accumulate
kernel.func @one_element(%x: !matrix, %w: !matrix, %k: i32, %d: f32) attributes {rank = 2} {
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.thread_id {axis = 1} : i32
  %a = kernel.load %x[%i, %k] : f32
  %p = kernel.mul %a, %d : f32
  kernel.accumulate %w[%k, %j], %p
  kernel.accumulate %w[%j, %k], %d
  kernel.yield
}

// Loops of different lengths are not fused.
// CHECK-LABEL: @triangle
// CHECK:       %[[I:.*]] = kernel.thread_id {axis = 0
// CHECK-NEXT:  %[[NEXT:.*]] = kernel.add %[[I]],
// CHECK-NEXT:  kernel.loop %{{.*}} < %[[I]] {
// CHECK-NEXT:    kernel.store %y[%[[I]],
// CHECK:       kernel.loop %{{.*}} < %[[NEXT]] {
// CHECK-NEXT:    kernel.store %y[%[[NEXT]],
kernel.func @triangle(%y: !matrix, %v: f32) attributes {rank = 2} {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  kernel.loop %k < %i {
    kernel.store %y[%i, %k], %v
    kernel.yield %true
  }
  kernel.yield
}

// Each thread has its own atomic, though the operands are the same.
// CHECK-LABEL:   @tickets
// CHECK-COUNT-2: kernel.atomic %count[]
kernel.func @tickets(%count: !kernel.array<i32[], []>, %step: i32) attributes {rank = 2} {
  %old = kernel.atomic %count[], %step {kind = "add"} : i32
  kernel.yield
}

// -----

// expected-error @below {{it takes one axis of the launch, along which the lanes do not lie}}
kernel.func @along_the_lanes() attributes {rank = 2, vector_axis = 0} {
  kernel.yield
}

// -----

// expected-error @below {{it takes a kernel of scalars, with no calls and unordered threads}}
kernel.func @in_order(%v: f32) attributes {rank = 2, sequential} {
  kernel.print %v {message = "{}"}
  kernel.yield
}

// -----

// expected-error @below {{it takes a kernel of scalars, with no calls and unordered threads}}
kernel.func @fenced() attributes {rank = 2} {
  kernel.fence
  kernel.yield
}

// -----

// expected-error @below {{it takes a kernel of scalars, with no calls and unordered threads}}
kernel.func @calls() attributes {rank = 2} {
  %f = kernel.function {name = "f"} (%n: i32) {
    kernel.yield %n
  }
  kernel.yield
}

// -----

// expected-error @below {{it takes one axis of the launch}}
kernel.func @twice() attributes {rank = 3, jam = [1, 2]} {
  kernel.yield
}
