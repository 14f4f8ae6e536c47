"""`kg.torch_op`. The forward pass records a tape, which lives as long as PyTorch keeps its graph."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, NoReturn

import torch
from torch._functorch.pyfunctorch import VmapInterpreter, retrieve_all_functorch_interpreters
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from kerngrad.arrays.array import Array
from kerngrad.arrays.creation import from_dlpack
from kerngrad.interop import calls
from kerngrad.interop.calls import FlatCall, FlatFunction, RecordedRun
from kerngrad.jit import rng
from kerngrad.language.errors import GradientError, calling_frame
from kerngrad.runtime import recorders

Tensors = Sequence[Any]

_DTYPES = {
    getattr(torch, name)
    for name in ("float32", "float64", "bool", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)))
}
# PyTorch has no public way to ask. Without it, a tape is freed with the results instead of by backward.
_keeps_graph = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)
_backward_pass = torch._C._current_graph_task_id


def apply(*arguments: Any, **options: Any) -> Any:
    """Make one call of a `kg.torch_op`, with the arguments of `_call`."""
    # torch.compile must not trace into this. Telling it so would import it, which takes seconds.
    call = torch.compiler.disable(_call) if "torch._dynamo" in sys.modules else _call
    return call(*arguments, **options)


class _Conversions(TorchFunctionMode):  # type: ignore[misc]
    """Refuses to turn a tensor that has a derivative into an array or a number, which would have none."""

    _NAMES = ("__array__", "__dlpack__", "__float__", "numpy")

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def __torch_function__(self, function: Any, _: Any, args: Tensors = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in self._NAMES:
            has_gradient = args[0].requires_grad and torch.is_grad_enabled()
            if has_gradient or _unpacked(args[0])[1] is not None:
                raise GradientError(
                    f"{self._name} reads a captured tensor that has a derivative, but only its arguments can "
                    "carry derivatives",
                    [calling_frame()],
                    "Pass it as an argument, or read its detach() for a constant.",
                )
        return function(*args, **(kwargs or {}))


def _guarded(flat: FlatFunction, name: str, records: bool) -> FlatFunction:
    """Wrap a flat function so that it refuses to convert a captured tensor that has a derivative.

    PyTorch turns autograd off around the function, which would hide what it computes from parameters.
    """

    def guarded(arrays: Sequence[Array]) -> list[Array]:
        with torch.set_grad_enabled(records), forward_ad._set_fwd_grad_enabled(True), _Conversions(name):
            return flat(arrays)

    return guarded


class _Task(NamedTuple):
    """The user's call, or that call with its tangents."""

    call: FlatCall
    checkpoint: bool
    arguments: int
    """How many of its inputs are the user's. Tangents follow those."""
    mapped: set[int]
    """The depths, among the transforms of `torch.func`, of each `vmap` that has run it slice by slice."""
    lift: Callable[[FlatFunction], FlatFunction] | None = None
    """Turns the flat function into its jvp, if there are tangents."""

    def run(
        self, tensors: Tensors, wanted: Sequence[int], records: bool, is_eager: bool = True
    ) -> tuple[list[Array], RecordedRun | None]:
        """Run the task, on a tape if gradients are `wanted`.

        `records` is whether PyTorch's autograd is on.
        """
        is_watched = records or self.lift or recorders.thread.block
        with self.call.running(is_eager, records) if is_watched else nullcontext(self.call) as flat:
            flat = _guarded(flat, self.call.name, records) if records or self.lift else flat
            lifted = self.lift(flat) if self.lift else flat
            return calls.run(lifted, [*map(_shared, tensors)], wanted, self.checkpoint)


