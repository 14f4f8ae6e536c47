"""The shapes of access that lowering treats specially give the right numbers, and `explain` names them."""

import numpy as np
import pytest
from differences import assert_close, check_program, constant, doubles, integers, parameter

import kerngrad as kg


def remarks(text):
    """The lines of an explanation, without its places."""
    return {line.strip() for line in text.splitlines() if line.startswith(" ")}


@kg.kernel
def blur(u, out):
    i, j = kg.tid()
    out[i, j] = u[i, j + 1] * u[i + 1, j] + 2.0 * u[i + 1, j + 1] + u[i + 1, j + 2] * u[i + 2, j + 1]


def blurred(u):
    return u[:-2, 1:-1] * u[1:-1, :-2] + 2 * u[1:-1, 1:-1] + u[1:-1, 2:] * u[2:, 1:-1]


@pytest.mark.parametrize(("dtype", "element"), [(kg.f64, ()), (kg.vec2d, (2,))])
def test_the_adjoint_of_a_stencil(dtype, element, rng):
    def program(u):
        blur[2, 19](u, out := kg.zeros((2, 19), dtype))
        return out

    check_program(program, blurred, [rng.randn(4, 21, *element)], [dtype])


@pytest.mark.cpu_only
@pytest.mark.parametrize("dim", [(300, 301), (40, 3000), (200_003,)])
def test_workers_never_share_a_band(dim):
    @kg.kernel
    def spread(out):
        if kg.static(len(dim) == 1):
            for d in kg.static((0, 1, 2, 50)):
                out[kg.tid() + d] += 1
        else:
            i, j = kg.tid()
            for a, b in kg.static(((0, 0), (0, 1), (2, 1))):
                out[i + a, min(j + b, out.shape[1] - 51)] += 1

    out = kg.zeros([extent + 50 for extent in dim], int)
    kg.set_num_threads(7)
    try:
        for _ in range(20):
            spread[dim](out)
    finally:
        kg.set_num_threads(None)
    assert out.numpy().sum() == 20 * (5 - len(dim)) * np.prod(dim)
    assert not any("atomic" in line or "copy" in line for line in remarks(spread.explain(out, dim=dim)))


@pytest.mark.parametrize("n", [1, 5, 37])
def test_indices_that_wrap_or_clamp(n, rng):
    @kg.kernel
    def ring(x, far, out):
        i = kg.tid()
        out[i] = x[(i - 1) % len(x)] * x[min(i + 2, len(x) - 1)] + x[(i * i - far) % len(x)]

    def program(x):
        ring[n](x, 1000, out := doubles(n))
        return out

    i = np.arange(n)
    check_program(
        program, lambda x: x[i - 1] * x[np.minimum(i + 2, n - 1)] + x[(i * i - 1000) % n], [rng.randn(n)]
    )


def test_neighbouring_gathers_and_scatters_under_a_mask(rng):
    @kg.kernel
    def splat(at, source, target):
        if (cell := at[kg.tid()]) > 0:
            for d in kg.static((-1, 0, 1)):
                target[cell + d] += source[cell - d] * kg.length_sq(source[cell])

    at = rng.randint(1, 5, 21) * rng.choice([1, -(10**8)], 21)

    def program(source):
        splat[21](integers(at), source, target := kg.zeros_like(source))
        return target

    def reference(source):
        target = np.zeros_like(source)
        for cell in at[at > 0]:
            target[cell - 1 : cell + 2] += source[cell - 1 : cell + 2][::-1] * np.sum(source[cell] ** 2)
        return target

    check_program(program, reference, [rng.randn(6, 3)], [kg.vec3d])


@kg.kernel
def guarded(x, at, out):
    i = kg.tid()
    if i == 0 or i + 1 >= len(x):
        return
    out[i] = x[i - 1] + x[i + 1] + x[at[i]]


def test_checks_come_back_for_a_launch_that_needs_them():
    x, at = constant(np.arange(40.0)), integers(np.zeros(40))
    for size in (40, 39, 20, 39):
        out = doubles(size)
        if size == 20:
            with pytest.raises(kg.BoundsError, match="for out"):
                guarded[40](x, at, out)
                kg.synchronize()
        else:
            guarded[40](x, at, out)
            assert_close(out[1:39], 2 * np.arange(1.0, 39))


def test_a_loop_keeps_the_results_of_its_inner_loops_whether_short_or_long(rng):
    @kg.kernel
    def settle(x, w, steps):
        y = x[kg.tid()]
        for _ in range(steps[kg.tid()]):
            total = 0.0
            for j in range(len(w)):
                total += kg.sin(y * w[j])
            y += 0.002 * total * total
        x[kg.tid()] = y

    for steps in ([0, 3, 7], [5, 600, 2] if kg.get_device() == "cpu" else [5, 40, 2]):

        def reference(x, w, steps=steps):
            for step in range(max(steps)):
                x = x + (step < np.array(steps)) * 0.002 * np.sin(np.outer(x, w)).sum(1) ** 2
            return x

        check_program(
            lambda x, w, n=steps: settle[3](x, w, integers(n)) or x, reference, [rng.rand(3), rng.rand(2)]
        )


@pytest.mark.cpu_only
def test_explain_names_gathers_atomics_and_the_checks_that_remain():
    x, at, out = parameter(np.zeros(99)), integers(np.zeros(99)), doubles(99)
    text = guarded.explain(x, at, out, dim=99)
    assert f"{__file__}:" in text and "out[i] = x[i - 1]" in text
    assert remarks(text) == {
        "x: vector load, gather",
        "at: vector load",
        "out: vector store",
        "checked: index … is out of bounds for x",
    }
    assert any("for out" in line for line in remarks(guarded.explain(x, at, out[:9], dim=99)))
    adjoint = guarded.explain(x, at, out, dim=99, mode="reverse")
    assert "the gradient of x: scatter-add in a private copy" in adjoint
    assert "the gradient of x: atomic" in guarded.explain(x, at, out, dim=99, mode="reverse", target="sm_90")
    assert "the tangent of out: vector store" in guarded.explain(x, at, out, dim=99, mode="forward")
