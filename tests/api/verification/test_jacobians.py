"""`kg.jacobian`, `jacobian_fd`, `gradcheck` and `jacobian_plot`."""

import functools
import io
import logging
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kerngrad as kg
from kerngrad.verification import progress

pytestmark = pytest.mark.filterwarnings("error:gradcheck")

WAYS = {
    "forward": functools.partial(kg.jacobian, mode="forward"),
    "reverse": functools.partial(kg.jacobian, mode="reverse"),
    "differences": kg.jacobian_fd,
}


@pytest.fixture(params=WAYS)
def jacobian(request):
    return WAYS[request.param]


def param(data, dtype=kg.f64):
    return kg.array(data, dtype, requires_grad=True)


def zeros(shape, dtype=kg.f64):
    return kg.zeros(shape, dtype)


def check(found, expected):
    assert found.keys() == expected.keys()
    for pair, block in expected.items():
        assert found[pair].shape == np.shape(block)
        assert_allclose(found[pair], block, atol=1e-7)


@kg.kernel
def product(a: kg.Array[float], b: kg.Array[float], out: kg.Array[float]):
    i = kg.tid()
    out[i] = a[i] * b[i]


@kg.kernel
def square(x: kg.Array[float]):
    i = kg.tid()
    x[i] = x[i] * x[i]


@kg.kernel
def mixed(n: int, x: kg.Array[float], at: kg.Array[int], w: kg.Array[float], hits: kg.Array[int], y, z):
    i = kg.tid()
    hits[i] += 1
    y[i] = n * x[at[i]] * w[i]
    z[()] += x[i]


def mixed_arguments():
    inputs = [3, param([1, 2]), kg.array([1, 0]), kg.array([5, 7], kg.f64)]
    return {"dim": 2, "inputs": inputs, "outputs": [zeros(2, int), zeros(2), zeros(())]}


@kg.struct
class Body:
    mass: float
    kind: int
    pos: kg.vec2


@kg.kernel
def moments(bodies: kg.Array[Body], m: kg.mat22, out: kg.Array[Body]):
    i = kg.tid()
    out[i] = Body(bodies[i].mass ** 2, bodies[i].kind, m @ bodies[i].pos)


def moments_arguments(scalar):
    bodies = param([Body(1, 4, (2, 3)), Body(4, 5, (5, 6))], Body.astype(scalar))
    m = param([[1, 2], [3, 4]], kg.matrix((2, 2), scalar))
    return {"dim": 2, "inputs": [bodies, m], "outputs": [zeros(2, Body.astype(scalar))]}


# What is differentiated


def test_other_arguments_count_but_have_no_blocks(jacobian):
    arguments = mixed_arguments()
    found = jacobian(mixed, **arguments)
    check(found, {(1, 1): [[0, 15], [21, 0]], (1, 2): [[1, 1]]})
    assert [a.numpy().tolist() for a in arguments["outputs"]] == [[1, 1], [30, 21], 3]
    copy = pickle.loads(pickle.dumps(found))
    assert (copy.input_names, copy.output_names) == ({1: "x"}, {1: "y", 2: "z"})


def test_structs_go_element_by_element(jacobian):
    by_body = np.zeros((6, 6))
    by_body[0, 0], by_body[3, 3] = 2, 8
    by_body[1:3, 1:3] = by_body[4:, 4:] = [[1, 2], [3, 4]]
    by_m = [[0] * 4, [2, 3, 0, 0], [0, 0, 2, 3], [0] * 4, [5, 6, 0, 0], [0, 0, 5, 6]]
    check(jacobian(moments, **moments_arguments(kg.f64)), {(0, 0): by_body, (1, 0): by_m})


def test_views_of_one_array(jacobian):
    state = param([[1, 2], [3, 4], [0, 0]])
    found = jacobian(product, 2, [state[0, ::-1], state[1]], [state[2]])
    check(found, {(0, 0): np.diag([3, 4]), (1, 0): np.diag([2, 1])})
    assert_array_equal(state.numpy(), [[1, 2], [3, 4], [6, 4]])


def test_an_array_passed_twice_has_its_whole_derivative_in_both_places(jacobian):
    x = param([1, 2])
    check(jacobian(product, 2, [x, x], [zeros(2)]), dict.fromkeys([(0, 0), (1, 0)], np.diag([2, 4])))


