"""Every built-in's value and derivatives over the whole range of f32 and f64, against mpmath.

It sweeps the rows of test_derivative_table.py, which has the special points, and reuses its compiled kernels.
"""

import math
import os
from typing import NamedTuple

import mpmath as mp
import numpy as np
import pytest
from conftest import heavy
from test_derivative_table import (
    TABLES,
    by_launches,
    conjugate,
    flat,
    givens,
    hamilton,
    in_one_kernel,
    layout,
    rotated,
    shapes_of,
)

import kerngrad as kg

POINTS = int(os.environ.get("KERNGRAD_TEST_POINTS", "20"))
"""For each function. Ask for thousands after a change to a rule or a built-in."""


# Domains. Each draws one argument, given a generator, its shape, and the `np.finfo` of its type.


def sizes(low=1.0, high=1.0):
    """Magnitudes from the least subnormal to the greatest float, or over these parts of that range."""

    def draw(rng, shape, form):
        span = (form.minexp - form.nmant) * low, form.maxexp * high
        exponent = rng.uniform(*(span if rng.rand() < 0.6 else (-6, min(math.log2(form.maxexp), span[1]))))
        return rng.uniform(0.3, 1, shape) * rng.choice([-1, 1], shape) * 2.0**exponent

    return draw


anywhere, normal, cubed = sizes(), sizes(0.82), sizes(0.3, 0.3)


def positive(rng, shape, form):
    return abs(anywhere(rng, shape, form))


def positive_normal(rng, shape, form):
    return abs(normal(rng, shape, form))


def within(low, high):
    return lambda rng, shape, form: rng.uniform(low, high, shape)


def near(point, side):
    """From a few ulps off `point` to 1 away from it."""
    return lambda rng, shape, form: point + side * 2.0 ** rng.uniform(1 - form.nmant, 0)


def either(*domains):
    return lambda rng, shape, form: domains[rng.randint(len(domains))](rng, shape, form)


def exponents(rng, shape, form):
    """As far as `exp` has a normal result, and a little beyond."""
    return rng.uniform(-0.72, 0.72) * form.maxexp


def regular(scale):
    """Matrices that are far from singular, and whose singular values and eigenvalues lie apart."""

    def draw(rng, shape, form):
        spread = np.diag(np.arange(shape[0]) + 1.0) + rng.uniform(-0.2, 0.2, shape)
        return spread / (shape[0] + 1) * abs(scale(rng, (), form))

    return draw


def rotation(rng, shape, form):
    """Many of these are tiny."""
    q = rng.randn(4)
    q[:3] *= abs(sizes(1, 0)(rng, (), form)) if rng.rand() < 0.5 else 1
    return q / np.linalg.norm(q)


tails = either(anywhere, exponents)
inside_one = either(sizes(1, 0), near(1, -1), near(-1, 1))
moderate = within(-9, 9)
fractional = either(sizes(1, 0), moderate)


# References, on numbers of mpmath and on arrays of them


def norm(v):
    return mp.sqrt(v @ v)


def determinant(m):
    minors = (np.delete(m[1:], c, axis=1) for c in range(len(m)))
    return sum((-1) ** c * m[0, c] * determinant(minor) for c, minor in enumerate(minors)) if len(m) else 1


def inverse(m):
    def cofactor(r, c):
        return (-1) ** (r + c) * determinant(np.delete(np.delete(m, r, 0), c, 1))

    return np.array([[cofactor(c, r) for c in range(len(m))] for r in range(len(m))]) / determinant(m)


def cross(a, b):
    return np.roll(a, -1) * np.roll(b, 1) - np.roll(a, 1) * np.roll(b, -1)


def projection(m):
    """On the eigenvector of the larger eigenvalue of a symmetric 2 by 2 matrix, and the two eigenvalues."""
    mean, radius = m.trace() / 2, mp.hypot((m[0, 0] - m[1, 1]) / 2, m[0, 1])
    return (m - np.eye(2) * (mean - radius)) / (2 * radius), mean - radius, mean + radius


def eigenvector(m):
    larger, *values = projection((m + m.T) / 2)
    return values, np.eye(2) - larger


def singular_pair(m):
    larger, _, square = projection(m.T @ m)
    return [mp.sqrt(square), determinant(m) / mp.sqrt(square)], m @ larger / mp.sqrt(square)


def polar(m):
    c, s = m.trace(), m[1, 0] - m[0, 1]
    turn = np.array([[c, -s], [s, c]]) / mp.hypot(c, s)
    return turn, turn.T @ m


def cholesky(m):
    first = mp.sqrt(m[0, 0])
    return np.array([[first, 0], [m[1, 0] / first, mp.sqrt(m[1, 1] - m[1, 0] ** 2 / m[0, 0])]])


