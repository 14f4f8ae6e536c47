"""Chooses the arrays to differentiate."""

from dataclasses import dataclass

from xdsl.dialects.builtin import ArrayAttr

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import integer_attr
from kerngrad.dialects.rewriting import ThreadPass
from kerngrad.passes.configure.positions import arrays_at

_UNCHANGED = (-1,)


@dataclass(frozen=True)
class SetActivity(ThreadPass):
    """Say which arrays are `active` before a launch, and which are `seeded` with a cotangent after it.

    An option that is left out leaves its attribute as it is, and one without a value means no array.
    With `{active=0 seeded}`:

        kernel.func @f(%x, %y)    ->    kernel.func @f(%x, %y) attributes {active = [0], seeded = []}
    """

    name = "set-activity"

    active: tuple[int, ...] = _UNCHANGED
    seeded: tuple[int, ...] = _UNCHANGED

    def run(self, func: k.FuncOp) -> None:
        for attribute, positions in (("active", self.active), ("seeded", self.seeded)):
            if positions != _UNCHANGED:
                arrays_at(self, func, positions)
                func.attributes[attribute] = ArrayAttr([integer_attr(n) for n in positions])
