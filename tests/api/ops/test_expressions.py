"""Whole-array expressions, against NumPy and central differences."""

import logging
import operator
import subprocess
import sys
import weakref

import numpy as np
import pytest
from conftest import heavy
from differences import assert_close, check_program, constant, integers, marked_line, parameter

import kerngrad as kg
from kerngrad.jit.launch import KernelLaunch


def same(actual, expected, dtype=None):
    assert isinstance(actual, kg.Array) and (dtype is None or actual.dtype == dtype)
    assert actual.numpy().shape == np.shape(expected)
    np.testing.assert_array_equal(actual.numpy(), expected)


def check_both_modes(program, reference, values, dtypes=None):
    check_program(program, reference, values, dtypes)
    dtypes = dtypes or [kg.f64] * len(values)
    seeds = [np.random.RandomState(n).randn(*np.shape(value)) for n, value in enumerate(values)]
    arrays = list(map(constant, values, dtypes))
    with kg.FwdMode(param=arrays, seed=list(map(constant, seeds, dtypes))):
        result = program(*arrays)
    ahead, behind = (
        reference(*[np.array(x + h * seed) for x, seed in zip(values, seeds, strict=True)])
        for h in (1e-6, -1e-6)
    )
    assert_close(result.dual, (ahead - behind) / 2e-6)


@pytest.fixture
def compiles(caplog):
    """Gives the number of compilations and loads from the disk since it was last called."""
    caplog.set_level(logging.DEBUG, "kerngrad")

    def count():
        number = len(caplog.records)
        caplog.clear()
        return number

    return count


@pytest.fixture
def launches(monkeypatch):
    """A list that collects the launches as they run."""
    seen, run = [], KernelLaunch.execute
    monkeypatch.setattr(KernelLaunch, "execute", lambda self, *args: (seen.append(self), run(self, *args))[1])
    yield seen
    seen.clear()


@kg.struct
class Grain:
    position: kg.vec2
    mass: float
    count: int
    alive: bool


@kg.struct
class Complex:
    re: float
    im: float

    @kg.func
    def __mul__(self, other):
        return Complex(self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re)


def grains(n):
    return kg.array([Grain((k, -k), 0.5 * k, k, k % 2 == 1) for k in range(n)])


# Operators


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", *map(heavy, ["floordiv", "mod", "pow"])])
def test_arithmetic_in_plain_reflected_and_in_place_form(name, rng):
    plain, in_place = getattr(operator, name), getattr(operator, f"i{name}")
    a, b = rng.uniform(0.5, 3, (2, 19))
    x = constant(a)
    assert_close(plain(x, constant(b)), plain(a, b), 1e-14)
    assert_close(plain(1.75, x), plain(1.75, a), 1e-14)
    assert in_place(x, 1.25) is x
    assert_close(x, plain(a, 1.25), 1e-14)


def test_integers_booleans_and_signs():
    a = np.arange(-6, 7, dtype=np.int32)
    x = kg.array(a)
    same(~(x << 2 | 1) ^ (x >> 1 & 5), ~(a << 2 | 1) ^ (a >> 1 & 5), kg.i32)
    same(abs(-x) ** 3 // 4 % 5, abs(a) ** 3 // 4 % 5, kg.i32)
    same(~(x > 2) & (x != 0), (a <= 2) & (a != 0), kg.bool)
    assert +x is not x


def test_comparisons_give_booleans():
    a, b = np.array([1, 2, 3, np.nan]), np.array([2, 2, 2, np.nan])
    for compare in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge):
        same(compare(constant(a), constant(b)), compare(a, b), kg.bool)
    assert constant(1.0) < 2 and (constant(a) == "a") is False


def test_arrays_are_still_keys_by_identity():
    x, y = parameter([1.0, 2.0]), parameter([1.0, 2.0])
    assert {x: "x", y: "y"}[y] == "y" and len({x, y, x}) == 2
    with kg.Tape() as tape:
        u, v = x * y, x * y
    tape.backward(grads={u: [1, 0], v: [0, 10]})
    same(x.grad, [1, 20])


def test_a_power_of_a_negative_base_has_a_slope():
    check_both_modes(lambda x: x**2 + x**3, lambda x: x**2 + x**3, [np.array([-2.0, 0.0, 1.5])])
    same(constant([4.0, 0.0, -np.inf]) ** 0.5, [2, 0, np.inf])


