"""Calls. A `@kg.func` or a library function is inlined; a built-in goes to its rule; a type constructs."""

import ast
import inspect
from collections.abc import Hashable, Sequence
from functools import cache, partial
from types import FunctionType, MethodType

import numpy as np

from kerngrad.frontend import gradient, liveness, methods, outlining
from kerngrad.frontend.arrays import loaded
from kerngrad.frontend.constructors import construct
from kerngrad.frontend.expressions import evaluate_all, named_type
from kerngrad.frontend.intrinsics import RULES, Rule
from kerngrad.frontend.places import items_of, read
from kerngrad.frontend.promotion import as_float, concrete_type, convert, convert_field, viewed_as
from kerngrad.frontend.scope import RESULT, Compilation, InferredTypes, Returning, Scope, handles
from kerngrad.frontend.source import Source, source_of
from kerngrad.frontend.static import evaluate_static
from kerngrad.frontend.terms import (
    Method,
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
from kerngrad.language.function import Annotation, Category, Function, LibraryFunction, is_kernel
from kerngrad.language.gradient import Gradient
from kerngrad.language.types import ArrayOf, DType, TensorType

MAX_DEPTH = 48


@handles(ast.Call)
def _call(s: Scope, node: ast.Call) -> Term:
    callee, nodes = methods.callee(s, node)
    if isinstance(callee, Host) and callee.value is intrinsics.static:
        if len(node.args) != 1 or node.keywords or isinstance(node.args[0], ast.Starred):
            raise s.b.error("kg.static takes one expression", "Write it as kg.static(expression).")
        return s.at(node.args[0], evaluate_static)
    args, kwargs = evaluate_all(s, nodes), {}
    for keyword in node.keywords:
        if keyword.arg is None:
            raise s.b.error("`**` arguments cannot be used in a kernel", "Name each argument.")
        kwargs[keyword.arg] = s.evaluate(keyword.value)
    return call(s, callee, args, kwargs)


def call(s: Scope, callee: Term, args: Sequence[Term], kwargs: dict[str, Term]) -> Term:
    """Emit a call of any callable term, and give its result."""
    if isinstance(callee, Method):
        function, place = callee.function, callee.place
        # The arguments may have changed the object since the method was looked up.
        args = [callee.owner if place is None else read(s, place), *args]
        if place is None or not _is_inlined(function):
            return call(s, function, args, kwargs)
        return methods.call_on(s, place, function, bind(s, function, args, kwargs), partial(expand, s.shared))
    if not isinstance(callee, Host):
        raise s.b.error(f"{describe(callee)} cannot be called", "Call a @kg.func, a built-in or a type.")
    value = callee.value
    value = intrinsics.IN_KERNELS.get(value, value) if isinstance(value, FunctionType) else value
    if isinstance(value, Function):
        arguments = bind(s, callee, args, kwargs)
        if value.rules:
            return s.shared.call_with_rules(s, callee, arguments)
        return outlining.call(s, callee, arguments, partial(inline, s.shared, callee))
    if (dtype := named_type(s, callee)) is not None:
        return construct(s, dtype, args, kwargs)
    if isinstance(value, Hashable) and callable(value) and (found := RULES.get(value)):
        try:
            if isinstance(value, intrinsics.Intrinsic):
                args, kwargs = value.signature.bind(*args, **kwargs).args, {}
            else:
                _signature(found).bind(s, *args, **kwargs)
        except TypeError as error:
            raise s.b.error(
                f"wrong arguments for {value.__name__}(): {error}",  # type: ignore[attr-defined]
                "Match the call to the function's parameters.",
            ) from None
        return found(s, *args, **kwargs)
    if isinstance(inspect.getattr_static(type(value), "__call__", None), Function):
        return call(s, s.captures.attribute(callee, "__call__", "__call__"), args, kwargs)
    raise s.b.error(f"{describe(callee)} cannot be called in a kernel", _how_to_call(value))


def _is_inlined(callee: Term) -> bool:
    """Whether `callee` is a function whose call is just its body: not a gradient, and with no rules."""
    function = callee.value if isinstance(callee, Host) else None
    return isinstance(function, Function) and not function.rules and not isinstance(function, Gradient)


def _how_to_call(value: object) -> str:
    """The hint for an error about an object that a kernel cannot call."""
    if is_kernel(value.func if isinstance(value, partial) else value):
        return "A kernel cannot launch another. Move the code that they share into a @kg.func."
    if isinstance(value, FunctionType | MethodType) and not str(value.__module__).startswith(
        ("kerngrad", "numpy")
    ):
        return "Decorate it with @kg.func, or wrap the call in kg.static(...) to run it at compile time."
    if isinstance(value, np.ufunc):
        return "This one is NumPy's. Use the kg. built-in instead, as in kg.exp for np.exp."
    return "Use a kg. built-in, or wrap the call in kg.static(...) to run it in Python at compile time."


@cache
def _signature(rule: Rule) -> inspect.Signature:
    return inspect.signature(rule)


def bind(s: Scope, host: Host, args: Sequence[Term], kwargs: dict[str, Term]) -> dict[str, Term]:
    """The value of each parameter, in the type of its annotation."""
    function: Function = host.value
    try:
        given = function.signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise s.b.error(
            f"wrong arguments for {function.name}(): {error}", "Match the call to the function's parameters."
        ) from None
    bound = {}
    for position, (name, parameter) in enumerate(function.signature.parameters.items()):
        annotation = function.annotations.get(name)
        if parameter.kind is parameter.VAR_KEYWORD:
            raise s.b.error(
                f"`**{name}` of {function.name}() cannot be used in a kernel", "Name each parameter."
            )
        if parameter.kind is parameter.VAR_POSITIONAL:
            term, annotation = given.get(name, ()), None
        elif name in given:
            term = given[name]
        else:
            keyword = parameter.kind is parameter.KEYWORD_ONLY
            suffix = (
                f"__kwdefaults__[{name!r}]"
                if keyword
                else f"__defaults__[{position - function.code.co_argcount}]"
            )
            term = s.captures.follow(host, f".python.{suffix}", lambda _, p=parameter: p.default, name)  # type: ignore[misc]
        if term is None and parameter.default is None:
            annotation = None
        bound[name] = conform(s, aliased(term), annotation, f"argument `{name}` of {function.name}()")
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
        result = gradient.call(s, arguments)
        return returning(s, result) if returning else result
    s = expand(shared, host, arguments, returning)
    if methods.changes_of(s):
        raise methods.lost_change(shared.b, host)
    return s.variables.get(RESULT)


def expand(shared: Compilation, host: Host, arguments: dict[str, Term], returning: Returning = None) -> Scope:
    """Emit a function's body, and give its scope as it is at the end."""
    b, function = shared.b, host.value
    # A method may call itself on another object, and a function may be passed another function.
    identity = (id(function), *(id(x.value) for x in arguments.values() if isinstance(x, Host)))
    if identity in shared.stack or len(shared.stack) > MAX_DEPTH:
        problem = "is recursive" if identity in shared.stack else f"is more than {MAX_DEPTH} calls deep"
        raise b.error(
            f"this call of `{function.name}` {problem}", "Every call is inlined. Use a loop instead."
        )
    try:
        source = source_of(function)
    except CompileError as error:
        raise CompileError(error.message, [*b.frames, *error.frames], error.hint) from None
    outer = b.position
    if isinstance(function, LibraryFunction):
        b.builtin = b.builtin or function.name
    else:
        b.callers, b.source, b.node = b.frames if shared.stack else (), source, source.node
    shared.stack.append(identity)
    try:
        return _run(shared, host, source, arguments, returning)
    finally:
        shared.stack.pop()
        b.position = outer


def _run(
    shared: Compilation, host: Host, source: Source, arguments: dict[str, Term], returning: Returning
) -> Scope:
    """Evaluate a function's body, again and again until no more variables turn out to be `retyped`."""
    b = shared.b
    if isinstance(source.node, ast.AsyncFunctionDef):
        raise b.error("an `async` function cannot be used in a kernel", "Use a plain function.")
    inferred = shared.inferred.setdefault(
        (host.value, term_key(tuple(arguments.values())), returning), InferredTypes()
    )
    undo = b.mark()
    while True:
        s, retyped = Scope(shared, host, source, inferred, returning), len(inferred.retyped)
        s.receiver = methods.receiver(host.value, arguments)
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
