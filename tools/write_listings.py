"""Rewrites the listings of IR in docs/architecture.md from what kopt prints now.

    python tools/write_listings.py

A listing follows a comment with kopt's options and the lines to show, each run as a pattern and a count:

    <!-- kopt -p prepare | kernel.load 3 | tensor.sum 2 -->
"""

import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"
KERNEL = PAGE.with_name("layer.py")
WIDTH = 116


def excerpt(output, runs):
    """The runs of lines, each from the next line that its pattern matches. Long lines are cut."""
    lines, position, shown = output.splitlines(), 0, []
    for run in runs:
        pattern, count = run.rsplit(maxsplit=1)
        start = next((n for n in range(position, len(lines)) if re.search(pattern, lines[n])), None)
        if start is None:
            raise LookupError(f"kopt no longer prints `{pattern}` here")
        shown += [re.match(" *", lines[start])[0] + "…"] if shown and start > position else []
        shown += lines[start : (position := start + int(count))]
    unindented = textwrap.dedent("\n".join(shown)).splitlines()
    return "\n".join(line if len(line) <= WIDTH else line[: WIDTH - 1] + "…" for line in unindented)


def listing(match):
    options, *runs = match["request"].split(" | ")
    command = ["-m", "kerngrad.compiler.kopt", KERNEL, "--kernel", "layer", *shlex.split(options)]
    output = subprocess.check_output([sys.executable, *command], text=True)
    return f"{match['opening']}{excerpt(output, runs)}\n```"


def text():
    page = PAGE.read_text(encoding="utf-8")
    page = re.sub(r"(<!-- source -->\n```python\n)[^`]*", lambda match: match[1] + KERNEL.read_text(), page)
    return re.sub(r"(?P<opening><!-- kopt(?P<request>.*) -->\n```\w+\n)[^`]*```", listing, page)


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
