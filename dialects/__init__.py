"""The IR: types, ops and their verifiers, and the tools that build and rewrite it.

    tensor/                the dialect of whole vectors and matrices, which the frontend gives
    kernel/                the dialect of one thread's program, in which autodiff works
    machine, simd, llvmx   the dialects below it: addresses, vectors, and what xDSL's llvm dialect lacks
    base, interfaces       what all ops share, and how each declares its effects and its legal stages
    types, locations       interned types, and the user's source location on every op
    builder, folding       the one way to make ops, with constant folding and CSE
    creation               what the builders call in place of xDSL's slower constructor
    arena                  frees dead ops, in place of Python's slower collector
    expr                   values with Python's operators, for formulas
    rewriting              the base classes of passes, and the two ways to change a function
    text                   printing and parsing

It may import `language`, `protocol` and xDSL.
"""
