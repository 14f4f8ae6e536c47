// RUN: kopt %s -p expand-gradients --split-input-file --verify-diagnostics | filecheck %s

// Only the variable is differentiated, although the other factor is the same value.
// CHECK-LABEL: @one_factor
// CHECK:       %[[C:.*]] = kernel.cos %x
// CHECK-NEXT:  %[[G:.*]] = kernel.scale %x, %[[C]]
// CHECK-NEXT:  kernel.store %out[], %[[G]]
kernel.func @one_factor(%x: f32, %out: !kernel.array<f32[], []>) {
  %v = kernel.grad_begin %x : f32
  %s = kernel.sin %v : f32
  %y = kernel.mul %s, %x : f32
  %g = kernel.gradient %y, %v : f32
  kernel.store %out[], %g
  kernel.yield
}

// -----

// The inner one goes first. The body's print runs once.
// CHECK-LABEL: @nested
// CHECK:       kernel.print %x
// CHECK-NEXT:  %[[S:.*]] = kernel.sin %x
// CHECK-NEXT:  %[[G:.*]] = kernel.neg %[[S]]
// CHECK-NEXT:  kernel.store %out[], %[[G]]
kernel.func @nested(%x: f32, %out: !kernel.array<f32[], []>) {
  %u = kernel.grad_begin %x : f32
  %v = kernel.grad_begin %u : f32
  kernel.print %v {message = "{}"}
  %y = kernel.sin %v : f32
  %g = kernel.gradient %y, %v : f32
  %h = kernel.gradient %g, %u : f32
  kernel.store %out[], %h
  kernel.yield
}

// -----

// Forward mode was asked for, so there is a pass for each variable.
// CHECK-LABEL: @forward
// CHECK:       kernel.loop
// CHECK:       kernel.cos
kernel.func @forward(%x: f32, %y: f32, %out: !kernel.array<f32[], []>) {
  %u, %v = kernel.grad_begin %x, %y : f32, f32
  %p = kernel.mul %u, %v : f32
  %s = kernel.sin %p : f32
  %g, %h = kernel.gradient %s, %u, %v {forward} : f32, f32
  %sum = kernel.add %g, %h : f32
  kernel.store %out[], %sum
  kernel.yield
}

// -----

// A recurrence in few variables is differentiated forward, with no checkpoints.
// CHECK-LABEL: @few
// CHECK-NOT:   kernel.local
// CHECK:       kernel.loop
// CHECK:       kernel.cos
// CHECK-NOT:   kernel.loop
// CHECK:       kernel.store
kernel.func @few(%x: f32, %n: i32, %out: !kernel.array<f32[], []>) {
  %true = kernel.constant 1 : i1
  %v = kernel.grad_begin %x : f32
  %y = kernel.loop %k < %n (%s = %v) {
    %next = kernel.sin %s : f32
    kernel.yield %true, %next
  }
  %g = kernel.gradient %y, %v : f32
  kernel.store %out[], %g
  kernel.yield
}

// -----

// In many, the adjoint gives the value and forward passes its derivative.
// CHECK-LABEL: @many
// CHECK:       kernel.local
// CHECK:       %[[G:.*]] = kernel.recorded
// CHECK-NEXT:  kernel.store %out[], %[[G]]
kernel.func @many(%x: f32, %n: i32, %out: !kernel.array<f32[], []>) {
  %true = kernel.constant 1 : i1
  %a, %b, %c, %d = kernel.grad_begin %x, %x, %x, %x : f32, f32, f32, f32
  %y = kernel.loop %k < %n (%s = %a) {
    %t = kernel.fma %s, %b, %c : f32
    %next = kernel.mul %t, %d : f32
    kernel.yield %true, %next
  }
  %da, %db, %dc, %dd = kernel.gradient %y, %a, %b, %c, %d : f32, f32, f32, f32
  kernel.store %out[], %db
  kernel.yield
}

// -----

// A gradient in a rule is expanded before a gradient that uses the rule.
// CHECK-LABEL: @through_a_rule
// CHECK:       %[[G:.*]] = kernel.cos %x
// CHECK-NEXT:  kernel.store %out[], %[[G]]
// CHECK-LABEL: kernel.func @f_jvp
// CHECK-NEXT:  %[[SLOPE:.*]] = kernel.cos %a
// CHECK-NEXT:  kernel.scale %da, %[[SLOPE]]
kernel.func @through_a_rule(%x: f32, %out: !kernel.array<f32[], []>) {
  %v = kernel.grad_begin %x : f32
  %y = kernel.custom %v, %x {arity = 1, jvp = @f_jvp} : f32
  %g = kernel.gradient %y, %v : f32
  kernel.store %out[], %g
  kernel.yield
} rules {
  kernel.func @f_jvp(%a: f32, %r: f32, %da: f32) {
    %v = kernel.grad_begin %a : f32
    %y = kernel.sin %v : f32
    %slope = kernel.gradient %y, %v : f32
    %dr = kernel.mul %slope, %da : f32
    kernel.yield %dr
  }
}

// -----

kernel.func @circular(%x: f32) {
  %y = kernel.custom %x, %x {arity = 1, jvp = @f_jvp} : f32
  kernel.yield
} rules {
  kernel.func @f_jvp(%a: f32, %r: f32, %da: f32) {
    %v = kernel.grad_begin %a : f32
    // expected-error @below {{in turn needs this gradient}}
    %y = kernel.custom %v, %r {arity = 1, jvp = @f_jvp} : f32
    %slope = kernel.gradient %y, %v : f32
    %dr = kernel.mul %slope, %da : f32
    kernel.yield %dr
  }
}

// -----

kernel.func @bits(%x: f32, %out: !kernel.array<f32[], []>) {
  %v = kernel.grad_begin %x : f32
  %bits = kernel.bit_cast %v : i32
  %square = kernel.mul %bits, %bits : i32
  // expected-error @below {{a gradient passes through this cast from bits}}
  %y = kernel.bit_cast %square : f32
  %g = kernel.gradient %y, %v : f32
  kernel.store %out[], %g
  kernel.yield
}

// -----

kernel.func @writes(%x: f32, %out: !kernel.array<f32[], []>) {
  %v = kernel.grad_begin %x : f32
  kernel.store %out[], %v
  // expected-error @below {{nothing may be written or drawn between it and its kernel.grad_begin}}
  %g = kernel.gradient %v, %v : f32
  kernel.yield
}

// -----

kernel.func @unpaired(%x: f32) {
  // expected-error @below {{the results of a kernel.grad_begin in its own block}}
  %g = kernel.gradient %x, %x : f32
  kernel.yield
}
