"""`kg.grad`, `kg.jacfwd` and `kg.hessian`: the derivatives of a function, as functions."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, Literal, TypeVar

import numpy as np

from kerngrad.language.function import Annotation, Function, KernelBase, LibraryFunction, plain_function
from kerngrad.language.intrinsics import Intrinsic
from kerngrad.language.lazy import cached_property

Argnums = int | tuple[int, ...]
Kind = Literal["grad", "jacfwd", "hessian"]
T = TypeVar("T")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Gradient(Function):
    """A derivative of `function`, with the parameters and the source of that, and rules of its own."""

    def __init__(self, function: Function, argnums: Argnums, kind: Kind = "grad") -> None:
        self.kind = kind
        self.function = function
        self.argnums = argnums
        self.python, self.code, self.lines = function.python, function.code, function.lines
        self.is_edited = function.is_edited
        self.name = self.__name__ = f"{kind}({function.name})"
        self.rules = {}

    def __set_name__(self, owner: type, name: str) -> None:
        self.function.__set_name__(owner, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return Gradient.on_host(self, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Gradient, (self.function, self.argnums, self.kind), {"rules": self.rules}

    def __repr__(self) -> str:
        return f"kg.{self.kind}({self.function!r}, argnums={self.argnums})"

    @cached_property
    def signature(self) -> inspect.Signature:
        return self.function.signature

    @cached_property
    def annotations(self) -> dict[str, Annotation]:
        return {name: each for name, each in self.function.annotations.items() if name != "return"}

    @cached_property
    def dispatch_key(self) -> str:
        """The key leaves out `function`, which a compilation reads by a capture of its own."""
        return f"{self.kind} {self.argnums} {list(self.rules)}"

    def by_position(self, arguments: Mapping[str, T]) -> dict[str, T]:
        """A call's positional arguments, which `argnums` counts, by name. `*args` is expanded."""
        found: dict[str, T] = {}
        for name, parameter in self.signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                items: Any = arguments[name]
                found |= {f"{name}[{n}]": item for n, item in enumerate(items)}
            elif parameter.kind in _POSITIONAL:
                found[name] = arguments[name]
        return found

    def chosen(self, names: Sequence[str]) -> list[str]:
        """The names that `argnums` picks from those of a call's positional arguments."""
        return pick(self.argnums, names, self.function.name)


def grad(f: Any, argnums: int | Sequence[int] = 0) -> Any:
    """The gradient of `f`: a `@kg.func` with the same parameters, which can be differentiated again.

    Args:
        f: Anything that a kernel can call. It returns one float, writes no array and draws nothing.
        argnums: The position of the argument to differentiate by, whose type the result then has. A
            tuple of positions gives a tuple of gradients. The `self` of a bound method does not count.
    """
    return derivative("grad", f, argnums)


def jacfwd(f: Any, argnums: int | Sequence[int] = 0) -> Any:
    """The Jacobian of `f`: a `@kg.func` with the same parameters, which can be differentiated again.

    By a vector of size n, it gives a vector if `f` returns a float, and an m x n matrix if `f` returns a
    vector of size m. By a float, it gives the type that `f` returns. `f` and `argnums` are as for `kg.grad`.
    """
    return derivative("jacfwd", f, argnums)


def hessian(f: Any, argnums: int | Sequence[int] = 0) -> Any:
    """The second derivative of `f`, which is `jacfwd(jacfwd(f, argnums), argnums)`.

    By a vector of size n, `f` must return a float, and this gives an n x n matrix. By a float, it gives the
    type that `f` returns.
    """
    return derivative("hessian", f, argnums)


def derivative(kind: Kind, f: Any, argnums: Any) -> Any:
    """`kg.grad`, `kg.jacfwd` or `kg.hessian` of anything that a kernel can call."""
    method = inspect.getattr_static(type(f), "__call__", None)
    if isinstance(method, Function | FunctionType) and not isinstance(f, Function | Intrinsic | KernelBase):
        f = f.__call__
    if isinstance(f, MethodType):
        return MethodType(derivative_of(kind, f.__func__, argnums, bound=True), f.__self__)
    return derivative_of(kind, f, argnums)


def derivative_of(kind: Kind, f: Any, argnums: Any, bound: bool = False) -> Gradient:
    """`derivative` of a function. If it is `bound`, `argnums` does not count its first parameter."""
    if isinstance(f, Intrinsic | BuiltinFunctionType | np.ufunc):
        f = _calling(f)
    elif isinstance(f, functools.partial):
        f = _Calling(f)
    if not isinstance(f, Function | FunctionType):
        raise TypeError(f"kg.{kind} takes a @kg.func, a plain function or a built-in, not {f!r}")
    function, several = f if isinstance(f, Function) else plain_function(f), isinstance(argnums, tuple | list)
    given = argnums if several else [argnums]
    if not given or any(isinstance(n, bool) or not hasattr(n, "__index__") for n in given):
        raise TypeError(f"argnums must be an int or a tuple of ints, not {argnums!r}")
    numbers = tuple(map(operator.index, given))
    parameters = function.signature.parameters.values()
    if all(p.kind is not p.VAR_POSITIONAL for p in parameters):
        names = [p.name for p in parameters if p.kind in _POSITIONAL]
        pick(numbers if several else numbers[0], names[bound:], function.name)
    numbers = tuple(n + (bound and n >= 0) for n in numbers)
    return Gradient(function, numbers if several else numbers[0], kind)


def pick(argnums: Argnums, names: Sequence[str], function: str) -> list[str]:
    """The names that `argnums` picks. Raises ValueError if it is out of range, or has one twice."""
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    if not all(-len(names) <= n < len(names) for n in numbers):
        raise ValueError(f"argnums={argnums} is out of range for {function}({', '.join(names)})")
    picked = [names[n] for n in numbers]
    if len(set(picked)) < len(picked):
        raise ValueError(f"argnums={argnums} names an argument of {function}() twice")
    return picked


class _Calling(LibraryFunction):
    """A function whose body calls a built-in or a `functools.partial`, so that `kg.grad` can take it."""

    def __init__(self, builtin: Any) -> None:
        def call(*args: Any) -> Any:
            return builtin(*args)

        call.__name__ = getattr(builtin, "__name__", "partial")
        super().__init__(call)
        self._builtin = builtin

    def __reduce__(self) -> tuple[Any, ...]:
        return _calling, (self._builtin,)


@functools.cache
def _calling(builtin: Any) -> Function:
    return _Calling(builtin)
