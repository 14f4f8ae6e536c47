"""`kg.CustomOp`: an operation on the host, with derivative rules of its own."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Collection, Sequence
from copy import copy as shallow_copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerngrad.arrays.array import Array
from kerngrad.arrays.creation import zeros_like
from kerngrad.arrays.pytree import arrays_in, describe, float_views, mapped
from kerngrad.autograd import buffers, linearity
from kerngrad.autograd.checksums import checksum
from kerngrad.autograd.cotangents import Cotangents
from kerngrad.autograd.higher_order import Transpose
from kerngrad.autograd.nodes import HostCall, Node, is_finite
from kerngrad.autograd.op_recorder import OpRecorder
from kerngrad.autograd.opaque.host_floats import HostFloats
from kerngrad.autograd.opaque.monitor import OpaqueCallMonitor
from kerngrad.autograd.primitives import Derivatives, Primitive, announce, bind
from kerngrad.autograd.traces import CopyOnWrite
from kerngrad.language.errors import Frame, GradientError
from kerngrad.runtime import graph, recorders, tracked, untracked
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.monitor import blocks


class CustomOp:
    """Subclass it with `eval`, and `vjp` for reverse mode or `jvp` for forward mode. Then call `apply`.

    The methods may launch kernels, run a tape or call NumPy. Each call of `apply` makes one instance, so
    `eval` may keep on `self` what the rules need. Second derivatives are those of the rules' launches.

    The rules take one array for each output or input that holds floats, and return one for each input or
    output that does, in a tuple if there are several. None stands for zeros.
    """

    def eval(self, *inputs: Any) -> Any:
        """Return an array or a tuple. Arrays come as read-only copies, which later writes cannot change."""
        raise NotImplementedError(f"{type(self).__name__} must define eval")

    def vjp(self, *output_grads: Array) -> Any:
        """Return the gradients of the inputs."""
        raise NotImplementedError

    def jvp(self, *input_duals: Array) -> Any:
        """Return the tangents of the outputs."""
        raise NotImplementedError

    @classmethod
    def apply(cls, *inputs: Any) -> Any:
        """Run `eval`, and let the open `Tape` or `FwdMode` use the rules."""
        chain, arrays = list(recorders.block_recorders()), _float_arrays(inputs)
        tracked.check_use(sources := [view for array in arrays for view in float_views(array)])
        used = {view.buffer for each in chain for view in sources if each.use(view.buffer)}
        live = [view for view in sources if view.buffer in used and not recorders.is_constant(view.buffer)]
        op, levels = cls(), [each for each in chain if each.differentiates]
        is_nested = bool(live) and (len(levels) > 1 or any(each.needs_primitives for each in levels))
        if live and not is_nested and any(each.tangent_order for each in levels):
            # A framework's Hessian also takes the value's tangent, for which a transposed `vjp` must do.
            is_nested = recorders.thread.opaque_call is not None and not _has_rule(op, "jvp")
            _require_rule(op, "vjp" if is_nested and _has_rule(op, "vjp") else "jvp")
        monitor = OpaqueCallMonitor(f"{cls.__name__}.eval", in_framework=False) if chain else None
        private: list[Array] = []
        if is_nested:
            application = _NestedApplication(op, chain)
            result = application.apply(inputs, {view.buffer for view in live}, monitor)
            private += application.copies
        else:
            with recorders.hidden():
                copies, pairs = _read_only_copies(inputs)
                varied = [copy for view, copy in pairs if view in live]
                result = _evaluate(op, copies, varied, monitor)[1]
            del copies
        if monitor:
            private += [
                *arrays_in(result),
                *(each for each in _attribute_arrays(op, shared=False) if isinstance(each, Array)),
            ]
            monitor.taint_writes({view.buffer for array in private for view in array.views})
        if live and not is_nested:
            recorders.submit(_Application(op, inputs, live, result))
        for each in chain:
            if isinstance(each, OpRecorder):
                each.note_opaque_results([v.buffer for array in arrays_in(result) for v in array.views])
        if len(blocks.open) > bool(chain):
            tracked.note_results(
                sources, [v.buffer for each in _float_arrays(result) for v in float_views(each)]
            )
        return result


def _read_only_copies(inputs: Any) -> tuple[Any, list[tuple[View, View]]]:
    """The inputs with a read-only copy in place of each array, and each view paired with that of its copy."""
    pairs: list[tuple[View, View]] = []

    def read_only(array: Array) -> Array:
        copy = array.copy()
        for view in copy.views:
            view.buffer.foreign, view.buffer.writable = True, False
        pairs.extend(zip(array.views, copy.views, strict=True))
        return copy

    return mapped(read_only, inputs), pairs


def _evaluate(
    op: CustomOp, copies: Any, varied: list[View], monitor: OpaqueCallMonitor | None
) -> tuple[Any, Any]:
    """Run `eval`, and return its result twice: as it is, and as copies, since the instance may keep it."""
    arguments = [view for array in arrays_in(copies) for view in array.views]
    with monitor.open(arguments, varied) if monitor else contextlib.nullcontext():
        result = op.eval(*copies)
        if not arrays_in(result):
            raise TypeError(f"{type(op).__name__}.eval must return kg.Arrays, not {describe(result)}")
        with recorders.hidden():
            return result, mapped(Array.copy, result)


def _attribute_arrays(op: CustomOp, shared: bool) -> list[Array | NDArray[Any]]:
    """The arrays among an op's attributes: if `shared` those that others can reach too, else the rest."""
    found, attributes = [], vars(op)
    for name in [name for name, value in attributes.items() if isinstance(value, Array | np.ndarray)]:
        base = attributes[name]._base if isinstance(attributes[name], Array) else attributes[name].base
        # A private one has two references here: that of the instance, and the argument.
        if shared == (base is not None or sys.getrefcount(attributes[name]) > 2):
            found.append(attributes[name])
    return found


