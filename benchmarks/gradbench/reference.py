"""The evals in plain NumPy, each taking a message's input, and inputs to try them on.

They share no code with the kernels. All but the descents take complex parameters, for `slope`.
"""

import math

import numpy as np


def slope(function, given, direction):
    """The derivative along a dict of tangents, by a finite difference whose step is imaginary.

    Nothing is subtracted, so the step can be tiny and the result is as accurate as the function.
    """
    moved = {name: np.asarray(given[name]) + 1e-30j * tangent for name, tangent in direction.items()}
    return np.imag(function(given | moved)) / 1e-30


def derivative(function, given, name):
    """By each scalar of one input, whose axes come first."""
    shape = np.shape(given[name])
    found = np.array([slope(function, given, {name: e.reshape(shape)}) for e in np.eye(math.prod(shape))])
    return found.reshape(shape + found.shape[1:])


def llsq(given):
    t = -1 + 2 * np.arange(given["n"]) / (given["n"] - 1)
    return np.sum((np.sign(t) - np.polynomial.polynomial.polyval(t, given["x"])) ** 2) / 2


def ode(given):
    x, h = np.asarray(given["x"]), 2 / given["s"]

    def rate(y):
        return x * np.concatenate([[1], y[:-1]])

    y = np.zeros(len(x))
    for _ in range(given["s"]):
        k1 = rate(y)
        k2 = rate(y + h / 2 * k1)
        k3 = rate(y + h / 2 * k2)
        k4 = rate(y + h * k3)
        y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return y


def gmm(given):
    """From the densities themselves, in terms of each precision matrix."""
    d, x, alpha = given["d"], np.asarray(given["x"]), np.asarray(given["alpha"])
    freedom, scale = d + given["m"] + 1, given["gamma"] ** -2
    wishart = freedom * d / 2 * math.log(2 * scale) + d * (d - 1) / 4 * math.log(math.pi)
    wishart += sum(math.lgamma(freedom / 2 + (1 - j) / 2) for j in range(1, d + 1))
    densities, prior = [], 0
    for mu, q, below in zip(given["mu"], given["q"], given["l"], strict=True):
        upper = np.diag(np.exp(q)).astype(np.result_type(np.asarray(q), np.asarray(below)))
        upper[np.triu_indices(d, 1)] = below
        precision, log_det, offset = upper @ upper.T, 2 * np.sum(q), x - mu
        densities.append((log_det - d * math.log(2 * math.pi) - np.sum(offset @ precision * offset, 1)) / 2)
        prior += (freedom - d - 1) / 2 * log_det - np.trace(precision) / scale / 2 - wishart
    joint = np.transpose(densities) + alpha - np.log(np.sum(np.exp(alpha)))
    top = joint.real.max(1, keepdims=True)
    return np.sum(top) + np.sum(np.log(np.sum(np.exp(joint - top), 1))) + prior


def rotation(turn):
    """The matrix of a rotation vector, by the exponential's series, which has no special case at zero."""
    skew, matrix = np.cross(np.eye(3), turn), np.eye(3)
    for order in range(40, 0, -1):
        matrix = np.eye(3) + skew @ matrix / order
    return matrix


def ba(given):
    """The three errors that all sightings share: two in the image, and one of the weight."""
    turn, centre, focal, principal, (k1, k2) = np.split(np.asarray(given["cam"]), [3, 6, 7, 9])
    local = rotation(turn) @ (given["x"] - centre)
    flat = local[:2] / local[2]
    r2 = flat @ flat
    pixel = flat * (1 + k1 * r2 + k2 * r2**2) * focal + principal
    return np.append(given["w"] * (pixel - given["feat"]), 1 - given["w"] ** 2)


def ba_nonzeros(given):
    """Those of the whole Jacobian, row by row."""
    block = np.vstack([derivative(ba, given, name) for name in ("cam", "x", "w")]).T
    return np.concatenate([np.tile(block[:2].ravel(), given["p"]), np.full(given["p"], block[2, -1])])


