"""What a script finds as `kg` when the oracle runs it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

from numpy.typing import NDArray

from programs.elements import of_shape, shape_of
from programs.oracle import draws, kernels, modes, reals, tensors
from programs.oracle.arrays import METHODS, Array, allocate, components, from_numpy, local, local_array
from programs.oracle.races import Contest, Launch
from programs.oracle.reals import Real


class Type:
    """A vector, matrix or struct type."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, *parts: Any) -> Array:
        if len(parts) == 1:
            return local(self.name, components(parts[0], math.prod(shape_of(self.name))))
        groups = (components(part, part.cells.size) if isinstance(part, Array) else [part] for part in parts)
        return local(self.name, [value for group in groups for value in group])

    def astype(self, scalar: Any) -> Type:
        return self


def struct(definition: type) -> Type:
    made, methods = Type(definition.__name__), vars(definition).items()
    # A method's object is not copied, which `kernels.func` would do.
    METHODS[made.name] = {
        name: kernels.method(f.__wrapped__) for name, f in methods if hasattr(f, "__wrapped__")
    }
    vars(made).update(METHODS[made.name])
    return made


def _element(dtype: Any) -> str:
    """In a kernel, `float` has been rewritten to `real`."""
    return dtype.name if isinstance(dtype, Type) else "float" if dtype is reals.real else dtype.__name__


class _ArrayAnnotation:
    def __class_getitem__(cls, dtype: Any) -> str:
        return _element(dtype)


def stand_in(names: Mapping[str, Any]) -> SimpleNamespace:
    """The `kg` for a script whose globals are `names`."""

    def zeros(shape: Any, dtype: Any, requires_grad: bool = False) -> Array:
        if Launch.running:
            return local_array(shape, 0, _element(dtype))
        return allocate(shape, _element(dtype), requires_grad)

    def full(shape: Any, value: Any) -> Array:
        return local_array(shape, value, value.element if isinstance(value, Array) else "float")

    def array(data: NDArray[Any], dtype: Any, requires_grad: bool = False) -> Array:
        return from_numpy(data, _element(dtype), requires_grad)

    return SimpleNamespace(
        f32=float,
        f64=float,
        vec3=Type("vec3"),
        vector=lambda length, scalar=None: Type(of_shape(length)),
        matrix=lambda shape, scalar=None: Type(of_shape(*shape)),
        struct=struct,
        Array=_ArrayAnnotation,
        zeros=zeros,
        full=full,
        array=array,
        Tape=partial(modes.Tape, names),
        FwdMode=partial(modes.FwdMode, names),
        hvp=modes.hvp,
        kernel=lambda function=None, **options: kernels.Kernel(function) if function else kernels.Kernel,
        func=kernels.func,
        tid=kernels.tid,
        seed=reals.computation.seed,
        random=partial(kernels.draw, draws.uniform),
        randn=partial(kernels.draw, draws.normal),
        **tensors.BUILTINS,
        where=lambda condition, first, second: first if condition else second,
        **{f"atomic_{kind}": partial(kernels.atomic, kind) for kind in ("add", "min", "max", "exch", "cas")},
    )


def follow(observed: Iterator[NDArray[Any]] | None, array: Array) -> None:
    seen = [None] * array.cells.size if observed is None else next(observed).ravel().tolist()
    for cell, value in zip(array.flat, seen, strict=True):
        if type(cell.value) is Contest:
            cell.value = cell.value.winner(value)


def replayed(changes: Mapping[Array, Any]) -> Iterator[None]:
    yield
    for array, values in changes.items():
        array.assign(values)
    yield


def witness(observed: Iterator[NDArray[Any]] | None, threads: int) -> Array:
    zeros = allocate((threads, 32), "int")
    result = kernels.Witness(zeros.cells, "int", zeros.storage)
    vars(result)["rows"] = None if observed is None else next(observed).tolist()
    return result


def inner(pairs: Mapping[Array, Any]) -> Real:
    terms = [(cell.read(), weight) for cell, weight in modes.weighted(pairs.items())]
    return Real(
        math.fsum(x.value * w for x, w in terms), sum(x.error + 1e-15 * abs(x.value) for x, _ in terms)
    )
