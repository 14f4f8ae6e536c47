"""Methods change their object, and a write to a copy that nothing reads is refused."""

import runpy
import textwrap

import numpy as np
import pytest

import kerngrad as kg


@kg.struct
class Counter:
    count: int

    @kg.func
    def next(self):
        self.count += 1
        return self.count

    @kg.func
    def skip(self, limit):
        for _ in range(3):
            if self.next() >= limit:
                return
        self.count *= 10

    @kg.func
    def mix(self, other):
        self.count = self.count * 100 + other

    @kg.func
    def __iadd__(self, amount):
        self.count += 2 * amount
        return self

    @property
    @kg.func
    def double(self):
        return 2 * self.count

    @double.setter
    @kg.func
    def double(self, value):
        self.count = value // 2


@kg.struct
class Pair:
    total: int
    inner: Counter

    @kg.func
    def step(self):
        self.total += self.inner.next()
        return self.total


@kg.func
def counter_at(n):
    made = Counter(n)
    made.next()
    return made


@kg.func
def peek(counter):
    return counter.next()


@kg.func
def exercise(pairs, i, n):
    """On the host it is plain Python, with a list for `pairs`."""
    c, found = Counter(n), 0
    while c.next() < 4 and (c.next() % 2 == 0 or c.next() > 0):
        found += c.next() if n % 2 else -1
    for _ in range(n):
        if n > 2:
            c.skip(12)
    c.mix(c.next())
    Counter.next(c)
    c += 3
    c.double += 4
    local = Pair(1, c)
    local.inner.count += local.step() % 7
    local.total += local.inner.next()
    pairs[i].inner.skip(n)
    pairs[i].inner += 1
    pairs[i].inner.double = pairs[i].inner.double + 6
    found += Pair.step(pairs[i]) + pairs[i].step() + peek(c) + Counter(n).next() + counter_at(n).next()
    return found + 3 * c.count + 5 * local.total + 7 * local.inner.count


def test_methods_do_what_they_do_in_python():
    @kg.kernel
    def run(pairs: kg.Array[Pair], out: kg.Array[int]):
        i = kg.tid()
        out[i] = exercise(pairs, i, i)

    pairs, out = kg.zeros(6, Pair), kg.zeros(6, int)
    run[6](pairs, out)
    objects = [Pair() for _ in range(6)]
    assert out.numpy().tolist() == [exercise(objects, n, n) for n in range(6)]
    assert pairs.total.numpy().tolist() == [each.total for each in objects] == [15, 15, 17, 19, 73, 73]
    assert pairs.inner.count.numpy().tolist() == [each.inner.count for each in objects]


@kg.struct
class Cell:
    mass: float
    weight: float

    @kg.func
    def absorb(self, amount):
        if amount < 0.0:
            return
        self.mass += self.weight * amount * amount

    @kg.func
    def weighted(self, amount):
        return self.weight * amount


@kg.kernel(check_races=True)
def deposit(cells: kg.Array[Cell], at: kg.Array[int], x: kg.Array[float]):
    i = kg.tid()
    cells[at[i]].absorb(cells[0].weighted(x[i]))


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_threads_may_collide_in_a_method(mode):
    at, data = np.arange(70) % 3, np.linspace(-1, 2, 70)
    cells, x = kg.full(3, Cell(0.0, 2.0), Cell.astype(kg.f64)), kg.array(data, requires_grad=True)
    with kg.Tape() if mode == "reverse" else kg.FwdMode(param=x, seed=np.ones(70)) as block:
        deposit[70](cells, kg.array(at, int), x)
    kept = np.maximum(data, 0)
    np.testing.assert_allclose(cells.mass.numpy(), np.bincount(at, 8 * kept**2))
    if mode == "reverse":
        block.backward(grads={cells.mass: np.ones(3)})
        np.testing.assert_allclose(x.grad.numpy(), 16 * kept)
    else:
        np.testing.assert_allclose(cells.mass.dual.numpy(), np.bincount(at, 16 * kept))


