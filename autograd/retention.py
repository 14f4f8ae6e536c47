"""How much memory an object keeps alive: what would be freed with it.

This goes by reference counts, as CPython's freeing does. So it needs no list of what a tape may refer to, be
that a dropped array's gradient, a NumPy argument, an old build of a hash grid or the state of a `CustomOp`.
"""

import gc
import sys
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kerngrad.runtime.cpu import allocator
from kerngrad.runtime.memory import Buffer

_NEGLIGIBLE = 1 << 20


class Retained(NamedTuple):
    """The bytes that an object keeps alive."""

    contents: int
    """The bytes of the elements of arrays, on any device."""
    records: int
    """The bytes of Python's objects and of the padding around arrays. Under a megabyte, they count as 0."""

    @property
    def nbytes(self) -> int:
        return self.contents + self.records


def retained_by(holder: object) -> Retained:
    """The memory that only an object and its attributes keep alive."""
    found = _exclusive([holder, *(value for value in vars(holder).values() if value is not None)])
    identities, contents, records = set(map(id, found)), 0, sum(map(sys.getsizeof, found))
    for each in found:
        if (
            type(each) is Buffer
            and id(each.owner) in identities
            and not (each.foreign and each.source_geometry)
        ):
            identities.remove(id(each.owner))
            contents += each.nbytes
            records += allocator.overhead(each.nbytes) if each.padded else 0
        elif isinstance(each, np.ndarray) and each.flags.owndata:
            contents, records = contents + each.nbytes, records - each.nbytes
    return Retained(contents, records if records > _NEGLIGIBLE else 0)


def _exclusive(roots: Iterable[object]) -> list[object]:
    """The roots, and each object to which only these, or others that are found, refer."""
    found = list({id(root): root for root in roots}.values())
    references = dict.fromkeys(map(id, found), -sys.maxsize)
    each = object()
    ours = sys.getrefcount(each)
    for holder in found:
        referents = _referents(holder)
        while referents:  # The list's own references must be gone when the last one is counted.
            each = referents.pop()
            count = references[id(each)] = references.get(id(each), 0) + 1
            if count + ours == sys.getrefcount(each):
                found.append(each)
    return found


def _referents(holder: object) -> list[object]:
    """The objects to which an object refers, with a NumPy array's base, which the collector does not see.

    A base that is a memoryview or a bytearray is left out, since a `Buffer` already counts that memory.
    """
    if isinstance(holder, np.ndarray):
        return [] if isinstance(holder.base, memoryview | bytearray | None) else [holder.base]
    return gc.get_referents(holder)
