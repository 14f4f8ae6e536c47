"""`@` between arrays of numbers."""

from kerngrad.arrays.array import Array, allocate
from kerngrad.arrays.indexing import check_extents
from kerngrad.language.types import DType
from kerngrad.ops import fusion
from kerngrad.ops.broadcasting import broadcast
from kerngrad.ops.launching import Along, Node, operation
from kerngrad.protocol.expressions import Operator, Write

_ADD = operation("matmul", Write("+"), ("total", "term"))
_MULTIPLY = operation("matmul", Operator("*"), ("left", "right"))


def matrix_product(left: Array, right: Array, dtype: DType) -> Array:
    """`left @ right` for arrays of numbers, as NumPy has it."""
    rows, columns = left.shape[-2:-1], right.shape[-1:] if len(right.shape) > 1 else ()
    if not left.shape or not right.shape or left.shape[-1] != right.shape[-1 - len(columns)]:
        raise ValueError(f"the shapes do not match for `@`: {left.shape} and {right.shape}")
    batch = broadcast((left.shape[:-2], right.shape[:-2]))
    check_extents(batch + rows + columns)
    total = allocate(batch + rows + columns, dtype, left.views[0].buffer.device, zero=True)
    # With the columns last, `right` and `total` are both read along their rows.
    shape = (*batch, *rows, left.shape[-1], *columns)
    inner = len(batch) + len(rows)
    batches = range(len(batch) - len(right.shape[:-2]), len(batch))
    term = Node(
        _MULTIPLY,
        Along(left, range(inner + 1 - len(left.shape), inner + 1)),
        Along(right, [*batches, *range(inner, len(shape))]),
    )
    fusion.launch(
        "matmul", [Node(_ADD, Along(total, [n for n in range(len(shape)) if n != inner]), term)], shape
    )
    return total