def _float_arrays(value: Any) -> list[Array]:
    """The arrays that hold floats, in order, and as often as they occur."""
    found: list[Array] = []
    mapped(lambda array: found.append(array) or array, value)  # type: ignore[func-returns-value]
    return [array for array in found if float_views(array)]


_copies: weakref.WeakValueDictionary[int, Array | NDArray[Any]] = weakref.WeakValueDictionary()
"""The latest copy of each array, by the array's id. All nodes that find the array unchanged share it."""


def _fingerprint(array: Array | NDArray[Any]) -> object:
    """A value that changes with an array's type, shape or contents."""
    if isinstance(array, Array):
        return array.dtype, array.device, [(view.shape, checksum(view)) for view in array.views]
    return array.dtype, array.shape, 0 if array.dtype.hasobject else checksum(array)


def _shared_copy(array: Array | NDArray[Any]) -> Any:
    """A copy of an array, which is an earlier one if the array has not changed since."""
    copy = _copies.get(id(array))
    if type(copy) is not type(array) or _fingerprint(copy) != _fingerprint(array):
        with recorders.paused():
            copy = _copies[id(array)] = array.copy()
    return copy


class _SavedAttribute:
    """What an array on an op's instance held after `eval`. Others may overwrite it before `vjp` reads it."""

    def __init__(self, array: Array | NDArray[Any]) -> None:
        self.array = array
        self._copy, self._contents = None, dict[Buffer, CopyOnWrite]()
        if isinstance(array, Array) and recorders.is_repeated():  # A graph goes by writes, and not by values.
            self._contents = {v.buffer: CopyOnWrite(v.buffer) for v in array.views if v.buffer.writable}
        else:
            self._copy = _shared_copy(array)

    def if_overwritten(self) -> Any:
        """An array with what this one held, or None if it still does."""
        array = self.array
        if self._copy is not None:
            if _fingerprint(array) == _fingerprint(self._copy):
                return None
            graph.refuse("a change to NumPy data that a CustomOp has kept", "Keep a kg.Array instead.")
            return self._copy
        assert isinstance(array, Array)
        moved = {buffer: each.buffer for buffer, each in self._contents.items() if each.buffer is not buffer}
        views = [view.on(moved.get(view.buffer, view.buffer)) for view in array.views]
        return Array(array.dtype, tuple(views)) if moved else None


def _frame(op: CustomOp, method: str = "eval") -> Frame:
    """The source location of one of an op's methods, for an error."""
    code = getattr(getattr(type(op), method), "__code__", CustomOp.eval.__code__)
    return Frame(code.co_filename, code.co_firstlineno, 1, method)


