"""The rules of the intrinsics that `language/library/markers.py` declares."""

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import integer_attr, string_attr
from kerngrad.frontend.intrinsics import rule
from kerngrad.frontend.operands import floats_in, is_strong, map_floats, with_floats
from kerngrad.frontend.promotion import cast, whole
from kerngrad.frontend.scope import Scope
from kerngrad.frontend.sequences import make_range
from kerngrad.frontend.terms import Scalar, Tensor, Term, known
from kerngrad.language import types
from kerngrad.language.library import markers


@rule(markers.singular)
def _singular(
    s: Scope, value: Term, condition: Term, order: int, problem: str, way_out: str, sources: Term = ()
) -> Term:
    if known(condition) == 0:
        return value
    rest = [cast(s.b, condition, types.bool_).value, *(x.value for x in floats_in(sources) if is_strong(x))]
    attributes = {"order": integer_attr(order), "message": string_attr(f"{problem}\n{way_out}")}

    def mark(x: Term) -> Term:
        if not is_strong(x):
            return x
        return Scalar(x.dtype, s.b.make(k.SingularOp, [x.value, *rest], [x.value.type], attributes)[0])

    return map_floats(value, mark)


@rule(markers.unlikely)
def _unlikely(s: Scope, condition: Term) -> Term:
    if known(condition) is not None:
        return condition
    return Scalar(types.bool_, s.b.op(k.UnlikelyOp, cast(s.b, condition, types.bool_).value))


@rule(markers.factors)
def _factors(s: Scope, matrix: Term, *values_and_vectors: Term) -> Term:
    size = {"size": integer_attr(matrix.dtype.shape[0])}
    if matrix.is_large:
        operands = [whole(s.b, x) for x in (matrix, *values_and_vectors)]
        results = s.b.make(k.FactorsOp, operands, [value.type for value in operands[1:]], size)
        return tuple(Tensor(x.dtype, value=y) for x, y in zip(values_and_vectors, results, strict=True))
    given = [x.value for x in floats_in(values_and_vectors)]
    results = s.b.make(k.FactorsOp, [*(x.value for x in matrix.items), *given], [x.type for x in given], size)
    return with_floats(values_and_vectors, results)


@rule(markers.span)
def _span(s: Scope, x: Tensor, *bounds: Term) -> Term:
    indices = make_range(s, *bounds)
    return indices if x.is_large else tuple(indices)


@rule(markers.locate)
def _locate(s: Scope, v: Tensor, kind: str) -> Term:
    return Scalar(types.i32, t.locate(s.b, whole(s.b, v), kind)[0])
