"""The wide workloads in JAX."""

import numpy as np
from with_jax import closures, gather, jax, jnp, lax, pick, repeat


def mlp(inputs):
    def loss(w1, b1, w2, b2, w3, b3, x, target):
        h = jax.nn.relu(jax.nn.relu(x @ w1 + b1) @ w2 + b2)
        return jnp.mean((h @ w3 + b3 - target) ** 2)

    return closures(loss, pick(inputs, "w1", "b1", "w2", "b2", "w3", "b3"), pick(inputs, "x", "target"))


def splat(inputs):
    n, tile, starts, chunk = len(inputs["target"]), inputs["tile"], inputs["starts"], 16
    across, nothing = n // tile, len(inputs["angle"])
    # The lists, padded with an invisible Gaussian to whole chunks and joined: one scan takes them all.
    lists = np.split(inputs["ids"], starts[1:-1])
    lists = [np.pad(g, (0, -len(g) % chunk), constant_values=nothing) for g in lists]
    owners = np.repeat(np.arange(across**2), [len(g) // chunk for g in lists]).astype(np.int32)
    tiles = inputs["target"].reshape(across, tile, across, tile, 3).transpose(0, 2, 4, 1, 3)
    rows, columns = np.float32(np.indices((tile, tile)).reshape(2, -1) + 0.5)

    def loss(centre, log_scale, angle, logit, colour, ids, owners, target):
        cos, sin, (a, b) = jnp.cos(angle), jnp.sin(angle), jnp.exp(-2 * log_scale).T
        conic = a * cos**2 + b * sin**2, (a - b) * cos * sin, a * sin**2 + b * cos**2
        table = jnp.pad(jnp.stack([*centre.T, *conic, jax.nn.sigmoid(logit), *colour.T], 1), ((0, 1), (0, 0)))

        @jax.checkpoint
        def blend(T, work):
            gaussians, t, first = work
            x, y, a, b, c, opacity = gaussians.T[:6, :, None]
            dx, dy = rows + t // across * tile - x, columns + t % across * tile - y
            alpha = jnp.minimum(0.99, opacity * jnp.exp(-0.5 * (a * dx * dx + c * dy * dy) - b * dx * dy))
            alpha = jnp.where(alpha < 1 / 255, 0, alpha)
            T = jnp.where(first, 1, T)
            T, weights = lax.scan(lambda T, a: (T * (1 - a), T * a * (T >= 1e-4)), T, alpha)
            return T, gaussians[:, 6:].T @ weights

        firsts = jnp.diff(owners, prepend=-1) > 0
        _, parts = lax.scan(blend, jnp.ones(tile * tile), (gather(table, ids), owners, firsts))
        image = jax.ops.segment_sum(parts, owners, across**2, indices_are_sorted=True)
        return jnp.mean((image - target) ** 2)

    fixed = dict(ids=np.concatenate(lists).reshape(-1, chunk), owners=owners)
    fixed["target"] = tiles.reshape(across**2, 3, -1)
    return closures(loss, pick(inputs, "centre", "log_scale", "angle", "logit", "colour"), fixed)


def csr(inputs):
    starts = inputs["starts"]
    # Rows padded to the longest (ELLPACK), which XLA runs faster than a segment sum.
    slots = starts[:-1] + np.arange(1, np.diff(starts).max(), dtype=np.int32)[:, None]
    used = slots < starts[1:]
    slots = np.where(used, slots, starts[:-1])

    def loss(values, rhs, first, slots, used, columns, target):
        diagonal = gather(values, first)
        rest, start = jnp.where(used, gather(values, slots), 0) / diagonal, rhs / diagonal

        def sweep(x):
            return start - sum(a * gather(x, j) for a, j in zip(rest, columns, strict=False))

        x = repeat(sweep, jnp.zeros_like(rhs), inputs["sweeps"])
        return jnp.mean((x - target) ** 2)

    fixed = dict(first=starts[:-1], slots=slots, used=used, columns=inputs["columns"][slots])
    return closures(loss, pick(inputs, "values", "rhs"), fixed | pick(inputs, "target"))


def conv(inputs):
    batch, _, n, _ = inputs["images"].shape

    def loss(images, weights, bias, target):
        layouts = "NHWC", "OIHW", "NHWC"
        y = lax.conv_general_dilated(images, weights, (1, 1), "SAME", dimension_numbers=layouts)
        y = jax.nn.relu(y + bias).reshape(batch, n // 2, 2, n // 2, 2, 16)
        top, bottom = (jnp.maximum(y[:, :, u, :, 0], y[:, :, u, :, 1]) for u in range(2))
        return jnp.mean((jnp.maximum(top, bottom) - target) ** 2)

    # Channels last, which is what XLA's CPU convolution works in.
    images, target = (inputs[name].transpose(0, 2, 3, 1) for name in ("images", "target"))
    wrt = pick(inputs, "weights", "bias") | dict(images=images)
    forward, gradient = closures(loss, wrt, dict(target=target))

    def reordered():
        value, grads = gradient()
        return value, grads | {"images": lambda: grads["images"].transpose(0, 3, 1, 2)}

    return forward, reordered


def chain(inputs):
    dt, gravity, stiffness, damping = (inputs[name] for name in ("dt", "gravity", "stiffness", "damping"))
    axes = range(3)

    # Vectors and quaternions are lists of arrays, with the chains on the last axis.
    def cross(u, v):
        return [u[a - 2] * v[a - 1] - u[a - 1] * v[a - 2] for a in axes]

    def product(p, q):
        c, dot = cross(p[:3], q[:3]), sum(p[a] * q[a] for a in axes)
        return [p[3] * q[a] + q[3] * p[a] + c[a] for a in axes] + [p[3] * q[3] - dot]

    def rotate(u, s, v):
        once = cross(u, v)
        twice = cross(u, once)
        return [v[a] + 2 * (s * once[a] + twice[a]) for a in axes]

    def apply(matrices, v):
        return [sum(matrices[:, a, b, None] * v[b] for b in axes) for a in axes]

    def loss(torque, spin0, offset, q0, target, inertia, inv_inertia):
        zero = jnp.zeros_like(target[0])

        def outward(q):
            _, Q = lax.scan(lambda Q, q: (product(Q, q),) * 2, [zero, zero, zero, zero + 1], q)
            return Q, rotate(Q[:3], Q[3], list(offset.T[:, :, None]))

        @jax.checkpoint
        def step(state):
            q, w = state
            Q, r = outward(q)
            beyond = gravity * jnp.triu(jnp.ones((8, 8))) * jnp.arange(8, 0, -1)
            m = rotate(Q[:3], -Q[3], [-beyond @ r[1], beyond @ r[0], 0.0])
            gyro = cross(w, apply(inertia, w))
            m = [m[a] + torque[a] - stiffness * q[a] - damping * w[a] - gyro[a] for a in axes]
            w = [w[a] + dt * change for a, change in enumerate(apply(inv_inertia, m))]
            q = product(q, [dt / 2 * w[a] for a in axes] + [1.0])
            scale = lax.rsqrt(sum(c * c for c in q))
            return [scale * c for c in q], w

        q, _ = repeat(step, (list(q0), list(spin0)), inputs["steps"])
        return jnp.mean(sum((r.sum(0) - goal) ** 2 for r, goal in zip(outward(q)[1], target, strict=False)))

    wrt = pick(inputs, "torque", "spin0", "offset")
    fixed = pick(inputs, "q0", "target", "inertia", "inv_inertia")
    return closures(loss, wrt, fixed, transposed=["torque", "spin0", "q0", "target"])


def expressions(inputs):
    eps, lam = inputs["eps"], inputs["lam"]

    def loss(x, gain, bias, data, weight):
        r, d = gain * jnp.tanh(x) + bias - data, x[1:] - x[:-1]
        return jnp.mean(weight * jnp.sqrt(r * r + eps)) + lam * jnp.mean(jnp.log1p(d * d))

    return closures(loss, pick(inputs, "x", "gain", "bias"), pick(inputs, "data", "weight"))
