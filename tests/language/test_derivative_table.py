"""The derivatives of every built-in: in f32 and f64, in both modes, and at second order.

A row has points at which the function is smooth, where differences of a NumPy function give the answer,
and special points with the answer written out. Compiling is the cost, so many rows share a kernel.
The points at which a derivative is refused are in test_singular.py.
"""

import builtins
import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
import pytest
from conftest import heavy

import kerngrad as kg
from kerngrad.frontend import compile as _  # noqa: F401  (it registers the rules of Python's built-ins)
from kerngrad.frontend.intrinsics import RULES
from kerngrad.frontend.operators import BINARY
from kerngrad.language.function import Function
from kerngrad.language.intrinsics import Intrinsic, components

INF, NAN, LN2, LN10 = math.inf, math.nan, math.log(2), math.log(10)
ANY = None
"""Where a derivative has no limit, or where the chain rule makes a second one infinity times zero."""
HUGE = 2.0**80
"""Its square overflows in f32."""
FLAT = [[0, 0], [0, 0]]


class Row(NamedTuple):
    names: list
    function: object
    reference: object
    points: list
    special: dict
    """For a point, with its vectors flattened: the Jacobian and the Hessians."""
    copies: int
    label: str
    """What test_accuracy.py knows it by."""


def row(names, reference, *points, special={}, call=None, label=None):  # noqa: B006
    """Without a `call`, each of the `names` is called, and all must agree."""
    names = names.split()
    functions = [call] if call else [eval(name) for name in names]
    function = functools.reduce(both, [kg.func(call)] if call else functions)
    points = [[np.array(x, float) for x in (p if isinstance(p, tuple) else (p,))] for p in points]
    return Row(names, function, reference, points, special, len(functions), label or names[0])


def both(f, g):
    def pair(*args):
        return f(*args), g(*args)

    return kg.func(pair)


def steps(names, reference):
    return row(names, reference, 0.3, -1.7, special=dict.fromkeys([0, 0.5, 1, INF, NAN], (0, 0)))


def linear(*slopes):
    return slopes, np.zeros((len(slopes),) * 2)


ERF = 2 / math.sqrt(math.pi)

FUNCTIONS = [
    row("kg.sin math.sin", np.sin, 0, 0.7, -20, special={INF: (NAN, NAN)}),
    row("kg.cos math.cos", np.cos, 0, 0.7, -20),
    row("kg.tan math.tan", np.tan, 0, 0.7, -2),
    row("kg.asin math.asin", np.asin, 0, -0.6, special={1: (INF, INF), -1: (INF, -INF), 2: (NAN, NAN)}),
    row("kg.acos math.acos", np.acos, 0, -0.6, special={1: (-INF, -INF), -1: (-INF, INF)}),
    row("kg.atan math.atan", np.atan, 0, -3, special={INF: (0, ANY), -1e10: (1e-20, ANY)}),
    row(
        "kg.atan2 math.atan2",
        np.atan2,
        *[(0.3, -2), (0, 2), (-2, 0)],
        special={(0, -1): ([-1, 0], [[0, -1], [-1, 0]]), (0, 0): ([0, 0], ANY)}
        | {(1, INF): ([0, 0], ANY), (-INF, 1): ([0, 0], ANY)},
    ),
    row("kg.sinh math.sinh", np.sinh, 0, -2, special={-INF: (INF, -INF)}),
    row("kg.cosh math.cosh", np.cosh, 0, -2, special={-INF: (-INF, INF)}),
    row("kg.tanh math.tanh", np.tanh, 0, -1.5, special={INF: (0, 0), -1000: (0, 0)}),
    row("kg.exp math.exp", np.exp, 0, 2.5, special={-INF: (0, 0), 1000: (INF, INF)}),
    row("kg.exp2 math.exp2", np.exp2, 0, 2.5, special={-INF: (0, 0), INF: (INF, INF)}),
    row("kg.expm1 math.expm1", np.expm1, 0, 2.5, special={-50: (math.exp(-50),) * 2, -INF: (0, 0)}),
    row("kg.log math.log", np.log, 1, 0.4, special={0: (INF, -INF), INF: (0, 0), HUGE: (1 / HUGE, ANY)}),
    row("kg.log2 math.log2", np.log2, 1, 7, special={0: (INF, -INF), INF: (0, 0)}),
    row("kg.log10 math.log10", np.log10, 1, 7, special={0: (INF, -INF), INF: (0, 0)}),
    row("kg.log1p math.log1p", np.log1p, 0, 3, special={-1: (INF, -INF), INF: (0, 0)}),
    row("kg.sqrt math.sqrt", np.sqrt, 2, special={0: (INF, -INF), INF: (0, 0), -1: (NAN, NAN)}),
    row("kg.cbrt math.cbrt", np.cbrt, 2, -8, special={0: (INF, ANY), -INF: (0, 0)}),
    row("kg.erf math.erf", math.erf, 0, -1.2, special={INF: (0, ANY), -HUGE: (0, 0)}),
    row(
        "kg.pow math.pow pow",
        np.power,
        *[(1.5, 2.5), (2, 0), (1, -3), (3, 1)],
        special={(0, 2): ([0, 0], [[2, 0], [0, 0]]), (0, 1): ([1, 0], [[0, ANY], [ANY, 0]])}
        | {(0, 0): ([0, 0], [[0, ANY], [ANY, 0]]), (0, 0.5): ([INF, 0], [[-INF, ANY], [ANY, 0]])}
        | {
            (-2, 3): ([12, NAN], [[-12, NAN], [NAN, NAN]]),
            (INF, -1): ([0, 0], ANY),
            (0.5, INF): ([0, 0], ANY),
        },
    ),
]

