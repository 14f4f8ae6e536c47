"""A Python function that is compiled rather than run: what `@kg.func` makes, and what a kernel wraps."""

from __future__ import annotations

import copy
import functools
import hashlib
import inspect
import itertools
import operator
import sys
import typing
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any, ClassVar, NamedTuple, cast

from kerngrad.language import annotations as annotation_text
from kerngrad.language import sources, types
from kerngrad.language.errors import CompileError, Frame
from kerngrad.language.lazy import cached_property
from kerngrad.language.pickling import findable, wrapper_of
from kerngrad.language.values import StructValue, TensorValue


class Category(NamedTuple):
    """The annotation of a built-in's parameter that takes a family of types."""

    description: str
    accepts: Callable[[types.DType], bool]
    floats: bool = False
    """Whether integer components convert to floats on the way in."""


Annotation = types.DType | types.ArrayOf | Category | tuple["Annotation", ...] | None
"""What the compiler makes of an annotation. None leaves the type to the argument."""


class Function:
    """A function that kernels can call. On the host it runs as plain Python, unless it has rules to keep."""

    on_host: ClassVar[Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]]
    """Runs a call from Python of a function that has rules. That may take a launch, so `api/` sets it."""
    is_edited = False
    """Whether the function's text is lost, because its file was edited before the text was read."""
    is_plain = False
    """Whether the function has no decorator, and was wrapped only because a kernel calls it."""

    def __init__(self, python: Callable[..., Any]) -> None:
        if not isinstance(python, FunctionType):
            raise TypeError(f"expected a function made by def or lambda, not {type(python).__name__}")
        functools.update_wrapper(self, python, ("__module__", "__name__", "__qualname__", "__doc__"), ())
        self.python: FunctionType = python
        self.name = python.__name__
        self.code, self.lines, self.is_edited = sources.find(python)
        self._names = annotation_text.local_names(python.__annotations__.values(), python.__globals__)
        self.rules: dict[str, Function] = {}
        """The custom derivative rules, by kind: "jvp" or "vjp"."""

    def defjvp(self, rule: Callable[..., Any]) -> Function:
        """Decorates `rule(*args, *tangents) -> tangent`, which then gives this function's derivatives.

        There is one tangent for each argument that holds floats, and the rule must be linear in them.
        """
        return self._define("jvp", func(rule))

    def defvjp(self, rule: Callable[..., Any]) -> Function:
        """Decorates `rule(*args, cotangent) -> cotangents`, which reverse mode then uses for this function.

        It gives one cotangent for each argument that holds floats, in a tuple if there are several.
        """
        return self._define("vjp", func(rule))

    def _define(self, kind: str, rule: Function) -> Function:
        self.rules = dict(sorted({**self.rules, kind: rule}.items()))
        vars(self).pop("dispatch_key", None)
        return rule

    def __set_name__(self, owner: type, name: str) -> None:
        # Lets a method of a local struct mention that struct in a quoted annotation.
        self._names[owner.__name__] = owner

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return Function.on_host(self, args, kwargs) if self.rules else self.interpret(args, kwargs)

    def interpret(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the body as Python. Vectors and structs are passed as copies, except a method's `self`."""

        def passed(value: Any) -> Any:
            if isinstance(value, TensorValue) or (isinstance(value, StructValue) and not value._dtype.bundle):
                return copy.deepcopy(value)
            return value

        own = bool(args) and isinstance(args[0], StructValue) and args[0]._dtype.has_method(self)
        named = {name: passed(value) for name, value in kwargs.items()}
        return self.python(*args[:own], *map(passed, args[own:]), **named)

    def __repr__(self) -> str:
        return f"<kerngrad function {self.python.__code__.co_qualname}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        # Annotations go evaluated, since cloudpickle sends only the globals that the code mentions.
        state = {"rules": self.rules, "annotations": self.annotations}
        return load_function, (findable(self.python), self.lines), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(self).pop("dispatch_key", None)

    @property
    def frame(self) -> Frame:
        """The position at which the definition starts."""
        return Frame(self.code.co_filename, self.code.co_firstlineno, 1, self.name)

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.python, follow_wrapped=False)

    @cached_property
    def annotations(self) -> dict[str, Annotation]:
        """The annotation of each parameter, and of "return".

        They are evaluated on first use, so they may name types that are defined further down the file.
        """
        found = {}
        for name, written in self.python.__annotations__.items():
            try:
                found[name] = _interpret(
                    annotation_text.evaluate(written, self.python.__globals__, self._names)
                )
            except Exception as error:
                if self.is_plain:  # The scope that the annotation was written in is gone.
                    found[name] = None
                    continue
                raise CompileError(
                    f"cannot evaluate the annotation of `{name}`: {error}",
                    [self.frame],
                    "Name a type that is defined by the first launch, or leave the annotation out.",
                ) from None
        return found

    @cached_property
    def dispatch_key(self) -> str:
        """A digest of all that the compiler reads from the function itself, the same in every process."""
        code = self.code
        described = [(name, _describe(annotation)) for name, annotation in self.annotations.items()]
        # The line table tells apart two lambdas on one line.
        identity = (code.co_filename, code.co_firstlineno, code.co_qualname, code.co_linetable, self.name)
        text = repr((identity, code.co_freevars, described, self.text(), list(self.rules)))
        return "func " + hashlib.blake2b(text.encode(errors="replace"), digest_size=16).hexdigest()

    def text(self) -> list[str]:
        """The lines of the definition, found without parsing the file."""
        if self.is_edited:
            raise CompileError(
                f"the source of `{self.name}` has changed since Python loaded it",
                [self.frame],
                "kerngrad compiles a function from its text. Reload the module, or restart Python.",
            )
        first = self.code.co_firstlineno
        last = max([first, *(end for _, end, _, _ in self.code.co_positions() if end)])
        text = self.lines[first - 1 : last]
        # Python emits no code for some trailing lines, such as a closing bracket or an assert under -O.
        depth = _indent(text[0]) if text else 0
        following = itertools.islice(self.lines, last, None)
        text += itertools.takewhile(lambda s: _indent(s) > depth or s.lstrip()[:1] in ("", "#"), following)
        return text


