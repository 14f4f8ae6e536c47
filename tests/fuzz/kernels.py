"""The kernels that the fuzzers start from. Between them they use most of the language."""

import dataclasses
import enum
import itertools
import math

import numpy as np

import kerngrad as kg

TABLE = {"gain": 2.0, "steps": 3, "axes": (0, 1)}
WEIGHTS = np.arange(4.0)
GRAVITY = kg.vec3(0.0, -9.8, 0.0)
FIELD = kg.zeros((4, 4), device="cpu")


@kg.struct
class Body:
    at: kg.vec3
    mass: float
    tag: kg.u8

    @kg.func
    def weight(self, scale=1.0):
        return self.mass * scale * GRAVITY

    @kg.func
    def __add__(self, other):
        return Body(self.at + other.at, mass=self.mass)


@kg.struct
class Mesh:
    points: kg.Array[kg.vec2]
    size: int


class Kind(enum.IntEnum):
    SOLID = 0
    FLUID = 1


@dataclasses.dataclass
class Span:
    low: float
    high: float


class Scene:
    size, name, shape = 0.5, "scene", [2, 3]

    @kg.func
    def shade(self, v):
        return v * self.size + len(self.shape)


scene = Scene()


@kg.func
def energy(d: kg.vec3, k: float = 2.0) -> float:
    return 0.5 * k * (kg.length(d) - 1.0) ** 2


@kg.func
def search(x: kg.Array[float], v, *rest, limit=8):
    for k in range(limit):
        if x[k] > v:
            return k, x[k]
    return -1, v + len(rest)


@kg.func
def snap(v):
    return kg.floor(v)


@snap.defjvp
def snap_jvp(v, dv):
    return dv * kg.cos(v)


@kg.func
def clip(v: kg.vec2, n: int):
    return v * n


@clip.defvjp
def clip_vjp(v, n, g):
    return kg.clamp(g, -1.0, 1.0) * clip(v, n).x


@kg.func
def power(v, n):
    p = 1.0
    for _ in range(n):
        p = kg.sin(p * v)
    return p


@kg.func
def apply(f, v):
    return f(v, 3)


def fill(a, v):
    for k in range(1, len(a)):
        a[k] += kg.sin(a[k - 1] * v)


force, slope = kg.grad(energy), kg.grad(power)


@kg.kernel
def chain(x: kg.Array[kg.vec3], k: float, loss: kg.Array[float]):
    i = kg.tid()
    loss[()] += energy(x[i + 1] - x[i], k=k)


@kg.kernel
def loops(x: kg.Array[float], y: kg.Array[float], n: int):
    i, s = kg.tid(), 0
    for k in range(1, n, 2):
        if x[k] < 0:
            continue
        elif x[k] > 9 and k != i:
            break
        s = s * x[k] + 1
    else:
        s -= 1
    while s > 1 or not n:
        s /= 2
    y[i] = s if 0 < i < n else -s


@kg.kernel
def searching(x: kg.Array[float], y: kg.Array[kg.f64]):
    i = kg.tid()
    k, v = search(x, x[i], 1, 2, limit=len(x))
    if k < 0:
        return
    y[k] += v * apply(power, v)


@kg.kernel
def bodies(b: kg.Array[Body], out: kg.Array[kg.vec3], mesh: Mesh):
    i = kg.tid()
    p = b[i] + Body(mass=2.0, tag=3)
    p.at[i % 3] += mesh.points[mesh.size].y
    b[i].mass *= scene.shade(p.mass)
    out[i] = p.weight(scale=2)


@kg.kernel
def matrices(m: kg.Array[kg.mat22], v: kg.Array[kg.vec2], r: int):
    i = kg.tid()
    a = m[i] @ kg.transpose(m[i]) + kg.identity(2)
    a[r, 1] = kg.determinant(a)
    a[0] = kg.normalize(v[i])
    x, y = kg.inverse(a) @ v[i]
    m[i] = kg.outer(kg.vec2(y, x), a[r]) * kg.trace(a)


@kg.kernel
def rotations(q: kg.Array[kg.quat], v: kg.Array[kg.vec3], t: kg.vec3):
    i = kg.tid()
    turn = q[i] * kg.quat_from_axis_angle(t, 0.5)
    v[i] = kg.cross(kg.quat_rotate(turn, v[i]), kg.where(t > 0, t, GRAVITY))


@kg.kernel
def stencil(u: kg.Array[float], v: kg.Array[float]):
    i, j = kg.tid()
    cell, row = kg.vec2i(i, j), u[i]
    for a in kg.static(TABLE["axes"]):
        for b, w in kg.static(enumerate([0.25, 0.75])):
            v[cell] += w * u[min(i + a, u.shape[0] - 1), j - b]
    if kg.static(TABLE["steps"] > 2):
        v[i, -1] -= row[j] * FIELD[i, j] * WEIGHTS[j]


