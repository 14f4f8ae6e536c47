"""Calls that Python makes of `kg.grad(f)` and its kin, as launches that the open block records.

On arrays it gives the gradient at each element. On numbers it launches one thread, with `float` as f64.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from kerngrad.arrays.creation import zeros
from kerngrad.arrays.pytree import arrays_in, mapped
from kerngrad.jit.kernel import kernel
from kerngrad.language import types
from kerngrad.language.captures import argument_key
from kerngrad.language.errors import Error, calling_frame
from kerngrad.language.function import Function, func
from kerngrad.language.gradient import Gradient, grad, hessian, jacfwd
from kerngrad.language.types import ArrayBase, ArrayOf, DType
from kerngrad.language.values import StructValue, TensorValue
from kerngrad.ops.host_calls import (
    ElementwiseCall,
    elementwise_calls,
    first_to_compile,
    is_live,
    positional_names,
)
from kerngrad.ops.operands import device_of

__all__ = ["grad", "hessian", "jacfwd"]


def _call(gradient: Gradient, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a `kg.grad(f)` from Python."""
    try:
        bound = gradient.signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{gradient.name}: {error}") from None
    if bound.kwargs.keys() - gradient.by_position(dict.fromkeys(gradient.signature.parameters, ())).keys():
        raise TypeError(f"only a kernel can pass {gradient.name} a keyword-only argument: call it from one")
    bound.apply_defaults()
    positional = gradient.by_position(bound.arguments)
    result_types = tuple(
        _gradient_type(positional[n], gradient.annotations.get(n)) for n in gradient.chosen([*positional])
    )
    result_type = result_types if isinstance(gradient.argnums, tuple) else result_types[0]
    try:
        return _launch(gradient, bound.args, result_type)
    except Error as error:  # The user's call takes the place of the kernel here.
        inner = [frame for frame in error.frames if frame.filename != _call.__code__.co_filename]
        raise type(error)(error.message, [calling_frame(), *inner], error.hint) from None


def _launch(gradient: Gradient, args: tuple[Any, ...], result_type: Any) -> Any:
    """Launch a gradient on each element of its arrays, or in one thread if it takes all of them whole."""

    def once() -> Any:
        if gradient.kind == "grad":
            result = _evaluate(gradient, args, result_type)
        else:  # Only the compiler knows the type of the result. An array of f64 makes `float` that.
            operands = zeros((), types.f64, device=device_of(arrays_in(args)).name), gradient, *args
            result = ElementwiseCall(_called, operands, {}, _called.annotations, whole=True).run()
        return result if is_live(result) else mapped(lambda array: array.item(), result)

    if not arrays_in(args):
        return once()
    # No gradient is by a whole array, so an array in the place of such an argument stands for its elements.
    names, annotations = positional_names(gradient, len(args)), dict[str, object](gradient.annotations)
    for name in gradient.chosen(names):
        if not isinstance(annotations.get(name), ArrayOf):
            annotations[name] = _elements(args[names.index(name)])
    calls = elementwise_calls(gradient, args, {}, annotations)
    attempts = [(call.key(), call.run) for call in calls]
    if not any(call.whole for call in calls):
        return first_to_compile(
            [((gradient.code, gradient.dispatch_key, argument_key(args)), once), *attempts]
        )
    return first_to_compile(attempts)


def _elements(value: Any) -> Any:
    """An annotation that asks for the elements of each array in an argument."""
    return tuple(map(_elements, value)) if isinstance(value, tuple | list) else types.unpinned


def _gradient_type(value: Any, annotation: object) -> Any:
    """The type of a gradient by `value`, or a tuple of such."""
    if isinstance(annotation, DType):
        return annotation
    if isinstance(value, tuple | list):
        parts = annotation if isinstance(annotation, tuple) else ()
        return tuple(
            _gradient_type(item, parts[n] if n < len(parts) else None) for n, item in enumerate(value)
        )
    if isinstance(value, StructValue):
        return value._dtype
    return value.dtype if isinstance(value, TensorValue | ArrayBase) else types.f64  # type: ignore[union-attr]


def _evaluate(function: Function, args: tuple[Any, ...], result_type: Any) -> Any:
    """Compute a function of the arguments in one thread, as a 0-d array or a tuple of such."""
    if isinstance(result_type, tuple):
        return tuple(_evaluate(_item(function, n), args, part) for n, part in enumerate(result_type))
    device = next((each.device for each in args if isinstance(each, ArrayBase)), None)  # type: ignore[attr-defined]
    # No array holds a bundle. The launch refuses a gradient by one.
    result = zeros(
        (), types.f64 if getattr(result_type, "bundle", False) else result_type.pin(types.f64), device=device
    )
    _store[1](function, args, result)
    return result


def _item(function: Function, n: int) -> Function:
    """A func that returns item `n` of the tuple that another returns."""

    def item(*args: Any) -> Any:
        return function(*args)[n]

    return func(item)


@func
def _called(precision: float, function: Any, *args: Any) -> Any:
    return function(*args)


@kernel(precision=types.f64)
def _store(function: Any, args: Any, result: Any) -> None:
    result[()] = function(*args)


Gradient.on_host = _call
