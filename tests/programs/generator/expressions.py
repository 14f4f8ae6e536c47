"""Random expressions. Integers are never negative, and floats stay near 1 in size."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from programs.elements import is_tensor, of_shape, shape_of, spelled
from programs.generator.dice import Dice
from programs.generator.parameters import Grid, Parameter


class LocalArray(NamedTuple):
    name: str
    element: str
    shape: tuple[int | str, ...]
    """An extent may be an expression."""
    twin: str = ""
    """One that was made with it, so that the two can be swapped."""


@dataclass
class Scope:
    """What the code at some point of a function may use."""

    variables: dict[str, list[str]] = field(default_factory=lambda: {"float": [], "vec3": [], "Particle": []})
    """By their type."""
    integers: list[str] = field(default_factory=list)
    arrays: list[LocalArray] = field(default_factory=list)
    own: list[str] = field(default_factory=list)
    """The variables that this block has declared, and whose types it can thus change."""
    depth: int = 0
    loops: int = 0
    gentle: bool = False
    """Inside a long loop, where updates are small so that derivatives neither vanish nor explode."""

    def inner(self, **changes: object) -> "Scope":
        variables = {element: list(names) for element, names in self.variables.items()}
        lists = {"integers": list(self.integers), "arrays": list(self.arrays), "own": []}
        return replace(self, variables=variables, depth=self.depth + 1, **lists, **changes)

    def typed(self) -> list[tuple[str, str]]:
        """Each variable, with its type."""
        return [(name, element) for element, names in self.variables.items() for name in names]

    def declare(self, name: str, element: str) -> str:
        self.variables.setdefault(element, []).append(name)
        return name


def holds(element: str, wanted: str) -> bool:
    """Whether one type is the other, or has it as a part."""
    if element == wanted or "int" in (element, wanted) or wanted == "Particle":
        return element == wanted
    if element in ("vec3", "Particle"):
        return wanted in ("float", "vec3")
    have, want = shape_of(element), shape_of(wanted)
    if len(have) != len(want):
        return not want or (len(have) == 2 and want[0] in have)
    return all(x >= y for x, y in zip(have, want, strict=True))


class Expressions:
    def __init__(
        self, dice: Dice, grid: Grid, parameters: list[Parameter], matrix: tuple[int, ...], loads: int
    ) -> None:
        self.dice = dice
        self.grid = grid
        self.parameters = parameters
        self.matrix = matrix
        """The shape of the program's large matrices, if it has any."""
        self.draws = dice.chance(0.12)
        self.loads = loads
        """How many more to write where a variable would do. Accesses take most of the time to compile."""

    def integer(self, scope: Scope, depth: int = 1) -> str:
        dice = self.dice
        atom = dice.one(*"ij"[: len(self.grid.dim)], self.grid.me, "t", *scope.integers, *scope.integers)
        if not depth:
            return atom
        forms = {
            lambda: atom: 4,
            lambda: f"({atom} + {dice.randint(1, 4)})": 2,
            lambda: f"({atom} * {dice.randint(2, 5)} + {self.integer(scope, depth - 1)})": 2,
            lambda: f"({atom} // 2)": 1,
            lambda: f"int(abs({self.number(scope, 0)}) * 3.375 + 0.4375)": 0.5,
            lambda: self.place(dice.choice(self._loadable("int")), scope, 0): 2 * bool(self._loadable("int")),
        }
        return dice.weighted(forms)()

    def index(self, parameter: Parameter, scope: Scope, depth: int = 1, writing: bool = False) -> str:
        dice, grid, name, shape = self.dice, self.grid, parameter.name, parameter.shape
        if ownership := parameter.ownership:
            public = ownership.public and not writing and dice.chance(0.6)
            anything = dice.one(self.integer(scope, depth), self.integer(scope, depth), "0", "1")
            return (ownership.public if public else ownership.own).format(any=anything)
        if not shape:
            return "()"
        if parameter.uniform:
            return ", ".join(dice.one("0", f"t % {extent}", str(extent - 1)) for extent in shape)
        if shape in (grid.dim, (grid.threads,)) and dice.chance(0.5 if parameter.role == "read" else 0.15):
            return "i, j" if len(shape) == 2 else grid.me
        return ", ".join(
            f"{self.integer(scope, depth)} % {f'{name}.shape[{axis}]' if dice.chance(0.15) else extent}"
            for axis, extent in enumerate(shape)
        )

    def place(self, parameter: Parameter, scope: Scope, depth: int = 1, writing: bool = False) -> str:
        index = self.index(parameter, scope, depth, writing)
        if parameter.ownership and self.dice.chance(0.15):  # through a row
            index = index.replace(", ", "][", 1) if "(" not in index and "[" not in index else index
        return f"{parameter.name}[{index}]"

    def part(self, place: str, element: str, scope: Scope, wanted: str | None = None) -> tuple[str, str]:
        """The element or a part of it, and the type of that."""
        dice = self.dice
        if element == wanted or element in ("float", "int") or (not wanted and dice.chance(0.5)):
            return place, element
        if element == "vec3":
            return place + dice.one(f".{dice.choice('xyz')}", f"[{self.integer(scope, 0)} % 3]"), "float"
        if is_tensor(element):
            return self._tensor_part(place, shape_of(element), scope, wanted)
        if wanted != "vec3" and dice.chance(0.5):
            return f"{place}.mass", "float"
        return self.part(f"{place}.pos", "vec3", scope, wanted)

    def _tensor_part(
        self, place: str, shape: tuple[int, ...], scope: Scope, wanted: str | None
    ) -> tuple[str, str]:
        """A component, a row, a column or a slice."""
        dice, shorter = self.dice, (max(shape[0] - 1, 2), *shape[1:])
        parts = [(), (), *[(n,) for n in shape if n > 1 and len(shape) == 2], *[shorter] * (shape[0] > 2)]
        part = shape_of(wanted) if wanted else dice.choice(parts)

        def index(extent: int) -> str:
            return f"{self.integer(scope, 0)} % {extent}" if dice.chance(0.7) else str(dice.randrange(extent))

        def span(extent: int, length: int) -> str:
            start = dice.randint(0, extent - length)
            return f"{start}:{start + length}" if length < extent else ":"

        if len(part) == len(shape):
            subscript = ", ".join(map(span, shape, part))
        elif not part:
            subscript = dice.one(", ", ", ", "][").join(map(index, shape))
        else:
            is_row = dice.choice([axis for axis in (0, 1) if shape[axis] == part[0]])
            subscript = index(shape[0]) if is_row else f":, {index(shape[1])}"
        return f"{place}[{subscript}]", of_shape(*part)

    def local_place(self, array: LocalArray, scope: Scope) -> str:
        indices = (
            f"{self.integer(scope, self.dice.one(0, 0, 1))} % {n}" if self.dice.chance(0.85) else "0"
            for n in array.shape
        )
        return f"{array.name}[{', '.join(indices)}]"

    def _loadable(self, wanted: str) -> list[Parameter]:
        return [
            each for each in self.parameters if each.role in ("read", "own") and holds(each.element, wanted)
        ]

    def stored(self, wanted: str, scope: Scope) -> str | None:
        """A variable or an array's element of this type, or a part of a larger one."""
        variables = [(name, element) for name, element in scope.typed() if holds(element, wanted)]
        variables += [
            (self.local_place(x, scope), x.element) for x in scope.arrays if holds(x.element, wanted)
        ]
        arrays = self._loadable(wanted)
        if variables and (not arrays or self.loads <= 0 or self.dice.chance(0.6)):
            return self.part(*self.dice.choice(variables), scope, wanted)[0]
        if not arrays or (self.loads <= 0 and wanted != "float"):
            return None
        self.loads -= 1
        array = self.dice.choice([each for each in arrays if not each.loaded] or arrays)
        array.loaded = True
        return self.part(self.place(array, scope), array.element, scope, wanted)[0]

    def number(self, scope: Scope, depth: int = 2) -> str:
        dice = self.dice
        if depth <= 0:
            return "c" if dice.chance(0.08) else self.stored("float", scope) or "c"

        def x() -> str:
            return self.number(scope, depth - dice.one(1, 1, 2))

        forms = {
            lambda: f"({x()} * {x()})": 6,
            lambda: f"({x()} {dice.choice('+-')} {x()})": 3,
            lambda: f"({dice.constant()} * {x()} + {x()})": 2,
            lambda: f"({x()} / (1.5 + bend({x()})))": 0.5,
            lambda: self.bounded(x()): 2,
            lambda: f"kg.{dice.one('min', 'max')}({x()}, {dice.one(x, dice.constant)()})": 1,
            lambda: f"({self.tie(scope)} * {x()})": 1.2,
            lambda: f"abs({x()})": 0.3,
            lambda: self.series(scope): 0.5 * (not scope.gentle),
            lambda: f"kg.where({self.condition(scope)}, {x()}, {x()})": 0.5,
            lambda: f"({x()} if {self.condition(scope)} else {x()})": 0.5,
            lambda: f"(kg.detach({x()}) * {x()})": 0.5,
            lambda: f"(float({self.integer(scope, 0)} % 5) * 0.25 * {x()})": 0.7,
            lambda: f"(kg.{dice.one('random', 'randn')}() * {x()})": 3 * self.draws,
            lambda: self.reduction(
                self.tensor(element := self.tensor_type(), scope, depth - 1), element, scope
            ): 4 * bool(self.matrix),
            lambda: f"kg.dot({self.vector(scope, 0)}, {self.vector(scope, 0)})": len(scope.variables["vec3"]),
        }
        return dice.weighted(forms)()

    def series(self, scope: Scope) -> str:
        """A sum over a generator or a comprehension."""
        dice, counter, inner = self.dice, f"n{scope.depth}", scope.inner()
        inner.integers.append(counter)
        terms = f"{self.number(inner, 0)} * float({counter} + 1) * 0.25 for {counter} in"
        return dice.one(f"sum({terms} range({self.integer(scope, 0)} % 3 + 1))", f"sum([{terms} range(2)])")

    def tie(self, scope: Scope) -> str:
        """A choice between equal numbers that have different derivatives."""
        dice, name, level = self.dice, self.dice.one("min", "max", "kg.min", "kg.max"), self.number(scope, 0)
        equal = f"like({level}, {self.number(scope, dice.one(0, 1))})"
        first, second = dice.one((level, equal), (equal, level))
        forms = {
            f"{name}({first}, {second})": 6,
            f"{name}({first}, {self.number(scope, 0)} + 0.125, {second})": 1,
            f"kg.clamp({first}, {second}, {level} + 0.5)": 0.7,
            f"kg.clamp({first}, {level} - 0.5, {second})": 0.7,
        }
        return dice.weighted(forms)

    def bounded(self, number: str) -> str:
        return f"{self.dice.weighted({'bend': 24, 'kg.sin': 1, 'kg.tanh': 1})}({number})"

    def vector(self, scope: Scope, depth: int = 1) -> str:
        dice, stored = self.dice, self.stored("vec3", scope)
        if not stored or dice.chance(0.15):
            return f"kg.vec3({', '.join(self.number(scope, min(depth, n)) for n in (0, 1, 0))})"
        if depth <= 0:
            return stored
        scaled = f"{stored} * {self.bounded(self.number(scope, 0))}"
        return dice.one(f"({scaled})", f"({scaled} {dice.choice('+-')} {self.vector(scope, 0)} * 0.5)")

    def tensor_type(self) -> str:
        """One of the vectors and matrices that go with the program's large matrices."""
        rows, columns = self.matrix
        shapes = {(max(rows, columns),): 5, (rows, columns): 3, (columns, rows): 0.7}
        shapes |= (
            {(min(rows, columns),): 1, (min(rows, columns),) * 2: 0.5} if 1 < min(self.matrix) < 5 else {}
        )
        return of_shape(*self.dice.weighted(shapes))

    def tensor(self, element: str, scope: Scope, depth: int) -> str:
        """A vector or a matrix of any shape."""
        dice, shape = self.dice, shape_of(element)

        def x(*other: int) -> str:
            return self.tensor(of_shape(*other or shape), scope, depth - dice.one(1, 1, 2))

        def product() -> str:
            inner = dice.choice([n for n in self.matrix if {n, *shape} == {*self.matrix}])
            if len(shape) == 2:
                return f"({x(shape[0], inner)} @ {x(inner, shape[1])} * 0.25)"
            text = (
                f"{x(*shape, inner)} @ {x(inner)}" if dice.chance(0.6) else f"{x(inner)} @ {x(inner, *shape)}"
            )
            return dice.one(f"kg.tanh({text})", f"({text} * 0.25)", f"({text})")

        if depth <= 0:
            return self._simple_tensor(element, scope)
        forms = {
            product: (8 if len(shape) == 1 else 0.7) * ({*shape} <= {*self.matrix}),
            lambda: f"({x()} * {self.bounded(self.number(scope, 0))})": 2,
            lambda: f"({x()} {dice.choice('+-')} {x()} * 0.5)": 2,
            lambda: f"kg.cw_mul({x()}, {x()})" if len(shape) == 2 else f"({x()} * {x()})": 2,
            lambda: f"{dice.one('kg.sin', 'kg.tanh', 'bend' if len(shape) == 1 else 'kg.sin')}({x()})": 2,
            lambda: f"kg.{dice.one('min', 'max')}({x()}, {dice.constant()})": 1,
            lambda: f"(kg.detach({x()}) * 0.5 + {x()})": 0.3,
            lambda: f"kg.where({self.condition(scope, 0)}, {x()}, {x()})": 0.5,
            lambda: f"({x()} if {self.condition(scope, 0)} else {x()})": 0.7,
            lambda: f"kg.outer({x(shape[0])}, {x(shape[-1])})": 3 * (len(shape) == 2),
            lambda: f"kg.transpose({x(*shape[::-1])})": 1.5 * (len(shape) == 2),
            lambda: f"{x()}[::-1]": 0.7,
        }
        return dice.weighted(forms)()

    def _simple_tensor(self, element: str, scope: Scope) -> str:
        dice, shape = self.dice, shape_of(element)
        ways = (
            dice.sample([(element, ""), (of_shape(*shape[::-1]), ".T")], 2)
            if len(shape) == 2
            else [(element, "")]
        )
        for wanted, suffix in ways:
            if stored := self.stored(wanted, scope):
                return stored + suffix
        if dice.chance(0.2):
            return f"{spelled(element)}({self.number(scope, 0)})"
        if len(shape) == 2:
            return f"kg.outer({', '.join(self._simple_tensor(of_shape(n), scope) for n in shape)})"
        parts = [self.number(scope, 0) if dice.chance(0.1) else dice.constant() for _ in range(shape[0])]
        return f"({spelled(element)}({', '.join(parts)}) * {self.number(scope, 0)})"

    def reduction(self, tensor: str, element: str, scope: Scope) -> str:
        """A number that depends on all the components of a vector or a matrix."""
        dice, shape = self.dice, shape_of(element)

        def other() -> str:
            return self.tensor(element, scope, 0)

        forms = {
            lambda: f"(kg.sum({tensor}) * 0.125)": 1,
            lambda: f"(kg.sum(kg.sin({tensor})) * 0.125)": 2,
            lambda: f"(kg.{'d' * len(shape)}ot({tensor}, {other()}) * 0.125)": 3,
            lambda: f"({other()} @ {tensor} * 0.125)": len(shape) == 1,
            lambda: f"kg.{dice.one('min', 'max')}({tensor})": 0.7,
            lambda: f"(kg.trace({tensor}) * 0.25)": shape == shape[:1] * 2,
        }
        return dice.weighted(forms)()

    def value(self, element: str, scope: Scope) -> str:
        if element == "int":
            return f"{self.integer(scope)} % 13"
        if element == "vec3" and not (3 in self.matrix and self.dice.chance(0.6)):
            return self.vector(scope)
        if is_tensor(element):
            return self.tensor(element, scope, self.dice.one(0, 1, 1, 2))
        if element == "Particle":
            stored = self.dice.chance(0.4) and self.stored("Particle", scope)
            return stored or f"Particle({self.vector(scope)}, {self.bounded(self.number(scope, 1))})"
        number = self.number(scope, self.dice.one(1, 1, 2))
        return self.bounded(number) if self.dice.chance(0.7 if scope.loops else 0.4) else number

    def condition(self, scope: Scope, depth: int = 1) -> str:
        dice = self.dice
        forms = {
            lambda: f"{self.number(scope, 0)} {dice.choice('<>')} {dice.constant()}": 4,
            lambda: (
                f"{self.integer(scope)} % {dice.randint(2, 4)} {dice.one('==', '!=')} {dice.one(0, 1)}"
            ): 4,
            lambda: f"{self.integer(scope, 0)} {dice.choice('<>')} {dice.randint(1, 6)}": 1,
            lambda: "kg.random() < 0.5": 2 * self.draws,
            lambda: f"({self.condition(scope, 0)} {dice.one('and', 'or')} {self.condition(scope, 0)})": depth,
        }
        return dice.weighted(forms)()
