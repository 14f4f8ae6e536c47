"""The cost model by which a large launch on the CPU chooses its `Schedule`.

It counts the issue slots of a *tile*, which is the threads that one run of the body covers: the lanes along
one axis, times the jammed threads along another. A slot is the time of one operation on a vector register.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kerngrad.jit.analysis.intervals import Bounds
from kerngrad.jit.analysis.memo import Dim
from kerngrad.protocol.code import DEVICE_AXES, Assumptions
from kerngrad.protocol.nests import Place, Profile, Reference, Schedule
from kerngrad.runtime.cpu.packing import is_packed
from kerngrad.runtime.memory import View

_WORTH_A_SCHEDULE = 1 << 17
"""The trips of innermost loops, over all threads, that pay for a version of their own."""
_LEAST_GAIN = 1.2
"""How much quicker than the default a schedule must seem, since the model is rough."""
_UNKNOWN_TRIPS, _ASSUMED_TRIPS = 1 << 30, 32
_FACTORS = 2, 3, 4, 6, 8
_MOST_OPS = 640
"""The most ops in the jammed code. More would take long to compile."""
_SCALAR = 0.25
"""The slots of an op on scalars. Those have ports of their own."""
_GATHERED, _CACHED, _SCATTERED = 2.5, 0.8, 4.0
"""The slots for each lane of a gather, of a load through the row cache, and of a scatter."""
_SPREAD = 0.3
"""How much more each lane of such an access costs for each further register."""
_PIECE = 4
"""The scalars that a lane moves at once."""
_ALIASED, _CONFLICTS = 1024, 6
"""Lanes that lie a multiple of so many bytes apart evict each other's lines, and take so much longer."""
_STREAMED, _BROADCAST = 2, 1.25
"""The slots of a vector load in a loop, which mostly misses the first cache, and of a broadcast."""
_WRITTEN = 5
"""The slots of a vector store or addition."""
_ROOMY, _CROWDING = 16, 0.012
"""Each sum in a register beyond the first number costs this share of the time, in spills around the loop."""
_PACKED = 12
"""The slots for each scalar of a packed copy."""
_TRIP, _TILE = 3, 30
"""The slots that counting and addressing take in each trip of a loop, and in each tile."""
_IN_FLIGHT = 8
"""The independent sums that keep the multipliers busy."""
_CACHE_BYTES = 256 << 10
"""An operand of this size stays in a core's cache from one row of tiles to the next."""
_MOST_KNOWN = 256


class _Tile(NamedTuple):
    lane_axis: int
    registers: int
    """How many vector registers each value takes."""
    jam_axis: int = 0
    factor: int = 1
    packed: tuple[tuple[int, int], ...] = ()


class Scheduler:
    """Chooses the schedules of one variant."""

    def __init__(self, profile: Profile) -> None:
        self._profile, self._counts = profile, Bounds(profile.counts)
        self.arguments = self._counts.arguments
        self._known: dict[object, Schedule] = {}

    def __call__(
        self, assumptions: Assumptions, dim: Dim, views: Sequence[View], scalars: bytes
    ) -> Assumptions:
        """The assumptions of a launch, with its schedule."""
        if assumptions.span:
            return assumptions
        # Counts that differ by less than a factor of two share a schedule.
        counts = tuple(
            _ASSUMED_TRIPS if count >= _UNKNOWN_TRIPS else count if count < 8 else 1 << count.bit_length() - 1
            for count in self._counts(dim, views, scalars)
        )
        key = dim, counts, assumptions.narrow, bool(assumptions.colored), *[view.geometry for view in views]
        if (schedule := self._known.get(key)) is None:
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            schedule = self._known[key] = _Model(self._profile, dim, counts, views).best(assumptions)
        return (
            assumptions._replace(narrow=False, loops=0, schedule=schedule) if schedule.order else assumptions
        )


