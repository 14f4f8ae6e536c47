"""`kernel.explain`: what the compiler did with a kernel, line by line."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp

from kerngrad.compiler.driver import cpu_options, outline_of, specialize, tidied
from kerngrad.dialects import kernel as k
from kerngrad.jit.analysis.assumptions import AssumptionChecker
from kerngrad.language import sources, types
from kerngrad.lowering import pipelines
from kerngrad.lowering.remarks import remarks
from kerngrad.protocol.code import Target
from kerngrad.runtime.cpu.device import CPU
from kerngrad.runtime.memory import View


def explain(
    module: ModuleOp, target: Target, dim: tuple[int, ...], views: Sequence[View], scalars: bytes
) -> str:
    outline, views = outline_of(tidied(module), target), list(views)
    for role, source, layout in outline.extras:
        log = CPU.dense(types.u32, (0,) * len(layout.shape))
        views.append(views[source] if role in k.MIRRORS else log)
    key = bytes(16)  # of the random numbers, if it draws any
    assumptions, _ = AssumptionChecker(outline)(dim, views, scalars + key)
    specialize(module, assumptions)
    gpu = target.kind != "cpu"
    pipelines.run("cuda-threads" if gpu else f"cpu-threads{{{cpu_options(target, assumptions)}}}", module)
    lines: dict[tuple[str, int], dict[str, dict[str, None]]] = {}
    for func in module.ops:
        assert isinstance(func, k.FuncOp)
        for frame, subject, what in remarks(func, gpu):
            lines.setdefault((frame.filename, frame.lineno), {}).setdefault(subject, {})[what] = None
    text = []
    for (filename, lineno), subjects in sorted(lines.items()):
        text.append(f"{filename}:{lineno}: {sources.line(filename, lineno).strip()}")
        text += [f"    {subject}: {', '.join(methods)}" for subject, methods in subjects.items()]
    return "\n".join(text)
