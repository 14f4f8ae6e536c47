"""Random statements on large vectors and matrices, which keep old values alive while others are updated."""

from collections.abc import Callable

from programs.elements import is_tensor, of_shape, shape_of
from programs.generator.expressions import Scope
from programs.generator.statements import StatementWriter, indented


class TensorWriter(StatementWriter):
    def _kinds(self, scope: Scope) -> dict[Callable[[Scope], list[str]], float]:
        weight = bool(self.matrix) * (not scope.gentle)
        return super()._kinds(scope) | {self._declare_tensor: 2 * weight, self._change_tensor: 12 * weight}

    def _declare_tensor(self, scope: Scope) -> list[str]:
        return self._declare(scope, self.tensor_type())

    def _change_tensor(self, scope: Scope) -> list[str]:
        """Update a variable in a branch, a loop or neither, perhaps while a copy or a view of it is alive."""
        dice, lines = self.dice, []
        if not self._tensors(scope):
            lines += self._declare(scope, of_shape(*dice.one(self.matrix, [max(self.matrix)])))
        name, element = dice.choice(self._tensors(scope))
        if dice.chance(0.6):
            view, type = self._view(name, element, scope)
            lines.append(f"{scope.declare(self._fresh('g'), type)} = {view}")

        def change(inner: Scope) -> list[str]:
            return [line for _ in range(dice.one(1, 1, 2)) for line in self._change(name, element, inner)]

        def branch(inner: Scope) -> list[str]:
            otherwise = ["else:", *indented(change(inner))] if dice.chance(0.4) else []
            return [f"if {self.condition(inner)}:", *indented(change(inner)), *otherwise]

        def loop(outer: Scope) -> list[str]:
            counter, inner = self._fresh("k"), outer.inner(loops=outer.loops + 1)
            inner.integers.append(counter)
            body = dice.one(change, change, branch)(inner)
            if dice.chance(0.2):
                body.insert(
                    dice.one(0, len(body)), f"if {self.condition(inner)}: {dice.one('break', 'continue')}"
                )
            trips = dice.one("w", "2", f"{self.integer(outer)} % 4", f"{self.integer(outer)} % 3 + 1")
            return [f"for {counter} in range({trips}):", *indented(body)]

        return lines + dice.weighted({change: 2, branch: 2, loop: 3 * (scope.loops < 2)})(scope)

    def _tensors(self, scope: Scope) -> list[tuple[str, str]]:
        return [
            (name, element) for name, element in scope.typed() if is_tensor(element) and element != "vec3"
        ]

    def _view(self, name: str, element: str, scope: Scope) -> tuple[str, str]:
        """What the compiler may read from a variable's own memory when it is needed, and the type of that."""
        shape = shape_of(element)
        views = {
            (name, element): 3,
            (f"{name}[::-1]", element): 1,
            (f"{name} * {self.dice.constant()}", element): 1,
            (f"{name}.T", of_shape(*shape[::-1])): 2 * (len(shape) == 2),
            self.part(name, element, scope): 2,
        }
        return self.dice.weighted(views)

    def _change(self, name: str, element: str, scope: Scope) -> list[str]:
        dice, others = self.dice, [other for other in scope.variables[element] if other != name]
        other = dice.choice(others) if others else None
        part, type = self.part(name, element, scope)
        second = self.part(name, element, scope, type)[0]
        forms = {
            lambda: self._update(name, element, scope): 5,
            lambda: [
                f"{part} {dice.one('=', '+=')} {second}{dice.one('', '[::-1]') * (type != 'float')}"
            ]: 1.5,
            lambda: [f"{part}, {second} = {second}, {part}"]: part != name,
            lambda: [f"{name} = kg.sin({name} + {self.tensor(element, scope, 1)})"]: 2,
            lambda: [
                f"{name} = {name}{'.T' if shape_of(element) == shape_of(element)[:1] * 2 else '[::-1]'}"
            ]: 0.7,
            lambda: [f"{name}, {other} = {other}, {name}"]: 2 * bool(others),
            lambda: [f"{name}, {other} = {self.tensor(element, scope, 1)}, {name}"]: 2 * bool(others),
            lambda: [f"{other} = {name}", *self._update(name, element, scope)]: 1.5 * bool(others),
        }
        return dice.weighted(forms)()
