"""Single numbers in host memory, which the host loads and stores itself when no command would be seen."""

import ctypes
import functools
from typing import Any

from kerngrad.runtime import fenv, profiling
from kerngrad.runtime.memory import View
from kerngrad.runtime.monitor import blocks
from kerngrad.runtime.recorders import thread

_AT: dict[str, Any] = {
    "f32": ctypes.c_float.from_address,
    "f64": ctypes.c_double.from_address,
    "bool": ctypes.c_bool.from_address,
}


def is_unobserved() -> bool:
    """Whether Python's arithmetic can stand for a launch: nothing would see that, and both round alike."""
    return not (blocks.open or thread.block or thread.base or profiling.running) and fenv.is_default()


@functools.lru_cache(maxsize=1024)
def _cell_at(scalar: str, descriptor: bytes) -> Any:
    return _AT[scalar](int.from_bytes(descriptor, "little"))


def cell(view: View) -> Any:
    """An object whose `value` is the number in a 0-d view on the CPU. It does not keep that alive.

    Store in it only if the buffer is writable, and has no hooks and no pending readers.
    """
    return _cell_at(view.buffer.scalar.name, view.descriptor)
