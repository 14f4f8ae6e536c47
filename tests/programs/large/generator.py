"""Composes large launches from a nest of loops, indices over its variables, and terms over those."""

import math
import random
from typing import NamedTuple

import numpy as np

from programs.large import oracle
from programs.large.program import Array, Launch, Program

_EXTENTS = 1, 2, 3, 3, 5, 7, 17, 17, 33, 33, 64, 67, 67, 130, 130, 257, 257, 1031, 4099, 70001, 400009
_LOOPS = ["shape"] * 4 + ["argument"] * 3 + ["constant"] * 3 + ["triangle", "ragged", "tiled"]
_LARGEST_ARRAY = 1_200_000


class Index(NamedTuple):
    """An integer expression whose values lie in `range(extent)`."""

    text: str
    extent: int


def generate(seed: int) -> Program:
    dice = random.Random(seed)
    program = Program(seed, dice.choice([32, 32, 64]))
    count = dice.choice([1, 1, 2])
    for _ in range(count):
        most = dice.choice([1, 1, 2, 2, 5]) * 1_000_000 // count
        program.launches.append(_Kernel(dice, program).compose(most))
    if not any(array.active for array in program.inputs.values()):
        program.inputs = {name: array._replace(active=True) for name, array in program.inputs.items()}
    if program.bits == 32 and dice.random() < 0.75 and _has_loose_bounds(program):
        program.bits = 64
    if dice.random() < 0.35:
        _plant_singularity(dice, program)
    return program


def _has_loose_bounds(program: Program) -> bool:
    """Whether a result's tolerances are over a hundredth of its values, as after long sums in f32."""
    results = oracle.expect(program, "reverse").values()
    return any(each.tolerances.sum() > 0.01 * abs(each.values).sum() + 1e-20 for each in results)


def _plant_singularity(dice: random.Random, program: Program) -> None:
    """Makes one entry infinite, NaN or a sqrt's zero, and zeroes the derivatives that would meet it."""
    roots = [name for name in program.inputs if name.startswith("r")]
    name = dice.choice(roots or list(program.inputs))
    entry = f"[{name!r}][{', '.join(str(dice.randrange(n)) for n in program.inputs[name].shape)}]"
    exec(f"values{entry} = np.nan", data := program.data())
    for output, expected in oracle.expect(program, "primal", data).items():
        if (reached := np.argwhere(np.isnan(expected.values))).size:
            box = ", ".join(f"{a}:{b + 1}" for a, b in zip(reached.min(0), reached.max(0), strict=True))
            program.edits.append(f"cotangents[{output!r}][{box}] = 0.0")
    program.edits.append(
        f"values{entry} = {'0.0' if roots else dice.choice(['np.inf', '-np.inf', 'np.nan'])}"
    )
    if program.inputs[name].active:
        program.edits.append(f"tangents{entry} = 0.0")
    for other, array in program.inputs.items():  # So that a zero tangent meets the entry as a factor.
        if array.active and other != name:
            program.edits.append(f"tangents[{other!r}][rng.random({array.shape}) < 0.5] = 0.0")


