"""What a block does not record: other threads, other libraries' writes, and second arrays on one memory."""

import copy
import linecache
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kerngrad as kg

X = np.array([1.0, 2.0, 3.0])
every_mode = pytest.mark.parametrize("mode", ["reverse", "checkpoint", "forward", "jacobian", "hvp"])


@kg.kernel
def square(x, y):
    y[kg.tid()] = x[kg.tid()] ** 2


def in_a_thread(f):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(f).result()


def slope(f, mode, x=None):
    """The slope of `f` along (1, 1, 1). For hvp it is found from the curvature of `t * f(x)` in t and x."""
    x = kg.array(X, requires_grad=True) if x is None else x

    def loss(x):
        return kg.sum(x) + f(x)  # which depends on x, whatever f loses

    if mode == "forward":
        with kg.FwdMode(param=x, seed=np.ones(3)):
            result = loss(x)
        return result.dual.item() - 3
    if mode == "jacobian":
        return kg.jacobian(loss, inputs=[x])[0, 0].sum() - 3
    if mode == "hvp":
        return kg.hvp(lambda x, t: t * loss(x), [x, kg.ones((), kg.f64)], [np.ones(3), 0.0])[1].item() - 3
    with kg.Tape(checkpoint=mode == "checkpoint") as tape:
        result = loss(x)
    tape.backward(result)
    return x.grad.numpy().sum() - 3


def squared(x, y=None):
    y = kg.zeros(3, kg.f64) if y is None else y
    square[3](x, y)
    return y


def refused(match):
    return pytest.raises(kg.GradientError, match=match)


def shared():
    """A tensor of the default device whose memory arrays can share, as another library's."""

    class Tensor:
        source = kg.zeros(3, kg.f64)
        __dlpack__, __dlpack_device__ = source.__dlpack__, source.__dlpack_device__

    return Tensor()


# Threads


@every_mode
@pytest.mark.parametrize("work", [squared, lambda x: squared(squared(x)).copy(), lambda x: x[::-1].copy()])
def test_what_another_thread_computed_from_a_live_array_is_refused(work, mode):
    for _ in range(3):  # Launches that repeat take a shorter way.
        squared(squared(kg.array(X)))
    with refused("another thread computed"):
        slope(lambda x: kg.sum(in_a_thread(lambda: work(x))), mode)


class SumOfSines(kg.CustomOp):
    def eval(self, x):
        return kg.array(np.sin(x.numpy()).sum())


@every_mode
@pytest.mark.parametrize(
    "work", [SumOfSines.apply, lambda x: kg.linspace(x[0], x[1], 3), lambda x: kg.arange(x[0], 9.0)]
)
def test_what_another_thread_computed_on_the_host_is_refused(work, mode):
    with refused("another thread computed"):
        slope(lambda x: kg.sum(in_a_thread(lambda: work(x))), mode)
    assert slope(lambda x: kg.sum(in_a_thread(lambda: work(kg.detach(x)))), mode) == 0


@pytest.mark.cpu_only
@every_mode
@pytest.mark.parametrize("wrap", [kg.array, kg.asarray, lambda data: data])
def test_what_another_thread_stored_in_a_numpy_argument_is_refused(wrap, mode):
    def f(x, is_used):
        data = np.zeros(3)
        in_a_thread(lambda: squared(x, data))
        return kg.sum(x * wrap(data if is_used else np.ones(3)))

    with refused("another thread computed"):
        slope(lambda x: f(x, True), mode)
    assert slope(lambda x: f(x, False), mode) == 3


@every_mode
def test_a_write_by_another_thread_is_refused(mode):
    def f(x):
        y = squared(x)
        in_a_thread(lambda: y[:1].fill(0.0))
        return kg.sum(y)

    with refused("another thread wrote"):
        slope(f, mode)


def test_a_seed_or_a_dual_that_a_thread_computed_is_refused():
    x = kg.array(X, requires_grad=True)
    with kg.Tape() as tape:
        ours, theirs = squared(x), in_a_thread(lambda: squared(x))
    with refused("another thread"):
        tape.backward(grads={ours: X, theirs: X})
    with kg.FwdMode(param=x):
        theirs = in_a_thread(lambda: squared(x))
    with refused("another thread"):
        _ = theirs.dual
    theirs.fill(1.0)
    assert theirs.dual.numpy().tolist() == [0, 0, 0]
    for mode in ("forward", "reverse"):
        with refused("another thread"):
            kg.jacobian(lambda x: in_a_thread(lambda: squared(x)), inputs=[x], mode=mode)