def _has_rule(op: CustomOp, rule: str) -> bool:
    return getattr(type(op), rule) is not getattr(CustomOp, rule)


def _require_rule(op: CustomOp, rule: str) -> None:
    if not _has_rule(op, rule):
        mode = "forward" if rule == "jvp" else "reverse"
        message = f"a derivative passes through {type(op).__name__}, which has no rule for {mode} mode"
        raise GradientError(message, [_frame(op)], f"Give it a method `{rule}`.")


def _call_rule(op: CustomOp, rule: str, arguments: Sequence[Array], wanted: Any) -> list[tuple[View, View]]:
    """Run `vjp` or `jvp`, and pair each view of floats in `wanted` with the derivative returned for it."""
    result, targets = getattr(op, rule)(*arguments), _float_arrays(wanted)
    results = list(result) if isinstance(result, list | tuple) else [result]
    if len(results) != len(targets) and isinstance(wanted, tuple) and len(results) == len(wanted):
        results = [
            r for r, each in zip(results, wanted, strict=True) if _float_arrays(each)
        ]  # one for every input
    what = f"{type(op).__name__}.{rule}"
    if len(results) != len(targets):
        message = f"{what} returned {len(results)} derivatives for {len(targets)} arrays that hold floats"
        raise GradientError(message, [_frame(op, rule)], "Return one for each, or None for zeros.")
    pairs: list[tuple[View, View]] = []
    for target, data in zip(targets, results, strict=True):
        if data is not None:
            shape = data.views[0].shape if isinstance(data, Array) else getattr(data, "shape", None)
            if shape != target.views[0].shape:
                message = f"{what} returned {describe(data)} for {describe(target)}"
                raise GradientError(message, [_frame(op, rule)], "A derivative has the shape of its array.")
            (staged := zeros_like(target)).assign(data)
            pairs += zip(float_views(target), float_views(staged), strict=True)
    return pairs


class _Application(HostCall):
    """One call of `apply` through which a derivative passes. `live` has the inputs' views that carry one."""

    __slots__ = ("inputs", "live", "op", "result")

    def __init__(self, op: CustomOp, inputs: Any, live: list[View], result: Any) -> None:
        self.op, self.inputs, self.live, self.result = op, inputs, live, result

    def node(self) -> Node:
        return _CustomNode(self.op, self.inputs, self.live, _float_arrays(self.result))

    def push_tangents(self, tangent_of: Callable[[View], View]) -> None:
        op, inputs = self.op, _float_arrays(self.inputs)
        with recorders.hidden():
            duals = [zeros_like(array) for array in inputs]
            for array, dual in zip(inputs, duals, strict=True):
                for view, target in zip(array.views, dual.views, strict=True):
                    if view in self.live:
                        tracked.copy(target, tangent_of(view))
            for view, dual_view in _call_rule(op, "jvp", duals, self.result):
                tracked.copy(tangent_of(view), dual_view)


class _CustomNode(Node):
    """The node of an `_Application`, whose adjoint is the `vjp` rule."""

    __slots__ = ("inputs", "live", "op", "outputs", "saved")

    def __init__(self, op: CustomOp, inputs: Any, live: list[View], outputs: list[Array]) -> None:
        self.op = op
        self.inputs = mapped(lambda array: array[...], inputs)  # The user's lists may change.
        self.live = {view.buffer for view in live}
        self.outputs = outputs
        self.saved = [_SavedAttribute(array) for array in _attribute_arrays(op, shared=True)]
        self.killed = [view.buffer for array in outputs for view in float_views(array)]

    def views(self) -> Sequence[View]:
        return [view for array in (*_float_arrays(self.inputs), *self.outputs) for view in array.views]

    def plan(self, needed: set[Buffer]) -> bool:
        if needed.isdisjoint(self.killed):
            return False
        _require_rule(self.op, "vjp")
        for saved in self.saved:
            if (copy := saved.if_overwritten()) is not None:
                with recorders.paused():  # The rule may write to it, and other nodes may share the copy.
                    names = [name for name, value in vars(self.op).items() if value is saved.array]
                    vars(self.op).update({name: copy.copy() for name in names})
        self.saved = []
        needed.update(self.live)
        return True

    def reverse(self, cotangents: Cotangents) -> None:
        with recorders.hidden():
            grads = [zeros_like(array) for array in self.outputs]
            for array, grad in zip(self.outputs, grads, strict=True):
                for view, target in zip(float_views(array), float_views(grad), strict=True):
                    tracked.copy(target, cotangents.shadow(view))
            for view, terms in _call_rule(self.op, "vjp", grads, self.inputs):
                if view.buffer in self.live:
                    if cotangents.check_nan and not is_finite(terms):
                        message = (
                            f"{type(self.op).__name__}.vjp returned a derivative that is NaN or infinite"
                        )
                        raise GradientError(message, [_frame(self.op, "vjp")])
                    untracked.add(cotangents.shadow(view), terms)


