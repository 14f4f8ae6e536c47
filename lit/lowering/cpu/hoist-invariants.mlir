// RUN: kopt %s -p hoist-invariants --split-input-file --verify-diagnostics | filecheck %s

// Each op goes as far out as its operands allow. One that may trap stays, and so does one in a cold branch.
// CHECK-LABEL: @nest
// CHECK-NEXT:  %square = kernel.mul
// CHECK-NEXT:  kernel.loop %i
// CHECK-NEXT:  %row = kernel.add
// CHECK-NEXT:  %maybe = kernel.sub
// CHECK-NEXT:  kernel.loop %j
// CHECK-NEXT:  %at = kernel.add
// CHECK-NEXT:  %ratio = machine.quotient
// CHECK:       kernel.if %rare {
// CHECK-NEXT:  %cold = kernel.xor
kernel.func @nest(%n: i64, %c: i1) attributes {stage = #kernel.stage<cpu_worker>} {
  kernel.loop %i < %n {
    kernel.loop %j < %n {
      %square = kernel.mul %n, %n : i64
      %row = kernel.add %square, %i : i64
      %at = kernel.add %row, %j : i64
      %ratio = machine.quotient %n, %n : i64
      kernel.if %c {
        %maybe = kernel.sub %row, %n : i64
        machine.store %at, %maybe, %ratio
        kernel.yield
      }
      %rare = kernel.unlikely %c : i1
      kernel.if %rare {
        %cold = kernel.xor %n, %square : i64
        machine.store %at, %cold
        kernel.yield
      }
      kernel.yield %c
    }
    kernel.yield %c
  }
  kernel.yield
}

// -----

// expected-error @below {{it takes a function at stage cpu_worker, not thread}}
kernel.func @one_thread() {
  kernel.yield
}
