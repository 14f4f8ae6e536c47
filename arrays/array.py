"""`kg.Array`: typed, strided views of memory on any device."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from kerngrad.arrays import conversions, hostdata, indexing, layouts
from kerngrad.arrays.layouts import AOS
from kerngrad.arrays.operators import Operators
from kerngrad.language import types, values
from kerngrad.language.types import ArrayOf, DType, ScalarType, StructType, TensorType
from kerngrad.runtime import deferred, recorders, tracked, untracked
from kerngrad.runtime.commands import Alloc, Readback
from kerngrad.runtime.cpu.device import CPU
from kerngrad.runtime.devices import get_device
from kerngrad.runtime.memory import Device, View
from kerngrad.runtime.monitor import blocks

if TYPE_CHECKING:
    import typing_extensions

    Element = typing_extensions.TypeVar("Element", default=Any)  # Python 3.11 has no defaults.
else:
    Element = TypeVar("Element")

_set = object.__setattr__


class DispatchKey:
    """Stands for all that a kernel is specialised on in an array: its element type and layouts.

    Keys are interned, so they hash and compare by identity. The repr is the same in every process.
    """

    __slots__ = ("dtype", "text")

    def __init__(self, dtype: DType, views: tuple[View, ...]) -> None:
        self.dtype = dtype
        self.text = f"Array[{dtype.key}]{[tuple(view.layout) for view in views]}"

    def __repr__(self) -> str:
        return self.text


# By the ids of the type and the layouts, which are interned and stay alive. A struct type has its own.
_dispatch_keys: dict[tuple[int, ...], DispatchKey] = {}


class Array(Operators, Generic[Element]):
    """An array of scalars, vectors, matrices or structs. `kg.Array[T]` annotates a parameter.

    Make one with `kg.array`, `kg.zeros`, `kg.asarray` and the like. Indexing, `reshape` and a struct's
    fields (`particles.pos`) give views, which share data and derivatives. Operators, `==` too,
    apply to each element. Arrays hash by identity.

    Attributes:
        shape: the extents, without the axes of a vector or matrix element.
        dtype: the element type.
    """

    __slots__ = ("__weakref__", "_base", "_deferred", "dispatch_key", "dtype", "shape", "views")

    dtype: DType
    shape: tuple[int, ...]
    dispatch_key: DispatchKey
    views: tuple[View, ...]
    """One view for each leaf of `dtype`."""
    _base: Array | None
    """The array that this is a view of."""
    _deferred: Any
    """The expression that gives its values, if it is or was a `PendingArray`."""

    def __init__(self, dtype: DType, views: tuple[View, ...], parent: Array | None = None) -> None:
        first = views[0]
        if len(views) == 1:
            key: tuple[int, ...] = (id(dtype), id(first.layout))
        else:
            key = (id(dtype), *[id(view.layout) for view in views])
        keys = _dispatch_keys
        if type(dtype) is StructType:
            keys = dtype.array_keys
            _set(self, "__class__", _ArrayOfStructs)
        _set_dispatch_key(self, keys.get(key) or keys.setdefault(key, DispatchKey(dtype, views)))
        _set_dtype(self, dtype)
        _set(self, "views", views)  # by name, since `gradcheck` intercepts this to learn of new arrays
        _set_shape(self, first.shape[: first.rank])
        _set_base(self, parent if parent is None or parent._base is None else parent._base)

    def __class_getitem__(cls, dtype: Any) -> ArrayOf:
        if isinstance(dtype, tuple):
            raise TypeError("kg.Array[T] takes only the element type; the array may have any rank")
        return ArrayOf(dtype)

    @property
    def device(self) -> str:
        """The name of the device that holds the data."""
        return self.views[0].buffer.device.name

    @property
    def ndim(self) -> Any:
        """The number of axes in `shape`, unless the elements are structs with a field of this name."""
        return self._part("ndim") if self._has_part("ndim") else len(self.shape)

    @property
    def size(self) -> Any:
        """The number of elements, unless they are structs with a field of this name."""
        return self._part("size") if self._has_part("size") else math.prod(self.shape)

    @property
    def base_views(self) -> tuple[View, ...]:
        """The views of the array that this is a view of, or its own. Gradient flags belong to that array."""
        return self.views if self._base is None else self._base.views

    # Gradients

    @property
    def requires_grad(self) -> bool:
        """Whether tapes differentiate with respect to this array. A view shares the flag with its base."""
        return any(view.buffer.requires_grad for view in self.views)

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and not any(view.buffer.scalar.kind == "f" for view in self.views):
            raise TypeError(
                f"an array of {self.dtype} cannot have requires_grad: only floats have derivatives"
            )
        for view in self.base_views:
            deferred.before_change(view.buffer)
            if view.buffer.requires_grad and not wanted:
                recorders.cut(view.buffer)
            if wanted and not view.buffer.requires_grad and recorders.thread.opaque_call is not None:
                recorders.thread.opaque_call.own_parameter(view.buffer)
            view.buffer.requires_grad = bool(wanted) and view.buffer.scalar.kind == "f"
            if view.buffer.requires_grad and view.buffer.foreign:
                blocks.add_shared_parameter(view.buffer)

    @property
    def grad(self) -> Array | Any:  # With None in its type, each use would need a test to pass a checker.
        """The accumulated gradient, or None if none is kept. Assigning stores data in it; None clears it."""
        buffers = [view.buffer for view in self.views]
        if not any(b.scalar.kind == "f" and (b.requires_grad or b.grad is not None) for b in buffers):
            tracked.note_no_gradient(self.views, clears=False)
            return None
        return Array(self.dtype, tuple([view.on(tracked.gradient(view.buffer)) for view in self.views]))

    @grad.setter
    def grad(self, data: Any) -> None:
        if data is None:
            for view in self.views:
                tracked.zero_gradient(view)
        elif (grad := self.grad) is None:
            raise ValueError("this array keeps no gradient; set requires_grad first")
        else:
            grad.assign(data)

    @property
    def dual(self) -> Array:
        """The tangent that `kg.FwdMode` gave the present value, or zeros if it has none."""
        views = []
        for view in self.views:
            buffer = view.buffer
            if dual := recorders.dual(view):
                views.append(view.on(dual))
            else:
                views.append(untracked.dense(buffer.device, buffer.scalar, view.shape, view.rank, zero=True))
        return Array(self.dtype, tuple(views))

    # Views

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length and no rows; item() gives its element")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        """On the host a view, and in a kernel an element."""
        if not isinstance(index, tuple):
            if isinstance(index, str):
                if not self._has_part(index):
                    raise KeyError(self._no_part(index))
                return self._part(index)
            index = (index,)
        if not self.shape and isinstance(self.dtype, TensorType) and _picks_an_axis(index):
            return self._components()[index]  # a[i][k], as in a kernel
        return Array(self.dtype, tuple([indexing.select(view, index) for view in self.views]), self)

    def __setitem__(self, index: Any, data: Any) -> None:
        self[index].assign(data)

    def _named_part(self, name: str) -> Any:
        if not self._has_part(name):
            raise AttributeError(self._no_part(name))
        return self._part(name)

    if TYPE_CHECKING:
        __getattr__ = _named_part
    else:
        x, y, z, w = (property(operator.methodcaller("_named_part", axis)) for axis in "xyzw")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("requires_grad", "grad"):
            _set(self, name, value)
        elif self._has_part(name):
            self._part(name).assign(value)
        elif hasattr(Array, name) and name not in values.AXES:
            raise AttributeError(f"an array's {name} cannot be set")
        else:
            raise AttributeError(self._no_part(name))

    def reshape(self, *shape: Any) -> Array:
        """A view with the same elements in another shape. One extent may be -1. Never copies."""
        new = indexing.infer_shape(shape[0] if len(shape) == 1 else shape, self.shape)
        return Array(self.dtype, tuple([indexing.reshape(view, new) for view in self.views]), self)

    def _has_part(self, name: str) -> bool:
        dtype = self.dtype
        if isinstance(dtype, TensorType):
            return len(dtype.shape) == 1 and values.AXES.get(name, dtype.size) < dtype.size
        return isinstance(dtype, StructType) and name in dtype.fields

    def _no_part(self, name: str) -> str:
        if isinstance(self.dtype, StructType):
            return f"{self.dtype} has no field {name!r}; its fields are {', '.join(self.dtype.fields)}"
        return f"an array of {self.dtype} has no attribute {name!r}"

    def _part(self, name: str) -> Array:
        """The view of a struct's field or of a vector's x, y, z or w."""
        if not isinstance(self.dtype, StructType):
            component: Array = self._components()[..., values.AXES[name]]
            return component
        pairs = zip(self.views, self.dtype.leaves, strict=True)
        views = tuple([view for view, leaf in pairs if leaf.path[0] == name])
        return Array(types.as_dtype(self.dtype.fields[name]), views, self)

    def _components(self) -> Array:
        """The view of an array of vectors or matrices as scalars."""
        (view,) = self.views
        scalars = view.unfolded()
        return Array(view.buffer.scalar, (scalars,), self)

    # Writing

    def assign(self, data: Any) -> None:
        """Store an array, NumPy data, a list or one value, broadcasting as NumPy does. Differentiable.

        As in a kernel, integers convert to floats and widths convert, but truncation needs `astype`.
        """
        if isinstance(data, Array):
            check_fit(data, self.dtype)
            data._copy_to(self)
        elif hostdata.holds_arrays(data):
            self._copy_from(stack(data, self.dtype, self.views[0].buffer.device), cast=False)
        else:
            self._store(hostdata.split(data, self.dtype, cast=False))

    def fill(self, value: Any) -> None:
        """Set every element to one value. A number stands for every component of a vector or struct."""
        if type(value) in (int, float) and len(self.views) == 1:  # as simulations do at every step
            check_writable(self.views[0])
            return tracked.fill(self.views[0], hostdata.split(value, self.dtype, cast=False)[0])
        if not isinstance(value, int | float | values.StructValue):
            shape = value.views[0].shape if isinstance(value, Array) else hostdata.shape_of(value)
            if len(shape) > len(self.dtype.leaves[0].shape):
                raise ValueError(f"fill takes one {self.dtype}, not data of shape {shape}; use assign")
        self.assign(value)

    def _store(self, parts: list[NDArray[Any]]) -> None:
        # Everything is checked before anything is written, so that a refusal leaves no half-written struct.
        pairs = []
        for view, part in zip(self.views, parts, strict=True):
            check_writable(view)
            if surplus := indexing.surplus_axes(part.shape, view.shape):
                part = part.reshape(part.shape[surplus:])
            pairs.append((view, part))
        for view, part in pairs:
            tracked.fill(view, part)

    def _copy_to(self, target: Array) -> None:
        target._copy_from(self, cast=False)

    def _copy_from(self, source: Array, cast: bool) -> None:
        _check_convertible(source.dtype, self.dtype, cast)
        pairs = []
        for dst, src in zip(self.views, source.views, strict=True):
            if dst.buffer is src.buffer and dst.same_elements(src):
                continue
            check_writable(dst)
            if n := indexing.surplus_axes(src.shape, dst.shape):
                src = View(src.buffer, src.offset, src.shape[n:], src.strides[n:], max(src.rank - n, 0))
            pairs.append((dst, src))
        for dst, src in pairs:
            tracked.copy(dst, src)

    # Copies

    def copy(self) -> Array:
        """A dense copy in the same layout. Derivatives flow through it, but it has no `requires_grad`."""
        return converted(self, self.dtype, self.views[0].buffer.device)

    def to(self, device: str) -> Array:
        """A copy on a device, even if that is this array's own. Differentiable."""
        return converted(self, self.dtype, get_device(device))

    def astype(self, dtype: Any) -> Array:
        """A copy with another element type, cast as in a kernel. Differentiable between floats.

        A scalar type applies to the components of vectors and matrices, and to a struct's unpinned floats.
        """
        return converted(self, dtype, self.views[0].buffer.device)

    def __copy__(self) -> Array:
        """As `copy()`, except that the copy of an array with `requires_grad` has that too."""
        result = self.copy()
        if self.requires_grad:
            result.requires_grad = True
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Array:
        return self.__copy__()

    # Reading

    def numpy(self) -> NDArray[Any]:
        """A copy in host memory, with a vector's or matrix's axes last. Structs give a structured array."""
        tracked.note_readback(self.views)
        if not isinstance(self.dtype, StructType):
            (view,) = self.views
            return untracked.read(view)
        records = np.zeros(self.shape, hostdata.record_dtype(self.dtype))
        for view, leaf in zip(self.views, self.dtype.leaves, strict=True):
            hostdata.field(records, leaf, self.dtype)[...] = untracked.peek(view)
        return records

    def item(self) -> Any:
        """The only element, as a Python number or a vector, matrix or struct value."""
        if math.prod(self.shape) != 1:
            raise ValueError(
                f"only an array of one element has a single value, not one of shape {self.shape}"
            )
        tracked.note_readback(self.views)
        parts = [untracked.read(view).reshape(view.shape[view.rank :]) for view in self.views]
        return parts[0].item() if type(self.dtype) is ScalarType else values.from_leaves(parts, self.dtype)

    def _number(self) -> Any:
        if not isinstance(self.dtype, ScalarType) or math.prod(self.shape) != 1:
            raise TypeError(f"an array of {self.dtype} of shape {self.shape} is not one number")
        return self.item()

    def __float__(self) -> float:
        number = self._number()
        conversions.check(self, "float(), math or a `%f` format")
        return float(number)

    def __int__(self) -> int:
        return int(self._number())

    def __index__(self) -> int:
        if self.shape or self.views[0].buffer.scalar.kind not in "iu":
            raise TypeError("only a 0-d array of integers can stand for an integer")
        return operator.index(self._number())

    def __bool__(self) -> bool:
        if not isinstance(self.dtype, ScalarType) or math.prod(self.shape) != 1:
            raise ValueError(f"an array of {self.dtype} of shape {self.shape} is neither true nor false")
        return bool(self.item())

    def __format__(self, spec: str) -> str:
        return format(self._number(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        details = [np.array2string(self._peek(), separator=", ", prefix="Array("), f"dtype={self.dtype}"]
        if 0 in self.shape and len(self.shape) > 1:
            details.append(f"shape={self.shape}")
        if self.device != CPU.name:
            details.append(f"device={self.device!r}")
        if self.requires_grad:
            details.append("requires_grad=True")
        return f"Array({', '.join(details)})"

    # Other libraries

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """The data for NumPy. Unless a copy is asked for it is read-only, since tapes must see each write."""
        view = self.views[0]
        is_struct = isinstance(self.dtype, StructType)
        if copy is False and (is_struct or view.buffer.device is not CPU):
            raise ValueError(f"NumPy cannot see an array of {self.dtype} on {self.device} without a copy")
        if dtype is None or np.dtype(dtype).kind not in "biu":
            conversions.check(self, "NumPy")
        data = self._peek()
        if view.buffer.device is CPU and not (is_struct or copy):
            if conversions.is_made_constant(self):
                # No monitor can trace this to the buffer, so the block may use it.
                data = np.asarray(data.data)
            else:
                blocks.expose(view.buffer)
        return np.array(data, dtype, copy=copy)

    def _peek(self) -> NDArray[Any]:
        """The values, read-only, and not copied if that can be avoided."""
        tracked.note_readback(self.views)
        view = self.views[0]
        data = self.numpy() if isinstance(self.dtype, StructType) else untracked.peek(view)
        data.flags.writeable = False
        return data

    def __dlpack__(self, **options: Any) -> Any:
        if isinstance(self.dtype, StructType):
            raise BufferError(
                f"DLPack has no structs; export each field of the array of {self.dtype} instead"
            )
        conversions.check(self, "DLPack")
        (view,) = self.views
        # NumPy takes negative strides. It can be told by passing even those options that are None.
        is_for_numpy = {"dl_device", "copy"} <= options.keys() and None in options.values()
        if not (is_for_numpy and view.buffer.device is CPU):
            view = _without_negative_strides(view, bool(options.get("copy")))
        if options.get("copy"):
            tracked.note_readback(self.views)
            recorders.submit_untracked(Readback(view))
        else:
            tracked.export(view.buffer)
        return view.buffer.device.export(view).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.views[0].buffer.device.dlpack_id

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        view = self.views[0]
        if view.buffer.device is CPU or isinstance(self.dtype, StructType):
            raise AttributeError
        conversions.check(self, "`__cuda_array_interface__`")
        view = _without_negative_strides(view, may_copy=False)
        tracked.export(view.buffer)
        return dict(view.buffer.device.export(view).__cuda_array_interface__)


# `Array.__setattr__` is for users, and going round it by name takes twice as long as these.
_set_dispatch_key, _set_dtype, _set_shape, _set_base = (
    vars(Array)[name].__set__ for name in ("dispatch_key", "dtype", "shape", "_base")
)


class _ArrayOfStructs(Array):
    """The class of arrays of structs. Only it has `__getattr__`, which slows all attributes severalfold."""

    __slots__ = ()
    __getattr__ = Array._named_part


def allocate(shape: tuple[int, ...], dtype: DType, device: Device, zero: bool, layout: str = AOS) -> Array:
    """A new contiguous array of a checked shape and a pinned type."""
    result, thread = _allocate(shape, dtype, device, zero, layout), recorders.thread
    if ((block := thread.block) and block.needs_allocs) or thread.base:
        for view in result.views:
            recorders.submit(Alloc(view, zero))
    return result


def _allocate(shape: tuple[int, ...], dtype: DType, device: Device, zero: bool, layout: str) -> Array:
    views: tuple[View, ...] = ()
    for leaf in dtype.leaves:
        view = device.dense(leaf.scalar, shape + leaf.shape, len(shape), zero)
        views += (view if layout == AOS else layouts.as_soa(view),)
    result = Array(dtype, views)
    for view in views:
        view.buffer.user = weakref.ref(result)
        if blocks.alert and recorders.thread.opaque_call is not None:
            recorders.thread.opaque_call.own(view.buffer)
    return result


def converted(source: Array, dtype: Any, device: Device, layout: str | None = None) -> Array:
    """A differentiable copy with the element type that `astype` describes, by default in the same layout."""
    wanted, shape = types.resolve(types.as_dtype(dtype)), source.shape
    if isinstance(wanted, ScalarType) and isinstance(source.dtype, TensorType):
        wanted = source.dtype.of(wanted)
    elif isinstance(wanted, ScalarType) and isinstance(source.dtype, StructType):
        wanted = source.dtype.astype(wanted)
    elif isinstance(wanted, TensorType) and isinstance(source.dtype, ScalarType):
        shape = hostdata.outer_shape(shape, wanted)
    result = allocate(shape, wanted, device, False, layouts.chosen(layout, source.views))
    result._copy_from(source, cast=True)
    return result


def from_host(data: Any, dtype: DType, device: Device, layout: str = AOS) -> Array:
    """A new array with a copy of host data, cast to a pinned type."""
    parts = hostdata.split(data, dtype, cast=True)
    shape = hostdata.outer_shape(parts[0].shape, dtype)
    indexing.check_extents(shape)
    result = _allocate(shape, dtype, device, False, layout)
    for view, part in zip(result.views, parts, strict=True):
        # To a tape, the array is a constant that was there all along.
        recorders.submit_untracked(Alloc(view, zeroed=False))
        if 0 not in shape:
            untracked.fill(view, part)
    return result


def stack(rows: Any, dtype: DType, device: Device) -> Array:
    """A new array from nested lists with arrays among their items, whose derivatives are kept."""
    if isinstance(dtype, StructType):
        return _stack(rows, dtype, device)
    scalars = _stack(rows, dtype.leaves[0].scalar, device)
    (view,) = scalars.views
    rank = len(hostdata.outer_shape(view.shape, dtype))
    return Array(dtype, (View(view.buffer, view.offset, view.shape, view.strides, rank),), scalars)


def _stack(rows: Any, dtype: DType, device: Device) -> Array:
    if isinstance(rows, Array):
        check_fit(rows, dtype)
        return rows._components() if isinstance(rows.dtype, TensorType) else rows
    if not hostdata.holds_arrays(rows):
        return from_host(rows, dtype, device)
    items = [_stack(row, dtype, device) for row in rows]
    if any(item.shape != items[0].shape for item in items):
        raise ValueError("the data is ragged: its rows do not all have the same length")
    result = allocate((len(items), *items[0].shape), dtype, device, zero=False)
    for k, item in enumerate(items):
        result[k]._copy_from(item, cast=True)
    return result


def share(
    data: NDArray[Any], dtype: DType | None, wrap: Callable[[Any, ScalarType, int], View] = CPU.wrap
) -> Array:
    """An array on the memory that a NumPy array describes, which `wrap` makes views of.

    `dtype` gives the structure of an element (which trailing axes to fold, which fields to take), and the
    data gives its scalar type. The caller checks whether the two agree.
    """
    values.refuse_masked(data)
    parts = [data]
    if isinstance(dtype, StructType):
        parts = [hostdata.field(data, leaf, dtype) for leaf in dtype.leaves]
        dtype, shape = _pin_like(dtype, [hostdata.scalar_of(part.dtype) for part in parts]), data.shape
    elif isinstance(dtype, TensorType):
        if data.shape == (0,):
            parts = [data.reshape(0, *dtype.shape)]
        dtype, shape = dtype.of(hostdata.scalar_of(data.dtype)), hostdata.outer_shape(data.shape, dtype)
    else:
        dtype, shape = hostdata.scalar_of(data.dtype), data.shape
    indexing.check_extents(shape)
    pairs = zip(parts, dtype.leaves, strict=True)
    return Array(dtype, tuple([wrap(part, leaf.scalar, len(shape)) for part, leaf in pairs]))


def borrow(data: NDArray[Any], dtype: DType | None) -> Array:
    """`share`, for a bare NumPy argument of a launch. `dtype` is that of the parameter's annotation."""
    array = share(data, dtype)
    for view in array.views:
        view.buffer.borrowed = True
    return array


def as_element(value: values.TensorValue, scalar: str) -> Array:
    """A copy of a large vector or matrix as a 0-d array of these scalars, in which a launch passes it."""
    dtype = value.dtype.of(types.scalar_named(scalar))
    array = borrow(value.data.astype(dtype.scalar.numpy), dtype)
    array.views[0].buffer.by_value = True
    return array


def _pin_like(dtype: StructType, scalars: list[ScalarType]) -> StructType:
    """The struct in the precision that makes its leaves these scalars."""
    for candidate in (dtype.pin(types.f32), dtype.pin(types.f64)):
        if [leaf.scalar for leaf in candidate.leaves] == scalars:
            return candidate
    leaf, found = next(
        pair for pair in zip(dtype.pin(types.f32).leaves, scalars, strict=True) if pair[0].scalar != pair[1]
    )
    raise TypeError(
        f"field {'.'.join(leaf.path)!r} of the data holds {found}, but {dtype} needs {leaf.scalar}"
    )


def _without_negative_strides(view: View, may_copy: bool) -> View:
    """A view's values with no negative stride, on which PyTorch would abort the process."""
    if min(view.strides, default=0) >= 0:
        return view
    if not view.nbytes or all(n == 1 for n, step in zip(view.shape, view.strides, strict=True) if step < 0):
        return View(view.buffer, view.offset, view.shape, tuple(map(abs, view.strides)), view.rank)
    if not may_copy:
        raise BufferError("a reversed view has a negative stride, on which PyTorch aborts; export its copy()")
    return untracked.dense_copy(view)


def _picks_an_axis(index: tuple[Any, ...]) -> bool:
    return any(item is not None and item is not ... for item in index)


def check_writable(view: View) -> None:
    """Refuse to write a view that is read-only, or whose own elements overlap."""
    if not view.buffer.writable:
        raise ValueError("the array shares read-only memory; write to a copy() of it")
    if view.layout.overlapping:
        raise ValueError("the array's own elements overlap (as with a stride of 0); write to a copy() of it")


def check_fit(source: Array, target: DType) -> None:
    """Refuse to narrow integers that do not fit. It reads the array only if they might not."""
    if source.dtype is target or isinstance(source.dtype, StructType) != isinstance(target, StructType):
        return
    for n, (theirs, leaf) in enumerate(zip(source.dtype.leaves, target.leaves, strict=False)):
        own, scalar = theirs.scalar, leaf.scalar
        if own.kind in "iu" and scalar.kind in "iu" and not all(map(scalar.holds, own.limits)):
            hostdata.check_range(untracked.peek(source.views[n]), scalar)


def _check_convertible(source: DType, target: DType, cast: bool) -> None:
    """Refuse a copy between element types of different structure, or one that truncates without `cast`."""
    if source is target:
        return
    # Scalars may stand for the components of vectors and matrices, and the other way round.
    folding = {type(source), type(target)} == {ScalarType, TensorType}
    source_structure, target_structure = (
        [(leaf.path, leaf.shape) for leaf in t.leaves] for t in (source, target)
    )
    if source_structure != target_structure and not folding:
        raise TypeError(f"an array of {source} does not convert to {target}")
    for old, new in zip(source.leaves, target.leaves, strict=True):
        if not cast and old.scalar.kind == "f" and new.scalar.kind in "iu":
            raise TypeError(f"{source} does not convert to {target} by itself; cast the array with astype")