@every_mode
def test_threads_may_log_and_compute_constants(mode):
    @kg.kernel
    def detaching(x, y):
        y[kg.tid()] = kg.detach(x[kg.tid()])

    def f(x):
        y, scratch, detached = squared(x), kg.zeros(3, kg.f64), kg.zeros(3, kg.f64)
        assert in_a_thread(lambda: float(kg.sum(squared(x, scratch)))) == 14
        scratch.fill(1.0)
        in_a_thread(lambda: detaching[3](x, detached))
        constants = in_a_thread(lambda: squared(kg.array(X)) + kg.detach(x) + (x > 0).astype(kg.f64))
        return kg.sum(y * (scratch + detached + constants + kg.detach(in_a_thread(lambda: -x))))

    assert slope(f, mode) == np.sum(2 * X * (2 + X + X**2))


def test_threads_with_blocks_of_their_own_share_an_input():
    x, together = kg.array(X, requires_grad=True), threading.Barrier(3, timeout=120)

    def work(forward):
        with kg.FwdMode(param=x, seed=X) if forward else kg.Tape() as block:
            together.wait()
            y = squared(x)
            together.wait()
        together.wait()
        return y.dual.numpy() if forward else block.backward(grads={y: np.ones(3)})

    with ThreadPoolExecutor(3) as pool:
        _, dual, _ = pool.map(work, [False, True, False])
    assert dual.tolist() == (2 * X**2).tolist() and x.grad.numpy().tolist() == (4 * X).tolist()


def test_a_thread_may_write_a_parameter_before_its_first_use_and_after_its_last():
    x = kg.array(X / 2, requires_grad=True)
    with kg.Tape() as tape:
        in_a_thread(lambda: x.__imul__(2.0))
        y = squared(x)
        in_a_thread(lambda: x.fill(0.0))
    in_a_thread(lambda: y.fill(0.0))
    tape.backward(grads={y: np.ones(3)})
    assert x.grad.numpy().tolist() == [2, 4, 6]


def gradient_of_cubes(x):
    with kg.Tape() as tape:
        y = squared(x) * x
    tape.backward(grads={y: np.ones(3)})
    return x.grad


@pytest.mark.parametrize("mode", ["reverse", "forward"])
@pytest.mark.parametrize("work", [gradient_of_cubes, lambda x: kg.hvp(lambda x: kg.sum(x * x * x), x, X)[0]])
def test_a_derivative_that_another_thread_found_is_no_silent_constant(work, mode):
    with refused("another thread computed"):
        slope(lambda x: kg.sum(in_a_thread(lambda: work(x))), mode)


# Shared memory


@every_mode
def test_memory_that_the_block_has_written_can_be_wrapped_again(mode):
    def f(x):
        between = shared()
        square[3](x, kg.asarray(between))
        return kg.sum(squared(kg.from_dlpack(between)))

    assert slope(f, mode) == np.sum(4 * X**3)


@every_mode
def test_two_earlier_arrays_on_one_memory_are_refused(mode):
    between = shared()
    first, second = kg.asarray(between), kg.asarray(between)

    def f(x):
        squared(x, first)
        return kg.sum(second)

    with refused("share memory"):
        slope(f, mode)


@every_mode
def test_a_write_through_a_second_array_is_refused(mode):
    between = shared()
    first, second = kg.asarray(between), kg.asarray(between)

    def f(x):
        squared(x, first)
        second[0] = 1.0  # the same value, but a constant
        return kg.sum(first)

    with refused("share memory"):
        slope(f, mode)


@pytest.mark.cpu_only
@every_mode
@pytest.mark.parametrize("first", [True, False])
def test_numpy_data_under_a_parameter_is_refused(first, mode):
    data = X.copy()
    x = kg.asarray(data, requires_grad=True)
    with refused("share memory"):
        if first and mode == "reverse":
            with kg.Tape():
                squared(data)
                squared(x)
        slope(lambda x: kg.sum(squared(data)), mode, x)


