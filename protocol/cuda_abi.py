"""What compiled CUDA code and the code that launches it agree on.

**The launch.** The entry point `kernel` takes one parameter by value: a block of 8-byte words, each with
its number in the low bytes. The first `HEADER_WORDS` are the four extents of the launch (padded with 1s
at the end), the address of a status block, a token that identifies the launch in reports, the address of a
failure flag, and a compensation table. The kernel's own words follow, with each f32 as an f64. The extents'
product must be below 2**62.

Blocks have exactly `BLOCK_THREADS` threads, and the grid has one axis of any length: a GPU thread runs
every n-th thread of the launch, for n threads in the grid. Each block ends a sum with one atomic addition.
In sequential code, the grid's first thread runs them all.

**The failure flag** is a word that a thread sets to 1 when it fails a check. The nodes of a CUDA graph share
one, and do nothing if it is set. They are the launches with a token of `TOKENS` or more.

**The compensation table** holds the compensation terms of atomic additions of f32: their rounding errors,
kept until they are large enough to be added. It is 2**n zeroed entries of `COMPENSATION_ENTRY_BYTES`, and its
word is its address plus n, or 0 for none. For sequential code the word also has `IN_ORDER` added, and one
more entry counts those in use, so that which terms find room does not depend on their addresses.

**Bins** take the sums of floats in deterministic code. The bits of an f64 are cut at every `DIGIT_BITS`-th
place from 2**-1074, and each stretch has a *tag*, from `LOWEST_TAG` up. A scalar has `BINS` zeroed words, and
the word `tag % BINS` belongs to the highest such tag that any term has reached. It holds
`(tag << TAG_SHIFT) + BIAS` plus the sum of the terms' digits there. The scalar's sum is that of its highest
tag and the three below. It is NaN if those include both infinities. An array's two scratch arguments are
either an origin and 1, with the bins for `address` at `origin + address * (BINS_BYTES / element size)`, or a
hash table's word and 0. An entry of that table is the bins, and then the address of their scalar.

**The status block** is `STATUS_WORDS` words of device memory, which many launches may share. It is how
threads report without a trap, which would ruin the context. A report is a record of words: the launch's
token, the number of the check or print in the kernel's table of sites, and the values that the site shows.
The host zeroes the words before `PRINTS` at first, and again each time that it has read the block.
"""

BLOCK_THREADS = 256
HEADER_WORDS = 8
COMPENSATION_ENTRY_BYTES = 16
MAX_ARGUMENT_WORDS = 32764 // 8
"""The most that CUDA passes to a kernel."""

IN_ORDER = 64

BINS = 4
BINS_BYTES = 8 * BINS
DIGIT_BITS = 22
"""Four digits hold an f64 however it lies, and keep 66 bits below the leading bit of the largest term."""
TAG_SHIFT = 57
BIAS = 1 << 56
LOWEST_TAG, MINUS_INFINITY, PLUS_INFINITY = 2, 126, 127

# Positions in the status block, in words.

FAILED = 0
"""1 once a check has failed."""
PRINT_CLAIMED = 1
"""The words of records that threads have wanted to print."""
PRINT_WRITTEN = 2
"""The words of the records that fitted, which follow one another from `PRINTS`."""
PRINT_DROPPED = 3
"""The number of records that did not fit."""
FAILURE = 4
"""The record of the first check that failed."""
FAILED_TOKENS = 1 << 10
"""The failure flag for each token below `TOKENS`."""
PRINTS = 1 << 11
STATUS_WORDS = 1 << 18

MAX_RECORD_WORDS = FAILED_TOKENS - FAILURE
TOKENS = PRINTS - FAILED_TOKENS
"""The token of a launch outside a graph is less than this."""
