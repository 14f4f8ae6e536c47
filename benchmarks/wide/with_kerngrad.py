"""The wide workloads as a new user would write them: default settings, no tuning."""

import itertools
import os

import kerngrad as kg

if folder := os.environ.get("BENCH_CACHE_DIR"):
    os.environ["KERNGRAD_CACHE_DIR"] = folder


def closures(simulate, wrt):
    """Wrap ``simulate(loss)``, which adds to ``loss``."""
    loss = kg.zeros(())

    def forward():
        loss.fill(0.0)
        simulate(loss)
        kg.synchronize()
        return loss.numpy

    def gradient():
        with kg.Tape(loss=loss):
            simulate(loss)
        kg.synchronize()
        return loss.numpy, {name: x.grad.numpy for name, x in wrt.items()}

    return forward, gradient


def parameters(inputs, *names):
    return {name: kg.array(inputs[name], requires_grad=True) for name in names}


@kg.kernel
def dense(x, w, b, relu: bool, y):
    i, j = kg.tid()
    total = b[j]
    for k in range(len(w)):
        total += x[i, k] * w[k, j]
    y[i, j] = max(total, 0.0) if relu else total


@kg.kernel
def mean_square_error(y, target, count: float, loss):
    i = kg.tid()
    loss[()] += (y[i] - target[i]) ** 2 / count


def mlp(inputs):
    wrt = parameters(inputs, "w1", "b1", "w2", "b2", "w3", "b3")
    w1, b1, w2, b2, w3, b3 = wrt.values()
    x, target = kg.array(inputs["x"]), kg.array(inputs["target"].ravel())
    h1, h2, y = (kg.zeros((len(x), len(b))) for b in (b1, b2, b3))

    def simulate(loss):
        dense[h1.shape](x, w1, b1, True, h1)
        dense[h2.shape](h1, w2, b2, True, h2)
        dense[y.shape](h2, w3, b3, False, y)
        mean_square_error[len(target)](y.reshape(-1), target, len(target), loss)

    return closures(simulate, wrt)


@kg.kernel
def project(log_scale, angle, logit, conic, opacity):
    g = kg.tid()
    cos, sin = kg.cos(angle[g]), kg.sin(angle[g])
    a, b = kg.exp(-2.0 * log_scale[g])
    conic[g] = kg.vec3(a * cos**2 + b * sin**2, (a - b) * cos * sin, a * sin**2 + b * cos**2)
    opacity[g] = 1.0 / (1.0 + kg.exp(-logit[g]))


