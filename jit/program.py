"""One specialisation of a kernel, and all the code that is compiled from it."""

from __future__ import annotations

import contextlib
import gc
import logging
import pickle
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from kerngrad.jit.analysis.assumptions import Assumptions, Variant
from kerngrad.jit.guards import inspector
from kerngrad.jit.launch import AccessAnalyses, BoundLaunch, Launch
from kerngrad.jit.monitoring import has_no_leftover, run_monitored
from kerngrad.jit.rng import next_key
from kerngrad.protocol.code import Target
from kerngrad.protocol.summaries import Aliasing, Interface, Lowered, Positions
from kerngrad.runtime import cache, profiling, recorders
from kerngrad.runtime.cpu import jit
from kerngrad.runtime.cpu.device import CPU
from kerngrad.runtime.device import Device, get_device
from kerngrad.runtime.executable import Executable
from kerngrad.runtime.isolation import isolated
from kerngrad.runtime.memory import View
from kerngrad.runtime.monitor import blocks

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from kerngrad.compiler.driver import Compiler

_log = logging.getLogger("kerngrad")
_MOST_SETTINGS = 1024


@contextlib.contextmanager
def compiling(kernel: str, what: str) -> Iterator[None]:
    """Take the compiler's lock, and pause the garbage collector, which would walk the IR over and over.

    Use it in an `isolated` function.
    """
    with profiling.span(kernel, "compile", what), jit.lock:
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            if was_enabled:
                gc.enable()