def test_types_promote_as_in_kernels():
    single, double, small, whole = (kg.ones(2, t) for t in (kg.f32, kg.f64, kg.u8, kg.i64))
    same(single * 0.1, [np.float32(0.1)] * 2, kg.f32)
    same(double * 0.1, [0.1] * 2, kg.f64)
    same(single * np.float64(0.1), [0.1] * 2, kg.f64)
    same(single + double, [2, 2], kg.f64)
    same(small + 255, [0, 0], kg.u8)
    same(small * 0.5, [0.5, 0.5], kg.f32)
    same(whole / 4, [0.25, 0.25], kg.f32)
    same(whole * 2**40 + small, [2**40 + 1] * 2, kg.i64)
    single += double
    same(single, [2, 2], kg.f32)


def test_vectors_matrices_and_quaternions(rng):
    def program(m, v, s):
        return (m @ v) * v / s + kg.vec3(1, 2, 3) * s

    def reference(m, v, s):
        return np.einsum("ij,nj->ni", m, v) * v / s[:, None] + np.outer(s, [1, 2, 3])

    values = [rng.randn(3, 3), rng.randn(4, 3), rng.uniform(1, 2, 4)]
    check_program(program, reference, values, [kg.mat33d, kg.vec3d, kg.f64])
    i, j = kg.full(2, kg.quat(1, 0, 0, 0)), kg.quat(0, 1, 0, 0)
    same(i * j, [[0, 0, 1, 0]] * 2, kg.quat)
    same(j * i, [[0, 0, -1, 0]] * 2, kg.quat)
    same(kg.ones(1, kg.vector(5, kg.u8)) > 0, [[True] * 5], kg.vector(5, kg.bool))


@pytest.mark.parametrize(
    "shapes", [((3,), (3,)), ((2, 3), (3,)), ((3,), (2, 3, 4)), ((2, 1, 2, 3), (3, 3, 4))]
)
def test_the_product_of_matrices_of_numbers(shapes, rng):
    check_program(operator.matmul, operator.matmul, [rng.randn(*shape) for shape in shapes])


def test_a_struct_brings_its_own_operators():
    z = kg.array([Complex(1, 2), Complex(0, 1)], Complex.astype(kg.f64))
    square = z * z
    assert square.dtype is z.dtype
    same(square.re, [-3, -1])
    z *= Complex(0, 1)
    same(z.im, [1, 0])
    same(z == Complex(-1, 0), [False, True])


# Broadcasting


def test_any_shapes_and_strides_broadcast(rng):
    def operand(shape):
        shape = [n if rng.rand() < 0.7 else 1 for n in shape]
        padding = rng.randint(0, 2, 3) * [1, 1, 0]
        data = rng.randint(-99, 99, shape + padding).astype(np.float64)
        index = tuple(slice(n) for n in shape)
        index = (slice(None, None, -1), ...) if rng.rand() < 0.2 and not padding.any() else index
        return data[index], constant(data)[index]

    for _ in range(60):
        shape = rng.randint(1, 4, 3)
        (a, x), (b, y) = operand(shape), operand(shape)
        same(x - y, a - b)


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 1), (5,)),
        ((2, 1, 9), (1, 3, 1)),
        ((), (2, 2)),
        ((2, 3, 1, 2, 2), (2, 3, 1, 2, 2)),
        ((2, 1, 3, 1, 2, 1), (2, 1, 2, 1, 3)),
    ],
)
def test_a_broadcast_operand_gets_the_sum(shapes, rng):
    check_both_modes(operator.mul, operator.mul, [rng.randn(*shape) for shape in shapes])


def test_many_axes_in_place(rng):
    def update(x, y):
        x *= y
        return x

    check_program(update, update, [rng.randn(2, 2, 2, 2, 2), rng.randn(2, 1, 2, 1, 2)])


def test_empty_arrays():
    same(kg.zeros((0, 3)) * kg.ones(3), np.zeros((0, 3)), kg.f32)
    same(kg.sin(kg.zeros((2, 0), kg.f64)) > kg.ones(1), np.zeros((2, 0)), kg.bool)
    same(kg.zeros((0, 2, 1, 2, 1)) + kg.ones((2, 1, 2)), np.zeros((0, 2, 2, 2, 2)))
    same(kg.sum(kg.zeros((0, 2)), axis=0), [0, 0])
    same(kg.mean(kg.zeros(0)), np.nan)
    same(kg.gather(kg.zeros((0, 2)), []), np.zeros((0, 2)))
    assert kg.all(kg.zeros(0)) and not kg.any(kg.zeros(0))


