"""`kg.torch_op`, as one autograd function whose argument says what to run: a `Transform` of the function.

Its rules for `backward`, forward mode and `vmap` apply that same autograd function, so they compose. The
forward pass records a tape, which lives as long as PyTorch keeps its graph.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import torch
from torch._functorch.pyfunctorch import JvpInterpreter, VmapInterpreter, retrieve_all_functorch_interpreters
from torch.autograd import forward_ad

from kerngrad.interop.calls import FlatCall
from kerngrad.interop.torch_runs import Runs, Tensors, unpacked
from kerngrad.interop.transforms import Jvp, Transform, Vjp
from kerngrad.jit import rng

# PyTorch has no public way to ask. Without it, a tape is freed with the results instead of by backward.
_keeps_graph = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)
_is_transformed = torch._C._are_functorch_transforms_active
_is_legacy_batch = torch._C._functorch.is_legacy_batchedtensor


class Runner(Protocol):
    """What the rules need of `Runs`. Under `torch.compile` they get one that only adds to a graph."""

    def run(self, transform: Transform, tensors: Tensors, wanted: Collection[int]) -> tuple[Tensors, Any]: ...

    def gradients(self, tape: Any, vjp: Vjp, inputs: Tensors, seeds: Tensors) -> Tensors: ...

    def depends(self, tape: Any, output: int) -> bool: ...


def apply(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], checkpoint: bool, result_shapes: Any
) -> Any:
    """Make one call of a `kg.torch_op` at once, for which `result_shapes` is not needed."""
    # torch.compile must not trace into this. Telling it so would import it, which takes seconds.
    call = torch.compiler.disable(_call) if "torch._dynamo" in sys.modules else _call
    return call(fn, args, kwargs, checkpoint)


def _call(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], checkpoint: bool) -> Any:
    call = FlatCall(fn, args, kwargs)
    return call.unflatten_result(call_flat(call, call.flatten_arguments(torch.Tensor), checkpoint))


def call_flat(call: FlatCall, tensors: Tensors, checkpoint: bool) -> Tensors:
    """The results of a flat call on real tensors."""
    before = rng.save()
    outputs, is_shared = bind(Runs(call, checkpoint, torch.is_grad_enabled(), is_differentiable()), tensors)
    if is_shared and rng.has_drawn_since(before):
        raise rng.repeated_draws("each slice of a vmap")
    return outputs


def is_differentiable() -> bool:
    """Whether PyTorch may ask for a derivative of what is computed now."""
    if torch.is_grad_enabled() or forward_ad._current_level >= 0:
        return True
    return not all(isinstance(each, VmapInterpreter) for each in retrieve_all_functorch_interpreters())


def bind(runner: Runner, tensors: Tensors) -> tuple[Tensors, bool]:
    """The results of a call, and whether slices of a `vmap` share them that should each have their draws."""
    site = _Site(runner)
    outputs = _apply(site, Transform(len(tensors)), tensors)
    # PyTorch runs it only once for a vmap in which none of its tensors is a batch.
    return outputs, any(
        isinstance(each, VmapInterpreter) and each.batch_size() > 1 and each.randomness() != "same"
        for depth, each in enumerate(retrieve_all_functorch_interpreters())
        if depth not in site.mapped
    )


class _Site:
    """What the jobs of one call share."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.mapped: set[int] = set()
        """The depths, among the transforms of `torch.func`, of each `vmap` whose rule has been used."""


class _Job:
    """The argument of one application of `_Run`. It is no tuple, which PyTorch would take apart.

    Attributes:
        wanted: the inputs that `tape` differentiates by.
        source: if the transform ends in a vjp, a tape of the rest, from which its results can be taken.
    """

    def __init__(self, site: _Site, transform: Transform, tensors: Tensors, source: Any) -> None:
        self.site, self.transform, self.source = site, transform, source
        # A gradient is seldom differentiated just because it can be, as in all of `torch.func.grad`.
        self._records = torch.is_grad_enabled() and not transform.has_vjp
        self.is_plain = _is_plain()
        self.tape: Any = None
        self.wanted: set[int] = set()
        self.want(tensors)

    def want(self, tensors: Tensors) -> None:
        if self._records:
            self.wanted.update(n for n, tensor in enumerate(tensors) if tensor.requires_grad)


def _is_plain() -> bool:
    """Whether neither `torch.func` nor forward mode is at work, so that only `backward` can differentiate."""
    return forward_ad._current_level < 0 and not _is_transformed()


def _is_forward_mode_innermost() -> bool:
    """Whether results can be made duals, which those of a transform inside forward mode cannot."""
    return forward_ad._current_level >= 0 and all(
        isinstance(each, JvpInterpreter) for each in retrieve_all_functorch_interpreters()[-1:]
    )


def _apply(site: _Site, transform: Transform, tensors: Tensors, source: Any = None) -> Tensors:
    """Compute a transform of the function, as an operation that PyTorch can transform further."""
    if any(map(_is_legacy_batch, tensors)) and (outputs := _over_legacy_batch(site, transform, tensors)):
        return outputs
    # One run gives values and tangents, unless a backward pass may need the inputs with their tangents.
    if _is_forward_mode_innermost() and not (
        torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    ):
        primals, tangents = zip(*map(unpacked, tensors), strict=True) if tensors else ((), ())
        if chosen := tuple(n for n, tangent in enumerate(tangents) if tangent is not None):
            inputs = [*primals, *[tangents[n] for n in chosen]]
            return _duals(_apply(site, transform.then(Jvp(chosen)), inputs))
    results: Tensors = _Run.apply(_Job(site, transform, tensors, source), *tensors)
    return results


