"""Calls of functions that have derivative rules, and the rules themselves. See `dialects/kernel/custom.py`.

A rule is compiled after the kernel, once for each structure of arguments that its function is called with. It
may call more such functions, its own among them, whose rules then serve the next order of derivative.
"""

import ast
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from xdsl.dialects.builtin import SymbolRefAttr
from xdsl.ir import Attribute, Block, Operation, Region

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, integer_attr, producer, string_attr, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.locations import frames
from kerngrad.dialects.rewriting import Rebuilder, hoist
from kerngrad.dialects.types import is_float
from kerngrad.frontend import calls, markers, outlining  # noqa: F401  (it registers rules)
from kerngrad.frontend.captures import Captures
from kerngrad.frontend.emitter import SourceContext
from kerngrad.frontend.merging import place_functions
from kerngrad.frontend.operands import (
    derivative_like,
    derivative_of,
    floats_in,
    from_operands,
    is_strong,
    map_floats,
    read_sequences,
    structure_key,
    to_operands,
    variables_in,
    with_floats,
    with_wholes,
)
from kerngrad.frontend.promotion import concretize
from kerngrad.frontend.scope import Compilation, InferredTypes, Scope
from kerngrad.frontend.source import source_of
from kerngrad.frontend.terms import Term
from kerngrad.frontend.treedefs import local_arrays_in
from kerngrad.language.captures import Host
from kerngrad.language.errors import CompileError
from kerngrad.language.function import Function, LibraryFunction

MAX_ORDER = 8
"""The deepest nesting of rules. It ends a chain such as that of `power(x, n - 1)` in its own rule."""


@dataclass(eq=False)
class _RuleInstance:
    """A function's rules, specialized to one structure of arguments, and the first call that had it."""

    function: Host
    arguments: dict[str, Term]
    result: Term
    types: list[Attribute]
    """The types of the operands of the call's `kernel.custom`."""
    position: SourceContext
    symbols: dict[str, Attribute]
    bodies: list[Block] = field(default_factory=list)
    """The body of each rule. Until it is outlined, it uses the kernel's constants and arguments."""
    refusal: str = ""


class _CurrentRule(NamedTuple):
    """The call whose rule is being compiled. If the rule repeats that call, it reuses `result`."""

    structure_key: Hashable
    variables: list[Value]
    result: Term