class _Model:
    """The costs of one launch."""

    def __init__(self, profile: Profile, dim: Dim, counts: Sequence[int], views: Sequence[View]) -> None:
        self.profile, self.dim, self.counts, self.views = profile, dim, counts, views
        self.lanes = profile.register * 32 // profile.bits
        self.surplus = max(len(dim) - DEVICE_AXES, 0)
        """How many axes `collapse-axes` merges into the next."""

    def best(self, assumptions: Assumptions) -> Schedule:
        """The quickest schedule, or the default if that is nearly as good."""
        dim, last = self.dim, len(self.dim) - 1
        trips = max((self._trips(each.place) for each in self.profile.references), default=0)
        if math.prod(dim) * trips < _WORTH_A_SCHEDULE:
            return Schedule()
        folded = last if assumptions.narrow else None
        usual = min(self._cost(_Tile(last - assumptions.narrow, n), folded) for n in (1, 2, 4))
        # The outermost loop of a two-colouring must stay that of the first axis.
        first = self.surplus + 1 if self.surplus or assumptions.colored else 0
        cost, tile = min(((self._cost(tile), tile) for tile in self._tiles(first)), default=(math.inf, None))
        return self._schedule(tile) if tile and cost * _LEAST_GAIN < usual else Schedule()

    def _tiles(self, first: int) -> Iterator[_Tile]:
        """The tiles along the axes from `first` on whose sums fit in the registers."""
        profile, axes = self.profile, range(first, len(self.dim))
        for lane_axis in axes:
            packed = self._packed(lane_axis)
            for registers in (1, 2, 4):
                yield _Tile(lane_axis, registers, packed=packed)
                for axis in (axis for axis in axes if axis != lane_axis and profile.jammed_ops[axis]):
                    pair = _Tile(lane_axis, registers, axis, 2, packed)
                    if not any(self._gains(pair, each) for each in profile.references):
                        continue
                    for factor in _FACTORS:
                        tile = _Tile(lane_axis, registers, axis, min(factor, self.dim[axis]), packed)
                        live = max(self._sums(tile).values(), default=0) + registers + 1
                        is_short = factor * profile.jammed_ops[axis] <= _MOST_OPS
                        if tile.factor > 1 and live <= profile.registers and is_short:
                            yield tile

    def _packed(self, lane_axis: int) -> tuple[tuple[int, int], ...]:
        """The arrays that are worth another layout if the lanes lie along an axis, each with its own axis."""
        found = []
        for position, operand in self.profile.operands.items():
            own = [each for each in self.profile.references if each.array == position]
            steps = {each.steps[lane_axis] for each in own if lane_axis in each.place.axes}
            if len(steps) != 1 or (axis := steps.pop()) is None:
                continue
            if axis == operand.rank - 1 and operand.is_contiguous:
                continue
            view = self.views[position]
            loaded = math.prod(self.dim) * sum(self._trips(each.place) * each.scalars for each in own)
            pays = not operand.is_written and _PACKED * math.prod(view.shape) < _CACHED * loaded
            if pays or is_packed(view, axis, operand.rank):
                found.append((position, axis))
        return tuple(found)

    def _trips(self, place: Place) -> int:
        return math.prod(max(self.counts[loop], 0) for loop in place.loops)

    def _copies(self, tile: _Tile, place: Place) -> int:
        return 1 if tile.jam_axis in place.shared else tile.factor

    def _sums(self, tile: _Tile) -> dict[tuple[int, ...], int]:
        """For each innermost loop, the registers that it carries."""
        found: dict[tuple[int, ...], int] = {}
        for place in self.profile.accumulators:
            registers = self._copies(tile, place) * tile.registers * (tile.lane_axis in place.axes)
            found[place.loops] = found.get(place.loops, 0) + registers
        return found

    def _cost(self, tile: _Tile, folded: int | None = None) -> float:
        """The slots of the whole launch. If an axis is `folded`, it is a loop within each thread."""
        slots: dict[tuple[int, ...], list[float]] = {}
        for place, cost in self.profile.arithmetic:
            each = tile.registers if tile.lane_axis in place.axes else _SCALAR
            slots.setdefault(place.loops, [0, 0])[0] += cost * each * self._copies(tile, place)
        for reference in self.profile.references:
            each = self._access(tile, reference, folded) * self._copies(tile, reference.place)
            slots.setdefault(reference.place.loops, [0, 0])[1] += each
        sums, total = self._sums(tile), float(_TILE)
        for loops, (arithmetic, accesses) in slots.items():
            arithmetic *= max(_IN_FLIGHT / (sums.get(loops) or _IN_FLIGHT), 1)
            trip = max(arithmetic, accesses) + min(arithmetic, accesses) / 2 + _TRIP
            trip *= 1 + _CROWDING * max(sums.get(loops, 0) - _ROOMY, 0)
            total += trip * math.prod(max(self.counts[loop], 0) for loop in loops)
        steps = {tile.jam_axis: tile.factor} | {tile.lane_axis: tile.registers * self.lanes}
        tiles = math.prod(-(-extent // steps.get(axis, 1)) for axis, extent in enumerate(self.dim))
        if tile.factor > 1 and (left := self.dim[tile.jam_axis] % tile.factor):
            rows = self.dim[tile.jam_axis] // tile.factor + 1
            alone = self._cost(tile._replace(factor=1)) / self.dim[tile.jam_axis]
            return self._packing(tile) + tiles * total * (rows - 1) / rows + left * alone
        return self._packing(tile) + tiles * total

    def _packing(self, tile: _Tile) -> float:
        copied = [
            n for n, axis in tile.packed if not is_packed(self.views[n], axis, self.profile.operands[n].rank)
        ]
        return _PACKED * sum(math.prod(self.views[n].shape) for n in copied)

    def _access(self, tile: _Tile, reference: Reference, folded: int | None) -> float:
        """The slots of one access by all lanes."""
        operand, step = self.profile.operands[reference.array], reference.steps[tile.lane_axis]
        if tile.lane_axis not in reference.place.axes:  # A write has to sum over the lanes first.
            return reference.scalars * (8 + tile.registers if reference.writes else _BROADCAST)
        last = operand.rank - 1 if operand.is_contiguous else None
        if step is not None and step == dict(tile.packed).get(reference.array, last):
            vector = _WRITTEN if reference.writes else _STREAMED if reference.place.loops else 1
            return reference.scalars * tile.registers * vector
        # The more lines the lanes have in use at once, the fewer of those stay in the cache.
        lanes = tile.registers * self.lanes * (1 + _SPREAD * (tile.registers - 1))
        if self._is_transposed(tile, reference):
            pieces = -(-tile.factor * reference.scalars // _PIECE)  # The jammed threads move one record.
            return lanes * _GATHERED * pieces / tile.factor
        walks = reference.walks or (folded is not None and reference.steps[folded] == last)
        each = _CACHED if walks and last is not None else _SCATTERED if reference.writes else _GATHERED
        if step is not None and not self.views[reference.array].strides[step] % _ALIASED:
            each *= _CONFLICTS
        return lanes * each * (1 + reference.scalars // _PIECE)

    def _gains(self, tile: _Tile, reference: Reference) -> bool:
        """Whether jamming spares an access much. Less would not pay for the longer code."""
        place = reference.place
        return bool(place.loops and tile.jam_axis in place.shared) or self._is_transposed(tile, reference)

    def _is_transposed(self, tile: _Tile, reference: Reference) -> bool:
        """Whether each lane has a row of its own, along which the jammed threads are neighbours."""
        operand = self.profile.operands[reference.array]
        is_plain = operand.is_contiguous and reference.array not in dict(tile.packed)
        is_along = tile.factor > 1 and reference.steps[tile.jam_axis] == operand.rank - 1
        return is_plain and is_along and tile.lane_axis in reference.place.axes and not reference.walks

    def _schedule(self, tile: _Tile) -> Schedule:
        inner = [tile.lane_axis]
        if tile.factor > 1:
            # What the jammed threads share is loaded most, so it is the one to keep in the cache.
            shared = sum(
                self._trips(each.place) * each.scalars
                for each in self.profile.references
                if tile.jam_axis in each.place.shared and tile.lane_axis in each.place.axes
            )
            fits = shared * self.dim[tile.lane_axis] * self.profile.bits // 8 <= _CACHE_BYTES
            # A transposed operand has more of each cache line for the next tile along that axis.
            is_transposed = any(self._is_transposed(tile, each) for each in self.profile.references)
            inner.insert(0 if fits and not is_transposed else 1, tile.jam_axis)
        order = [*(axis for axis in range(self.surplus, len(self.dim)) if axis not in inner), *inner]
        return Schedule(
            tuple(axis - self.surplus for axis in order),
            tile.lane_axis - self.surplus,
            tile.registers * self.lanes if tile.factor > 1 else 0,
            max(tile.jam_axis - self.surplus, 0),
            tile.factor,
            tile.factor > 1 and not self.dim[tile.jam_axis] % tile.factor,
            tile.packed,
        )