def test_a_new_shape_or_number_compiles_nothing(compiles):
    def run(rows, columns, number):
        x, row = kg.ones((rows, columns), requires_grad=True), kg.ones(columns, requires_grad=True)
        with kg.Tape() as tape:
            y = kg.clamp(x * row, 0, number) ** number
            y += number
            loss = kg.mean(kg.gather(kg.max(y, axis=1), kg.zeros(columns, int)))
        tape.backward(loss)
        assert loss.item() == 1 + number
        assert_close(kg.sum(row.grad), number, 1e-6)

    run(3, 4, 2)
    assert compiles()
    for arguments in [(7, 2, 3), (2, 70, 2.5), (1, 4, 2), (3, 1, 2), (1, 1, 1.5), (8192, 2, 2)]:
        run(*arguments)
        assert not compiles(), arguments


def test_where_the_extents_of_one_lie_compiles_nothing(compiles):
    x = kg.ones((2, 3, 4, 5))
    (x + kg.ones((1, 3, 4, 5))).numpy()
    compiles()
    for shape in [(2, 1, 4, 5), (2, 3, 1, 5), (1, 1, 1, 5), (1, 3, 1, 5)]:
        same(x + kg.ones(shape), np.full(x.shape, 2))
    assert not compiles()


def test_rows_are_long_and_loads_are_contiguous(launches):
    x = kg.ones((100, 7, 3))
    for other in (x.copy(), kg.ones(3), kg.ones((100, 1, 1)), kg.ones((100, 1, 3)), kg.ones((1, 1, 1))):
        (x * other).numpy()
    assert [launch.dim for launch in launches] == [
        (1, 1, 2100),
        (1, 700, 3),
        (100, 1, 21),
        (100, 7, 3),
        (1, 1, 2100),
    ]
    for launch in launches:
        assert all(view.layout.strides[-1:] in ((), (4,)) for view in launch.views)


@pytest.mark.cpu_only
def test_a_warm_process_imports_no_compiler(tmp_path):
    script = tmp_path / "warm.py"
    script.write_text(
        "import sys, kerngrad as kg\n"
        "x = kg.ones(3, kg.vector(5), requires_grad=True)\n"
        "with kg.Tape() as tape:\n"
        "    loss = kg.sum(kg.length(2 * x))\n"
        "tape.backward(loss)\n"
        "print(round(loss.item() ** 2), 'xdsl' in sys.modules)\n"
    )
    runs = [subprocess.run([sys.executable, script], capture_output=True, text=True) for _ in range(2)]
    assert [run.stdout for run in runs] == ["180 True\n", "180 False\n"], runs[-1].stderr


def test_results_are_freed_without_the_collector():
    x = kg.ones((2, 2))
    x + x
    reference = weakref.ref((x + x).views[0].buffer)
    assert reference() is None


# Reading before writing


def test_operands_are_read_before_anything_is_written(rng):
    def update(x):
        x[1:] += x[:-1]
        x *= x[::-1]
        x -= x[0]
        x += x
        return x

    check_both_modes(update, update, [rng.randn(20)])


def test_only_an_operand_that_would_change_is_copied(launches):
    v = kg.array(np.arange(12.0).reshape(4, 3), kg.vec3d)
    v.x += v.y
    v[::2] -= v[1::2]
    v *= v
    expected = np.arange(12.0).reshape(4, 3)
    expected[:, 0] += expected[:, 1]
    expected[::2] -= expected[1::2]
    same(v, expected**2)
    assert {view.buffer for launch in launches for view in launch.views} == {v.views[0].buffer}


def test_a_checkpointed_tape(rng):
    def program(xp, x, k):
        for _ in range(9):
            x = x + xp.sin(x) * k
            x[1:] -= x[:-1] * k
        return x

    values = [rng.randn(6), np.array(0.2)]
    check_program(lambda *xs: program(kg, *xs), lambda *xs: program(np, *xs), values, checkpoint=True)


