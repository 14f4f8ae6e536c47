"""Shows one thread copies in place of the user's arrays, for finite differences: private, or in f64.

The function may reach arrays in any way: arguments, closures, globals, attributes. All of those end in
reading an `Array`'s `views`. So while a substitution is open, that slot and the two that depend on it are
properties, which ask the substitution of the thread that reads them. At other times they cost nothing.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from kerngrad.arrays.array import Array
from kerngrad.language import types
from kerngrad.language.types import DType, ScalarType, StructType, TensorType
from kerngrad.runtime import deferred, isolation, untracked
from kerngrad.runtime.memory import Buffer, View


class Substitution:
    """The copies that its thread sees inside `open()`. Each is made when its array is first used.

    Args:
        private: the buffers of which the thread sees copies, which it may change even if others may not.
        wide: whether `float` means f64. Arrays from before are then seen as copies in f64, apart from a
            struct's pinned fields and from memory that others can write, unless that is `private`.
        on_copy: is told of each copy.
    """

    def __init__(self, private: Collection[Buffer], wide: bool, on_copy: Callable[[Buffer], None]) -> None:
        self._private = private
        self._wide = wide
        self._on_copy = on_copy
        self._outer = _thread.substitution
        self._known: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._copies: dict[Buffer, Buffer] = {}
        self._substitutes: dict[Array, Array] = {}

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Show the copies to this thread for the length of the `with` statement."""
        float_type = types.host.float_type
        deferred.flush()
        with _intercepting():
            try:
                _thread.substitution, types.host.float_type = self, types.f64 if self._wide else float_type
                yield
                deferred.flush()
            finally:
                _thread.substitution, types.host.float_type = self._outer, float_type

    def original(self, view: View) -> View:
        """The view that a view of a copy stands for. Any other view stands for itself."""
        return next((_moved(view, old) for old, copy in self._copies.items() if copy is view.buffer), view)

    # What the properties call

    def made(self, views: Iterable[View]) -> None:
        """Note a new array, which is seen as it is."""
        self._known.update(view.buffer for view in views)
        if self._outer:
            self._outer.made(views)

    def seen(self, array: Array) -> Array:
        """The array whose slots the thread gets in place of this one's."""
        if self._outer:
            array = self._outer.seen(array)
        if (substitute := self._substitutes.get(array)) is not None:
            return substitute
        views, copied = _SLOTS["views"].__get__(array), False
        for view in views:
            if view.buffer not in self._known:
                base = array if array._base is None else array._base
                self._substitute(self._outer.seen(base) if self._outer else base)
            copied = copied or view.buffer in self._copies
        if not copied:
            return array
        dtype, moved = _SLOTS["dtype"].__get__(array), [self._relocated(view) for view in views]
        widened = any(
            new.buffer.scalar is not old.buffer.scalar for new, old in zip(moved, views, strict=True)
        )
        substitute = self._substitutes[array] = Array(
            _wider(dtype) if widened else dtype, tuple(moved), array
        )
        return substitute

    def _relocated(self, view: View) -> View:
        return _moved(view, self._copies.get(view.buffer, view.buffer))

    def _substitute(self, base: Array) -> None:
        """Copy the buffers of a whole array if they need it, since a struct changes precision as a whole."""
        buffers, dtype = (
            [view.buffer for view in _SLOTS["views"].__get__(base)],
            _SLOTS["dtype"].__get__(base),
        )
        private = any(buffer in self._private for buffer in buffers)
        widens = self._wide and (private or not any(buffer.foreign for buffer in buffers))
        for buffer, leaf in zip(buffers, (_wider(dtype) if widens else dtype).leaves, strict=True):
            if buffer not in self._known:
                self._known.add(buffer)
                if buffer in self._private or leaf.scalar is not buffer.scalar:
                    copy = self._copies[buffer] = _copy(buffer, leaf.scalar)
                    self._known.add(copy)
                    self._on_copy(copy)


def _wider(dtype: DType) -> DType:
    """The type in f64. An array does not remember whether its f32 was `float`, but a struct's fields do."""
    if isinstance(dtype, StructType):
        return dtype.astype(types.f64)
    if dtype.leaves[0].scalar is not types.f32:
        return dtype
    return dtype.of(types.f64) if isinstance(dtype, TensorType) else types.f64


def _moved(view: View, buffer: Buffer) -> View:
    """The same scalars in a copy of the view's buffer, where they may have another size."""
    old, new = view.buffer.scalar.numpy.itemsize, buffer.scalar.numpy.itemsize
    strides = tuple(stride * new // old for stride in view.strides)
    return View(buffer, view.offset * new // old, view.shape, strides, view.rank)


def _copy(buffer: Buffer, scalar: ScalarType) -> Buffer:
    """A copy of a buffer and of its flags, converted to another scalar type."""
    copy = untracked.allocate(buffer.device, scalar, buffer.nbytes * scalar.bits // buffer.scalar.bits)
    untracked.copy(_moved(buffer.whole(), copy), buffer.whole())
    if buffer.source_geometry:
        moved = _moved(View(buffer, *buffer.source_geometry, 0), copy)
        copy.source_geometry = moved.offset, moved.shape, moved.strides
    copy.foreign, copy.writable = buffer.foreign, buffer.writable
    copy.requires_grad, copy.suspended = buffer.requires_grad, buffer.suspended
    return copy


class _Thread(threading.local):
    substitution: Substitution | None = None


_thread = _Thread()
isolation.inherited.append(_thread)  # The frontend must see the arrays that the launch will get.
_SLOTS = {name: vars(Array)[name] for name in ("views", "dtype", "dispatch_key")}


def _property(name: str) -> property:
    """The property that replaces a slot of `Array` while any substitution is open."""
    read, write = _SLOTS[name].__get__, _SLOTS[name].__set__

    def get(array: Array) -> Any:
        active = _thread.substitution
        return read(array if active is None else active.seen(array))

    def set_views(array: Array, views: tuple[View, ...]) -> None:
        write(array, views)
        if _thread.substitution:
            _thread.substitution.made(views)

    return property(get, set_views if name == "views" else write)


_PROPERTIES = {name: _property(name) for name in _SLOTS}
_open = 0
"""The number of open substitutions, in all threads."""
_lock = threading.Lock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


@contextlib.contextmanager
def _intercepting() -> Iterator[None]:
    _count(1)
    try:
        yield
    finally:
        _count(-1)


def _count(change: int) -> None:
    """Count a substitution in or out, and give `Array` the properties if any is open, or else its slots."""
    global _open
    with _lock:
        _open += change
        for name, attribute in (_PROPERTIES if _open else _SLOTS).items():
            setattr(Array, name, attribute)
