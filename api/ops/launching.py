"""Makes a kernel of the code for one element, and launches it over whole arrays.

In the code, `{name}` stands for an operand's element, and `i0`, `i1`... are the indices along the axes of
the expression. For a matrix `a` and a row `b`:

                              def add(a, b):
    {a} += {b}       ->           i0, i1 = tid()
                                  a[i0, i1] += b[i1]
"""

import functools
import itertools
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kerngrad.arrays.array import Array, allocate
from kerngrad.arrays.indexing import Shape
from kerngrad.jit.kernel import MAX_RANK, Kernel, kernel
from kerngrad.language import intrinsics, types
from kerngrad.language.captures import structs_in
from kerngrad.language.errors import CompileError, DeviceError, Error
from kerngrad.language.function import LibraryFunction
from kerngrad.language.types import DType, StructType
from kerngrad.ops.broadcasting import Arrangement, Axes, OperandLayout, Strides, arrange, grid
from kerngrad.runtime import recorders
from kerngrad.runtime.callsites import GENERATED, CallSite
from kerngrad.runtime.cpu.device import CPU
from kerngrad.runtime.geometry import dense_strides
from kerngrad.runtime.memory import Device, View


class Along:
    """An operand whose axes run along the given ones of the expression, rather than along its last."""

    __slots__ = ("array", "axes")

    def __init__(self, array: Array, axes: Iterable[int]) -> None:
        self.array = array
        self.axes = tuple(axes)


class Whole:
    """An operand that the code indexes for itself."""

    __slots__ = ("array",)

    def __init__(self, array: Array) -> None:
        self.array = array


class Results:
    """New arrays, whose element types only the compiler knows. Pass one as the last operand.

    The code stores to `results[0, type(value).key]`. To the compiler that is a read of a Python object, so
    each launch repeats it, in a later process too, with the key that was compiled in. The read allocates.
    """

    __slots__ = ("arrangement", "arrays", "device", "operands")

    arrangement: Arrangement

    def __init__(self, device: Device, operands: Sequence[Any]) -> None:
        self.device = device
        self.operands = operands
        self.arrays: dict[int, Array] = {}

    @staticmethod
    def code(expression: str, count: int | None) -> str:
        """The code that stores an expression's value, or each of a tuple of `count`, in `results`."""
        names = [f"value{n}" for n in range(count or 1)]
        lines = [f"{', '.join(names)}{',' * (count == 1)} = {expression}"]
        lines += [f"results[{n}, type({x}).key][{{indices}}] = {x}" for n, x in enumerate(names)]
        return "\n".join(lines)

    def __getitem__(self, request: tuple[int, str]) -> Array:
        position, key = request
        dtype = self._struct(key) if ":" in key else _named_type(key)
        shape, extents, _, _ = self.arrangement
        array = self.arrays[position] = allocate(shape, dtype, self.device, zero=False)
        if extents == shape:
            return array
        return Array(dtype, tuple([_dense_as(view, extents) for view in array.views]), array)

    def _struct(self, key: str) -> StructType:
        """The struct type with this key, among those that the operands have in either precision."""
        for known, scalar in itertools.product(structs_in(self.operands), (types.f32, types.f64)):
            if (found := known.astype(scalar)).key == key:
                return found
        raise TypeError(f"the result is a {key.partition('(')[0]}; say so in the function's annotation")


@functools.cache
def _named_type(key: str) -> DType:
    """The scalar, vector or matrix type with this key, which is the Python expression that makes it."""
    return types.as_dtype(eval(key, vars(types)))


def _dense_as(view: View, extents: Shape) -> View:
    shape = extents + view.shape[view.rank :]
    return View(view.buffer, 0, shape, dense_strides(shape, view.buffer.scalar.numpy.itemsize), view.rank)


def launch(
    name: str,
    code: str,
    operands: dict[str, Any],
    shape: Shape | None = None,
    fixed: int = 0,
    checked: bool = True,
) -> None:
    """Run `code` for each index of `shape`, by default that to which the operands broadcast.

    Code that uses an index by name must have its axis among the last `fixed`, since others may be merged.
    """
    layouts: list[OperandLayout | None] = []
    arguments = []
    for value in operands.values():
        kind, axes = type(value), None
        if kind is Along:
            value, axes = value.array, value.axes
        is_indexed = isinstance(value, Array)
        layouts.append((value.shape, tuple([v.strides for v in value.views]), axes) if is_indexed else None)
        arguments.append(value.array if kind is Whole else value)
    arrangement = arrange(tuple(layouts), shape, fixed)
    if type(arguments[-1]) is Results:
        arguments[-1].arrangement = arrangement
    for position, window in enumerate(arrangement.windows):
        if window:
            arguments[position] = _through(arguments[position], *window)
    dim = arrangement.extents
    rank, divided = len(dim), False
    if rank > MAX_RANK:
        if divided := any(extent != 1 for extent in dim[:-MAX_RANK]):
            arguments.append(tuple(map(np.int32, dim)))
        dim = grid(dim, MAX_RANK)
    run = _kernel(name, code, tuple(operands), arrangement.axes, rank, divided, checked)[dim]
    try:
        if recorders.thread.block is None and _on_the_cpu(arguments):
            run(*arguments)
        else:  # An error may come later, from the adjoint or from a GPU.
            with CallSite():
                run(*arguments)
    except CompileError as error:
        raise _explained(error, name) from None
    except Error as error:
        CallSite().relocate(error)
        raise


