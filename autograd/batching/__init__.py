"""Runs a function that is written for one slice on a whole batch at once, for `vmap`.

    batch         which of the function's buffers stand for buffers with all slices
    recorder      rewrites the commands of one slice into commands on the batch
    launches      the launch of a kernel over all slices
    captured      how the slices can write to a captured array, by privatization or by a reduction
    draws         the random numbers of each slice
    inner_blocks  puts a `Tape` or a `FwdMode` of the function's own beneath the batch
    custom_ops    a `CustomOp` on the batch, whose rules call those of one slice

It may import `language`, `protocol`, `runtime`, `arrays`, `jit` and the rest of `autograd`.
"""
