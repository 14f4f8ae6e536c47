"""The memory that kerngrad keeps: what stays after arrays are freed, and what `tape.nbytes` owns up to."""

import gc
import tracemalloc

import numpy as np
import pytest

import kerngrad as kg
from kerngrad.autograd import retention
from kerngrad.runtime.cpu import allocator

pytestmark = pytest.mark.cpu_only

LARGE = 1 << 18


@pytest.fixture
def traced():
    """Gives the bytes that Python and NumPy have allocated since tracing began."""

    def allocated():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    allocator.release()
    yield allocated
    tracemalloc.stop()
    kg.set_num_threads(None)


@pytest.mark.parametrize("extent", [900_000, 2_000_000], ids=["copies that may stay", "larger ones"])
def test_the_private_copies_of_a_scatter_count_among_the_spare_memory(extent, traced):
    @kg.kernel
    def scatter(at, out):
        out[at[kg.tid()]] += 1.0

    def run():
        at, out = kg.array(np.arange(extent, dtype=np.int32)), kg.zeros(extent)
        assert "private copy" in scatter.explain(at, out, dim=extent)
        scatter[extent](at, out)
        assert (out.numpy() == 1).all()

    kg.set_num_threads(8)
    run()
    allocator.release()
    tracemalloc.start()
    run()
    run()
    assert traced() < allocator.SPARE_BYTES + 100_000


@kg.kernel
def weigh(x, w, y):
    y[kg.tid()] = x[kg.tid()] * w[0]


@kg.kernel
def count_near(cells, points, w, y):
    for _ in cells.query(points[0], 0.01):
        y[0] += w[0] * w[0]


@kg.kernel
def deposit(grid, at, w):
    grid[at[kg.tid()]] += w[0] * w[0]


class Keeping(kg.CustomOp):
    def eval(self, x):
        self.kept = np.ones(LARGE), kg.ones(LARGE)
        return 2.0 * x

    def vjp(self, g):
        return 2.0 * g


def small_arrays(w, y):
    for _ in range(60):
        weigh[4](y, w, y := kg.zeros(4))


def many_launches(w, y):
    for _ in range(200):
        weigh[4](ONES, w, y)


def numpy_arguments(w, y):
    weigh[4](np.ones(LARGE, np.float32), w, y)


def a_slice_of_numpy(w, y):
    weigh[4](kg.asarray(np.ones(LARGE, np.float32)[:4]), w, y)


def a_slice(w, y):
    weigh[4](kg.ones(LARGE)[:4], w, y)


def a_gradient(w, y):
    x = kg.ones(LARGE, requires_grad=True)
    x.grad.fill(1)
    weigh[4](x, w, y)


def builds(w, y):
    CELLS.build(POINTS)
    count_near[1](CELLS, POINTS, w, y)


def trees(w, y):
    GRID.deactivate_all()
    deposit[1000](GRID, kg.array(np.arange(1000) * 997, int), w)


def custom_state(w, y):
    Keeping.apply(w)


ONES, CELLS, GRID = (
    kg.ones(4, device="cpu"),
    kg.HashGrid(0.01),
    kg.SparseGrid(1 << 20, block=64, device="cpu"),
)
POINTS = kg.array(np.random.RandomState(0).rand(10_000, 3), kg.vec3, device="cpu")
STEPS = [small_arrays, many_launches, numpy_arguments, a_slice_of_numpy, a_slice, a_gradient]
STEPS += [builds, trees, custom_state]


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("step", STEPS)
def test_nbytes_is_what_dropping_the_tape_frees(step, checkpoint, traced, monkeypatch):
    monkeypatch.setattr(allocator, "SPARE_BYTES", 0)
    monkeypatch.setattr(retention, "_NEGLIGIBLE", 0)
    w, y = kg.ones(1, requires_grad=True), kg.ones(4)
    with kg.Tape(checkpoint=checkpoint):
        step(w, y)
    tracemalloc.start()
    with kg.Tape(checkpoint=checkpoint) as tape:
        for _ in range(3):
            step(w, y)
        within = tape.nbytes
    claimed = tape.nbytes
    assert f"holds {claimed:,} bytes" in tape.summary()
    before = traced()
    del tape
    freed = before - traced()
    assert freed > 50_000
    assert [within, claimed] == pytest.approx([freed, freed], rel=0.25)


def test_the_records_of_many_small_arrays_are_counted():
    w = y = kg.ones(16, requires_grad=True)
    with kg.Tape() as tape:
        for _ in range(1000):
            weigh[16](y, w, y := kg.zeros(16))
    assert tape.nbytes > 20 * 1000 * w.numpy().nbytes and "records of launches" in tape.summary()
