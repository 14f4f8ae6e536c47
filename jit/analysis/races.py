"""Static race detection, from a launch's `dim`, its integer arguments and its arrays' shapes.

The `RaceFilter` rules races out by interval analysis. The `RaceProver` proves one, by evaluating the index
arithmetic for a sample of the threads and finding two that conflict. A launch that neither decides needs an
instrumented run (`jit/race_check.py`).
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerngrad.jit.analysis import intervals
from kerngrad.jit.analysis.memo import Dim, LaunchAnalysis, LaunchParams
from kerngrad.language import types
from kerngrad.language.errors import Frame
from kerngrad.protocol.index_expr import CONFLICTS, OBSERVATION, Access

_ALL_THREADS = 4096
_VERBS = {"load": "reads", "store": "stores to", "update": "updates", "atomic": "updates"}
HINT = (
    "The result would depend on the order in which threads run. Write to another array than the one that "
    "is read, or split the work into two launches. To combine threads' values, use `+=` or an atomic."
)


class RaceAccess(NamedTuple):
    """One of the two accesses of a race, with the thread that makes it."""

    thread: tuple[int, ...]
    kind: str
    array: int
    frames: Sequence[Frame]


class Race(NamedTuple):
    """Two threads' conflicting accesses to one element."""

    writer: RaceAccess
    other: RaceAccess

    def describe(self, names: Sequence[str], hint: str = HINT) -> tuple[str, Sequence[Frame], str]:
        """The message, frames and hint of the error."""
        (first, first_kind, array, frames), (second, second_kind, other, other_frames) = self
        one, another = (thread[0] if len(thread) == 1 else thread for thread in (first, second))
        alias = "" if other == array else f" through `{names[other]}`"
        message = (
            f"threads race on `{names[array]}`: thread {one} {_VERBS[first_kind]} an element that "
            f"thread {another} {_VERBS[second_kind]}{alias}"
        )
        return message, frames, "\n".join(["The other access:", *(f.render() for f in other_frames), hint])


def _shift(function: Callable[..., Any], x: Any, y: Any) -> Any:
    """Shift as a kernel does: a count that is negative or too large shifts all bits out."""
    return function(x, np.where((y < 0) | (y >= 8 * x.itemsize), 8 * x.itemsize, y).astype(y.dtype))


_OPS: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs},
    **{"floordiv": np.floor_divide, "mod": np.mod, "min": np.minimum, "max": np.maximum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "select": np.where},
    "shl": functools.partial(_shift, np.left_shift),
    "shr": functools.partial(_shift, np.right_shift),
    "in_range": lambda x, n: (x >= 0) & (x < n),
    "convert": lambda x: x,
}


