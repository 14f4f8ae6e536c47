"""Recording: which buffers carry a derivative, and which launches and writes therefore become steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from kerngrad.autograd import residuals
from kerngrad.autograd.adjoints import AdjointKey, LaunchActivity, meet
from kerngrad.autograd.loss_updates import LaterTerms
from kerngrad.autograd.nodes import Backward, HostWrite, InactiveLaunch, LaunchNode, Node, Watch
from kerngrad.autograd.undo import RestoredMemory, Undo, UndoLog
from kerngrad.jit.launch import Launch
from kerngrad.jit.program import Program
from kerngrad.language.errors import GradientError
from kerngrad.runtime import recorders
from kerngrad.runtime.device import Device
from kerngrad.runtime.executable import ErrorSink
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.monitor import Cause, MemoryUse, Monitor, blocks

_GRADIENT = Cause(
    "this is a gradient that backward has found inside the block, which cannot differentiate it again",
    "For second derivatives, use kg.grad or kg.hvp. For a constant, take kg.detach(...) of it.",
)


class TapeRecorder:
    """What one tape has recorded. Without `flags`, its parameters are only those that it is told of."""

    def __init__(self, flags: bool = True) -> None:
        self._flags = flags
        self.monitor = Monitor()
        self._later_terms: LaterTerms | None = None
        self.entries: list[Node | Undo] = []
        self.history = UndoLog(self.entries.append)
        self.varied: set[Buffer] = set()
        """The buffers that depend on a watched one. One of integers may hold the bits of such floats."""
        self.parameters: dict[Buffer, Watch] = {}
        """Those with `requires_grad`, each watched from where the tape first saw it."""
        self.watches: list[Watch] = []
        self._latest: dict[tuple[Buffer, bytes], Watch] = {}
        """Watching a view again moves its watch."""
        self.overwritten: set[Buffer] = set()
        """The varied buffers that a step writes."""
        self.devices: set[Device] = set()
        self.failure: BaseException | None = None
        self._used: set[Buffer] = set()

    def steps(self) -> list[Node]:
        return [entry for entry in self.entries if isinstance(entry, Node)]

    def _append(self, step: Node) -> None:
        self.entries.append(step)

    def born(self, view: View) -> None:
        """Nothing to do, since the steps keep their arrays alive."""

    def use(self, buffer: Buffer) -> bool:
        """Note that a buffer's contents are used, and say whether they carry a derivative."""
        if buffer not in self._used and (buffer.requires_grad or buffer in self.parameters):
            self._meet(buffer)
            self._used.add(buffer)
        return buffer in self.varied

    def _meet(self, buffer: Buffer) -> None:
        if self._flags and buffer.requires_grad and buffer not in self.parameters:
            self.parameter(buffer)

    def parameter(self, buffer: Buffer) -> None:
        self.parameters[buffer] = self.watch(buffer.whole())

    def carries(self, buffer: Buffer) -> bool:
        return buffer in self.varied or buffer in self.monitor.lost

    def is_live(self, buffer: Buffer) -> bool:
        return self.carries(buffer) or (self._flags and buffer.requires_grad and buffer not in self._used)

    def cut(self, buffer: Buffer) -> None:
        self.monitor.lost.pop(buffer, None)
        self.parameters.pop(buffer, None)
        self._used.discard(buffer)
        if buffer in self.varied:
            self.varied.remove(buffer)
            self.overwritten.add(buffer)
            self._append(HostWrite(buffer.whole(), None, [buffer]))

    def custom(self, step: Node) -> None:
        """Add a step whose `fresh` buffers are its outputs."""
        self.varied.update(step.fresh)
        self.overwritten.update(step.fresh)
        self._append(step)

    def watch(self, view: View) -> Watch:
        self.monitor.expect(view.buffer)
        step = Watch(view, self._vary([view.buffer]))
        self._append(step)
        self.watches.append(step)
        key = view.buffer, view.descriptor
        if key in self._latest and not view.buffer.requires_grad:
            self._latest[key].cancelled = True
        self._latest[key] = step
        return step

    def _vary(self, buffers: list[Buffer]) -> list[Buffer]:
        """Mark the buffers as varied, and give those that were not."""
        fresh = [buffer for buffer in buffers if buffer not in self.varied]
        self.varied.update(fresh)
        return fresh

    def write(self, view: View, data: NDArray[Any]) -> None:
        self._constants(view)

    def _constants(self, view: View) -> None:
        buffer, whole = view.buffer, view.is_whole()
        if not whole or buffer in self._used:
            self._meet(buffer)
        elif earlier := self.parameters.get(buffer):  # This sets the value of a parameter.
            if not self._flags:
                return
            earlier.cancelled = True
            del self.parameters[buffer]
        if buffer in self.varied:
            self.overwritten.add(buffer)
            self._append(HostWrite(view, None, [buffer] if whole else ()))
            if whole:
                self.varied.remove(buffer)

    def copy(self, dst: View, src: View) -> None:
        if not self.use(src.buffer) or not recorders.carries_over(dst, src):
            self._constants(dst)
            return
        self.use(dst.buffer)
        fresh = self._vary([dst.buffer])
        if dst.is_whole() and dst.buffer is not src.buffer:
            fresh = [dst.buffer]
        self.overwritten.add(dst.buffer)
        self._append(HostWrite(dst, src, fresh))

    def launch(self, launch: Launch) -> None:
        setting, views, varied, step = launch.setting, launch.views, self.varied, None
        if setting.device not in self.devices:
            self.devices.add(setting.device)
        active, bit, foreign = 0, 1, False  # `active` has a bit for each array.
        for view in views:
            buffer = view.buffer
            if (buffer.requires_grad or buffer in self.parameters) and buffer not in self._used:
                self.use(buffer)
            if buffer in varied:
                active += bit
            if buffer.foreign:
                foreign = True
            bit += bit
        if active:
            distinct = setting.distinct and setting.distinct.of(views, launch.scalars)
            key = (active, distinct) if distinct else active
            if (route := setting.routes.get(key)) is None:
                route = setting.routes[key] = LaunchActivity(launch, active)
            if route.matters:
                step = LaunchNode(launch, route, ())
                if foreign:
                    refuse_numpy_outputs(launch, route.receivers)
                for position in launch.program.writes:
                    self.overwritten.add(buffer := views[position].buffer)
                    if buffer not in varied and position in route.receivers:
                        varied.add(buffer)
                        step.fresh += (buffer,)
        try:
            self._execute(launch, step)
        except BaseException as error:
            self.failure = self.failure or error
            raise

    def _execute(self, launch: Launch, step: LaunchNode | None) -> None:
        if step is None:
            self.entries.append(InactiveLaunch(launch))
            return launch.run(self)
        self.entries.append(step)
        step.need(self.history)
        if step.route.logged:
            run_step(step, self)
        else:
            launch.run(self)

    def await_backward(self) -> None:
        """The block has ended, and any number that it has computed may be the loss."""
        self._later_terms = LaterTerms(self.overwritten)

    # The backward pass, in this order. Nothing is refused once `start` has been called.

    def check_success(self) -> None:
        for device in self.devices:
            device.synchronize()
        if self.failure is not None:
            raise GradientError(
                "a launch on this tape failed, so what it wrote is unspecified and has no derivative",
                getattr(self.failure, "frames", ()),
                "Fix that launch, and record again.",
            ) from self.failure

    def check_loss(self, loss: View) -> None:
        if self._later_terms:
            self._later_terms.check(loss)

    def plan(self, seeded: Sequence[View]) -> None:
        """Find the steps between a watched array and a seed, and make each ready to be reversed."""
        for view in seeded:
            self.monitor.check(view)
        needed = {view.buffer for view in seeded}
        demands: dict[Program, dict[AdjointKey, int]] = defaultdict(lambda: defaultdict(int))
        for step in reversed(self.steps()):
            planned = step.planned = step.plan(needed)
            needed.difference_update(step.fresh)
            if planned and type(step) is LaunchNode:
                demands[step.launch.program][step.demand] += 1
        for program, steps in demands.items():
            meet(program, steps)

    def start(self, backward: Backward, seeds: Sequence[tuple[View, View]]) -> None:
        for view, seed in seeds:
            view.buffer.device.add(backward.shadow(view), seed)

    def reverse(self, backward: Backward, retain: bool) -> None:
        entries = list(self.entries)
        if not retain:
            self.close()
        backward.reverse(entries, RestoredMemory())

    def found(self, seeded: Sequence[View], gradients: Sequence[Buffer], retain: bool) -> None:
        """Gradients depend on whatever the seeded arrays do, and no block has recorded how."""
        if not blocks.open:
            return
        with recorders.monitored(MemoryUse(seeded, (), lambda _: gradients)):
            for gradient in gradients if retain and self in blocks.open else ():
                self.monitor.lose(gradient, _GRADIENT)

    def close(self) -> None:
        if self._later_terms:
            self._later_terms.close()
        self._later_terms = None
        self.history.close()
        self.entries.clear()


def run_step(step: LaunchNode, sink: ErrorSink, quiet: bool = False) -> None:
    """Run a launch so that it can be reversed."""
    launch, flow = step.actual, step.route.flow
    if not flow.extras:
        launch.run(sink)
        return
    variant = "recording", launch.plan.aliasing, flow.active, flow.distinct, quiet
    step.extras = residuals.run_logged(launch, launch.program.variant(launch.device, *variant), sink)


def refuse_numpy_outputs(launch: Launch, receivers: Sequence[int]) -> None:
    for position in receivers:
        buffer, interface = launch.views[position].buffer, launch.program.interface
        if buffer.borrowed and buffer.scalar.kind == "f":
            raise GradientError(
                f"this writes a value that carries a derivative into `{interface.names[position]}`, "
                "a NumPy array, where the derivative would be lost",
                interface.writes[position],
                "Pass a kg.Array (kg.asarray shares NumPy's memory), or write kg.detach(value).",
            )
