"""The operators that stand for a `kg.torch_op` in a compiled graph, registered through `torch.library`.

While PyTorch traces, the rules of `in_torch.py` work as ever, and each run that they ask for becomes an
operator. The same few serve all functions, so none is registered later. Their arguments include the shapes
of their results, so PyTorch's caches of compiled code hold for whichever function a key names.

A graph passes only tensors, so each run also returns a *token*. That is a tensor whose memory keeps the run's
tape alive, and whose value finds it. PyTorch saves it for the backward pass, and frees it after that.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._higher_order_ops import effects

from kerngrad.interop import in_torch
from kerngrad.interop.calls import FlatCall
from kerngrad.interop.torch_runs import Runs, Tensors, unpacked
from kerngrad.interop.transforms import Batch, Jvp, RecordedRun, Transform, Vjp
from kerngrad.jit import rng
from kerngrad.language.errors import Error, Frame, GradientError
from kerngrad.runtime import recorders
from kerngrad.runtime.commands import Command, Export


class Meta(NamedTuple):
    """What a compiler knows of a tensor. Its extents may be symbolic."""

    shape: tuple[Any, ...]
    dtype: Any
    device: Any

    @staticmethod
    def of(tensor: Any) -> Meta:
        return Meta(tuple(tensor.shape), tensor.dtype, tensor.device)

    def empty(self) -> Any:
        return torch.empty(self.shape, dtype=self.dtype, device=self.device)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)} on {self.device}"


_keys = itertools.count()
_calls: weakref.WeakValueDictionary[int, StagedCall] = weakref.WeakValueDictionary()
_tokens: dict[int, tuple[Runs, RecordedRun | None]] = {}


class StagedCall:
    """One call in a compiled graph. Its `key` finds it for as long as the compiled code keeps it alive.

    Args:
        make_call: gives the flat call, from the integers and the other data that vary from run to run. It is
            a context for the first run, which refuses changes that the compiled code would miss.
        result_shapes: gives those from the inputs' and from the integers.
        is_ordered: whether its runs are effects, which a region such as a checkpoint cannot have.
        frame: the user's line.
    """

    def __init__(
        self,
        make_call: Callable[[Sequence[int], Tensors], AbstractContextManager[FlatCall]],
        result_shapes: Callable[[Sequence[Meta], Sequence[Any]], list[Meta]],
        checkpoint: bool,
        is_ordered: bool,
        frame: Frame,
    ) -> None:
        self.make_call, self.result_shapes = make_call, result_shapes
        self.checkpoint, self.is_ordered, self.frame = checkpoint, is_ordered, frame
        self.records = self.is_differentiable = self.is_shared = self.runs_again = False
        """What tracing finds. The first two are as in `Runs`, and the third as in `in_torch.bind`."""
        self.read_by_graph: dict[tuple[int, int], str] = {}
        """The range of addresses, and the name, of each capture that is also an input of the graph."""
        self.key = next(_keys)
        _calls[self.key] = self


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_staged(key: int, tensors: Tensors, integers: Sequence[Any], data: Tensors) -> Tensors:
    """The node of a call in Dynamo's graph. A backend traces it into operators, or else just runs it."""
    staged = _calls[key]
    if torch._guards.active_fake_mode() is None:
        with staged.make_call(integers, data) as call:
            return in_torch.call_flat(call, tensors, staged.checkpoint)
    staged.records |= torch.is_grad_enabled()
    staged.is_differentiable |= in_torch.is_differentiable()
    outputs, staged.is_shared = in_torch.bind(_Tracer(staged, integers, data), tensors)
    return outputs


