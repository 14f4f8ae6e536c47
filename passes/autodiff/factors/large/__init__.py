"""The derivatives of `svd` and `eigh` for a large matrix, whose code does not grow with its size.

    frame       all turns at once, as the entries of matrices
    forms       the tensors that are linear or quadratic in the vectors, column by column
    components  the tensors that take the columns one by one, as polynomials
    products    their sums over all columns, each of which is a linear map of `U @ diag(g) @ transpose(V)`

It may import `language`, `protocol`, `dialects`, xDSL, and other modules of `passes` if that makes no cycle.
"""
