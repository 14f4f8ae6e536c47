"""The cost model for ops that expand to much code: which are expanded in place, and which become calls."""

from collections.abc import Callable

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op
from kerngrad.passes.analysis.cost import frequencies

_HOT_SHARE = 6
"""An op is hot if it accounts for one in so many of the runs of its kind."""


def out_of_line(func: k.FuncOp, is_large: Callable[[Op], bool], budget: int) -> set[Op]:
    """The large ops that are to be calls: none if there are at most `budget`, and else all but the hot ones.

    A call costs about as much as one such op, in spills. So a kernel with many loses a fraction of its
    speed, and compiles several times sooner.
    """
    counted = {op: times for op, times in frequencies(func.block) if is_large(op)}
    total = sum(counted.values())
    return {op for op, times in counted.items() if len(counted) > budget and times * _HOT_SHARE < total}