def test_an_array_that_is_both_input_and_output(jacobian):
    x, w = param([1, 2]), param([3, 5])
    check(jacobian(product, 2, [x, w], [x]), {(0, 0): np.diag([3, 5]), (1, 0): np.diag([1, 2])})
    assert_array_equal(x.numpy(), [3, 10])


def test_an_output_that_is_read_and_an_input_that_is_written(jacobian):
    @kg.kernel
    def step(x: kg.Array[float], y: kg.Array[float]):
        i = kg.tid()
        x[i] *= x[i]
        y[i] += y[i] * x[i]

    x, y = param([2, 3]), param([10, 100])
    check(jacobian(step, 2, [x], [y]), {(0, 0): np.diag([40, 600])})
    assert_array_equal([x.numpy(), y.numpy()], [[2, 3], [50, 1000]])


def test_empty_constant_and_unchanged_outputs(jacobian):
    found = jacobian(lambda x, none: (kg.ones(3), x, None, none), inputs=[param([1, 2]), param([])])
    expected = {(0, 0): np.zeros((3, 2)), (0, 1): np.eye(2), (0, 3): np.zeros((0, 2))}
    check(found, expected | {(1, o): block[:, :0] for (_, o), block in expected.items()})


def test_an_input_that_the_function_fills_has_no_effect(jacobian):
    def program(x):
        x.fill(3)
        square[2](x)
        return x

    x = param([1, 2])
    check(jacobian(program, inputs=[x]), {(0, 0): np.zeros((2, 2))})
    assert_array_equal(x.numpy(), [1, 2])


def test_an_input_that_the_function_fills_has_no_effect_on_a_hessian():
    def program(x, y):
        x.fill(2)
        return kg.sum(x * y * y)

    products = kg.hvp(program, [param([1]), param([1])], [[1], [1]])
    assert [product.item() for product in products] == [0, 4]


class Model:
    def __init__(self, dtype):
        self.gain, self.state, self.loss = param([2, 3], dtype), kg.ones(2, dtype), zeros((), dtype)

    @kg.kernel
    def advance(self, x: kg.Array[float], out: kg.Array[float]):
        i = kg.tid()
        self.state[i] *= self.gain[i] * x[i]
        out[()] += self.state[i] ** 2

    def run(self, x, gain):
        assert gain is self.gain
        self.advance[2](x, self.loss)
        return {"loss": self.loss}


def test_bound_methods_and_the_arrays_that_they_capture(jacobian):
    model, x = Model(kg.f64), param([1, 2])
    check(jacobian(model.advance, 2, [x], [zeros(())], [("x", "out")]), {(0, 0): [[8, 36]]})
    check(jacobian(model.run, None, [x, model.gain], None, [("gain", "loss")]), {(1, 0): [[4, 24]]})
    assert_array_equal(model.state.numpy(), [1, 1])
    assert model.loss.item() == 40


def test_an_argument_that_holds_several_arrays(jacobian):
    def program(scene):
        product[2](scene["a"], scene["b"], out := zeros(2))
        return out

    scene = {"a": param([1, 2]), "fixed": zeros(4), "b": param([3, 4])}
    check(jacobian(program, inputs=[scene]), {(0, 0): [[3, 0, 1, 0], [0, 4, 0, 2]]})


@pytest.mark.cpu_only
def test_shared_and_read_only_memory(jacobian):
    data, hits = np.array([1.0, 9.0, 2.0])[::2], np.zeros(2, np.int32)
    data.flags.writeable = False
    inputs = [3, kg.asarray(data, requires_grad=True), np.array([1, 0], np.int32), np.array([5.0, 7.0])]
    found = jacobian(mixed, 2, inputs, [hits, zeros(2), zeros(())])
    check(found, {(1, 1): [[0, 15], [21, 0]], (1, 2): [[1, 1]]})
    assert_array_equal(hits, [1, 1])


def test_differences_of_a_function_that_runs_a_tape():
    def gradient(x):
        y = kg.array(x.numpy(), requires_grad=True)
        with kg.Tape() as tape:
            square[2](y)
            square[2](y)
        tape.backward(grads={y: 1.0})
        return y.grad

    check(kg.jacobian_fd(gradient, inputs=[param([1, 2])]), {(0, 0): np.diag([12, 48])})


def test_differences_in_single_precision_and_of_large_numbers():
    x = param([0.3, 1e6], float)
    (block,) = kg.jacobian_fd(product, 2, [x, x], [kg.zeros(2)], [(0, 0)]).values()
    assert block.dtype == np.float32
    assert_allclose(block, np.diag([0.6, 2e6]), rtol=2e-3)
    with pytest.raises(ValueError, match=r"too small to change `a\[1\]`"):
        kg.jacobian_fd(product, 2, [x, x], [kg.zeros(2)], eps=1e-3)


