"""Blocks inside blocks: an outer tape or forward mode differentiates an inner gradient or dual."""

import functools
import gc
import itertools
import math
import os
import queue
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import heavy
from differences import assert_close, constant, doubles, integers, marked_line, parameter

import kerngrad as kg
from kerngrad.runtime.cpu.device import CPU

X = np.array([0.5, -1.5, 2.0])
ONES = np.ones(3)
OUTER = ["tape", "checkpoint", "forward"]


@kg.kernel
def multiply(a, b, out):
    i = kg.tid()
    out[i] = a[i] * b[i]


@kg.kernel
def square_in_place(x):
    i = kg.tid()
    x[i] = x[i] * x[i]


@kg.kernel
def add_up(x, loss):
    loss[()] += x[kg.tid()]


def times(a, b):
    multiply[len(a)](a, b, out := kg.zeros_like(a))
    return out


def total(x):
    add_up[len(x)](x, loss := doubles())
    return loss


def fourth(x):
    y = x.copy()
    square_in_place[len(y)](y)
    square_in_place[len(y)](y)
    return y


def derivative(f, mode):
    """The derivative of an element-wise function, as a function that can be differentiated again."""

    def slope(x):
        if mode == "forward":
            with kg.FwdMode(param=x, seed=np.ones(len(x))):
                y = f(x)
            return y.dual
        with kg.Tape(checkpoint=mode == "checkpoint") as tape:
            loss = total(f(x))
        return tape.gradient(loss, [x])[0]

    return slope


def second(f, outer, x=X):
    return derivative(derivative(f, "tape"), outer)(parameter(x))


def refused(match):
    return pytest.raises(kg.GradientError, match=match)


# ---- Tape.gradient ----


def test_gradient_gives_new_arrays_for_views_and_watched_arrays():
    x, unused = parameter(X), parameter([1.0])
    with kg.Tape() as tape:
        tape.watch(y := times(x, x))
        loss = total(times(y, x))
    first, by_y, tail, zeros = tape.gradient(loss, [x, y, x[1:], unused], retain_graph=True)
    for found, expected in (first, 3 * X**2), (by_y, X), (tail, 3 * X[1:] ** 2), (zeros, [0]):
        assert_close(found, expected)
    first.fill(0)
    assert_close(tail, 3 * X[1:] ** 2)
    assert_close(tape.gradient(loss, (x,))[0], 3 * X**2)
    assert not x.grad.numpy().any() and not y.grad.numpy().any()
    with refused("retain_graph"):
        tape.gradient(loss, [x])


def test_gradient_checks_its_arguments_and_then_keeps_the_tape():
    x, c = parameter(X), constant(X)
    with kg.Tape() as tape:
        loss = total(times(x, c))
    with refused(r"sources\[1\], which has no requires_grad"):
        tape.gradient(loss, [x, c])
    for sources in x, [integers([1])], [X]:
        with pytest.raises(TypeError, match="sources"):
            tape.gradient(loss, sources)
    with pytest.raises(ValueError, match="one number"):
        tape.gradient(x, [x])
    assert_close(tape.gradient(loss, [x])[0], X)


def test_a_loss_that_uses_no_source_has_zeros_unless_it_seems_to_lie_outside_the_block():
    x = parameter(X)
    with kg.Tape() as tape:
        loss = total(constant(X))
    assert_close(tape.gradient(loss, [x])[0], 0 * X)
    with kg.Tape() as tape:
        y = times(x, x)
    with refused("does not depend"):
        tape.gradient(total(y), [x])


# ---- Any order, any depth ----


@pytest.mark.parametrize("inner, outer", [*itertools.product(OUTER, OUTER)])
def test_second_derivatives(inner, outer):
    assert_close(derivative(derivative(fourth, inner), outer)(parameter(X)), 12 * X**2, 1e-12)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "modes", [*itertools.product(["tape", "forward"], repeat=3), ("checkpoint",) * 3], ids="-".join
)
def test_third_derivatives(modes):
    f = fourth
    for mode in modes:
        f = derivative(f, mode)
    assert_close(f(parameter(X)), 24 * X, 1e-12)


@pytest.mark.heavy
def test_four_tapes():
    f = fourth
    for _ in range(4):
        f = derivative(f, "tape")
    assert_close(f(parameter(X)), 24 * ONES, 1e-12)


@pytest.mark.parametrize("outer", OUTER)
def test_an_outer_block_follows_what_the_inner_tape_takes_for_constants(outer):
    """The inner gradient is by x alone, and the outer one by what its seed and its factor come from."""
    x = parameter(X)

    def f(w):
        factor = times(w, w)
        with kg.Tape() as tape:
            y = times(times(x, x), factor)
        x.grad = None
        tape.backward(grads={y: w})
        return x.grad.copy()  # 2 x w^3

    w = constant(X + 1)
    if outer == "forward":
        found = derivative(f, outer)(w)
    else:
        with kg.Tape(checkpoint=outer == "checkpoint") as tape:
            tape.watch(w)
            loss = total(f(w))
        (found,) = tape.gradient(loss, [w])
    assert_close(found, 6 * X * (X + 1) ** 2)