def test_a_method_sees_what_it_writes_through_the_array():
    @kg.struct
    class Box:
        value: int

        @kg.func
        def after_reset(self, boxes):
            boxes[0].value = 7
            return self.value

    @kg.kernel
    def run(boxes: kg.Array[Box], same: kg.Array[Box], out: kg.Array[int]):
        out[()] = boxes[0].after_reset(same)

    boxes, out = kg.zeros(1, Box), kg.zeros((), int)
    run[1](boxes, kg.zeros(1, Box), out)
    assert out.item() == 0
    run[1](boxes, boxes, out)
    assert out.item() == 7


PRELUDE = """
import kerngrad as kg

@kg.struct
class Body:
    pos: kg.vec2
    mass: float

    @kg.func
    def move(self):
        self.pos.x += self.mass
        return self.pos.x

    @kg.func
    def grow(self):
        self.mass *= 2.0

    @kg.func
    def __add__(self, other):
        self.mass += other
        return self

CAPTURED = Body()

@kg.func
def first(bodies):
    return bodies[0]

@kg.kernel
def run(bodies: kg.Array[Body], out: kg.Array[float]):
    f(bodies[0], bodies[0].pos, bodies, out)

@kg.func
def f(body, v, bodies, out):
"""


def compiled(tmp_path, body):
    path = tmp_path / "kernels.py"
    path.write_text(PRELUDE + textwrap.indent(body, "    ") + "\n", encoding="utf-8")
    names = runpy.run_path(str(path))
    out = kg.zeros(1)
    names["run"][1](kg.full(2, names["Body"]((1, 2), 3), names["Body"]), out)
    return out.item()


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "body",
    [
        "v.x = 0.0  #",
        "v[0] = 1.0  #\nout[0] = v.y",
        "body.mass += 1.0\nbody.pos.x += body.mass  #",
        "body.pos.x = 0.0  #\nout[0] = body.mass + body.pos.y",
        "for k in range(2):\n    v[k] = max(v[k], 0.0)  #",
        "if v.x > 0:\n    v.x = 0.0  #\nelse:\n    out[0] = v.x",
        "v.x = 0.0  #\nv = kg.vec2()\nout[0] = v.x",
        "body.move()  #",
        "for _ in range(len(bodies)):\n    body.move()\n    body.grow()  #",
        "for each in bodies:\n    each.mass += 1.0  #\nfor each in bodies:\n    out[0] += each.mass",
        "for n, each in enumerate(bodies):\n    out[0] += each.move()  #",
        "for each in bodies.pos:\n    each += v  #",
        "out[0] = CAPTURED.move()  #",
        "out[0] = first(bodies).move()  #",
        "(bodies[0] if v.x > 0 else bodies[1]).grow()  #",
        "step = bodies[0].grow\nstep()  #",
        "out[0] = (body + 1.0).mass  #",
        "pair = body, body\npair[0].grow()  #\nout[0] = pair[0].mass",
    ],
)
def test_a_change_that_would_be_lost_is_refused(body, tmp_path):
    with pytest.raises(kg.CompileError, match="lost") as caught:
        compiled(tmp_path, body)
    marked = next(n for n, line in enumerate(body.splitlines(), 1) if line.endswith("#"))
    assert caught.value.lineno == PRELUDE.count("\n") + marked


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "body, expected",
    [
        ("v.x = 5.0\nout[0] = v[0] + bodies[0].pos.x", 6),
        ("for _ in range(len(bodies)):\n    out[0] += v.x\n    v.x += 1.0", 3),
        ("body.grow()\nbody.move()\nout[0] = body.pos.x + bodies[0].mass", 10),
        ("out[0] = body.move() + bodies[0].pos.x", 5),
        ("for each in bodies:\n    each.mass += 1.0\n    out[0] += each.mass", 8),
    ],
)
def test_a_write_to_a_copy_that_is_read_is_allowed(body, expected, tmp_path):
    assert compiled(tmp_path, body) == expected
