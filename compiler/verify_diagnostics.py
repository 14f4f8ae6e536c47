"""The comments that `kopt --verify-diagnostics` checks, in MLIR's syntax.

    // expected-error {{text}}              an error on this line whose message contains the text
    // expected-error @+2 {{text}}          two lines further down; also @-1, @below, @above, @unknown
    // expected-error-re {{a {{[0-9]+}} b}} with regular expressions in the inner braces

`@below` and `@above` skip lines that hold expectations themselves.
"""

import re
from typing import NamedTuple

from kerngrad.language.errors import CompileError, Error, Frame

_MARKER = re.compile(r"(?://|#).*?\b(expected-(?:error|warning|remark|note))")
_EXPECTATION = re.compile(r"expected-(\w+)(-re)? *(?:@([+-]\d{1,9}|above|below|unknown))? *\{\{(.*)\}\}\s*")


class Expectation(NamedTuple):
    """A diagnostic that the input says it will cause."""

    written_at: Frame
    severity: str
    text: str
    pattern: re.Pattern[str]
    lineno: int | None
    """None stands for an error that has no position."""

    def matches(self, error: Error) -> bool:
        """Whether an error has this expectation's line and text."""
        lines = [frame.lineno for frame in error.frames if frame.filename == self.written_at.filename]
        placed = self.lineno in lines if error.frames else self.lineno is None
        return (
            self.severity == "error" and placed and bool(self.pattern.search(f"{error.message} {error.hint}"))
        )


def find(text: str, filename: str, line_offset: int) -> list[Expectation]:
    """The expectations in `text`, which starts after `line_offset` lines of its file."""
    lines = enumerate(text.split("\n"), line_offset + 1)
    markers = {lineno: marker for lineno, line in lines if (marker := _MARKER.search(line))}
    found = []
    for lineno, marker in markers.items():
        frame = Frame(filename, lineno, marker.start(1) + 1)
        if not (parts := _EXPECTATION.fullmatch(marker.string, marker.start(1))):
            raise CompileError(
                "malformed expectation", [frame], "Write it as: expected-error @below {{text}}"
            )
        severity, is_regex, where, wanted = parts.groups()
        target = lineno
        if where in ("above", "below"):
            while target in markers:
                target += 1 if where == "below" else -1
        elif where and where != "unknown":
            target += int(where)
        pieces = re.split(r"\{\{(.*?)\}\}", wanted) if is_regex else [wanted]
        try:
            pattern = re.compile("".join(f"(?:{p})" if k % 2 else re.escape(p) for k, p in enumerate(pieces)))
        except re.error as error:
            raise CompileError(f"invalid regular expression: {error.msg}", [frame]) from None
        found.append(Expectation(frame, severity, wanted, pattern, None if where == "unknown" else target))
    return found


def mismatches(expected: list[Expectation], error: Error | None) -> list[Error]:
    """What is wrong, given the error that the input caused. Compilation stops at its first error."""
    unmet, problems = list(expected), []
    if error is not None:
        if met := next((each for each in expected if each.matches(error)), None):
            unmet.remove(met)
        else:
            problems.append(Error(f"unexpected error: {error.message}", error.frames, error.hint))
    for each in unmet:
        problems.append(Error(f'expected {each.severity} "{each.text}" was not produced', [each.written_at]))
    return problems
