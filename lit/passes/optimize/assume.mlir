// RUN: kopt %s -p 'assume{checks=1 owned=0 colored=1},plan-accumulation' --split-input-file --verify-diagnostics | filecheck %s
// RUN: not kopt %s -p 'assume{no_overlap=2}' --split-input-file 2>&1 | filecheck %s --check-prefix=ABSENT
// RUN: kopt %s -p 'assume{no_overlap=0},plan-accumulation' --split-input-file | filecheck %s --check-prefix=NO_OVERLAP

// ABSENT: there is no array 2

// CHECK-LABEL: @stencil
// CHECK:       kernel.check {{.*}} "first"
// CHECK-NOT:   kernel.check
// CHECK:       kernel.load %y[%flat]
// CHECK:       kernel.store %y[%flat]
// CHECK-NEXT:  kernel.accumulate %u[%i], %v {plan = #kernel.plan<colored>}
// CHECK-NEXT:  kernel.accumulate %u[%next], %v {plan = #kernel.plan<colored>}
kernel.func @stencil(%y: !kernel.array<f32[?], [4]>, %u: !kernel.array<f32[?], [4]>, %n: i32, %v: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %one = kernel.constant 1 : i32
  %next = kernel.add %i, %one : i32
  %flat = kernel.mul %i, %n : i32
  %a = kernel.in_range %i, %n : i1
  kernel.check %a {error = "bounds", message = "first"}
  %b = kernel.in_range %next, %n : i1
  kernel.check %b {error = "bounds", message = "second"}
  kernel.accumulate %y[%flat], %v
  kernel.accumulate %u[%i], %v
  kernel.accumulate %u[%next], %v
  kernel.yield
}

// Only the launch knows that rows %old and %new differ.
// NO_OVERLAP-LABEL: @buffers
// NO_OVERLAP:       kernel.accumulate %u[%new, %j], %v {no_overlap, plan = #kernel.plan<maybe_privatized>}
// NO_OVERLAP-NEXT:  kernel.accumulate %w[%new, %j], %x {plan = #kernel.plan<atomic>}
kernel.func @buffers(%u: !kernel.array<f32[?, ?], [?, 4]>, %w: !kernel.array<f32[?, ?], [?, 4]>, %old: i32, %new: i32, %ok: i1) {
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.mul %i, %i : i32
  kernel.check %ok {error = "bounds", message = "first"}
  kernel.check %ok {error = "bounds", message = "second"}
  %v = kernel.load %u[%old, %i] : f32
  %x = kernel.load %w[%old, %i] : f32
  kernel.accumulate %u[%new, %j], %v
  kernel.accumulate %w[%new, %j], %x
  kernel.yield
}

// The end of a block of a sum is numbered after the checks.
// CHECK-LABEL: @short_loop
// CHECK:       kernel.check
// CHECK-NOT:   kernel.if
kernel.func @short_loop(%y: !kernel.array<f32[?], [4]>, %u: !kernel.array<f32[?], [4]>, %n: i32, %go: i1) {
  kernel.check %go {error = "bounds", message = "first"}
  %last = kernel.constant 63 : i32
  kernel.loop %k < %n {
    %place = kernel.and %k, %last : i32
    %ends = kernel.eq %place, %last : i1
    kernel.if %ends {
      kernel.print {message = "a block has ended"}
      kernel.yield
    }
    kernel.yield %go
  }
  kernel.yield
}

// -----

// expected-error @below {{there is no check 1}}
kernel.func @unchecked(%y: !kernel.array<f32[?], [4]>, %u: !kernel.array<f32[?], [4]>) {
  kernel.yield
}
