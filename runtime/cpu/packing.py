"""The temporary arrays of one launch: packed copies of its operands, and those of loop distribution."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from kerngrad.language.types import ScalarType
from kerngrad.runtime.cpu import command_list
from kerngrad.runtime.cpu.device import CPU
from kerngrad.runtime.executable import Call, ErrorSink
from kerngrad.runtime.geometry import dense_strides
from kerngrad.runtime.memory import Buffer, View

_LINE, _ALIASED = 64, 1024
"""Rows that lie a multiple of the second apart fall into few sets of the cache, so they get a line more."""


@contextlib.contextmanager
def temporaries() -> Iterator[Callable[[ScalarType, int], Buffer]]:
    """Give a function that allocates buffers of unspecified contents, which last until the block ends.

    A command list keeps their memory, and its later launches use that again.
    """
    capture, taken = command_list.thread.capture, list[Buffer]()

    def allocate(scalar: ScalarType, nbytes: int) -> Buffer:
        fitting = [spare for spare in capture.spares if spare.nbytes >= nbytes] if capture else []
        if capture and fitting:
            capture.spares.remove(memory := min(fitting, key=lambda spare: spare.nbytes))
        else:
            memory = CPU.allocate(scalar, nbytes, False)
        taken.append(memory)
        return Buffer(CPU, scalar, memory.address, nbytes, memory.owner, True)

    try:
        yield allocate
    finally:
        if capture:
            capture.spares += taken


def is_packed(view: View, axis: int, rank: int) -> bool:
    """Whether the elements of a view with `rank` outer axes are dense, and contiguous along an axis."""
    element = dense_strides((1, *view.shape[rank:]), view.buffer.scalar.numpy.itemsize)
    return (view.strides[axis], *view.strides[rank:]) == element


def with_packed(call: Call, packed: Sequence[tuple[int, int, int]], views: Sequence[View]) -> Call:
    """A call that first copies the operands which lack the layout that the code takes. See `Code.packed`."""
    layouts = {
        position: (*_packed_layout(views[position], axis, rank), rank)
        for position, axis, rank in packed
        if not is_packed(views[position], axis, rank)
    }

    def run(views: Sequence[View], scalars: bytes, sink: ErrorSink | None) -> None:
        views = list(views)
        with temporaries() as allocate:
            for position, (strides, nbytes, rank) in layouts.items():
                source = views[position]
                views[position] = View(allocate(source.buffer.scalar, nbytes), 0, source.shape, strides, rank)
                CPU.copy(views[position], source)
            call(views, scalars, sink)

    return run if layouts else call


def _packed_layout(view: View, axis: int, rank: int) -> tuple[tuple[int, ...], int]:
    """The strides and the bytes of a copy of a view in which `axis` is the innermost of the outer ones."""
    step, *components = dense_strides((1, *view.shape[rank:]), view.buffer.scalar.numpy.itemsize)
    strides = {}
    for each in (axis, *(n for n in reversed(range(rank)) if n != axis)):
        strides[each], step = step, step * max(view.shape[each], 1)
        step += _LINE * (step % _ALIASED == 0)
    return (*(strides[n] for n in range(rank)), *components), step
