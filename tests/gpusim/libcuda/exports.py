"""The driver's functions as C function pointers. shim.c imports this on the first look-up."""

import _signal  # `signal` converts to enums, which costs more than most calls.
import _thread
import ctypes
import functools
import gc
import inspect
import os
import signal
import threading
import traceback
from collections.abc import Callable
from typing import Any

from gpusim.libcuda import contexts, copies, graphs, memory, modules, streams  # noqa: F401 - they fill FUNCTIONS
from gpusim.libcuda.abi import FUNCTIONS, Int, Ints, Refusal, Result, Text, Word, Words, export, require
from gpusim.libcuda.state import PER_THREAD, Driver

DRIVER = Driver()

PER_THREAD_DEFAULT_STREAM = 2
# From CUDA 13 on, these names also stand for functions that take a context.
REDEFINED = {"cuCtxSynchronize": 13000, "cuCtxGetDevice": 13000}
STATELESS = {"cuDriverGetVersion", "cuGetErrorName", "cuGetErrorString"}

_lock = threading.RLock()


class _Interrupted(int):
    """A result that raises Ctrl-C again as ctypes drops it, after the last Python code of the call."""

    __del__ = staticmethod(_thread.interrupt_main)


def _call(name: str, function: Callable[..., None], *arguments: Any) -> int:
    """The real driver runs no Python, so Ctrl-C takes effect when it returns. A second one ends the call."""
    if threading.get_ident() != threading.main_thread().ident or not callable(
        handler := _signal.getsignal(signal.SIGINT)
    ):
        return _call_alone(name, function, arguments)
    interrupts = []

    def defer(number: int, _: object) -> None:
        interrupts.append(number)
        _signal.signal(number, handler)

    _signal.signal(signal.SIGINT, defer)
    result = _call_alone(name, function, arguments)
    _signal.signal(signal.SIGINT, handler)
    return _Interrupted(result) if interrupts else result


def _call_alone(name: str, function: Callable[..., None], arguments: tuple[Any, ...]) -> int:
    if name in STATELESS:
        return _outcome(name, function, arguments)
    # Before the lock, which a thread that the child lacks may hold.
    if DRIVER.pid not in (None, os.getpid()):
        return Result.NOT_INITIALIZED
    with _lock:
        # The real driver runs no Python, so no finalizer can call it from the middle of another call.
        collecting = gc.isenabled()
        gc.disable()
        try:
            DRIVER.calls[name] += 1
            return _outcome(name, function, arguments)
        finally:
            if collecting:
                gc.enable()


def _outcome(name: str, function: Callable[..., None], arguments: tuple[Any, ...]) -> int:
    try:
        function(DRIVER, *arguments)
    except Refusal as refusal:
        if refusal.reason:
            DRIVER.complain(f"{name}: {refusal.result.name}: {refusal.reason}")
        return refusal.result
    except KeyboardInterrupt:  # No exception gets through C, so repeat this one when the call is over.
        threading.Timer(0.1, _thread.interrupt_main).start()
        return Result.UNKNOWN
    except BaseException:
        DRIVER.complain(f"{name}: the simulator failed\n{traceback.format_exc()}")
        return Result.UNKNOWN
    return Result.SUCCESS


def _pointer(function: Callable[..., int], parameters: list[inspect.Parameter]) -> int:
    types = [parameter.annotation.__metadata__[0] for parameter in parameters]
    callback = ctypes.CFUNCTYPE(ctypes.c_int, *types)(function)
    # The bindings keep the address, and a finalizer may use it while modules are being torn down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))
    return ctypes.cast(callback, ctypes.c_void_p).value or 0


def _unknown(driver: Driver) -> None:
    require(False, "this function is not simulated", Result.NOT_SUPPORTED)


def _look_up(name: Text, address: Words, version: Int, flags: Word, status: Ints) -> int:
    key = (name or b"").decode()
    function = FUNCTIONS.get(key, _unknown) if version < REDEFINED.get(key, version + 1) else _unknown
    if flags == PER_THREAD_DEFAULT_STREAM:
        DRIVER.null_stream = PER_THREAD
    _, *parameters = inspect.signature(function).parameters.values()
    address[0] = _pointer(functools.partial(_call, key, function), parameters)
    if status:
        status[0] = 0
    return Result.SUCCESS


@export
def cuGetProcAddress(
    driver: Driver, name: Text, address: Words, version: Int, flags: Word, status: Ints
) -> None:
    require(version <= driver.version, f"version {version} is newer than the driver")
    _look_up(name, address, version, flags, status)


_hook = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "gpusim_look_up")
_hook.value = _pointer(_look_up, list(inspect.signature(_look_up).parameters.values()))
