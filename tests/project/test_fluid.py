"""The fluid example: its gradient, against differences of a NumPy simulation that has no grid."""

import importlib.util
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from differences import assert_close, constant, parameter
from PIL import Image

import kerngrad as kg

SCRIPT = Path(__file__).parents[2] / "examples" / "fluid.py"
spec = importlib.util.spec_from_file_location("fluid", SCRIPT)
fluid = importlib.util.module_from_spec(spec)
spec.loader.exec_module(fluid)

TANK = np.array([*fluid.TANK])

# A squeezed drop in a corner, thrown at both walls, so that pressure and walls act from the first step.
POINTS = 0.9 * fluid.lattice(6 * fluid.SPACING, 3.5 * fluid.SPACING)
POINTS += np.random.RandomState(0).uniform(0, 0.002, POINTS.shape)
FLOW = np.random.RandomState(1).uniform(-2.0, -0.5, (2, 2, 2))


def simulate(flows, steps):
    """The loss for each of a stack of 2 by 2 flows. Every particle meets every other."""
    s, t = (POINTS / [TANK[0], fluid.DEPTH]).T
    v = np.einsum("an,bn,fabk->fnk", [1 - s, s], [1 - t, t], flows)
    x = POINTS + np.zeros_like(v)
    for _ in range(steps):
        v = v + fluid.DT * np.array([*fluid.GRAVITY])
        x = x + fluid.DT * v
        for _ in range(fluid.RELAXATIONS):
            offsets = (x[:, :, None] - x[:, None]) / fluid.REACH
            closeness = np.maximum(1 - (offsets**2).sum(3, keepdims=True), 0)
            weights, slopes = closeness**3, -6 * closeness**2 * offsets
            stiffness = fluid.SOFTNESS + (slopes**2).sum((2, 3)) + (slopes.sum(2) ** 2).sum(2)
            pressure = np.maximum(weights.sum((2, 3)) - fluid.REST_DENSITY, 0) / stiffness
            push = -fluid.REACH * (pressure[:, :, None] + pressure[:, None])[..., None] * slopes
            drag = fluid.VISCOSITY * fluid.DT * weights * (v[:, None] - v[:, :, None])
            moved = x + (push + drag).sum(2)
            moved += fluid.WALL_STIFFNESS * (np.clip(moved, 0, TANK) - moved)
            x, v = moved, v + (moved - x) / fluid.DT
    return np.mean(distance_to_heart(x) ** 2, axis=1)


def distance_to_heart(points):
    """In the complex plane, with the heart's square turned onto the first quadrant."""
    x, y = np.moveaxis(points - [*fluid.HEART_TIP], -1, 0)
    z, side = (abs(x) + 1j * y) * np.exp(-0.25j * np.pi), fluid.HEART_SIDE
    to_square = abs(z - np.clip(z.real, 0, side) - 1j * np.clip(z.imag, 0, side))
    to_disc = np.maximum(abs(z - side * (1 + 0.5j)) - side / 2, 0)
    return np.minimum(to_square, to_disc)


@cache
def loss_and_gradient(steps):
    shifts = 1e-6 * np.eye(FLOW.size).reshape(-1, *FLOW.shape)
    slopes = (simulate(FLOW + shifts, steps) - simulate(FLOW - shifts, steps)) / 2e-6
    return simulate(FLOW[None], steps)[0], slopes.reshape(FLOW.shape)


@pytest.mark.heavy
@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("steps", [4, pytest.param(100, marks=pytest.mark.cpu_only)])
def test_gradient(steps, checkpoint):
    flow = parameter(FLOW, kg.vec2d)
    loss, _ = fluid.differentiate(POINTS, flow, steps, checkpoint)
    expected_loss, expected_gradient = loss_and_gradient(steps)
    assert loss == pytest.approx(expected_loss, rel=1e-10)
    assert_close(flow.grad, expected_gradient)


def test_the_grid_loses_no_particle(rng):
    """Not in a crowded cell, and not outside the tank."""
    points = np.vstack([0.3 + 1e-3 * rng.rand(150, 2), rng.uniform(-0.5, 1.5, (50, 2))])
    grid = fluid.Grid(len(points))
    grid.build(constant(points, kg.vec2d))
    order, start = grid.order.numpy(), grid.start.numpy()
    assert sorted(order) == list(range(len(points)))
    column, row = (np.clip(points // fluid.REACH, 0, np.ceil(TANK / fluid.REACH) - 1).astype(int) + 1).T
    slot = np.argsort(order)
    assert np.all((start[row, column] <= slot) & (slot < start[row, column + 1]))


@pytest.mark.cpu_only
def test_the_water_reaches_the_heart(tmp_path):
    done = subprocess.run([sys.executable, SCRIPT], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "100%" in done.stderr  # the progress bar
    before, after = map(float, re.findall(r"([\d.]+) mm", done.stdout))
    assert before > 150 and after < 1000 * fluid.SPACING / 2

    with Image.open(tmp_path / "build" / "fluid.png") as picture:
        water = np.asarray(picture)[..., 2] > 200
    at_rest, at_target = np.vsplit(np.hsplit(water, 3)[0], 2)
    row, column = np.indices(at_rest.shape)
    heart = distance_to_heart(np.stack([column, len(row) - row], axis=-1) / fluid.PIXELS) == 0
    assert at_rest[heart].mean() < 0.2 and at_target[heart].mean() > 0.8
    with Image.open(tmp_path / "build" / "fluid.gif") as animation:
        assert animation.n_frames > 30
