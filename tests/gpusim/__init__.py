"""A simulated GPU: an interpreter for PTX (`ptx`) behind a strict stand-in for NVIDIA's driver (`libcuda`).

NVIDIA's own ptxas checks each module too (`assembler`).

    python tests/gpusim ARGS...

runs `python ARGS...` so that it, and every process it starts, finds the stand-in as `libcuda.so.1` and
can import this package. Nothing is loaded until the first call to the driver. These variables set it up:

    GPUSIM_DEVICES=2              how many devices there are; with 0, cuInit fails
    GPUSIM_MEMORY=1073741824      the bytes of memory on each
    GPUSIM_DRIVER_VERSION=13000   which also limits the version of PTX that loads
    GPUSIM_ARCH=90                the compute capability
    GPUSIM_POOLS=1                whether there are stream-ordered memory pools
    GPUSIM_PTXAS=1                whether a module has to pass ptxas to load, also for sm_75, sm_90 and sm_120
    GPUSIM_SCHEDULE=lowest        which side of a divergent branch runs first: lowest or highest.
                                  With alternate, the launches of each kernel take the two in turn
"""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpusim.libcuda.state import Driver


def active() -> bool:
    """Whether this process would get the stand-in if it called the driver."""
    return "GPUSIM_HOME" in os.environ


def driver() -> Driver | None:
    """The stand-in's state, for tests to read and adjust. None until the driver is first called."""
    exports = sys.modules.get("gpusim.libcuda.exports")
    return exports.DRIVER if exports else None
