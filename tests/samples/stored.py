"""One sample of each thing that users pickle: how it is made, and what must hold once it has been loaded.

`make.py` pickles these with a release. Those pickles name this module and its definitions, so keep the names.
"""

import numpy as np

import kerngrad as kg
from kerngrad.frontend.emitter import RankError  # where 0.1.0 has it
from kerngrad.language.errors import DeviceMemoryError, Frame


@kg.struct
class Particle:
    position: kg.vec3
    spin: kg.quat
    number: kg.u16


@kg.struct
class Pair:
    first: Particle
    stiffness: kg.mat22d


@kg.struct
class Model:
    weights: kg.Array[kg.vec2]
    anything: kg.Array
    gain: float


@kg.func
def cube(v: float) -> float:
    return v**3


@kg.func
def rounded(v: float) -> float:
    return kg.round(v)


@rounded.defjvp
def straight_through(v, dv):
    return dv


@kg.kernel(precision=kg.f64, bounds_check=False)
def cubes(x: kg.Array[float], y: kg.Array[float]):
    y[kg.tid()] = cube(x[kg.tid()])


@kg.kernel
def mark_neighbours(cells, places, radius, found):
    i = kg.tid()
    for j in cells.query(places[i], radius):
        found[i, j] = 1


class Counter:
    def __init__(self):
        self.count = kg.zeros(1)

    @kg.kernel
    def step(self):
        self.count[0] += 1


class CountingAdam(kg.optim.Adam):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.history = [self]

    def step(self):
        self.history.append(self.lr)
        super().step()


def cubed(x):
    cubes[len(x)](x, y := kg.zeros_like(x))
    return y


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


class Arrays:
    SCALARS = ("bool", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "f32", "f64")
    TENSORS = (kg.vec3f, kg.quatd, kg.mat22f, kg.vector(5, kg.i16), kg.matrix((2, 3), kg.f64))

    def contents(self):
        for dtype in (*(getattr(kg, name) for name in self.SCALARS), *self.TENSORS):
            _, scalar, shape = dtype.leaves[0]
            data = np.arange(6 * dtype.size).reshape(2, 3, *shape).astype(scalar.numpy)
            yield from ((data, dtype, layout) for layout in ("aos", "soa"))

    def make(self):
        arrays = [kg.array(data, dtype, layout=layout) for data, dtype, layout in self.contents()]
        for array in arrays:
            if array.numpy().dtype.kind == "f":
                array.requires_grad, array.grad = True, -array.numpy()
        return arrays, kg.array(2.5), kg.zeros((0, 2), kg.mat33), kg.arange(6)[::-2]

    def check(self, loaded):
        arrays, scalar, nothing, view = loaded
        for array, (data, dtype, layout) in zip(arrays, self.contents(), strict=True):
            assert array.dtype is dtype and array.requires_grad == (data.dtype.kind == "f")
            assert array.views[0].strides == kg.array(data, dtype, layout=layout).views[0].strides
            assert_same(array.numpy(), data)
            if array.requires_grad:
                assert_same(array.grad.numpy(), -data)
        assert (scalar.item(), nothing.shape, nothing.dtype) == (2.5, (0, 2), kg.mat33)
        assert (view + 1).numpy().tolist() == [6, 4, 2]


class Structs:
    PAIR = Pair(Particle((1, 2, 3), (0, 0, 0, 1), 7), [[1, 2], [3, 4]])

    def make(self):
        pairs = kg.full(2, self.PAIR, Pair.astype(kg.f64), requires_grad=True)
        pairs.first.position.grad = [[1, 2, 3], [4, 5, 6]]
        return pairs, Model(kg.ones(2, kg.vec2), kg.arange(3), 0.5)

    def check(self, loaded):
        pairs, model = loaded
        assert pairs.dtype is Pair.astype(kg.f64) and pairs[1].item() == self.PAIR
        assert pairs.first.position.grad.numpy().tolist() == [[1, 2, 3], [4, 5, 6]]
        assert (model.weights * model.gain).numpy().tolist() == [[0.5, 0.5]] * 2
        assert model.anything.numpy().tolist() == [0, 1, 2]


class Types:
    def make(self):
        structs = [Particle, Particle.astype(kg.f32), Pair.astype(kg.f64)]
        dtypes = [kg.f32, kg.u64, kg.bool, kg.vec3, kg.vec3f, kg.quatd, kg.matrix((2, 5), kg.i8), *structs]
        return dtypes, [kg.Array[dtype] for dtype in (float, *dtypes)]

    def check(self, loaded):
        (dtypes, annotations), expected = loaded, self.make()
        assert all(x is y for x, y in zip(dtypes, expected[0], strict=True))
        assert all(x.dtype is y.dtype for x, y in zip(annotations, expected[1], strict=True))


class Values:
    def make(self):
        tensors = [kg.vec3(0.1, 2, 3), kg.vec2i(1, -2), kg.quatf(1, 2, 3, 4), kg.mat22d(1, 2, 3, 4)]
        return tensors, [Structs.PAIR, Particle.astype(kg.f32)((0.1, 0.2, 0.3), number=9)]

    def check(self, loaded):
        assert loaded == self.make()
        assert all(x.dtype is y.dtype for x, y in zip(loaded[0], self.make()[0], strict=True))
        assert loaded[1][1].position.dtype is kg.vec3f
        assert (loaded[0][3] @ kg.vec2d(1, 1)) == kg.vec2d(3, 7)


