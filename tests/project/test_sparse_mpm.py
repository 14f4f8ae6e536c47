"""The sparse MPM example: in free flight its loss and gradient have closed forms."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

import kerngrad as kg

spec = importlib.util.spec_from_file_location("mpm", Path(__file__).parents[2] / "examples" / "sparse_mpm.py")
mpm = importlib.util.module_from_spec(spec)
spec.loader.exec_module(mpm)


@pytest.mark.heavy
def test_the_balls_fly_on_parabolas(monkeypatch, rng):
    monkeypatch.setattr(mpm, "BALL", 0.5 * (np.mgrid[:4, :4].reshape(2, -1).T - 1.5))
    steps, speeds = 3, rng.uniform(-0.4, 0.4, (3, 2))
    throws, loss = kg.array(speeds, kg.vec2, requires_grad=True), kg.zeros(())
    with kg.Tape(loss=loss):
        mpm.simulate(throws, loss, steps)
    off = mpm.STARTS + steps * speeds + steps * (steps + 1) / 2 * np.array([*mpm.GRAVITY]) - mpm.RINGS
    np.testing.assert_allclose(loss.item(), (off**2).sum() / 3, rtol=1e-5)
    np.testing.assert_allclose(throws.grad.numpy(), 2 * steps * off / 3, rtol=1e-3, atol=1e-3)