def splat(inputs):
    wrt = parameters(inputs, "angle", "logit")
    for name, dtype in ("centre", kg.vec2), ("log_scale", kg.vec2), ("colour", kg.vec3):
        wrt[name] = kg.array(inputs[name], dtype=dtype, requires_grad=True)
    starts, ids = kg.array(inputs["starts"]), kg.array(inputs["ids"])
    target = kg.array(inputs["target"], dtype=kg.vec3)
    n, count, tile = len(target), len(inputs["angle"]), inputs["tile"]
    conic, opacity = kg.zeros(count, kg.vec3), kg.zeros(count)

    @kg.kernel
    def rasterize(centre, conic, opacity, colour, starts, ids, target, loss):
        i, j = kg.tid()
        t = (i // tile) * (n // tile) + j // tile
        pixel, transmittance = kg.vec3(), 1.0
        for k in range(starts[t], starts[t + 1]):
            g = ids[k]
            d, c = kg.vec2(i + 0.5, j + 0.5) - centre[g], conic[g]
            power = -0.5 * (c.x * d.x * d.x + c.z * d.y * d.y) - c.y * d.x * d.y
            alpha = min(0.99, opacity[g] * kg.exp(power))
            if alpha < 1 / 255:
                continue
            pixel += transmittance * alpha * colour[g]
            transmittance *= 1.0 - alpha
            if transmittance < 1e-4:
                break
        loss[()] += kg.length_sq(pixel - target[i, j]) / (3 * n * n)

    def simulate(loss):
        project[count](wrt["log_scale"], wrt["angle"], wrt["logit"], conic, opacity)
        rasterize[n, n](wrt["centre"], conic, opacity, wrt["colour"], starts, ids, target, loss)

    return closures(simulate, wrt)


@kg.kernel
def jacobi(starts, columns, values, rhs, x, new):
    i = kg.tid()
    total = rhs[i]
    for k in range(starts[i] + 1, starts[i + 1]):
        total -= values[k] * x[columns[k]]
    new[i] = total / values[starts[i]]


def csr(inputs):
    wrt = parameters(inputs, "values", "rhs")
    starts, columns, target = (kg.array(inputs[name]) for name in ("starts", "columns", "target"))
    n = len(target)
    states = [kg.zeros(n) for _ in range(inputs["sweeps"] + 1)]

    def simulate(loss):
        for x, new in itertools.pairwise(states):
            jacobi[n](starts, columns, wrt["values"], wrt["rhs"], x, new)
        mean_square_error[n](states[-1], target, n, loss)

    return closures(simulate, wrt)


@kg.kernel
def convolve(images, weights, bias, y):
    b, o, i, j = kg.tid()
    total = bias[o]
    for c in range(images.shape[1]):
        for u in range(3):
            for v in range(3):
                row, column = i + u - 1, j + v - 1
                if 0 <= row < images.shape[2] and 0 <= column < images.shape[3]:
                    total += weights[o, c, u, v] * images[b, c, row, column]
    y[b, o, i, j] = max(total, 0.0)


@kg.kernel
def pool(y, pooled):
    b, o, i, j = kg.tid()
    top = max(y[b, o, 2 * i, 2 * j], y[b, o, 2 * i, 2 * j + 1])
    bottom = max(y[b, o, 2 * i + 1, 2 * j], y[b, o, 2 * i + 1, 2 * j + 1])
    pooled[b, o, i, j] = max(top, bottom)


def conv(inputs):
    wrt = parameters(inputs, "images", "weights", "bias")
    y, pooled = kg.zeros(inputs["images"].shape), kg.zeros(inputs["target"].shape)
    target = kg.array(inputs["target"].ravel())

    def simulate(loss):
        convolve[y.shape](*wrt.values(), y)
        pool[pooled.shape](y, pooled)
        mean_square_error[len(target)](pooled.reshape(-1), target, len(target), loss)

    return closures(simulate, wrt)


def chain(inputs):
    dt, gravity, stiffness, damping = (inputs[name] for name in ("dt", "gravity", "stiffness", "damping"))
    names = "torque", "spin0", "offset"
    wrt = {name: kg.array(inputs[name], dtype=kg.vec3, requires_grad=True) for name in names}
    torque, spin0, offset = wrt.values()
    inertia, inv_inertia = (kg.array(inputs[name], dtype=kg.mat33) for name in ("inertia", "inv_inertia"))
    q0, target = kg.array(inputs["q0"], dtype=kg.quat), kg.array(inputs["target"], dtype=kg.vec3)
    n, links = q0.shape
    states = [[kg.zeros_like(array) for array in (q0, q0, spin0)] for _ in range(inputs["steps"])]

    @kg.kernel
    def outward(q, world):
        i = kg.tid()
        Q = kg.quat_identity()
        for link in range(links):
            Q = Q * q[i, link]
            world[i, link] = Q

    @kg.kernel
    def inward(q, spin, world, new_q, new_spin):
        i = kg.tid()
        t = kg.vec3()
        for link in reversed(range(links)):
            R, joint, w = kg.quat_to_matrix(world[i, link]), q[i, link], spin[i, link]
            t += (links - link) * kg.cross(R @ offset[link], kg.vec3(0.0, 0.0, -gravity))
            m = kg.transpose(R) @ t + torque[i, link] - stiffness * kg.vec3(joint.x, joint.y, joint.z)
            w += dt * (inv_inertia[link] @ (m - damping * w - kg.cross(w, inertia[link] @ w)))
            new_spin[i, link] = w
            new_q[i, link] = kg.normalize(joint * kg.quat(0.5 * dt * w, 1.0))

    @kg.kernel
    def tip_error(q, loss):
        i = kg.tid()
        Q, tip = kg.quat_identity(), kg.vec3()
        for link in range(links):
            Q = Q * q[i, link]
            tip += kg.quat_rotate(Q, offset[link])
        loss[()] += kg.length_sq(tip - target[i]) / n

    def simulate(loss):
        q, spin = q0, spin0
        for world, new_q, new_spin in states:
            outward[n](q, world)
            inward[n](q, spin, world, new_q, new_spin)
            q, spin = new_q, new_spin
        tip_error[n](q, loss)

    return closures(simulate, wrt)


def expressions(inputs):
    wrt = parameters(inputs, "x", "gain", "bias")
    x, gain, bias = wrt.values()
    data, weight = kg.array(inputs["data"]), kg.array(inputs["weight"])
    eps, lam = inputs["eps"], inputs["lam"]

    def simulate(loss):
        r = gain * kg.tanh(x) + bias - data
        d = x[1:] - x[:-1]
        loss += kg.mean(weight * kg.sqrt(r * r + eps)) + lam * kg.mean(kg.log1p(d * d))

    return closures(simulate, wrt)
