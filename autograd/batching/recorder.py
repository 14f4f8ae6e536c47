"""The recorder of a batch. It rewrites the commands of one slice into commands on all slices."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence

from kerngrad.autograd.batching.batch import Abandoned, Batch, Stack, flat
from kerngrad.autograd.batching.captured import Uses, only_adds
from kerngrad.autograd.batching.launches import over_batch
from kerngrad.autograd.nodes import covers
from kerngrad.jit.launch import KernelLaunch
from kerngrad.language.errors import Error, KernelError
from kerngrad.runtime import deferred, recorders
from kerngrad.runtime.commands import Add, Alloc, Command, Copy, Export, Fill, Readback, Rebind
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.monitor import Cause, Derivatives, MemoryUse, Monitor, blocks
from kerngrad.runtime.recorders import BaseRecorder, BlockRecorder, thread

_MOST_REPEATS = 64


class BatchRecorder(BlockRecorder):
    """Rewrites commands for the recorders that are open when it is made, which differentiate the batch.

    A batch has one for its run, and another on top of each block that its function opens.
    """

    def __init__(self, batch: Batch, first: BatchRecorder | None = None) -> None:
        self.batch, self._stack = batch, Stack()
        self.outer, self._first = thread.block, first
        self.monitor = first.monitor if first else _BatchMonitor(thread.block)
        self._untracked = _UntrackedCommands(self)

    # The thread's stack

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record the run, which is the body of a `with` statement. If that is abandoned, it just ends."""
        batch = self.batch
        deferred.flush()
        try:
            with blocks.entered(self):
                self._install()
                yield
            if thread.batch is not self or batch.tapes:  # What is left would be used as one slice's.
                batch.unbatch()
        except (Exception, Abandoned) as error:
            is_a_slices_own = id(error) == batch.failure and isinstance(error, KernelError)
            if is_a_slices_own or not batch.is_abandoned:
                raise
        finally:
            self._stack.install()
            batch.stacks[:] = [self._stack]

    def _install(self) -> None:
        thread.block, thread.base, thread.batch = self, self._untracked, self

    def resume(self) -> BatchRecorder:
        """Put another recorder of the batch on top of the thread's present ones, until its `suspend`."""
        deferred.flush()
        recorder = BatchRecorder(self.batch, self._first or self)
        self.batch.stacks.append(recorder._stack)
        recorder._install()
        return recorder

    def suspend(self) -> None:
        """Take a recorder that `resume` gave off the stack."""
        self.batch.stacks[:] = [each for each in self.batch.stacks if each is not self._stack]
        self._stack.install()

    def step_down(self) -> None:
        """Take this recorder off the top of the stack. Blocks that are hidden stay so."""
        block = self.outer if thread.block is self else thread.block
        self._stack.install()
        thread.block = block

    def is_on_top(self) -> bool:
        """Whether the run is batched, and the function has stacked no base recorder of its own."""
        return self.batch.is_batched and thread.base is self._untracked

    def unbatch_all(self) -> None:
        """Unbatch and take this recorder off the stack, and then those of the batches around it."""
        self.batch.unbatch()
        self.has_ended = True
        if thread.block is self:
            thread.block = self.outer
        if thread.base is self._untracked:
            thread.base = self._stack.base
        if self._stack.batch is not None:
            self._stack.batch.unbatch_all()

    def first_slice(self, view: View) -> View:
        if (state := self.batch.find(view.buffer)) is not None and state.batch is not None:
            view = state.one_slice(view, 0)
        return view if self._stack.batch is None else self._stack.batch.first_slice(view)

    def all_slices(self, view: View) -> View:
        view = self.batch.all_slices(view)
        return view if self._stack.batch is None else self._stack.batch.all_slices(view)

    # Commands. Each rule gives the command for the batch, or None if there is none.

    def handle(self, command: Command) -> None:
        if not self._submit_for_batch(command, True):
            block, base = thread.block, thread.base  # The function may have stacked a recorder of its own.
            thread.block, thread.base = self.outer, self._stack.base if base is self._untracked else base
            try:
                recorders.submit(command)
            finally:
                thread.block, thread.base = block, base

    def _submit_for_batch(self, command: Command, is_tracked: bool) -> bool:
        """Pass on what does a command for all slices. If nothing does, unbatch and return False."""
        batch = self.batch
        if not batch.is_batched:
            return False
        rewritten = None
        if thread.base is self._untracked:
            if is_tracked and not batch.can_unbatch:
                self._prepare_for_blocks(command)
            rewritten = self._rewrite(command, is_tracked)
        if rewritten is None:
            batch.unbatch()
            return False
        try:
            if type(rewritten) is Copy and type(command) is Copy:
                with recorders.suspension(rewritten.source.buffer, command.source.buffer.suspended):
                    self._stack.submit(rewritten, is_tracked)
            else:
                self._stack.submit(rewritten, is_tracked)
        except KernelError as error:  # If the function handles it, it does so for all slices.
            batch.is_abandoned, batch.failure = True, id(error)
            raise
        return True

    def _rewrite(self, command: Command, is_tracked: bool) -> Command | None:
        if self.batch.footprints and not self._keeps_private(command):
            return None
        if type(command) is KernelLaunch:
            return self._launch(command, is_tracked)
        if type(command) is Alloc:
            self.batch.note_new(command.view.buffer, command.zeroed)
            return command
        if type(command) is Fill:
            target = self._target(command, False, covers(command.target), is_tracked)
            return None if target is None else Fill(target, command.data)
        if type(command) is Copy or type(command) is Add:
            return self._transfer(command, is_tracked)
        return command if not is_tracked and self._is_uniform(command) else None

    def _keeps_private(self, command: Command) -> bool:
        """Add a command to the footprints, and say whether the slices are still independent."""
        footprints = self.batch.footprints
        used = footprints.keys() & [view.buffer for view in _views(command)]
        return all(footprints[buffer].add(Uses.of(command, buffer)) for buffer in used)

    def _prepare_for_blocks(self, command: Command) -> None:
        """Batch the parameters of the function's own tapes, and refuse a read of what a block has lost."""
        for view in _views(command) if self._first else ():
            self._mirror(view.buffer)
        for monitor in [each.monitor for each in self._stack.blocks if each.monitor.lost]:
            for view in command.reads:
                if not recorders.is_constant(view.buffer):
                    monitor.check(self.batch.all_slices(view))
            if (type(command) is Fill or type(command) is Copy) and covers(command.target):
                monitor.lost.pop(self.batch.holder(command.target.buffer), None)

    def _mirror(self, buffer: Buffer) -> Buffer:
        """The holder of a buffer. Under an inner block, that of a parameter is a parameter too."""
        holder = self.batch.holder(buffer)
        is_mirrored = buffer.requires_grad == (holder is not buffer and holder.requires_grad)
        return holder if is_mirrored or not self._first else self.batch.lower(flat(buffer)).buffer

    def _launch(self, launch: KernelLaunch, is_tracked: bool) -> Command | None:
        seed_step, repeats = self.batch.draws.take_step(), self.batch.repeats
        if isinstance(earlier := repeats.get(key := (launch.bound, seed_step, *launch.views)), KernelLaunch):
            return KernelLaunch(earlier.program, earlier.bound, earlier.views, launch.scalars)
        rewritten = self._rewrite_launch(launch, seed_step, is_tracked)
        if rewritten is not None and rewritten is not launch:
            if len(repeats) >= _MOST_REPEATS:
                repeats.clear()
            repeats[key] = rewritten
        return rewritten

    def _rewrite_launch(self, launch: KernelLaunch, seed_step: int, is_tracked: bool) -> KernelLaunch | None:
        batch, views, written = self.batch, launch.views, launch.program.writes
        if launch.analyses.memory.prints:  # Lines must come slice by slice, and cannot be taken back.
            return None
        for buffer in [views[n].buffer for n in written]:
            if buffer not in batch.states and buffer not in batch.partial_sums:
                batch.start_sum(buffer) if only_adds(launch, buffer) else batch.privatize(buffer, launch)
        if sums := {old: new for old, new in batch.partial_sums.items() if only_adds(launch, old)}:
            views = [view.on(sums[view.buffer]) if view.buffer in sums else view for view in views]
        states, varies = [], bool(seed_step)
        for view in views:
            states.append(state := batch.states.get(view.buffer) or batch.state(view.buffer))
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
                batch.make_batch(views[position].buffer, state, is_tracked)
            state.is_new = False
        if not varies:
            return launch
        pairs = zip(views, states, strict=True)
        batches = [view if state.batch is None else state.all_slices(view) for view, state in pairs]
        return over_batch(launch, batches, batch.size, seed_step)

    def _transfer(self, command: Copy | Add, is_tracked: bool) -> Command | None:
        source, target, read = command.source, command.target, self.batch.state(command.source.buffer)
        if len(source.shape) > len(target.shape):
            return command if self._is_uniform(command) else None
        replaces = type(command) is Copy and covers(target) and source.buffer is not target.buffer
        if (rewritten := self._target(command, read.batch is not None, replaces, is_tracked)) is None:
            return None
        if read.batch is not None:
            source = read.all_slices(source, padding=len(target.shape) - len(source.shape))
        return type(command)(rewritten, source)

    def _target(
        self, command: Fill | Copy | Add, varies: bool, replaces: bool, is_tracked: bool
    ) -> View | None:
        """Where a command must write. Its data may vary between slices, and may replace a whole buffer."""
        batch, view, buffer = self.batch, command.target, command.target.buffer
        if buffer not in batch.states:
            batch.privatize(buffer, command)
        if not (state := batch.state(buffer)).is_private:
            return None
        if state.is_input or (varies and state.batch is None):
            batch.make_batch(buffer, state, is_tracked, keeps_contents=not replaces)
        state.is_new = False
        return view if state.batch is None else state.all_slices(view)

    def _is_uniform(self, command: Command) -> bool:
        """Note a command that has no rule, and say whether doing it once does it for all slices."""
        batch = self.batch
        if isinstance(command, Rebind):
            return self._is_unobserved(command)
        if not (command.reads or command.writes):  # What it does is unknown.
            return False
        reads, writes = ([batch.state(v.buffer) for v in each] for each in (command.reads, command.writes))
        if any(state.batch is not None for state in reads + writes):
            return False
        if any(state.is_input or not state.is_private for state in writes):
            return False
        for state in writes:
            state.is_new = False
        if type(command) is Readback or type(command) is Export:  # The host may go on sharing the memory.
            reads[0].is_private = False
        return True

    def _is_unobserved(self, command: Rebind) -> bool:
        """Whether no slice has used what an attribute held before the run, as the next would use its own."""
        if (replaced := command.replaced()) is None:
            return False
        return all((state := self.batch.find(buffer)) is None or state.is_local for buffer in replaced)

    # A batched buffer has the derivatives of its batch, of which only the blocks beneath know.

    def carries(self, buffer: Buffer) -> bool:
        holder = self.batch.holder(buffer)
        return any(each.carries(holder) for each in self._stack.blocks)

    def is_live(self, buffer: Buffer) -> bool:
        if self.monitor.thread != threading.get_ident():  # So it defers no use past the monitor.
            return self.batch.is_private(buffer)
        return self._stack.is_live(
            self._mirror(buffer) if thread.batch is self else self.batch.holder(buffer)
        )

    def use(self, buffer: Buffer) -> bool:
        holder = self._mirror(buffer)
        return True in [each.use(holder) for each in self._stack.blocks]

    def cut(self, buffer: Buffer) -> None:
        batch = self.batch
        if not batch.is_batched or not self.is_live(buffer):
            return
        state = batch.state(buffer)
        if batch.is_shared(buffer):
            batch.save_original(buffer)
        elif state.is_input:
            batch.make_batch(buffer, state)
        elif not state.is_private:
            return batch.unbatch()
        for each in self._stack.blocks if state.batch is not None else ():
            each.cut(batch.holder(buffer))

    def dual(self, view: View) -> Buffer | None:
        batch = self.batch
        if not batch.is_batched:
            return super().dual(view) if thread.block else recorders.published_dual(view.buffer)
        self._dual_beneath(view)  # It raises if the slice's own buffer is lost.
        if self._dual_beneath(batch.all_slices(view)) is None:
            return None
        found = self._dual_beneath(batch.lower(view))
        return found and batch.alias(view.buffer, found)

    def _dual_beneath(self, view: View) -> Buffer | None:
        before = Stack()
        try:
            self.step_down()
            return recorders.dual(view)
        finally:
            before.install()


def _views(command: Command) -> Sequence[View]:
    return command.views if type(command) is KernelLaunch else [*command.reads, *command.writes]


class _UntrackedCommands(BaseRecorder):
    """Shows a `BatchRecorder` the commands that pass the block recorders by, such as reads by the host."""

    def __init__(self, recorder: BatchRecorder) -> None:
        self._recorder, self.outer = weakref.proxy(recorder), thread.base

    def handle(self, command: Command) -> None:
        if not self._recorder._submit_for_batch(command, False):
            self.pass_on(command)

    def note_new_gradient(self, buffer: Buffer) -> None:
        assert buffer.grad is not None
        if (state := self._recorder.batch.find(buffer)) and state.is_local:
            self._recorder.batch.note_new(buffer.grad, zeroed=True)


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
            views: Sequence[View] = (*use.reads, *use.writes, *(use.command.reads if use.command else ()))
            for view in views:
                self.missed_readback(recorder, view)

    def missed_readback(self, recorder: Derivatives, view: View) -> None:
        assert isinstance(recorder, BatchRecorder)
        if recorder.batch.is_private(view.buffer):
            recorder.batch.is_abandoned = True
            raise Error("another thread cannot use all slices of a vmap, so they will be run one by one")
