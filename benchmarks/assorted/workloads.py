"""Two workloads each from graphics, simulation and machine learning, in the main ``workloads.py``'s form.

They are not part of the default run: pass this folder to ``run.py`` as ``--extra``.
"""

import itertools

import numpy as np
from workloads import f32, lattice


def interpolate(grid, points):
    """Multilinear interpolation of the last axis of a periodic grid, at points of shape (..., axes)."""
    base = np.floor(points).astype(int)
    fraction, total = points - base, 0
    for corner in itertools.product((0, 1), repeat=points.shape[-1]):
        weight = np.prod(np.where(corner, fraction, 1 - fraction), axis=-1, keepdims=True)
        total = total + weight * grid[tuple(np.moveaxis((base + corner) % grid.shape[:-1], -1, 0))]
    return total


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


class volume:
    """Emission and absorption along rays. ``grid`` is (m, m, m, 4): a colour, and a density's logarithm.

    Ray (i, j) starts with T = 1 and C = 0, and at each point origin + s step, for s < ``samples``:

        v     = the grid there, interpolated trilinearly
        alpha = 1 - exp(-exp(v_3));   C = C + T alpha v_012;   T = T (1 - alpha)

        loss  = mean |C - target|^2
    """

    wrt = ("grid",)

    @staticmethod
    def inputs(size):
        m, n, samples = {"small": (8, 9, 7), "full": (64, 128, 64)}[size]
        rng, across = np.random.default_rng(21), lattice(n, n).reshape(n, n, 2) / n
        origin = np.concatenate([0.2 + 0.6 * across, np.full((n, n, 1), 0.02)], axis=2) * (m - 1)
        end = np.concatenate([0.03 + 0.93 * across, np.full((n, n, 1), 0.97)], axis=2) * (m - 1)
        grid = rng.uniform(0, 1, (m, m, m, 4)) - [0, 0, 0, np.log(samples)]
        rays = dict(origin=f32(origin), step=f32((end - origin) / samples), samples=samples)
        return dict(grid=f32(grid), target=f32(rng.uniform(0, 1, (n, n, 3))), **rays)

    @staticmethod
    def loss(grid, origin, step, samples, target):
        colour, transmittance = 0, 1
        for s in range(samples):
            v = interpolate(grid, origin + s * step)
            alpha = 1 - np.exp(-np.exp(v[..., 3:]))
            colour, transmittance = colour + transmittance * alpha * v[..., :3], transmittance * (1 - alpha)
        return np.mean(np.sum((colour - target) ** 2, axis=-1))


class shading:
    """Deferred shading from two textures of shape (m, m, 3), which repeat. ``uv`` is in texels.

    a, b  = albedo and bumps at uv, interpolated bilinearly
    n     = unit(normal + b)
    C     = the sum over the lights of  power (a max(n.l, 0) + max(n.h, 0)^8) / |light - position|^2,
            where l = unit(light - position) and h = unit(l + (0, 0, 1))
    loss  = mean |C - target|^2
    """

    wrt = ("albedo", "bumps", "lights", "powers")

    @staticmethod
    def inputs(size):
        m, n = {"small": (8, 13), "full": (256, 512)}[size]
        rng, xy = np.random.default_rng(22), lattice(n, n).reshape(n, n, 2) / n
        height = 0.1 * np.sin(5 * xy[..., :1]) * np.cos(4 * xy[..., 1:])
        return dict(
            albedo=f32(rng.uniform(0, 1, (m, m, 3))),
            bumps=f32(0.2 * rng.normal(size=(m, m, 3))),
            lights=f32(rng.uniform([0, 0, 1], [1, 1, 2], (4, 3))),
            powers=f32(rng.uniform(0.2, 0.6, (4, 3))),
            uv=f32(m * (1.3 * xy + 0.3 * xy[..., ::-1] + height + 0.21)),
            position=f32(np.concatenate([xy, height], axis=2)),
            normal=f32(unit(np.concatenate([0.3 * np.sin(6 * xy), np.ones((n, n, 1))], axis=2))),
            target=f32(rng.uniform(0, 1, (n, n, 3))),
        )

    @staticmethod
    def loss(albedo, bumps, lights, powers, uv, position, normal, target):
        a, n, colour = interpolate(albedo, uv), unit(normal + interpolate(bumps, uv)), 0
        for light, power in zip(lights, powers, strict=True):
            d = light - position
            diffuse, specular = (
                np.maximum(np.sum(n * x, axis=2, keepdims=True), 0)
                for x in (unit(d), unit(unit(d) + np.array([0, 0, 1])))
            )
            colour = colour + power * (a * diffuse + specular**8) / np.sum(d * d, axis=2, keepdims=True)
        return np.mean(np.sum((colour - target) ** 2, axis=2))


