"""The rules of Python's own built-ins, and of its `math` module."""

import ast
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from kerngrad.frontend import arrays, operators, records, sequences, text
from kerngrad.frontend.callables import has_method
from kerngrad.frontend.expressions import apply_operator, named_type
from kerngrad.frontend.intrinsics import RULES, rule
from kerngrad.frontend.places import class_member, items_of, outer_host
from kerngrad.frontend.promotion import cast, concrete_type, emit
from kerngrad.frontend.scope import Scope
from kerngrad.frontend.terms import (
    ArrayRef,
    CountedIterator,
    Keywords,
    Member,
    Record,
    Tensor,
    Term,
    describe,
    is_integer_literal,
    is_literal,
    is_narrow,
    is_number,
    is_sequence,
    is_tuple,
    known,
    scalar_type,
    type_of,
)
from kerngrad.language import intrinsics as kg
from kerngrad.language import types
from kerngrad.language.captures import Host
from kerngrad.language.function import LibraryFunction
from kerngrad.language.library import numbers, python_math
from kerngrad.language.types import DType

rule(range)(sequences.make_range)
rule(reversed)(sequences.make_reversed)
rule(enumerate)(sequences.make_enumerate)
rule(zip)(sequences.make_zip)
rule(itertools.product)(sequences.make_product)
rule(dataclasses.replace)(records.replaced)
rule(print)(text.print_terms)
rule(tuple, list)(items_of)
rule(pow)(lambda s, base, exp: operators.binary(s.b, ast.Pow, base, exp))
rule(divmod)(lambda s, x, y: tuple(operators.binary(s.b, kind, x, y) for kind in (ast.FloorDiv, ast.Mod)))


@rule(dict.get)
def _get(s: Scope, keywords: Term, name: Term, default: Term = None, /) -> Term:
    if not isinstance(keywords, Keywords) or not isinstance(name, str):
        raise s.b.error("get() takes the name of a keyword argument", "Give it a string.")
    return keywords.children[keywords.names.index(name)] if name in keywords.names else default


@rule(len)
def _len(s: Scope, x: Term, /) -> Term:
    if isinstance(x, ArrayRef):
        if not x.rank:
            raise arrays.too_few_axes(s.b, x, 1)
        return arrays.shape_of(s.b, x)[0]
    if isinstance(x, Host) and not x.fixed:
        return s.captures.read(f"len({x.path})", "len()").value
    if isinstance(x, Tensor):
        return x.dtype.shape[0]
    if isinstance(x, range | CountedIterator):
        items = sequences.iterable(s, x)
        assert isinstance(items, CountedIterator)
        return RULES[max](s, cast(s.b, items.count, types.i32), 0)
    if has_method(x, "__len__"):
        return s.call(class_member(s, x, "__len__"), [])
    if is_tuple(x) or isinstance(x, str):
        return len(x)
    if is_sequence(x) or isinstance(x, Keywords):
        return len(x.names if isinstance(x, Keywords) else items_of(s, x))
    raise s.b.error(
        f"{describe(x)} has no length",
        "Use len() on an array with at least one axis, a vector, a matrix or a tuple.",
    )


@rule(super)
def _super(s: Scope) -> Term:
    cls, names = outer_host(s, "__class__"), s.function.value.code.co_varnames
    if cls is None or not isinstance(owner := s.variables.get(names[0] if names else ""), Host):
        raise s.b.error("super() works only in a method of an ordinary class", "Name the base class instead.")
    return s.captures.read(f"super({cls.path}, {owner.path})", "super()")


@rule(type)
def _type(s: Scope, x: Term, /) -> Term:
    if isinstance(x, Record):
        return x.cls
    if isinstance(x, Member):
        return s.captures.struct_class(x.dtype)
    if not isinstance(dtype := concrete_type(s.b, type_of(x)), DType):
        raise s.b.error(
            f"type() takes a number, a vector or a struct, not {describe(x)}",
            "For the type of the elements of an array, use its dtype.",
        )
    return Host(dtype, fixed=True)


@rule(isinstance)
def _isinstance(s: Scope, x: Term, classes: Term, /) -> Term:
    if isinstance(x, Host) and isinstance(classes, Host) and x.path and classes.path:
        return s.captures.read(f"isinstance({x.path}, {classes.path})", "isinstance()").value
    if is_tuple(classes):
        return any(_isinstance(s, x, cls) for cls in classes)
    if isinstance(classes, Host) and isinstance(cls := classes.value, type):
        if isinstance(x, Record | Member):
            return s.captures.read(f"issubclass({_type(s, x).path}, {classes.path})", "isinstance()").value
        if cls in (tuple, str) or records.is_record_class(cls):
            return is_tuple(x) if cls is tuple else isinstance(x, cls)
    if (dtype := named_type(s, classes)) is None:
        raise s.b.error(
            f"isinstance() takes a type such as float or kg.vec3, not {describe(classes)}",
            "Pass a type, or a tuple of types.",
        )
    return concrete_type(s.b, type_of(x)) is dtype