@pytest.mark.parametrize("inner", ["tape", "forward"])
@pytest.mark.parametrize("outer", ["tape", "forward"])
@pytest.mark.heavy
def test_perturbations_are_not_confused(inner, outer):
    def f(x):  # x * d/dy (x y + x x), at y = 1
        return times(x, derivative(lambda y: times(x, y) + times(x, x), inner)(parameter(ONES)))

    assert_close(derivative(f, outer)(parameter(X)), 2 * X)


def test_a_dual_is_that_of_the_innermost_block_that_was_open_when_its_array_was_written():
    x, y = constant(X), constant(ONES)
    with kg.FwdMode(param=x, seed=10 * ONES):
        before = times(x, x)
        with kg.FwdMode(param=y, seed=ONES):
            product, square = times(x, y), times(x, x)
            assert_close(before.dual, 0 * X)
        for array, dual in (before, 20 * X), (product, X), (square, 0 * X):
            assert_close(array.dual, dual)
        kept = kg.get_dual(product)
        product.assign(before)
        assert_close(product.dual, 20 * X)
    assert_close(square.dual, 20 * X)
    assert_close(kept.dual, 10 * ONES)


@pytest.mark.parametrize("outer", ["tape", "forward"])
def test_an_outer_block_differentiates_by_the_seed_of_forward_mode(outer):
    def f(v):
        x = constant(X)
        with kg.FwdMode(param=x, seed=times(v, v)):
            y = times(x, x)
        return kg.get_dual(y)  # 2 x v^2

    assert_close(derivative(f, outer)(parameter(X)), 4 * X**2)


@pytest.mark.parametrize("outer", ["tape", "forward"])
def test_a_dual_is_refused_once_part_of_its_array_is_overwritten(outer):
    def f(x):
        with kg.FwdMode(param=x, seed=ONES):
            y = times(x, x)
        y[0] = 1.0
        return y.dual.copy()

    with refused("get_dual"):
        derivative(f, outer)(parameter(X))


def test_a_tape_refuses_the_duals_of_the_block_around_it():
    x = parameter(X)
    with kg.FwdMode(param=x, seed=ONES), kg.Tape():
        y = times(x, x)
        assert_close(y.dual, 2 * X)
        with refused("outer FwdMode"):
            total(y.dual)


@pytest.mark.heavy
@pytest.mark.parametrize("outer", OUTER)
def test_hvp_nests_on_either_side(outer):
    def energy(x):
        square_in_place[3](x)
        return total(times(x, x))

    found = derivative(lambda x: times(kg.hvp(energy, [x], [x])[0], x), outer)(parameter(X))
    assert_close(found, 48 * X**3)  # of 12 x^4
    slope = derivative(fourth, outer)
    assert_close(kg.hvp(lambda x: total(slope(x)), [parameter(X)], [ONES])[0], 24 * X)


@pytest.mark.parametrize("mode", ["tape", "forward"])
def test_a_jacobian_of_a_function_with_a_block_of_its_own(mode):
    assert kg.gradcheck(derivative(fourth, mode), inputs=[parameter(X)])


# ---- backward inside a block ----


@pytest.mark.parametrize("outer", OUTER)
def test_an_inner_backward_leaves_a_grad_that_is_differentiated(outer):
    def f(x):
        x.grad = 100 * ONES
        with kg.Tape(loss=(loss := doubles())):
            add_up[3](fourth(x), loss)
        with kg.Tape() as tape:
            loss = total(times(x, x))
        tape.backward(loss, retain_graph=True, check_nan=True)
        found = kg.get_grad(x)  # 4 x^3 + 2 x
        assert_close(found, 4 * X**3 + 2 * X)
        for clear in tape.zero, kg.optim.SGD([x], lr=1.0).zero_grad, lambda: kg.set_grad(x, 0.0):
            tape.backward(loss, retain_graph=True)
            clear()
            found = found + x.grad
        return found

    assert_close(derivative(f, outer)(parameter(X)), 12 * X**2 + 2)


def test_an_optimizer_refuses_a_gradient_that_an_outer_block_differentiates():
    optimizer = kg.optim.SGD([x := parameter(X)], lr=1.0)
    with kg.Tape():
        with kg.Tape(loss=(loss := doubles())):
            add_up[3](times(x, x), loss)
        with refused("optimizer"):
            optimizer.step()
        with kg.no_grad():
            optimizer.step()
    assert_close(x, -X)


def test_an_inner_tape_finds_a_nan_and_has_a_summary():
    x = parameter([0.0, 1.0])
    with kg.Tape():
        with kg.Tape() as tape:
            loss = total(kg.sqrt(x))  # <- root
        assert "add_up" in tape.summary()
        with refused(f"line {marked_line('root')},"):
            tape.backward(loss, check_nan=True)


# ---- Blocks that did not see the tape ----


@pytest.mark.parametrize("outer", ["tape", "forward"])
@pytest.mark.parametrize("by", ["gradient", "backward"])
def test_the_gradient_of_an_earlier_tape_is_refused_until_it_is_detached(outer, by):
    x = parameter(X)
    with kg.Tape() as tape:
        loss = total(times(x, x))

    def slope():
        x.grad = None
        if by == "gradient":
            return tape.gradient(loss, [x], retain_graph=True)[0]
        tape.backward(loss, retain_graph=True)
        return x.grad

    with refused("began before this block"):
        derivative(lambda x: times(slope(), x), outer)(x)
    assert_close(derivative(lambda x: times(kg.detach(slope()), x), outer)(x), 2 * X)