class DerivativeRules:
    """Emits one kernel's calls of functions with custom rules, and compiles those rules."""

    def __init__(self, captures: Captures) -> None:
        self._b = captures.b
        self._captures = captures
        self._calls: dict[Hashable, _RuleInstance] = {}
        self._by_symbol: dict[Attribute | None, _RuleInstance] = {}
        self._current: _CurrentRule | None = None

    def _structure_key(self, term: Term) -> Hashable:
        return structure_key(
            term, lambda host: id((host if host.fixed else self._captures.first(host)).value)
        )

    # Calls

    def call(self, s: Scope, function: Host, arguments: dict[str, Term]) -> Term:
        """Call a function, and pass its result through a `kernel.custom` that names its rules."""
        b = self._b
        arguments = {name: read_sequences(s, term) for name, term in arguments.items()}
        given = tuple(arguments.values())
        if local := next(local_arrays_in(given), None):
            raise b.error(
                f"the derivative rule of `{function.value.name}` cannot cover the local array `{local.name}`",
                "Pass its elements, or a vector of them.",
            )
        signature = self._structure_key((function, given))
        if self._current and self._current[:2] == (signature, variables_in(given)):
            return self._current.result
        slots, rest = to_operands(b, given)
        result = map_floats(with_wholes(b, self._body(s, function, arguments)), lambda x: concretize(b, x))
        values = [x.value for x in floats_in(result)]
        if not values:
            return result
        operands = [*slots, *values, *rest, *to_operands(b, result).rest]
        # The rule sees a float of the result as a variable, even if the body gave a constant.
        unknown = Block(arg_types=[value.type for value in values]).args
        key = signature, self._structure_key(seen := with_floats(result, unknown))
        if (call := self._calls.get(key)) is None:
            name = re.sub(r"[^A-Za-z0-9_]", "", function.value.name) or "function"
            symbols: dict[str, Attribute] = {
                kind: SymbolRefAttr(f"{name}_{kind}{len(self._calls) or ''}") for kind in function.value.rules
            }
            types = [operand.type for operand in operands]
            call = self._calls[key] = _RuleInstance(function, arguments, seen, types, b.position, symbols)
            self._by_symbol |= dict.fromkeys(symbols.values(), call)
        attributes = {"arity": integer_attr(len(slots)), **call.symbols}
        return with_floats(result, b.make(k.CustomOp, operands, [v.type for v in values], attributes))

    def _body(self, s: Scope, function: Host, arguments: dict[str, Term]) -> Term:
        """Call a function, with its arguments cut off from the derivative, which its rule gives."""
        b = self._b
        strong = [x.value for x in floats_in(tuple(arguments.values())) if is_strong(x)]
        inline = partial(calls.inline, s.shared, function)
        if not strong:
            return outlining.call(s, function, arguments, inline)
        sealed, before = (
            iter(b.make(k.CustomBeginOp, strong, [value.type for value in strong])),
            b.block.last_op,
        )

        def seal(x: Term) -> Term:
            return replace(x, value=next(sealed)) if is_strong(x) else x

        b.sealed += 1
        result = outlining.call(
            s, function, {name: map_floats(x, seal) for name, x in arguments.items()}, inline
        )
        b.sealed -= 1
        for op in _ops_after(b.block, before):
            if isinstance(op, k.AccessOp) and op.side_effects() and is_float(op.values[0].type):
                _refuse_write(op, strong, function.value)
        return result

    # Rules

    def finish(self, shared: Compilation) -> list[k.FuncOp]:
        """Give the finished kernel its functions. Then compile its rules, breadth first, and outline them."""
        b, outer = self._b, self._b.position
        place_functions(b.entry)
        b.outlines = False
        shared.stack = [()]  # as if the kernel had called them
        orders = dict.fromkeys(self._calls_in([b.entry]), 1)
        queue = list(orders)
        for call in queue:
            b.position = call.position
            try:
                if orders[call] > MAX_ORDER:
                    raise b.error(f"it would take rules that are nested more than {MAX_ORDER} deep")
                call.bodies = [self._compile_rule(shared, call, kind) for kind in call.symbols]
            except CompileError as error:
                if orders[call] == 1:
                    raise
                # Only a higher derivative needs it, and perhaps nobody will ask for that.
                name, hint = call.function.value.name, error.hint
                call.refusal = f"this derivative of `{name}` cannot be compiled: {error.message}\n{hint}"
            for nested in self._calls_in(call.bodies):
                if nested not in orders:
                    orders[nested] = orders[call] + 1
                    queue.append(nested)
        b.position = outer
        return self._outline(queue)

    def _call_of(self, op: Op) -> _RuleInstance | None:
        symbol = op.attributes.get("jvp", op.attributes.get("vjp"))
        return self._by_symbol.get(symbol) if type(op) is k.CustomOp else None

    def _calls_in(self, blocks: Sequence[Block]) -> list[_RuleInstance]:
        inner = (op for block in blocks for op in walk(block)) if self._calls else ()
        return [call for call in map(self._call_of, inner) if call]

    def _compile_rule(self, shared: Compilation, call: _RuleInstance, kind: str) -> Block:
        b, function = self._b, call.function
        rule = self._captures.follow(function, f".rules[{kind!r}]", lambda f: f.rules[kind], kind)
        given = tuple(call.arguments.values())
        arity, count = len(floats_in(given)), len(floats_in(call.result))
        taken = call.types[:arity] if kind == "jvp" else call.types[arity : arity + count]
        with b.inside(Block(arg_types=call.types + taken)) as block:
            operands = iter(block.args)
            slots, values = list(islice(operands, arity)), list(islice(operands, count))
            given = from_operands(given, iter(slots), operands)
            result = from_operands(call.result, iter(values), operands)
            self._current = _CurrentRule(self._structure_key((function, given)), variables_in(given), result)
            primals = _spread(function.value, given)
            holders = {name: term for name, term in primals.items() if floats_in(term)}
            if kind == "jvp":
                derivatives = {f"d{n}": derivative_like(b, x, operands) for n, x in holders.items()}
                subject, what = result, f"the tangent of the result of {function.value.name}()"
            else:
                derivatives = {"cotangent": derivative_like(b, result, operands)}
                subject, what = tuple(holders.values()), f"the cotangent of {_names(holders)}"
            args = [*primals.values(), *derivatives.values()]
            self._check_signature(rule.value, kind, [*primals, *derivatives])
            self._inline(shared, rule, args, subject, what)
        for op in walk(block):
            if not op.is_repeatable():
                raise CompileError(
                    "a derivative rule cannot write to an array or draw a random number",
                    frames(op.location),
                    "Do that in the kernel, and pass the function what its rule needs as an argument.",
                )
        return block

    def _check_signature(self, rule: Function, kind: str, names: Sequence[str]) -> None:
        try:
            rule.signature.bind(*names)
        except TypeError as error:
            source = source_of(rule)
            what = "a tangent for each that holds floats" if kind == "jvp" else "the cotangent of its result"
            raise CompileError(
                f"this def{kind} rule must take ({', '.join(names)}): {error}",
                [*self._b.frames, source.frame(source.node)],
                f"It gets the function's arguments by position, and then {what}. Arrays and integers have "
                "no derivative; annotate a parameter with `float` if it may be given an integer.",
            ) from None

    def _inline(
        self, shared: Compilation, rule: Host, args: Sequence[Term], subject: Term, what: str
    ) -> None:
        """Emit a rule, and yield the derivative of `subject` that it returns."""
        b, outer = self._b, self._b.position
        returns: dict[ast.AST, SourceContext] = {}

        def returning(s: Scope, term: Term) -> Term:
            returns[b.node] = b.position
            return tuple(derivative_of(b, subject, read_sequences(s, term), what))

        source = source_of(rule.value)
        at_rule = (
            outer
            if isinstance(rule.value, LibraryFunction)
            else SourceContext(b.frames, source, source.node, "", b.float)
        )
        b.position = at_rule
        arguments = calls.bind(Scope(shared, rule, source, InferredTypes(), None), rule, args, {})
        b.position = outer
        result = calls.inline(shared, rule, arguments, returning)
        b.position = at_rule
        if result is None:
            raise b.error("the rule returns nothing", f"Return {what}.")
        if len(returns) == 1:
            (b.position,) = returns.values()
        b.yield_([x.value for x in result])
        b.position = outer

    def _outline(self, done: Sequence[_RuleInstance]) -> list[k.FuncOp]:
        """Outline the rules' bodies as functions. Each call passes every kernel argument that any uses."""
        entry, bodies = self._b.entry, [body for call in done for body in call.bodies]
        context = _arguments_behind(entry, [value for body in bodies for value in _free_values(entry, body)])
        for op in [op for block in (entry, *bodies) for op in walk(block)] if done else ():
            if (call := self._call_of(op)) and call.refusal:
                op.attributes = {"arity": op.attributes["arity"], "refusal": string_attr(call.refusal)}
            elif call:
                op.operands = [*op.inputs, *context]
        rules = [
            self._function(symbol, body, len(call.types), context)
            for call in done
            for symbol, body in zip(call.symbols.values(), call.bodies, strict=False)
        ]
        for body in bodies:
            body.drop_all_references()
        return rules

    def _function(self, symbol: Attribute, body: Block, operands: int, context: Sequence[Value]) -> k.FuncOp:
        assert isinstance(symbol, SymbolRefAttr) and body.last_op is not None
        taken, location = [*body.args[:operands], *context, *body.args[operands:]], body.last_op.location
        b = Builder(Block(arg_types=[value.type for value in taken]), location)
        known: dict[Value, Value] = dict(zip(taken, b.entry.args, strict=True))
        for value in _free_values(self._b.entry, body):
            hoist(b, value, known)
        results = Rebuilder(b, known).block(body, [known[argument] for argument in body.args])
        b.location = location
        b.yield_(results)
        attributes = {"sym_name": symbol.root_reference, "rank": integer_attr(self._b.rank)}
        return k.FuncOp.create(attributes=attributes, regions=[Region(b.entry)], location=location)


