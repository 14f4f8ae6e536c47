"""Random kernels."""

from typing import NamedTuple

from programs.elements import spelled
from programs.generator.calls import OTHERS, CallWriter, mentioned
from programs.generator.expressions import Scope
from programs.generator.parameters import Grid, Parameter
from programs.generator.statements import indented
from programs.generator.tensors import TensorWriter


class Kernel(NamedTuple):
    name: str
    source: str
    grid: Grid
    arrays: list[Parameter]
    others: list[str]
    """The names of the parameters that follow the arrays."""
    is_long: bool


class KernelWriter(CallWriter, TensorWriter):
    def kernel(self) -> Kernel:
        scope, grid = Scope(), self.grid
        body = self._declare(scope, "float")
        if self.matrix:
            body += self._declare_tensor(scope)
        while self._budget > 0:
            body += self._statement(scope)
        if self._wants_long:
            body += self._loop(scope)
        body += self._use(scope, Scope())
        # The first variable has gathered what calls and large values gave, so the last writes prefer it.
        scope.variables["float"] += scope.variables["float"][:1] * len(scope.typed())
        for parameter in self._targets():
            if not parameter.written or self.dice.chance(0.3):
                body += self._write(scope, parameter)
        by_name = {parameter.name: parameter for parameter in self.parameters}
        arrays, others = [by_name[name] for name in mentioned(by_name, body)], mentioned(OTHERS, body)
        signature = [f"{each.name}: kg.Array[{spelled(each.element)}]" for each in arrays]
        signature += [f"{name}: {OTHERS[name]}" for name in others]
        lines = [
            *(line for function in self._functions for line in function.source),
            "@kg.kernel" + "(bounds_check=False)" * self.dice.chance(0.25),
            f"def {self._name}({', '.join(signature)}):",
        ]
        lines += indented([f"{', '.join('ij'[: len(grid.dim)])} = kg.tid()", *body])
        return Kernel(self._name, "\n".join(lines), grid, arrays, others, self._is_long)
