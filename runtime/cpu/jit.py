"""The host as an LLVM target, and the loading of object code into this process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from kerngrad.runtime import cache
from kerngrad.runtime.isolation import isolated

if TYPE_CHECKING:
    from llvmlite.binding import LLJIT, ModuleRef, ResourceTracker, TargetMachine

lock = threading.RLock()
"""Hold this while calling LLVM. A fork waits for it, or the child would inherit LLVM's own lock, held."""

generating = threading.RLock()
"""Hold this while generating code, which has flags for the whole process. Never take `lock` after it."""

for _lock in generating, lock:  # A fork calls the last first.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

_library_numbers = itertools.count()
_LIBRARIES_PER_ENGINE = 32
_dropped: list[ResourceTracker] = []
"""Code that the next `load` unloads. That calls LLVM, and the garbage collector must not wait for `lock`."""
_ahead: dict[str, bytes] = {}
"""The results of `compile_ahead`, by their keys in the code cache."""


class HostCpu(NamedTuple):
    """A CPU as LLVM names it. `features` reads like "+avx2,-avx512f"."""

    triple: str
    cpu: str
    features: str


class Library:
    """Loaded object code. Its functions may be called only while this object is alive."""

    def __init__(self, tracker: ResourceTracker) -> None:
        self._tracker = tracker
        weakref.finalize(self, _dropped.append, tracker).atexit = False

    def address(self, symbol: str) -> int:
        """The address of one of the symbols that were named when the library was loaded."""
        return int(self._tracker[symbol])


@functools.cache
@isolated
def host() -> HostCpu:
    """The CPU that this process runs on."""
    with lock:
        llvm = _llvm()
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # On some systems LLVM cannot ask, and the CPU's name implies its features.
            features = ""
        return HostCpu(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@functools.cache
def machine(host: HostCpu, fast_isel: bool = False) -> TargetMachine:
    """The code generator for a CPU, or a second one for FastISel. What they emit is fit for `load`."""
    with lock:
        target = _llvm().Target.from_triple(host.triple)
        return target.create_target_machine(
            cpu=host.cpu, features=host.features, opt=2, reloc="pic", codemodel="small"
        )


def load(code: bytes | Sequence[bytes], *symbols: str) -> Library:
    """Link one or several object files into the process. It may call libc, libm and pthreads."""
    with lock:
        _dropped.clear()
        builder = _llvm().JITLibraryBuilder().add_current_process()
        for image in [code] if isinstance(code, bytes) else code:
            builder.add_object_img(image)
        for symbol in symbols:
            builder.export_symbol(symbol)
        # ORC never lets a library's name be used again.
        number = next(_library_numbers)
        return Library(builder.link(_engine(number // _LIBRARIES_PER_ENGINE), f"kerngrad{number}"))


def link(modules: Sequence[str], triple: str) -> ModuleRef:
    """Parse modules of LLVM IR that name no target, and link them into one for `triple`. Hold a lock."""
    linked, *others = map(_llvm().parse_assembly, modules)
    for module in others:
        linked.link_in(module)
    linked.triple = triple
    linked.verify()
    return linked


def load_ir(modules: Sequence[str], *symbols: str) -> Library:
    """Link and load modules of LLVM IR, through the code cache. No optimization passes run."""
    key = _key_of(modules)
    if (code := cache.load(key)) is None:
        generator = machine(host())
        with generating:
            code = _ahead.pop(key, None) or _compile_ir(modules, host().triple, generator)
        cache.store(key, code)
    return load(code, *symbols)


def compile_ahead(libraries: Sequence[Sequence[str]]) -> None:
    """Start on what `load_ir` will need and the code cache lacks, in a thread. LLVM does not hold the GIL."""
    missing = {key: modules for modules in libraries if not cache.has(key := _key_of(modules))}
    triple, generator = host().triple, machine(host())

    @isolated
    def compile_missing() -> None:
        for key, modules in missing.items():
            with generating:
                if not cache.has(key):
                    _ahead[key] = _compile_ir(modules, triple, generator)

    if missing:
        with contextlib.suppress(RuntimeError):  # No more threads can be started.
            threading.Thread(target=compile_missing, name="kerngrad native code").start()


def _key_of(modules: Sequence[str]) -> str:
    return cache.key("llvm", *modules, *host())


def _compile_ir(modules: Sequence[str], triple: str, generator: TargetMachine) -> bytes:
    with link(modules, triple) as module:
        module.data_layout = str(generator.target_data)
        return bytes(generator.emit_object(module))


def load_for_good(modules: Sequence[str], *symbols: str) -> Library:
    """`load_ir`, and leak the library: threads may be running in it until the very end of the process."""
    library = load_ir(modules, *symbols)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    return library


@functools.cache
def _llvm() -> ModuleType:
    """llvmlite's binding, imported on first use since that takes a tenth of a second."""
    import llvmlite.binding

    llvm: ModuleType = llvmlite.binding
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


@functools.lru_cache(maxsize=1)
def _engine(generation: int) -> LLJIT:
    """The JIT engine for one generation of libraries. It ends with the last of them.

    An engine keeps 9 kB of each library for good, which is why it is replaced now and then.
    """
    # JITLink maps an object in one piece. The older linker may part code from its constants, and abort.
    return _llvm().create_lljit_compiler(machine(host()), use_jit_link=True)