def test_a_hessian_vector_product(rng):
    x, v = rng.randn(2, 5)
    (product,) = kg.hvp(lambda x: kg.sum(x**3) * kg.mean(x), [parameter(x)], [constant(v)])
    assert_close(product, 6 * x * v * x.mean() + 3 * x**2 * v.mean() + (3 * x**2 * v).mean(), 1e-12)


# NumPy


def test_numpy_operands_on_either_side_keep_the_derivative(rng):
    data = rng.uniform(1, 2, (2, 3))

    def program(x):
        return data * x - x / data[0] + np.float64(2) * x + (np.array(3.0) - x)

    check_both_modes(program, program, [rng.randn(3)])
    same(data[0] < constant([0, 3, 0]), [False, True, False], kg.bool)
    check_program(lambda x: data @ x, lambda x: data @ x, [rng.randn(3)])


def test_numpy_data_lines_up_with_the_components(rng):
    a, m = rng.randn(2, 3, 3)
    points = constant(a, kg.vec3d)
    same(points - m, a - m, kg.vec3d)
    same(m[0] - points, m[0] - a, kg.vec3d)
    same(points * m[:, :1], a * m[:, :1], kg.vec3d)
    assert_close(m @ points, a @ m.T, 1e-14)
    assert_close(kg.dot(points, m[0]), a @ m[0], 1e-14)
    with pytest.raises(ValueError, match=r"must be \(3,\), or 1 for a number, but its shape is \(4,\)"):
        kg.zeros(4, kg.vec3) * np.ones(4)


def test_numpy_s_own_functions_still_read_arrays():
    x, total = parameter([1.0, -2.0]), np.ones(2)
    alias = total
    total += x
    assert total is alias and total.tolist() == [2, -1]
    for result, expected in [(np.abs(x), [1, 2]), (np.add(x, 1), [2, -1]), (np.sum(x), -1), (np.max(x), 1)]:
        assert not isinstance(result, kg.Array) and result.tolist() == expected
    assert np.add(total, total, out=np.zeros(2), where=x > 0).tolist() == [4, 0]
    with pytest.raises(TypeError):
        np.sin(total, out=x)
    with kg.Tape(), pytest.raises(kg.GradientError, match="into a NumPy array"):
        total += x


@pytest.mark.cpu_only
def test_numpy_data_that_shares_the_target_is_read_first():
    data = np.arange(40.0)
    x = kg.asarray(data)
    x += data[::-1]
    assert data.tolist() == [39] * 40


# Built-ins


def test_built_ins_apply_to_each_element(rng):
    def program(x, y):
        return kg.where(x > 0, kg.atan2(x, y), kg.min(x, y, -0.5)) + kg.clamp(kg.exp(x), high=2, low=y)

    def reference(x, y):
        least = np.minimum(np.minimum(x, y), -0.5)
        return np.where(x > 0, np.arctan2(x, y), least) + np.minimum(np.maximum(np.exp(x), y), 2)

    check_both_modes(program, reference, [rng.randn(11), rng.randn(11)])
    same(kg.where(constant([0, 2]), 1, 0), [0, 1], kg.i32)
    same(kg.bit_cast(kg.ones(1), kg.u32), [0x3F800000], kg.u32)
    same(kg.where(integers([1, 0, 1]), grains(3), Grain(mass=9)).mass, [0, 9, 1])


def test_built_ins_on_vectors_and_matrices(rng):
    def program(u, v):
        return kg.length(u) * kg.dot(kg.cross(u, v), kg.vec3(1, 2, 3)) + kg.trace(kg.outer(u, v))

    def reference(u, v):
        return np.linalg.norm(u, axis=1) * (np.cross(u, v) @ [1, 2, 3]) + u @ v

    check_program(program, reference, [rng.randn(5, 3), rng.randn(3)], [kg.vec3d] * 2)


def test_a_built_in_with_several_results(rng):
    a = rng.randn(3, 2, 2)
    a += a.transpose(0, 2, 1)
    w, q = kg.eigh(constant(a, kg.mat22d))
    assert (w.dtype, q.dtype) == (kg.vec2d, kg.mat22d)
    assert_close(w, np.linalg.eigvalsh(a), 1e-13)


def test_a_func_on_the_host_is_one_launch_as_python_and_by_map(rng, launches):
    @kg.func
    def spring(d: kg.vec2, k: float) -> float:
        return k * (kg.length(d) - 1.0) ** 2

    d = rng.randn(6, 2)
    for call in (spring, lambda *operands: kg.map(spring, *operands)):
        launches.clear()
        assert_close(call(constant(d, kg.vec2d), 3.0), 3 * (np.linalg.norm(d, axis=1) - 1) ** 2, 1e-14)
        assert len(launches) == 1


