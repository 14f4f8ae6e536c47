// RUN: kopt %s -p expand-strong-zero --split-input-file --verify-diagnostics | filecheck %s

// CHECK-LABEL: @guarded
// CHECK-NEXT:  %[[SAFE:.*]] = kernel.guard %d, %slope
// CHECK-NEXT:  %[[P:.*]] = kernel.mul %d, %[[SAFE]]
// CHECK-NEXT:  kernel.print %[[P]]
kernel.func @guarded(%d: f32, %slope: f32) {
  %p = kernel.scale %d, %slope : f32
  kernel.print %p {message = "{}"}
  kernel.yield
}

// CHECK-LABEL: @finite_slopes
// CHECK-NOT:   kernel.guard
// CHECK:       kernel.mul %d, %two
// CHECK-NEXT:  kernel.mul %{{.*}}, %count
// CHECK-NEXT:  kernel.mul %{{.*}}, %signed
kernel.func @finite_slopes(%d: f32, %x: f32, %n: i32) {
  %two = kernel.constant 2.0 : f32
  %count = kernel.convert %n : f32
  %signed = kernel.copysign %two, %x : f32
  %p = kernel.scale %d, %two : f32
  %q = kernel.scale %p, %count : f32
  %r = kernel.scale %q, %signed : f32
  kernel.print %r {message = "{}"}
  kernel.yield
}

// CHECK-LABEL: @infinite_slopes
// CHECK:       kernel.guard %d, %infinite
// CHECK:       kernel.guard %{{.*}}, %narrowed
kernel.func @infinite_slopes(%d: f32, %wide: f64) {
  %infinite = kernel.constant inf : f32
  %narrowed = kernel.convert %wide : f32
  %p = kernel.scale %d, %infinite : f32
  %q = kernel.scale %p, %narrowed : f32
  kernel.print %q {message = "{}"}
  kernel.yield
}

// CHECK-LABEL: @fused
// CHECK:       %[[SAFE:.*]] = kernel.guard %d, %slope
// CHECK-NEXT:  kernel.fma %d, %[[SAFE]], %total
// CHECK-NEXT:  %[[MINUS:.*]] = kernel.neg %d
// CHECK-NEXT:  kernel.fma %[[MINUS]], %[[SAFE]], %total
kernel.func @fused(%d: f32, %slope: f32, %total: f32) {
  %p = kernel.scale %d, %slope : f32
  %sum = kernel.add %total, %p : f32
  %difference = kernel.sub %total, %p : f32
  kernel.print %sum, %difference {message = "{} {}"}
  kernel.yield
}

// CHECK-LABEL: @difference
// CHECK-NOT:   kernel.fma
// CHECK:       kernel.sub
kernel.func @difference(%d: f32, %a: f32, %b: f32) {
  %p = kernel.scale %d, %a : f32
  %q = kernel.scale %d, %b : f32
  %r = kernel.sub %p, %q : f32
  kernel.print %r {message = "{}"}
  kernel.yield
}

// A value that the adjoint replays must round as it did in the kernel.
// CHECK-LABEL: @plain_product
// CHECK-NEXT:  %p = kernel.mul %x, %y
// CHECK-NEXT:  %sum = kernel.add %p, %y
kernel.func @plain_product(%x: f32, %y: f32) {
  %p = kernel.mul %x, %y : f32
  %sum = kernel.add %p, %y : f32
  kernel.print %sum {message = "{}"}
  kernel.yield
}

// In a pair, each factor guards the other.
// CHECK-LABEL: @pair
// CHECK-NEXT:  %[[P:.*]] = kernel.mul %x, %y
// CHECK-NEXT:  %[[BY_X:.*]] = kernel.guard %x, %[[P]]
// CHECK-NEXT:  %[[BY_BOTH:.*]] = kernel.guard %y, %[[BY_X]]
// CHECK-NEXT:  kernel.print %[[BY_BOTH]]
kernel.func @pair(%x: f32, %y: f32) {
  %p = kernel.pair %x, %y : f32
  kernel.print %p {message = "{}"}
  kernel.yield
}

// CHECK-LABEL: @markers
// CHECK-NEXT:  %[[MOST:.*]] = kernel.max %x, %logged
// CHECK-NEXT:  kernel.print %x, %logged, %[[MOST]]
kernel.func @markers(%x: f32, %logged: f32) {
  %fenced = kernel.arithmetic_fence %x : f32
  %cut = kernel.detach %fenced : f32
  %seen = kernel.recorded %x, %logged : f32
  %most = kernel.split_max %x, %logged, %x : f32
  kernel.print %cut, %seen, %most {message = "{} {} {}"}
  kernel.yield
}

// -----

// expected-error @below {{expand-strong-zero: it takes a function at stage thread}}
kernel.func @lowered(%address: i64, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  machine.store %address, %v
  kernel.yield
}
