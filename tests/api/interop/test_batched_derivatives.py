"""The tapes, blocks of forward mode and `CustomOp`s of a function that runs on a batch."""

import gc
import weakref

import numpy as np
import pytest
from batches import Mapped, close, gradients

import kerngrad as kg

X, W = np.random.default_rng(0).uniform(0.5, 1.5, (3, 4)), np.array([1.0, -2, 0.5, 3])


@kg.kernel
def multiply(a, b, y):
    i = kg.tid()
    y[i] = a[i] * b[i]


def times(first, *others):
    for other in others:
        multiply[len(first)](first, other, product := kg.zeros_like(first))
        first = product
    return first


def check(function, value, by_x, by_w, runs=1, checkpoint=False):
    """Compare a function of a mapped `x` and a shared `w`, and its slopes, with those of each element."""
    mapped = Mapped(function, len(X))
    close(mapped(X, W), value)
    mapped.runs = 0
    found = gradients(mapped, X, W, checkpoint=checkpoint)
    for each, expected in zip(found, (value, 2 * value * by_x, (2 * value * by_w).sum(0)), strict=True):
        close(each, expected, 1e-10)
    assert mapped.runs == runs


# Blocks


def by_watch(x, w):
    with kg.Tape() as tape:
        tape.watch(w)
        y = times(x, x, w, w)
    tape.backward(grads={y: 0.5})
    return w.grad


def by_requires_grad(x, w):
    w = w.copy()
    w.requires_grad = True
    with kg.Tape(checkpoint=True) as tape:
        y = times(x, w, w)
    tape.backward(grads={y: x}, retain_graph=True)
    tape.zero()
    tape.backward(grads={y: times(x, kg.full_like(x, 0.5))})
    return kg.get_grad(w)


def by_forward_mode(x, w):
    with kg.FwdMode(param=w, seed=np.full(4, 0.5)):
        y = times(w, w)
        dual = y.dual
        multiply[4](y, times(x, x), y)
    return dual


@pytest.mark.parametrize("function", [by_watch, by_requires_grad, by_forward_mode])
def test_each_slice_has_its_own_derivative_by_a_shared_array(function):
    check(function, X**2 * W, 2 * X * W, X**2)


@pytest.mark.heavy
def test_gradients_nest_under_nested_batches():
    def curvature(x, w):
        with kg.Tape() as outer:
            outer.watch(x)
            with kg.Tape() as inner:
                inner.watch(x)
                loss = kg.sum(times(x, x, x, w))
            total = kg.sum(inner.gradient(loss, [x])[0])
        return outer.gradient(total, [x])[0]

    x = np.stack([X, -2 * X])
    close(Mapped(mapped := Mapped(curvature, 3), 2)(x, W), 6 * x * W)
    assert mapped.runs == 1


@pytest.mark.heavy
def test_a_hessian_times_a_vector():
    mapped = Mapped(lambda x, w: kg.hvp(lambda x: kg.sum(times(x, x, x)), [x], [w])[0], 3)
    close(mapped(X, W), 6 * X * W)
    assert mapped.runs == 1


@pytest.mark.heavy
def test_each_slice_trains_its_own_parameter():
    def train(x, _):
        w, loss = kg.ones(4, kg.f64, requires_grad=True), kg.zeros((), kg.f64)
        optimizer = kg.optim.SGD([w], lr=0.1)
        for _ in range(3):
            with kg.Tape(loss):
                loss += kg.sum(times(w, w, x))
            optimizer.step()
        return w

    close((mapped := Mapped(train, 3))(X, W), (1 - 0.2 * X) ** 3)
    assert mapped.runs == 1


@pytest.mark.heavy
def test_slices_add_in_turn_to_the_gradient_of_a_captured_parameter():
    w = kg.array(W, requires_grad=True)

    def f(x, _, accumulates):
        with kg.Tape() as tape:
            loss = kg.sum(times(w, w, x))
        return tape.backward(loss) or w.grad.copy() if accumulates else tape.gradient(loss, [w])[0]

    close((mapped := Mapped(lambda *x: f(*x, False), 3))(X, W), 2 * W * X)
    assert mapped.runs == 1 and not w.grad.numpy().any()
    close(Mapped(lambda *x: f(*x, True), 3)(X, W), np.cumsum(2 * W * X, 0))


def test_a_host_read_after_a_block_runs_the_slices_afresh_past_any_handler():
    handled = []

    def f(x, w):
        w.assign(by_watch(x, w))
        try:
            return w if kg.detach(x).numpy().min() > 0 else x
        except Exception as error:
            handled.append(error)

    check(f, X**2 * W, 2 * X * W, X**2, runs=4)
    assert not handled


def test_a_tape_that_outlives_the_function_is_that_of_one_slice():
    kept = []

    def f(x, w):
        with kg.Tape() as tape:
            tape.watch(x)
            kept.append((tape, x, y := times(x, x)))
        return y

    Mapped(f, 3)(X, W)
    tape, x, y = kept[-1]
    tape.backward(grads={y: 1.0})
    close(x.grad, 2 * X[-1])
    with pytest.raises(kg.Error, match="a run under vmap, which has ended"):
        kept[0][0].backward(grads={kept[0][2]: 1.0})