class Optimizers:
    """Each minimizes the sum of squares. It takes two steps before it is pickled, and two afterwards."""

    START = np.array([[1.0, -2.0], [0.5, 3.0]])

    def train(self, x, optimizer):
        for _ in range(2):
            x.grad = 2 * x.numpy()
            optimizer.step()
        return x, optimizer

    def make(self):
        x, y, z = (kg.array(self.START, kg.vec2d, requires_grad=True) for _ in range(3))
        optimizers = kg.optim.SGD(x, 0.1, momentum=0.5), kg.optim.Adam({"y": y}, 0.1), CountingAdam([z], 0.1)
        return [self.train(*pair) for pair in zip((x, y, z), optimizers, strict=True)]

    def check(self, loaded):
        by_sgd, by_adam, velocity, m, v = self.START, self.START, 0, 0, 0
        for t in range(1, 5):
            velocity = 0.5 * velocity + 2 * by_sgd
            by_sgd = by_sgd - 0.1 * velocity
            m, v = 0.9 * m + 0.1 * 2 * by_adam, 0.999 * v + 0.001 * (2 * by_adam) ** 2
            by_adam = by_adam - 0.1 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        trained = [self.train(*pair)[0].numpy() for pair in loaded]
        np.testing.assert_allclose(trained, [by_sgd, by_adam, by_adam], rtol=1e-12)
        assert [type(optimizer) for _, optimizer in loaded] == [kg.optim.SGD, kg.optim.Adam, CountingAdam]
        assert loaded[2][1].history == [loaded[2][1], *[0.1] * 4]


class HashGrids:
    def points(self, dtype):
        return (np.sin(np.arange(40.0 * dtype.size) ** 2).reshape(40, -1) * 2).astype(dtype.scalar.numpy)

    def make(self):
        grids = {dtype: kg.HashGrid(0.75) for dtype in (kg.vec2f, kg.vec3f, kg.vec3d)}
        for dtype, cells in grids.items():
            cells.build(kg.array(self.points(dtype), dtype))
            cells.cell_size = 1.5  # This applies only from the next build.
        return kg.HashGrid(0.25), list(grids.items())

    def check(self, loaded):
        unbuilt, built = loaded
        assert repr(unbuilt) == "<HashGrid with cells of 0.25, not built>"
        assert [cells.cell_size for _, cells in built] == [1.5] * 3
        unbuilt.build(self.points(kg.vec2f))
        for dtype, cells in [*built, (kg.vec2f, unbuilt)]:
            points, found = self.points(dtype), kg.zeros((40, 40), int)
            mark_neighbours[40](cells, kg.array(points, dtype), 0.7, found)
            assert_same(found.numpy() == 1, np.linalg.norm(points[:, None] - points, axis=2) <= 0.7)
            assert sorted(cells.order.numpy()) == list(range(40))


class Jacobians:
    def make(self):
        x, y = kg.array([1.0, 2.0], kg.f64, requires_grad=True), kg.zeros(2, kg.f64, requires_grad=True)
        return kg.jacobian(cubes, dim=2, inputs=[x], outputs=[y])

    def check(self, loaded):
        assert {key: block.tolist() for key, block in loaded.items()} == {(0, 0): [[3, 0], [0, 12]]}
        axes = kg.jacobian_plot(loaded).axes[0]
        assert (axes.get_xlabel(), axes.get_ylabel()) == ("x", "y")


class Errors:
    def make(self):
        public = kg.Error, kg.CompileError, kg.GradientError, kg.KernelError, kg.BoundsError, kg.DeviceError
        frames = [Frame("simulate.py", 12, 5, "step")]
        return [kind("it failed", frames, "Try this.") for kind in (*public, DeviceMemoryError, RankError)]

    def check(self, loaded):
        for error, expected in zip(loaded, self.make(), strict=True):
            assert (type(error), str(error)) == (type(expected), str(expected))
            assert (error.lineno, error.frames[0].function, error.hint) == (12, "step", "Try this.")


class Profiles:
    def make(self):
        with kg.profile() as profile:
            Counter().step[1]()
        return profile, profile.times

    def check(self, loaded):
        profile, times = loaded
        assert profile.times == times and [each.launches for each in times.values()] == [1]


class Code:
    def make(self):
        gradients = [kg.grad(cube), kg.grad(kg.grad(cube)), kg.grad(rounded), kg.grad(kg.exp)]
        return [cubes, cube, Counter.step], gradients, (counter := Counter()), counter.step

    def check(self, loaded):
        named, gradients, counter, step = loaded
        assert named == [cubes, cube, Counter.step]
        np.testing.assert_allclose([f(2.0) for f in gradients], [12, 12, 1, np.exp(2)], rtol=1e-6)
        step[3]()
        assert counter.count.item() == 3


class PublicNames:
    def make(self):
        names = {name: getattr(kg, name) for name in (*kg.__all__, "map") if name != "optim"}
        return names, kg.optim.SGD, kg.optim.Adam

    def check(self, loaded):
        names, *optimizers = loaded
        assert len(names) > 150 and [name for name in names if names[name] is not getattr(kg, name)] == []
        assert optimizers == [kg.optim.SGD, kg.optim.Adam]


class FrameworkOps:
    def make(self):
        return kg.torch_op(cubed, checkpoint=True), kg.jax_op(cubed)

    def check(self, loaded):
        import jax
        import torch

        loaded[0](x := torch.tensor([2.0], requires_grad=True)).backward()
        assert x.grad.item() == 12
        assert jax.grad(lambda x: loaded[1](x)[0])(jax.numpy.array([2.0])).item() == 12


_DATA = Arrays, Structs, Types, Values, Optimizers, HashGrids, Jacobians, Errors, Profiles
SAMPLES = {kind.__name__: kind() for kind in (*_DATA, Code, PublicNames, FrameworkOps)}
