"""A large program, and the script that runs it with kerngrad."""

import textwrap
from dataclasses import dataclass, field
from typing import Any, NamedTuple

MODES = "reverse", "forward", "graph", "deterministic"


class Array(NamedTuple):
    """An array of floats, or of vec3 if `width` is 3."""

    shape: tuple[int, ...]
    width: int = 1
    layout: str = "C"
    active: bool = True

    @property
    def numpy_shape(self) -> tuple[int, ...]:
        return self.shape + (3,) * (self.width == 3)


class Launch(NamedTuple):
    dim: tuple[int, ...]
    arguments: dict[str, str | int]
    """For each parameter, an integer or the name of an array or a table."""
    body: list[str]


@dataclass
class Program:
    seed: int
    bits: int
    launches: list[Launch] = field(default_factory=list)
    inputs: dict[str, Array] = field(default_factory=dict)
    outputs: dict[str, Array] = field(default_factory=dict)
    initial: dict[str, str] = field(default_factory=dict)
    """The input that an output starts as a copy of. The others start as zeros."""
    tables: dict[str, str] = field(default_factory=dict)
    """Arrays of integers, as NumPy expressions."""
    edits: list[str] = field(default_factory=list)
    """Statements that change the random data."""

    def data_text(self) -> str:
        """NumPy code that makes the `values`, `tangents`, `cotangents` and `tables`."""

        def drawn(arrays: dict[str, Array]) -> str:
            return ", ".join(f"{name}=draw{(*array.numpy_shape,)}" for name, array in arrays.items())

        active = {name: array for name, array in self.inputs.items() if array.active}
        lines = [
            f"import numpy as np\n\nrng = np.random.default_rng({self.seed})",
            "draw = lambda *shape: 2 * rng.random(shape, np.float32).astype(np.float64) - 1",
            f"values = dict({drawn(self.inputs)})",
            f"tangents = dict({drawn(active)})",
            f"cotangents = dict({drawn(self.outputs)})",
            f"tables = dict({', '.join(f'{name}={text}' for name, text in self.tables.items())})",
        ]
        return "\n".join(lines + self.edits) + "\n"

    def data(self) -> dict[str, Any]:
        exec(self.data_text(), names := {})
        return names

    def script(self, mode: str) -> str:
        """A file that needs only kerngrad and NumPy, and whose `run()` returns each result by its name."""
        kernels = [
            f"@kg.kernel\ndef kernel{n}({', '.join(launch.arguments)}):\n"
            + textwrap.indent("\n".join(launch.body), "    ")
            for n, launch in enumerate(self.launches)
        ]
        lines = [f"{name} = kg.array(tables[{name!r}].astype(np.int32))" for name in self.tables]
        for name, array in (self.inputs | self.outputs).items():
            element = f"kg.vector(3, kg.f{self.bits})" if array.width == 3 else f"kg.f{self.bits}"
            lines.append(f"{name} = laid_out({array.shape}, {element}, {array.layout!r})")
        lines.append(f"inputs = dict({', '.join(f'{name}={name}' for name in self.inputs)})")
        lines.append(f"outputs = dict({', '.join(f'{name}={name}' for name in self.outputs)})")
        lines.append("\ndef launches():")
        for name in self.outputs:
            start = f"assign({self.initial[name]})" if name in self.initial else "fill(0.0)"
            lines.append(f"    {name}.{start}")
        for n, launch in enumerate(self.launches):
            lines.append(f"    kernel{n}[{launch.dim}]({', '.join(map(str, launch.arguments.values()))})")
        run = "def run():\n" + textwrap.indent("\n".join(lines) + "\n" + _RUNS[mode], "    ")
        return "\n\n".join([self.data_text() + _LAID_OUT, *kernels, run])


_LAID_OUT = """
import kerngrad as kg


def laid_out(shape, element, layout):
    if layout == "F":
        data, axes = kg.zeros(shape[::-1], element).numpy(), list(range(len(shape)))
        return kg.asarray(np.moveaxis(data, axes, axes[::-1]), element)
    if layout == "strided":
        return kg.zeros((*shape[:-1], 2 * shape[-1]), element)[..., ::2]
    return kg.zeros(shape, element)[::-1] if layout == "reversed" else kg.zeros(shape, element)
"""
_ASSIGN = """
for name, array in inputs.items():
    array.assign(values[name])
"""
_ACTIVATE = """for name in tangents:
    inputs[name].requires_grad = True
"""
_TAPE = """with kg.Tape() as tape:
    launches()
tape.backward(grads={outputs[name]: cotangents[name] for name in outputs})
"""
_RESULTS = "results = {name: np.array(array.numpy()) for name, array in outputs.items()}\n"
_GRADIENTS = 'return results | {f"{name}.grad": np.array(inputs[name].grad.numpy()) for name in tangents}\n'
_RUNS = {
    "reverse": _ASSIGN + _ACTIVATE + _TAPE + _RESULTS + _GRADIENTS,
    "forward": _ASSIGN
    + "with kg.FwdMode(param=[inputs[name] for name in tangents], seed=list(tangents.values())):\n"
    + "    launches()\n"
    + _RESULTS
    + 'return results | {f"{name}.dual": np.array(outputs[name].dual.numpy()) for name in outputs}\n',
    "graph": "\nfor array in inputs.values():\n    array.fill(0.5)\n"
    + _ACTIVATE
    + "with kg.Graph() as graph:\n    kg.zero_grad(*(inputs[name] for name in tangents))\n"
    + textwrap.indent(_TAPE, "    ")
    + _ASSIGN
    + "graph.replay()\n"
    + _RESULTS
    + _GRADIENTS,
}
_RUNS["deterministic"] = _RUNS["reverse"]
