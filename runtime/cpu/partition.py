"""How a launch is cut into chunks in deterministic mode: by the launch alone, whatever the number of workers.

A chunk sums into totals and private copies of its own, and those are merged in the order of the chunks. So it
does not matter which worker runs a chunk, or when. Additions that need atomics leave a single chunk.
"""

from collections.abc import Mapping, Sequence

from kerngrad.protocol.code import Code
from kerngrad.runtime.cpu.privatization import FEWEST_SHARES, Copies, is_worth_copies
from kerngrad.runtime.memory import Region, View

_FEW_CHUNKS, _MOST_CHUNKS = 64, 1024
"""Up to the first, chunks may be small. There are more only if they are large, since few machines gain."""
_LARGE_WORK, _LARGE_THREADS = 800_000, 1024
"""The instructions and the threads in a large chunk. Thread compaction needs that many threads."""
_WORK_PER_COPIED = 64
"""The instructions that pay for a scalar in each further set of copies, which few workers only merge."""
_WORK_PER_TERM, _MOST_EXTRA_TERMS = 256, 1 << 21
"""Without copies a launch is serial, so its other work speaks for them too: this much as one more term."""
_MOST_BYTES = 32 << 20
"""The most memory for more than the fewest sets. The allocator keeps that much from launch to launch."""


def fixed_chunks(code: Code, threads: int, chunks: int) -> int:
    """The chunks of a launch that needs no copies, given the most that would pay."""
    if code.atomic_sums:
        return 1
    large = min(threads * code.cost // _LARGE_WORK, threads // _LARGE_THREADS, _MOST_CHUNKS)
    return min(chunks, max(large, _FEW_CHUNKS))


def with_copies(
    code: Code, threads: int, chunks: int, views: Sequence[View], parts: Mapping[int, Region]
) -> tuple[Copies, int]:
    """The layout of a launch's copies, and how many sets of them it gets: at most `chunks`."""
    work = threads * code.cost
    extra = min(work // _WORK_PER_TERM, _MOST_EXTRA_TERMS) if chunks > 1 else 0

    def pays(view: View, nbytes: int, terms: int) -> bool:
        return not code.sequential and is_worth_copies(view, nbytes, threads * terms + extra, FEWEST_SHARES)

    copies = Copies(code.scratch, views, parts, pays)
    if chunks == 1 or not copies.is_complete:
        return copies, 1
    if not copies.spacing:
        return copies, chunks
    affordable = min(8 * work // _WORK_PER_COPIED, _MOST_BYTES) // copies.spacing
    # A power of two divides evenly among the usual numbers of workers.
    return copies, 1 << min(max(affordable, FEWEST_SHARES), chunks).bit_length() - 1
