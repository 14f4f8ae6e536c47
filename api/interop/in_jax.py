"""`kg.jax_op`, as one primitive whose parameter says what to run: the function, its jvp or its vjp.

XLA may drop, repeat or reorder any of those, so no tape passes between them. A derivative runs the function
again, so each run is checked to be like the first (`captures.py`). The runs of an eager call
all draw the random numbers that were next. One that JAX stages may be run many times, and must seed itself.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from numpy.typing import NDArray

from kerngrad.arrays.array import Array
from kerngrad.arrays.creation import array, asarray
from kerngrad.interop import calls
from kerngrad.interop.calls import FlatCall, FlatFunction
from kerngrad.jit import rng
from kerngrad.language.errors import Error, GradientError
from kerngrad.runtime import recorders
from kerngrad.runtime.cpu.device import CPU
from kerngrad.runtime.devices import get_device

Values = Sequence[Any]


def apply(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    checkpoint: bool,
    result_shapes: Callable[..., Any] | None,
) -> Any:
    """Make one call of a `kg.jax_op`, by binding the primitive to the arrays among its arguments."""
    call = FlatCall(fn, args, kwargs)
    # NumPy data is copied, since it may change before the run.
    tensors = call.flatten_arguments((jax.Array, np.ndarray, np.floating))
    inputs = [x if isinstance(x, jax.Array) else jax.numpy.asarray(np.array(x)) for x in tensors]
    for each in inputs:
        if each.dtype not in (np.float32, np.float64, bool) and not jax.dtypes.issubdtype(
            each.dtype, np.integer
        ):
            raise TypeError(f"kerngrad has no type for an array of {each.dtype}; convert it with astype")
    site = _Site(call, checkpoint, result_shapes)
    results = _primitive.bind(*inputs, stage=_Primal(site))
    if site.draws and site.shared_by > 0:
        raise rng.repeated_draws("each slice of a vmap")
    return call.unflatten_result(results)


class _Site:
    """One call of a `kg.jax_op`, whose state the `_Stage`s of its value and of its derivatives share.

    Attributes:
        draws: whether it has drawn from the stream that all calls share.
        shared_by: how many `vmap`s run it once for all their slices, other than to map its tangents.
    """

    def __init__(self, call: FlatCall, checkpoint: bool, result_shapes: Callable[..., Any] | None) -> None:
        self.call, self.checkpoint = call, checkpoint
        self.draws, self.shared_by = False, 0
        self.declared: Values | None = None
        """The shapes of its results, if it has been staged."""
        self._result_shapes = result_shapes
        self._state = rng.save()
        self._has_run = False

    @contextlib.contextmanager
    def running(self, differentiated: bool, varied: Sequence[int] = ()) -> Iterator[FlatFunction]:
        """A context for one run of the function. Only an eager run advances the random numbers."""
        is_eager, self._has_run = not self._has_run and self.declared is None, True
        with self.call.running(is_eager, differentiated, varied) as flat, rng.private_state(self._state):
            yield flat
            end, self.draws = rng.save(), rng.has_drawn_since(self._state)
        if is_eager and rng.save() == self._state:
            rng.restore(end)

    def shapes(self, inputs: Values) -> Values:
        """The shapes and types of the results, which JAX asks for when it stages the call."""
        if self.declared is None:
            self.call.expect_later_runs()
            self._state = rng.UNSEEDED
            found: Values
            if self._result_shapes:
                found = self.call.call_with(self._result_shapes, [*map(_shape, inputs)], jax.ShapeDtypeStruct)
            else:
                found = self._infer_shapes(inputs)
            self.declared = [*map(_shape, found)]
        return self.declared

    def _infer_shapes(self, inputs: Values) -> Values:
        """The shapes and types of the results, from a run on zeros that skips its launches."""
        try:
            with rng.private_state(self._state):
                views = self.call.infer_result_shapes(
                    _shared([np.zeros(each.shape, each.dtype) for each in inputs])
                )
        except Exception as error:
            if not isinstance(error, Error | TypeError):
                error.add_note(
                    f"To learn the shapes of its results, {self.call.name} was run on zeros and with no"
                    " launches. If it needs real values, pass result_shapes to kg.jax_op."
                )
            raise
        return [jax.ShapeDtypeStruct(view.shape, view.buffer.scalar.numpy) for view in views]


class _Stage:
    """The primitive's parameter, which says what one use of the primitive computes."""

    site: _Site

    def shapes(self, inputs: Values) -> Values:
        raise NotImplementedError

    def run(self, inputs: Values) -> list[NDArray[Any]]:
        raise NotImplementedError


class _Primal(_Stage):
    """Computes the outputs from the inputs. `varied` has the inputs by which JAX differentiates it."""

    def __init__(self, site: _Site, varied: Sequence[int] = ()) -> None:
        self.site, self.varied = site, varied

    def __repr__(self) -> str:
        return self.site.call.name

    def shapes(self, inputs: Values) -> Values:
        return self.site.shapes(inputs)

    def run(self, inputs: Values) -> list[NDArray[Any]]:
        with self.site.running(bool(self.varied), self.varied) as flat:
            results = [*map(_on_host, calls.run(flat, _shared(inputs))[0])]
        if (declared := self.site.declared) is not None and (found := [*map(_shape, results)]) != declared:
            raise ValueError(
                f"{self} returned {found}, but {declared} when it was traced. JAX "
                "needs shapes that do not depend on values. To declare them, pass result_shapes to kg.jax_op."
            )
        return results


