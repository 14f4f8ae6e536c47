"""A stand-in for libcuda.so.1, called by the real `cuda.bindings.driver`.

It grants what the driver's documentation promises and little more, so that code which passes here does
not depend on luck. Where it refuses a call as misuse, it says why on stderr.

    shim.c, exports.py   how a call gets here
    abi.py               types and result codes
    state.py             devices, their contexts and what they own
    work.py              deferred work, and the order in which it runs
    contexts.py, streams.py, memory.py, copies.py, modules.py, graphs.py    the driver's functions
"""
