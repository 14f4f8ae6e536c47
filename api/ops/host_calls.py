"""Calls that Python makes of a `@kg.func` with rules.

Only compiled code knows a rule. So on arrays the function is applied to each element in one launch, which
every mode differentiates as it does any other. On numbers it runs as plain Python.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kerngrad.arrays.array import Array
from kerngrad.arrays.creation import zeros
from kerngrad.arrays.pytree import arrays_in, float_views, mapped
from kerngrad.jit.shape_inference import infer_shapes
from kerngrad.language.captures import argument_key
from kerngrad.language.errors import CompileError, GradientError, calling_frame
from kerngrad.language.function import Function
from kerngrad.language.types import ArrayOf, DType
from kerngrad.ops.elementwise import apply, calling
from kerngrad.ops.fusion import eagerly
from kerngrad.ops.launching import Whole
from kerngrad.ops.operands import device_of, lined_up
from kerngrad.protocol.expressions import TreeDef
from kerngrad.runtime import recorders

_MOST_REMEMBERED = 1024
_UNSUITABLE = (CompileError, TypeError, ValueError)
"""What a launch raises, before it runs, if the types or the shapes of its operands do not suit it."""
_failures: set[object] = set()
"""The keys of the launches that did not compile, each of which would take milliseconds to fail again."""
_elementwise: set[object] = set()
"""The keys of the launches whose functions are known not to mix elements."""
_PROBE = (5,)
"""The shape of the arrays on which `_mixes_elements` runs a function."""


class ElementwiseCall:
    """A call on each element of its arrays, as the operation and the operands of an array expression.

    An array is passed whole to a parameter that is annotated as an array, and with `whole` also to one that
    has no annotation.
    """

    def __init__(
        self,
        function: Function,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        annotations: Mapping[str, object],
        whole: bool,
    ) -> None:
        self.function, self.whole = function, whole
        self._operands: list[Any] = []
        self.is_declared = True
        """Whether an annotation asks for the elements of each array whose elements it takes."""
        names = positional_names(function, len(args))
        pairs = [*zip(names, args, strict=True), *kwargs.items()]
        structure = tuple([self._flatten(value, annotations.get(name)) for name, value in pairs])
        self._operation = calling("call", len(self._operands), structure, tuple(kwargs))
        self.arrays = [each for each in self._operands if isinstance(each, Array)]
        """The arrays whose elements the call takes, as opposed to those that it takes whole."""

    def _flatten(self, value: Any, annotation: object) -> TreeDef:
        """The structure of one argument. Its leaves are appended to the operands."""
        if type(value) in (tuple, list) and arrays_in(value):
            parts = annotation if type(annotation) is tuple else ()
            return tuple(
                [self._flatten(x, parts[n] if n < len(parts) else None) for n, x in enumerate(value)]
            )
        is_whole = isinstance(annotation, ArrayOf) or (self.whole and not isinstance(annotation, DType))
        if isinstance(value, Array) and not (is_whole or isinstance(annotation, DType)):
            self.is_declared = False
        self._operands.append(Whole(value) if is_whole and isinstance(value, Array | np.ndarray) else value)
        return None

    def run(self) -> Any:
        """Launch the call, and return its results as new arrays."""
        return apply(self._operation, [self.function, *lined_up(self._operands, device_of(self.arrays))])

    def key(self) -> object:
        """A cache key that stands for the function and the types of its arguments."""
        keys = [argument_key(x.array) if type(x) is Whole else argument_key(x) for x in self._operands]
        return self.function.code, self.function.dispatch_key, self._operation, self.whole, *keys


def positional_names(function: Function, count: int) -> list[str]:
    """The names of the parameters that take `count` positional arguments, with each of `*args` by itself."""
    parameters = function.signature.parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "")
    return [*names, *(f"{rest}[{n}]" for n in range(count))][:count]


def elementwise_calls(
    function: Function, args: Sequence[Any], kwargs: Mapping[str, Any], annotations: Mapping[str, object]
) -> list[ElementwiseCall]:
    """The ways to call a function on elements: with unannotated arrays passed whole, and then not."""
    calls = [ElementwiseCall(function, args, kwargs, annotations, whole) for whole in (True, False)]
    distinct = calls if len(calls[0].arrays) < len(calls[1].arrays) else calls[:1]
    return [call for call in distinct if call.arrays]


def first_to_compile(attempts: Sequence[tuple[object, Callable[[], Any]]]) -> Any:
    """The result of the first of some launches, each with a key, that suits its function.

    One that has failed before is tried after the others. If all fail, the error is that of the first.
    """
    errors = {}
    for key, attempt in sorted(attempts, key=lambda pair: pair[0] in _failures):
        try:
            return attempt()
        except _UNSUITABLE as error:
            _remember(_failures, key)
            errors[key] = error
    raise errors[attempts[0][0]]


def _remember(keys: set[object], key: object) -> None:
    if len(keys) >= _MOST_REMEMBERED:
        keys.clear()
    keys.add(key)


def is_live(value: Any) -> bool:
    """Whether any array in a structure has a derivative in the open block."""
    return recorders.thread.block is not None and any(
        recorders.carries(view.buffer) and not recorders.is_constant(view.buffer)
        for array in arrays_in(value)
        for view in float_views(array)
    )


def _call(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a func with rules from Python: on each element if that compiles, and otherwise as plain Python."""
    failure = None
    if arrays_in((args, kwargs)):
        attempts = []
        for call in elementwise_calls(function, args, kwargs, function.annotations):
            attempts.append((call.key(), functools.partial(_per_element, call, args, kwargs)))
        if attempts and (recorders.thread.block or any(key not in _failures for key, _ in attempts)):
            try:
                return first_to_compile(attempts)
            except _UNSUITABLE as error:  # It may be written for whole arrays.
                failure = error
    try:
        result = function.interpret(args, kwargs)
    except Exception as error:
        raise error from failure
    if is_live(result):
        raise _rule_lost(function, failure)
    return result


