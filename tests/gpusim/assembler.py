"""Has NVIDIA's ptxas judge modules of PTX, each as it is loaded or many at once.

Starting ptxas takes about three times as long as assembling a typical kernel. So a test run defers its
modules, and then assembles them in batches.
"""

import contextlib
import functools
import hashlib
import itertools
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ARCHITECTURES = (75, 90, 120)
"""A module must assemble for each of these that its `.target` allows, besides the device's own."""

_BATCH = 40
_HEADER = re.compile(r"^\s*\.(?:version|target|address_size)\b.*\n", re.MULTILINE)
_DEFINITION = re.compile(
    r"^(?:\.(?:visible|weak) +)?\.(?:entry|func|global|const|shared)\b"
    r"(?:\s+(?:\.\w+|\d+|\([^)]*\)))*\s+([A-Za-z_$][\w$]*)",
    re.MULTILINE,
)
"""Finds the names that a module from LLVM defines. If it misses one, a batch fails and is taken apart."""


class Unit(NamedTuple):
    """A module's text, and the architecture of the device that loads it."""

    text: str
    arch: int


_deferred: dict[Unit, str] = {}
"""The modules that await `check_deferred`, and who loaded each."""
_deferring: str | None = None


def check(unit: Unit) -> str | None:
    """Why ptxas refuses a module, or None if it passes or is deferred."""
    if _record(unit).exists():
        return None
    if _deferring:
        _deferred.setdefault(unit, _deferring)
        return None
    return _assemble([unit])


@contextlib.contextmanager
def deferring(loader: str | None) -> Iterator[None]:
    """Leave the modules that this process loads to `check_deferred`. With None, check each at once."""
    global _deferring
    outer, _deferring = _deferring, loader
    try:
        yield
    finally:
        _deferring = outer


def check_deferred(leave_small_batch: bool = False) -> list[str]:
    """For each deferred module that ptxas refuses, its loader and the reason."""
    if leave_small_batch and len(_deferred) < _BATCH:
        return []
    loaders, refusals = dict(_deferred), []
    _deferred.clear()
    for _, group in itertools.groupby(sorted(loaders, key=_settings), _settings):
        if _assemble(batch := list(group)):
            refusals += [f"{loaders[unit]}: {reason}" for unit in batch if (reason := _assemble([unit]))]
    return refusals


def _settings(unit: Unit) -> tuple[int, list[str]]:
    """What the modules of a batch must have in common."""
    return unit.arch, _HEADER.findall(unit.text)


def _assemble(units: list[Unit]) -> str | None:
    """Why ptxas refuses these modules, joined into one, or None."""
    (text, arch), *others = units
    for number, other in enumerate(others):
        text += "\n" + _renamed(_HEADER.sub("", other.text), f"${number}")
    oldest = max(map(int, re.findall(r"^\s*\.target\s+sm_(\d+)", text, re.MULTILINE)), default=0)
    # Only the device's own is optimized. The others then take about two thirds of its time each.
    levels = {arch: 3} | {other: 0 for other in ARCHITECTURES if other != arch and other >= oldest}
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "module.ptx").write_text(text)
        commands = [
            [_ptxas(), f"-arch=sm_{each}", f"-O{level}", "-o", f"{each}.cubin", "module.ptx"]
            for each, level in levels.items()
        ]
        runs = [subprocess.Popen(each, cwd=scratch, stderr=subprocess.PIPE, text=True) for each in commands]
        logs = [run.communicate()[1].strip() for run in runs]
    for each, run, log in zip(levels, runs, logs, strict=True):
        if run.returncode:
            return f"for sm_{each}: {log or 'ptxas failed'}"
    for record in map(_record, units):
        record.parent.mkdir(parents=True, exist_ok=True)
        record.touch()
    return None


def _renamed(text: str, suffix: str) -> str:
    """A module's text, with a suffix on each name that it defines."""
    names = "|".join(map(re.escape, _DEFINITION.findall(text)))
    return re.sub(rf"(?<![\w$.%])({names})(?![\w$.])", rf"\g<1>{suffix}", text) if names else text


def _record(unit: Unit) -> Path:
    """The empty file in the cache that says that a module has passed."""
    inputs = f"{_ptxas()} {os.path.getmtime(_ptxas())} {ARCHITECTURES} {unit.arch} {unit.text}"
    return Path(os.environ["GPUSIM_HOME"], "assembled.d", hashlib.sha256(inputs.encode()).hexdigest())


@functools.cache
def _ptxas() -> str:
    from cuda.pathfinder import find_nvidia_binary_utility

    if not (path := find_nvidia_binary_utility("ptxas")):
        raise FileNotFoundError("ptxas is missing: install nvidia-cuda-nvcc, or set GPUSIM_PTXAS=0")
    return str(path)