class smoke:
    """Stable fluids on a periodic grid. ``velocity`` is (n, n, 2), in cells a step, and ``density`` (n, n).

    Each step advects both fields, by bilinear interpolation at (i, j) - velocity. It then takes ``sweeps``
    Jacobi sweeps from zero for the pressure, and subtracts its gradient. Differences are central.

        loss = mean (density - target)^2
    """

    wrt = ("velocity",)

    @staticmethod
    def inputs(size):
        n, steps, sweeps = {"small": (12, 2, 3), "full": (256, 8, 8)}[size]
        x, y = 2 * np.pi * np.indices((n, n)) / n + 0.1
        velocity = np.stack([0.4 + np.sin(x) * np.cos(2 * y), 1.3 * np.cos(x + y) - 0.2], axis=2)
        fields = dict(velocity=f32(velocity), density=f32(np.sin(3 * x) * np.sin(y)), target=f32(np.cos(x)))
        return fields | dict(steps=steps, sweeps=sweeps)

    @staticmethod
    def loss(velocity, density, target, steps, sweeps):
        def difference(field, axis):
            return (np.roll(field, -1, axis) - np.roll(field, 1, axis)) / 2

        for _ in range(steps):
            origins = lattice(*density.shape).reshape(velocity.shape) - velocity
            density, velocity = (
                interpolate(density[..., None], origins)[..., 0],
                interpolate(velocity, origins),
            )
            divergence, p = difference(velocity[..., 0], 0) + difference(velocity[..., 1], 1), 0 * density
            for _ in range(sweeps):
                p = (sum(np.roll(p, shift, axis) for shift in (1, -1) for axis in (0, 1)) - divergence) / 4
            velocity = velocity - np.stack([difference(p, 0), difference(p, 1)], axis=2)
        return np.mean((density - target) ** 2)


class fem:
    """A block of St Venant-Kirchhoff tetrahedra, with explicit steps. ``tets`` is (t, 4), and ``mu`` (t,).

    F = [x_b - x_a, x_c - x_a, x_d - x_a] rest^-1;    E = (F^T F - I) / 2
    H = -F (2 mu E + lam trace(E) I) rest^-T / 6:  its columns are forces on b, c and d, and a balances them
    v = v + dt force;    x = x + dt v;    loss = mean |x - target|^2
    """

    wrt = ("v0", "mu")

    @staticmethod
    def inputs(size):
        n, steps = {"small": (3, 3), "full": (20, 10)}[size]
        rng, x0 = np.random.default_rng(23), lattice(n + 1, n + 1, n + 1)
        strides = np.array([(n + 1) ** 2, n + 1, 1])
        paths = [np.cumsum([0, *strides[list(order)]]) for order in itertools.permutations(range(3))]
        tets = ((lattice(n, n, n) @ strides)[:, None, None] + np.array(paths)).reshape(-1, 4)
        rest = np.swapaxes(x0[tets[:, 1:]] - x0[tets[:, :1]], 1, 2)
        mesh = dict(tets=tets.astype(np.int32), inverse=f32(np.linalg.inv(rest)), x0=f32(x0))
        fields = dict(v0=f32(0.3 * rng.normal(size=x0.shape)), mu=f32(rng.uniform(1, 2, len(tets))))
        return mesh | fields | dict(target=f32(x0 + 0.1), lam=1.5, dt=0.05, steps=steps)

    @staticmethod
    def loss(v0, mu, x0, tets, inverse, target, lam, dt, steps):
        x, v, eye = x0, v0, np.eye(3)
        for _ in range(steps):
            F = np.swapaxes(x[tets[:, 1:]] - x[tets[:, :1]], 1, 2) @ inverse
            E = (F.mT @ F - eye) / 2
            stress = 2 * mu[:, None, None] * E + lam * np.trace(E, axis1=1, axis2=2)[:, None, None] * eye
            H, force = -(F @ stress @ inverse.mT).mT / 6, np.zeros_like(x)
            np.add.at(force, tets, np.concatenate([-H.sum(1, keepdims=True), H], axis=1))
            v = v + dt * force
            x = x + dt * v
        return np.mean(np.sum((x - target) ** 2, axis=1))


class attention:
    """Softmax attention. ``q``, ``k``, ``v`` and ``target`` are (heads, tokens, features).

    loss = mean (softmax(q k^T / sqrt(features)) v - target)^2
    """

    wrt = ("q", "k", "v")

    @staticmethod
    def inputs(size):
        shape, rng = {"small": (2, 9, 5), "full": (16, 256, 32)}[size], np.random.default_rng(24)
        return {name: f32(rng.normal(size=shape)) for name in ("q", "k", "v", "target")}

    @staticmethod
    def loss(q, k, v, target):
        weights = np.exp(q @ k.mT / np.sqrt(q.shape[2]))
        return np.mean((weights / weights.sum(2, keepdims=True) @ v - target) ** 2)


class gru:
    """A gated recurrent unit. ``x`` is (steps, batch, m), ``w`` (3, n, m), ``u`` (3, n, n) and ``b`` (3, n).

    a_g = x w_g^T + b_g;    c_g = h u_g^T;    r, z = sigmoid(a_0 + c_0), sigmoid(a_1 + c_1)
    h   = (1 - z) tanh(a_2 + r c_2) + z h,  from h = 0;    loss = mean (h - target)^2
    """

    wrt = ("w", "u", "b")

    @staticmethod
    def inputs(size):
        steps, batch, m, n = {"small": (3, 5, 4, 6), "full": (24, 256, 32, 64)}[size]
        rng = np.random.default_rng(25)
        shapes = dict(w=(3, n, m), u=(3, n, n), b=(3, n))
        weights = {name: f32(rng.normal(size=shape) / np.sqrt(shape[-1])) for name, shape in shapes.items()}
        return weights | dict(
            x=f32(rng.normal(size=(steps, batch, m))), target=f32(rng.normal(size=(batch, n)))
        )

    @staticmethod
    def loss(w, u, b, x, target):
        h = np.zeros_like(target)
        for step in x:
            a, c = step @ w.mT + b[:, None], h @ u.mT
            r, z = 1 / (1 + np.exp(-a[:2] - c[:2]))
            h = (1 - z) * np.tanh(a[2] + r * c[2]) + z * h
        return np.mean((h - target) ** 2)