def _per_element(call: ElementwiseCall, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Launch a call on each element, unless the function turns out to be written for whole arrays."""
    if not call.is_declared and (key := call.key()) not in _elementwise:
        if _mixes_elements(call, args, kwargs):
            raise TypeError("it combines the elements of an array that has no annotation")
        _remember(_elementwise, key)
    return call.run()


def _mixes_elements(call: ElementwiseCall, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the body, as Python, does more than work on each element. `x / kg.sum(x)` compiles either way.

    Shape inference runs it on arrays of one shape. Only a body that mixes elements makes an array of another.
    """

    def stand_in(array: Array) -> Array:
        is_taken = any(array is each for each in call.arrays)
        return zeros(_PROBE, array.dtype, array.device) if is_taken else array

    shapes = set()
    # A body that fails, as at a branch on an array, can only mean each element.
    with (
        infer_shapes(lambda view: shapes.add(view.shape[: view.rank])),
        eagerly(),
        contextlib.suppress(Exception),
    ):
        call.function.interpret(*mapped(stand_in, (args, kwargs)))
    return not shapes <= {_PROBE}


def _rule_lost(function: Function, failure: Exception | None) -> GradientError:
    """The error for a func that ran as plain Python, and so without its rule, on a live array."""
    message = f"the rule of `{function.name}` cannot be used, since "
    if failure is None:
        message += "the function reads an array that carries a derivative"
        hint = "Pass the array to a parameter that stands for one of its elements, or kg.detach it."
    else:
        message += f"the function cannot be applied to each element: {getattr(failure, 'message', failure)}"
        hint = (
            "Write it for one element, and annotate its result and any parameter that takes a whole array. "
            "A rule for whole arrays needs a kg.CustomOp."
        )
    return GradientError(message, [calling_frame(), *getattr(failure, "frames", ())], hint)


Function.on_host = _call
