"""A `CustomOp` inside nested blocks, which differentiate its rules."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from copy import copy as shallow_copy
from typing import Any

from numpy.typing import NDArray

from kerngrad.arrays.array import Array
from kerngrad.arrays.pytree import arrays_in
from kerngrad.autograd import buffers, linearity
from kerngrad.autograd.higher_order import Transpose
from kerngrad.autograd.op_methods import (
    Op,
    attribute_arrays,
    call_rule,
    class_of,
    evaluate,
    float_arrays,
    floats_in,
    frame_of,
    has_rule,
    read_only_copies,
    require_rule,
    shared_copy,
)
from kerngrad.autograd.op_recorder import OpRecorder
from kerngrad.autograd.opaque.host_floats import HostFloats
from kerngrad.autograd.opaque.monitor import OpaqueCallMonitor
from kerngrad.autograd.primitives import Derivatives, Primitive, announce, bind
from kerngrad.autograd.tangent_recorder import TangentRecorder
from kerngrad.autograd.traces import CopyOnWrite
from kerngrad.language.errors import GradientError
from kerngrad.runtime import recorders, tracked, untracked
from kerngrad.runtime.memory import Buffer, View


class NestedApplication(Primitive):
    """One call of `apply` inside nested blocks, as a primitive from its live inputs to its outputs of floats.

    Its `jvp` replays a trace of the op's own rule for the outer blocks. If the op has only a `vjp`, that is
    transposed. Each call of a rule gets a copy of the instance, and what it overwrites is put back.
    """

    def __init__(self, op: Op, around: Sequence[recorders.BlockRecorder]) -> None:
        self.name, self._op = class_of(op).__name__, op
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
        self._replaces_vjp = any(isinstance(each, TangentRecorder) and each.replaces_vjp for each in around)

    @property
    def copies(self) -> list[Array]:
        """The arrays that `eval` was given."""
        return arrays_in(self._structures["vjp"])

    def apply(self, inputs: Any, live: Collection[Buffer], monitor: OpaqueCallMonitor | None) -> Any:
        """Run `eval`, and tell the open blocks."""
        with recorders.hidden():
            copies, pairs = read_only_copies(inputs)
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
            kept, result = evaluate(self._op, copies, varied, monitor)
        own, outputs = floats_in(kept), floats_in(result)
        self._values = [buffers.clone(view.buffer) for view in outputs]
        for view, output, value in zip(own, outputs, self._values, strict=True):
            recorder.note_output(view, output.on(value))
        self._structures, self._views = {"vjp": copies, "jvp": result}, {"vjp": varied, "jvp": outputs}
        return result

    def _note_shared_attributes(self) -> None:
        for array in attribute_arrays(self._op, shared=True):
            if isinstance(array, Array):
                found = [view.buffer for view in array.views if view.buffer.writable]
                self._shared_memory += [(buffer, CopyOnWrite(buffer)) for buffer in found]
            else:
                self._shared_data.append((array, shared_copy(array)))

    # The primitive

    def evaluate(self, inputs: Sequence[Buffer]) -> list[Buffer]:
        return [buffers.clone(value) for value in self._values]

    def vjp(self, inputs: Sequence[Buffer], active: Sequence[int], cotangents: Derivatives) -> Derivatives:
        require_rule(self._op, "vjp")
        self._was_reversed = True
        found = self._untraced("vjp", _dense(cotangents, self._values))
        return {n: found[n] for n in active}

    def jvp(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], tangents: Derivatives) -> Derivatives:
        if not has_rule(self._op, "jvp") and has_rule(self._op, "vjp"):
            return dict(enumerate(self._transposed(inputs, outputs, tangents)))
        require_rule(self._op, "jvp")
        arguments = [*_dense(tangents, inputs), *inputs, *outputs]
        if any(each.use(buffer) for each in recorders.block_recorders() for buffer in arguments):
            found = self._traced("jvp", arguments)
            if self._was_reversed:  # This replay is for the derivative of what `vjp` gave.
                self._require_linear_vjp()
            if self._was_reversed or (self._replaces_vjp and has_rule(self._op, "vjp")):
                self._require_transposes(arguments[: len(inputs)], found)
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
                [frame_of(self._op, "vjp")],
                "Clip or normalize the gradients after backward, and not in the rule.",
            )

    def _require_transposes(self, tangents: Sequence[Buffer], pushed: Sequence[Buffer]) -> None:
        """Raise unless the transpose of `vjp` would have given what `jvp` gave for some tangents."""
        with recorders.hidden():
            agrees = linearity.is_transpose(functools.partial(self._untraced, "vjp"), tangents, pushed)
        if not agrees:
            raise GradientError(
                f"{self.name} has no second derivative, since its jvp and its vjp disagree",
                [frame_of(self._op, "jvp")],
                "Make each the transpose of the other, or drop jvp.",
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

        templates = float_arrays(self._structures[other])
        arguments = [Array(array.dtype, tuple(map(derivative, array.views))) for array in templates]
        pairs = call_rule(op, rule, arguments, self._structures[rule])
        results = {view.buffer: tracked.allocate_like(view.buffer, zero=True) for view in self._views[rule]}
        for view, terms in pairs:
            if view.buffer in results:
                buffers.copy(view.on(results[view.buffer]), terms)
        return list(results.values())


_OTHER_RULE = {"jvp": "vjp", "vjp": "jvp"}


def _dense(derivatives: Derivatives, values: Sequence[Buffer]) -> list[Buffer]:
    """The derivative of each value, with zeros for those that have none."""
    return [derivatives.get(n) or untracked.zeros_like(value) for n, value in enumerate(values)]
