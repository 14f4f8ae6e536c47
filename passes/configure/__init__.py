"""Passes that record in a kernel what its launcher knows or wants. They start the pipeline of a variant.

    activity, aliasing, disjoint   which arrays are differentiated, overlap, or have no colliding stores
    prints                         silences a kernel that runs in addition to the user's launch
    sequential                     makes the threads run in order, for deterministic mode
    standalone                     makes a derived kernel the source of other variants
    positions                      options that name arrays by position

It may import `language`, `protocol`, `dialects`, xDSL, and other modules of `passes` if that makes no cycle.
"""
