"""Wide workloads in Dr.Jit."""

import numpy as np
from with_drjit import closures, dr, flat, vectors  # first: it locates LLVM

# isort: split
from drjit.llvm.ad import Array2f, Array3f, Float, Matrix3f, Quaternion4f, TensorXf, UInt


def relu(x):
    """Not ``dr.maximum``, for which LLVM 15 has no x86 code."""
    return dr.select(x > 0, x, 0)


def tensor(array, *shape):
    return TensorXf(array, shape)


def mlp(inputs):
    n = len(inputs["x"])

    def dense(x, w, b):
        outputs = dr.width(b)
        y = dr.matmul(tensor(x, n, dr.width(w) // outputs), tensor(w, dr.width(w) // outputs, outputs))
        return y.array + dr.gather(Float, b, dr.arange(UInt, n * outputs) % outputs)

    def loss(cut, w1, b1, w2, b2, w3, b3, x, target):
        h = relu(dense(relu(dense(x, w1, b1)), w2, b2))
        return dr.mean(dr.square(dense(h, w3, b3) - target))

    wrt = {name: flat(inputs[name]) for name in ("w1", "b1", "w2", "b2", "w3", "b3")}
    return closures(loss, wrt, {name: flat(inputs[name]) for name in ("x", "target")})


def splat(inputs):
    n, tile, longest = len(inputs["target"]), inputs["tile"], int(np.diff(inputs["starts"]).max())

    def loss(cut, centre, log_scale, angle, logit, colour, starts, ids, target):
        (sin, cos), (a, b) = dr.sincos(angle), dr.exp(-2 * log_scale)
        conic = Array3f(a * cos * cos + b * sin * sin, (a - b) * cos * sin, a * sin * sin + b * cos * cos)
        conic, opacity = cut(conic, dr.rcp(1 + dr.exp(-logit)))
        index = dr.arange(UInt, n * n)
        i, j = index // n, index % n
        t = i // tile * (n // tile) + j // tile
        here, end = Array2f(Float(i), Float(j)) + 0.5, dr.gather(UInt, starts, t + 1)

        def more(k, pixel, T):
            return (k < end) & (T >= 1e-4)

        def body(k, pixel, T):
            g = dr.gather(UInt, ids, k)
            d, c = here - dr.gather(Array2f, centre, g), dr.gather(Array3f, conic, g)
            power = -0.5 * (c.x * d.x * d.x + c.z * d.y * d.y) - c.y * d.x * d.y
            alpha = dr.gather(Float, opacity, g) * dr.exp(power)
            alpha = dr.select(alpha < 1 / 255, 0, dr.select(alpha < 0.99, alpha, 0.99))
            return k + 1, pixel + T * alpha * dr.gather(Array3f, colour, g), T * (1 - alpha)

        start = dr.gather(UInt, starts, t), dr.zeros(Array3f, n * n), dr.ones(Float, n * n)
        _, pixel, _ = dr.while_loop(start, more, body, max_iterations=longest)
        return dr.mean(dr.squared_norm(pixel - target)) / 3

    wrt = {name: vectors(inputs[name], Array2f) for name in ("centre", "log_scale")}
    wrt |= {name: flat(inputs[name]) for name in ("angle", "logit")}
    wrt["colour"] = vectors(inputs["colour"], Array3f)
    fixed = {name: flat(inputs[name].astype(np.uint32), UInt) for name in ("starts", "ids")}
    return closures(loss, wrt, fixed | {"target": vectors(inputs["target"].reshape(-1, 3), Array3f)})


def conv(inputs):
    batch, channels, n, _ = inputs["images"].shape
    pixels, quarter = batch * n * n, batch * n * n // 4

    # A matrix product with each of nine shifted copies of the images. Channels come first.
    def loss(cut, images, weights, bias, target):
        index = dr.arange(UInt, channels * pixels)
        i, j = index // n % n, index % n
        y = dr.gather(Float, bias, index // pixels)
        for u in range(3):
            for v in range(3):
                inside = (i + u - 1 < n) & (j + v - 1 < n)  # unsigned, so -1 is outside too
                shifted = dr.gather(Float, images, index + (u * n + v) - (n + 1), inside)
                tap = dr.gather(Float, weights, dr.arange(UInt, channels**2) * 9 + (3 * u + v))
                y += dr.matmul(tensor(tap, channels, channels), tensor(shifted, channels, pixels)).array
        cell = dr.arange(UInt, channels * quarter)
        first, pooled = cell // (n // 2) * (2 * n) + cell % (n // 2) * 2, 0
        for shift in 0, 1, n, n + 1:
            value = dr.gather(Float, y, first + shift)
            pooled = dr.select(value > pooled, value, pooled)
        return dr.mean(dr.square(pooled - target))

    wrt = {name: flat(inputs[name]) for name in ("weights", "bias")}
    wrt["images"] = flat(inputs["images"].swapaxes(0, 1))
    forward, gradient = closures(loss, wrt, {"target": flat(inputs["target"].swapaxes(0, 1))})

    def reordered():
        value, grads = gradient()
        images = grads["images"]
        return value, grads | {"images": lambda: images().reshape(channels, batch, -1).swapaxes(0, 1)}

    return forward, reordered


def chain(inputs):
    dt, gravity, stiffness, damping = (inputs[name] for name in ("dt", "gravity", "stiffness", "damping"))
    _n, links, _ = inputs["q0"].shape

    def loss(cut, torque, spin0, offset, q0, inertia, inv_inertia, target):
        def outward(q):
            world = [q[0]]
            for joint in q[1:]:
                world.append(world[-1] * joint)
            R = [dr.quat_to_matrix(Matrix3f, Q) for Q in world]
            return R, [rotation @ arm for rotation, arm in zip(R, offset, strict=False)]

        q, spin = q0, spin0
        for _ in range(inputs["steps"]):
            (R, r), t, q, spin = outward(q), Array3f(0), list(q), list(spin)
            for link in reversed(range(links)):
                w = spin[link]
                t = t + (links - link) * gravity * Array3f(-r[link].y, r[link].x, 0)
                m = R[link].T @ t + torque[link] - stiffness * dr.imag(q[link]) - damping * w
                spin[link] = w = w + dt * (inv_inertia[link] @ (m - dr.cross(w, inertia[link] @ w)))
                q[link] = dr.normalize(q[link] * Quaternion4f(*(dt / 2 * w), 1))
            q, spin = cut(q, spin)
        return dr.mean(dr.squared_norm(sum(outward(q)[1]) - target))

    def each_link(name, dtype):
        return [dtype(*map(flat, inputs[name][..., link, :].T)) for link in range(links)]

    wrt = {name: each_link(name, Array3f) for name in ("torque", "spin0", "offset")}
    fixed = {name: [Matrix3f(m.tolist()) for m in inputs[name]] for name in ("inertia", "inv_inertia")}
    fixed |= dict(q0=each_link("q0", Quaternion4f), target=vectors(inputs["target"], Array3f))

    # ``closures`` copies out arrays, and these are lists: so each is flattened into one entry a link.
    def by_link(cut, **arrays):
        lists = {name: [arrays.pop(f"{name}{link}") for link in range(links)] for name in wrt}
        return loss(cut, **lists, **arrays)

    entries = {f"{name}{link}": x for name, xs in wrt.items() for link, x in enumerate(xs)}
    forward, gradient = closures(by_link, entries, fixed)

    def joined():
        value, grads = gradient()
        return value, {
            name: lambda name=name: np.stack([grads[f"{name}{link}"]() for link in range(links)], 1)
            for name in wrt
        }

    return forward, joined


def expressions(inputs):
    n, eps, lam = len(inputs["x"]), inputs["eps"], inputs["lam"]

    def loss(cut, x, gain, bias, data, weight):
        r, left = gain * dr.tanh(x) + bias - data, dr.arange(UInt, n - 1)
        d = dr.gather(Float, x, left + 1) - dr.gather(Float, x, left)
        return dr.mean(weight * dr.sqrt(r * r + eps)) + lam * dr.mean(dr.log(1 + d * d))

    wrt = {name: flat(inputs[name]) for name in ("x", "gain", "bias")}
    return closures(loss, wrt, {name: flat(inputs[name]) for name in ("data", "weight")})
