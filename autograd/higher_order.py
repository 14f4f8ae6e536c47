"""A gradient as a primitive, so that an outer block can differentiate it.

Adjoints are never differentiated. Both rules replay the forward function in forward mode, over a new tape.
With `s` the seeds, the gradient of `f` by `w` is `g = d/dw <s, f(x)>`, where `w` is some of `x`. Then:

    vjp    x' = d/dx <s, Df(x) c>  and  s' = Df(x) c       for a cotangent `c` of `g`, which moves `w`
    jvp    g' = d/dw (<s, Df(x) x'> + <s', f(x)>)          since a Hessian is symmetric

The second is a gradient again, of `f` with its tangents. So it has these same rules, to any depth.

Custom rules can make second derivatives asymmetric. There `jvp` first writes `g` as `d/dc <s, Df(x) c>`,
which is linear in `c`, at the price of one more level of tangents.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kerngrad.autograd.backward import BackwardPass
from kerngrad.autograd.buffers import Function
from kerngrad.autograd.checkpointing import CheckpointingRecorder
from kerngrad.autograd.linearity import probes
from kerngrad.autograd.primitives import Derivatives, Primitive, bind
from kerngrad.autograd.recorder import TapeRecorder
from kerngrad.autograd.tangent_recorder import TangentRecorder
from kerngrad.language.errors import GradientError
from kerngrad.protocol.summaries import RuleSummary
from kerngrad.runtime import recorders, untracked
from kerngrad.runtime.memory import Buffer, View


@dataclass(frozen=True)
class Gradient(Primitive):
    """The gradient of a function by some of its arguments. It takes those arguments, and then the seeds.

    Attributes:
        arity, results: how many arguments the function takes, and how many buffers it returns.
        by: the positions of the arguments to differentiate by.
        seeded: for each seed, the position of the function's result that it belongs to.
        checkpoint: whether its tapes are checkpointed.
    """

    function: Function
    arity: int
    results: int
    by: Sequence[int]
    seeded: Sequence[int]
    checkpoint: bool = False
    rules: RuleSummary = Primitive.rules

    name = "an inner tape's gradient"

    def evaluate(self, inputs: Sequence[Buffer]) -> list[Buffer]:
        arguments = inputs[: self.arity]
        tape, results = record(self.function, arguments, self.by, self.checkpoint)
        seeds = seed_views([results[n] for n in self.seeded], inputs[self.arity :])
        return _pull(tape, seeds, [arguments[n] for n in self.by])

    def jvp(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], tangents: Derivatives) -> Derivatives:
        if not self.rules.has_rules:
            return self._symmetric_jvp(inputs, tangents)
        arity, count = self.arity, len(self.by)
        arguments = [*inputs[:arity], *probes([inputs[n] for n in self.by]), *inputs[arity:]]
        moved = {n if n < arity else n + count: tangent for n, tangent in tangents.items()}
        return self._as_transpose(self.by)._symmetric_jvp(arguments, moved)

    def vjp(self, inputs: Sequence[Buffer], active: Sequence[int], cotangents: Derivatives) -> Derivatives:
        arity, count = self.arity, len(cotangents)
        arguments = [*inputs[:arity], *cotangents.values(), *inputs[arity:]]
        transpose = self._as_transpose([self.by[n] for n in cotangents])
        found = transpose.pull_at(arguments, [n if n < arity else n + count for n in active])
        return {n if n < arity else n - count: terms for n, terms in found.items()}

    def _as_transpose(self, by: Sequence[int]) -> Transpose:
        """The gradient by the arguments at `by`, as that of the function's slope by their tangents."""
        if self.rules.nonlinear_vjp:
            raise GradientError(
                "this gradient has no derivative, since this defvjp rule is not linear in its cotangent",
                self.rules.nonlinear_vjp,
                "Clip or normalize the gradient afterwards, and not in the rule.",
            )
        function, arity = _with_tangents(self.function, by), self.arity + len(by)
        tangents, slopes = range(self.arity, arity), [self.results + n for n in self.seeded]
        return Transpose(function, arity, 2 * self.results, tangents, slopes, self.checkpoint)

    def _symmetric_jvp(self, inputs: Sequence[Buffer], tangents: Derivatives) -> Derivatives:
        arity, results = self.arity, self.results
        moved = [n for n in tangents if n < arity]
        seeds = [(self.seeded[n - arity], tangent) for n, tangent in tangents.items() if n >= arity]
        if moved:
            seeds += [(results + n, seed) for n, seed in zip(self.seeded, inputs[arity:], strict=True)]
        gradient = replace(
            self,
            function=_with_tangents(self.function, moved),
            arity=arity + len(moved),
            results=2 * results,
            seeded=[n for n, _ in seeds],
        )
        arguments = [*inputs[:arity], *[tangents[n] for n in moved], *[seed for _, seed in seeds]]
        return dict(enumerate(bind(gradient, arguments)))


