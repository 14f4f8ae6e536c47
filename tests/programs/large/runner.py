"""Runs a large program with kerngrad, and holds every entry of its results against the oracle."""

import linecache
import runpy
import tempfile
from pathlib import Path

import numpy as np

import kerngrad as kg
from programs.large import oracle
from programs.large.program import Program
from programs.runner import Fault, settings

_THREADS = 1, 2, 7
_REPEAT = f"""kg.set_deterministic(True)
results, *repeats = [kg.set_num_threads(count) or run() for count in {_THREADS}]
"""


def standalone(program: Program, mode: str, fault: Fault | None = None) -> str:
    """A file that shows the fault with nothing but kerngrad and NumPy."""
    run = _REPEAT if mode == "deterministic" else "results, repeats = run(), []\n"
    return f"{settings()}{program.script(mode)}\n\n{run}{fault.assertion if fault else ''}\n"


def judge(program: Program, mode: str) -> Fault | None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "program.py")  # The compiler reads a kernel's source from its file.
        path.write_text(standalone(program, mode), encoding="utf-8")
        linecache.clearcache()
        try:
            names = runpy.run_path(str(path))
        except Exception as error:
            return Fault(type(error).__name__, str(error))
        finally:
            kg.set_deterministic(False)
            kg.set_num_threads(None)
    for name, found in names["results"].items():
        if not all(_bits(again[name]) == _bits(found) for again in names["repeats"]):
            check = f"for each in repeats:\n    np.testing.assert_equal(each[{name!r}], results[{name!r}])"
            return Fault("other bits", f"{name} is not the same with {_THREADS} threads", check)
    faults = (
        _compare(name, names["results"][name], each) for name, each in oracle.expect(program, mode).items()
    )
    return next(filter(None, faults), None)


def _bits(numbers: np.ndarray) -> bytes:
    """The bytes of an array, but for the signs and payloads of its NaNs."""
    return np.where(np.isnan(numbers), np.nan, numbers).tobytes()


def _compare(name: str, found: np.ndarray, expected: oracle.Expected) -> Fault | None:
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(expected.values) & np.isfinite(expected.tolerances)
        wrong = finite & ~(abs(found - expected.values) <= expected.tolerances)
    if not wrong.any():
        return None
    index = tuple(map(int, np.argwhere(wrong)[0]))
    entry = f"results[{name!r}][{index}]"
    value, tolerance = float(expected.values[index]), float(expected.tolerances[index])
    return Fault(
        "a wrong " + {"grad": "gradient", "dual": "dual"}.get(name.partition(".")[2], "value"),
        f"{entry} is {found[index]}, not {value} ± {tolerance:.1e}; {wrong.sum()} of {wrong.size} are wrong",
        f"np.testing.assert_allclose({entry}, {value}, rtol=0, atol={tolerance:.1e})",
    )
