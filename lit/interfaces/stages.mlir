// An op that names no stage is legal only at the first, so lowering cannot carry it along unnoticed.
// RUN: %python %S/Inputs/kopt_with_test_ops.py %s --verify-diagnostics -p lower-accesses

kernel.func @left_over(%v: f32) {
  // expected-error @below {{test.group_sum remains, and is not legal at stage addressed}}
  %s = test.group_sum %v : f32
  kernel.print %s {message = "{}"}
  kernel.yield
}
