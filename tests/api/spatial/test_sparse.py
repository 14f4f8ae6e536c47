"""A program gives the same values and derivatives on a sparse grid as on a dense array."""

import contextlib

import numpy as np
import pytest
from conftest import heavy

import kerngrad as kg

SHAPE = (21, 30)


@kg.kernel
def splat(x: kg.Array[kg.vec2], grid: kg.Array[float]):
    p = x[kg.tid()]
    base = kg.vec2i(p)
    for i in kg.static(range(3)):
        for j in range(2):
            grid[base + kg.vec2i(i, j)] += 0.02 * p.x * (i + 1) - 0.01 * p.y * (j + 1)


@kg.kernel
def relax(source, target):
    """Zero stays zero, so it may skip the inactive cells."""
    i, j = kg.tid()
    around = source[i, j - 1] if j > 0 else 0.0
    if i + 1 < len(source):
        around += source[i + 1, j]
    target[i, j] = source[i, j] * (1.0 - around)


@kg.kernel
def square(grid):
    grid[kg.tid()] = grid[kg.tid()] * grid[kg.tid()]


@kg.kernel
def sample(x: kg.Array[kg.vec2], grid: kg.Array[float], moved: kg.Array[kg.vec2], loss: kg.Array[float]):
    p = x[kg.tid()]
    base = kg.vec2i(p)
    total = grid[base] + grid[base[0] + 1, base[1]] + grid[base[0] + 2, base[1] + 2]
    moved[kg.tid()] = p + 0.3 * kg.vec2(total, 1.0) / (1.0 + total * total)
    loss[()] += total * total


def dense(shape, dtype):
    return kg.zeros(shape, dtype)


def clear(grid):
    grid.deactivate_all() if isinstance(grid, kg.SparseGrid) else grid.fill(0)


def over(grid):
    return grid if isinstance(grid, kg.SparseGrid) else grid.shape


def contents(grid):
    return grid.to_dense() if isinstance(grid, kg.SparseGrid) else grid.copy()


def simulate(x, a, b, loss, seed):
    """A random mix of growing, overwriting and clearing."""
    rng = np.random.RandomState(seed)
    for _ in range(6):
        first = rng.randint(len(x) - 2)
        splat[rng.randint(1, 3)](x[first:], a)
        if rng.rand() < 0.5:
            square[over(a)](a)
        clear(b)
        relax[over(a)](a, b)
        moved = kg.zeros_like(x)
        sample[len(x)](x, b, moved, loss)
        x = moved
        if rng.rand() < 0.3:
            clear(a)
    return contents(b)


@pytest.mark.parametrize("seed", [0, heavy(1), heavy(2)])
@pytest.mark.parametrize("mode", ["reverse", "checkpoint", heavy("forward")])
def test_a_random_program_agrees_with_dense_arrays(mode, seed):
    rng = np.random.RandomState(seed)
    points, direction, weights = rng.uniform(2, (16, 25), (12, 2)), rng.randn(12, 2), rng.randn(*SHAPE)
    results = []
    for make in (dense, kg.SparseGrid):
        x, loss = kg.array(points, kg.vec2d, requires_grad=True), kg.zeros((), kg.f64)
        a, b = make(SHAPE, kg.f64), make(SHAPE, kg.f64)
        if mode == "forward":
            with kg.FwdMode(loss=loss, param=x, seed=direction):
                last = simulate(x, a, b, loss, seed)
            derivatives = [loss.dual.numpy(), last.dual.numpy()]
        else:
            with kg.Tape(checkpoint=mode == "checkpoint") as tape:
                last = simulate(x, a, b, loss, seed)
            kg.deactivate_all()
            splat[3](x[4:], b)
            tape.backward(loss, grads={last: weights})
            derivatives = [x.grad.numpy()]
        assert np.abs(derivatives[0]).max() > 1e-3
        results.append([loss.numpy(), last.numpy(), *derivatives])
    for expected, found in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-11)


@kg.kernel
def put(places, values, grid):
    grid[places[kg.tid()]] = values[kg.tid()]


@kg.kernel
def get(places, grid, values, active):
    values[kg.tid()] = grid[places[kg.tid()]]
    active[kg.tid()] = kg.is_active(grid, places[kg.tid()])


