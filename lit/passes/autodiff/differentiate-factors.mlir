// RUN: kopt %s -p differentiate-factors --split-input-file --verify-diagnostics | filecheck %s
// RUN: not kopt %s -p resolve-write-conflicts,autodiff-reverse --split-input-file 2>&1 | filecheck %s --check-prefix=EARLY

// EARLY: run differentiate-factors first

// CHECK-LABEL: @value
// CHECK:       %[[M:.*]] = kernel.load
// CHECK-NEXT:  %[[S:.*]], %[[Q:.*]] = kernel.factors {{.*}} differentiated
// CHECK-NEXT:  %[[MARKED:.*]] = kernel.complete %[[S]], %[[M]]
// CHECK-NEXT:  %[[LEFT:.*]] = kernel.linear %[[MARKED]], %[[Q]]
// CHECK-NEXT:  %[[CHANGE:.*]] = kernel.linear %[[LEFT]], %[[Q]]
// CHECK-NEXT:  %[[VALUE:.*]] = kernel.recorded %[[CHANGE]], %[[S]]
// CHECK-NEXT:  kernel.exp %[[VALUE]]
kernel.func @value(%x: !kernel.array<f32[], []>, %found: f32, %vector: f32) {
  %m = kernel.load %x[] : f32
  %s, %q = kernel.factors %m, %found, %vector {size = 1} : f32, f32
  %y = kernel.exp %s : f32
  kernel.store %x[], %y
  kernel.yield
}

// The factors of a large matrix are whole, and the change of its values is the diagonal of Qᵀ dM Q.
// CHECK-LABEL:   @whole
// CHECK:         kernel.factors {{.*}} differentiated
// CHECK-COUNT-2: tensor.matmul {{.*}}slope
// CHECK:         kernel.recorded
// CHECK:         tensor.sum
kernel.func @whole(%x: !kernel.array<f32[20, 20], [80, 4]>, %y: !kernel.array<f32[], []>) {
  %m = kernel.load %x[] : tensor<20x20xf32>
  %found = kernel.constant 1.0 : tensor<20xf32>
  %vectors = kernel.detach %m : tensor<20x20xf32>
  %w, %q = kernel.factors %m, %found, %vectors {size = 20} : tensor<20xf32>, tensor<20x20xf32>
  %trace = tensor.sum %w : f32
  kernel.store %y[], %trace
  kernel.yield
}

// An entry of Q @ diag(exp(w)) @ transpose(Q) gets the divided difference of exp, or its limit.
// CHECK-LABEL: @product
// CHECK:       %[[G0:.*]] = kernel.exp
// CHECK:       %[[G1:.*]] = kernel.exp
// CHECK:       %[[RISE:.*]] = kernel.add %[[G1]], %{{.*}}
// CHECK:       %[[QUOTIENT:.*]] = kernel.div %[[RISE]]
// CHECK:       kernel.select %{{.*}}, %{{.*}}, %[[QUOTIENT]]
// CHECK:       kernel.singular
// CHECK:       %[[Y:.*]] = kernel.complete
// CHECK-NEXT:  kernel.store %x[], %[[Y]]
kernel.func @product(%x: !kernel.array<f32[], []>, %a: f32, %b: f32, %c: f32, %s: f32, %t: f32) {
  %m = kernel.load %x[] : f32
  %w0, %w1, %q00, %q01, %q10, %q11 = kernel.factors %m, %m, %m, %m, %a, %b, %c, %s, %t, %c {size = 2} : f32, f32, f32, f32, f32, f32
  %g0 = kernel.exp %w0 : f32
  %g1 = kernel.exp %w1 : f32
  %l0 = kernel.mul %q00, %g0 : f32
  %l1 = kernel.mul %q01, %g1 : f32
  %first = kernel.mul %l0, %q10 : f32
  %y = kernel.fma %l1, %q11, %first : f32
  kernel.store %x[], %y
  kernel.yield
}

// A vector by itself turns by one over the gap, and is refused where that has closed.
// CHECK-LABEL: @vector
// CHECK:       %[[GAP:.*]] = kernel.sub
// CHECK:       %[[REPEATED:.*]] = kernel.le
// CHECK:       kernel.div %{{.*}}, %[[GAP]]
// CHECK:       kernel.singular %{{.*}}, %[[REPEATED]], {{.*}} {order = 1 : i64, message = "a derivative reaches the vectors
kernel.func @vector(%x: !kernel.array<f32[], []>, %a: f32, %b: f32, %c: f32, %s: f32, %t: f32) {
  %m = kernel.load %x[] : f32
  %w0, %w1, %q00, %q01, %q10, %q11 = kernel.factors %m, %m, %m, %m, %a, %b, %c, %s, %t, %c {size = 2} : f32, f32, f32, f32, f32, f32
  kernel.store %x[], %q00
  kernel.yield
}

// In code that differentiation has made, a loop over the turns completes what is stored.
// CHECK-LABEL: @higher_order
// CHECK:       %[[Y:.*]] = kernel.sin
// CHECK:       %[[SHARE:.*]] = kernel.loop
// CHECK:       kernel.singular
// CHECK:       kernel.add %[[Y]], %[[SHARE]]
kernel.func @higher_order(%x: !kernel.array<f32[], []>, %a: f32, %b: f32, %c: f32, %s: f32, %t: f32) {
  %m = kernel.load %x[] : f32
  %w0, %w1, %q00, %q01, %q10, %q11 = kernel.factors %m, %m, %m, %m, %a, %b, %c, %s, %t, %c {size = 2, differentiated} : f32, f32, f32, f32, f32, f32
  %y = kernel.sin %q00 : f32
  kernel.store %x[], %y
  kernel.yield
}

// CHECK-LABEL: @inactive
// CHECK-NOT:   differentiated
// CHECK:       kernel.store %x[], %s
kernel.func @inactive(%x: !kernel.array<f32[], []>, %m: f32) {
  %s, %q = kernel.factors %m, %m, %m {size = 1} : f32, f32
  kernel.store %x[], %s
  kernel.yield
}

// -----

// expected-error @below {{it takes a function at stage thread, not simd}}
kernel.func @lowered() attributes {lanes = 4, stage = #kernel.stage<simd>} {
  kernel.yield
}