def test_a_gradient_inside_its_own_block():
    x = parameter(X)
    with kg.Tape() as tape:
        (slope,) = tape.gradient(total(fourth(x)), [x], retain_graph=True)
        assert_close(slope, 4 * X**3)
        with refused("second tape"):
            total(slope)
    with kg.Tape() as outer, kg.Tape() as inner:
        loss = total(inner.gradient(total(fourth(x)), [x])[0])
    assert_close(outer.gradient(loss, [x])[0], 12 * X**2)


def test_a_gradient_after_the_outer_block_has_ended():
    x = parameter(X)
    with kg.FwdMode(param=x, seed=ONES), kg.Tape() as inner:
        loss = total(fourth(x))
    (slope,) = inner.gradient(loss, [x])
    assert_close(slope, 4 * X**3)
    with refused("after the outer block"):
        slope.dual  # noqa: B018
    with kg.Tape() as outer, kg.Tape() as inner:
        loss = total(fourth(x))
    (slope,) = inner.gradient(loss, [x])
    with refused("after the outer block"):
        outer.backward(grads={slope: ONES, loss: 1.0})
    assert_close(outer.gradient(loss, [x])[0], 4 * X**3)


def test_blocks_that_end_out_of_order_leave_none_open():
    outer, inner = kg.Tape().__enter__(), kg.Tape().__enter__()
    with refused("End the inner block first"):
        outer.__exit__(None)
    inner.__exit__(None)
    assert not kg.grad_enabled(times(parameter(X), parameter(X)))


# ---- What a replay sees ----


@pytest.mark.parametrize("outer", OUTER)
def test_arrays_may_be_overwritten_during_and_after_the_inner_block(outer, device):
    def f(x):
        c, w, data = constant(X), times(x, x), ONES.copy()
        with kg.Tape() as tape:
            tape.watch(y := x.copy())
            loss = total(times(times(times(y, y), c), w))  # y^2 c w
            c[1:] = 3.0
            w[:1].assign(x[:1])
            add_up[3](
                times(times(times(y, c), w), kg.asarray(data) if device == "cpu" else constant(data)), loss
            )  # y c' w'
            data[:] = 7.0
        for array in c, w, y:
            array.fill(np.nan)
        return tape.gradient(loss, [y])[0]

    assert_close(derivative(f, outer)(parameter(X)), 6 * X**3 + [X[0], 6 * X[1], 6 * X[2]])


@pytest.mark.parametrize("outer", OUTER)
def test_a_write_that_no_block_records_changes_values_as_on_one_tape(outer):
    def f(x):
        x.grad = ONES
        first = times(x, x)
        kg.optim.SGD([x], lr=1.0).step()
        return times(first, x)  # x^2 (x - 1)

    assert_close(second(f, outer), 6 * X - 2)


def test_a_replay_draws_the_same_numbers_and_prints_nothing(capfd):
    @kg.kernel
    def noisy(x, noise, y):
        i = kg.tid()
        noise[i] = kg.random()
        y[i] = noise[i] * x[i] * x[i]
        print("thread")

    def f(x):
        noisy[3](x, noise, y := doubles(3))
        return y

    noise = doubles(3)
    assert_close(second(f, "tape"), 2 * noise.numpy())
    kg.synchronize()
    assert capfd.readouterr().out.count("thread") == 3


@kg.kernel
def collide(x, count, y, who):
    i = kg.tid()
    y[0] = x[i] * x[i] * x[i]
    if (ticket := kg.atomic_add(count, (), 1)) == len(x) // 2:
        y[1] = x[i] * x[i] * x[i]
        who[()] = i + 0 * ticket


@pytest.mark.heavy
@pytest.mark.parametrize("outer", OUTER)
def test_each_replay_has_the_winners_and_the_tickets_of_the_recorded_run(outer, device):
    values = np.linspace(1, 2, 50_000 if device == "cpu" else 70)
    y, who, tie = doubles(3), kg.zeros((), int), constant(np.ones(len(values)))

    def f(x):
        collide[len(x)](x, kg.zeros((), int), y, who)
        y[2] = kg.max(times(times(times(x, x), x) - kg.detach(times(times(x, x), x)), tie))
        return y

    def slope(x):
        slopes.append(derivative(f, "tape")(x))
        return slopes[0]

    slopes = []
    curvature = derivative(slope, outer)(parameter(values))
    counts = np.round(slopes[0].numpy() / (3 * values**2))  # how many of the three each thread has won
    assert counts.sum() == 3 and counts[who.item()] and counts[np.argmin(abs(values**3 - y.numpy()[0]))]
    assert_close(curvature, 6 * values * counts)


@pytest.mark.cpu_only
def test_checkpointed_tapes_free_the_intermediates_of_their_replays(monkeypatch):
    device, allocate, alive, counts = type(CPU), type(CPU).allocate, weakref.WeakSet(), []

    def counting(*arguments):
        alive.add(buffer := allocate(*arguments))
        counts.append(sum(each.owner is not None for each in alive))
        return buffer

    def power(x):
        y = x
        for _ in range(399):
            y = times(y, x)
        return y

    monkeypatch.setattr(device, "allocate", counting)
    assert_close(derivative(derivative(power, "checkpoint"), "checkpoint")(parameter(ONES)), 400 * 399 * ONES)
    assert max(counts) < 200  # Plain tapes have three for each launch.


