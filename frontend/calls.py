"""Calls. A function's body is evaluated; a built-in goes to its rule; a type constructs."""

import ast
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from types import FunctionType
from typing import Any

from kerngrad.frontend import callables, gradient, liveness, methods, outlining, recursion
from kerngrad.frontend.arrays import loaded
from kerngrad.frontend.cells import closed
from kerngrad.frontend.constructors import construct, construct_record
from kerngrad.frontend.expressions import evaluate_all, named_type
from kerngrad.frontend.intrinsics import REDUCTIONS, RULES, Rule
from kerngrad.frontend.names import Definition
from kerngrad.frontend.places import class_member, items_of, read
from kerngrad.frontend.promotion import as_float, concrete_type, convert, convert_field, viewed_as
from kerngrad.frontend.records import forgetting_aliases, is_record_class
from kerngrad.frontend.scope import (
    HANDLERS,
    NEVER,
    RESULT,
    Compilation,
    InferredTypes,
    Returning,
    Scope,
    Unreachable,
    handles,
)
from kerngrad.frontend.source import source_of
from kerngrad.frontend.static import evaluate_static
from kerngrad.frontend.terms import (
    ArrayRef,
    ChunkedIterator,
    Closure,
    CountedIterator,
    Generator,
    Keywords,
    Method,
    Record,
    Tensor,
    Term,
    Unusable,
    aliased,
    describe,
    is_sequence,
    is_tuple,
    scalar_type,
    term_key,
    type_of,
)
from kerngrad.language import intrinsics
from kerngrad.language.captures import Host
from kerngrad.language.errors import CompileError
from kerngrad.language.function import Annotation, Category, Function, LibraryFunction
from kerngrad.language.gradient import Gradient
from kerngrad.language.types import ArrayOf, DType, TensorType

Caller = Callable[[Scope, Any, Sequence[Term], dict[str, Term]], Term]
_CALLERS: dict[type, Caller] = {gradient.Derivative: gradient.call_derivative}


def calls_to(kind: type) -> Callable[[Caller], Caller]:
    """Registers the function that emits a call of this kind of term."""
    return lambda caller: _CALLERS.setdefault(kind, caller)


@handles(ast.Call)
def _call(s: Scope, node: ast.Call) -> Term:
    callee, nodes = methods.callee(s, node)
    if isinstance(callee, Host) and callee.value is intrinsics.static:
        if len(node.args) != 1 or node.keywords or isinstance(node.args[0], ast.Starred):
            raise s.b.error("kg.static takes one expression", "Write it as kg.static(expression).")
        return s.at(node.args[0], evaluate_static)
    if len(nodes) == 1 and isinstance(nodes[0], ast.ListComp) and _is_pythons_reduction(callee):
        args = (s.at(nodes[0], HANDLERS[ast.GeneratorExp]),)  # whose length need not be a constant
    else:
        args = evaluate_all(s, nodes)
    kwargs: dict[str, Term] = {}
    for keyword in node.keywords:
        term = s.evaluate(keyword.value)
        for name, value in ({keyword.arg: term} if keyword.arg else _keywords(s, term)).items():
            if name in kwargs:
                raise s.b.error(f"the argument `{name}` is given twice", "Give it once.")
            kwargs[name] = value
    with forgetting_aliases(s):  # The rest of the statement may read them.
        return call(s, callee, args, kwargs)


def _is_pythons_reduction(callee: Term) -> bool:
    return isinstance(callee, Host) and any(callee.value is each for each in (sum, min, max, any, all))


def _keywords(s: Scope, term: Term) -> dict[str, Term]:
    """The arguments that `**term` gives."""
    if isinstance(term, Keywords):
        return dict(zip(term.names, term.children, strict=True))
    if isinstance(term, Host) and isinstance(term.value, Mapping) and term.path:
        return s.captures.mapping(term, "keywords")
    raise s.b.error(
        f"`**` takes a `**` parameter or a dict of the host's, not {describe(term)}", "Name each argument."
    )


