"""The kernels of whole-array expressions (`protocol/expressions.py`), and the types of their steps.

Each step is evaluated by the rule that a kernel's source would have, in a precision of its own. Its result
then passes a `kernel.arithmetic_fence`, so that it is what it would be after a round trip through an array.
"""

import ast
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value, walk
from kerngrad.dialects.builder import kernel_module
from kerngrad.dialects.types import i1
from kerngrad.frontend import arrays, calls, operators, statements
from kerngrad.frontend.captures import Captures, element_type
from kerngrad.frontend.compile import Compiled, holds_f64
from kerngrad.frontend.custom import DerivativeRules
from kerngrad.frontend.emitter import Emitter, ir_type
from kerngrad.frontend.expressions import apply_comparison, apply_operator, apply_unary
from kerngrad.frontend.places import spread
from kerngrad.frontend.promotion import concrete_type, convert, from_scalars, to_scalars, viewed_as
from kerngrad.frontend.scope import Compilation, InferredTypes, Scope, Unreachable
from kerngrad.frontend.sequences import make_range
from kerngrad.frontend.source import Source
from kerngrad.frontend.terms import ArrayRef, Scalar, Struct, Tensor, Term, is_tuple, type_of
from kerngrad.frontend.updates import update_element
from kerngrad.language import types
from kerngrad.language.captures import Host, Trace
from kerngrad.language.errors import CompileError, Frame
from kerngrad.language.types import ArrayBase, DType, StructType, TensorType
from kerngrad.protocol import expressions as e

_UNARY: dict[str, type[ast.unaryop]] = {"-": ast.USub, "+": ast.UAdd, "~": ast.Invert}
_BINARY = {how.symbol: kind for kind, how in operators.BINARY.items()} | {"@": ast.MatMult}
_COMPARISONS = {symbol: kind for kind, (symbol, _, _) in operators.COMPARISONS.items()}


def compile_expression(trace: Trace, rank: int, checked: bool) -> Compiled:
    """The IR of the expression that starts a trace, for a launch with `rank` axes."""
    builder = _Builder(trace, rank, checked)
    b, expression = builder.b, builder.expression
    builder.evaluate(len(expression.steps), builder.indices())
    b.yield_()
    rules = builder.rules.finish(builder.scope.shared)
    names = builder.captures.names
    module = kernel_module(expression.name, rank, b.entry, names, b.location, checked, rules, library=True)
    return Compiled(module, builder.captures.bindings())


def infer(trace: Trace) -> e.Inference:
    """The type and the effects of the last step of the expression that starts a trace.

    As in a kernel, if no input decides what `float` is, any other array of f64 makes it f64. A result counts.
    """
    builder = _Builder(trace, 1, True)
    try:
        inference = builder.infer()
        is_f64 = any(leaf.scalar is types.f64 for dtype in builder.result_types for leaf in dtype.leaves)
        if builder.is_decided or not (is_f64 or holds_f64(builder.captures)):
            return inference
    except CompileError:
        if builder.is_decided or not holds_f64(builder.captures):
            raise
    return _Builder(trace, 1, True, wide=True).infer()


class _Steps(Source):
    """Stands for the source of an expression, with a line for each step."""

    def __init__(self, name: str) -> None:
        self.filename, self.name, self.lines = e.GENERATED, name, []
        self.node = cast(ast.Lambda, ast.Pass(lineno=1, col_offset=0))
        self.body, self.locals, self.last_read = [], frozenset(), {}
        self.captured, self._nested = [], {}

    def frame(self, node: ast.expr | ast.stmt) -> Frame:
        return Frame(self.filename, node.lineno, 1, self.name)


