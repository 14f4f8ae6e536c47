"""Interval analysis: what a launch may access, given its `dim`, its integer arguments and its arrays.

An `AffineInterval` bounds each integer: multiples of thread indices and loop counters, plus an interval.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kerngrad.jit.analysis.memo import Dim, LaunchAnalysis, LaunchParams
from kerngrad.language import types
from kerngrad.protocol.index_expr import Access, IndexExpr
from kerngrad.runtime.memory import Region, View

Box = tuple[tuple[int, int], ...]
"""The least and the greatest index along some leading axes."""
_MOST_PERMUTATIONS = 64
_LIMITS = {name: (0, 1) if s.kind == "b" else s.limits for name, s in types.SCALARS.items() if s.kind != "f"}


class AffineInterval(NamedTuple):
    """An abstract integer: the sum of `terms` and of some number from `low` to `high`.

    Its value lies from `least` to `most`, which may be tighter than the sum implies. `terms` maps each
    variable to its weight. A variable is a name and its greatest value, and its least value is 0. The name is
    an axis of the launch or, if it is negative, stands for a loop's counter.
    """

    terms: dict[tuple[int, int], int]
    low: int
    high: int
    least: int
    most: int


def _between(low: int, high: int) -> AffineInterval:
    return AffineInterval({}, low, high, low, high)


def affine_interval(terms: dict[tuple[int, int], int], low: int, high: int) -> AffineInterval:
    """The `AffineInterval` whose bounds are those that its terms and its interval imply."""
    least, most = low, high
    for (_, last), weight in terms.items():
        least, most = (least, most + weight * last) if weight > 0 else (least + weight * last, most)
    return AffineInterval(terms, low, high, least, most)


def _variable(name: int, last: int) -> AffineInterval:
    return AffineInterval({(name, last): 1}, 0, 0, 0, last) if last > 0 else _between(0, 0)


def _add(x: AffineInterval, y: AffineInterval, factor: int = 1) -> AffineInterval:
    """`x + factor * y`."""
    terms = dict(x.terms)
    for variable, weight in y.terms.items():
        terms[variable] = terms.get(variable, 0) + factor * weight
    low, high = sorted((factor * y.low, factor * y.high))
    total = affine_interval({variable: w for variable, w in terms.items() if w}, x.low + low, x.high + high)
    least, most = sorted((factor * y.least, factor * y.most))  # tighter where either has been clamped
    return AffineInterval(*total[:3], max(total.least, x.least + least), min(total.most, x.most + most))


def _corners(function: Callable[[int, int], int], x: AffineInterval, y: AffineInterval) -> AffineInterval:
    """The bounds of a function that is monotonic in each argument, from its values at the four corners."""
    values = [function(a, b) for a in (x.least, x.most) for b in (y.least, y.most)]
    return _between(min(values), max(values))


def _multiply(x: AffineInterval, y: AffineInterval) -> AffineInterval:
    if x.least == x.most:
        x, y = y, x
    return _add(_ZERO, x, y.least) if y.least == y.most else _corners(operator.mul, x, y)


def _modulo(x: AffineInterval, y: AffineInterval) -> AffineInterval | None:
    if y.least <= 0:
        return None
    if y.least == y.most and x.least // y.least == x.most // y.least:
        return _add(x, y, -(x.least // y.least))
    return _between(0, y.most - 1)


def _select(condition: AffineInterval, x: AffineInterval, y: AffineInterval) -> AffineInterval:
    if condition.least == condition.most:
        return x if condition.least else y
    return _between(min(x.least, y.least), max(x.most, y.most))


def _mask(x: AffineInterval, y: AffineInterval) -> AffineInterval | None:
    if x.least == x.most and y.least == y.most:
        return _between(x.least & y.least, x.least & y.least)
    limits = [interval.most for interval in (x, y) if interval.least >= 0]
    return _between(0, min(limits)) if limits else None


def _negate(x: AffineInterval) -> AffineInterval:
    return AffineInterval(
        {variable: -w for variable, w in x.terms.items()}, -x.high, -x.low, -x.most, -x.least
    )


def _min(x: AffineInterval, y: AffineInterval) -> AffineInterval:
    """The minimum. It keeps one operand's terms, so a clamped index such as `min(i + 1, n - 1)` has them."""
    if y.most <= x.least or (len(y.terms) > len(x.terms) and x.most > y.least):
        x, y = y, x
    excess = max(x.most - y.least, 0)
    return AffineInterval(x.terms, x.low - excess, x.high, min(x.least, y.least), min(x.most, y.most))


