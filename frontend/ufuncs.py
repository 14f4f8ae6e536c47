"""The rules of NumPy's functions on numbers and vectors, and of the `operator` module.

Each stands for an operator or a built-in, and so follows the kernel's rules for types and for derivatives.
"""

import ast
import math
import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from kerngrad.frontend.expressions import apply_comparison, apply_operator, apply_unary
from kerngrad.frontend.intrinsics import RULES, rule
from kerngrad.frontend.operators import BINARY, COMPARISONS, binary, compare, elementwise, numeric
from kerngrad.frontend.scope import Scope
from kerngrad.frontend.terms import Tensor, Term, describe, scalar_type
from kerngrad.language import intrinsics as kg
from kerngrad.language.captures import Host
from kerngrad.language.library import linalg, numbers

_AS_IN_KERNGRAD = (
    "sin cos tan sinh cosh tanh exp expm1 exp2 log log1p log2 log10 sqrt cbrt floor ceil trunc copysign "
    "isnan isinf isfinite signbit sign abs"
)
_RENAMED = {"arcsin": kg.asin, "arccos": kg.acos, "arctan": kg.atan, "arctan2": kg.atan2, "rint": kg.round}
_RENAMED |= {"minimum": kg.min, "maximum": kg.max, "float_power": kg.pow, "logaddexp": numbers.logaddexp}
_FROM_MATH = {"arcsinh": math.asinh, "arccosh": math.acosh, "arctanh": math.atanh}
_FROM_MATH |= {"deg2rad": math.radians, "rad2deg": math.degrees}
_AS_IN_MATH = "fabs hypot fmod radians degrees nextafter ldexp gcd lcm"
_BINARY = (
    "add subtract multiply divide floor_divide mod power "
    "bitwise_and bitwise_or bitwise_xor left_shift right_shift"
)
"""In the order of `BINARY`."""
_COMPARISONS = "equal not_equal less less_equal greater greater_equal"
"""In the order of `COMPARISONS`."""
_ON_ONE: dict[object, object] = {np.sum: numbers.sum, np.mean: numbers.mean, np.min: kg.min, np.max: kg.max}
_ON_ONE |= {np.any: numbers.any, np.all: numbers.all, np.trace: linalg.trace, np.transpose: linalg.transpose}
_ON_ONE |= {np.linalg.norm: linalg.length, np.linalg.det: linalg.determinant, np.linalg.inv: linalg.inverse}
_ON_ONE |= {np.argmin: numbers.argmin, np.argmax: numbers.argmax}
_ON_TWO: dict[object, object] = {
    np.cross: linalg.cross,
    np.outer: linalg.outer,
    np.linalg.solve: linalg.solve,
}


def _on_one(function: object, s: Scope, x: Term, /) -> Term:
    return _call(function, s, x)


def _on_two(function: object, s: Scope, x: Term, y: Term, /) -> Term:
    return _call(function, s, x, y)


def _call(function: object, s: Scope, *args: Term) -> Term:
    return s.call(Host(function, fixed=True), args)


def _ufunc(name: str, apply: Callable[..., Term]) -> None:
    """Register a ufunc, which applies a function of a scope and numbers to each component."""
    ufunc = getattr(np, name)

    def on_components(s: Scope, *args: Term) -> Term:
        if len(args) != ufunc.nin:
            raise s.b.error(
                f"np.{name}() takes {ufunc.nin} arguments in a kernel, not {len(args)}", "Assign its result."
            )
        return elementwise(s.b, f"np.{name}()", partial(apply, s), *args)

    RULES[ufunc] = on_components


def _logical(kind: type[ast.operator], s: Scope, x: Term, y: Term) -> Term:
    return binary(s.b, kind, compare(s.b, ast.NotEq, x, 0), compare(s.b, ast.NotEq, y, 0))


