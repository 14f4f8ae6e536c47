"""Random statements: control flow around assignments, and around writes that keep to a parameter's role."""

import itertools
import re
from collections.abc import Callable, Iterable

from programs.elements import is_tensor
from programs.generator.dice import Dice
from programs.generator.expressions import Expressions, Scope
from programs.generator.parameters import Grid, Parameter, parameters

_LONG_TRIPS = 1100
"""More than an adjoint has checkpoints for, however little the loop carries."""


def indented(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]


class StatementWriter(Expressions):
    """Subclasses add to its `_kinds` of statement."""

    def __init__(
        self,
        dice: Dice,
        name: str,
        grid: Grid,
        elements: dict[str, float],
        matrix: tuple[int, ...],
        statements: int,
        long: bool,
    ) -> None:
        outputs = 1 + dice.chance(statements / 10) + dice.chance(statements / 30)
        loads = 2 + statements // 2 + 3 * bool(matrix)
        super().__init__(dice, grid, parameters(dice, grid, elements, outputs), matrix, loads)
        self._name = name
        self._wants_long = self._is_long = long
        self._budget = statements
        self._numbers = itertools.count()
        self._results: list[str] | None = None
        """The types that the present function returns. None in the kernel itself."""

    @property
    def _in_func(self) -> bool:
        return self._results is not None

    def _fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def _targets(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.role not in ("read", "bins")]

    def _statement(self, scope: Scope) -> list[str]:
        self._budget -= 1
        return self.dice.weighted(self._kinds(scope))(scope)

    def _kinds(self, scope: Scope) -> dict[Callable[[Scope], list[str]], float]:
        room = scope.depth < 3 and self._budget > 0
        return {
            self._declare: 1.5 if scope.depth else 2.5,
            self._assign: 4 if scope.depth else 1.5,
            self._write: 3,
            self._counter: 0.5,
            self._retype: 1.2 * (not scope.gentle),
            self._method: 1.2 * (not scope.gentle),
            self._branch: 2 * room,
            self._loop: (5, 3 * (not scope.gentle), 0)[scope.loops] * room,
            self._search: 0.7 * (scope.loops < 2 and not scope.gentle),
            self._running: 0.7 * (scope.loops < 2 and not scope.gentle),
            self._rows: 0.7 * (not scope.loops),
            self._leave: (0.7 if scope.gentle else 2.5) if scope.loops else 0.4,
        }

    def _block(self, scope: Scope, most: int = 2) -> list[str]:
        count, outer = max(1, min(self._budget, self.dice.randint(1, most))), scope.inner()
        return [line for _ in range(count) for line in self._statement(scope)] + self._use(scope, outer)

    def _use(self, scope: Scope, outer: Scope) -> list[str]:
        """Add to the first variable from most of the large values that a scope has and an outer one lacks."""
        dice, total, lines = self.dice, scope.variables["float"][0], []
        for name, element in scope.typed():
            if (
                is_tensor(element)
                and element != "vec3"
                and (name, element) not in outer.typed()
                and dice.chance(0.85)
            ):
                lines.append(f"{total} += {self.reduction(name, element, scope)}")
        for array in scope.arrays:
            if array not in outer.arrays and dice.chance(0.85):
                counter = self._fresh("k")
                place = (
                    f"{array.name}[{', '.join([counter, *(f'{counter} % {n}' for n in array.shape[1:])])}]"
                )
                term = self.part(place, array.element, scope, "float")[0]
                lines += [
                    f"for {counter} in range(len({array.name})):",
                    f"    {total} += 0.125 * float({counter} % 3 + 1) * {term}",
                ]
        return lines

    # Local variables

    def _declare(self, scope: Scope, element: str | None = None) -> list[str]:
        structs = any(parameter.element == "Particle" for parameter in self.parameters)
        element = element or self.dice.weighted({"float": 3, "vec3": 3, "Particle": 2 * structs})
        name, value = (
            self._fresh({"float": "v", "vec3": "u", "Particle": "q"}.get(element, "g")),
            self.value(element, scope),
        )
        scope.declare(name, element)
        scope.own.append(name)
        return [f"{name} = {value}"]

    def _assign(self, scope: Scope) -> list[str]:
        variables = scope.typed() + [(self.local_place(each, scope), each.element) for each in scope.arrays]
        if len(scope.variables["float"]) > 1 and self.dice.chance(0.1):
            first, second = self.dice.sample(scope.variables["float"], 2)
            return [f"{first}, {second} = {second}, {first}"]
        return self._update(*self.dice.choice(variables), scope)

    def _update(self, place: str, element: str, scope: Scope) -> list[str]:
        """Change a place that no other thread touches."""
        dice = self.dice
        place, element = self.part(place, element, scope, "float" if scope.gentle else None)
        value = self.value(element, scope)
        if element == "Particle" and dice.chance(0.5):
            return self._call_on(place, scope)
        if element in ("int", "Particle"):
            return [f"{place} = {value}"]
        if scope.gentle:
            step = f"0.001953125 * bend({place} * {value})"
            return [dice.one(f"{place} += {step}", f"{place} = {place} - {step}")]
        factor = self.bounded(self.number(scope, 1))
        forms = {f"= {value}": 3, f"+= {value}": 2, f"-= {value}": 0.5, f"= {place} * {factor} + {value}": 2}
        if element == "float":
            forms[f"= {self.bounded(f'{place} * {value} + {dice.constant()}')}"] = 3
        return [f"{place} {dice.weighted(forms)}"]

    def _counter(self, scope: Scope) -> list[str]:
        counters = [name for name in scope.integers if name.startswith("z")]
        value = self.integer(scope)
        if counters:
            return [f"{counters[0]} = ({counters[0]} + {value}) % 7"]
        scope.integers.append(self._fresh("z"))
        return [f"{scope.integers[-1]} = {value} % 7"]

    def _retype(self, scope: Scope) -> list[str]:
        """Give a variable another type. What it was used for before must not change."""
        dice, floats, vectors = self.dice, scope.variables["float"], scope.variables["vec3"]
        if known := [name for name in scope.own if name in vectors or name in floats[1:]]:
            name = dice.choice(known)
            if dice.chance(0.6):
                old, new = (floats, vectors) if name in floats else (vectors, floats)
                other = self.vector(scope, 0)
                old.remove(name)
                new.append(name)
                return [
                    f"{name} = {other} * bend({name})"
                    if old is floats
                    else f"{name} = kg.dot({name}, {other})"
                ]
        name, counter, inner = self._fresh("h"), self._fresh("k"), scope.inner()
        # As a float it would be no index, and in f32 it would lose its last digit.
        start = f"{name} = {self.integer(scope)} + 20000001"
        inner.integers.append(f"({name} % 7)")
        use = f"{dice.choice(floats)} += float({name} % 5) * 0.125 * {self.number(inner, 1)}"
        change = f"{name} = float({name} % 3 + 1) * 0.25 * {self.number(inner, 1)}"
        test, small = f"if {self.condition(scope)}:", f"{name} = {name} % 3"
        loop = f"for {counter} in {dice.one('(0, 1)', 'range(w)', f'range({self.integer(scope)} % 4)')}:"
        lines = dice.one(
            [use, change],
            [use, test, *indented([change]), "else:", *indented([small])],
            [
                loop,
                *indented([use, test, *indented([change, "break"]), f"{name} += 1"]),
                "else:",
                *indented([small]),
            ],
        )
        floats.append(name)
        scope.own.append(name)
        return [start, *lines, f"{name} = 0.5 * {name}"]

    def _method(self, scope: Scope) -> list[str]:
        """Call a method that changes a variable, or an element that no other thread touches."""
        owned = [each for each in self._targets() if (each.role, each.element) == ("own", "Particle")]
        if owned and self.dice.chance(0.6):
            return self._call_on(self.place(self.dice.choice(owned), scope, writing=True), scope)
        lines = [] if scope.variables["Particle"] else self._declare(scope, "Particle")
        name = self.dice.choice(scope.variables["Particle"])
        lines += self._call_on(name, scope)
        return [*lines, f"{self.dice.choice(scope.variables['float'])} += bend({name}.mass * {name}.pos.y)"]

    def _call_on(self, place: str, scope: Scope) -> list[str]:
        dice, step, total = (
            self.dice,
            self.bounded(self.number(scope, 1)),
            self.dice.choice(scope.variables["float"]),
        )
        call = dice.weighted({f"{place}.drift({step})": 4, f"Particle.drift({place}, {step})": 1})
        return dice.one(
            [dice.one(call, f"{place}.absorb({step})")],
            [f"{total} = bend({call})"],
            [f"if {self.condition(scope, 0)} and {call} > 0.125:", f"    {total} *= 0.5"],
            [f"for {self._fresh('k')} in range({self.integer(scope)} % 3):", f"    {call}"],
        )

    # Control flow

    def _branch(self, scope: Scope) -> list[str]:
        lines = [f"if {self.condition(scope)}:", *indented(self._block(scope.inner()))]
        if self.dice.chance(0.15):
            lines += [f"elif {self.condition(scope)}:", *indented(self._block(scope.inner(), 1))]
        if self.dice.chance(0.4):
            lines += ["else:", *indented(self._block(scope.inner()))]
        return lines

    def _leave(self, scope: Scope) -> list[str]:
        dice, inner = self.dice, scope.inner()
        ways = {
            "break": 3 * bool(scope.loops),
            "continue": 3 * bool(scope.loops),
            "return": 1 + 2 * self._in_func,
        }
        way, condition = dice.weighted(ways), self.condition(scope)
        if scope.gentle and way != "continue":
            counter = next(name for name in scope.integers if name.startswith("k"))
            condition = f"{counter} > {_LONG_TRIPS - 40} and {condition}"
        elif way == "return" and not self._in_func:  # Most threads should get to the end.
            condition = f"{self.grid.me} % 3 == 1 and {condition}"
        last = self._write(inner) if dice.chance(0.3) else []
        return [f"if {condition}:", *indented([*last, self._return(inner) if way == "return" else way])]

    def _return(self, scope: Scope) -> str:
        return f"return {', '.join(self.value(element, scope) for element in self._results or ())}".rstrip()

    def _search(self, scope: Scope) -> list[str]:
        """A loop that keeps the best of its values, and another from the same trip."""
        dice, (counter, best, other, value) = self.dice, map(self._fresh, "kvvv")
        inner = scope.inner(loops=scope.loops + 1)
        inner.integers.append(counter)
        start = f"{best}, {other} = {self.value('float', scope)}, {self.value('float', scope)}"
        body = [f"{value} = {self.value('float', inner)} + 0.125 * ({counter} % 3)"]
        body += dice.one(
            [f"if {value} < {best}:", f"    {best}, {other} = {value}, {self.value('float', inner)}"],
            [f"{best}, {other} = min({best}, {value}), max({self.value('float', inner)}, {other})"],
            [f"{best} = max({value}, {best})", f"{other} += {value}"],
        )
        header = f"for {counter} in range({self.integer(scope)} % 5):"
        scope.variables["float"] += [best, other]
        return [start, header, *indented(body)]

    def _running(self, scope: Scope) -> list[str]:
        """A running extreme whose candidates tie. If the loop also scales it, it is no such thing."""
        dice, (counter, level, best, value) = self.dice, map(self._fresh, "kvvv")
        inner = scope.inner(loops=scope.loops + 1)
        inner.integers.append(counter)
        start = [
            f"{level} = {self.value('float', scope)}",
            f"{best} = like({level}, {self.number(scope, 0)})",
        ]
        operands = ", ".join(dice.sample([best, value], 2))
        body = [
            f"{value} = like({level}, {self.number(inner, 1)} * float({counter} + 1))",
            f"{best} = {dice.one('min', 'max')}({operands})",
            *[f"{best} *= 0.75"] * dice.chance(0.25),
        ]
        trips = dice.one("(0, 1, 2)", "range(3)", f"range({self.integer(scope)} % 5)")
        total = dice.choice(scope.variables["float"])
        scope.variables["float"].append(best)
        return [*start, f"for {counter} in {trips}:", *indented(body), f"{total} += 0.5 * {best}"]

    def _rows(self, scope: Scope) -> list[str]:
        """A loop that carries nothing, and writes what it computes from the result of an inner loop."""
        row, column, total = map(self._fresh, "kkv")
        outer = scope.inner(loops=1)
        outer.integers.append(row)
        inner = outer.inner(loops=2)
        inner.integers.append(column)
        term = f"{total} += 0.25 * float({row} + 1) * {self.value('float', inner)}"
        outer.variables["float"] = [total]
        body = [f"{total} = 0.0", f"for {column} in range({self.integer(scope)} % 3 + 1):", *indented([term])]
        body += [f"{total} = bend({total})", *self._write(outer)]
        return [f"for {row} in range({self.integer(scope)} % 4 + 1):", *indented(body)]

    def _loop(self, scope: Scope) -> list[str]:
        dice, counter = self.dice, self._fresh("k")
        long = self._wants_long and not scope.loops and not self._in_func
        varying = f"{self.integer(scope)} % {dice.randint(3, 5)}"
        bound = dice.weighted({varying: 4, f"{varying} + 1": 2, str(dice.randint(2, 4)): 1.5, "w": 1.5})
        if long:
            self._wants_long = False
            chosen = f"{self.grid.me} % 7 == {dice.randrange(min(self.grid.threads, 7))}"
            bound = f"({_LONG_TRIPS} + 3 * {self.grid.me} if {chosen} else {bound})"
        declaration = self._declare(scope, "vec3") if dice.chance(0.25) else []
        inner = scope.inner(loops=scope.loops + 1, gentle=long or scope.gentle)
        inner.integers.append(counter)
        carried = self._update(dice.choice(scope.variables["float"]), "float", inner)
        if declaration:  # The loop carries a vector, and overwrites parts that are chosen at run time.
            one, another = (f"{scope.variables['vec3'][-1]}[{self.integer(inner)} % 3]" for _ in range(2))
            factor = "0.001953125 * " * inner.gentle
            carried = self._update(one, "float", inner)
            carried.append(f"{dice.choice(scope.variables['float'])} += {factor}bend({one} * {another})")
        if dice.chance(0.3):
            leave = self._leave(inner)
            carried = dice.one(carried + leave, leave + carried)
        body = self._block(inner, 3)
        if long or declaration or dice.chance(0.7):
            body = dice.one(carried + body, body + carried)
        form = dice.weighted({"for": 4, "down": 1, "step": 0.7, "while": 3, "forever": 1})
        if form in ("while", "forever"):
            test = f"{counter} < {bound}"
            if not long and dice.chance(0.4):
                test += f" and {self.condition(scope)}"
            head = (
                [f"while {test}:"]
                if form == "while"
                else ["while True:", f"    if not ({test}):", "        break"]
            )
            lines = [f"{counter} = 0", *head, *indented([f"{counter} += 1", *body])]
        else:
            span = {"for": bound, "down": f"{bound}, 0, -1", "step": f"i % 2, 2 * ({bound}), w - 1"}[form]
            lines = [f"for {counter} in range({span}):", *indented(body)]
        if form != "forever" and dice.chance(0.08):
            lines += ["else:", *indented(self._assign(scope.inner()))]
        return declaration + lines

    # Writing to arrays

    def _write(self, scope: Scope, target: Parameter | None = None) -> list[str]:
        dice = self.dice
        target = target or dice.choice(self._targets())
        if scope.gentle and (target.role not in ("own", "sum") or target.by_atomics):
            return self._assign(scope)
        target.written = True
        if target.role == "own":
            return self._write_own(scope, target)
        if target.role == "count":
            return self._take_slot(scope, target)
        index = self.index(target, scope)
        if target.role == "store" or (
            target.role == "sum" and (target.element != "float" or dice.chance(0.8))
        ):
            whole = (
                "vec3" if target.role == "sum" and target.element == "Particle" and dice.chance(0.5) else None
            )
            place, element = self.part(f"{target.name}[{index}]", target.element, scope, whole)
            if target.role == "store":
                return [f"{place} = {self._distinct(element, scope)}"]
            if element == "Particle" and not scope.gentle and dice.chance(0.5):
                return [f"{place}.absorb({self.value('float', scope)})"]
            place, element = (f"{place}.mass", "float") if element == "Particle" else (place, element)
            value = self.value(element, scope) + " * 0.001953125" * scope.gentle
            return [f"{place} {dice.one('+=', '+=', '-=')} {value}"]
        value = self._distinct("float", scope)
        if target.role == "sum":
            value += " * 0.001953125" * scope.gentle
        elif target.role in ("min", "max") and dice.chance(0.5):  # Threads tie.
            read = dice.choice(
                [each for each in self.parameters if each.role == "read" and each.element != "int"]
            )
            place = f"{read.name}[{', '.join(f'i // 3 % {extent}' for extent in read.shape)}]"
            value = self.part(place, read.element, scope, "float")[0]
        operands = f"0.25, {value}" if target.role == "cas" else value
        return [self._atomic("add" if target.role == "sum" else target.role, target, index, operands)]

    def _distinct(self, element: str, scope: Scope) -> str:
        """A value that another thread is unlikely to equal, so that a winner can be told by it."""
        offset = f"float({' + '.join([self.grid.me, *scope.integers])}) * 0.015625"
        if element == "Particle":
            return f"Particle({self.vector(scope)} + {offset}, {self.number(scope, 1)} + {offset})"
        return f"{self.value(element, scope)} + {offset}"

    def _atomic(self, kind: str, target: Parameter, index: str, operands: str) -> str:
        return f"kg.atomic_{kind}({target.name}, {f'{index}, ' * bool(target.shape)}{operands})"

    def _write_own(self, scope: Scope, target: Parameter) -> list[str]:
        dice, ownership = self.dice, target.ownership
        if target.by_atomics:
            index, value = self.index(target, scope, writing=True), self.value("float", scope)
            read_back = f"{dice.choice(scope.variables['float'])} += bend({target.name}[{index}])"
            return [self._atomic(dice.one("min", "max", "exch"), target, index, value), read_back]
        if ownership.border and dice.chance(0.5):
            condition, index = ownership.border
            lines = self._update(f"{target.name}[{index}]", target.element, scope)
            return [f"if {condition}:", *indented(lines), *self._write_own(scope, target)]
        if target.element == "float" and not scope.gentle and dice.chance(0.15):
            # Beside other writes, only a sum has a derivative, unless the compiler can prove ownership.
            has_twin = any(each.twin for each in self.parameters)
            is_provable = not (has_twin or ownership.border or re.search(r"[*{[]", ownership.own))
            target.unaliased |= is_provable
            kind = dice.one("add", "min", "max", "exch") if is_provable else "add"
            atomic = self._atomic(
                kind, target, self.index(target, scope, writing=True), self.value("float", scope)
            )
            return [
                f"{dice.choice(scope.variables['float'])} = " * (is_provable and dice.chance(0.7)) + atomic
            ]
        return self._update(self.place(target, scope, writing=True), target.element, scope)

    def _take_slot(self, scope: Scope, count: Parameter) -> list[str]:
        dice, me, cell, old = self.dice, self.grid.me, self._fresh("e"), self._fresh("s")
        operands = {"add": dice.one("1", "1", "1 + i % 2"), "cas": f"0, {me} + 1"}.get(count.kind, me)
        lines = [
            f"{cell} = {self.index(count, scope)}",
            f"{old} = noted(seen, {me}, {self._atomic(count.kind, count, cell, operands)})",
        ]
        scope.integers.append(old)
        if count.kind not in ("add", "cas"):
            return [*lines, *self._assign(scope)]
        (bins,) = [parameter for parameter in self.parameters if parameter.role == "bins"]
        won = f"{old} < {bins.name}.shape[1]" if count.kind == "add" else f"{old} == 0"
        place, inner = f"{bins.name}[{cell}, {old}]", scope.inner()
        body = self._update(place, bins.element, inner)
        if dice.chance(0.3):
            read_back = self.part(place, bins.element, inner, "float")[0]
            body.append(f"{dice.choice(scope.variables['float'])} += bend({read_back})")
        return [*lines, f"if {won}:", *indented(body)]