class _Linear(_Stage):
    """The jvp, or if `transposed` the vjp. Both take the function's inputs first.

    The jvp maps the tangents of the `chosen` inputs to those of the outputs that hold floats.
    """

    def __init__(
        self, site: _Site, inputs: int, chosen: Sequence[int], outputs: Values, transposed: bool = False
    ) -> None:
        self.site, self.chosen, self.outputs, self.transposed = site, chosen, outputs, transposed
        self.inputs = inputs
        """How many inputs the function has."""

    def __repr__(self) -> str:
        return f"{'vjp' if self.transposed else 'jvp'}({self.site.call.name})"

    def shapes(self, inputs: Values) -> Values:
        if self.transposed:
            return [_shape(inputs[n]) for n in self.chosen]
        return [output for output in self.outputs if _is_float(output)]

    def run(self, inputs: Values) -> list[NDArray[Any]]:
        arrays, seeds = inputs[: self.inputs], _shared(inputs[self.inputs :])
        with self.site.running(True) as flat:
            if not self.transposed:
                results, _ = calls.run(calls.with_tangents(flat, self.chosen), _shared(arrays) + seeds)
                return [*map(_on_host, results[len(self.outputs) :])]
            _, recorded = calls.run(flat, _shared(arrays), self.chosen, self.site.checkpoint)
        assert recorded is not None
        gradients = recorded.gradients([seeds.pop(0) if _is_float(o) else None for o in self.outputs], False)
        return [_on_host(gradients[n]) for n in self.chosen]


def _shape(value: Any) -> Any:
    return jax.ShapeDtypeStruct(value.shape, jax.dtypes.canonicalize_dtype(value.dtype))


def _is_float(value: Any) -> bool:
    return bool(value.dtype.kind == "f")


def _shared(values: Values) -> list[Array]:
    """Arrays with JAX's values. Those are in host memory, so for another default device they are copied."""
    with recorders.hidden():
        return [(asarray if get_device() is CPU else array)(np.asarray(value)) for value in values]


def _on_host(result: Array) -> NDArray[Any]:
    data = np.asarray(result)
    return data.astype(jax.dtypes.canonicalize_dtype(data.dtype), copy=False)


# The rules of the primitive


def _impl(*inputs: Any, stage: _Stage) -> Values:
    return [jax.device_put(result) for result in stage.run(inputs)]


def _abstract_eval(*inputs: Any, stage: _Stage) -> Values:
    return [jax.core.ShapedArray(each.shape, each.dtype) for each in stage.shapes(inputs)]


def _call_back(*inputs: Any, stage: _Stage) -> Any:
    """The lowering: compiled code calls back into Python."""
    return jax.pure_callback(lambda *values: stage.run(values), list(stage.shapes(inputs)), *inputs)


def _jvp(inputs: Values, tangents: Values, *, stage: _Stage) -> tuple[Values, Values]:
    """The jvp rule. The tangents come from a `_Linear` use of the primitive, which JAX can transpose."""
    if not isinstance(stage, _Primal):
        raise GradientError("JAX cannot take a second derivative of a kg.jax_op", hint="Use kg.hvp.")
    chosen = [n for n, each in enumerate(tangents) if type(each) is not ad.Zero and _is_float(inputs[n])]
    stage.site.call.expect_later_runs()
    results = _primitive.bind(*inputs, stage=_Primal(stage.site, [*stage.varied, *chosen]))
    found = []
    if chosen and any(map(_is_float, results)):
        linear = _Linear(stage.site, len(inputs), chosen, [*map(_shape, results)])
        found = list(_primitive.bind(*inputs, *[tangents[n] for n in chosen], stage=linear))
    return results, [
        found.pop(0) if found and _is_float(each) else ad.Zero(jax.typeof(each).to_tangent_aval())
        for each in results
    ]


def _transpose(seeds: Values, *operands: Any, stage: _Linear) -> Values:
    """The transpose rule, which turns a jvp into a vjp, and back."""
    fixed, tangents = operands[: stage.inputs], operands[stage.inputs :]
    transposed = _Linear(stage.site, stage.inputs, stage.chosen, stage.outputs, not stage.transposed)
    found = _primitive.bind(*fixed, *map(ad.instantiate_zeros, seeds), stage=transposed)
    pairs = zip(found, tangents, strict=True)
    return [None] * len(fixed) + [each if ad.is_undefined_primal(t) else None for each, t in pairs]


def _batch(_: Any, inputs: Values, axes: Values, *, stage: _Stage) -> tuple[Values, Sequence[int | None]]:
    """The batching rule, which runs one slice after another. JAX calls it even if nothing is mapped."""
    if all(axis is None for axis in axes):
        stage.site.shared_by += isinstance(stage, _Primal)
        results = _primitive.bind(*inputs, stage=stage)
        return results, [None] * len(results)
    if isinstance(stage, _Linear) and all(axis is None for axis in axes[: stage.inputs]):
        stage.site.shared_by -= 1  # as in `jacfwd`, whose columns must see the same draws

    def one(slices: dict[int, Any]) -> Any:
        return _primitive.bind(*[slices.get(n, each) for n, each in enumerate(inputs)], stage=stage)

    batches = {n: jax.numpy.moveaxis(inputs[n], axis, 0) for n, axis in enumerate(axes) if axis is not None}
    results = jax.lax.map(one, batches)
    return results, [0] * len(results)


_primitive = Primitive("kerngrad")
_primitive.multiple_results = True
_primitive.def_impl(_impl)
_primitive.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_primitive, mlir.lower_fun(_call_back, multiple_results=True))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch
