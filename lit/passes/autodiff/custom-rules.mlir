// RUN: kopt %s -p legalize-rules,autodiff-reverse,simplify --split-input-file --verify-diagnostics | filecheck %s
// RUN: kopt %s -p reverse,finish --split-input-file --verify-diagnostics | filecheck %s --check-prefix=FINISHED

// FINISHED-NOT: {{kernel.custom_begin|kernel.custom|rules}}

!floats = !kernel.array<f32[?], [4]>

// The rule is transposed. The result that it uses keeps its own rule, for the next derivative.
// CHECK-LABEL: @transposed
// CHECK-NEXT:  %[[V:.*]] = kernel.load %x[%i]
// CHECK-NEXT:  %[[INNER:.*]] = kernel.custom_begin %[[V]]
// CHECK-NEXT:  %[[VALUE:.*]] = kernel.floor %[[INNER]]
// CHECK-NEXT:  %[[R:.*]] = kernel.custom %[[V]], %[[VALUE]]
// CHECK-NEXT:  %[[D:.*]] = kernel.load %y_shadow[%i]
// CHECK-NEXT:  %[[E:.*]] = kernel.scale %[[D]], %[[R]]
// CHECK-NEXT:  kernel.accumulate %x_shadow[%i], %[[E]]
kernel.func @transposed(%x: !floats, %y: !floats, %i: i32) {
  %v = kernel.load %x[%i] : f32
  %inner = kernel.custom_begin %v : f32
  %value = kernel.floor %inner : f32
  %w = kernel.custom %v, %value {arity = 1, jvp = @f_jvp} : f32
  kernel.accumulate %y[%i], %w
  kernel.yield
} rules {
  kernel.func @f_jvp(%a: f32, %r: f32, %da: f32) {
    %dr = kernel.mul %r, %da : f32
    kernel.yield %dr
  }
}

// CHECK-LABEL: @copied
// CHECK:       %[[D:.*]] = kernel.load %y_shadow[%i]
// CHECK-NEXT:  kernel.min %[[D]], %limit
kernel.func @copied(%x: !floats, %y: !floats, %i: i32, %limit: f32) {
  %v = kernel.load %x[%i] : f32
  %inner = kernel.custom_begin %v : f32
  %w = kernel.custom %v, %inner, %limit {arity = 1, vjp = @clip} : f32
  kernel.accumulate %y[%i], %w
  kernel.yield
} rules {
  kernel.func @clip(%a: f32, %r: f32, %most: f32, %g: f32) {
    %clipped = kernel.min %g, %most : f32
    kernel.yield %clipped
  }
}

// -----

!floats = !kernel.array<f32[?], [4]>
kernel.func @not_linear(%x: !floats, %i: i32) {
  %v = kernel.load %x[%i] : f32
  %inner = kernel.custom_begin %v : f32
  %w = kernel.custom %v, %inner {arity = 1, jvp = @f_jvp} : f32
  kernel.store %x[%i], %w
  kernel.yield
} rules {
  kernel.func @f_jvp(%a: f32, %r: f32, %da: f32) {
    // expected-error @below {{must be linear in its tangents}}
    %dr = kernel.div %a, %da : f32
    kernel.yield %dr
  }
}

// -----

!floats = !kernel.array<f32[?], [4]>
kernel.func @no_rule(%x: !floats, %i: i32) {
  %v = kernel.load %x[%i] : f32
  // expected-error @below {{there is none}}
  %w = kernel.custom %v, %v {arity = 1, refusal = "there is none"} : f32
  kernel.store %x[%i], %w
  kernel.yield
}

// -----

kernel.func @unknown_rule(%x: f32) {
  // expected-error @below {{the kernel has no rule @f_jvp}}
  %y = kernel.custom %x, %x {arity = 1, jvp = @f_jvp} : f32
  kernel.yield
}

// -----

kernel.func @too_few_operands(%x: f32) {
  // expected-error @below {{it needs `arity` arguments, and then a value for each result}}
  %y = kernel.custom %x {arity = 1, refusal = "none"} : f32
  kernel.yield
}

// -----

kernel.func @wrong_signature(%x: f32) {
  // expected-error @below {{what the vjp takes must be (f32, f32, f32), not (f32, f32)}}
  %y = kernel.custom %x, %x {arity = 1, vjp = @f_vjp} : f32
  kernel.yield
} rules {
  kernel.func @f_vjp(%a: f32, %g: f32) {
    kernel.yield %g
  }
}

// -----

kernel.func @rule_writes() {
  kernel.yield
} rules {
  kernel.func @f_vjp(%out: !kernel.array<f32[], []>, %g: f32) {
    // expected-error @below {{a rule cannot write to an array}}
    kernel.store %out[], %g
    kernel.yield %g
  }
}
