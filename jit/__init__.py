"""From `kernel[dim](*args)` to a submitted `KernelLaunch`, with whatever compiling that takes.

    kernel          `@kg.kernel`; `inspection` has its `lower` and `explain`
    dispatch        finds the specialization for some arguments, and `guards` tests for the last one quickly
    expressions     the same for array expressions, and the types of their steps
    program         a specialization's IR. It sends requests to the compiler, and caches the results
    interpreter     pauses the garbage collector for a compile, and speeds up the compiler's import
    precompile      has variants compiled on other cores, before a launch needs them
    launcher        checks a launch and submits it, with `aliasing`, `rng`, `race_check` and `monitoring`
    binding         what launches of the same shapes share, such as the proofs of `analysis/`
    variants        picks the compiled version whose assumptions a launch has proved
    distribution    runs a large launch as several, if its reductions are quicker in nests of their own
    launch          the command; `workspace` allocates the extra arrays of its variants
    domains         the interface of sparse grids
    shape_inference a recorder that drops launches

It may import `language`, `protocol`, `runtime` and `arrays`, and on a cache miss `frontend` and `compiler`.
"""
