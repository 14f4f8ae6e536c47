"""`kernel.lower` and `kernel.explain`: what a launch compiles to. Nothing runs."""

from collections.abc import Sequence
from typing import Any

from kerngrad.jit import workspace
from kerngrad.jit.aliasing import aliasing_of, placement_of
from kerngrad.jit.binding import AccessAnalyses, BoundLaunch
from kerngrad.jit.program import Program
from kerngrad.jit.variants import first_versions
from kerngrad.language import sources
from kerngrad.protocol import requests
from kerngrad.protocol.code import Target
from kerngrad.protocol.summaries import Lowered, Positions
from kerngrad.runtime import determinism
from kerngrad.runtime.cpu.device import CPU
from kerngrad.runtime.memory import View


def lower(program: Program[Any], views: Sequence[View], mode: str, target: str) -> Lowered:
    """The code of a launch as text at three levels."""
    return program.get_uncached(requests.ListingOf(_variant(program, views, mode, ()), _target(target)))


def explain(
    program: Program[Any], dim: tuple[int, ...], views: Sequence[View], scalars: bytes, mode: str, target: str
) -> str:
    """The compiler's remarks on a launch, each under its line of the source."""
    aliasing, dim = aliasing_of(views), tuple(max(extent, 1) for extent in dim)
    analyses = AccessAnalyses(program.get(requests.MemorySummaryOf(aliasing)), aliasing)
    disjoint = analyses.disjoint(dim, views, scalars) if analyses.disjoint else ()
    text = []
    if determinism.enabled:
        bound = BoundLaunch(analyses, CPU, dim, views, placement_of(views) or None)
        if bound.may_need_order and bound.needs_order(views, scalars):
            program = program.derive(requests.InOrder(aliasing, racy=False))
            text.append("The threads run in order, since deterministic mode cannot rule out that it matters.")
    variant, chosen = _variant(program, views, mode, disjoint), _target(target)
    signature = program.get_uncached(query := requests.SignatureOf(variant, chosen))
    launch = dim, [*views, *workspace.placeholders(views, signature.extras)], scalars

    lines: dict[tuple[str, int], dict[str, dict[str, None]]] = {}
    for code in first_versions(program.get_uncached, signature, query, launch, determinism.enabled):
        for frame, subject, what in program.get_uncached(
            requests.RemarksOn(code.variant, chosen, code.assumptions)
        ):
            lines.setdefault((frame.filename, frame.lineno), {}).setdefault(subject, {})[what] = None
    for (filename, lineno), subjects in sorted(lines.items()):
        text.append(f"{filename}:{lineno}: {sources.line(filename, lineno).strip()}")
        text += [f"    {subject}: {', '.join(methods)}" for subject, methods in subjects.items()]
    return "\n".join(text)


def _variant(
    program: Program[Any], views: Sequence[View], mode: str, disjoint: Positions
) -> requests.Variant:
    """The variant for a mode. The arrays with `requires_grad` are active, or all floats if none has it."""
    aliasing = aliasing_of(views)
    floats = tuple(n for n, view in enumerate(views) if view.buffer.scalar.kind == "f")
    active = tuple(n for n in floats if views[n].buffer.requires_grad) or floats
    match mode:
        case "primal":
            return requests.Primal(aliasing)
        case "forward":
            return requests.Forward(aliasing, active, disjoint)
        case "reverse":
            return requests.Adjoint(
                aliasing, active, disjoint, tuple(n for n in floats if n in program.writes)
            )
    raise ValueError(f'mode must be "primal", "forward" or "reverse", not {mode!r}')


def _target(name: str) -> Target:
    target = CPU.target() if name == "cpu" else Target("cuda", name)
    return target._replace(deterministic=determinism.enabled)
