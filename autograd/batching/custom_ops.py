"""A `CustomOp` that a function applies under `vmap`, as an op on the whole batch.

The instance is that of one slice, and what it keeps stands for all slices. So each call of a rule is a run of
the batch too. If that cannot stay batched, the rule is called for each slice, on a copy of the instance.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from copy import copy as shallow_copy
from typing import Any

from kerngrad.arrays.array import Array, allocate
from kerngrad.arrays.creation import zeros_like
from kerngrad.arrays.indexing import select
from kerngrad.arrays.pytree import mapped
from kerngrad.autograd import buffers
from kerngrad.autograd.batching.batch import Batch, flat
from kerngrad.autograd.batching.inner_blocks import OpenBatches
from kerngrad.autograd.batching.recorder import BatchRecorder
from kerngrad.autograd.op_methods import (
    Op,
    WrappedOp,
    attribute_arrays,
    call_rule,
    class_of,
    evaluate,
    float_arrays,
    floats_in,
    frame_of,
)
from kerngrad.autograd.opaque.monitor import OpaqueCallMonitor
from kerngrad.language.errors import GradientError, calling_frame
from kerngrad.runtime import recorders
from kerngrad.runtime.commands import Alloc, Command
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.recorders import BaseRecorder


class BatchedOp(WrappedOp):
    """An op on all slices. It takes an array of scalars for each live view, and gives one for each output.

    Attributes:
        arguments: the live views among the op's inputs, in all slices.
        result: what `apply` returns for one slice.
    """

    def __init__(self, op: Op, batch: Batch, inputs: Any, live: Sequence[View]) -> None:
        self.op, self._batch = op, batch
        batch.expect_rules()
        self._inputs = mapped(lambda x: Array(x.dtype, tuple([v.on(v.buffer) for v in x.views])), inputs)
        """They give the shapes of derivatives. Each has views of its own, even if it was given twice."""
        views = floats_in(inputs)
        self._live = [n for n, view in enumerate(views) if view in live]
        # What is uniform stays so, since other launches may read it.
        given = [buffers.dense_copy(v) if batch.all_slices(v) is v else v for v in views if v in live]
        self.arguments = tuple([_scalars(batch.lower(view)) for view in given])
        self.result: Any = None
        self._shared: dict[str, Any] = {}
        self._evaluation: tuple[OpenBatches, Any, OpaqueCallMonitor | None] | None = None
        self._is_nested = False

    def evaluated(self, result: Any) -> tuple[Array, ...]:
        """Note what the op's `eval` has given, and return its views of floats in all slices.

        The attributes that others can overwrite become this op's too, and so are saved as those of any op.
        """
        batch, shared = self._batch, attribute_arrays(self.op, shared=True)
        for name, value in vars(self.op).items():
            if not any(value is each for each in shared):
                continue
            if isinstance(value, Array) and any(batch.state(v.buffer).is_private for v in value.views):
                if not value.views[0].buffer.writable:
                    continue
                value = Array(value.dtype, tuple(map(batch.lower, value.views)), value)
            self._shared[name] = vars(self)[f"op.{name}"] = value
        self.result = result
        return tuple([_scalars(batch.lower(view)) for view in floats_in(result)])

    # Inside nested blocks, whose trace of `eval` must be that of the batch

    def defer_eval(self, batches: OpenBatches, copies: Any, monitor: OpaqueCallMonitor | None) -> None:
        """Get ready for a call of `eval` from beneath the batch. The op will be given `copies`."""
        self._evaluation, self._is_nested = (batches, copies, monitor), True

    def eval(self, *arguments: Array) -> tuple[Array, ...]:
        assert self._evaluation is not None
        (batches, copies, monitor), self._evaluation = self._evaluation, None
        varied = [floats_in(copies)[n] for n in self._live]
        with batches.resumed():
            for view, argument in zip(varied, arguments, strict=True):
                self._batch.move(self._batch.lower(view), argument.views[0])
            kept, result = evaluate(self.op, copies, varied, monitor)
            outputs, self.result = self.evaluated(kept), result
        return outputs

    def result_with(self, outputs: Sequence[Array]) -> Any:
        """The result of one slice, with the derivatives of the arrays that applying this op has given."""
        for view, output in zip(floats_in(self.result), outputs, strict=True):
            self._batch.move(self._batch.lower(view), output.views[0])
        return self.result

    # The rules

    def vjp(self, *output_grads: Array) -> list[Array]:
        return self._run("vjp", dict(enumerate(output_grads)))

    def jvp(self, *input_duals: Array) -> list[Array]:
        return self._run("jvp", dict(zip(self._live, input_duals, strict=True)))

    def _run(self, rule: str, given: Mapping[int, Array]) -> list[Array]:
        """Call a rule. `given` has derivatives in all slices, by the position of their views of floats."""
        size = self._batch.size
        with self._batch.draws.for_rule(is_inside=self._batch.is_running()) as draws:
            with contextlib.closing(batch := Batch(size, draws, self._batch)):
                results = self._zeros(rule)
                with BatchRecorder(batch).recording():
                    op = self._call(rule, given, results, _AllSlices(batch))
                if not batch.is_abandoned:
                    self._keep(op, batch)
                    return results
            self._check_loop(rule)
            with contextlib.closing(batch := Batch(size, draws, self._batch)):
                results = self._zeros(rule)
                for number in range(size):
                    with (
                        draws.of_slice(number),
                        recorders.stacked(one := _OneSlice(batch, number, self._batch)),
                    ):
                        op = self._call(rule, given, results, one)
                    one.write_back()
                self._keep(op, batch)
                return results

    def _targets(self, rule: str) -> list[View]:
        """The views of one slice whose derivatives a rule of this op gives."""
        return [floats_in(self._inputs)[n] for n in self._live] if rule == "vjp" else floats_in(self.result)

    def _zeros(self, rule: str) -> list[Array]:
        views, size = self._targets(rule), self._batch.size
        return [allocate((size, *v.shape), v.buffer.scalar, v.buffer.device, zero=True) for v in views]

    def _call(
        self, rule: str, given: Mapping[int, Array], results: Sequence[Array], slices: _AllSlices | _OneSlice
    ) -> Op:
        """Call a rule on a copy of the op, store what it gives in `results`, and return that copy."""
        op = shallow_copy(self.op)
        for name, before in self._shared.items():
            saved, own = vars(self)[f"op.{name}"], vars(op)[name]
            if not isinstance(own, Array) or before.shape == own.shape:  # It is uniform.
                vars(op)[name] = own if saved is before else saved.copy()
            elif saved is not before or not all(self._batch.owns(view.buffer) for view in own.views):
                vars(op)[name] = copy = zeros_like(own)
                for view, source in zip(copy.views, saved.views, strict=True):
                    slices.load(view, source)
        sources, wanted = (self.result, self._inputs) if rule == "vjp" else (self._inputs, self.result)
        arguments = [zeros_like(array) for array in float_arrays(sources)]
        for n, view in enumerate(floats_in(arguments)):
            if n in given:
                slices.load(view, given[n].views[0])
        found = dict(call_rule(op, rule, arguments, wanted))
        for view, result in zip(self._targets(rule), results, strict=True):
            if view in found:
                slices.store(result.views[0], found[view])
        return op

    def _keep(self, op: Op, batch: Batch) -> None:
        """Keep what a rule has changed, except in nested blocks, where each call starts as `eval` ended."""
        if not self._is_nested:
            vars(self.op).update({name: x for name, x in vars(op).items() if name not in self._shared})
            # The run on one slice of an outer batch must leave the next slice what it has found.
            is_repeated = any(isinstance(each, _OneSlice) for each in recorders.base_recorders())
            batch.commit(may_add_batches=not is_repeated)
            batch.finish()

    def _check_loop(self, rule: str) -> None:
        """Raise unless a rule can be called for each slice, which no block would follow."""
        recorders.unbatch()
        if recorders.thread.block is None:
            return
        if self._batch.is_running():
            self._batch.abandon()
        raise GradientError(
            f"{class_of(self).__name__} has no second derivative under vmap, since its {rule} reads an array "
            "on the host or updates a captured one",
            [frame_of(self, rule)],
            "Keep the inputs and outputs on self, and write the rule as launches on those.",
        )


class _AllSlices:
    """Moves data between the arrays of a rule's run on the batch, and arrays that have all slices."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def load(self, view: View, source: View) -> None:
        self._batch.move(self._batch.lower(view), source)

    def store(self, target: View, view: View) -> None:
        self._batch.move(target, self._batch.all_slices(view))


