"""Watches the function of a `CustomOp`, a `torch_op` or a `jax_op` for derivatives that would be lost.

Only the function's arguments and results carry derivatives in and out. It may still reach other arrays, by a
closure, a global, `self` or a kernel's captures. Reading one is refused if it is a parameter, or if an
earlier call has left a derivative in it (`leftovers.py`), unless the function has first overwritten it.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from kerngrad.array import Array
from kerngrad.language.errors import GradientError, calling_frame
from kerngrad.launch import Launch
from kerngrad.leftovers import Leftover, Marks, Window, checksum, follow, footprint, leftover_in, window
from kerngrad.runtime import recording
from kerngrad.runtime.footprints import within
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.monitor import Access, Cause, Derivatives, Monitor, blocks

if TYPE_CHECKING:
    from kerngrad.frameworks.captures import Transcript


class Enclosure(Monitor):
    """One run of such a function. It is opened as a block that records nothing, and so hears of every access.

    Make it where the function is called from, since it notes the block that is open there.

    Args:
        name: that of the function.
        in_framework: whether PyTorch or JAX differentiates the call, and not the open block.
        flags: whether an array with `requires_grad` is a parameter even if no block is open.
        transcript: is told of each access that the function itself makes.
    """

    def __init__(
        self,
        name: str,
        in_framework: bool,
        flags: bool = False,
        transcript: Transcript | None = None,
    ) -> None:
        super().__init__()
        self._name, self._flags, self._transcript = name, flags, transcript
        self._outer, self._is_constant = recording.thread.recorder, recording.thread.no_grad
        self._block = None if in_framework else self._outer
        self._enclosing: Enclosure | None = recording.thread.enclosure
        self._recorder: Any = None
        """The one that records the function."""
        self._own: weakref.WeakSet[Buffer] = weakref.WeakSet()
        """Its arguments, and the arrays that it has made."""
        self._suspects: weakref.WeakKeyDictionary[Buffer, Marks | None] = weakref.WeakKeyDictionary()
        """For each other buffer that it has touched, the scalars that it must not read."""
        self._writes: weakref.WeakKeyDictionary[Buffer, set[tuple[Window, Hashable]]] = (
            weakref.WeakKeyDictionary()
        )
        """For each buffer, the window and the footprint of each write."""
        self._reached: weakref.WeakSet[Buffer] = weakref.WeakSet()
        """The buffers that depend on an argument with a derivative."""
        self._checks, self._is_following = True, False
        self.nested = self._reached  # which keeps `blocks` alert

    # As a block

    @property
    def monitor(self) -> Monitor:  # type: ignore[override]
        return self

    def carries(self, buffer: Buffer) -> bool:
        return False

    is_live = carries

    @contextlib.contextmanager
    def open(self, arguments: Sequence[View], varied: Iterable[View] = ()) -> Iterator[None]:
        """`varied` are the arguments with derivatives. They need be named only if nothing records the run."""
        for view in arguments:
            self.own(view.buffer)
            self._writes.setdefault(view.buffer, set()).add((window(view), None))
        if self._transcript:
            self._transcript.start(arguments)
        self._reached.update(view.buffer for view in varied)
        thread = recording.thread
        self._recorder, thread.enclosure = thread.recorder, self
        try:
            with blocks.entered(self):  # type: ignore[arg-type]
                yield
        finally:
            thread.enclosure = self._enclosing

    def transcribing(self, arguments: Sequence[Array]) -> contextlib.AbstractContextManager[None]:
        """`open`, for a rehearsal. Its launches do not run, so nothing is checked."""
        self._checks = False
        return self.open([array.views[0] for array in arguments])

    def own(self, buffer: Buffer) -> None:
        """Note a buffer that the function has made."""
        self._own.add(buffer)
        if self._enclosing is not None:
            self._enclosing.own(buffer)

    def own_parameter(self, buffer: Buffer) -> None:
        """Note a buffer that is about to get `requires_grad`, for a tape of the function's own."""
        self._marks(buffer)  # It is judged as it is now.
        if self._enclosing is not None:
            self._enclosing.own_parameter(buffer)

    def withholds(self, buffer: Buffer) -> bool:
        """Whether converting a buffer would lose a derivative that the function must not read."""
        enclosing = self._enclosing
        return self._is_marked(buffer.whole()) or (enclosing is not None and enclosing.withholds(buffer))

    def missed(self, recorder: Derivatives, access: Access) -> None:
        if self._is_following or self.thread != threading.get_ident():
            return
        if self._transcript and recording.thread.recorder is self._recorder:
            self._transcript.add(access)
        if (launch := access.launch) is not None:
            regions = launch.setting.writes.of(launch.views, launch.scalars)
            writes = [(within(launch.views[n], part), footprint(launch, n)) for n, part in regions.items()]
            self._check_launch(launch, access, writes)
        else:
            self._check_reads(access.reads)
            writes = [(view, None) for view in access.writes]
            for view in access.writes:
                if (marks := self._marks(view.buffer)) is not None:
                    marks.clear(window(view))
        for view, key in writes:
            self._writes.setdefault(view.buffer, set()).add((window(view), key))
        written = {view.buffer for view in access.writes}
        if sources := {view.buffer for view in access.reads if view.buffer in self._reached}:
            # Only the compiler can say which of them depend on these, and for its own that hardly matters.
            self._reached.update(written if written <= self._own else access.receivers(sources))
        elif access.replaces:
            self._reached.difference_update(written)

    # Reads

    def check_results(self, views: Sequence[View]) -> None:
        """What the function returns may be a captured array itself, which counts as a read."""
        self._check_reads(views)
        if self._transcript:
            self._transcript.read(views)

    def _check_reads(self, views: Iterable[View]) -> None:
        for view in views:
            if self._is_marked(view) and not recording.is_constant(view.buffer):
                raise self._refusal(view.buffer)

    def _check_launch(self, launch: Launch, access: Access, writes: list[tuple[View, Any]]) -> None:
        readable = {view.buffer for view in access.reads if self._marks(view.buffer) is not None}
        positions = [n for n in launch.plan.reads.arrays if launch.views[n].buffer in readable]
        read = {v.buffer for n in positions if self._is_marked(v := launch.region(launch.plan.reads, n))}
        if read and not access.receivers(read):
            read = set()
        doubtful = set(read)
        for view, key in writes:
            if (marks := self._marks(view.buffer)) is not None and marks.meets(window(view)):
                if key in marks.stores and view.buffer not in read:
                    marks.clear(window(view))  # It overwrites just what it wrote before.
                else:
                    doubtful.add(view.buffer)
        if not doubtful:
            return
        try:
            self._is_following = True
            may_use = follow(launch, {b: m for b in doubtful if (m := self._marks(b)) is not None})
        finally:
            self._is_following = False
        if read and may_use:
            raise self._refusal(next(view.buffer for view in launch.views if view.buffer in read))

    def _is_marked(self, view: View) -> bool:
        return (marks := self._marks(view.buffer)) is not None and marks.meets(window(view))

    def _marks(self, buffer: Buffer) -> Marks | None:
        if buffer.scalar.kind != "f" or buffer in self._own or not self._checks:
            return None
        if buffer not in self._suspects:
            marks: Marks | None = leftover_in(buffer, self._block)
            is_live = self._outer is not None and not self._is_constant and self._outer.is_live(buffer)
            if (is_live and not (marks and self._block)) or (self._flags and buffer.requires_grad):
                (marks := Marks(buffer)).add(window(buffer.whole()))
            self._suspects[buffer] = None if self._block and not is_live else marks
        return self._suspects[buffer]

    def _refusal(self, buffer: Buffer) -> GradientError:
        if isinstance(marks := self._marks(buffer), Leftover):
            message = f"in which an earlier call of {marks.name} left a derivative"
            hint = "Pass the state in as an argument and return it as a result"
        else:
            message, hint = "that is a parameter or depends on one", "Pass it as an argument"
        return GradientError(
            f"{self._name} reads a captured array {message}, but only its arguments can carry derivatives",
            [calling_frame()],
            f"{hint}, or read kg.detach(...) of it for a constant.",
        )

    # Writes

    def leave(self, private: Collection[Buffer] = ()) -> None:
        """After the run, mark the derivatives that it has left in arrays, apart from `private` ones."""
        outer = self._outer
        for buffer, writes in list(self._writes.items()):
            if buffer.scalar.kind != "f" or buffer.is_dropped() or buffer in private:
                continue
            is_own, earlier = buffer in self._own, leftover_in(buffer, self._block)
            varies = buffer in self._reached or (
                self._recorder is not None and self._recorder.carries(buffer)
            )
            was_live = outer is not None and not is_own and outer.carries(buffer)
            if was_live or (varies and self._block):
                outer.monitor.lose(buffer, self._cause())
            if varies and (earlier or not was_live):
                earlier = earlier or Leftover(buffer, self._name, self._block)
                for part, key in writes:
                    earlier.add(part)
                    earlier.stores.update([key] if key else [])
            if earlier and buffer.foreign and not is_own:
                earlier.contents = checksum(buffer.whole())

    def _cause(self) -> Cause:
        return Cause(
            f"{self._name} wrote to this array, but only its results can carry derivatives",
            "Return the array as a result, or take kg.detach(...) of it for a constant.",
        )
