"""What the compiler needs to know of a CPU, from LLVM's list of its features."""

import functools


def lanes(features: str) -> int:
    """The number of f32 values in the widest vector register."""
    present = features.split(",")
    return 16 if "+avx512f" in present else 8 if "+avx" in present else 4


def registers(features: str) -> int:
    """The number of vector registers. Only an x86 has fewer than 32, and each of those has SSE2."""
    present = features.split(",")
    return 16 if "+sse2" in present and "+avx512f" not in present else 32


def has_quick_gathers(features: str) -> bool:
    """Whether a gather is no slower than a load for each lane.

    That is so from Zen 4 and Sapphire Rapids on, which brought bfloat16 too. Intel's earlier AVX-512 has had
    its gathers slowed by the microcode against Gather Data Sampling.
    """
    return "+avx512bf16" in features.split(",")


def has_fma(features: str) -> bool:
    """Whether the CPU has a fused multiply-add. Only an x86 may lack it, and then its list says so."""
    return "-fma" not in features.split(",")


@functools.cache
def of_host() -> str:
    """LLVM's list of this machine's features, or an empty one if it cannot tell."""
    import llvmlite.binding as llvm

    try:
        return str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot ask on every system
        return ""
