"""The temporary arrays of one launch: packed copies of its operands, and those of loop distribution."""

import threading
from collections.abc import Sequence
from typing import Self

from kerngrad.protocol.layout import PADDING
from kerngrad.runtime.cpu import command_list
from kerngrad.runtime.cpu.device import CPU
from kerngrad.runtime.cpu.strided import Transfer
from kerngrad.runtime.executable import Call, ErrorSink
from kerngrad.runtime.geometry import dense_strides
from kerngrad.runtime.memory import Buffer, View

_STACK_BYTES, _MOST_VIEWS = 1 << 20, 256
_LINE, _ALIASED = 64, 1024
"""Rows that lie a multiple of the second apart fall into few sets of the cache, so they get a line more."""


class _Stack(threading.local):
    """A thread's memory for small temporaries, which would take longer to allocate than to fill."""

    memory: Buffer | None = None
    top = 0

    def __init__(self) -> None:
        self._views: dict[tuple[View, int], View] = {}

    def push(self, geometry: View) -> View | None:
        """The view for a geometry at the top of the stack, or None if there is no room."""
        start, nbytes = self.top, geometry.buffer.nbytes
        if (end := start + nbytes + -nbytes % _LINE + PADDING) > _STACK_BYTES:
            return None
        if (view := self._views.get((geometry, start))) is None:
            if len(self._views) >= _MOST_VIEWS:
                self._views.clear()
            memory = self.memory = self.memory or CPU.allocate(geometry.buffer.scalar, _STACK_BYTES, False)
            owner = memory.owner[start:]
            buffer = Buffer(CPU, geometry.buffer.scalar, memory.address + start, nbytes, owner, True)
            view = self._views[geometry, start] = geometry.on(buffer)
        self.top = end
        return view


_stack = _Stack()


class Temporaries:
    """A context whose arrays last until it ends. A command list keeps their memory for its later launches."""

    __slots__ = ("_capture", "_taken", "_top")

    def __enter__(self) -> Self:
        self._capture, self._taken, self._top = command_list.thread.capture, list[Buffer](), _stack.top
        return self

    def like(self, geometry: View) -> View:
        """An array of unspecified contents, in place of a view of a buffer that has a size but no memory."""
        scalar, nbytes, capture = geometry.buffer.scalar, geometry.buffer.nbytes, self._capture
        if capture is None:
            return _stack.push(geometry) or geometry.on(CPU.allocate(scalar, nbytes, False))
        if fitting := [spare for spare in capture.spares if spare.nbytes >= nbytes]:
            capture.spares.remove(memory := min(fitting, key=lambda spare: spare.nbytes))
        else:
            memory = CPU.allocate(scalar, nbytes, False)
        self._taken.append(memory)
        return geometry.on(Buffer(CPU, scalar, memory.address, nbytes, memory.owner, True))

    def __exit__(self, *exception: object) -> None:
        _stack.top = self._top
        if self._capture:
            self._capture.spares += self._taken


def is_packed(view: View, axis: int, rank: int) -> bool:
    """Whether the elements of a view with `rank` outer axes are dense, and contiguous along an axis."""
    element = dense_strides((1, *view.shape[rank:]), view.buffer.scalar.numpy.itemsize)
    return (view.strides[axis], *view.strides[rank:]) == element


def with_packed(call: Call, packed: Sequence[tuple[int, int, int]], views: Sequence[View]) -> Call:
    """A call that first copies the operands which lack the layout that the code takes. See `Code.packed`."""
    copies = {}
    for position, axis, rank in packed:
        if not is_packed(source := views[position], axis, rank):
            strides, nbytes = _packed_layout(source, axis, rank)
            copy = View(
                Buffer(CPU, source.buffer.scalar, 0, nbytes, None, True), 0, source.shape, strides, rank
            )
            copies[position] = copy, Transfer(copy, source, adds=False)

    def run(views: Sequence[View], scalars: bytes, sink: ErrorSink | None) -> None:
        views = list(views)
        with Temporaries() as temporaries:
            for position, (copy, transfer) in copies.items():
                source, views[position] = views[position], temporaries.like(copy)
                transfer(views[position], source)
            call(views, scalars, sink)

    return run if copies else call


def _packed_layout(view: View, axis: int, rank: int) -> tuple[tuple[int, ...], int]:
    """The strides and the bytes of a copy of a view in which `axis` is the innermost of the outer ones."""
    step, *components = dense_strides((1, *view.shape[rank:]), view.buffer.scalar.numpy.itemsize)
    strides = {}
    for each in (axis, *(n for n in reversed(range(rank)) if n != axis)):
        strides[each], step = step, step * max(view.shape[each], 1)
        step += _LINE * (step % _ALIASED == 0)
    return (*(strides[n] for n in range(rank)), *components), step
