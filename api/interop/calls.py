"""A call of the user's function, as the flat function of arrays that a framework wants to see."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FunctionType
from typing import Any

from kerngrad.arrays import hostdata
from kerngrad.arrays.array import Array
from kerngrad.arrays.pytree import describe, mapped, parts
from kerngrad.autograd.opaque.monitor import Caller, OpaqueCallMonitor
from kerngrad.autograd.opaque.trace import TraceDigest
from kerngrad.interop.captures import CaptureChecker
from kerngrad.jit.shape_inference import infer_shapes
from kerngrad.language.annotations import evaluate
from kerngrad.language.errors import Error, Frame, GradientError, calling_frame
from kerngrad.language.types import ArrayOf, StructType, TensorType
from kerngrad.runtime.memory import View

FlatFunction = Callable[[Sequence[Array]], list[Array]]
"""A function from a list of arrays to a list of arrays, all of scalars."""


class _Placeholder:
    """Stands in a treedef for the leaf of this number."""

    def __init__(self, number: int) -> None:
        self.number = number


def _flatten(value: Any, kind: Any, found: list[Any]) -> Any:
    """Append the leaves of type `kind` to `found`, and return the treedef: `value` with placeholders."""

    def placeholder(leaf: Any) -> _Placeholder:
        found.append(leaf)
        return _Placeholder(len(found) - 1)

    return mapped(placeholder, value, kind)


class FlatCall:
    """A call of the user's function, as a `FlatFunction`.

    It keeps the treedefs of the arguments and of the result, and holds no tensor.
    """

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.name = getattr(fn, "__name__", type(fn).__name__)
        self.frame: Frame | None = None
        """The user's line, if that is not on the stack when the call is made."""
        self._fn = fn
        self._arguments_treedef: Any = (args, kwargs)
        self._result_treedef: Any = None
        self._checker: CaptureChecker | None = None
        self._elements: list[tuple[str, int, TensorType]] | None = None

    def flatten_arguments(self, kind: Any) -> list[Any]:
        """Take the leaves of type `kind` out of the arguments, and return them. Call it once, first."""
        tensors: list[Any] = []
        self._arguments_treedef = _flatten(self._arguments_treedef, kind, tensors)
        return tensors

    def expect_later_runs(self, repeat: Callable[[], object] | None = None) -> None:
        """Get ready to refuse a run in which what the function captures has changed.

        Args:
            repeat: makes the first run again. If there is one, a call that is run only once costs less.
        """
        if self._checker is None:
            frame = self.frame or calling_frame()
            self._checker = CaptureChecker(self.name, self._fn, self._arguments_treedef, frame, repeat)

    @contextlib.contextmanager
    def running(
        self, is_eager: bool, uses_requires_grad: bool, varied: Collection[int] = ()
    ) -> Iterator[FlatFunction]:
        """A context for one run. It gives the function to run, which is this call in an `OpaqueCallMonitor`.

        Args:
            is_eager: whether the run is made while the user's call lasts.
            uses_requires_grad: whether to refuse captured arrays with `requires_grad`.
            varied: the inputs that have derivatives, if nothing records the run.
        """
        trace, caller = TraceDigest() if self._checker else None, Caller.now()

        def flat(arrays: Sequence[Array]) -> list[Array]:  # A batch may call it for each slice.
            monitor = OpaqueCallMonitor(
                self.name,
                in_framework=True,
                uses_requires_grad=uses_requires_grad,
                trace=trace,
                caller=caller,
            )
            views = [array.views[0] for array in arrays]
            with monitor.open(views, [views[n] for n in varied]):
                outputs = self(arrays)
                monitor.check_results([output.views[0] for output in outputs])
            monitor.taint_writes()
            return outputs

        if self._checker and trace:
            with self._checker.checking(trace, is_eager, GradientError if uses_requires_grad else Error):
                yield flat
        else:
            yield flat

    def infer_result_shapes(self, arrays: Sequence[Array], is_eager: bool = True) -> list[View]:
        """Shape inference: the results of a run that skips its launches. Only their shapes mean anything."""
        self.expect_later_runs()
        assert self._checker is not None
        trace, views = TraceDigest(), [array.views[0] for array in arrays]
        monitor = OpaqueCallMonitor(self.name, in_framework=True, trace=trace, infers_shapes=True)
        with (
            self._checker.checking(trace, is_eager),
            infer_shapes(),
            monitor.open(views, views),
        ):
            outputs = [output.views[0] for output in self(arrays)]
            monitor.check_results(outputs)
        monitor.taint_writes()
        return outputs

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        shaped = list(arrays)
        if self._elements is None:
            self._elements = self._annotated()
        for name, number, element in self._elements:
            shaped[number] = _with_element_type(arrays[number], element, name)
        fn = self._checker.function() if self._checker else self._fn
        outputs: list[Array] = self.call_with(fn, shaped, Array)
        for array in outputs:
            if isinstance(array.dtype, StructType):
                raise TypeError(f"{self.name} returned an array of {array.dtype}; return its fields instead")
        return [*map(_as_scalars, outputs)]

    def call_with(self, function: Callable[..., Any], leaves: Sequence[Any], kind: Any) -> list[Any]:
        """Call a function with `leaves` in place of the tensors, and return the leaves of its result."""
        args, kwargs = mapped(
            lambda placeholder: leaves[placeholder.number], self._arguments_treedef, _Placeholder
        )
        found: list[Any] = []
        result = _flatten(function(*args, **kwargs), kind, found)
        if (stray := _non_array_leaf(result)) is not None or not found:
            raise TypeError(
                f"{self.name} must return a {'kg.Array' if kind is Array else kind.__name__}, or a tuple, "
                f"list or dict of them, not {describe(stray)}"
            )
        self._result_treedef = result
        return found

    def unflatten_result(self, tensors: Sequence[Any]) -> Any:
        """What the function last returned, with `tensors` in place of its arrays."""
        return mapped(lambda placeholder: tensors[placeholder.number], self._result_treedef, _Placeholder)

    def _annotated(self) -> list[tuple[str, int, TensorType]]:
        """Each tensor whose parameter asks for vectors or matrices, as its name, number and element type."""
        try:
            signature = _signature(self._fn)
            given = signature.bind(*self._arguments_treedef[0], **self._arguments_treedef[1]).arguments
        except (TypeError, ValueError):  # The call itself will say what is wrong.
            return []
        found, scope = [], getattr(self._fn, "__globals__", {})
        for name, value in given.items():
            if isinstance(value, _Placeholder):
                with contextlib.suppress(NameError):
                    written = evaluate(signature.parameters[name].annotation, scope, {})
                    element = written.dtype if isinstance(written, ArrayOf) else written
                    if isinstance(element, TensorType):
                        found.append((name, value.number, element))
        return found