def slerp(a, b, t):
    b = b * mp.sign(a @ b)
    angle = 2 * mp.atan2(norm(a - b), norm(a + b))
    return (a * ((1 - t) * mp.sinc((1 - t) * angle)) + b * (t * mp.sinc(t * angle))) / mp.sinc(angle)


def to_rotvec(q):
    q = q * (mp.sign(q[3]) / norm(q))
    return q[:3] * (2 / mp.sinc(mp.atan2(norm(q[:3]), q[3])))


def round_trip(q):
    return q * (mp.sign(q[3]) / norm(q))


def trunc(x):
    return mp.sign(x) * mp.floor(abs(x))


def smoothstep(low, high, x):
    t = min(max((x - low) / (high - low), 0), 1)
    return t * t * (3 - 2 * t)


def clipped(function):
    """Past a million, mpmath would take for ever over what has long left the range of floats."""
    return lambda x: function(min(max(x, -(10**6)), 10**6))


exp = clipped(mp.exp)


def power(x, y):
    return exp(y * mp.log(x))


class Sweep(NamedTuple):
    reference: object
    domains: tuple
    jointly: bool
    """Whether its numbers are judged together, as the components of a vector are."""


def sweep(reference, *domains, jointly=False):
    """The last domain also serves any further arguments."""
    return Sweep(reference, domains or (anywhere,), jointly)


