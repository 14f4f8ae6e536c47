"""Random functions, and calls of them."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from programs.generator.expressions import LocalArray, Scope
from programs.generator.local_arrays import LocalArrayWriter
from programs.generator.statements import indented

OTHERS = {"order": "kg.Array[int]", "seen": "kg.Array[int]", "c": "float", **dict.fromkeys("nmwt", "int")}
"""The parameters that a kernel may have after its arrays, with their annotations."""
_DEEPEST = 3


def mentioned(names: Iterable[str], lines: list[str]) -> list[str]:
    words = set(re.findall(r"\w+", " ".join(lines)))
    return [name for name in names if name in words]


class Function(NamedTuple):
    name: str
    shared: list[str]
    """The kernel's parameters and indices that it uses, which every caller passes on."""
    parameters: list[str]
    """The types of the other parameters. "array" is a local array of floats."""
    results: list[str]
    source: list[str]


class CallWriter(LocalArrayWriter):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._functions: list[Function] = []
        """Each after those that it calls."""
        self._unfinished = 0
        """How many functions are being written, each for a call in the one before."""

    def _kinds(self, scope: Scope) -> dict[Callable[[Scope], list[str]], float]:
        may_call = not scope.gentle and bool(self._functions or self._unfinished < _DEEPEST)
        return super()._kinds(scope) | {
            self._call: 5 * may_call,
            self._lambda: 0.8 * (not scope.gentle),
        }

    def _define(self) -> Function:
        dice, name, scope = self.dice, self._fresh(f"{self._name}_f"), Scope(depth=1)
        chances = {"float": 0.3, "int": 0.5, "vec3": 0.3, "Particle": 0.05, "array": 0.2}
        chances |= {self.tensor_type(): 0.4} if self.matrix else {}
        parameters = ["float", *(kind for kind, chance in chances.items() if dice.chance(chance))]
        names = [self._fresh("x") for _ in parameters]
        for parameter, kind in zip(names, parameters, strict=True):
            if kind == "int":
                scope.integers.append(parameter)
            elif kind == "array":
                scope.arrays.append(LocalArray(parameter, "float", (f"len({parameter})",)))
            else:
                scope.declare(parameter, kind)
        kinds = {"float": 4, "vec3": 1.5} | ({self.tensor_type(): 1.5} if self.matrix else {})
        results = [dice.weighted(kinds) for _ in range(dice.weighted({0: 0.5, 1: 5, 2: 2, 3: 0.5}))]

        caller, self._results = self._results, results
        self._unfinished, self._budget, self.loads = self._unfinished + 1, self._budget + 2, self.loads + 1
        body = self._block(scope, 3)
        for array in scope.arrays[: "array" in parameters]:
            body += self._update(self.local_place(array, scope), "float", scope)
        if not results or dice.chance(0.25):
            body += self._write(scope)
        body.append(self._return(scope))
        # A write to a part of an argument is refused if nothing reads it, but one to a variable is not.
        copies = [
            x for x, kind in zip(names, parameters, strict=True) if kind not in ("float", "int", "array")
        ]
        body[:0] = [
            f"{x} = {x}" for x in copies if re.search(rf"(?m)^ *{x}[.\[]|\.drift\({x}\b", "\n".join(body))
        ]
        self._results, self._unfinished = caller, self._unfinished - 1

        shared = mentioned([*(each.name for each in self.parameters), *OTHERS, "i", "j"], body)
        head = [*["@kg.func"] * dice.chance(0.6), f"def {name}({', '.join(shared + names)}):"]
        self._functions.append(Function(name, shared, parameters, results, [*head, *indented(body), ""]))
        return self._functions[-1]

    def _call(self, scope: Scope) -> list[str]:
        """Call a function once or several times."""
        dice, lines = self.dice, []
        is_new = not self._functions or (self._unfinished < _DEEPEST and dice.chance(0.3))
        function = self._define() if is_new else dice.choice(self._functions)
        if "array" in function.parameters and not self._float_arrays(scope):
            lines += self._allocate(scope, "float")
        for _ in range(dice.weighted({1: 3, 2: 3, 3: 1})):
            counter = self._fresh("k")
            headers = {
                "": 4,
                f"if {self.condition(scope)}:": 1.5,
                f"for {counter} in range({self.integer(scope)} % 3):": scope.loops < 2,
            }
            header = dice.weighted(headers)
            inner = scope.inner() if header else scope
            inner.integers += [counter] * header.startswith("for")
            call = self._call_of(function, inner)
            lines += [header, *indented(call)] if header else call
        return lines

    def _call_of(self, function: Function, scope: Scope) -> list[str]:
        dice, total = self.dice, scope.variables["float"][0]
        arguments = function.shared + [self._argument(kind, scope) for kind in function.parameters]
        call, targets, uses = f"{function.name}({', '.join(arguments)})", [], []
        for element in function.results:
            free = [name for name in scope.variables.get(element, []) if name not in targets]
            if free and dice.chance(0.5):
                targets.append(dice.choice(free))
                continue
            targets.append(name := self._fresh("r"))
            if dice.chance(0.85):
                uses.append(f"{total} += 0.5 * {self.part(name, element, scope, 'float')[0]}")
        return [f"{', '.join(targets)} = {call}" if targets else call, *uses]

    def _argument(self, kind: str, scope: Scope) -> str:
        dice = self.dice
        if kind == "array":
            array = dice.choice(self._float_arrays(scope))
            return self._some_of(array, scope) if dice.chance(0.3) else array.name
        # A literal may fold away a kernel's only draw, and yet the oracle would count the launch as drawing.
        is_literal = not self.draws and dice.chance(0.3)
        if kind == "int":
            return str(dice.randint(0, 5)) if is_literal else self.integer(scope)
        if kind == "float":
            return dice.constant() if is_literal else self.number(scope, dice.one(0, 0, 1))
        return self.stored(kind, scope) or self.value(kind, scope)

    def _float_arrays(self, scope: Scope) -> list[LocalArray]:
        return [each for each in scope.arrays if each.element == "float" and len(each.shape) == 1]

    def _lambda(self, scope: Scope) -> list[str]:
        """A lambda or a nested function, which sees the variables around it as they are at each call."""
        dice, name, parameter, inner = self.dice, self._fresh("f"), self._fresh("x"), scope.inner()
        inner.declare(parameter, "float")
        result = f"bend({parameter} * {self.number(inner, 1)} + {dice.constant()})"
        total = dice.choice(scope.variables["float"])
        lines = dice.one(
            [f"{name} = lambda {parameter}: {result}"], [f"def {name}({parameter}):", f"    return {result}"]
        )
        for _ in range(dice.one(1, 2)):
            lines.append(f"{total} = {name}({self._argument('float', scope)}) + 0.5 * {total}")
        return lines
