"""What the thread's blocks make of a gradient that a tape finds while they are open.

Those that were open around the tape differentiate it. Any other has not seen how it came about, and loses it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from kerngrad.autograd import buffers
from kerngrad.autograd.backward import accumulate_grads
from kerngrad.autograd.duals import lose_dual
from kerngrad.autograd.recorder import TapeRecorder
from kerngrad.runtime import recorders, tracked
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.monitor import Cause
from kerngrad.runtime.recorders import BlockRecorder

_BEGAN_EARLIER = Cause(
    "this is the gradient of a tape that began before this block, which so cannot differentiate it",
    "Open that tape inside this block. For a constant, take kg.detach(...) of it.",
)
_ASKED_LATER = Cause(
    "this gradient was asked for after the outer block had ended, which so has not differentiated it",
    "Call gradient() inside the outer block.",
)


def unaware_blocks(tape: TapeRecorder, seeds: Iterable[Buffer] = ()) -> list[BlockRecorder]:
    """The blocks in which the gradients that a tape is about to find would lack their derivative.

    `seeds` are the user's arrays of them. `note_gradients` deals with the tape's own block.
    """
    if (tape.outer is None and recorders.thread.block is None) or recorders.thread.no_grad:
        return []
    around, present = list(tape.chain()), list(recorders.block_recorders())
    others = [each for each in present if each not in around] + [
        each for each in around[1:] if each.has_ended
    ]
    if not others:
        return []
    sources = [buffer for buffer in (*tape.buffers(), *seeds) if buffer.scalar.kind == "f"]
    return [each for each in others if any(map(each.is_live, sources))]


def lose_gradients(blocks: Sequence[BlockRecorder], gradients: Sequence[Buffer]) -> None:
    """Have some `unaware_blocks` refuse any use of the gradients."""
    for block in blocks:
        for gradient in gradients:
            if block.has_ended and block.tangent_order:
                lose_dual(gradient, _ASKED_LATER)
            else:
                block.monitor.lose(gradient, _ASKED_LATER if block.has_ended else _BEGAN_EARLIER)


def accumulate_in_block(found: Mapping[Buffer, Buffer], cleared: Sequence[View]) -> None:
    """`accumulate_grads` inside a block, by commands that it records if any gradient has a derivative."""
    old = [buffer.grad for buffer in (*found, *[view.buffer for view in cleared]) if buffer.grad]
    if not any(map(recorders.carries, (*found.values(), *old))):
        with recorders.paused():
            return accumulate_grads(found, cleared)
    for view in cleared:
        tracked.zero_gradient(view)
    with recorders.recorded_by(recorders.thread.block, no_grad=False):
        for buffer, terms in found.items():
            whole = buffer.whole()
            buffers.add(whole.on(tracked.gradient(buffer)), whole.on(terms))