def call(s: Scope, callee: Term, args: Sequence[Term], kwargs: dict[str, Term]) -> Term:
    """Emit a call of any callable term, and give its result."""
    if isinstance(callee, Method):
        function, place = callee.function, callee.place
        # The arguments may have changed the object since the method was looked up.
        args = [callee.owner if place is None else read(s, place), *args]
        if place is None or not _is_inlined(function):
            return call(s, function, args, kwargs)
        arguments = bind(s, function, args, kwargs)
        return returned(methods.call_on(s, place, function, arguments, partial(expand, s.shared)))
    if not isinstance(callee, Host):
        if caller := _CALLERS.get(type(callee)):
            return caller(s, callee, args, kwargs)
        if callables.has_method(callee, "__call__"):
            return call(s, class_member(s, callee, "__call__"), args, kwargs)
        raise s.b.error(f"{describe(callee)} cannot be called", "Call a function, a built-in or a type.")
    if isinstance(callee.value, FunctionType) and callee.value in intrinsics.IN_KERNELS:
        callee = callee._replace(value=intrinsics.IN_KERNELS[callee.value])
    value, found = callee.value, _rule_for(callee, args, kwargs)
    if isinstance(value, Function) and found is None:
        return returned(_call_function(s, callee, bind(s, callee, args, kwargs)))
    if (dtype := named_type(s, callee)) is not None:
        return construct(s, dtype, args, kwargs)
    if found is not None:
        try:
            if isinstance(value, intrinsics.Intrinsic) and found is RULES[value]:
                args, kwargs = value.signature.bind(*args, **kwargs).args, {}
            else:
                _signature(found).bind(s, *args, **kwargs)
        except TypeError as error:
            raise s.b.error(
                f"wrong arguments for {value.__name__}(): {error}",
                "Match the call to the function's parameters.",
            ) from None
        return found(s, *args, **kwargs)
    if is_record_class(value) and callee.path:
        return construct_record(s, callee, args, kwargs)
    return call(s, callables.unwrapped(s, callee), args, kwargs)


def _call_function(s: Scope, function: Host, arguments: dict[str, Term]) -> Term:
    if function.value.rules:
        return s.shared.call_with_rules(s, function, arguments)
    try:
        return outlining.call(s, function, arguments, partial(inline, s.shared, function))
    except CompileError as error:
        if (moved := callables.at_users_call(s, function.value, error)) is error:
            raise
        raise moved from None


def returned(result: Term) -> Term:
    """The result of a call, if it returns at all."""
    if result is NEVER:
        raise Unreachable
    return result


def _rule_for(callee: Host, args: Sequence[Term], kwargs: dict[str, Term]) -> Rule | None:
    try:
        is_loop = callee.value in REDUCTIONS and _takes_a_loop(callee, args, kwargs)
    except TypeError:  # It has no hash.
        return None
    return (REDUCTIONS if is_loop else RULES).get(callee.value)


def _takes_a_loop(callee: Host, args: Sequence[Term], kwargs: dict[str, Term]) -> bool:
    """Whether the arguments of `sum`, `min` or the like are more than numbers, vectors and tuples of them."""
    if not args:
        return False
    first = args[0]
    if callee.value in (min, max):
        items = first if len(args) == 1 and type(first) is tuple else args[1:]
        if kwargs or any(type(item) is tuple or type(item) is Record for item in items):
            return True
    if len(args) > 1 and callee.value is not sum:
        return False
    if callee.value is math.prod and isinstance(first, Tensor):
        return first.is_large and len(first.dtype.shape) == 1
    return isinstance(first, Generator | CountedIterator | ChunkedIterator) or (
        type(first) is ArrayRef and first.rank > 0
    )


def _is_inlined(callee: Term) -> bool:
    """Whether `callee` is a function whose call is just its body: not a gradient, and with no rules."""
    function = callee.value if isinstance(callee, Host) else None
    return isinstance(function, Function) and not function.rules and not isinstance(function, Gradient)


@cache
def _signature(rule: Rule) -> inspect.Signature:
    return inspect.signature(rule)


def bind(s: Scope, host: Host, args: Sequence[Term], kwargs: dict[str, Term]) -> dict[str, Term]:
    """The value of each parameter, in the type of its annotation."""
    function: Function = host.value

    def default(position: int, parameter: inspect.Parameter) -> Term:
        suffix = (
            f"__kwdefaults__[{parameter.name!r}]"
            if parameter.kind is parameter.KEYWORD_ONLY
            else f"__defaults__[{position - function.code.co_argcount}]"
        )
        return s.captures.follow(host, f".python.{suffix}", lambda _: parameter.default, parameter.name)

    return match_arguments(s, function.name, function.signature, function.annotations, default, args, kwargs)


def match_arguments(
    s: Scope,
    function: str,
    signature: inspect.Signature,
    annotations: Mapping[str, Annotation],
    default: Callable[[int, inspect.Parameter], Term],
    args: Sequence[Term],
    kwargs: dict[str, Term],
) -> dict[str, Term]:
    """As `bind`, for any signature. `default` gives the term for a parameter at a position."""
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise s.b.error(
            f"wrong arguments for {function}(): {error}", "Match the call to the function's parameters."
        ) from None
    if Generator in map(type, (*args, *kwargs.values())):
        raise s.b.error(*Generator.KEPT)
    bound = {}
    for position, (name, parameter) in enumerate(signature.parameters.items()):
        annotation = annotations.get(name)
        if parameter.kind is parameter.VAR_KEYWORD:
            named = given.get(name, {})
            term, annotation = Keywords(aliased(tuple(named.values())), tuple(named)), None
        elif parameter.kind is parameter.VAR_POSITIONAL:
            term, annotation = given.get(name, ()), None
        else:
            term = given[name] if name in given else default(position, parameter)
        if term is None and parameter.default is None:
            annotation = None
        bound[name] = conform(s, aliased(closed(s, term)), annotation, f"argument `{name}` of {function}()")
    return bound