def test_an_inner_gradient_that_no_block_has_followed_is_refused():
    def f(x, w):
        with kg.Tape() as tape:
            tape.watch(x)
            tape.backward(grads={times(x, x): 1.0}, retain_graph=True)
            return times(x.grad, x)

    with pytest.raises(kg.GradientError, match="inside its own block"):
        Mapped(f, 3)(X, W)


def test_a_slice_that_handles_an_error_of_its_tape_does_so_alone():
    def slope_or_zero(x):
        with kg.Tape() as tape:
            tape.watch(x)
            y = kg.sqrt(x)
        try:
            tape.backward(grads={y: 2.0}, check_nan=True)
        except kg.GradientError:
            return kg.zeros_like(x)
        return x.grad

    close(Mapped(slope_or_zero, 3)(np.array([[4.0], [0], [16]])), [[0.5], [0], [0.25]])


@pytest.mark.parametrize("size", [1, 3, 600])
def test_a_loss_that_is_updated_after_its_block_is_refused(size):
    def doubled(x):
        with kg.Tape() as tape:
            tape.watch(x)
            loss = times(x, x)
        multiply[1](loss, kg.full_like(x, 2), loss)
        return tape.gradient(loss, [x])[0]

    with pytest.raises(kg.GradientError, match="the loss was updated"), kg.Tape():
        Mapped(doubled, size)(np.ones((size, 1)))


def test_a_checkpointed_tape_keeps_a_shared_input_for_the_later_slices():
    def scaled(x, w):
        with kg.Tape() as tape:
            tape.watch(w)
            loss = kg.sum(times(w, w))
        return x * kg.detach(tape.gradient(loss, [w])[0])[0].item()

    close(gradients(Mapped(scaled, 3), X, W, checkpoint=True)[0], 2 * W[0] * X)


@pytest.mark.parametrize("reads", [False, True])
def test_a_suspended_result_has_its_derivative(reads):
    def product(x, w):
        kg.suspend_grad(y := times(x, w))
        return y if not reads or x.numpy().any() else None

    check(product, X * W, W, X, runs=3 if reads else 1)


def test_the_dual_of_a_captured_array_is_refused_after_the_batch():
    scratch = kg.zeros(4, kg.f64)

    def f(x, w):
        with kg.FwdMode(param=x, seed=w):
            multiply[4](x, x, scratch)
        return scratch.dual

    close(Mapped(f, 3)(X, W), 2 * X * W)
    with pytest.raises(kg.GradientError, match="one for each slice"):
        _ = scratch.dual


# Custom ops


class SquareTimes(kg.CustomOp):
    """`a * a * b`."""

    def eval(self, a, b):
        self.a, self.twice = a, times(a, b, kg.full_like(a, 2))
        return times(a, a, b)

    def vjp(self, seed):
        return times(seed, self.twice), times(seed, self.a, self.a)


class InPlace(SquareTimes):
    def vjp(self, seed):
        multiply[4](seed, self.twice, self.twice)
        return self.twice, times(seed, self.a, self.a)


class ReadsInItsRule(SquareTimes):
    def vjp(self, seed):
        multiply[4](seed, self.twice, self.twice)
        return self.twice.numpy(), seed.numpy() * self.a.numpy() ** 2


class RunsATape(SquareTimes):
    def vjp(self, seed):
        with kg.Tape() as tape:
            tape.watch(b := kg.zeros_like(seed))
            y = times(self.a, self.a, b)
        tape.backward(grads={y: seed})
        return times(seed, self.twice), b.grad


class ReadsInEval(SquareTimes):
    def eval(self, a, b):
        return super().eval(kg.array(a.numpy()), b)


class KeepsATape(kg.CustomOp):
    def eval(self, a, b):
        self.inputs = a.copy(), b.copy()
        with kg.Tape() as self.tape:
            self.tape.watch(*self.inputs)
            self.y = times(self.inputs[0], *self.inputs)
        return self.y

    def vjp(self, seed):
        self.tape.backward(grads={self.y: seed})
        return [each.grad for each in self.inputs]


def twice(op):
    """`x**5 * w**2`, by two applications of an op."""
    return lambda x, w: op.apply(op.apply(x, w), x)


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize(
    ("op", "runs"),
    [(SquareTimes, 1), (InPlace, 1), (ReadsInItsRule, 1), (RunsATape, 1), (ReadsInEval, 3), (KeepsATape, 4)],
)
def test_a_custom_op_covers_the_batch_unless_its_eval_cannot(op, runs, checkpoint):
    check(twice(op), X**5 * W**2, 5 * X**4 * W**2, 2 * X**5 * W, runs, checkpoint)


def test_the_launches_of_a_rule_cover_the_batch():
    with kg.profile() as timings:
        gradients(Mapped(SquareTimes.apply, 3), X, W)
    assert timings.times["multiply"].launches == 7


