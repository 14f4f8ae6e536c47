"""The examples run as a user would run them, at a small size, and reach the right answer."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

pytestmark = pytest.mark.cpu_only

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_inverse_renderer_recovers_the_scene(tmp_path):
    command = [sys.executable, EXAMPLES / "inverse_renderer.py", "--width", "60"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "100%" in done.stderr  # the progress bar

    rows = [np.array(re.findall(r"-?\d+\.\d+", line), float) for line in done.stdout.splitlines()[1:-1]]
    start, recovered, true = np.hstack([row.reshape(3, -1) for row in rows])
    assert len(true) == 5 * 5 + 6  # five materials and a light
    assert np.median(abs(start - true)) > 0.2
    np.testing.assert_allclose(recovered, true, atol=0.01)

    with Image.open(tmp_path / "build" / "inverse_renderer.png") as picture:
        below_titles = np.asarray(picture, float)[16:]
    start, recovered, target = (panel[:, 3:-3] for panel in np.hsplit(below_titles, 3))
    assert abs(start - target).mean() > 10
    assert abs(recovered - target).mean() < 0.5


def test_the_eikonal_penalty_makes_the_field_a_distance():
    command = [sys.executable, EXAMPLES / "eikonal.py", "--iterations", "60", "--batch", "128"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    distance, slope = np.array(re.findall(r"\d+\.\d+", done.stdout), float).reshape(-1, 2).T
    assert len(distance) == 11 and distance[-1] < 0.25 * distance[0] and slope[-1] < 0.08


def test_the_network_in_a_kernel_fits_a_picture(tmp_path):
    y, x = np.mgrid[:24, :40] / 6
    target = np.uint8(127 + 100 * np.stack([np.sin(x), np.cos(y), np.sin(x + y)], axis=-1))
    Image.fromarray(target).save(tmp_path / "waves.png")
    command = [sys.executable, EXAMPLES / "neural_image.py", "--image", "waves.png", "--steps", "300"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "100%" in done.stderr

    with Image.open(tmp_path / "build" / "neural_image.png") as picture:
        early, fitted, shown = (panel[24:-2, 2:-2] for panel in np.hsplit(np.asarray(picture, float), 3))
    np.testing.assert_array_equal(shown, target)
    assert abs(early - target).mean() > 20 and abs(fitted - target).mean() < 3
