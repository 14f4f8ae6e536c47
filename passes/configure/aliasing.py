"""Records how the arrays of a launch share memory."""

from dataclasses import dataclass

from xdsl.dialects.builtin import ArrayAttr

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import integer_attr
from kerngrad.dialects.rewriting import ThreadPass
from kerngrad.passes.legalize.bounds import InsertBoundsChecks
from kerngrad.passes.tensors.promote import PromoteArrays


@dataclass(frozen=True)
class SetAliasing(ThreadPass):
    """Say which arrays may overlap, and replace each array by the first that is the very same view.

    With `{groups=0,0 must_alias=0,0}`:

        kernel.func @f(%x, %y) {          kernel.func @f(%x, %y) attributes {aliases = [0, 0]} {
          %v = kernel.load %y[%i]   ->      (a bounds check that names y)
                                            %v = kernel.load %x[%i]

    Attributes:
        groups: for each array, the first of those that it may overlap, directly or not.
        must_alias: for each array, the first that is the same view.
    """

    name = "set-aliasing"

    groups: tuple[int, ...] = ()
    must_alias: tuple[int, ...] = ()

    def run(self, func: k.FuncOp) -> None:
        arrays = func.arrays
        for option, firsts in (("groups", self.groups), ("must_alias", self.must_alias)):
            if firsts and len(firsts) != len(arrays):
                raise self.refuse(func, f"{option} needs one entry for each of the {len(arrays)} arrays")
            if not all(0 <= first <= n for n, first in enumerate(firsts)):
                raise self.refuse(func, f"an entry of {option} must name its own array or an earlier one")
        if self.groups:
            func.attributes["aliases"] = ArrayAttr([integer_attr(n) for n in self.groups])
        if self.must_alias:
            PromoteArrays().run(func)  # which checks the accesses to local arrays
            InsertBoundsChecks().run(func)  # while each access still has the name that the user wrote
        for n, first in enumerate(self.must_alias):
            if first != n:
                arrays[n].replace_all_uses_with(arrays[first])
