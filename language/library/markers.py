"""The intrinsics that only the library calls. Most are annotations, which do nothing on the host."""

from typing import Any

from kerngrad.language.intrinsics import intrinsic


@intrinsic
def singular(value: Any, condition: Any, order: int, problem: str, way_out: str, sources: Any = ()) -> Any:
    """`value`, whose derivative of this order is refused where `condition` holds. See `kernel.singular`."""
    return value


@intrinsic
def unlikely(condition: Any) -> Any:
    """`condition`, which seldom holds. See `kernel.unlikely`."""
    return condition


@intrinsic
def factors(matrix: Any, *values_and_vectors: Any) -> Any:
    """The values and the vectors of a matrix, with derivatives that follow from it. See `kernel.factors`."""
    return values_and_vectors


@intrinsic
def span(x: Any, *bounds: Any) -> Any:
    """`range(*bounds)`, for a loop over x. It is unrolled unless x is large."""
    return range(*bounds)


@intrinsic
def locate(v: Any, kind: str) -> Any:
    """The index of the first component of a vector that is its "min" or its "max". See `tensor.locate`."""
    return {"min": min, "max": max}[kind](range(len(v)), key=v.__getitem__)
