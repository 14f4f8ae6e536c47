"""Compiles variants before a launch needs them, on other cores (`runtime/background.py`).

Code depends on what a launch proves, so each variant comes with an example of a launch. The results wait in
the program until it asks for them in the usual way. A wrong guess therefore changes nothing but the time.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kerngrad.jit import workspace
from kerngrad.jit.analysis.assumptions import WORTH_A_VERSION
from kerngrad.jit.launch import KernelLaunch
from kerngrad.jit.program import Answers, Program, compiling
from kerngrad.jit.variants import first_versions
from kerngrad.language.errors import Error
from kerngrad.protocol.requests import CodeOf, Extracted, Remainder, SignatureOf, Variant
from kerngrad.runtime import background, determinism, devices, recorders
from kerngrad.runtime.cpu import jit, pool
from kerngrad.runtime.cpu.device import CPU

_SECONDS_PER_VARIANT, _SECONDS_PER_OP = 0.03, 0.0005

native_code: list[Callable[[], Sequence[Sequence[str]]]] = [pool.usual_code]
"""Functions that give the LLVM modules of each library which the first launches are likely to load."""


class _Example(NamedTuple):
    """All that decides which version of a variant a launch takes, as plain data."""

    dim: tuple[int, ...]
    arrays: Sequence[tuple[str, tuple[int, ...], tuple[int, ...]]]
    """The scalar type, the shape and the strides of each array."""
    scalars: bytes
    threads: int
    deterministic: bool

    @staticmethod
    def of(launch: KernelLaunch) -> _Example:
        arrays = [(view.buffer.scalar.name, view.shape, view.strides) for view in launch.views]
        return _Example(launch.dim, arrays, launch.scalars, pool.num_threads(), determinism.enabled)


@functools.cache
def start_native_code() -> None:
    """Have the runtime's own native code compiled, if the cache lacks it, while the compiler is imported."""
    if background.capacity(pool.num_threads()) and devices.get_device() is CPU:
        jit.compile_ahead([modules for libraries in native_code for modules in libraries()])


def expect_guess(program: Program[Any]) -> None:
    """Have a server import the compiler now, if a new program is large and a tape may record it."""
    is_large = (seconds := _seconds(program)) >= background.WORTH_A_SERVER
    if is_large and recorders.thread.block and (limit := background.capacity(pool.num_threads())):
        background.Task(seconds, _import, _import).submit(limit)


def guess(launch: KernelLaunch, variant: Variant, supersedes: Callable[[Variant], bool]) -> None:
    """Start on a variant that a launch is likely to need, and drop the earlier guesses that it supersedes."""
    program = launch.program
    if program.has_missed and (limit := background.capacity(pool.num_threads())):
        query = SignatureOf(variant, launch.device.target())
        if query not in program.tasks and not program.has(query):
            background.cancel([task for old, task in list(program.tasks.items()) if supersedes(old.variant)])
            if _may_be_distributed(launch):  # Its parts will be shared out, once they are known.
                background.Task(background.WORTH_A_SERVER, _import, _import).submit(limit)
            else:
                _submit(launch, query, limit)


def compile_all(needs: Sequence[tuple[KernelLaunch, Variant]]) -> None:
    """Compile the variants that some launches are about to run, on all cores, and drop all other guesses."""
    queries = [(launch, SignatureOf(variant, launch.device.target())) for launch, variant in needs]
    missing = [(launch, query) for launch, query in queries if not launch.program.has(query)]
    if not missing or not (limit := background.capacity(pool.num_threads())):
        return
    wanted = [launch.program.tasks.get(query) for launch, query in missing]
    background.cancel([task for task in background.pending() if task not in wanted])
    missing.sort(key=lambda each: _seconds(each[0].program), reverse=True)
    tasks, is_free = [], True
    for launch, query in missing:
        task = launch.program.tasks.get(query)
        # A guess that has not begun is made again, since this launch is a better example.
        if task is None or task.withdraw() or task.is_cancelled:
            # This thread can start at once, so it keeps the longest for itself.
            task, is_free = None if is_free else _submit(launch, query, limit), False
        tasks.append(task)
    try:
        for (launch, query), task in zip(missing, tasks, strict=True):
            if task is None or task.withdraw():
                launch.program.tasks.pop(query, None)
                with contextlib.suppress(Error):  # It is raised again, in its turn.
                    _compile(launch.program, query, _Example.of(launch), limit)
        for launch, query in missing:
            launch.program.await_task(query)
    except BaseException:
        background.cancel([task for task in tasks if task])
        raise


def _may_be_distributed(launch: KernelLaunch) -> bool:
    is_large = len(launch.dim) > 1 and math.prod(launch.dim) >= WORTH_A_VERSION
    return is_large and launch.device is CPU and "kernel.loop" in launch.program.text


def _seconds(program: Program[Any]) -> float:
    return _SECONDS_PER_VARIANT + _SECONDS_PER_OP * program.text.count("\n")


def _submit(launch: KernelLaunch, query: SignatureOf, limit: int) -> background.Task[Answers]:
    program = launch.program
    arguments = program.text, query, _Example.of(launch)
    task = program.tasks[query] = background.Task(_seconds(program), _import, _compile_in_server, *arguments)
    task.submit(limit)
    return task


def _compile(program: Program[Any], query: SignatureOf, example: _Example, limit: int = 0) -> None:
    """Compile a variant's signature, and its code for the example. `limit` servers may share its parts."""
    signature = program.get_ahead(query)
    views = [workspace.placeholder(*each) for each in example.arrays]
    views += workspace.placeholders(views, signature.extras)
    launch, tasks = (example.dim, views, example.scalars), dict[CodeOf, background.Task[Answers]]()
    try:
        for code in first_versions(program.get_ahead, signature, query, launch, example.deterministic):
            if limit and isinstance(code.variant, Remainder | Extracted):
                tasks[code] = background.Task(_seconds(program), _import, _code_in_server, program.text, code)
                tasks[code].submit(limit)
            else:
                program.get_ahead(code)
        for code, task in reversed(tasks.items()):
            if task.withdraw():
                program.get_ahead(code)
        for task in tasks.values():
            program.ahead.update(task.result() or {})
    finally:
        background.cancel(tasks.values())


# The server's side


def _import() -> None:
    with compiling("", "import"):
        from kerngrad.compiler.driver import import_passes

        import_passes()


_parse = functools.lru_cache(maxsize=8)(Program.parse)


def _code_in_server(text: str, query: CodeOf) -> Answers:
    program = _parse(text)
    program.ahead = {}
    program.get_ahead(query)
    return program.ahead


def _compile_in_server(text: str, query: SignatureOf, example: _Example) -> Answers:
    pool.set_num_threads(example.threads)
    program = _parse(text)
    program.ahead = {}
    _compile(program, query, example)
    return program.ahead
