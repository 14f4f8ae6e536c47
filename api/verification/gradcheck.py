"""`kg.gradcheck`: both modes against central differences, in f64 where the program allows."""

from __future__ import annotations

import contextlib
import math
import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerngrad.autograd.nodes import LaunchNode
from kerngrad.autograd.recorder import TapeRecorder
from kerngrad.language import types
from kerngrad.language.errors import CompileError, GradientError
from kerngrad.protocol.requests import FirstSinglePrecision
from kerngrad.verification import plots
from kerngrad.verification.jacobians import JacobianEvaluator, check_eps, evaluator_for
from kerngrad.verification.plots import Jacobians
from kerngrad.verification.spec import JacobianSpec, Pair

_RTOL, _ATOL = 1e-5, 1e-7
_SINGLE_RTOL, _SINGLE_ATOL = 1e-2, 1e-3
_ROUNDINGS = 8
"""The units in the last place by which an output may be off."""


class _Tolerances(NamedTuple):
    """How far a derivative may be from its central difference."""

    rtol: float
    atol: float
    rounding: float
    """The relative error of an output that is allowed for. A difference divides it by the step."""


class _Report(NamedTuple):
    """The outcome of one check, with the derivatives less their differences as `errors`."""

    pinned: str | None
    """Where pinned f32 remains, if anywhere, in the words of the warning."""
    tolerances: _Tolerances
    mismatch: str | None
    errors: Jacobians


def gradcheck(
    fn: Any,
    dim: Any = None,
    inputs: Any = None,
    outputs: Any = None,
    input_output_mask: Any = None,
    plot_jacobians: bool = False,
    mode: str = "auto",
    eps: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    raise_exception: bool = True,
) -> bool:
    """Whether each entry of the Jacobian is within `atol + rtol * abs(difference)` of a central difference.

    While it runs, `float` means f64 in this thread, and `fn` sees its arrays of f32 as f64. If pinned f32
    remains, it warns and loosens the tolerances. The arguments are those of `jacobian_fd`, apart from these:

    Args:
        plot_jacobians: whether to show the derivatives less the differences.
        mode: "auto" checks reverse mode, and forward mode unless that has no rule. Or name one of them.
        rtol: by default 1e-5.
        atol: by default 1e-7, and what the rounding of an output does to its differences.
        raise_exception: whether a mismatch raises a `GradientError` that names the worst entry.
    """
    spec = JacobianSpec(fn, dim, inputs, outputs, input_output_mask, mode)
    check_eps(eps)
    for name, tolerance in ("rtol", rtol), ("atol", atol):
        if tolerance is not None and not 0 <= tolerance < math.inf:
            raise ValueError(f"{name} must be finite and not negative, not {tolerance}")
    show = plots.plotter(plot_jacobians)
    try:
        with evaluator_for(spec, perturbs=True, wide=True) as evaluator:
            report, obstacle = _check(evaluator, mode, eps, rtol, atol), ""
    except (TypeError, CompileError) as error:
        # Such as an array of f64 for a pinned parameter. Any other mistake is raised again below.
        report, obstacle = None, str(error).splitlines()[0] if str(error) else type(error).__name__
    if report is None:
        with evaluator_for(spec, perturbs=True) as evaluator:
            report = _check(evaluator, mode, eps, rtol, atol)
    if report.pinned:
        cause = f" In f64 it does not run: {obstacle}." if obstacle else ""
        warnings.warn(
            f"gradcheck: pinned f32 remains in {spec.name}, {report.pinned}, so the tolerances are "
            f"loosened to rtol={report.tolerances.rtol:g} and atol={report.tolerances.atol:g}.{cause}",
            stacklevel=2,
        )
    show(report.errors, f"Derivatives of {spec.name}, less their differences")
    if report.mismatch and raise_exception:
        raise GradientError(
            f"the derivatives of {spec.name} do not match its central differences.\n{report.mismatch}",
            hint="Look for a wrong custom rule, a kg.detach, a race, or a kink or a NaN near these inputs.",
        )
    return report.mismatch is None


