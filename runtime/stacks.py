"""The extent of the calling thread's stack, which `threading.stack_size` or `ulimit -s` may make small."""

import ctypes
import sys
import threading

OWN_BYTES = 16 << 20
"""The stack of each thread that we start. `cpu/native/threads.c` has the same number."""

_libc = ctypes.CDLL(None)
_libc.pthread_self.restype = ctypes.c_void_p
_cached = threading.local()


def bounds() -> tuple[int, int]:
    """The lowest address of the stack, and its size. If the system does not tell, it counts as endless."""
    if not hasattr(_cached, "bounds"):
        _cached.bounds = _query(ctypes.c_void_p(_libc.pthread_self())) or (1, sys.maxsize)
    found: tuple[int, int] = _cached.bounds
    return found


def _query(thread: ctypes.c_void_p) -> tuple[int, int] | None:
    if sys.platform == "darwin":
        _libc.pthread_get_stackaddr_np.restype = _libc.pthread_get_stacksize_np.restype = ctypes.c_size_t
        nbytes = _libc.pthread_get_stacksize_np(thread)
        return _libc.pthread_get_stackaddr_np(thread) - nbytes, nbytes
    attributes, lowest, size = (ctypes.c_uint64 * 16)(), ctypes.c_size_t(), ctypes.c_size_t()
    if _libc.pthread_getattr_np(thread, attributes):
        return None
    _libc.pthread_attr_getstack(attributes, ctypes.byref(lowest), ctypes.byref(size))
    _libc.pthread_attr_destroy(attributes)
    return lowest.value, size.value