def test_map_takes_lambdas_types_and_tuples(rng):
    check_program(
        lambda x, y: kg.map(lambda a, b: a * b if a > b else a - b, x, y),
        lambda x, y: np.where(x > y, x * y, x - y),
        [rng.randn(3, 1), rng.randn(4)],
    )
    x = kg.arange(3)
    same(kg.map(kg.vec2, x, 7), [[0, 7], [1, 7], [2, 7]], kg.vec2)
    same(kg.map(kg.mean, kg.map(kg.vec2, x, 7)), [3.5, 4, 4.5])
    same(kg.map(Complex, 1, x).im, [0, 1, 2], kg.f32)
    same(kg.map(lambda n: Complex(1, n), x).im, [0, 1, 2], kg.f32)
    half, odd = kg.map(lambda n: (n / 2, n % 2 == 1), x)
    same(half, [0, 0.5, 1], kg.f32)
    same(odd, [False, True, False], kg.bool)


def test_map_follows_what_the_function_captures():
    def scaled(n):
        return n * factor

    for factor, dtype in [(2, kg.i32), (0.5, kg.f32), (3, kg.i32)]:
        same(kg.map(scaled, kg.arange(2)), [0, factor], dtype)


# Reductions


@pytest.mark.parametrize("name", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, heavy({"axis": -1}), {"axis": (0, 2), "keepdims": True}])
def test_reductions_along_axes(name, options, rng):
    ours, theirs = getattr(kg, name), getattr(np, name)
    check_both_modes(lambda x: ours(x, **options), lambda x: theirs(x, **options), [rng.randn(2, 3, 4)])


def test_reductions_of_many_axes_and_of_none(rng):
    a = rng.randint(0, 9, (2, 3, 2, 1, 2, 3)).astype(np.float64)
    same(kg.sum(constant(a), (1, 4)), a.sum((1, 4)))
    same(kg.min(constant(a), axis=1), a.min(1))
    one = constant(2.0)
    assert all(f(one) is not one and f(one).item() == 2 for f in (kg.sum, kg.mean, kg.min))
    check_program(lambda a, b: kg.sum([a, a * b]), lambda a, b: a + a * b, [2.0, 3.0])


@pytest.mark.cpu_only
def test_millions_of_single_precision_terms(rng):
    a = rng.uniform(0, 1, (2_000_000, 2)).astype(np.float32)
    x, wide = kg.array(a), a.astype(np.float64)
    assert_close(kg.sum(x), wide.sum(), 1e-6)
    assert_close(kg.mean(x, axis=0), wide.mean(0), 1e-6)
    assert_close(kg.sum(x.reshape(2, -1), axis=1), wide.reshape(2, -1).sum(1), 1e-6)


def test_a_long_sum_does_not_ignore_small_terms():
    a = np.ones((2, 2000), np.float32)
    a[:, 0] = 2**24
    assert_close(kg.sum(kg.array(a), axis=1), [2**24 + 1999] * 2, 1e-6)
    assert_close(kg.sum(kg.array(a)), 2**25 + 3998, 1e-6)


def test_reductions_of_other_elements():
    same(kg.sum(kg.full(300, 255, kg.u8)), 76500, kg.i64)
    same(kg.mean(kg.arange(4) > 0), 0.75, kg.f32)
    points = kg.array([[1, 6], [3, 2]], kg.vec2)
    same(kg.mean(points), [2, 4], kg.vec2)
    same(kg.min(points), [1, 2], kg.vec2)
    assert kg.any(points > 5) and not kg.all(points > 1)
    same(kg.all(points > 1, axis=()), [False, True], kg.bool)
    assert kg.sum(grains(4)).item() == Grain((6, -6), 3, 6, True)


def test_an_extreme_has_one_winner_and_keeps_nan():
    a = np.zeros(5000)
    a[[17, 4000]] = 1
    x = parameter(a)
    with kg.Tape() as tape:
        top = kg.max(x)
    tape.backward(top)
    assert top.item() == 1 and sorted(x.grad.numpy()[[17, 4000]]) == [0, 1] and x.grad.numpy().sum() == 1
    x[4999] = np.nan
    same(kg.max(x), np.nan)


