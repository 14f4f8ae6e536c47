"""`layout="soa"` changes where components lie, and nothing that a program computes."""

import copy
import pickle

import numpy as np
import pytest

import kerngrad as kg


@kg.struct
class Body:
    position: kg.vec3
    spin: kg.mat22
    mass: float


def is_planar(array):
    """Whether each component of each field is one stretch of memory, in row-major order."""
    for view in array.views:
        dense = np.empty(array.shape, view.buffer.scalar.numpy).strides
        if view.strides[: view.rank] != dense:
            return False
    return True


@pytest.mark.parametrize("dtype", [kg.vec3, kg.mat22d, kg.vec2i, kg.quat, Body, float])
def test_every_constructor_takes_a_layout_and_copies_keep_it(dtype):
    plain = kg.ones((4, 5), dtype)
    made = [make((4, 5), dtype, layout="soa") for make in (kg.empty, kg.zeros, kg.ones)]
    made += [make(plain, layout="soa") for make in (kg.empty_like, kg.zeros_like, kg.ones_like, kg.array)]
    made += [kg.full((4, 5), 2, dtype, layout="soa"), kg.full_like(plain, 2, layout="soa")]
    made += [
        kg.array(list(plain), dtype, layout="soa"),
        model := kg.array(plain.numpy(), dtype, layout="soa"),
    ]
    made += [make(model) for make in (kg.empty_like, kg.zeros_like, kg.ones_like, kg.array, copy.deepcopy)]
    made += [kg.full_like(model, 2), model.copy(), model.to(model.device), model.astype(kg.f64)]
    assert all(is_planar(array) and array.shape == (4, 5) for array in made)
    assert is_planar(kg.array(model, layout="aos")) == is_planar(plain) == (dtype is float)
    assert np.array_equal(model.numpy(), plain.numpy()) and model.numpy().flags.c_contiguous


@pytest.mark.parametrize("layout", ["SOA", "", 1, ["soa"]])
def test_an_unknown_layout_is_refused(layout):
    x = kg.zeros(3, kg.vec3)
    for make in (kg.zeros_like, kg.array, kg.asarray, kg.from_dlpack):
        with pytest.raises(ValueError, match='layout must be "aos" or "soa"'):
            make(x, layout=layout)
    for make in (kg.empty, kg.zeros, kg.ones, kg.array, kg.arange):
        with pytest.raises(ValueError, match='layout must be "aos" or "soa"'):
            make(3, layout=layout)


def test_views_and_host_operations(rng):
    data = rng.rand(4, 6, 3).astype(np.float32)
    x = kg.array(data, kg.vec3, layout="soa")
    assert np.array_equal(x[1:, ::-2].numpy(), data[1:, ::-2])
    assert np.array_equal(x.reshape(3, -1).y.numpy(), data.reshape(3, 8, 3)[..., 1])
    assert np.array_equal(x[2, 3].item(), data[2, 3])
    assert is_planar(restored := pickle.loads(pickle.dumps(x))) and np.array_equal(restored.numpy(), data)
    np.testing.assert_allclose((x * 2 + kg.array(data, kg.vec3)).numpy(), 3 * data, rtol=1e-6)
    np.testing.assert_allclose(kg.sum(x, axis=(0, 1)).numpy(), data.sum((0, 1)), rtol=1e-5)
    x[1:] = x[:-1]
    x[0].z = 7
    data[1:], data[0, :, 2] = data[:-1].copy(), 7
    assert np.array_equal(x.numpy(), data) and np.array_equal(kg.from_dlpack(x).numpy(), data)
    assert kg.zeros(0, kg.vec3, layout="soa").numpy().shape == (0, 3)
    assert kg.ones((), kg.vec3, layout="soa").numpy().tolist() == [1, 1, 1]


@pytest.mark.cpu_only
def test_shared_memory_must_have_the_layout_already(rng):
    planes = rng.rand(3, 5)
    assert is_planar(x := kg.asarray(planes.T, kg.vec3d, layout="soa"))
    assert np.shares_memory(np.from_dlpack(x), planes)
    with pytest.raises(ValueError, match="does not have the layout 'soa'"):
        kg.asarray(planes.T.copy(), kg.vec3d, layout="soa")


