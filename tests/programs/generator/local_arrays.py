"""Random statements on a thread's own arrays."""

import math
from collections.abc import Callable

from programs.elements import shape_of, spelled
from programs.generator.expressions import LocalArray, Scope
from programs.generator.statements import StatementWriter, indented

_SHAPES = {(2,): 1, (3,): 2, (5,): 2, (2, 3): 1, (16,): 0.5, (17,): 3, (23,): 1, (6, 3): 1}
"""An array of up to 16 scalars is taken apart, and a larger one stays in memory."""


class LocalArrayWriter(StatementWriter):
    def _kinds(self, scope: Scope) -> dict[Callable[[Scope], list[str]], float]:
        count, weight = len(scope.arrays), not scope.gentle
        return super()._kinds(scope) | {
            self._allocate: (0.7 if count else 3) * weight,
            self._sweep: 3 * bool(count) * (scope.loops < 2) * weight,
            self._slice: 1.5 * bool(count),
            self._swap: 2 * any(each.twin for each in scope.arrays),
        }

    def _allocate(self, scope: Scope, element: str | None = None) -> list[str]:
        """Make an array or a pair of them, and write to it. Given an element type, it has one axis."""
        dice, lines = self.dice, []
        shape = dice.weighted({shape: n for shape, n in _SHAPES.items() if len(shape) == 1 or not element})
        elements = {"float": 7, "vec3": 1.5, "Particle": 0.7} | (
            {self.tensor_type(): 2} if self.matrix else {}
        )
        element = element or dice.weighted(elements)
        if (size := math.prod(shape_of(element))) > 1:
            shape = (dice.one(2, 3, 6 if size < 5 else 2),)
        names = [self._fresh("b") for _ in range(1 + dice.chance(0.3))]
        for name in names:
            extents = shape if len(shape) > 1 else shape[0]
            zeros = f"kg.zeros({extents}, {spelled(element)})"
            made = zeros if dice.chance(0.5) else f"kg.full({extents}, {self.value(element, scope)})"
            lines.append(f"{name} = {made}")
        array = LocalArray(names[0], element, shape, twin="".join(names[1:]))
        lines.append(f"{self.local_place(array, scope)} = {self.value(element, scope)}")
        scope.arrays += [array, *(LocalArray(name, element, shape) for name in names[1:])]
        return lines + (self._sweep(scope, array) if scope.loops < 2 and dice.chance(0.6) else [])

    def _sweep(self, scope: Scope, array: LocalArray | None = None) -> list[str]:
        """A loop that reads what its earlier trips wrote."""
        dice, counter, inner = self.dice, self._fresh("k"), scope.inner(loops=scope.loops + 1)
        array = array or dice.choice(scope.arrays)
        inner.integers.append(counter)

        def at(name: str, index: str) -> str:
            return f"{name}[{', '.join(f'{index} % {n}' for n in array.shape)}]"

        target = at(
            array.twin or array.name,
            dice.one(f"({counter} + 1)", f"({counter} * 3 + {self.integer(scope, 0)})"),
        )
        source = self.part(
            at(array.name, dice.one(counter, f"({counter} // 2)")), array.element, inner, "float"
        )[0]
        place = self.part(target, array.element, inner, "float")[0]
        body = [f"{place} {dice.one('=', '+=')} bend({source} * {self.number(inner, 0)} + {dice.constant()})"]
        if dice.chance(0.4):
            body += self._update(self.local_place(array, inner), array.element, inner)
        if dice.chance(0.3):
            body[-1:] = [f"if {self.condition(inner)}:", *indented(body[-1:])] if len(body) < 3 else body[-1:]
        if array.twin and dice.chance(0.7):
            body += self._swap(inner, array)
        trips = dice.one(
            f"len({array.name})", "w", f"{self.integer(scope)} % 6", f"{self.integer(scope)} % 4 + 2"
        )
        return [f"for {counter} in range({trips}):", *indented(body)]

    def _slice(self, scope: Scope) -> list[str]:
        array, name = self.dice.choice(scope.arrays), self._fresh("b")
        line = f"{name} = {self._some_of(array, scope)}"
        scope.arrays.append(view := LocalArray(name, array.element, (f"len({name})", *array.shape[1:])))
        return [line, *self._update(self.local_place(view, scope), view.element, scope)]

    def _some_of(self, array: LocalArray, scope: Scope) -> str:
        """A view with at least one element."""
        dice, start = self.dice, f"{self.integer(scope, 0)} % {array.shape[0]}"
        views = {
            f"{array.name}[{start}:]": 2,
            f"{array.name}[: {start} + 1]": 1,
            f"{array.name}[{start} : {start} + 2]": 1,
            f"{array.name}[{dice.one('::2', '::-1')}]": 1,
            f"({array.name} if {self.condition(scope, 0)} else {array.twin})": 2 * bool(array.twin),
        }
        return dice.weighted(views)

    def _swap(self, scope: Scope, array: LocalArray | None = None) -> list[str]:
        array = array or self.dice.choice([each for each in scope.arrays if each.twin])
        line = f"{array.name}, {array.twin} = {array.twin}, {array.name}"
        return [f"if {self.condition(scope)}:", f"    {line}"] if self.dice.chance(0.3) else [line]
