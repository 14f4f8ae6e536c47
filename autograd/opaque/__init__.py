"""Checks of opaque functions: those of a `CustomOp`, a `torch_op` or a `jax_op`, which no block looks into.

    monitor         refuses a derivative that would pass in or out through a captured array
    staging         refuses reads of what a `jax_op` only seemed to write while JAX staged it
    trace           a digest of one run's commands, by which a later run is seen to do the same

It may import `language`, `protocol`, `runtime`, `arrays`, `jit` and the rest of `autograd`.
"""
