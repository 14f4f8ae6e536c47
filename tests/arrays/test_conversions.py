"""Arrays on their way to NumPy, Python and other libraries, and host data on its way into arrays."""

import collections
import math
import statistics

import numpy as np
import pytest

import kerngrad as kg

X = np.array([1.0, 2.0, 3.0])


@pytest.fixture(params=["reverse", "forward"])
def live(request):
    x = kg.array(X, requires_grad=True)
    with kg.Tape() if request.param == "reverse" else kg.FwdMode(param=x):
        yield x.copy()


def scipy(module):
    return pytest.importorskip(f"scipy.{module}")


def store(index, value):
    np.zeros(3)[index] = value


def add_to(data, value):
    data += value


CONVERSIONS = {
    "ufunc": (np.arctan, "kg.atan"),
    "operator": (lambda y: np.multiply(y, 2), r"operator \*"),
    # As np.add.reduce calls it, which would leak its argument when that raises.
    "reduction": (lambda y: y.__array_ufunc__(np.add, "reduce", y), "kg.sum"),
    "function": (np.mean, "kg.mean"),
    "norm": (np.linalg.norm, "kg.length"),
    "keyword": (lambda y: np.average(X, weights=y), ""),
    "sequence": (lambda y: np.concatenate([X, y]), ""),
    "full_like": (lambda y: np.full_like(y, y[0]), ""),
    "full": (lambda y: np.full(3, y[0]), ""),
    "array": (np.array, ""),
    "list": (lambda y: np.array(list(y)), ""),
    "list in a function": (lambda y: np.sum([y[0], y[1]]), "kg.sum"),
    "scalar type": (lambda y: np.float32(y[0]), ""),
    "method": (X.dot, ""),
    "slice": (lambda y: store(..., y), ""),
    "in place": (lambda y: add_to(np.zeros(3), y), "make that a kg.Array"),
    "at": (lambda y: np.add.at(np.zeros(3), [0, 0, 1], y), ""),
    "copyto": (lambda y: np.copyto(np.zeros(3), y), "assign"),
    "float": (lambda y: float(y[0]), ""),
    "complex": (lambda y: complex(y[0]), ""),
    "math": (math.fsum, ""),
    "statistics": (statistics.fmean, ""),
    "format": (lambda y: "%f" % y[0], ""),  # noqa: UP031
    "vector": (lambda y: kg.vec3(y[0]), "kg.array"),
    "scalar": (lambda y: kg.f32(y[0]), ""),
    "deque": (lambda y: kg.array(collections.deque(y)), ""),
    "dlpack": (lambda y: y.__dlpack__(), ""),
    "scipy ufunc": (lambda y: scipy("special").erf(y), "kg.erf"),
    "scipy function": (lambda y: scipy("linalg").solve(np.eye(3), y), ""),
    "scipy matrix": (lambda y: scipy("sparse").identity(3, format="csr") @ y, ""),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_an_implicit_conversion_of_a_live_array_is_refused(name, live):
    convert, own = CONVERSIONS[name]
    with pytest.raises(kg.GradientError, match=own or None) as caught:
        convert(live)
    assert all(way in str(caught.value) for way in (".numpy()", ".item()", "kg.detach"))
    with kg.no_grad():
        convert(live)
    convert(kg.detach(live))


def test_numpy_wraps_the_refusal_to_set_one_of_its_elements(live):
    with pytest.raises((ValueError, kg.GradientError)) as caught:
        store(0, live[0])
    assert isinstance(caught.value.__cause__ or caught.value, kg.GradientError)


def test_what_has_no_float_result_still_works(live):
    assert np.isfinite(live).all() and not np.isnan(live).any() and np.all(live) and np.greater(live, 0).all()
    assert np.allclose(live, X) and np.array_equal(X, live) and np.allclose(list(live), X)
    assert (np.shape(live), np.ndim(live), np.argmax(live), np.count_nonzero(live)) == ((3,), 1, 2, 3)
    assert np.zeros_like(live).tolist() == np.full_like(live, 0.0).tolist() == [0, 0, 0]
    assert np.asarray(live, int).tolist() == [1, 2, 3] and "3." in np.array2string(live.numpy()) + repr(live)
    assert (f"{live[1]:.1f}", int(live[1]), bool(live[1]), bool(live[1] == 2)) == ("2.0", 2, True, True)
    assert live[1].item() == pytest.approx(2) and kg.HashGrid(live[1]).cell_size == 2
    np.testing.assert_allclose(live, X)
    np.testing.assert_array_equal(live, X)
    kg.suspend_grad(live)
    assert np.sum(live) == 6


def test_outside_a_block_numpy_reads_arrays():
    x = kg.array(X, requires_grad=True)
    assert np.sum(x) == 6 and np.concatenate([x, X]).shape == (6,) and math.sqrt(x[0]) == 1


HOST_FUNCTIONS = {
    "full": (lambda x: kg.full(2, x[1]), [[0, 1, 0]] * 2),
    "full of vectors": (lambda x: kg.full(1, [x[1], 2.0], kg.vec2d), [[0, 1, 0], [0, 0, 0]]),
    "nested": (lambda x: kg.array([[x[2], 1.0], (x[0], x[0])]), [[0, 0, 1], [0] * 3, [1, 0, 0], [1, 0, 0]]),
    "linspace": (lambda x: kg.linspace(x[0], x[2], 3), [[1, 0, 0], [0.5, 0, 0.5], [0, 0, 1]]),
    "open linspace": (lambda x: kg.linspace(0, x[1], 2, kg.f64, endpoint=False), [[0, 0, 0], [0, 0.5, 0]]),
    "one point": (lambda x: kg.linspace(x[0], x[1], 1, kg.f64), [[1, 0, 0]]),
    "vector ends": (
        lambda x: kg.linspace([x[0], 0.0], x[1:], 2, kg.vec2d),
        [[1, 0, 0], [0, 0, 0], [0, 1, 0], [0, 0, 1]],
    ),
    "arange": (lambda x: kg.arange(x[0], 6.5, x[1], kg.f64), [[1, 0, 0], [1, 1, 0], [1, 2, 0]]),
    "arange to an end": (lambda x: kg.arange(x[1], dtype=kg.f64) * x[0], [[0, 0, 0], [1, 0, 0]]),
}


@pytest.mark.parametrize("name", HOST_FUNCTIONS)
def test_host_functions_of_live_arrays_are_differentiable(name):
    (f, expected), x = HOST_FUNCTIONS[name], kg.array(X, requires_grad=True)
    for mode in ("forward", "reverse"):
        np.testing.assert_array_equal(kg.jacobian(f, inputs=[x], mode=mode)[0, 0], expected)


def test_ranges_have_the_same_values_in_a_block_and_second_derivatives():
    x = kg.array([0.1, 0.7, 0.13], kg.f64, requires_grad=True)
    with kg.Tape(checkpoint=True):
        assert kg.linspace(x[0], x[1], 7, kg.f64).numpy().tolist() == np.linspace(0.1, 0.7, 7).tolist()
        assert kg.arange(*x, kg.f64).numpy().tolist() == np.arange(0.1, 0.7, 0.13).tolist()
        assert kg.linspace(x[0], x[1], 0).shape == kg.arange(x[1], x[0]).shape == (0,)
    (product,) = kg.hvp(lambda x: kg.sum((y := kg.linspace(*x[:2], 3, kg.f64)) * y), [x], [[1.0, 0.0, 0.0]])
    assert product.numpy().tolist() == [2.5, 0.5, 0]


def test_an_index_array_is_sent_to_gather_and_scatter():
    with pytest.raises(TypeError, match=r"kg\.gather.*kg\.scatter") as caught:
        kg.zeros(3)[[0, 1]]
    assert "numpy()" not in str(caught.value)


def test_a_reversed_view_is_exported_only_as_a_copy():
    x = kg.arange(3)
    with pytest.raises(BufferError, match="copy"):
        x[::-1].__dlpack__(max_version=(1, 0))  # as PyTorch asks
    for view, copy in ((x[::-1], True), (x[1::-1][:1], None)):

        class Tensor:
            __dlpack_device__ = view.__dlpack_device__

            def __dlpack__(self, view=view, copies=copy, **options):
                return view.__dlpack__(max_version=(1, 0), copy=copies)

        exported = kg.from_dlpack(Tensor())
        assert exported.views[0].strides == (4,) and exported.numpy().tolist() == view.numpy().tolist()


@kg.kernel
def total(x, scale: float, out):
    out[()] += scale * x[kg.tid()]


@kg.struct
class Cell:
    count: int
    level: float


MASKED = np.ma.masked_values([1.0, -9999.0, 2.0], -9999.0)


@pytest.mark.parametrize(
    "enter",
    [
        kg.array,
        kg.asarray,
        kg.from_dlpack,
        kg.vec3,
        lambda data: kg.array([data, data]),
        lambda data: kg.array([kg.zeros(3), data]),
        lambda data: kg.array(list(data)),
        lambda data: kg.zeros(3).assign(data),
        lambda data: kg.zeros(3).fill(data[1]),
        lambda data: kg.full(2, data, kg.vec3),
        lambda data: kg.zeros(3) + data,
        lambda data: kg.zeros(3) * data[1],
        lambda data: kg.zeros(3) @ data,
        lambda data: kg.gather(data, [0]),
        lambda data: kg.gather(kg.zeros(3), data.astype(int)),
        lambda data: kg.linspace(data, 1.0),
        lambda data: kg.FwdMode(param=kg.zeros(3), seed=data),
        lambda data: kg.array(np.ma.zeros(2, [("count", "i4"), ("level", "f4")]), Cell),
        lambda data: Cell(1, data[1]),
        lambda data: total[3](data, 1.0, np.zeros(())),
        lambda data: total[3](X, data[1], np.zeros(())),
    ],
)
def test_masked_data_is_refused(enter):
    with pytest.raises((TypeError, ValueError), match="mask"):
        enter(MASKED)


@pytest.mark.parametrize("number", [2**31, -(2**31) - 1])
@pytest.mark.parametrize(
    "enter",
    [
        lambda ids, wide: kg.array(wide, int),
        lambda ids, wide: kg.array(kg.array(wide), int),
        lambda ids, wide: kg.array([kg.array(wide)], int),
        lambda ids, wide: kg.array(list(wide), kg.vec2i),
        lambda ids, wide: kg.array(wide * 1.0, int),
        lambda ids, wide: kg.array(wide * np.nan, int),
        lambda ids, wide: kg.array(np.rec.fromarrays([wide, wide], names="count,level"), Cell),
        lambda ids, wide: kg.full(2, wide[1], int),
        lambda ids, wide: kg.linspace(0, wide[1], 2, int),
        lambda ids, wide: ids.assign(wide),
        lambda ids, wide: ids.assign(kg.array(wide)),
        lambda ids, wide: ids.fill(wide[1]),
        lambda ids, wide: ids.__setitem__(0, int(wide[1])),
        lambda ids, wide: ids.__iadd__(wide),
        lambda ids, wide: ids.__iadd__(wide[1]),
        lambda ids, wide: ids.__iadd__(int(wide[1])),
        lambda ids, wide: kg.scatter(ids, wide, [0, 1]),
        lambda ids, wide: kg.scatter_add(ids, kg.array(wide), [0, 1]),
    ],
)
def test_an_integer_that_does_not_fit_is_refused(enter, number):
    ids = kg.zeros(2, int)
    with pytest.raises(ValueError, match="does not fit"):
        enter(ids, np.array([1, number]))
    assert ids.numpy().tolist() == [0, 0]


def test_wide_integers_that_fit_go_in_and_a_cast_wraps():
    ends = [-(2**31), 2**31 - 1]
    ids = kg.array(np.array(ends), int)
    ids.assign(kg.array(np.array(ends)))
    assert ids.numpy().tolist() == ends and kg.array([255.9, -0.9], kg.u8).numpy().tolist() == [255, 0]
    assert kg.array(np.array([2**32 + 5])).astype(int).item() == 5
    assert kg.arange(-2, 2, dtype=kg.i8).numpy().tolist() == [-2, -1, 0, 1]


@pytest.mark.parametrize(
    ("declared", "given", "fits", "too_large"),
    [(int, kg.i64, -(2**31), 2**40 + 3), (kg.u8, kg.i32, 255, -1), (kg.i64, kg.u64, 2**63 - 1, 2**63)],
)
def test_a_0d_array_must_fit_its_parameter(declared, given, fits, too_large):
    @kg.kernel
    def keep(n: declared, out):
        out[0] = n

    out = kg.zeros(1, kg.i64)
    keep[1](kg.array(fits, given), out)
    assert out.item() == fits
    with pytest.raises(kg.KernelError, match=f"`n` is {too_large}, which does not fit"):
        keep[1](kg.array(too_large, given), out)
        out.item()