def _to_integer(rounding: Callable[..., object], s: Scope, x: Term, /) -> Term:
    def apply(n: Term) -> Term:
        if scalar_type(n).kind != "f":
            return n
        whole = RULES[rounding](s, n)
        if is_literal(whole) and math.isfinite(whole):
            return int(whole)
        whole = cast(b, whole, scalar_type(whole))
        ends = (
            operators.compare(b, kind, whole, end) for kind, end in ((ast.GtE, -(2.0**31)), (ast.Lt, 2.0**31))
        )
        message = f"{name}() gives an i32, which cannot hold {{}}; kg.{name}() gives a float"
        b.check(emit(b, operators.all_of(b, list(ends)), types.bool_), "kernel", message, [whole.value])
        return cast(b, whole, types.i32)

    b, name = s.b, rounding.__name__
    return operators.elementwise(b, f"{name}()", apply, x)


@rule(round)
def _round(s: Scope, number: Term, ndigits: Term = None) -> Term:
    b = s.b
    if ndigits is None:
        return _to_integer(kg.round, s, number)
    number = operators.numeric(b, number, "round()")
    if scalar_type(number).kind != "f" and (digits := known(ndigits)) is not None and digits >= 0:
        return number
    if is_literal(number) and type(ndigits) is int:
        return round(number, ndigits)
    scale = operators.binary(b, ast.Pow, 10.0, ndigits)
    scaled = operators.binary(b, ast.Mult, number, scale)
    rounded = operators.binary(b, ast.Div, RULES[kg.round](s, scaled), scale)
    # A number that overflows when it is scaled has no digits left to drop.
    return RULES[kg.where](s, RULES[kg.isfinite](s, scaled), rounded, RULES[kg.detach](s, number))


def _type_maker(function: Callable[..., DType], s: Scope, *args: Term, **kwargs: Term) -> Term:
    def plain(term: Term) -> Any:
        if isinstance(term, Host) and not is_sequence(term):
            return term.value
        if is_tuple(term) or isinstance(term, Host):
            return tuple(map(plain, items_of(s, term)))
        if (number := known(term)) is None:
            raise s.b.error(
                f"the arguments of kg.{function.__name__} must be known at compile time",
                "Use a literal, or a value from kg.static(...).",
            )
        return number

    try:
        return Host(function(*map(plain, args), **{name: plain(x) for name, x in kwargs.items()}), fixed=True)
    except (TypeError, ValueError) as error:
        raise s.b.error(str(error)) from None


def _in_library(function: LibraryFunction, s: Scope, *args: Term, **kwargs: Term) -> Term:
    return s.call(Host(function, fixed=True), args, kwargs)


def _from_math(
    python: Callable[..., Term], written: LibraryFunction, s: Scope, *args: Term, **kwargs: Term
) -> Term:
    """The rule of a function of `math`.

    On literals it is Python's own function, which keeps the result weak. The limit keeps `factorial` quick.
    """
    if args and not kwargs and all(type(x) is float or (is_literal(x) and abs(x) < 1000) for x in args):
        with contextlib.suppress(ValueError, TypeError, ArithmeticError):
            return python(*args)
    return _in_library(written, s, *args, **kwargs)


@rule(sum)
def _sum(s: Scope, items: Term, /, start: Term = 0) -> Term:
    if isinstance(items, Tensor) and items.is_large and len(items.dtype.shape) == 1:
        return apply_operator(s, ast.Add, start, s.call(Host(numbers.sum, fixed=True), [items]))
    items = items_of(s, items)
    dtypes = [scalar_type(x) for x in items if is_number(x) or isinstance(x, Tensor)]
    if is_integer_literal(start) and any(map(is_narrow, dtypes)):
        start = cast(s.b, start, next((t for t in dtypes if t.kind == "u" and not is_narrow(t)), types.i32))
    return reduce(partial(apply_operator, s, ast.Add), items, start)


def _register() -> None:
    for maker in (types.vector, types.matrix, types.quaternion):
        RULES[maker] = partial(_type_maker, maker)
    for builtin in (any, all):
        RULES[builtin] = partial(_in_library, getattr(numbers, builtin.__name__))
    for name, function in vars(math).items():
        if name in ("floor", "ceil", "trunc"):
            RULES[function] = partial(_to_integer, getattr(kg, name))
        elif isinstance(written := getattr(python_math, name, None), LibraryFunction):
            RULES[function] = partial(_from_math, function, written)
        elif isinstance(intrinsic := getattr(kg, name, None), kg.Intrinsic):
            RULES[function] = partial(_as_intrinsic, intrinsic)


def _as_intrinsic(intrinsic: kg.Intrinsic, s: Scope, *args: Term) -> Term:
    return s.call(Host(intrinsic, fixed=True), args)


_register()