@kg.kernel
def mix(bodies: kg.Array[Body], at: kg.Array[int], field: kg.Array[kg.vec3], loss: kg.Array[float]):
    i = kg.tid()
    body = bodies[i]
    field[at[i]] += body.position * kg.determinant(body.spin)
    bodies[i].spin = body.spin @ body.spin * body.mass
    bodies[i].position[i % 3] = kg.sin(body.position.x)
    loss[()] += kg.length_sq(body.position)


@kg.kernel
def smooth(field: kg.Array[kg.vec3], out: kg.Array[kg.vec3], loss: kg.Array[float]):
    i = kg.tid()
    out[i] = kg.cross(field[i], field[i + 1]) + field[i + 2]
    loss[()] += kg.length_sq(out[i])


@pytest.mark.parametrize("mode", ["reverse", "checkpointed", "forward"])
def test_values_and_derivatives_are_those_of_the_default_layout(mode):
    def run(layout):
        rng, n = np.random.RandomState(5), 37
        bodies = kg.zeros(n, Body.astype(kg.f64), requires_grad=True, layout=layout)
        bodies.position, bodies.spin, bodies.mass = rng.rand(n, 3), rng.rand(n, 2, 2), rng.rand(n)
        at, loss = kg.array(rng.randint(0, n, n), int), kg.zeros((), kg.f64)
        states = kg.array(rng.rand(5, n + 2, 3) / 4, kg.vec3d, requires_grad=True, layout=layout)
        seed = {"param": [states], "seed": [kg.array(rng.rand(5, n + 2, 3), kg.vec3d)], "loss": loss}
        with kg.FwdMode(**seed) if mode == "forward" else kg.Tape(checkpoint=mode != "reverse") as tape:
            for t in range(4):
                mix[n](bodies, at, states[t], loss)
                smooth[n](states[t], states[t + 1], loss)
        if mode == "forward":
            return states.numpy(), loss.dual.numpy(), states.dual.numpy()
        tape.backward(loss)
        return states.numpy(), states.grad.numpy(), bodies.grad.position.numpy(), bodies.grad.spin.numpy()

    for ours, default in zip(run("soa"), run("aos"), strict=True):
        assert default.any()
        np.testing.assert_allclose(ours, default, rtol=1e-11, atol=1e-13)


@kg.kernel
def advance(x: kg.Array[kg.vec3], t: int):
    i = kg.tid()
    x[t + 1, i] = x[t, i] * x[t, i].x


@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_tape_saves_rows_and_not_all_that_lies_between_their_components(checkpoint):
    x = kg.ones((31, 64), kg.vec3, requires_grad=True, layout="soa")
    with kg.Tape(checkpoint=checkpoint) as tape:
        for t in range(30):
            advance[64](x, t)
    assert tape.nbytes <= 2 * x.numpy().nbytes
    tape.backward(grads={x[30].y: 1.0})
    assert x.grad[0].numpy().tolist() == [[2**30, 1, 0]] * 64  # in f32, 2**30 - 1 rounds up


def test_optimizers_and_jacobians(rng):
    data = rng.rand(5, 3)
    x = kg.array(data, kg.vec3d, requires_grad=True, layout="soa")
    x.grad = data - 0.5
    kg.optim.SGD(x, 0.1, momentum=0.9).step()
    np.testing.assert_allclose(x.numpy(), data - 0.1 * (data - 0.5))
    x.assign(data)
    slopes = kg.jacobian(lambda x: x * x, inputs=[x])[0, 0]
    np.testing.assert_allclose(slopes, np.diag(2 * data.ravel()))


@pytest.mark.cpu_only
def test_one_kernel_with_whole_vector_accesses_serves_every_length():
    short, long = (kg.ones((2, n), kg.vec3, layout="soa") for n in (5, 1000))
    assert short.dispatch_key is long.dispatch_key
    assert "x: vector load, vector store" in advance.explain(long, 0, dim=1000)