def test_an_inner_tape_keeps_no_intermediate_alive():
    x = parameter(X)
    with kg.FwdMode(param=x, seed=ONES):
        with kg.Tape() as tape:
            y = times(x, x)
            loss, memory = total(times(y, y)), weakref.ref(y.views[0].buffer)
            del y
        gc.collect()
        assert memory() is None
        (slope,) = tape.gradient(loss, [x])
    assert_close(slope.dual, 12 * X**2)


# ---- Switches ----


@pytest.mark.parametrize("outer", ["tape", "forward"])
@pytest.mark.parametrize("switch", ["detach", "no_grad", "suspend", "disable"])
@pytest.mark.heavy
def test_a_constant_is_one_at_every_level(switch, outer):
    def f(x):
        c = x.copy()
        if switch == "detach":
            c = kg.detach(c)
        elif switch == "no_grad":
            with kg.no_grad():
                c = times(c, constant(ONES))
        else:
            (kg.suspend_grad if switch == "suspend" else kg.disable_grad)(c)
        y = times(times(x, x), c)
        kg.resume_grad(c)
        return y

    assert_close(second(f, outer), 2 * X)


def test_a_gradient_under_no_grad_is_a_constant_and_a_suspended_input_is_resumed():
    x = parameter(X)
    with kg.Tape() as outer:
        kg.suspend_grad(x)
        with kg.Tape() as inner:
            first = x.copy()
            times(x, x)
            kg.resume_grad(x)
            loss = total(times(times(x, x), first))
        with kg.no_grad():
            (fixed,) = inner.gradient(loss, [x], retain_graph=True)
        loss = total(times(fixed, inner.gradient(loss, [x])[0]))
    assert_close(outer.gradient(loss, [x])[0], 2 * X**2 * 2 * X)


@pytest.mark.parametrize("how", ["outer first", "inner first", "flag"])
def test_both_tapes_watch_an_array_that_the_inner_block_computes(how):
    x = parameter(X)
    with kg.Tape() as outer:
        with kg.Tape() as inner:
            y = times(x, x)
            if how == "flag":
                y.requires_grad = True
            for tape in {"outer first": [outer, inner], "inner first": [inner, outer], "flag": []}[how]:
                tape.watch(y)
            loss = total(fourth(y))
        by_x, by_y = inner.gradient(loss, [x, y])
        loss = total(by_y)
    assert_close(by_x, 8 * X**7)
    by_x, by_y = outer.gradient(loss, [x, y])
    assert_close(by_y, 12 * X**4)
    assert_close(by_x, 24 * X**5)


def test_what_only_an_outer_block_differentiates_is_live_in_an_inner_one():
    w = constant(X)
    with kg.FwdMode(param=w, seed=ONES), kg.Tape():
        assert kg.grad_enabled(w)
        with refused("np|NumPy|numpy"):
            np.asarray(w)


# ---- Other kinds of data and of rule ----


@kg.struct
class Body:
    position: kg.vec2d
    mass: kg.f64
    kind: int


@pytest.mark.parametrize("outer", ["tape", "forward"])
def test_structs_and_strided_views(outer):
    @kg.kernel
    def moment(bodies, loss):
        body = bodies[kg.tid()]
        loss[()] += body.mass * kg.length_sq(body.position)

    def f(x):
        bodies = kg.zeros(6, Body, requires_grad=False)
        bodies.mass[::2], bodies.position.y[::-2] = x, 1.0
        bodies.position.x[::2] = x
        with kg.Tape() as tape:
            tape.watch(bodies[::2])
            moment[3](bodies[::2], loss := doubles())
        (slope,) = tape.gradient(loss, [bodies[::2]])
        assert slope.dtype is bodies.dtype and not slope.kind.numpy().any()
        return slope.mass + slope.position.x  # x^2 + 2 x^2

    assert_close(derivative(f, outer)(parameter(X)), 6 * X)


@pytest.mark.heavy
@pytest.mark.parametrize("outer", ["checkpoint", "forward"])
def test_a_sparse_grid_and_a_hash_grid(outer):
    @kg.kernel
    def deposit(cells, points, x, grid):
        i = kg.tid()
        for j in cells.query(points[i], 0.5):
            grid[100 * i] += x[i] * x[j]

    @kg.kernel
    def gather(grid, y):
        i = kg.tid()
        y[i] = grid[100 * i] ** 2

    def f(x):
        cells, grid = kg.HashGrid(0.5), kg.SparseGrid((1000,), kg.f64)
        cells.build(points := kg.array([[0, 0], [2, 0], [4, 0]], kg.vec2))
        deposit[3](cells, points, x, grid)
        cells.build(kg.zeros(3, kg.vec2))
        gather[3](grid, y := doubles(3))
        grid.deactivate_all()
        return y

    assert_close(second(f, outer), 12 * X**2)


@pytest.mark.parametrize("outer", ["tape", "forward"])
def test_a_func_with_only_a_vjp_rule_has_a_gradient_and_no_second_derivative(outer):
    @kg.func
    def cube(x: float) -> float:
        return x * x * x

    @cube.defvjp
    def cube_vjp(x, g):
        return 3 * x * x * g

    x = parameter(X)
    with kg.Tape():
        assert_close(derivative(cube, "tape")(x), 3 * X**2)
    with refused("defjvp"):
        second(cube, outer)


