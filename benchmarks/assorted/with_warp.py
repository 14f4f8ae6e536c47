"""Assorted workloads in NVIDIA Warp. `volume` is left out, since Warp cannot reverse its loop."""

from with_warp import OPTIONS, array, closures, launch, wp, zeros

wp.set_module_options(OPTIONS)


def bilinear(dtype, n):
    @wp.func
    def sample(field: wp.array2d[dtype], p: wp.vec2):
        i, j = int(wp.floor(p[0])), int(wp.floor(p[1]))
        s, t = p[0] - float(i), p[1] - float(j)
        i0, i1, j0, j1 = (i + n) % n, (i + n + 1) % n, (j + n) % n, (j + n + 1) % n
        top = (1.0 - t) * field[i0, j0] + t * field[i0, j1]
        bottom = (1.0 - t) * field[i1, j0] + t * field[i1, j1]
        return (1.0 - s) * top + s * bottom

    return sample


def shading(inputs):
    wrt = {name: array(inputs[name], wp.vec3, grad=True) for name in ("albedo", "bumps", "lights", "powers")}
    buffers = [array(inputs[name], wp.vec3) for name in ("position", "normal", "target")]
    uv, sample = array(inputs["uv"], wp.vec2), bilinear(wp.vec3, len(inputs["albedo"]))
    count, scale = len(inputs["lights"]), 1 / len(uv) ** 2

    @wp.kernel
    def shade(
        albedo: wp.array2d[wp.vec3],
        bumps: wp.array2d[wp.vec3],
        lights: wp.array[wp.vec3],
        powers: wp.array[wp.vec3],
        uv: wp.array2d[wp.vec2],
        position: wp.array2d[wp.vec3],
        normal: wp.array2d[wp.vec3],
        target: wp.array2d[wp.vec3],
        loss: wp.array[wp.float64],
    ):
        i, j = wp.tid()
        a = sample(albedo, uv[i, j])
        n = wp.normalize(normal[i, j] + sample(bumps, uv[i, j]))
        colour = wp.vec3()
        for light in range(count):
            d = lights[light] - position[i, j]
            towards = wp.normalize(d)
            s = wp.max(wp.dot(n, wp.normalize(towards + wp.vec3(0.0, 0.0, 1.0))), 0.0)
            s4 = s * s * s * s
            reflected = a * wp.max(wp.dot(n, towards), 0.0) + wp.vec3(s4 * s4)
            colour += wp.cw_mul(powers[light], reflected) / wp.length_sq(d)
        wp.atomic_add(loss, 0, wp.float64(wp.length_sq(colour - target[i, j]) * scale))

    return closures(lambda loss, _: launch(shade, uv.shape, *wrt.values(), uv, *buffers, loss), wrt)


