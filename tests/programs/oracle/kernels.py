"""Runs a kernel's source as Python, after rewriting the little that Python would take differently."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
from collections.abc import Callable
from types import CodeType
from typing import Any

import numpy as np

from programs.oracle.arrays import Array, from_numpy
from programs.oracle.draws import threefry
from programs.oracle.races import Cell, Launch
from programs.oracle.reals import Invalid, Real, computation, maximum, minimum, real
from programs.oracle.tensors import extreme
from programs.oracle.ties import rules_at_ties
from programs.script import device_functions


def _value(thing: Any) -> Any:
    if isinstance(thing, tuple):
        return tuple(map(_value, thing))
    return thing.load() if isinstance(thing, Array) else thing


def _add(place: Array, value: Any, sign: int) -> None:
    place.write(Cell.add, value if sign > 0 else value * -1)


HELPERS = {"_value": _value, "_add": _add, "_real": real, "_tick": computation.tick}
HELPERS |= {"_min": functools.partial(extreme, minimum), "_max": functools.partial(extreme, maximum)}
"""What rewritten code calls."""


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])


class _Rewriter(ast.NodeTransformer):
    """Makes `a[i].x` a place until its value is needed, `+=` one access, and each float a `Real`."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self._ties = rules_at_ties(function)

    def _place(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Subscript):
            base, index = self._place(node.value), self.visit(node.slice)
            if isinstance(index, ast.UnaryOp):  # Only a negative number that is written counts from the end.
                index = ast.BinOp(_call("len", base), ast.Add(), index)
            return ast.Subscript(base, index, ast.Load())
        if isinstance(node, ast.Attribute):
            return ast.Attribute(self._place(node.value), node.attr, ast.Load())
        return node if isinstance(node, ast.Name) else self.visit(node)

    def visit_Subscript(self, node: ast.Subscript | ast.Attribute) -> ast.expr:
        place = self._place(node)
        if isinstance(node.ctx, ast.Load):
            return _call("_value", place)
        place.ctx = node.ctx
        return place

    visit_Attribute = visit_Subscript

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if node in self._ties:
            name = ast.unparse(node.func).removeprefix("kg.")
            return _call(f"_{name}", ast.Constant(self._ties[node]), *map(self.visit, node.args))
        if isinstance(node.func, ast.Attribute) and ast.unparse(node.func.value) == "Particle" and node.args:
            node.args = [self._place(node.args[0]), *map(self.visit, node.args[1:])]  # the method's object
            return node
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        self.generic_visit(node)
        node.value = _call("_value", node.value)  # A vector is copied.
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        if isinstance(node.target, ast.Name):
            return self.generic_visit(node)
        place, value = self._place(node.target), self.visit(node.value)
        return ast.Expr(_call("_add", place, value, ast.Constant({ast.Add: 1, ast.Sub: -1}[type(node.op)])))

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return _call("_real", node) if isinstance(node.value, float) else node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Name("_real", ast.Load()) if node.id == "float" else node

    def visit_While(self, node: ast.While) -> ast.stmt:
        self.generic_visit(node)
        node.test = ast.BoolOp(ast.And(), [_call("_tick"), node.test])
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        if isinstance(node.value, ast.Call) and ast.unparse(node.value.func).startswith("kg.atomic_"):
            node.value.keywords.append(ast.keyword("used", ast.Constant(False)))
        return self.generic_visit(node)


def rewritten(source: str) -> ast.Module:
    module = ast.parse(source)
    for function in device_functions(module):
        for each in ast.walk(function):  # A plain function copies its arguments too.
            if isinstance(each, ast.FunctionDef) and not each.decorator_list:
                each.decorator_list = [ast.parse("kg.func", mode="eval").body]
        function.body = list(map(_Rewriter(function).visit, function.body))
    return ast.fix_missing_locations(module)


def _passed(argument: Any) -> Any:
    return argument.load() if isinstance(argument, Array) and not argument.storage else argument


def func(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(function)(lambda *arguments: function(*map(_passed, arguments)))


def method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *arguments: function(self, *map(_passed, arguments))


def running() -> Launch:
    if Launch.running is None:
        raise Invalid("this belongs in a kernel")
    return Launch.running


def tid() -> int | tuple[int, ...]:
    index = running().index
    return index if len(index) > 1 else index[0]


def atomic(kind: str, array: Array, *arguments: Any, used: bool = True) -> Any:
    count = len(array.shape)
    (cell,) = array[arguments[:count]].flat
    operands = [each if array.element == "int" else real(each) for each in arguments[count:]]
    return running().atomic(kind, cell, operands, used)


def draw(distribution: Callable[[list[int]], Real]) -> Real:
    launch = running()
    launch.draws[launch.thread] += 1
    return distribution(threefry(*computation.key, launch.thread, launch.draws[launch.thread] - 1))


def _names(code: CodeType) -> list[str]:
    """Those that some code uses, with the lambdas and generators in it."""
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _has_draw(function: Any) -> bool:
    names = _names(function.__code__)
    callees = [getattr(function.__globals__.get(name), "__wrapped__", None) for name in names]
    return "random" in names or "randn" in names or any(map(_has_draw, filter(None, callees)))


class Witness(Array):
    """The array in which a kernel notes what its atomics returned, and what it held in kerngrad's run."""

    rows: list[list[int]] | None


class Kernel:
    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._kinds = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]

    def __getitem__(self, dim: int | tuple[int, ...]) -> Callable[..., None]:
        return lambda *arguments: self._launch(dim if isinstance(dim, tuple) else (dim,), arguments)

    def _launch(self, dim: tuple[int, ...], given: tuple[Any, ...]) -> None:
        arguments = list(itertools.starmap(_bound, zip(given, self._kinds, strict=True)))
        witness = next((each for each in arguments if isinstance(each, Witness)), None)
        launch = Launch.running = Launch(None if witness is None else witness.rows)
        try:
            for launch.thread, launch.index in enumerate(itertools.product(*map(range, dim))):
                computation.tick()
                pairs = zip(arguments, self._kinds, strict=True)
                self._function(*(_value(each) if kind is float else each for each, kind in pairs))
        finally:
            Launch.running = None
        launch.settle()
        seed, launches = computation.key
        computation.key = seed, launches + _has_draw(self._function)
        for thread, olds in launch.returned.items():
            noted = [] if witness is None else [cell.read() for cell in witness[thread].flat]
            if olds and noted[: 1 + len(olds)] != [len(olds), *olds]:
                raise Invalid("the result of an atomic was not noted")


def _bound(argument: Any, kind: Any) -> Any:
    """`kind` is the parameter's annotation, which for an array is its element type."""
    if isinstance(argument, np.ndarray):
        return from_numpy(argument, kind)
    if not isinstance(argument, Array):
        return real(argument) if kind is float else argument
    if kind is not inspect.Parameter.empty and argument.element != ("float" if kind is float else kind):
        raise Invalid("an argument of the wrong type")
    argument.storage.is_unused_parameter = False
    return argument
