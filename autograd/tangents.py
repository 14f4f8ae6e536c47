"""Forward mode for one launch: it submits the kernel with tangents in place of the user's.

That is an ordinary launch, so a tape beneath forward mode can differentiate it again.
"""

from collections.abc import Callable, Sequence

from kerngrad.jit import launcher, workspace
from kerngrad.jit.launch import KernelLaunch
from kerngrad.jit.program import Program
from kerngrad.language.errors import GradientError
from kerngrad.protocol.requests import WithTangents
from kerngrad.protocol.summaries import Positions, TangentSummary
from kerngrad.runtime.memory import View


def launch_with_tangents(
    launch: KernelLaunch,
    active: Positions,
    tangent_of: Callable[[View], View],
    order: int,
    replaces_vjp: bool = False,
) -> Positions:
    """Do a launch's work, and update the tangents of what it writes. Return which arrays get any.

    Its commands go to the thread's innermost block recorder, which must be the one beneath forward mode.

    Args:
        active: the arrays that have tangents.
        tangent_of: gives the tangent of a view of floats, which it allocates if there is none.
        order: 2 if an outer block will differentiate these commands, and otherwise 1.
        replaces_vjp: as in `TangentRecorder`.
    """
    cache, key = launch.bound.autograd_cache, (active, launch.disjoint(), order, replaces_vjp)
    if key not in cache:
        cache[key] = launch.program.derive(WithTangents(launch.analyses.aliasing, *key))
    program: Program[TangentSummary] = cache[key]
    receivers, extras = program.info
    refuse_numpy_outputs(launch, receivers)
    views = [*launch.views, *workspace.allocate(launch, extras, derivative=tangent_of)]
    launcher.launch(program, launch.dim, views, launch.scalars, False)
    return receivers


def refuse_numpy_outputs(launch: KernelLaunch, receivers: Sequence[int]) -> None:
    """Raise if a launch writes a derivative into a bare NumPy argument, in either mode."""
    for position in receivers:
        buffer, interface = launch.views[position].buffer, launch.program.interface
        if buffer.borrowed and buffer.scalar.kind == "f":
            raise GradientError(
                f"this writes a value that carries a derivative into `{interface.names[position]}`, "
                "a NumPy array, where the derivative would be lost",
                interface.writes[position],
                "Pass a kg.Array (kg.asarray shares NumPy's memory), or write kg.detach(value).",
            )
