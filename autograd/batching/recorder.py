"""The recorder of a batch. It rewrites the commands of one slice into commands on all slices.

The function sees arrays of one slice's shape. A buffer whose contents differ from slice to slice is
*batched*: its own memory is unused, and it stands for a buffer that has all slices, one after another. A new
buffer is *uniform*, and what is done to it is done once, until something batched is written to it.

Some things cannot be done for all slices at once, such as reading a batched buffer on the host. Then the
recorder *unbatches*: it copies the first slice into each batched buffer, and from then on rewrites nothing.
So the function goes on as the run of the first slice, and its caller runs the others. Nothing has to be
undone, since until then no command has had an effect that the first slice alone would not have had.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence

from kerngrad.arrays.array import Array
from kerngrad.autograd.batching.draws import SliceDraws
from kerngrad.autograd.batching.launches import over_batch, overwrites_all
from kerngrad.autograd.nodes import covers
from kerngrad.jit.launch import KernelLaunch
from kerngrad.language.errors import Error, KernelError
from kerngrad.runtime import recorders
from kerngrad.runtime.commands import Alloc, Command, Copy, Export, Fill, Readback, Rebind
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.monitor import Cause, Derivatives, MemoryUse, Monitor
from kerngrad.runtime.recorders import BaseRecorder, BlockRecorder, thread

_MOST_REPEATS = 64


class _BufferState:
    """What the recorder knows of a buffer that the function has used.

    Attributes:
        batch: None if it is uniform. Otherwise a view whose first axis steps through its slices.
        is_private: whether the slices have one each, so that writing it has no effect on other slices.
        is_input: whether its contents are an input's, which must stay as it is for the slices to come.
        is_new: whether nothing has been written to it since its `Alloc`, which may have `zeroed` it.
    """

    __slots__ = ("batch", "is_input", "is_new", "is_private", "zeroed")

    def __init__(self, is_private: bool, is_input: bool = False, batch: View | None = None) -> None:
        self.is_private, self.is_input, self.batch = is_private, is_input, batch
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


class BatchRecorder(BlockRecorder):
    """Records one run of a function on `size` slices. What it passes on, the open block differentiates.

    Attributes:
        is_batched: whether the run is still that of all slices, and not of the first alone.
        is_abandoned: whether its results mean nothing, as a launch failed or another thread used its arrays.
        originals: a copy of the buffer of each shared input that the first slice may have changed.
    """

    def __init__(self, size: int, draws: SliceDraws) -> None:
        self.outer, self.monitor = thread.block, _BatchMonitor(thread.block)
        self._beneath = list(recorders.block_recorders())
        self.is_batched, self.is_abandoned = True, False
        self._failure = 0
        """The id of the error of a launch that has failed. A reference would make a cycle."""
        self.originals: dict[Buffer, Buffer] = {}
        self._size, self._draws = size, draws
        self._base, self._enclosing = thread.base, thread.batch
        self._untracked = _UntrackedCommands(self)
        self._states: weakref.WeakKeyDictionary[Buffer, _BufferState] = weakref.WeakKeyDictionary()
        self._repeats: dict[tuple[object, ...], KernelLaunch] = {}
        """The launches that a loop may repeat, as rewritten since a buffer was last allocated or batched."""
        self._shared: list[Buffer] = []
        """The buffers of the inputs that all slices share."""

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record the body of a `with` statement."""
        thread.batch = self
        try:
            with recorders.stacked(self._untracked), recorders.block(self):
                yield
        finally:
            thread.batch = self._enclosing

    def is_genuine(self, error: Exception) -> bool:
        """Whether an error that has ended the run is one that some slice would have raised by itself."""
        return not self.is_abandoned or (id(error) == self._failure and isinstance(error, KernelError))

    # Inputs and outputs

    def slice_of(self, batch: Array) -> Array:
        """The array that stands for each slice of an input. The slices must be C-contiguous."""
        views = []
        for view in batch.views:
            own = self._allocate(view.buffer, view.shape[1:], view.rank - 1)
            if not view.buffer.padded:  # Code for the batch assumes what code for the slice does.
                own.buffer.padded = False
                own = View(own.buffer, 0, own.shape, own.strides, own.rank)
            views.append(own)
            self._states[own.buffer] = _BufferState(True, True, view)
        result = Array(batch.dtype, tuple(views))
        for view in views:
            view.buffer.user = weakref.ref(result)
        return result

    def share(self, array: Array) -> Array:
        """Note and return an input that all slices share. It must have its buffers to itself, in full."""
        for view in array.views:
            self._states[view.buffer] = _BufferState(True, True)
            self._shared.append(view.buffer)
        return array

    def batches_of(self, outputs: Sequence[Array]) -> list[Array]:
        """What some arrays hold in each slice, along a new first axis. No two results share a buffer."""
        results, taken = [], set[Buffer]()
        for output in outputs:
            views, made = [], []
            for view in output.views:
                for each in self._beneath:
                    each.monitor.check(view)
                state = self._states.get(view.buffer)
                batch = view if state is None or state.batch is None else state.all_slices(view)
                if batch is view or batch.buffer in taken:
                    source = batch
                    batch = self._allocate(view.buffer, (self._size, *view.shape), view.rank + 1)
                    self._move(batch, source)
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
        """Leave the last slice in each batched array that outlives the run, as a loop would have."""
        self._keep_slice(self._size - 1, skipped=self._shared)

    # Unbatching

    def unbatch(self) -> None:
        """Go on as the run of the first slice alone."""
        if self.is_abandoned:
            raise _abandoned()
        if self.is_batched:
            self.is_batched = False
            for buffer in self._shared:
                self._save_original(buffer)
            self._keep_slice(0)

    def unbatch_all(self) -> None:
        """`unbatch` this recorder and take it off the stack, and then those of the batches around it."""
        self.unbatch()
        self.has_ended = True
        if thread.block is self:
            thread.block = self.outer
        if thread.base is self._untracked:
            thread.base = self._base
        if self._enclosing is not None:
            self._enclosing.unbatch_all()

    def _save_original(self, buffer: Buffer) -> None:
        """Copy a shared input for the later slices, unless that has been done."""
        if buffer not in self.originals:
            copy = self._allocate(buffer, _flat(buffer).shape, 1)
            self._move(copy, _flat(buffer))
            self.originals[buffer] = copy.buffer

    def _keep_slice(self, number: int, skipped: Sequence[Buffer] = ()) -> None:
        """Copy one slice into each batched buffer that is still in use, and forget all buffers."""
        self._repeats.clear()
        states, self._states = list(self._states.items()), weakref.WeakKeyDictionary()
        for buffer, state in states:
            if state.batch is not None and not buffer.is_dropped() and buffer not in skipped:
                self._move(_flat(buffer), state.one_slice(_flat(buffer), number))

    def first_slice(self, view: View) -> View:
        """A view of the memory that has what another view holds in the first slice."""
        if (state := self._states.get(view.buffer)) is not None and state.batch is not None:
            view = state.one_slice(view, 0)
        return view if self._enclosing is None else self._enclosing.first_slice(view)

    # Commands. Each rule gives the command for the batch, or None if there is none.

    def handle(self, command: Command) -> None:
        if self.is_batched:
            rewritten: Command | None
            if thread.base is not self._untracked:  # The function's own recorder expects one slice.
                rewritten = None
            elif type(command) is KernelLaunch:
                rewritten = self._launch(command)
            elif type(command) is Alloc:
                rewritten = self._alloc(command)
            elif type(command) is Copy:
                return self._copy(command)
            elif type(command) is Fill:
                rewritten = self._fill(command)
            else:
                rewritten = None
            if rewritten is not None:
                try:
                    return self._pass_on(rewritten)
                except KernelError as error:  # If the function handles it, it does so for all slices.
                    self.is_abandoned, self._failure = True, id(error)
                    raise
            self.unbatch()
        self._pass_on(command, thread.base)

    def _alloc(self, command: Alloc) -> Command:
        self._repeats.clear()  # or it would keep dropped arrays alive
        state = self._states[command.view.buffer] = _BufferState(is_private=True)
        state.is_new, state.zeroed = True, command.zeroed
        return command

    def _launch(self, launch: KernelLaunch) -> Command | None:
        seed_step = self._draws.take_step()
        if (earlier := self._repeats.get(key := (launch.bound, seed_step, *launch.views))) is not None:
            return KernelLaunch(earlier.program, earlier.bound, earlier.views, launch.scalars)
        rewritten = self._rewrite_launch(launch, seed_step)
        if rewritten is not None and rewritten is not launch:
            if len(self._repeats) >= _MOST_REPEATS:
                self._repeats.clear()
            self._repeats[key] = rewritten
        return rewritten

    def _rewrite_launch(self, launch: KernelLaunch, seed_step: int) -> KernelLaunch | None:
        views, written = launch.views, launch.program.writes
        if launch.analyses.memory.prints:  # Lines must come slice by slice, and cannot be taken back.
            return None
        for position in written:
            view = views[position]
            if view.buffer not in self._states and covers(view) and overwrites_all(launch, position):
                self._adopt(view.buffer, views)
        states, varies = [], bool(seed_step)
        for view in views:
            states.append(state := self._states.get(view.buffer) or self._state(view.buffer))
            if state.batch is not None:
                varies = True
        for position in written:
            if not states[position].is_private:
                return None
            if states[position].is_input:
                varies = True
        for position in written:
            state = states[position]
            if varies and (state.batch is None or state.is_input):
                self._make_batch(views[position].buffer, state)
            state.is_new = False
        if not varies:
            return launch
        pairs = zip(views, states, strict=True)
        batches = [view if state.batch is None else state.all_slices(view) for view, state in pairs]
        return over_batch(launch, batches, self._size, seed_step)

    def _fill(self, command: Fill) -> Command | None:
        target = self._target(command.target, False, ())
        return None if target is None else Fill(target, command.data)

    def _copy(self, command: Copy) -> None:
        source, read = command.source, self._state(command.source.buffer)
        if (target := self._target(command.target, read.batch is not None, [source])) is None:
            self.unbatch()
            return self._pass_on(command, thread.base)
        if read.batch is not None:
            source = read.all_slices(source, padding=len(command.target.shape) - len(source.shape))
        suspended, source.buffer.suspended = source.buffer.suspended, command.source.buffer.suspended
        try:
            self._pass_on(Copy(target, source))
        finally:
            source.buffer.suspended = suspended

    def _target(self, view: View, varies: bool, sources: Sequence[View]) -> View | None:
        """Where a `Fill` or a `Copy` to a view must write. `varies` is whether its data is batched."""
        buffer = view.buffer
        replaces = covers(view) and all(source.buffer is not buffer for source in sources)
        if replaces and buffer not in self._states:
            self._adopt(buffer, [view])
        if not (state := self._state(buffer)).is_private:
            return None
        if state.is_input or (varies and state.batch is None):
            self._make_batch(buffer, state, keeps_contents=not replaces)
        state.is_new = False
        return view if state.batch is None else state.all_slices(view)

    def allows_untracked(self, command: Command) -> bool:
        """Note a command that has no derivative, and say whether doing it once does it for all slices."""
        if type(command) is Alloc:
            self._alloc(command)
            return True
        if isinstance(command, Rebind):  # If the attribute is unset, no slice can have used it.
            return getattr(command.owner, command.name) is None
        if isinstance(command, KernelLaunch):
            if self._draws.take_step() or command.analyses.memory.prints:
                return False
        elif not (command.reads or command.writes):  # What it does is unknown.
            return False
        reads, writes = ([self._state(v.buffer) for v in each] for each in (command.reads, command.writes))
        if any(state.batch is not None for state in reads + writes):
            return False
        if any(state.is_input or not state.is_private for state in writes):
            return False
        for state in writes:
            state.is_new = False
        if type(command) is Readback or type(command) is Export:  # The host may go on sharing the memory.
            reads[0].is_private = False
        return True

    # Buffers

    def _state(self, buffer: Buffer) -> _BufferState:
        """The state of a buffer. One that is met here for the first time is a captured one."""
        if (state := self._states.get(buffer)) is None:
            state = self._states[buffer] = _BufferState(is_private=False)
        return state

    def _adopt(self, buffer: Buffer, views: Sequence[View]) -> None:
        """Privatize a captured buffer whose first use overwrites it, unless that has it in two `views`.

        It is scratch space then: no slice sees what an earlier one has left.
        """
        if not buffer.foreign and sum(view.buffer is buffer for view in views) == 1:
            state = self._states[buffer] = _BufferState(is_private=True)
            state.is_new = True

    def _make_batch(self, buffer: Buffer, state: _BufferState, keeps_contents: bool = True) -> None:
        """Give a buffer a batch of its own, which may be written."""
        self._repeats.clear()
        if (source := state.batch) is None:
            source = _flat(buffer)
            batch = self._allocate(buffer, (self._size, *source.shape), 2, state.is_new and state.zeroed)
        else:
            batch = self._allocate(buffer, source.shape, source.rank)
        batch.buffer.user, batch.buffer.last_slice = buffer.user, (self._size - 1) * batch.strides[0]
        if keeps_contents and not state.is_new:
            self._move(batch, source)
        for each in () if state.is_input or state.is_new else self._beneath:
            if buffer not in each.monitor.lost:
                each.cut(buffer)  # Its own memory has no further part in the program.
        state.batch, state.is_input = batch, False

    def _allocate(self, like: Buffer, shape: tuple[int, ...], rank: int, zeroed: bool = False) -> View:
        """A C-contiguous view of a new buffer, with the device and the scalars of another."""
        view = like.device.dense(like.scalar, shape, rank, zeroed)
        if (self.outer is not None and self.outer.needs_allocs) or self._base is not None:
            self._pass_on(Alloc(view, zeroed))
        return view

    def _move(self, target: View, source: View) -> None:
        """Copy values with their derivatives, whatever the function has turned off."""
        no_grad, suspended = thread.no_grad, source.buffer.suspended
        thread.no_grad = source.buffer.suspended = False
        try:
            self._pass_on(Copy(target, source))
        finally:
            thread.no_grad, source.buffer.suspended = no_grad, suspended

    def _pass_on(self, command: Command, stacked: BaseRecorder | None = None) -> None:
        """Submit a command as if this recorder were not there. The function may have `stacked` its own."""
        block, base = thread.block, thread.base
        thread.block = below = self.outer
        thread.base = first = self._base if stacked is None or stacked is self._untracked else stacked
        try:
            recorder = below or first
            command.execute() if recorder is None else recorder.handle(command)
        finally:
            thread.block, thread.base = block, base

    def is_private(self, buffer: Buffer) -> bool:
        """Whether each slice has a buffer of its own in this one's place."""
        state = self._states.get(buffer)
        return state is not None and (state.is_private or state.batch is not None)

    # A batched buffer has the derivatives of its batch, of which only the blocks beneath know.

    def _holder(self, buffer: Buffer) -> Buffer:
        """The buffer that holds another's contents: its batch, or itself."""
        state = self._states.get(buffer)
        return buffer if state is None or state.batch is None else state.batch.buffer

    def carries(self, buffer: Buffer) -> bool:
        holder = self._holder(buffer)
        return any(each.carries(holder) for each in self._beneath)

    def is_live(self, buffer: Buffer) -> bool:
        if self.monitor.thread != threading.get_ident():  # So it defers no use past the monitor.
            return self.is_private(buffer)
        holder = self._holder(buffer)
        return any(each.is_live(holder) for each in self._beneath)

    def use(self, buffer: Buffer) -> bool:
        holder = self._holder(buffer)
        return True in [each.use(holder) for each in self._beneath]

    def cut(self, buffer: Buffer) -> None:
        if not self.is_batched or not self.is_live(buffer):
            return
        state = self._state(buffer)
        if buffer in self._shared:
            self._save_original(buffer)
        elif state.is_input:
            self._make_batch(buffer, state)
        elif not state.is_private:
            return self.unbatch()
        for each in self._beneath if state.batch is not None else ():
            each.cut(self._holder(buffer))

    def dual(self, view: View) -> Buffer | None:
        if self.carries(view.buffer):
            self.unbatch()
        return super().dual(view)


