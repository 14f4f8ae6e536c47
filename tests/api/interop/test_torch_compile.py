"""`kg.torch_op` under `torch.compile`."""

import collections
import dataclasses
import functools
import gc
import weakref

import numpy as np
import pytest
import torch
from simulations import with_noise
from torch._dynamo.exc import Unsupported
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import kerngrad as kg
from kerngrad.interop import symbolic_shapes, torch_library

pytestmark = pytest.mark.cpu_only

GAIN = 2.0
CALLS = 0


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def whole(f, backend="aot_eager", **options):
    return torch.compile(f, backend=backend, fullgraph=True, **options)


def leaf(*values):
    return torch.tensor(values, dtype=torch.float32, requires_grad=True)


def cubed(x):
    return x * x * x


cube = kg.torch_op(cubed)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_values_and_gradients(backend):
    x = torch.arange(6.0).reshape(2, 3).requires_grad_()
    y = whole(lambda t: cube(t.T), backend)(x)
    y.sum().backward()
    assert torch.equal(y, x.T**3) and torch.equal(x.grad, 3 * x**2)


def test_the_op_itself_without_gradients():
    with torch.no_grad():
        assert whole(cube)(leaf(2, 3)).tolist() == [8, 27]


def test_one_graph_serves_all_sizes_and_numbers():
    def f(x, count, scale):
        return x[1:] * scale, x[::2].copy(), kg.zeros((len(x) * count, 2))

    op, counter = kg.torch_op(f), CompileCounterWithBackend("aot_eager")
    compiled = whole(lambda x, count, scale: op(x, count, scale), counter, dynamic=True)
    for n, count, scale in [(5, 3, 0.5), (8, 4, 1.5), (101, 2, 2.5)]:
        x = torch.arange(float(n), requires_grad=True)
        tail, even, zeros = compiled(x, count, scale)
        assert torch.equal(tail, x[1:] * scale) and torch.equal(even, x[::2])
        assert zeros.shape == (n * count, 2)
        tail.sum().backward()
        assert x.grad.tolist() == [0] + [scale] * (n - 1)
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    "extent",
    [
        lambda n, m: 7,
        lambda n, m: 3 * n - 1,
        lambda n, m: (m + 1) // 2,
        lambda n, m: n * m,
        lambda n, m: n + m,
    ],
)
def test_a_formula_is_found(extent):
    sizes = [[each["n"], each["m"]] for each in symbolic_shapes.probes({"n": 6, "m": 9})]
    formula = symbolic_shapes.fit(sizes, [extent(*each) for each in sizes], [0, 1])
    assert all(formula([n, m]) == extent(n, m) for n, m in [(2, 2), (100, 33), (41, 1000)])


def test_shapes_without_a_formula_are_compiled_for_each_size():
    op = kg.torch_op(lambda x: x[: len(x) % 4].copy())
    compiled = whole(lambda x: op(x), dynamic=True)
    assert [len(compiled(torch.ones(n))) for n in (6, 7)] == [2, 3]


def test_a_wrong_formula_is_refused_and_can_be_declared():
    def head(x):
        return x[:50].copy()

    compiled = whole(lambda x: kg.torch_op(head)(x), dynamic=True)
    assert len(compiled(torch.ones(3))) == 3
    with pytest.raises(kg.Error, match="result_shapes") as raised:
        compiled(torch.ones(60))
    assert raised.value.filename == __file__
    declared = whole(kg.torch_op(head, result_shapes=lambda x: x[:50]), dynamic=True)
    assert [len(declared(torch.ones(n))) for n in (3, 60)] == [3, 50]


def test_shapes_that_depend_on_values():
    op = kg.torch_op(lambda x: x[: int(x[0])].copy())
    x = torch.tensor([2.0, 5.0, 7.0])
    assert torch.compile(lambda t: 2 * op(t), backend="aot_eager")(x).tolist() == [4, 10]
    with pytest.raises(kg.Error, match="depend on values"):
        whole(lambda t: 3 * op(t))(x)