@pytest.mark.parametrize("outer", ["tape", "forward"])
@pytest.mark.parametrize("kind", ["op", heavy("func")])
def test_a_rule_that_drops_a_term_has_an_asymmetric_derivative(kind, outer):
    class Product(kg.CustomOp):
        def eval(self, a, b):
            self.b = b
            return times(a, b)

        def vjp(self, g):
            return times(g, self.b), None

    product = kg.func(lambda a, b: a * b)
    product.defjvp(lambda a, b, da, db: da * b)
    product.defvjp(lambda a, b, g: (g * b, 0.0))

    def f(b):
        a = parameter(ONES)
        return derivative(lambda a: (Product.apply if kind == "op" else product)(a, times(b, b)), "tape")(a)

    assert_close(derivative(f, outer)(parameter(X)), 2 * X)


@pytest.mark.parametrize("outer", ["tape", "forward"])
@pytest.mark.parametrize("kind", ["op", heavy("func")])
def test_a_gradient_that_a_rule_has_clipped_is_not_differentiated_by_the_other_rule(kind, outer):
    class Clip(kg.CustomOp):
        def eval(self, x):
            return x

        def vjp(self, g):
            return kg.clamp(g, -100.0, 100.0)

        def jvp(self, dx):
            return dx

    clip = kg.func(lambda x: x)
    clip.defjvp(lambda x, dx: dx)
    clip.defvjp(lambda x, g: kg.clamp(g, -100.0, 100.0))
    with refused("not linear"):
        second(lambda x: fourth((Clip.apply if kind == "op" else clip)(x)), outer)


@pytest.mark.parametrize("outer", ["tape", "forward"])
@pytest.mark.parametrize("kind", ["op", heavy("func")])
def test_a_gradient_is_not_differentiated_by_a_rule_that_is_not_its_own_rules_transpose(kind, outer):
    class Halve(kg.CustomOp):
        def eval(self, x):
            return x

        def vjp(self, g):
            return g * 0.5

        def jvp(self, dx):
            return dx

    halve = kg.func(lambda x: x)
    halve.defjvp(lambda x, dx: dx)
    halve.defvjp(lambda x, g: 0.5 * g)

    def f(x):
        return fourth((Halve.apply if kind == "op" else halve)(x))

    with refused(r"(?s)disagree.*test_nesting.py"):
        second(f, outer)
    with kg.Tape():
        assert_close(derivative(f, "tape")(parameter(X)), 2 * X**3)
    assert_close(derivative(derivative(f, "forward"), "forward")(parameter(X)), 12 * X**2)


def test_a_vjp_that_forgets_to_transpose_is_found_among_many_elements():
    def shifted(x, by):
        y = kg.zeros_like(x)
        y[by:], y[:by] = x[:-by], x[-by:]
        return y

    class Shift(kg.CustomOp):
        def eval(self, x):
            return shifted(x, 1)

        vjp = jvp = eval

    class RightShift(Shift):
        def vjp(self, g):
            return shifted(g, -1)

    x = np.linspace(1.0, 2.0, 100_000)
    assert_close(second(lambda x: fourth(RightShift.apply(x)), "forward", x), 12 * x**2)
    with refused("disagree"):
        second(lambda x: fourth(Shift.apply(x)), "forward", x)


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["op", "func"])
def test_rules_that_differ_by_rounding_agree(kind):
    class Tanh(kg.CustomOp):
        def eval(self, x):
            self.x, self.y = x, kg.tanh(x)
            return self.y

        def vjp(self, g):
            return g * (1.0 - self.y * self.y)

        def jvp(self, dx):
            return dx / kg.cosh(self.x) ** 2

    tanh = kg.func(lambda x: kg.tanh(x))
    tanh.defjvp(lambda x, dx: dx / kg.cosh(x) ** 2)
    tanh.defvjp(lambda x, g: g * (1.0 - kg.tanh(x) ** 2))
    for x in np.linspace(-12, 12, 49, dtype=np.float32), np.array([8.0, 9.5], np.float32):
        source = kg.array(x, requires_grad=True)
        with kg.Tape() as outer:
            with kg.Tape() as inner:
                loss = kg.sum((Tanh.apply if kind == "op" else tanh)(source))
            loss = kg.sum(inner.gradient(loss, [source])[0])
        expected = -2 * np.tanh(x) / np.cosh(x) ** 2
        assert np.allclose(outer.gradient(loss, [source])[0].numpy(), expected, atol=1e-6)


def test_a_graph_replays_a_gradient_penalty():
    x, c = parameter(X), constant(ONES)
    with kg.Graph() as graph, kg.Tape(loss=(loss := doubles())):
        slope = derivative(lambda x: times(Exp.apply(times(x, c), "output"), c), "tape")(x)
        add_up[3](times(slope, slope), loss)  # c^4 exp(2 c x)
    x.assign(X / 2)
    c.fill(2.0)
    graph.replay()
    assert_close(x.grad, 64 * np.exp(2 * X))


# ---- CustomOp ----