@pytest.mark.cpu_only
def test_a_numpy_view_of_an_array_that_becomes_live_is_refused():
    y = kg.zeros(3, kg.f64)
    view = np.asarray(y)
    with refused("share memory"):
        slope(lambda x: kg.sum(squared(x, y) * view), "reverse")

    def f(x):
        y = squared(x)
        with kg.no_grad():
            constant = np.asarray(y)
            assert np.shares_memory(constant, np.asarray(y[::-1])) and not constant.flags.writeable
        return kg.sum(y * constant)

    assert slope(f, "reverse") == np.sum(2 * X**3)


@pytest.mark.cpu_only
@every_mode
def test_parts_of_one_numpy_array_that_do_not_overlap_are_apart(mode):
    table = np.ones((3, 3))
    first, second = kg.asarray(table[:, 0]), kg.asarray(table[:, 1])

    def f(x):
        squared(x, first)
        table[:, 2] = 5.0
        squared(first, second)
        return kg.sum(first + second * table[:, 2])

    assert slope(f, mode) == np.sum(2 * X + 20 * X**3)


@pytest.mark.cpu_only
@every_mode
@pytest.mark.parametrize("exported", ["wrapped", "before", "in no_grad"])
def test_a_write_through_numpy_is_refused(exported, mode):
    def f(x):
        y = kg.asarray(data := np.zeros(3)) if exported == "wrapped" else kg.zeros(3, kg.f64)
        if exported == "before":
            data = np.from_dlpack(y)
        squared(x, y)
        if exported == "in no_grad":
            with kg.no_grad():
                data = np.from_dlpack(y)
        data[1] = 0.0
        return kg.sum(y)

    with refused("written through NumPy"):
        slope(f, mode)


@pytest.mark.cpu_only
@pytest.mark.parametrize("checkpoint", [False, True])
def test_numpy_may_write_outside_the_block_and_to_what_is_not_used_again(checkpoint):
    data, out = X.copy(), np.zeros(3)
    x, y = kg.asarray(data, requires_grad=True), kg.asarray(out)
    for scale in (1, 2, 4):
        with kg.Tape(checkpoint=checkpoint) as tape:
            squared(x, y)
            data *= 2
        out[:] = np.nan
        kg.zero_grad(x)
        tape.backward(grads={y: np.ones(3)})
        assert x.grad.numpy().tolist() == (2 * scale * X).tolist()
    with kg.Tape() as tape:
        squared(x, y)
        out[0] = 0.0
    with refused("written through NumPy"):
        tape.backward(grads={y: np.ones(3)})


@pytest.mark.cpu_only
@every_mode
def test_a_copy_of_numpy_data_that_the_block_has_written_is_refused(mode):
    def f(x):
        squared(x, kg.asarray(data := np.zeros(3)))
        return kg.sum(kg.array(data[1:]))

    with refused("share memory"):
        slope(f, mode)


@pytest.mark.cpu_only
def test_an_optimizer_may_step_a_parameter_on_shared_memory_inside_a_block():
    x = kg.asarray(X.copy(), requires_grad=True)
    x.grad = 1.0
    with kg.Tape() as tape:
        first = squared(x)
        kg.optim.SGD(x, lr=1.0).step()
        loss = kg.sum(first + squared(x))
    tape.backward(loss)
    assert x.grad.numpy().tolist() == (1 + 2 * X + 2 * (X - 1)).tolist()


# Calls and copies that a block does not see


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_a_second_derivative_inside_a_block_is_no_silent_constant(mode):
    def energy(x):
        x *= x
        return kg.sum(x * x)

    def product(x):
        return kg.hvp(energy, [x], [np.ones(3)])[0]

    def captured(x):
        return kg.hvp(lambda c: kg.sum(c * c * x), [kg.array(X)], [np.ones(3)])[0]

    assert slope(lambda x: kg.sum(product(x)), mode) == 24 * 6  # of 12 x^2
    assert slope(lambda x: kg.sum(captured(x)), mode) == 6  # of 2 x
    assert slope(lambda x: kg.sum(kg.detach(product(x)) * x + product(kg.array(X)) * x), mode) == 24 * 14


@pytest.mark.parametrize("mode", ["reverse", "forward"])
@pytest.mark.parametrize("call", [kg.jacobian, kg.gradcheck])
def test_the_outputs_of_a_jacobian_inside_a_block_are_no_silent_constants(call, mode):
    def f(x, uses):
        call(square, dim=3, inputs=[x], outputs=[y := kg.zeros(3, kg.f64)])
        return kg.sum(y if uses else x * x)

    assert slope(lambda x: f(x, False), mode) == 12
    with refused("kg.jacobian"):
        slope(lambda x: f(x, True), mode)


