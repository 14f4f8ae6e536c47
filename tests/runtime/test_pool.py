"""The native thread pool, driven by small jobs written in LLVM IR."""

import ctypes
import os
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from kerngrad.language.types import f32, f64
from kerngrad.runtime.cpu import jit, pool

pytestmark = pytest.mark.cpu_only

JOBS = """
; arguments: hits, count, failing item. Takes one item at a time and adds 1 to its entry in hits.
define i32 @visit(ptr %arguments, ptr %context, i64 %worker, i64 %workers) {
entry:
  %fields = load { ptr, i64, i64 }, ptr %arguments
  %hits = extractvalue { ptr, i64, i64 } %fields, 0
  %count = extractvalue { ptr, i64, i64 } %fields, 1
  %failing = extractvalue { ptr, i64, i64 } %fields, 2
  br label %take
take:
  %taker = load ptr, ptr %context
  %k = call i64 %taker(ptr %context, i64 %count)
  %more = icmp sge i64 %k, 0
  br i1 %more, label %item, label %done
item:
  %hit = getelementptr i64, ptr %hits, i64 %k
  atomicrmw add ptr %hit, i64 1 monotonic
  %fails = icmp eq i64 %k, %failing
  br i1 %fails, label %fail, label %take
fail:
  ret i32 7
done:
  ret i32 0
}

; arguments: arrivals, failing worker. Marks its arrival and counts itself in the word after the last, then
; waits until every worker has come. The pool's threads also touch the far end of 12 MB of stack.
declare i32 @sched_yield()
define i32 @meet(ptr %arguments, ptr %own, i64 %worker, i64 %workers) {
entry:
  %fields = load { ptr, i64 }, ptr %arguments
  %arrivals = extractvalue { ptr, i64 } %fields, 0
  %failing = extractvalue { ptr, i64 } %fields, 1
  %pooled = icmp ne i64 %worker, 0
  %bytes = select i1 %pooled, i64 12000000, i64 1
  %stack = alloca i8, i64 %bytes
  store volatile i8 1, ptr %stack
  %arrival = getelementptr i64, ptr %arrivals, i64 %worker
  atomicrmw add ptr %arrival, i64 1 monotonic
  %counter = getelementptr i64, ptr %arrivals, i64 %workers
  atomicrmw add ptr %counter, i64 1 monotonic
  br label %wait
wait:
  call i32 @sched_yield()
  %present = load atomic i64, ptr %counter monotonic, align 8
  %all = icmp eq i64 %present, %workers
  br i1 %all, label %done, label %wait
done:
  %fails = icmp eq i64 %worker, %failing
  %status = zext i1 %fails to i32
  ret i32 %status
}
"""
LIBRARY = jit.load_ir([JOBS], "visit", "meet")
Job = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 2)
Take = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)


def visit(count, workers, failing=-1):
    hits = np.zeros(count, np.int64)
    arguments = struct.pack("Pqq", hits.ctypes.data, count, failing)
    return pool.run(LIBRARY.address("visit"), arguments, workers), hits


def meet(workers, failing=-1):
    arrivals = np.zeros(workers + 1, np.int64)
    arguments = struct.pack("Pq", arrivals.ctypes.data, failing)
    return pool.run(LIBRARY.address("meet"), arguments, workers), arrivals[:workers]


def python(code, **environment):
    """Run code in a new process that has this file's jobs, and return what it prints."""
    done = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", f"from test_pool import *\n{code}"],
        cwd=Path(__file__).parent,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_every_item_is_done_once(workers):
    for count in [0, 1, 1000, 50_000] * 20:
        participants, hits = visit(count, workers)
        assert 1 <= participants <= workers
        assert (hits == 1).all()


@pytest.mark.parametrize("pause", [0.0, 0.05], ids=["spinning", "asleep"])
def test_workers_come_and_get_dense_numbers(pause):
    for workers in (6, 2, 4, 6):
        time.sleep(pause)
        participants, arrivals = meet(workers)
        assert participants == workers
        assert (arrivals == 1).all()


def test_a_failure_negates_the_result_of_that_job_only():
    assert visit(10, 1, failing=3)[0] == -1
    assert meet(3, failing=0)[0] == -3
    assert meet(3, failing=2)[0] == -3
    assert meet(3)[0] == 3


