"""Runs a user's function again and again from the same state, and leaves no trace of it.

The function may reach arrays by any route: arguments, closures, globals, attributes. All of those end in
reading an `Array`'s `views`. So while a sandbox is open, that slot and the two that depend on it are
properties, which tell the sandbox of the thread that reads them. It then listens for writes to the array's
buffers, as a tape does, or shows the thread a copy in their place. At other times they cost nothing.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from kerngrad.arrays.array import Array
from kerngrad.autograd import undo
from kerngrad.autograd.undo import Patch
from kerngrad.jit import rng
from kerngrad.language import types
from kerngrad.language.types import DType, ScalarType, StructType, TensorType
from kerngrad.runtime import isolation, recorders
from kerngrad.runtime.memory import Buffer, View


class Sandbox:
    """Undoes what its thread writes and draws inside the block, and hides it from tapes.

    Args:
        private: the buffers of which the thread sees copies, which it may change even if others may not.
        wide: whether `float` means f64. Arrays from before the block are then seen as copies in f64, apart
            from a struct's pinned fields and from memory that others can write, unless that is `private`.
    """

    def __init__(self, private: Collection[Buffer] = (), wide: bool = False) -> None:
        self._private = private
        self._wide = wide
        self._outer = _thread.sandbox
        self._owner = threading.get_ident()
        self._known: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._copies: dict[Buffer, Buffer] = {}
        self._stand_ins: dict[Array, Array] = {}
        self._duals: dict[Buffer, Buffer] = {}
        self._undo: dict[tuple[Buffer, bytes], Patch] = {}
        self._kept: list[Patch] = []
        self.rebound: dict[tuple[object, str], object] = {}
        """What attributes held before the block. See `before_rebinding`."""
        self._first_draws = self._last_draws = rng.save()

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        float_type = types.host.float_type
        with recorders.hidden(), _intercepting():
            try:
                _thread.sandbox, types.host.float_type = self, types.f64 if self._wide else float_type
                yield
            except BaseException:
                self._kept, self._last_draws = [], self._first_draws
                raise
            finally:
                _thread.sandbox, types.host.float_type = self._outer, float_type
                self._close()

    def _close(self) -> None:
        try:
            self.rewind()
        finally:
            with undo.lock:
                for buffer in self._known:
                    undo.unsubscribe(buffer, self)
        for view, copy in self._kept:
            recorders.copy(view, copy)
        for buffer, dual in self._duals.items():
            buffer.dual = buffer.dual or dual
        rng.restore(self._last_draws)

    def rewind(self) -> None:
        """Return to the state at the start of the block."""
        for view, copy in reversed(self._undo.values()):
            recorders.copy(view, copy)
        self._undo.clear()
        for (owner, name), value in self.rebound.items():
            setattr(owner, name, value)
        self.rebound.clear()
        rng.restore(self._first_draws)

    def keep(self, views: Iterable[View]) -> None:
        """If the block ends well, leave these views, and the random numbers, as they are now."""
        written = {buffer for buffer, _ in self._undo}
        originals = {copy: buffer for buffer, copy in self._copies.items()}
        self._kept = [
            Patch.of(view)._replace(view=_moved(view, originals.get(view.buffer, view.buffer)))
            for view in views
            if view.buffer in written and not view.layout.overlapping
        ]
        self._last_draws = rng.save()

    def kept(self) -> list[View]:
        """Those of them that the block has changed."""
        return [view for view, _ in self._kept]

    # As a listener

    def save(self, view: View, finer: object = None) -> None:
        if threading.get_ident() == self._owner and (key := (view.buffer, view.descriptor)) not in self._undo:
            self._undo[key] = Patch.of(view)

    def save_all(self, buffer: Buffer) -> None:
        if buffer.writable:
            self.save(buffer.whole())

    def _listen(self, buffer: Buffer) -> None:
        self._known.add(buffer)
        with undo.lock:
            undo.subscribe(buffer, self)
        if buffer.dual is not None:
            self._duals[buffer], buffer.dual = buffer.dual, None  # or the writes would end it

    # What the properties call

    def made(self, views: Iterable[View]) -> None:
        """A new array needs no undoing, unless its memory is not new."""
        for view in views:
            if view.buffer not in self._known:
                self._listen(view.buffer) if view.buffer.foreign else self._known.add(view.buffer)
        if self._outer:
            self._outer.made(views)

    def seen(self, array: Array) -> Array:
        """The array whose slots the thread gets in place of this one's."""
        if self._outer:
            array = self._outer.seen(array)
        if (stand_in := self._stand_ins.get(array)) is not None:
            return stand_in
        views, copied = _SLOTS["views"].__get__(array), False
        for view in views:
            if view.buffer not in self._known:
                base = array if array._base is None else array._base
                self._meet(self._outer.seen(base) if self._outer else base)
            copied = copied or view.buffer in self._copies
        if not copied:
            return array
        dtype, moved = _SLOTS["dtype"].__get__(array), [self._on_copy(view) for view in views]
        widened = any(
            new.buffer.scalar is not old.buffer.scalar for new, old in zip(moved, views, strict=True)
        )
        stand_in = self._stand_ins[array] = Array(_wider(dtype) if widened else dtype, tuple(moved), array)
        return stand_in

    def _on_copy(self, view: View) -> View:
        return _moved(view, self._copies.get(view.buffer, view.buffer))

    def _meet(self, base: Array) -> None:
        """A struct changes precision as a whole, so this goes by whole arrays and not by their views."""
        buffers, dtype = (
            [view.buffer for view in _SLOTS["views"].__get__(base)],
            _SLOTS["dtype"].__get__(base),
        )
        private = any(buffer in self._private for buffer in buffers)
        widens = self._wide and (private or not any(buffer.foreign for buffer in buffers))
        for buffer, leaf in zip(buffers, (_wider(dtype) if widens else dtype).leaves, strict=True):
            if buffer not in self._known:
                self._listen(buffer)
                if buffer in self._private or leaf.scalar is not buffer.scalar:
                    self._copies[buffer] = _copy(buffer, leaf.scalar)
                    self._listen(self._copies[buffer])


