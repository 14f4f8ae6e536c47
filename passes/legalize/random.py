"""Random numbers, as integer arithmetic on a counter.

The generator is Threefry-4x32 (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as
1, 2, 3", 2011). It needs only 32-bit additions, rotations and xors, and its key and its counter each
have room for two 64-bit numbers, so no two draws ever have the same input.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Attribute

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, walk
from kerngrad.dialects.expr import Expr, thread_number
from kerngrad.dialects.rewriting import Carrier, ThreadPass, dce, fresh_body, set_body
from kerngrad.dialects.types import array_type, f32, i32, u32, u64

_ROUNDS = 13
"""Its authors found no statistical flaw from 12 rounds up, and publish known answers for 13."""
_ROTATIONS = ((10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20))
_PARITY = 0x1BD11BDA


@dataclass(frozen=True)
class ExpandRandom(ThreadPass):
    """Turn each draw into a pure function of the launch, the thread and its number of earlier draws.

    That number is carried through the control flow, so an adjoint recomputes a draw like any other
    value. The kernel gets two more scalars, which `jit/rng.py` supplies.

        kernel.func @f() {                      kernel.func @f(%seed: ui64, %launch: ui64) {
          kernel.loop %k < %n {           ->      kernel.loop %k < %n (%draws = %zero) {
            %u = kernel.random                        %u = ... of %seed, %launch, the thread and %draws
            kernel.yield %go                        kernel.yield %go, %draws_plus_one

    With `key_in_memory`, the kernel gets an array and one scalar instead. The array has the seed and a
    number of launches, to which the scalar is added. So a graph can move all of its keys on with one store.
    """

    name = "expand-random"

    key_in_memory: bool = False

    def run(self, func: k.FuncOp) -> None:
        if draws := [op for op in walk(func.block) if type(op) is k.RandomOp]:
            expander = _Expander(func, draws, self.key_in_memory)
            expander.block(func.block, expander.b.entry.args)
            set_body(func, expander.b)
            dce(func)


class _Expander(Carrier):
    """Copies a kernel with Threefry in place of each draw, and carries the number of draws so far."""

    def __init__(self, func: k.FuncOp, draws: Sequence[Op], key_in_memory: bool) -> None:
        func.add_argument(*((array_type(u64, (2,), (8,)), "key") if key_in_memory else (u64, "seed")))
        func.add_argument(u64, "launch")
        b = fresh_body(func)
        super().__init__(b, draws, [b.constant(0, u64)])
        self._func, self._key_in_memory = func, key_in_memory
        self._in_kernel = {b: self._key_and_thread()}

    def _key_and_thread(self) -> tuple[list[Expr], list[Expr]]:
        b = self.b
        seed, launch = (Expr(b, argument) for argument in b.entry.args[-2:])
        if self._key_in_memory:
            seed, earlier = (Expr(b, word) for word in b.load(seed.value, []))
            launch = earlier + launch
        return [*_words(seed), *_words(launch)], _words(thread_number(b, self._func, u64))

    def op(self, op: Op) -> Sequence[Value]:
        if type(op) is not k.RandomOp:
            return super().op(op)
        earlier = Expr(self.b, self.carried[0])
        self.carried = [(earlier + 1).value]
        key, thread = self._in_kernel.get(self.b) or self._key_and_thread()  # A function has its own.
        words = threefry([*thread, *_words(earlier)], key)
        return [_DISTRIBUTIONS[op.string("kind")](words, op.output.type).value]


def _words(number: Expr) -> list[Expr]:
    """The low and the high 32 bits of a 64-bit number."""
    return [number.convert(u32), (number >> 32).convert(u32)]


def threefry(counter: Sequence[Expr], key: Sequence[Expr]) -> list[Expr]:
    """Four random words, from a counter and a key of four words each."""
    schedule = [*key, key[0] ^ key[1] ^ key[2] ^ key[3] ^ _PARITY]

    def keyed(state: Sequence[Expr], turn: int) -> list[Expr]:
        return [word + (schedule[(turn + n) % 5] + turn * (n == 3)) for n, word in enumerate(state)]

    def mix(x: Expr, y: Expr, rotation: int) -> tuple[Expr, Expr]:
        return x + y, (y << rotation | y >> 32 - rotation) ^ (x + y)

    state = list(counter)
    for done in range(_ROUNDS):
        a, b, c, d = state if done % 4 else keyed(state, done // 4)
        first, second = _ROTATIONS[done % 8]
        if done % 2:
            (a, d), (c, b) = mix(a, d, first), mix(c, b, second)
        else:
            (a, b), (c, d) = mix(a, b, first), mix(c, d, second)
        state = [a, b, c, d]
    return state


def _fraction(high: Expr, low: Expr | None, type: Attribute) -> Expr:
    """The binary fraction with the top 24 bits of `high`, and then the top 29 of `low`."""
    # AVX2 converts only signed integers to floats.
    head = (high >> 8).convert(i32).convert(type) * 2.0**-24
    return head if low is None else head + (low >> 3).convert(i32).convert(type) * 2.0**-53


def _uniform(words: Sequence[Expr], type: Attribute) -> Expr:
    """A uniform number in [0, 1). The f32 is the f64 cut short, so both are exact and neither reaches 1."""
    return _fraction(words[0], None if type is f32 else words[1], type)


def _normal(words: Sequence[Expr], type: Attribute) -> Expr:
    """The Box-Muller transform. Its radius comes from a number in (0, 1], so it is at most 8.6."""
    u = _fraction(words[0], words[1], type) + 2.0**-53
    logarithm = u.apply(k.LogOp)
    if type is f32:  # Near 1, rounding takes most of the digits of the logarithm. Put them back.
        logarithm = logarithm + ((1.0 - u) - _fraction(~words[0], ~words[1], type))
    angle = (_uniform(words[2:], type) - 0.5) * math.pi
    return (logarithm * -2.0).apply(k.SqrtOp) * angle.apply(k.SinOp)


_DISTRIBUTIONS = {"uniform": _uniform, "normal": _normal}
