"""Lowering for the CPU: threads as SIMD lanes on a pool of workers.

    math/                    mathematical functions as polynomials
    library                  the same as functions, which are compiled once for all kernels
    narrow, width            which axis the lanes lie along, and how many there are
    waterfall                loops in which a value that most lanes share is uniform
    trips                    loops whose trips are the lanes, for one thread at a time
    vectorize, vectorizer    the pass, and its engine for control flow
    lanes, lane_rules        the vectorizer's state, and its rules for the other ops
    products                 the sum of the lanes' outer products, as a matrix product
    callees                  masked vector versions of functions
    addressing, rows         vector accesses, and caches for threads that walk along rows
    streams                  loads that run ahead along a ragged row
    prefetch                 software prefetching of the next group's rows
    atomics                  a test that spares most atomic minima and maxima
    compaction, regrouping   which loop packs its remaining threads into full groups, and the code for that
    interiors                a second body without the tests of a border, for the trips that pass them
    lane_sums                a cache of sums that have not been reduced over the lanes yet
    workers, polling         the loops of a pool worker, and the polls that make them interruptible
    invariants               loop-invariant code motion
    partial_sums             how a deterministic worker combines the totals of its chunks
    features, codegen        what a CPU offers, and machine code from LLVM text

It may import `language`, `protocol`, `dialects`, `passes`, the shared modules of `lowering`, xDSL and
llvmlite.
"""