def _equal(x: AffineInterval, y: AffineInterval) -> AffineInterval:
    return _between(x.least == x.most == y.least == y.most, x.least <= y.most and y.least <= x.most)


def _clipped(x: AffineInterval, least: int, most: int) -> AffineInterval:
    least = max(x.least, least)
    return _between(least, max(min(x.most, most), least))


def _other_than(x: AffineInterval, y: AffineInterval) -> AffineInterval:
    return _clipped(x, x.least + (x.least == y.least == y.most), x.most - (x.most == y.least == y.most))


_ZERO, _ONE = _between(0, 0), _between(1, 1)
_RULES: dict[str, Callable[..., AffineInterval | None]] = {
    "add": _add,
    "sub": lambda x, y: _add(x, y, -1),
    "neg": _negate,
    "mul": _multiply,
    "floordiv": lambda x, y: _corners(operator.floordiv, x, y) if y.least > 0 else None,
    "mod": _modulo,
    "min": _min,
    "max": lambda x, y: _negate(_min(_negate(x), _negate(y))),
    "abs": lambda x: x if x.least >= 0 else _between(0, max(-x.least, x.most)),
    "and": _mask,
    "shl": lambda x, y: _add(_ZERO, x, 1 << y.least) if 0 <= y.least == y.most < 64 else None,
    "shr": lambda x, y: _corners(operator.rshift, x, y) if 0 <= y.least <= y.most < 64 else None,
    "lt": lambda x, y: _corners(lambda a, b: int(a < b), x, y),
    "le": lambda x, y: _corners(lambda a, b: int(a <= b), x, y),
    "eq": _equal,
    "ne": lambda x, y: _add(_ONE, _equal(x, y), -1),
    "in_range": lambda x, y: _ONE if x.least >= 0 and x.most < y.least else None,
    "below": lambda x, y: _clipped(x, x.least, y.most - 1),
    "at_most": lambda x, y: _clipped(x, x.least, y.most),
    "above": lambda x, y: _clipped(x, y.least + 1, x.most),
    "at_least": lambda x, y: _clipped(x, y.least, x.most),
    "same_as": lambda x, y: _clipped(x, y.least, y.most),
    "other_than": _other_than,
    "select": _select,
    "convert": lambda x: x,
}
"""The transfer function of each op.

Without one, or where the result may have wrapped around, a value is anything that its type allows.
"""


def intervals_of(nodes: Sequence[IndexExpr], params: LaunchParams) -> list[AffineInterval]:
    """The bounds of each node in one launch, by abstract interpretation."""
    values: list[AffineInterval] = []
    for position, node in enumerate(nodes):
        if rule := _RULES.get(node.op):
            result = rule(*[values[n] for n in node.operands])
        elif node.op == "thread":
            result = _variable(node.literal[0], params.dim[node.literal[0]] - 1)
        elif node.op == "counter":
            result = _variable(-1 - position, values[node.operands[0]].most - 1)
        else:
            result = None if (number := params.number(node)) is None else _between(number, number)
        low, high = _LIMITS[node.type]
        values.append(
            result if result and low <= result.least and result.most <= high else _between(low, high)
        )
    return values


