"""What kernels are written with: types, built-ins, functions and errors.

    types, values                         the types, and their values on the host
    function, gradient                    what `@kg.func`, `kg.grad`, `kg.jacfwd` and `kg.hessian` make
    intrinsics                            the built-ins that the frontend implements
    library/, neighbours                  the built-ins that are written in the kernel language
    captures                              what a compilation reads from Python, and when its code is valid
    sources, bytecode, annotations        a function's text and its annotations
    errors                                the exceptions, and how they show the user's source
    pickling, lazy                        helpers: pickling a decorated function, and a cached property

It may import NumPy, and no other layer.
"""