class _NestedApplication(Primitive):
    """One call of `apply` inside nested blocks, as a primitive from its live inputs to its outputs of floats.

    Its `jvp` replays a trace of the op's own rule for the outer blocks. If the op has only a `vjp`, that is
    transposed. Each call of a rule gets a copy of the instance, and what it overwrites is put back.
    """

    def __init__(self, op: CustomOp, around: Sequence[recorders.BlockRecorder]) -> None:
        self.name, self._op = type(op).__name__, op
        self._recorder = OpRecorder(self.name, around)
        self._structures: dict[str, Any] = {}
        """What each rule returns derivatives for: the copies of the inputs, or of the result."""
        self._views: dict[str, list[View]] = {}
        """The views of those that are the primitive's inputs or outputs."""
        self._values: list[Buffer] = []
        self._shared_memory: list[tuple[Buffer, CopyOnWrite]] = []
        self._shared_data: list[tuple[NDArray[Any], NDArray[Any]]] = []
        """What others may overwrite of the instance's attributes, each with what it held after `eval`."""
        self._is_linear = self._was_reversed = False

    @property
    def copies(self) -> list[Array]:
        """The arrays that `eval` was given."""
        return arrays_in(self._structures["vjp"])

    def apply(self, inputs: Any, live: Collection[Buffer], monitor: OpaqueCallMonitor | None) -> Any:
        """Run `eval`, and tell the open blocks."""
        recorders.enclosing_block()
        with recorders.hidden():
            copies, pairs = _read_only_copies(inputs)
        pairs = [
            (view, copy) for view, copy in pairs if view.buffer in live and view.buffer.scalar.kind == "f"
        ]
        arguments = [tracked.allocate_like(copy.buffer, zero=False) for _, copy in pairs]
        for (view, copy), argument in zip(pairs, arguments, strict=True):
            buffers.copy(copy.on(argument), view)
        with recorders.hidden():
            result = self._trace_eval(copies, [copy for _, copy in pairs], monitor)
        self._note_shared_attributes()
        announce(self, arguments, self._values)
        for view, value in zip(self._views["jvp"], self._values, strict=True):
            buffers.copy(view, view.on(value))
        return result

    def _trace_eval(self, copies: Any, varied: list[View], monitor: OpaqueCallMonitor | None) -> Any:
        recorder, given = self._recorder, [view.buffer for array in arrays_in(copies) for view in array.views]
        host_floats = functools.partial(HostFloats, self._op, copies)
        with recorder.evaluating(given, [view.buffer for view in varied], host_floats):
            kept, result = _evaluate(self._op, copies, varied, monitor)
        own, outputs = ([v for each in _float_arrays(x) for v in float_views(each)] for x in (kept, result))
        self._values = [buffers.clone(view.buffer) for view in outputs]
        for view, output, value in zip(own, outputs, self._values, strict=True):
            recorder.note_output(view, output.on(value))
        self._structures, self._views = {"vjp": copies, "jvp": result}, {"vjp": varied, "jvp": outputs}
        return result

    def _note_shared_attributes(self) -> None:
        for array in _attribute_arrays(self._op, shared=True):
            if isinstance(array, Array):
                found = [view.buffer for view in array.views if view.buffer.writable]
                self._shared_memory += [(buffer, CopyOnWrite(buffer)) for buffer in found]
            else:
                self._shared_data.append((array, _shared_copy(array)))

    # The primitive

    def evaluate(self, inputs: Sequence[Buffer]) -> list[Buffer]:
        return [buffers.clone(value) for value in self._values]

    def vjp(self, inputs: Sequence[Buffer], active: Sequence[int], cotangents: Derivatives) -> Derivatives:
        _require_rule(self._op, "vjp")
        self._was_reversed = True
        found = self._untraced("vjp", _dense(cotangents, self._values))
        return {n: found[n] for n in active}

    def jvp(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], tangents: Derivatives) -> Derivatives:
        if not _has_rule(self._op, "jvp") and _has_rule(self._op, "vjp"):
            return dict(enumerate(self._transposed(inputs, outputs, tangents)))
        _require_rule(self._op, "jvp")
        arguments = [*_dense(tangents, inputs), *inputs, *outputs]
        if any(each.use(buffer) for each in recorders.block_recorders() for buffer in arguments):
            found = self._traced("jvp", arguments)
            if self._was_reversed:  # This replay is for the derivative of what `vjp` gave.
                self._require_linear_vjp()
            return dict(enumerate(found))
        return dict(enumerate(self._untraced("jvp", arguments[: len(inputs)])))

    def _transposed(
        self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], tangents: Derivatives
    ) -> list[Buffer]:
        """The tangents of the outputs, as the gradient of `<vjp(g), tangents>` by `g`."""
        arguments = [*linearity.probes(outputs), *inputs, *outputs]
        rule, by = functools.partial(self._traced, "vjp"), range(len(outputs))
        transpose = Transpose(rule, len(arguments), len(inputs), by, list(tangents))
        found = bind(transpose, [*arguments, *tangents.values()])
        self._require_linear_vjp()
        return found

    def _require_linear_vjp(self) -> None:
        """Raise unless forward mode can stand for the transpose of `vjp`."""
        with recorders.hidden():
            rule = functools.partial(self._untraced, "vjp")
            self._is_linear = self._is_linear or linearity.is_linear(rule, self._values)
        if not self._is_linear:
            raise GradientError(
                f"{self.name} has no second derivative, since its vjp is not linear in its arguments",
                [_frame(self._op, "vjp")],
                "Clip or normalize the gradients after backward, and not in the rule.",
            )

    # The rules, as functions of buffers

    def _traced(self, rule: str, arguments: Sequence[Buffer]) -> list[Buffer]:
        """A rule that the open blocks differentiate. It takes its derivatives, the inputs and outputs."""
        given = arguments[: len(self._views[_OTHER_RULE[rule]])]
        replay, host_read = self._recorder.trace_rule(functools.partial(self._call, rule, given), given)
        if host_read and rule == "vjp":  # Its launches may suit only the values that it was given.
            raise self._recorder.host_error(host_read)
        return replay(arguments)

    def _untraced(self, rule: str, derivatives: Sequence[Buffer]) -> list[Buffer]:
        with recorders.hidden(), self._recorder.undoing():
            return self._call(rule, derivatives)

    def _call(self, rule: str, derivatives: Sequence[Buffer]) -> list[Buffer]:
        """Run a rule on the instance as `eval` left it."""
        op = shallow_copy(self._op)
        for buffer, contents in self._shared_memory:
            if contents.buffer is not buffer:
                untracked.copy(buffer.whole(), contents.buffer.whole())
        for data, saved in self._shared_data:
            vars(op).update({name: saved.copy() for name, value in vars(op).items() if value is data})
        other = _OTHER_RULE[rule]
        known = {view.buffer: each for view, each in zip(self._views[other], derivatives, strict=True)}

        def derivative(view: View) -> View:
            found = known.get(view.buffer)
            return view.on(buffers.clone(found) if found else tracked.allocate_like(view.buffer, zero=True))

        templates = _float_arrays(self._structures[other])
        arguments = [Array(array.dtype, tuple(map(derivative, array.views))) for array in templates]
        pairs = _call_rule(op, rule, arguments, self._structures[rule])
        results = {view.buffer: tracked.allocate_like(view.buffer, zero=True) for view in self._views[rule]}
        for view, terms in pairs:
            if view.buffer in results:
                buffers.copy(view.on(results[view.buffer]), terms)
        return list(results.values())


_OTHER_RULE = {"jvp": "vjp", "vjp": "jvp"}


def _dense(derivatives: Derivatives, values: Sequence[Buffer]) -> list[Buffer]:
    """The derivative of each value, with zeros for those that have none."""
    return [derivatives.get(n) or untracked.zeros_like(value) for n, value in enumerate(values)]