# Gather and scatter


def test_gather_rows_cells_and_structs(rng):
    index = np.array([[2, 0], [2, 2]])
    check_both_modes(lambda x: kg.gather(x, index), lambda x: x[index], [rng.randn(3, 5)])
    cells = kg.array(index, kg.vec2i)
    check_program(
        lambda x: kg.gather(x, cells), lambda x: x[[2, 2], [0, 2]], [rng.randn(3, 3, 2)], [kg.vec2d]
    )
    assert kg.gather(grains(4), 3).item() == Grain((3, -3), 1.5, 3, True)
    same(kg.gather(np.array([5, 6, 7]), kg.array([2, 1], kg.u8)), [7, 6], kg.i64)


def test_scatter_and_scatter_add_broadcast_their_values(rng):
    def program(target, row, column):
        kg.scatter(target, row, [3, 0])
        kg.scatter_add(target, column, integers([1, 0, 1]))
        return target

    def reference(target, row, column):
        target[[3, 0]] = row
        np.add.at(target, [1, 0, 1], column)
        return target

    check_both_modes(program, reference, [rng.randn(4, 2), rng.randn(2), rng.randn(3, 1)])


def test_scatter_host_values_and_structs():
    counts, points, bins = kg.zeros(3, int), kg.ones((2, 2), kg.vec2), kg.zeros(2, Grain)
    kg.scatter_add(counts, 1, [[2, 2], [0, 2]])
    same(counts, [1, 0, 3])
    kg.scatter(points, [[5, 6]], kg.array([[1, 0]], kg.vec2i))
    kg.scatter(points, 0, 0)
    same(points, [[[0, 0], [0, 0]], [[5, 6], [1, 1]]])
    kg.scatter_add(bins, grains(4), [0, 1, 0, 1])
    assert [x.item() for x in bins] == [Grain((2, -2), 1, 2, False), Grain((4, -4), 2, 4, True)]
    kg.scatter(bins, Grain(count=7), [1])
    assert bins[1].item() == Grain(count=7)


def test_scatter_reads_its_values_and_its_index_first(rng):
    order = rng.permutation(30)

    def program(x):
        kg.scatter(x, x, order)
        return x

    check_program(program, lambda x: x[np.argsort(order)], [rng.randn(30)])
    index = integers(order)
    kg.scatter(index, kg.arange(30), index)
    same(index, np.argsort(order))


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda: kg.gather(kg.ones(3), [0, 3]), "index 3 is out of bounds for source, which has shape (3,)"),
        (
            lambda: kg.gather(kg.ones((3, 2)), [-1]),
            "index -1 is out of bounds for source, which has shape (3, 2)",
        ),
        (
            lambda: kg.scatter_add(kg.ones(3), 1, [7]),
            "index 7 is out of bounds for target, which has shape (3,)",
        ),
    ],
)
def test_a_bad_index(action, message):
    with pytest.raises(kg.BoundsError) as raised:
        action()
        kg.synchronize()
    assert raised.value.message == message and [f.filename for f in raised.value.frames] == [__file__]


# Errors


def read_only():
    data = np.ones(3)
    data.flags.writeable = False
    return kg.asarray(data)


