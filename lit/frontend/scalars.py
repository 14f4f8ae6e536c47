# Vectors stay whole, until `scalarize`. Ranks come from the subscripts.
# RUN: kopt %s --kernel spring | filecheck %s --check-prefix WHOLE
# RUN: kopt %s --kernel spring -p scalarize,inline | filecheck %s
# RUN: kopt %s --kernel weak | filecheck %s --check-prefix WEAK

import kerngrad as kg

GAIN, POWER = 0.5, 3


@kg.func
def energy(d: kg.vec2) -> float:
    return kg.dot(d, d)


# WHOLE: kernel.load %x[%i, %j] : tensor<2xf32>
# CHECK: kernel.func @spring(%x: !kernel.array<f32[?, ?, 2], [?, 8, 4], padded>,
# CHECK-SAME: %loss: !kernel.array<f32[], [], padded>)
# CHECK-SAME: rank = 2
# CHECK: %[[X:\w+]], %[[Y:\w+]] = kernel.load %x[%{{\w+}}, %{{\w+}}] : f32, f32
# CHECK-NEXT: %[[XX:\w+]] = kernel.mul %[[X]], %[[X]]
# CHECK-NEXT: %[[YY:\w+]] = kernel.mul %[[Y]], %[[Y]]
# CHECK-NEXT: %[[SUM:\w+]] = kernel.add %[[XX]], %[[YY]]
# CHECK-NEXT: kernel.accumulate %loss[], %[[SUM]]
@kg.kernel
def spring(x: kg.Array[kg.vec2], loss: kg.Array[float]):
    i, j = kg.tid()
    loss += energy(x[i, j])


# A captured float is a hidden argument in full precision. A captured integer is compiled in.
# WEAK: kernel.func @weak(%x: {{.*}}, %GAIN: f64)
# WEAK: %[[X:\w+]] = kernel.load
# WEAK-NEXT: %[[SQUARE:\w+]] = kernel.mul %[[X]], %[[X]]
# WEAK-NEXT: kernel.mul %[[SQUARE]], %[[X]]
# WEAK-NEXT: kernel.convert %GAIN : f32
@kg.kernel
def weak(x: kg.Array[float]):
    x[0] = x[0] ** POWER * GAIN
