"""A kernel's IR for one specialization, and all that is compiled from it. Every request goes through here."""

from __future__ import annotations

import contextlib
import logging
import pickle
import time
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from kerngrad.jit.binding import AccessAnalyses, BoundLaunch, classifier
from kerngrad.jit.interpreter import collector_paused, lazy_dataclass_methods
from kerngrad.jit.variants import CompiledVariant
from kerngrad.protocol.code import Assumptions, Target
from kerngrad.protocol.requests import (
    CodeOf,
    Derivation,
    Extracted,
    Promoted,
    Query,
    Remainder,
    SignatureOf,
    Variant,
)
from kerngrad.protocol.summaries import Aliasing, Interface, Positions
from kerngrad.runtime import background, cache, devices, profiling, terminal
from kerngrad.runtime.cpu import jit
from kerngrad.runtime.executable import Executable
from kerngrad.runtime.isolation import isolated
from kerngrad.runtime.memory import Device

if TYPE_CHECKING:
    from kerngrad.compiler.driver import Compiler, Module

T = TypeVar("T")
Info = TypeVar("Info")
Answers = dict[Query[Any], tuple[Any, float]]
"""The results of some queries, each with the seconds that it took."""

_log = logging.getLogger("kerngrad")


@contextlib.contextmanager
def reported(kernel: str, what: str) -> Iterator[None]:
    """Tell profiles and the terminal of a step of compiling."""
    with profiling.span(kernel, "compile", what), terminal.showing_compile(f"{kernel} ({what})"):
        yield


@contextlib.contextmanager
def compiling(kernel: str, what: str) -> Iterator[None]:
    """Take the compiler's lock, and set up the interpreter for it. Use it in an `isolated` function."""
    with reported(kernel, what), jit.lock, collector_paused(), lazy_dataclass_methods():
        yield


