"""Annotations by which the library tells the compiler about its results. On the host they do nothing."""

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
