"""The JIT's way through the named pipelines. It imports xDSL, so it is imported only on a cache miss."""

from collections.abc import Sequence
from typing import Any, cast

from xdsl.dialects.builtin import ModuleOp

from kerngrad.compiler.codegen import cpu_of, generate
from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value, walk
from kerngrad.dialects.locations import frames
from kerngrad.dialects.text import parse_module, print_module
from kerngrad.dialects.types import f32, scalar_name
from kerngrad.jit.analysis.assumptions import Assumptions, Signature
from kerngrad.language.errors import CompileError, Frame
from kerngrad.lowering import arrays, pipelines, reports
from kerngrad.lowering.cpu import codegen, features
from kerngrad.lowering.llvm.emit import emit
from kerngrad.lowering.llvm.frames import frame_bytes
from kerngrad.passes.analysis import cost
from kerngrad.passes.analysis.accesses import is_access
from kerngrad.passes.analysis.activity import Activity
from kerngrad.passes.autodiff.detach import DetachLoads
from kerngrad.passes.configure.activity import SetActivity
from kerngrad.passes.configure.aliasing import SetAliasing
from kerngrad.passes.configure.disjoint import MarkDisjoint
from kerngrad.passes.optimize.assume import questions, scattered
from kerngrad.passes.summaries import flow, survey
from kerngrad.passes.verify.kernel import verify
from kerngrad.protocol.code import Code, ExtraArray, Role, Target
from kerngrad.protocol.layout import Layout
from kerngrad.protocol.summaries import (
    ActivitySummary,
    Aliasing,
    Interface,
    Lowered,
    MemorySummary,
    Positions,
    Tangent,
)
from kerngrad.runtime.cpu import jit

_STACK_BYTES = {"cpu": 8192, "cuda": 512}
"""What a thread may spend on the checkpoints of one loop. A GPU has that much for each resident thread."""


class Compiler:
    """Compiles the variants of one kernel."""

    def __init__(self, source: ModuleOp | str) -> None:
        self._source = parse_module(source) if isinstance(source, str) else source
        verify(self._source)
        self._prepared: dict[Aliasing | None, ModuleOp] = {}
        self._outlined: dict[object, ModuleOp] = {}

    def text(self) -> str:
        return print_module(self._source, locations=True)

    def interface(self) -> Interface:
        func = _func(self._source)
        position = {array: n for n, array in enumerate(func.arrays)}
        writes = [op for op in walk(func.block) if is_access(op) and op.EFFECTS.writes]
        places = {position[op.array]: frames(op.location) for op in reversed(writes)}
        draws = any(type(op) is k.DrawOp for op in walk(func.block))
        return Interface(func.sym_name.data, [func.name_of(array) for array in position], places, draws)

    def outline(self, recipe: tuple[Any, ...], target: Target) -> Signature:
        """Of the variant that a method of this class makes, given its name and then its arguments."""
        return outline_of(self._outlined.setdefault((recipe, target), self._variant(recipe, target)), target)

    def code(self, recipe: tuple[Any, ...], target: Target, assumptions: Assumptions) -> Code:
        module = self._outlined.pop((recipe, target), None)
        return _build(self._variant(recipe, target) if module is None else module, target, assumptions)

    def _variant(self, recipe: tuple[Any, ...], target: Target) -> ModuleOp:
        name, *arguments = recipe
        arguments += [target] * (name in ("adjoint", "blaming"))
        return tidied(getattr(self, name)(*arguments), name == "primal")

    def primal(self, aliasing: Aliasing | None) -> ModuleOp:
        return self._prepare(aliasing).clone()

    def _prepare(self, aliasing: Aliasing | None) -> ModuleOp:
        if aliasing not in self._prepared:
            module = self._source.clone()
            if aliasing:
                pipelines.run([SetAliasing(aliasing.groups, aliasing.must_alias)], module)
            pipelines.run("prepare", module)
            self._prepared[aliasing] = module
        return self._prepared[aliasing]

    def survey(self, aliasing: Aliasing | None) -> MemorySummary:
        return survey(_func(self._prepare(aliasing)))

    def quiet(self, aliasing: Aliasing | None) -> ModuleOp:
        module = self.primal(aliasing)
        pipelines.run("drop-prints", module)
        return module

    def marking(self, aliasing: Aliasing | None) -> ModuleOp:
        module = self.quiet(aliasing)
        pipelines.run("mark-accesses", module)
        return module

    def overwrites(self, aliasing: Aliasing | None, position: int) -> ModuleOp:
        module = self.primal(aliasing)
        pipelines.run(f"inspect-writes{{arrays={position}}}", module)
        return module

    def is_foreseeable(self, aliasing: Aliasing | None, position: int) -> bool:
        try:
            self.overwrites(aliasing, position)
        except CompileError:
            return False
        return True

    def _planned(self, aliasing: Aliasing | None, active: Positions, distinct: Positions) -> ModuleOp:
        """With its log planned. Which outputs will be seeded is not known yet, so all may be."""
        module = self.primal(aliasing)
        pipelines.run([SetActivity(active=active), MarkDisjoint(distinct)], module)
        pipelines.run("plan", module)
        return module

    def recording(
        self, aliasing: Aliasing | None, active: Positions, distinct: Positions, quiet: bool
    ) -> ModuleOp:
        module = self._planned(aliasing, active, distinct)
        pipelines.run("instrument-record,drop-prints" if quiet else "instrument-record", module)
        return module

    def adjoint(
        self,
        aliasing: Aliasing | None,
        active: Positions,
        distinct: Positions,
        seeded: Positions,
        target: Target,
    ) -> ModuleOp:
        module = self._planned(aliasing, active, distinct)
        pipelines.run([SetActivity(seeded=seeded)], module)
        pipelines.run(f"adjoint{{stack_bytes={_STACK_BYTES[target.kind]}}}", module)
        return module

    def blaming(self, *arguments: Any) -> ModuleOp:
        """It takes what `adjoint` does."""
        module = self.adjoint(*arguments)
        pipelines.run("blame-non-finite", module)
        return module

    def flow(self, aliasing: Aliasing | None, active: Positions, distinct: Positions) -> ActivitySummary:
        module = self._planned(aliasing, active, distinct)
        pipelines.run("replay-from-log", module)
        return flow(_func(module), sorted(self.interface().writes), distinct, _extras(_func(module)))

    def single_precision(self, aliasing: Aliasing | None, active: Positions) -> Sequence[Frame] | None:
        """The place of the first f32 value between an active array and a written one, if there is any."""
        module = self.primal(aliasing)
        pipelines.run([SetActivity(active=active)], module)
        func = _func(module)
        ops, flow = list(walk(func.block)), Activity(func)
        # No derivative passes through the body of a function with a rule, but its rounding does.
        sealed = [value for op in ops if type(op) is k.SealOp for value in op.outputs]
        calls = [op for op in ops if type(op) is k.CustomOp and any(map(flow.on_path, op.outputs))]
        bodies = Activity(func, sealed, [value for op in calls for value in op.values])
        for op in ops:
            if any(v.type == f32 and (flow.on_path(v) or bodies.on_path(v)) for v in op.outputs):
                return frames(op.location)
        return None

    # Other kernels, made from this one. Each comes with what its launcher has to know.

    def tangent(
        self,
        aliasing: Aliasing | None,
        active: Positions,
        distinct: Positions,
        order: int = 1,
        standalone: bool = True,
    ) -> tuple[ModuleOp, Tangent]:
        """`order` is 2 if a tape will differentiate the result."""
        module = self.primal(aliasing)
        pipelines.run([SetActivity(active=active), MarkDisjoint(distinct)], module)
        func = _func(module)
        activity, arrays = Activity(func), func.arrays
        receivers = [n for n in sorted(self.interface().writes) if activity.receives_derivative(arrays[n])]
        pipelines.run(f"tangent{{order={order}}}", module)
        summary = Tangent(tuple(receivers), _extras(func))
        if standalone:
            pipelines.run("make-standalone", module)
        return module, summary

    def sparse(self, arrangement: Any, mode: str) -> tuple[ModuleOp, bool]:
        from kerngrad.compiler.sparse import lowered

        return lowered(self._source, arrangement, mode)

    def detached(self, positions: Positions) -> tuple[ModuleOp, None]:
        module = self._source.clone()
        pipelines.run([DetachLoads(positions)], module)
        return module, None