class _Builder:
    """Emits the steps of one expression. `wide` makes `float` mean f64 in all of them."""

    def __init__(self, trace: Trace, rank: int, checked: bool, wide: bool = False) -> None:
        self.expression: e.Expression = trace.values[0]
        source = _Steps(self.expression.name)
        self.b = Emitter(source, types.f32, rank, checked)
        self.captures = Captures(self.b, trace)
        self.rules = DerivativeRules(self.captures)
        shared = Compilation(self.b, self.captures, calls.call, statements.execute, self.rules.call, [()])
        self.scope = Scope(shared, Host(self.expression, "v[0]"), source, InferredTypes(), None)
        self.is_decided = False
        """Whether the latest step was told what `float` is, or had inputs that say."""
        self.result_types: list[DType] = []
        self._wide = wide

    def indices(self) -> list[Term]:
        """The thread's index along each axis of the expression."""
        b, expression = self.b, self.expression
        found: list[Term] = [
            Scalar(types.i32, b.thread_id(axis)) for axis in range(min(b.rank, expression.rank))
        ]
        for axis in range(expression.rank - b.rank, 0, -1):
            if not expression.divided:
                found.insert(0, 0)
                continue
            extent = self._argument(len(expression.steps) + 1, "extents")[axis]
            found[:1] = [operators.binary(b, kind, found[0], extent) for kind in (ast.FloorDiv, ast.Mod)]
        return found

    def evaluate(self, count: int, indices: Sequence[Term]) -> list[Term]:
        """Emit the first `count` steps at some indices, and give the term of each by its number."""
        b, terms = self.b, list[Term]([None])
        for number, step in enumerate(self.expression.steps[:count], 1):
            if isinstance(step, e.Argument):  # Each use gives it the precision of that step.
                terms.append(None)
            elif isinstance(step, e.Element):
                terms.append(self._element(number, step, indices))
            else:
                b.node = ast.Pass(lineno=number, col_offset=0)
                self._choose_precision(step, terms)
                try:
                    terms.append(self._step(step, [self._input(n, terms) for n in step.inputs], indices))
                except RecursionError:
                    hint = "Flatten its branches and its calls."
                    raise b.error("the code is nested too deeply to compile", hint) from None
        return terms

    def infer(self) -> e.Inference:
        """Emit all the steps, and describe the last."""
        result = self.evaluate(len(self.expression.steps), [])[-1]
        self.result_types = [leaf.dtype for leaf in _leaves(result)]
        ops = [op for op in walk(self.b.entry) if type(op) not in (k.ConstantOp, k.ArithmeticFenceOp)]
        impure = k.CheckOp | k.RandomOp | k.PrintOp | k.AccessOp | k.LoopOp | k.ThreadIdOp
        return e.Inference(
            _structure(result),
            tuple([dtype.key if isinstance(dtype, StructType) else dtype for dtype in self.result_types]),
            self._wide or self.expression.steps[-1].wide,
            len(ops),
            sum(op.COST for op in ops if isinstance(op, k.ElementwiseOp)),
            not any(isinstance(op, impure) for op in ops),
            any(isinstance(op, k.AccessOp) for op in self.b.effects),
            tuple(self.captures.bindings().scalars),
        )

    # Inputs

    def _argument(self, number: int, name: str) -> Term:
        host = Host(self.captures.trace.values[number], f"v[{number}]")
        return self.captures.parameter(host, Host(None), name)

    def _element(self, number: int, step: e.Element, indices: Sequence[Term]) -> Term:
        if isinstance(dtype := self.captures.trace.values[number], DType):
            scalars = [ir_type(leaf.scalar) for leaf in dtype.leaves for _ in np.ndindex(leaf.shape)]
            return from_scalars(dtype, iter(Block(arg_types=scalars).args))
        own = [indices[axis] for axis in step.axes]
        if step.hull is not None:
            shifts = zip(own, self._argument(number, "shift"), strict=True)
            own = [operators.binary(self.b, ast.Add, index, shift) for index, shift in shifts]
        return arrays.index(self.b, self._argument(step.hull or number, step.name), own)

    def _choose_precision(self, step: e.Step, terms: Sequence[Term]) -> None:
        """Set what `float` means in a step: f64 if an array among its inputs has that for a `float`."""
        stored: list[object] = []
        for number in step.inputs:
            if not isinstance(source := self.expression.steps[number - 1], e.Argument):
                term = terms[number]
                stored.append(term.stored if isinstance(term, ArrayRef) else type_of(term))
            elif isinstance(self.captures.trace.values[number], ArrayBase | np.ndarray):
                stored.append(self._argument(number, source.name).stored)
        deciding = [
            held.scalar
            for dtype in stored
            if isinstance(dtype, DType)
            for said, held in zip(element_type(None, dtype).leaves, dtype.leaves, strict=True)
            if said.scalar is types.unpinned
        ]
        is_forced = self._wide or step.wide
        self.is_decided = is_forced or bool(deciding)
        self.b.float = types.f64 if is_forced or any(x is types.f64 for x in deciding) else types.f32

    def _input(self, number: int, terms: Sequence[Term]) -> Term:
        """A step as another sees it, with its floats in the present precision. An element is not loaded."""
        b, step, term = self.b, self.expression.steps[number - 1], terms[number]
        if isinstance(step, e.Argument):
            return self._argument(number, step.name)
        if isinstance(term, ArrayRef):
            return viewed_as(b, term, element_type(None, term.stored))
        return term if is_tuple(term) else convert(b, term, element_type(None, term.dtype).pin(b.float))

    def _value(self, term: Term) -> Term:
        return arrays.load(self.b, term) if isinstance(term, ArrayRef) and term.element else term

    # Steps

    def _step(self, step: e.Step, inputs: list[Term], indices: Sequence[Term]) -> Term:
        if isinstance(step, e.Write | e.Accumulate):
            return self._write(step, inputs[0], self._value(inputs[1]))
        inputs = [self._value(term) for term in inputs]
        if isinstance(step, e.Operator):
            return self._fenced(self._operator(step.symbol, *inputs))
        if isinstance(step, e.Call):
            return self._fenced(self._call(step, inputs[0], iter(inputs[1:])))
        if isinstance(step, e.Item):
            return _leaves(inputs[0])[step.position]
        if isinstance(step, e.Fold):
            return self._fold(step, indices, *inputs)
        assert isinstance(step, e.Subscript)
        array = arrays.index(self.b, inputs[0], spread(inputs[1:])) if inputs[1:] else inputs[0]
        if array.element:
            return array
        # A row is checked by itself, so that an error shows only the index that the user gave.
        return arrays.index(self.b, arrays.finish(self.b, array), [indices[n] for n in step.axes])

    def _operator(self, symbol: str, *operands: Term) -> Term:
        if len(operands) == 1:
            return apply_unary(self.scope, _UNARY[symbol], *operands)
        if symbol in _COMPARISONS:
            return apply_comparison(self.scope, _COMPARISONS[symbol], *operands)
        return apply_operator(self.scope, _BINARY[symbol], *operands)

    def _call(self, step: e.Call, function: Term, leaves: Iterator[Term]) -> Term:
        arguments, count = _unflatten(step.arguments, leaves), len(step.arguments) - len(step.keywords)
        keywords = dict(zip(step.keywords, arguments[count:], strict=True))
        try:
            return self.scope.call(function, arguments[:count], keywords)
        except Unreachable:
            raise self.b.error("the function never returns", "Return a value on some path.") from None

    def _fenced(self, term: Term) -> Term:
        """A result as an array would hold it: of a concrete type, and cut off from the ops that made it."""
        b = self.b
        if is_tuple(term):
            return tuple(map(self._fenced, term))
        dtype = concrete_type(b, type_of(term))
        if not isinstance(dtype, DType) or (isinstance(dtype, StructType) and dtype.bundle):
            raise b.error(
                "the function must return a number, a vector, a matrix or a struct, or a tuple of them"
            )
        values = to_scalars(b, convert(b, term, dtype))
        return from_scalars(dtype, (x if x.type is i1 else b.op(k.ArithmeticFenceOp, x) for x in values))

    def _fold(
        self, step: e.Fold, indices: Sequence[Term], first: Term, function: Term, stride: Term, extent: Term
    ) -> Term:
        b, number, axis = self.b, step.inputs[0], step.axis
        others = make_range(self.scope, operators.binary(b, ast.Add, indices[axis], stride), extent, stride)

        def trip(counter: Value, carried: Sequence[Value]) -> list[Value]:
            position, index = b.position, others.item(Scalar(others.count.dtype, counter))
            terms = self.evaluate(number, [*indices[:axis], index, *indices[axis + 1 :]])
            b.position = position
            pair = [from_scalars(first.dtype, iter(carried)), self._value(self._input(number, terms))]
            return to_scalars(b, self.scope.call(function, pair))

        return from_scalars(first.dtype, iter(b.for_(others.count.value, to_scalars(b, first), trip)))

    def _write(self, step: e.Write | e.Accumulate, element: ArrayRef, term: Term) -> None:
        if isinstance(step, e.Accumulate):
            self._accumulate(element, term)
        elif step.symbol:
            update_element(self.scope, _BINARY[step.symbol], element, lambda: term)
        else:
            arrays.store(self.b, element, term)

    def _accumulate(self, element: ArrayRef, term: Term) -> None:
        b, dtype = self.b, element.stored
        if isinstance(dtype, StructType):
            assert isinstance(term, Struct)
            for name in dtype.fields:
                self._accumulate(arrays.field(b, element, name), term.fields[name])
        elif dtype.leaves[0].scalar.kind != "b":
            update_element(self.scope, ast.Add, element, lambda: term)
        elif isinstance(dtype, TensorType):
            flags = convert(b, term, dtype, f"a value for `{element.name}`")
            assert isinstance(flags, Tensor)
            for cell, flag in zip(np.ndindex(dtype.shape), flags.items, strict=True):
                self._accumulate(arrays.index(b, element, cell), flag)
        else:
            b.if_(to_scalars(b, operators.truth(b, term))[0], lambda: arrays.store(b, element, True))


def _leaves(term: Term) -> list[Term]:
    return [leaf for item in term for leaf in _leaves(item)] if is_tuple(term) else [term]


def _structure(term: Term) -> e.TreeDef:
    return tuple(map(_structure, term)) if is_tuple(term) else None


def _unflatten(structure: e.TreeDef, leaves: Iterator[Term]) -> Term:
    return next(leaves) if structure is None else tuple([_unflatten(part, leaves) for part in structure])
