"""The examples that use several processes give what one process does."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.cpu_only

EXAMPLES = Path(__file__).parents[2] / "examples"


def numbers(*arguments):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=600, env=environment
    )
    assert done.returncode == 0, done.stderr
    return np.array(re.findall(r"-?\d+\.\d+", done.stdout), float)


def test_data_parallel_training_matches_one_process():
    command = EXAMPLES / "train_controller.py", "--iterations", "75", "--batch", "32"
    alone = numbers(*command)
    assert len(alone) == 4 and alone[-1] < 0.15 * alone[0]
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"
    together = numbers(*torchrun, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", *command)
    np.testing.assert_allclose(together, alone, atol=1e-7)


def test_a_sweep_on_dask_matches_one_process_and_numpy():
    def energy(damping):
        angle, speed = np.linspace(0.1, 2.0, 1000), 0.0
        for _ in range(400):
            speed = speed - 0.01 * (np.sin(angle) + damping[:, None] * speed)
            angle = angle + 0.01 * speed
        return (0.5 * speed**2 + 1 - np.cos(angle)).mean(1)

    alone, together = (numbers(EXAMPLES / "dask_sweep.py", "--workers", count) for count in "02")
    np.testing.assert_allclose(together, alone, atol=2e-10)
    damping = np.linspace(0.5, 3.0, 6)
    slope = (energy(damping + 1e-5) - energy(damping - 1e-5)) / 2e-5
    np.testing.assert_allclose(together, np.c_[damping, energy(damping), slope].ravel(), atol=1e-8)
