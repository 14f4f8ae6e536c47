"""Random host code: launches and writes, inside a tape's block and after it."""

import math
from typing import NamedTuple

from programs.generator.dice import Dice
from programs.generator.kernels import Kernel
from programs.generator.parameters import WIDTH, Parameter
from programs.generator.pool import Pool, View
from programs.generator.statements import indented


class Call(NamedTuple):
    """A kernel with a view for each parameter that takes one."""

    kernel: Kernel
    views: dict[str, View]

    def written(self) -> list[View]:
        return [self.views[each.name] for each in self.kernel.arrays if each.role != "read"]


class HostWriter:
    def __init__(self, dice: Dice, pool: Pool, kernels: list[Kernel], checkpoint: bool) -> None:
        self.dice = dice
        self.pool = pool
        self.checkpoint = checkpoint
        self.calls = [self._bind(kernel) for kernel in kernels]
        self.outputs: list[str] = []
        """The arrays that the block writes."""
        self._watched: set[str] = set()

    # Arguments

    def _bind(self, kernel: Kernel) -> Call:
        views: dict[str, View] = {}
        bound: list[tuple[Parameter, View]] = []
        extras = [Parameter("order", "read", "order", (kernel.grid.threads,))] * ("order" in kernel.others)
        if "c" in kernel.others and self.dice.chance(0.5):
            extras.append(Parameter("c", "read", "float", ()))
        for parameter in kernel.arrays + extras:
            first, subscript = parameter.twin or (None, "")
            if first and first.name in views and self.dice.chance(0.85):
                view = views[first.name].subscript(subscript)
            else:
                view = self._argument(parameter, bound)
            views[parameter.name] = view
            bound.append((parameter, view))
        return Call(kernel, views)

    def _argument(self, parameter: Parameter, bound: list[tuple[Parameter, View]]) -> View:
        dice, pool, role = self.dice, self.pool, parameter.role
        element, shape, written = parameter.element, parameter.shape, role != "read"
        rivals = [view for other, view in bound if other.role != role or role not in ("read", "sum")]
        barred = set() if shape else set(pool.constants)  # An element of a NumPy array is no view.
        for other, view in bound:
            if written and other.role != "read" and (other.unaliased or parameter.unaliased):
                barred.add(view.base)
        for view in pool.views(element, shape, written) if dice.chance(0.85) else []:
            if view.base not in barred and not any(map(view.overlaps, rivals)):
                return view
        size = math.prod(shape)
        if element == "order" or size > 1000 or dice.chance(0.7):
            return pool.create(element, shape, written)
        return pool.carve(pool.create(element, (2 * size + dice.randint(0, 3),), written or not shape), shape)

    def _traded(self, call: Call) -> Call | None:
        """The call with an input and an output that are alike in one another's place."""
        pool, views = self.pool, call.views
        for read in call.kernel.arrays:
            for written in call.kernel.arrays:
                if read.role == "read" and written.role != "read":
                    source, target = views[read.name], views[written.name]
                    others = [view for name, view in views.items() if name not in (read.name, written.name)]
                    alike = (source.element, source.shape) == (target.element, target.shape)
                    is_alone = all(view.base not in (source.base, target.base) for view in others)
                    if alike and is_alone and source.base not in pool.constants:
                        return Call(call.kernel, views | {read.name: target, written.name: source})
        return None

    # Statements

    def launch(self, call: Call, time: str | None = None) -> list[str]:
        dice, (kernel, views) = self.dice, call
        dim, before, after = kernel.grid.dim, [], []
        for parameter in kernel.arrays:
            view = views[parameter.name]
            if parameter.role == "count" and dice.chance(0.85):
                before.append(f"{view}.fill({40 if parameter.kind == 'min' else 0})")
            elif parameter.role == "cas":
                before.append(f"{view}.fill(0.25)")
            if parameter.role in ("store", "exch", "cas"):
                after += [f"follow({leaf})" for leaf in view.leaves()]
        values = {"n": dim[0], "m": dim[-1], "w": WIDTH, "t": time or dice.randrange(kernel.grid.steps)}
        values |= {"c": dice.constant(), "seen": f"witness({kernel.grid.threads})", **views}
        arguments = [values[name] for name in [*(each.name for each in kernel.arrays), *kernel.others]]
        self.outputs += [view.base for view in call.written()]
        return [
            *before,
            f"{kernel.name}[{', '.join(map(str, dim))}]({', '.join(map(str, arguments))})",
            *after,
        ]

    def _repeat(self, call: Call) -> list[str]:
        dice = self.dice
        if call.kernel.is_long:
            return self.launch(call)
        body, traded = self.launch(call, "t"), self._traded(call)
        if traded and dice.chance(0.7):
            body += self.launch(traded, "t")
        elif dice.chance(0.4) and not (other := dice.choice(self.calls)).kernel.is_long:
            body += self.launch(other, "t")
        if dice.chance(0.35):
            body += self.write()
        return [f"for t in range({call.kernel.grid.steps}):", *indented(body)]

    def _through_temporary(self, call: Call) -> list[str]:
        """Pass an array that is made for this launch, and dropped once its values are copied out."""
        dice, pool = self.dice, self.pool
        parameter = dice.choice(call.kernel.arrays)
        usual = call.views[parameter.name]
        if usual.base in pool.constants or usual.element == "int":
            return self.launch(call)
        temporary = pool.declare(usual.element, usual.shape, "tmp")
        del pool.arrays[temporary.base]
        zeros = parameter.role != "read" and dice.chance(0.5)
        lines = [pool.zeros(temporary) if zeros else f"{temporary} = {usual}.copy()"]
        lines += self.launch(Call(call.kernel, call.views | {parameter.name: temporary}))
        if parameter.role != "read":
            self.outputs.append(usual.base)
            lines.append(f"{usual}.assign({temporary})")
        return [*lines, f"del {temporary}"]

    def _some_view(self, array: View) -> View:
        dice = self.dice
        part = dice.choice(list(array.parts())) if dice.chance(0.5) else array
        if not part.shape or part.element == "order" or dice.chance(0.35):
            return part
        size = math.prod(part.shape)
        shape = dice.one((), (dice.randint(1, min(size, 40)),), (dice.randint(1, size),), part.shape[1:])
        return self.pool.carve(part, shape)

    def write(self) -> list[str]:
        dice, pool = self.dice, self.pool
        array = dice.choice(list(pool.arrays.values()))
        if array.base in pool.constants:
            return [f"{array}[:] = {pool.data(array)}"]
        target = self._some_view(array)
        sources = [
            each for each in pool.views(target.element, target.shape, True) if str(each) != str(target)
        ]
        if sources and target.element != "order" and dice.chance(0.5):
            self.outputs.append(target.base)
            return [f"{target}.assign({sources[0]})"]
        leaf = dice.choice(target.leaves())
        if leaf.element != "order" and dice.chance(0.4):
            return [f"{leaf}.fill({dice.randint(0, 9) if leaf.element == 'int' else dice.constant()})"]
        data = pool.data(leaf)
        return [f"{leaf} = {data}" if str(leaf).endswith("]") else f"{leaf}.assign({data})"]

    def _copy(self) -> list[str]:
        """Make an array that stays, or replace one by its copy."""
        dice, pool = self.dice, self.pool
        array = dice.choice(self._floats())
        if array.base not in pool.parameters | self._watched and dice.chance(0.4):
            return [f"{array} = {array}.copy()"]
        source = self._some_view(array)
        copy = pool.declare(source.element, source.shape)
        self.outputs.append(copy.base)
        return [f"{copy} = {source}.copy()"]

    def _watch(self) -> list[str]:
        free = [each for each in self._floats() if each.base not in self.pool.parameters | self._watched]
        if not free:
            return []
        array = self.dice.choice(free)
        self._watched.add(array.base)
        return [f"tape.watch({array}{'[1:]' * (array.shape > (1,) and self.dice.chance(0.25))})"]

    def _floats(self) -> list[View]:
        arrays = [each for each in self.pool.arrays.values() if each.base not in self.pool.constants]
        return [each for each in arrays if each.element not in ("int", "order")]

    # The parts of a program

    def block(self) -> list[str]:
        dice, lines = self.dice, []
        short = [call for call in self.calls if not call.kernel.is_long]
        extra = dice.choices(short, k=dice.one(0, 0, 1, 2) + 2 * self.checkpoint) if short else []
        for call in dice.sample(self.calls, len(self.calls)) + extra:
            if dice.chance(0.04):
                call = self._bind(call.kernel)
            ways = {self.launch: 3, self._repeat: 2 + 3 * self.checkpoint, self._through_temporary: 1}
            if dice.chance(0.1):
                lines += self.write()
            lines += dice.weighted(ways)(call)
            for _ in range(dice.one(0, 1, 1, 2)):
                lines += dice.weighted({self.write: 5, self._copy: 1.5, self._watch: 1.5})()
        return lines

    def _outputs(self) -> list[View]:
        return [each for each in self._floats() if each.base in self.outputs] or self._floats()

    def _scalars(self, array: View) -> View:
        """A field or a component that is a float. An array of large vectors or matrices stands for itself."""
        return self.dice.choice([part for part in array.parts() if part.element == "float"] or [array])

    def _with_data(self, views: list[View]) -> dict[str, str]:
        return {str(leaf): self.pool.data(leaf) for view in views for leaf in view.leaves()}

    def seeds(self) -> dict[str, str]:
        dice, outputs = self.dice, self._outputs()
        if dice.chance(0.1) and (part := self._scalars(dice.choice(outputs))).element == "float":
            return {str(self.pool.carve(part, ())): "1.0"}
        chosen = dice.weighted({"all": 2, "outputs": 5, "one": 2})
        views = {"all": self._floats(), "outputs": outputs, "one": [self._some_view(dice.choice(outputs))]}
        return self._with_data(views[chosen])

    def direction(self) -> dict[str, str]:
        return self._with_data([each for each in self._floats() if each.base in self.pool.parameters])

    def loss(self) -> list[str]:
        lines = ["loss = kg.zeros((), real)"]
        for part in map(self._scalars, self._outputs()):
            size = math.prod(part.shape)
            kernel, most = ("weigh", 200) if part.element == "float" else ("weigh_tensors", 20)
            lines.append(f"{kernel}[{min(size, most)}]({part.reshape((size,))}, loss)")
        return lines

    def interlude(self) -> list[str]:
        """What happens between the end of the block and `backward`."""
        dice, lines = self.dice, []
        for _ in range(dice.one(0, 0, 1, 2, 3)):
            call = dice.choice(self.calls)
            lines += self.launch(call) if not call.kernel.is_long and dice.chance(0.12) else self.write()
        return lines
