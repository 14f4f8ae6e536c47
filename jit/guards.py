"""What each launch checks, as straight-line Python. That is several times as fast as the loops would be."""

from __future__ import annotations

import builtins
import functools
import re
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from kerngrad.arrays.array import Array, borrow
from kerngrad.jit.launch import Launch
from kerngrad.language.captures import HELPERS, KEY_OF, Capture, Mode, argument_key
from kerngrad.language.function import Function
from kerngrad.runtime import profiling, recorders
from kerngrad.runtime.memory import View
from kerngrad.runtime.monitor import blocks

NAMES = {**HELPERS, "borrow": borrow}
"""What the text of a capture may use."""
_RUNTIME = {
    "Launch": Launch,
    "blocks": blocks,
    "builtins": vars(builtins),
    "profiling": profiling,
    "thread": recorders.thread,
}
_VALUE = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|(?<![\w.])v\[(\d+)\]""")
"""Finds each `v[n]`, and the strings in which that is mere text."""
_FEW = 4
"""Up to so many buffers, comparing each pair is quicker than making a set."""

Guard = Callable[[Function, tuple[Any, ...], Any], Any]


def _define(lines: Sequence[str], names: dict[str, Any]) -> Callable[..., Any]:
    exec("\n    ".join(lines), names)
    function: Callable[..., Any] = names.pop("function")
    return function


@functools.lru_cache(maxsize=256)
def inspector(count: int) -> Callable[[tuple[int, ...], Sequence[View]], tuple[tuple[object, ...], bool]]:
    """A function of a `dim` and so many views. It gives a key for their kind, and whether they are plain.

    Plain views are on different buffers, none of which is foreign or suspended, or has a leftover.
    """
    lines, key, special = _inspection(count)
    return _define(["def function(dim, views):", *lines, f"return {key}, not ({special})"], {})


def _inspection(count: int) -> tuple[list[str], str, str]:
    each = range(count)
    lines = [f"[{', '.join(f'w{n}' for n in each)}] = views", *(f"b{n} = w{n}.buffer" for n in each)]
    key = "".join(f"b{n}.device, w{n}.geometry, " for n in each)
    special = [f"b{n}.foreign or b{n}.suspended or b{n}.leftover" for n in each]
    if count <= _FEW:
        special += [f"b{m} is b{n}" for n in each for m in range(n)]
    else:
        special.append(f"len({{{', '.join(f'b{n}' for n in each)}}}) < {count}")
    return lines, f"(dim, {key})", " or ".join(special) or "False"


def shortcut(count: int, written: Sequence[int]) -> list[str]:
    """The usual case of `Program.launch`, for a guard that has its `program` and that one's `settings`."""
    lines, key, special = _inspection(count)
    needed = "".join(f"b{n}.tapes or " for n in written)
    return [
        *lines,
        f"setting = settings.get({key})",
        f"if setting is None or {special} or profiling.running: return views, scalars",
        "if setting.race and setting.race.of(views, scalars): return views, scalars",
        "if (recorder := thread.recorder) is None:",
        f"    if blocks.open or {needed}'primal' not in setting.calls: return views, scalars",
        "    setting.calls['primal'](views, scalars, None)",
        "elif thread.no_grad or blocks.alert: return views, scalars",
        "else: recorder.launch(Launch(program, setting, views, scalars))",
        "return ()",
    ]


def guard(
    values: Sequence[Any],
    captures: Sequence[Capture],
    checked: Sequence[str],
    then: Sequence[str],
    **given: Any,
) -> Guard:
    """A function that evaluates the captures, and gives None unless all keys are those of `values`.

    If they are, it goes on with the lines `checked`, which may fail as a capture may, and `then`.
    `values` are those of one launch, and of its captures. The function keeps none of the user's alive.
    A capture that raises is left to the frontend, which evaluates it again and explains what is wrong.

        def function(v0, args, dim):
            try:
                [v1] = args
                if not (type(v1) is kind1 and v1.dispatch_key is mark1 or argument_key(v1) == key1): return
                v2 = v0.python.__closure__[0].cell_contents
                if not (type(v2) is kind2 or capture_key(v2) == key2): return
                views, scalars = v1.views, pack(v2)
            except Exception: return
            return views, scalars
    """
    names = {**NAMES, **_RUNTIME, **given, **{f"{mode}_key": f for mode, f in KEY_OF.items()}}
    passed, pinned = len(values) - len(captures), set[int]()
    body = [f"[{', '.join(f'v[{n}]' for n in range(1, passed))}] = args"]
    for n, value in enumerate(values):
        capture = captures[n - passed] if n >= passed else Capture("", "argument", argument_key(value))
        quick, names[f"mark{n}"] = _quick_test(value, capture.mode, n)
        names[f"kind{n}"], names[f"key{n}"] = type(value) if quick else None, capture.key
        if value is range or (type(value) in (int, bool) and capture.mode != "argument"):
            pinned.add(n)
        if (
            quick
            and names[f"mark{n}"] is value
            and capture.text.startswith("static(")
            and _uses(capture) <= pinned
        ):
            body.append(f"v[{n}] = mark{n}")  # such as `range(3)`, which cannot have changed
            continue
        body += [f"v[{n}] = {_inlined(capture.text, values)}"] if capture.text else []
        body.append(f"if not ({quick or False} or {capture.mode}_key(v[{n}]) == key{n}): return")
    body = [f"    {_VALUE.sub(lambda m: f'v{m[1]}' if m[1] else m[0], line)}" for line in (*body, *checked)]
    return _define(["def function(v0, args, dim):", "try:", *body, "except Exception: return", *then], names)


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
    """A cheap test that passes only if `v[n]` has the key of `value`, or none, and its `mark`."""
    kind, x, same_kind = type(value), f"v[{n}]", f"type(v[{n}]) is kind{n}"
    if issubclass(kind, Array):
        return f"{same_kind} and {x}.dispatch_key is mark{n}", value.dispatch_key
    if kind is Function:
        return f"{same_kind} and {x}.dispatch_key == mark{n}", value.dispatch_key
    if kind is ModuleType or value is range:
        return f"{x} is mark{n}", value
    if kind in (int, bool) and mode != "argument":
        return f"{same_kind} and {x} == mark{n}", value
    if kind is tuple and mode == "static" and set(map(type, value)) == {int}:
        return f"{same_kind} and set(map(type, {x})) == {{int}} and {x} == mark{n}", value
    if kind in (int, bool, float, type(None)) and mode != "static":
        return same_kind, None
    return "", None
