// RUN: kopt %s -p order-atomics --split-input-file --verify-diagnostics | filecheck %s

// CHECK-LABEL: @lock
// CHECK:       kernel.loop
// CHECK-NEXT:    kernel.fence
// CHECK-NEXT:    %old = kernel.atomic %lock[], {{.*}}ordered
// CHECK-NEXT:    kernel.fence
// CHECK:           kernel.pause
// CHECK:       kernel.store %x[]
// CHECK-NEXT:  kernel.fence
// CHECK-NEXT:  kernel.atomic %lock[], %zero {kind = "exch", ordered}
// CHECK-NEXT:  kernel.yield
kernel.func @lock(%lock: !kernel.array<i32[], []>, %x: !kernel.array<f32[], []>, %n: i32) {
  %zero = kernel.constant 0 : i32
  %one = kernel.constant 1 : i32
  kernel.loop %trip < %n {
    %old = kernel.atomic %lock[], %zero, %one {kind = "cas"} : i32
    %taken = kernel.eq %old, %one : i1
    kernel.yield %taken
  }
  %v = kernel.load %x[] : f32
  %w = kernel.mul %v, %v : f32
  kernel.store %x[], %w
  %last = kernel.atomic %lock[], %zero {kind = "exch"} : i32
  kernel.yield
}

// -----

// CHECK-LABEL: @flag
// CHECK:       kernel.loop
// CHECK-NEXT:    kernel.atomic %flags[%j], {{.*}}kind = "or"
// CHECK:           kernel.pause
kernel.func @flag(%flags: !kernel.array<i32[?], [4]>, %j: i32, %n: i32) {
  %one = kernel.constant 1 : i32
  %i = kernel.thread_id {axis = 0} : i32
  kernel.loop %trip < %n {
    %seen = kernel.load %flags[%j] : i32
    %unset = kernel.ne %seen, %one : i1
    kernel.yield %unset
  }
  %old = kernel.atomic %flags[%i], %one {kind = "exch"} : i32
  kernel.yield
}

// -----

// A retry loop waits for nobody.
// CHECK-LABEL: @retry
// CHECK-NOT:   {{fence|pause|ordered}}
// CHECK:       kernel.load %x[] {relaxed}
// CHECK-NOT:   {{fence|pause|ordered}}
kernel.func @retry(%x: !kernel.array<i32[], []>, %n: i32) {
  %first = kernel.load %x[] : i32
  %last = kernel.loop %trip < %n (%expected = %first) {
    %new = kernel.mul %expected, %n : i32
    %found = kernel.atomic %x[], %expected, %new {kind = "cas"} : i32
    %again = kernel.ne %found, %expected : i1
    kernel.yield %again, %found
  }
  kernel.yield
}

// -----

// expected-error @below {{it takes a function at stage thread, not simd}}
kernel.func @lowered() attributes {lanes = 4, stage = #kernel.stage<simd>} {
  kernel.yield
}
