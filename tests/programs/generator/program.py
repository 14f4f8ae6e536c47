"""A program's parts, and the script that they make for each way of differentiating it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from programs.generator.statements import indented
from programs.script import Script


def _dictionary(pairs: dict[str, str], attribute: str = "") -> str:
    return "{" + ", ".join(f"{array}{attribute}: {data}" for array, data in pairs.items()) + "}"


def backward(seeds: dict[str, str], after: Sequence[str] = (), options: str = "") -> str:
    """A loss that the lines `after` the block may update is given as a seed, or it would be refused."""
    first = next(iter(seeds), "")
    may_update = any(re.split(r"\W", first)[0] in re.split(r"\W", line) for line in after)
    is_loss = [*seeds.values()] == ["1.0"] and not may_update
    return f"tape.backward({first if is_loss else f'grads={_dictionary(seeds)}'}{options})"


class Program(NamedTuple):
    """
    Attributes:
        parameters: makes the arrays to differentiate by, and `others` the rest.
        block: the launches and writes that are differentiated.
        after: what happens between the end of a tape's block and its last `backward`.
        rounds: how many tapes record the block, one after another.
        seeds: a cotangent for some outputs, and `direction` a tangent for each parameter.
        loss: sums up the outputs.
    """

    bits: int
    kernels: list[str]
    parameters: list[str]
    others: list[str]
    block: list[str]
    checkpoint: bool
    after: list[str]
    rounds: int
    seeds: dict[str, str]
    direction: dict[str, str]
    loss: list[str]

    def reverse(self) -> Script:
        lines = [*self._taped(), *self.after, backward(self.seeds, self.after)]
        if self.rounds > 1:
            lines = [f"for _ in range({self.rounds}):", *indented(lines)]
        return self._script([*self.parameters, *self.others, *lines], self.bits)

    def graph(self) -> Script:
        """A tape with its `backward`, which is replayed once the parameters have other values."""
        lines = [*self._taped(), *self.after, backward(self.seeds, self.after)]
        # A graph refuses NumPy's own writes, which are those to the arrays whose names start with h.
        lines = [re.sub(r"^(\s*)h\d+\[:\] = .*", r"\1pass", line, flags=re.MULTILINE) for line in lines]
        # Nor does a replay bind a name to another array.
        lines = [re.sub(r"(\w+) = \1\.copy\(\)", r"\1.assign(\1.copy())", line) for line in lines]
        lines = [f"for _ in replayed({_dictionary(self.direction)}):", *indented(lines)]
        return self._script([*self.parameters, *self.others, *lines], self.bits)

    def forward(self) -> Script:
        """Every dual, and the dot-product identity: `gap` is 0 if collisions go the same way twice."""
        setup, (arrays, data) = self.parameters + self.others, self._direction()
        lines = [*setup, *self._taped(), backward(self.seeds)]
        lines += [f"pulled = inner({_dictionary(self.direction, '.grad')})"]
        lines += [*setup, f"with kg.FwdMode(param={arrays}, seed={data}):", *indented(self._unwatched())]
        lines += [f"gap = inner({_dictionary(self.seeds, '.dual')}) - pulled"]
        return self._script(lines, self.bits)

    def hvp(self) -> Script:
        """Always in f64, for the oracle's bounds on rounding stop at first derivatives."""
        return self._second_order("kg.hvp(energy, {}, {})")

    def nested(self) -> Script:
        """The products of `hvp`, from an outer block around an inner tape's `gradient`."""
        outer = ["tape", "checkpoint", "tape", "forward"][len("".join(self.block)) % 4]
        return self._second_order(f"nested_hvp(energy, {{}}, {{}}, {outer!r}, {self.checkpoint})")

    def _second_order(self, call: str) -> Script:
        body = [*self.others, *self._unwatched(), *self.loss, "return loss"]
        lines = ["def energy(*inputs):", *indented(body), f"products = {call.format(*self._direction())}"]
        return self._script([*self.parameters, *lines], 64)

    def deterministic(self) -> Script:
        """One of the scripts above, in deterministic mode."""
        modes = self.reverse, self.forward, self.reverse, self.hvp
        return modes[len("".join(self.kernels)) % len(modes)]()._replace(deterministic=True)

    def _taped(self) -> list[str]:
        return [f"with kg.Tape({'checkpoint=True' * self.checkpoint}) as tape:", *indented(self.block)]

    def _unwatched(self) -> list[str]:
        return [line for line in self.block if not line.startswith("tape.watch")]

    def _direction(self) -> tuple[str, str]:
        return f"[{', '.join(self.direction)}]", f"[{', '.join(self.direction.values())}]"

    def _script(self, lines: list[str], bits: int) -> Script:
        return Script("\n".join(self.kernels + lines), bits)


MODES = {
    "reverse": Program.reverse,
    "forward": Program.forward,
    "hvp": Program.hvp,
    "graph": Program.graph,
    "nested": Program.nested,
    "deterministic": Program.deterministic,
}
