// RUN: kopt %s -p 'inline{mode=auto}' --split-input-file --verify-diagnostics | filecheck %s --check-prefixes CHECK,AUTO
// RUN: kopt %s -p 'inline{mode=never}' --split-input-file --verify-diagnostics | filecheck %s --check-prefixes CHECK,NEVER
// RUN: kopt %s -p 'inline{mode=always}' --split-input-file --verify-diagnostics | filecheck %s --check-prefix ALWAYS
// RUN: not kopt %s -p 'inline{mode=often}' --split-input-file 2>&1 | filecheck %s --check-prefix MODE

// ALWAYS-NOT: kernel.function
// ALWAYS-NOT: kernel.call
// MODE: must be one of auto, always, never

// A constant argument folds.
// CHECK-LABEL: @small
// AUTO-NOT:    kernel.function
// AUTO:        %[[SQUARE:.*]] = kernel.mul %v, %v
// AUTO-NEXT:   kernel.store %y[], %[[SQUARE]]
// NEVER:       kernel.function {name = "times", noinline}
// NEVER-COUNT-2: kernel.call
kernel.func @small(%y: !kernel.array<f32[], []>, %v: f32) {
  %one = kernel.constant 1.0 : f32
  %times = kernel.function {name = "times"} (%a: f32, %b: f32) {
    %p = kernel.mul %a, %b : f32
    kernel.yield %p
  }
  %s = kernel.call %times, %v, %v : f32
  %t = kernel.call %times, %s, %one : f32
  kernel.store %y[], %t
  kernel.yield
}

// -----

// A large function stays unless it is called once, and one that is never called goes.
// CHECK-LABEL: @large
// CHECK:       name = "twice"
// AUTO-NOT:    kernel.function
// NEVER:       name = "once"
// CHECK-NOT:   name = "unused"
kernel.func @large(%y: !kernel.array<f32[], []>, %v: f32) {
  %twice = kernel.function {name = "twice"} (%a: f32) {
    %0 = kernel.pow %a, %v : f32
    %1 = kernel.pow %0, %v : f32
    %2 = kernel.pow %1, %v : f32
    %3 = kernel.pow %2, %v : f32
    kernel.yield %3
  }
  %once = kernel.function {name = "once"} (%b: f32) {
    %4 = kernel.call %twice, %b : f32
    %5 = kernel.call %twice, %4 : f32
    kernel.yield %5
  }
  %unused = kernel.function {name = "unused"} () {
    kernel.yield
  }
  %s = kernel.call %once, %v : f32
  kernel.store %y[], %s
  kernel.yield
}

// -----

// A function may load what the kernel does not write, and add to what it only adds to.
// CHECK-LABEL: @memory
// NEVER:       name = "gather"
// NEVER-NOT:   kernel.function
// CHECK:       kernel.load %y
// CHECK:       kernel.store %y
!floats = !kernel.array<f32[?], [4]>
kernel.func @memory(%x: !floats, %sums: !floats, %y: !floats) {
  %gather = kernel.function {name = "gather"} (%j: i32) {
    %v = kernel.load %x[%j] : f32
    kernel.accumulate %sums[%j], %v
    kernel.yield
  }
  %get = kernel.function {name = "get"} (%m: i32) {
    %w = kernel.load %y[%m] : f32
    kernel.yield %w
  }
  %index = kernel.function {name = "index"} (%n: i32) {
    %next = kernel.add %n, %n : i32
    kernel.yield %next
  }
  %i = kernel.thread_id {axis = 0} : i32
  kernel.call %gather, %i
  %at = kernel.call %index, %i : i32
  %old = kernel.call %get, %at : f32
  %new = kernel.sin %old : f32
  kernel.store %y[%at], %new
  kernel.yield
}

// -----

// expected-error @below {{not simd}}
kernel.func @vectorized(%v: f32) attributes {lanes = 4, stage = #kernel.stage<simd>} {
  kernel.yield
}