_signatures: weakref.WeakKeyDictionary[Any, inspect.Signature] = weakref.WeakKeyDictionary()


def _signature(fn: Callable[..., Any]) -> inspect.Signature:
    """`inspect.signature`, which is slow enough to be worth keeping for a plain function."""
    if not isinstance(fn, FunctionType):
        return inspect.signature(fn)
    if (signature := _signatures.get(fn)) is None:
        signature = _signatures[fn] = inspect.signature(fn)
    return signature


def _non_array_leaf(result: Any) -> Any:
    """A leaf of a result that is no array, if any. A framework would take it for a constant."""
    if isinstance(result, _Placeholder):
        return None
    if (inner := parts(result)) is None:
        return result
    return next((found for part in inner.values() if (found := _non_array_leaf(part)) is not None), None)


def _as_scalars(array: Array) -> Array:
    """A view of an array in which the axes of a vector or matrix element are the last ones."""
    (view,) = array.views
    if view.rank == len(view.shape):
        return array
    return Array(view.buffer.scalar, (view.unfolded(),), array)


def _with_element_type(array: Array, element: TensorType, name: str) -> Array:
    """A view of an array of scalars whose last axes make up vectors or matrices."""
    (view,) = array.views
    try:
        rank = len(hostdata.outer_shape(view.shape, element))
    except ValueError as error:
        raise ValueError(f"`{name}`: {error}") from None
    folded = View(view.buffer, view.offset, view.shape, view.strides, rank)
    return Array(element.of(view.buffer.scalar), (folded,), array)