def _check(
    evaluator: JacobianEvaluator, mode: str, eps: float | None, rtol: float | None, atol: float | None
) -> _Report:
    """Compare the Jacobians of the wanted modes with central differences."""
    places: list[str | None] = []
    for argument in (*evaluator.inputs.values(), *evaluator.outputs.values()):
        places += [f"in `{argument.name}`" for view in argument.views if view.buffer.scalar is types.f32]
    derivatives: dict[str, Jacobians] = {}
    # The recording shows what lies on the way to an output, so a check of forward mode tries it too.
    with contextlib.suppress(*[GradientError] * (mode == "forward")):
        derivatives["reverse"] = evaluator.reverse(
            lambda recorder: places.append(_single_precision(recorder))
        )
    if mode != "reverse":
        with contextlib.suppress(*[GradientError] * (mode == "auto")):
            derivatives = {**(derivatives if mode == "auto" else {}), "forward": evaluator.forward()}
    pinned = next(filter(None, places), None)
    tolerances, steps = _tolerances(rtol, atol, bool(pinned)), evaluator.steps(eps, bool(pinned))
    expected = evaluator.differences(steps)
    with np.errstate(all="ignore"):
        allowed = {
            (i, o): tolerances.atol
            + tolerances.rtol * np.abs(block)
            + tolerances.rounding * np.nan_to_num(np.abs(evaluator.values[o]), posinf=0)[:, None] / steps[i]
            for (i, o), block in expected.items()
        }
        mismatches = {
            name: _mismatch(evaluator, name, found, expected, allowed) for name, found in derivatives.items()
        }
        errors = derivatives[max(derivatives, key=lambda name: mismatches[name] is not None)]
        for pair, block in errors.items():
            block -= expected[pair]
    return _Report(pinned, tolerances, "\n".join(filter(None, mismatches.values())) or None, errors)


def _tolerances(rtol: float | None, atol: float | None, single: bool) -> _Tolerances:
    """The user's tolerances or the defaults, loosened if `single` precision remains."""
    rounding = _ROUNDINGS * float(np.finfo(np.float32 if single else np.float64).eps)
    if single:
        return _Tolerances(max(rtol or 0, _SINGLE_RTOL), max(atol or 0, _SINGLE_ATOL), rounding)
    rtol = _RTOL if rtol is None else rtol
    return _Tolerances(rtol, _ATOL, rounding) if atol is None else _Tolerances(rtol, atol, 0.0)


def _single_precision(recorder: TapeRecorder) -> str | None:
    """Where the tape's planned nodes first round a value to f32, if they do."""
    carriers = recorder.varied | recorder.overwritten
    for node in (each for each in recorder.nodes() if each.planned):
        if isinstance(node, LaunchNode):
            program, aliasing = node.launch.program, node.launch.analyses.aliasing
            frames = program.get(FirstSinglePrecision(aliasing, node.activity.summary.active))
            if frames is not None:
                line = f" ({frames[0].filename}:{frames[0].lineno})" if frames else ""
                return f"in the kernel {program.interface.name}{line}"
        elif any(view.buffer.scalar is types.f32 and view.buffer in carriers for view in node.views()):
            return "in an array that carries a derivative"
    return None


def _mismatch(
    evaluator: JacobianEvaluator,
    mode: str,
    found: Jacobians,
    expected: Jacobians,
    allowed: dict[Pair, NDArray[Any]],
) -> str | None:
    """A sentence on the entry that exceeds its tolerance by the largest factor, if any does."""
    candidates, count = [], 0
    for (i, o), block in found.items():
        error = np.abs(block - expected[i, o])
        rows, columns = np.nonzero(~(np.isfinite(error) & (error <= allowed[i, o])))
        if len(rows):
            count += len(rows)
            excess = np.nan_to_num((error / allowed[i, o])[rows, columns], nan=math.inf, posinf=math.inf)
            # A NaN in an output spoils its whole row of differences. The derivative points to its cause.
            size = np.nan_to_num(np.abs(block[rows, columns]), nan=math.inf, posinf=math.inf)
            n = np.lexsort((size, excess))[-1]
            candidates.append((excess[n], size[n], i, o, int(rows[n]), int(columns[n])))
    if not candidates:
        return None
    *_, i, o, row, column = max(candidates)
    return (
        f"In {mode} mode {count} of {sum(block.size for block in found.values())} entries are off. "
        f"The worst is d {evaluator.outputs[o].label(row)} / d {evaluator.inputs[i].label(column)} "
        f"(block {i, o}, row {row}, column {column}): "
        f"it is {found[i, o][row, column]:.9g}, and differences give {expected[i, o][row, column]:.9g}."
    )
