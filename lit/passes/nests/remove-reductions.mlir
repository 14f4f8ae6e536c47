// RUN: kopt %s -p 'remove-reductions{numbers=0}' --split-input-file --verify-diagnostics | filecheck %s
// RUN: not kopt %s -p 'remove-reductions{numbers=1}' --split-input-file | filecheck %s --check-prefix=SECOND

!matrix = !kernel.array<f32[?, ?], [?, 4]>

// What is costly to recompute goes to a temporary. The checks stay.
// CHECK-LABEL: @product
// CHECK-SAME:  extras = [#kernel.extra<temporary 0>]
// CHECK:       %[[I:.*]] = kernel.thread_id {axis = 0
// CHECK-NEXT:  %[[J:.*]] = kernel.thread_id {axis = 1
// CHECK:       %[[D:.*]] = kernel.tanh
// CHECK-NEXT:  kernel.store %temporary{{[_0-9]*}}[%[[I]], %[[J]]], %[[D]]
// CHECK-NEXT:  kernel.loop
// CHECK-NEXT:    kernel.in_range
// CHECK-NEXT:    kernel.check
// CHECK-NEXT:    kernel.yield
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

// Reductions are numbered in program order, and only those that are named go. Neither needs a temporary.
// CHECK-LABEL:  @two
// CHECK-NOT:    {{extras|kernel.accumulate %dw}}
// CHECK:        kernel.accumulate %dx
// SECOND-LABEL: @two
// SECOND:       kernel.accumulate %dw
// SECOND-NOT:   kernel.accumulate
kernel.func @two(%dw: !kernel.array<f32[?, ?], [?, 4]>, %dx: !kernel.array<f32[?, ?], [?, 4]>, %n: i32, %v: f32) attributes {rank = 2} {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.thread_id {axis = 1} : i32
  kernel.loop %k < %n {
    kernel.accumulate %dw[%k, %j], %v
    kernel.accumulate %dx[%i, %k], %v
    kernel.yield %true
  }
  kernel.yield
}

// -----

// The load must see the thread's own terms.
// expected-error @below {{there is no reduction 0}}
kernel.func @read_back(%dw: !kernel.array<f32[?, ?], [?, 4]>, %n: i32, %v: f32) attributes {rank = 2} {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.thread_id {axis = 1} : i32
  kernel.loop %k < %n {
    kernel.accumulate %dw[%k, %j], %v
    kernel.yield %true
  }
  %seen = kernel.load %dw[%i, %j] : f32
  kernel.print %seen {message = "{}"}
  kernel.yield
}

// -----

// So must one through an alias.
// expected-error @below {{there is no reduction 0}}
kernel.func @aliased(%dw: !kernel.array<f32[?, ?], [?, 4]>, %n: i32, %v: f32, %alias: !kernel.array<f32[?, ?], [?, 4]>) attributes {rank = 2, aliases = [0, 0]} {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.thread_id {axis = 1} : i32
  kernel.loop %k < %n {
    kernel.accumulate %dw[%k, %j], %v
    kernel.yield %true
  }
  %seen = kernel.load %alias[%i, %j] : f32
  kernel.print %seen {message = "{}"}
  kernel.yield
}

// -----

// The new nest would find other operands after the kernel has ended.
// expected-error @below {{there is no reduction 0}}
kernel.func @overwritten(%dw: !kernel.array<f32[?, ?], [?, 4]>, %n: i32, %v: f32, %x: !kernel.array<f32[?, ?], [?, 4]>) attributes {rank = 2} {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.thread_id {axis = 1} : i32
  kernel.loop %k < %n {
    %a = kernel.load %x[%i, %k] : f32
    kernel.accumulate %dw[%k, %j], %a
    kernel.store %x[%i, %k], %v
    kernel.yield %true
  }
  kernel.yield
}

// -----

// The new nest would not know where the loop has stopped.
// expected-error @below {{there is no reduction 0}}
kernel.func @breaks(%dw: !kernel.array<f32[?, ?], [?, 4]>, %n: i32, %v: f32, %go: i1) attributes {rank = 2} {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.thread_id {axis = 1} : i32
  kernel.loop %k < %n {
    kernel.accumulate %dw[%k, %j], %v
    kernel.yield %go
  }
  kernel.yield
}

// -----

// The threads' terms would change their order.
// expected-error @below {{there is no reduction 0}}
kernel.func @in_order(%dw: !kernel.array<f32[?, ?], [?, 4]>, %n: i32, %v: f32) attributes {rank = 2, sequential} {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.thread_id {axis = 1} : i32
  kernel.loop %k < %n {
    kernel.accumulate %dw[%k, %j], %v
    kernel.yield %true
  }
  kernel.yield
}

// -----

// After a fence, other threads may look at the terms.
// expected-error @below {{there is no reduction 0}}
kernel.func @fenced(%dw: !kernel.array<f32[?, ?], [?, 4]>, %n: i32, %v: f32) attributes {rank = 2} {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.thread_id {axis = 1} : i32
  kernel.loop %k < %n {
    kernel.accumulate %dw[%k, %j], %v
    kernel.yield %true
  }
  kernel.fence
  kernel.yield
}

// -----

// A sum over the thread's own innermost loop is in registers already.
// expected-error @below {{there is no reduction 0}}
kernel.func @innermost(%dw: !kernel.array<f32[?, ?], [?, 4]>, %n: i32, %v: f32) attributes {rank = 2} {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.thread_id {axis = 1} : i32
  kernel.loop %k < %n {
    kernel.accumulate %dw[%i, %j], %v
    kernel.yield %true
  }
  kernel.yield
}

// -----

// Both kernels would need the sine.
// expected-error @below {{there is no reduction 0}}
kernel.func @costly(%dw: !kernel.array<f32[?, ?], [?, 4]>, %n: i32, %v: f32) attributes {rank = 2} {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.thread_id {axis = 1} : i32
  kernel.loop %k < %n {
    %t = kernel.convert %k : f32
    %s = kernel.sin %t : f32
    kernel.accumulate %dw[%k, %j], %s
    kernel.print %s {message = "{}"}
    kernel.yield %true
  }
  kernel.yield
}
