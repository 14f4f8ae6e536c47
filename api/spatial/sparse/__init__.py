"""Sparse grids, made of ordinary arrays, so that tapes and devices need to know nothing about them.

grid        `kg.SparseGrid`: a pool of blocks
topology    which blocks are active, and the arrays that tell a kernel
launching   how a launch activates the blocks that it writes
compiling   the kernels that are derived from the user's for that
"""
