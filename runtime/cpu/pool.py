"""The thread pool that spreads a launch over the cores.

The pool itself is native code. Its source is the C in `native/`, where `pool.h` has a map, and what is loaded
here is the LLVM IR that `make native` generates from that.

A job is a native function `i32 (ptr arguments, ptr context, i64 worker, i64 workers)`. Each worker that joins
calls it once, in the default floating-point environment, and a nonzero result means failure. Through its
`WorkerContext` it takes chunks of the work, calls Python, and makes buffered additions: see `native/job.h`.
What Python raises meanwhile, be it from a signal handler, tells all workers to stop, and comes out of `run`.
"""

import contextlib
import ctypes
import functools
import math
import operator
import os
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from kerngrad.language.types import ScalarType
from kerngrad.runtime import stacks
from kerngrad.runtime.cpu import jit
from kerngrad.runtime.cpu.slots import offset_of
from kerngrad.runtime.isolation import isolated
from kerngrad.runtime.memory import Buffer, View

MAX_THREADS = 1024
"""`native/pool.h` has the same number."""

_BYTES_PER_WORKER = 1 << 18
"""The bytes for which one more thread joins in a copy."""


class _Native(NamedTuple):
    """The entry points of the native pool, once it is loaded."""

    submit: Callable[[bytes], int]
    repeat: Callable[[bytes, int, int], int]
    drain: Callable[[list[Any], object], int]
    launcher: Callable[[bytes, object], Callable[..., int]]
    collect: Callable[[int], None]
    move: int
    limit: ctypes.c_int64
    """The pool's copy of `num_threads()`. Setting it to 0 makes the pool ask again."""


_native: _Native | None = None
_job = struct.Struct("=8xQqq").pack
_chosen_threads: int | None = None
_pack_move_arguments = struct.Struct("=QQq").pack
_pack_merge_arguments = struct.Struct("=QqQqq").pack


def run(function: int, arguments: bytes, workers: int) -> int:
    """Run a job on up to `workers` threads, with the GIL released.

    The caller is worker 0. Others join only while it is still working, and are numbered densely
    from 1. While another Python thread has the pool, the caller works alone. `arguments` reaches the
    job 8-byte aligned. Returns the number of workers that took part, negated if any of them failed.
    """
    return (_native or _load()).submit(_job(function, workers, 0) + arguments)


def repeat(jobs: bytes, times: int, done: int) -> None:
    """Run some jobs from `collecting` in order, so many times, and stop at the first that fails.

    `done` is the address of a word, which is left with the number of jobs that succeeded the last time.
    """
    (_native or _load()).repeat(jobs, times, done)


def drain(queue: list[Any], sink: object) -> None:
    """Carry out some commands as one list of jobs, and remove each that succeeds from the queue.

    A `Buffer` stands for its clearing, and a tuple of a `Call`, views, scalars and more for that call.
    """
    (_native or _load()).drain(queue, sink)


@contextlib.contextmanager
def collecting(collector: Callable[[bytes], None]) -> Iterator[None]:
    """Give this thread's jobs to a function instead of running them. Each counts as using all its workers."""
    collect = (_native or _load()).collect
    try:
        collect(id(collector))
        yield
    finally:
        collect(0)


