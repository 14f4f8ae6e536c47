"""Spatial data structures, made of ordinary arrays and kernels, so that tapes need know nothing about them.

    hashgrid        `kg.HashGrid`, for neighbour queries
    sparse/         `kg.SparseGrid`

It may import `language`, `protocol`, `runtime`, `arrays`, `jit` and `autograd`.
"""
