// RUN: kopt %s -p 'prefetch-rows{long_rows=true}' --split-input-file --verify-diagnostics | filecheck %s
// RUN: kopt %s -p prefetch-rows --split-input-file --verify-diagnostics | filecheck %s --check-prefix=SMALL
// RUN: kopt %s -p 'prefetch-rows{long_rows=true},lower-accesses{buffered=true},vectorize{lanes=4 long_rows=true}' --split-input-file --verify-diagnostics | filecheck %s --check-prefix=LANES
// RUN: kopt %s -p 'prefetch-rows{long_rows=true},lower-accesses{buffered=true},vectorize{lanes=1}' --split-input-file --verify-diagnostics | filecheck %s --check-prefix=SMALL

// SMALL-NOT: {{kernel|machine}}.prefetch

!matrix = !kernel.array<f32[?, ?], [?, 4]>
!planes = !kernel.array<f32[?, ?, ?], [?, ?, 4]>

// The thread uses 64 bytes of its row, so rows of up to twice that are fetched.
// CHECK-LABEL: @own_row
// CHECK:       %[[I:.*]] = kernel.thread_id {axis = 0
// CHECK-NEXT:  kernel.prefetch %x[%[[I]]] {rows = 1 : i64, most = 128 : i64}
// CHECK:       kernel.loop

// The lines start four rows on, and there are none if the rows are longer.
// LANES-LABEL: @own_row
// LANES-DAG:   %[[FOUR:.*]] = kernel.constant 4 : i64
// LANES-DAG:   %[[MOST:.*]] = kernel.constant 128 : i64
// LANES:       %[[START:.*]] = kernel.address %x[
// LANES:       %[[STRIDE:.*]] = kernel.sub %{{.*}}, %[[START]]
// LANES-NEXT:  %[[SIZE:.*]] = kernel.mul %[[STRIDE]], %[[FOUR]]
// LANES-NEXT:  %[[SHORT:.*]] = kernel.le %[[STRIDE]], %[[MOST]]
// LANES:       %[[LINES:.*]] = kernel.select %[[SHORT]],
// LANES-NEXT:  kernel.loop %{{.*}} < %[[LINES]] {
// LANES-NEXT:    kernel.add %[[START]], %[[SIZE]]
// LANES:         machine.prefetch
kernel.func @own_row(%x: !matrix, %n: i32, %d: f32) {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  %sixteen = kernel.constant 16 : i32
  kernel.loop %k < %sixteen {
    %v = kernel.load %x[%i, %k] : f32
    kernel.yield %true
  }
  kernel.yield
}

// Each trip fetches its share of the next four rows, which here is one line. Their records are evenly spaced.
// CHECK-LABEL: @records
// CHECK-NOT:   kernel.prefetch
// CHECK:       kernel.loop %[[K:.*]] < %n
// CHECK-NEXT:    kernel.prefetch %x[%{{.*}}, %[[K]]]
// LANES-LABEL: @records
// LANES:       kernel.loop
// LANES-NOT:     kernel.loop
// LANES:         machine.prefetch
// LANES-NOT:     machine.prefetch
// LANES:         %[[SPACED:.*]] = simd.ramp
// LANES-NEXT:    simd.load %[[SPACED]]
kernel.func @records(%x: !kernel.array<f32[?, ?, 4], [?, 16, 4]>, %n: i32, %y: !kernel.array<f32[?], [4]>) {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  kernel.loop %k < %n {
    %a, %b, %c, %d = kernel.load %x[%i, %k] : f32, f32, f32, f32
    kernel.store %y[%i], %a
    kernel.yield %true
  }
  kernel.yield
}

// CHECK-LABEL: @one_plane
// CHECK:       kernel.prefetch %x[%n, %{{.*}}] {rows = 1
kernel.func @one_plane(%x: !planes, %n: i32, %d: f32) {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  kernel.loop %k < %n {
    %v = kernel.load %x[%n, %i, %k] : f32
    kernel.yield %true
  }
  kernel.yield
}

// CHECK-LABEL: @jammed
// CHECK:       kernel.prefetch %x[%{{.*}}] {rows = 4 : i64, most = 1024 : i64}
kernel.func @jammed(%x: !matrix, %n: i32, %d: f32) attributes {rank = 2, jam = [0, 4]} {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  kernel.loop %k < %n {
    %v = kernel.load %x[%i, %k] : f32
    kernel.yield %true
  }
  kernel.yield
}

// CHECK-LABEL: @owned
// CHECK:       kernel.prefetch
kernel.func @owned(%x: !matrix, %n: i32, %d: f32) {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  kernel.loop %k < %n {
    kernel.accumulate %x[%i, %k], %d {plan = #kernel.plan<owned>}
    kernel.yield %true
  }
  kernel.yield
}

// The terms go to a worker's copy.
// CHECK-LABEL: @privatized
// CHECK-NOT:   kernel.prefetch
kernel.func @privatized(%x: !matrix, %n: i32, %d: f32) {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  kernel.loop %k < %n {
    kernel.accumulate %x[%i, %k], %d {plan = #kernel.plan<privatized>}
    kernel.yield %true
  }
  kernel.yield
}

// The thread uses under half a cache line.
// CHECK-LABEL: @few_bytes
// CHECK-NOT:   kernel.prefetch
kernel.func @few_bytes(%x: !matrix, %n: i32, %d: f32) {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  %seven = kernel.constant 7 : i32
  kernel.loop %k < %seven {
    %v = kernel.load %x[%i, %k] : f32
    kernel.yield %true
  }
  kernel.yield
}

// The lanes share each row.
// CHECK-LABEL: @column
// CHECK-NOT:   kernel.prefetch
kernel.func @column(%x: !matrix, %n: i32, %d: f32) {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  kernel.loop %k < %n {
    %v = kernel.load %x[%k, %i] : f32
    kernel.yield %true
  }
  kernel.yield
}

// The plane is not known at the start of the body.
// CHECK-LABEL: @many_planes
// CHECK-NOT:   kernel.prefetch
kernel.func @many_planes(%x: !planes, %n: i32, %d: f32) {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  kernel.loop %k < %n {
    %v = kernel.load %x[%k, %i, %k] : f32
    kernel.yield %true
  }
  kernel.yield
}

// -----

// expected-error @below {{prefetch-rows: it takes a function at stage thread}}
kernel.func @lowered() attributes {stage = #kernel.stage<addressed>} {
  kernel.yield
}
