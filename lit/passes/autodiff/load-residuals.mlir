// RUN: kopt %s -p load-residuals --split-input-file --verify-diagnostics | filecheck %s

!floats = !kernel.array<f32[?], [4]>

// CHECK-LABEL: @slot
// CHECK-SAME:  extras = [#kernel.extra<slot 0>]
// CHECK-NEXT:  %[[V:.*]] = kernel.load %x[%j] : f32
// CHECK-NEXT:  %[[I:.*]] = kernel.thread_id
// CHECK-NEXT:  %[[SEEN:.*]] = kernel.load %slot{{[_0-9]*}}[%[[I]]]
// CHECK-NEXT:  %[[R:.*]] = kernel.recorded %[[V]], %[[SEEN]]
// CHECK-NEXT:  kernel.print %[[R]]
kernel.func @slot(%x: !floats, %j: i32) {
  %v = kernel.load %x[%j] {residual} : f32
  kernel.print %v {message = "{}"}
  kernel.yield
}

// The reader turns the page where the writer did, and follows its link.
// CHECK-LABEL: @pages
// CHECK-SAME:  extras = [#kernel.extra<pages 0>, #kernel.extra<page_count 0>]
// CHECK-DAG:   %[[LIMIT:.*]] = kernel.constant 29 : i32
// CHECK-DAG:   %[[LINK:.*]] = kernel.constant 31 : i32
// CHECK:       kernel.loop %{{.*}} < %n (%[[PAGE:.*]] = %{{.*}}, %[[WORD:.*]] = %{{.*}}) {
// CHECK-NEXT:    %[[V:.*]] = kernel.load %x[
// CHECK-NEXT:    %[[FULL:.*]] = kernel.lt %[[LIMIT]], %[[WORD]]
// CHECK-NEXT:    %[[NOW:.*]], %{{.*}} = kernel.if %[[FULL]]
// CHECK-NEXT:      kernel.load %pages{{[_0-9]*}}[%[[PAGE]], %[[LINK]]]
// CHECK-COUNT-2: kernel.load %pages{{[_0-9]*}}[%[[NOW]],
// CHECK:         %[[SEEN:.*]] = kernel.bit_cast %{{.*}} : f64
// CHECK-NEXT:    kernel.recorded %[[V]], %[[SEEN]]
kernel.func @pages(%x: !kernel.array<f64[?], [8]>, %n: i32, %go: i1) {
  kernel.loop %j < %n {
    %v = kernel.load %x[%j] {residual} : f64
    kernel.print %v {message = "{}"}
    kernel.yield %go
  }
  kernel.yield
}

// CHECK-LABEL: @unmarked
// CHECK-NOT:   extras
// CHECK-NEXT:  %v = kernel.load
// CHECK-NEXT:  kernel.mark_winner
kernel.func @unmarked(%x: !floats, %j: i32) {
  %v = kernel.load %x[%j] : f32
  kernel.mark_winner %x[%j], %v {compare = "bits"}
  kernel.yield
}

// Each trip of counted loops reads the element that it wrote.
// CHECK-LABEL: @counted
// CHECK-SAME:  extras = [#kernel.extra<slot 0>]
// CHECK:       kernel.loop %[[J:.*]] < %n {
// CHECK-NEXT:    kernel.loop %[[K:.*]] <
// CHECK-NEXT:      %[[V:.*]] = kernel.load %x[
// CHECK-NEXT:      %[[I:.*]] = kernel.thread_id
// CHECK-NEXT:      %[[SEEN:.*]] = kernel.load %slot{{[_0-9]*}}[%[[J]], %[[K]], %[[I]]]
// CHECK-NEXT:      kernel.recorded %[[V]], %[[SEEN]]
kernel.func @counted(%x: !floats, %n: i32) {
  %true = kernel.constant 1 : i1
  %length = kernel.dim %x {axis = 0} : i32
  %rest = kernel.sub %length, %n : i32
  kernel.loop %j < %n {
    kernel.loop %k < %rest {
      %v = kernel.load %x[%k] {residual} : f32
      kernel.print %v {message = "{}"}
      kernel.yield %true
    }
    kernel.yield %true
  }
  kernel.yield
}

// -----

// expected-error @below {{load-residuals: it takes a function at stage thread}}
kernel.func @lowered(%address: i64, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  machine.store %address, %v
  kernel.yield
}
