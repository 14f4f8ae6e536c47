// RUN: kopt %s -p 'form-waterfall{span=16}' --split-input-file --verify-diagnostics | filecheck %s
// RUN: not kopt %s -p form-waterfall --split-input-file | filecheck %s --check-prefix=OFF
// RUN: not kopt %s -p 'form-waterfall{span=12}' --split-input-file 2>&1 | filecheck %s --check-prefix=ODD

// OFF-LABEL: @tiles
// OFF-NOT:   kernel.loop
// ODD:       the span must be a power of two

!floats = !kernel.array<f32[?], [4]>
!colours = !kernel.array<f32[?, 4], [16, 4]>

// The lanes that have the greatest quotient run the body with that, and the others go round again.
// CHECK-LABEL: @tiles
// CHECK-SAME:  most_lanes = 16
// CHECK:       %[[T:.*]] = kernel.floordiv %{{.*}}, %size
// CHECK-NEXT:  kernel.loop
// CHECK-NEXT:    %[[OWN:.*]] = kernel.convert %[[T]] : ui32
// CHECK-NEXT:    %[[CHOSEN:.*]] = kernel.common_bound %[[OWN]]
// CHECK-NEXT:    %[[TURN:.*]] = kernel.eq %[[OWN]], %[[CHOSEN]]
// CHECK-NEXT:    %[[U:.*]] = kernel.convert %[[CHOSEN]] : i32
// CHECK-NEXT:    kernel.if %[[TURN]] {
// CHECK-NEXT:      kernel.load %colours[%[[U]]]
// CHECK-NEXT:      kernel.store %y
// CHECK:         %[[WAITS:.*]] = kernel.not %[[TURN]]
// CHECK-NEXT:    kernel.yield %[[WAITS]]
kernel.func @tiles(%colours: !colours, %y: !floats, %size: i32) {
  %j = kernel.thread_id {axis = 0} : i32
  %t = kernel.floordiv %j, %size : i32
  %r, %g, %b, %a = kernel.load %colours[%t] : f32, f32, f32, f32
  kernel.store %y[%j], %r
  kernel.yield
}

// CHECK-LABEL: @shifted
// CHECK:       kernel.common_bound
kernel.func @shifted(%colours: !colours, %y: !floats, %size: i32) {
  %j = kernel.thread_id {axis = 0} : i32
  %three = kernel.constant 3 : i32
  %at = kernel.add %j, %size : i32
  %t = kernel.shr %at, %three : i32
  %r, %g, %b, %a = kernel.load %colours[%t] : f32, f32, f32, f32
  kernel.store %y[%j], %r
  kernel.yield
}

// Too few neighbours share a quotient.
// CHECK-LABEL: @small_tiles
// CHECK-NOT:   {{most_lanes|kernel.loop}}
kernel.func @small_tiles(%colours: !colours, %y: !floats, %size: i32) {
  %j = kernel.thread_id {axis = 0} : i32
  %seven = kernel.constant 7 : i32
  %t = kernel.floordiv %j, %seven : i32
  %r, %g, %b, %a = kernel.load %colours[%t] : f32, f32, f32, f32
  kernel.store %y[%j], %r
  kernel.yield
}

// Neighbours may differ in the divisor.
// CHECK-LABEL: @varying_divisor
// CHECK-NOT:   {{most_lanes|kernel.loop}}
kernel.func @varying_divisor(%colours: !colours, %y: !floats, %size: i32) {
  %j = kernel.thread_id {axis = 0} : i32
  %t = kernel.floordiv %size, %j : i32
  %r, %g, %b, %a = kernel.load %colours[%t] : f32, f32, f32, f32
  kernel.store %y[%j], %r
  kernel.yield
}

// Or in what they have loaded.
// CHECK-LABEL: @loaded_dividend
// CHECK-NOT:   {{most_lanes|kernel.loop}}
kernel.func @loaded_dividend(%colours: !colours, %y: !floats, %size: i32, %places: !kernel.array<i32[?], [4]>) {
  %j = kernel.thread_id {axis = 0} : i32
  %at = kernel.load %places[%j] : i32
  %t = kernel.floordiv %at, %size : i32
  %r, %g, %b, %a = kernel.load %colours[%t] : f32, f32, f32, f32
  kernel.store %y[%j], %r
  kernel.yield
}

// The loop would cost more than the one gather that it spares.
// CHECK-LABEL: @one_scalar
// CHECK-NOT:   {{most_lanes|kernel.loop}}
kernel.func @one_scalar(%colours: !colours, %y: !floats, %size: i32) {
  %j = kernel.thread_id {axis = 0} : i32
  %t = kernel.floordiv %j, %size : i32
  %r = kernel.load %colours[%t, %size] : f32
  kernel.store %y[%j], %r
  kernel.yield
}

// Threads may rely on each other's progress.
// CHECK-LABEL: @fenced
// CHECK-NOT:   {{most_lanes|kernel.loop}}
kernel.func @fenced(%colours: !colours, %y: !floats, %size: i32) {
  %j = kernel.thread_id {axis = 0} : i32
  kernel.fence
  %t = kernel.floordiv %j, %size : i32
  %r, %g, %b, %a = kernel.load %colours[%t] : f32, f32, f32, f32
  kernel.store %y[%j], %r
  kernel.yield
}

// -----

// expected-error @below {{it would change the order of a sequential kernel's threads}}
kernel.func @in_order() attributes {sequential} {
  kernel.yield
}

// -----

// expected-error @below {{form-waterfall: it takes a function at stage thread}}
kernel.func @lowered() attributes {stage = #kernel.stage<addressed>} {
  kernel.yield
}