class KernelBase:
    """The base of what `@kg.kernel` makes, by which lower layers recognise a kernel."""


def is_kernel(value: object) -> bool:
    """Whether `value` is a kernel, or a `kernel[dim]`: a method of a tuple that starts with the kernel."""
    if isinstance(value, MethodType) and type(value.__self__) is tuple and value.__self__:
        value = value.__self__[0]
    return isinstance(value, KernelBase)


class LibraryFunction(Function):
    """A built-in that is written in the kernel language.

    It is inlined like any other function, but errors point at the user's call. An `assert` in it is
    a requirement on the types of the arguments, and is checked at compile time.
    """

    def __repr__(self) -> str:
        return f"<built-in kg.{self.name}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.name

    def _define(self, kind: str, rule: Function) -> Function:
        # Compiled code takes the library to be the same in every process.
        if not isinstance(rule, LibraryFunction):
            raise TypeError(f"kg.{self.name} is built in: call it from a @kg.func, and give that the rule")
        return super()._define(kind, rule)


def func(function: Callable[..., Any]) -> Function:
    """Marks a function, a method or a lambda as one for kernels, which can then have derivative rules.

    Kernels call plain functions too. The decorator also keeps the function's text as it is now, and makes
    calls on the host copy vectors and structs, as calls in a kernel do.
    """
    return function if isinstance(function, Function) else Function(function)


_OWN = ("python", "__wrapped__", "code")
"""The attributes of a `Function` that would keep a closure or its code alive."""
_plain: dict[int, tuple[list[Any], dict[str, Any]]] = {}
"""For each live code object, the annotations of its latest plain function, and what was derived from both."""


def plain_function(python: FunctionType) -> Function:
    """A `Function` for a function that has no decorator. Each launch asks anew, so it is quick to repeat.

    The result is not kept, since that would keep the function's closure alive.
    """
    code, written = python.__code__, [python.__name__, *python.__annotations__.values()]
    known = _plain.get(id(code))
    if known and len(known[0]) == len(written) and all(map(operator.is_, known[0], written)):
        function = object.__new__(Function)
        function.__dict__ = state = known[1].copy()
        state["python"] = state["__wrapped__"] = python
        state["code"] = code
        return function
    function = Function(python)
    function.is_plain, function._names = True, {}
    if function.lines and function.code is code and function.dispatch_key:
        if not known:
            weakref.finalize(code, _plain.pop, id(code), None).atexit = False
        _plain[id(code)] = written, {n: x for n, x in vars(function).items() if n not in _OWN}
    return function


def load_function(python: FunctionType, lines: list[str]) -> Function:
    """Unpickle a function. One that was pickled by value brings its text, which this machine may lack."""
    if isinstance(found := wrapper_of(python), Function):
        return found
    function, module = Function(python), sys.modules.get(python.__module__)
    if lines and python.__globals__ is not getattr(module, "__dict__", None):
        sources.remember(function.code.co_filename, lines)  # for errors to show
        function.lines, function.is_edited = lines, False
    return function


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _interpret(annotation: object) -> Annotation:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return arguments[1] if isinstance(arguments[1], Category) else _interpret(arguments[0])
    if origin is tuple and ... not in arguments:
        return tuple(map(_interpret, arguments))
    try:
        return types.as_type(annotation)
    except TypeError:
        return None  # meant for a type checker: Callable, an ordinary class, a union


def _describe(annotation: Annotation) -> object:
    if isinstance(annotation, Category):
        return annotation.description
    if isinstance(annotation, tuple):
        return tuple(_describe(part) for part in cast("tuple[Annotation, ...]", annotation))
    return annotation and annotation.key
