// RUN: kopt %s -p expand-singular --split-input-file --verify-diagnostics | filecheck %s

// CHECK-LABEL: @marks_go
// CHECK-NEXT:  %[[P:.*]] = kernel.mul %value, %vector
// CHECK-NEXT:  kernel.print %[[P]]
kernel.func @marks_go(%m: f32, %value: f32, %vector: f32, %c: i1) {
  %s, %q = kernel.factors %m, %value, %vector {size = 1} : f32, f32
  %line = kernel.linear %s, %q : f32
  %done = kernel.complete %s, %line : f32
  %kink = kernel.singular %done, %c {order = 1, message = "a kink"} : f32
  kernel.print %kink {message = "{}"}
  kernel.yield
}

// A tangent that does not exist fails only a thread that stores it.
// CHECK-LABEL: @discarded
// CHECK:       %[[TAINT:.*]] = kernel.select %bad, %[[ONE:.*]], %[[ZERO:.*]] : f32
// CHECK:       %[[U:.*]] = kernel.select %c, %d, %e
// CHECK-NEXT:  %[[LEFT:.*]] = kernel.select %c, %[[TAINT]], %[[ZERO]]
// CHECK-NEXT:  kernel.eq %[[LEFT]], %[[ONE]]
// CHECK:       kernel.check {{.*}} {error = "gradient", message = "no slope, in thread {} of kernel `discarded`\0AMove it."}
// CHECK-NEXT:  kernel.store %y[], %[[U]]
kernel.func @discarded(%y: !kernel.array<f32[], []>, %d: f32, %e: f32, %bad: i1, %c: i1) {
  %t = kernel.singular %d, %bad {order = 0, message = "no slope\nMove it."} : f32
  %u = kernel.select %c, %t, %e : f32
  kernel.store %y[], %u
  kernel.yield
}

// CHECK-LABEL: @carried
// CHECK:       %{{.*}}, %[[TAINT:.*]] = kernel.loop
// CHECK:       kernel.max
// CHECK:       kernel.eq %[[TAINT]]
// CHECK:       kernel.check
kernel.func @carried(%y: !kernel.array<f32[], []>, %d: f32, %bad: i1, %n: i32) {
  %true = kernel.constant 1 : i1
  %total = kernel.loop %k < %n (%sum = %d) {
    %t = kernel.singular %d, %bad {order = 0, message = "no slope"} : f32
    %next = kernel.add %sum, %t : f32
    kernel.yield %true, %next
  }
  kernel.store %y[], %total
  kernel.yield
}

// -----

// expected-error @below {{it takes a function at stage thread, not simd}}
kernel.func @lowered() attributes {lanes = 4, stage = #kernel.stage<simd>} {
  kernel.yield
}
