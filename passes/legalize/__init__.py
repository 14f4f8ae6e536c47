"""Passes that restate ops in the forms that later passes expect.

    random, bounds, products     random numbers as arithmetic, bounds checks, and products that must not wrap
    updates, ordering, atomics   sums written as a load and a store, fences, and needless atomics
    cast_bits                    float ops that are written as bit work
    singular, strong_zero        autodiff's own ops, once it has finished
    compare_and_store            the tangent of an overwriting atomic, as a critical section
    descending                   the reverse order of a sequential adjoint's threads
    isnan, arithmetic            tests for special values, Python's division, and saturating conversions

It may import `language`, `protocol`, `dialects`, xDSL, and other modules of `passes` if that makes no cycle.
"""
