"""Arrays on the host: creation, views, writes and exchange with other libraries. NumPy is the oracle."""

import array
import copy
import gc
import itertools
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kerngrad as kg
from kerngrad.arrays.array import borrow
from kerngrad.runtime.cpu.device import CPU


@kg.struct
class Spin:
    axis: kg.vec2d
    turns: kg.u8


@kg.struct
class Body:
    pos: kg.vec3
    size: float
    spin: Spin


def same(actual, expected, dtype=None):
    data = actual.numpy()
    assert data.shape == np.shape(expected)
    assert_array_equal(data, expected)
    assert dtype is None or data.dtype == dtype


class Tensor:
    """Another library's tensor, as far as DLPack can tell."""

    def __init__(self, data, device=(1, 0)):
        self.__dlpack__ = data.__dlpack__
        self.__dlpack_device__ = lambda: device


# Creation


@pytest.mark.parametrize(
    "data, dtype",
    [
        (1.5, np.float32),
        ([], np.float32),
        ([[1, 2.5]], np.float32),
        ([1, True], np.int32),
        (range(3), np.int32),
        ([True, False], np.bool_),
        (np.float64(0.1), np.float64),
        ([np.zeros(2), np.ones(2)], np.float64),
        (np.arange(3, dtype=np.uint16), np.uint16),
        (np.arange(3, dtype=">f8"), np.float64),
        (np.zeros((2, 0, 3), np.int8), np.int8),
    ],
)
def test_the_element_type_follows_the_data(data, dtype):
    same(kg.array(data), np.asarray(data), dtype)


def test_array_and_numpy_copy():
    data = np.arange(3.0)
    a = kg.array(data)
    data[0] = a.numpy()[1] = 9.0
    same(a, [0, 1, 2])


def test_vector_and_matrix_types_fold_trailing_axes():
    data = np.arange(24.0).reshape(2, 3, 2, 2)
    assert kg.array(data, dtype=kg.vec2).shape == (2, 3, 2)
    assert kg.array(data, dtype=kg.mat22d).shape == (2, 3)
    assert kg.array([], dtype=kg.vec3).numpy().shape == (0, 3)
    same(kg.array(data, dtype=kg.mat22), data, np.float32)
    points = kg.array([kg.vec3(1, 2, 3), kg.vec3(4)])
    assert (points.shape, points.dtype) == ((2,), kg.vec3f)


def test_python_numbers_keep_their_precision_until_they_meet_the_type():
    same(kg.array([0.1], dtype=kg.f64), [0.1])
    assert kg.array([1, 2**64 - 1], dtype=kg.u64).numpy().tolist() == [1, 2**64 - 1]
    same(kg.array([2**70, 1e300], dtype=kg.f32), [2.0**70, np.inf])


def test_constructors():
    same(kg.zeros(()), 0, np.float32)
    same(kg.zeros(np.int64(2), dtype=int), [0, 0], np.int32)
    same(kg.ones([1, 2], dtype=kg.vec2d), np.ones((1, 2, 2)), np.float64)
    same(kg.full(2, 7), [7, 7], np.int32)
    same(kg.full(2, 0.5, dtype="float64"), [0.5, 0.5], np.float64)
    same(kg.full(2, kg.vec2(1, 2)), [[1, 2], [1, 2]], np.float32)
    same(kg.zeros_like(kg.ones(2, dtype=kg.vec2i)), np.zeros((2, 2)), np.int32)
    same(kg.zeros_like(np.ones(2)), [0, 0], np.float64)
    same(kg.linspace(0, 1, 5), [0, 0.25, 0.5, 0.75, 1], np.float32)
    assert kg.empty((2, 3), dtype=Body).shape == (2, 3)
    assert not kg.zeros_like(kg.zeros(1, requires_grad=True)).requires_grad


def test_arange():
    same(kg.arange(3), [0, 1, 2], np.int32)
    same(kg.arange(4, -3, -3), [4, 1, -2], np.int32)
    same(kg.arange(3, 1), [], np.int32)
    same(kg.arange(0, 1, 0.25), [0, 0.25, 0.5, 0.75], np.float32)
    same(kg.arange(-1, 2, dtype=kg.f64), [-1, 0, 1], np.float64)
    same(kg.arange(256, dtype=kg.u8), np.arange(256), np.uint8)