class _Tracer:
    """The `Runner` of a call that is being traced. Its tapes are tokens."""

    def __init__(self, staged: StagedCall, integers: Sequence[Any], data: Tensors) -> None:
        self._staged, self._integers, self._data = staged, integers, data
        self._first = None

    def run(self, transform: Transform, tensors: Tensors, wanted: Collection[int]) -> tuple[Tensors, Any]:
        results = _pack(self._results(transform, [*map(Meta.of, tensors)]))
        operator = _ordered_operator if self._staged.is_ordered else _run_operator
        *outputs, token = operator(
            self._staged.key,
            _encode(transform),
            list(tensors),
            list(wanted),
            self._first,
            list(self._integers),
            list(self._data),
            *results,
        )
        self._staged.runs_again |= self._first is not None
        self._first = token if self._first is None else self._first
        return tuple(outputs), token if wanted else None

    def gradients(self, tape: Any, vjp: Vjp, inputs: Tensors, seeds: Tensors) -> Tensors:
        results = _pack([Meta.of(inputs[n]) for n in vjp.chosen])
        return tuple(_gradients_operator(tape, list(vjp.chosen), list(vjp.outputs), list(seeds), *results))

    def depends(self, tape: Any, output: int) -> bool:
        return True

    def _results(self, transform: Transform, inputs: Sequence[Meta]) -> list[Meta]:
        slices = [
            each._replace(shape=each.shape[transform.batch_axes(n) :])
            for n, each in enumerate(inputs[: transform.arguments])
        ]
        axes = [batch.size for batch in reversed(transform.batches)]
        results = [
            each._replace(shape=(*axes, *each.shape))
            for each in self._staged.result_shapes(slices, self._integers)
        ]
        for step in transform.derivatives:
            if isinstance(step, Vjp):
                results = [inputs[n] for n in step.chosen]
            elif step.outputs is None:
                results += [each for each in results if each.dtype.is_floating_point]
            else:
                results = [results[n] for n in step.outputs]
        return results


# Arguments of the operators


def _encode(transform: Transform) -> str:
    """A transform as text. It leaves out the sizes of batches, which may be symbolic."""
    batches = [(sorted(each.mapped), each.same_draws) for each in transform.batches]
    derivatives = [(type(each).__name__, each.chosen, each.outputs) for each in transform.derivatives]
    return repr((transform.arguments, batches, derivatives))


_parse = functools.lru_cache(maxsize=256)(ast.literal_eval)


def _decode(text: str, inputs: Tensors) -> Transform:
    arguments, batches, derivatives = _parse(text)
    found: list[Batch] = []
    for mapped, same_draws in reversed(batches):
        axis = sum(mapped[0] in outer.mapped for outer in found)
        found.append(Batch(inputs[mapped[0]].shape[axis], frozenset(mapped), same_draws))
    steps = [(Vjp if kind == "Vjp" else Jvp)(chosen, outputs) for kind, chosen, outputs in derivatives]
    return Transform(arguments, tuple(found[::-1]), tuple(steps))


def _pack(results: Sequence[Meta]) -> tuple[list[Any], str]:
    """The extents of all results in a row, and as text the rest."""
    types = [(len(each.shape), str(each.dtype).removeprefix("torch."), str(each.device)) for each in results]
    return [extent for each in results for extent in each.shape], repr(types)


def _unpack(extents: Sequence[Any], types: str) -> list[Meta]:
    rest = iter(extents)
    return [
        Meta(tuple(itertools.islice(rest, rank)), getattr(torch, dtype), torch.device(device))
        for rank, dtype, device in _parse(types)
    ]


def _new_token(runs: Runs, tape: RecordedRun | None) -> Any:
    memory = np.array([key := next(_keys)], np.int64)
    _tokens[key] = runs, tape
    weakref.finalize(memory, _tokens.pop, key)
    return torch.from_numpy(memory)


def _find(table: Any, key: int) -> Any:
    if (found := table.get(key)) is None:
        raise Error(
            "this graph refers to a call of a kg.torch_op that is gone",
            hint="A compiled graph cannot be saved, nor can what it keeps for `backward` be offloaded.",
        )
    return found


# The operators


class _WriteGuard(recorders.BaseRecorder):
    """Refuses a write to an input of the graph, whose reads a backend may move to either side of the call."""

    def __init__(self, staged: StagedCall) -> None:
        self._staged = staged

    def handle(self, command: Command) -> None:
        for view in () if isinstance(command, Export) else command.writes:
            address, is_copied_first = view.buffer.address, view.buffer.views is not None
            for (start, end), name in () if is_copied_first else self._staged.read_by_graph.items():
                if view.buffer.foreign and max(start, address + view.start) < min(end, address + view.stop):
                    message = f"the function of a kg.torch_op writes `{name}`, which the compiled code reads"
                    raise Error(message, [self._staged.frame], "Return the new values as a result.")
        self.pass_on(command)


