"""Runs a script with kerngrad, and holds what it gives against the oracle."""

import functools
import linecache
import os
import re
import runpy
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from numpy.typing import NDArray

import kerngrad as kg
from kerngrad.autograd import fast_paths
from kerngrad.jit import variants
from kerngrad.runtime.cpu import executable, partition
from programs import oracle
from programs.script import IMPORTS, Script

_NOUNS = {"grad": "gradient", "dual": "dual"}
_THREADS = 1, 2, 7


class Fault(NamedTuple):
    kind: str
    """What must stay the same while the script shrinks."""
    details: str
    assertion: str = ""
    """A line that fails if it is put after the script."""


def settings() -> str:
    """Lines that repeat what the environment tells the compiler."""
    names = [name for name in ("KERNGRAD_INLINE", "KERNGRAD_OPTIMIZE") if os.environ.get(name)]
    lines = "".join(f"os.environ[{name!r}] = {os.environ[name]!r}\n" for name in names)
    return lines and f"import os\n\n{lines}"


def standalone(script: Script, fault: Fault | None, device: str) -> str:
    """A file that shows the fault with nothing but kerngrad."""
    choice = f"kg.set_device({device!r})\n" * (device != "cpu")
    choice += "kg.set_deterministic(True)\n" * script.deterministic
    return f"{IMPORTS}{settings()}{choice}{script.short_text()}{fault.assertion if fault else ''}\n"


def judge(script: Script) -> Fault | None:
    """Runs on the default device. Raises `oracle.Invalid` if the script has no right answer."""
    expected = oracle.expect(script)
    try:
        if script.deterministic:
            observed, (found, *repeats) = [], _repeated(script, expected)
        else:
            names = _execute(script)
            observed = [np.asarray(each) for each in names.get("observed", [])]
            found, repeats = _results(names, expected), []
    except Exception as error:
        headline = re.sub(r"^\S+:\d+:\d+: |\b\w*\d\w*\b", "", str(error).partition("\n")[0])
        return Fault(f"{type(error).__name__}: {headline}", str(error))
    for name in expected:
        if any(again[name].tobytes() != found[name].tobytes() for again in repeats):
            return Fault("other bits", f"{name} is not the same with {_THREADS} threads")
    try:
        expected = oracle.expect(script, observed) if observed else expected
    except oracle.Impossible as error:
        return Fault("an impossible outcome of colliding writes", str(error))
    # A wrong value explains a wrong derivative, which explains a wrong sum of derivatives.
    order = sorted(expected, key=lambda name: (name in ("pulled", "gap"), _noun(name) != "value"))
    faults = (_compare(name, found[name], expected[name]) for name in order)
    return next(filter(None, faults), None)


def _results(names: dict[str, Any], wanted: Iterable[str]) -> dict[str, NDArray[Any]]:
    return {name: np.array(eval(name, names), np.float64) for name in wanted}


def _repeated(script: Script, wanted: Iterable[str]) -> list[dict[str, NDArray[Any]]]:
    """The results in deterministic mode with each of `_THREADS`.

    These launches are too small to be split, so any work counts as enough, and most scripts get few lanes.
    """
    lanes = os.environ.get("KERNGRAD_LANES") or "1220"[len(script.body) % 4]
    with (
        mock.patch.multiple(executable, _WORTH_A_WORKER=1, _WORTH_A_CHUNK=1, _FEW_THREADS=0),
        mock.patch.object(partition, "_WORK_PER_COPIED", 1),
        mock.patch.dict(os.environ, KERNGRAD_LANES=lanes),
    ):
        try:
            kg.set_deterministic(True)
            return [kg.set_num_threads(count) or _results(_execute(script), wanted) for count in _THREADS]
        finally:
            kg.set_deterministic(False)
            kg.set_num_threads(None)


@functools.cache
def _folder() -> tempfile.TemporaryDirectory:
    """One for the process, so that scripts with the same kernels share their compiled code."""
    return tempfile.TemporaryDirectory()


def _execute(script: Script) -> dict[str, Any]:
    path = Path(_folder().name, "program.py")  # The compiler reads a kernel's source from its file.
    path.write_text(IMPORTS + script.text(), encoding="utf-8")
    linecache.clearcache()
    # Few tapes here are long enough for the native code, so half of the scripts use it from the start.
    # Likewise most launches are small enough for scalar code, so two scripts in three do without that.
    with (
        mock.patch.multiple(
            fast_paths, shortest_tape=(n := len(script.body) % 2 * 32), _SHORTEST_ONCE_LOADED=n
        ),
        mock.patch.object(variants, "_FEW_THREADS", variants._FEW_THREADS * (len(script.body) % 3 == 0)),
    ):
        names = runpy.run_path(str(path))
    kg.synchronize()
    return names


def _noun(name: str) -> str:
    return _NOUNS.get(name.rpartition(".")[2], "value")


def _compare(name: str, found: NDArray[Any], expected: oracle.Expected) -> Fault | None:
    wrong = ~(abs(found - expected.values) <= expected.tolerances)
    if not wrong.any():
        return None
    index = np.unravel_index(np.argmax(np.where(wrong, abs(found - expected.values), -1)), wrong.shape)
    entry = f"np.asarray({name})[{', '.join(map(str, index)) or '()'}]"
    value, tolerance = float(expected.values[index]), float(expected.tolerances[index])
    return Fault(
        f"a wrong {_noun(name)}",
        f"{entry} is {found[index]}, not {value} ± {tolerance:.1e}; {wrong.sum()} of {wrong.size} are wrong",
        f"np.testing.assert_allclose({entry}, {value}, rtol=0, atol={tolerance:.1e})",
    )
