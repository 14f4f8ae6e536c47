"""Python to the kernel dialect.

The frontend is a partial evaluator over the syntax tree. It computes what is known at compile time, and
emits scalar ops for the rest: every call is inlined, and vectors, matrices and structs are taken apart.

    compile.py                            the entry point
    terms, promotion, operators, arrays   what expressions evaluate to, and the ops on those
    scope, branches, templates            the variables of one inlined call, and how paths merge
    expressions, places, statements,
    updates, loops, calls, methods,
    static, text                          one construct of Python each
    liveness                              writes to copies that nothing reads
    constructors, intrinsics, python,
    sequences                             the rules of built-ins
    captures, source, emitter             the host's objects, the function's text, and the IR being built
"""
