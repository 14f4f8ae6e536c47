"""`kg.CustomOp`: an operation on the host, with derivative rules of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from kerngrad.arrays.array import Array
from kerngrad.arrays.creation import zeros_like
from kerngrad.arrays.pytree import arrays_in, float_views, mapped
from kerngrad.autograd.batching.custom_ops import BatchedOp
from kerngrad.autograd.batching.inner_blocks import open_batches
from kerngrad.autograd.cotangents import Cotangents
from kerngrad.autograd.nested_op import NestedApplication
from kerngrad.autograd.nodes import HostCall, Node, is_finite
from kerngrad.autograd.op_methods import (
    Op,
    attribute_arrays,
    call_rule,
    class_of,
    evaluate,
    fingerprint,
    float_arrays,
    floats_in,
    frame_of,
    has_rule,
    read_only_copies,
    require_rule,
    shared_copy,
)
from kerngrad.autograd.op_recorder import OpRecorder
from kerngrad.autograd.opaque.monitor import OpaqueCallMonitor
from kerngrad.autograd.traces import CopyOnWrite
from kerngrad.language.errors import GradientError
from kerngrad.runtime import graph, recorders, tracked, untracked
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.monitor import blocks


class CustomOp(Op):
    """Subclass it with `eval`, and `vjp` for reverse mode or `jvp` for forward mode. Then call `apply`.

    The methods may launch kernels, run a tape or call NumPy. Each call of `apply` makes one instance, so
    `eval` may keep on `self` what the rules need. Second derivatives are those of the rules' launches.

    The rules take one array for each output or input that holds floats, and return one for each input or
    output that does, in a tuple if there are several. None stands for zeros.
    """

    @classmethod
    def apply(cls, *inputs: Any) -> Any:
        """Run `eval`, and let the open `Tape` or `FwdMode` use the rules."""
        chain, sources = list(recorders.block_recorders()), floats_in(inputs)
        tracked.check_use(sources)
        used = {view.buffer for each in chain for view in sources if each.use(view.buffer)}
        live = [view for view in sources if view.buffer in used and not recorders.is_constant(view.buffer)]
        op, levels = cls(), [each for each in chain if each.differentiates]
        is_nested = bool(live) and (len(levels) > 1 or any(each.needs_primitives for each in levels))
        if live and not is_nested and any(each.tangent_order for each in levels):
            # A framework's Hessian also takes the value's tangent, for which a transposed `vjp` must do.
            is_nested = recorders.thread.opaque_call is not None and not has_rule(op, "jvp")
            require_rule(op, "vjp" if is_nested and has_rule(op, "vjp") else "jvp")
        monitor = OpaqueCallMonitor(f"{cls.__name__}.eval", in_framework=False) if chain else None
        private: list[Array] = []
        if is_nested:
            result, private = _apply_nested(op, inputs, live, monitor)
        else:
            with recorders.hidden():
                copies, pairs = read_only_copies(inputs)
                varied = [copy for view, copy in pairs if view in live]
                result = evaluate(op, copies, varied, monitor)[1]
            del copies
        if monitor:
            private += [
                *arrays_in(result),
                *(each for each in attribute_arrays(op, shared=False) if isinstance(each, Array)),
            ]
            monitor.taint_writes({view.buffer for array in private for view in array.views})
        if live and not is_nested:
            _announce(op, inputs, live, result)
        for each in chain:
            if isinstance(each, OpRecorder):
                each.note_opaque_results([v.buffer for array in arrays_in(result) for v in array.views])
        if len(blocks.open) > bool(chain):
            tracked.note_results(sources, [view.buffer for view in floats_in(result)])
        return result


def _announce(op: Op, inputs: Any, live: list[View], result: Any) -> None:
    """Tell the open block of an evaluated op. Under `vmap` it is told of an op on the whole batch."""
    if not (batches := open_batches().innermost()):
        return recorders.submit(_Application(op, inputs, live, result))
    batched = BatchedOp(op, batches.batches[0], inputs, live)
    outputs = batched.evaluated(result)
    with batches.beneath():
        _announce(batched, batched.arguments, [each.views[0] for each in batched.arguments], outputs)


def _apply_nested(
    op: Op, inputs: Any, live: list[View], monitor: OpaqueCallMonitor | None
) -> tuple[Any, list[Array]]:
    """Apply an op inside nested blocks, and give its result and the arrays that `eval` was given."""
    if not (batches := open_batches().innermost()):
        application = NestedApplication(op, list(recorders.block_recorders()))
        return application.apply(inputs, {view.buffer for view in live}, monitor), application.copies
    batched = BatchedOp(op, batches.batches[0], inputs, live)
    with recorders.hidden():
        copies, _ = read_only_copies(inputs)
    batched.defer_eval(batches, copies, monitor)
    with batches.beneath():
        views = [each.views[0] for each in batched.arguments]
        outputs, _ = _apply_nested(batched, batched.arguments, views, None)
    return batched.result_with(outputs), arrays_in(copies)


class _SavedAttribute:
    """What an array on an op's instance held after `eval`. Others may overwrite it before `vjp` reads it."""

    def __init__(self, array: Array | NDArray[Any]) -> None:
        self.array = array
        self._copy, self._contents = None, dict[Buffer, CopyOnWrite]()
        if isinstance(array, Array) and recorders.is_repeated():  # A graph goes by writes, and not by values.
            self._contents = {v.buffer: CopyOnWrite(v.buffer) for v in array.views if v.buffer.writable}
        else:
            self._copy = shared_copy(array)

    def if_overwritten(self) -> Any:
        """An array with what this one held, or None if it still does."""
        array = self.array
        if self._copy is not None:
            if fingerprint(array) == fingerprint(self._copy):
                return None
            graph.refuse("a change to NumPy data that a CustomOp has kept", "Keep a kg.Array instead.")
            return self._copy
        assert isinstance(array, Array)
        moved = {buffer: each.buffer for buffer, each in self._contents.items() if each.buffer is not buffer}
        views = [view.on(moved.get(view.buffer, view.buffer)) for view in array.views]
        return Array(array.dtype, tuple(views)) if moved else None