class Exp(kg.CustomOp):
    """It keeps for its rule what `kept` says."""

    def eval(self, x, kept):
        y = kg.array(np.exp(x.numpy())) if kept.startswith("host") else kg.exp(x)
        self.kept = kept
        match kept:
            case "input" | "host, input":
                self.x = x
            case "output" | "host, output" | "overwritten":
                self.y = y
            case "intermediate":
                self.halves = [kg.exp(x * 0.5)]
            case "host, from the output":
                self.y = kg.sqrt(times(y, y))
            case "host array":
                self.y = kg.array(np.exp(x.numpy()))
            case "host array, shared":
                self.y = kg.asarray(np.exp(x.numpy()))
            case "host, shared output":
                self.y = y = kg.asarray(np.exp(x.numpy()))
            case "host data":
                self.y = np.exp(x.numpy())
            case "host number":
                self.y = kg.exp(x - x.numpy()[0]) * float(np.exp(x.numpy()[0]))
        return y

    def vjp(self, g):
        if self.kept.endswith("input"):
            return times(g, kg.exp(self.x))
        if self.kept == "intermediate":
            return times(times(g, self.halves[0]), self.halves[0])
        if self.kept == "overwritten":
            self.y *= g
            return self.y
        return times(g, kg.array(self.y) if self.kept == "host data" else self.y)


class ExpWithBothRules(Exp):
    jvp = Exp.vjp


def squared_exp(op, kept):
    return lambda x: times(y := op.apply(x, kept), y)


KEPT = [
    "input",
    "output",
    "intermediate",
    "overwritten",
    "host, input",
    "host, output",
    "host, from the output",
    pytest.param("host, shared output", marks=pytest.mark.cpu_only),
]


@pytest.mark.parametrize("op", [Exp, ExpWithBothRules])
@pytest.mark.parametrize("kept", KEPT)
@pytest.mark.heavy
def test_a_custom_op_has_second_derivatives_through_what_it_keeps(kept, op):
    f = squared_exp(op, kept)
    for inner, outer in (
        ("tape", "tape"),
        ("tape", "forward"),
        ("forward", "checkpoint"),
        ("forward", "forward"),
    ):
        assert_close(derivative(derivative(f, inner), outer)(parameter(X)), 4 * np.exp(2 * X), 1e-12)
    assert_close(kg.hvp(lambda x: total(f(x)), [constant(X)], [ONES])[0], 4 * np.exp(2 * X), 1e-12)


@pytest.mark.parametrize("op", [Exp, ExpWithBothRules])
@pytest.mark.parametrize(
    "kept",
    [
        "host array",
        pytest.param("host array, shared", marks=pytest.mark.cpu_only),
        "host data",
        "host number",
    ],
)
@pytest.mark.heavy
def test_what_a_custom_op_keeps_from_the_host_has_no_derivative(kept, op):
    f = squared_exp(op, kept)
    with kg.Tape():
        assert_close(derivative(f, "tape")(parameter(X)), 2 * np.exp(2 * X))
    for outer in "tape", "forward":
        with refused(r"no second derivative.*\n.*test_nesting.py.*in eval"):
            second(f, outer)


class Scale(kg.CustomOp):
    def eval(self, x, factor):
        self.factor = factor
        return x * factor

    def vjp(self, g):
        return Scale.apply(g, self.factor)


@pytest.mark.parametrize(
    "place", ["dict", "closure", "class", "object", "queue", "data", "input", "another op", "static"]
)
@pytest.mark.heavy
def test_floats_from_the_host_are_refused_wherever_eval_leaves_them(place):
    table, number, holder, box, data = {"other": 1}, None, SimpleNamespace(), queue.LifoQueue(), np.zeros(1)
    context = {}

    def to_closure(op, given, y):
        nonlocal number
        number = y

    def to_data(op, given, y):
        data[:] = y

    @kg.kernel
    def scale(x, out):
        out[0] = x[0] * kg.static(number)

    def by_constant(op, g):
        scale[1](g, out := kg.zeros_like(g))
        return out

    keep, rule = {
        "dict": (lambda op, given, y: table.update({id(op.x): y}), lambda op, g: g * table[id(op.x)]),
        "closure": (to_closure, lambda op, g: g * number),
        "class": (lambda op, given, y: setattr(type(op), "y", y), lambda op, g: g * op.y),
        "object": (lambda op, given, y: setattr(holder, "y", y), lambda op, g: g * holder.y),
        "queue": (lambda op, given, y: box.put(y), lambda op, g: g * box.queue[-1]),
        "data": (to_data, lambda op, g: g * kg.array(data)),
        "input": (lambda op, given, y: given.update(y=y), lambda op, g: g * op.given["y"]),
        "another op": (lambda op, given, y: setattr(op, "y", y), lambda op, g: Scale.apply(g, op.y)),
        "static": (to_closure, by_constant),
    }[place]

    class HostExp(kg.CustomOp):
        def eval(self, x, given):
            self.x, self.given = x, given
            keep(self, given, y := float(np.exp(x.numpy()[0])))
            return constant([y])

        def vjp(self, g):
            return rule(self, g)

    def f(x):
        return times(HostExp.apply(x, context), x)

    assert_close(derivative(f, "tape")(parameter([0.5])), [1.5 * np.exp(0.5)])
    with refused("no second derivative"):
        second(f, "tape", [0.5])


def host_exp(keep, rule):
    """`x exp(x)` for one element, by an op that gives `keep` the exponential from NumPy."""

    class HostExp(kg.CustomOp):
        def eval(self, x):
            y = np.exp(x.numpy())
            keep(self, y)
            return kg.array(y)

        def vjp(self, g):
            return rule(self, g)

    return lambda x: times(HostExp.apply(x), x)