@pytest.mark.parametrize("mode", ["reverse", "checkpoint", "forward"])
def test_copies_keep_a_derivative_and_pickles_do_not_drop_one(mode):
    stored = []
    assert slope(lambda x: stored.append(pickle.dumps(x)) or kg.sum(copy.deepcopy(x) * x), mode) == 12
    assert slope(lambda x: kg.sum(kg.detach(pickle.loads(stored[0])) * x), mode) == 6
    with refused("pickled"):
        slope(lambda x: kg.sum(pickle.loads(pickle.dumps(x * x))), mode)


def test_a_gradient_that_was_found_inside_the_block_is_no_silent_constant():
    x = kg.array(X, requires_grad=True)
    with kg.Tape() as tape:
        tape.backward(kg.sum(squared(x)), retain_graph=True)
        assert kg.sum(kg.detach(x.grad)).item() == 12
        with refused("differentiate it again"):
            kg.sum(x.grad * x.grad)


@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_term_that_is_added_after_the_block_is_refused(checkpoint):
    x, loss = kg.array(X, requires_grad=True), kg.zeros((), kg.f64)

    def record():
        with kg.Tape(checkpoint=checkpoint) as tape:
            loss.__iadd__(kg.sum(squared(x)))
        return tape

    tapes = record(), record()  # Each has its own part of one loss.
    loss.fill(0.0)
    loss += kg.sum(x)  # This is another evaluation.
    for tape in tapes:
        tape.backward(loss)
    assert x.grad.numpy().tolist() == (4 * X).tolist()
    tape = record()
    with kg.FwdMode(param=x):  # So is this.
        loss += kg.sum(x)
    tape.backward(loss)
    tape = record()
    kg.jacobian_fd(lambda x: loss.__iadd__(kg.sum(x)), inputs=[x])  # And this.
    tape.backward(loss)
    assert x.grad.numpy().tolist() == (8 * X).tolist()
    tape = record()
    loss += kg.sum(x)
    with refused("after the tape's block"):
        tape.backward(loss)


@kg.kernel
def add_to_one(losses, which):
    losses[which[0]] += 1.0


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("by_index", [False, True])
def test_only_the_loss_that_was_updated_after_the_block_is_refused(checkpoint, by_index):
    x, losses = kg.array(X, requires_grad=True), kg.zeros(3, kg.f64)
    with kg.Tape(checkpoint=checkpoint) as tape:
        losses += kg.sum(squared(x))
    losses[0] = 0.0
    losses[0] += 1.0  # This is another evaluation.
    add_to_one[1](losses, kg.array([1])) if by_index else losses[1].__iadd__(0.0)
    with refused("after the tape's block"):
        tape.backward(losses[1])
    tape.backward(losses[0], {losses[2]: 1.0}, retain_graph=True)
    tape.backward(grads={losses[1]: 1.0}, retain_graph=True)  # A seed is for the value at the block's end.
    tape.backward(grads={losses: 1.0})
    assert x.grad.numpy().tolist() == (12 * X).tolist()


@pytest.mark.parametrize("checkpoint", [False, True])
def test_an_error_from_an_array_expression_names_its_line(checkpoint):
    def lines_of(error):
        return [linecache.getline(frame.filename, frame.lineno).strip() for frame in error.value.frames]

    x = kg.array([1.0, 0.0], requires_grad=True)
    with kg.Tape(checkpoint=checkpoint) as tape:
        harmless = 1.0 / (x + 1.0)
        harmful = 1.0 / x
        loss = kg.sum(harmful + 1.0 / harmless)
    with pytest.raises(kg.GradientError) as caught:
        tape.backward(loss, check_nan=True)
    assert lines_of(caught) == ["harmful = 1.0 / x"]
    with pytest.raises(kg.BoundsError) as caught:
        kg.gather(x, [1])
        outside = kg.gather(x, [2])
        outside.numpy()
    assert lines_of(caught) == ["outside = kg.gather(x, [2])"]


@pytest.mark.parametrize("mode", ["reverse", "forward", "hvp"])
def test_an_array_that_is_filled_with_constants_is_live_no_more(mode):
    def f(x):
        (y := squared(x)).fill(2.0)
        factor = np.sum(y)
        with refused("plain numbers"):
            np.sum(squared(x, y))
        return factor * kg.sum(x)

    assert slope(f, mode) == 18
