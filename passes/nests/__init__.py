"""Loop nest optimization for the CPU. A launch chooses each pass's options: see `protocol/nests.py`.

    promote        a parallel loop as one more axis of the launch
    reductions     finds the `+=` that could have a nest of their own, and what that would compute
    distribute     the two halves of loop distribution: the kernel without a reduction, and that by itself
    interchange    the order of the launch's axes, and the one that lanes lie along
    jam            unroll-and-jam of threads, which blocks a sum of products for registers
    pack           layouts in which an operand is contiguous along the lanes
    profile        the description of a kernel from which a launch chooses those three

It may import `language`, `protocol`, `dialects`, xDSL, and other modules of `passes` if that makes no cycle.
"""
