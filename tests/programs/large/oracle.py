"""Interprets the text of a large program's kernels, for all threads and trips at once.

Each thread index and each counter has an axis of NumPy's, and the last axis holds a vector's components. So
the trips of a loop may depend on each other only through `+=`. A loop over `t` is the exception:
its trips run in order.
"""

import ast
import math
from typing import Any, NamedTuple

import numpy as np

from programs.large.calculus import Bounded, Node, Trace
from programs.large.program import Array, Launch, Program

_AXES = 8


class Expected(NamedTuple):
    values: Any
    tolerances: Any
    """Not finite where the entry has no finite answer."""


def expect(program: Program, mode: str, data: dict[str, Any] | None = None) -> dict[str, Expected]:
    """Each output, with its dual in the mode "forward", nothing in "primal", and otherwise each gradient."""
    data, roundoff = data or program.data(), 2.0 ** {32: -24, 64: -53}[program.bits]
    arrays, trace = program.inputs | program.outputs, Trace(roundoff)

    def given(group: str, name: str) -> Bounded:
        return Bounded.exact(data[group][name].reshape(-1, arrays[name].width))

    def zeros(name: str) -> Bounded:
        return Bounded.exact(np.zeros((math.prod(arrays[name].shape), arrays[name].width)))

    def expected(name: str, numbers: Bounded | None) -> Expected:
        numbers, shape = numbers or zeros(name), arrays[name].numpy_shape
        # The oracle rounds too, and an f32 may underflow.
        return Expected(numbers.value.reshape(shape), (2 * roundoff * numbers.bound() + 1e-30).reshape(shape))

    with np.errstate(all="ignore"):
        inputs = {name: Node(given("values", name), name in data["tangents"]) for name in program.inputs}
        nodes = inputs | {name: Node(zeros(name)) for name in program.outputs}
        nodes |= {name: trace.settle(inputs[source]) for name, source in program.initial.items()}
        for launch in program.launches:
            _Threads(trace, launch, arrays, nodes, data["tables"]).run()
        results = {name: expected(name, nodes[name].primal) for name in program.outputs}
        if mode == "forward":
            for name in data["tangents"]:
                inputs[name].receive(given("tangents", name))
            trace.forward()
            results |= {f"{name}.dual": expected(name, nodes[name].derivative) for name in program.outputs}
        elif mode != "primal":
            for name in program.outputs:
                nodes[name].receive(given("cotangents", name))
            trace.reverse()
            results |= {f"{name}.grad": expected(name, inputs[name].derivative) for name in data["tangents"]}
    return results


class _Table(NamedTuple):
    """An array of integers, which trips that do not run may index out of bounds."""

    entries: Any

    def __getitem__(self, index: Any) -> Any:
        return self.entries.take(index, mode="clip")


