"""The evals in JAX, compiled with `jit`. Each gives its primal and its derivative, ready to be timed."""

import jax
import jax.numpy as jnp
import numpy as np
from det import MINOR_SIZE
from gmm import log_normalizer
from jax.nn import logsumexp

jax.config.update("jax_enable_x64", True)


def ready(functions, *args):
    # The data are arguments, since XLA would fold work on constants away.
    return [lambda f=f: jax.block_until_ready(f(*args)) for f in map(jax.jit, functions)]


def llsq(given):
    def misfit(x, t):
        return jnp.sum((jnp.sign(t) - jnp.polyval(x[::-1], t)) ** 2) / 2

    return ready([misfit, jax.grad(misfit)], jnp.array(given["x"]), jnp.linspace(-1, 1, given["n"]))


def ode(given):
    h = 2 / given["s"]

    def solve(x):
        def rate(y):
            return x * jnp.concatenate([jnp.ones(1), y[:-1]])

        def step(_, y):
            k1 = rate(y)
            k2 = rate(y + h / 2 * k1)
            k3 = rate(y + h / 2 * k2)
            return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + rate(y + h * k3))

        return jax.lax.fori_loop(0, given["s"], step, jnp.zeros_like(x))

    return ready([solve, jax.grad(lambda x: solve(x)[-1])], jnp.array(given["x"]))


def gmm(given):
    d, k, n, m, gamma = (given[name] for name in ("d", "k", "n", "m", "gamma"))
    columns, rows = np.triu_indices(d, 1)

    def posterior(p, x):
        factor = jax.vmap(jnp.diag)(jnp.exp(p["q"])).at[:, rows, columns].set(p["l"])
        z = (x - p["mu"][:, None]) @ factor.mT
        scores = (p["alpha"] + p["q"].sum(1))[:, None] - jnp.sum(z * z, 2) / 2
        prior = m * p["q"].sum() - gamma**2 / 2 * jnp.sum(factor**2)
        likelihood = logsumexp(scores, 0).sum() - n * logsumexp(p["alpha"])
        return likelihood + prior + log_normalizer(d, k, n, m, gamma)

    parameters = {name: jnp.array(np.array(given[name])) for name in ("alpha", "mu", "q", "l")}
    return ready([posterior, jax.grad(posterior)], parameters, jnp.array(np.array(given["x"])))


def lse(given):
    return ready([logsumexp, jax.grad(logsumexp)], jnp.array(np.array(given["x"])))


def det(given):
    def unrolled(rows):
        """A small determinant as one formula of its entries, which XLA fuses."""
        if len(rows) == 1:
            return rows[0][0]
        minors = ([row[:j] + row[j + 1 :] for row in rows[1:]] for j in range(len(rows)))
        return sum((-1) ** j * rows[0][j] * unrolled(minor) for j, minor in enumerate(minors))

    def expand(a):
        """The determinants of a batch, which is the last axis, from the larger batch of all their minors."""
        size = len(a)
        if size <= MINOR_SIZE:
            return unrolled([jnp.unstack(row) for row in jnp.unstack(a)])
        minors = [jnp.concatenate([a[1:, :j], a[1:, j + 1 :]], 1) for j in range(size)]
        cofactors = expand(jnp.concatenate(minors, 2)).reshape(size, -1)
        return sum((-1) ** j * a[0, j] * cofactors[j] for j in range(size))

    def determinant(entries):
        return expand(entries.reshape(given["ell"], given["ell"], 1))[0]

    return ready([determinant, jax.grad(determinant)], jnp.array(given["A"]))


def kmeans(given):
    def cost(centroids, points):
        # The search is a matrix product, and the gradient passes through the chosen centroids alone.
        nearest = jnp.argmin(jnp.sum(centroids**2, 1) - 2 * points @ centroids.T, 1)
        return jnp.sum((points - centroids[nearest]) ** 2)

    return ready([cost, jax.grad(cost)], *(jnp.array(np.array(given[k])) for k in ("centroids", "points")))


def lstm(given):
    def entropy(parameters, state, text):
        main, (in_weight, out_weight, out_bias) = parameters
        layers = main.reshape(-1, 2, 4, text.shape[1])

        def step(states, x):
            new = []
            for (weight, bias), (hidden, cell) in zip(layers, states, strict=True):
                gates = jnp.stack([x, hidden, x, hidden]) * weight + bias
                forget, admit, emit = jax.nn.sigmoid(gates[:3])
                cell = cell * forget + admit * jnp.tanh(gates[3])
                x = emit * jnp.tanh(cell)
                new.append((x, cell))
            return new, x

        _, outputs = jax.lax.scan(
            step, list(zip(state[::2], state[1::2], strict=True)), text[:-1] * in_weight
        )
        logits = outputs * out_weight + out_bias
        return jnp.mean(text[1:] * (jnp.log(2 + jnp.exp(logits).sum(1, keepdims=True)) - logits))

    names = "main_params", "extra_params", "state", "sequence"
    main, extra, state, text = (jnp.array(np.array(given[name])) for name in names)
    return ready([entropy, jax.grad(entropy)], (main, extra), state, text)


def ba(given):
    def image_error(c, point, weight, feature):
        turn, v = c[:3], point - c[3:6]
        turned = jnp.sum(turn**2) > 0
        angle = jnp.sqrt(jnp.where(turned, jnp.sum(turn**2), 1))
        axis, cos = turn / angle, jnp.cos(angle)
        local = cos * v + jnp.sin(angle) * jnp.cross(axis, v) + (1 - cos) * jnp.sum(axis * v) * axis
        local = jnp.where(turned, local, v + jnp.cross(turn, v))
        flat = local[:2] / local[2]
        r2 = jnp.sum(flat**2)
        return weight * (c[6] * (1 + c[9] * r2 + c[10] * r2**2) * flat + c[7:9] - feature)

    def weight_error(weight):
        return 1 - weight**2

    def errors(cameras, points, weights, features, pairs):
        seen = cameras[pairs[:, 0]], points[pairs[:, 1]], weights, features
        return jax.vmap(image_error)(*seen), weight_error(weights)

    def slopes(cameras, points, weights, features, pairs):
        seen = cameras[pairs[:, 0]], points[pairs[:, 1]], weights, features
        blocks = jnp.dstack(jax.vmap(jax.jacrev(image_error, (0, 1, 2)))(*seen))
        return jnp.concatenate([blocks.ravel(), jax.vmap(jax.grad(weight_error))(weights)])

    n, m, p = given["n"], given["m"], given["p"]
    shapes = {"cam": (n, 11), "x": (m, 3), "w": p, "feat": (p, 2)}
    scene = [jnp.array(np.full(shape, given[name])) for name, shape in shapes.items()]
    return ready([errors, slopes], *scene, jnp.array(np.arange(p)[:, None] % [n, m]))
