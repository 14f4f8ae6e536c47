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
from kerngrad.ops.elementwise import _count_results
from kerngrad.ops.launching import Results, Whole, launch
from kerngrad.ops.operands import device_of, lined_up
from kerngrad.runtime import recorders

TreeDef = tuple["TreeDef", ...] | None
"""The structure of a result: its nested tuples, with None for each leaf."""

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
    """A call on each element of its arrays, as the code and the operands of an array expression.

        f((x, 2.0), table=t)    ->    function(({argument_0}, {argument_1},), table={argument_2})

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
        texts = [self._text(value, annotations.get(name)) for name, value in zip(names, args, strict=True)]
        texts += [f"{name}={self._text(value, annotations.get(name))}" for name, value in kwargs.items()]
        self._expression = f"function({', '.join(texts)})"
        self.arrays = [each for each in self._operands if isinstance(each, Array)]
        """The arrays whose elements the call takes, as opposed to those that it takes whole."""

    def _text(self, value: Any, annotation: object) -> str:
        """The code for one argument. Its leaves are appended to the operands."""
        if type(value) in (tuple, list) and arrays_in(value):
            parts = annotation if type(annotation) is tuple else ()
            items = [self._text(x, parts[n] if n < len(parts) else None) for n, x in enumerate(value)]
            return f"({''.join(f'{item}, ' for item in items)})"
        is_whole = isinstance(annotation, ArrayOf) or (self.whole and not isinstance(annotation, DType))
        if isinstance(value, Array) and not (is_whole or isinstance(annotation, DType)):
            self.is_declared = False
        self._operands.append(Whole(value) if is_whole and isinstance(value, Array | np.ndarray) else value)  # type: ignore[arg-type]
        return f"{{argument_{len(self._operands) - 1}}}"

    def run(self, treedef: TreeDef) -> Any:
        """Launch the call, and return its results as new arrays in the tuples of `treedef`."""
        device = device_of(self.arrays)
        values = [self.function, *lined_up(self._operands, device)]
        names = ["function", *(f"argument_{n}" for n in range(len(self._operands)))]
        results, leaves = Results(device, values), list[str]()
        lines = [f"{_pattern(treedef, leaves)} = {self._expression}"]
        lines += [f"results[{n}, type({x}).key][{{indices}}] = {x}" for n, x in enumerate(leaves)]
        launch("call", "\n".join(lines), {**dict(zip(names, values, strict=True)), "results": results})
        return _unflatten(treedef, [results.arrays[n] for n in range(len(leaves))])

    def key(self) -> object:
        """A cache key that stands for the function and the types of its arguments."""
        keys = [argument_key(x.array) if type(x) is Whole else argument_key(x) for x in self._operands]
        return self.function.code, self.function.dispatch_key, self._expression, self.whole, *keys


def positional_names(function: Function, count: int) -> list[str]:
    """The names of the parameters that take `count` positional arguments, with each of `*args` by itself."""
    parameters = function.signature.parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "")
    return [*names, *(f"{rest}[{n}]" for n in range(count))][:count]


def _pattern(treedef: TreeDef, leaves: list[str]) -> str:
    """The target of an assignment that unpacks a result. The names in it are appended to `leaves`."""
    if treedef is None:
        leaves.append(f"value{len(leaves)}")
        return leaves[-1]
    return f"({''.join(f'{_pattern(part, leaves)}, ' for part in treedef)})"


def _unflatten(treedef: TreeDef, arrays: list[Array]) -> Any:
    return arrays.pop(0) if treedef is None else tuple([_unflatten(part, arrays) for part in treedef])


def _treedef_of(annotation: object) -> TreeDef:
    return tuple(map(_treedef_of, annotation)) if type(annotation) is tuple else None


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
        treedef, attempts = _result_treedef(function), []
        for call in elementwise_calls(function, args, kwargs, function.annotations):
            attempts.append((call.key(), functools.partial(_per_element, call, treedef, args, kwargs)))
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


def _per_element(
    call: ElementwiseCall, treedef: TreeDef, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Launch a call on each element, unless the function turns out to be written for whole arrays."""
    if not call.is_declared and (key := call.key()) not in _elementwise:
        if _mixes_elements(call, args, kwargs):
            raise TypeError("it combines the elements of an array that has no annotation")
        _remember(_elementwise, key)
    return call.run(treedef)


def _mixes_elements(call: ElementwiseCall, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the body, as Python, does more than work on each element. `x / kg.sum(x)` compiles either way.

    Shape inference runs it on arrays of one shape. Only a body that mixes elements makes an array of another.
    """

    def stand_in(array: Array) -> Array:
        is_taken = any(array is each for each in call.arrays)
        return zeros(_PROBE, array.dtype, array.device) if is_taken else array

    shapes = set()
    # A body that fails, as at a branch on an array, can only mean each element.
    with infer_shapes(lambda view: shapes.add(view.shape[: view.rank])), contextlib.suppress(Exception):
        call.function.interpret(*mapped(stand_in, (args, kwargs)))
    return not shapes <= {_PROBE}


def _result_treedef(function: Function) -> TreeDef:
    """The structure of a function's result, from its annotation or else from its `return` statement."""
    if (declared := function.annotations.get("return")) is not None:
        return _treedef_of(declared)
    return None if (count := _count_results(function)) is None else (None,) * count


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
