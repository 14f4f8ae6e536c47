"""The host as an LLVM target, and the loading of object code into this process."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import os
import threading
import weakref
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from kerngrad.runtime import background, cache
from kerngrad.runtime.isolation import isolated

if TYPE_CHECKING:
    from llvmlite.binding import LLJIT, ModuleRef, ResourceTracker, TargetMachine

lock = threading.RLock()
"""Hold this while calling LLVM. A fork waits for it, or the child would inherit LLVM's own lock, held."""

os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

_library_numbers = itertools.count()
_LIBRARIES_PER_ENGINE = 32
_dropped: list[ResourceTracker] = []
"""Code that the next `load` unloads. That calls LLVM, and the garbage collector must not wait for `lock`."""
_ahead: dict[str, background.Task[bytes]] = {}
"""The tasks of `compile_ahead`, by their keys in the code cache."""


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
    """Parse modules of LLVM IR that name no target, and link them into one for `triple`. Hold `lock`."""
    linked, *others = map(_llvm().parse_assembly, modules)
    for module in others:
        linked.link_in(module)
    linked.triple = triple
    linked.verify()
    return linked


def load_ir(modules: Sequence[str], *symbols: str) -> Library:
    """Link and load modules of LLVM IR, through the code cache. No optimization passes run."""
    key = _key_of(modules)
    code = cache.load(key)
    if code is None:
        task = _ahead.pop(key, None)
        code = (task and task.result()) or _compile_ir(modules)
        cache.store(key, code)
    return load(code, *symbols)


def compile_ahead(modules: Sequence[str], servers: int) -> None:
    """Start on what `load_ir` will need, in one of so many compile servers, unless the code cache has it."""
    if not cache.has(key := _key_of(modules)):
        task = _ahead[key] = background.Task(math.inf, host, _compile_ir, modules)
        task.submit(servers)


def _key_of(modules: Sequence[str]) -> str:
    return cache.key("llvm", *modules, *host())


def _compile_ir(modules: Sequence[str]) -> bytes:
    with lock:
        module = link(modules, host().triple)
        module.data_layout = str(machine(host()).target_data)
        return bytes(machine(host()).emit_object(module))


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
