// A new kind of write is taken to collide with other threads', and nothing guesses who wins.
// RUN: %python %S/Inputs/kopt_with_test_ops.py %s --verify-diagnostics -p resolve-write-conflicts

kernel.func @scatter(%x: !kernel.array<f32[?], [4]>, %y: !kernel.array<f32[?], [4]>, %j: i32) {
  %i = kernel.thread_id {axis = 0} : i32
  %v = kernel.load %x[%i] : f32
  // expected-error @below {{it cannot choose among the threads that run test.scatter}}
  test.scatter %y[%j], %v
  kernel.yield
}