def test_declared_shapes_keep_a_graph_whole_unasked():
    op = kg.torch_op(lambda x: x * (1 / kg.sum(x).item()), result_shapes=lambda x: x)
    counter = CompileCounterWithBackend("aot_eager")
    assert torch.compile(lambda t: op(t + 1) * 4, backend=counter)(leaf(0, 2)).tolist() == [1, 3]
    assert counter.frame_count == 1


@dataclasses.dataclass(frozen=True)
class State:
    x: torch.Tensor
    label: str


Pair = collections.namedtuple("Pair", "first second")


def test_structures_and_other_arguments():
    table = kg.array([10.0, 20.0])

    @kg.torch_op
    def f(state, pair, *, options):
        assert state.label == "a" and isinstance(options["shift"], np.ndarray)
        y = state.x * options["table"] + options["shift"]
        return {"pair": Pair(y, pair.second + pair.first), "rest": [None, (state.x * 2,)]}

    def g(x, shift):
        return f(State(x, "a"), Pair(1, x.int()), options={"table": table, "shift": shift})

    compiled = whole(g)
    for shift in (1, 2):
        result = compiled(x := leaf(1, 2), np.full(2, shift, np.float32))
        assert [each.tolist() for each in result["pair"]] == [[10 + shift, 40 + shift], [2, 3]]
    (result["pair"].first + result["rest"][1][0]).sum().backward()
    assert x.grad.tolist() == [12, 22]


def test_a_dataclass_as_a_result():
    @dataclasses.dataclass(frozen=True)
    class Result:
        y: object

    assert whole(kg.torch_op(lambda x: Result(x * 2)))(leaf(3)).y.item() == 6


