"""Whole-array expressions. Each operation writes a few lines of the kernel language and launches them.

So types, derivatives, devices and the code cache are those of any kernel, and no rule is repeated here.

    elementwise     operators, built-ins and `kg.map`; `reductions` and `gathering` have the rest
    operands        what may stand in an expression; `broadcasting` lays it over the axes of a launch
    launching       makes a kernel of the code for one element
    host_calls      calls that Python makes of a `@kg.func` with rules, and `host_gradients` of `kg.grad`

It may import `language`, `protocol`, `runtime`, `arrays` and `jit`.
"""
