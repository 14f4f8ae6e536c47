"""How a nested function finds the variables of the functions around it.

As in Python, it sees what they hold when it is called. Each such variable of one call is a *cell*. A scope
*holds* its own cells and those of the functions around it, as variables. So a closure that is called from a
scope that holds its cells takes their values from there. One that leaves such a scope, as an argument or a
result, takes a snapshot along. That cannot go stale: the scope is suspended until the callee returns.
"""

from dataclasses import replace

from kerngrad.frontend.scope import Scope
from kerngrad.frontend.terms import Cell, Closure, Composite, Method, Term
from kerngrad.frontend.treedefs import children_of, with_children


def closed(s: Scope, term: Term) -> Term:
    """`term`, with the present values of the scope's cells in each closure that it contains."""
    return _closed(s, term, frozenset()) if s.cells else term


def _closed(s: Scope, term: Term, around: frozenset[Cell]) -> Term:
    """A closure within another's snapshot leaves out the cells `around` it, which ends any cycle."""
    if isinstance(term, Closure):
        inside, values = around.union(term.cells), dict[Cell, Term]()
        for cell in term.cells:
            if cell in around:
                continue
            if cell not in s.cells:
                values |= {cell: term.snapshot[cell]} if cell in term.saved else {}
            elif (name := s.cells[cell]) in s.variables and name in (s.defined or ()):
                values[cell] = s.variables[name]
        saved = tuple(_closed(s, value, inside) for value in values.values())
        return replace(
            term, children=(term.function, _closed(s, term.defaults, around), saved), saved=(*values,)
        )
    if type(term) is not tuple and not isinstance(term, Composite | Method):
        return term
    before = children_of(term) or ()
    after = [_closed(s, part, around) for part in before]
    return term if all(x is y for x, y in zip(before, after, strict=True)) else with_children(term, after)