# Masks and bad arguments


@pytest.mark.parametrize("mask", [[("x", "z")], [(1, 2)], {("x", 2), (1, "z")}, np.array([[1, 2]])])
def test_masks(mask):
    check(kg.jacobian(mixed, input_output_mask=mask, **mixed_arguments()), {(1, 2): [[1, 1]]})


@pytest.mark.parametrize("function", [kg.jacobian, kg.jacobian_fd, kg.gradcheck])
def test_a_mask_that_names_nothing(function):
    inputs = [(key, "y") for key in ("n", 0, "at", "w", "y", "nope", 4, -3, True, 1.0, None)]
    outputs = [("x", key) for key in ("hits", 0, "x", 3, -1, True)]
    arguments = mixed_arguments()
    for mask in [[], "xy", ("x", "y"), [("x",)], [(1, 1, 1)], *([(1, 1), e] for e in inputs + outputs)]:
        with pytest.raises(ValueError, match="input_output_mask"):
            function(mixed, input_output_mask=mask, **arguments)
    assert not any(a.numpy().any() for a in arguments["outputs"])


def test_bad_arguments():
    x, sizes = param([1, 2]), iter(range(1, 9))
    for error, message, call in [
        (TypeError, "`dim`", lambda: kg.jacobian(square, inputs=[x], outputs=[x])),
        (ValueError, "`outputs`", lambda: kg.jacobian(square, 2, [x])),
        (TypeError, "`dim`", lambda: kg.jacobian(kg.Array.copy, 2, [x])),
        (TypeError, "`fn`", lambda: kg.jacobian(3, inputs=[x])),
        (TypeError, "`inputs`", lambda: kg.jacobian(kg.Array.copy, inputs=x.numpy())),
        (TypeError, "must return", lambda: kg.gradcheck(kg.Array.numpy, inputs=[x])),
        (ValueError, "requires_grad", lambda: kg.gradcheck(kg.Array.copy, inputs=[zeros(2)])),
        (ValueError, "no output", lambda: kg.gradcheck(lambda x: zeros(2, int), inputs=[x])),
        (ValueError, "mode", lambda: kg.jacobian(kg.Array.copy, inputs=[x], mode="back")),
        (ValueError, "eps", lambda: kg.jacobian_fd(kg.Array.copy, inputs=[x], eps=0)),
        (ValueError, "rtol", lambda: kg.gradcheck(kg.Array.copy, inputs=[x], rtol=-1)),
        (ValueError, "size of `output`", lambda: kg.jacobian(lambda x: zeros(next(sizes)), inputs=[x])),
    ]:
        with pytest.raises(error, match=message):
            call()


# What is left behind


@kg.kernel
def noisy(x: kg.Array[float], y: kg.Array[float]):
    i = kg.tid()
    y[i] = x[i] * kg.random()


def test_every_evaluation_draws_the_same_numbers(jacobian):
    first, second, y = zeros(2), zeros(2), zeros(2)
    kg.seed(5)
    for draws in first, second:
        noisy[2](kg.ones(2, kg.f64), draws)
    kg.seed(5)
    check(jacobian(noisy, 2, [param([1, 2])], [y]), {(0, 0): np.diag(first.numpy())})
    noisy[2](kg.ones(2, kg.f64), y)
    assert_array_equal(y.numpy(), second.numpy())


@pytest.mark.parametrize("failing", [1, 2, None])
@pytest.mark.parametrize("function", [*WAYS.values(), kg.gradcheck], ids=[*WAYS, "gradcheck"])
def test_inputs_gradients_and_duals_are_as_they_were(function, failing):
    x, captured, calls = param([1, 2], float), kg.array([3.0, 4.0]), []
    kg.set_grad(x, 7.0)
    with kg.FwdMode(param=[x, captured], seed=[[1, 2], [3, 4]]):
        pass

    def program(x):
        calls.append(None)
        square[2](x)
        product[2](x, captured, captured)
        if len(calls) == failing:
            raise KeyError
        return captured.copy()

    if failing:
        with pytest.raises(KeyError):
            function(program, inputs=[x])
    else:
        assert function(program, inputs=[x])
    found = [a.numpy() for a in (x, x.dual, captured, captured.dual, x.grad)]
    assert_array_equal(found, [[1, 2], [1, 2], [3, 4], [3, 4], [7, 7]])
    assert captured.grad is None and x.dtype is kg.zeros(1).dtype is kg.f32
    x.fill(0)
    assert not x.dual.numpy().any()


