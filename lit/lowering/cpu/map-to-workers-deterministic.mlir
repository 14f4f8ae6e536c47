// RUN: kopt %s -p 'map-to-workers{deterministic=true}' | filecheck %s

// The number of workers decides nothing, and scratch copies go by the number of the chunk.
// CHECK:       kernel.partial_sums = 1
// CHECK-LABEL: @copies
// CHECK-SAME:  %workers: i64)
// CHECK-NOT:   %worker
// CHECK:       %[[CHUNK:.*]] = machine.callback
// CHECK:       machine.store %at, %[[CHUNK]]
kernel.func @copies(%at: i64) attributes {stage = #kernel.stage<addressed>} {
  %me = machine.worker : i64
  machine.store %at, %me
  kernel.yield
}

// A chunk stores its total of floats and counts itself. The last one sums the totals in order.
// Integers are added in any order, once for each worker.
// CHECK-LABEL: @sums
// CHECK:       machine.store %{{.*}}, %{{.*}}
// CHECK-NEXT:  kernel.fence
// CHECK-NEXT:  %[[ENDED:.*]] = machine.atomic
// CHECK:       kernel.eq %[[ENDED]],
// CHECK:         kernel.fence
// CHECK:         kernel.loop
// CHECK:           machine.load %{{.*}} : f64
// CHECK:       machine.atomic %at, %{{.*}} {kind = "add"} : f32
// CHECK:       machine.atomic %count, %{{.*}} {kind = "add"} : i32
kernel.func @sums(%at: i64, %v: f32, %count: i64, %n: i32) attributes {stage = #kernel.stage<addressed>} {
  machine.sum %at, %v
  machine.sum %count, %n
  kernel.yield
}
