"""Source locations: a chain of the user's `Frame`s on every op, and back again for errors."""

from functools import lru_cache

from xdsl.dialects.builtin import (
    CallSiteLoc,
    FileLineColLoc,
    IntAttr,
    LocationAttr,
    NameLoc,
    StringAttr,
    UnknownLoc,
)
from xdsl.ir import Attribute

from kerngrad.language.errors import Frame

UNKNOWN = UnknownLoc()


@lru_cache(maxsize=1 << 14)
def location(frames: tuple[Frame, ...]) -> LocationAttr:
    """The location of code reached through `frames`, which start in the kernel."""
    if not frames:
        return UNKNOWN
    if len(frames) > 1:
        return CallSiteLoc(location(frames[-1:]), location(frames[:-1]))
    filename, line, column, function = frames[0]
    position = FileLineColLoc(StringAttr(filename), IntAttr(line), IntAttr(column))
    return NameLoc(StringAttr(function), position) if function else position


def frames(where: Attribute) -> tuple[Frame, ...]:
    """The frames of a location, starting in the kernel. It is the inverse of `location`."""
    if isinstance(where, CallSiteLoc):
        return frames(where.caller) + frames(where.callee)
    if isinstance(where, NameLoc):
        return tuple(frame._replace(function=where.desc.data) for frame in frames(where.location))
    if isinstance(where, FileLineColLoc):
        return (Frame(where.filename.data, where.line.data, where.column.data),)
    return ()