SWEEPS = {
    "kg.sin": sweep(mp.sin),
    "kg.cos": sweep(mp.cos),
    "kg.tan": sweep(mp.tan),
    "kg.asin": sweep(mp.asin, inside_one),
    "kg.acos": sweep(mp.acos, inside_one),
    "kg.atan": sweep(mp.atan),
    "kg.atan2": sweep(mp.atan2),
    "kg.sinh": sweep(clipped(mp.sinh), tails),
    "kg.cosh": sweep(clipped(mp.cosh), tails),
    "kg.tanh": sweep(clipped(mp.tanh), tails),
    "kg.exp": sweep(exp, tails),
    "kg.exp2": sweep(lambda x: exp(x * mp.ln2), tails),
    "kg.expm1": sweep(lambda x: exp(x) - 1, tails),
    "kg.log": sweep(mp.log, either(positive, near(1, -1))),
    "kg.log2": sweep(lambda x: mp.log(x, 2), positive),
    "kg.log10": sweep(mp.log10, positive),
    "kg.log1p": sweep(mp.log1p, either(positive, near(-1, 1))),
    "kg.sqrt": sweep(mp.sqrt, positive),
    "kg.cbrt": sweep(lambda x: mp.sign(x) * mp.cbrt(abs(x))),
    "kg.erf": sweep(clipped(mp.erf), either(anywhere, within(-28, 28))),
    "kg.pow": sweep(power, positive_normal, either(within(-2, 2), anywhere)),
    "+": sweep(lambda x, y: x + y),
    "-": sweep(lambda x, y: x + y),
    "*": sweep(lambda x, y: x * y),
    "/": sweep(lambda x, y: x / y),
    "//": sweep(lambda x, y: mp.floor(x / y), moderate),
    "%": sweep(lambda x, y: x % y, moderate),
    "**": sweep(power, positive, moderate),
    "x ** n": sweep(lambda x: (1, x, x * x, x**3)),
    "x ** -2": sweep(lambda x: x**-2, sizes(0.5, 0.5)),
    "x ** -12": sweep(lambda x: x**-12, sizes(1 / 12, 1 / 12)),
    "x ** 0.5": sweep(mp.sqrt, positive),
    "2 ** x": sweep(lambda x: exp(x * mp.ln2), tails),
    "divmod": sweep(lambda x, y: (mp.floor(x / y), x % y), moderate),
    "kg.abs": sweep(abs),
    "kg.copysign": sweep(lambda x, y: abs(x) * mp.sign(y)),
    "kg.min": sweep(min),
    "kg.max": sweep(max),
    "max of a vector": sweep(max, normal),
    "kg.clamp": sweep(lambda x, low, high: min(max(x, low), high)),
    "kg.where": sweep(lambda x: mp.sqrt(x) if x > 0 else x * x),
    "kg.lerp": sweep(lambda a, b, t: a + (b - a) * t, anywhere, anywhere, within(0, 1)),
    "kg.smoothstep": sweep(smoothstep, jointly=True),
    "kg.floor": sweep(mp.floor, fractional),
    "kg.ceil": sweep(mp.ceil, fractional),
    "kg.trunc": sweep(trunc, fractional),
    "kg.round": sweep(mp.nint, fractional),
    "kg.sign": sweep(mp.sign),
    "kg.frac": sweep(lambda x: x - trunc(x), fractional),
    "math.modf": sweep(lambda x: (x - trunc(x), trunc(x)), fractional),
    "math.fmod": sweep(lambda x, y: x - y * trunc(x / y), moderate),
    "math.remainder": sweep(lambda x, y: x - y * mp.nint(x / y), moderate),
    "math.ldexp": sweep(lambda x: 8 * x),
    "math.frexp": sweep(lambda x: mp.frexp(x)[0]),
    "math.nextafter": sweep(lambda x, y: x),
    "kg.sigmoid": sweep(lambda x: 1 / (1 + exp(-x)), tails),
    "kg.softplus": sweep(lambda x: max(x, 0) + mp.log1p(exp(-abs(x))), tails),
    "kg.logaddexp": sweep(lambda a, b: max(a, b) + mp.log1p(exp(-abs(a - b))), tails),
    "math.degrees": sweep(mp.degrees),
    "math.radians": sweep(mp.radians),
    "math.log": sweep(mp.log, positive, positive_normal),
    "math.asinh": sweep(mp.asinh),
    "math.acosh": sweep(mp.acosh, either(near(1, 1), lambda *args: 2 + positive(*args))),
    "math.atanh": sweep(mp.atanh, inside_one),
    "math.erfc": sweep(clipped(mp.erfc), either(anywhere, within(-6, 28))),
    "math.lgamma": sweep(lambda x: mp.loggamma(x).real, either(sizes(0.1, 0.05), moderate)),
    "math.gamma": sweep(mp.gamma, either(within(-40, 172), moderate)),
    "math.hypot": sweep(mp.hypot, jointly=True),
    "math.dist": sweep(lambda p, q: norm(p - q)),
    "math.prod": sweep(math.prod, cubed),
    "kg.sum": sweep(sum, sizes(1, 0.98)),
    "kg.mean": sweep(lambda v: sum(v) / 3, sizes(1, 0.98)),
    "kg.rsqrt": sweep(lambda x: 1 / mp.sqrt(x), positive),
    "@": sweep(np.matmul),
    "kg.cw_mul": sweep(np.multiply),
    "kg.cw_div": sweep(np.divide),
    "kg.dot": sweep(np.matmul),
    "kg.ddot": sweep(lambda a, b: (a * b).sum()),
    "kg.cross": sweep(cross),
    "kg.outer": sweep(np.outer),
    "kg.length_sq": sweep(lambda v: v @ v),
    "kg.length": sweep(norm),
    "kg.normalize": sweep(lambda v: v / norm(v)),
    "kg.angle": sweep(lambda a, b: mp.atan2(norm(cross(a, b)), a @ b)),
    "kg.transpose": sweep(np.transpose),
    "kg.trace": sweep(np.trace),
    "kg.diag": sweep(np.diag),
    "diag of a matrix": sweep(np.diag),
    "kg.skew": sweep(lambda v: [cross(axis, v) for axis in np.eye(3)]),
    "kg.determinant": sweep(determinant, regular(sizes(0.4, 0.4))),
    "kg.inverse": sweep(inverse, regular(normal)),
    "kg.solve": sweep(lambda m, b: inverse(m) @ b, regular(normal), normal),
    "kg.svd": sweep(singular_pair, regular(cubed)),
    "kg.eigh": sweep(eigenvector, regular(cubed)),
    "kg.polar": sweep(polar, regular(cubed)),
    "kg.qr": sweep(givens, regular(normal)),
    "kg.cholesky": sweep(cholesky, regular(normal)),
    "product of quaternions": sweep(hamilton),
    "kg.quat_inverse": sweep(conjugate),
    "kg.quat_from_axis_angle": sweep(
        lambda u, t: (u * mp.sin(t / 2), mp.cos(t / 2)), within(-1, 1), anywhere
    ),
    "kg.quat_from_rotvec": sweep(
        lambda w: (w * (mp.sinc(norm(w) / 2) / 2), mp.cos(norm(w) / 2)), sizes(1, 0.004)
    ),
    "kg.quat_to_rotvec": sweep(to_rotvec, rotation),
    "kg.quat_rotate": sweep(rotated, rotation, anywhere),
    "kg.quat_rotate_inv": sweep(lambda q, v: rotated(conjugate(q), v), rotation, anywhere),
    "kg.quat_to_matrix": sweep(lambda q: np.transpose([rotated(q, axis) for axis in np.eye(3)]), rotation),
    "kg.quat_from_matrix": sweep(
        round_trip, lambda *args: rotation(*args) * [0.2, 0.2, 0.2, 0] + [0, 0, 0, 1]
    ),
    "kg.quat_slerp": sweep(slerp, rotation, rotation, within(0, 1)),
}

NOT_SWEPT = {
    "float": "its row rounds to f32 on purpose",
    "kg.bit_cast": "its row rounds to f32 on purpose",
    "kg.detach": "its derivative is not that of its value",
    "round": "its result jumps at decimal fractions, which floats do not hold",
    "math.ulp": "its value depends on the type",
}


