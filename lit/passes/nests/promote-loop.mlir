// RUN: kopt %s -p promote-loop --split-input-file --verify-diagnostics | filecheck %s

!rows = !kernel.array<f32[?, ?], [?, 4]>

// What stood before the loop runs in each trip, and an inner loop stays.
// CHECK-LABEL: @product
// CHECK-SAME:  rank = 2
// CHECK:       %[[I:.*]] = kernel.thread_id {axis = 0
// CHECK-NEXT:  %[[START:.*]] = kernel.load %x[%[[I]], %n]
// CHECK-NEXT:  %[[J:.*]] = kernel.thread_id {axis = 1
// CHECK-NEXT:  %[[TOTAL:.*]] = kernel.loop %[[K:.*]] < %n (%{{.*}} = %[[START]])
// CHECK-NEXT:    kernel.load %x[%[[K]], %[[J]]]
// CHECK:       kernel.store %y[%[[I]], %[[J]]], %[[TOTAL]]
// CHECK-NEXT:  kernel.yield{{$}}
kernel.func @product(%x: !rows, %y: !rows, %n: i32, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  %start = kernel.load %x[%i, %n] : f32
  kernel.loop %j < %n {
    %total = kernel.loop %k < %n (%sum = %start) {
      %v = kernel.load %x[%k, %j] : f32
      %next = kernel.add %sum, %v : f32
      kernel.yield %yes, %next
    }
    kernel.store %y[%i, %j], %total
    kernel.yield %yes
  }
  kernel.yield
}

// The new axis is the last, and the counter keeps its type. Trips may meet in memory that they only add to.
// CHECK-LABEL: @wide_counter
// CHECK-SAME:  rank = 3
// CHECK:       %[[ID:.*]] = kernel.thread_id {axis = 2
// CHECK-NEXT:  %[[J:.*]] = kernel.convert %[[ID]] : i64
// CHECK-NEXT:  kernel.load %x[%{{.*}}, %[[J]]]
// CHECK-NEXT:  kernel.accumulate
kernel.func @wide_counter(%x: !rows, %y: !rows, %n: i32, %c: f32, %wide: i64) attributes {rank = 2} {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  kernel.loop %j < %wide {
    %v = kernel.load %x[%i, %j] : f32
    kernel.accumulate %y[%i, %n], %v
    kernel.yield %yes
  }
  kernel.yield
}

// -----

// expected-error @below {{it takes a kernel that only reads, and then ends with a parallel loop}}
kernel.func @no_loop() {
  kernel.yield
}

// -----

!rows = !kernel.array<f32[?, ?], [?, 4]>

// expected-error @below {{it takes a kernel that only reads, and then ends with a parallel loop}}
kernel.func @work_after(%x: !rows, %y: !rows, %n: i32, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  kernel.loop %j < %n {
    %v = kernel.load %x[%i, %j] : f32
    kernel.store %y[%i, %j], %v
    kernel.yield %yes
  }
  kernel.store %y[%i, %n], %c
  kernel.yield
}

// -----

!rows = !kernel.array<f32[?, ?], [?, 4]>

// Each trip would add again.
// expected-error @below {{it takes a kernel that only reads, and then ends with a parallel loop}}
kernel.func @adds_before(%x: !rows, %y: !rows, %n: i32, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  kernel.accumulate %y[%i, %n], %c
  kernel.loop %j < %n {
    %v = kernel.load %x[%i, %j] : f32
    kernel.store %y[%i, %j], %v
    kernel.yield %yes
  }
  kernel.yield
}

// -----

!rows = !kernel.array<f32[?, ?], [?, 4]>

// One trip could overwrite it before another has loaded it.
// expected-error @below {{it takes a kernel that only reads, and then ends with a parallel loop}}
kernel.func @loads_what_it_writes(%x: !rows, %y: !rows, %n: i32, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  %first = kernel.load %y[%i, %n] : f32
  kernel.loop %j < %n {
    kernel.store %y[%i, %j], %first
    kernel.yield %yes
  }
  kernel.yield
}

// -----

