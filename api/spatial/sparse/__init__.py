"""Sparse grids, whose launches expand into ordinary launches on a pool of blocks and a tree.

    grid            `kg.SparseGrid`, whose memory is a `pool`
    topology        which blocks are active, and the arrays that tell a kernel
    launching       activates the blocks that a launch writes, with the help of `kernels`

It may import `language`, `protocol`, `runtime`, `arrays`, `jit` and `autograd`.
"""