class Transpose(Gradient):
    """The `Gradient` of a function that is linear in the arguments at `by`, and takes any values for them.

    Its `vjp` needs no forward mode, since the slope of such a function along `c` is its value at `c`.
    """

    name = "a transposed rule"

    def jvp(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], tangents: Derivatives) -> Derivatives:
        return self._symmetric_jvp(inputs, tangents)

    def vjp(self, inputs: Sequence[Buffer], active: Sequence[int], cotangents: Derivatives) -> Derivatives:
        arguments = list(inputs)
        for n, position in enumerate(self.by):
            arguments[position] = cotangents.get(n) or untracked.zeros_like(inputs[position])
        return self.pull_at(arguments, active)

    def pull_at(self, inputs: Sequence[Buffer], active: Sequence[int]) -> Derivatives:
        """`vjp`, given inputs that have the cotangents at `by`."""
        arity, by = self.arity, [n for n in active if n < self.arity]
        tape, results = record(self.function, inputs[:arity], by, self.checkpoint)
        values = [results[n] for n in self.seeded]
        found = _pull(tape, seed_views(values, inputs[arity:]), [inputs[n] for n in by])
        return dict(zip(by, found, strict=True)) | {n: values[n - arity] for n in active if n >= arity}


def record(
    function: Function, arguments: Sequence[Buffer], by: Sequence[int], checkpoint: bool
) -> tuple[TapeRecorder, list[Buffer]]:
    """Run a function on a new tape, whose parameters are the arguments at `by`. No block may be open."""
    tape = (CheckpointingRecorder if checkpoint else TapeRecorder)(uses_requires_grad=False)
    for n in by:
        tape.add_parameter(arguments[n])
        tape.use(arguments[n])
    with recorders.block(tape):
        return tape, function(arguments)


def seed_views(results: Sequence[Buffer], seeds: Sequence[Buffer]) -> list[tuple[View, View]]:
    """Buffers and their seeds, as a backward pass takes them."""
    return [(result.whole(), result.whole().on(seed)) for result, seed in zip(results, seeds, strict=True)]


def _pull(tape: TapeRecorder, seeds: Sequence[tuple[View, View]], by: Sequence[Buffer]) -> list[Buffer]:
    """The gradients of some of a tape's parameters. It frees the tape."""
    tape.check_success()
    tape.plan([view for view, _ in seeds])
    backward = BackwardPass(seeds)
    tape.reverse(backward, retain=False)
    return [backward.gradient(buffer) for buffer in by]


def _with_tangents(function: Function, moved: Sequence[int]) -> Function:
    """A function in forward mode.

    After its arguments it takes a tangent for each at `moved`, and after its results it gives one for each.
    """

    def pushed(inputs: Sequence[Buffer]) -> list[Buffer]:
        arity = len(inputs) - len(moved)
        recorder = TangentRecorder(recorders.thread.block, is_private=True)
        recorder.replaces_vjp = True
        recorder.duals.update(zip([inputs[n] for n in moved], inputs[arity:], strict=True))
        with recorders.block(recorder):
            results = function(inputs[:arity])
        return results + [recorder.tangent(result.whole()).buffer for result in results]

    return pushed
