"""Lists of single scalars, with which a tape's cost follows the work and not the size of an array."""

from __future__ import annotations

from typing import Any, NamedTuple

from kerngrad.arrays.array import Array
from kerngrad.autograd.undo import RestoredMemory
from kerngrad.jit.kernel import kernel
from kerngrad.jit.launch import Launch
from kerngrad.language import intrinsics as kg
from kerngrad.language import types
from kerngrad.runtime import recorders
from kerngrad.runtime.memory import MAX_EXTENT, Buffer, View


@kernel
def _scatter(target: Any, places: Any, values: Any) -> None:
    n = kg.tid()
    target[places[n]] = values[n]


@kernel
def _list_changes(new: Any, old: Any, count: Any, places: Any, values: Any) -> None:
    i = kg.tid()
    if new[i] != old[i]:
        n = kg.atomic_add(count, (), 1)
        if n < len(values):
            places[n][0] = i
            values[n] = new[i]


@kernel
def _find_survivors(target: Any, places: Any, values: Any, latest: Any) -> None:
    n = kg.tid()
    left, value = target[places[n]], values[n]
    if left == value or (left != left and value != value):
        kg.atomic_max(latest, places[n], n + 1)


@kernel
def _store_survivors(tangent: Any, places: Any, tangents: Any, latest: Any) -> None:
    n = kg.tid()
    if latest[places[n]] == n + 1:
        tangent[places[n]] = tangents[n]


class Scattered(NamedTuple):
    """Some scalars of a view: the indices of each along all axes, and its value."""

    view: View
    places: View
    values: View

    @property
    def nbytes(self) -> int:
        return self.places.nbytes + self.values.nbytes

    def undo(self, past: RestoredMemory) -> None:
        if count := self.values.shape[0]:
            target = self.view.on(past.clone(self.view.buffer))
            with recorders.paused():
                _scatter[count](_bits(target), _indices(self.places), _bits(self.values))


def overwritten(launch: Launch, position: int, nbytes: int, sink: Any) -> Scattered | None:
    """What a launch is about to overwrite in an array, if that can be listed in well under `nbytes`."""
    program, view, aliasing = launch.program, launch.views[position], launch.plan.aliasing
    if not program.summary("is_foreseeable", aliasing, position):
        return None
    lists = _room(view, nbytes)
    code = program.variant(launch.device, "overwrites", aliasing, position)
    code.run(launch.dim, [*launch.views, *lists], launch.scalars, sink)
    return _trimmed(view, *lists)


def changes(view: View, before: View) -> Scattered | None:
    """What a flat view holds where it differs from a copy, if that list is well under its size."""
    if view.shape[0] > MAX_EXTENT:
        return None
    count, places, values = _room(view, view.nbytes)
    with recorders.paused():
        lists = Array(types.i64, (count,)), _indices(places), _bits(values)
        _list_changes[view.shape[0]](_bits(view), _bits(before), *lists)
    return _trimmed(view, count, places, values)


def store_survivors(
    count: int, target: View, tangent: View, places: View, values: View, tangents: View
) -> None:
    """Of the values that atomics wrote to `target`, those that are still there give it their tangents.

    Among equal values the last in the list wins, as it must if one thread wrote them.
    """
    latest = _scalars(target.buffer.device.dense(types.i32, target.shape, zero=True))
    _find_survivors[count](_scalars(target), _indices(places), _scalars(values), latest)
    _store_survivors[count](_scalars(tangent), _indices(places), _scalars(tangents), latest)


def _room(view: View, nbytes: int) -> tuple[View, View, View]:
    device, scalar, axes = view.buffer.device, view.buffer.scalar, len(view.shape)
    room = min(nbytes // (2 * (4 * axes + scalar.numpy.itemsize)), MAX_EXTENT)
    count = device.dense(types.i64, (), zero=True)
    return count, device.dense(types.i32, (room, axes), 1), device.dense(scalar, (room,), 1)


def _trimmed(view: View, count: View, places: View, values: View) -> Scattered | None:
    device = view.buffer.device
    if (used := int(device.read(count))) > values.shape[0]:
        return None
    heads = (View(full.buffer, 0, (used, *full.shape[1:]), full.strides, 1) for full in (places, values))
    return Scattered(view, *map(device.dense_copy, heads))


def _bits(view: View) -> Array:
    """As integers, which copy and compare exactly."""
    return _scalars(view, view.buffer.as_integers())


def _scalars(view: View, buffer: Buffer | None = None) -> Array:
    """All axes of a view as outer ones, of which it gets at least one."""
    buffer, shape = buffer or view.buffer, view.shape or (1,)
    return Array(buffer.scalar, (View(buffer, view.offset, shape, view.strides or (0,), len(shape)),))


def _indices(places: View) -> Array:
    return Array(types.vector(places.shape[1], types.i32), (places,))
