// RUN: kopt %s -p 'vectorize{register=8}' | filecheck %s
// RUN: kopt %s -p 'vectorize{register=16 broad=true}' | filecheck %s --check-prefix=BROAD
// RUN: kopt %s -p 'vectorize{register=16}' | filecheck %s --check-prefix=WIDE
// RUN: kopt %s -p 'vectorize{register=16 long_rows=true}' | filecheck %s --check-prefix=LONG
// RUN: kopt %s -p 'vectorize{register=8 broad=true}' | filecheck %s --check-prefix=AVX2

// A short kernel takes two registers where they are narrow, or where its rows are long.
// CHECK-LABEL: @streams
// CHECK-SAME:  lanes = 16
// WIDE:        @streams{{.*}} lanes = 16
// LONG:        @streams({{.*}} lanes = 32
// AVX2:        @streams({{.*}} lanes = 16
kernel.func @streams(%x: !kernel.array<f32[?], [4]>) attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  %at = kernel.address %x[%i] : i64
  %v = machine.load %at : f32
  %w = kernel.mul %v, %v : f32
  machine.store %at, %w
  kernel.yield
}

// A formula of many ops for each access takes four registers, if the launch is broad.
// CHECK-LABEL: @formula
// CHECK-SAME:  lanes = 16
// AVX2:        @formula{{.*}} lanes = 32
// BROAD:       @formula{{.*}} lanes = 64
kernel.func @formula(%x: !kernel.array<f32[?], [4]>) attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  %at = kernel.address %x[%i] : i64
  %v0 = kernel.convert %i : f32
  %v1 = kernel.fma %v0, %v0, %v0 : f32
  %v2 = kernel.fma %v1, %v0, %v0 : f32
  %v3 = kernel.fma %v2, %v0, %v0 : f32
  %v4 = kernel.fma %v3, %v0, %v0 : f32
  %v5 = kernel.fma %v4, %v0, %v0 : f32
  %v6 = kernel.fma %v5, %v0, %v0 : f32
  %v7 = kernel.fma %v6, %v0, %v0 : f32
  %v8 = kernel.fma %v7, %v0, %v0 : f32
  %v9 = kernel.fma %v8, %v0, %v0 : f32
  machine.store %at, %v9
  kernel.yield
}

// So does the adjoint of a stencil, whose additions overlap.
// CHECK-LABEL: @stencil
// CHECK-SAME:  lanes = 16
// AVX2:        @stencil{{.*}} lanes = 32
// BROAD:       @stencil{{.*}} lanes = 64
kernel.func @stencil(%x: !kernel.array<f32[?], [4]>, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  %one = kernel.constant 1 : i32
  %i = kernel.thread_id {axis = 0} : i32
  %next = kernel.add %i, %one : i32
  %here = kernel.address %x[%i] : i64
  %there = kernel.address %x[%next] : i64
  machine.add_to %here, %v
  machine.add_to %there, %v
  kernel.yield
}

// CHECK-LABEL: @streams_in_a_loop
// CHECK-SAME:  lanes = 8
kernel.func @streams_in_a_loop(%x: !kernel.array<f32[?], [4]>, %n: i32) attributes {stage = #kernel.stage<addressed>} {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  %at = kernel.address %x[%i] : i64
  kernel.loop %k < %n () {
    %v = machine.load %at : f32
    %w = kernel.mul %v, %v : f32
    machine.store %at, %w
    kernel.yield %true
  }
  kernel.yield
}

// CHECK-LABEL: @computes
// CHECK-SAME:  lanes = 16
// WIDE:        @computes{{.*}} lanes = 32
// BROAD:       @computes{{.*}} lanes = 64
kernel.func @computes(%x: !kernel.array<f32[?], [4]>, %n: i32) attributes {stage = #kernel.stage<addressed>} {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  %at = kernel.address %x[%i] : i64
  %v = machine.load %at : f32
  %w = kernel.loop %k < %n (%s = %v) {
    %t = kernel.mul %s, %v : f32
    kernel.yield %true, %t
  }
  machine.store %at, %w
  kernel.yield
}

// CHECK-LABEL: @diverges
// CHECK-SAME:  lanes = 16
// WIDE:        @diverges{{.*}} lanes = 16
kernel.func @diverges(%x: !kernel.array<f32[?], [4]>, %n: i32) attributes {stage = #kernel.stage<addressed>} {
  %i = kernel.thread_id {axis = 0} : i32
  %at = kernel.address %x[%i] : i64
  %v = machine.load %at : f32
  %w = kernel.loop %k < %n (%s = %v) {
    %t = kernel.mul %s, %v : f32
    %shrinks = kernel.lt %t, %s : i1
    kernel.yield %shrinks, %t
  }
  machine.store %at, %w
  kernel.yield
}

// The locals of all lanes have to fit on the stack.
// CHECK-LABEL: @remembers
// CHECK-SAME:  lanes = 4
kernel.func @remembers() attributes {stage = #kernel.stage<addressed>} {
  %slots = kernel.local : !kernel.local<f64, 65536>
  kernel.yield
}
