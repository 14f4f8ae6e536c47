"""Primitives: functions of buffers with derivative rules of their own, which nest to any depth.

No recorder looks into a primitive. Only the outermost block can be a plain tape, so nothing differentiates
a `vjp` rule. A `jvp` rule is recorded by the blocks around forward mode, and may bind primitives in turn.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from kerngrad.autograd import buffers
from kerngrad.autograd.cotangents import Cotangents
from kerngrad.autograd.nodes import HostCall, Node, is_finite
from kerngrad.language.errors import GradientError
from kerngrad.protocol.summaries import RuleSummary
from kerngrad.runtime import recorders, untracked
from kerngrad.runtime.memory import Buffer, View

Derivatives = Mapping[int, Buffer]
"""Tangents or cotangents, by the position of an input or an output. Those absent are zero."""


class Primitive:
    """A function from buffers to new buffers of floats. Nothing writes to either once it has been bound."""

    name: str
    """What an error calls it."""
    rules = RuleSummary(True, ())
    """The user's rules that its derivatives may follow, which need not be those of any function."""

    def evaluate(self, inputs: Sequence[Buffer]) -> list[Buffer]:
        """The outputs. No block records this."""
        raise NotImplementedError

    def jvp(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], tangents: Derivatives) -> Derivatives:
        """The tangents of the outputs, by commands that the thread's blocks can differentiate."""
        raise NotImplementedError

    def vjp(self, inputs: Sequence[Buffer], active: Sequence[int], cotangents: Derivatives) -> Derivatives:
        """The cotangents of the `active` inputs. No block records this."""
        raise NotImplementedError


def bind(primitive: Primitive, inputs: Sequence[Buffer]) -> list[Buffer]:
    """Evaluate a primitive, and let each of the thread's blocks differentiate it."""
    with recorders.hidden():
        outputs = primitive.evaluate(inputs)
    announce(primitive, inputs, outputs)
    return outputs


def announce(primitive: Primitive, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
    """Tell each block in which an input has a derivative that a primitive has been evaluated.

    The outermost comes first, since it must know of the outputs before it records an inner block's rule.
    """
    for recorder in reversed([each for each in recorders.block_recorders() if each.differentiates]):
        if not recorders.thread.no_grad and (active := [n for n, x in enumerate(inputs) if recorder.use(x)]):
            with recorders.recorded_by(recorder.outer):
                recorder.handle(Application(primitive, inputs, outputs, active))


class Application(HostCall):
    """An evaluation of a primitive, as one block sees it. `active` has the inputs with derivatives there."""

    __slots__ = ("active", "inputs", "outputs", "primitive")

    def __init__(
        self, primitive: Primitive, inputs: Sequence[Buffer], outputs: Sequence[Buffer], active: Sequence[int]
    ) -> None:
        self.primitive, self.inputs, self.outputs, self.active = primitive, inputs, outputs, active

    def node(self) -> Node:
        return _ApplicationNode(self)

    def push_tangents(self, tangent_of: Callable[[View], View]) -> None:
        floats = [n for n in self.active if self.inputs[n].scalar.kind == "f"]
        if len(floats) < len(self.active):
            raise GradientError(
                f"a derivative passes into {self.primitive.name} through the bits of an integer",
                hint="To treat the integers as constants, take kg.detach(...) of them.",
            )
        tangents = {n: tangent_of(self.inputs[n].whole()).buffer for n in floats}
        for n, tangent in self.primitive.jvp(self.inputs, self.outputs, tangents).items():
            buffers.copy(tangent_of(self.outputs[n].whole()), tangent.whole())


class _ApplicationNode(Node):
    """The node of an `Application`, whose adjoint is the primitive's `vjp`."""

    __slots__ = ("_call",)

    def __init__(self, call: Application) -> None:
        self._call, self.killed = call, call.outputs

    def views(self) -> Sequence[View]:
        return [buffer.whole() for buffer in (*self._call.inputs, *self._call.outputs)]

    def plan(self, needed: set[Buffer]) -> bool:
        if needed.isdisjoint(self.killed):
            return False
        needed.update([self._call.inputs[n] for n in self._call.active])
        return True

    def reverse(self, cotangents: Cotangents) -> None:
        call = self._call
        seeds = {
            n: cotangents.shadow(output.whole()).buffer
            for n, output in enumerate(call.outputs)
            if output in cotangents.shadows
        }
        with recorders.hidden():
            found = call.primitive.vjp(call.inputs, call.active, seeds) if seeds else {}
        for n, terms in found.items():
            whole = call.inputs[n].whole()
            if whole.buffer.scalar.kind != "f":
                continue
            if cotangents.check_nan and not is_finite(whole.on(terms)):
                raise GradientError(f"a derivative of {call.primitive.name} is NaN or infinite")
            untracked.add(cotangents.shadow(whole), whole.on(terms))
