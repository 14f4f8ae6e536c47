"""Learns the signed distance to a curve from points on it, with an eikonal penalty through a kernel.

    python examples/eikonal.py

The field is a PyTorch network on features that a kernel interpolates from grids. The points say only where
the field is zero and which side is out. It becomes a distance because the loss asks for a gradient of length
one everywhere, so each step of training takes a second derivative of the kernel.
"""

import argparse
import math

import torch

import kerngrad as kg

RESOLUTIONS = (4, 8, 16)


@kg.func
def spline_weights(t: float) -> kg.vec3:
    """The quadratic B-spline's weights for three nodes in a row, at `t` from the middle one."""
    return kg.vec3(0.5 * (0.5 - t) ** 2, 0.75 - t * t, 0.5 * (0.5 + t) ** 2)


@kg.kernel
def interpolate(grid: kg.Array[kg.vec2], points: kg.Array[kg.vec2], features: kg.Array[kg.vec2]):
    n = kg.tid()
    at = (points[n] + 1.0) * (0.5 * (grid.shape[0] - 4)) + 1.5  # The grid covers [-1, 1]² with a margin.
    row, column = int(at.x + 0.5), int(at.y + 0.5)
    across, along = spline_weights(at.x - row), spline_weights(at.y - column)
    total = kg.vec2(0.0)
    for i in range(3):
        for j in range(3):
            total += across[i] * along[j] * grid[row + i - 1, column + j - 1]
    features[n] = total


@kg.torch_op
def encode(grid: kg.Array[kg.vec2], points: kg.Array[kg.vec2]) -> kg.Array[kg.vec2]:
    features = kg.zeros_like(points)
    interpolate[len(points)](grid, points, features)
    return features


class Field(torch.nn.Module):
    """A correction to the distance from a circle."""

    def __init__(self):
        super().__init__()
        self.grids = torch.nn.ParameterList(0.01 * torch.randn(n + 4, n + 4, 2) for n in RESOLUTIONS)
        self.network = torch.nn.Sequential(
            torch.nn.Linear(2 * len(RESOLUTIONS), 32), torch.nn.Tanh(), torch.nn.Linear(32, 1, bias=False)
        )
        torch.nn.init.zeros_(self.network[0].bias)

    def forward(self, points):
        features = torch.cat([encode(grid, points) for grid in self.grids], dim=1)
        return points.norm(dim=1) - 0.5 + self.network(features)[:, 0]

    def with_gradient(self, points):
        points = points.detach().requires_grad_()
        values = self(points)
        return values, torch.autograd.grad(values.sum(), points, create_graph=True)[0]


def radius(angles):
    """The curve, which has three lobes, in polar coordinates."""
    return 0.55 + 0.15 * torch.cos(3 * angles)


def on_curve(angles):
    """Points of the curve, and its outward normals there."""
    outward = torch.stack([angles.cos(), angles.sin()], dim=1)
    sideways = torch.stack([-angles.sin(), angles.cos()], dim=1)
    normals = radius(angles)[:, None] * outward + 0.45 * torch.sin(3 * angles)[:, None] * sideways
    return radius(angles)[:, None] * outward, torch.nn.functional.normalize(normals)


def true_distance(points):
    """The signed distance by brute force, which training never sees."""
    nearest = torch.cdist(points, on_curve(torch.linspace(0, 2 * math.pi, 2000))[0]).amin(dim=1)
    return nearest * torch.sign(points.norm(dim=1) - radius(torch.atan2(points[:, 1], points[:, 0])))


def train(iterations, batch, penalty):
    torch.manual_seed(0)
    field, probes = Field(), 2 * torch.rand(2000, 2) - 1
    distances = true_distance(probes)
    optimizer = torch.optim.Adam(field.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iterations + 1)
    for iteration in range(iterations + 1):
        if iteration % max(iterations // 10, 1) == 0 or iteration == iterations:
            values, gradients = field.with_gradient(probes)
            error, slope = (values - distances).abs().mean(), (gradients.norm(dim=1) - 1).abs().mean()
            print(f"iteration {iteration:4}: distance off by {error:.4f}, slope by {slope:.4f}", flush=True)
        surface, normals = on_curve(2 * math.pi * torch.rand(batch))
        values, gradients = field.with_gradient(torch.cat([surface, 2 * torch.rand(4 * batch, 2) - 1]))
        turned = 1 - torch.nn.functional.cosine_similarity(gradients[:batch], normals)
        eikonal = (gradients.norm(dim=1) - 1).square()
        loss = 100 * values[:batch].square().mean() + turned.mean() + penalty * eikonal.mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--iterations", type=int, default=600)
    parser.add_argument("--batch", type=int, default=512, help="points on the curve in each step")
    parser.add_argument("--penalty", type=float, default=1.0, help="the eikonal term's weight; try 0")
    options = parser.parse_args()
    train(options.iterations, options.batch, options.penalty)


if __name__ == "__main__":
    main()
