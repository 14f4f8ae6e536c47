"""What a launch can promise its code, and the code that relies on that."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kerngrad.jit.analysis.intervals import (
    AffineInterval,
    Box,
    Regions,
    are_distinct,
    box,
    form,
    intervals_of,
    region,
)
from kerngrad.jit.analysis.memo import Dim, LaunchAnalysis, LaunchParams
from kerngrad.protocol.code import ExtraArray
from kerngrad.protocol.index_expr import Access, AccessSet, pruned
from kerngrad.protocol.sums import MOST_ROUNDINGS
from kerngrad.runtime.cpu import pool
from kerngrad.runtime.executable import Call, ErrorSink, Executable
from kerngrad.runtime.memory import View

_MOST_VERSIONS = 4
_REMEMBERED = 1024
_WORTH_A_VERSION = 1 << 14
"""A launch of fewer threads makes do with code that assumes less, if that has been compiled."""
_NARROW = 12
"""With a last axis up to this long, a launch runs faster with its lanes along the axis before."""
_MERGES_PER_ATOMIC = 16
"""About how many elements of a scratch copy can be merged in the time of one atomic addition."""
_ALWAYS_COPIED = 1 << 14
_WIDEST_SITE = 64
"""How many neighbouring threads one access may send to the same element, which sums them in its own type."""


class Assumptions(NamedTuple):
    """The options of the pass `assume`, and one of `fold-last-axis`."""

    checks: tuple[int, ...] = ()
    owned: tuple[int, ...] = ()
    banded: tuple[int, ...] = ()
    copied: tuple[int, ...] = ()
    apart: tuple[int, ...] = ()
    narrow: bool = False

    def assumed(self) -> dict[str, tuple[int, ...]]:
        return {name: numbers for name, numbers in self._asdict().items() if name != "narrow"}

    def implies(self, other: Assumptions) -> bool:
        pairs = zip(self.assumed().values(), other.assumed().values(), strict=True)
        return self.narrow >= other.narrow and all(set(ours) >= set(theirs) for ours, theirs in pairs)


class Signature(NamedTuple):
    """What is known of a variant of a kernel before it is compiled to machine code."""

    questions: AccessSet
    """Touches of these kinds:

        check     the condition of a check, whose number is in `array`
        update    a `+=` that may turn out to be owned or banded
        loops     the same if it is of f32, with the counters of the loops around it in `pins`
        revisits  the same with only those loops that may round an element again, if it is owned
        part      the leading indices of a `+=`, which all threads share
        other     the same indices of a load, store or atomic that may or may not meet those
    """
    extras: Sequence[ExtraArray]
    traffic: Mapping[int, int]
    """On the CPU, how many scalars a thread may add to each array of floats that others add to as well."""
    folds: bool
    """Whether it is worth a version for narrow launches."""


class AssumptionChecker(LaunchAnalysis[tuple[Assumptions, int]]):
    """Gives the premises that hold, and how far apart along the first axis banded threads may meet."""

    def __init__(self, outline: Signature) -> None:
        super().__init__(outline.questions, measured=outline.traffic)
        self._traffic = outline.traffic
        self._folds = outline.folds
        self._checks, self._updates, self._parts, self._others = (
            _by_array(self.accesses, kind) for kind in ("check", "update", "part", "other")
        )
        self._loops, self._revisits = (_by_array(self.accesses, kind) for kind in ("loops", "revisits"))

    def answer(self, params: LaunchParams) -> tuple[Assumptions, int]:
        values, views = intervals_of(self.nodes, params), params.views
        checks = tuple(n for n, (access,) in self._checks.items() if values[access.indices[0]].least == 1)
        owned, reaches = self._tame(params, values)
        tame, threads, workers = {*owned, *reaches}, math.prod(params.dim), pool.num_threads()
        parts = {n: box(accesses, values, views[n]) for n, accesses in self._parts.items() if n not in tame}
        copied, apart = [], []
        for n, traffic in self._traffic.items():
            start, stop, _, _ = region(views[n], parts.get(n, ()))
            if n not in tame and is_worth_copies(views[n], stop - start, threads * traffic, workers):
                copied.append(n)
        for n, others in self._others.items():
            if n not in tame and all(_are_apart(parts[n], box([t], values, views[n])) for t in others):
                apart.append(n)
        narrow = self._folds and _is_narrow(params.dim)
        assumptions = Assumptions(checks, owned, tuple(reaches), tuple(copied), tuple(apart), narrow)
        return assumptions, max(reaches.values(), default=0)

    def _tame(
        self, params: LaunchParams, values: Sequence[AffineInterval]
    ) -> tuple[tuple[int, ...], dict[int, int]]:
        """The owned arrays, and the reach in each banded one."""
        if self._updates and min(params.dim) < 2:  # What holds only for one row is not worth its own code.
            params = params._replace(dim=tuple(max(extent, 2) for extent in params.dim))
            values = intervals_of(self.nodes, params)
        owned, reaches = [], {}
        for array, accesses in self._updates.items():
            if are_distinct(accesses, values, params.views[array], params.dim):
                if _are_few(self._revisits.get(array, ()), values, ()):
                    owned.append(array)
            elif (reach := _band(accesses, values, params.dim)) is not None and _are_few(
                self._loops.get(array, ()), values, params.dim
            ):
                reaches[array] = int(reach)
        return tuple(owned), reaches


def _by_array(accesses: Sequence[Access], kind: str) -> dict[int, list[Access]]:
    found: dict[int, list[Access]] = {}
    for access in accesses:
        if access.kind == kind:
            found.setdefault(access.array, []).append(access)
    return found


def is_worth_copies(view: View, nbytes: int, terms: int, workers: int) -> bool:
    """Whether workers can sum into their own copies of so much of a view, and whether that beats atomics."""
    size = view.buffer.scalar.numpy.itemsize
    if any(stride % size for stride in view.strides):
        return False
    return nbytes * workers <= size * max(_MERGES_PER_ATOMIC * terms, _ALWAYS_COPIED)


def _are_apart(first: Box, second: Box) -> bool:
    return any(high < start or end < low for (low, high), (start, end) in zip(first, second, strict=False))


def _are_few(accesses: Sequence[Access], values: Sequence[AffineInterval], dim: Dim) -> bool:
    """Whether each touch reaches an element few enough times for f32, in its loops and the threads of `dim`.

    Of the variables in an index, each has only as many values at one element as the smaller steps can make up
    for. So `k` has one value in `8 * k + j` if `j` is less than 8, and `i` has as many in `i + j` as `j` has.
    """
    for access in accesses:
        counters = [variable for _, node in access.pins for variable in values[node].terms]
        choices = {name: last + 1 for name, last in counters} | dict(enumerate(dim))
        for index in (values[node] for node in access.indices):
            reach = index.high - index.low
            for step, name, last in sorted((abs(w), name, last) for (name, last), w in index.terms.items()):
                if name in choices:
                    choices[name] = min(choices[name], reach // step + 1)
                reach += step * last
        if math.prod(choices.values()) > MOST_ROUNDINGS:
            return False
    return True


def _band(accesses: Sequence[Access], values: Sequence[AffineInterval], dim: Dim) -> int | None:
    """If each thread adds near its own place, as in a stencil: how many rows away it may meet another."""
    reach, stepping = None, set[int]()
    for column in zip(*[access.indices for access in accesses], strict=False):
        indices = [values[node] for node in column]
        steps = [{axis: w for (axis, _), w in index.terms.items() if axis >= 0} for index in indices]
        # What each index adds to its multiples of the thread's.
        rests = [form({v: w for v, w in x.terms.items() if v[0] < 0}, x.low, x.high) for x in indices]
        widest = max(rest.most - rest.least for rest in rests)
        if not steps[0] or any(step != steps[0] for step in steps) or widest > _WIDEST_SITE:
            continue
        stepping.update(steps[0])
        if weight := abs(steps[0].get(0, 0)):
            spread = max(rest.most for rest in rests) - min(rest.least for rest in rests)
            reach = (spread + sum(abs(w) * (dim[axis] - 1) for axis, w in steps[0].items() if axis)) // weight
    if reach is None or len(stepping) < len(dim):
        return None
    return None if 16 * reach > dim[0] and math.prod(dim) > 4 * _WORTH_A_VERSION else reach


class Variant:
    """One variant of a kernel on one device. Each launch runs a version whose premises hold for it."""

    pages_per_thread = 2
    """The room that its log is given first, on a device that has to guess. It grows with experience."""

    def __init__(self, outline: Signature, load: Callable[[Assumptions, bool, bool], Executable]) -> None:
        """`load` is also told whether the launch is broad, and whether it has long rows."""
        self.extras = outline.extras
        self._judge = AssumptionChecker(outline)
        nodes, accesses = outline.questions
        self._parts = Regions(pruned(nodes, [access for access in accesses if access.kind == "part"]))
        self._load = load
        self._versions: dict[Assumptions, Executable] = {}

    def run(self, dim: Dim, views: Sequence[View], scalars: bytes, sink: ErrorSink | None = None) -> None:
        self.bind(dim, views, scalars)(views, scalars, sink)

    def bind(self, dim: Dim, views: Sequence[View], scalars: bytes) -> Call:
        """What runs this launch, and every other that differs only in its scalars and addresses."""
        verdicts = self._judge.at(dim, views)
        parts = self._parts.at(dim, views).of if self._parts.arrays else None
        calls: dict[tuple[Assumptions, int], Call] = {}
        by_scalars: dict[bytes, Call] = {}

        def choose(views: Sequence[View], verdict: tuple[Assumptions, int]) -> Call:
            executable = self._versions.get(verdict[0]) or self._version(verdict[0], dim)
            return calls.setdefault(verdict, executable.bind(dim, views, verdict[1], parts))

        def call(views: Sequence[View], scalars: bytes, sink: ErrorSink | None) -> None:
            if (found := by_scalars.get(scalars)) is None:
                verdict = verdicts.of(views, scalars)
                found = calls.get(verdict) or choose(views, verdict)
                if len(by_scalars) < _REMEMBERED:
                    by_scalars[scalars] = found
            found(views, scalars, sink)

        return call if self._judge.arguments else choose(views, verdicts.of(views, scalars))

    def _version(self, assumptions: Assumptions, dim: Dim) -> Executable:
        crowded, threads = len(self._versions) >= _MOST_VERSIONS, math.prod(dim)
        for params, executable in list(self._versions.items()):
            if (crowded or threads < _WORTH_A_VERSION) and assumptions.implies(params):
                return executable
        assumptions = Assumptions() if crowded else assumptions
        dim = dim[:-1] if assumptions.narrow else dim
        return self._versions.setdefault(
            assumptions, self._load(assumptions, _is_broad(dim), _has_long_rows(dim))
        )


def _is_narrow(dim: Dim) -> bool:
    return len(dim) > 1 and dim[-1] <= _NARROW and dim[-2] >= 32 and math.prod(dim) >= _WORTH_A_VERSION


def _is_broad(dim: Dim) -> bool:
    """Whether groups of 64 lanes would be nearly full, and enough for all workers.

    Code of any width suits any launch, so this is only a hint from the first, and never a reason to compile.
    """
    return (dim[-1] >= 256 or dim[-1] % 64 == 0) and math.prod(dim) >= 512 * pool.num_threads()


def _has_long_rows(dim: Dim) -> bool:
    """Likewise a hint. Groups have over 32 lanes only if the launch is broad, and then rows are longer."""
    return dim[-1] >= 32 and math.prod(dim) >= 4096
