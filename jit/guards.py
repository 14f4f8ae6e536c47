"""Guards: generated functions that test whether a launch suits a specialization, and usually make it too.

As straight-line Python they are several times as fast as the loops would be.
"""

from __future__ import annotations

import builtins
import re
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from kerngrad.arrays.array import Array, as_element, borrow
from kerngrad.jit.binding import classification, define
from kerngrad.jit.launch import KernelLaunch
from kerngrad.jit.variants import CallsByScalars
from kerngrad.language.captures import HELPERS, KEY_OF, Capture, Mode, argument_key
from kerngrad.language.function import Function
from kerngrad.runtime import determinism, profiling, recorders
from kerngrad.runtime.monitor import blocks

NAMES = {**HELPERS, "borrow": borrow, "as_element": as_element}
"""What the text of a capture may use."""
_RUNTIME = {
    "__name__": __name__,  # so that no error takes a guard for the user's code
    "CallsByScalars": CallsByScalars,
    "KernelLaunch": KernelLaunch,
    "blocks": blocks,
    "builtins": vars(builtins),
    "determinism": determinism,
    "latest": (),
    "profiling": profiling,
    "thread": recorders.thread,
}
_VALUE = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|(?<![\w.])v\[(\d+)\]""")
"""Finds each `v[n]`, and the strings in which that is mere text."""

Guard = Callable[..., None]
"""The body of `kernel[dim](*args)`. It first takes the kernel, `dim`, its rank, and another such body."""


def shortcut(count: int, written: Sequence[int]) -> list[str]:
    """The usual case of `launcher.launch`, for a guard that is given a `program` and its `bound_launches`.

    With no recorder on the stack and no write hook to tell, it makes no command, and calls the code itself.
    A long tape's `fast_path` comes first, and tests the launch against the `latest` bound launch and its key.
    """
    lines, key, not_plain = classification(count)
    hooked = "".join(f"buffer{n}.hooks or " for n in written)
    read = "".join(f"buffer{n}.has_readers or " for n in written)
    submit = "return submit(dim, views, scalars)"
    fast_path = "block.fast_path(program, latest, dim, views, scalars, determinism.enabled)"
    return [
        "block = thread.block",
        "if block is not None and block.fast_path and not (blocks.alert or profiling.running):",
        f"    if {fast_path}: return",
        *lines,
        f"bound = bound_launches.get(key := {key})",
        f"if bound is None or {not_plain} or {read}profiling.running: {submit}",
        f"if bound.may_race and bound.may_race.of(views, scalars): {submit}",
        "if bound.may_need_order and determinism.enabled and bound.needs_order(views, scalars):",
        f"    {submit}",
        "if block is None:",
        f"    if blocks.open or thread.base or {hooked}(call := bound.call) is None: {submit}",
        "    if type(call) is CallsByScalars: call = call.known.get(scalars, call)",
        "    call(views, scalars, None)",
        f"elif thread.no_grad or blocks.alert: {submit}",
        "else:",
        "    if block.fast_path and not (latest and latest[0] is bound):",
        "        latest = bound, *key",
        f"        if {fast_path}: return",
        "    block.handle(KernelLaunch(program, bound, views, scalars))",
        "return",
    ]


def guard(
    values: Sequence[Any],
    rank: int,
    captures: Sequence[Capture],
    try_lines: Sequence[str],
    final_lines: Sequence[str],
    **more_names: Any,
) -> Guard:
    """A function that evaluates the captures, and calls `miss` unless all keys are those of `values`.

    If they are, it goes on with `try_lines`, which may fail as a capture may, and `final_lines`.
    `values` are those of one launch, and of its captures. The function keeps none of the user's alive.
    A capture that raises is left to the frontend, which evaluates it again and explains what is wrong.

        def function(given, /, *args, **kwargs):
            kernel, dim, rank, miss = given
            while rank == 1 and not kwargs:
                try:
                    v0 = kernel._function
                    [v1] = args
                    if not (type(v1) is type1 and v1.dispatch_key is expected1 or ...): break
                    v2 = v0.python.__closure__[0].cell_contents
                    if not (type(v2) is type2 or capture_key(v2) == key2): break
                    views, scalars = v1.views, pack(v2)
                except Exception: break
                return submit(dim, views, scalars)
            miss(given, *args, **kwargs)
    """
    names = {**NAMES, **_RUNTIME, **more_names, **{f"{mode}_key": f for mode, f in KEY_OF.items()}}
    passed, pinned = len(values) - len(captures), set[int]()
    body = ["v0 = kernel._function", f"[{', '.join(f'v[{n}]' for n in range(1, passed))}] = args"]
    for n, value in enumerate(values):
        capture = captures[n - passed] if n >= passed else Capture("", "argument", argument_key(value))
        quick, names[f"expected{n}"] = _quick_test(value, capture.mode, n)
        names[f"type{n}"], names[f"key{n}"] = type(value) if quick else None, capture.key
        if value is range or (type(value) in (int, bool) and capture.mode != "argument"):
            pinned.add(n)
        if (
            quick
            and names[f"expected{n}"] is value
            and capture.text.startswith("static(")
            and _uses(capture) <= pinned
        ):
            body.append(f"v[{n}] = expected{n}")  # such as `range(3)`, which cannot have changed
            continue
        body += [f"v[{n}] = {_inlined(capture.text, values)}"] if capture.text else []
        body.append(f"if not ({quick or False} or {capture.mode}_key(v[{n}]) == key{n}): break")
    body = [f"    {_VALUE.sub(lambda m: f'v{m[1]}' if m[1] else m[0], line)}" for line in (*body, *try_lines)]
    once = [f"    {line}" for line in ("try:", *body, "except Exception: break", *final_lines)]
    head = ["def function(given, /, *args, **kwargs):", "global latest", "kernel, dim, rank, miss = given"]
    return define(
        [*head, f"while rank == {rank} and not kwargs:", *once, "miss(given, *args, **kwargs)"], names
    )


def _uses(capture: Capture) -> set[int]:
    return {int(number) for number in _VALUE.findall(capture.text) if number}


def _inlined(text: str, values: Sequence[Any]) -> str:
    """Most captures read a global, which needs no call. If it is deleted, the guard fails as it should."""
    if not (parts := re.fullmatch(r"lookup\(v\[(\d+)\], ('\w+')\)", text)):
        return text
    scope, name = f"v[{parts[1]}].python.__globals__", parts[2]
    if name[1:-1] in values[int(parts[1])].python.__globals__:
        return f"{scope}[{name}]"
    return f"({scope} if {name} in {scope} else builtins)[{name}]"


def _quick_test(value: Any, mode: Mode, n: int) -> tuple[str, Any]:
    """A cheap test that passes only if `v[n]` has the key of `value`, or none, and its `expected`."""
    kind, x, same_kind = type(value), f"v[{n}]", f"type(v[{n}]) is type{n}"
    if issubclass(kind, Array):
        return f"{same_kind} and {x}.dispatch_key is expected{n}", value.dispatch_key
    if kind is Function:
        return f"{same_kind} and {x}.dispatch_key == expected{n}", value.dispatch_key
    if kind is ModuleType or value is range:
        return f"{x} is expected{n}", value
    if kind in (int, bool) and mode != "argument":
        return f"{same_kind} and {x} == expected{n}", value
    if kind is tuple and mode == "static" and set(map(type, value)) == {int}:
        return f"{same_kind} and set(map(type, {x})) == {{int}} and {x} == expected{n}", value
    if kind in (int, bool, float, type(None)) and mode != "static":
        return same_kind, None
    return "", None
