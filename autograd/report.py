"""`tape.summary()`: what a tape holds for each launch, and why. It is worked out only when asked for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from kerngrad.autograd.checkpointing import CheckpointingRecorder, Run
from kerngrad.autograd.nodes import InactiveLaunch, LaunchNode, Node
from kerngrad.autograd.recorder import TapeRecorder
from kerngrad.autograd.retention import retained_by
from kerngrad.autograd.undo import Snapshot
from kerngrad.jit.launch import Launch
from kerngrad.runtime.memory import Buffer
from kerngrad.runtime.tables import Text, table

_SHARED = "`{}`, since others can write its memory"


class _Saving(NamedTuple):
    nbytes: int
    what: str


class _Row(NamedTuple):
    kernel: str
    dim: tuple[int, ...]
    is_active: bool
    saved: list[_Saving]


def summary(tape_recorder: TapeRecorder) -> Text:
    rows = (
        _checkpointed(tape_recorder)
        if isinstance(tape_recorder, CheckpointingRecorder)
        else _plain(tape_recorder)
    )
    cells = []
    for number, row in enumerate(rows, 1):
        head = [str(number), row.kernel, " x ".join(map(str, row.dim))]
        why_not = (
            "its adjoint recomputes what it needs" if row.is_active else "no derivative passes through it"
        )
        for nbytes, what in row.saved or [_Saving(0, f"nothing: {why_not}")]:
            cells.append([*head, f"{nbytes:,}", what])
            head = [""] * 3
    held, shares = retained_by(tape_recorder), []
    if (rest := held.contents - sum(saving.nbytes for row in rows for saving in row.saved)) > 0:
        shares.append(f"{rest:,} are host data, or arrays that you have dropped and it still refers to")
    if held.records:
        shares.append(f"{held.records:,} are its records of launches and arrays")
    total = f"The tape holds {held.nbytes:,} bytes" + ", of which " * bool(shares) + ", and ".join(shares)
    return Text(table(["launch", "kernel", "dim", "bytes", "saved"], cells, "><<><") + f"\n{total}.")


def _plain(tape_recorder: TapeRecorder) -> list[_Row]:
    """What a write saves counts for the last launch whose adjoint reads that array."""
    rows: list[_Row] = []
    readers: dict[Buffer, tuple[_Row, str]] = {}
    written: set[int] = set()
    """By the launch that has just run."""
    counted: set[Buffer] = set()
    for entry in tape_recorder.entries:
        if isinstance(entry, LaunchNode):
            launch = entry.launch
            rows.append(_Row(launch.name, launch.dim, True, [*_logs(entry)]))
            readers |= {
                launch.views[n].buffer: (rows[-1], _name(launch, n)) for n in entry.route.regions.arrays
            }
            written = {id(launch.views[n].buffer) for n in launch.program.writes}
        elif isinstance(entry, InactiveLaunch):
            rows.append(_Row(entry.name, entry.dim, False, []))
            written = set(entry.written)
        elif isinstance(entry, Node):
            written = set()
        else:
            buffer = entry.buffer if isinstance(entry, Snapshot) else entry.view.buffer
            row, name = readers[buffer]
            if id(buffer) in written:
                writer = "it" if row is rows[-1] else f"launch {len(rows)}"
                what = f"`{name}`, which its adjoint reads and {writer} overwrites"
            elif buffer.foreign:
                what = _SHARED.format(name)
            else:
                what = f"`{name}`, which its adjoint reads and the host or an unrecorded launch overwrites"
            if isinstance(entry, Snapshot):
                row.saved.append(_once(entry.copy, what, counted))
            else:
                row.saved.append(_Saving(entry.nbytes, what))
    return rows


def _checkpointed(tape_recorder: CheckpointingRecorder) -> list[_Row]:
    """A checkpoint counts for the first launch after it."""
    rows: list[_Row] = []
    counted: set[Buffer] = set()
    for segment in tape_recorder.history.segments:
        first = len(rows)
        for run in (entry for entry in segment.entries if isinstance(entry, Run)):
            launch, saved = run.launch, [*_logs(run.step)] if run.step else []
            for n, copy in run.pinned.items():
                inexact = "`{}`, since a replay might round it differently"
                what = _SHARED if launch.views[n].buffer.foreign else inexact
                saved.append(_once(copy.buffer, what.format(_name(launch, n)), counted))
            if nbytes := sum(kept.contents.nbytes for kept in run.results or ()):
                saved.append(_Saving(nbytes, "its results, which depend on the order of its threads"))
            rows.append(_Row(launch.name, launch.dim, run.step is not None, saved))
        if first < len(rows) and (nbytes := sum(part.nbytes for part in segment.undos)):
            span = f"launches {first + 1} to {len(rows)}" if first + 1 < len(rows) else f"launch {len(rows)}"
            what = f"a checkpoint, from which {span} will run again"
            rows[first].saved.append(_Saving(nbytes, what))
    return rows


def _logs(step: LaunchNode) -> Iterator[_Saving]:
    log = 0
    for extra, view in zip(step.flow.extras, step.extras, strict=False):  # A replay may be what makes them.
        if extra.role == "final":
            what = f"`{_name(step.launch, extra.source)}` as it left it, to tell whose atomic won"
            yield _Saving(view.buffer.nbytes, what)
        elif extra.role != "owner":
            log += view.buffer.nbytes
    if log:
        yield _Saving(log, "a log, since its own writes, atomics or colliding stores cannot be recomputed")


def _once(copy: Buffer, what: str, counted: set[Buffer]) -> _Saving:
    if copy in counted:
        return _Saving(0, f"{what}; an earlier copy is equal")
    counted.add(copy)
    return _Saving(copy.nbytes, what)


def _name(launch: Launch, position: int) -> str:
    return launch.program.interface.names[position]
