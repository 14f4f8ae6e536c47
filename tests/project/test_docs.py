"""The Python in the README and the docs runs. A page's ```python blocks run in order, as one script."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def script(page):
    """The page with everything outside its Python blocks blanked, so that line numbers are the page's."""
    lines, indent = [], None
    for line in page.splitlines():
        if indent is None:
            if opening := re.fullmatch(r"( *)```python\s*", line):
                indent = len(opening[1])
            line = ""
        elif line.strip() == "```":
            indent, line = None, ""
        lines.append(line[indent:])
    assert indent is None, "a Python block is never closed"
    return "\n".join(lines) + "\n"


def test_only_python_blocks_are_taken():
    page = "text\n```python\nif a:\n    b\n```\n```sh\nmake\n```\n- item\n  ```python\n  c\n  ```\n"
    assert script(page) == "\n\nif a:\n    b\n" + "\n" * 6 + "c\n\n"


@pytest.mark.parametrize("path", [p for p in PAGES if b"```python" in p.read_bytes()], ids=lambda p: p.name)
def test_the_page_runs(path, tmp_path):
    # A real file, since the compiler reads a kernel's source.
    file = tmp_path / f"{path.stem}_md.py"
    file.write_text(script(path.read_text(encoding="utf-8")), encoding="utf-8")
    done = subprocess.run([sys.executable, file], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


def test_the_reference_has_the_public_names_and_signatures():
    tool = runpy.run_path(str(ROOT / "tools" / "write_reference.py"))
    assert tool["PAGE"].read_text(encoding="utf-8") == tool["text"]()


def test_the_architecture_page_shows_what_the_passes_give():
    tool = runpy.run_path(str(ROOT / "tools" / "write_listings.py"))
    assert tool["PAGE"].read_text(encoding="utf-8") == tool["text"](), "run tools/write_listings.py"


def test_the_architecture_page_names_files_and_symbols_that_exist():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    paths = re.findall(r"`((?:\w+/)+\w+\.(?:py|c|mlir))`", page)
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
    sources = [file for package in ROOT.glob("*/__init__.py") for file in package.parent.rglob("*.py")]
    words = set(re.findall(r"\w+", " ".join(file.read_text(encoding="utf-8") for file in sources)))
    symbols = re.findall(r"`((?:[A-Z][a-z]+)+|[a-z]+(?:_[a-z]+)+)(?:\.(\w+))?`", page)
    assert {name for pair in symbols for name in pair if name} - words == set()


def test_links_lead_somewhere():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    for page in PAGES:
        for file, anchor in re.findall(
            r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")
        ):
            if file.endswith((".md", ".png", ".py", ".ipynb")) or anchor:
                target = page.parent / file if file else page
                assert target.exists() and (not anchor or anchor in anchors(target)), (
                    page.name,
                    file,
                    anchor,
                )
