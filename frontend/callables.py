"""The host's callables that have no decorator: functions, bound methods, partials and callable objects.

Each is taken apart by captures, down to a `Function`. So a launch depends on the text of a function and on
what that reads, but not on the function's identity, and a new closure of the same code compiles nothing.
"""

import functools
import inspect
import itertools
import sysconfig
from types import FunctionType, MethodType

from kerngrad.frontend.scope import Scope
from kerngrad.frontend.source import source_of
from kerngrad.frontend.terms import Method, Partial, Term, class_of, describe
from kerngrad.language.captures import Host
from kerngrad.language.errors import CompileError
from kerngrad.language.function import Function, is_kernel

_STATIC = "wrap the call in kg.static(...) to run it in Python at compile time."
_HINTS = {
    "map": "Write a comprehension or a generator instead.",
    "filter": "Write a generator with a condition, in sum, min, max, any or all.",
    "reduce": "Write a `for` loop that updates a variable.",
    "next": "Write a `for` loop that returns or breaks at the item.",
    "sorted": "Use min and max, or sort in an array from kg.zeros(n, dtype).",
    "array": "Make a vector, as in kg.vec3(x, y, z), or a local array with kg.zeros(n, dtype).",
    "str": "Write an f-string.",
}
_HINTS |= dict.fromkeys(("asarray", "zeros", "ones", "empty", "full"), _HINTS["array"])
_HINTS |= dict.fromkeys(
    ("random", "rand", "randn", "uniform", "normal", "gauss"), "Use kg.random() or kg.randn()."
)
_CACHED = type(functools.cache(len))


def is_compilable(value: object) -> bool:
    """Whether `value` is a Python function that may be written in the kernel language."""
    package = str(getattr(value, "__globals__", {}).get("__name__")).partition(".")[0]
    return isinstance(value, FunctionType) and package not in ("kerngrad", "numpy", "random", "dataclasses")


def has_method(term: Term, name: str) -> bool:
    """Whether the user has given the class of a struct, a record or a member a method of this name."""
    if (cls := class_of(term)) is None:
        return False
    method = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
    if isinstance(method, FunctionType) and is_compilable(method):
        return method.__code__.co_filename != "<string>" and method.__module__ not in ("enum", "collections")
    return isinstance(method, Function)


def as_function(s: Scope, term: Term) -> Term:
    """The `Function` for a plain function of the host's. Any other term is kept."""
    if not (isinstance(term, Host) and term.path and is_compilable(term.value)):
        return term
    # One function has one path, however it was reached, so that recursion ends and calls can share code.
    path, name = s.captures.first(term).path, term.value.__name__
    try:
        function = s.captures.read(f"plain_function({path})", name)
        source_of(function.value)
    except CompileError as error:
        raise s.b.error(error.message, error.hint) from None
    return function


def unwrapped(s: Scope, host: Host) -> Term:
    """What a call of an object calls in turn. Raises a CompileError if a kernel cannot call the object."""
    value, captures = host.value, s.captures
    name = getattr(value, "__name__", type(value).__name__)
    if is_kernel(value.func if isinstance(value, functools.partial) else value):
        hint = "A kernel cannot launch another. Move the code that they share into a function."
    elif host.path is None:
        hint = ""
    elif is_compilable(value):
        return as_function(s, host)
    elif isinstance(value, MethodType) and is_compilable(value.__func__):
        function = as_function(s, captures.attribute(host, "__func__", name))
        return Method(function, captures.attribute(host, "__self__", "self"))
    elif type(value) is functools.partial:
        args = captures.items(captures.read(f"{host.path}.args", name), "args")
        keywords = captures.mapping(captures.read(f"{host.path}.keywords", name), "keywords")
        return Partial((captures.attribute(host, "func", name), args, (*keywords.values(),)), (*keywords,))
    elif isinstance(value, _CACHED):
        return captures.attribute(host, "__wrapped__", name)
    elif isinstance(method := inspect.getattr_static(type(value), "__call__", None), Function) or (
        is_compilable(method) and not isinstance(value, type)
    ):
        return captures.attribute(host, "__call__", "__call__")
    elif isinstance(value, type) and value.__module__ != "builtins":
        hint = "Make the object on the host, or make its class a dataclass, a named tuple or a @kg.struct."
    else:
        hint = _HINTS.get(name, f"Use a kg. built-in, or {_STATIC}")
    raise s.b.error(f"{describe(host)} cannot be called in a kernel", hint)


@functools.cache
def _installed() -> tuple[str, ...]:
    return "<frozen ", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def at_users_call(s: Scope, function: Function, error: CompileError) -> CompileError:
    """An error in a call. If it is within a plain function of an installed package, it moves to the call."""
    if not function.is_plain or not function.code.co_filename.startswith(_installed()):
        return error
    own = [*itertools.takewhile(lambda frame: not frame.filename.startswith(_installed()), error.frames)]
    if (
        not own
        or s.b.source.filename.startswith(_installed())
        or not str(error.filename).startswith(_installed())
    ):
        return error
    where = f"{error.filename}:{error.lineno}"
    return CompileError(
        f"`{function.name}` cannot be called in a kernel: at {where}, {error.message}",
        own,
        f"Write what it does in the kernel language, or {_STATIC}",
    )