def submit_move(target: int, source: int | None, nbytes: int) -> None:
    """`move`, as a job however small it is."""
    workers = min(max(nbytes // _BYTES_PER_WORKER, 1), num_threads())
    run((_native or _load()).move, _pack_move_arguments(target, source or 0, nbytes), workers)


def move(target: int, source: int | None, nbytes: int) -> None:
    """Copy bytes that do not overlap, or write zeros if there is no source."""
    # Arrays alone are no reason to load LLVM.
    if nbytes >= 2 * _BYTES_PER_WORKER and _native and num_threads() > 1:
        submit_move(target, source, nbytes)
    elif source is None:
        ctypes.memset(target, 0, nbytes)
    else:
        ctypes.memmove(target, source, nbytes)


def merge(
    target: int, scalar: ScalarType, count: int, scratch: int, stride: int, copies: int, workers: int
) -> None:
    """Add the workers' private f64 sums to `count` consecutive floats at `target`, and zero those sums.

    Element `k` of copy `c` is at `scratch + c * stride + 8 * k`. An element whose sum is zero is not written.
    """
    if copies > 0:
        arguments = _pack_merge_arguments(target, count, scratch, stride, copies)
        run(job_function(f"merge_f{scalar.bits}", "merge_copies"), arguments, workers)


def num_threads() -> int:
    """How many threads a launch may use, the caller's included."""
    return _chosen_threads or _default_threads()


def set_num_threads(count: int | None) -> None:
    """Set how many threads a launch may use. None restores the default."""
    global _chosen_threads
    if count is not None:
        count = operator.index(count)
        if not 1 <= count <= MAX_THREADS:
            raise ValueError(f"the number of threads must be from 1 to {MAX_THREADS}, not {count}")
    _chosen_threads = count
    if _native:
        _native.limit.value = 0


@functools.cache
def _default_threads() -> int:
    """KERNGRAD_NUM_THREADS, or else as many cores as this process may keep busy."""
    if setting := os.environ.get("KERNGRAD_NUM_THREADS", "").strip():
        if not (setting.isdecimal() and 1 <= int(setting) <= MAX_THREADS):
            raise ValueError(f"KERNGRAD_NUM_THREADS must be from 1 to {MAX_THREADS}, not {setting!r}")
        return int(setting)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_THREADS, *cgroup_quotas("/sys/fs/cgroup", _read("/proc/self/cgroup")))


def cgroup_quotas(root: str, membership: str) -> Iterator[int]:
    """The CPU quotas, in cores and rounded up, of a process's control groups and of their ancestors.

    `membership` is the text of `/proc/self/cgroup`, and `root` is where the groups are mounted.
    """
    for line in membership.splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:  # version 2
            mount, files = root, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = os.path.join(root, "cpu"), ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        names = [name for name in group.split("/") if name]
        for depth in range(len(names) + 1):
            words = " ".join(_read(os.path.join(mount, *names[:depth], file)) for file in files).split()
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
                yield math.ceil(int(words[0]) / int(words[1]))


def _read(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _ir(name: str) -> str:
    with open(os.path.join(os.path.dirname(__file__), f"{name}.ll"), encoding="utf-8") as file:
        return file.read()


def launcher(function: int, workers: int, header: bytes, owner: object, stack: int = 0) -> Callable[..., int]:
    """A native `Call` that does as `run`, on the header, the views' descriptors and the scalars.

    It uses no more than `num_threads()`, and keeps `owner` alive. If the calling thread has less than
    `stack` bytes of its stack left, a new thread works in its place.
    """
    return (_native or _load()).launcher(_job(function, workers, stack) + header, owner)


def modules(triple: str) -> list[str]:
    """The LLVM modules that link to the pool, for a kind of processor."""
    return [_ir("pool"), _ir("fenv_x86_64" if triple.startswith("x86_64") else "fenv_aarch64")]


def usual_code() -> list[list[str]]:
    """The LLVM modules of each library that most programs load."""
    return [modules(jit.host().triple), [_ir("merge_f32")]]


@isolated
def _load() -> _Native:
    global _native
    with jit.lock:
        if _native is None:
            names = "reset", "start", "method", "launcher", "collect", "move", "limit"
            library = jit.load_for_good(modules(jit.host().triple), *(f"pool_{name}" for name in names))
            at, python = {name: library.address(f"pool_{name}") for name in names}, ctypes.py_object
            reset = ctypes.CFUNCTYPE(None, ctypes.c_uint64)(at["reset"])
            reset(threading.main_thread().ident)
            os.register_at_fork(after_in_child=lambda: reset(threading.get_ident()))
            slots = (View, "descriptor"), (Buffer, "address"), (Buffer, "nbytes")
            offsets = struct.pack("=4q", tuple.__basicsize__, *[offset_of(*each) for each in slots])
            start = ctypes.PYFUNCTYPE(None, python, python, python, ctypes.c_char_p)(at["start"])
            start(num_threads, _stack_floor, View, offsets)
            method = ctypes.PYFUNCTYPE(python, ctypes.c_int64)(at["method"])
            _native = _Native(
                method(0),
                method(1),
                method(2),
                ctypes.PYFUNCTYPE(python, python, python)(at["launcher"]),
                ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(at["collect"]),
                at["move"],
                ctypes.c_int64.from_address(at["limit"]),
            )
    return _native


def _stack_floor() -> int:
    return stacks.bounds()[0]


@functools.cache
@isolated
def job_function(module: str, name: str) -> int:
    """The address of a job's function in one of the modules beside the pool, which is loaded on first use."""
    return jit.load_for_good([_ir(module)], name).address(name)


# A child is often given cores of its own.
os.register_at_fork(after_in_child=_default_threads.cache_clear)