def test_a_failed_launch_leaves_the_outputs_as_they_came(jacobian):
    out = kg.ones(2, kg.f64)
    with pytest.raises(kg.BoundsError):
        jacobian(product, 3, [param([2, 3]), param([4, 5])], [out])
    assert_array_equal(out.numpy(), [1, 1])


@pytest.mark.parametrize("function", [*WAYS.values(), kg.gradcheck], ids=[*WAYS, "gradcheck"])
def test_enclosing_blocks_see_nothing(function):
    x, w, y = param([1, 2]), kg.array([3, 5], kg.f64), zeros(2)
    with kg.Tape() as tape:
        product[2](x, w, y)
        assert function(product, 2, [x, x], [w])  # The tape needs what `w` held.
    tape.backward(grads={y: 1.0})
    assert_array_equal([x.grad.numpy(), w.numpy()], [[3, 5], [1, 4]])
    with kg.FwdMode(param=x, seed=[1, 1]):
        assert function(product, 2, [x, x], [y])
    assert_array_equal(x.dual.numpy(), [1, 1])
    with pytest.raises(
        kg.GradientError, match="has not recorded"
    ):  # It holds x * x, so zeros would be wrong.
        _ = y.dual


def test_no_grad_outside_changes_nothing(jacobian):
    with kg.no_grad():
        check(jacobian(kg.Array.copy, inputs=[param([1, 2])]), {(0, 0): np.eye(2)})


# The choice of mode


class Doubled(kg.CustomOp):
    def eval(self, x):
        return kg.array(2 * x.numpy())


class Forward(Doubled):
    def jvp(self, dx):
        return 2 * dx.numpy()


class Reverse(Doubled):
    def vjp(self, g):
        return 2 * g.numpy()


class Telling(Forward):
    """An op whose two rules differ, so that a derivative shows which mode found it."""

    def vjp(self, g):
        return 3 * g.numpy()


def wide(op):
    return {"fn": lambda x: op.apply(x)[:1], "inputs": [param([1, 2])]}


def tall(op):
    return {"fn": lambda x: (op.apply(x), x), "inputs": [param([1, 2])]}


def test_auto_takes_the_cheaper_mode_that_has_a_rule():
    assert kg.jacobian(**wide(Telling))[0, 0][0, 0] == 3
    assert kg.jacobian(**tall(Telling))[0, 0][0, 0] == 2
    assert kg.jacobian(**tall(Telling), input_output_mask=[(0, 0)])[0, 0][0, 0] == 3
    assert kg.jacobian(**wide(Forward))[0, 0][0, 0] == kg.jacobian(**tall(Reverse))[0, 0][0, 0] == 2
    for op, mode in (Doubled, "auto"), (Forward, "reverse"), (Reverse, "forward"):
        with pytest.raises(kg.GradientError, match="no rule"):
            kg.jacobian(**wide(op), mode=mode)


