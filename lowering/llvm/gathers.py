"""Gathers by the instructions of AVX-512, for the CPUs on which those are quick.

They take about as long as a load for each lane, but need no dummy record, and a fiftieth of the code.
"""

from itertools import permutations

from xdsl.dialects import llvm

from kerngrad.dialects import llvmx
from kerngrad.dialects.base import Op, Value
from kerngrad.dialects.types import f32, f64, i32, i64, info, with_lanes
from kerngrad.lowering.llvm import simd
from kerngrad.lowering.llvm.builder import LLVMBuilder, signless

_INTRINSICS = {(32, 32): "dps", (32, 64): "dpd", (64, 32): "qps", (64, 64): "qpd"}
"""The suffix of each gather, by the bits of its indices and of what it loads."""


def suits(lanes: int, bits: int, scalars: int) -> bool:
    """Whether a gather of records of so many scalars has an instruction. Two of 32 bits move as one of 64."""
    return lanes >= 8 and bits >= 32 and bits * scalars <= 64


def load(b: LLVMBuilder, op: Op, address: Value, mask: Value) -> list[Value]:
    """Convert a `simd.load`."""
    type = signless(op.outputs[0].type)
    _, bits, lanes = info(type)
    if address.type is i64 or not suits(lanes, bits, len(op.outputs)):
        return simd.load(b, op, address, mask)
    base, indices, scale = _decomposed(b, address)
    element = f32 if bits * len(op.outputs) == 32 else f64
    if info(indices.type).bits == 32 and lanes * info(element).bits < 512:
        indices = b.op(llvm.SExtOp, indices, type=address.type)
    sizes = info(indices.type).bits, info(element).bits
    width, name = 512 // max(sizes), f"llvm.x86.avx512.mask.gather.{_INTRINSICS[sizes]}.512"
    zeros, factor = b.constant(0.0, with_lanes(element, width)), b.constant(scale, i32)
    pairs = zip(b.split(indices, width), b.split(mask, width), strict=True)
    whole = b.concatenate([b.intrinsic(name, zeros, b.pointer(base), *pair, factor) for pair in pairs])
    whole = b.bit_cast(whole, with_lanes(type, lanes * len(op.outputs)))
    if len(op.outputs) == 1:
        return [whole]
    return [b.pick(whole, range(n, 2 * lanes, 2)) for n in range(2)]


def _decomposed(b: LLVMBuilder, addresses: Value) -> tuple[Value, Value, int]:
    """Some addresses as a scalar plus a vector times a scale, with the narrowest vector that can be found."""
    base, scale = b.constant(0, i64), 1
    while isinstance(total := addresses.owner, llvm.AddOp):
        for x, y in permutations(total.operands):
            if isinstance(x.owner, llvmx.SplatOp):
                base, addresses = b.plus(base, x.owner.operands[0]), y
                break
        else:
            break
    if isinstance(product := addresses.owner, llvm.MulOp) and b.known.get(product.rhs) in (2, 4, 8):
        addresses, scale = product.lhs, int(b.known[product.rhs])
    if isinstance(wide := addresses.owner, llvm.SExtOp) and info(wide.arg.type).bits == 32:
        addresses = wide.arg
    return base, addresses, scale
