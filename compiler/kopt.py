"""The `kopt` command: read IR or a Python kernel, run passes on it, and print the result."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import inspect
import linecache
import os
import re
import sys
import time
import traceback
import types
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from kerngrad.compiler import verify_diagnostics
from kerngrad.language.errors import CompileError, Error, Frame

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp
    from xdsl.passes import ModulePass

SEPARATOR = "// -----"
MAX_INPUT_BYTES = 64 << 20


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(1, f"{self.format_usage()}kopt: error: {message}\n")


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _ArgumentParser(
        prog="kopt",
        description="Run kerngrad's compiler passes on IR or on a Python kernel.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("file", nargs="?", default="-", metavar="FILE", help="IR or a .py file; by default, standard input")
    add("-p", "--passes", action="append", default=[], help="passes and named pipelines: 'a,b{option=v}'")
    add(
        "-t",
        "--target",
        choices=["mlir", "llvm", "ptx"],
        default="mlir",
        help="what to print; llvm and ptx run whatever lowering remains",
    )
    add("-o", "--output", default="-", metavar="OUT", help="where to write the result, if there is no error")
    add("--kernel", metavar="NAME", help="the kernel to take from a .py file")
    for flag, purpose in {
        "--list-passes": "list the passes and exit",
        "--list-pipelines": "list the named pipelines and exit",
        "--split-input-file": f"treat the pieces between '{SEPARATOR}' lines as separate inputs",
        "--verify-diagnostics": "check errors against '// expected-error {{text}}' comments",
        "--print-between-passes": "print the IR after each pass, on standard error",
        "--print-debuginfo": "print each op's source location",
        "--time-passes": "report the time that each pass took, on standard error",
        "--traceback": "show where in the compiler an error was raised",
    }.items():
        add(flag, action="store_true", help=purpose)
    options = parser.parse_args(argv)
    if options.kernel is not None and not _is_python(options.file):
        parser.error("--kernel needs a .py file as input")
    return options


def _is_python(path: str) -> bool:
    return path.lower().endswith(".py")


class Driver:
    """One run of the command."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.filename: str = "<stdin>" if options.file == "-" else options.file
        self.is_python = _is_python(self.filename)
        self.failed = False
        self.timings: dict[str, float] = {}

    def run(self) -> None:
        passes = _parse_passes(self.options.passes)
        text = _read(self.options.file, self.filename)
        pieces = _split(text) if self.options.split_input_file and not self.is_python else [(text, 0)]
        start = time.perf_counter()
        result = f"{SEPARATOR}\n".join([self._process(piece, offset, passes) for piece, offset in pieces])
        if self.options.time_passes:
            self._report_timings(time.perf_counter() - start)
        if self.options.output == "-":
            sys.stdout.write(result)
        elif not self.failed:
            try:
                with open(self.options.output, "w", encoding="utf-8", errors="backslashreplace") as file:
                    file.write(result)
            except OSError as error:
                raise Error(f"cannot write {self.options.output}: {error.strerror}") from error

    def report(self, error: Error, position: str = "kopt") -> None:
        """Print an error as compilers do, so that editors can jump to it."""
        self.failed = True
        if self.options.traceback:
            traceback.print_exception(error)
        labels = [f"error: {error.message}", *["note: called from here"] * len(error.frames)]
        lines = [] if error.frames else [f"{position}: {labels[0]}"]
        for frame, label in zip(reversed(error.frames), labels, strict=False):
            lines.append(f"{frame.filename}:{frame.lineno}:{frame.column}: {label}")
            lines += frame.render().split("\n")[1:]
        print(*lines, *filter(None, [error.hint]), sep="\n", file=sys.stderr)

    def _process(self, text: str, line_offset: int, passes: list[ModulePass]) -> str:
        """The output for one piece of the input; empty if it has an error."""
        output, failure = "", None
        try:
            with _as_errors():
                output = self._compile(text, line_offset, passes)
        except Error as error:
            failure = error
        problems = [] if failure is None else [failure]
        if self.options.verify_diagnostics:
            problems = verify_diagnostics.mismatches(
                verify_diagnostics.find(text, self.filename, line_offset), failure
            )
        for problem in problems:
            self.report(problem, f"{self.filename}:{line_offset + 1}")
        return output

    def _compile(self, text: str, line_offset: int, passes: list[ModulePass]) -> str:
        from kerngrad.dialects.text import parse_module, print_module
        from kerngrad.lowering.targets import to_llvm, to_ptx
        from kerngrad.passes.verify.kernel import verify

        if self.is_python:
            module = _kernel_module(text, self.filename, self.options.kernel)
        else:
            module = parse_module(text, self.filename, line_offset)
        verify(module)
        self._run_passes(passes, module)
        if self.options.target == "mlir":
            output = print_module(module, locations=self.options.print_debuginfo)
        else:
            lower = to_llvm if self.options.target == "llvm" else to_ptx
            output = lower(module, run=self._run_passes)
        return output.rstrip("\n") + "\n"

    def _run_passes(self, passes: Sequence[ModulePass], module: ModuleOp) -> None:
        from kerngrad.dialects.text import print_module
        from kerngrad.lowering import pipelines

        def after(done: ModulePass, seconds: float) -> None:
            self.timings[done.name] = self.timings.get(done.name, 0.0) + seconds
            if self.options.print_between_passes:
                ir = print_module(module, locations=self.options.print_debuginfo)
                print(f"// IR after {done.name}\n{ir}", file=sys.stderr)

        for each in passes:
            with _as_errors(f" in pass {each.name}"):
                pipelines.run([each], module, verify=True, after=after)

    def _report_timings(self, total: float) -> None:
        rest = total - sum(self.timings.values())
        rows = [*self.timings.items(), ("(reading, verifying and printing)", rest), ("total", total)]
        for name, seconds in rows:
            print(f"// {seconds * 1e3:9.2f} ms {seconds / total:6.1%}  {name}", file=sys.stderr)


