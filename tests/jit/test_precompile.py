"""Compiles on other cores: they change no result and no error, and leave nothing behind."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest

import kerngrad as kg
from kerngrad.jit.program import Program
from kerngrad.protocol.requests import Adjoint, CodeOf
from kerngrad.runtime import background, cache, servers


def wait_until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def finish_tasks():
    wait_until(lambda: not background.pending())


@pytest.fixture
def compiled_here(monkeypatch, tmp_path):
    """With an empty cache and a server for any task: the kernels whose adjoints this process compiles."""
    monkeypatch.setenv("KERNGRAD_COMPILE_SERVERS", "1")
    monkeypatch.setenv("KERNGRAD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(background, "WORTH_A_SERVER", 0)
    names, compile = [], Program.get_uncached

    def noting(program, query):
        if isinstance(query, CodeOf) and isinstance(query.variant, Adjoint):
            names.append(program.interface.name)
        return compile(program, query)

    monkeypatch.setattr(Program, "get_uncached", noting)
    return names


def kernels():
    @kg.kernel
    def cube(x: kg.Array[float], y: kg.Array[float]):
        i = kg.tid()
        y[i] = x[i] * x[i]
        y[i] *= x[i]

    @kg.kernel
    def both(x: kg.Array[float], first: kg.Array[float], second: kg.Array[float]):
        i = kg.tid()
        first[i], second[i] = 2.0 * x[i], 3.0 * x[i]

    @kg.kernel
    def rank(x: kg.Array[float], count: kg.Array[int], y: kg.Array[float]):
        y[kg.atomic_add(count, 0, 1)] = 5.0 * x[kg.tid()]

    return cube, both, rank


@pytest.mark.parametrize("deterministic", [False, True])
def test_adjoints_are_compiled_while_the_forward_pass_runs(compiled_here, deterministic):
    cube, _, rank = kernels()
    x, y, z = kg.array([1.0, 2.0, 3.0], requires_grad=True), kg.zeros(3), kg.zeros(3)
    kg.set_deterministic(deterministic)
    try:
        with kg.Tape() as tape:
            cube[3](x, y)
            rank[3](y, kg.zeros(1, int), z)  # Its adjoint takes residuals.
            finish_tasks()
        tape.backward(grads={z: 1.0})
    finally:
        kg.set_deterministic(False)
    assert x.grad.numpy().tolist() == [15, 60, 135] and compiled_here == []


def test_a_wrong_guess_is_not_used(compiled_here):
    x, first, second = kg.ones(3, requires_grad=True), kg.zeros(3), kg.zeros(3)
    with kg.Tape() as tape:
        kernels()[1][3](x, first, second)
        finish_tasks()
    tape.backward(grads={second: 1.0})
    assert x.grad.numpy().tolist() == [3, 3, 3] and compiled_here == ["both"]


def test_the_guess_for_a_later_step_replaces_that_for_the_first(compiled_here, monkeypatch):
    @kg.kernel
    def step(x: kg.Array[float], rate: kg.Array[float], new: kg.Array[float]):
        new[0] = x[0] + 2.0 * rate[0]

    submitted, rate = [], kg.ones(1, requires_grad=True)
    monkeypatch.setattr(background.Task, "submit", lambda task, _: submitted.append(task))
    monkeypatch.setattr(background, "cancel", lambda tasks: [*map(submitted.remove, tasks)])
    states = [kg.zeros(1) for _ in range(4)]
    with kg.Tape() as tape:
        step[1](states[0], rate, states[1])
        first = submitted[-1]
        for n in (1, 2):
            step[1](states[n], rate, states[n + 1])
    assert first not in submitted and submitted
    tape.backward(states[3])
    assert rate.grad.item() == 6


def test_a_cache_hit_gives_a_server_nothing_to_do(compiled_here, monkeypatch):
    for _ in range(2):
        x, y = kg.full(3, 2.0, requires_grad=True), kg.zeros(3)
        with kg.Tape() as tape:
            kernels()[0][3](x, y)
            finish_tasks()
        tape.backward(grads={y: 1.0})
        assert x.grad.numpy().tolist() == [12, 12, 12] and compiled_here == []
        monkeypatch.setattr(background, "Task", None)


def test_a_refusal_comes_from_backward_at_its_line(compiled_here):
    @kg.kernel
    def twiddle(x: kg.Array[float], y: kg.Array[float]):
        y[0] = kg.bit_cast(kg.bit_cast(x[0], kg.i32) * 3, kg.f32)

    x, y = kg.ones(1, requires_grad=True), kg.zeros(1)
    with kg.Tape() as tape:
        twiddle[1](x, y)
        finish_tasks()
    with pytest.raises(kg.GradientError, match=r"y\[0\] = kg.bit_cast"):
        tape.backward(y)


def test_the_cache_need_not_be_writable(compiled_here, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KERNGRAD_CACHE_DIR", str(tmp_path / "file" / "cache"))
    x, y = kg.full(3, 2.0, requires_grad=True), kg.zeros(3)
    with pytest.warns(RuntimeWarning, match="cannot write its code cache"):
        with kg.Tape() as tape:
            kernels()[0][3](x, y)
            finish_tasks()
        tape.backward(grads={y: 1.0})
    assert x.grad.numpy().tolist() == [12, 12, 12] and compiled_here == []


@pytest.mark.cpu_only
def test_a_server_leaves_its_entries_to_the_client(compiled_here):
    key = cache.key("made by a server")
    (task := background.Task(1, os.getpid, cache.store, key, b"code")).submit(1)
    finish_tasks()
    assert cache.load(key) is None
    task.result()
    assert cache.load(key) == b"code"


@pytest.mark.cpu_only
def test_a_server_with_other_sources_does_nothing(compiled_here, monkeypatch):
    tasks = [background.Task(1, os.getpid, abs, -1)]
    monkeypatch.setattr(cache, "_compiler_digest", lambda: b"as they were at the import")
    tasks.append(background.Task(1, os.getpid, abs, -1))
    for task in tasks:
        task.submit(1)
    finish_tasks()
    assert [task.result() for task in tasks] == [1, None]


@pytest.mark.cpu_only
def test_a_cancelled_task_makes_way_for_the_next(compiled_here):
    endless, short = background.Task(2, os.getpid, time.sleep, 1000), background.Task(1, os.getpid, abs, -1)
    endless.submit(1), short.submit(1)
    wait_until(lambda: endless in background._begun)
    wait_until(lambda: background.cancel([endless]) or not background.pending())
    assert endless.result() is None and short.result() in (1, None)


@pytest.mark.cpu_only
def test_one_thread_means_no_server(monkeypatch):
    monkeypatch.delenv("KERNGRAD_COMPILE_SERVERS", raising=False)
    assert [background.capacity(threads) for threads in (1, 2, 64)] == [0, 1, 3]
    monkeypatch.setattr(sys, "executable", "/usr/bin/blender")
    assert background.capacity(2) == 0 and servers.call_interruptibly(abs, -1) is None
    monkeypatch.setenv("KERNGRAD_COMPILE_SERVERS", "many")
    with pytest.raises(ValueError, match="KERNGRAD_COMPILE_SERVERS must be a whole number"):
        background.capacity(2)


PRELUDE = """
import os, signal, sys, threading, time
import kerngrad as kg
from kerngrad.runtime import background