class Program:
    """A kernel's IR for one set of argument types and captured constants.

    The IR is kept on disk with what is compiled from it, so an adjoint can be compiled in a later
    process, and never depends on what the user's globals hold by then.
    """

    def __init__(self, key: str, interface: Interface, text: str, about: Any) -> None:
        self.interface = interface
        self.about = about
        """Whatever its maker wanted kept with it."""
        self.writes: Positions = tuple(sorted(interface.writes))
        self._key = key
        self._text = text
        self._compiler: Compiler | None = None
        self._loaded: dict[tuple[Any, ...], Variant] = {}
        self._summaries: dict[tuple[Any, ...], Any] = {}
        self._plans: dict[Aliasing | None, AccessAnalyses] = {}
        self.settings: dict[tuple[object, ...], BoundLaunch] = {}
        """By the key that `guards.inspector` gives, and for views that overlap, their placement."""
        self._draws = interface.draws
        self._inspect = inspector(len(interface.names))

    @classmethod
    def load(cls, key: str) -> Program | None:
        stored = cache.load(key)
        return None if stored is None else cls(key, *pickle.loads(stored))

    @classmethod
    @isolated
    def create(cls, key: str, name: str, module: ModuleOp, about: Any) -> Program:
        with compiling(name, "verification"):
            from kerngrad.compiler.driver import Compiler

            compiler = Compiler(module)
            parts = compiler.interface(), compiler.text(), about
        cache.store(key, pickle.dumps(parts))
        program = cls(key, *parts)
        program._compiler = compiler
        return program

    def launch(
        self,
        dim: tuple[int, ...],
        views: Sequence[View],
        scalars: bytes,
        check_races: bool | None,
        detached: bool = False,
    ) -> None:
        """Run the kernel, on the tape if there is one. Each scalar is an 8-byte word: see `SCALAR_WORDS`.

        `guards.shortcut` does the same for the usual case.
        """
        key, plain = self._inspect(dim, views) if views else ((dim, get_device()), True)
        recorder, placement = recorders.thread.recorder, None
        if not plain:  # Our own buffers are writable, and the elements of their views distinct.
            self._device_of(views)
            self._check_writable(views)
            if placement := _placement(views):
                key += (placement,)
        if 0 in dim:
            self._device_of(views)
            return
        if recorder is not None and (not plain or recorders.thread.no_grad) and not detached:
            constant = tuple([n for n, view in enumerate(views) if recorders.is_constant(view.buffer)])
            if constant:
                return self.derived("detached", constant).launch(dim, views, scalars, check_races, True)
        setting = self.settings.get(key) or self._settle(key, dim, views, placement, check_races)
        if self._draws:
            scalars += next_key()
        launch = Launch(self, setting, views, scalars)
        if check_races or (setting.race and setting.race.of(views, scalars)):
            from kerngrad.jit.race_check import check

            check(launch, placement or None, thorough=bool(check_races))
        if profiling.running:
            with profiling.span(launch.name, "forward", f"dim {dim}", setting.device):
                run_monitored(launch)
        elif (blocks.open and blocks.are_concerned(not plain)) or not (plain or has_no_leftover(views)):
            run_monitored(launch)
        elif recorder is not None:
            recorder.launch(launch)
        else:
            launch.run()

    def _settle(
        self,
        key: tuple[object, ...],
        dim: tuple[int, ...],
        views: Sequence[View],
        placement: object,
        check_races: bool | None,
    ) -> BoundLaunch:
        device, aliasing = self._device_of(views), aliasing_of(views) if placement else None
        if (plan := self._plans.get(aliasing)) is None:
            plan = self._plans[aliasing] = AccessAnalyses(
                self.summary("survey", aliasing), aliasing, check_races is None
            )
        if len(self.settings) >= _MOST_SETTINGS:
            self.settings.clear()
        setting = self.settings[key] = BoundLaunch(plan, device, dim, views, placement or None)
        return setting

    def _device_of(self, views: Sequence[View]) -> Device:
        device = views[0].buffer.device if views else get_device()
        for view in views:
            if view.buffer.device is not device:
                first, second = (self.interface.names[views.index(each)] for each in (views[0], view))
                raise ValueError(
                    f"`{second}` is on {view.buffer.device.name}, but `{first}` is on {device.name}. The"
                    " arrays of a launch must be on one device: move one with to(), or make it with"
                    " kg.array()."
                )
        return device

    def _check_writable(self, views: Sequence[View]) -> None:
        for position in self.writes:
            view, name = views[position], self.interface.names[position]
            if view.layout.overlapping:
                raise ValueError(f"the kernel writes `{name}`, whose own elements overlap; pass a copy")
            if not view.buffer.writable:
                raise ValueError(f"the kernel writes `{name}`, which is read-only; pass a copy")

    # The variants

    def variant(self, device: Device, *recipe: Any) -> Variant:
        """The code of `Compiler.<name>(*arguments)`, given the name and then the arguments."""
        found = self._loaded.get((device, recipe))
        if found is None:
            target, program = device.target(), weakref.proxy(self)

            def load(assumptions: Assumptions, broad: bool, long_rows: bool) -> Executable:
                hinted = target._replace(broad=broad, long_rows=long_rows) if target.kind == "cpu" else target
                with profiling.span(program.interface.name, "compile", "loading"):
                    return device.load(program._cached("code", recipe, hinted, assumptions))

            found = self._loaded.setdefault(
                (device, recipe), Variant(self._cached("outline", recipe, target), load)
            )
        return found

    def summary(self, *question: Any) -> Any:
        """`Compiler.<name>(*arguments)`, given the name and then the arguments."""
        if question not in self._summaries:
            self._summaries[question] = self._cached(*question)
        return self._summaries[question]

    def derived(self, *recipe: Any) -> Program:
        """The program that `Compiler.<name>(*arguments)` makes, given the name and then the arguments."""
        if recipe not in self._summaries:
            key = cache.key(self._key, self._text, repr(recipe))
            self._summaries[recipe] = Program.load(key) or self._derive(key, *recipe)
        found: Program = self._summaries[recipe]
        return found

    @isolated
    def _derive(self, key: str, name: str, *arguments: Any) -> Program:
        with compiling(self.interface.name, name):
            module, about = getattr(self._get_compiler(), name)(*arguments)
        return Program.create(key, self.interface.name, module, about)

    @isolated
    def _cached(self, name: str, *arguments: Any) -> Any:
        key = cache.key(self._key, self._text, repr((name, arguments)))
        what = arguments[0][0] if name == "code" else name
        if (stored := cache.load(key)) is not None:
            _log.debug("%s (%s): found in the cache", self.interface.name, what)
            return pickle.loads(stored)
        start = time.perf_counter()
        with compiling(self.interface.name, what):
            made = getattr(self._get_compiler(), name)(*arguments)
        _log.info("%s (%s): compiled in %.3f s", self.interface.name, what, time.perf_counter() - start)
        cache.store(key, pickle.dumps(made))
        return made

    def _get_compiler(self) -> Compiler:
        from kerngrad.compiler.driver import Compiler

        self._compiler = self._compiler or Compiler(self._text)
        return self._compiler

    # Inspection

    @isolated
    def lower(self, views: Sequence[View], mode: str, target: str) -> Lowered:
        from kerngrad.compiler.driver import show

        with compiling(self.interface.name, "lower"):
            lowered = show(*self._inspected(views, mode, target, ()))
        return lowered._replace(mlir=self._text) if mode == "primal" else lowered

    @isolated
    def explain(
        self, dim: tuple[int, ...], views: Sequence[View], scalars: bytes, mode: str, target: str
    ) -> str:
        from kerngrad.compiler.explain import explain

        aliasing = aliasing_of(views)
        plan = AccessAnalyses(self.summary("survey", aliasing), aliasing)
        distinct = plan.distinct(dim, views, scalars + bytes(16)) if plan.distinct else ()
        with compiling(self.interface.name, "explain"):
            return explain(*self._inspected(views, mode, target, distinct), dim, views, scalars)

    def _inspected(
        self, views: Sequence[View], mode: str, target: str, distinct: Positions
    ) -> tuple[ModuleOp, Target]:
        """The arrays with `requires_grad` are active, or all float arrays if none has it."""
        from kerngrad.lowering.cuda.codegen import check_architecture

        if mode not in ("primal", "forward", "reverse"):
            raise ValueError(f'mode must be "primal", "forward" or "reverse", not {mode!r}')
        if target != "cpu":
            check_architecture(target)
        chosen, aliasing = CPU.target() if target == "cpu" else Target("cuda", target), aliasing_of(views)
        floats = tuple(n for n, view in enumerate(views) if view.buffer.scalar.kind == "f")
        active = tuple(n for n in floats if views[n].buffer.requires_grad) or floats
        compiler = self._get_compiler()
        if mode == "primal":
            return compiler.primal(aliasing), chosen
        if mode == "forward":
            return compiler.tangent(aliasing, active, distinct, standalone=False)[0], chosen
        seeded = tuple(n for n in floats if n in self.writes)
        return compiler.adjoint(aliasing, active, distinct, seeded, chosen), chosen