@contextlib.contextmanager
def _as_errors(where: str = "") -> Iterator[None]:
    """Turn any failure of the compiler into an `Error`. Hand-written IR can break what a pass assumes."""
    try:
        yield
    except Error:
        raise
    except RecursionError as error:
        raise CompileError(f"the input is nested too deeply{where}") from error
    except Exception as error:
        hint = (
            "Is the IR at the level that this step takes? If so this is a bug, and --traceback shows where."
        )
        raise Error(f"internal error{where}: {type(error).__name__}: {error}", hint=hint) from error


def _remember(filename: str, text: str) -> None:
    """Let errors quote text that is not in a file, or cannot be read twice."""
    linecache.cache[filename] = (len(text), None, [f"{line}\n" for line in text.split("\n")], filename)


def _parse_passes(specs: list[str]) -> list[ModulePass]:
    """The passes of all `-p` options. A mistake in them raises an `Error` that points at it."""
    from kerngrad.lowering.pipelines import parse_pipeline

    spec = ",".join(filter(str.strip, specs))
    try:
        return list(parse_pipeline(spec)) if spec else []
    except ValueError as error:
        # The caret goes to the first word that the message quotes from the pipeline.
        words = (re.escape(word) for word in re.findall(r"'([^']+)'", str(error)))
        spots = (re.search(rf"(?<![\w-]){word}(?![\w-])", spec) for word in words)
        column = next((spot.start() + 1 for spot in spots if spot), 1)
        _remember("<pipeline>", spec.replace("\n", " "))
        raise Error(str(error), [Frame("<pipeline>", 1, column)]) from error


