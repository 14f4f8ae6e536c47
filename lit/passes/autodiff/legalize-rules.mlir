// RUN: kopt %s -p legalize-rules --split-input-file --verify-diagnostics | filecheck %s

// Only products with a derivative in them change, and only in rules.
// CHECK-LABEL: @products
// CHECK:       kernel.mul %x, %x
// CHECK-LABEL: @f_vjp
// CHECK-DAG:   %[[ONE:.*]] = kernel.constant 1.0
// CHECK:       %[[SLOPE:.*]] = kernel.mul %a, %r
// CHECK-NEXT:  %[[P:.*]] = kernel.scale %g, %[[SLOPE]]
// CHECK-NEXT:  %[[INVERSE:.*]] = kernel.div %[[ONE]], %a
// CHECK-NEXT:  %[[Q:.*]] = kernel.scale %[[P]], %[[INVERSE]]
// CHECK-NEXT:  %[[SQUARE:.*]] = kernel.mul %[[Q]], %g
// CHECK-NEXT:  kernel.yield %[[SQUARE]]
kernel.func @products(%x: f32) {
  %value = kernel.mul %x, %x : f32
  %y = kernel.custom %x, %value {arity = 1, vjp = @f_vjp} : f32
  kernel.yield
} rules {
  kernel.func @f_vjp(%a: f32, %r: f32, %g: f32) {
    %slope = kernel.mul %a, %r : f32
    %p = kernel.mul %slope, %g : f32
    %q = kernel.div %p, %a : f32
    %square = kernel.mul %q, %g : f32
    kernel.yield %square
  }
}

// -----

// A call on a tangent becomes the function's body. A call on other values keeps its rule.
// CHECK-LABEL: kernel.func @f_jvp
// CHECK-NEXT:  %[[NEGATED:.*]] = kernel.neg %da
// CHECK-NEXT:  %[[SLOPE:.*]] = kernel.custom %r, %a {{.*}}jvp = @f_jvp
// CHECK-NEXT:  kernel.scale %[[NEGATED]], %[[SLOPE]]
kernel.func @calls(%x: f32) {
  %y = kernel.custom %x, %x {arity = 1, jvp = @f_jvp} : f32
  kernel.yield
} rules {
  kernel.func @f_jvp(%a: f32, %r: f32, %da: f32) {
    %inner = kernel.custom_begin %da : f32
    %value = kernel.neg %inner : f32
    %d = kernel.custom %da, %value {arity = 1, jvp = @f_jvp} : f32
    %slope = kernel.custom %r, %a {arity = 1, jvp = @f_jvp} : f32
    %dr = kernel.mul %d, %slope : f32
    kernel.yield %dr
  }
}

// -----

// expected-error @below {{legalize-rules: it takes a function at stage thread}}
kernel.func @lowered(%address: i64, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  machine.store %address, %v
  kernel.yield
}
