// The ops that guide differentiation. Each line is written as it prints.
// RUN: kopt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK-LABEL: @marks
// CHECK-NEXT: %s, %q = kernel.factors %m, %m, %m {size = 1 : i64, differentiated} : f32, f32
// CHECK-NEXT: %line = kernel.linear %m, %q : f32
// CHECK-NEXT: %pending = kernel.invariant %s, %wide : f64
// CHECK-NEXT: %done = kernel.complete %s, %line : f32
// CHECK-NEXT: %kink = kernel.singular %m, %c, %wide {order = 2 : i64, message = "a kink"} : f32
kernel.func @marks(%m: f32, %wide: f64, %c: i1) {
  %s, %q = kernel.factors %m, %m, %m {size = 1 : i64, differentiated} : f32, f32
  %line = kernel.linear %m, %q : f32
  %pending = kernel.invariant %s, %wide : f64
  %done = kernel.complete %s, %line : f32
  %kink = kernel.singular %m, %c, %wide {order = 2 : i64, message = "a kink"} : f32
  kernel.yield
}

// -----

kernel.func @no_vectors(%m: f32) {
  // expected-error @below {{one or two matrices of vectors}}
  %s = kernel.factors %m, %m {size = 1} : f32
  kernel.yield
}

// -----

kernel.func @third_order(%x: f32, %c: i1) {
  // expected-error @below {{the order must be 0, 1 or 2}}
  %y = kernel.singular %x, %c {order = 3, message = ""} : f32
  kernel.yield
}
