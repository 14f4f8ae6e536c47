"""The names of element types: "float", "int", "Particle", and those like "vec3" and "mat17x3"."""

import functools
import re


@functools.cache
def shape_of(element: str) -> tuple[int, ...]:
    """The shape of an element's scalars."""
    return (4,) if element == "Particle" else tuple(map(int, re.findall(r"\d+", element)))


def of_shape(*shape: int) -> str:
    """The float, vector or matrix of this shape."""
    return ("float", "vec", "mat")[len(shape)] + "x".join(map(str, shape))


def is_tensor(element: str) -> bool:
    return element.startswith(("vec", "mat"))


def spelled(element: str, scalar: str = "") -> str:
    """The type as a kernel writes it, or with the name of a scalar type, as the host does."""
    shape, rest = shape_of(element), f", {scalar}" * bool(scalar)
    if not is_tensor(element):
        return element
    if element == "vec3" and not scalar:
        return "kg.vec3"
    return f"kg.vector({shape[0]}{rest})" if len(shape) == 1 else f"kg.matrix({shape}{rest})"
