// RUN: kopt %s -p save-residuals --split-input-file --verify-diagnostics | filecheck %s

!floats = !kernel.array<f32[?], [4]>

// CHECK-LABEL: @slot
// CHECK-SAME:  %[[SLOT:slot[_0-9]*]]: !kernel.array<f32[?, ?, 1], [?, 4, 4]>
// CHECK-SAME:  extras = [#kernel.extra<slot 0>]
// CHECK-NEXT:  %[[V:.*]] = kernel.load %x[%j] : f32
// CHECK-NEXT:  %[[ROW:.*]] = kernel.thread_id {axis = 0
// CHECK-NEXT:  %[[COLUMN:.*]] = kernel.thread_id {axis = 1
// CHECK-NEXT:  kernel.store %[[SLOT]][%[[ROW]], %[[COLUMN]]], %[[V]]
// CHECK-NEXT:  kernel.print %[[V]]
kernel.func @slot(%x: !floats, %j: i32) attributes {rank = 2} {
  %v = kernel.load %x[%j] {residual} : f32
  kernel.print %v {message = "{}"}
  kernel.yield
}

// The loop carries a page and a place in it. An f64 takes two words, and the last word is the link.
// CHECK-LABEL: @pages
// CHECK-SAME:  extras = [#kernel.extra<pages 0>, #kernel.extra<page_count 0>]
// CHECK-DAG:   %[[LIMIT:.*]] = kernel.constant 29 : i32
// CHECK:       %[[I:.*]] = kernel.thread_id
// CHECK:       kernel.loop %{{.*}} < %n (%[[PAGE:.*]] = %[[I]], %[[WORD:.*]] = %{{.*}}) {
// CHECK:         %[[FULL:.*]] = kernel.lt %[[LIMIT]], %[[WORD]]
// CHECK-NEXT:    %[[NOW:.*]], %{{.*}} = kernel.if %[[FULL]]
// CHECK-NEXT:      kernel.atomic %page_count{{.*}} {kind = "add"}
// CHECK:           kernel.check {{.*}} {error = "residuals"
// CHECK:           kernel.store %pages{{[_0-9]*}}[%[[PAGE]],
// CHECK:         } else {
// CHECK-NEXT:      kernel.yield %[[PAGE]], %[[WORD]]
// CHECK-COUNT-2: kernel.store %pages{{[_0-9]*}}[%[[NOW]],
// CHECK-NEXT:    kernel.yield %go, %[[NOW]],
kernel.func @pages(%x: !kernel.array<f64[?], [8]>, %n: i32, %go: i1) {
  kernel.loop %j < %n {
    %v = kernel.load %x[%j] {residual} : f64
    kernel.yield %go
  }
  kernel.yield
}

// CHECK-LABEL: @only_for_the_adjoint
// CHECK-NEXT:  kernel.yield
kernel.func @only_for_the_adjoint(%x: !floats, %j: i32, %v: f32) {
  kernel.mark_winner %x[%j], %v {compare = "bits"}
  kernel.yield
}

// CHECK-LABEL: @unmarked
// CHECK-NOT:   extras
// CHECK-NEXT:  %old = kernel.atomic
// CHECK-NEXT:  kernel.yield
kernel.func @unmarked(%x: !floats, %j: i32, %v: f32) {
  %old = kernel.atomic %x[%j], %v {kind = "add"} : f32
  kernel.yield
}

// If the host can work out the counts, each trip has an element of a slot array.
// CHECK-LABEL: @counted
// CHECK-SAME:  %[[SLOT:slot[_0-9]*]]: !kernel.array<f32[?, ?, ?, 1], [?, ?, 4, 4]>
// CHECK-SAME:  extras = [#kernel.extra<slot 0>]
// CHECK:       kernel.loop %[[J:.*]] < %n {
// CHECK-NEXT:    kernel.loop %[[K:.*]] <
// CHECK-NEXT:      %[[V:.*]] = kernel.load %x[
// CHECK-NEXT:      %[[I:.*]] = kernel.thread_id
// CHECK-NEXT:      kernel.store %[[SLOT]][%[[J]], %[[K]], %[[I]]], %[[V]]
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

// It cannot if a count depends on the thread.
// CHECK-LABEL: @triangle
// CHECK-SAME:  extras = [#kernel.extra<pages 0>,
kernel.func @triangle(%x: !floats) {
  %true = kernel.constant 1 : i1
  %i = kernel.thread_id {axis = 0} : i32
  kernel.loop %j < %i {
    %v = kernel.load %x[%j] {residual} : f32
    kernel.yield %true
  }
  kernel.yield
}

// Few trips may reach a value in a branch.
// CHECK-LABEL: @in_a_branch
// CHECK-SAME:  extras = [#kernel.extra<pages 0>,
kernel.func @in_a_branch(%x: !floats, %n: i32, %c: i1) {
  %true = kernel.constant 1 : i1
  kernel.loop %j < %n {
    kernel.if %c {
      %v = kernel.load %x[%j] {residual} : f32
      kernel.yield
    }
    kernel.yield %true
  }
  kernel.yield
}

// -----

// expected-error @below {{save-residuals: it takes a function at stage thread}}
kernel.func @lowered(%address: i64, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  machine.store %address, %v
  kernel.yield
}
