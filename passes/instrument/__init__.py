"""Instrumentation: variants of a kernel that find something out about a launch.

    inspector, lists   where a launch is about to write, and the list in which it says so
    races              an instrumented run of some threads, which finds races
    check_nan          an adjoint that reports the line from which a NaN or an infinity comes

It may import `language`, `protocol`, `dialects`, xDSL, and other modules of `passes` if that makes no cycle.
"""
