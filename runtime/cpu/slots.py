"""Where the `__slots__` of Python objects lie in memory, so that native code can use them directly."""

import ctypes


def offset_of(cls: type, slot: str) -> int:
    """The byte at which a slot lies in the instances of a class, as found by putting a marker there."""
    instance: object = object.__new__(cls)
    setattr(instance, slot, marker := object())
    words = (ctypes.c_size_t * (cls.__basicsize__ // 8)).from_address(id(instance))
    return 8 * words[:].index(id(marker))
