"""Checking large launches: which optimizations they got, and their values in each way of running them.

The data are small integers, so that sums are exact in any order and results can be compared for equality.
"""

import contextlib

import numpy as np
import pytest

import kerngrad as kg
from kerngrad.dialects.base import walk
from kerngrad.jit.program import Program
from kerngrad.lowering import pipelines
from kerngrad.protocol.requests import CodeOf, Extracted


class Compiles:
    """The code that a test has compiled.

    Attributes:
        requests: each `CodeOf`.
        changed: the names of the optional passes that have changed the ops of a kernel.
    """

    def __init__(self):
        self.requests, self.changed = [], set()

    @property
    def assumptions(self):
        return [request.assumptions for request in self.requests]

    @property
    def schedules(self):
        return [each.schedule for each in self.assumptions if each.schedule.order]

    @property
    def plans(self):
        """Those of the reductions that got a nest of their own."""
        return [each.variant.plan for each in self.requests if isinstance(each.variant, Extracted)]


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """The `Compiles` of a test that starts with an empty code cache, and has three threads."""
    found, get = Compiles(), Program._get_from_disk

    def recorded(program, query):
        found.requests += [query] * isinstance(query, CodeOf)
        return get(program, query)

    def watch(kind):
        def run(self, func, run=kind.run):
            before = [op.name for op in walk(func.block)]
            run(self, func)
            if before != [op.name for op in walk(func.block)]:
                found.changed.add(kind.name)

        monkeypatch.setattr(kind, "run", run)

    monkeypatch.setenv("KERNGRAD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Program, "_get_from_disk", recorded)
    for name in ("form-waterfall", "stream-rows", "speculate-guards", "test-before-atomics"):
        watch(pipelines.PASSES[name])
    kg.set_num_threads(3)
    yield found
    kg.set_num_threads(None)


@contextlib.contextmanager
def deterministic(on=True):
    kg.set_deterministic(on)
    try:
        yield
    finally:
        kg.set_deterministic(False)


def whole_numbers(rng, *shape, dtype=np.float32):
    return rng.randint(-3, 4, shape).astype(dtype)


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual.numpy(), expected)


def check_step(step, expected, also_deterministic=False):
    """The arrays that `step` returns must be as `expected`, also when a graph of it is replayed."""
    for on in (False, True)[: 1 + also_deterministic]:
        with deterministic(on):
            direct = step()
            with kg.Graph() as graph:
                replayed = step()
            for array in replayed:
                array.fill(7)
            graph.replay()
        for results in (direct, replayed):
            for actual, wanted in zip(results, expected, strict=True):
                assert_equal(actual, wanted)


class Products:
    """The NumPy model of `y[at] += a[first] * b[second]`, for the index arrays' entries `where` is true."""

    def __init__(self, at, first, second, where=True):
        where, *indices = np.broadcast_arrays(where, *at, *first, *second)
        each = (index[where] for index in indices)
        self.at, self.first, self.second = (tuple(next(each) for _ in own) for own in (at, first, second))

    def value(self, a, b, shape):
        return _summed(self.at, a[self.first] * b[self.second], shape)

    def gradients(self, a, b, seed):
        return (
            _summed(self.first, seed[self.at] * b[self.second], a.shape),
            _summed(self.second, seed[self.at] * a[self.first], b.shape),
        )


def _summed(indices, terms, shape):
    return np.bincount(np.ravel_multi_index(indices, shape), terms, np.prod(shape)).reshape(shape)


def grid(*extents):
    """For each of some variables, an array of its values along an axis of its own."""
    return np.indices(extents, sparse=True)


def check_products(launch, model, shapes, rng, dtype=np.float32, **options):
    """`launch(a, b, y)`, on arrays of three `shapes`, must have the values and gradients of a `Products`."""
    a, b, seed = (whole_numbers(rng, *shape, dtype=dtype) for shape in shapes)
    arrays, weights = [kg.array(x, requires_grad=True) for x in (a, b)], kg.array(seed)

    def step():
        y = kg.zeros_like(weights)
        for array in arrays:
            array.grad.fill(0)
        with kg.Tape() as tape:
            launch(*arrays, y)
        tape.backward(grads={y: weights})
        return y, *(array.grad.copy() for array in arrays)

    check_step(step, [model.value(a, b, seed.shape), *model.gradients(a, b, seed)], **options)
