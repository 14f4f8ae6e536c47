"""A chain of boxes on a slope, driven by motors, and differentiated by the torques and the friction."""

import numpy as np

import kerngrad as kg

BODIES, STEPS, DT = 64, 20, 2e-3
GRAVITY = kg.vec3(0.0, 0.0, -9.81)
STIFFNESS, DAMPING = 4e3, 20.0


@kg.func
def ground(p: kg.vec3):
    """The height of a point above the ground, and the ground's normal there."""
    height = 0.1 * p.x + 0.05 * kg.sin(2.0 * p.x) * kg.cos(3.0 * p.y)
    slope_x = 0.1 + 0.1 * kg.cos(2.0 * p.x) * kg.cos(3.0 * p.y)
    slope_y = -0.15 * kg.sin(2.0 * p.x) * kg.sin(3.0 * p.y)
    normal = kg.normalize(kg.vec3(-slope_x, -slope_y, 1.0))
    return (p.z - height) * normal.z, normal


@kg.func
def contact_force(depth: float, normal: kg.vec3, velocity: kg.vec3, friction: float) -> kg.vec3:
    approach = kg.dot(velocity, normal)
    pressure = kg.max(STIFFNESS * depth - DAMPING * approach, 0.0)
    sliding = velocity - approach * normal
    speed = kg.sqrt(kg.length_sq(sliding) + 1e-6)
    return pressure * (normal - friction * kg.tanh(speed / 0.05) * sliding / speed)


@kg.func
def box_distance(p: kg.vec3, half: kg.vec3):
    """The signed distance from a point to a box at the origin, and the direction in which it grows."""
    excess = kg.abs(p) - half
    if kg.any(excess > 0.0):
        outside = kg.max(excess, 0.0)
        return kg.length(outside), kg.normalize(kg.sign(p) * outside)
    if excess.x > excess.y and excess.x > excess.z:
        return excess.x, kg.vec3(kg.sign(p.x), 0.0, 0.0)
    if excess.y > excess.z:
        return excess.y, kg.vec3(0.0, kg.sign(p.y), 0.0)
    return excess.z, kg.vec3(0.0, 0.0, kg.sign(p.z))


@kg.func
def corner(half: kg.vec3, c: int) -> kg.vec3:
    return half * kg.vec3(2 * (c & 1) - 1, (c & 2) - 1, (c & 4) // 2 - 1)


@kg.kernel
def touch_ground(x, q, v, w, half, friction: kg.Array[float], force, torque):
    b, c = kg.tid()
    arm = kg.quat_rotate(q[b], corner(half[b], c))
    height, normal = ground(x[b] + arm)
    if height < 0.0:
        f = contact_force(-height, normal, v[b] + kg.cross(w[b], arm), friction[b])
        force[b] += f
        torque[b] += kg.cross(arm, f)


@kg.kernel
def touch_boxes(pairs: kg.Array[kg.vec2i], x, q, v, w, half, friction: kg.Array[float], force, torque):
    a, b = pairs[kg.tid()]
    if kg.length(x[a] - x[b]) > kg.length(half[a]) + kg.length(half[b]):
        return
    for c in range(8):
        arm_a = kg.quat_rotate(q[a], corner(half[a], c))
        arm_b = x[a] + arm_a - x[b]
        distance, direction = box_distance(kg.quat_rotate_inv(q[b], arm_b), half[b])
        if distance < 0.0:
            velocity = v[a] + kg.cross(w[a], arm_a) - v[b] - kg.cross(w[b], arm_b)
            mean = kg.sqrt(friction[a] * friction[b])
            f = contact_force(-distance, kg.quat_rotate(q[b], direction), velocity, mean)
            force[a] += f
            force[b] -= f
            torque[a] += kg.cross(arm_a, f)
            torque[b] -= kg.cross(arm_b, f)


@kg.kernel
def hinge(x, q, v, w, half, motor: kg.Array[float], force, torque):
    a = kg.tid()
    b = a + 1
    arm_a = kg.quat_rotate(q[a], kg.vec3(half[a].x, 0.0, 0.0))
    arm_b = kg.quat_rotate(q[b], kg.vec3(-half[b].x, 0.0, 0.0))
    gap = x[b] + arm_b - x[a] - arm_a
    drift = v[b] + kg.cross(w[b], arm_b) - v[a] - kg.cross(w[a], arm_a)
    f = STIFFNESS * gap + DAMPING * drift

    axis = kg.quat_rotate(q[a], kg.vec3(0.0, 1.0, 0.0))
    t = 50.0 * kg.cross(axis, kg.quat_rotate(q[b], kg.vec3(0.0, 1.0, 0.0)))
    turn = kg.quat_inverse(q[a]) * q[b]
    angle = 2.0 * kg.atan2(turn.y, turn.w)
    t += (motor[a] + 80.0 * (angle - kg.clamp(angle, -0.8, 0.8))) * axis

    force[a] += f
    force[b] -= f
    torque[a] += kg.cross(arm_a, f) + t
    torque[b] -= kg.cross(arm_b, f) + t


@kg.kernel
def integrate(x, q, v, w, half, force, torque):
    b = kg.tid()
    h = half[b]
    mass = 8e3 * h.x * h.y * h.z
    inertia = mass / 3.0 * kg.vec3(h.y**2 + h.z**2, h.x**2 + h.z**2, h.x**2 + h.y**2)
    spin = kg.quat_rotate_inv(q[b], w[b])
    spin += DT * (kg.quat_rotate_inv(q[b], torque[b]) - kg.cross(spin, inertia * spin)) / inertia
    w[b] = kg.quat_rotate(q[b], spin)
    v[b] += DT * (force[b] / mass + GRAVITY)
    x[b] += DT * v[b]
    q[b] = kg.normalize(kg.quat_from_rotvec(DT * w[b]) * q[b])
    force[b] = kg.vec3()
    torque[b] = kg.vec3()


@kg.kernel
def score(x, q, v, loss: kg.Array[float]):
    b = kg.tid()
    up = kg.quat_rotate(q[b], kg.vec3(0.0, 0.0, 1.0))
    loss[()] += (kg.softplus(1.0 - v[b].x) + (1.0 - up.z) + 0.1 * x[b].y ** 2) / len(x)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    along = 0.39 * np.arange(BODIES)
    x = kg.array(np.stack([along, 0 * along, 0.1 * along + 0.09], 1), kg.vec3)
    q = kg.full(BODIES, kg.quat_identity(), kg.quat)
    v, w, force, torque = (kg.zeros(BODIES, kg.vec3) for _ in range(4))
    half = kg.array([0.2, 0.1, 0.1] * rng.uniform(0.95, 1.05, (BODIES, 3)), kg.vec3)
    pairs = kg.array([(b, b + 1) for b in range(BODIES - 1)], kg.vec2i)
    friction = kg.array(rng.uniform(0.3, 0.8, BODIES), kg.f32, requires_grad=True)
    motors = kg.array(rng.normal(size=(STEPS, BODIES - 1)), kg.f32, requires_grad=True)
    loss = kg.zeros(())
    with kg.Tape() as tape:
        for step in range(STEPS):
            touch_ground[BODIES, 8](x, q, v, w, half, friction, force, torque)
            touch_boxes[len(pairs)](pairs, x, q, v, w, half, friction, force, torque)
            hinge[BODIES - 1](x, q, v, w, half, motors[step], force, torque)
            integrate[BODIES](x, q, v, w, half, force, torque)
        score[BODIES](x, q, v, loss)
    tape.backward(loss)
    for gradient in friction.grad.numpy(), motors.grad.numpy():
        assert np.isfinite(gradient).all() and gradient.any()