@functools.lru_cache(maxsize=16)
def _sample(dim: Dim) -> NDArray[Any]:
    """A sample of threads, one in each column. For any distance along an axis, two are that far apart."""
    if math.prod(dim) <= _ALL_THREADS:
        return np.indices(dim).reshape(len(dim), -1)
    parts = [np.indices([min(extent, 4) for extent in dim]).reshape(len(dim), -1)]
    for axis, extent in enumerate(dim):
        step = min(math.isqrt(extent) + 2, extent, _ALL_THREADS)
        positions = np.r_[:step, 0 : extent : max(step - 2, extent // _ALL_THREADS, 1), extent - 1]
        parts.append(line := np.tile(np.array(dim)[:, None] // 2, len(positions)))
        line[axis] = positions
    return np.concatenate(parts, axis=1)


class RaceProver(LaunchAnalysis[Race | None]):
    """Looks for two threads that are sure to race. Its accesses' indices and conditions must all be exact."""

    def compute(self, params: LaunchParams) -> Race | None:
        if math.prod(params.dim) < 2 or not self._may_overlap(params):
            return None
        threads = _sample(params.dim)
        numbers = np.ravel_multi_index(tuple(threads), params.dim)
        params = params._replace(arguments={n: int(number) for n, number in params.arguments.items()})
        values = self._sample_values(params, threads)
        found: dict[str, list[NDArray[Any]]] = {access.kind: [] for access in self.accesses}
        for site, access in enumerate(self.accesses):
            addresses, columns = _addresses(access, values, params)
            found[access.kind].append(np.stack([addresses, numbers[columns], np.full(len(columns), site)]))
        for kinds in CONFLICTS:
            if set(kinds) <= found.keys() and (pair := _find_conflict(*(np.hstack(found[k]) for k in kinds))):
                return Race(
                    *(
                        race_access(self.accesses[site], np.unravel_index(n, params.dim))
                        for _, n, site in pair
                    )
                )
        return None

    def _may_overlap(self, params: LaunchParams) -> bool:
        """Whether the bounding boxes of any conflicting accesses overlap.

        This is quick, and spares `x[t + 1, i] = x[t, i - 1]` the sampling at each step.
        """
        values, parts = intervals.intervals_of(self.nodes, params), {}
        for array, kind in {(access.array, access.kind) for access in self.accesses}:
            accesses = [access for access in self.accesses if (access.array, access.kind) == (array, kind)]
            parts[array, kind] = intervals.box(accesses, values, params.views[array])
        return any(
            (a_kind, b_kind) in CONFLICTS and not _cannot_overlap(params, a, x, b, y)
            for ((a, a_kind), x), ((b, b_kind), y) in itertools.product(parts.items(), repeat=2)
        )

    def _sample_values(self, params: LaunchParams, threads: NDArray[Any]) -> list[NDArray[Any]]:
        """The value of each node, with a row for each of four loop trips and a column for each thread."""
        values: list[NDArray[Any]] = []
        with np.errstate(all="ignore"):
            for node in self.nodes:
                operands = [values[n] for n in node.operands]
                if node.op == "thread":
                    value = threads[None, node.literal[0]]
                elif node.op == "counter":
                    last = operands[0][:1] - 1
                    value = np.concatenate([*(np.full_like(last, trip) for trip in range(3)), last])
                else:
                    number = params.number(node)
                    value = _OPS[node.op](*operands) if number is None else np.array([[number]])
                values.append(value.astype(types.SCALARS[node.type].numpy, copy=False))
        return [np.broadcast_to(value, (4, threads.shape[1])) for value in values]


class RaceFilter(LaunchAnalysis[bool]):
    """Finds whether two threads may make conflicting accesses, as far as interval analysis shows."""

    def compute(self, params: LaunchParams) -> bool:
        if math.prod(params.dim) < 2:
            return False
        values, kinds = intervals.intervals_of(self.nodes, params), (*CONFLICTS, OBSERVATION)

        def are_disjoint(accesses: Sequence[Access]) -> bool:
            return intervals.are_disjoint(accesses, values, params.views[accesses[0].array], params.dim)

        boxes = {
            access: intervals.box([access], values, params.views[access.array]) for access in self.accesses
        }
        owned = {
            n for n in self.arrays if are_disjoint([access for access in self.accesses if access.array == n])
        }
        for first, second in itertools.product(self.accesses, repeat=2):
            same = first.array == second.array
            if (first.kind, second.kind) not in kinds or (same and first.array in owned):
                continue
            if _cannot_overlap(params, first.array, boxes[first], second.array, boxes[second]):
                continue
            if not (same and are_disjoint([first, second])):
                return True
        return False


def _cannot_overlap(params: LaunchParams, a: int, x: intervals.Box, b: int, y: intervals.Box) -> bool:
    """Whether a part of one array and a part of another, or of the same, have no byte in common."""
    if a != b:
        x, y = _byte_range(params, a, x), _byte_range(params, b, y)
    return any(max(p[0], q[0]) > min(p[1], q[1]) for p, q in zip(x, y, strict=False))


def race_access(access: Access, thread: Iterable[Any]) -> RaceAccess:
    """An access as the thread with these indices makes it."""
    return RaceAccess(tuple(map(int, thread)), access.kind, access.array, access.frames)


def _byte_range(params: LaunchParams, array: int, part: intervals.Box) -> intervals.Box:
    """The first and the last address of a box of an array, as a box of one axis."""
    view = params.views[array]
    start, stop, _, _ = intervals.region(view, part)
    return ((view.buffer.address + view.offset + start, view.buffer.address + view.offset + stop - 1),)


def _addresses(
    access: Access, values: Sequence[NDArray[Any]], params: LaunchParams
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The addresses of the scalars that an access reaches, and for each its thread's column in the sample."""
    view, count = params.views[access.array], len(access.indices)
    executed = values[access.certain]
    address = np.full(executed.shape, view.buffer.address + view.offset, np.int64)
    for node, extent, stride in zip(access.indices, view.shape, view.strides, strict=False):
        index = values[node].astype(np.int64)
        executed = executed & (index >= 0) & (index < extent)
        address += index * stride
    block = np.zeros(1, np.int64)
    for extent, stride in zip(view.shape[count:], view.strides[count:], strict=True):
        block = np.add.outer(block, np.arange(min(extent, 8)) * stride).ravel()
    return np.add.outer(address[executed], block).ravel(), np.repeat(np.nonzero(executed)[1], len(block))


def _find_conflict(first: NDArray[Any], second: NDArray[Any]) -> tuple[list[int], list[int]] | None:
    """A column of each table, such that the two have one address (row 0) and different threads (row 1)."""
    if not first.size:
        return None
    first = first[:, np.lexsort(first[1::-1])]
    # Among those at one address, the least or the greatest thread differs from any given one, or none does.
    for candidate in (
        np.searchsorted(first[0], second[0]),
        np.searchsorted(first[0], second[0], "right") - 1,
    ):
        candidates = first[:, candidate.clip(0, first.shape[1] - 1)]
        for n in np.flatnonzero((candidates[0] == second[0]) & (candidates[1] != second[1]))[:1]:
            return candidates[:, n].tolist(), second[:, n].tolist()
    return None