def test_python_threads_can_launch_at_once():
    results = []

    def launch():
        results.extend((visit(5000, 3)[1] == 1).all() for _ in range(100))

    threads = [threading.Thread(target=launch) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 400


def test_a_job_that_finds_the_pool_busy_runs_inline():
    inner = []

    @Job
    def job(arguments, context, worker, workers):
        if worker == 0:
            inner.append(meet(4)[0])
        return 0

    pool.run(ctypes.cast(job, ctypes.c_void_p).value, b"", 2)
    assert inner == [1]


def test_a_worker_takes_its_own_share_first_and_every_other_job_runs_backward():
    orders = []

    @Job
    def job(arguments, context, worker, workers):
        take = Take(ctypes.c_size_t.from_address(context).value)
        if worker == 0:
            orders.append([take(context, 7) for _ in range(9)])
        return 0

    for workers in (1, 1, 2, 2):
        pool.run(ctypes.cast(job, ctypes.c_void_p).value, b"", workers)
    rising, falling = [0, 1, 2, 3, 4, 5, 6, -1, -1], [2, 1, 0, 6, 5, 4, 3, -1, -1]
    assert orders[:2] == [rising, rising]
    assert sorted(orders[2:]) == [rising, falling]


def test_a_launcher_joins_its_arguments_and_follows_the_number_of_threads():
    seen = set()

    @Job
    def job(arguments, context, worker, workers):
        seen.add((ctypes.string_at(arguments, 12), workers))
        return 0

    launch = pool.launcher(ctypes.cast(job, ctypes.c_void_p).value, 3, b"head", job)
    try:
        for threads in (2, 1, 8):
            pool.set_num_threads(threads)
            launch([SimpleNamespace(descriptor=b"ab"), SimpleNamespace(descriptor=b"cd")], b"tail", None)
    finally:
        pool.set_num_threads(None)
    assert seen == {(b"headabcdtail", workers) for workers in (2, 1, 3)}


def test_a_launch_leaves_reference_counts_as_they_were():
    @Job
    def job(arguments, context, worker, workers):
        return 0

    owner, view, scalars = object(), SimpleNamespace(descriptor=os.urandom(8)), os.urandom(8)
    objects = [owner, view, view.descriptor, scalars]
    before = list(map(sys.getrefcount, objects))
    launch = pool.launcher(ctypes.cast(job, ctypes.c_void_p).value, 1, b"head", owner)
    assert list(map(sys.getrefcount, objects)) == [before[0] + 1, *before[1:]]
    header = launch.__self__
    headers = sys.getrefcount(header)
    for views in ([], [view], [view, view]):
        assert launch(views, scalars) == 1
        with pytest.raises(AttributeError, match="descriptor"):
            launch([*views, None], scalars)
        with pytest.raises(TypeError):
            launch(views, None)
    assert sys.getrefcount(header) == headers
    del launch, views
    assert list(map(sys.getrefcount, objects)) == before


def test_an_idle_pool_uses_no_cpu():
    code = "meet(4); time.sleep(1); t = time.process_time(); time.sleep(0.5); print(time.process_time() - t)"
    assert float(python(code, OPENBLAS_NUM_THREADS="1")) < 0.05


def test_a_forked_child_gets_a_pool_of_its_own():
    code = """
meet(3)
if (child := os.fork()) == 0:
    jit.load_ir(["define void @f() { ret void }"], "f")
    os._exit(meet(4)[0])
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), meet(3)[0])
"""
    assert python(code) == "4 3"


def test_the_process_exits_cleanly_while_workers_spin():
    assert python("print(meet(8)[0])") == "8"


def test_the_number_of_threads():
    default = pool.num_threads()
    try:
        pool.set_num_threads(3)
        assert pool.num_threads() == 3
        with pytest.raises(ValueError, match="from 1"):
            pool.set_num_threads(0)
        with pytest.raises(TypeError):
            pool.set_num_threads(2.5)
    finally:
        pool.set_num_threads(None)
    assert pool.num_threads() == default
    assert python("print(pool.num_threads())", KERNGRAD_NUM_THREADS="5") == "5"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no CPU affinity")
def test_the_default_respects_affinity():
    code = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(pool.num_threads())"
    assert python(code, KERNGRAD_NUM_THREADS="") == "1"


def test_cgroup_quotas(tmp_path):
    for name, text in {
        "cpu.max": "max 100000",
        "a/cpu.max": "250000 100000",
        "a/b/cpu.max": "800000 100000",
        "cpu/cpu.cfs_quota_us": "-1",
        "cpu/cpu.cfs_period_us": "100000",
        "cpu/c/cpu.cfs_quota_us": "50000",
        "cpu/c/cpu.cfs_period_us": "100000",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(pool.cgroup_quotas(tmp_path, "0::/a/b\n")) == [3, 8]
    assert list(pool.cgroup_quotas(tmp_path, "5:memory:/a\n4:cpu,cpuacct:/c\n")) == [1]
    assert list(pool.cgroup_quotas(tmp_path, "0::/missing\n")) == []


@pytest.mark.parametrize("scalar", [f32, f64], ids=["f32", "f64"])
@pytest.mark.parametrize("count, copies, workers", [(0, 2, 1), (5, 1, 1), (64, 3, 1), (20_003, 4, 3)])
def test_merge(scalar, count, copies, workers):
    rng = np.random.default_rng(count)
    scratch = rng.integers(-9, 9, (copies, count + 3)).astype(np.float64)
    scratch[:, 8:16] = 0.0
    scratch[:, 20::11] = 0.0
    scratch[0, 3:4] = np.nan
    sums, beyond = scratch[:, :count].sum(0), scratch[:, count:].copy()
    target = np.append(np.where(sums == 0, -0.0, 0.5), 1.0).astype(scalar.numpy)

    pool.merge(target.ctypes.data, scalar, count, scratch.ctypes.data, scratch.strides[0], copies, workers)

    np.testing.assert_array_equal(target, np.append(np.where(sums == 0, 0.0, sums + 0.5), 1.0))
    assert np.signbit(target[:count][sums == 0]).all()  # adding 0.0 would have cleared the sign
    assert not scratch[:, :count].any()
    np.testing.assert_array_equal(scratch[:, count:], beyond)