@pytest.mark.parametrize(
    "make, error, words",
    [
        (lambda: kg.zeros(-1), ValueError, "negative"),
        (lambda: kg.zeros(2.0), TypeError, "shape"),
        (lambda: kg.zeros((2, None)), TypeError, "shape"),
        (lambda: kg.zeros(2**31, dtype=kg.u8), ValueError, "i32"),
        (lambda: kg.zeros((0, 2**30, 2**30, 2**30)), ValueError, "too large"),
        (lambda: kg.zeros(2, dtype=complex), TypeError, "complex"),
        (lambda: kg.zeros(2, dtype=int, requires_grad=True), TypeError, "only floats"),
        (lambda: kg.zeros(2, device="tpu"), kg.DeviceError, "tpu"),
        (lambda: kg.array([[1, 2], [3]]), ValueError, "ragged"),
        (lambda: kg.array([kg.zeros(2), kg.zeros(3)]), ValueError, "ragged"),
        (lambda: kg.array([1, 2**31]), ValueError, "2147483648 does not fit in i32"),
        (lambda: kg.array([-1, 300], dtype=kg.u16), ValueError, "-1 does not fit in u16"),
        (lambda: kg.full(1, 256, dtype=kg.u8), ValueError, "does not fit"),
        (lambda: kg.arange(257, dtype=kg.u8), ValueError, "does not fit"),
        (lambda: kg.arange(0, 1, 0), ValueError, "step"),
        (lambda: kg.array(["1"], dtype=float), TypeError, "str"),
        (lambda: kg.array([1.0, None], dtype=float), TypeError, "NoneType"),
        (lambda: kg.array(np.zeros(2, np.float16)), TypeError, "float16"),
        (lambda: kg.array(np.zeros(2, complex), dtype=float), TypeError, "complex"),
        (lambda: kg.array(np.zeros((3, 2)), dtype=kg.vec3), ValueError, r"\(\.\.\., 3\)"),
        (lambda: kg.array([1.0], dtype=Body), TypeError, "Body"),
        (lambda: kg.Array[float, 2], TypeError, "any rank"),
    ],
)
def test_bad_requests_are_explained(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_devices():
    assert kg.devices()[0] == "cpu"
    assert kg.zeros(1).device == kg.get_device()
    assert kg.zeros(1, device="cpu").device == "cpu"
    with pytest.raises(kg.DeviceError):
        kg.set_device("cuda:99")
    kg.synchronize()


# Views

ITEMS = [
    1,
    -1,
    slice(None),
    slice(1, None, 2),
    slice(None, None, -1),
    slice(9, -9, -2),
    slice(7, 9),
    None,
    ...,
]


def test_indexing_agrees_with_numpy():
    data = np.arange(120.0).reshape(3, 4, 5, 2)
    a = kg.array(data, dtype=kg.vec2d)
    for index in itertools.chain(*(itertools.product(ITEMS, repeat=n) for n in range(4))):
        if index.count(...) < 2:
            expected = data[(*index, slice(None))] if ... in index else data[index]
            assert a[index].shape == expected.shape[:-1]
            same(a[index], expected)


@pytest.mark.parametrize(
    "index, error",
    [
        (2, IndexError),
        ((0, -4), IndexError),
        ((0, 0, 0), IndexError),
        ((..., 0, 0, 0), IndexError),
        ((..., ...), IndexError),
        (slice(None, None, 0), ValueError),
        (1.0, TypeError),
        (True, TypeError),
        ([0, 1], TypeError),
        (np.array([0, 1]), TypeError),
    ],
)
def test_bad_indices(index, error):
    with pytest.raises(error):
        kg.zeros((2, 3))[index]


def test_views_write_through_and_keep_the_memory_alive():
    a = kg.zeros((2, 3), dtype=kg.vec2)
    a[0, ::-2] = [[1, 2], [3, 4]]
    a[1, 1][0] = 5.0
    a[1].y = 6.0
    row, base = a[1], weakref.ref(a.views[0].buffer)
    same(a, [[[3, 4], [0, 0], [1, 2]], [[0, 6], [5, 6], [0, 6]]])
    del a
    same(row.x, [0, 5, 0])
    del row
    assert base() is None


def test_reshape_gives_a_view_exactly_when_numpy_can():
    data = np.arange(48.0).reshape(4, 2, 6)
    a = kg.array(data)
    for index in itertools.product(
        [slice(None), slice(None, None, 2), slice(None, None, -1), slice(2)], repeat=3
    ):
        for shape in [(-1,), (2, -1), (-1, 2), (1, 2, 1, -1, 1), (2, -1, len(data[index][0, 0]))]:
            expected = data[index].reshape(shape)
            if np.shares_memory(expected, data):
                same(a[index].reshape(shape), expected)
            else:
                with pytest.raises(ValueError, match="copy"):
                    a[index].reshape(shape)


def test_reshape():
    a = kg.zeros(6, dtype=kg.vec2)
    a.reshape(2, 3)[1, 0] = (1, 2)
    same(a[3], [1, 2])
    assert a[:1].reshape(()).shape == ()
    assert a[:0].reshape(3, -1).shape == (3, 0)
    for shape in [5, (4, -1), (-1, -1), (-2, -3), (0, -1)]:
        with pytest.raises(ValueError):
            a.reshape(shape)


def test_elements_as_python_values():
    a = kg.array([[1.5, 0.0]])
    assert (float(a[0, 0]), int(a[0, 0]), bool(a[0, 1]), f"{a[0, 0]:.2f}") == (1.5, 1, False, "1.50")
    assert type(a[:, :1].item()) is float
    assert range(kg.array([3])[0]) == range(3)
    assert kg.full((), kg.vec2(1, 2)).item() == kg.vec2(1, 2)
    assert [float(x) for x in a[0]] == [1.5, 0.0]
    assert (len(a), a.ndim, a.size) == (1, 2, 2)
    for convert in (float, bool, kg.Array.item):
        with pytest.raises((TypeError, ValueError), match="shape"):
            convert(a)
    for use in (len, iter):
        with pytest.raises(TypeError, match="0-d"):
            use(a[0, 0])


def test_repr():
    a = kg.array([[1, 2]], dtype=kg.vec2, device="cpu", requires_grad=True)
    assert repr(a) == "Array([[1., 2.]], dtype=vec2f, requires_grad=True)"


def test_copies_and_pickles_are_independent():
    a = kg.ones((2, 2), dtype=Body, requires_grad=True)
    for b in (a.copy(), a.to(a.device), kg.array(a), copy.deepcopy(a), pickle.loads(pickle.dumps(a))):
        same(b, a.numpy())
        b.fill(0)
        assert b.dtype == Body
    same(a.size, np.ones((2, 2)))
    assert len({a, a, a[...]}) == 2


# Writes


def test_assign_broadcasts_and_converts():
    a = kg.zeros((2, 2), dtype=kg.f64)
    a.assign(kg.array([1, 2]))
    same(a, [[1, 2], [1, 2]])
    a.assign([[[3], [4]]])
    a[0, 0] = a[1, :1]
    same(a, [[4, 3], [4, 4]])
    a[0] = [a[0, 1], 7]
    same(a, [[3, 7], [4, 4]])
    for bad in ([1, 2, 3], np.zeros((2, 2, 2)), kg.zeros(3)):
        with pytest.raises(ValueError, match="broadcast"):
            a.assign(bad)
    with pytest.raises(ValueError, match="assign"):
        a.fill([1, 2])
    with pytest.raises(TypeError, match="vec2"):
        kg.zeros(2, dtype=kg.mat22).assign(kg.zeros(2, dtype=kg.vec2))


def test_overlapping_copies_read_before_they_write():
    for dst, src in itertools.permutations([slice(4), slice(1, 5), slice(0, 8, 2), slice(5, 1, -1)], 2):
        a, expected = kg.arange(8), np.arange(8)
        a[dst], expected[dst] = a[src], expected[src].copy()
        same(a, expected)


def test_truncation_needs_a_cast():
    a = kg.zeros(2, dtype=int)
    a.fill(3.0)
    for bad in (0.5, [1.0, np.nan], kg.ones(2)):
        with pytest.raises(TypeError, match="cast"):
            a.assign(bad)
    same(a, [3, 3])


@pytest.mark.parametrize("source", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", [kg.i8, kg.u8, kg.i32, kg.u32, kg.i64, kg.u64], ids=str)
def test_casts_truncate_and_saturate(source, dtype):
    data = np.array(
        [1.9, -1.9, 200.5, 2.0**31, 2.0**63, -(2.0**63), 2.0**64, np.inf, -np.inf, np.nan], source
    )
    low, high = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    expected = [0 if np.isnan(x) else int(min(max(x, low), high)) for x in data.tolist()]
    assert kg.array(data).astype(dtype).numpy().tolist() == expected
    with pytest.raises(ValueError, match="does not fit"):  # Only a cast saturates.
        kg.array(data[-2], dtype=dtype)


def test_astype_of_vectors_and_structs():
    assert kg.zeros(2, dtype=kg.vec3).astype(kg.f64).dtype == kg.vec3d
    assert kg.zeros((2, 3)).astype(kg.vec3i).shape == (2,)
    assert kg.zeros(2, dtype=Body).astype(kg.f64).dtype == Body.astype(kg.f64)
    same(kg.array([257, -1]).astype(kg.u8), [1, 255])


# Structs


def test_struct_fields_are_assignable_views():
    bodies = kg.zeros(3, dtype=Body)
    bodies.pos = np.eye(3)
    bodies[1:].spin.turns.fill(4)
    bodies[0] = Body(size=2.5, spin=Spin((1, 2), 3))
    same(bodies.pos, np.diag([0, 1, 1]), np.float32)
    same(bodies.size, [2.5, 0, 0])
    same(bodies["spin"].turns, [3, 4, 4], np.uint8)
    assert_array_equal(bodies.numpy()["spin"]["axis"], [[1, 2], [0, 0], [0, 0]])
    assert bodies[0].spin.item() == Spin((1, 2), 3)
    with pytest.raises(AttributeError, match="pos, size, spin"):
        bodies.mass = 1.0
    with pytest.raises(AttributeError, match="cannot be set"):
        bodies.shape = (1, 3)


def test_a_refused_struct_store_writes_nothing():
    bodies = kg.zeros(2, dtype=Body)
    with pytest.raises(TypeError):
        bodies.fill(0.5)
    same(bodies.pos, np.zeros((2, 3)))


def test_struct_arrays_from_values_and_records():
    spins = kg.array([Spin((1, 2), 3), Spin()])
    same(spins.axis, [[1, 2], [0, 0]])
    records = np.zeros(2, [("turns", "u1"), ("axis", "f8", 2)])  # packed, so `axis` is not aligned
    kg.asarray(records, dtype=Spin)[::-1] = spins
    assert (records["turns"].tolist(), records["axis"].tolist()) == ([0, 3], [[0, 0], [1, 2]])
    same(kg.array(records, dtype=Spin).turns, [0, 3])
    with pytest.raises(TypeError, match="'pos'"):
        kg.array(records, dtype=Body)
    with pytest.raises(TypeError, match="'axis' of the data holds f32"):
        kg.asarray(np.zeros(2, [("turns", "u1"), ("axis", "f4", 2)]), dtype=Spin)


# Gradient flags


def test_views_share_the_gradient_and_its_flag():
    a = kg.zeros((2, 2))
    row = a[1]
    assert (row.requires_grad, row.grad) == (False, None)
    row.requires_grad = True
    assert a.requires_grad
    row[::-1].grad = [1, 2]
    same(a.grad, [[0, 0], [2, 1]])
    row[0].grad = None
    same(a.grad, [[0, 0], [0, 1]])
    assert a.grad.grad is None
    assert not a.copy().requires_grad


def test_only_a_structs_floats_have_gradients():
    bodies = kg.zeros(2, dtype=Body)
    bodies.pos.requires_grad = True
    assert bodies.spin.axis.requires_grad
    bodies.grad.size.fill(3.0)
    same(bodies.size.grad, [3, 3])
    assert (bodies.spin.turns.requires_grad, bodies.spin.turns.grad) == (False, None)


# Sharing memory


@pytest.mark.parametrize("share", [kg.asarray, kg.from_dlpack, lambda x: kg.from_dlpack(Tensor(x))])
@pytest.mark.cpu_only
def test_sharing_goes_both_ways_with_any_strides(share):
    data = np.arange(12.0).reshape(3, 4)
    a = share(data.T[::-2])
    a[0, 1] = -1.0
    data[0, 1] = -2.0
    assert data[1, 3] == -1.0
    np.from_dlpack(a[1])[2] = -3.0
    del data
    gc.collect()
    same(a, [[3, -1, 11], [-2, 5, -3]])


def test_asarray():
    a = kg.zeros(2)
    assert kg.asarray(a) is a
    assert kg.asarray(np.zeros((2, 3)), dtype=kg.vec3d, requires_grad=True).grad.shape == (2,)
    same(kg.asarray([1, 2]), [1, 2], np.int32)
    same(kg.asarray(np.zeros((0, 2))), np.zeros((0, 2)))
    memory = array.array("h", [1, 2])
    kg.asarray(memory)[0] = 5
    assert memory[0] == 5


@pytest.mark.parametrize(
    "share, error, words",
    [
        (lambda: kg.asarray(np.zeros(2, np.dtype("f4").newbyteorder())), TypeError, "byte order"),
        (lambda: kg.asarray(np.zeros(2, np.float16)), TypeError, "float16"),
        (lambda: kg.asarray(np.zeros(2, [("a", "f4")])), TypeError, "struct"),
        (lambda: kg.asarray(np.zeros((2, 3)), dtype=kg.vec3), TypeError, "vec3d"),
        (lambda: kg.asarray(np.broadcast_to(0.0, 2**31)), ValueError, "i32"),
        (lambda: kg.from_dlpack([1.0]), TypeError, "DLPack"),
        (lambda: kg.from_dlpack(Tensor(np.zeros(1), device=(8, 0))), kg.DeviceError, "type 8"),
        (lambda: np.from_dlpack(kg.zeros(1, dtype=Spin, device="cpu")), BufferError, "field"),
    ],
)
def test_what_cannot_be_shared_is_refused(share, error, words):
    with pytest.raises(error, match=words):
        share()


@pytest.mark.cpu_only
def test_read_only_and_self_overlapping_memory_is_not_written():
    data = np.arange(3.0)
    with pytest.raises(ValueError, match="overlap"):
        kg.asarray(np.lib.stride_tricks.as_strided(data, (2, 2), (8, 8))).fill(0.0)
    data.flags.writeable = False
    for a in (kg.asarray(data), kg.from_dlpack(Tensor(data))):
        with pytest.raises(ValueError, match="read-only"):
            a[0] = 1.0
        a[1:] = a[1:]
        assert not np.from_dlpack(a).flags.writeable
        same(a, [0, 1, 2])


def test_numpy_sees_an_array_read_only():
    a = kg.zeros(2, device="cpu")
    seen = np.asarray(a)
    a[1] = 1.0
    assert seen.tolist() == [0, 1]
    with pytest.raises(ValueError, match="read-only"):
        seen[0] = 1.0
    np.array(a)[0] = 1.0
    assert np.asarray(a, dtype=np.int8).tolist() == [0, 1]
    assert not a.views[0].buffer.foreign
    np.from_dlpack(a[1:])
    assert a.views[0].buffer.foreign


# What launches see


def test_descriptors_and_layouts():
    a = kg.zeros((4, 5), dtype=kg.vec3, device="cpu")
    (view,) = a[::-1, 1:].views
    address = np.asarray(a).ctypes.data
    assert address % 64 == 0
    assert np.frombuffer(view.descriptor, "<i8").tolist() == [address + 192, 4, 4, 3, -60, 12, 4]
    assert (view.start, view.stop) == (12, 240)
    assert view.layout[:4] == ("f32", (None, None, 3), (None, 12, 4), False)
    assert a[:, ::2].views[0].layout.strides == (None, None, None)
    assert a.dispatch_key is a[::-1, 1:].dispatch_key
    unpadded = borrow(np.zeros((1, 1, 3), np.float32), kg.vec3)
    assert len({x.dispatch_key for x in (a, a[0], a[:, ::2], a.astype(kg.f64), unpadded)}) == 5


def test_adding_sums_over_what_the_target_would_repeat():
    data = np.zeros(3)
    terms = kg.array([[1.0, 2.0], [3.0, 4.0]], device="cpu").views[0]
    CPU.add(kg.asarray(data[1:]).views[0], terms)
    assert data.tolist() == [0, 4, 6]
    CPU.add(kg.asarray(np.lib.stride_tricks.as_strided(data, (2, 2), (8, 8))).views[0], terms)
    assert data.tolist() == [1, 9, 10]


@pytest.mark.parametrize("step", [1, -1])
def test_the_type_of_a_mixed_list_holds_every_item(step):
    one, half = kg.arange(2)[1], kg.full((), 0.5)
    for items, dtype, expected in [
        ([kg.vec2(1.5, 2), kg.vec2i(3, 4)], kg.vec2f, [[1.5, 2], [3, 4]]),
        ([kg.vec2d(0.1, 2), kg.vec2(3, 4)], kg.vec2d, [[0.1, 2], [3, 4]]),
        ([kg.vec2i(3, 4), (1.5, 2)], kg.vec2f, [[3, 4], [1.5, 2]]),
        ([one, 1.5], kg.f32, [1, 1.5]),
        ([one, half], kg.f32, [1, 0.5]),
        ([half, np.float64(0.1)], kg.f64, [0.5, 0.1]),
        ([one, kg.full((), 2**40, kg.i64)], kg.i64, [1, 2**40]),
    ]:
        made = kg.array(items[::step])
        assert made.dtype is dtype and made.numpy().tolist() == expected[::step]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_the_copy_module_keeps_the_derivative_of_an_intermediate(duplicate):
    x = kg.ones(2, requires_grad=True)
    with kg.Tape() as tape:
        y = duplicate(x.copy())
    tape.backward(grads={y: [3.0, 4.0]})
    assert x.grad.numpy().tolist() == [3, 4]