def on_self(encode):
    return lambda op, y: setattr(op, "y", encode(y))


@kg.kernel
def scale_by_fixed_point(x, factor, out):
    out[0] = x[0] * kg.f64(factor) / 2.0**40


def by_fixed_point(g, factor):
    scale_by_fixed_point[1](g, factor, out := kg.zeros_like(g))
    return out


def by_captured_fixed_point(op, g):
    @kg.kernel
    def scale(x, out):
        out[0] = x[0] * kg.f64(op.y) / 2.0**40

    scale[1](g, out := kg.zeros_like(g))
    return out


def fixed_point(y):
    return (y * 2.0**40).astype(np.int64)


ENCODINGS = {
    "text": (lambda y: str(y[0]), lambda op, g: g * float(op.y)),
    "texts": (lambda y: y.astype(str), lambda op, g: g * kg.array(op.y.astype(float))),
    "bytes": (lambda y: y.tobytes(), lambda op, g: g * struct.unpack("d", op.y)[0]),
    "bits": (lambda y: y.view(np.int64), lambda op, g: g * kg.array(op.y.view(float))),
    "small integers": (lambda y: y.view(np.uint8), lambda op, g: g * kg.array(op.y.view(float))),
    "fixed point": (lambda y: int(y[0] * 1e9 + 0.5), lambda op, g: g * (op.y / 1e9)),
    "range": (lambda y: range(int(y[0] * 1e12)), lambda op, g: g * (len(op.y) / 1e12)),
    "scalar": (lambda y: fixed_point(y)[0], lambda op, g: by_fixed_point(g, op.y)),
    "compiled in": (lambda y: fixed_point(y)[0], by_captured_fixed_point),
    "array": (lambda y: kg.array(fixed_point(y)), lambda op, g: g * op.y.astype(kg.f64) * 2.0**-40),
}


def assert_has_only_a_first_derivative(f):
    assert_close(derivative(f, "tape")(parameter([0.5])), [1.5 * np.exp(0.5)], 1e-9)
    with refused("no second derivative"):
        second(f, "tape", [0.5])


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.heavy
def test_floats_from_the_host_are_refused_in_any_encoding(encoding):
    encode, rule = ENCODINGS[encoding]
    assert_has_only_a_first_derivative(host_exp(on_self(encode), rule))


@pytest.mark.parametrize("way", ["open", "path", "numpy", "import", "environment"])
@pytest.mark.heavy
def test_floats_from_the_host_are_refused_if_they_pass_outside_of_python(way, tmp_path, monkeypatch):
    path = tmp_path / "y.txt"
    name = str(path)
    monkeypatch.setenv("EXPONENTIAL", "0")

    def keep(op, y):
        path.write_text(str(y[0]))
        os.environ["EXPONENTIAL"] = str(y[0])

    def by_open():
        with open(name) as file:
            return file.read()

    def by_import():
        from numpy import loadtxt

        return loadtxt(name)

    read = {
        "open": by_open,
        "path": lambda: path.read_text(),
        "numpy": lambda: np.loadtxt(name),
        "import": by_import,
        "environment": lambda: os.getenv("EXPONENTIAL"),
    }[way]
    assert_has_only_a_first_derivative(host_exp(keep, lambda op, g: g * float(read())))


@pytest.mark.parametrize("cache", ["dict", "lru_cache", "last", "array"])
@pytest.mark.heavy
def test_floats_from_the_host_are_refused_if_an_earlier_call_has_left_them(cache):
    table, last, cached = {}, None, functools.lru_cache(lambda y: y)

    def in_variable(op, y):
        nonlocal last
        last = last if last == y[0] else y[0]

    keep, rule = {
        "dict": (on_self(lambda y: table.setdefault(y[0], y[0])), lambda op, g: g * op.y),
        "lru_cache": (on_self(lambda y: cached(y[0])), lambda op, g: g * op.y),
        "last": (in_variable, lambda op, g: g * last),
        "array": (on_self(lambda y: table.setdefault(y[0], kg.array(y))), lambda op, g: g * op.y),
    }[cache]
    assert_has_only_a_first_derivative(host_exp(keep, rule))


def test_floats_from_the_host_are_refused_if_another_op_takes_them_for_the_rule():
    table = {}

    class ScaleByTable(kg.CustomOp):
        def eval(self, x):
            return x * table["y"]

        vjp = eval

    f = host_exp(lambda op, y: table.update(y=y[0]), lambda op, g: ScaleByTable.apply(g))
    assert_has_only_a_first_derivative(f)


def test_bits_that_a_launch_gives_the_host_are_a_read_of_the_floats():
    class Cube(kg.CustomOp):
        def eval(self, x):
            self.square = (times(x, x) * 2.0**40).astype(kg.i64).numpy() / 2.0**40
            return times(times(x, x), x)

        def vjp(self, g):
            return times(g, kg.array(self.square)) * 3.0

    with refused("no second derivative"):
        second(Cube.apply, "tape")


