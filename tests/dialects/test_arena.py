"""An arena frees dead ops with no help from the garbage collector, and leaves live ones as they were."""

import gc
import weakref

import pytest
from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.arena import Arena, discard
from kerngrad.dialects.base import producer
from kerngrad.dialects.builder import Builder, kernel_module
from kerngrad.dialects.locations import UNKNOWN
from kerngrad.dialects.text import print_module
from kerngrad.dialects.types import f32

pytestmark = pytest.mark.cpu_only


def test_only_what_is_in_a_module_stays():
    arena, b = Arena(), Builder(Block(arg_types=[f32]))
    gc.disable()
    try:
        with arena:
            live = b.op(k.SinOp, x := b.entry.args[0])
            with b.inside(Block()):  # It is abandoned, with its uses of live values.
                dead = weakref.ref(producer(b.op(k.AddOp, b.op(k.CosOp, live), x)))
                b.yield_()
            b.yield_()
            module = kernel_module("f", 1, b.entry, ["x"], UNKNOWN)
            text, live, b = print_module(module), weakref.ref(producer(live)), None
        assert dead() is None and print_module(module) == text
        assert [use.operation for use in x.uses] == [live()] and live().output.first_use is None
        with arena:
            discard(module)
        assert x.first_use is None and not live().results
    finally:
        gc.enable()
