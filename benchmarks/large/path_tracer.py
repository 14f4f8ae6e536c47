"""A path tracer of spheres and triangles, differentiated by its materials and its lights."""

import math

import numpy as np

import kerngrad as kg

SIZE, SAMPLES, BOUNCES = 32, 2, 4
FAR = 1e9
DIFFUSE, METAL, GLASS = range(3)

rng = np.random.default_rng(0)
centres = kg.array([[-1.1, 0.0, 4.0], [0.0, 0.0, 4.5], [1.1, 0.0, 4.0]], kg.vec3)
radii = kg.array([0.5, 0.5, 0.5])
floor = [[-9, -0.5, 0], [9, -0.5, 0], [9, -0.5, 18], [-9, -0.5, 18]]
triangles = kg.array([[floor[0], floor[2], floor[1]], [floor[0], floor[3], floor[2]]], kg.vec3)
kinds = kg.array([DIFFUSE, METAL, GLASS, DIFFUSE])
albedo = kg.array(rng.uniform(0.3, 0.9, (4, 3)), kg.vec3, requires_grad=True)
roughness = kg.array([1.0, 0.3, 0.1, 1.0], requires_grad=True)
sky = kg.array(rng.uniform(0.2, 1.0, (8, 16, 3)), kg.vec3, requires_grad=True)
sun = kg.array([3.0, 2.8, 2.5], kg.vec3, requires_grad=True)
TO_SUN = kg.vec3(0.48, 0.8, -0.36)


@kg.func
def hit_sphere(origin: kg.vec3, ray: kg.vec3, centre: kg.vec3, radius: float) -> float:
    offset = origin - centre
    b = kg.dot(offset, ray)
    discriminant = b * b - kg.length_sq(offset) + radius * radius
    if discriminant <= 0.0:
        return FAR
    root = kg.sqrt(discriminant)
    t = -b - root if -b - root > 1e-3 else -b + root
    return t if t > 1e-3 else FAR


@kg.func
def hit_triangle(origin: kg.vec3, ray: kg.vec3, a: kg.vec3, b: kg.vec3, c: kg.vec3) -> float:
    p = kg.cross(ray, c - a)
    determinant = kg.dot(b - a, p)
    if abs(determinant) < 1e-8:
        return FAR
    q = kg.cross(origin - a, b - a)
    u, v, t = kg.vec3(kg.dot(origin - a, p), kg.dot(ray, q), kg.dot(c - a, q)) / determinant
    return t if u >= 0.0 and v >= 0.0 and u + v <= 1.0 and t > 1e-3 else FAR


@kg.func
def intersect(origin: kg.vec3, ray: kg.vec3):
    """The distance to the nearest surface, its normal and its material."""
    nearest, normal, material = FAR, kg.vec3(), -1
    for s in range(len(radii)):
        t = hit_sphere(origin, ray, centres[s], radii[s])
        if t < nearest:
            nearest, normal, material = t, (origin + t * ray - centres[s]) / radii[s], s
    for f in range(len(triangles)):
        a, b, c = triangles[f, 0], triangles[f, 1], triangles[f, 2]
        t = hit_triangle(origin, ray, a, b, c)
        if t < nearest:
            nearest, normal, material = t, kg.normalize(kg.cross(b - a, c - a)), len(radii)
    return nearest, normal, material


@kg.func
def sky_light(ray: kg.vec3) -> kg.vec3:
    rows, columns = sky.shape[0], sky.shape[1]
    v = kg.acos(kg.clamp(ray.y, -0.999, 0.999)) / math.pi * (rows - 1)
    u = (kg.atan2(ray.z, ray.x) / (2.0 * math.pi) + 0.5) * columns
    i, j = int(v), int(u)
    top = kg.lerp(sky[i, j % columns], sky[i, (j + 1) % columns], u - j)
    bottom = kg.lerp(sky[i + 1, j % columns], sky[i + 1, (j + 1) % columns], u - j)
    return kg.lerp(top, bottom, v - i)


@kg.func
def around(normal: kg.vec3, cosine: float) -> kg.vec3:
    """A direction at a given angle to a normal, and at a random one around it."""
    helper = kg.vec3(1.0, 0.0, 0.0) if abs(normal.x) < 0.9 else kg.vec3(0.0, 1.0, 0.0)
    tangent = kg.normalize(kg.cross(helper, normal))
    sine, turn = kg.sqrt(kg.max(1.0 - cosine * cosine, 1e-8)), 2.0 * math.pi * kg.random()
    return cosine * normal + sine * (kg.cos(turn) * tangent + kg.sin(turn) * kg.cross(normal, tangent))