def conform(s: Scope, term: Term, annotation: Annotation, what: str) -> Term:
    """An argument or a result, in the type that its annotation gives."""
    b = s.b
    if annotation is None:
        return term
    if isinstance(annotation, ArrayOf):
        return viewed_as(b, convert_field(b, term, annotation, what), annotation.dtype)
    term = loaded(b, term)
    if is_sequence(term):
        term = items_of(s, term)
    if isinstance(annotation, DType):
        return convert(b, term, annotation.pin(b.float), what)
    if not isinstance(annotation, Category):
        if not is_tuple(term) or len(term) != len(annotation):
            raise b.error(
                f"{what} must be a tuple of {len(annotation)}, not {describe(term)}",
                "Pass that many items, or change the annotation.",
            )
        return tuple(conform(s, item, part, what) for item, part in zip(term, annotation, strict=True))
    dtype = concrete_type(b, type_of(term))
    if not isinstance(dtype, DType) or not annotation.accepts(dtype):
        raise b.error(
            f"{what} must be {annotation.description}, not {describe(term)}",
            "Check the order and the shapes of the arguments.",
        )
    if annotation.floats:
        scalar = as_float(b, scalar_type(term))
        return convert(b, term, dtype.of(scalar) if isinstance(dtype, TensorType) else scalar)
    return term


def inline(shared: Compilation, host: Host, arguments: dict[str, Term], returning: Returning = None) -> Term:
    """Emit a function's body, and give its result. All of its arguments are copies."""
    if isinstance(host.value, Gradient):
        s = Scope(shared, host, shared.b.source, InferredTypes(), returning)
        try:
            result = gradient.call(s, arguments)
        except Unreachable:
            return None if returning else NEVER
        return returning(s, result) if returning else result
    s = expand(shared, host, arguments, returning)
    if methods.changes_of(s):
        raise methods.lost_change(shared.b, host)
    return s.variables.get(RESULT) if returning else s.result


def expand(
    shared: Compilation,
    host: Host,
    arguments: dict[str, Term],
    returning: Returning = None,
    closure: Closure | None = None,
) -> Scope:
    """Emit the body of a function, or of a `closure` within it, and give its scope as it is at the end."""
    b, function = shared.b, host.value
    try:
        source = closure.source if closure else source_of(function)
    except CompileError as error:
        raise CompileError(error.message, [*b.frames, *error.frames], error.hint) from None
    key = term_key((*arguments.values(), closure and closure.children))
    outer = b.position
    with recursion.entering(shared, (function, source), source.name, key) as callers:
        if isinstance(function, LibraryFunction):
            b.builtin = b.builtin or function.name
        elif isinstance(source.node, Definition):
            b.callers, b.source, b.node = callers, source, source.node
        try:
            inferred = shared.inferred.setdefault((function, source, key, returning), InferredTypes())
            return _run(partial(Scope, shared, host, source, inferred, returning, closure), arguments)
        finally:
            b.position = outer


def _run(start: Callable[[], Scope], arguments: dict[str, Term]) -> Scope:
    """Evaluate a function's body, again and again until no more variables turn out to be `retyped`."""
    s = start()
    b, source, inferred = s.b, s.source, s.inferred
    if isinstance(source.node, ast.AsyncFunctionDef):
        raise b.error("an `async` function cannot be used in a kernel", "Use a plain function.")
    undo = b.mark()
    while True:
        retyped = len(inferred.retyped)
        s.receiver = None if source.is_nested else methods.receiver(s.function.value, arguments)
        try:
            for name, term in arguments.items():
                s.bind(name, term)
            s.execute(source.body)
        except CompileError:
            if len(inferred.retyped) == retyped:  # otherwise the error may be the fault of a join
                raise
        if len(inferred.retyped) == retyped:
            break
        inferred.loops.clear()
        undo()
        s = start()
    liveness.refuse_lost_writes(s)
    result = s.variables.get(RESULT)
    if result is not None and s.defined is not None:
        raise b.error(f"`{source.name}` may end without returning a value", "Return a value on every path.")
    if isinstance(result, Unusable):
        raise b.error(
            f"the result of `{source.name}` has no one type: {result.reason}",
            "Return the same type on every path.",
        )
    return s