def smoke(inputs):
    velocity = array(inputs["velocity"], wp.vec2, grad=True)
    density, target = array(inputs["density"]), array(inputs["target"])
    n, shape = len(density), density.shape
    Scalars, Vectors = wp.array2d[float], wp.array2d[wp.vec2]
    scalar_at, vector_at = bilinear(float, n), bilinear(wp.vec2, n)

    @wp.kernel
    def advect(v: Vectors, rho: Scalars, new_v: Vectors, new_rho: Scalars):
        i, j = wp.tid()
        origin = wp.vec2(float(i), float(j)) - v[i, j]
        new_v[i, j] = vector_at(v, origin)
        new_rho[i, j] = scalar_at(rho, origin)

    @wp.kernel
    def divergence(v: Vectors, div: Scalars):
        i, j = wp.tid()
        down = v[(i + 1) % n, j][0] - v[(i + n - 1) % n, j][0]
        div[i, j] = (down + v[i, (j + 1) % n][1] - v[i, (j + n - 1) % n][1]) * 0.5

    @wp.kernel
    def relax(p: Scalars, div: Scalars, out: Scalars):
        i, j = wp.tid()
        around = p[(i + 1) % n, j] + p[(i + n - 1) % n, j] + p[i, (j + 1) % n] + p[i, (j + n - 1) % n]
        out[i, j] = (around - div[i, j]) * 0.25

    @wp.kernel
    def project(p: Scalars, v: Vectors, out: Vectors):
        i, j = wp.tid()
        down = p[(i + 1) % n, j] - p[(i + n - 1) % n, j]
        out[i, j] = v[i, j] - 0.5 * wp.vec2(down, p[i, (j + 1) % n] - p[i, (j + n - 1) % n])

    @wp.kernel
    def measure(rho: Scalars, target: Scalars, loss: wp.array[wp.float64]):
        i, j = wp.tid()
        error = rho[i, j] - target[i, j]
        wp.atomic_add(loss, 0, wp.float64(error * error * wp.static(1 / n**2)))

    still = zeros(shape, grad=False)
    states = [
        (zeros(shape, wp.vec2), zeros(shape, wp.vec2), *(zeros(shape) for _ in range(inputs["sweeps"] + 2)))
        for _ in range(inputs["steps"])
    ]

    def simulate(loss, _):
        v, rho = velocity, density
        for advected, new_v, new_rho, div, *pressures in states:
            launch(advect, shape, v, rho, advected, new_rho)
            launch(divergence, shape, advected, div)
            for p, new in zip([still, *pressures], pressures, strict=False):
                launch(relax, shape, p, div, new)
            launch(project, shape, pressures[-1], advected, new_v)
            v, rho = new_v, new_rho
        launch(measure, shape, rho, target, loss)

    return closures(simulate, {"velocity": velocity})


def fem(inputs):
    v0, mu = array(inputs["v0"], wp.vec3, grad=True), array(inputs["mu"], grad=True)
    x0, target = array(inputs["x0"], wp.vec3), array(inputs["target"], wp.vec3)
    tets, inverse = array(inputs["tets"], int), array(inputs["inverse"], wp.mat33)
    lam, dt, n, Vectors = inputs["lam"], inputs["dt"], len(x0), wp.array[wp.vec3]
    states = [[zeros(n, wp.vec3) for _ in range(3)] for _ in range(inputs["steps"])]

    @wp.kernel
    def forces(
        x: Vectors, tets: wp.array2d[int], inverse: wp.array[wp.mat33], mu: wp.array[float], f: Vectors
    ):
        t = wp.tid()
        a, b, c, d = tets[t, 0], tets[t, 1], tets[t, 2], tets[t, 3]
        F = wp.matrix_from_cols(x[b] - x[a], x[c] - x[a], x[d] - x[a]) @ inverse[t]
        eye = wp.identity(3, dtype=float)
        E = (wp.transpose(F) @ F - eye) * 0.5
        H = wp.transpose(F @ (2.0 * mu[t] * E + lam * wp.trace(E) * eye) @ wp.transpose(inverse[t])) / -6.0
        wp.atomic_sub(f, a, H[0] + H[1] + H[2])
        wp.atomic_add(f, b, H[0])
        wp.atomic_add(f, c, H[1])
        wp.atomic_add(f, d, H[2])

    @wp.kernel
    def integrate(x: Vectors, v: Vectors, force: Vectors, new_x: Vectors, new_v: Vectors):
        i = wp.tid()
        velocity = v[i] + dt * force[i]
        new_v[i] = velocity
        new_x[i] = x[i] + dt * velocity

    @wp.kernel
    def measure(x: Vectors, target: Vectors, loss: wp.array[wp.float64]):
        i = wp.tid()
        wp.atomic_add(loss, 0, wp.float64(wp.length_sq(x[i] - target[i]) * wp.static(1 / n)))

    def simulate(loss, tape):
        x, v = x0, v0
        for force, new_x, new_v in states:
            force.zero_()
            if tape:
                force.grad.zero_()
            launch(forces, len(tets), x, tets, inverse, mu, force)
            launch(integrate, n, x, v, force, new_x, new_v)
            x, v = new_x, new_v
        launch(measure, n, x, target, loss)

    return closures(simulate, {"v0": v0, "mu": mu})
