"""The passes that take the tensor dialect down to scalars.

    promote      local arrays become tensors, by SSA construction
    scalarize    scalar replacement of small tensors, before autodiff
    sink         loads of large tensors move to their uses, for the sake of the adjoint
    split        accesses of large tensors become loops, for the passes that need single scalars
    lower        large tensors become loops over locals, after autodiff
    lifetimes    when `lower` may fuse a tensor, or update it in place
    views        how `lower` reads a tensor's components without a copy
    products     how `lower` blocks matrix products

It may import `language`, `protocol`, `dialects`, xDSL, and other modules of `passes` if that makes no cycle.
"""
