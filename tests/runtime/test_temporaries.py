"""The strided copies that pack a launch's operands, and the memory that holds such temporaries."""

import gc
import threading

import numpy as np
import optimized
import pytest
from optimized import assert_equal, whole_numbers

import kerngrad as kg
from kerngrad.runtime.cpu import packing, strided

pytestmark = pytest.mark.cpu_only
compiles = optimized.compiles


@pytest.mark.parametrize(("dtype", "adds"), [(np.float32, False), (np.float64, True), (np.int16, False)])
def test_transposes_in_strips(adds, dtype, rng):
    jobs = set()
    for _ in range(40):
        shape = rng.choice([1, 3, 33, 64, 97], 3)
        order = tuple(rng.permutation(3).tolist())
        steps = [tuple(slice(None, None, step) for step in rng.choice([1, -1], 3).tolist()) for _ in range(2)]
        values, before = (
            whole_numbers(rng, *shape, dtype=dtype),
            whole_numbers(rng, *shape[[*order]], dtype=dtype),
        )
        source, target = kg.from_dlpack(values.transpose(order))[steps[0]], kg.array(before)
        views = target[steps[1]].views[0], source.views[0]
        (transfer := strided.Transfer(*views, adds))(*views)
        assert_equal(target, before * adds + values.transpose(order)[steps[0]][steps[1]])
        jobs.add(len(transfer._jobs))
    assert jobs == {1, 2}


def transposed_product(a, b, y):
    i, j = kg.tid()
    total = 0.0
    for k in range(a.shape[1]):
        total += a[i, k] * b[j, k]
    y[i, j] = total


def test_each_python_thread_packs_into_memory_of_its_own(compiles, rng):
    kernel, right = kg.kernel(transposed_product), []

    def repeat(a, b):
        arrays = kg.array(a), kg.array(b), kg.zeros((97, 97))
        for _ in range(50):
            kernel[97, 97](*arrays)
            right.append(np.array_equal(arrays[2].numpy(), a @ b.T))

    threads = [threading.Thread(target=repeat, args=whole_numbers(rng, 2, 97, 65)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [True] * 150 and any(each.packed for each in compiles.schedules)


def test_an_error_frees_the_temporaries(compiles):
    with pytest.raises(kg.BoundsError):
        kg.kernel(transposed_product)[97, 97](kg.ones((97, 65)), kg.ones((97, 65)), kg.zeros((97, 96)))
    assert packing._stack.top == 0 and any(each.packed for each in compiles.schedules)


def test_a_graph_keeps_the_operand_that_it_packs(compiles, rng):
    (a, b), y = whole_numbers(rng, 2, 97, 65), kg.zeros((97, 97))
    operands, kernel = [kg.array(a), kg.array(b)], kg.kernel(transposed_product)
    with kg.Graph() as graph:
        kernel[97, 97](*operands, y)
    operands.clear()
    gc.collect()
    kernel[97, 97](kg.ones((97, 65)), kg.ones((97, 65)), y)
    graph.replay()
    assert_equal(y, a @ b.T)
    assert any(each.packed for each in compiles.schedules)
