"""The buffers of one run of a function on a batch.

The function sees arrays of one slice's shape. A buffer whose contents differ from slice to slice is
*batched*: its own memory is unused, and it stands for a buffer that has all slices, one after another. A new
buffer is *uniform*, and what is done to it is done once, until something batched is written to it.

Some things cannot be done for all slices at once, such as reading a batched buffer on the host. Then the run
*unbatches*: it copies the first slice into each batched buffer, and goes on as the run of that slice. Nothing
has to be undone, since until then no command has had an effect that the first slice alone would not have had.
For the same reason a run can be *abandoned*, and all slices run afresh. That takes the place of unbatching
once a block or a rule has been given the batched buffers themselves.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NoReturn

from kerngrad.arrays.array import Array
from kerngrad.autograd.batching.captured import Footprint, Uses, reduction
from kerngrad.autograd.batching.draws import SliceDraws
from kerngrad.autograd.duals import lose_dual
from kerngrad.language.errors import Error, calling_frame
from kerngrad.runtime import recorders, tracked
from kerngrad.runtime.commands import Alloc, Command, Copy
from kerngrad.runtime.memory import MAX_EXTENT, Buffer, View
from kerngrad.runtime.monitor import Cause
from kerngrad.runtime.recorders import thread

_DUAL_OF_A_BATCH = Cause(
    "this array got its dual from a FwdMode under vmap, which had one for each slice",
    "Return the dual from the function.",
)


class Abandoned(BaseException):
    """Ends an abandoned run. It is no `Exception`, so that the function's own handlers let it pass."""


class Stack:
    """A thread's recorders at one moment."""

    __slots__ = ("base", "batch", "block", "blocks")

    def __init__(self) -> None:
        self.block, self.base, self.batch = thread.block, thread.base, thread.batch
        self.blocks = list(recorders.block_recorders())

    def install(self) -> None:
        thread.block, thread.base, thread.batch = self.block, self.base, self.batch

    def submit(self, command: Command, is_tracked: bool = True) -> None:
        """Submit a command to these recorders, or if it is not tracked to the base recorders alone."""
        before = thread.block, thread.base, thread.batch
        thread.block = self.block if is_tracked or thread.block else None
        thread.base, thread.batch = self.base, self.batch
        try:
            recorder = (self.block or self.base) if is_tracked else self.base
            command.execute() if recorder is None else recorder.handle(command)
        finally:
            thread.block, thread.base, thread.batch = before

    def holder(self, buffer: Buffer) -> Buffer:
        """The buffer that holds another's contents beneath all of these batches."""
        return buffer if self.batch is None else self.batch.all_slices(flat(buffer)).buffer

    def is_live(self, buffer: Buffer) -> bool:
        return any(each.is_live(buffer) for each in self.blocks)


class BufferState:
    """What a run knows of a buffer that the function has used.

    Attributes:
        batch: None if it is uniform. Otherwise a view whose first axis steps through its slices.
        is_local: whether it is an input or the function has allocated it. If not, it is captured.
        is_private: whether the slices have one each, so that writing it has no effect on other slices.
        is_input: whether its contents must stay as they are, in case the slices are run one by one.
        is_new: whether nothing has been written to it since its `Alloc`, which may have `zeroed` it.
    """

    __slots__ = ("batch", "is_input", "is_local", "is_new", "is_private", "zeroed")

    def __init__(self, is_local: bool, is_input: bool = False, batch: View | None = None) -> None:
        self.is_local, self.is_private, self.is_input, self.batch = is_local, is_local, is_input, batch
        self.is_new = self.zeroed = False

    def all_slices(self, view: View, padding: int = 0) -> View:
        """A view of the buffer in all slices: it has a new first axis, and then `padding` axes of one."""
        batch = self.batch
        assert batch is not None
        shape = batch.shape[:1] + (1,) * padding + view.shape
        strides = batch.strides[:1] + (0,) * padding + view.strides
        return View(batch.buffer, batch.offset + view.offset, shape, strides, view.rank + 1 + padding)

    def one_slice(self, view: View, number: int) -> View:
        """A view of the buffer in one slice."""
        batch = self.batch
        assert batch is not None
        offset = batch.offset + number * batch.strides[0] + view.offset
        return View(batch.buffer, offset, view.shape, view.strides, view.rank)