PIECEWISE = [
    row("+", np.add, (1, 2), call=lambda x, y: x + +y, special={(INF, -INF): linear(1, 1)}),
    row("-", np.add, (1, 2), call=lambda x, y: x - -y, special={(NAN, INF): linear(1, 1)}),
    row("*", np.multiply, (3, 0), call=lambda x, y: x * y, special={(INF, 0): ([0, INF], [[0, 1], [1, 0]])}),
    row(
        "/",
        np.divide,
        *[(3, -2), (0, 2)],
        call=lambda x, y: x / y,
        special={(1, INF): linear(0, 0), (1, 0): ([INF, -INF], [[0, -INF], [-INF, INF]])}
        | {(HUGE, HUGE): ([1 / HUGE, -1 / HUGE], ANY), (INF, 2): ([0.5, -INF], [[0, -0.25], [-0.25, INF]])},
    ),
    row("//", np.floor_divide, (7, 2), call=lambda x, y: x // y, special={(6, 2): linear(0, 0)}),
    row(
        "%",
        np.mod,
        *[(7, 3), (-7, 3), (7, -3)],
        call=lambda x, y: x % y,
        special={(6, 3): linear(1, -2), (5, INF): linear(1, 0)},
    ),
    row("**", np.power, (1.5, 2.5), call=lambda x, y: x**y, special={(-2, 2): ([-4, NAN], ANY)}),
    row(
        "**", lambda x: (1, x, x * x, x**3), 0, -2, call=lambda x: (x**0, x**1, x**2, x**3.0), label="x ** n"
    ),
    row("**", lambda x: x**-2.0, -2, call=lambda x: x**-2, label="x ** -2"),
    row("**", lambda x: x**-12.0, -2, call=lambda x: x**-12, label="x ** -12"),
    row("**", np.sqrt, 2, call=lambda x: x**0.5, special={0: (INF, -INF)}, label="x ** 0.5"),
    row("**", np.exp2, 0, 2, call=lambda x: 2**x, special={-INF: (0, 0)}, label="2 ** x"),
    row("divmod", divmod, (7, 3), (-7, 3)),
    row("float kg.f32 kg.f64", lambda x: x, 0, 1.5, special={INF: (1, 0)}),
    row("kg.detach", lambda x: 2 * x, call=lambda x: kg.detach(x) * x, special={2: (2, 0)}),
    row(
        "kg.bit_cast",
        np.abs,
        -2,
        call=lambda x: kg.bit_cast(kg.bit_cast(kg.f32(x), kg.i32) & 0x7FFFFFFF, kg.f32),
    ),
    row("kg.abs abs math.fabs", np.abs, 2, -2, special={0: (0, 0), -INF: (-1, 0)}),
    row(
        "kg.copysign math.copysign",
        np.copysign,
        *[(2, -3), (-2, -3)],
        special={(2, -0.0): linear(-1, 0), (0, 1): linear(1, 0)},
    ),
    row("kg.min min", min, (1, 2), (2, 1), special={(1, 1): linear(0.5, 0.5), (INF, 1): linear(0, 1)}),
    row("kg.max max", max, (1, 2), (2, 1), special={(1, 1): linear(0.5, 0.5), (1, NAN): linear(1, 0)}),
    row("kg.max max", max, [1, 3, 2], special={(1, 2, 2): linear(0, 1, 0)}, label="max of a vector"),
    row(
        "kg.clamp",
        np.clip,
        *[(0, -1, 1), (-2, -1, 1), (2, -1, 1)],
        special={(1, 1, 2): linear(1, 0, 0), (2, 1, 2): linear(1, 0, 0), (INF, 1, 2): linear(0, 0, 1)},
    ),
    row(
        "kg.where",
        lambda x: np.sqrt(x) if x > 0 else x * x,
        *[2, -2],
        call=lambda x: kg.where(x > 0, kg.sqrt(x), x * x),
        special={0: (0, 2), INF: (0, 0)},
    ),
    row("kg.lerp", lambda a, b, t: a + (b - a) * t, (1, 3, 0), (1, 3, 1), (2, 2, 1.5)),
    row(
        "kg.smoothstep",
        lambda low, high, x: np.polyval([-2, 3, 0, 0], np.clip((x - low) / (high - low), 0, 1)),
        *[(1, 3, 1.5), (1, 3, 4)],
        special={(1, 3, 1): ([0] * 3, ANY), (1, 3, 3): ([0] * 3, ANY), (1, 3, INF): linear(0, 0, 0)}
        | {(1, 1, 2): linear(0, 0, 0)},
    ),
    steps("kg.floor", np.floor),
    steps("kg.ceil", np.ceil),
    steps("kg.trunc", np.trunc),
    steps("kg.round", np.round),
    steps("kg.sign", np.sign),
    row("round", lambda x: round(x, 1), 0.32, call=lambda x: round(x, 1)),
    row("kg.frac", lambda x: x - np.trunc(x), 0, -1.7, special={2: (1, 0)}),
    row("math.modf", math.modf, 0, -1.7, special={2: ([1, 0], [0, 0]), INF: ([0, 0], [0, 0])}),
    row("math.fmod", math.fmod, (7, 3), (-7, 3), (7, -3), (0, 3), special={(6, 3): linear(1, -2)}),
    row("math.remainder", math.remainder, (7, 3), (-8, 3), (0, -3), (6, 3), special={(3, 2): linear(1, -2)}),
    row("math.ldexp", lambda x: 8 * x, 0, 3, call=lambda x: math.ldexp(x, 3)),
    row(
        "math.frexp",
        lambda x: math.frexp(x)[0],
        5,
        -0.3,
        call=lambda x: math.frexp(x)[0],
        special={4: (0.125, 0)},
    ),
    row("math.nextafter", math.nextafter, (1, 2), (0, -1), (1, 1)),
    row("math.ulp", lambda x: 0, 3),
]

FORMULAS = [
    row("kg.sigmoid", lambda x: 1 / (1 + np.exp(-x)), 0, -0.0, 2, -3, special={INF: (0, 0), -1000: (0, 0)}),
    row("kg.softplus", lambda x: np.logaddexp(0, x), 0, -0.0, 2, -3, special={INF: (1, 0), -INF: (0, 0)}),
    row(
        "kg.logaddexp",
        np.logaddexp,
        *[(1, 1), (2, -1), (-1, 2)],
        special={(-INF, 3): linear(0, 1), (INF, 3): linear(1, 0), (-INF, -INF): linear(1, 0)},
    ),
    row("math.degrees", math.degrees, 1),
    row("math.radians", math.radians, 1),
    row("math.log", math.log, (3, 2), (1, 0.5)),
    row("math.asinh", math.asinh, 0, -2, special={-HUGE: (1 / HUGE, ANY), INF: (0, 0)}),
    row("math.acosh", math.acosh, 2, special={1: (INF, ANY), HUGE: (1 / HUGE, ANY), INF: (0, 0)}),
    row("math.atanh", math.atanh, 0, -0.5, special={1: (INF, INF), -1: (INF, -INF)}),
    row(
        "math.erfc",
        math.erfc,
        *[0, -1, 2],
        special={6: (-ERF * math.exp(-36), 12 * ERF * math.exp(-36)), INF: (0, ANY), -HUGE: (0, 0)},
    ),
    row("math.lgamma", math.lgamma, 1, 2, 0.5, 12, -1.5),
    row("math.gamma", math.gamma, 1, 4, 0.5, -1.5),
    row(
        "math.hypot",
        math.hypot,
        *[(3, -4), (0, 2), (1, 1)],
        special={(3 * HUGE, 4 * HUGE): ([0.6, 0.8], ANY)},
    ),
    row(
        "math.dist",
        math.dist,
        *[([1, 2], [4, -2]), ([1, 2], [1, 4])],
    ),
    row("math.prod", np.prod, [2, 3, 4], [0, 3, 4], [0, 0, 4]),
    row("kg.sum sum math.fsum", np.sum, [2, 3, 4], special={(INF, NAN, 0): linear(1, 1, 1)}),
    row("kg.mean", np.mean, [2, 3, 4]),
    row("kg.rsqrt", lambda x: x**-0.5, 2, special={0: (-INF, INF), INF: (0, 0), -1: (NAN, NAN)}),
]

U, V, M, N = [1, -2, 0.5], [0.3, 0, 2], [[2, -1], [0.5, 3]], [[0, 1], [-2, 0.5]]
CUBE = [[2, -1, 0], [0.5, 3, 1], [-1, 0, 1.5]]


def first_singular_pair(m):
    """Which, unlike the vectors themselves, has no choice of sign."""
    u, s, v = kg.svd(m)
    return s, kg.outer(u[:, 0], v[:, 0])


def numpy_singular_pair(m):
    u, s, vt = np.linalg.svd(m)
    return s * [1, np.sign(np.linalg.det(m))], np.outer(u[:, 0], vt[0])


def first_eigenvector(m):
    w, q = kg.eigh(m)
    return w, kg.outer(q[:, 0], q[:, 0])


def numpy_eigenvector(m):
    w, q = np.linalg.eigh((m + m.T) / 2)
    return w, np.outer(q[:, 0], q[:, 0])


def numpy_polar(m):
    u, s, vt = np.linalg.svd(m)
    return u @ vt, vt.T * s @ vt


def givens(m):
    """The QR decomposition of a 2 by 2 matrix."""
    c, s = m[:, 0] / (m[:, 0] @ m[:, 0]) ** 0.5
    q = np.array([[c, -s], [s, c]])
    return q, np.triu(q.T @ m)


LINEAR_ALGEBRA = [
    row("@", np.matmul, (M, N), call=lambda a, b: a @ b),
    row("kg.cw_mul", np.multiply, (U, V)),
    row("kg.cw_div", np.divide, (V, U)),
    row("kg.dot", np.dot, (U, V), special={(INF, 0, 0, 0, 1, 0): ([0, 1, 0, INF, 0, 0], ANY)}),
    row("kg.ddot", np.vdot, (M, N)),
    row("kg.cross", np.cross, (U, V), (U, U)),
    row("kg.outer", np.outer, ([1, 2], [0, -3])),
    row("kg.length_sq", lambda v: v @ v, U, [0, 0, 0]),
    row("kg.length", np.linalg.norm, U, V),
    row("kg.normalize", lambda v: v / np.linalg.norm(v), U, V, special={(0, 0, 0): ([0] * 9, [0] * 27)}),
    row(
        "kg.angle",
        lambda a, b: np.arccos(a @ b / np.linalg.norm(a) / np.linalg.norm(b)),
        (U, V),
    ),
    row("kg.transpose", np.transpose, M),
    row("kg.trace", np.trace, M),
    row("kg.diag", np.diag, [1, 0]),
    row("kg.diag", np.diag, M, label="diag of a matrix"),
    row("kg.skew", lambda v: np.cross(np.eye(3), v), U),
    row("kg.determinant", np.linalg.det, CUBE, np.ones((3, 3)), np.zeros((3, 3))),
    row("kg.inverse", np.linalg.inv, M, N),
    row("kg.solve", np.linalg.solve, (M, [1, 2]), (N, [0, 0]), ([[1, 2], [1, -3]], [1, 2])),
    row("kg.svd", numpy_singular_pair, M, [[1, 2], [3, 0]], [[3, 0], [0, 1]], call=first_singular_pair),
    row("kg.eigh", numpy_eigenvector, M, [[3, 0], [0, 0]], call=first_eigenvector),
    row("kg.polar", numpy_polar, M, N, np.eye(2)),
    row("kg.qr", givens, M, N, [[1, 2], [2, 4]]),
    row("kg.cholesky", np.linalg.cholesky, M, np.eye(2)),
]

P, Q, ONE = np.array([1, -2, 2, 4]) / 5, np.array([2, 4, -5, 6]) / 9, [0, 0, 0, 1]


def hamilton(a, b):
    x, y, z, w = a
    return np.array([[w, -z, y, x], [z, w, -x, y], [-y, x, w, z], [-x, -y, -z, w]]) @ b


def conjugate(q):
    return q * [-1, -1, -1, 1]


def rotated(q, v):
    """The sandwich product, less the stretch that it gives where q is not a unit."""
    return hamilton(hamilton(q, np.append(v, 0)), conjugate(q))[:3] + (q @ q - 1) * v


def slerp(a, b, t):
    b = b * np.sign(a @ b)
    turns = 2 * np.atan2(np.linalg.norm(a - b), np.linalg.norm(a + b)) / np.pi
    return ((1 - t) * np.sinc((1 - t) * turns) * a + t * np.sinc(t * turns) * b) / np.sinc(turns)


def from_rotvec(w):
    half = np.linalg.norm(w) / 2
    return w / 2 * np.sinc(half / np.pi), np.cos(half)


def to_rotvec(q):
    q = q / np.linalg.norm(q) * np.sign(q[3])
    return 2 * q[:3] / np.sinc(np.atan2(np.linalg.norm(q[:3]), q[3]) / np.pi)


QUATERNIONS = [
    row("*", hamilton, (P, Q), call=lambda a, b: a * b, label="product of quaternions"),
    row("kg.quat_inverse", conjugate, P),
    row("kg.quat_from_axis_angle", lambda u, t: (u * np.sin(t / 2), np.cos(t / 2)), (U, 1.2), (U, 0)),
    row("kg.quat_from_rotvec", from_rotvec, U, [0, 0, 0], [0.6, 0, 0.8]),
    row("kg.quat_to_rotvec", to_rotvec, P, -P, ONE, [0.1, 0, 0.2, -0.9]),
    row("kg.quat_rotate", rotated, (P, U), (ONE, U)),
    row("kg.quat_rotate_inv", lambda q, v: rotated(conjugate(q), v), (P, U)),
    row("kg.quat_to_matrix", lambda q: np.transpose([rotated(q, axis) for axis in np.eye(3)]), P, ONE),
    row(
        "kg.quat_from_matrix",
        lambda q: q / np.linalg.norm(q),
        *[*np.eye(4), *(np.roll([0.9, 0.3, -0.3, 0.1], n) for n in range(4))],
        call=lambda q: kg.quat_from_matrix(kg.quat_to_matrix(kg.normalize(q))),
    ),
    row("kg.quat_slerp", slerp, (P, Q, 0.3), (P, -Q, 0), (P, P, 0.3), (P, -P, 1)),
]

TABLES = {
    "functions": FUNCTIONS,
    "piecewise": PIECEWISE,
    "formulas": FORMULAS,
    "linear_algebra": LINEAR_ALGEBRA,
    "quaternions": QUATERNIONS,
}

NO_ROW = {
    "it gives a boolean": "kg.isnan kg.isinf kg.isfinite kg.signbit kg.any kg.all any all isinstance "
    "math.isnan math.isinf math.isfinite math.isclose kg.is_active",
    "it gives an integer": "kg.tid len math.floor math.ceil math.trunc math.gcd math.lcm math.isqrt "
    "math.factorial math.perm math.comb kg.atomic_and kg.atomic_or kg.atomic_xor & | ^ << >> "
    "kg.argmin kg.argmax",
    "it takes no float": "kg.identity kg.quat_identity kg.random kg.randn",
    "it computes nothing at run time": "kg.static print range reversed enumerate zip tuple list type super",
    "its derivative is a matter of memory, and test_tape.py has it": "kg.atomic_add kg.atomic_sub "
    "kg.atomic_min kg.atomic_max kg.atomic_exch kg.atomic_cas",
}


@pytest.mark.cpu_only
def test_every_built_in_has_a_row_or_a_reason():
    wanted = {f"kg.{name}" for name in kg.__all__ if isinstance(getattr(kg, name), Intrinsic | Function)}
    wanted |= {f"math.{name}" for name, each in vars(math).items() if callable(each) and each in RULES}
    wanted |= {name for name, each in vars(builtins).items() if callable(each) and each in RULES}
    wanted |= {"@", *(operator.symbol for operator in BINARY.values())}
    rows = {name for table in TABLES.values() for each in table for name in each.names}
    excused = set(" ".join(NO_ROW.values()).split())
    assert not wanted - rows - excused
    assert not excused - (wanted - rows)


# The answers


def flat(values):
    return np.concatenate([np.ravel(value) for value in (values if isinstance(values, tuple) else [values])])


def differences(f, x, step=1e-3):
    """The derivatives of `f` along a new last axis, accurate to the fourth order."""
    weights = {1: 2 / 3, 2: -1 / 12}
    along = [
        sum(w * (f(x + n * shift) - f(x - n * shift)) for n, w in weights.items()) / step
        for shift in step * np.eye(len(x))
    ]
    return np.stack(along, axis=-1)


class Case(NamedTuple):
    point: np.ndarray
    jacobian: np.ndarray
    hessians: np.ndarray
    is_special: bool


def shapes_of(row):
    return [x.shape for x in row.points[0]] if row.points else [()]


def cases_of(row):
    shapes = shapes_of(row)
    ends = np.cumsum([math.prod(shape) for shape in shapes])

    def f(x):
        args = [part.reshape(shape)[()] for part, shape in zip(np.split(x, ends[:-1]), shapes, strict=True)]
        return flat(row.reference(*args)).astype(float)

    cases = []
    for point in (flat(tuple(point)) for point in row.points):
        cases.append(
            Case(point, differences(f, point), differences(lambda x: differences(f, x), point), False)
        )
    for point, answers in row.special.items():
        outputs, inputs = len(cases[0].jacobian) if cases else 1, ends[-1]
        jacobian, hessians = (
            np.full(shape, ANY) if answer is ANY else np.array(answer, object).reshape(shape)
            for answer, shape in zip(answers, [(outputs, inputs), (outputs, inputs, inputs)], strict=True)
        )
        cases.append(Case(np.array(point, float, ndmin=1), jacobian, hessians, True))
    return [
        case._replace(
            jacobian=np.concatenate([case.jacobian] * row.copies),
            hessians=np.concatenate([case.hessians] * row.copies),
        )
        for case in cases
    ]


@functools.cache
def answers(name):
    return [cases_of(each) for each in TABLES[name]]


# The kernels. Each row has its own lines of the arrays, and every thread runs all rows.


def type_for(shape):
    if len(shape) == 1:
        return kg.quat if shape == (4,) else kg.vector(*shape, float)
    return kg.matrix(shape, float) if shape else float


def flattened(row):
    """The row's function, of up to three arguments, as one from a tuple of numbers to another."""
    function, types = row.function, [*map(type_for, shapes_of(row))]
    ends = [*itertools.accumulate(map(math.prod, shapes_of(row)))]

    def call(numbers):
        a = types[0](*numbers[: ends[0]])
        if len(types) == 1:
            return components(function(a))
        b = types[1](*numbers[ends[0] : ends[1]])
        return components(
            function(a, b) if len(types) == 2 else function(a, b, types[2](*numbers[ends[1] :]))
        )

    return kg.func(call)


@kg.func
def load(array, start, count):
    values = kg.vector(count, float)()
    for n in kg.static(range(count)):
        values[n] = array[start + n, kg.tid()]
    return components(values)


@kg.func
def store(array, start, values):
    for n in kg.static(range(len(values))):
        array[start + n, kg.tid()] = values[n]


@kg.func
def seeded_sum(point, f, seeds, y_start):
    values, total = f(point), 0.0
    for n in kg.static(range(len(values))):
        total += kg.where(seeds[y_start + n, kg.tid()] != 0, values[n], 0)
    return total


@kg.func
def run_row(f, y_start, x_start, inputs, x, y, seeds, slopes):
    point = load(x, x_start, inputs)
    store(y, y_start, f(point))
    if slopes is not None:
        store(slopes, x_start, kg.grad(seeded_sum)(point, f, seeds, y_start))


@kg.kernel(bounds_check=False)
def evaluate(calls, x, y, seeds=None, slopes=None):
    for call in kg.static(calls):
        run_row(*call, x, y, seeds, slopes)


def by_launches(calls, x, seeds, directions):
    """The values, reverse mode on a tape, forward mode, and reverse over forward."""

    def program(x):
        y = kg.zeros_like(seeds)
        evaluate[x.shape[1]](calls, x, y)
        return y

    kg.enable_grad(x)
    with kg.Tape() as tape:
        y = program(x)
    tape.backward(grads={y: seeds})
    with kg.FwdMode(param=x, seed=directions):
        y = program(x)
    (second,) = kg.hvp(lambda x: kg.sum(program(x) * seeds), [x], [directions])
    return y, x.grad, y.dual, second


def in_one_kernel(calls, x, seeds, directions):
    """The values, reverse mode by `kg.grad`, forward mode, and forward over reverse."""
    y, slopes = kg.zeros_like(seeds), kg.zeros_like(x)
    with kg.FwdMode(param=x, seed=directions):
        evaluate[x.shape[1]](calls, x, y, seeds, slopes)
    return y, slopes, y.dual, slopes.dual


def layout(name):
    """For each row of a table: its numbers of outputs and inputs, where those start, and its call."""
    sizes = np.array([each[0].jacobian.shape for each in answers(name)])
    starts = (np.cumsum(sizes, axis=0) - sizes).tolist()
    functions = map(flattened, TABLES[name])
    return sizes, starts, tuple(zip(functions, *zip(*starts, strict=True), sizes[:, 1].tolist(), strict=True))


WILD = [0, INF, -INF, NAN]
"""The first threads take these, with seeds of zero, and must give zeros."""


@pytest.mark.parametrize(
    "dtype, tolerance, way", [(kg.f64, 1e-7, by_launches), (kg.f32, 2e-5, in_one_kernel)], ids=["f64", "f32"]
)
@pytest.mark.parametrize("name", [name if name == "functions" else heavy(name) for name in TABLES])
def test_derivatives(name, dtype, tolerance, way, monkeypatch):
    monkeypatch.setenv("KERNGRAD_LANES", "1")  # It computes the same bits, and compiles sooner.
    rows, cases = TABLES[name], answers(name)
    sizes, starts, calls = layout(name)
    # A thread takes one case of each row, and is seeded with one of its outputs and one of its inputs.
    jobs = [[*itertools.product(each, *map(range, size))] for each, size in zip(cases, sizes, strict=True)]
    threads = len(WILD) + max(map(len, jobs))
    seeds, x, directions = (np.zeros((lines, threads)) for lines in sizes.sum(axis=0)[[0, 1, 1]])
    x[:, : len(WILD)] = WILD
    for (out, at), each, entry in zip(starts, jobs, rows, strict=True):
        if entry.label == "kg.quat_from_axis_angle":  # A zero axis is refused.
            x[at, x[at] == 0] = 1
        for thread, (case, j, k) in enumerate(each, len(WILD)):
            x[at : at + len(case.point), thread] = case.point
            seeds[out + j, thread] = directions[at + k, thread] = 1
    results = way(calls, kg.array(x, dtype), kg.array(seeds, dtype), directions)
    reverse, forward, second = (result.numpy() for result in results[1:])

    wrong = {}
    for each, (out, at), (outputs, inputs), work in zip(rows, starts, sizes, jobs, strict=True):
        lines = slice(at, at + inputs)
        found = {"reverse": reverse[lines], "forward": forward[out : out + outputs], "second": second[lines]}
        for mode, values in found.items():
            if values[:, : len(WILD)].any():
                wrong[each.names[0], mode] = f"a zero seed gives {values[:, : len(WILD)]}"
        for thread, (case, j, k) in enumerate(work, len(WILD)):
            expected = case.jacobian[j], case.jacobian[:, k], case.hessians[j, k]
            for (mode, values), answer in zip(found.items(), expected, strict=True):
                if not agree(values[:, thread], answer, tolerance, case.is_special):
                    wrong[each.names[0], mode, *case.point.tolist()] = f"{values[:, thread]}, not {answer}"
    assert not wrong, "\n".join(f"{key}: {message}" for key, message in wrong.items())


def agree(actual, expected, tolerance, relative):
    known = np.array([value is not ANY for value in expected])
    expected = expected[known].astype(float)
    margin = 0 if relative else tolerance * np.abs(expected).max(initial=1)
    return np.allclose(actual[known], expected, rtol=tolerance, atol=margin, equal_nan=True)
