"""The last steps, which both targets share: to xDSL's llvm dialect, and from there to LLVM's own text.

    convert, builder            the pass, and the builder of LLVM instructions
    arithmetic, machine, simd   the rules for element-wise ops, scalar accesses and calls, and vector ops
    gathers                     gathers by the instructions of AVX-512
    emit, loading               LLVM's text, and the checks before LLVM reads it
    frames                      the stack memory that a function needs

It may import `language`, `protocol`, `dialects`, xDSL and llvmlite.
"""