signal.signal(signal.SIGPIPE, signal.SIG_DFL)
(endless := background.Task(1, os.getpid, time.sleep, 1000)).submit(1)
while endless not in background._begun:
    time.sleep(0.01)
print(server := background._begun[endless].process.pid, flush=True)
"""

ENDINGS = {
    "exit": "",
    "kill": "os.kill(os.getpid(), signal.SIGKILL)",
    "ctrl_c": """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.killpg, [0, signal.SIGINT]).start()
        try:
            endless.result()
        except KeyboardInterrupt:
            assert endless.result() is None
    """,
    "dead_server": """
        os.kill(server, signal.SIGKILL)
        assert endless.result() is None
        assert kg.sum(kg.array([1.0, 2.0])).item() == 3
    """,
    "fork": """
        if not (child := os.fork()):
            assert endless.result() is None
            (own := background.Task(1, os.getpid, os.getppid)).submit(1)
            while background.pending():
                time.sleep(0.01)
            sys.exit(own.result() != os.getpid())
        assert os.waitpid(child, 0)[1] == 0 and background.pending() == [endless]
    """,
}


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


@pytest.mark.cpu_only
@pytest.mark.parametrize("ending", ENDINGS)
def test_no_server_outlives_its_client(ending):
    script = PRELUDE + textwrap.dedent(ENDINGS[ending])
    command = [
        sys.executable,
        "-W",
        "error::ResourceWarning",
        "-W",
        "ignore::DeprecationWarning",
        "-c",
        script,
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, start_new_session=True)
    assert (done.returncode, done.stderr) == (-signal.SIGKILL if ending == "kill" else 0, "")
    wait_until(lambda: not is_running(int(done.stdout)))


FORK = """
import os
import kerngrad as kg
from kerngrad.runtime.cpu import jit, pool

jit.compile_ahead(pool.usual_code())
child = os.fork()
assert kg.sum(kg.ones(100) * 3).item() == 300
os._exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.cpu_only
def test_a_process_may_fork_while_native_code_is_compiled(tmp_path):
    env = os.environ | {"KERNGRAD_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", FORK], env=env, timeout=120, check=True)


@pytest.mark.cpu_only
def test_servers_share_the_parts_of_a_distributed_adjoint(compiled_here, monkeypatch, rng):
    @kg.kernel
    def product(a: kg.Array[float], b: kg.Array[float], y: kg.Array[float]):
        i, j = kg.tid()
        total = 0.0
        for k in range(a.shape[1]):
            total += a[i, k] * b[k, j]
        y[i, j] = total

    def noting(task, limit, submit=background.Task.submit):
        submitted.append(b"_code_in_server" in task._request)
        submit(task, limit)
        if submitted[-1]:  # Otherwise this process would take it back.
            finish_tasks()

    submitted, (a, b, seed) = [], rng.randint(-3, 4, (3, 131, 131)).astype("f")
    monkeypatch.setattr(background.Task, "submit", noting)
    x, w, y = kg.array(a, requires_grad=True), kg.array(b, requires_grad=True), kg.zeros((131, 131))
    with kg.Tape() as tape:
        product[131, 131](x, w, y)
    tape.backward(grads={y: kg.array(seed)})
    assert (x.grad.numpy() == seed @ b.T).all() and (w.grad.numpy() == a.T @ seed).all()
    assert sum(submitted) > 1
