"""Where arrays live and kernels run."""

import numpy as np

from kerngrad.runtime import deferred, determinism
from kerngrad.runtime import devices as registry
from kerngrad.runtime.cpu import pool


def devices() -> list[str]:
    """The names of the devices that can be used, "cpu" first."""
    return registry.available_names()


def get_device() -> str:
    """The name of the device on which arrays are created by default."""
    return registry.get_device().name


def set_device(device: str) -> None:
    """Choose the device on which arrays are created by default. A launch runs where its arrays are."""
    registry.set_default_device(device)


def synchronize(device: str | None = None) -> None:
    """Wait for all launches on a device, or on every device, and raise any error that they left."""
    deferred.flush()
    for each in registry.devices_in_use() if device is None else [registry.get_device(device)]:
        each.synchronize()


def get_num_threads() -> int:
    """How many threads a CPU launch may use."""
    return pool.num_threads()


def set_num_threads(count: int | None) -> None:
    """Set how many threads a CPU launch may use.

    None restores the default: KERNGRAD_NUM_THREADS if that is set, and otherwise the cores that the
    process's CPU affinity and cgroup quota allow.
    """
    pool.set_num_threads(count)


def is_deterministic() -> bool:
    """Whether `set_deterministic` has turned deterministic mode on."""
    return determinism.enabled


def set_deterministic(on: bool) -> None:
    """Choose whether values and gradients must have the same bits in every run, with any number of threads.

    In this mode, colliding stores and the results of atomics are as if a launch's threads ran in order.
    It holds for all threads of the process, from the next launch on.
    """
    if not isinstance(on, bool | np.bool_):
        raise TypeError(f"set_deterministic takes True or False, not {on!r}")
    determinism.switch(bool(on))
