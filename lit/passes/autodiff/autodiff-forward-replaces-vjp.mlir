// RUN: kopt %s -p 'autodiff-forward{replaces_vjp=true},simplify' | filecheck %s
// RUN: kopt %s -p autodiff-forward,simplify | filecheck %s --check-prefix=PLAIN

!floats = !kernel.array<f32[?], [4]>

// The vjp rule is inlined too, for a dot-product test.
// CHECK:     kernel.cos
// CHECK:     kernel.check {{.*}}rules disagree
// PLAIN-NOT: kernel.check
kernel.func @both(%x: !floats, %y: !floats, %i: i32) {
  %v = kernel.load %x[%i] : f32
  %inner = kernel.custom_begin %v : f32
  %value = kernel.floor %inner : f32
  %w = kernel.custom %v, %value {arity = 1, jvp = @f_jvp, vjp = @f_vjp} : f32
  kernel.accumulate %y[%i], %w
  kernel.yield
} rules {
  kernel.func @f_jvp(%a: f32, %r: f32, %da: f32) {
    %dr = kernel.mul %r, %da : f32
    kernel.yield %dr
  }
  kernel.func @f_vjp(%a: f32, %r: f32, %g: f32) {
    %slope = kernel.cos %a : f32
    %ga = kernel.mul %slope, %g : f32
    kernel.yield %ga
  }
}