@kg.kernel
def integers(n: kg.Array[int], u: kg.Array[kg.u32], w: kg.Array[kg.i64], flag: bool):
    i = kg.tid()
    h = u[i] ^ (u[i] >> 3) * 2654435761
    q, r = divmod(n[i], 7)
    w[i] = kg.i64(h) << q | ~r // 3 % -5
    n[i] = abs(q) ** 2 + round(2.5) + int(flag) + (r in (1, 2))


@kg.kernel
def atomics(x: kg.Array[float], n: kg.Array[int], top: kg.Array[float]):
    i = kg.tid()
    slot = kg.atomic_add(n, 0, 1)
    kg.atomic_max(top, slot, x[i] * kg.random())
    if kg.atomic_cas(n, 1, 0, i) == 0:
        x[slot] = kg.atomic_exch(x, i, kg.randn())


@kg.kernel
def bits(x: kg.Array[kg.f32], y: kg.Array[kg.f32]):
    i = kg.tid()
    v = kg.bit_cast(kg.bit_cast(x[i], kg.u32) & 0x7FFFFFFF, kg.f32)
    y[i] = 0.0 if kg.isnan(v) else math.hypot(v, kg.detach(v)) + math.floor(v) * math.pi


@kg.kernel
def rules(x: kg.Array[kg.vec2], y: kg.Array[float], n: int):
    i = kg.tid()
    y[i] = snap(x[i].x) * kg.sum(clip(x[i], n))


@kg.kernel
def gradients(x: kg.Array[kg.vec3], y: kg.Array[float], n: int):
    i = kg.tid()
    y[i] = force(x[i], y[i]).z + slope(x[i][0], n)


@kg.kernel
def reports(x: kg.Array[kg.vec2], n: kg.u8):
    i = kg.tid()
    assert n > 0, f"{n} is {scene.name!r}"
    assert x[i] != kg.vec2()
    print("at", i, f"{x[i]:.2f} {n:>{3}}", (1, None), sep="; ")


@kg.kernel
def sequences(x: kg.Array[float], y: kg.Array[float], pair: tuple[int, float]):
    total: kg.f64 = 0
    first, *rest = kg.vector(3, float)(1, 2, pair[1])
    for k, (a, b) in enumerate(zip(x, reversed(y))):  # noqa: B905
        total += a * b * k
    chosen = x if (n := pair[0]) > 1 else y
    if isinstance(first, float) and type(n) is int and x.dtype == kg.f32:
        chosen[n] = max(*rest, sum(rest[:1]), total)


@kg.kernel
def ordinary(x: kg.Array[float], y: kg.Array[kg.vec3], kind: Kind):
    i = kg.tid()

    def scaled(v, by=2.0):
        return v * x[i] * by

    span = Span(*[scaled(np.sin(x[k])) for k in range(2)])
    total = sum(x[a] * b for a, b in itertools.product(range(i), range(2)) if a != b)
    match kind:
        case Kind.SOLID:
            y[i] = y[i].zxy * span.low
        case _ if any(v < 0 for v in x[1:i]):
            raise ValueError(f"{i} is negative")
    y[i] += kg.jacfwd(lambda v: v * total * v.x)(y[i]) @ kg.vec3(span.high)


@kg.kernel
def local_arrays(x: kg.Array[float], y: kg.Array[float], n: int):
    i = kg.tid()
    old, new, few = kg.full(20, x[i]), kg.zeros(20, float), kg.zeros((2, 2), kg.vec2)
    for _ in range(n):
        fill(new[i:], old[n])
        few[i % 2, 1].y += new[3]
        old, new = new, old
    y[i] = old[i] * few[0, n].y


@kg.kernel
def network(w: kg.Array[kg.matrix((17, 3))], x: kg.Array[kg.vec3], y: kg.Array[kg.vector(17)], n: int):
    i = kg.tid()
    h = g = kg.max(w[0] @ x[i], 0.0)
    for k in range(n):
        h, g = kg.tanh(w[k] @ (h @ w[i])), h
        g[k] = kg.sum(h[1:])
    m = kg.outer(h, x[i])
    m[:, n] += g
    y[i] += m @ m.T[:, 2] * kg.min(g)


@kg.kernel
def anything(x: kg.Array[float], f: float, n: int, u: kg.u8, b: bool, v: kg.vec2, m: kg.mat22, p: Body):
    """Half of all mutants come from this one, which hands each kind of value to each operation."""
    t = x[n]
    f = t
    x[n] = f
