// RUN: kopt %s -p stream-rows --split-input-file --verify-diagnostics | filecheck %s
// RUN: kopt %s -p 'stream-rows{lanes=1}' --split-input-file --verify-diagnostics | filecheck %s --check-prefix=SCALAR

// SCALAR-NOT: kernel.local

!padded = !kernel.array<f32[?], [4], padded>
!spans = !kernel.array<i32[?, 2], [8, 4]>

// Every eighth trip fills a line, from its own element on.
// CHECK-LABEL:   @ragged
// CHECK:         %[[SEVEN:.*]] = kernel.constant 7 : i32
// CHECK:         %[[LINE:.*]] = kernel.local {line} : !kernel.local<f32, 8>
// CHECK-NEXT:    kernel.loop %k < %n {
// CHECK:           %[[COLUMN:.*]] = kernel.and %k, %[[SEVEN]]
// CHECK-NEXT:      %[[EMPTY:.*]] = kernel.eq %[[COLUMN]],
// CHECK-NEXT:      kernel.if %[[EMPTY]] {
// CHECK-NEXT:        kernel.load %a[%at]
// CHECK-COUNT-7:     kernel.set %[[LINE]],
// CHECK-NEXT:        %[[LAST:.*]] = kernel.add %at, %[[SEVEN]]
// CHECK-NEXT:        %[[AHEAD:.*]] = kernel.load %a[%[[LAST]]]
// CHECK-NEXT:        kernel.set %[[LINE]], %[[SEVEN]], %[[AHEAD]]
// CHECK:           %[[V:.*]] = kernel.get %[[LINE]], %[[COLUMN]]
// CHECK-NEXT:      kernel.print %[[V]]
kernel.func @ragged(%a: !padded, %rows: !spans, %m: i32, %go: i1) {
  %i = kernel.thread_id {axis = 0} : i32
  %start, %n = kernel.load %rows[%i] : i32, i32
  kernel.loop %k < %n {
    %at = kernel.add %start, %k : i32
    %v = kernel.load %a[%at] : f32
    kernel.print %v {message = "{}"}
    kernel.yield %go
  }
  kernel.yield
}

// What lies past the end may not be readable.
// CHECK-LABEL: @unpadded
// CHECK-NOT:   kernel.local
kernel.func @unpadded(%a: !kernel.array<f32[?], [4]>, %rows: !spans, %m: i32, %go: i1) {
  %i = kernel.thread_id {axis = 0} : i32
  %start, %n = kernel.load %rows[%i] : i32, i32
  kernel.loop %k < %n {
    %at = kernel.add %start, %k : i32
    %v = kernel.load %a[%at] : f32
    kernel.print %v {message = "{}"}
    kernel.yield %go
  }
  kernel.yield
}

// The scalars do not follow one another.
// CHECK-LABEL: @strided
// CHECK-NOT:   kernel.local
kernel.func @strided(%a: !kernel.array<f32[?], [8], padded>, %rows: !spans, %m: i32, %go: i1) {
  %i = kernel.thread_id {axis = 0} : i32
  %start, %n = kernel.load %rows[%i] : i32, i32
  kernel.loop %k < %n {
    %at = kernel.add %start, %k : i32
    %v = kernel.load %a[%at] : f32
    kernel.print %v {message = "{}"}
    kernel.yield %go
  }
  kernel.yield
}

// Nor do they here.
// CHECK-LABEL: @backward
// CHECK-NOT:   kernel.local
kernel.func @backward(%a: !padded, %rows: !spans, %m: i32, %go: i1) {
  %i = kernel.thread_id {axis = 0} : i32
  %start, %n = kernel.load %rows[%i] : i32, i32
  kernel.loop %k < %n {
    %at = kernel.sub %start, %k : i32
    %v = kernel.load %a[%at] : f32
    kernel.print %v {message = "{}"}
    kernel.yield %go
  }
  kernel.yield
}

// A line would go stale.
// CHECK-LABEL: @written
// CHECK-NOT:   kernel.local
kernel.func @written(%a: !padded, %rows: !spans, %m: i32, %go: i1) {
  %i = kernel.thread_id {axis = 0} : i32
  %start, %n = kernel.load %rows[%i] : i32, i32
  kernel.loop %k < %n {
    %at = kernel.add %start, %k : i32
    %v = kernel.load %a[%at] : f32
    kernel.store %a[%m], %v
    kernel.yield %go
  }
  kernel.yield
}

// The trip that should fill the line may not reach the load.
// CHECK-LABEL: @conditional
// CHECK-NOT:   kernel.local
kernel.func @conditional(%a: !padded, %rows: !spans, %m: i32, %go: i1) {
  %i = kernel.thread_id {axis = 0} : i32
  %start, %n = kernel.load %rows[%i] : i32, i32
  kernel.loop %k < %n {
    %at = kernel.add %start, %k : i32
    %wanted = kernel.lt %m, %k : i1
    kernel.if %wanted {
      %v = kernel.load %a[%at] : f32
      kernel.print %v {message = "{}"}
      kernel.yield
    }
    kernel.yield %go
  }
  kernel.yield
}

// All threads have the same count.
// CHECK-LABEL: @one_length
// CHECK-NOT:   kernel.local
kernel.func @one_length(%a: !padded, %rows: !spans, %m: i32, %go: i1) {
  %i = kernel.thread_id {axis = 0} : i32
  %start, %n = kernel.load %rows[%i] : i32, i32
  kernel.loop %k < %m {
    %at = kernel.add %start, %k : i32
    %v = kernel.load %a[%at] : f32
    kernel.print %v {message = "{}"}
    kernel.yield %go
  }
  kernel.yield
}

// The lanes load one vector as it is.
// CHECK-LABEL: @contiguous
// CHECK-NOT:   kernel.local
kernel.func @contiguous(%a: !padded, %rows: !spans, %m: i32, %go: i1) {
  %i = kernel.thread_id {axis = 0} : i32
  %start, %n = kernel.load %rows[%i] : i32, i32
  kernel.loop %k < %n {
    %at = kernel.add %i, %k : i32
    %v = kernel.load %a[%at] : f32
    kernel.print %v {message = "{}"}
    kernel.yield %go
  }
  kernel.yield
}

// The lanes load one scalar as it is.
// CHECK-LABEL: @uniform
// CHECK-NOT:   kernel.local
kernel.func @uniform(%a: !padded, %rows: !spans, %m: i32, %go: i1) {
  %i = kernel.thread_id {axis = 0} : i32
  %start, %n = kernel.load %rows[%i] : i32, i32
  kernel.loop %k < %n {
    %at = kernel.add %m, %k : i32
    %v = kernel.load %a[%at] : f32
    kernel.print %v {message = "{}"}
    kernel.yield %go
  }
  kernel.yield
}

// A sequential kernel has no lanes.
// CHECK-LABEL: @in_order
// CHECK-NOT:   kernel.local
kernel.func @in_order(%a: !padded, %rows: !spans, %m: i32, %go: i1) attributes {sequential} {
  %i = kernel.thread_id {axis = 0} : i32
  %start, %n = kernel.load %rows[%i] : i32, i32
  kernel.loop %k < %n {
    %at = kernel.add %start, %k : i32
    %v = kernel.load %a[%at] : f32
    kernel.print %v {message = "{}"}
    kernel.yield %go
  }
  kernel.yield
}

// -----

// expected-error @below {{stream-rows: it takes a function at stage thread}}
kernel.func @lowered() attributes {stage = #kernel.stage<addressed>} {
  kernel.yield
}
