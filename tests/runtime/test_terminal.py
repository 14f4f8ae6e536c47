"""A long compile shows one line on a terminal, and erases it."""

import io
import logging
import re
import sys
import time

import pytest

import kerngrad as kg
from kerngrad.runtime import terminal

pytestmark = pytest.mark.cpu_only


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Cell(io.StringIO):
    __module__ = "ipykernel.iostream"


def screen(text):
    """The lines that a terminal shows in the end."""
    lines = []
    for line in text.split("\n"):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        lines.append(shown.rstrip())
    return lines


@pytest.fixture
def stderr(monkeypatch, tmp_path):
    monkeypatch.setenv("KERNGRAD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(terminal, "_compiles", terminal._Compiles())

    def install(kind, delay):
        monkeypatch.setattr(terminal, "DELAY", delay)
        monkeypatch.setattr(sys, "stderr", stream := kind())
        return stream

    return install


def differentiate():
    @kg.kernel
    def cube(x: kg.Array[float]):
        x[kg.tid()] **= 3

    x = kg.ones(1, requires_grad=True)
    with kg.Tape() as tape:
        cube[1](x)
    tape.backward(x)


@pytest.mark.parametrize("kind", [Terminal, Cell])
def test_the_line_names_each_step_and_makes_way_for_the_log(stderr, kind, caplog, monkeypatch):
    stream = stderr(kind, 0)
    caplog.set_level(logging.INFO, "kerngrad")
    monkeypatch.setattr(logging.getLogger("kerngrad"), "handlers", [logging.StreamHandler(stream)])
    differentiate()
    for step in "frontend", "primal", "adjoint":
        assert re.search(rf"\rkerngrad: compiling cube \({step}\), \d+ s", stream.getvalue())
    assert screen(stream.getvalue()) == [*caplog.messages, ""]


@pytest.mark.parametrize(("kind", "delay"), [(io.StringIO, 0), (Terminal, 1000)])
def test_a_file_or_a_short_compile_gets_nothing(stderr, kind, delay):
    stream = stderr(kind, delay)
    differentiate()
    assert stream.getvalue() == ""


def test_the_line_appears_amid_a_step_and_goes_on_an_error(stderr):
    stream, deadline = stderr(Terminal, 0.05), time.monotonic() + 60
    with pytest.raises(KeyboardInterrupt), terminal.showing_compile("slow"):
        while not stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
        raise KeyboardInterrupt
    assert "compiling slow" in stream.getvalue() and screen(stream.getvalue()) == [""]


def test_a_closed_terminal_stops_nothing(stderr):
    stderr(Terminal, 0).close()
    differentiate()
