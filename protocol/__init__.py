"""Plain data that the compiler and the host share. It needs no xDSL, so a cache hit imports none.

    requests        what the host may ask the compiler
    expressions     whole-array expressions, which the frontend takes in place of a kernel's source
    summaries       what the compiler reports about memory and derivatives; `index_expr` has their indices
    code            targets, signatures, assumptions and compiled code
    nests           a kernel as a loop nest, and the schedules that a launch may choose for it
    layout          what code may assume of an array; `sparse_layout` and `cuda_abi` are further agreements
    reports         what a running kernel tells the host; `sums` bounds the rounding of f32 sums

It may import `language`.
"""
