"""Mutates the tokens and lines of the IR in `lit/`, and runs `kopt` on it, mostly as its RUN line does."""

import contextlib
import io
import re
import shlex
import tempfile
from collections import defaultdict
from functools import cache
from pathlib import Path
from random import Random

from kerngrad.compiler import kopt
from kerngrad.language.errors import Error
from kerngrad.lowering import pipelines

SUFFIX = ".mlir"

_OP = r"\b[a-z]+\.[a-z_.0-9]+"
_TOKEN = re.compile(
    r"""(?P<value>%[\w#]+) | (?P<block>\^\w+) | (?P<symbol>@\w+) | (?P<string>"(?:[^"\\\n]|\\.)*")
    | (?P<type>!kernel\.\w+<[^>]*> | (?:vector|tensor)<\w+> | !llvm\.ptr | \b(?:u?i|f)\d+\b)
    | (?P<op>\b[a-z]+\.[a-z_.0-9]+) | (?P<number>-?\d[\w.+-]*) | (?P<word>\w+) | (?P<mark>\S)""",
    re.VERBOSE,
)
_ODD = {
    "number": [
        "0",
        "-1",
        "1",
        "2",
        "3",
        "65",
        "2147483648",
        "9223372036854775807",
        "9" * 30,
        "0.5",
        "1.0e400",
    ],
    "type": [
        *["i1", "i7", "i128", "si32", "f16", "index", "none", "vector<3xf32>", "vector<2x2xi32>", "i0"],
        *["tensor<f32>", "tensor<0xf32>", "tensor<1xf32>", "tensor<17x3xf64>", "tensor<2x2x2xi1>"],
    ],
    "string": ['""', '"é{"', '"{:d}"', '"{0}"', r'"\FF\00"', "1", "unit", "[]"],
}


@cache
def corpus() -> list[list[tuple[list[str], str]]]:
    """For each file, the flags and the text of its inputs."""
    files = []
    for path in sorted((Path(__file__).parents[2] / "lit").rglob("*.mlir")):
        text = path.read_text(encoding="utf-8")
        runs = [shlex.split(flags) for flags in re.findall(r"RUN: kopt %s.*?(-[pt] (?:'.*?'|\S+))", text)]
        pieces = text.split(kopt.SEPARATOR)
        pieces += [piece for piece in pieces if "expected-error" not in piece] * 5
        pieces = [re.sub(r"(?m)^\s*//.*\n", "", piece) for piece in pieces]
        files.append([(flags, piece) for flags in runs or [[]] for piece in pieces if piece.strip()])
    return files


@cache
def _vocabulary() -> dict[str, list[str]]:
    found = defaultdict(set)
    for text in {text for inputs in corpus() for _, text in inputs}:
        for token in _TOKEN.finditer(text):
            found[token.lastgroup].add(token[0])
        found["line"].update(re.findall(rf".*{_OP}.*", text))
    return {kind: sorted(tokens) for kind, tokens in found.items()}


def _rewire(text: str, random: Random) -> str:
    """A change that is likely to verify, and so to reach the passes."""
    lines = text.splitlines(keepends=True)
    body = [n for n, line in enumerate(lines) if re.match(r"\s+(%|\w+\.).*[^{\n]$", line)]
    if not body:
        return text
    n, choice = random.choice(body), random.random()
    before = "".join(lines[:n]).rpartition(".func")[2]
    types = dict(re.findall(r"(%\w+)(?::| = .* :) (!kernel\.\w+<.*?>|[\w<>]+)", before))
    uses = [use for use in re.finditer(r"%\w+", lines[n]) if use[0] in types]
    if choice < 0.55 and uses:
        old = random.choice(uses)
        new = random.choice([name for name, type in types.items() if type == types[old[0]]])
        lines[n] = lines[n][: old.start()] + new + lines[n][old.end() :]
    elif re.search(r"yield|branch|br |return", lines[n]):
        return text
    elif choice < 0.75:  # Another op that is written in the same way.
        peers = [line for line in _vocabulary()["line"] if _form(line) == _form(lines[n])]
        lines[n] = re.sub(_OP, re.search(_OP, random.choice(peers or [lines[n]]))[0], lines[n], count=1)
    else:
        again = re.sub(r"%\w+(?=[%\w, ]* = )", rf"\g<0>_{n}_", lines[n])
        flags, counts = ([name for name, type in types.items() if type == t] for t in ("i1", "i32"))
        if flags and counts and choice < 0.85:
            loop = f"kernel.loop %trip{n}_ < {random.choice(counts)}"
            again = f"{loop} {{\n{again}kernel.yield {random.choice(flags)}\n}}\n"
        elif flags and choice < 0.92:
            again = f"kernel.if {random.choice(flags)} {{\n{again}kernel.yield\n}}\n"
        lines.insert(random.choice([later for later in body if later >= n][:4]), again)
    return "".join(lines)


