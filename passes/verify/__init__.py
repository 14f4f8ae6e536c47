"""Passes that change nothing and refuse what is wrong.

    kernel           the verifier: types, structure, stages and SSA dominance
    differentiable   the user's code through which a derivative cannot pass
    custom           what a custom derivative rule must satisfy

It may import `language`, `protocol`, `dialects`, xDSL, and other modules of `passes` if that makes no cycle.
"""