def lse(given):
    x = np.asarray(given["x"])
    return x.real.max() + np.log(np.sum(np.exp(x - x.real.max())))


def det(given):
    return np.linalg.det(np.reshape(given["A"], (given["ell"], -1)))


def assign(given):
    """The index of each point's nearest centroid, and the offset from that."""
    offsets = np.asarray(given["points"])[:, None] - given["centroids"]
    nearest = np.sum(offsets.real**2, 2).argmin(1)
    return nearest, offsets[np.arange(len(offsets)), nearest]


def kmeans(given):
    return np.sum(assign(given)[1] ** 2)


def kmeans_direction(given):
    """Newton's step takes each centroid to the mean of its points."""
    nearest, offsets = assign(given)
    return np.array([-offsets[nearest == j].mean(0) for j in range(len(given["centroids"]))])


def lstm(given):
    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    main, text = np.asarray(given["main_params"]), np.asarray(given["sequence"])
    in_weight, out_weight, out_bias = np.asarray(given["extra_params"])
    hidden, cell, logits = list(given["state"][::2]), list(given["state"][1::2]), []
    for x in text[:-1] * in_weight:
        for layer, (weight, bias) in enumerate(zip(main[::2], main[1::2], strict=True)):
            gates = np.split(np.concatenate([x, hidden[layer]] * 2) * weight + bias, 4)
            cell[layer] = cell[layer] * sigmoid(gates[0]) + sigmoid(gates[1]) * np.tanh(gates[3])
            x = hidden[layer] = sigmoid(gates[2]) * np.tanh(cell[layer])
        logits.append(x * out_weight + out_bias)
    odds = np.exp(logits)
    return -np.mean(text[1:] * np.log(odds / (2 + odds.sum(1, keepdims=True))))


def ht(given):
    theta, data, model = np.asarray(given["theta"]), given["data"], given["data"]["model"]
    angles = np.zeros((len(model["parents"]), 2), theta.dtype)  # about x and about z
    for finger, (bend, spread, middle, tip) in enumerate(theta[6:].reshape(5, 4)):
        angles[2 + 4 * finger : 5 + 4 * finger] = [bend, spread], [middle, 0], [tip, 0]
    absolutes = []
    for parent, relative, (x, z) in zip(model["parents"], model["base_relatives"], angles, strict=True):
        joint = np.eye(4, dtype=theta.dtype)
        joint[:3, :3] = rotation([0, 0, z]) @ rotation([x, 0, 0])
        absolutes.append((np.eye(4) if parent < 0 else absolutes[parent]) @ relative @ joint)
    moves = np.array(absolutes) @ model["inverse_base_absolutes"]
    vertices = np.einsum("vb,bij,vj->vi", model["weights"], moves[:, :3], model["base_positions"])
    if model["is_mirrored"]:
        vertices[:, 0] *= -1
    if np.linalg.norm(theta[:3]) >= 1e-4:
        vertices = vertices @ rotation(theta[:3]).T
    vertices += theta[3:6]
    if not len(given["us"]):
        return np.ravel(data["points"] - vertices[data["correspondences"]])
    corners = vertices[np.asarray(model["triangles"])[data["correspondences"]]]
    shares = np.column_stack([given["us"], 1 - np.sum(given["us"], 1)])
    return np.ravel(data["points"] - np.einsum("pc,pci->pi", shares, corners))


def ht_jacobian(given):
    """The first two columns, if there are `us`, are by each point's own."""
    count = len(given["us"])
    by_us = [slope(ht, given, {"us": np.tile(axis, (count, 1))}) for axis in np.eye(2) if count]
    return np.transpose([*by_us, *derivative(ht, given, "theta")])


def descend(function, gradient, x):
    """The gradient descent of `particle` and `saddle`."""
    rate, streak = 1e-5, 0
    while min(1, rate) * np.linalg.norm(uphill := gradient(x)) > 1e-5:
        if function(x - rate * uphill) < function(x):
            x, streak = x - rate * uphill, streak + 1
            rate *= 1 if streak % 10 else 2
        else:
            rate, streak = rate / 2, 0
    return x


