"""A determinant, by expansion in minors along each row in turn.

There is a thread for each way to choose columns for the leading rows, and it expands the minor that
is left. A list of columns is an integer, with four bits for each.
"""

import math

import kerngrad as kg

ALL_COLUMNS = 0xEDCBA9876543210
MINOR_SIZE = 5  # the eval's smallest matrix, so that one compiled kernel serves them all


@kg.func
def choose(row: kg.Array[float], columns: kg.i64, j: int):
    """A row's entry in the jth of the columns, with its cofactor's sign, and the other columns."""
    before, rest = columns & ((kg.i64(1) << 4 * j) - 1), columns >> 4 * j
    return (1 - 2 * (j & 1)) * row[int(rest & 15)], before | (rest >> 4 << 4 * j)


@kg.func
def minor(a: kg.Array[float], columns: kg.i64, size) -> float:
    """The determinant of the last `size` rows, in these columns. It recurses on `size`, a constant."""
    if size == 0:
        return 1.0
    total = 0.0
    for j in range(size):
        entry, others = choose(a[len(a) - size], columns, j)
        total += entry * minor(a, others, size - 1)
    return total


@kg.kernel
def expand(a: kg.Array[float], size: int, total: kg.Array[float]):
    choices, columns, product = kg.tid(), kg.i64(ALL_COLUMNS), 1.0
    for row in range(len(a) - size):
        choices, j = divmod(choices, len(a) - row)
        entry, columns = choose(a[row], columns, j)
        product *= entry
    total[()] += product * minor(a, columns, kg.static(size))


def determinant(entries, ell):
    size, total = min(ell, MINOR_SIZE), kg.zeros((), kg.f64)
    expand[math.perm(ell, ell - size)](entries.reshape(ell, ell), size, total)
    return total


def primal(given):
    entries = kg.array(given["A"], kg.f64)
    return lambda: determinant(entries, given["ell"])


def gradient(given):
    entries = kg.array(given["A"], kg.f64, requires_grad=True)

    def run():
        with kg.Tape() as tape:
            total = determinant(entries, given["ell"])
        return tape.gradient(total, [entries])[0]

    return run