def _spread(function: Function, arguments: Sequence[Term]) -> dict[str, Term]:
    """The arguments by name, with each of the `*args` by itself."""
    found: dict[str, Term] = {}
    for (name, parameter), term in zip(function.signature.parameters.items(), arguments, strict=True):
        starred = parameter.kind is parameter.VAR_POSITIONAL
        found |= {f"{name}[{n}]": item for n, item in enumerate(term)} if starred else {name: term}
    return found


def _names(names: Iterable[str]) -> str:
    return " and ".join(f"`{name}`" for name in names) or "nothing"


def _ops_after(block: Block, last: Operation | None) -> list[Op]:
    added, op = [], block.last_op
    while isinstance(op, Op) and op is not last:
        added.append(op)
        op = op.prev_op
    return added + [inner for op in added for region in op.regions for inner in walk(region.block)]


def _refuse_write(op: k.AccessOp, arguments: Sequence[Value], function: Function) -> None:
    """Make it an error to differentiate a write in the body of a function that has a rule.

    The written values are made to depend on the function's arguments again, through an op that has no rule.
    """
    assert op.parent is not None
    b = Builder(op.parent, op.location)
    b.anchor = op
    refusal = (
        f"a gradient passes through this write, but the derivative rule of `{function.name}` covers only "
        "its result\nReturn the value, and let the caller write it."
    )
    attributes = {"arity": integer_attr(len(arguments)), "refusal": string_attr(refusal)}
    values = b.make(k.CustomOp, [*arguments, *op.values], [value.type for value in op.values], attributes)
    op.operands = [op.array, *op.indices, *values]


def _free_values(entry: Block, body: Block) -> list[Value]:
    """The free values of a rule's body: the kernel's arguments, and pure ops on them that CSE shared."""
    used = dict.fromkeys(value for op in walk(body) for value in op.inputs)
    return [value for value in used if value.owner is entry or value.owner.parent is entry]


def _arguments_behind(entry: Block, values: Sequence[Value]) -> list[Value]:
    """The kernel's arguments from which these values are computed."""
    pending, found = list(values), set(values)
    while pending:
        if op := producer(pending.pop()):
            pending += [value for value in op.inputs if value not in found]
            found.update(op.inputs)
    return [argument for argument in entry.args if argument in found]