@pytest.mark.cpu_only
def test_every_row_is_swept_or_has_a_reason():
    """That every built-in has a row is checked with the table."""
    labels = [row.label for table in TABLES.values() for row in table]
    assert sorted(labels) == sorted([*SWEEPS, *NOT_SWEPT])


def exact(row, point, seed, direction, form):
    """By differences in thousands of bits: the values, and what each of the three modes should give."""
    shapes = shapes_of(row)
    ends = np.cumsum([math.prod(shape) for shape in shapes])

    def f(x):
        args = [part.reshape(shape)[()] for part, shape in zip(np.split(x, ends[:-1]), shapes, strict=True)]
        return np.tile(flat(SWEEPS[row.label].reference(*args)), row.copies)

    scales = [math.frexp(x)[1] for x in point]
    shrink = 3 * form.nmant - min(*scales, 0)
    with mp.workprec(2 * shrink + max(*scales, 0) + form.maxexp - form.minexp + 60):
        x, step = np.array([*map(mp.mpf, point)]), mp.ldexp(1, -shrink)
        shifts = np.eye(len(x)) * step
        here, ahead = f(x), f(x + shifts[direction])
        slopes = np.array([f(x + shift)[seed] - here[seed] for shift in shifts]) / step
        further = np.array([f(x + shifts[direction] + shift)[seed] - ahead[seed] for shift in shifts]) / step
        found = here, slopes, (ahead - here) / step, (further - slopes) / step
        return [np.array([*map(float, values)]) for values in found]


def errors(row, point, found, expected, form):
    """The modes that are off, of those whose results fit the type."""
    tolerance = 1e-5 if form.bits == 32 else 1e-12
    value, reverse, forward, second = (abs(values).max() for values in expected)
    slope, size = max(reverse, forward), abs(point).max()
    cancelled = abs(expected[1] * point).max()
    # A component is judged by the largest. Where a second derivative changes sign, the first gives the scale.
    if any(shapes_of(row)) or SWEEPS[row.label].jointly:
        scales = [max(value, cancelled), slope, slope, 10 * max(second, slope / size)]
    else:
        scales = [*map(abs, expected[:3]), 10 * max(second, slope / max(size, 1))]
    largest = np.maximum.accumulate([value, slope, slope, second])
    # Between arguments of far different sizes, a second derivative is a product of factors that may not fit.
    if len(shapes_of(row)) > 1 and abs(np.log2(abs(point))).max() > form.maxexp / 3:
        largest[3] = math.inf
    modes = ["value", "reverse", "forward", "second"]
    for mode, actual, answer, scale, needed in zip(modes, found, expected, scales, largest, strict=True):
        is_close = abs(actual - answer) <= tolerance * scale + float(form.tiny)
        if needed < float(form.max) / 4 and not is_close.all():
            yield f"{row.label}, {mode}, at {point.tolist()}: {actual}, not {answer}"


@pytest.mark.parametrize("dtype, way", [(kg.f64, by_launches), (kg.f32, in_one_kernel)], ids=["f64", "f32"])
@pytest.mark.parametrize("name", [name if name == "functions" else heavy(name) for name in TABLES])
def test_accuracy(name, dtype, way, rng, monkeypatch):
    monkeypatch.setenv("KERNGRAD_LANES", "1")
    form, (counts, starts, calls) = np.finfo(dtype.numpy), layout(name)
    seeds, x, directions = (np.zeros((lines, POINTS)) for lines in counts.sum(axis=0)[[0, 1, 1]])
    jobs = []
    for row, (out, at), (outputs, inputs) in zip(TABLES[name], starts, counts, strict=True):
        for thread in range(POINTS if row.label in SWEEPS else 0):
            domains = SWEEPS[row.label].domains
            pairs = zip(domains + domains[-1:] * 2, shapes_of(row), strict=False)
            point = flat(tuple(draw(rng, shape, form) for draw, shape in pairs)).astype(form.dtype)
            point[point == 0] = form.smallest_subnormal
            seed, direction = rng.randint(outputs), rng.randint(inputs)
            x[at : at + inputs, thread] = point
            seeds[out + seed, thread] = directions[at + direction, thread] = 1
            lines = [slice(out, out + outputs), slice(at, at + inputs)]
            jobs.append((row, thread, seed, direction, [lines[n] for n in (0, 1, 0, 1)]))
    results = [each.numpy() for each in way(calls, kg.array(x, dtype), kg.array(seeds, dtype), directions)]

    wrong = []
    with np.errstate(all="ignore"):
        for row, thread, seed, direction, lines in jobs:
            point, found = (
                x[lines[1], thread],
                [a[part, thread] for a, part in zip(results, lines, strict=True)],
            )
            wrong += errors(row, point, found, exact(row, point, seed, direction, form), form)
    assert not wrong, "\n".join(wrong)