def test_indices_counts_and_flags_from_the_host_are_constants():
    log = []

    class Largest(kg.CustomOp):
        """The square of the largest element, times the number of positive ones."""

        def eval(self, x):
            data = x.numpy()
            self.x, self.shape, self.dtype, self.device = x, x.shape, x.dtype, str(x.device)
            self.order, self.count, self.mode = np.argsort(data), int(np.sum(data > 0)), "square"
            self.is_finite, self.residual = np.isfinite(data).all(), float(data.sum())
            log.append(f"{self.residual}")
            return constant([self.count * data.max() ** 2])

        def vjp(self, g):
            assert self.is_finite and self.mode == "square"
            k, slope = int(self.order[-1]), kg.zeros(self.shape, self.dtype, device=self.device)
            slope[k : k + 1] = g * self.x[k : k + 1] * (math.sqrt(4.0) * self.count)
            return slope

    assert_close(second(Largest.apply, "tape", [1.0, 3.0, -2.0]), [0, 4, 0])


@pytest.mark.cpu_only
@pytest.mark.parametrize("way", ["numpy argument", "export", "thread"])
def test_what_eval_keeps_without_reading_the_host_itself_is_refused(way):
    class Cube(kg.CustomOp):
        def eval(self, x):
            if way == "numpy argument":
                multiply[3](x, x, square := np.zeros(3))
                self.square = kg.array(square)
            elif way == "export":
                np.square(x.numpy(), out=np.from_dlpack(square := doubles(3)))
                self.square = square.copy()
            else:
                with ThreadPoolExecutor(1) as pool:
                    self.square = pool.submit(times, x, x).result()
            return times(times(x, x), x)

        def vjp(self, g):
            return times(g, self.square) * 3.0

    with refused("no second derivative"):
        second(Cube.apply, "tape")


def test_a_rule_may_use_constants_that_eval_had_before_it_read_the_host():
    settings, shift = SimpleNamespace(gain=1.5), np.array([1.0, 2.0, 3.0])

    class Power(kg.CustomOp):
        def eval(self, x, p, weights):
            self.half = p / 2
            y = settings.gain * weights * x.numpy() ** p + shift * x.numpy()
            self.x, self.p, self.weights = x, p, weights
            return kg.array(y)

        def vjp(self, g):
            slope = 2.0 * self.half * settings.gain * kg.array(self.weights) * self.x ** (self.p - 1)
            return g * (slope + kg.array(shift))

    x = np.abs(X)
    assert_close(second(lambda x: Power.apply(x, 3.0, X), "tape", x), 9 * X * x)


class Divide(kg.CustomOp):
    """A solver in miniature, whose rule applies the op itself."""

    def eval(self, b, a):
        self.a, self.x = a, kg.array(b.numpy() / a.numpy())
        return self.x

    def vjp(self, g):
        by_b = Divide.apply(g, self.a)
        return by_b, -times(by_b, self.x)


@pytest.mark.heavy
@pytest.mark.parametrize("outer", ["tape", "forward"])
def test_a_rule_may_apply_its_own_op(outer):
    def f(x):
        return Divide.apply(times(x, x), fourth(x))

    assert_close(second(f, outer), 6 / X**4)
    assert_close(second(derivative(f, "tape"), outer), -24 / X**5)


def test_what_eval_computes_from_a_result_owes_its_derivative_to_the_rule():
    class Floor(kg.CustomOp):
        def eval(self, x):
            y = kg.floor(x)
            self.slope = y * 2.0
            x.numpy()
            return y

        def vjp(self, g):
            return times(g, self.slope)

    assert_close(second(Floor.apply, "tape"), 4 * np.floor(X))


def test_a_rule_may_reverse_a_tape_that_eval_recorded():
    class Fourth(kg.CustomOp):
        def eval(self, x):
            self.x = x.copy()
            self.x.requires_grad = True
            with kg.Tape() as self.tape:
                self.y = fourth(self.x)
            return self.y

        def vjp(self, g):
            self.tape.backward(grads={self.y: g}, retain_graph=True)
            return self.x.grad

    assert_close(second(lambda x: times(Fourth.apply(x), x), "tape"), 20 * X**3)


def test_scratch_space_that_a_later_call_overwrites_keeps_its_derivative():
    scratch = doubles(3)

    class Cube(kg.CustomOp):
        def eval(self, x):
            scratch.assign(times(x, x))
            self.square = scratch
            return times(scratch, x)

        def vjp(self, g):
            return times(g, self.square) * 3.0

    assert_close(second(lambda x: Cube.apply(Cube.apply(x)), "tape"), 72 * X**7)


@pytest.mark.parametrize(
    "rule, reason",
    [
        (lambda op, g, x: g.numpy() * 2 * op.x.numpy(), "on the host"),
        (lambda op, g, x: times(g, op.x) * (2.0 if total(g).item() else 0.0), "on the host"),
        (lambda op, g, x: kg.clamp(times(g, op.x) * 2.0, -100.0, 100.0), "not linear"),
        (lambda op, g, x: times(g, x) * 2.0, "captured"),
    ],
    ids=["numpy", "item", "clipped", "captured"],
)
@pytest.mark.heavy
def test_a_rule_that_cannot_be_differentiated_is_refused(rule, reason):
    class Square(kg.CustomOp):
        def eval(self, x):
            self.x = x
            return times(x, x)

        def vjp(self, g):
            return rule(self, g, x)

    x = parameter(X)
    with kg.Tape() as tape:
        slope = derivative(Square.apply, "tape")(x)
        loss = total(slope)
    assert_close(slope, 2 * X)
    with refused(reason):
        tape.backward(loss)
    assert not x.grad.numpy().any()
