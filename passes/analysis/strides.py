"""How an access moves through its array from one lane, or from one trip of a loop, to the next."""

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value, producer
from kerngrad.passes.analysis.accesses import Accesses
from kerngrad.passes.analysis.uniformity import Dependences

_MOSTLY_REGULAR = k.MinOp, k.MaxOp, k.ModOp, k.AndOp, k.SelectOp


def stepped_axis(
    accesses: Accesses, op: k.AccessOp, variable: Value | int, varies: Dependences.Set
) -> int | None:
    """The axis of its array along which an access moves by one when a counter or a thread's index does.

    It is None if the access moves in another way. A clamped or wrapped index counts as moving by one.
    """
    moved = [n for n, index in enumerate(op.indices) if index in varies]
    if len(moved) != 1 or moved[0] >= k.layout(op.array).rank:
        return None
    terms = accesses.linear(op.indices[moved[0]]).terms
    own = [(atom, weight) for atom, weight in terms.items() if atom == variable or atom in varies]
    if len(own) != 1 or own[0][1] != 1:
        return None
    atom = own[0][0]
    is_regular = isinstance(atom, int) or atom is variable or type(producer(atom)) in _MOSTLY_REGULAR
    return moved[0] if is_regular else None
