"""The choice of vector width: how many threads run as the lanes of one group.

With more than one register to a value, ops that would wait for one another overlap, and uniform work is
shared by more threads. That pays until the registers run out, or lanes stand idle.
"""

from collections.abc import Hashable

from kerngrad.dialects import kernel as k
from kerngrad.dialects import machine
from kerngrad.dialects.base import producer, walk
from kerngrad.dialects.types import f32, info, is_float
from kerngrad.lowering.cpu.math.symbols import parse
from kerngrad.passes.analysis.cost import frequencies
from kerngrad.passes.analysis.uniformity import varying

_MOST_DIVERGING = 16
"""The most lanes to which the width is doubled for a divergent loop that is not regrouped."""
_MOST_OPS = 1000
"""The most ops in a kernel that gets more than one register to a value."""
_MOST_IRREGULAR = 8
"""The most gathers and scatters in such a kernel."""
_OPS_PER_ACCESS = 8
"""The float ops for each scalar accessed above which a kernel counts as compute-bound."""
_OPS_PER_CALL = 25
"""About how many ops a function of the math library has."""
_DIVIDER_OPS = 3
"""How much longer than another op a division or a square root makes its users wait, in ops."""
_SHORT = 100
"""The ops of a kernel that is short enough for the counting and addressing of each group to show."""
_FORMULA = 200
"""The vector ops of a kernel that evaluates a few math functions, and so keeps few values alive."""
_WIDE = 16
"""The lanes of a register over which a group's overhead is spread thin, unless groups move back in rows."""
_TRIP_OPS_PER_LANE = 3
"""The most vector ops in a trip of a tight loop, for each lane of a register."""
MOST_STACK = 2 << 20
"""The most bytes for the locals of all lanes. The launching thread takes part, and usually has 8 MB."""


def stack_bytes(func: k.FuncOp) -> int:
    """The bytes that one thread's locals take."""
    each = (k.slots(op.output) for op in walk(func.block) if type(op) is k.LocalOp)
    return sum(size * info(element).size for element, size in each)


def choose_width(func: k.FuncOp, register: int, broad: bool, long_rows: bool = False) -> int:
    """The number of lanes for a kernel: one, two or four times the f32 values in a `register`."""
    usual = _usual_width(func, register, broad, long_rows)
    return min(usual, func.integer("most_lanes")) if func.most_lanes else usual


def _usual_width(func: k.FuncOp, register: int, broad: bool, long_rows: bool) -> int:
    if func.product_bits:  # Products are blocked for two registers to a value.
        return register * (1 if func.integer("product_bits") == 64 else 2)
    counted = list(frequencies(func.block))
    calls = {op for op, _ in counted if type(op) is machine.FunctionOp and parse(op.callee.data)}
    if len(counted) + _OPS_PER_CALL * len(calls) > _MOST_OPS:
        return register
    varies = varying(func)
    # A gather or a scatter has code for each lane, and a lot of that runs from beyond the decoders' cache.
    irregular = [op for op, _ in counted if isinstance(op, machine.MemoryOp) and _is_irregular(op, varies)]
    if len(irregular) > _MOST_IRREGULAR:
        is_double = all(info((*op.outputs, *op.inputs[1:])[0].type).bits == 64 for op in irregular)
        return max(register // 2, 4) if is_double else register
    diverging = [op for op, _ in counted if type(op) is k.LoopOp and op in varies]
    if 2 * register > _MOST_DIVERGING and any(loop.regroup is None for loop in diverging):
        return register
    work = looped = trips = arithmetic = divisions = doubles = accesses = 0
    for op, times in counted:
        if type(op) is k.YieldOp:
            trips += times * (type(op.parent_op()) is k.LoopOp)
        elif not varies.isdisjoint(op.inputs + op.outputs):
            work, looped = work + times, looped + times * (times > 1)
            if isinstance(op, k.ElementwiseOp) and is_float(op.output.type):
                arithmetic += times
                divisions += times * (type(op) in (k.DivOp, k.SqrtOp))
                doubles += times * (info(op.inputs[-1].type).bits == 64)
            elif op in calls:
                work, arithmetic = work + _OPS_PER_CALL * times, arithmetic + _OPS_PER_CALL * times
                looped += _OPS_PER_CALL * times * (times > 1)
                doubles += _OPS_PER_CALL * times * (info(op.output.type).bits == 64)
            elif isinstance(op, machine.MemoryOp) and op.inputs[0] in varies:
                accesses += times * (len(op.inputs) - 1 + len(op.outputs))
    is_single = 2 * doubles <= arithmetic  # An f64 value takes twice the registers.
    if broad and not diverging and 4 * looped > 3 * work:
        tight = looped <= _TRIP_OPS_PER_LANE * register * trips and is_single
        return register * (4 if tight else 2)
    is_heavy = arithmetic > _OPS_PER_ACCESS * accesses
    # Four registers have been measured to pay on AVX2 and AVX-512, but not on narrower ones.
    may_take_four = broad and register >= 8 and not trips and is_single
    # Polynomials wait on their own results.
    waits = arithmetic + _DIVIDER_OPS * divisions > _OPS_PER_ACCESS * accesses
    if may_take_four and waits and work <= _FORMULA:
        return register * 4
    # In a stencil's adjoint, each addition loads part of what the last has stored, and so waits for that.
    in_place = [op for op, _ in counted if type(op) is machine.AddToOp and op.inputs[1].type is f32]
    is_stencil = sum(op.address in varies for op in in_place) > 1 and len(counted) <= _SHORT
    if may_take_four and is_stencil:
        return register * 4
    short = (register < _WIDE or long_rows) and not trips and len(counted) <= _SHORT
    return register * 2 if short or is_heavy else register


def _is_irregular(op: machine.MemoryOp, varies: set[Hashable]) -> bool:
    """Whether an access is likely to be a gather or a scatter: its lanes do not step along the last index."""
    pending = [op.inputs[0]] if op.inputs[0] in varies else []
    while pending and (source := producer(pending.pop())) is not None:
        if type(source) is k.ThreadIdOp:
            return False
        if type(source) is k.AddressOp:
            rank = k.layout(source.array).rank
            if not rank or not varies.isdisjoint(source.indices[: rank - 1]):
                return True
            pending = [source.indices[rank - 1]]
        elif isinstance(source, k.ElementwiseOp):
            pending = [value for value in source.inputs if value in varies][-1:]
        else:
            break
    return op.inputs[0] in varies
