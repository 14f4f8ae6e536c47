"""The assorted workloads as a new user would write them: default settings, no graphs, no tuning."""

from with_kerngrad import closures, kg


def load(inputs, dtype, *names, grad=False):
    return [kg.array(inputs[name], dtype=dtype, requires_grad=grad) for name in names]


@kg.kernel
def mean_square_error(y, target, loss):
    i = kg.tid()
    loss[()] += (y[i] - target[i]) ** 2 / len(y)


def compare(y, target, loss):
    mean_square_error[y.size](y.reshape(-1), target.reshape(-1), loss)


def bilinear(field, p):
    n = len(field)
    i, j = int(kg.floor(p.x)), int(kg.floor(p.y))
    s, t = p.x - i, p.y - j
    top = (1 - t) * field[i % n, j % n] + t * field[i % n, (j + 1) % n]
    bottom = (1 - t) * field[(i + 1) % n, j % n] + t * field[(i + 1) % n, (j + 1) % n]
    return (1 - s) * top + s * bottom


def volume(inputs):
    (grid,) = load(inputs, kg.vec4, "grid", grad=True)
    origin, step, target = load(inputs, kg.vec3, "origin", "step", "target")

    def trilinear(grid, p):
        i, j, k = int(p.x), int(p.y), int(p.z)
        f, total = p - kg.vec3(i, j, k), kg.vec4()
        for a in range(2):
            for b in range(2):
                for c in range(2):
                    weight = (f.x if a else 1 - f.x) * (f.y if b else 1 - f.y) * (f.z if c else 1 - f.z)
                    total += weight * grid[i + a, j + b, k + c]
        return total

    @kg.kernel
    def render(grid, origin, step, samples: int, target, loss):
        i, j = kg.tid()
        colour, transmittance = kg.vec3(), 1.0
        for s in range(samples):
            v = trilinear(grid, origin[i, j] + s * step[i, j])
            alpha = 1 - kg.exp(-kg.exp(v.w))
            colour += transmittance * alpha * kg.vec3(v.x, v.y, v.z)
            transmittance *= 1 - alpha
        loss[()] += kg.length_sq(colour - target[i, j]) / len(target) ** 2

    def simulate(loss, _):
        render[target.shape](grid, origin, step, inputs["samples"], target, loss)

    return closures(simulate, {"grid": grid})


def shading(inputs):
    names = "albedo", "bumps", "lights", "powers"
    wrt = dict(zip(names, load(inputs, kg.vec3, *names, grad=True), strict=True))
    buffers = load(inputs, kg.vec2, "uv") + load(inputs, kg.vec3, "position", "normal", "target")

    @kg.kernel
    def shade(albedo, bumps, lights, powers, uv, position, normal, target, loss):
        i, j = kg.tid()
        a = bilinear(albedo, uv[i, j])
        n = kg.normalize(normal[i, j] + bilinear(bumps, uv[i, j]))
        colour = kg.vec3()
        for light in range(len(lights)):
            d = lights[light] - position[i, j]
            towards = kg.normalize(d)
            halfway = kg.normalize(towards + kg.vec3(0.0, 0.0, 1.0))
            reflected = a * max(kg.dot(n, towards), 0.0) + max(kg.dot(n, halfway), 0.0) ** 8
            colour += powers[light] * reflected / kg.length_sq(d)
        loss[()] += kg.length_sq(colour - target[i, j]) / len(target) ** 2

    return closures(lambda loss, _: shade[buffers[0].shape](*wrt.values(), *buffers, loss), wrt)


def smoke(inputs):
    (velocity,) = load(inputs, kg.vec2, "velocity", grad=True)
    density, target = load(inputs, float, "density", "target")
    n, shape = len(density), density.shape

    @kg.kernel
    def advect(v, rho, new_v, new_rho):
        i, j = kg.tid()
        origin = kg.vec2(i, j) - v[i, j]
        new_v[i, j] = bilinear(v, origin)
        new_rho[i, j] = bilinear(rho, origin)

    @kg.kernel
    def divergence(v, div):
        i, j = kg.tid()
        div[i, j] = (
            v[(i + 1) % n, j].x - v[(i - 1) % n, j].x + v[i, (j + 1) % n].y - v[i, (j - 1) % n].y
        ) / 2

    @kg.kernel
    def relax(p, div, new):
        i, j = kg.tid()
        around = p[(i + 1) % n, j] + p[(i - 1) % n, j] + p[i, (j + 1) % n] + p[i, (j - 1) % n]
        new[i, j] = (around - div[i, j]) / 4

    @kg.kernel
    def project(p, v):
        i, j = kg.tid()
        v[i, j] -= kg.vec2(p[(i + 1) % n, j] - p[(i - 1) % n, j], p[i, (j + 1) % n] - p[i, (j - 1) % n]) / 2

    states = [
        (kg.zeros(shape, kg.vec2), *(kg.zeros(shape) for _ in range(inputs["sweeps"] + 3)))
        for _ in range(inputs["steps"])
    ]

    def simulate(loss, _):
        v, rho = velocity, density
        for new_v, new_rho, div, *pressures in states:
            advect[shape](v, rho, new_v, new_rho)
            v, rho = new_v, new_rho
            divergence[shape](v, div)
            for sweep in range(inputs["sweeps"]):
                relax[shape](pressures[sweep], div, pressures[sweep + 1])
            project[shape](pressures[-1], v)
        compare(rho, target, loss)

    return closures(simulate, {"velocity": velocity})


