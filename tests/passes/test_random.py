"""`kg.random` and `kg.randn`, against Threefry in NumPy and against their distributions."""

import itertools
import logging
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from xdsl.ir import Block

import kerngrad as kg
from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.rewriting import rewrite
from kerngrad.dialects.text import parse_module
from kerngrad.dialects.types import f32, f64, i32, u32
from kerngrad.jit import rng as stream
from kerngrad.lowering import pipelines, targets
from kerngrad.passes.legalize import random as generator

# The counter, the key and the result of Threefry-4x32-13, from the Random123 library's known answers.
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 4, [0x531C7E4F, 0x39491EE5, 0x2C855A92, 0x3D6ABF9A]),
    ([2**32 - 1] * 4, [2**32 - 1] * 4, [0xC4189358, 0x1C9CC83A, 0xD5881C67, 0x6A0A89E0]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0, 0x082EFA98, 0xEC4E6C89],
        [0x4AA71D8F, 0x734738C2, 0x431FC6A8, 0xAE6DEBF1],
    ),
]


def threefry(counter, key):
    """As Threefish is specified: mix neighbouring words, then permute. The four words are on axis 0."""
    key = np.uint32([*key, np.bitwise_xor.reduce(np.uint32([*key, 0x1BD11BDA]))])
    rotations = np.uint32([[10, 11, 13, 23, 6, 17, 25, 18], [26, 21, 27, 5, 20, 11, 10, 20]])
    x = np.uint32(counter).reshape(4, -1)
    for n in range(13):
        if n % 4 == 0:
            x += (np.roll(key, -(n // 4))[:4] + np.uint32([0, 0, 0, n // 4]))[:, None]
        by = rotations[:, n % 8, None]
        x[::2] += x[1::2]
        x[1::2] = (x[1::2] << by | x[1::2] >> 32 - by) ^ x[::2]
        x = x[[0, 3, 2, 1]]
    return x[[0, 3, 2, 1]].reshape(np.shape(counter))  # the published words are never permuted


def expected(seed, launch, thread, draw):
    """What `random` and `randn` give in f64. The last two arguments broadcast."""
    thread, draw = np.broadcast_arrays(np.uint64(thread), np.uint64(draw))
    counter = [thread % 2**32, thread // 2**32, draw % 2**32, draw // 2**32]
    words = np.int64(threefry(counter, [seed % 2**32, seed // 2**32, launch % 2**32, launch // 2**32]))
    u, v = (words[::2] // 2**8 * 2**29 + words[1::2] // 2**3) / 2**53
    return u, np.sqrt(-2 * np.log(u + 2.0**-53)) * -np.cos(np.pi * v)


@kg.kernel
def pairs(out: kg.Array[kg.vec2]):
    i = kg.tid()
    for n in range(out.shape[1]):
        out[i, n] = kg.vec2(kg.random(), kg.randn())


def sample(threads=5, count=1, dtype=kg.vec2d):
    """The uniform and the normal draws of one launch."""
    out = kg.zeros((threads, count), dtype)
    pairs[threads](out)
    return np.moveaxis(out.numpy(), -1, 0)


def assert_next_launch_is(seed, launch):
    np.testing.assert_array_equal(sample()[0, :, 0], expected(seed, launch, range(5), 0)[0])


@pytest.fixture(autouse=True)
def seeded():
    kg.seed(7)


# The generator


def constant_words(numbers):
    b = Builder(Block())
    return [Expr(b, b.constant(number, u32)) for number in numbers]


@pytest.mark.cpu_only
@pytest.mark.parametrize(("counter", "key", "answer"), KNOWN_ANSWERS)
def test_known_answers(counter, key, answer):
    assert threefry(counter, key).tolist() == answer
    words = constant_words(counter + key)
    assert [k.constant_value(word.value) for word in generator.threefry(words[:4], words[4:])] == answer


@pytest.mark.cpu_only
def test_all_of_a_threads_number_counts():
    """No test can launch 2**62 threads, so the last of them is put in as constants, which fold."""
    module = parse_module("""
        kernel.func @f() attributes {rank = 2} {
          %u = kernel.random {kind = "uniform"} : f64
          kernel.print %u {message = "{}"}
          kernel.yield
        }""")
    pipelines.run("expand-random", module)
    func, extent = module.ops.first, 2**31 - 1
    rewrite(
        func,
        {
            k.LaunchDimOp: lambda b, op: [b.constant(extent, i32)],
            k.ThreadIdOp: lambda b, op: [b.constant(extent - 1, i32)],
        },
    )
    for argument in func.block.args:
        argument.replace_all_uses_with(Builder(func.block).constant(3, argument.type))
    pipelines.run("simplify", module)
    (printed,) = (op.inputs[0] for op in walk(func.block) if type(op) is k.PrintOp)
    assert k.constant_value(printed) == expected(3, 3, extent**2 - 1, 0)[0]


def evaluate(value):
    """A value that is made of constants, where the builder has left mathematical functions unfolded."""
    if (number := k.constant_value(value)) is not None:
        return (np.float32 if value.type is f32 else np.float64)(number)
    name = value.op.name.removeprefix("kernel.")
    return getattr(np, {"mul": "multiply", "sub": "subtract"}.get(name, name))(
        *map(evaluate, value.op.inputs)
    )


@pytest.mark.cpu_only
@pytest.mark.parametrize("type", [f32, f64], ids=["f32", "f64"])
def test_the_rarest_words(type):
    edges = [0, 1, 255, 256, 2**31, 2**32 - 1000, 2**32 - 257, 2**32 - 1]
    for high, low in itertools.product(edges, [0, 2**31, 2**32 - 1]):
        words = constant_words([high, low, 2**32 - 1, 2**32 - 1])
        assert 0 <= evaluate(generator._uniform(words, type).value) < 1
        u = (high // 2**8 * 2**29 + low // 2**3 + 1) / 2**53
        assert evaluate(generator._normal(words, type).value) == pytest.approx(
            math.sqrt(-2 * math.log(u)), rel=3e-7, abs=0
        )


@pytest.mark.parametrize(("seed", "launch"), [(0, 0), (2**64 - 1, 2**40 + 3)])
def test_draws_are_those_of_threefry(seed, launch):
    stream.restore(stream.State(seed, launch))
    uniform, normal = sample(37, 3)
    np.testing.assert_array_equal(uniform, expected(seed, launch, np.c_[:37], [0, 2, 4])[0])
    np.testing.assert_allclose(normal, expected(seed, launch, np.c_[:37], [1, 3, 5])[1], rtol=0, atol=1e-14)


def test_f32_draws_are_the_f64_draws_rounded():
    uniform, normal = sample(5000, dtype=kg.vec2f)[..., 0]
    np.testing.assert_array_equal(uniform, np.floor(expected(7, 0, range(5000), 0)[0] * 2**24) / 2**24)
    np.testing.assert_allclose(normal, expected(7, 0, range(5000), 1)[1], rtol=3e-7, atol=1e-6)


def test_threads_are_numbered_row_by_row():
    @kg.kernel
    def fill(out):
        out[kg.tid()] = kg.random()

    out = kg.zeros((2, 3, 11), kg.f64)
    fill[out.shape](out)
    np.testing.assert_array_equal(out.numpy().ravel(), expected(7, 0, range(66), 0)[0])


@pytest.mark.cpu_only
@pytest.mark.parametrize(("lanes", "threads"), [(1, 2), (4, 1), (16, 2)])
def test_draws_do_not_depend_on_lanes_or_threads(lanes, threads, monkeypatch):
    usual, before = sample(30_001, dtype=kg.vec2f), kg.get_num_threads()
    monkeypatch.setenv("KERNGRAD_LANES", str(lanes))
    out = kg.zeros((30_001, 1), kg.vec2f)
    kg.seed(7)
    kg.set_num_threads(min(threads, before))
    try:
        kg.kernel(pairs._function.python)[len(out)](out)
    finally:
        kg.set_num_threads(before)
    np.testing.assert_array_equal(np.moveaxis(out.numpy(), -1, 0), usual)


@pytest.mark.cpu_only
def test_distributions():
    draws = []
    for seed in (0, 1):
        kg.seed(seed)
        draws += [sample(4096, 32, kg.vec2f) for _ in range(2)]
    uniform, normal = np.float64(draws).swapaxes(0, 1)
    flattened = 0.5 + 0.5 * np.vectorize(math.erf)(normal / math.sqrt(2))
    for u in (uniform, flattened):
        # Kolmogorov's distance, which a true sample exceeds once in a million.
        assert abs(np.sort(u, None) - np.linspace(0, 1, u.size)).max() < 2.7 / math.sqrt(u.size)
    tails = normal.size * math.erfc(3.5 / math.sqrt(2))
    assert abs((abs(normal) > 3.5).sum() - tails) < 5 * math.sqrt(tails)

    # Pairs fill the square evenly: across launches, seeds, threads, trips, and the two kinds.
    neighbours = [(uniform[::2], uniform[1::2]), (uniform[:2], uniform[2:]), (uniform, flattened)]
    neighbours += [(uniform[:, ::2], uniform[:, 1::2]), (uniform[..., ::2], uniform[..., 1::2])]
    for x, y in neighbours:
        counts = np.histogram2d(x.ravel(), y.ravel(), 32, [[0, 1], [0, 1]])[0]
        chi_squared = ((counts - counts.mean()) ** 2).sum() / counts.mean()
        assert abs(chi_squared - 1023) < 5 * math.sqrt(2 * 1023)


# Control flow and gradients


@kg.func
def wander(x, random, randn):
    """Plain Python on the host, where it is given other functions to draw with."""
    while random() < 0.8:
        if 0.2 < random() < 0.5 or random() < 0.1:
            continue
        for _ in range(int(4 * random())):
            x = x * (1 + random()) if random() < 0.5 else x + kg.sin(x) * randn()
            if random() < 0.2:
                break
        if random() < 0.1:
            return x * random()
    random()
    return x * randn()


@kg.kernel
def wander_all(x: kg.Array[float]):
    x[kg.tid()] = wander(x[kg.tid()], kg.random, kg.randn)


def wander_on_the_host(x, launches):
    x = np.array(x)
    for launch, thread in itertools.product(range(launches), range(len(x))):
        stream = zip(*expected(7, launch, thread, range(500)), strict=True)
        x[thread] = wander(x[thread], lambda s=stream: next(s)[0], lambda s=stream: next(s)[1])
    return x


@pytest.mark.heavy
def test_draws_follow_each_threads_path_forward_and_backward(rng):
    start = rng.randn(21)
    x = kg.array(start, requires_grad=True)
    with kg.Tape() as tape:
        wander_all[21](x)
        wander_all[21](x)
    kg.seed(8)  # the tape has kept its keys
    tape.backward(grads={x: np.ones(21)})
    np.testing.assert_allclose(x.numpy(), wander_on_the_host(start, 2), rtol=1e-11)
    slopes = (wander_on_the_host(start + 1e-6, 2) - wander_on_the_host(start - 1e-6, 2)) / 2e-6
    np.testing.assert_allclose(x.grad.numpy(), slopes, rtol=1e-6)
    assert_next_launch_is(8, 0)


def test_a_checkpointed_tape_replays_the_same_draws():
    @kg.kernel
    def churn(x: kg.Array[float]):
        x[kg.tid()] = kg.sin(x[kg.tid()]) + kg.random()

    x, value, slope = kg.ones(9, kg.f64, requires_grad=True), 1.0, 1.0
    with kg.Tape(checkpoint=True) as tape:
        for launch in range(30):
            churn[9](x)
            value, slope = np.sin(value) + expected(7, launch, range(9), 0)[0], slope * np.cos(value)
    tape.backward(grads={x: np.ones(9)})
    np.testing.assert_allclose(x.grad.numpy(), slope, rtol=1e-9)
    assert_next_launch_is(7, 30)


def test_a_draw_in_the_target_of_an_update_happens_once():
    @kg.kernel
    def scale(x: kg.Array[float]):
        i = kg.tid()
        x[i, int(3 * kg.random())] *= kg.random()

    x, wanted = kg.ones((9, 3), kg.f64), np.ones((9, 3))
    scale[9](x)
    column, factor = expected(7, 0, range(9), [[0], [1]])[0]
    wanted[range(9), np.int32(3 * column)] = factor
    np.testing.assert_array_equal(x.numpy(), wanted)


# Counting launches


def test_only_a_launch_that_draws_counts():
    @kg.kernel
    def maybe(x: kg.Array[float], n: int, noisy: bool):
        if kg.static(noisy) and n > 0:
            x[kg.tid()] = kg.random()

    x = kg.zeros(3)
    maybe[3](x, 1, False)
    maybe[0](x, 1, True)
    maybe.lower(x, 1, True, mode="reverse")
    with pytest.raises(ValueError, match="does not fit"):
        maybe[3](x, 2**40, True)
    with pytest.raises(ValueError, match="overlap"):
        maybe[3](np.lib.stride_tricks.as_strided(np.zeros(1, np.float32), (3,), (0,)), 1, True)
    assert_next_launch_is(7, 0)
    maybe[3](x, 0, True)  # its code draws, though no thread gets there
    assert_next_launch_is(7, 2)


def test_a_saved_state_repeats_the_draws():
    sample()
    state = stream.save()
    kg.seed(1)
    for _ in range(2):
        stream.restore(state)
        assert_next_launch_is(7, 1)
        assert_next_launch_is(7, 2)


def test_a_new_seed_compiles_nothing(caplog):
    sample()
    with caplog.at_level(logging.DEBUG, "kerngrad"):
        kg.seed(np.int64(99))
        assert_next_launch_is(99, 0)
    assert not caplog.records


@pytest.mark.cpu_only
def test_python_threads_never_share_a_key():
    barrier = threading.Barrier(4)

    def work(_):
        barrier.wait()
        return [sample(1)[0].item() for _ in range(50)]

    with ThreadPoolExecutor(4) as pool:
        drawn = np.sort(list(pool.map(work, range(4))), None)
    np.testing.assert_array_equal(drawn, sorted(expected(7, launch, 0, 0)[0] for launch in range(200)))


@pytest.mark.cpu_only
def test_kopt_can_lower_a_draw_without_a_pipeline():
    assert str(0x1BD11BDA) in targets.to_llvm(pairs.module_from_annotations())


@pytest.mark.cpu_only
def test_misuse():
    for function in (kg.random, kg.randn):
        with pytest.raises(kg.Error, match="only in a kernel"):
            function()
    for bad, error in [(1.0, TypeError), (None, TypeError), (-1, ValueError), (2**64, ValueError)]:
        with pytest.raises(error, match="the seed must be"):
            kg.seed(bad)
    assert_next_launch_is(7, 0)

    @kg.kernel
    def with_bounds(x):
        x[0] = kg.random(0.0, 2.0)

    with pytest.raises(kg.CompileError, match="random"):
        with_bounds[1](kg.zeros(1))