def test_more_rows_and_columns_compile_nothing_more(jacobian, caplog):
    jacobian(product, 2, [param([1, 2]), param([1, 2])], [zeros(2)])
    with caplog.at_level(logging.DEBUG, "kerngrad"):
        found = jacobian(product, 3, [param([1, 2, 3]), param([4, 5, 6])], [zeros(3)])
    check(found, {(0, 0): np.diag([4, 5, 6]), (1, 0): np.diag([1, 2, 3])})
    assert not caplog.records


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_shown_only_on_a_terminal(terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    monkeypatch.setattr(progress, "DELAY", 0)
    stream.isatty = lambda: terminal
    kg.gradcheck(**tall(Reverse))
    shown = stream.getvalue()
    assert ("reverse mode [" in shown and "1/4" in shown and shown.endswith(" \r")) if terminal else not shown


# gradcheck

TIGHT = {"rtol": 1e-7, "atol": 1e-7}


def test_gradcheck_widens_arguments_and_structs():
    arguments = moments_arguments(kg.f32)
    assert kg.gradcheck(moments, **arguments, **TIGHT) is True
    (out,) = arguments["outputs"]
    assert out.numpy()["mass"].dtype == np.float32
    assert_array_equal(out.pos.numpy(), [[8, 18], [17, 39]])
    assert_array_equal(out.kind.numpy(), [4, 5])


def test_gradcheck_widens_captured_arrays_and_keeps_their_aliasing():
    model = Model(kg.f32)
    assert kg.gradcheck(model.run, inputs=[param([1.1, 2], float), model.gain], **TIGHT)
    assert model.loss.item() == pytest.approx(2.2**2 + 36)
    tail = model.gain[1:]
    with pytest.raises(kg.GradientError, match=r"d output\[0\] / d gain\[1\]"):
        kg.gradcheck(lambda gain: Telling.apply(tail), inputs=[model.gain])


def test_gradcheck_widens_expressions_that_have_no_floats_to_go_by():
    def program(x):
        y = kg.arange(2) * 0.1
        y += kg.asarray(x, float)
        return y

    assert kg.gradcheck(program, inputs=[param([1, 2], float)], **TIGHT)
    assert (kg.arange(2) * 0.1).dtype is kg.f32


def test_a_pinned_field_stays_f32():
    @kg.struct
    class Mixed:
        narrow: kg.f32
        free: float

    x = param([Mixed(1, 2)], Mixed)
    with pytest.warns(UserWarning, match="pinned f32 remains .* in `x`"):
        assert kg.gradcheck(lambda x: x.narrow * x.free, inputs=[x])


def test_float_is_f64_in_the_checking_thread_only():
    x, seen = param([1, 2], float), {}

    def look(key):
        arrays = x, kg.zeros(1), kg.array([0.5]), kg.zeros(1, kg.vec3), kg.zeros(1, Body).pos, x.astype(float)
        seen.setdefault(key, set()).update(a.numpy().dtype.name for a in arrays)

    def program(x):
        look("inside")
        (thread := threading.Thread(target=look, args=["beside"])).start()
        thread.join()
        return x

    assert kg.gradcheck(program, inputs=[x])
    look("after")
    assert seen == {"inside": {"float64"}, "beside": {"float32"}, "after": {"float32"}}


def test_a_jacobian_inside_a_rule_inside_gradcheck():
    w = kg.array([3.0, 5.0])

    def scale(x):
        product[2](x, w, w)
        return w.copy()

    class Scaled(kg.CustomOp):
        def eval(self, x):
            self.matrix = kg.jacobian_fd(scale, inputs=[param(x.numpy(), float)], eps=1.0)[0, 0]
            return kg.array(self.matrix @ x.numpy())

        def vjp(self, g):
            return g.numpy() @ self.matrix

    assert kg.gradcheck(Scaled.apply, inputs=[param([1, 2], float)], **TIGHT)
    assert_array_equal(w.numpy(), [3, 5])


@kg.kernel
def pinned_parameter(x: kg.Array[kg.f32], y: kg.Array[float]):
    y[kg.tid()] = kg.sin(x[kg.tid()])


@kg.kernel(precision=kg.f32)
def pinned_kernel(x: kg.Array[float], y: kg.Array[float]):
    y[kg.tid()] = kg.sin(x[kg.tid()])


@kg.func
def rounded_sine(x: float) -> float:
    return kg.sin(kg.f32(x))


@rounded_sine.defjvp
def rounded_sine_jvp(x, dx):
    return kg.cos(x) * dx


@kg.kernel
def pinned_body(x: kg.Array[float], y: kg.Array[float]):
    y[kg.tid()] = rounded_sine(x[kg.tid()])


def pinned_array(x, y):
    y.assign(x.astype(kg.f32))


@pytest.mark.parametrize("fn", [pinned_parameter, pinned_kernel, pinned_body, pinned_array])
def test_gradcheck_says_when_f32_remains(fn):
    dim = None if fn is pinned_array else 2
    with pytest.warns(UserWarning, match="pinned f32 remains.*loosened") as caught:
        assert kg.gradcheck(fn, dim, [param([0.3, 1.1], float)], [kg.zeros(2)], **TIGHT)
    assert [warning.filename for warning in caught] == [__file__]


def test_loosened_tolerances_still_catch_a_wrong_rule():
    with pytest.warns(UserWarning, match="f32"), pytest.raises(kg.GradientError):
        kg.gradcheck(lambda x: Telling.apply(x.astype(kg.f32)), inputs=[param([1, 2])])


def test_f32_that_carries_no_derivative_is_no_reason_to_loosen():
    def program(x):
        product[2](x, kg.array([0.1, 0.2], kg.f32), out := kg.zeros(2))
        return out

    assert kg.gradcheck(program, inputs=[param([1, 2], float)], **TIGHT)


def test_gradcheck_names_the_worst_entry_and_the_mode():
    class Skewed(Reverse):
        def jvp(self, dx):
            return dx.numpy() * [[2.1, 2], [2, 2.5]]

    def program(n, bodies):
        return {"moved": Skewed.apply(bodies.pos)}

    arguments = {"fn": program, "inputs": [1, param([Body(), Body()], Body)]}
    with pytest.raises(kg.GradientError) as caught:
        kg.gradcheck(**arguments)
    worst = "d moved[1, 1] / d bodies[1].pos[1] (block (1, 0), row 3, column 5): it is 2.5"
    assert f"In forward mode 2 of 24 entries are off. The worst is {worst}" in str(caught.value)
    assert "reverse mode" not in str(caught.value)
    assert kg.gradcheck(**arguments, raise_exception=False) is False
    assert kg.gradcheck(**arguments, mode="reverse") and kg.gradcheck(**arguments, rtol=0.3)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_is_a_mismatch(bad):
    with pytest.raises(kg.GradientError, match=r"d out\[1\] / d a\[1\].*nan"):
        kg.gradcheck(product, 2, [param([1, 2]), kg.array([1, bad], kg.f64)], [zeros(2)])


def test_gradcheck_needs_a_rule_only_for_reverse_mode():
    assert kg.gradcheck(**wide(Reverse)) and kg.gradcheck(**wide(Forward), mode="forward")
    with pytest.raises(kg.GradientError, match="no rule for reverse"):
        kg.gradcheck(**wide(Forward), raise_exception=False)


def test_default_tolerances_allow_for_the_rounding_of_a_large_output():
    arguments = mixed_arguments()
    arguments["outputs"][2].fill(1e6)
    assert kg.gradcheck(mixed, **arguments, eps=1e-6)
    assert not kg.gradcheck(mixed, **arguments, eps=1e-6, rtol=1e-7, atol=0, raise_exception=False)


# Plots


def labels(figure):
    return {label for axes in figure.axes for label in (axes.get_xlabel(), axes.get_ylabel())} - {""}


def test_the_plot_has_the_names_of_parameters():
    found = kg.jacobian(mixed, **mixed_arguments())
    assert labels(kg.jacobian_plot(found)) == {"x", "y", "z"}
    assert labels(kg.jacobian_plot(dict(found))) == {"input 1", "output 1", "output 2"}


@pytest.mark.cpu_only
def test_the_plot_sets_special_values_apart():
    large = np.ones((2000, 3))
    large[777, 1] = np.nan
    blocks = {(0, 0): [[0, 1e-300, -1e-300, np.nan, np.inf, 1, -1]], (1, 1): large, (2, 0): np.zeros((1, 0))}
    figure = kg.jacobian_plot(blocks)
    figure.savefig(io.BytesIO())
    small, pooled = (image.get_array() for axes in figure.axes for image in axes.images)
    assert len({tuple(color) for color in small[0]}) == 7
    assert len(pooled) < 300 and (pooled == small[0, 3]).all(axis=-1).sum() == 1
    for bad in {}, {0: np.eye(2)}, {(0, 0): [1, 2]}:
        with pytest.raises(ValueError, match="jacobians"):
            kg.jacobian_plot(bad)


@pytest.mark.cpu_only
def test_pyplot_is_used_only_to_show_a_plot():
    code = """if True:
        import sys, kerngrad as kg
        arguments = dict(fn=lambda x: x, inputs=[kg.ones(2, requires_grad=True)])
        found = kg.jacobian(**arguments)
        assert "matplotlib" not in sys.modules
        kg.jacobian_plot(found)
        assert "matplotlib.pyplot" not in sys.modules
        from matplotlib import pyplot
        pyplot.switch_backend("agg")
        pyplot.show = lambda: print(pyplot.gcf().axes[0].get_xlabel())
        for function in kg.jacobian, kg.jacobian_fd, kg.gradcheck:
            function(**arguments, plot_jacobians=True)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == ["x"] * 3, done.stderr


def test_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match=r"kerngrad\[plot\]"):
        kg.jacobian_plot({(0, 0): np.eye(2)})
    with pytest.raises(ImportError, match=r"kerngrad\[plot\]"):
        kg.jacobian(pytest.fail, inputs=[param([1])], plot_jacobians=True)