@pytest.mark.parametrize(
    "action, error, message",
    [
        (lambda: kg.ones(3) + kg.ones((2, 4)), ValueError, r"shapes \(3,\) and \(2, 4\) cannot be broadcast"),
        (lambda: operator.iadd(kg.ones(3), kg.ones((1, 3))), ValueError, r"broadcast to shape \(3,\)"),
        (lambda: operator.iadd(kg.arange(3), 0.5), TypeError, "must be an i32.*astype"),
        (lambda: operator.iadd(read_only(), 1), ValueError, "read-only"),
        (lambda: kg.ones(3) + [1, 2, 3], TypeError, "unsupported operand"),  # noqa: RUF005
        (lambda: kg.ones(3) + np.ones(3, complex), TypeError, "complex128"),
        (lambda: kg.ones(3) & 1, TypeError, "`&` takes integers"),
        (lambda: kg.ones(3, kg.u8) + 300, ValueError, "300, which does not fit in u8"),
        (lambda: kg.ones(3, kg.u32) + kg.arange(3), TypeError, "signed and unsigned.*astype"),
        (lambda: kg.ones(3, kg.vec2) + kg.ones(3, kg.vec3), TypeError, "vec2f and vec3f"),
        (lambda: kg.ones(3, kg.mat22) * kg.ones(3, kg.vec2), TypeError, "Use @"),
        (lambda: kg.ones((2, 3)) @ kg.ones(2), ValueError, r"do not match for `@`: \(2, 3\) and \(2,\)"),
        (lambda: grains(2) + 1, TypeError, "not a Grain"),
        (lambda: kg.length(kg.ones(3)), TypeError, "must be a vector, not an f32"),
        (lambda: kg.sin(kg.ones(3), 2), TypeError, "too many positional"),
        (lambda: kg.sum(kg.ones(3), axis=1), ValueError, "has no axis 1"),
        (lambda: kg.sum(kg.ones(3), axis=(0, -1)), ValueError, "twice"),
        (lambda: kg.sum(kg.ones(3), axis=0.5), TypeError, "axis must be"),
        (lambda: kg.max(kg.ones(0)), ValueError, "at least one element"),
        (lambda: kg.gather(kg.ones(3), kg.ones(3)), TypeError, "must hold integers"),
        (lambda: kg.gather(kg.ones(3), kg.ones(3, kg.vec2i)), ValueError, "too few axes"),
        (lambda: kg.gather(kg.ones((2, 2)), (kg.arange(2),) * 2), TypeError, "integer vectors"),
        (lambda: kg.scatter(np.ones(3), 1, [0]), TypeError, "must be a kg.Array"),
        (lambda: kg.scatter(read_only(), 1, [0]), ValueError, "read-only"),
        (lambda: kg.scatter(kg.ones(3), kg.ones(3), [0, 1]), ValueError, r"broadcast to shape \(2,\)"),
        (lambda: kg.scatter(kg.arange(3), kg.ones(1), [0]), TypeError, "must be an i32.*astype"),
        (lambda: kg.scatter_add(grains(2), kg.ones(1), [0]), TypeError, "does not convert to Grain"),
        (lambda: kg.map(kg.ones(3), 1), TypeError, "takes a function"),
        (lambda: kg.map(lambda x: None, kg.ones(3)), TypeError, "must return a number"),
    ],
)
def test_errors_are_in_the_user_s_terms(action, error, message):
    with pytest.raises(error, match=message) as raised:
        action()
    assert "File" not in str(raised.value)


def test_an_error_in_a_mapped_function_is_at_its_line():
    def broken(x):
        return x.mass  # <- broken

    with pytest.raises(kg.CompileError, match="no attribute `mass`") as raised:
        kg.map(broken, kg.ones(2))
    assert [frame.lineno for frame in raised.value.frames] == [marked_line("broken")]


@pytest.mark.cuda
def test_arrays_on_two_devices():
    with pytest.raises(ValueError, match="one array is on cuda and another on cpu"):
        kg.ones(2) + kg.ones(2, device="cpu")
    assert kg.where(kg.ones(2, device="cpu"), np.ones(2), 0).device == "cpu"


@kg.struct
class Weighted:
    weight: float


@kg.kernel
def add_square(v: kg.vec2, loss: kg.Array[float]):
    loss[()] += v.x * v.x


@pytest.mark.parametrize(
    "copy",
    [
        lambda x: add_square[1]((x, 1.0), kg.zeros(())),
        lambda x: kg.vec2(x, 1.0),
        lambda x: kg.mat22([[1.0, 0.0], [0.0, x]]),
        lambda x: kg.vec2().__setitem__(0, x),
        lambda x: kg.array([Weighted(x)]),
        lambda x: kg.zeros(3, Weighted).fill(Weighted(x)),
    ],
)
def test_a_host_value_refuses_to_drop_a_derivative(copy):
    x = kg.array(2.0, requires_grad=True)
    with pytest.raises(kg.GradientError, match="would be lost"):
        copy(x)
    with kg.Tape():
        with pytest.raises(kg.GradientError, match="would be lost"):
            copy(x * 2.0)
        copy(kg.detach(x))
        with kg.no_grad():
            copy(x)


def test_the_components_of_a_vector_may_be_joined_as_arrays():
    x, loss = kg.array(2.0, requires_grad=True), kg.zeros(())
    with kg.Tape(loss=loss):
        add_square[1](kg.array([x, 1.0], kg.vec2), loss)
    assert x.grad.item() == 4.0
