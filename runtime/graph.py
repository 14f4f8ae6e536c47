"""A recorder that keeps a program as a list of commands, and runs it again with none of its Python.

It has no public name. It shows that commands describe a program completely, a tape's `backward` included.
"""

import contextlib

from kerngrad.language.errors import Error, calling_frame
from kerngrad.runtime import recorders
from kerngrad.runtime.commands import Alloc, Clear, Command, Export, Fill, Readback


class Graph(recorders.BaseRecorder):
    """The commands that a thread has submitted inside `recording()`.

    A replay uses the same arrays with their present contents, and the same scalars and random keys. What a
    host object refers to is fixed too, so a `HashGrid` keeps the build that the recording used.
    """

    repeats = True

    def __init__(self) -> None:
        self.commands: list[Command] = []

    def recording(self) -> contextlib.AbstractContextManager[None]:
        """Run the body of a `with` statement as usual, and keep its commands."""
        return recorders.stacked(self)

    def handle(self, command: Command) -> None:
        if isinstance(command, Readback | Export):
            raise Error(
                "the host reads an array here, so what follows cannot be replayed from commands alone",
                [calling_frame()],
                "Read the array after the recording has ended.",
            )
        # The command is kept only afterwards, since the saves that its write hooks submit must come first.
        self.pass_on(command)
        if isinstance(command, Fill):
            self.commands.append(Fill(command.target, command.data.copy()))
        elif not isinstance(command, Alloc):
            self.commands.append(command)
        elif command.zeroed:
            self.commands.append(Clear(command.view.buffer))

    def replay(self) -> None:
        """Submit the commands again."""
        if recorders.thread.block is not None:
            raise Error("a replay cannot be differentiated", [calling_frame()], "Replay outside the block.")
        for command in self.commands:
            recorders.submit_untracked(command)
