// RUN: kopt %s -p legalize-cast-bits --split-input-file --verify-diagnostics | filecheck %s

// CHECK-LABEL: @nothing
// CHECK-NEXT:  kernel.print %x
kernel.func @nothing(%x: f64) {
  %bits = kernel.bit_cast %x : i64
  %unsigned = kernel.bit_cast %bits : ui64
  %r = kernel.bit_cast %unsigned : f64
  kernel.print %r {message = "{}"}
  kernel.yield
}

// CHECK-LABEL: @signs
// CHECK-NEXT:  %[[ABS:.*]] = kernel.abs %x
// CHECK-NEXT:  %[[NEG:.*]] = kernel.neg %x
// CHECK-NEXT:  %[[BELOW:.*]] = kernel.neg %[[ABS]]
// CHECK-NEXT:  %[[COPY:.*]] = kernel.copysign %x, %y
// CHECK-NEXT:  kernel.print %[[ABS]], %[[ABS]], %[[NEG]], %[[BELOW]], %[[COPY]]
kernel.func @signs(%x: f32, %y: f32) {
  %one = kernel.constant 1 : ui32
  %top = kernel.constant 0x80000000 : ui32
  %rest = kernel.not %top : ui32
  %a = kernel.bit_cast %x : ui32
  %b = kernel.bit_cast %y : ui32
  %masked = kernel.and %a, %rest : ui32
  %left = kernel.shl %a, %one : ui32
  %shifted = kernel.shr %left, %one : ui32
  %flipped = kernel.xor %a, %top : ui32
  %set = kernel.or %a, %top : ui32
  %sign = kernel.and %b, %top : ui32
  %joined = kernel.or %masked, %sign : ui32
  %0 = kernel.bit_cast %masked : f32
  %1 = kernel.bit_cast %shifted : f32
  %2 = kernel.bit_cast %flipped : f32
  %3 = kernel.bit_cast %set : f32
  %4 = kernel.bit_cast %joined : f32
  kernel.print %0, %1, %2, %3, %4 {message = "{} {} {} {} {}"}
  kernel.yield
}

// The bits that only give the sign carry no derivative, so they may stay.
// CHECK-LABEL: @product_of_signs
// CHECK:       %[[R:.*]] = kernel.copysign %x,
// CHECK-NEXT:  kernel.print %[[R]]
kernel.func @product_of_signs(%x: f32, %y: f32) {
  %top = kernel.constant 0x80000000 : ui32
  %a = kernel.bit_cast %x : ui32
  %b = kernel.bit_cast %y : ui32
  %sign = kernel.and %b, %top : ui32
  %flipped = kernel.xor %a, %sign : ui32
  %r = kernel.bit_cast %flipped : f32
  kernel.print %r {message = "{}"}
  kernel.yield
}

// CHECK-LABEL: @blend
// CHECK-NOT:   kernel.bit_cast
// CHECK:       %[[R:.*]] = kernel.select %{{.*}}, %y, %x : f32
// CHECK-NEXT:  kernel.print %[[R]]
kernel.func @blend(%x: f32, %y: f32, %c: i1) {
  %flag = kernel.convert %c : i32
  %mask = kernel.neg %flag : i32
  %a = kernel.bit_cast %x : i32
  %b = kernel.bit_cast %y : i32
  %difference = kernel.xor %a, %b : i32
  %change = kernel.and %difference, %mask : i32
  %blend = kernel.xor %a, %change : i32
  %r = kernel.bit_cast %blend : f32
  kernel.print %r {message = "{}"}
  kernel.yield
}

// The other choice is a NaN with every bit set, which no float constant spells.
// CHECK-LABEL: @all_ones
// CHECK-NOT:   kernel.bit_cast %x
// CHECK:       %[[R:.*]] = kernel.select %c, %x,
// CHECK-NEXT:  kernel.print %[[R]]
kernel.func @all_ones(%x: f32, %c: i1) {
  %ones = kernel.constant -1 : i32
  %a = kernel.bit_cast %x : i32
  %chosen = kernel.select %c, %a, %ones : i32
  %r = kernel.bit_cast %chosen : f32
  kernel.print %r {message = "{}"}
  kernel.yield
}

// CHECK-LABEL: @carried
// CHECK-NEXT:  %[[R:.*]] = kernel.loop %{{.*}} < %n (%[[S:.*]] = %x) {
// CHECK-NEXT:    %[[NEXT:.*]] = kernel.neg %[[S]] : f32
// CHECK-NEXT:    kernel.yield %go, %[[NEXT]]
// CHECK-NEXT:  }
// CHECK-NEXT:  kernel.print %[[R]]
kernel.func @carried(%x: f32, %n: i32, %go: i1) {
  %top = kernel.constant 0x80000000 : ui32
  %a = kernel.bit_cast %x : ui32
  %last = kernel.loop %j < %n (%bits = %a) {
    %next = kernel.xor %bits, %top : ui32
    kernel.yield %go, %next
  }
  %r = kernel.bit_cast %last : f32
  kernel.print %r {message = "{}"}
  kernel.yield
}

// The next float up, a truncation, an arithmetic shift and an integer's negation are no float ops.
// CHECK-LABEL: @true_bit_work
// CHECK:       %[[UP:.*]] = kernel.add
// CHECK:       %[[CUT:.*]] = kernel.and
// CHECK:       %[[SPREAD:.*]] = kernel.shr
// CHECK:       %[[MINUS:.*]] = kernel.neg %{{.*}} : i32
// CHECK-NEXT:  kernel.bit_cast %[[UP]] : f32
// CHECK-NEXT:  kernel.bit_cast %[[CUT]] : f32
// CHECK-NEXT:  kernel.bit_cast %[[SPREAD]] : f32
// CHECK-NEXT:  kernel.bit_cast %[[MINUS]] : f32
kernel.func @true_bit_work(%x: f32) {
  %one = kernel.constant 1 : i32
  %high = kernel.constant -65536 : i32
  %a = kernel.bit_cast %x : i32
  %up = kernel.add %a, %one : i32
  %cut = kernel.and %a, %high : i32
  %left = kernel.shl %a, %one : i32
  %spread = kernel.shr %left, %one : i32
  %minus = kernel.neg %a : i32
  %0 = kernel.bit_cast %up : f32
  %1 = kernel.bit_cast %cut : f32
  %2 = kernel.bit_cast %spread : f32
  %3 = kernel.bit_cast %minus : f32
  kernel.print %0, %1, %2, %3 {message = "{} {} {} {}"}
  kernel.yield
}

// -----

// expected-error @below {{legalize-cast-bits: it takes a function at stage thread}}
kernel.func @lowered(%address: i64, %v: f32) attributes {stage = #kernel.stage<addressed>} {
  machine.store %address, %v
  kernel.yield
}