!rows = !kernel.array<f32[?, ?], [?, 4]>

// expected-error @below {{it takes a kernel that only reads, and then ends with a parallel loop}}
kernel.func @carries(%x: !rows, %y: !rows, %n: i32, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  %last = kernel.loop %j < %n (%sum = %c) {
    %v = kernel.load %x[%i, %j] : f32
    kernel.store %y[%i, %j], %v
    %next = kernel.add %sum, %v : f32
    kernel.yield %yes, %next
  }
  kernel.yield
}

// -----

!rows = !kernel.array<f32[?, ?], [?, 4]>

// expected-error @below {{it takes a kernel that only reads, and then ends with a parallel loop}}
kernel.func @reads_an_earlier_trip(%x: !rows, %y: !rows, %n: i32, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  %one = kernel.constant 1 : i32
  kernel.loop %j < %n {
    %v = kernel.load %y[%i, %j] : f32
    %k = kernel.add %j, %one : i32
    kernel.store %y[%i, %k], %v
    kernel.yield %yes
  }
  kernel.yield
}

// -----

!rows = !kernel.array<f32[?, ?], [?, 4]>

// expected-error @below {{it takes a kernel that only reads, and then ends with a parallel loop}}
kernel.func @aliases(%x: !rows, %y: !rows, %n: i32, %c: f32) attributes {aliases = [0, 0]} {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  kernel.loop %j < %n {
    %v = kernel.load %x[%i, %j] : f32
    kernel.store %y[%i, %j], %v
    kernel.yield %yes
  }
  kernel.yield
}

// -----

!rows = !kernel.array<f32[?, ?], [?, 4]>

// expected-error @below {{it takes a kernel that only reads, and then ends with a parallel loop}}
kernel.func @ragged(%x: !rows, %y: !rows, %n: i32, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  kernel.loop %j < %i {
    %v = kernel.load %x[%i, %j] : f32
    kernel.store %y[%i, %j], %v
    kernel.yield %yes
  }
  kernel.yield
}

// -----

!rows = !kernel.array<f32[?, ?], [?, 4]>

// expected-error @below {{it takes a kernel that only reads, and then ends with a parallel loop}}
kernel.func @leaves_early(%x: !rows, %y: !rows, %n: i32, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  kernel.loop %j < %n {
    %v = kernel.load %x[%i, %j] : f32
    kernel.store %y[%i, %j], %v
    %go = kernel.lt %v, %c : i1
    kernel.yield %go
  }
  kernel.yield
}

// -----

!rows = !kernel.array<f32[?, ?], [?, 4]>

// expected-error @below {{it takes a kernel that only reads, and then ends with a parallel loop}}
kernel.func @prints(%x: !rows, %y: !rows, %n: i32, %c: f32) {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  kernel.loop %j < %n {
    %v = kernel.load %x[%i, %j] : f32
    kernel.store %y[%i, %j], %v
    kernel.print %v {message = "{}"}
    kernel.yield %yes
  }
  kernel.yield
}

// -----

!rows = !kernel.array<f32[?, ?], [?, 4]>

// expected-error @below {{it takes a kernel that only reads, and then ends with a parallel loop}}
kernel.func @sequential(%x: !rows, %y: !rows, %n: i32, %c: f32) attributes {sequential} {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  kernel.loop %j < %n {
    %v = kernel.load %x[%i, %j] : f32
    kernel.store %y[%i, %j], %v
    kernel.yield %yes
  }
  kernel.yield
}

// -----

!rows = !kernel.array<f32[?, ?], [?, 4]>

// expected-error @below {{it takes a kernel that only reads, and then ends with a parallel loop}}
kernel.func @no_axis_left(%x: !rows, %y: !rows, %n: i32, %c: f32) attributes {rank = 16} {
  %i = kernel.thread_id {axis = 0} : i32
  %yes = kernel.constant 1 : i1
  kernel.loop %j < %n {
    %v = kernel.load %x[%i, %j] : f32
    kernel.store %y[%i, %j], %v
    kernel.yield %yes
  }
  kernel.yield
}