def box(accesses: Sequence[Access], values: Sequence[AffineInterval], view: View) -> Box:
    """The bounding box of some accesses to one array, clipped to the array."""
    return tuple(
        (max(min(values[n].least for n in column), 0), min(max(values[n].most for n in column), extent - 1))
        for extent, *column in zip(view.shape, *[access.indices for access in accesses], strict=False)
    )


class Regions(LaunchAnalysis[dict[int, Region]]):
    """Finds the region of each array that some accesses may reach."""

    is_literal = True

    def compute(self, params: LaunchParams) -> dict[int, Region]:
        values, regions = intervals_of(self.nodes, params), {}
        for array in self.arrays:
            view, accesses = (
                params.views[array],
                [access for access in self.accesses if access.array == array],
            )
            regions[array] = region(view, box(accesses, values, view))
        return regions


def region(view: View, part: Box) -> Region:
    """The region of a view that a box of its indices covers."""
    shape = (*[max(last - first + 1, 0) for first, last in part], *view.shape[len(part) :])
    if 0 in shape:
        return 0, 0, 0, shape
    offset = sum([first * stride for (first, _), stride in zip(part, view.strides, strict=False)])
    start, stop = offset, offset + view.buffer.scalar.numpy.itemsize
    for extent, stride in zip(shape, view.strides, strict=True):
        start, stop = start + (extent - 1) * min(stride, 0), stop + (extent - 1) * max(stride, 0)
    return start, stop, offset, shape


class DisjointStores(LaunchAnalysis[tuple[int, ...]]):
    """Finds the arrays in which different threads' stores are disjoint, as in `y[i * n + j]`."""

    def compute(self, params: LaunchParams) -> tuple[int, ...]:
        values, found = intervals_of(self.nodes, params), []
        for array in self.arrays:
            own, view = [access for access in self.accesses if access.array == array], params.views[array]
            if are_disjoint(own, values, view, params.dim) or (
                not view.layout.overlapping and self._are_permutations(own, values, params.dim)
            ):
                found.append(array)
        return tuple(found)

    def _are_permutations(self, stores: Sequence[Access], values: Sequence[AffineInterval], dim: Dim) -> bool:
        """Whether each store has a part of the array to itself, and indices that tell its thread apart."""
        distinct = list(dict.fromkeys(store.indices for store in stores))
        threads = {axis for axis, extent in enumerate(dim) if extent > 1}
        if len(distinct) > _MOST_PERMUTATIONS or not all(
            threads <= {self._axis_told_by(n, values) for n in indices} for indices in distinct
        ):
            return False
        return all(
            any(
                values[x].most < values[y].least or values[y].most < values[x].least
                for x, y in zip(first, second, strict=False)
            )
            for first, second in itertools.combinations(distinct, 2)
        )

    def _axis_told_by(self, n: int, values: Sequence[AffineInterval]) -> int | None:
        """The axis of the launch, if any, along which an index such as `(i + 1) % n` never repeats."""
        node, index, period = self.nodes[n], values[n], math.inf
        if node.op in ("mod", "and") and not index.terms:
            index, modulus = (values[operand] for operand in node.operands)
            is_mask = node.op == "and"
            if not 0 < modulus.least == modulus.most or (is_mask and modulus.least & modulus.least + 1):
                return None
            period = modulus.least + is_mask
        if index.low != index.high or len(index.terms) != 1:
            return None
        (((axis, last), weight),) = index.terms.items()
        return axis if abs(weight) * last < period else None


class StoredRegions(LaunchAnalysis[list[tuple[int, Region]]]):
    """Finds regions in which a launch is sure to store to each element, as in `y[t + 1, i] = ...`.

    It takes stores whose indices and conditions are exact, and gives each region with its array.
    """

    is_literal = True

    def compute(self, params: LaunchParams) -> list[tuple[int, Region]]:
        values, found = intervals_of(self.nodes, params), []
        for access in self.accesses:
            view, indices = params.views[access.array], [values[n] for n in access.indices]
            axes = [name for index in indices for name, _ in index.terms]
            are_threads = min(axes, default=0) >= 0 and len(set(axes)) == len(axes)
            if (values[access.certain].least == 1 and are_threads) and all(
                0 <= index.low == index.high and index.most < extent and set(index.terms.values()) <= {1}
                for index, extent in zip(indices, view.shape, strict=False)
            ):
                found.append((access.array, region(view, tuple((x.least, x.most) for x in indices))))
        return found