class Scale(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    @kg.torch_op
    def scaled(self, x):
        return self.factor * x

    def forward(self, x):
        return self.scaled(x) + 1


def test_a_method_sees_its_own_object_as_that_is_at_each_call():
    first, second, compiled = Scale(2.0), Scale(3.0), whole(lambda module, x: module(x))
    assert [compiled(module, leaf(1)).item() for module in (first, second)] == [3, 4]
    first.factor = 5.0
    assert compiled(first, leaf(1)).item() == 6 and whole(first.scaled)(leaf(1)).item() == 5


def test_an_op_that_is_made_in_the_compiled_function():
    module, lengths = Scale(2.0), []

    def f(x, k):
        def unit(points: "kg.Array[kg.vec2]", gain=3.0):
            lengths.append(len(points))
            return kg.length(points) * (gain * k * module.factor)

        doubled = kg.torch_op(functools.partial(lambda a, by: a * by, by=2.0))(x)
        return kg.torch_op(unit)(doubled) + kg.torch_op(cubed)(x).sum()

    compiled = whole(f)
    assert [compiled(torch.tensor([[3.0, 4.0]]), k).item() for k in (1, 2)] == [151, 211]
    assert lengths[-1] == 1


def test_what_the_compiled_code_changes_is_seen_or_refused(monkeypatch):
    module, gains, buffer, k = Scale(2.0), [2.0], torch.full((1,), 2.0), 2.0
    monkeypatch.setitem(globals(), "GAIN", 2.0)

    def op(f):
        return kg.torch_op(f, result_shapes=lambda x: x)

    reads = [lambda x: x * module.factor, lambda x: x * gains[0], lambda x: x * kg.asarray(buffer)]
    ops = [op(f) for f in (*reads, lambda x: x * GAIN, lambda x: x * k)]

    def attribute(x):
        module.factor = 7.0
        return ops[0](x)

    def item(x):
        gains[0] = 7.0
        return ops[1](x)

    def tensor(x):
        buffer.fill_(7.0)
        return ops[2](x)

    def global_variable(x):
        global GAIN
        GAIN = 7.0
        return ops[3](x)

    def cell(x):
        nonlocal k
        k = 7.0
        return ops[4](x)

    for f in (attribute, item, tensor, global_variable, cell):
        torch.compiler.reset()
        with pytest.raises(Unsupported, match="the compiled code changes"):
            whole(f)(torch.ones(1))
        assert torch.compile(f, backend="aot_eager")(torch.ones(1)).item() == 7


@pytest.mark.parametrize("wrap", [lambda t: t, kg.from_dlpack, torch.Tensor.numpy, lambda t: t[:]])
def test_a_write_to_captured_memory_is_refused_on_either_side_of_the_call(wrap):
    memory = torch.full((2,), 2.0)
    gain, counter = memory[:1], memory[1:].clone()
    alias = wrap(gain)
    scale = kg.torch_op(lambda x: x * kg.asarray(alias), result_shapes=lambda x: x)

    def before(x):
        gain.fill_(7.0)
        return scale(x)

    def after(x, target):
        y = scale(x)
        target.add_(1.0)
        return y

    assert whole(after)(torch.ones(1), counter).item() == 2 and counter.item() == 3
    for f in before, lambda x: after(x, gain):
        with pytest.raises(Exception, match="the compiled code changes `alias`"):
            whole(f)(torch.ones(1))
    assert torch.compile(before, backend="aot_eager")(torch.ones(1)).item() == 7


def test_a_function_may_read_but_not_write_a_tensor_that_the_compiled_code_reads():
    state = torch.full((1,), 2.0)
    alias = kg.from_dlpack(state)

    def store(x):
        alias.assign(x)
        return x

    read, write = kg.torch_op(lambda x: x * alias), kg.torch_op(store, result_shapes=lambda x: x)
    assert whole(lambda x: read(x) + state)(torch.ones(1)).item() == 4
    with pytest.raises(kg.Error, match="writes `alias`, which the compiled code reads"):
        whole(lambda x: (state + 1) * write(x))(torch.ones(1))
    assert state.item() == 2


class Tally:
    """Its op changes Python state of each kind."""

    shared = 0

    def __init__(self):
        self.count, self.gain, self.log, self.seen = 0, 2.0, [], set()
        self.stats, self.rows = {"calls": 0, "gain": 2.0}, [[0], [2]]
        self.tensor, self.written, self.data = torch.zeros(1), torch.zeros(1), np.zeros(1, np.float32)

    def step(self, x):
        global CALLS
        CALLS += 1
        self.count += 1
        self.shared += 1
        self.late = 1
        self.log.append(1)
        self.seen.add(len(self.log))
        self.stats["calls"] += 1
        self.rows[0][0] += 1
        self.tensor = self.tensor + 1
        self.written.add_(1)
        self.data += 1
        return x * 3.0

    op = kg.torch_op(step, result_shapes=lambda self, x: x)

    @property
    def twice(self):
        return 2 * self.count

    def bump(self):
        self.count += 1
        return 0


CHANGED = {
    "attribute": lambda t: t.count,
    "class attribute": lambda t: t.shared,
    "new attribute": lambda t: hasattr(t, "late"),
    "default": lambda t: getattr(t, "late", 0),
    "property": lambda t: t.twice,
    "vars": lambda t: t.__dict__["count"],
    "length": lambda t: len(t.log),
    "set": lambda t: 1 in t.seen,
    "item": lambda t: t.stats["calls"],
    "get": lambda t: t.stats.get("calls"),
    "values": lambda t: sum(t.stats.values()),
    "nested": lambda t: torch.tensor(t.rows).sum(),
    "in a tuple": lambda t: torch.tensor((t.rows[0], t.rows[1])).sum(),
    "global": lambda t: CALLS,
    "tensor": lambda t: t.tensor,
    "tensor's memory": lambda t: t.written * 1,
    "NumPy": lambda t: torch.from_numpy(t.data),
    "increment": Tally.bump,
    "append": lambda t: t.log.append(2) or 0,
}


@pytest.mark.parametrize("read", CHANGED)
def test_state_that_the_function_changes_is_refused_after_the_call(read):
    read = CHANGED[read]
    with pytest.raises(kg.Error, match=r"changes `.*`, which the compiled code uses") as raised:
        whole(lambda t, x: t.op(x) + read(t), "eager")(Tally(), torch.ones(1))
    assert raised.value.filename == __file__


def test_state_that_was_also_read_before_the_call_is_refused():
    def attribute(t, x):
        return x * t.count + t.op(x) + t.count

    def alias(t, x):
        log = t.log
        return x * len(log) + t.op(x) + len(log)

    for f, name in (attribute, "t.count"), (alias, "t.log"):
        with pytest.raises(kg.Error, match=f"changes `{name}`"):
            torch.compile(f, backend="aot_eager")(Tally(), leaf(1))


def test_a_changed_cell_is_refused_in_the_compiled_code_and_in_a_later_op():
    k = 1.0

    def double(x):
        nonlocal k
        k *= 2
        return x

    op = kg.torch_op(double, result_shapes=lambda x: x)

    def later_op(x):
        return kg.torch_op(lambda y: y * k)(op(x))

    for f in lambda x: op(x) * k, later_op:
        with pytest.raises(kg.Error, match="changes `k`"):
            whole(f, "eager")(torch.ones(1))


def test_state_is_checked_on_the_objects_of_each_call():
    mine, other = Tally(), Tally()
    compiled = whole(lambda t, x: mine.op(x) + t.count, "eager")
    assert compiled(other, torch.ones(1)).item() == 3
    mine.count = 0
    with pytest.raises(kg.Error, match=r"changes `t\.count`"):
        compiled(mine, torch.ones(1))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_state_may_change_if_the_compiled_code_reads_it_only_before_the_call(backend):
    def f(t, x):
        count, kept, tensor = t.count, [t.shared], t.tensor
        y = t.op(t.op(x)) * t.gain * t.stats["gain"] * t.stats.get("gain") * t.rows[1][0]
        t.late = 5
        return y + max(count, 0) + kept[0] + t.late, count, tensor, t.log

    t, compiled = Tally(), whole(f, backend)
    for n in 0, 2:
        y, count, tensor, log = compiled(t, torch.ones(1))
        assert (y.item(), count, tensor.item()) == (9 * 16 + 2 * n + 5, n, n) and log is t.log
    assert (t.count, len(t.log), t.stats["calls"], t.late) == (4, 4, 4, 5)


def test_a_write_before_the_call_is_refused_by_way_of_a_class_or_a_later_alias():
    class Settings:
        gain = 1.0

    mine, other = Settings(), Settings()
    op = kg.torch_op(lambda x: x * mine.gain, result_shapes=lambda x: x)

    def f(settings, x):
        settings.gain = 5.0
        return op(x)

    assert whole(f, "eager")(other, torch.ones(1)).item() == 1
    for settings in mine, Settings:
        with pytest.raises(Exception, match="the compiled code changes"):
            whole(f, "eager")(settings, torch.ones(1))


def test_a_change_to_a_copy_is_refused():
    def op(f):
        return kg.torch_op(f, result_shapes=lambda x, *_: x)

    append, fill = op(lambda x, log: log.append(1) or x), op(lambda x, data: data.fill(1) or x)

    def cell(x):
        calls = 0

        def count(y):
            nonlocal calls
            calls += 1
            return y

        return op(count)(x) + calls

    def captured_list(x):
        log = []
        return op(lambda y: log.append(1) or y)(x) + len(log)

    log, data = [], np.zeros(1)
    for f in lambda x: append(x, log), lambda x: fill(x, data), cell, captured_list:
        with pytest.raises(kg.Error, match="copied for it"):
            whole(f, "eager")(torch.ones(1))


def test_a_function_that_shape_inference_would_disturb_is_refused():
    module = Scale(1.0)

    def step(x):
        module.factor += 1
        return x * module.factor

    with pytest.raises(Unsupported, match=r"(?s)module.factor.*result_shapes"):
        whole(kg.torch_op(step))(leaf(1))
    module.factor = 1.0
    compiled = whole(kg.torch_op(step, result_shapes=lambda x: x))
    assert [compiled(leaf(1)).item() for _ in range(2)] == [2, 3]


def test_captured_parameters_are_refused():
    w, p = kg.ones(1, requires_grad=True), torch.nn.Parameter(torch.ones(1))
    for f, message in [
        (lambda x: x * w, "is a parameter"),
        (lambda x: x * kg.asarray(p * 1), "captured tensor"),
    ]:
        with pytest.raises(kg.GradientError, match=message):
            whole(kg.torch_op(f, result_shapes=lambda x: x))(leaf(1))


def test_calls_draw_as_they_do_uncompiled_and_gradients_see_that():
    noisy = kg.torch_op(with_noise)

    def f(x):
        noisy(x)
        return torch.stack([noisy(x), noisy(x)])

    x, compiled = leaf(1, 1), whole(f)
    kg.seed(3)
    expected = [f(x), f(x)]
    kg.seed(3)
    found = [compiled(x), compiled(x)]
    assert all(map(torch.equal, found, expected)) and len(torch.stack(found).unique()) == 8
    assert torch.equal(torch.autograd.grad(found[0].sum(), x)[0], found[0].sum(0))
    with pytest.raises(kg.Error, match="same random numbers"):
        whole(torch.vmap(lambda scale: scale * noisy(x)))(torch.ones(3))


def test_transforms_inside_the_graph():
    x, batch = torch.tensor([1.0, 2.0]), torch.arange(6.0).reshape(3, 2)

    def total(t):
        return cube(t).sum()

    assert torch.equal(whole(torch.vmap(cube), dynamic=True)(batch), batch**3)
    assert torch.equal(whole(torch.vmap(torch.func.grad(total)))(batch), 3 * batch**2)
    assert torch.equal(whole(lambda t: torch.func.jvp(cube, (t,), (t,))[1])(x), 3 * x**3)
    whole(lambda t: torch.func.grad(total)(t).sum())(x := leaf(1, 2)).backward()
    assert x.grad.tolist() == [6, 12]


def test_a_dual_from_outside_the_graph_is_refused():
    with forward_ad.dual_level(), pytest.raises(kg.GradientError, match="drop its tangent"):
        whole(cube)(forward_ad.make_dual(torch.ones(1), torch.ones(1)))


def test_a_penalty_and_its_backward_inside_a_compiled_function():
    def step(x):
        torch.autograd.grad(cube(2 * x).sum(), x, create_graph=True)[0].sum().backward()

    torch.compile(step, backend="eager")(x := leaf(1))
    assert x.grad.item() == 48


def test_inside_and_beside_pytorchs_checkpoint():
    def f(x):
        return cube(checkpoint(lambda u: cube(u).square(), cube(x), use_reentrant=False))

    whole(f)(x := leaf(1)).backward()
    assert x.grad.item() == 54


def test_nothing_outlives_its_use():
    gc.collect()
    calls, tokens = len(torch_library._calls), len(torch_library._tokens)
    module, compiled = Scale(2.0), whole(lambda module, x: module(x))
    y = compiled(module, x := leaf(1))
    y.backward(retain_graph=True)
    assert len(torch_library._tokens) == tokens + 1
    y.backward()
    assert len(torch_library._tokens) == tokens and x.grad.item() == 4
    reference = weakref.ref(module)
    del module, y
    gc.collect()
    assert reference() is None
    torch.compiler.reset()
    gc.collect()
    assert len(torch_library._calls) <= calls
