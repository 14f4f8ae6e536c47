"""`kg.HashGrid` against brute force, in values and in derivatives."""

import logging

import numpy as np
import pytest
from conftest import heavy

import kerngrad as kg


@kg.kernel
def tally(cells, places, radii, visits):
    i = kg.tid()
    for j in cells.query(places[i], radii[i]):
        visits[i, j] += 1


def visits(cells, places, radii, count):
    dtype, found = kg.vector(places.shape[1], places.dtype.type), kg.zeros((len(places), count), int)
    radii = kg.array(np.broadcast_to(radii, len(places)), places.dtype.type)
    tally[len(places)](cells, kg.array(places, dtype), radii, found)
    return found.numpy()


def within(points, places, radii):
    offsets = places[:, None].astype(np.longdouble) - points
    return (np.sqrt((offsets**2).sum(-1)) <= np.reshape(radii, (-1, 1))).astype(int)


def clouds(rng, axes, real):
    """Points, and a cell size. Coordinates are multiples of a power of two, so that many distances tie."""
    lattice = rng.randint(-24, 24, (300, axes)) / 8
    yield lattice, 1.0
    yield lattice, 0.3
    yield lattice, 100.0
    yield lattice, 1e-320
    yield np.repeat(lattice[:3], [1030 if axes == 2 else 70, 40, 1], axis=0), 0.5  # in 2-D, too many to sort
    yield lattice * (np.arange(axes) == 1), 0.25  # along one axis
    yield lattice / 4 + 4096 * rng.randint(-2, 3, (300, axes)), 1.0  # far rows that have the same tag
    yield lattice + (2.0**45 if real is np.float64 else -(2.0**19)), 0.5
    yield np.vstack([lattice, np.finfo(real).max * np.eye(axes), -1e30 * np.eye(axes)]), 1.0
    yield lattice[:1], 1.0
    yield lattice[:0], 1.0


@pytest.mark.parametrize(("axes", "real"), [(2, np.float32), heavy(3, np.float64)])
def test_each_point_in_range_is_visited_once(rng, axes, real, caplog):
    cells = kg.HashGrid(1.0)
    for trial, (points, cells.cell_size) in enumerate(clouds(rng, axes, real)):
        points = points.astype(real)
        places = np.vstack([points[-50:], points[:50] + real(0.125), np.zeros((9, axes), real)])
        radii = rng.choice([0, 0.125, 0.5, 0.625, 1, 1.25, 2.5, 5000, 1e25, np.inf, -1, np.nan], len(places))
        cells.build(kg.array(points))
        assert sorted(cells.order.numpy()) == list(range(len(points)))
        assert np.array_equal(visits(cells, places, radii, len(points)), within(points, places, radii)), trial
        if not trial:
            caplog.set_level(logging.DEBUG, "kerngrad")
            caplog.clear()
    assert not caplog.messages  # Nothing was compiled or loaded again.


def test_extreme_queries():
    points = np.array([[0, 0], [1e-30, 0], [1e30, 0], [1e35, 0]], np.float32)
    (cells := kg.HashGrid(1)).build(points)
    places = np.array([[0, 0]] * 4 + [[np.nan, 0], [0, np.inf]], np.float32)
    found = visits(cells, places, [0, 2e-30, 2e30, np.inf, np.inf, np.inf], 4)
    assert found.sum(1).tolist() == [1, 2, 3, 4, 0, 0]


def test_points_may_come_in_any_form_and_the_order_is_always_the_same(rng):
    points = rng.rand(3000, 2).astype(np.float32)
    cells, orders = kg.HashGrid(0.1), []
    doubled = kg.array(np.repeat(points, 2, axis=0), kg.vec2)
    for form in (points, points.tolist(), kg.array(points, kg.vec2, layout="soa"), doubled[::2]):
        cells.build(form)
        orders.append(cells.order.numpy())
    doubled.fill(0)  # The grid has a copy.
    assert all(np.array_equal(order, orders[0]) for order in orders)
    assert np.array_equal(visits(cells, points[:20], 0.1, 3000), within(points, points[:20], 0.1))


def test_a_query_is_an_ordinary_loop(rng):
    points = rng.rand(150, 2).astype(np.float32)

    class Swarm:
        def __init__(self):
            self.cells = kg.HashGrid(0.5)

        @kg.func
        def has_multiple(self, p, factor):
            for j in self.cells.query(p, 0.1):  # noqa: SIM110
                if j % factor == 0:
                    return True
            return False

        @kg.kernel
        def run(self, x, out):
            i, seen, pairs, ended = kg.tid(), 0, 0, 0
            for j in self.cells.query(x[i], 0.4):
                if j % 2:
                    continue
                seen += 1
                if seen == 25:
                    break
            else:
                ended = 1
            for j in self.cells.query(x[i], 0.1):
                for _ in self.cells.query(x[j], 0.1):
                    pairs += 1
            out[i] = kg.vec4i(seen, ended, pairs, self.has_multiple(x[i], 5))

    (swarm := Swarm()).cells.build(points)
    swarm.run[150](kg.array(points, kg.vec2), out := kg.zeros(150, kg.vec4i))
    near, even = within(points, points, 0.1), within(points, points, 0.4)[:, ::2].sum(1)
    expected = [np.minimum(even, 25), even < 25, near @ near.sum(1), near[:, ::5].any(1)]
    assert np.array_equal(out.numpy().T, expected) and 0 < expected[1].sum() < 150


