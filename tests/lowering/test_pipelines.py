"""What must hold for every pass and every stage of the named pipelines."""

import re
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from kerngrad.dialects import kernel as k
from kerngrad.dialects import machine, simd
from kerngrad.dialects import tensor as t
from kerngrad.dialects.interfaces import UNKNOWN_EFFECTS
from kerngrad.dialects.text import parse_module, print_module
from kerngrad.language.errors import Error
from kerngrad.lowering import pipelines, targets
from kerngrad.passes.autodiff import elementwise
from kerngrad.passes.autodiff.registry import REGISTRY, Registry
from kerngrad.passes.autodiff.rules import RULES
from kerngrad.passes.verify.kernel import verify

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[2]

TYPES = """
!floats = !kernel.array<f32[?], [4]>
!points = !kernel.array<f32[?, 2], [8, 4]>
!table = !kernel.array<f64[?, ?], [?, 8]>
"""

KERNELS = {
    "gathers_and_bits": """
        kernel.func @f(%x: !points, %index: !kernel.array<i32[?], [4]>, %loss: !kernel.array<f32[], []>) {
          %i = kernel.thread_id {axis = 0} : i32
          %j = kernel.load %index[%i] : i32
          %row = kernel.mod %j, %i : i32
          %a, %b = kernel.load %x[%row] : f32, f32
          %bad = kernel.isnan %a : i1
          %v = kernel.if %bad : f32 {
            kernel.print %i, %a {message = "thread {} saw {}"}
            kernel.yield %b
          } else {
            %mask = kernel.constant 0x7fffffff : i32
            %bits = kernel.bit_cast %a : i32
            %cleared = kernel.and %bits, %mask : i32
            %size = kernel.bit_cast %cleared : f32
            %e = kernel.exp %size : f32
            kernel.yield %e
          }
          kernel.accumulate %loss[], %v
          kernel.yield
        }""",
    "loop_through_memory": """
        kernel.func @f(%x: !table, %y: !table, %limit: f64) attributes {rank = 2} {
          %i = kernel.thread_id {axis = 0} : i32
          %j = kernel.thread_id {axis = 1} : i32
          %last = kernel.loop %trip < %j (%s = %limit) {
            %v = kernel.load %x[%i, %j] : f64
            %next = kernel.mul %s, %v : f64
            kernel.store %x[%i, %j], %next
            %go = kernel.lt %next, %limit : i1
            kernel.yield %go, %next
          }
          kernel.store %y[%i, %j], %last
          kernel.yield
        }""",
    "collisions": """
        kernel.func @f(%x: !floats, %y: !floats, %best: !floats, %n: !kernel.array<i32[], []>) {
          %i = kernel.thread_id {axis = 0} : i32
          %v = kernel.load %x[%i] : f32
          %slot = kernel.atomic %n[], %i {kind = "add"} : i32
          kernel.store %y[%slot], %v
          %old = kernel.atomic %best[%slot], %v {kind = "max"} : f32
          kernel.yield
        }""",
}

PIPELINES = ["reverse,finish,cpu{lanes=4}", "record,finish,cpu{lanes=4}", "reverse,finish,cuda"]


@cache
def stages(kernel, pipeline):
    """The name of each pass that changes the IR, and the text after it."""
    module, texts = parse_module(TYPES + KERNELS[kernel]), {}

    def after(done, seconds):
        texts.setdefault(print_module(module, locations=True), done.name)

    pipelines.run(pipeline, module, verify=True, after=after)
    return [(name, text) for text, name in texts.items()]


@pytest.mark.parametrize("name", pipelines.PASSES)
def test_pass_has_a_lit_file_that_runs_it(name):
    assert pipelines.PASSES[name].name == name
    (path,) = (ROOT / "lit").rglob(f"{name}.mlir")
    text = path.read_text()
    assert re.search(rf"RUN: kopt .*-p '?([\w,-]+,)?{name}(?![\w-]).*filecheck", text)
    assert "expected-error" in text


@pytest.mark.parametrize("kernel", KERNELS)
def test_every_stage_parses_back_and_can_be_finished(kernel):
    # The pipelines have their first stages in common.
    for text, name in {text: name for each in PIPELINES for name, text in stages(kernel, each)}.items():
        module = parse_module(text)
        verify(module)
        assert print_module(module, locations=True) == text, name
        finished = targets.to_llvm(module)
        llvm.parse_assembly(finished).verify()
        assert "__nv_" not in finished or "ptx_kernel" in finished, f"after {name}, CPU code calls libdevice"


def test_lit_round_trip_has_every_op():
    written = set(re.findall(r"kernel\.\w+", "".join(map(Path.read_text, ROOT.glob("lit/dialects/kernel*")))))
    assert {op.name for op in k.Kernel.operations} <= written
    written = set(re.findall(r"tensor\.\w+", (ROOT / "lit/dialects/tensor.mlir").read_text()))
    assert {op.name for op in t.Tensor.operations} <= written


def test_every_op_has_a_verdict_on_its_derivatives():
    # No mode meets these: `promote-arrays` comes before, and `lower-tensors` after.
    unseen = {t.AllocOp, t.FillOp, t.AccumulateOuterOp}
    assert set(REGISTRY.activity) == {*k.Kernel.operations, *t.Tensor.operations} - unseen


@pytest.mark.parametrize("missing", ["tangent", "adjoint"])
def test_an_op_that_passes_derivatives_needs_a_verdict_in_both_modes(missing):
    verdicts = {"tangent": elementwise.tangent, "adjoint": elementwise.adjoint, missing: None}
    with pytest.raises(ValueError, match=r"would drop the derivative of kernel\.add"):
        Registry().define(k.AddOp, activity=elementwise.activity, **verdicts)


def test_every_op_declares_its_effects():
    every = [*t.Tensor.operations, *k.Kernel.operations, *machine.Machine.operations, *simd.Simd.operations]
    unknown = {op for op in every if op.EFFECTS is UNKNOWN_EFFECTS}
    assert unknown == {k.FuncOp, machine.CallOp, machine.CallbackOp}  # These really may do anything.


def test_every_float_op_has_a_term_for_each_operand():
    ops = [op for op in k.Kernel.operations if issubclass(op, k.ElementwiseOp)]
    assert set(RULES) == {op for op in ops if "f" in op.KINDS and not op.PREDICATE}
    for op, row in RULES.items():
        operands = len(op.get_irdl_definition().operands)
        assert len(row) == operands, op.name
        assert all(term.__code__.co_argcount == 2 + operands for term in row if term), op.name


@cache
def levels():
    """One kernel at each level, on its way to each target."""
    source = parse_module(TYPES + KERNELS["gathers_and_bits"])
    wanted = ["autodiff-reverse", "lower-accesses", "vectorize", "lower-arrays", "map-to-workers"]
    wanted += ["map-to-grid", "lower-control-flow", "convert-to-llvm"]
    lowered = [stage for pipeline in PIPELINES[::2] for stage in stages("gathers_and_bits", pipeline)]
    return [source, *map(parse_module, dict.fromkeys(text for name, text in lowered if name in wanted))]


@pytest.mark.parametrize("name", pipelines.PASSES)
def test_pass_works_or_gives_a_located_error_at_any_level(name):
    for level in levels():
        module = level.clone()
        try:
            pipelines.run(name, module)
        except Error as error:
            assert error.frames, error.message
        else:
            verify(module)