class _Application(HostCall):
    """One call of `apply` through which a derivative passes. `live` has the inputs' views that carry one."""

    __slots__ = ("inputs", "live", "op", "result")

    def __init__(self, op: Op, inputs: Any, live: list[View], result: Any) -> None:
        self.op, self.inputs, self.live, self.result = op, inputs, live, result

    def node(self) -> Node:
        return _CustomNode(self.op, self.inputs, self.live, float_arrays(self.result))

    def push_tangents(self, tangent_of: Callable[[View], View]) -> None:
        op, inputs = self.op, float_arrays(self.inputs)
        with recorders.hidden():
            duals = [zeros_like(array) for array in inputs]
            for array, dual in zip(inputs, duals, strict=True):
                for view, target in zip(array.views, dual.views, strict=True):
                    if view in self.live:
                        tracked.copy(target, tangent_of(view))
            for view, dual_view in call_rule(op, "jvp", duals, self.result):
                tracked.copy(tangent_of(view), dual_view)


class _CustomNode(Node):
    """The node of an `_Application`, whose adjoint is the `vjp` rule."""

    __slots__ = ("inputs", "live", "op", "outputs", "saved")

    def __init__(self, op: Op, inputs: Any, live: list[View], outputs: list[Array]) -> None:
        self.op = op
        self.inputs = mapped(lambda array: array[...], inputs)  # The user's lists may change.
        self.live = {view.buffer for view in live}
        self.outputs = outputs
        self.saved = [_SavedAttribute(array) for array in attribute_arrays(op, shared=True)]
        self.killed = [view.buffer for array in outputs for view in float_views(array)]

    def views(self) -> Sequence[View]:
        return [view for array in (*float_arrays(self.inputs), *self.outputs) for view in array.views]

    def plan(self, needed: set[Buffer]) -> bool:
        if needed.isdisjoint(self.killed):
            return False
        require_rule(self.op, "vjp")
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
            for view, terms in call_rule(self.op, "vjp", grads, self.inputs):
                if view.buffer in self.live:
                    if cotangents.check_nan and not is_finite(terms):
                        message = (
                            f"{class_of(self.op).__name__}.vjp returned a derivative that is NaN or infinite"
                        )
                        raise GradientError(message, [frame_of(self.op, "vjp")])
                    untracked.add(cotangents.shadow(view), terms)