def _func(module: ModuleOp) -> k.FuncOp:
    return cast(k.FuncOp, module.ops.first)


def _extras(func: k.FuncOp) -> list[ExtraArray]:
    def layout(array: Value) -> Layout:
        found = k.layout(array)
        return Layout(scalar_name(found.element), found.shape, found.strides, found.overlapping)

    return [
        ExtraArray(Role(role), source, layout(array)) for array, (role, source) in func.extra_arrays().items()
    ]


def tidied(module: ModuleOp, verified: bool = False) -> ModuleOp:
    if not verified:
        verify(module)
    pipelines.run("tidy", module)
    return module


def outline_of(module: ModuleOp, target: Target) -> Signature:
    func = _func(module)
    traffic, asked = cost.additions(func), questions(func)
    copiable = {*scattered(func), *(access.array for access in asked.accesses if access.kind == "other")}
    shared = {n: traffic[n] for n in sorted(copiable) if target.kind == "cpu"}
    return Signature(asked, _extras(func), shared, target.kind == "cpu" and not func.library)


def specialize(module: ModuleOp, assumptions: Assumptions) -> None:
    options = " ".join(f"{name}={','.join(map(str, n))}" for name, n in assumptions.assumed().items() if n)
    pipelines.run(f"specialize{{{options}}}", module)


def _to_llvm(module: ModuleOp, target: Target, assumptions: Assumptions) -> tuple[str, Code]:
    """The LLVM text of a tidied module, and all of the code but its image."""
    func = _func(module)
    specialize(module, assumptions)
    additions, instructions, collides = cost.additions(func), cost.instructions(func), cost.collides(func)
    plans = {op.string("plan") for op in walk(func.block) if "plan" in op.attributes}
    if target.kind == "cpu":
        pipelines.run(f"cpu{{{cpu_options(target, assumptions)}}}", module)
    else:
        pipelines.run("cuda", module)
    scratch = [(n, None if n in assumptions.copied else additions[n]) for n in arrays.scratch_arrays(module)]
    sites, sums, banded = reports.sites(module), "uniform" in plans, "banded" in plans
    return emit(module), Code(b"", sites, scratch, instructions, sums, banded, frame_bytes(module), collides)


def cpu_options(target: Target, assumptions: Assumptions) -> str:
    has = cpu_of(target).features
    flags = f"fma={features.has_fma(has)} broad={target.broad} narrow={assumptions.narrow}"
    return f"lanes={target.lanes} register={features.lanes(has)} {flags} long_rows={target.long_rows}".lower()


def _build(module: ModuleOp, target: Target, assumptions: Assumptions) -> Code:
    text, code = _to_llvm(module, target, assumptions)
    return code._replace(image=generate(text, target))


def show(module: ModuleOp, target: Target) -> Lowered:
    mlir = print_module(module, locations=True)
    text, _ = _to_llvm(tidied(module), target, Assumptions())
    if target.kind == "cpu":
        return Lowered(mlir, text, codegen.emit_assembly(text, jit.machine(cpu_of(target))))
    return Lowered(mlir, text, generate(text, target).decode())