RADIUS = 0.3


@kg.func
def pull(state, offset):
    """A sum, and a product, which reverse mode has to go through backward."""
    weight = RADIUS**2 - kg.length_sq(offset)
    return state[0] + weight * offset, state[1] * (1.0 + weight)


@kg.kernel
def by_grid(cells: kg.HashGrid, x: kg.Array[kg.vec3], moved: kg.Array[kg.vec3]):
    i, state = kg.tid(), (kg.vec3(), 1.0)
    for j in cells.query(x[i], RADIUS):
        state = pull(state, x[j] - x[i])
    moved[i] = x[i] + state[0] * state[1]


def by_numpy(x, steps):
    for _ in range(steps):
        offsets = x - x[:, None]
        weights = RADIUS**2 - (offsets**2).sum(-1)
        weights *= weights.real >= 0
        x = x + (weights[..., None] * offsets).sum(1) * (1 + weights).prod(1)[:, None]
    return x


@pytest.mark.parametrize("mode", ["reverse", heavy("checkpointed"), heavy("forward")])
def test_derivatives_with_a_rebuild_at_each_step_and_before_backward(rng, mode):
    start, direction, weights = 0.7 * (rng.rand(3, 32, 3) - 0.5)
    x = kg.array(start, kg.vec3d, requires_grad=True)
    cells, state, moved = kg.HashGrid(RADIUS), kg.zeros_like(x), kg.zeros_like(x)
    seed = {"param": [x], "seed": [kg.array(direction, kg.vec3d)], "loss": state}
    with kg.FwdMode(**seed) if mode == "forward" else kg.Tape(checkpoint=mode != "reverse") as tape:
        state.assign(x)
        for _ in range(4):
            cells.build(state)
            by_grid[32](cells, state, moved)
            state.assign(moved)
    expected = by_numpy(start + 1e-30j * direction, 4)  # a complex step
    np.testing.assert_allclose(state.numpy(), expected.real, rtol=1e-9)
    if mode == "forward":
        np.testing.assert_allclose(state.dual.numpy(), expected.imag * 1e30, rtol=1e-8)
        return
    cells.cell_size = 5.0
    cells.build(kg.zeros(7, kg.vec3d))
    moved.fill(0)
    tape.backward(grads={state: weights})
    assert (x.grad.numpy() * direction).sum() == pytest.approx(
        (expected.imag * weights).sum() * 1e30, rel=1e-8
    )


def test_bad_input_is_refused_and_the_last_build_stays():
    for size in (0, -1.0, np.nan, np.inf):
        with pytest.raises(ValueError, match="cell_size must be positive"):
            kg.HashGrid(size)
    with pytest.raises(TypeError, match="cell_size must be a number"):
        kg.HashGrid("1")
    cells, points = kg.HashGrid(1.0), np.array([[0, 0], [0.5, 0], [3, 3]], np.float32)
    with pytest.raises(kg.CompileError, match="before it has been built"):
        visits(cells, points, 1.0, 3)
    cells.build(points)
    with pytest.raises(TypeError, match="only in a kernel"):
        cells.query(kg.vec2(), 1.0)
    for bad in (np.nan, -np.inf):
        with pytest.raises(ValueError, match="finite points, but point 1 is"):
            cells.build(np.array([[0, 0], [0, bad], [bad, 0]], np.float32))
    for bad in (kg.zeros(3), kg.zeros(3, kg.vec4), kg.zeros((3, 3), kg.vec2), kg.zeros((), kg.mat22)):
        with pytest.raises(ValueError, match="vec2 or vec3"):
            cells.build(bad)
    with pytest.raises(TypeError, match="f32 or f64"):
        cells.build(kg.zeros(3, kg.vec2i))
    with pytest.raises(kg.CompileError, match="holds 2-D points, but is queried with a 3-D one"):
        visits(cells, np.zeros((1, 3), np.float32), 1.0, 3)
    assert np.array_equal(visits(cells, points, 1.0, 3), within(points, points, 1.0))


@pytest.mark.cuda
def test_a_query_runs_on_the_device_of_the_points():
    (cells := kg.HashGrid(1.0)).build(kg.zeros(3, kg.vec2, "cpu"))
    with pytest.raises(ValueError, match=r"`hash_grid.points` is on cpu"):
        visits(cells, np.zeros((1, 2), np.float32), 1.0, 3)


def test_a_jacobian_leaves_the_build_as_it_was():
    cells, x = kg.HashGrid(1.0), kg.zeros(3, kg.vec2, requires_grad=True)
    cells.build(x[:1])
    kg.jacobian(lambda x: cells.build(x) or x.copy(), inputs=[x])
    assert len(cells.order) == 1
