"""Calls of functions that are defined on the host."""

from collections.abc import Callable

from kerngrad.frontend.scope import Scope
from kerngrad.frontend.terms import Term
from kerngrad.language.captures import Host


def call(
    s: Scope, function: Host, arguments: dict[str, Term], inline: Callable[[dict[str, Term]], Term]
) -> Term:
    """Emit a call, and give its result. `inline` emits the function's body for some arguments."""
    return inline(arguments)
