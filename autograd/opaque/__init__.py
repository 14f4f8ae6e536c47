"""Checks of opaque functions: those of a `CustomOp`, a `torch_op` or a `jax_op`, which no block looks into.

    host_floats     tells whether a `CustomOp` has left its rules floats that it computed on the host
    monitor         refuses a derivative that would pass in or out through a captured array
    reachable       the Python values that a function can reach
    staging         refuses reads of what a `jax_op` only seemed to write while JAX staged it
    trace           a digest of one run's commands, by which a later run is seen to do the same

It may import `language`, `protocol`, `runtime`, `arrays`, `jit` and the rest of `autograd`.
"""
