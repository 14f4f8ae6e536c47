"""Sparse grids, which the frontend takes for dense arrays, become ordinary arrays here.

    lower       the pass, which turns each access into a look-up and an access to a pool of blocks
    structure   the code that finds, requests and inserts blocks

It may import `language`, `protocol`, `dialects`, xDSL, and other modules of `passes` if that makes no cycle.
"""