class _OneSlice(BaseRecorder):
    """The same for a run on one slice. It also gives each batched buffer that slice, at its first use."""

    def __init__(self, batch: Batch, number: int, parent: Batch) -> None:
        self._batch, self._number, self._parent = batch, number, parent
        self._loaded, self._written = set[Buffer](), set[Buffer]()
        self._own: weakref.WeakSet[Buffer] = weakref.WeakSet()

    def load(self, view: View, source: View) -> None:
        buffers.copy(view, select(source, (self._number,)))

    def store(self, target: View, view: View) -> None:
        self._own.add(target.buffer)
        buffers.copy(select(target, (self._number,)), view)

    def handle(self, command: Command) -> None:
        batch = self._batch
        if type(command) is Alloc:
            self._own.add(command.view.buffer)
        for buffer in [view.buffer for view in command.writes]:
            if (state := batch.find(buffer)) is not None and state.is_private:
                if state.is_input:
                    batch.make_batch(buffer, state, is_tracked=False)
                self._written.add(buffer)
            elif self._parent.is_running() and buffer not in self._own:  # Its slices must see that in turn.
                self._parent.abandon()
        for buffer in [view.buffer for view in (*command.reads, *command.writes)]:
            if buffer not in self._loaded and batch.holder(buffer) is not buffer:
                self._fetch(buffer)
        self.pass_on(command)

    def note_new_gradient(self, buffer: Buffer) -> None:
        if buffer in self._own and buffer.grad is not None:
            self._own.add(buffer.grad)

    def _fetch(self, buffer: Buffer) -> None:
        if self._batch.is_shared(buffer):
            raise GradientError(
                "under vmap, a rule that reads on the host cannot capture an argument that has been written",
                [calling_frame()],
                "Pass that array to apply(), and keep it on self in eval.",
            )
        self._loaded.add(buffer)
        hooks, buffer.hooks = buffer.hooks, None  # To the rule's own tapes, it has held this all along.
        try:
            self._batch.move(flat(buffer), self._part(buffer), is_tracked=False)
        finally:
            buffer.hooks = hooks

    def write_back(self) -> None:
        """Store the slice of each buffer that the rule has written."""
        for buffer in self._written:
            self._batch.move(self._part(buffer), flat(buffer), is_tracked=False)

    def _part(self, buffer: Buffer) -> View:
        return self._batch.state(buffer).one_slice(flat(buffer), self._number)


def _scalars(view: View) -> Array:
    return Array(view.buffer.scalar, (view.unfolded(),))
