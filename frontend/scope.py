"""The state of one inlined call: its variables, and which paths through it are still running.

Each assignment gives a variable its type. Types are joined only where paths meet, in `branches.py` and
`loops.py`.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from kerngrad.frontend.captures import Captures
from kerngrad.frontend.emitter import Emitter
from kerngrad.frontend.promotion import convert
from kerngrad.frontend.source import Position, Source
from kerngrad.frontend.terms import Cell, Closure, Generator, Record, Term, TermType
from kerngrad.language.captures import Host
from kerngrad.language.errors import Frame
from kerngrad.language.function import Annotation, LibraryFunction

# `break`, `continue` and `return` set flags, which are variables with names that no user can write.
SKIPPING = "<skipping>"
"""The flag that a `break`, `continue` or `return` has been taken, so that no more statements run."""
STOPPING = "<stopping>"
"""The flag that a `break` or a `return` has been taken, so that the innermost loop ends."""
RETURNED = "<returned>"
RESULT = "<result>"
CHOICE = "<choice>"
"""The value of a conditional expression, on its way out of the branches."""
BROKEN, CONTINUED = "<broken> ", "<continued> "
"""Prefixes of the names under which `break` and `continue` stash `InferredTypes.retyped`."""
RUNNING = {SKIPPING: False, STOPPING: False, RETURNED: False}

NEVER = Host(object(), fixed=True)
"""The result of a call in which every path raises."""


class Unreachable(Exception):
    """Abandons the evaluation of a statement after a call that gives `NEVER`."""


Defined = frozenset[str] | None
"""The variables that are set on every path to some point, or None if no path gets there."""


def meet(x: Defined, y: Defined) -> Defined:
    return y if x is None else x if y is None else x & y


@dataclass
class Exits:
    """The variables that are defined at every `break` of a loop, and at every `continue`."""

    broken: Defined = None
    continued: Defined = None


@dataclass
class InferredTypes:
    """What earlier evaluations of a function's body have found out about its variables' types."""

    loops: dict[Hashable, dict[str, Term]] = field(default_factory=dict)
    """The treedef of each loop-carried variable, by the loop and the terms that it starts with."""
    retyped: set[str] = field(default_factory=set)
    """The variables that have one type at a `break` or a `continue`, and another on the path that goes on."""


class Write(NamedTuple):
    """A change to a part of a variable that holds an argument or a loop's item. See `liveness.py`."""

    node: ast.expr
    term: Term
    """What the variable held before the write."""
    frames: tuple[Frame, ...]
    alone: bool
    """Whether the write's statement has no other effect."""
    seen: bool
    """Whether the write was made by a method that itself used the new value."""


class Call(NamedTuple):
    """A call in progress."""

    callee: Hashable
    arguments: Hashable
    callers: tuple[Frame, ...]
    is_outlined: bool


@dataclass
class Compilation:
    """The state that all the inlined calls in one kernel share."""

    b: Emitter
    captures: Captures
    call: Callable[[Scope, Term, Sequence[Term], dict[str, Term]], Term]
    execute: Callable[[Scope, Sequence[ast.stmt]], None]
    call_with_rules: Callable[[Scope, Host, dict[str, Term]], Term]
    """`call`, `execute` and this are passed in, since importing their modules here would be a cycle."""
    stack: list[Call | tuple[()]] = field(default_factory=list)
    """The calls in progress, for `recursion.py`. An empty tuple stands for a kernel that has no function."""
    inferred: dict[object, InferredTypes] = field(default_factory=dict)
    """The inferred types by function and arguments, so that a similar call need not find them again."""
    numbers: Iterator[int] = field(default_factory=itertools.count)
    """Numbers the calls, for their cells."""
    changed: list[Record] = field(default_factory=list)
    """The dataclasses that have had a field written, in order."""


Returning = Callable[["Scope", Term], Term] | None
"""Converts a function's result. It runs at the `return` statement, so that its errors point there."""
Handler = TypeVar("Handler", bound=Callable[..., Any])
HANDLERS: dict[type[ast.AST], Callable[..., Any]] = {}


