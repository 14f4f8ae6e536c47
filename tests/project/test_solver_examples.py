"""The elastic sheet and the implicit solver, against dense NumPy versions that share no code with them."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from differences import assert_close, constant, gradients, parameter
from PIL import Image

import kerngrad as kg

EXAMPLES = Path(__file__).parents[2] / "examples"


def load(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


elastic, implicit = load("elastic_sheet"), load("implicit_solver")


def run(script, folder, *options):
    """What it prints, and its picture."""
    command = [sys.executable, script.__file__, "--output", "picture.png", *options]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    with Image.open(folder / "picture.png") as picture:
        return done.stdout, np.asarray(picture)


# The elastic sheet

POINTS = np.array([[0, 0], [0, 1], [0.7, 0], [0.6, 1], [1.4, 0.1], [1.3, 1], [2, 0], [2, 1]])
TRIANGLES = np.array([[0, 2, 1], [2, 3, 1], [2, 4, 3], [4, 5, 3], [4, 6, 5], [6, 7, 5]])
FREE = slice(2, 6)


def sides(x, triangles=TRIANGLES):
    return x[triangles[:, 1:]] - x[triangles[:, :1]]


def sheet_forces(x):
    """From the material's stress, worked out by hand."""
    inverse, areas = np.linalg.inv(sides(POINTS)), np.linalg.det(sides(POINTS)) / 2
    f = inverse @ sides(x)  # the transpose of the deformation
    volume = np.linalg.det(f)[:, None, None]
    cofactors = volume * np.linalg.inv(f).mT
    stress = elastic.SHEAR * (f - cofactors) + elastic.BULK * (volume - 1) * cofactors
    pulls, forces = areas[:, None, None] * inverse.mT @ stress, np.zeros_like(x)
    np.add.at(forces, TRIANGLES, np.concatenate([pulls.sum(axis=1, keepdims=True), -pulls], axis=1))
    return forces[FREE]


def test_the_forces_and_the_stiffness_of_the_sheet(rng):
    sheet, x = elastic.Sheet(POINTS, TRIANGLES), POINTS + 0.1 * rng.randn(8, 2)
    forces = sheet.forces(constant(x, kg.vec2d)).numpy()
    assert_close(forces, np.pad(sheet_forces(x), [(2, 2), (0, 0)]), 1e-12)
    v = rng.randn(8, 2)
    response = sheet.stiffness_times(constant(x, kg.vec2d), constant(v, kg.vec2d)).numpy()
    assert_close(response[FREE], (sheet_forces(x - 1e-6 * v) - sheet_forces(x + 1e-6 * v)) / 2e-6)


def test_the_sheet_comes_to_rest():
    start = elastic.first_guess(POINTS)
    x = elastic.relax(elastic.Sheet(POINTS, TRIANGLES), constant(start, kg.vec2d)).numpy()
    assert np.linalg.norm(sheet_forces(start)) > 0.1 and np.linalg.norm(sheet_forces(x)) < 1e-6
    assert np.array_equal(np.delete(x, FREE, axis=0), np.delete(start, FREE, axis=0))


@pytest.mark.cpu_only
@pytest.mark.parametrize("cells", [4, 13, 50])
def test_the_mesh_covers_the_sheet(cells):
    areas = np.linalg.det(sides(*elastic.mesh(cells))) / 2
    holes = len(elastic.HOLES) * np.pi * elastic.RADIUS**2
    assert areas.min() > 0 and 0 < areas.sum() - (elastic.LENGTH - holes) < 0.3 / cells**2


@pytest.mark.cpu_only
def test_the_sheet_as_a_script(tmp_path):
    printed, picture = run(elastic, tmp_path, "--cells", "4")
    energies, forces = np.array(re.findall(r"energy (\S+) +force (\S+)", printed), float).T
    assert np.all(np.diff(energies) <= 0) and forces[0] > 0.1 and forces[-1] <= 1e-6
    at_rest, stretched = np.array_split(picture[30:, :, 0] > 150, [picture.shape[1] // 3], axis=1)
    assert at_rest.mean() < 0.03 < stretched.mean()  # Red stands for energy.


# The implicit solver


def temperature(conductivity, heat):
    """For a plate of 3 by 5 cells, whose sink is then the middle cell of its last row."""
    k, matrix, number = conductivity.ravel(), np.zeros((15, 15)), np.arange(15).reshape(3, 5)
    for first, second in ((number[1:], number[:-1]), (number[:, 1:], number[:, :-1])):
        for p, q in zip(first.flat, second.flat, strict=True):
            matrix[np.ix_([p, q], [p, q])] += 2 * k[p] * k[q] / (k[p] + k[q]) * np.array([[1, -1], [-1, 1]])
    matrix[12, 12] += 2 * k[12]
    return np.linalg.solve(matrix, heat.ravel()).reshape(3, 5)


@pytest.mark.heavy
def test_the_steady_state_and_its_derivatives(rng):
    *values, weights = rng.uniform(0.2, 1, (3, 3, 5))
    seeds, inputs = rng.randn(2, 3, 5), [parameter(value) for value in values]
    with kg.Tape() as tape:
        result = implicit.SteadyState.apply(*inputs, 1e-10)
    assert_close(result, temperature(*values), 1e-8)
    tape.backward(grads={result: weights})
    slopes = gradients(lambda *moved: np.sum(weights * temperature(*moved)), values)
    for array, slope in zip(inputs, slopes, strict=True):
        assert_close(array.grad, slope)
    with kg.FwdMode(param=inputs, seed=list(seeds)):
        result = implicit.SteadyState.apply(*inputs, 1e-10)
    ahead, behind = (temperature(*(values + step * seeds)) for step in (1e-6, -1e-6))
    assert_close(result.dual, (ahead - behind) / 2e-6)


@pytest.mark.cpu_only
def test_the_plate_as_a_script(tmp_path):
    printed, picture = run(implicit, tmp_path, "--size", "16", "--iterations", "8")
    before, after = map(float, re.findall(r"([\d.]+) degrees", printed))
    assert after < before / 4
    metal = np.hsplit(picture, 3)[1][24:-2, 2:-2, 0]
    assert abs((metal.mean() - 14) / (225 - 14) - implicit.METAL) < 0.02
    assert metal[-1, implicit.PIXELS // 2] > 200  # It reaches the sink.
