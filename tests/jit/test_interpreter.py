"""The settings that speed up the compiler leave the interpreter as it was."""

import dataclasses
import gc
import inspect
import weakref

import pytest

from kerngrad.jit import interpreter
from kerngrad.jit.interpreter import collector_paused, lazy_dataclass_methods

pytestmark = pytest.mark.cpu_only


def test_a_dataclass_with_lazy_methods_is_like_any_other():
    before = dict(vars(dataclasses))
    with lazy_dataclass_methods():

        @dataclasses.dataclass(frozen=True, order=True)
        class Point:
            """Has a docstring, as the compiler's classes do."""

            __module__ = "kerngrad.jit.interpreter"
            x: int
            y: int = 2

    class Derived(Point):
        pass

    assert vars(dataclasses) == before
    assert Derived(1) == Derived(x=1, y=2) != Point(1) and Point(1) < Point(2)
    assert repr(Point(1)).endswith("Point(x=1, y=2)") and hash(Point(1)) == hash((1, 2))
    assert list(inspect.signature(Point).parameters) == ["x", "y"]
    assert inspect.isfunction(vars(Point)["__init__"]) and "__init__" not in vars(Derived)
    with pytest.raises(dataclasses.FrozenInstanceError):
        Point(1).x = 3


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was(enabled):
    gc.enable() if enabled else gc.disable()
    try:
        with pytest.raises(KeyboardInterrupt), collector_paused():
            assert not gc.isenabled()
            raise KeyboardInterrupt
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_garbage_that_compiles_leave_is_collected_in_the_end(monkeypatch):
    class Cycle:
        def __init__(self):
            self.itself = self

    gc.unfreeze()
    monkeypatch.setattr(interpreter, "_unexamined", 0)
    monkeypatch.setattr(interpreter, "_program_freezes", False)
    monkeypatch.setattr(interpreter, "_MOST_UNEXAMINED", 1000)
    users = weakref.ref(Cycle())
    with collector_paused():
        ours = weakref.ref(Cycle())
    assert users() is None and ours() is not None
    with collector_paused():
        for _ in range(2000):
            Cycle()
    assert ours() is None


def test_what_the_program_has_frozen_stays_so():
    gc.freeze()
    with collector_paused():
        pass
    assert gc.get_freeze_count()
