"""The assorted workloads in JAX."""

import itertools

from with_jax import closures, gather, jax, jnp, lax, pick, repeat, scatter_add


def interpolate(grid, coordinates):
    """Multilinear interpolation of the last axis of a periodic grid, given an array for each coordinate."""
    base = [jnp.floor(x) for x in coordinates]
    table, total = grid.reshape(-1, grid.shape[-1]), 0
    for corner in itertools.product((0, 1), repeat=len(base)):
        index, weight = 0, 1
        for x, low, up, extent in zip(coordinates, base, corner, grid.shape, strict=False):
            index = index * extent + (low.astype(int) + up) % extent
            weight *= x - low if up else 1 - (x - low)
        total += weight[..., None] * gather(table, index)
    return total


def volume(inputs):
    def loss(grid, origin, step, target):
        def sample(state, s):
            colour, transmittance = state
            v = interpolate(grid, list(jnp.moveaxis(origin + s * step, -1, 0)))
            alpha = 1 - jnp.exp(-jnp.exp(v[..., 3:]))
            return (colour + transmittance * alpha * v[..., :3], transmittance * (1 - alpha)), None

        start = jnp.zeros_like(target), jnp.ones_like(target[..., :1])
        (colour, _), _ = lax.scan(sample, start, jnp.arange(inputs["samples"], dtype=float))
        return jnp.mean(jnp.sum((colour - target) ** 2, axis=-1))

    return closures(loss, pick(inputs, "grid"), pick(inputs, "origin", "step", "target"))


def shading(inputs):
    # Vectors are lists of arrays.
    def dot(u, v):
        return sum(x * y for x, y in zip(u, v, strict=True))

    def unit(v):
        return [x * lax.rsqrt(dot(v, v)) for x in v]

    def loss(albedo, bumps, lights, powers, uv, position, normal, target):
        texel = jnp.moveaxis(interpolate(jnp.concatenate([albedo, bumps], 2), list(uv)), -1, 0)
        n, colour = unit(list(normal + texel[3:])), 0
        for light, power in zip(lights, powers, strict=True):
            d = list(light[:, None, None] - position)
            x, y, z = unit(d)
            diffuse, specular = (jnp.maximum(dot(n, v), 0) for v in ([x, y, z], unit([x, y, z + 1])))
            colour += power[:, None, None] * (texel[:3] * diffuse + specular**8) / dot(d, d)
        return jnp.mean(jnp.sum((colour - target) ** 2, axis=0))

    buffers = {name: inputs[name].transpose(2, 0, 1) for name in ("uv", "position", "normal", "target")}
    return closures(loss, pick(inputs, "albedo", "bumps", "lights", "powers"), buffers)


def smoke(inputs):
    def difference(field, axis):
        return (jnp.roll(field, -1, axis) - jnp.roll(field, 1, axis)) / 2

    def step(state):
        origins = jnp.indices(state[0].shape) - jnp.stack(state[:2])
        u, v, density = jnp.moveaxis(interpolate(jnp.stack(state, 2), list(origins)), -1, 0)
        divergence = difference(u, 0) + difference(v, 1)

        def relax(p):
            return (sum(jnp.roll(p, shift, axis) for shift in (1, -1) for axis in (0, 1)) - divergence) / 4

        p = repeat(relax, jnp.zeros_like(u), inputs["sweeps"])
        return u - difference(p, 0), v - difference(p, 1), density

    def loss(velocity, density, target):
        *_, density = repeat(step, (velocity[..., 0], velocity[..., 1], density), inputs["steps"])
        return jnp.mean((density - target) ** 2)

    return closures(loss, pick(inputs, "velocity"), pick(inputs, "density", "target"))


def fem(inputs):
    lam, dt, axes = inputs["lam"], inputs["dt"], range(3)

    # Matrices are lists of lists of arrays.
    def product(a, b):
        return [[sum(a[i][k] * b[k][j] for k in axes) for j in axes] for i in axes]

    def transpose(a):
        return [[a[j][i] for j in axes] for i in axes]

    def loss(v0, mu, x0, tets, inverse, target):
        @jax.checkpoint
        def step(state):
            x, v = state
            a, *others = (gather(x, corner).T for corner in tets)
            F = product(transpose([each - a for each in others]), transpose(inverse))
            E = [
                [(c - (i == j)) / 2 for j, c in enumerate(row)]
                for i, row in enumerate(product(transpose(F), F))
            ]
            trace = lam * sum(E[i][i] for i in axes)
            stress = [[2 * mu * E[i][j] + (trace if i == j else 0) for j in axes] for i in axes]
            H = [-jnp.stack(column, 1) / 6 for column in transpose(product(product(F, stress), inverse))]
            v += dt * scatter_add(jnp.zeros_like(x), tets, jnp.stack([-sum(H), *H]))
            return x + dt * v, v

        x, _ = repeat(step, (x0, v0), inputs["steps"])
        return jnp.mean(jnp.sum((x - target) ** 2, axis=1))

    fixed = pick(inputs, "x0", "tets", "inverse", "target")
    return closures(loss, pick(inputs, "v0", "mu"), fixed, transposed=["tets", "inverse"])


def attention(inputs):
    def loss(q, k, v, target):
        return jnp.mean((jax.nn.softmax(q @ k.mT / q.shape[2] ** 0.5) @ v - target) ** 2)

    return closures(loss, pick(inputs, "q", "k", "v"), pick(inputs, "target"))


def gru(inputs):
    def loss(w, u, b, x, target):
        n = target.shape[1]

        def cell(h, a):
            c = h @ u.reshape(3 * n, -1).T
            r, z = jnp.split(jax.nn.sigmoid(a[:, : 2 * n] + c[:, : 2 * n]), 2, axis=1)
            return (1 - z) * jnp.tanh(a[:, 2 * n :] + r * c[:, 2 * n :]) + z * h, None

        h, _ = lax.scan(cell, jnp.zeros_like(target), x @ w.reshape(3 * n, -1).T + b.ravel())
        return jnp.mean((h - target) ** 2)

    return closures(loss, pick(inputs, "w", "u", "b"), pick(inputs, "x", "target"))
