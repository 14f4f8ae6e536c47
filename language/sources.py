"""Finds the text of a function: in a file, in a notebook's cell, or in the history of the prompt.

Python keeps a function's code but not its text, and a file may be edited while the program runs. So each
version of a file that has been used is kept, and it is used only for the functions whose code it compiles to.
"""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
import tokenize
import weakref
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from kerngrad.language.bytecode import CompiledFile


class Found(NamedTuple):
    """The source of a function."""

    code: CodeType
    """The function's code, under a file name that errors can show."""
    lines: list[str]
    """All the lines of the function's file. Empty if they cannot be found."""
    is_edited: bool
    """Whether `lines` is empty because the file no longer holds the function as Python loaded it."""


class _Version(NamedTuple):
    """One version of the text of a file."""

    text: CompiledFile
    spec: object
    """The `__spec__` of the module that last used this version. Each import or reload has its own."""


_versions: dict[str, list[_Version]] = {}
"""The known versions of each file, most recently used first."""
_found: dict[int, list[str]] = {}
"""The lines found for each live code object. The key is its id, since equal code may be in other files."""


def find(function: FunctionType) -> Found:
    """The text that a function was compiled from."""
    code = function.__code__
    if code.co_filename == "<timed exec>" and (shell := _ipython()):
        # IPython does not keep a cell under %%time, but it is the one that is running.
        cell = shell.history_manager.input_hist_raw[-1].lstrip().partition("\n")[2]
        name = shell.compile.cache(shell.transform_cell(cell), shell.execution_count - 1)
        code = code.replace(co_filename=name)
    if id(code) in _found:
        return Found(code, _found[id(code)], False)
    found = _search(code, function.__globals__)
    if found.lines:
        _found[id(code)] = found.lines
        weakref.finalize(code, _found.pop, id(code), None).atexit = False
    return found


def _search(code: CodeType, scope: dict[str, Any]) -> Found:
    filename, spec, loader = code.co_filename, scope.get("__spec__"), scope.get("__loader__")
    # Only Python's own loader is known to compile a file as it stands. pytest's rewrites each `assert`.
    exact = type(loader) is SourceFileLoader or (loader is None and os.path.isfile(filename))

    # The text of kerngrad's own functions is trusted, since comparing it would slow each import.
    is_ours = str(scope.get("__name__")).startswith("kerngrad.")

    def suits(text: CompiledFile) -> bool:
        return is_ours or text.has(code) or (not exact and text.resembles(code))

    def chosen(text: CompiledFile) -> Found:
        _keep(filename, text, spec)
        return Found(code, text.lines, False)

    if lines := _registered(filename):
        return chosen(CompiledFile(lines))
    known = _versions.get(filename, [])
    for version in known:
        if version.spec is spec and suits(version.text):
            return chosen(version.text)
    if (present := _read(filename)) and suits(text := CompiledFile(present)):
        return chosen(text)
    for version in known:  # The function is from before a reload.
        if suits(version.text):
            return chosen(version.text)
    if present is not None:
        return Found(code, [], True)
    # A loader may have the text. Since 3.13.3, Python files what is typed at its prompt by the code.
    linecache.checkcache(filename)
    lines = linecache.getlines(filename, scope)
    return Found(code, lines or getattr(linecache, "_getlines_from_code", lambda _: [])(code), False)


def _registered(filename: str) -> list[str]:
    """The lines that a notebook or the like has put in `linecache`, which have no modification time."""
    entry: Any = linecache.cache.get(filename, ())
    return entry[2] if len(entry) == 4 and entry[1] is None else []


def _read(filename: str) -> list[str] | None:
    """What a file holds now, or None if there is no such file."""
    try:
        with contextlib.suppress(SyntaxError, UnicodeError), tokenize.open(filename) as file:
            return [line if line.endswith("\n") else line + "\n" for line in file]
    except OSError:
        return None
    return []


def _keep(filename: str, text: CompiledFile, spec: object) -> None:
    others = [version for version in _versions.get(filename, ()) if version.text.lines != text.lines]
    _versions[filename] = [_Version(text, spec), *others]


def remember(filename: str, lines: list[str]) -> None:
    """Keep the text of a file that came from another process."""
    _keep(filename, CompiledFile(lines), None)


def line(filename: str, number: int) -> str:
    """A line of the text that functions were last compiled from, whatever the file holds now."""
    if filename not in _versions or _registered(filename):
        return linecache.getline(filename, number)
    lines = _versions[filename][0].text.lines
    return lines[number - 1] if 0 < number <= len(lines) else ""


def label(filename: str) -> str:
    """A file's name as a traceback shows it. IPython knows a readable name for each of its cells."""
    parts = (shell := _ipython()) and shell.compile.format_code_name(filename)
    return " ".join(parts) if parts else f'File "{filename}"'


def _ipython() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
