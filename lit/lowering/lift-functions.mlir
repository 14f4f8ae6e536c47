// RUN: kopt %s -p lift-functions --split-input-file --verify-diagnostics | kopt --split-input-file | filecheck %s

// What a callee captures is passed down through its callers. A constant and an unused argument are not.
// CHECK-LABEL: @nested
// CHECK-NOT:   kernel.function
// CHECK:       machine.call %x, %a {callee = "twice.2"} : f32
// CHECK:       kernel.func @scale.1(%t: f32, %a: f32) {{.*}}internal
// CHECK-NEXT:  kernel.constant 2.0
// CHECK:       kernel.func @twice.2(%u: f32, %a: f32)
// CHECK-NEXT:  machine.call %u, %a {callee = "scale.1"} : f32
// CHECK-NOT:   @dead
kernel.func @nested(%x: f32, %a: f32) attributes {stage = #kernel.stage<cuda_grid>} {
  %two = kernel.constant 2.0 : f32
  %scale = kernel.function {name = "scale"} (%t: f32, %unused: f32) {
    %s = kernel.fma %t, %a, %two : f32
    kernel.yield %s
  }
  %twice = kernel.function {name = "twice"} (%u: f32) {
    %v = kernel.call %scale, %u, %u : f32
    %w = kernel.call %scale, %v, %u : f32
    kernel.yield %w
  }
  %dead = kernel.function {name = "dead"} () {
    kernel.yield
  }
  %y = kernel.call %twice, %x : f32
  kernel.yield
}

// -----

// CHECK-LABEL: @stops
// CHECK:       %[[STOPPED:.*]], %{{.*}} = machine.call %c {callee = "checked.1"} : i1, i32
// CHECK-NEXT:  kernel.if %[[STOPPED]] {
// CHECK-NEXT:  machine.exit
// CHECK:       kernel.func @checked.1
// CHECK:       machine.exit %{{.*}}, %{{.*}}
// CHECK:       kernel.yield %{{.*}}, %{{.*}}
kernel.func @stops(%c: i1) attributes {stage = #kernel.stage<cpu_worker>} {
  %one = kernel.constant 1 : i32
  %checked = kernel.function {name = "checked"} (%bad: i1) {
    kernel.if %bad {
      machine.exit %one
      kernel.yield
    }
    kernel.yield %one
  }
  %y = kernel.call %checked, %c : i32
  kernel.yield %y
}

// -----

kernel.func @unknown_status(%status: i32) attributes {stage = #kernel.stage<cpu_worker>} {
  %f = kernel.function {name = "f"} () {
    // expected-error @below {{a function must stop its thread in one way, with a constant status}}
    machine.exit %status
    kernel.yield
  }
  kernel.call %f
  kernel.yield %status
}