class _UntrackedCommands(BaseRecorder):
    """Shows a `BatchRecorder` the commands that pass the block recorders by, such as reads by the host."""

    def __init__(self, recorder: BatchRecorder) -> None:
        self._recorder = weakref.proxy(recorder)

    def handle(self, command: Command) -> None:
        if self._recorder.is_batched and not self._recorder.allows_untracked(command):
            self._recorder.unbatch()
        self.pass_on(command)


class _BatchMonitor(Monitor):
    """Abandons the run if another thread uses a slice's arrays. All else is for the monitors beneath."""

    def __init__(self, outer: BlockRecorder | None) -> None:
        super().__init__()
        self._outer = outer

    def lose(self, buffer: Buffer, cause: Cause) -> None:
        pass

    def before(self, recorder: Derivatives, use: MemoryUse) -> None:
        pass

    def after(self, recorder: Derivatives, use: MemoryUse) -> None:
        pass

    def canonical_view(self, view: View) -> View:
        return view if self._outer is None else self._outer.monitor.canonical_view(view)

    def missed(self, recorder: Derivatives, use: MemoryUse) -> None:
        if self.thread != threading.get_ident():
            for view in (*use.reads, *use.writes, *(use.command.reads if use.command else ())):
                self.missed_readback(recorder, view)

    def missed_readback(self, recorder: Derivatives, view: View) -> None:
        assert isinstance(recorder, BatchRecorder)
        if recorder.is_private(view.buffer):
            recorder.is_abandoned = True
            raise _abandoned()


def _abandoned() -> Error:
    return Error("this cannot be done for all slices of a vmap at once, so they will be run one by one")


def _flat(buffer: Buffer) -> View:
    return buffer.flat(0, buffer.nbytes)
