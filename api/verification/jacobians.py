"""Dense Jacobians: a row from each backward pass, or a column from each forward pass or difference."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerngrad.arrays.pytree import arrays_in
from kerngrad.autograd.functional import Pullback, Pushforward
from kerngrad.autograd.nesting import nested_call
from kerngrad.autograd.recorder import TapeRecorder
from kerngrad.language import types
from kerngrad.language.errors import GradientError
from kerngrad.runtime import recorders, tracked, untracked
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.monitor import Cause
from kerngrad.verification import plots
from kerngrad.verification.plots import Jacobians
from kerngrad.verification.progress import Progress
from kerngrad.verification.sandbox import Sandbox
from kerngrad.verification.spec import FlatArgument, JacobianSpec
from kerngrad.verification.substitution import Substitution

_STEPS = {types.f32: 2.0**-8, types.f64: 2.0**-20}
"""Near the cube root of the precision, where the errors of rounding and of truncation balance."""
_EVALUATED_IN_A_SANDBOX = Cause(
    "kg.jacobian or kg.gradcheck wrote this array, and the open block has not recorded that",
    "Launch the kernel in the block itself, or take kg.detach(...) of the array for a constant.",
)


class JacobianEvaluator:
    """Evaluates a `JacobianSpec`'s call many times from the same state, first in the constructor.

    Attributes:
        inputs, outputs: the arguments that the wanted blocks are of, by position.
        values: what each of those outputs held after the first evaluation.
        borrowed: each NumPy array among the outputs, with what the first evaluation left in it.
    """

    def __init__(self, spec: JacobianSpec, sandbox: Sandbox, original: Callable[[View], View]) -> None:
        self._spec, self._sandbox = spec, sandbox
        inputs, outputs = spec.columns(), spec.rows(spec.call())
        self._pairs = spec.pairs(inputs, outputs)
        self.inputs = {i: inputs[i] for i, _ in sorted(self._pairs)}
        self.outputs = {o: outputs[o] for o in sorted({o for _, o in self._pairs})}
        self.values = {o: argument.read() for o, argument in self.outputs.items()}
        # An input that a function returns is still an input, and is restored.
        restored = {view.buffer for view in _views(() if spec.outputs else spec.inputs)}
        results = [
            view for view in _views([argument.value for argument in outputs]) if view.buffer not in restored
        ]
        sandbox.keep(results, original)
        self.borrowed = [(a, a.copy()) for a in spec.outputs if isinstance(a, np.ndarray)]
        sandbox.rewind()

    def cheaper_first(self) -> tuple[str, str]:
        """Both modes, with the one that needs fewer passes first.

        A column runs the function's Python again and a row does not, so reverse mode wins a tie.
        """
        fewer_columns = _size(self.inputs) < _size(self.outputs)
        return ("forward", "reverse") if fewer_columns else ("reverse", "forward")

    def _evaluate(self) -> dict[int, FlatArgument]:
        """Make the call, and return the wanted outputs."""
        result = self._spec.call()
        if self._spec.outputs:
            return self.outputs
        outputs = self._spec.rows(result)
        for o, first in self.outputs.items():
            if o >= len(outputs) or outputs[o].size != first.size:
                raise ValueError(f"the size of `{first.name}` changes from one evaluation to the next")
        return {o: outputs[o] for o in self.outputs}

    def _blocks(self) -> Jacobians:
        """A matrix of zeros for each wanted block."""
        result = Jacobians()
        for i, o in self._pairs:
            columns, rows = self.inputs[i], self.outputs[o]
            result[i, o] = np.zeros((rows.size, columns.size), np.result_type(rows.dtype, columns.dtype))
            result.input_names[i], result.output_names[o] = columns.name, rows.name
        return result

    def _each_scalar(self, arguments: dict[int, FlatArgument], what: str) -> Iterator[tuple[int, int, View]]:
        """Each float as its argument's position, its position there and a view, with a line of progress."""
        with Progress(f"{self._spec.name}: {what}", _size(arguments)) as progress:
            for n, argument in arguments.items():
                for position, scalar in enumerate(argument.scalars()):
                    yield n, position, scalar
                    progress.step()

    @contextlib.contextmanager
    def _rewinding(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._sandbox.rewind()

    def forward(self) -> Jacobians:
        """The Jacobians by forward mode, with one evaluation for each column."""
        result = self._blocks()
        active = [(view, None) for argument in self.inputs.values() for view in argument.views]
        one = functools.cache(_one)
        for i, column, scalar in self._each_scalar(self.inputs, "forward mode"):
            push = Pushforward([*active, (scalar, one(scalar.buffer))])
            with self._rewinding():
                with push.recording():
                    outputs = self._evaluate()
                for o, argument in outputs.items():
                    if (i, o) in result:
                        result[i, o][:, column] = argument.read(push.tangent)
        return result

    def reverse(self, inspect: Callable[[TapeRecorder], None] | None = None) -> Jacobians:
        """The Jacobians by reverse mode, with one recording, and one backward pass for each row.

        `inspect` is given the recorder each time that it has been planned for an output.
        """
        result, one, planned = self._blocks(), functools.cache(_one), None
        pullback = Pullback([array for argument in self.inputs.values() for array in argument.arrays])
        with self._rewinding(), contextlib.closing(pullback.recorder):
            with pullback.recording():
                outputs = self._evaluate()
            for o, row, scalar in self._each_scalar(outputs, "reverse mode"):
                if o != planned:
                    pullback.plan(outputs[planned := o].views)
                    if inspect:
                        inspect(pullback.recorder)
                gradient = pullback.run([(scalar, one(scalar.buffer))])
                for i, argument in self.inputs.items():
                    if (i, o) in result:
                        result[i, o][row] = argument.read(gradient)
        return result

    def steps(self, eps: float | None, single: bool) -> dict[int, NDArray[np.float64]]:
        """How far to move each float of each input. The default grows for one that would not notice it."""
        if eps is not None:
            return {i: np.full(argument.size, float(eps)) for i, argument in self.inputs.items()}
        scalar = types.f32 if single else types.f64
        relative = float(np.finfo(scalar.numpy).eps) ** (2 / 3)
        sizes = {i: np.abs(argument.read(), dtype=np.float64) for i, argument in self.inputs.items()}
        return {
            i: np.maximum(_STEPS[scalar], relative * np.nan_to_num(x, posinf=0)) for i, x in sizes.items()
        }

    def differences(self, steps: dict[int, NDArray[np.float64]]) -> Jacobians:
        """The Jacobians by central differences, with two evaluations for each column."""
        result = self._blocks()
        centres = {i: argument.read().astype(np.float64) for i, argument in self.inputs.items()}
        for i, column, scalar in self._each_scalar(self.inputs, "differences"):
            centre, step = float(centres[i][column]), float(steps[i][column])
            high, low = (float(scalar.buffer.scalar(x)) for x in (centre + step, centre - step))
            if high == low and math.isfinite(centre):
                label = self.inputs[i].label(column)
                raise ValueError(f"eps={step} is too small to change `{label}`, which is {centre}")
            width = high - low if math.isfinite(centre) else 2 * step  # as it was stored, after rounding
            above, below = self._values_with(scalar, high, i), self._values_with(scalar, low, i)
            with np.errstate(all="ignore"):
                for o in above:
                    result[i, o][:, column] = np.subtract(above[o], below[o], dtype=np.float64) / width
        return result

    def _values_with(self, scalar: View, value: float, i: int) -> dict[int, NDArray[Any]]:
        """The wanted outputs of an evaluation in which one float of input `i` has another value."""
        with self._rewinding():
            tracked.fill(scalar, np.array(value))
            return {o: argument.read() for o, argument in self._evaluate().items() if (i, o) in self._pairs}


def _size(arguments: dict[int, FlatArgument]) -> int:
    return sum(argument.size for argument in arguments.values())


def _views(values: Sequence[Any]) -> list[View]:
    return [view for array in arrays_in(values) for view in array.views]


def _one(like: Buffer) -> View:
    view = untracked.dense(like.device, like.scalar, ())
    untracked.fill(view, np.ones(()))
    return view


@contextlib.contextmanager
def evaluator_for(
    spec: JacobianSpec, perturbs: bool = False, wide: bool = False
) -> Iterator[JacobianEvaluator]:
    """Give an evaluator that works in a sandbox.

    If it `perturbs` inputs it works on copies, since they may be read-only or in use. `wide` makes those f64.
    """
    sandbox = Sandbox()
    substitution = Substitution(spec.private() if perturbs else (), wide, sandbox.protect)
    with nested_call(_EVALUATED_IN_A_SANDBOX) as call:
        with sandbox.open(), substitution.open() if perturbs else contextlib.nullcontext():
            yield (evaluator := JacobianEvaluator(spec, sandbox, substitution.original))
        # A function that was shown copies of live arrays has left no trace in `reached`.
        if call.reached or any(recorders.is_live(view.buffer) for view in _views(spec.inputs)):
            call.lost = {view.buffer for view in sandbox.kept() if view.buffer.scalar.kind == "f"}
    for output, result in evaluator.borrowed:
        if output.flags.writeable:
            output[...] = result


def check_eps(eps: float | None) -> None:
    if eps is not None and not 0 < eps < math.inf:
        raise ValueError(f"eps must be positive and finite, not {eps}")


def jacobian(
    fn: Any,
    dim: Any = None,
    inputs: Any = None,
    outputs: Any = None,
    input_output_mask: Any = None,
    plot_jacobians: bool = False,
    mode: str = "auto",
) -> Jacobians:
    """A dict from `(input index, output index)` to a matrix of that output's floats by that input's.

    Every evaluation starts from the arrays as they came, and draws the same random numbers. Afterwards the
    outputs hold the result of one evaluation, and all else is as it was.

    Args:
        fn: a kernel, which is launched on `inputs + outputs`, or a function of `inputs` that returns arrays.
        dim: the threads of a kernel.
        inputs: the arguments. Those with `requires_grad` are differentiated by.
        outputs: the last arguments, in which `fn` leaves its results.
        input_output_mask: the (input, output) pairs that are wanted, each by name or by position.
        plot_jacobians: whether to show `jacobian_plot` of the result.
        mode: "forward" makes a pass for each column, and "reverse" one for each row. "auto" takes the one
            with fewer, or the other if that has no rule.
    """
    spec = JacobianSpec(fn, dim, inputs, outputs, input_output_mask, mode)
    show = plots.plotter(plot_jacobians)
    with evaluator_for(spec) as evaluator:
        refusals = []
        for each in evaluator.cheaper_first() if mode == "auto" else [mode]:
            try:
                result = evaluator.forward() if each == "forward" else evaluator.reverse()
                break
            except GradientError as refusal:
                refusals.append(refusal)
        else:
            raise refusals[0]
    show(result, f"Jacobian of {spec.name}")
    return result


def jacobian_fd(
    fn: Any,
    dim: Any = None,
    inputs: Any = None,
    outputs: Any = None,
    input_output_mask: Any = None,
    plot_jacobians: bool = False,
    mode: str = "auto",
    eps: float | None = None,
) -> Jacobians:
    """`jacobian` by central differences, for which `mode` makes no difference.

    Each float is moved by `eps` each way. By default that is about 1e-6, or 4e-3 if an input or an output
    holds f32, and more for a very large float.
    """
    spec = JacobianSpec(fn, dim, inputs, outputs, input_output_mask, mode)
    check_eps(eps)
    show = plots.plotter(plot_jacobians)
    with evaluator_for(spec, perturbs=True) as evaluator:
        arguments = [*evaluator.inputs.values(), *evaluator.outputs.values()]
        single = any(view.buffer.scalar is types.f32 for argument in arguments for view in argument.views)
        result = evaluator.differences(evaluator.steps(eps, single))
    show(result, f"Jacobian of {spec.name}, by differences")
    return result