def particle_miss(given):
    """What `particle` minimizes, from Coulomb's force."""
    charges = np.array([[10, 10 - given["w"]], [10, 0]])
    position, velocity = np.array([0, 8]), np.array([0.75, 0])
    while (position + 0.1 * velocity)[1].real > 0:
        offsets = position - charges
        force = np.sum(offsets**2, 1) ** -1.5 @ offsets
        position, velocity = position + 0.1 * velocity, velocity + 0.1 * force
    return (position[0] - position[1] * velocity[0] / velocity[1]) ** 2


def particle(given):
    def miss(w):
        return particle_miss({"w": w})

    return descend(miss, lambda w: slope(particle_miss, {"w": w}, {"w": 1}), given["w"])


def saddle(given):
    """The function is a sum of one term in x and one in y, so both descend the same bowl."""
    return np.tile(descend(lambda x: x @ x, lambda x: 2 * x, np.array(given["start"])), 2)


def llsq_input(rng, n, m):
    return {"x": rng.uniform(size=m).tolist(), "n": n}


def ode_input(rng, n, s):
    # With x[i] near (i + 1) / 2, every y[i] ends near 1.
    return {"x": (np.arange(1, n + 1) * rng.uniform(0.45, 0.55, n)).tolist(), "s": s}


def gmm_input(rng, d, k, n, m=0, gamma=1.0):
    shapes = {"x": (n, d), "alpha": k, "mu": (k, d), "q": (k, d), "l": (k, d * (d - 1) // 2)}
    arrays = {name: rng.normal(size=shape).tolist() for name, shape in shapes.items()}
    return {"d": d, "k": k, "n": n, "m": m, "gamma": gamma} | arrays


def ba_input(rng, n, m, p):
    camera = [*rng.uniform(-0.5, 0.5, 6).tolist(), 400.0, 3.0, -2.0, 0.1, 0.02]
    return {"n": n, "m": m, "p": p, "cam": camera, "x": [1.0, -2.0, 7.0], "w": 0.4, "feat": [50.0, -80.0]}


def lse_input(rng, n):
    return {"x": rng.uniform(size=n).tolist()}


def det_input(rng, ell):
    return {"A": rng.uniform(size=ell * ell).tolist(), "ell": ell}


def kmeans_input(rng, k, n, d):
    points = rng.uniform(size=(n, d)).tolist()
    return {"points": points, "centroids": points[-k:]}  # so no cluster is empty


def lstm_input(rng, layers, length, bits):
    shapes = {"main_params": (2 * layers, 4 * bits), "extra_params": (3, bits), "state": (2 * layers, bits)}
    arrays = {name: rng.normal(size=shape).tolist() for name, shape in shapes.items()}
    return arrays | {"sequence": rng.choice(2, size=(length, bits)).astype(float).tolist()}


def ht_input(rng, vertices, points, with_us, mirrored=False):
    """A hand of 22 bones: a wrist's two, and then four for each finger."""
    transforms = np.eye(4) + 0.2 * rng.normal(size=(2, 22, 4, 4)) * [[1], [1], [1], [0]]
    model = {
        "parents": [-1, 0, *(1 if bone % 4 == 2 else bone - 1 for bone in range(2, 22))],
        "base_relatives": transforms[0].tolist(),
        "inverse_base_absolutes": transforms[1].tolist(),
        "base_positions": np.column_stack([rng.normal(size=(vertices, 3)), np.ones(vertices)]).tolist(),
        "weights": rng.dirichlet(np.ones(22), vertices).tolist(),
        "triangles": rng.choice(vertices, size=(2 * vertices, 3)).tolist(),
        "is_mirrored": mirrored,
    }
    data = {
        "model": model,
        "correspondences": rng.choice(2 * vertices if with_us else vertices, size=points).tolist(),
        "points": rng.normal(size=(points, 3)).tolist(),
    }
    us = rng.uniform(0, 0.5, (points, 2)).tolist() if with_us else []
    return {"theta": rng.uniform(-1, 1, 26).tolist(), "us": us, "data": data}
