"""Tables in plain text."""

from collections.abc import Sequence


class Text(str):
    """A string that a prompt or a notebook shows as it would be printed."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str.__str__(self)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], alignment: str) -> Text:
    """Rows of text in aligned columns, under a header. `alignment` has "<" or ">" for each column."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, alignment, widths, strict=True))
        for row in (header, *rows)
    ]
    return Text("\n".join(line.rstrip() for line in lines))
