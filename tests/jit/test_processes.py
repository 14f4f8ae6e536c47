"""Each new process draws numbers of its own."""

import subprocess
import sys

import numpy as np
import pytest

import kerngrad as kg

pytestmark = pytest.mark.cpu_only

SCRIPT = """\
import multiprocessing, os
from concurrent.futures import ProcessPoolExecutor

def report(name):
    import kerngrad as kg

    noise = kg.func(lambda x: kg.random())
    first = kg.map(noise, kg.zeros(1)).item()
    kg.seed(5)
    print(name, first, kg.map(noise, kg.zeros(1)).item(), flush=True)

def fork(name):
    if (child := os.fork()) == 0:
        report(name)
        os._exit(0)
    os.waitpid(child, 0)

if __name__ == "__main__":
    if os.path.exists("/proc/self/stat"):
        fork("before-the-import")
    import kerngrad

    fork("fork")
    fork("fork")
    for method in ("spawn", "forkserver"):
        (child := multiprocessing.get_context(method).Process(target=report, args=[method])).start()
        child.join()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        pool.map(report, ["pool", "pool"], chunksize=1)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        executor.submit(report, "executor").result()
    report("parent")
"""


def test_a_child_has_its_own_stream_until_it_is_seeded(tmp_path):
    (script := tmp_path / "family.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600)
    names, first, seeded = np.transpose([line.split() for line in done.stdout.splitlines()])
    assert " ".join(names[-8:]) == "fork fork spawn forkserver pool pool executor parent", done.stderr
    assert (len(set(first)), len(set(seeded))) == (len(names), 1)
    kg.seed(0)
    assert float(first[-1]) == kg.map(lambda x: kg.random(), kg.zeros(1)).item()