def fem(inputs):
    (v0,), (mu,) = load(inputs, kg.vec3, "v0", grad=True), load(inputs, float, "mu", grad=True)
    x0, target = load(inputs, kg.vec3, "x0", "target")
    tets, inverse = kg.array(inputs["tets"]), kg.array(inputs["inverse"], dtype=kg.mat33)
    lam, dt = inputs["lam"], inputs["dt"]
    states = [[kg.zeros_like(x0) for _ in range(3)] for _ in range(inputs["steps"])]

    @kg.kernel
    def forces(x, tets, inverse, mu, force):
        t = kg.tid()
        a, b, c, d = tets[t, 0], tets[t, 1], tets[t, 2], tets[t, 3]
        F = kg.transpose(kg.mat33(x[b] - x[a], x[c] - x[a], x[d] - x[a])) @ inverse[t]
        E = (kg.transpose(F) @ F - kg.identity(3)) / 2
        stress = 2 * mu[t] * E + lam * kg.trace(E) * kg.identity(3)
        H = kg.transpose(-F @ stress @ kg.transpose(inverse[t]) / 6)
        force[a] -= H[0] + H[1] + H[2]
        force[b] += H[0]
        force[c] += H[1]
        force[d] += H[2]

    @kg.kernel
    def integrate(x, v, force, new_x, new_v):
        i = kg.tid()
        new_v[i] = v[i] + dt * force[i]
        new_x[i] = x[i] + dt * new_v[i]

    @kg.kernel
    def measure(x, target, loss):
        i = kg.tid()
        loss[()] += kg.length_sq(x[i] - target[i]) / len(x)

    def simulate(loss, _):
        x, v = x0, v0
        for force, new_x, new_v in states:
            force.fill(0)
            forces[len(tets)](x, tets, inverse, mu, force)
            integrate[len(x)](x, v, force, new_x, new_v)
            x, v = new_x, new_v
        measure[len(x)](x, target, loss)

    return closures(simulate, {"v0": v0, "mu": mu})


def attention(inputs):
    (q, k, v), target = load(inputs, float, "q", "k", "v", grad=True), kg.array(inputs["target"])
    heads, tokens, features = q.shape
    scores, weights, y = (
        kg.zeros((heads, tokens, tokens)),
        kg.zeros((heads, tokens, tokens)),
        kg.zeros(q.shape),
    )

    @kg.kernel
    def score(q, k, scores):
        h, i, j = kg.tid()
        total = 0.0
        for d in range(features):
            total += q[h, i, d] * k[h, j, d]
        scores[h, i, j] = total / features**0.5

    @kg.kernel
    def softmax(scores, weights):
        h, i = kg.tid()
        top = scores[h, i, 0]
        for j in range(tokens):
            top = max(top, scores[h, i, j])
        total = 0.0
        for j in range(tokens):
            total += kg.exp(scores[h, i, j] - top)
        for j in range(tokens):
            weights[h, i, j] = kg.exp(scores[h, i, j] - top) / total

    @kg.kernel
    def mix(weights, v, y):
        h, i, d = kg.tid()
        total = 0.0
        for j in range(tokens):
            total += weights[h, i, j] * v[h, j, d]
        y[h, i, d] = total

    def simulate(loss, _):
        score[scores.shape](q, k, scores)
        softmax[heads, tokens](scores, weights)
        mix[y.shape](weights, v, y)
        compare(y, target, loss)

    return closures(simulate, {"q": q, "k": k, "v": v})


def gru(inputs):
    w, u, b = load(inputs, float, "w", "u", "b", grad=True)
    x, target = load(inputs, float, "x", "target")
    states = [kg.zeros(target.shape) for _ in range(len(x) + 1)]

    @kg.kernel
    def cell(w, u, b, x, t: int, h, new):
        i, j = kg.tid()
        r, z, candidate, recurrent = b[0, j], b[1, j], b[2, j], 0.0
        for k in range(x.shape[2]):
            r += x[t, i, k] * w[0, j, k]
            z += x[t, i, k] * w[1, j, k]
            candidate += x[t, i, k] * w[2, j, k]
        for k in range(h.shape[1]):
            r += h[i, k] * u[0, j, k]
            z += h[i, k] * u[1, j, k]
            recurrent += h[i, k] * u[2, j, k]
        r, z = 1 / (1 + kg.exp(-r)), 1 / (1 + kg.exp(-z))
        new[i, j] = (1 - z) * kg.tanh(candidate + r * recurrent) + z * h[i, j]

    def simulate(loss, _):
        for t in range(len(x)):
            cell[target.shape](w, u, b, x, t, states[t], states[t + 1])
        compare(states[-1], target, loss)

    return closures(simulate, {"w": w, "u": u, "b": b})
