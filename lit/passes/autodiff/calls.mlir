// RUN: kopt %s -p autodiff-reverse,simplify --split-input-file --verify-diagnostics | filecheck %s
// RUN: kopt %s -p autodiff-forward,simplify --split-input-file --verify-diagnostics | filecheck %s --check-prefix FORWARD

// The first two calls have one activity, and the third another. The last has none.
// CHECK:       %[[PLAIN:.*]] = kernel.function {name = "f"}
// CHECK:       %[[FIRST:.*]] = kernel.function {name = "f_adjoint"}
// CHECK:       kernel.yield %{{\w+}}, %{{\w+}}{{$}}
// CHECK:       %[[SECOND:.*]] = kernel.function {name = "f_adjoint"}
// CHECK-NOT:   kernel.function
// CHECK-COUNT-2: kernel.call %[[SECOND]]

// FORWARD-COUNT-3: kernel.function {name = "f_tangent"}
// FORWARD-NOT: kernel.function
!floats = !kernel.array<f32[?], [4]>
kernel.func @patterns(%x: !floats, %y: !floats, %c: f32) {
  %f = kernel.function {name = "f"} (%a: f32, %b: f32) {
    %s = kernel.sin %a : f32
    %p = kernel.mul %s, %b : f32
    kernel.yield %p
  }
  %i = kernel.thread_id {axis = 0} : i32
  %v = kernel.load %x[%i] : f32
  %0 = kernel.call %f, %v, %c : f32
  %1 = kernel.call %f, %0, %c : f32
  %2 = kernel.call %f, %1, %v : f32
  %3 = kernel.call %f, %c, %c : f32
  %4 = kernel.mul %2, %3 : f32
  kernel.accumulate %y[%i], %4
  kernel.yield
}

// -----

kernel.func @captures(%x: !kernel.array<f32[], []>, %y: !kernel.array<f32[], []>) {
  %v = kernel.load %x[] : f32
  %f = kernel.function {name = "f"} () {
    %s = kernel.sin %v : f32
    kernel.yield %s
  }
  // expected-error @below {{this function captures a value that has a derivative: run inline first}}
  %r = kernel.call %f : f32
  kernel.accumulate %y[], %r
  kernel.yield
}
