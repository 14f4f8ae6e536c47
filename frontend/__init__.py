"""Python to the kernel dialect.

The frontend is a partial evaluator over the syntax tree. It computes what is known at compile time, and emits
ops for the rest. Functions are kept, as are whole vectors and matrices, and structs undergo scalar
replacement. It builds SSA form directly, with the results of `if` and loop ops in place of phi nodes.

    compile, whole_arrays                 the entry points: for a kernel, and for an array expression
    terms, promotion, operators, arrays,
    slices, tensors                       what expressions evaluate to, and the ops on those
    scope, branches, treedefs, cells      the variables of one call, how paths merge, and what closures share
    expressions, places, statements,
    updates, loops, calls, methods,
    closures, comprehensions, matching,
    records, enums, static, text          one construct of Python each
    callables, recursion                  the host's functions that have no decorator, and calls in progress
    outlining, merging                    a body for each signature of a function, and one for like bodies
    constructors, intrinsics, python,
    sequences, ufuncs, markers, sparse,
    local_arrays                          the rules of built-ins
    custom, gradient, operands            `defjvp` and `defvjp`, `kg.grad` and its kin, and their operands
    liveness, ties                        dead writes to copies, and the derivative of a running extreme
    source, names, patterns               a function's text, its scopes, and `match` as `if`
    captures, emitter                     the host's objects, and the IR being built

It may import language, protocol, dialects and xDSL.
"""