class Batch:
    """One run of a function on `size` slices. That of a `CustomOp`'s rule has the op's own run as `parent`.

    Attributes:
        stacks: what lies beneath each of its recorders that is open. Its commands go to the last.
        is_batched: whether the run is still that of all slices, and not of the first alone.
        is_abandoned: whether its results mean nothing.
        can_unbatch: False once anything but its recorders knows of its batched buffers.
        has_rules: whether it is the run of a `CustomOp`'s rule, or has applied an op whose rules may run.
        shared_gradients: the lowered buffers whose `grad` all slices would add to.
        footprints: those of the captured buffers that are private, although they were not replaced at once.
        partial_sums: for each captured buffer that is only added to, the one that a slice adds to instead.
        originals: a copy of the buffer of each shared input that the first slice may have changed.
        tapes: the function's own that hold a recording.
        repeats: what a recorder has rewritten since a buffer was last allocated or batched.
    """

    def __init__(self, size: int, draws: SliceDraws, parent: Batch | None = None) -> None:
        self.size, self.draws, self._parent = size, draws, parent
        self.stacks = [Stack()]
        self.is_batched, self.is_abandoned, self.can_unbatch = True, False, parent is None
        self.has_rules = parent is not None
        self.shared_gradients: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self.footprints: dict[Buffer, Footprint] = {}
        self.partial_sums: dict[Buffer, Buffer] = {}
        self.failure = 0
        """The id of the error of a launch that has failed. A reference would make a cycle."""
        self.originals: dict[Buffer, Buffer] = {}
        self.tapes: weakref.WeakSet[object] = weakref.WeakSet()
        self.repeats: dict[object, Command] = {}
        self.states: weakref.WeakKeyDictionary[Buffer, BufferState] = weakref.WeakKeyDictionary()
        self._inputs: list[Array] = []
        """The mapped ones. A rule may read them after a checkpointed tape would have freed them."""
        self._shared: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._aliases: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()

    # Inputs and outputs

    def slice_of(self, batch: Array) -> Array:
        """The array that stands for each slice of an input. The slices must be C-contiguous."""
        self._inputs.append(batch)
        views = []
        for view in batch.views:
            own = self._allocate(view.buffer, view.shape[1:], view.rank - 1)
            if not view.buffer.padded:  # Code for the batch assumes what code for the slice does.
                own.buffer.padded = False
                own = View(own.buffer, 0, own.shape, own.strides, own.rank)
            views.append(own)
            self.states[own.buffer] = BufferState(True, True, view)
        result = Array(batch.dtype, tuple(views))
        for view in views:
            view.buffer.user = weakref.ref(result)
        return result

    def share(self, array: Array) -> Array:
        """Note and return an input that all slices share. It must have its buffers to itself, in full."""
        for view in array.views:
            self.states[view.buffer] = BufferState(True, True)
            self._shared.add(view.buffer)
        return array

    def is_shared(self, buffer: Buffer) -> bool:
        """Whether a buffer is that of an input which all slices share, so that its memory is the caller's."""
        return buffer in self._shared or (self._parent is not None and self._parent.is_shared(buffer))

    def note_results(self, outputs: Sequence[Array]) -> None:
        """Note that the function returns some arrays, which is a use of them."""
        for view in [view for output in outputs for view in output.views]:
            self._check_not_summed(view.buffer)

    def batches_of(self, outputs: Sequence[Array]) -> list[Array]:
        """What some arrays hold in each slice, along a new first axis. No two results share a buffer."""
        results, taken = [], set[Buffer]()
        for output in outputs:
            views, made = [], []
            for view in output.views:
                state, batch = self.find(view.buffer), self.all_slices(view)
                for each in self.stacks[-1].blocks:
                    each.monitor.check(view)
                    each.monitor.check(batch)
                if batch is view or batch.buffer in taken or not self.can_unbatch:  # A rule may yet use it.
                    source = batch
                    batch = self._allocate(view.buffer, (self.size, *view.shape), view.rank + 1)
                    self.move(batch, source)
                    made.append(batch.buffer)
                elif state is not None and not state.is_input:
                    made.append(batch.buffer)
                taken.add(batch.buffer)
                views.append(batch)
            results.append(Array(output.dtype, tuple(views)))
            for buffer in made:
                buffer.user, buffer.last_slice = weakref.ref(results[-1]), 0
        return results

    def finish(self) -> None:
        """Leave in each array that outlives the run what a loop over the slices would have."""
        for buffer, partial in self.partial_sums.items():
            self.stacks[-1].submit(
                reduction(flat(buffer), self.states.pop(partial).all_slices(flat(partial)))
            )
        self._keep_slice(self.size - 1, has_ended=True)
        for buffer in list(self.states):
            if (holder := self.holder(buffer)) is not buffer and holder.dual is not None:
                lose_dual(buffer, _DUAL_OF_A_BATCH)

    def commit(self, may_add_batches: bool) -> None:
        """Have the parent's run, and its later rules, see what this one has written."""
        parent = self._parent
        assert parent is not None
        for buffer, state in list(self.states.items()):
            if state.is_private and not state.is_input:
                theirs = parent.find(buffer)
                if theirs and theirs.batch and not theirs.is_input:
                    self.move(
                        theirs.all_slices(flat(buffer)), self.all_slices(flat(buffer)), is_tracked=False
                    )
                elif may_add_batches:
                    if any(stack.is_live(parent.holder(buffer)) for stack in parent.stacks):
                        parent.abandon()  # Its blocks have missed the move to another holder.
                    parent.repeats.clear()
                    parent.states[buffer] = state

    def expect_rules(self) -> None:
        """Note that an op's rules may run on the batch. They know of no footprints and no partial sums."""
        if self.footprints or self.partial_sums:
            self.abandon()
        self.has_rules = True

    def is_running(self) -> bool:
        """Whether the run has yet to end. The rules of its ops may be called before that, or after."""
        return bool(self.stacks)

    def close(self) -> None:
        """Let go of the recorders, which may refer to the batch through their rules."""
        self.stacks, self.originals = [], {}

    # Unbatching

    def unbatch(self) -> None:
        """Go on as the run of the first slice alone, or if that cannot be, `abandon` the run."""
        if self.is_abandoned or not self.can_unbatch:
            self.abandon()
        if self.is_batched:
            self.is_batched = False
            for buffer in self._shared:
                self.save_original(buffer)
            self._keep_slice(0, has_ended=False)
            self.states.clear()

    def abandon(self) -> NoReturn:
        """End the run by an exception, so that its caller runs the slices one by one."""
        if not self.is_running():
            raise Error("this belongs to a run under vmap, which has ended", [calling_frame()])
        self.is_abandoned = True
        raise Abandoned

    def save_original(self, buffer: Buffer) -> None:
        """Copy a shared input for the later slices, unless that has been done."""
        if buffer not in self.originals:
            copy = self._allocate(buffer, flat(buffer).shape, 1)
            self.move(copy, flat(buffer))
            self.originals[buffer] = copy.buffer

    def _keep_slice(self, number: int, has_ended: bool) -> None:
        """Copy one slice into each batched buffer that is still in use and may lack it."""
        self.repeats.clear()
        for buffer, state in list(self.states.items()):
            if state.batch is None or not state.is_private or buffer.is_dropped():
                continue
            if not (has_ended and (self.is_shared(buffer) or (state.is_input and self._parent))):
                self.move(flat(buffer), state.one_slice(flat(buffer), number))

    # Buffers

    def find(self, buffer: Buffer) -> BufferState | None:
        """The state of a buffer, unless it is a captured one that has not been used."""
        state = self.states.get(buffer)
        theirs = self._parent.find(buffer) if state is None and self._parent else None
        if theirs and (theirs.is_local or theirs.batch is not None):
            state = self.states[buffer] = BufferState(theirs.is_local, True, theirs.batch)
        return state

    def state(self, buffer: Buffer) -> BufferState:
        """The state of a buffer that is being used."""
        if (state := self.find(buffer)) is None:
            self._check_not_summed(buffer)
            state = self.states[buffer] = BufferState(is_local=False)
        return state

    def is_private(self, buffer: Buffer) -> bool:
        """Whether each slice has a buffer of its own in this one's place."""
        state = self.find(self.partial_sums.get(buffer, buffer))
        return state is not None and (state.is_private or state.batch is not None)

    def owns(self, buffer: Buffer) -> bool:
        """Whether a buffer's own memory is the run's, and neither captured nor a shared input's."""
        return self.state(buffer).is_local and not self.is_shared(buffer)

    def holder(self, buffer: Buffer) -> Buffer:
        """The buffer that holds another's contents: its batch, or itself."""
        state = self.find(self.partial_sums.get(buffer, buffer))
        return buffer if state is None or state.batch is None else state.batch.buffer

    def all_slices(self, view: View) -> View:
        """A view in all slices, or the view itself if it is uniform."""
        self._check_not_summed(view.buffer)
        state = self.find(view.buffer)
        return view if state is None or state.batch is None else state.all_slices(view)

    def note_new(self, buffer: Buffer, zeroed: bool) -> None:
        """Note a buffer that the function has allocated."""
        self.repeats.clear()  # or it would keep dropped arrays alive
        state = self.states[buffer] = BufferState(is_local=True)
        state.is_new, state.zeroed = True, zeroed

    def privatize(self, buffer: Buffer, command: Command) -> None:
        """Give each slice a captured buffer of its own, if the command that is its first use allows that."""
        if buffer.foreign or buffer in self.partial_sums or ((state := self.find(buffer)) and state.is_local):
            return
        theirs = self._parent.find(buffer) if self._parent and self._parent.is_running() else None
        if theirs and not theirs.is_private:  # The function has read it, and so will its next slice.
            return
        if not (is_new := (uses := Uses.of(command, buffer)).replace_all()):
            if self.has_rules or buffer.requires_grad or not (footprint := Footprint(buffer)).add(uses):
                return
            self.footprints[buffer] = footprint
        state = self.states[buffer] = BufferState(is_local=False)
        state.is_private, state.is_new = True, is_new

    def start_sum(self, buffer: Buffer) -> None:
        """Give each slice zeros to add to, in place of a captured buffer that nothing has used."""
        (length,) = flat(buffer).shape
        if not (self.has_rules or buffer.foreign or buffer.requires_grad) and 0 < length <= MAX_EXTENT:
            self.can_unbatch = False
            partial = self.partial_sums[buffer] = self._allocate(buffer, (length,), 1).buffer
            self.note_new(partial, zeroed=True)
            self.make_batch(partial, self.states[partial])

    def _check_not_summed(self, buffer: Buffer) -> None:
        """Abandon the run if a buffer lacks what has been added to it, since each slice must see that."""
        if buffer in self.partial_sums:
            self.abandon()

    def make_batch(
        self, buffer: Buffer, state: BufferState, is_tracked: bool = True, keeps_contents: bool = True
    ) -> None:
        """Give a buffer a batch of its own, which may be written."""
        self.repeats.clear()
        old, stack = self.holder(buffer), self.stacks[-1]
        for each in [block for other in self.stacks[:-1] for block in other.blocks]:
            if each.differentiates and each not in stack.blocks and each.is_live(stack.holder(old)):
                self.abandon()  # That block is hidden, and would miss the move.
        if old.requires_grad:  # Only the function's own tapes have a gradient for each slice.
            for each in self.stacks[0].blocks:
                each.use(old)
        is_parameter, old.requires_grad = old.requires_grad, False
        try:
            is_tracked = is_tracked or stack.is_live(old)
            if (source := state.batch) is None:
                source = flat(buffer)
                shape, rank, zeroed = (self.size, *source.shape), 2, state.is_new and state.zeroed
            else:
                shape, rank, zeroed = source.shape, source.rank, False
            batch = self._allocate(buffer, shape, rank, zeroed, is_tracked)
            batch.buffer.user, batch.buffer.last_slice = buffer.user, (self.size - 1) * batch.strides[0]
            if keeps_contents and not state.is_new:
                self.move(batch, source, is_tracked)
        finally:
            old.requires_grad = is_parameter
        for each in stack.blocks if state.is_private and not (state.is_input or state.is_new) else ():
            if buffer not in each.monitor.lost:
                each.cut(buffer)  # Its own memory has no further part in the program.
        state.batch, state.is_input, state.is_new = batch, False, False

    def lower(self, view: View) -> View:
        """A view in all slices, for a block or a rule beneath the batch to use.

        Its buffer gets a batch of its own, whose `requires_grad` and `grad` stand for those of the buffer.
        """
        buffer, state = view.buffer, self.state(view.buffer)
        self.can_unbatch = False
        if state.batch is None or state.is_input:
            self.make_batch(buffer, state)
        holder = self.holder(buffer)
        if buffer.requires_grad and not holder.requires_grad and thread.opaque_call is not None:
            thread.opaque_call.own_parameter(holder)
        holder.requires_grad = buffer.requires_grad
        if buffer.requires_grad and state.is_local:
            tracked.gradient(buffer)
        if buffer.grad is not None and (theirs := self.find(buffer.grad)) and theirs.is_private:
            holder.grad = self.lower(flat(buffer.grad)).buffer
        elif buffer.requires_grad or buffer.grad is not None:
            self.shared_gradients.add(buffer)
        return state.all_slices(view)

    def alias(self, like: Buffer, holder: Buffer) -> Buffer:
        """The batched buffer that stands for one which the blocks beneath write, such as a tangent.

        `holder` is laid out as the batch of `like` is.
        """
        if (buffer := self._aliases.get(id(holder))) is None:
            batch = self.state(like).batch
            assert batch is not None
            buffer = self._aliases[id(holder)] = self._allocate(like, flat(like).shape, 1).buffer
            buffer.foreign = True  # It changes by no command of the function's.
            self.states[buffer] = BufferState(True, False, batch.on(holder))
        return buffer

    def _allocate(
        self, like: Buffer, shape: tuple[int, ...], rank: int, zeroed: bool = False, is_tracked: bool = True
    ) -> View:
        """A C-contiguous view of a new buffer, with the device and the scalars of another."""
        view, stack = like.device.dense(like.scalar, shape, rank, zeroed), self.stacks[-1]
        if (stack.block is not None and stack.block.needs_allocs) or stack.base is not None:
            stack.submit(Alloc(view, zeroed), is_tracked)
        return view

    def move(self, target: View, source: View, is_tracked: bool = True) -> None:
        """Copy values with their derivatives, whatever the function has turned off."""
        no_grad, thread.no_grad = thread.no_grad, False
        try:
            with recorders.suspension(source.buffer, False):
                self.stacks[-1].submit(Copy(target, source), is_tracked)
        finally:
            thread.no_grad = no_grad


def flat(buffer: Buffer) -> View:
    return buffer.flat(0, buffer.nbytes)
