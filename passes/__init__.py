"""Analyses and passes on the kernel dialect, before it is lowered. `lowering/pipelines.py` orders them.

    analysis/     facts about a kernel: accesses, activity, liveness, uniformity and others
    verify/       the verifier, and the refusals of differentiation
    configure/    record in a kernel what its launcher knows or wants
    tensors/      take whole vectors and matrices, and local arrays, down to scalars
    legalize/     restate ops in the forms that later passes expect
    optimize/     make a kernel faster
    nests/        loop nest optimization: distribution, interchange, packing and unroll-and-jam
    autodiff/     forward and reverse mode
    instrument/   variants that inspect a launch: its writes, its races and its NaNs
    sparse/       sparse grids as ordinary arrays
    batching      one launch for all the slices of a batch
    summaries     the summaries of a kernel's memory use and activity that the host keeps
    summation     blocked and compensated f32 sums, which autodiff and `plan-accumulation` both build

It may import `language`, `protocol`, `dialects` and xDSL.
"""