@pytest.mark.parametrize(
    ("shape", "block"), [((2**31 - 1,), 5), ((4096, 4096, 4096), 4), ((10**5, 9, 10**5, 10**5), (2, 3, 1, 4))]
)
def test_scattered_cells_of_a_huge_grid(shape, block, rng):
    grid, index = kg.SparseGrid(shape, int, block), kg.vector(len(shape), kg.i32)
    assert grid.active_blocks == 0 and grid.nbytes < 20_000
    places = np.unique(np.vstack([rng.randint(0, shape, (400, len(shape))), np.array(shape) - 1]), axis=0)
    places = rng.permutation(places).astype(np.int32)
    values = np.arange(1, len(places) + 1, dtype=np.int32)
    for part in (slice(0, 3), slice(3, 300)):
        put[len(values[part])](kg.array(places[part], index), kg.array(values[part]), grid)
    found, active = kg.zeros(len(places), int), kg.zeros(len(places), bool)
    get[len(places)](kg.array(places, index), grid, found, active)
    blocks = [tuple(each) for each in places // block]
    assert grid.active_blocks == len(set(blocks[:300])) and grid.nbytes < 2_000_000
    np.testing.assert_array_equal(found.numpy(), np.where(values <= 300, values, 0))
    np.testing.assert_array_equal(active.numpy(), [each in blocks[:300] for each in blocks])
    kg.deactivate_all()
    assert grid.active_blocks == 0 and grid.nbytes < 20_000


def test_a_launch_visits_the_cells_that_were_active_when_it_began():
    grid, visits = kg.SparseGrid((10, 30), int, block=(4, 3)), kg.zeros((10, 30), int)

    @kg.kernel
    def spread():
        i, j = kg.tid()
        visits[i, j] += 1
        if not kg.is_active(grid, i, j + 3):
            grid[i][j + 3] = grid.shape[1]

    spread[grid]()
    put[1](kg.array([[9, 4]], kg.vec2i), kg.array([0]), grid)
    spread[grid]()
    expected = np.zeros((10, 30), int)
    expected[8:, 3:6] = 1
    np.testing.assert_array_equal(visits.numpy(), expected)
    np.testing.assert_array_equal(grid.to_dense().numpy(), 30 * np.roll(expected, 3, axis=1))
    assert grid.active_blocks == 2


@kg.struct
class Cell:
    mass: float
    velocity: kg.vec2
    hits: int


@kg.struct
class Bundle:
    cells: kg.Array[Cell]


@kg.func
def deposit(cells: kg.Array[Cell], i: int, amount: float):
    cells[i].mass += amount
    cells[i].velocity[1] += amount
    kg.atomic_max(cells.hits, i, i)


def test_structs_in_a_bundle_through_a_function_with_random_numbers():
    @kg.kernel
    def rain(bundle: Bundle):
        deposit(bundle.cells, int(kg.random() * 200), 2.0)

    results = []
    for cells in (kg.zeros(200, Cell), kg.SparseGrid(200, Cell)):
        kg.seed(1)
        rain[9](Bundle(cells))
        results.append(contents(cells).numpy())
    assert results[0]["velocity"].sum() == 18
    for field in ("mass", "velocity", "hits"):
        np.testing.assert_allclose(results[1][field], results[0][field], rtol=1e-6)


@pytest.mark.parametrize("mode", ["checkpoint", "forward"])
def test_writes_whose_places_depend_on_other_writes(mode):
    @kg.kernel
    def append(x, used, grid):
        at = 9 * kg.atomic_add(used, (), 1)
        grid[at] = x[kg.tid()] ** 2
        grid[at + 1 + int(grid[at] > 0.0)] += x[kg.tid()]

    x, loss = kg.array(np.linspace(1, 2, 90), requires_grad=True), kg.zeros((), kg.f64)
    grid, used = kg.SparseGrid(2000, kg.f64), kg.zeros((), int)
    forward = mode == "forward"
    with kg.FwdMode(loss, x, np.ones(90)) if forward else kg.Tape(loss, checkpoint=mode == "checkpoint"):
        for _ in range(2):
            append[90](x, used, grid)
        cells = grid.to_dense()
        loss.assign(kg.sum(cells))
    assert used.item() == 180
    assert grid.active_blocks == len({(9 * n + d) // 8 for n in range(180) for d in (0, 2)})
    np.testing.assert_allclose(np.sort(cells.numpy()[2:1620:9]), np.repeat(x.numpy(), 2))
    slope = 2 * (2 * x.numpy() + 1)
    np.testing.assert_allclose(*((loss.dual.item(), slope.sum()) if forward else (x.grad.numpy(), slope)))


def test_growth_under_no_grad_keeps_earlier_derivatives():
    x, grid = kg.array([2.0, 3.0], requires_grad=True), kg.SparseGrid(1000)
    with kg.Tape() as tape:
        for n, context in enumerate([contextlib.nullcontext(), kg.no_grad()]):
            with context:
                put[1](kg.array([500 * n]), x[n:], grid)
        cells = grid.to_dense()
    tape.backward(grads={cells: 1.0})
    np.testing.assert_array_equal(x.grad.numpy(), [1, 0])


def test_one_grid_under_two_names():
    @kg.kernel
    def chain(first, second):
        first[kg.tid()] = 50
        second[second[kg.tid()]] = 7

    grid = kg.SparseGrid(64, int)
    chain[1](grid, grid)
    assert {n: v for n, v in enumerate(grid.to_dense().numpy()) if v} == {0: 50, 50: 7}


def test_a_custom_rule_reads_a_grid():
    @kg.func
    def scaled(x: float, grid: kg.Array[float], i: int) -> float:
        return x

    @scaled.defjvp
    def _(x, grid, i, dx):
        return dx * grid[i]

    @kg.kernel
    def apply(x, grid, y):
        y[kg.tid()] = scaled(x[kg.tid()], grid, 40 * kg.tid())

    x, y, grid = kg.ones(2, requires_grad=True), kg.zeros(2), kg.SparseGrid(64)
    put[1](kg.array([40]), kg.array([3.0]), grid)
    with kg.Tape() as tape:
        apply[2](x, grid, y)
    tape.backward(grads={y: 1.0})
    np.testing.assert_array_equal(x.grad.numpy(), [0, 3])


@pytest.mark.parametrize("place", [-1, 60, 2**30])
def test_an_index_outside_the_grid_leaves_it_usable(place):
    grid, out = kg.SparseGrid(60), (kg.zeros(1), kg.zeros(1, bool))
    message = rf"index {place} is out of bounds for grid, which has shape \(60,\)"
    with pytest.raises(kg.BoundsError, match=message):
        put[2](kg.array([3, place]), kg.ones(2), grid)
    with pytest.raises(kg.BoundsError, match=message):
        get[1](kg.array([place]), grid, *out)
        kg.synchronize()
    put[1](kg.array([59]), kg.ones(1), grid)
    assert grid.active_blocks == 1 and grid.to_dense().numpy().nonzero()[0].tolist() == [59]


@pytest.mark.cpu_only
def test_a_thread_reaches_its_own_cell_without_a_gather():
    a, b = kg.SparseGrid(SHAPE), kg.SparseGrid(SHAPE)
    for mode in ("primal", "reverse"):
        text = square.explain(a, dim=a, mode=mode)
        assert "vector load" in text and "gather" not in text and "scatter" not in text
    assert "owner" not in relax.lower(a, b, dim=a, mode="reverse").mlir


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (((),), ValueError, "from 1 to 4 axes"),
        (((2,) * 5,), ValueError, "from 1 to 4 axes"),
        (((4, -1),), ValueError, "-1"),
        (((2**30,) * 4,), ValueError, "more than 2..62 blocks"),
        ((8, float, 0), ValueError, "block must be a positive int"),
        ((8, float, (2, 2)), ValueError, "block must be a positive int"),
        ((8, float, 2.5), TypeError, "block must be an int"),
        (((8, 8), float, 2**20), ValueError, "at most"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        kg.SparseGrid(*arguments)


def test_gradcheck_widens_a_grid_and_leaves_it_as_it_was():
    grid, x = kg.SparseGrid(100), kg.array([0.3, 0.7, 1.1], requires_grad=True)
    places = kg.array([5, 50, 90])
    put[1](places, kg.ones(1), grid)

    @kg.kernel
    def add_and_read(x, y):
        i = kg.tid()
        grid[45 * i + 5] += x[i]
        y[i] = kg.sin(grid[45 * i + 5])

    def program(x):
        add_and_read[3](x, y := kg.zeros(3))
        return y

    assert kg.gradcheck(program, inputs=[x])
    assert grid.active_blocks == 1 and grid.dtype == kg.f32
    assert grid.to_dense().numpy().nonzero()[0].tolist() == [5]