@kg.func
def fresnel(head_on, cosine: float):
    return head_on + (1.0 - head_on) * (1.0 - cosine) ** 5


@kg.func
def masking(cosine: float, alpha: float) -> float:
    return 2.0 * cosine / (cosine + kg.sqrt(alpha**2 + (1.0 - alpha**2) * cosine**2))


@kg.func
def scatter(ray: kg.vec3, normal: kg.vec3, material: int):
    """The next direction of a path, and the share of the light from there that it passes on."""
    inside = kg.dot(ray, normal) > 0.0
    normal = -normal if inside else normal
    cosine = kg.max(-kg.dot(ray, normal), 1e-4)
    if kinds[material] == DIFFUSE:
        return around(normal, kg.sqrt(kg.random())), albedo[material]
    if kinds[material] == METAL:
        alpha, u = roughness[material] ** 2, kg.random()
        half = around(normal, kg.sqrt((1.0 - u) / (1.0 + (alpha**2 - 1.0) * u)))
        facing = -kg.dot(ray, half)
        out = ray + 2.0 * facing * half
        if facing <= 0.0 or kg.dot(out, normal) <= 0.0:
            return out, kg.vec3()
        visible = masking(cosine, alpha) * masking(kg.dot(out, normal), alpha)
        return out, fresnel(albedo[material], facing) * visible * facing / (cosine * kg.dot(half, normal))
    ratio = 1.5 if inside else 1.0 / 1.5
    remaining = 1.0 - ratio**2 * (1.0 - cosine**2)
    if remaining <= 0.0 or kg.random() < fresnel(0.04, cosine):
        return ray + 2.0 * cosine * normal, kg.vec3(1.0)
    return ratio * ray + (ratio * cosine - kg.sqrt(remaining)) * normal, albedo[material]


@kg.kernel
def render(image: kg.Array[kg.vec3]):
    i, j = kg.tid()
    for _ in range(SAMPLES):
        x, y = (j + kg.random()) / SIZE - 0.5, 0.5 - (i + kg.random()) / SIZE
        origin, ray = kg.vec3(), kg.normalize(kg.vec3(x, y, 1.0))
        light, share = kg.vec3(), kg.vec3(1.0)
        for _ in range(BOUNCES):
            distance, normal, material = intersect(origin, ray)
            if material < 0:
                light += share * sky_light(ray)
                break
            origin += distance * ray
            if kinds[material] == DIFFUSE and intersect(origin, TO_SUN)[2] < 0:
                light += share * albedo[material] * sun[()] * kg.max(kg.dot(normal, TO_SUN), 0.0) / math.pi
            ray, passed = scatter(ray, normal, material)
            share *= passed
        image[i, j] += light / SAMPLES


@kg.kernel
def blur(image: kg.Array[kg.vec3], blurred: kg.Array[kg.vec3]):
    i, j = kg.tid()
    total, weights = kg.vec3(), 0.0
    for row in range(max(i - 2, 0), min(i + 3, SIZE)):
        for column in range(max(j - 2, 0), min(j + 3, SIZE)):
            difference = kg.length_sq(image[row, column] - image[i, j])
            weight = kg.exp(-0.3 * ((row - i) ** 2 + (column - j) ** 2) - difference)
            total += weight * image[row, column]
            weights += weight
    blurred[i, j] = total / weights


@kg.kernel
def compare(image: kg.Array[kg.vec3], target: kg.Array[kg.vec3], loss: kg.Array[float]):
    i, j = kg.tid()
    shown = kg.pow(image[i, j] / (1.0 + image[i, j]) + 1e-4, 1.0 / 2.2)
    loss[()] += kg.length_sq(shown - target[i, j]) / SIZE**2


if __name__ == "__main__":
    image, blurred = (kg.zeros((SIZE, SIZE), kg.vec3) for _ in range(2))
    target, loss = kg.array(rng.uniform(size=(SIZE, SIZE, 3)), kg.vec3), kg.zeros(())
    with kg.Tape() as tape:
        render[SIZE, SIZE](image)
        blur[SIZE, SIZE](image, blurred)
        compare[SIZE, SIZE](blurred, target, loss)
    tape.backward(loss)
    for parameter in albedo, roughness, sky, sun:
        assert np.isfinite(parameter.grad.numpy()).all() and parameter.grad.numpy().any()
