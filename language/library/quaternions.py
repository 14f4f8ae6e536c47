"""Rotations as unit quaternions, stored as (x, y, z, w)."""

import math
from typing import Any

from kerngrad.language.intrinsics import atan, atan2, cos, sin, sqrt, static, where
from kerngrad.language.library.declare import Quaternion, Real, RealSquare, RealVector3, Vector3, builtin
from kerngrad.language.library.linalg import (
    cross,
    dot,
    identity,
    length,
    length_sq,
    normalize,
    outer,
    skew,
    trace,
)
from kerngrad.language.library.markers import singular
from kerngrad.language.library.numbers import any
from kerngrad.language.types import f32, quaternion, vector

_SINC = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(9))
_COS = tuple((-1) ** n / math.factorial(2 * n) for n in range(9))
_ATAN = tuple((-1) ** n / (2 * n + 1) for n in range(15))
"""Series in the square of the argument, for sin(x) / x, cos(x) and atan(x) / x. They are smooth at 0."""


@builtin
def quat_identity(dtype: Any = float) -> Any:
    """The quaternion that rotates nothing."""
    return quaternion(dtype)(0, 0, 0, 1)


@builtin
def quat_from_axis_angle(axis: Vector3, angle: Real) -> Any:
    """The rotation by an angle in radians about a unit vector."""
    imaginary = axis * sin(angle / 2)
    return singular(
        quaternion(imaginary.dtype.scalar)(imaginary, cos(angle / 2)),
        not any(axis),
        1,
        "a derivative reaches kg.quat_from_axis_angle with a zero axis",
        "For a rotation vector w, write kg.quat_from_rotvec(w), which is smooth at 0.",
    )


@builtin
def quat_from_rotvec(w: RealVector3) -> Any:
    """The rotation about w by the length of w, in radians. It is smooth at 0."""
    half = 0.5 * w
    make, squared = quaternion(half.dtype.scalar), length_sq(half)
    if squared < 0.25:
        return make(half * _series(_SINC, squared, half), _series(_COS, squared, half))
    angle = length(half)
    return make(half / angle * sin(angle), cos(angle))


@builtin
def quat_to_rotvec(q: Quaternion) -> Any:
    """The axis of a rotation times its angle, which is at most pi. It is smooth at the identity."""
    u = _imaginary(q)
    tangent = u / q.w
    squared = length_sq(tangent)
    if squared < 1 / 16:
        return 2 * _series(_ATAN, squared, u) * tangent
    size, sign = length(u), where(q.w < 0, -1, 1)
    return where(size == 0, 0, u / size * (2 * sign * atan2(size, sign * q.w)))


@builtin
def _series(coefficients: Any, x: Any, like: Any) -> Any:
    """A polynomial by Horner's rule. If the vector `like` holds f32, half of the coefficients are enough."""
    count = len(coefficients) // 2 + 1 if like.dtype.scalar is f32 else len(coefficients)
    total = coefficients[count - 1] * x
    for n in static(range(count - 2, 0, -1)):
        total = (total + coefficients[n]) * x
    return total + coefficients[0]


@builtin
def quat_inverse(q: Quaternion) -> Any:
    """The opposite rotation: the conjugate of a unit quaternion."""
    return q.dtype(-q.x, -q.y, -q.z, q.w)


@builtin
def quat_multiply(a: Quaternion, b: Quaternion) -> Any:
    """`a * b`, the rotation by b and then by a."""
    u, v = _imaginary(a), _imaginary(b)
    w = a.w * b.w - dot(u, v)
    return quaternion(type(w))(a.w * v + b.w * u + cross(u, v), w)


@builtin
def quat_rotate(q: Quaternion, v: Vector3) -> Any:
    """A vector rotated by q."""
    u = _imaginary(q)
    return (2 * q.w * q.w - 1) * v + 2 * q.w * cross(u, v) + 2 * dot(u, v) * u


@builtin
def quat_rotate_inv(q: Quaternion, v: Vector3) -> Any:
    """A vector rotated by the inverse of q."""
    return quat_rotate(quat_inverse(q), v)


@builtin
def quat_to_matrix(q: Quaternion) -> Any:
    """The matrix m for which `m @ v` is `quat_rotate(q, v)`."""
    u = _imaginary(q)
    return (2 * q.w * q.w - 1) * identity(3, q.dtype.scalar) + skew(2 * q.w * u) + outer(2 * u, u)


@builtin
def quat_from_matrix(m: RealSquare) -> Any:
    """The unit quaternion of a rotation: a 3 by 3 matrix, or the upper left part of a 4 by 4 one."""
    assert 3 <= len(m) <= 4, "the matrix must be 3 by 3 or 4 by 4"
    make = quaternion(m.dtype.scalar)
    # Each branch has q times four times one of its components, chosen to be far from zero.
    t = trace(m) if len(m) == 3 else m[0, 0] + m[1, 1] + m[2, 2]
    if t > 0:
        q = make(m[2, 1] - m[1, 2], m[0, 2] - m[2, 0], m[1, 0] - m[0, 1], 1 + t)
    elif m[0, 0] >= m[1, 1] and m[0, 0] >= m[2, 2]:
        q = make(1 + 2 * m[0, 0] - t, m[0, 1] + m[1, 0], m[0, 2] + m[2, 0], m[2, 1] - m[1, 2])
    elif m[1, 1] >= m[2, 2]:
        q = make(m[0, 1] + m[1, 0], 1 + 2 * m[1, 1] - t, m[1, 2] + m[2, 1], m[0, 2] - m[2, 0])
    else:
        q = make(m[0, 2] + m[2, 0], m[1, 2] + m[2, 1], 1 + 2 * m[2, 2] - t, m[1, 0] - m[0, 1])
    return normalize(q)


@builtin
def quat_slerp(a: Quaternion, b: Quaternion, t: Real) -> Any:
    """The rotation that turns from a, at t = 0, to b, at t = 1, at a steady rate along the shorter arc."""
    near = where(dot(a, b) < 0, -b, b)
    # The square of the angle is smooth where a is b, as the angle is not.
    tangent_sq = length_sq(a - near) / length_sq(a + near)
    if tangent_sq < 1 / 16:
        squared = 4 * tangent_sq * _series(_ATAN, tangent_sq, near) ** 2
    else:
        squared = 4 * atan(sqrt(tangent_sq)) ** 2
    rest = 1 - t
    mixed = rest * _sinc(rest * rest * squared, near) * a + t * _sinc(t * t * squared, near) * near
    return mixed / _sinc(squared, near)


@builtin
def _sinc(squared: Any, like: Any) -> Any:
    """`sin(x) / x`, given the square of x."""
    if squared < 0.25:
        return _series(_SINC, squared, like)
    return sin(sqrt(squared)) / sqrt(squared)


@builtin
def _imaginary(q: Any) -> Any:
    return vector(3, q.dtype.scalar)(q.x, q.y, q.z)
