"""The rules of `kg.zeros` and its kin in a kernel, which make an array of the thread's own.

Each call in the source is one `tensor.alloc` at the top of the kernel, and is filled anew whenever it runs.
"""

from collections.abc import Sequence
from math import prod
from typing import cast

from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value, integer_attr, string_attr
from kerngrad.dialects.types import array_type
from kerngrad.frontend import arrays
from kerngrad.frontend.emitter import Emitter, ir_type
from kerngrad.frontend.expressions import named_type
from kerngrad.frontend.intrinsics import rule
from kerngrad.frontend.names import assigned_names
from kerngrad.frontend.places import items_of
from kerngrad.frontend.promotion import concrete_type, convert, emit
from kerngrad.frontend.scope import Scope
from kerngrad.frontend.terms import FIRST_LOCAL, ArrayRef, Scalar, Term, describe, is_number, known, type_of
from kerngrad.language import intrinsics as kg
from kerngrad.language import types
from kerngrad.language.types import DType, StructType

MAX_SCALARS = 1 << 16


@rule(kg.local_zeros)
def _zeros(s: Scope, shape: Term, dtype: Term = None) -> Term:
    return _filled(s, shape, None, _element_type(s, dtype, s.b.float))


@rule(kg.local_ones)
def _ones(s: Scope, shape: Term, dtype: Term = None) -> Term:
    return _filled(s, shape, 1, _element_type(s, dtype, s.b.float))


@rule(kg.local_full)
def _full(s: Scope, shape: Term, value: Term, dtype: Term = None) -> Term:
    value = arrays.loaded(s.b, value)
    if not isinstance(own := concrete_type(s.b, type_of(value)), DType):
        raise s.b.error(
            f"an array cannot be filled with {describe(value)}", "Give a number, a vector or a struct."
        )
    return _filled(s, shape, value, _element_type(s, dtype, own))


def _element_type(s: Scope, term: Term, default: DType) -> DType:
    dtype = default if term is None else named_type(s, term)
    if dtype is None or (isinstance(dtype, StructType) and dtype.bundle):
        raise s.b.error(
            f"the elements of an array cannot be {describe(term)}",
            "Name a type of numbers, vectors, matrices or structs, as in kg.zeros(8, float).",
        )
    return dtype


def _extents(s: Scope, shape: Term, dtype: DType) -> tuple[int, ...]:
    extents = [known(x) for x in ((shape,) if is_number(shape) else items_of(s, shape))]
    if not all(type(n) is int for n in extents):
        raise s.b.error(
            "the shape of an array that a kernel makes must be integers that are known at compile time",
            "Use a literal or a global. For an argument, write kg.static(n), which compiles each value anew.",
        )
    found = tuple(int(n or 0) for n in extents)
    if min(found, default=1) < 1 or prod(found) * dtype.size > MAX_SCALARS:
        raise s.b.error(
            f"a local array has from 1 to {MAX_SCALARS} scalars, not the shape {found} of {dtype}",
            "For more, make an array on the host with a row for each thread.",
        )
    return found


def _filled(s: Scope, shape: Term, value: Term, dtype: DType) -> ArrayRef:
    """A new local array in which every element is `value`, or zero if that is None."""
    b, extents, statement = s.b, _extents(s, shape, dtype), s.statement[0]
    targets = list(assigned_names([statement])) if statement else []
    name = targets[0] if len(targets) == 1 else "a local array"
    leaves = tuple(_allocate(b, name, extents, leaf) for leaf in dtype.leaves)
    array = ArrayRef(name, leaves, dtype, dtype)
    for leaf, made in zip(dtype.leaves, leaves, strict=True):
        number = convert(b, value, leaf.scalar, "the value") if is_number(value) else 0
        b.make(t.FillOp, [made, emit(b, number, leaf.scalar)])
    if value is not None and not is_number(value):

        def store(indices: Sequence[Value], nothing: Sequence[Value]) -> Sequence[Value]:
            arrays.store(b, arrays.index(b, array, [Scalar(types.i32, n) for n in indices]), value)
            return nothing

        t.loop_nest(b, extents, (), store)
    return array


def _allocate(b: Emitter, name: str, extents: tuple[int, ...], leaf: types.Leaf) -> Value:
    shape = (*[None] * len(extents), *leaf.shape)
    b.local_arrays += 1
    number = FIRST_LOCAL + b.local_arrays
    op = t.AllocOp.create(
        result_types=[array_type(ir_type(leaf.scalar), shape, (None,) * len(shape), local=True)],
        attributes={
            "name": string_attr(name),
            "number": integer_attr(number),
            "extents": t.IntegersAttr((extents,)),
        },
        location=b.location,
    )
    b.constant(0, ir_type(types.i32))  # A rollback stops at a constant.
    b.entry.insert_op_before(op, cast(Op, b.entry.first_op))
    return op.output
