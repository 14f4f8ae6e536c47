"""Differentiation: two engines, and for each construct of the IR the rules that they apply.

    registry                        every op's activity, tangent and adjoint
    forward, tangents               forward mode: the pass, and the state on which its rules work
    reverse, sweep                  reverse mode: the pass, and the engine that replays and reverses a block
    rules, elementwise              the table of partial derivatives, and its use in both modes
    tensors                         the rules of parts, products and sums of whole tensors
    branches, loops, calls          the rules of control flow
    memory, local_slots, winners    the rules of arrays, of locals, and of atomics that overwrite
    custom, linear, singular        the user's own rules, and points that have no derivative
    carried, choices, checkpoints   what a loop carries, and the ways to get it back in the adjoint
    free_sums, kept_sums            accurate sums of cotangents over long loops
    conflicts, residuals            before a mode: elect one writer, and save what cannot be recomputed
    gradient, factors/, detach      `kg.grad`, the derivatives of `svd` and `eigh`, and `kg.no_grad`

It may import `language`, `protocol`, `dialects`, xDSL, and other modules of `passes` if that makes no cycle.
"""
