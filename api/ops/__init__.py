"""Whole-array expressions. They are DAGs of operations on elements, and each launch is a kernel made of one.

The frontend evaluates an operation as it would in a kernel's source. So types, derivatives, devices and the
code cache are those of any kernel, and no rule is repeated here.

    elementwise     operators, built-ins and `kg.map`; `reductions` and `gathering` have the rest
    products        `@` of arrays of numbers, whose values and derivatives `gemm` computes
    operands        what may stand in an expression; `inference` gives the type of an operation on that
    fusion          defers operations, and decides what each launch computes and what it stores
    folding         does arithmetic on 0-d arrays in Python, where nothing needs a launch
    launching       the DAG, and its launch; `broadcasting` lays its operands over the axes of that
    stencils        shifted slices of one array, which a kernel takes as one
    host_calls      calls that Python makes of a `@kg.func` with rules, and `host_gradients` of `kg.grad`

It may import `language`, `protocol`, `runtime`, `arrays`, `jit` and `autograd`.
"""