def _placement(views: Sequence[View]) -> tuple[tuple[int, ...], ...]:
    """How the views overlap, wherever they lie. Foreign buffers may overlap too, so this goes by address.

    It has an entry for each view that starts before an earlier one ends: its position, that of the view
    before it in memory, the bytes between their starts, and which buffer each of the two has.
    """
    spans = []
    for position, view in enumerate(views):
        if view.start < view.stop:
            address = view.buffer.address
            spans.append((address + view.start, address + view.stop, position))
    spans.sort()
    found, reached, last_start, last = [], 0, 0, 0
    for start, stop, position in spans:
        if start < reached:
            owners = [view.buffer for view in views]
            found.append(
                (position, last, start - last_start, *[owners.index(owners[n]) for n in (position, last)])
            )
        if stop > reached:
            reached = stop
        last_start, last = start, position
    return tuple(found)


def aliasing_of(views: Sequence[View]) -> Aliasing | None:
    """None if no two of the views overlap."""
    if not (placement := _placement(views)):
        return None
    runs: dict[int, list[int]] = {}
    for position, before, *_ in placement:
        runs[position] = runs.setdefault(before, [before])
        runs[position].append(position)
    groups = [min(runs.get(position, [position])) for position in range(len(views))]
    first: dict[object, int] = {}
    must_alias = [
        first.setdefault((groups[position], view.buffer, view.descriptor, view.layout), position)
        for position, view in enumerate(views)
    ]
    return Aliasing(tuple(groups), tuple(must_alias))
