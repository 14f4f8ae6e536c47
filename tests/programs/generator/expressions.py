"""Random expressions. Integers are never negative, and floats stay near 1 in size."""

from dataclasses import dataclass, field, replace

from programs.generator.dice import Dice
from programs.generator.parameters import Grid, Parameter


@dataclass
class Scope:
    """What the code at some point of a function may use."""

    variables: dict[str, list[str]] = field(default_factory=lambda: {"float": [], "vec3": [], "Particle": []})
    """By their type."""
    integers: list[str] = field(default_factory=list)
    own: list[str] = field(default_factory=list)
    """The variables that this block has declared, and whose types it can thus change."""
    depth: int = 0
    loops: int = 0
    gentle: bool = False
    """Inside a long loop, where updates are small so that derivatives neither vanish nor explode."""

    def inner(self, **changes: object) -> "Scope":
        variables = {element: list(names) for element, names in self.variables.items()}
        return replace(
            self, variables=variables, integers=list(self.integers), own=[], depth=self.depth + 1, **changes
        )


class Expressions:
    def __init__(self, dice: Dice, grid: Grid, parameters: list[Parameter], loads: int) -> None:
        self.dice = dice
        self.grid = grid
        self.parameters = parameters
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
        if wanted != "vec3" and dice.chance(0.5):
            return f"{place}.mass", "float"
        return self.part(f"{place}.pos", "vec3", scope, wanted)

    def _loadable(self, *elements: str) -> list[Parameter]:
        return [each for each in self.parameters if each.role in ("read", "own") and each.element in elements]

    def stored(self, wanted: str, scope: Scope) -> str | None:
        """A variable or an array's element of this type, or a part of a larger one."""
        holders = ["float", "vec3", "Particle"]
        holders = holders[holders.index(wanted) :]
        variables = [(name, element) for element in holders for name in scope.variables[element]]
        arrays = self._loadable(*holders)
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
            lambda: f"kg.where({self.condition(scope)}, {x()}, {x()})": 0.5,
            lambda: f"({x()} if {self.condition(scope)} else {x()})": 0.5,
            lambda: f"(kg.detach({x()}) * {x()})": 0.5,
            lambda: f"(float({self.integer(scope, 0)} % 5) * 0.25 * {x()})": 0.7,
            lambda: f"(kg.{dice.one('random', 'randn')}() * {x()})": 3 * self.draws,
            lambda: f"kg.dot({self.vector(scope, 0)}, {self.vector(scope, 0)})": len(scope.variables["vec3"]),
        }
        return dice.weighted(forms)()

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

    def value(self, element: str, scope: Scope) -> str:
        if element == "int":
            return f"{self.integer(scope)} % 13"
        if element == "vec3":
            return self.vector(scope)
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
