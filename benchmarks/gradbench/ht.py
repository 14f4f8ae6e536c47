"""Hand tracking: the offsets of measured points from the skin of a posed hand, and their Jacobian.

The pose `theta` is a rotation vector (3), a translation (3) and four angles for each of five fingers. A point
is matched with a vertex or, if there are `us`, with the place in a triangle that has those two weights.
"""

import numpy as np

import kerngrad as kg

Transforms = kg.Array[kg.mat44]


@kg.struct
class Hand:
    parents: kg.Array[int]  # of each bone: an earlier one, or -1
    relatives: Transforms  # at rest, from each bone to its parent
    inverses: Transforms  # at rest, from the hand to each bone
    vertices: kg.Array[kg.vec4]
    weights: kg.Array[float]  # by vertex and bone
    triangles: kg.Array[kg.vec3i]
    mirrored: bool


@kg.func
def joint_rotation(theta: kg.Array[float], bone: int) -> kg.mat44:
    """From bone 2 on, each finger has four. Three turn about x, and the first also about z."""
    finger, joint = divmod(bone - 2, 4)
    first, bend, spread = 6 + 4 * finger, 0.0, 0.0
    if 0 <= finger < 5:
        if joint == 0:
            bend, spread = theta[first], theta[first + 1]
        elif joint < 3:
            bend = theta[first + 1 + joint]
    cx, sx, cz, sz = kg.cos(bend), kg.sin(bend), kg.cos(spread), kg.sin(spread)
    about_x = kg.mat44(1, 0, 0, 0, 0, cx, -sx, 0, 0, sx, cx, 0, 0, 0, 0, 1)
    about_z = kg.mat44(cz, -sz, 0, 0, sz, cz, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1)
    return about_z @ about_x


@kg.kernel
def pose(hand: Hand, theta: kg.Array[float], absolutes: Transforms, moves: Transforms):
    # One thread does it all, since a bone needs its parent.
    for bone, parent in enumerate(hand.parents):
        absolute = hand.relatives[bone] @ joint_rotation(theta, bone)
        if parent >= 0:
            absolute = absolutes[parent] @ absolute
        absolutes[bone], moves[bone] = absolute, absolute @ hand.inverses[bone]


@kg.kernel
def skin(hand: Hand, theta: kg.Array[float], moves: Transforms, vertices: kg.Array[kg.vec3]):
    i = kg.tid()
    blend = kg.vec4()
    for bone, move in enumerate(moves):
        blend += hand.weights[i, bone] * (move @ hand.vertices[i])
    vertex = kg.vec3(-blend.x if hand.mirrored else blend.x, blend.y, blend.z)
    turn = kg.vec3(theta[0], theta[1], theta[2])
    if kg.length(turn) >= 1e-4:  # the eval takes less for none
        vertex = kg.quat_rotate(kg.quat_from_rotvec(turn), vertex)
    vertices[i] = vertex + kg.vec3(theta[3], theta[4], theta[5])


@kg.func
def interpolate(vertices: kg.Array[kg.vec3], corners: kg.vec3i, u: kg.vec2) -> kg.vec3:
    a, b, c = corners
    return u.x * vertices[a] + u.y * vertices[b] + (1 - u.x - u.y) * vertices[c]


@kg.kernel
def compare(
    hand: Hand,
    vertices: kg.Array[kg.vec3],
    matches: kg.Array[int],
    us: kg.Array[kg.vec2],
    points: kg.Array[kg.vec3],
    errors: kg.Array[kg.vec3],
):
    i = kg.tid()
    match = matches[i]
    errors[i] = points[i] - (
        interpolate(vertices, hand.triangles[match], us[i]) if len(us) else vertices[match]
    )


def prepare(given):
    data, model = given["data"], given["data"]["model"]
    hand = Hand(
        kg.array(model["parents"], int),
        kg.array(model["base_relatives"], kg.mat44d),
        kg.array(model["inverse_base_absolutes"], kg.mat44d),
        kg.array(model["base_positions"], kg.vec4d),
        kg.array(model["weights"], kg.f64),
        kg.array(model["triangles"], kg.vec3i),
        model["is_mirrored"],
    )
    theta, us = kg.array(given["theta"], kg.f64), kg.array(np.reshape(given["us"], (-1, 2)), kg.vec2d)
    matches, points = kg.array(data["correspondences"], int), kg.array(data["points"], kg.vec3d)

    def run():
        absolutes, moves = kg.empty_like(hand.relatives), kg.empty_like(hand.relatives)
        vertices, errors = kg.empty(len(hand.vertices), kg.vec3d), kg.empty_like(points)
        pose[1](hand, theta, absolutes, moves)
        skin[len(vertices)](hand, theta, moves, vertices)
        compare[len(points)](hand, vertices, matches, us, points, errors)
        return errors

    return theta, us, run


def objective(given):
    return prepare(given)[2]


def jacobian(given):
    theta, us, offsets = prepare(given)
    # A point depends on its own u alone, so all points share two columns for those.
    seeds = [(us, kg.full(len(us), axis, kg.vec2d)) for axis in np.eye(2) if len(us)]
    seeds += [(theta, kg.array(axis)) for axis in np.eye(len(theta))]

    def run():
        columns = []
        for param, seed in seeds:
            with kg.FwdMode(param=param, seed=seed):
                errors = offsets()
            columns.append(kg.get_dual(errors))
        return columns

    return run


def flatten(errors):
    return errors.numpy().ravel().tolist()


def by_rows(columns):
    return np.column_stack([column.numpy().ravel() for column in columns]).tolist()