def _read(path: str, filename: str) -> str:
    """The text of the input, without a byte-order mark and with plain newlines."""
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(MAX_INPUT_BYTES + 1)
    except OSError as error:
        raise Error(f"cannot read {filename}: {error.strerror}") from error
    if len(data) > MAX_INPUT_BYTES:
        _remember(filename, "")
        raise Error(f"the input is larger than {MAX_INPUT_BYTES >> 20} MiB", [Frame(filename, 1)])
    data = data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        # Python lets a file declare its encoding.
        text = importlib.util.decode_source(data) if _is_python(path) else data.decode()
    except SyntaxError as error:
        _remember(filename, "")
        raise Error(f"the input is not UTF-8 text: {error.msg}", [Frame(filename, 1)]) from error
    except UnicodeDecodeError as error:
        _remember(filename, "")
        frame = Frame(filename, data.count(b"\n", 0, error.start) + 1)
        raise Error("the input is not UTF-8 text", [frame]) from error
    _remember(filename, text)
    return text


def _split(text: str) -> list[tuple[str, int]]:
    """The pieces between separator lines, each with the number of lines before it."""
    pieces, line_offset = [], 0
    for piece in re.split(rf"(?m)^[ \t]*{SEPARATOR}[ \t]*$", text):
        pieces.append((piece, line_offset))
        line_offset += piece.count("\n")
    return pieces


def _kernel_module(source: str, filename: str, name: str | None) -> ModuleOp:
    """The IR of a kernel in a Python file. `name` may be dotted, as in `Renderer.shade`."""
    found: Any = _import(source, filename)
    kernels = [key for key, value in vars(found).items() if _is_kernel(value)]
    hint = f"Its kernels are: {', '.join(kernels)}." if kernels else "It has no kernel at its top level."
    if name is None:
        raise Error("name the kernel to compile with --kernel", hint=hint)
    for part in name.split("."):
        found = getattr(found, part, None)
    if not _is_kernel(found):
        raise Error(f"the file has no kernel named {name!r}", hint=hint)
    module: ModuleOp = found.module_from_annotations()
    return module


def _is_kernel(value: object) -> bool:
    return hasattr(type(value), "module_from_annotations")


def _import(source: str, filename: str) -> types.ModuleType:
    """Run a Python file as a module, so not its `__main__` block. What it prints goes to standard error."""
    module = sys.modules["__kopt__"] = types.ModuleType("__kopt__")
    module.__file__ = filename
    sys.path.insert(0, os.path.dirname(os.path.abspath(filename)))
    sys.argv = [filename]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            exec(compile(source, filename, "exec", dont_inherit=True), vars(module))
    except SyntaxError as error:
        frame = Frame(error.filename or filename, error.lineno or 1, error.offset or 1)
        raise Error(f"{type(error).__name__}: {error.msg}", [frame]) from error
    except (Exception, SystemExit) as error:
        if isinstance(error, Error) and error.frames:
            raise
        ours = [entry for entry in traceback.extract_tb(error.__traceback__) if entry.filename == filename]
        frames = [Frame(filename, entry.lineno or 1, (entry.colno or 0) + 1) for entry in ours[-1:]]
        raise Error(f"running the file raised {type(error).__name__}: {error}", frames) from error
    return module


def _print_listing(pipelines_wanted: bool) -> None:
    from kerngrad.lowering import pipelines

    if pipelines_wanted:
        rows = {
            name: ",".join(p.name for p in pipelines.parse_pipeline(name)) for name in pipelines.PIPELINES
        }
    else:
        rows = {
            name: (inspect.getdoc(cls) or "").partition("\n")[0] for name, cls in pipelines.PASSES.items()
        }
    width = max(map(len, rows))
    for name, summary in sorted(rows.items()):
        print(f"{name:{width}}  {summary}")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = _parse_arguments(argv)
    driver = Driver(options)
    try:
        if options.list_passes or options.list_pipelines:
            _print_listing(options.list_pipelines)
        else:
            driver.run()
        sys.stdout.flush()
    except Error as error:
        driver.report(error)
    except UnicodeEncodeError as error:
        driver.report(Error(f"standard output cannot encode the result as {error.encoding}; use -o"))
    except OSError as error:
        # Python would fail again when it flushes standard output at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # as in `kopt ... | head`
            driver.report(Error(f"cannot write the output: {error.strerror}"))
    except KeyboardInterrupt:
        return 130
    return int(driver.failed)


if __name__ == "__main__":
    sys.exit(main())
