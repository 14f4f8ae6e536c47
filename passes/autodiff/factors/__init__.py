"""The derivatives of `svd` and `eigh`, at repeated values too.

When the matrix changes, each pair of vectors makes a *turn*, a Givens rotation in their plane, by a change
over the gap between their values. So at repeated values the vectors have no derivative. A value that does not
depend on how they were chosen has one: the part of it that the gap divides vanishes with the gap, and the
quotient has a limit.

    differentiate   the pass, which runs before each differentiation
    frame           the matrix's change in the basis of its vectors, the turns, and their quotients
    products        `U @ diag(g) @ transpose(V)` and its like, whose quotients are divided differences of g
    invariants      the same quotients for any code, which serves the second and higher orders
    slices          forward mode over the ops between a decomposition and a value, which gives the limits
    large/          the frame and the products of a large matrix, in ops on whole tensors

It may import `language`, `protocol`, `dialects`, xDSL, and other modules of `passes` if that makes no cycle.
"""