class Program(Generic[Info]):
    """A kernel's IR for one set of argument types and captured constants.

    The IR is kept on disk with what is compiled from it, so an adjoint can be compiled in a later
    process, and never depends on what the user's globals hold by then.

    Attributes:
        info: how to launch it: the frontend's `Bindings`, or what its `Derivation` promises.
        writes: the positions of the arrays that it may write.
        analyses, bound_launches, detached: what `launcher.py` has worked out for earlier launches.
        tasks, ahead: what `precompile.py` has given to compile servers, and the results that nothing has
            asked for yet.
    """

    runs_compiled_adjoints = True
    """Whether its adjoints are the compiler's code, and so worth compiling ahead."""

    def __init__(self, key: str, interface: Interface, text: str, info: Info) -> None:
        self.key = key
        self.interface = interface
        self.info = info
        self.writes: Positions = tuple(sorted(interface.writes))
        self.classify = classifier(len(interface.names))
        self.analyses: dict[Aliasing | None, AccessAnalyses] = {}
        self.bound_launches: dict[tuple[object, ...], BoundLaunch] = {}
        self.detached: dict[Positions, Program[None]] = {}
        self.tasks: dict[SignatureOf, background.Task[Answers]] = {}
        self.ahead: Answers = {}
        self.text = text
        self._compiler: Compiler | None = None
        self._results: dict[Query[Any], Any] = {}
        self._variants: dict[tuple[Device, Variant], CompiledVariant] = {}
        self._answered: set[Query[Any]] = set()
        self._derived: dict[Derivation[Any], Program[Any]] = {}

    @staticmethod
    def load(key: str) -> Program[Any] | None:
        """The program that `create` stored under a key, if the code cache still has it."""
        stored = cache.load(key)
        return None if stored is None else Program(key, *pickle.loads(stored))

    @staticmethod
    def parse(text: str) -> Program[None]:
        """A program of some IR, which has no key in the code cache and so serves only `get_ahead`."""
        from kerngrad.compiler.driver import Compiler

        compiler = Compiler(text)
        program = Program("", compiler.interface, text, None)
        program._compiler = compiler
        return program

    @staticmethod
    @isolated
    def create(key: str, name: str, module: Module, info: T) -> Program[T]:
        """Verify a kernel's IR, and store it in the code cache."""
        with compiling(name, "verification"):
            from kerngrad.compiler.driver import Compiler

            compiler = Compiler(module)
            parts = compiler.interface, compiler.text(), info
        cache.store(key, pickle.dumps(parts))
        program = Program(key, *parts)
        program._compiler = compiler
        return program

    def get(self, query: Query[T]) -> T:
        """The result of a query: from memory, else from the code cache, else from the compiler."""
        if query not in self._results:
            self._results[query] = self._get_from_disk(query)
        return cast(T, self._results[query])

    def executable(self, device: Device, variant: Variant) -> CompiledVariant:
        """A variant on a device. Its code is compiled when a launch first binds it."""
        if (found := self._variants.get((device, variant))) is None:
            target, program = device.target(), weakref.proxy(self)

            def load(hinted: Target, assumptions: Assumptions) -> Executable:
                with profiling.span(program.interface.name, "compile", "loading"):
                    return devices.load(program._get_from_disk(CodeOf(variant, hinted, assumptions)), device)

            signature = self._get_from_disk(SignatureOf(variant, target))
            made = CompiledVariant(variant, signature, target, load, lambda x: program.executable(device, x))
            found = self._variants.setdefault((device, variant), made)
        return found

    def derive(self, derivation: Derivation[T]) -> Program[T]:
        """The program of a kernel that the compiler makes from this one."""
        if (found := self._derived.get(derivation)) is None:
            key = self._key_of(derivation)
            found = self._derived[derivation] = Program.load(key) or self._derive(key, derivation)
        return found

    @property
    def has_missed(self) -> bool:
        """Whether this process has had to compile anything for the program."""
        return self._compiler is not None

    def has(self, query: Query[Any]) -> bool:
        """Whether a query has been answered, in this process or in one that filled the code cache."""
        return query in self._answered or query in self.ahead or cache.has(self._key_of(query))

    def get_ahead(self, query: Query[T]) -> T:
        """Have the compiler answer a query now, and keep the result until it is asked for."""
        result, _ = self.ahead[query] = self._timed(query)
        return result

    def await_task(self, query: SignatureOf) -> None:
        """Take the results of a variant's task, if a compile server has begun it."""
        if (task := self.tasks.pop(query, None)) is not None:
            with reported(self.interface.name, _label(query.variant)):
                self.ahead.update(task.result() or {})

    @isolated
    def get_uncached(self, query: Query[T]) -> T:
        """The result of a query, straight from the compiler. It is not kept."""
        with compiling(self.interface.name, _label(query)):
            return self._get_compiler().query(query)

    @isolated
    def _derive(self, key: str, derivation: Derivation[T]) -> Program[T]:
        with compiling(self.interface.name, _label(derivation)):
            module, info = self._get_compiler().derive(derivation)
        return Program.create(key, self.interface.name, module, info)

    @isolated
    def _get_from_disk(self, query: Query[T]) -> T:
        """The result of a query from the code cache, or else from the compiler, and then stored there."""
        key, name = self._key_of(query), self.interface.name
        self._answered.add(query)
        if (stored := cache.load(key)) is not None:
            _log.debug("%s (%s): found in the cache", name, _label(query))
            return cast(T, pickle.loads(stored))
        if isinstance(query, SignatureOf):
            self.await_task(query)
        result, seconds = self.ahead.pop(query, None) or self._timed(query)
        _log.info("%s (%s): compiled in %.3f s", name, _label(query), seconds)
        cache.store(key, pickle.dumps(result))
        return cast(T, result)

    def _timed(self, query: Query[T]) -> tuple[T, float]:
        start = time.perf_counter()
        return self.get_uncached(query), time.perf_counter() - start

    def _key_of(self, request: Query[Any] | Derivation[Any]) -> str:
        return cache.key(self.key, self.text, repr(request))

    def _get_compiler(self) -> Compiler:
        from kerngrad.compiler.driver import Compiler

        self._compiler = self._compiler or Compiler(self.text)
        return self._compiler


def _label(request: object) -> str:
    """What logs and profiles call a request, such as "adjoint" or "memory summary"."""
    request = request.variant if isinstance(request, CodeOf) else request
    if isinstance(request, Extracted):
        return f"reduction {request.plan.number} of the {_label(request.whole)}"
    if isinstance(request, Remainder | Promoted):
        return _label(request.whole)
    name = type(request).__name__.removesuffix("Of")
    return "".join(f" {letter.lower()}" if letter.isupper() else letter for letter in name).strip()
