// RUN: kopt %s -p lower-control-flow --split-input-file --verify-diagnostics | kopt --split-input-file | filecheck %s

// CHECK-LABEL: @choice
// CHECK-NEXT:  machine.branch_if %c [^[[THEN:\w+]], ^[[ELSE:\w+]]]
// CHECK-NEXT:  ^[[THEN]]:
// CHECK-NEXT:  machine.jump %x [^[[JOIN:\w+]]]
// CHECK-NEXT:  ^[[ELSE]]:
// CHECK-NEXT:  machine.jump %y [^[[JOIN]]]
// CHECK-NEXT:  ^[[JOIN]](%[[R:\w+]]: i32):
// CHECK-NEXT:  machine.return %[[R]]
kernel.func @choice(%c: i1, %x: i32, %y: i32) attributes {stage = #kernel.stage<cpu_worker>} {
  %r = kernel.if %c : i32 {
    kernel.yield %x
  } else {
    kernel.yield %y
  }
  kernel.yield %r
}

// -----

// The loop is rotated: there is one test before it, and one at the end of each trip.
// CHECK-LABEL: @loop
// CHECK:       %[[ANY:.*]] = kernel.lt %{{.*}}, %n
// CHECK-NEXT:  machine.branch_if %[[ANY]]
// CHECK:       ^[[BODY:\w+]](%[[I:\w+]]: i32, %[[S:\w+]]: i32):
// CHECK-NEXT:  %next = kernel.add %[[S]], %[[I]]
// CHECK-NEXT:  %[[J:.*]] = kernel.add %[[I]],
// CHECK-NEXT:  %[[MORE:.*]] = kernel.lt %[[J]], %n
// CHECK-NEXT:  %[[GO:.*]] = kernel.and %go, %[[MORE]]
// CHECK-NEXT:  machine.branch_if %[[GO]]
// CHECK:       machine.jump %[[J]], %next [^[[BODY]]]
kernel.func @loop(%n: i32, %go: i1) attributes {stage = #kernel.stage<cpu_worker>} {
  %total = kernel.loop %i < %n (%s = %n) {
    %next = kernel.add %s, %i : i32
    kernel.yield %go, %next
  }
  kernel.yield %total
}

// -----

// CHECK-LABEL: @failure_is_unlikely
// CHECK:       machine.branch_if %bad {expect = 0 : i64} [^[[FAIL:\w+]],
// CHECK-NEXT:  ^[[FAIL]]:
// CHECK-NEXT:  machine.return %one
kernel.func @failure_is_unlikely(%bad: i1, %status: i32) attributes {stage = #kernel.stage<cpu_worker>} {
  %one = kernel.constant 1 : i32
  kernel.if %bad {
    machine.exit %one
    kernel.yield
  }
  kernel.yield %status
}

// -----

// CHECK-LABEL: @marked_as_unlikely
// CHECK:       machine.branch_if %rare {expect = 0 : i64}
kernel.func @marked_as_unlikely(%c: i1, %a: i64, %status: i32) attributes {stage = #kernel.stage<cpu_worker>} {
  %rare = kernel.unlikely %c : i1
  kernel.if %rare {
    machine.store %a, %status
    kernel.yield
  }
  kernel.yield %status
}

// -----

// CHECK-LABEL: @abandon
// CHECK:       machine.branch_if %second [^{{\w+}}, ^[[AFTER:\w+]]]
// CHECK:       machine.branch_if %bad {expect = 0 : i64} [^[[FAIL:\w+]],
// CHECK-NEXT:  ^[[FAIL]]:
// CHECK-NEXT:  machine.jump{{ *}}[^[[AFTER]]]
// CHECK:       machine.store %a, %skipped
// CHECK:       ^[[AFTER]]:
// CHECK-NEXT:  machine.store %a, %kept
kernel.func @abandon(%first: i1, %second: i1, %bad: i1, %a: i64, %skipped: i32, %kept: i32) attributes {stage = #kernel.stage<cuda_grid>} {
  kernel.if %first {
    kernel.if %second {
      kernel.if %bad {
        machine.abandon {depth = 1}
        kernel.yield
      }
      machine.store %a, %skipped
      kernel.yield
    }
    machine.store %a, %kept
    kernel.yield
  }
  kernel.yield
}

// -----

// expected-error @below {{it takes a function at stage cpu_worker or cuda_grid, not thread}}
kernel.func @one_thread() {
  kernel.yield
}

// -----

kernel.func @status(%x: f32) attributes {stage = #kernel.stage<cpu_worker>} {
  // expected-error @below {{a function yields one i32 status or nothing}}
  kernel.yield %x
}

// -----

kernel.func @half_flat(%c: i1) attributes {stage = #kernel.stage<cuda_grid>} {
  machine.jump [^next]
^next:
  // expected-error @below {{kernel.if cannot stand among branches}}
  kernel.if %c {
    kernel.yield
  }
  machine.return
}
