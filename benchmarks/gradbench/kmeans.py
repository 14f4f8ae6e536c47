"""The sum of squared distances from points to their nearest centroids, and Newton's step for it."""

import math

import kerngrad as kg


@kg.kernel
def add_nearest(points: kg.Array[float], centroids: kg.Array[float], total: kg.Array[float]):
    point, nearest = points[kg.tid()], math.inf
    for centroid in centroids:
        distance = 0.0
        for axis in range(len(point)):
            distance += (point[axis] - centroid[axis]) ** 2
        nearest = min(nearest, distance)
    total[()] += nearest


def spread(points, centroids):
    total = kg.zeros((), kg.f64)
    add_nearest[len(points)](points, centroids, total)
    return total


def cost(given):
    points, centroids = kg.array(given["points"], kg.f64), kg.array(given["centroids"], kg.f64)
    return lambda: spread(points, centroids)


def direction(given):
    points, centroids = kg.array(given["points"], kg.f64), kg.array(given["centroids"], kg.f64)
    ones = kg.ones_like(centroids)
    kg.enable_grad(centroids)

    def run():
        with kg.Tape() as tape:
            total = spread(points, centroids)
        (slope,) = tape.gradient(total, [centroids])
        # The Hessian is diagonal, so its product with ones is that diagonal.
        (curvature,) = kg.hvp(lambda centroids: spread(points, centroids), [centroids], [ones])
        return slope / curvature

    return run