def _call(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], checkpoint: bool) -> Any:
    call, before = FlatCall(fn, args, kwargs), rng.save()
    tensors, transforms = call.flatten_arguments(torch.Tensor), retrieve_all_functorch_interpreters()
    maps = {depth: each for depth, each in enumerate(transforms) if isinstance(each, VmapInterpreter)}
    if maps and len(transforms) > len(maps):  # A gradient inside a vmap runs the function again.
        call.expect_later_runs()
    task = _Task(call, checkpoint, len(tensors), set())
    outputs = _apply(task, tensors)
    # PyTorch runs it only once for a vmap in which none of its tensors is a batch.
    skipped = [each for depth, each in maps.items() if depth not in task.mapped and each.batch_size() > 1]
    if any(each.randomness() != "same" for each in skipped) and rng.has_drawn_since(before):
        raise rng.repeated_draws("each slice of a vmap")
    return call.unflatten_result(outputs)


def _apply(task: _Task, tensors: Tensors) -> Tensors:
    """Apply a task to tensors. Dual tensors are unpacked, so that one run gives values and tangents."""
    pairs = [_unpacked(tensor) for tensor in tensors]
    chosen = [n for n, (_, tangent) in enumerate(pairs) if tangent is not None]
    if not chosen:
        outputs: Tensors = _Run.apply(_Job(task, tensors), *tensors)
        return outputs
    counts = []

    def lift(flat: FlatFunction) -> FlatFunction:
        def counted(arrays: Sequence[Array]) -> list[Array]:
            results = calls.with_tangents(task.lift(flat) if task.lift else flat, chosen)(arrays)
            counts.append(
                len(results) - sum(each.views[0].buffer.scalar.kind == "f" for each in results) // 2
            )
            return results

        return counted

    inputs = [primal for primal, _ in pairs] + [pairs[n][1] for n in chosen]
    outputs = _Run.apply(_Job(task._replace(lift=lift), inputs), *inputs)
    tangents = iter(outputs[counts[0] :])
    return [
        forward_ad.make_dual(value, next(tangents)) if value.is_floating_point() else value
        for value in outputs[: counts[0]]
    ]


def _unpacked(tensor: Any) -> tuple[Any, Any]:
    """A tensor's primal, and its tangent or None."""
    try:
        primal, tangent = forward_ad.unpack_dual(tensor)
    except RuntimeError:  # It is a batch, whose slices will come here in turn.
        tangent = None
    return (tensor, None) if tangent is None else (primal, tangent)


def _shared(tensor: Any) -> Array:
    """An array on a tensor's memory."""
    if tensor.dtype not in _DTYPES:
        raise TypeError(f"kerngrad has no type for a tensor of {tensor.dtype}; convert it, as with .float()")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.device.type not in ("cpu", "cuda"):
        raise TypeError(
            f"kerngrad takes dense tensors on the CPU or on CUDA, not {tensor.layout} on {tensor.device}"
        )
    try:
        return from_dlpack(tensor.detach().resolve_neg())
    except (BufferError, RuntimeError) as error:
        raise TypeError(
            f"PyTorch cannot share this tensor's memory ({error}). For batches, use torch.vmap."
        ) from error


class _Job:
    """What the forward pass leaves for the backward pass. It is no tuple, which PyTorch would take apart."""

    def __init__(self, task: _Task, tensors: Tensors) -> None:
        self.task = task
        self.records = torch.is_grad_enabled()
        self.wanted = {n for n, tensor in enumerate(tensors) if tensor.requires_grad}
        self.recorded: RecordedRun | None = None
        self.is_mapped = self.draws = False
        """Under `torch.vmap` each slice has a job of its own, so this one's backward pass runs it again."""


def _each_slice(function: Callable[[Tensors], Tensors], size: int, axes: Tensors, tensors: Tensors) -> Any:
    """The batching rule for `torch.vmap`: call a function on each slice, and stack the results."""
    if not size:
        raise ValueError("a kg.torch_op cannot be mapped over an empty batch")
    pairs = list(zip(tensors, axes, strict=True))
    rows = [function([t if axis is None else t.select(axis, n) for t, axis in pairs]) for n in range(size)]
    return tuple(map(torch.stack, zip(*rows, strict=True))), (0,) * len(rows[0])


def _refuse_second_order(*_: Any) -> NoReturn:
    raise GradientError(
        "PyTorch cannot differentiate the gradient of a kg.torch_op",
        hint="For second derivatives, take the gradient of a forward-mode derivative, or use kg.hvp.",
    )


