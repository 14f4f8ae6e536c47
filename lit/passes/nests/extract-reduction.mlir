// RUN: kopt %s -p extract-reduction --split-input-file --verify-diagnostics | filecheck %s
// RUN: not kopt %s -p 'extract-reduction{cut=0}' --split-input-file | filecheck %s --check-prefix=CUT
// RUN: not kopt %s -p 'extract-reduction{cut=0 parallel=true}' --split-input-file | filecheck %s --check-prefix=PARALLEL
// RUN: not kopt %s -p 'extract-reduction{across=true}' --split-input-file 2>%t | filecheck %s --check-prefix=ACROSS
// RUN: filecheck %s --check-prefix=NO-LANES --input-file %t
// RUN: not kopt %s -p 'extract-reduction{cut=2}' --split-input-file 2>&1 | filecheck %s --check-prefix=NO-CUT
// RUN: not kopt %s -p 'extract-reduction{parallel=true}' --split-input-file 2>&1 | filecheck %s --check-prefix=NO-BLOCKS

// NO-LANES:  no summed variable suits the lanes
// NO-CUT:    it cannot cut summed variable 2 into blocks
// NO-BLOCKS: it cannot cut summed variable -1 into blocks

!matrix = !kernel.array<f32[?, ?], [?, 4]>

// A thread for each element sums over the old first axis. It finds %d in the temporary, and checks nothing.
// CHECK-LABEL: @product
// CHECK-SAME:  %n: i32, %[[T:temporary[_0-9]*]]: !kernel.array<f32[?, ?], [?, 4], padded>, %extent0_: i32, %extent1_: i32, %extent2_: i32, %block: i32)
// CHECK-SAME:  rank = 2
// CHECK:       %[[K:.*]] = kernel.thread_id {axis = 0
// CHECK-NEXT:  %[[J:.*]] = kernel.thread_id {axis = 1
// CHECK-NEXT:  %[[SUM:.*]] = kernel.loop %[[I:.*]] < %extent0_ (%[[S:.*]] = %{{.*}}) {
// CHECK-NEXT:    %[[D:.*]] = kernel.load %[[T]][%[[I]], %[[J]]]
// CHECK-NEXT:    %[[A:.*]] = kernel.load %x[%[[I]], %[[K]]]
// CHECK-NEXT:    %[[MORE:.*]] = kernel.fma %[[D]], %[[A]], %[[S]]
// CHECK-NEXT:    kernel.yield %{{.*}}, %[[MORE]]
// CHECK-NOT:   kernel.if
// CHECK:       kernel.accumulate %dw[%[[K]], %[[J]]], %[[SUM]]

// Each block is summed in f32, and the blocks in f64.
// CUT-LABEL:   @product
// CUT:         %[[TOTAL:.*]] = kernel.loop %[[B:.*]] < %{{.*}} (%[[SO_FAR:.*]] = %{{.*}}) {
// CUT-NEXT:      %[[START:.*]] = kernel.mul %[[B]], %block
// CUT-NEXT:      %[[LEFT:.*]] = kernel.sub %extent0_, %[[START]]
// CUT-NEXT:      %[[COUNT:.*]] = kernel.min %[[LEFT]], %block
// CUT-NEXT:      %[[SUM:.*]] = kernel.loop %[[U:.*]] < %[[COUNT]] (
// CUT-NEXT:        %[[I:.*]] = kernel.add %[[START]], %[[U]]
// CUT:             kernel.load %x[%[[I]],
// CUT:           %[[WIDE:.*]] = kernel.convert %[[SUM]] : f64
// CUT-NEXT:      kernel.add %[[SO_FAR]], %[[WIDE]]
// CUT:         %[[NARROW:.*]] = kernel.convert %[[TOTAL]] : f32
// CUT:         kernel.accumulate %dw[{{.*}}], %[[NARROW]]

// PARALLEL-LABEL: @product
// PARALLEL-SAME:  rank = 3
// PARALLEL:       %[[B:.*]] = kernel.thread_id {axis = 0
// PARALLEL-NEXT:  %[[K:.*]] = kernel.thread_id {axis = 1
// PARALLEL-NEXT:  %[[J:.*]] = kernel.thread_id {axis = 2
// PARALLEL-NEXT:  kernel.mul %[[B]], %block
// PARALLEL:       %[[SUM:.*]] = kernel.loop
// PARALLEL-NOT:     kernel.loop
// PARALLEL:       kernel.accumulate %dw[%[[K]], %[[J]]], %[[SUM]]
kernel.func @product(%x: !matrix, %y: !matrix, %dw: !matrix, %n: i32) attributes {rank = 2} {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.thread_id {axis = 1} : i32
  %u = kernel.load %y[%i, %j] : f32
  %d = kernel.tanh %u : f32
  kernel.loop %k < %n {
    %ok = kernel.in_range %k, %i : i1
    kernel.check %ok {error = "bounds", message = "stays"}
    %a = kernel.load %x[%i, %k] : f32
    %p = kernel.mul %d, %a : f32
    kernel.accumulate %dw[%k, %j], %p
    kernel.yield %true
  }
  kernel.yield
}