def are_disjoint(accesses: Sequence[Access], values: Sequence[AffineInterval], view: View, dim: Dim) -> bool:
    """Whether the bounds prove that no two threads make these accesses to the same byte of one array.

    Accesses whose byte ranges overlap form a cluster. A cluster passes if all of its accesses have the same
    weights, and each weight exceeds all that the smaller ones can add up to, as in a mixed-radix number.
    """
    threads = {(axis, extent - 1) for axis, extent in enumerate(dim) if extent > 1}
    clusters: list[list[tuple[AffineInterval, dict[tuple[int, int], int]]]] = []
    reached = -math.inf
    for interval, pins in sorted(
        (_byte_interval(access, values, view, dim) for access in accesses), key=lambda pair: pair[0].least
    ):
        if interval.least > reached:
            clusters.append([])
        clusters[-1].append((interval, pins))
        reached = max(reached, interval.most)
    for cluster in clusters:
        # All accesses must have the same terms, except that one may lack those of the axes it is pinned on.
        terms = max((interval.terms for interval, _ in cluster), key=len)
        ends = []
        for interval, pins in cluster:
            if {**{v: w for v, w in terms.items() if v in pins}, **interval.terms} != terms:
                return False
            shift = sum(weight * pins.get(variable, 0) for variable, weight in terms.items())
            ends += [interval.low - shift, interval.high - shift]
        for variable in threads - terms.keys():
            if (
                len(pinned_indices := {pins.get(variable) for _, pins in cluster}) > 1
                or None in pinned_indices
            ):
                return False
        reach = max(ends) - min(ends)
        for weight, last in sorted((abs(weight), last) for (_, last), weight in terms.items()):
            if weight <= reach:
                return False
            reach += weight * last
    return True


def _byte_interval(
    access: Access, values: Sequence[AffineInterval], view: View, dim: Dim
) -> tuple[AffineInterval, dict[tuple[int, int], int]]:
    """The bounds of the byte offsets that an access reaches, and the thread indices that it is pinned to."""
    pins = {(a, dim[a] - 1): values[n].least for a, n in access.pins if values[n].least == values[n].most}
    accessed = _between(0, view.buffer.scalar.numpy.itemsize - 1)
    for axis, (extent, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        index = values[access.indices[axis]] if axis < len(access.indices) else None
        if index is None or (index.high - index.low >= extent):
            index = _between(0, extent - 1)
        accessed = _add(accessed, index, stride)
    shift = sum(weight * pins.get(variable, 0) for variable, weight in accessed.terms.items())
    terms = {variable: weight for variable, weight in accessed.terms.items() if variable not in pins}
    # A loop that stays between two threads' steps is only a longer stretch of bytes.
    step = min((abs(weight) for (name, _), weight in terms.items() if name >= 0), default=math.inf)
    inner = {v: weight for v, weight in terms.items() if v[0] < 0 and abs(weight) < step}
    stretch = affine_interval(inner, accessed.low + shift, accessed.high + shift)
    return affine_interval(
        {v: w for v, w in terms.items() if v not in inner}, stretch.least, stretch.most
    ), pins


class Bounds(LaunchAnalysis[tuple[int, ...]]):
    """Finds the greatest value of each index of one access, such as the counts of a kernel's loops."""

    is_literal = True

    def compute(self, params: LaunchParams) -> tuple[int, ...]:
        values = intervals_of(self.nodes, params)
        return tuple([values[n].most for n in self.accesses[0].indices])