def is_open() -> bool:
    """Whether this thread is in a sandbox."""
    return _thread.sandbox is not None


def before_rebinding(owner: object, *names: str) -> None:
    """For an object that changes by swapping its arrays for others: a sandbox swaps them back."""
    if sandbox := _thread.sandbox:
        for name in names:
            sandbox.rebound.setdefault((owner, name), getattr(owner, name))


def _wider(dtype: DType) -> DType:
    """An array does not remember whether it was made with `float` or with f32, but a struct's fields do."""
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
    copy = buffer.device.allocate(scalar, buffer.nbytes * scalar.bits // buffer.scalar.bits, False)
    buffer.device.copy(_moved(buffer.whole(), copy), buffer.whole())
    if buffer.form:
        form = _moved(View(buffer, *buffer.form, 0), copy)
        copy.form = form.offset, form.shape, form.strides
    for flag in ("foreign", "writable", "requires_grad", "suspended"):
        setattr(copy, flag, getattr(buffer, flag))
    return copy


class _Thread(threading.local):
    sandbox: Sandbox | None = None


_thread = _Thread()
isolation.inherited.append(_thread)  # The frontend must see the arrays that the launch will get.
_SLOTS = {name: vars(Array)[name] for name in ("views", "dtype", "dispatch_key")}


def _property(name: str) -> property:
    read, write = _SLOTS[name].__get__, _SLOTS[name].__set__

    def get(array: Array) -> Any:
        sandbox = _thread.sandbox
        return read(array if sandbox is None else sandbox.seen(array))

    def set_views(array: Array, views: tuple[View, ...]) -> None:
        write(array, views)
        if _thread.sandbox:
            _thread.sandbox.made(views)

    return property(get, set_views if name == "views" else write)


_PROPERTIES = {name: _property(name) for name in _SLOTS}
_open = 0
"""The number of open sandboxes, in all threads."""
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
    global _open
    with _lock:
        _open += change
        for name, attribute in (_PROPERTIES if _open else _SLOTS).items():
            setattr(Array, name, attribute)
