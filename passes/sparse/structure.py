"""The code that finds a grid's blocks: in its tree, and in the set of those that a launch asks for."""

from collections.abc import Sequence
from functools import reduce
from operator import or_

from xdsl.ir import Attribute

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.types import array_type, i32, i64, info, u32, u64
from kerngrad.protocol.sparse_layout import Blocking, Level

_PROBES, _PROBES_TO_REQUEST = 256, 32
"""A set in which a key finds no place within so many is full. An inspector can rerun, so it stops early."""


def quotient(x: Expr, n: int) -> Expr:
    return x >> (n.bit_length() - 1) if n.bit_count() == 1 else x // n


def remainder(x: Expr, n: int) -> Expr:
    return x & (n - 1) if n.bit_count() == 1 else x.apply(k.ModOp, n)


def parameters(form: Blocking, with_set: bool) -> dict[str, Attribute]:
    """The arguments that a kernel takes for a grid, besides its pool."""
    key = i64 if form.wide else i32
    arrays = {"tree": i32, "set": key} if with_set else {"tree": i32}
    return {
        **{name: array_type(element, (None,), (info(element).size,)) for name, element in arrays.items()},
        **{f"extent{axis}": i32 for axis in range(len(form.block))},
        "blocks": i32,
    }


class Structure:
    """Emits the look-ups and the insertions of one grid, given the values of its `parameters`.

    Attributes:
        set: an open hash table of keys plus one. Its last entry says whether it has been found full.
        blocks: how many were active before the launch.
    """

    def __init__(self, b: Builder, form: Blocking, arguments: Sequence[Value]) -> None:
        self.b, self.form, self.arguments = b, form, arguments
        self.tree, self.set = arguments[:2]
        *self.shape, self.blocks = (Expr(b, value) for value in arguments[-len(form.block) - 1 :])

    def slot(self, block: Sequence[Expr]) -> Expr:
        """The slot of a block in the pool, or zero if it is inactive. Any coordinates are safe to look up."""
        found = block[0].lift(self.form.root)
        for level in self.form.levels:
            found = Expr(self.b, self.b.load(self.tree, [(found + _index(level, block)).value])[0])
        return found

    def request(self, block: Sequence[Expr]) -> None:
        """Put a block in the set, or mark that as full."""
        key = self._key(block)

        def insert() -> None:
            self.place(block, True, _PROBES_TO_REQUEST)

        self.b.if_(self._entry(self._home(key)).ne(key).value, insert)

    def place(self, block: Sequence[Expr], insert: bool, probes: int = _PROBES) -> Expr:
        """The position of a block in the set, or -1, by linear probing. `insert` adds a missing block."""
        b, key = self.b, self._key(block)
        home, room = self._home(key), self._room()

        def probe(trip: Value, _: Sequence[Value]) -> list[Value]:
            at = (home + Expr(b, trip)) & (room - 1)
            seen = before = self._entry(at)

            def try_insert() -> list[Value]:
                old = Expr(b, b.atomic("cas", self.set, [at.value], key.lift(0).value, key.value))
                return [where(old.eq(0), key, old).value]

            if insert:
                seen = Expr(b, b.if_(before.eq(0).value, try_insert, lambda: [before.value])[0])
            return [(seen.ne(key) & seen.ne(0)).value, where(seen.eq(key), at, -1).value]

        def mark_full() -> None:
            b.atomic("or", self.set, [room.value], key.lift(1).value)

        found = Expr(b, b.loop(home.lift(probes).value, [home.lift(-1).value], probe)[0])
        if insert:
            b.if_((found < 0).value, mark_full)
        return found

    def _key(self, block: Sequence[Expr]) -> Expr:
        """A block's key in the set: its indices at all levels of the tree, packed, plus one."""
        type = k.layout(self.set).element
        return reduce(or_, (_index(each, block).convert(type) << each.below for each in self.form.levels)) + 1

    def _room(self) -> Expr:
        """The capacity of the set, without its last entry."""
        return Expr(self.b, self.b.dim(self.set, 0)) - 1

    def _home(self, key: Expr) -> Expr:
        """The hash of a key, which is the position at which probing starts."""
        if self.form.wide:
            key = (key.convert(u64) * 0x9E3779B97F4A7C15) >> 32
        mixed = key.convert(u32) * 0x9E3779B1
        mixed = (mixed ^ (mixed >> 15)) * 0x85EBCA6B
        return (mixed ^ (mixed >> 16)).convert(i32) & (self._room() - 1)

    def _entry(self, at: Expr) -> Expr:
        return Expr(self.b, self.b.load(self.set, [at.value])[0])


def _index(level: Level, block: Sequence[Expr]) -> Expr:
    """The index of a block within a node at one level of the tree."""
    parts = (((block[f.axis] >> f.shift) & ((1 << f.width) - 1)) << f.position for f in level.fields)
    return reduce(or_, parts)