class _Threads:
    """One launch. It replaces the entries of `nodes` for the arrays that it writes."""

    def __init__(
        self, trace: Trace, launch: Launch, arrays: dict[str, Array], nodes: dict[str, Node], tables: dict
    ) -> None:
        self._trace, self._launch, self._arrays, self._nodes = trace, launch, arrays, nodes
        self._integers = {
            name: _Table(tables[given]) if given in tables else arrays.get(given, given)
            for name, given in launch.arguments.items()
        }
        self._variables: dict[str, tuple[Node, tuple[int, ...]]] = {}

    def run(self) -> None:
        first, *body = ast.parse("\n".join(self._launch.body)).body
        names = ast.unparse(first.targets[0]).strip("()").split(", ")
        for axis, (name, extent) in enumerate(zip(names, self._launch.dim, strict=True)):
            self._integers[name] = _along(axis, extent)
        self._block(body, self._launch.dim, np.ones((1,) * _AXES, bool))

    def _integer(self, tree: ast.expr) -> Any:
        return eval(ast.unparse(tree), self._integers)

    def _block(self, body: list[ast.stmt], grid: tuple[int, ...], live: Any) -> None:
        """`grid` has the extents of the launch and of the enclosing loops, and `live` the points that run."""
        trace = self._trace
        for statement in body:
            match statement:
                case ast.For(ast.Name("t"), ast.Call(args=[count])):
                    for trip in range(self._integer(count)):
                        self._integers["t"] = trip
                        self._block(statement.body, grid, live)
                case ast.For(ast.Name(name), ast.Call(args=bounds)):
                    start, stop = [0, *map(self._integer, bounds)][-2:]
                    trips = max(1, int(np.max(stop - start)))
                    self._integers[name] = counter = start + _along(len(grid), trips)
                    self._block(statement.body, (*grid, trips), live & (counter < stop))
                case ast.If(ast.Compare(low, [ast.LtE(), ast.Lt()], [index, high])):
                    low, index, high = map(self._integer, (low, index, high))
                    self._block(statement.body, grid, live & (low <= index) & (index < high))
                case ast.Assign([ast.Name(name)], value):
                    self._variables[name] = self._float(value), grid
                case ast.AugAssign(ast.Name(name), ast.Add(), value):
                    old, outer = self._variables[name]
                    self._variables[name] = trace.add(old, self._sum(value, grid, live, outer)), outer
                case ast.AugAssign(ast.Subscript() as target, ast.Add(), value):
                    name, rows = self._element(target)
                    old, terms = self._nodes[name], self._sum(value, grid, live, rows.shape)
                    self._nodes[name] = trace.add(old, trace.scatter(terms, rows, old.shape))
                case ast.Assign([ast.Subscript() as target], value):
                    name, rows = self._element(target)
                    old, terms = self._nodes[name], self._sum(value, grid, live, rows.shape)
                    every = _padded(grid, _AXES)
                    stored = np.broadcast_to(rows, every)[np.broadcast_to(live, every)]
                    stores = np.bincount(stored, minlength=old.shape[0])
                    assert stores.max() <= 1, "stores collide"
                    kept = trace.mask(old, stores[:, None] == 0)
                    self._nodes[name] = trace.settle(trace.add(kept, trace.scatter(terms, rows, old.shape)))
                case _:
                    raise NotImplementedError(ast.unparse(statement))

    def _sum(self, tree: ast.expr, grid: tuple[int, ...], live: Any, shape: tuple[int, ...]) -> Node:
        """The sum of an expression over the live points, along the axes that `shape` lacks."""
        x = self._float(tree)
        terms = self._trace.mask(self._trace.fit(x, _padded(grid, _AXES) + x.shape[-1:]), live[..., None])
        return self._trace.fit(terms, _padded(shape, _AXES) + x.shape[-1:])

    def _element(self, tree: ast.Subscript) -> tuple[str, Any]:
        name, index = self._launch.arguments[tree.value.id], self._integer(tree.slice)
        index = index if isinstance(index, tuple) else (index,)
        rows = np.ravel_multi_index(index, self._arrays[name].shape, mode="clip")
        return name, rows + np.zeros((1,) * _AXES, int)

    def _float(self, tree: ast.expr) -> Node:
        trace = self._trace
        match tree:
            case ast.Constant(value):
                return Node(Bounded.exact(np.full((1,) * (_AXES + 1), value)))
            case ast.Name(name):
                return self._variables[name][0]
            case ast.Subscript():
                name, rows = self._element(tree)
                return trace.gather(self._nodes[name], rows)
            case ast.UnaryOp(ast.USub(), x):
                return trace.negate(self._float(x))
            case ast.BinOp(a, ast.Add(), b):
                return trace.add(self._float(a), self._float(b))
            case ast.BinOp(a, ast.Sub(), b):
                return trace.add(self._float(a), trace.negate(self._float(b)))
            case ast.BinOp(a, ast.Mult(), b):
                return trace.multiply(self._float(a), self._float(b))
            case ast.BinOp(a, ast.Pow(), ast.Constant(2)):
                return trace.multiply(x := self._float(a), x)
            case ast.Call(ast.Attribute(attr="vec3"), [x]):
                return trace.fit(x := self._float(x), (*x.shape[:-1], 3))
            case ast.Call(ast.Attribute(attr="dot"), [a, b]):
                return trace.fit(x := trace.multiply(self._float(a), self._float(b)), (*x.shape[:-1], 1))
            case ast.Call(ast.Attribute(attr="max"), [x, ast.Constant(0.0)]):
                return trace.function("relu", self._float(x))
            case ast.Call(ast.Attribute(attr="exp" | "tanh" | "sqrt" as name), [x]):
                return trace.function(name, self._float(x))
        raise NotImplementedError(ast.unparse(tree))


def _padded(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return shape + (1,) * (rank - len(shape))


def _along(axis: int, extent: int) -> Any:
    return np.arange(extent).reshape(_padded((1,) * axis + (extent,), _AXES))