class _Run(torch.autograd.Function):  # type: ignore[misc]
    """The autograd function of a call. Its forward pass runs the task and records a tape."""

    @staticmethod
    def forward(job: _Job, *tensors: Any) -> Any:
        # Under torch.func these are unwrapped, and may need a gradient that their wrappers did not.
        job.wanted.update(n for n, tensor in enumerate(tensors) if tensor.requires_grad)
        wanted = sorted(job.wanted) if job.records else []
        before = rng.save()
        outputs, job.recorded = job.task.run(tensors, wanted, job.records)
        if _backward_pass() >= 0 and rng.has_drawn_since(before):
            raise GradientError(
                "a kg.torch_op is run again in the backward pass, where it draws other random numbers",
                hint="Call kg.seed inside it, or use checkpoint=True in place of torch.utils.checkpoint.",
            )
        return tuple(map(torch.from_dlpack, outputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: Tensors, outputs: Tensors) -> None:
        ctx.job, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        recorded = ctx.job.recorded
        ctx.mark_non_differentiable(
            *[
                output
                for n, output in enumerate(outputs)
                if not output.is_floating_point() or (recorded and not recorded.depends(n))
            ]
        )

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> Any:
        job: _Job = ctx.job
        # With the inputs in its graph, a second derivative is refused, rather than taken for zero.
        # PyTorch raises its usual error here if an earlier backward has freed that graph.
        inputs = ctx.saved_tensors if torch.is_grad_enabled() or job.recorded is None else ()
        needed = [n for n, needs in enumerate(ctx.needs_input_grad[1:]) if needs]
        found = dict(zip(needed, _Pull.apply(job, needed, len(seeds), *seeds, *inputs), strict=True))
        if not _keeps_graph():
            job.recorded = None
        return None, *map(found.get, range(len(ctx.needs_input_grad) - 1))

    @staticmethod
    def vmap(info: Any, axes: Tensors, job: _Job, *tensors: Any) -> Any:
        task, before = job.task, rng.save()
        task.mapped.add(len(retrieve_all_functorch_interpreters()))
        # If only tangents are mapped, as in `jacfwd`, each slice is a derivative of the same values.
        is_one_point = all(axis is None for axis in axes[1 : 1 + task.arguments])

        def one(slices: Tensors) -> Tensors:
            if info.randomness == "same" or (is_one_point and info.randomness != "different"):
                rng.restore(before)
            return _apply(task, slices)

        found = _each_slice(one, info.batch_size, axes[1:], tensors)
        job.is_mapped, job.draws = True, rng.has_drawn_since(before)
        return found

    jvp = staticmethod(_refuse_second_order)


class _Pull(torch.autograd.Function):  # type: ignore[misc]
    """The backward pass of `_Run`, as an autograd function of its own so that `torch.func` unwraps seeds."""

    @staticmethod
    def forward(job: _Job, needed: Sequence[int], outputs: int, *tensors: Any) -> Any:
        recorded = job.recorded
        if job.is_mapped:
            if job.draws:
                message = "under torch.vmap, a gradient cannot pass through a kg.torch_op that draws"
                raise GradientError(message, hint="Take the gradient outside the vmap.")
            with rng.private_state(rng.UNSEEDED):
                _, recorded = job.task.run(tensors[outputs:], needed, records=True, is_eager=False)
        if recorded is None or not recorded.inputs.keys() >= set(needed):
            _refuse_second_order()
        gradients = recorded.gradients(
            [None if seed is None else _shared(seed) for seed in tensors[:outputs]]
        )
        return tuple(torch.from_dlpack(gradients[n]) for n in needed)

    @staticmethod
    def setup_context(ctx: Any, inputs: Tensors, outputs: Tensors) -> None:
        pass

    @staticmethod
    def vmap(info: Any, axes: Tensors, *inputs: Any) -> Any:
        return _each_slice(lambda t: _Pull.apply(*inputs[:3], *t), info.batch_size, axes[3:], inputs[3:])

    backward = jvp = staticmethod(_refuse_second_order)
