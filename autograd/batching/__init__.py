"""Runs a function that is written for one slice on a whole batch at once, for `vmap`.

    recorder   shows the function arrays of one slice, and rewrites its commands into commands on the batch
    launches   the launch of a kernel over all slices
    draws      the random numbers of each slice

It may import `language`, `protocol`, `runtime`, `arrays`, `jit` and the rest of `autograd`.
"""