class _Kernel:
    def __init__(self, dice: random.Random, program: Program) -> None:
        self._dice, self._program = dice, program
        self._arguments: dict[str, str | int] = {}
        self._earlier = dict(program.outputs)
        self._guards: list[str] = []
        self._sums = 0
        # Half of the kernels keep to plain indices and products, which the most optimisations apply to.
        self._oddness = dice.choice([0.0, 0.1, 0.3, 0.5])
        self._sides: dict[str, str] = {}
        """In a contraction, such as a matrix product, the operands that each axis indexes."""
        self._width = 3 if self._chance(0.15) else 1

    def _chance(self, probability: float) -> bool:
        return self._dice.random() < probability

    def compose(self, most_trips: int) -> Launch:
        dice = self._dice
        rank, depth = dice.choice([1, 1, 2, 2, 2, 2, 3, 3, 4]), dice.choice([0, 1, 1, 1, 1, 2, 2, 3])
        few = self._chance(0.12)
        steps = dice.choice([3, 7, 17]) if self._chance(0.7 if few else 0.05) else 1
        rank, depth = (1, dice.choice([1, 1, 2])) if few else (rank, min(depth, 3 - (steps > 1)))
        choices = _EXTENTS
        if not few and steps == 1 and self._chance(0.4):
            rank, depth, choices = max(rank, 2), max(depth, 1), _EXTENTS[:-3]
            sides = ["left", "right", *dice.choices(["left", "right", "both"], k=rank - 2)]
            self._sides = dict(zip("ijpq", dice.sample(sides, rank), strict=False))
        most_trips = max(most_trips // self._width, 500_000)
        while True:
            extents = dice.choices(choices, k=rank + depth)
            if few:
                extents[0] = dice.choice([1, 1, 3, 7])
            if rank + depth == 1 or (few and depth == 1):
                extents[-1] = dice.randrange(300_000, 500_000) // steps // math.prod(extents[:-1]) | 1
            if 300_000 <= steps * math.prod(extents) <= most_trips:
                break
        threads = [Index(*each) for each in zip("ijpq", extents[:rank], strict=False)]
        counters = [Index(*each) for each in zip("kuv", extents[rank:], strict=False)]
        body = self._updates(threads, counters, steps) if steps > 1 else self._nest(threads, counters)
        first = f"{', '.join(each.text for each in threads)} = kg.tid()"
        return Launch(tuple(extents[:rank]), self._arguments, [first, *body])

    # Arguments

    def _pass(self, given: str | int, stem: str = "n") -> str:
        name = given if isinstance(given, str) and given not in self._arguments else None
        self._arguments[name := name or f"{stem}_{len(self._arguments)}"] = given
        return name

    def _number(self, value: int) -> str:
        return self._pass(value) if self._chance(0.5) else str(value)

    def _table(self, text: str) -> str:
        self._program.tables[name := f"table{len(self._program.tables)}"] = text
        return self._pass(name)

    def _array(self, group: dict[str, Array], stem: str, shape: tuple[int, ...], width: int) -> str:
        layout = self._dice.choice(["F", "F", "strided", "reversed"]) if self._chance(0.25) else "C"
        group[name := f"{stem}{len(group)}"] = Array(shape, width, layout, self._chance(0.8))
        return name

    def _output(self, indices: list[Index], width: int, copied: float) -> str:
        program, shape = self._program, tuple(each.extent for each in indices)
        name = self._array(program.outputs, "y", shape, width)
        if self._chance(copied):
            program.initial[name] = self._array(program.inputs, "x", shape, width)
        return _subscript(self._pass(name), indices)

    # Indices

    def _one_to_one(self, index: Index) -> Index:
        text, extent = index
        if not self._chance(self._oddness):
            return index
        match self._dice.randrange(4):
            case 0:
                return Index(f"{self._number(extent)} - 1 - {text}", extent)
            case 1:
                return Index(f"{self._table(f'rng.permutation({extent})')}[{text}]", extent)
            case 2:
                return Index(f"2 * {text}", 2 * extent)
        return Index(f"{text} + 1", extent + 2)

    def _combined(self, a: Index, b: Index) -> Index:
        a, b = (a, b) if a.extent >= b.extent else (b, a)
        match self._dice.randrange(5):
            case 0:
                return Index(f"{a.text} + {b.text}", a.extent + b.extent - 1)
            case 1:
                return Index(f"2 * {a.text} + {b.text}", 2 * a.extent + b.extent)
            case 2:
                return Index(f"{a.text} * {self._number(b.extent)} + {b.text}", a.extent * b.extent)
        sign = self._dice.choice("++-")
        # The guard of `i - i - 1` would fold to false, and `backward` refuses a result with no derivative.
        text = f"{a.text} {'+' if a.text == b.text else sign} {b.text} - 1"
        self._guards.append(f"0 <= {text} < {self._number(a.extent)}")
        return Index(text, a.extent)

    def _operand(self, scope: list[Index], side: str) -> list[Index]:
        """The indices of one side of a contraction. On the left, a short counter may slide along an axis."""
        axes = [each for each in scope if self._sides.get(each.text) in (side, "both")]
        counters, windows = [each for each in scope if each.text not in self._sides], []
        for counter in counters[::-1] * (side == "left"):
            if axes and counter.extent <= 17 and self._chance(0.6):
                counters.remove(counter)
                windows.insert(0, self._combined(axes.pop(), counter))
        indices = [self._index(each, []) for each in axes + counters] + windows
        if self._chance(0.5):
            self._dice.shuffle(indices)
        return indices if len(indices) <= 4 and self._fits(indices) else self._indices(scope, 0.85)

    def _index(self, a: Index, others: list[Index]) -> Index:
        """An index from `a`, which may take up one of `others` too."""
        dice = self._dice
        if not self._chance(self._oddness):
            return a
        if others and self._chance(0.65):
            return self._combined(a, others.pop())
        match dice.randrange(4):
            case 0:
                extent = dice.choice([1, 3, 17, 257, 1031, 1_000_003])
                return Index(f"{self._table(f'rng.integers({extent}, size={a.extent})')}[{a.text}]", extent)
            case 1:
                tile = dice.choice([2, 3, 8, 16, 32])
                return Index(f"{a.text} // {self._number(tile)}", a.extent // tile + 1)
        return self._one_to_one(a)

    def _indices(self, scope: list[Index], innermost: float) -> list[Index]:
        """Indices over some of the variables, with the last of them by this chance."""
        dice = self._dice
        for _ in range(20):
            before = dict(self._arguments), dict(self._program.tables), list(self._guards)
            chosen = [each for each in scope[:-1] if self._chance(0.6)] + scope[-1:] * self._chance(innermost)
            if chosen and self._chance(self._oddness / 5):
                chosen.append(dice.choice(chosen))
            if self._chance(0.5):
                dice.shuffle(chosen)
            indices = []
            while chosen:
                indices.insert(0, self._index(chosen.pop(), chosen))
            if 1 <= len(indices) <= 4 and self._fits(indices):
                return indices
            self._arguments, self._program.tables, self._guards = before
        return [Index("0", 1)]

    def _fits(self, indices: list[Index]) -> bool:
        return math.prod(each.extent for each in indices) * self._width <= _LARGEST_ARRAY

    # Expressions

    def _load(self, scope: list[Index], width: int, side: str = "") -> str:
        dice, program = self._dice, self._program
        indices = self._operand(scope, side) if side and self._sides else self._indices(scope, 0.85)
        shape = tuple(each.extent for each in indices)
        for name, array in self._earlier.items():
            if array.width == width and self._chance(0.3 if name in self._arguments else 0.9):
                return _subscript(self._pass(name, name), [self._within(scope, n) for n in array.shape])
        for name, array in program.inputs.items():
            covers = len(shape) == len(array.shape) and all(np.less_equal(shape, array.shape))
            if covers and array.width == width and self._chance(0.4):
                again = name in self._arguments and self._chance(0.5)
                return _subscript(name if again else self._pass(name, name), indices)
        if self._chance(self._oddness / 3) and len(indices) <= 2:  # a stencil
            name = self._pass(self._array(program.inputs, "x", tuple(n + 2 for n in shape), width))
            a, b, c = (
                _subscript(name, [Index(f"{each.text} + {dice.randrange(3)}", 0) for each in indices])
                for _ in range(3)
            )
            return f"({a} + {b} - 2.0 * {c})"
        if self._chance(0.07):
            name = self._array(program.inputs, "r", shape, width)
            program.edits.append(
                f"values[{name!r}] = (values[{name!r}] + 2).astype(np.float32).astype(float)"
            )
            return f"kg.sqrt({_subscript(self._pass(name), indices)})"
        return _subscript(self._pass(self._array(program.inputs, "x", shape, width)), indices)

    def _within(self, scope: list[Index], extent: int) -> Index:
        """An index into an axis that exists already."""
        fitting = [each for each in scope if extent / 8 <= each.extent <= extent]
        chosen = self._dice.choice(fitting or scope)
        return chosen if chosen.extent <= extent else Index(f"{chosen.text} % {extent}", extent)

    def _term(self, scope: list[Index], width: int) -> str:
        if width < self._width:
            return f"kg.dot({self._load(scope, 3, 'left')}, {self._load(scope, 3, 'right')})"
        forms = ["{} * {}"] * 2 + ["({} - {}) ** 2", "{} * {} * {}", "{}", "kg.exp(-({} - {}) ** 2) * {}"]
        forms += ["kg.tanh({} * {})", "kg.tanh({}) * {}", "{} * {} + {}", "kg.max({}, 0.0) * {}"]
        form = self._dice.choice(forms) if self._chance(0.3 + self._oddness) else forms[0]
        widths = [width] + [self._dice.choice([1, width]) for _ in range(form.count("{}") - 1)]
        sides = "left", "right", ""
        return form.format(*(self._load(scope, *each) for each in zip(widths, sides, strict=False)))

    def _epilogue(self, value: str, scope: list[Index]) -> str:
        if self._chance(0.35):
            value = f"({value} {self._dice.choice('++*')} {self._load(scope, 1)})"
        forms = ["{}"] * 4 + ["kg.max({}, 0.0)", "kg.tanh(0.125 * {})", "0.5 * {}", "{} ** 2"]
        return self._dice.choice(forms).format(value)

    # Statements

    def _guarded(self, line: str) -> list[str]:
        lines = [line]
        while self._guards:
            lines = [f"if {self._guards.pop()}:", *_indented(lines)]
        return lines

    def _header(self, scope: list[Index], counter: Index) -> tuple[str, Index]:
        """The bounds of a loop of up to `counter.extent` trips, and the counter with its range."""
        dice, (name, trips) = self._dice, counter
        kind, outer = dice.choice(_LOOPS if self._oddness else _LOOPS[:10]), dice.choice(scope)
        if kind == "triangle":
            if outer.extent > trips:
                return f"{outer.text} % {trips + 1}", counter
            return dice.choice([outer.text, f"{outer.text} + 1", f"{outer.text}, {trips}"]), counter
        if kind in ("ragged", "tiled") and outer.extent * trips * self._width <= _LARGEST_ARRAY:
            tile = dice.choice([3, 8, 16, 16, 32]) if kind == "tiled" else 1
            row = f"{outer.text} // {self._number(tile)}" if tile > 1 else outer.text
            rows = (outer.extent - 1) // tile + 1
            starts = self._table(f"np.cumsum([0, *rng.integers({trips + 1}, size={rows})])")
            return f"{starts}[{row}], {starts}[{row} + 1]", Index(name, rows * trips)
        if kind == "argument":
            return self._pass(0 if self._chance(0.06) else trips), counter
        return f"<{trips}>" if kind == "shape" else str(trips), counter

    def _loop(self, name: str, bounds: str, body: list[str]) -> list[str]:
        if bounds.startswith("<"):  # Only now that the body has its arrays can one of them give the count.
            trips, arrays = int(bounds[1:-1]), self._program.inputs | self._program.outputs
            shapes = [
                f"{parameter}.shape[{arrays[given].shape.index(trips)}]"
                for parameter, given in self._arguments.items()
                if given in arrays and trips in arrays[given].shape
            ]
            bounds = self._dice.choice(shapes) if shapes else self._pass(trips)
        return [f"for {name} in range({bounds}):", *_indented(body)]

    def _write(self, value: str, scope: list[Index], width: int) -> list[str]:
        indices = self._own(scope) if self._chance(0.8) else None
        if indices:
            operator = self._dice.choice(["=", "=", "=", "+="])
        else:
            indices, operator = self._indices(scope, 0.5), "+="
        return self._guarded(f"{self._output(indices, width, 0.2)} {operator} {value}")

    def _own(self, scope: list[Index]) -> list[Index] | None:
        """Indices of an element that no other thread or trip has, if such an array is not too large."""
        if len(scope) > 4 or not self._fits(scope):
            return None
        indices = [self._one_to_one(each) for each in scope]
        if self._chance(0.25):
            self._dice.shuffle(indices)
        return indices if self._fits(indices) else scope

    def _nest(self, scope: list[Index], counters: list[Index]) -> list[str]:
        """Statements that write one or two results, each a term or the sum of terms over `counters`."""
        dice = self._dice
        widths = [dice.choice([1, self._width, self._width]) for _ in range(1 + self._chance(0.25))]
        if not counters:
            return [line for w in widths for line in self._write(self._term(scope, w), scope, w)]
        if self._chance(0.25):
            bounds, counter = self._header(scope, counters[0])
            return self._loop(counter.text, bounds, self._nest([*scope, counter], counters[1:]))
        sums, lines = self._summation(scope, counters, widths)
        for name, width in zip(sums, widths, strict=True):
            lines += self._write(self._epilogue(name, scope), scope, width)
        return lines

    def _summation(
        self, scope: list[Index], counters: list[Index], widths: list[int]
    ) -> tuple[list[str], list[str]]:
        """New variables, and the statements that sum terms into them."""
        sums = [f"s{self._sums + n}" for n in range(len(widths))]
        self._sums += len(sums)
        starts = [f"{s} = {'kg.vec3(0.0)' if w == 3 else '0.0'}" for s, w in zip(sums, widths, strict=True)]
        return sums, starts + self._additions(scope, counters, sums, widths)

    def _additions(
        self, scope: list[Index], counters: list[Index], sums: list[str], widths: list[int]
    ) -> list[str]:
        bounds, counter = self._header(scope, counters[0])
        scope, body = [*scope, counter], []
        if not counters[1:]:
            for name, width in zip(sums, widths, strict=True):
                body += self._guarded(f"{name} += {self._term(scope, width)}")
        elif self._chance(0.3):
            inner, body = self._summation(scope, counters[1:], widths)
            for name, part in zip(sums, inner, strict=True):
                body += self._guarded(f"{name} += {self._epilogue(part, scope)}")
        else:
            body = self._additions(scope, counters[1:], sums, widths)
        return self._loop(counter.text, bounds, body)

    def _updates(self, threads: list[Index], counters: list[Index], steps: int) -> list[str]:
        """A loop over `t`, in each of whose trips a thread updates its own elements of an array in place."""
        scope = [*threads, *counters][:4]
        element = self._output(self._own(scope) or scope, self._width, 0.7)
        term = self._term([Index("t", steps), *threads, *counters][: len(scope) + 1], self._width)
        old = self._dice.choice(["0.5 * {}", "kg.tanh({})", "{}"]).format(element)
        lines = self._guarded(f"{element} = {old} + {term}")
        for counter in reversed(scope[len(threads) :]):
            lines = self._loop(counter.text, f"<{counter.extent}>", lines)
        return self._loop("t", self._number(steps), lines)


def _subscript(name: str, indices: list[Index]) -> str:
    return f"{name}[{', '.join(each.text for each in indices)}]"


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
