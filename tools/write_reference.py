"""Writes docs/reference.md from the package's signatures and docstrings.

    python tools/write_reference.py

A test compares the two, so the page also pins the public names: a change to it is a change to the API.
"""

import inspect
from pathlib import Path

import kerngrad as kg
from kerngrad.jit.kernel import Kernel
from kerngrad.language.function import Function
from kerngrad.language.types import DType
from kerngrad.runtime.profiling import Profile

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"

INTRODUCTION = """# API reference

These are all of kerngrad's public names, with `import kerngrad as kg`. They and the flags of `kopt` keep
working in later releases, and anything else may change. `help()` says more about each.
`tools/write_reference.py` writes this page.
"""

SECTIONS = {
    "Kernels": "kernel func struct static tid grad seed vector matrix",
    "Arrays": "Array array asarray from_dlpack empty zeros ones full empty_like zeros_like ones_like"
    " full_like arange linspace map gather scatter scatter_add",
    "Devices": "devices get_device set_device synchronize get_num_threads set_num_threads"
    " is_deterministic set_deterministic",
    "Derivatives": "Tape FwdMode jacobian jacobian_fd jacobian_plot gradcheck hvp CustomOp",
    "Gradient controls": "enable_grad disable_grad suspend_grad resume_grad grad_enabled grad_suspended"
    " no_grad get_grad get_dual set_grad accum_grad zero_grad",
    "Sparse grids and neighbours": "SparseGrid deactivate_all is_active HashGrid",
    "Training and profiling": "torch_op jax_op optim.SGD optim.Adam profile",
    "Errors": "Error CompileError GradientError KernelError BoundsError DeviceError",
}

MEMBERS = {
    "kernel": (Kernel, "kernel", "lower explain"),
    "func": (Function, "f", "defjvp defvjp"),
    "Array": (
        kg.Array,
        "a",
        "device ndim size requires_grad grad dual fill assign copy to astype reshape numpy item",
    ),
    "Tape": (kg.Tape, "tape", "backward watch zero nbytes summary"),
    "CustomOp": (kg.CustomOp, "op", "eval vjp jvp apply"),
    "SparseGrid": (kg.SparseGrid, "grid", "block active_blocks nbytes to_dense deactivate_all"),
    "HashGrid": (kg.HashGrid, "cells", "build query order cell_size"),
    "optim.Adam": (kg.optim.Adam, "optimizer", "step zero_grad"),
    "profile": (Profile, "timings", "times table save_trace"),
}


def row(name, value):
    if callable(value) and value is not kg.Array and not name.endswith("Error"):
        signature = inspect.signature(value)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
        name += str(signature.replace(parameters=bare, return_annotation=signature.empty))
    summary = " ".join(inspect.getdoc(value).split("\n\n")[0].split())
    return f"| `{name.replace(repr(float), 'float')}` | {summary.replace('|', chr(92) + '|')} |"


def rows(names):
    for name in names:
        yield row(f"kg.{name}", getattr(kg.optim if "." in name else kg, name.rpartition(".")[2]))
        owner, prefix, members = MEMBERS.get(name, (None, "", ""))
        yield from (row(f"{prefix}.{member}", getattr(owner, member)) for member in members.split())


def text():
    sections = {title: names.split() for title, names in SECTIONS.items()}
    rest = [name for name in kg.__all__ if name != "optim" and not any(name in s for s in sections.values())]
    types = [name for name in rest if isinstance(getattr(kg, name), DType)]
    sections["Built-ins"] = [name for name in rest if name not in types]
    parts = [INTRODUCTION, "## Types\n", " ".join(f"`kg.{name}`" for name in types) + "\n"]
    for title, names in sections.items():
        parts += [f"## {title}\n", "| | |\n|---|---|", *rows(names), ""]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
