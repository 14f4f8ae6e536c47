"""A slice of an array is a view, which selects what Python's would."""

import itertools

import numpy as np
import pytest
from differences import integers, marked_line
from like_python import check, on_array, refusal

import kerngrad as kg


def test_any_ends_and_step_select_what_pythons_do():
    @kg.kernel
    def digits(x, cases, out):
        i = kg.tid()
        a, b, step = cases[i, 0], kg.i64(cases[i, 1]), cases[i, 2]
        for n, part in enumerate((x[a:b:step], x[a:b], x[a::step], x[:b:step][::-1], x[a:][:b][1::2])):
            for digit in part:
                out[i, n] = 10 * out[i, n] + digit

    ends = [-(2**31), -7, -5, -2, -1, 0, 1, 3, 5, 9, 2**31 - 1]
    cases = list(itertools.product(ends, ends, [1, 2, 7, -1, -3, 2**31 - 1, -(2**31)]))
    x, out = [1, 2, 3, 4, 5], kg.zeros((len(cases), 5), int)
    digits[len(cases)](integers(x), integers(cases), out)
    parts = [(x[a:b:c], x[a:b], x[a::c], x[:b:c][::-1], x[a:][:b][1::2]) for a, b, c in cases]
    assert out.numpy().tolist() == [[int("".join(map(str, [0, *p]))) for p in row] for row in parts]


@kg.func
def several_axes(m, n):
    block, column = m[n:, 1:-1], m[::-1, n]
    total = block[0, -1] * column[0] * block.shape[1] + m[n][1:][1] * m[:, 1:][-1, 0]
    for row in block:
        total = total * 0.5 + row[0] * row[1:][0]
    return total + m[1:, n][n % 2] ** 2 * block.size


@kg.func
def chosen_and_carried(x, n):
    rest, total = x if n % 2 else x[n // 2 : -1], 0.0
    whole = x
    while len(rest) > 1:
        total = total * rest[0] + rest[-1] * whole[0]
        rest, whole = rest[1:], whole[1:]
    return total * len(whole)


def test_slices_of_several_axes():
    check(several_axes, np.random.RandomState(0).randn(3, 4), on_array)


def test_a_slice_is_chosen_in_a_branch_and_carried_in_a_loop():
    check(chosen_and_carried, kernel=on_array, every_mode=True)


def test_writes_and_fields_reach_the_array():
    @kg.struct
    class Body:
        at: kg.vec2
        mass: float

    @kg.kernel
    def push(bodies, counts, start: int):
        i, tail = kg.tid(), bodies[start:]
        tail[i].at.y += 1.0
        tail.mass[::-1][i] = i + 1
        kg.atomic_add(counts[1:], 1, 2)

    bodies, counts = kg.zeros(4, Body), kg.zeros(3, int)
    push[2](bodies, counts, 1)
    assert bodies.at.numpy()[:, 1].tolist() == [0, 1, 1, 0] and bodies.mass.numpy().tolist() == [0, 0, 2, 1]
    assert counts.numpy().tolist() == [0, 0, 4]


def test_an_index_is_checked_against_the_slice():
    @kg.func
    def beyond(x, n):
        return x[1:4][min(n, 3)]  # <- beyond

    error = refusal(beyond, on_array, kg.BoundsError)
    assert error.lineno == marked_line("beyond")
    assert "index 3 is out of bounds for a slice of x, which has shape (3,)" in str(error)
    assert "step of a slice is zero" in str(
        refusal(kg.func(lambda x, n: x[::n][0]), on_array, kg.KernelError)
    )


def test_overlapping_slices_race():
    @kg.kernel
    def smear(x: kg.Array[float]):
        part = x[kg.tid() :]
        part[1] = part[0] + 1.0

    with pytest.raises(kg.CompileError, match="race"):
        smear[8](kg.zeros(9))
