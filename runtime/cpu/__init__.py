"""The CPU as a device.

    device          `CpuDevice`, whose memory comes from the `allocator`
    jit             links object code into the process
    executable      launches compiled code, with private copies for sums where `privatization` pays
    packing         the temporary arrays of a launch, such as transposed copies of its operands
    partition       the chunks of a launch in deterministic mode
    command_list    the jobs that a graph replays
    strided         strided copies and sums as jobs
    slots           where native code finds the attributes of Python objects
    pool            the thread pool, which is C in `native/`

It may import `language`, `protocol` and the rest of `runtime`.
"""