def _arithmetic(kind: type[ast.operator], s: Scope, x: Term, y: Term) -> Term:
    if scalar_type(x).kind == scalar_type(y).kind == "b":  # In NumPy, booleans stay booleans.
        kind = {ast.Add: ast.BitOr, ast.Mult: ast.BitAnd}.get(kind, kind)
    return binary(s.b, kind, x, y)


def _reciprocal(s: Scope, x: Term) -> Term:
    if scalar_type(x).kind != "f":
        raise s.b.error(f"np.reciprocal() takes floats, not {describe(x)}", "Write 1 / x.")
    return binary(s.b, ast.Div, 1, x)


def _ignoring_nan(extreme: object, s: Scope, x: Term, y: Term) -> Term:
    x, y = (_call(kg.where, s, _call(kg.isnan, s, p), q, p) for p, q in ((x, y), (y, x)))
    return _call(extreme, s, x, y)


@rule(np.clip)
def _clip(s: Scope, a: Term, a_min: Term = None, a_max: Term = None) -> Term:
    for extreme, bound in ((kg.max, a_min), (kg.min, a_max)):
        a = a if bound is None else _call(extreme, s, a, bound, bound)  # as in kg.clamp
    return a


@rule(np.round, np.around)
def _round(s: Scope, a: Term, decimals: Term = 0) -> Term:
    return elementwise(s.b, "np.round()", lambda x: _call(round, s, x, decimals), a)


@rule(np.dot)
def _dot(s: Scope, a: Term, b: Term) -> Term:
    a, b = (numeric(s.b, x, "np.dot()") for x in (a, b))
    return binary(s.b, ast.MatMult if isinstance(a, Tensor) and isinstance(b, Tensor) else ast.Mult, a, b)


def _register() -> None:
    functions = {name: getattr(kg, name) for name in _AS_IN_KERNGRAD.split()} | _RENAMED
    for name, function in (
        functions | _FROM_MATH | {n: getattr(math, n) for n in _AS_IN_MATH.split()}
    ).items():
        _ufunc(name, partial(_call, function))
    for name, (kind, how) in zip(_BINARY.split(), BINARY.items(), strict=True):
        _ufunc(name, partial(_arithmetic, kind))
        RULES[how.python] = partial(lambda op, s, x, y, /: apply_operator(s, op, x, y), kind)
    for name, (test, (_, python, _)) in zip(_COMPARISONS.split(), COMPARISONS.items(), strict=True):
        _ufunc(name, lambda s, x, y, test=test: compare(s.b, test, x, y))
        RULES[python] = partial(lambda op, s, x, y, /: apply_comparison(s, op, x, y), test)
    for name, kind in (("and", ast.BitAnd), ("or", ast.BitOr), ("xor", ast.BitXor)):
        _ufunc(f"logical_{name}", partial(_logical, kind))
    for name, sign, unary in (
        ("negative", ast.USub, operator.neg),
        ("positive", ast.UAdd, operator.pos),
        ("invert", ast.Invert, operator.invert),
    ):
        RULES[unary] = partial(lambda op, s, x, /: apply_unary(s, op, x), sign)
        _ufunc(name, RULES[unary])
    _ufunc("logical_not", lambda s, x: compare(s.b, ast.Eq, x, 0))
    _ufunc("square", lambda s, x: binary(s.b, ast.Mult, x, x))
    _ufunc("reciprocal", _reciprocal)
    _ufunc("fmin", partial(_ignoring_nan, kg.min))
    _ufunc("fmax", partial(_ignoring_nan, kg.max))
    RULES[np.matmul] = RULES[operator.matmul] = lambda s, x, y, /: apply_operator(s, ast.MatMult, x, y)
    RULES[np.where] = lambda s, condition, x, y, /: _call(kg.where, s, condition, x, y)
    for function, own in _ON_ONE.items():
        RULES[function] = partial(_on_one, own)
    for function, own in _ON_TWO.items():
        RULES[function] = partial(_on_two, own)


_register()