// -----

// The index i + u is skewed: a thread solves for i, and skips the terms of threads that there never were.
// If it skips them all, its element may be out of bounds, so a sum of zero is not added.
// CHECK-LABEL: @convolution
// CHECK:       %[[AT:.*]] = kernel.thread_id {axis = 0
// CHECK-NEXT:  %[[SUM:.*]] = kernel.loop %[[U:.*]] < %extent1_ (
// CHECK-NEXT:    %[[I:.*]] = kernel.sub %[[AT]], %[[U]]
// CHECK-NEXT:    %[[INSIDE:.*]] = kernel.in_range %[[I]], %extent0_
// CHECK-NEXT:    kernel.if %[[INSIDE]]
// CHECK-NEXT:      kernel.load %dy[%[[I]]]
// CHECK:       %[[SOME:.*]] = kernel.ne %[[SUM]],
// CHECK-NEXT:  kernel.if %[[SOME]] {
// CHECK-NEXT:    kernel.accumulate %dx[%[[AT]]], %[[SUM]]
kernel.func @convolution(%dy: !kernel.array<f32[?], [4]>, %dx: !kernel.array<f32[?], [4]>, %n: i32) {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  %d = kernel.load %dy[%i] : f32
  kernel.loop %u < %n {
    %at = kernel.add %i, %u : i32
    kernel.accumulate %dx[%at], %d
    kernel.yield %true
  }
  kernel.yield
}

// -----

// A term keeps its condition, and the count of its loop if threads differ in that.
// CHECK-LABEL: @conditional
// CHECK:       %[[K:.*]] = kernel.thread_id {axis = 0
// CHECK:       kernel.loop %[[I:.*]] < %extent0_ (%[[S:.*]] = %{{.*}}) {
// CHECK-NEXT:    %[[REACHED:.*]] = kernel.lt %[[K]], %[[I]]
// CHECK-NEXT:    kernel.if %[[REACHED]]
// CHECK-NEXT:      %[[SKIP:.*]] = kernel.load %skipped[%[[K]]]
// CHECK-NEXT:      %[[TAKEN:.*]] = kernel.not %[[SKIP]]
// CHECK-NEXT:      kernel.if %[[TAKEN]]
// CHECK-NEXT:        kernel.add %[[S]], %v
kernel.func @conditional(%skipped: !kernel.array<i1[?], [1]>, %dw: !kernel.array<f32[?], [4]>, %v: f32) {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  kernel.loop %k < %i {
    %skip = kernel.load %skipped[%k] : i1
    kernel.if %skip {
      kernel.yield
    } else {
      kernel.accumulate %dw[%k], %v
      kernel.yield
    }
    kernel.yield %true
  }
  kernel.yield
}

// -----

// The operand is contiguous along a summed variable, which becomes the lanes' axis.
// ACROSS-LABEL: @planes
// ACROSS-SAME:  rank = 2
// ACROSS:       %[[K:.*]] = kernel.thread_id {axis = 0
// ACROSS-NEXT:  %[[J:.*]] = kernel.thread_id {axis = 1
// ACROSS-NEXT:  %[[SUM:.*]] = kernel.loop %[[I:.*]] < %extent0_ (
// ACROSS-NEXT:    kernel.load %x[%[[K]], %[[I]], %[[J]]]
// ACROSS:       kernel.accumulate %dw[%[[K]]], %[[SUM]]
// CHECK-LABEL:  @planes
// CHECK-SAME:   rank = 1
// CHECK:        kernel.loop %{{.*}} < %extent0_
// CHECK-NEXT:     kernel.loop %{{.*}} < %extent1_
kernel.func @planes(%x: !kernel.array<f32[?, ?, ?], [?, ?, 4]>, %dw: !kernel.array<f32[?], [4]>, %n: i32) attributes {rank = 2} {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.thread_id {axis = 1} : i32
  kernel.loop %k < %n {
    %a = kernel.load %x[%k, %i, %j] : f32
    kernel.accumulate %dw[%k], %a
    kernel.yield %true
  }
  kernel.yield
}

// -----

// remove-reductions.mlir has the other additions that may not move.
// expected-error @below {{there is no reduction 0}}
kernel.func @integers(%counts: !kernel.array<i32[?], [4]>, %n: i32) {
  %true = kernel.constant 1 : i1
  kernel.loop %k < %n {
    kernel.accumulate %counts[%k], %n
    kernel.yield %true
  }
  kernel.yield
}
