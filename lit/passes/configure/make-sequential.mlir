// RUN: kopt %s -p make-sequential --split-input-file --verify-diagnostics | filecheck %s
// RUN: kopt %s -p 'make-sequential{lockstep=true}' --split-input-file --verify-diagnostics | filecheck %s --check-prefix=LOCKSTEP
// RUN: kopt %s -p 'make-sequential,reverse' --split-input-file --verify-diagnostics | filecheck %s --check-prefix=ADJOINT
// RUN: kopt %s -p 'make-sequential,forward' --split-input-file --verify-diagnostics | filecheck %s --check-prefix=TANGENT
// RUN: kopt %s -p 'make-sequential,finish,cpu-threads{lanes=4}' --split-input-file --verify-diagnostics | filecheck %s --check-prefix=SCALAR
// RUN: kopt %s -p 'make-sequential{lockstep=true},finish,cpu-threads{lanes=4}' --split-input-file --verify-diagnostics | filecheck %s --check-prefix=LANES

// CHECK:    attributes {rank = 1 : i64, sequential}
// LOCKSTEP: sequential, lockstep}

// The last store wins, so the adjoint goes from the last thread to the first, and needs no owner table.
// ADJOINT-NOT:  owner
// ADJOINT:      descending
// ADJOINT:      %[[TAKEN:.*]] = kernel.atomic %y_shadow[%{{.*}}], %{{.*}} {kind = "exch"}
// ADJOINT:      kernel.accumulate %x_shadow[%{{.*}}], %[[TAKEN]]

// TANGENT-NOT:  owner
// TANGENT:      kernel.store %y[%{{.*}}], %{{.*}} {resolved, contested}
// TANGENT:      kernel.store %y_tangent[%{{.*}}], %{{.*}} {resolved, contested}

// SCALAR: machine.store
// LANES:  simd.store
kernel.func @scatter(%x: !kernel.array<f32[?], [4]>, %at: !kernel.array<i32[?], [4]>, %y: !kernel.array<f32[?], [4]>) {
  %i = kernel.thread_id {axis = 0} : i32
  %j = kernel.load %at[%i] : i32
  %v = kernel.load %x[%i] : f32
  kernel.store %y[%j], %v
  kernel.yield
}

// -----

// expected-error @below {{it takes a function at stage thread, not addressed}}
kernel.func @lowered() attributes {stage = #kernel.stage<addressed>} {
  kernel.yield
}
