// RUN: kopt %s -p elide-bounds-checks --split-input-file --verify-diagnostics | filecheck %s

!floats = !kernel.array<f32[?], [4]>

// CHECK-LABEL: @over_its_length
// CHECK:       kernel.loop %j < %n {
// CHECK-NEXT:    kernel.print %j
// CHECK-NEXT:    kernel.yield
kernel.func @over_its_length(%x: !floats, %go: i1) {
  %n = kernel.dim %x {axis = 0} : i32
  kernel.loop %j < %n {
    %ok = kernel.in_range %j, %n : i1
    kernel.check %ok {error = "bounds", message = "implied"}
    kernel.print %j {message = "{}"}
    kernel.yield %go
  }
  kernel.yield
}

// CHECK-LABEL: @constant_counts
// CHECK-NOT:   "fits"
// CHECK:       "one too many"
kernel.func @constant_counts(%go: i1) {
  %three = kernel.constant 3 : i32
  %four = kernel.constant 4 : i32
  %five = kernel.constant 5 : i32
  kernel.loop %j < %four {
    %wide = kernel.in_range %j, %five : i1
    kernel.check %wide {error = "bounds", message = "fits"}
    %narrow = kernel.in_range %j, %three : i1
    kernel.check %narrow {error = "bounds", message = "one too many"}
    kernel.yield %go
  }
  kernel.yield
}

// CHECK-LABEL: @not_implied
// CHECK:       "another extent"
// CHECK:       "not the counter"
// CHECK:       "after the loop"
kernel.func @not_implied(%n: i32, %m: i32, %go: i1) {
  %last = kernel.loop %j < %n (%k = %m) {
    %a = kernel.in_range %j, %m : i1
    kernel.check %a {error = "bounds", message = "another extent"}
    %b = kernel.in_range %k, %n : i1
    kernel.check %b {error = "bounds", message = "not the counter"}
    kernel.yield %go, %j
  }
  %c = kernel.in_range %last, %n : i1
  kernel.check %c {error = "bounds", message = "after the loop"}
  kernel.yield
}

// -----

// expected-error @below {{elide-bounds-checks: it takes a function at stage thread}}
kernel.func @lowered(%address: i64, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  machine.store %address, %v
  kernel.yield
}