@cache
def _form(line: str) -> str:
    return re.sub(rf"%\w+|{_OP}|\s", lambda token: "%" * (token[0][0] == "%"), line)


def _mutate(text: str, random: Random) -> str:
    lines, tokens, choice = text.splitlines(keepends=True), list(_TOKEN.finditer(text)), random.random()
    if not tokens:
        return text
    if choice < 0.25:
        n, donor = random.randrange(len(lines)), random.choice(random.choice(corpus()))[1].splitlines(True)
        copied = re.sub(r"^(\s*%\w+)", r"\1_", random.choice(random.choice([lines, donor])))
        lines[n : n + 2] = random.choice(
            [lines[n + 1 : n + 2], lines[n : n + 2][::-1], [copied, *lines[n : n + 2]]]
        )
        return "".join(lines)
    if choice < 0.32 and (attributes := list(re.finditer(r"(?<=[{ ])\w+ = (\[.*?\]|[^,}\n]+),?", text))):
        old, new = random.choice(attributes), random.choice(["", random.choice(attributes)[0]])
        return text[: old.start()] + new + text[old.end() :]
    # Most changes to punctuation end in the parser, so tokens are picked by their kind.
    kind = random.choice([*sorted({token.lastgroup for token in tokens}), "value", "value", "op", "number"])
    peers = [token for token in tokens if token.lastgroup == kind] or tokens
    old = random.choice(peers)
    known = _vocabulary()[old.lastgroup]
    pools = [[token[0] for token in peers]] * (6 if kind == "value" else 1) + [known, _ODD.get(kind, known)]
    new = random.choice(random.choice(pools))
    if choice < 0.4:
        new = random.choice(["", f"{old[0]}, {new}"])
    elif choice < 0.6 and kind in ("type", "op", "number"):  # One change alone seldom verifies.
        return _TOKEN.sub(lambda token: new if token[0] == old[0] else token[0], text)
    return text[: old.start()] + new + text[old.end() :]


def make(random: Random) -> str:
    flags, text = random.choice(random.choice(corpus()))
    if (choice := random.random()) < 0.2:
        flags = ["-p", random.choice([*pipelines.PASSES, *pipelines.PIPELINES])]
    elif choice < 0.3:
        flags = ["-p", random.choice(["reverse", "forward", "record", "prepare"])]
    elif choice < 0.35:
        flags = [re.sub(r"\d+", lambda _: random.choice(_ODD["number"]), flag) for flag in flags]
    if random.random() < 0.15:
        flags = [*flags, "-t", random.choice(["llvm", "llvm", "llvm", "ptx"])]
    for _ in range(random.choice([0, 1, 2, 4])):
        text = _rewire(text, random)
    for _ in range(random.choice([0, 0, 1, 1, 1, 2])):
        text = _mutate(text, random)
    return f"// {shlex.join(flags)}\n{text}"


class _Driver(kopt.Driver):
    def report(self, error: Error, position: str = "kopt") -> None:
        if error.message.startswith("internal error") or not error.frames:
            error.add_note(error.message[:50])
            raise error
        super().report(error, position)


def run(text: str) -> str:
    """The first line of the text gives the flags."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=SUFFIX) as file:
        print(text, end="", file=file, flush=True)
        driver = _Driver(kopt._parse_arguments([file.name, *shlex.split(text.partition("\n")[0])[1:]]))
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            try:
                driver.run()
            except Error as error:
                driver.report(error)
    return "refused" if driver.failed else "compiled"