def _on_the_cpu(arguments: Sequence[Any]) -> bool:
    for value in arguments:
        if isinstance(value, Array):
            return value.views[0].buffer.device is CPU
    return False


def _through(array: Array, shape: Shape, strides: Strides) -> Array:
    """A view of an array with another shape and other strides."""
    views = [
        View(view.buffer, view.offset, shape + view.shape[view.rank :], leaf, len(shape))
        for view, leaf in zip(array.views, strides, strict=True)
    ]
    return Array(array.dtype, tuple(views), array)


@functools.cache
def _kernel(
    name: str,
    code: str,
    names: tuple[str, ...],
    axes: tuple[Axes | None, ...],
    rank: int,
    divided: bool,
    checked: bool,
) -> Kernel:
    """The kernel that runs `code` for one element, with each operand indexed by its `axes`."""
    elements = {x: x if own is None else f"{x}[{subscript(own)}]" for x, own in zip(names, axes, strict=True)}
    body = "\n".join([*_indices(rank, divided), code.format(**elements, indices=subscript(range(rank)))])
    text = f"def {name}({', '.join(names + ('extents',) * divided)}):\n{textwrap.indent(body, '    ')}\n"
    defined: dict[str, Any] = {}
    exec(compile(text, GENERATED, "exec"), {"tid": intrinsics.tid, "__name__": __name__}, defined)
    # As a part of the library, it looks up no global at each launch, and errors show none of its lines.
    function = LibraryFunction(defined[name])
    function.lines = text.splitlines(keepends=True)
    return kernel(function, bounds_check=checked)


def subscript(axes: Iterable[int]) -> str:
    """The code that indexes an array by the indices along some axes, such as `i0, i2`."""
    return ", ".join(f"i{axis}" for axis in axes) or "()"


def _indices(rank: int, divided: bool) -> list[str]:
    """The lines that set the indices. Surplus axes are all of extent 1, or `divided` out of the first."""
    first = max(rank - MAX_RANK, 0)
    lines = [f"{subscript(range(first, rank))} = tid()"] if rank else []
    for axis in reversed(range(first)):
        outer, inner = f"i{axis}", f"i{axis + 1}"
        lines.append(
            f"{outer}, {inner} = divmod({inner}, extents[{axis + 1}])" if divided else f"{outer} = 0"
        )
    return lines


def _explained(error: CompileError, name: str) -> BaseException:
    """The user's error for generated code that did not compile.

    That code fails only if it does not suit the types of the operands, or in a function of the user's.
    """
    message = error.message.removeprefix(f"in {name}(): ")
    if frames := [frame for frame in error.frames if frame.filename != GENERATED]:
        return CompileError(message, frames, error.hint)
    if isinstance(error.__cause__, MemoryError | DeviceError | TypeError):  # from `Results`
        return error.__cause__
    if message.startswith("type() takes"):
        return TypeError(
            "the function must return a number, a vector, a matrix or a struct, or a tuple of them that "
            "its `return` statement or its annotation shows"
        )
    # The frontend's advice is for kernels, where casts are calls and values are built by hand.
    hint = "Convert with astype." if error.hint.startswith(("Cast", "int(")) else error.hint
    return TypeError(message if hint.startswith(("Build", "Check", "Match")) else f"{message}. {hint}")


def additions(target: str, value: str, dtype: DType) -> str:
    """Code that adds `value` to `target`, which threads may share. Booleans add as in NumPy, by `or`."""
    lines = []
    for leaf in dtype.leaves:
        path = "".join(f".{name}" for name in leaf.path)
        if leaf.scalar.kind != "b":
            lines.append(f"{target}{path} += {value}{path}")
            continue
        for cell in np.ndindex(leaf.shape):
            part = path + "".join(f"[{k}]" for k in cell)
            lines.append(f"if {value}{part}: {target}{part} = True")
    return "\n".join(lines)