def _duals(outputs: Tensors) -> Tensors:
    """Dual tensors, given values that are followed by the tangent of each that holds floats."""
    count = len(outputs) - sum(each.is_floating_point() for each in outputs) // 2
    tangents = iter(outputs[count:])
    return tuple(
        forward_ad.make_dual(value, next(tangents)) if value.is_floating_point() else value
        for value in outputs[:count]
    )


def _over_batch(
    site: _Site, transform: Transform, tensors: Tensors, axes: dict[int, int], same_draws: bool
) -> Tensors:
    """`_apply` over a batch, given its axis in each input that has one. It is the first in each result."""
    size = next(tensors[n].shape[axis] for n, axis in axes.items())
    transform, needed = transform.vmap(size, axes, same_draws)
    inputs = list(tensors)
    for n in needed:
        inputs[n] = inputs[n].movedim(axes[n], 0) if n in axes else inputs[n].expand(size, *inputs[n].shape)
    return _apply(site, transform, inputs)


def _over_legacy_batch(site: _Site, transform: Transform, tensors: Tensors) -> Tensors | None:
    """The rule for the older `vmap` behind `is_grads_batched` and `vectorize`. None if that is nested."""
    axes = {n: 0 for n, tensor in enumerate(tensors) if _is_legacy_batch(tensor)}
    inputs = [torch._remove_batch_dim(t, 1, 0, 0) if n in axes else t for n, t in enumerate(tensors)]
    if any(map(_is_legacy_batch, inputs)):
        return None
    outputs = _over_batch(site, transform, inputs, axes, transform.is_one_point(axes))
    return tuple(torch._add_batch_dim(output, 0, 1) for output in outputs)


class _Run(torch.autograd.Function):  # type: ignore[misc]
    """The autograd function of every transform of every call."""

    @staticmethod
    def forward(job: _Job, *tensors: Any) -> Any:
        runner, tape, job.source = job.site.runner, job.source, None
        if tape is not None:
            vjp = job.transform.derivatives[-1]
            assert isinstance(vjp, Vjp)
            return runner.gradients(tape, vjp, tensors[: -vjp.operands], tensors[-vjp.operands :])
        job.want(tensors)  # Under torch.func these are unwrapped, and may need other gradients.
        outputs, job.tape = runner.run(job.transform, tensors, sorted(job.wanted))
        return outputs

    @staticmethod
    def setup_context(ctx: Any, inputs: Tensors, outputs: Tensors) -> None:
        job, *tensors = inputs
        ctx.job, ctx.is_float = job, [output.is_floating_point() for output in outputs]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        if not job.is_plain:
            ctx.save_for_forward(*tensors)
        knows_all = job.is_plain and job.tape is not None
        ctx.mark_non_differentiable(
            *[
                output
                for n, output in enumerate(outputs)
                if not ctx.is_float[n] or (knows_all and not job.site.runner.depends(job.tape, n))
            ]
        )

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> Any:
        job: _Job | None = ctx.job
        chosen = tuple(n for n, needs in enumerate(ctx.needs_input_grad[1:]) if needs)
        vjp = Vjp(chosen, tuple(n for n, seed in enumerate(seeds) if seed is not None))
        given = [seeds[n] for n in vjp.outputs]
        tape = job.tape if job and job.wanted.issuperset(chosen) else None
        is_final = _is_plain() and not torch.is_grad_enabled() and not any(map(_is_legacy_batch, given))
        if not given:
            gradients: Tensors = [None] * len(chosen)
        elif job and tape is not None and is_final and isinstance(job.site.runner, Runs):
            gradients = job.site.runner.gradients(tape, vjp, (), given)
        else:
            inputs = ctx.saved_tensors  # This raises PyTorch's usual error if the graph has been freed.
            assert job is not None
            gradients = _apply(job.site, job.transform.then(vjp), [*inputs, *given], tape)
        if not _keeps_graph():
            ctx.job = None
        found = dict(zip(chosen, gradients, strict=True))
        return None, *map(found.get, range(len(ctx.needs_input_grad) - 1))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        job: _Job = ctx.job
        inputs = ctx.saved_tensors
        chosen = tuple(n for n, each in enumerate(tangents) if each is not None and each.is_floating_point())
        floats = tuple(n for n, is_float in enumerate(ctx.is_float) if is_float)
        found = {}
        if floats:
            transform = job.transform.then(Jvp(chosen, floats))
            pushed = _apply(job.site, transform, [*inputs, *[tangents[n] for n in chosen]])
            found = dict(zip(floats, pushed, strict=True))
        return tuple(map(found.get, range(len(ctx.is_float))))

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], job: _Job, *tensors: Any) -> Any:
        axes = {n: axis for n, axis in enumerate(in_dims[1:]) if axis is not None}
        transform = job.transform
        is_one_point = transform.is_one_point(axes)
        # Only a run that gives the values too is free to draw for each slice of a Jacobian.
        is_free = all(each.outputs is None for each in transform.derivatives)
        is_asked = info.randomness == "different"
        same_draws = info.randomness == "same" or (is_one_point and not (is_asked and is_free))
        if not (is_asked and same_draws):
            job.site.mapped.add(len(retrieve_all_functorch_interpreters()))
        outputs = _over_batch(job.site, transform, tensors, axes, same_draws)
        return outputs, (0,) * len(outputs)


def skip_in_dynamo(function: Callable[..., Any]) -> None:
    """Keep `torch.compile` from compiling a function's own frame, or any below. It may still inline it."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


skip_in_dynamo(_Run.backward)  # A compiled function may call `backward`.