def handles(*kinds: type[ast.AST]) -> Callable[[Handler], Handler]:
    """Registers the function that evaluates or executes these kinds of syntax node."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(kinds, handler))
        return handler

    return register


_STATE = (
    *("variables", "defined", "annotated", "result_type", "rebound", "items", "writes", "changes"),
    *("statement", "exits", "carried", "unrolling", "assigned"),
)
"""The attributes of a `Scope` that evaluation changes."""


def _copied(state: object) -> object:
    return copy(state) if isinstance(state, dict | set | list | Exits) else state


class Scope:
    """The variables and the control-flow state of one inlined call. Handlers take it as `s`."""

    def __init__(
        self,
        shared: Compilation,
        function: Host,
        source: Source,
        inferred: InferredTypes,
        returning: Returning,
        closure: Closure | None = None,
    ) -> None:
        self.shared = shared
        self.returning = returning
        self.b = shared.b
        self.captures = shared.captures
        self.function = function
        self.source = source
        self.is_library = isinstance(function.value, LibraryFunction)
        self.variables: dict[str, Term] = dict(RUNNING)
        self.defined: Defined = frozenset()
        self.inferred = inferred
        self.annotated: dict[str, TermType] = {}
        self.result_type: TermType = None
        self.receiver: str | None = None
        """The parameter that holds the object, if the function is a method of a struct."""
        self.rebound: set[str] = set()
        """The variables that have been assigned as a whole."""
        self.items: set[str] = set()
        """The variables that hold an item of a `for` loop."""
        self.writes: list[Write] = []
        self.changes = 0
        """How many parts of variables have been written."""
        self.statement: tuple[ast.stmt | None, int] = None, 0
        """The statement in progress, and what `effects` was when it started."""
        self.exits = Exits()
        self.carried: frozenset[str] = frozenset()
        """The variables that a later trip of some enclosing loop may read."""
        self.unrolling: Position | None = None
        """Where the outermost unrolled loop that is in progress starts."""
        self.closure = closure
        self.cells: dict[Cell, str] = {}
        """The variable that holds each cell. One that a variable of the scope's own shadows is renamed."""
        for cell, name in closure.cells.items() if closure else ():
            self.cells[cell] = name if name in source.locals and name not in source.own else f"<cell {cell}>"
        self.outer = frozenset(self.cells.values())
        """The variables that belong to the functions around this one."""
        self.inherited = {self.cells[cell]: x for cell, x in closure.snapshot.items()} if closure else {}
        """The values that those had at the call."""
        self.variables |= self.inherited
        self.defined = frozenset(self.inherited)
        self.assigned: set[str] = set()
        """The `outer` variables that have been changed."""
        if source.captured:
            number = next(shared.numbers)
            self.cells |= {(number, name): name for name in source.captured}

    @property
    def result_annotation(self) -> Annotation:
        return (self.closure or self.function.value).annotations.get("return")

    @property
    def result(self) -> Term:
        """What a finished call gives."""
        return self.variables.get(RESULT, NEVER if self.defined is None else None)

    def at(self, node: ast.expr | ast.stmt, action: Callable[..., Any], *arguments: Any) -> Any:
        """Call `action(self, node, ...)`, with ops and errors located at the node."""
        b = self.b
        outer = b.node
        if not self.is_library:
            b.node = node
        b.spend()
        result = action(self, node, *arguments)
        b.node = outer
        return result

    def evaluate(self, node: ast.expr | ast.stmt) -> Term:
        return self.at(node, HANDLERS.get(type(node), HANDLERS[ast.AST]))

    def execute(self, statements: Sequence[ast.stmt]) -> None:
        self.shared.execute(self, statements)

    def call(self, callee: Term, args: Sequence[Term], kwargs: dict[str, Term] | None = None) -> Term:
        return self.shared.call(self, callee, args, kwargs or {})

    def bind(self, name: str, term: Term) -> None:
        """Assign to a variable. The value is converted only if the variable is annotated."""
        if type(term) is Generator:
            raise self.b.error(*Generator.KEPT)
        if name in self.outer:
            self.assigned.add(name)
        if name in self.annotated:
            term = convert(self.b, term, self.annotated[name], f"`{name}`")
        self.variables[name] = term
        if self.defined is not None and name not in self.defined:
            self.defined |= {name}

    @property
    def effects(self) -> int:
        """The number of side effects so far: writes to arrays or to parts of variables, and prints."""
        return len(self.b.effects) + self.changes

    def mark(self) -> Callable[[], None]:
        """A function that rolls back all that is evaluated from now on, for another attempt."""
        undo, state = self.b.mark(), {name: _copied(vars(self)[name]) for name in _STATE}

        def restore() -> None:
            undo()
            vars(self).update({name: _copied(value) for name, value in state.items()})

        return restore

    def pop_stashed(self, prefix: str) -> dict[str, Term]:
        """Remove the variables that one kind of exit has stashed, and give them under their own names."""
        names = [name for name in self.variables if name.startswith(prefix)] if self.inferred.retyped else []
        return {name.removeprefix(prefix): self.variables.pop(name) for name in names}

    def is_needed(self, name: str, after: Position) -> bool:
        """Whether a variable may be live once execution has passed the position `after`."""
        if name[0] == "<" or name in self.carried or name == self.receiver or name in self.outer:
            return True
        return self.source.last_read.get(name, (0, 0)) >= min(after, self.unrolling or after)