@pytest.mark.heavy
@pytest.mark.parametrize("op", [InPlace, ReadsInItsRule])
def test_a_custom_op_under_nested_batches(op):
    x = np.stack([X, -0.5 * X])
    value, by_x, by_w = gradients(Mapped(mapped := Mapped(twice(op), 3), 2), x, W)
    close(value, x**5 * W**2)
    close(by_x, 10 * x**9 * W**4, 1e-10)
    close(by_w, (4 * x**10 * W**3).sum((0, 1)), 1e-10)
    assert mapped.runs == 1


@pytest.mark.parametrize("op", [SquareTimes, ReadsInItsRule])
def test_a_rule_sees_what_eval_left_in_an_array_that_is_then_overwritten(op):
    scratch = kg.zeros(4, kg.f64)

    class KeepsScratch(op):
        def eval(self, a, b):
            y = super().eval(a, b)
            scratch.assign(self.twice)
            self.twice = scratch
            return y

    check(twice(KeepsScratch), X**5 * W**2, 5 * X**4 * W**2, 2 * X**5 * W)


@pytest.mark.parametrize("reads", [False, True])
def test_a_rule_sees_what_a_later_ops_rule_has_stored(reads):
    class Relay(kg.CustomOp):
        def eval(self, x, box, stores):
            self.box, self.stores = box, stores
            return x

        def vjp(self, seed):
            if not self.stores:
                return self.box.seed
            self.box.seed.assign(seed.numpy() if reads else seed)
            return None

    def f(x, w):
        box = type("Box", (), {"seed": kg.zeros_like(x)})
        return times(Relay.apply(Relay.apply(x, box, False), box, True), w)

    check(f, X * W, W, X)


@pytest.mark.heavy
def test_forward_mode_through_a_custom_op():
    class WithTangents(SquareTimes):
        def jvp(self, da, db):
            return times(da, self.twice) + times(db, self.a, self.a)

    def slope(x, w):
        with kg.FwdMode(param=x, seed=np.ones(4)):
            y = WithTangents.apply(x, w)
        return y.dual

    check(slope, 2 * X * W, 2 * W, 2 * X)


def slope_through(op):
    def slope(x, w):
        with kg.Tape() as tape:
            tape.watch(x)
            y = twice(op)(x, w)
        tape.backward(grads={y: 1.0})
        return x.grad

    return slope


@pytest.mark.heavy
def test_second_derivatives_through_a_custom_op():
    check(slope_through(InPlace), 5 * X**4 * W**2, 20 * X**3 * W**2, 10 * X**4 * W)
    close(Mapped(slope_through(ReadsInItsRule), 3)(X, W), 5 * X**4 * W**2)
    with pytest.raises(kg.GradientError, match="ReadsInItsRule has no second derivative"):
        gradients(Mapped(slope_through(ReadsInItsRule), 3), X, W)


@kg.kernel
def draw(y):
    y[kg.tid()] = kg.random()


def test_a_rule_draws_the_same_numbers_whether_or_not_the_slices_run_together():
    class Noisy(SquareTimes):
        def vjp(self, seed):
            draw[4](noise := kg.zeros_like(seed))
            return noise, None

    def noise(x, reads):
        if reads:
            x.numpy()
        with kg.Tape() as tape:
            tape.watch(x)
            y = Noisy.apply(x, x)
        tape.backward(grads={y: 1.0})
        return times(x.grad, x)

    def run(reads):
        kg.seed(1)
        found = (mapped := Mapped(lambda x: noise(x, reads), 3))(np.ones((3, 4))).numpy()
        assert mapped.runs == (3 if reads else 1)
        return found

    assert (run(False) == run(True)).all() and len(np.unique(run(False))) == 12


def test_errors_name_the_users_op():
    class Bare(kg.CustomOp):
        def eval(self, x):
            return x

    with pytest.raises(kg.GradientError, match="Bare, which has no rule for reverse mode"):
        gradients(Mapped(Bare.apply, 3), X)


@pytest.mark.heavy
def test_a_custom_op_takes_structs_of_vectors_in_any_layout():
    @kg.struct
    class Particle:
        position: kg.vec2d
        kind: int

    class Triple(kg.CustomOp):
        def eval(self, particles):
            return 3 * particles.position, particles.kind

        def vjp(self, seed):
            gradient = kg.zeros(2, Particle, layout="soa")
            gradient.position.assign(3 * seed)
            return gradient

    def f(x):
        particles = kg.zeros(2, Particle, layout="soa")
        particles.position.assign(x.astype(kg.vec2d))
        return Triple.apply(particles)[0]

    x = X.reshape(3, 2, 2)
    close(gradients(mapped := Mapped(f, 3), x)[1], 18 * x)
    assert mapped.runs == 1


def test_a_run_is_freed_without_the_collector():
    class Noted(SquareTimes):
        def eval(self, a, b):
            buffers.append(weakref.ref(a.views[0].buffer))
            return super().eval(a, b)

    def run():
        gradients(Mapped(lambda x, w: Noted.apply(by_watch(x, w), x), 3), X, W)

    buffers = []
    run()  # Compiling leaves cycles.
    gc.disable()
    try:
        run()
        assert buffers[-1]() is None
    finally:
        gc.enable()