def _run(
    key: int,
    transform: str,
    inputs: Tensors,
    wanted: Sequence[int],
    first: Any,
    integers: Sequence[int],
    data: Tensors,
    extents: Sequence[int],
    types: str,
) -> Tensors:
    """`Runs.run`, whose results are followed by a token. `first` is that of the call's first run, if any."""
    staged, before = _find(_calls, key), rng.save()
    if first is None:
        if staged.runs_again:  # It may be repeated, after the graph has reused the memory of its inputs.
            inputs = [each.clone() for each in inputs]
        with staged.make_call(integers, data) as call:
            call.frame = staged.frame
            runs = Runs(call, staged.checkpoint, staged.records, staged.is_differentiable)
            outputs, tape = _guarded_run(staged, runs, transform, inputs, wanted)
    else:
        runs, _ = _find(_tokens, first.item())
        outputs, tape = _guarded_run(staged, runs, transform, inputs, wanted)
    if staged.is_shared and rng.has_drawn_since(before):
        raise rng.repeated_draws("each slice of a vmap")
    if (found := [*map(Meta.of, outputs)]) != (expected := _unpack(extents, types)):
        raise Error(
            f"a kg.torch_op returned {found}, where torch.compile expected {expected}",
            [staged.frame],
            "If the shapes follow from those of the arguments, say how with result_shapes. If they depend on "
            "values, use neither that nor fullgraph=True.",
        )
    return [*(each.contiguous() for each in outputs), _new_token(runs, tape)]


def _guarded_run(
    staged: StagedCall, runs: Runs, transform: str, inputs: Tensors, wanted: Sequence[int]
) -> tuple[Tensors, RecordedRun | None]:
    # An operator runs below autograd, which would hide what the function computes from parameters.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False):
        if any(unpacked(each)[1] is not None for each in inputs):
            message = "a dual tensor has entered a compiled graph, where a kg.torch_op would drop its tangent"
            raise GradientError(message, [staged.frame], "Call torch.func.jvp inside the compiled function.")
        with recorders.stacked(_WriteGuard(staged)) if staged.read_by_graph else contextlib.nullcontext():
            return runs.run(_decode(transform, inputs), inputs, wanted)


def _gradients(token: Any, chosen: Sequence[int], outputs: Sequence[int], seeds: Tensors, *_: Any) -> Tensors:
    """`Runs.gradients`, from the tape of the run that gave a token."""
    runs, tape = _find(_tokens, token.item())
    return [each.contiguous() for each in runs.gradients(tape, Vjp(tuple(chosen), tuple(outputs)), (), seeds)]


def _empty_results(*arguments: Any) -> Tensors:
    return [each.empty() for each in _unpack(*arguments[-2:])]


def _fake_run(*arguments: Any) -> Tensors:
    return [*_empty_results(*arguments), torch.empty(1, dtype=torch.int64, device="cpu")]


def _define(name: str, parameters: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register an operator. It runs Python, so it cannot be captured by a CUDA graph."""
    operator = torch.library.custom_op(
        f"kerngrad::{name}",
        real,
        mutates_args=(),
        schema=f"({parameters}, SymInt[] extents, str types) -> Tensor[]",
        tags=(torch.Tag.cudagraph_unsafe,),
    )
    operator.register_fake(fake)
    return operator


_RUN = (
    "int key, str transform, Tensor[] inputs, int[] wanted, Tensor? first, SymInt[] integers, Tensor[] data"
)
_run_operator = _define("run", _RUN, _run, _fake_run)
_ordered_operator = _define("run_in_order", _RUN, _run, _fake_run)
_gradients_operator = _define(
    "gradients", "Tensor token, int[] chosen, int[] outputs, Tensor[] seeds", _gradients, _empty_results
)
# Runs draw from one stream and may share captured arrays, so none should be dropped or moved.
effects._register_effectful_op(torch.ops.kerngrad.run_in_order.default, effects._EffectType.ORDERED)
