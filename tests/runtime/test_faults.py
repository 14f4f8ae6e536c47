"""Interrupts, processes, threads and memory. What could take a process down runs in one of its own."""

import gc
import os
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest

import kerngrad as kg
from kerngrad.compiler import codegen

PRELUDE = """
import gc, os, resource, signal, sys, threading, time
import numpy as np
import kerngrad as kg

@kg.kernel
def square(x: kg.Array[float], y: kg.Array[float]):
    i = kg.tid()
    y[i] = x[i] * x[i]

@kg.kernel
def spin(x: kg.Array[float], first: int):
    i = kg.tid()
    v = x[i]
    while i >= first and v == v:
        v = kg.sin(v)
    x[i] = v

def works():
    x, y = kg.full(100_000, 3.0, requires_grad=True), kg.zeros(100_000)
    with kg.Tape() as tape:
        square[len(x)](x, y)
    tape.backward(grads={y: x})
    return bool((y.numpy() == 9).all() and (x.grad.numpy() == 18).all())

def interrupted(action, ready=lambda: True):
    '''Whether Ctrl-C ends it. Left alone, it would outlast the test's deadline.'''
    def press():
        while not ready():
            time.sleep(0.01)
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press, daemon=True).start()
    try:
        action()
    except KeyboardInterrupt:
        return True
    except RuntimeError as error:  # Python 3.11 wraps what interrupts `__set_name__`, as in an import.
        if not isinstance(error.__cause__, KeyboardInterrupt):
            raise
        return True

def pages(field):
    gc.collect()
    return int(open("/proc/self/statm").read().split()[field]) * resource.getpagesize()
"""


@pytest.fixture
def run(tmp_path):
    def run(code, *options):
        (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(code))
        command = [sys.executable, "-W", "ignore::DeprecationWarning", *options, "script.py"]
        environment = {**os.environ, "KERNGRAD_NUM_THREADS": "3"}
        done = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=200, env=environment
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


@pytest.mark.cpu_only
def test_ctrl_c_stops_any_long_launch(run):
    run("""
        import contextlib

        @kg.kernel
        def count(total: kg.Array[float]):
            total[()] += 1.0

        @kg.kernel
        def nested(x: kg.Array[float], n: int):
            v = x[0]
            for a in range(n):
                for b in range(n):
                    for c in range(n):
                        v = v * v + 0.1
            x[0] = v

        @kg.kernel
        def chatter(n: int):
            while n:
                print(n)

        x, total = kg.ones(100_000), kg.zeros(())
        spin[len(x)](x, len(x)), count[1, 1, 1](total), nested[1](x, 1), chatter[1](0)
        assert interrupted(lambda: spin[len(x)](x, 0))
        for _ in range(4):  # Here the caller may be done, and waiting for a worker.
            assert interrupted(lambda: spin[len(x)](x, len(x) - 1))
        assert interrupted(lambda: count[10**6, 10**6, 10**6](total))
        assert interrupted(lambda: nested[1](x, 100_000))
        with contextlib.redirect_stdout(open(os.devnull, "w")):
            assert interrupted(lambda: chatter[1](1))
        assert works()
    """)


@pytest.mark.cpu_only
def test_ctrl_c_stops_backward_and_spoils_only_a_tape_that_was_recording(run):
    run("""
        @kg.func
        def same(v):
            return v

        @same.defvjp
        def _(v, g):
            while g > 1.0:
                g = 2.0 + kg.sin(g)
            return g

        @kg.kernel
        def through(x: kg.Array[float]):
            x[0] = same(x[0])

        x = kg.ones(1, requires_grad=True)
        with kg.Tape() as tape:
            through[1](x)
        tape.backward(grads={x: 1.0}, retain_graph=True)
        assert interrupted(lambda: tape.backward(grads={x: 2.0}, retain_graph=True))
        assert x.grad.item() == 1
        tape.backward(grads={x: 0.5})
        assert x.grad.item() == 1.5

        with kg.Tape() as tape:
            spin[1](x, 1), spin[1](x, 1)
            assert interrupted(lambda: spin[1](x, 0))
        try:
            tape.backward(grads={x: 1.0})
        except kg.GradientError as error:
            assert "a launch on this tape failed" in str(error) and works()
        else:
            sys.exit("no error")
    """)


@pytest.mark.cpu_only
def test_a_signal_handler_that_raises_nothing_leaves_the_launch_running(run):
    run("""
        @kg.kernel
        def wait(flag: kg.Array[int]):
            while kg.atomic_add(flag, 0, 0) == 0:
                pass
            flag[1] = 7

        wait[1](flag := np.ones(2, np.int32))
        flag[:] = 0
        signal.signal(signal.SIGALRM, lambda *_: works() and flag.put(0, 1))
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        wait[1](flag)
        assert flag.tolist() == [1, 7]
    """)


@pytest.mark.cpu_only
def test_the_compiler_works_after_ctrl_c_amid_the_definitions_of_its_ops(run):
    run("""
        import xdsl.irdl

        def interrupting(cls):
            if cls.name == "kernel.store":
                xdsl.irdl.irdl_op_definition = define
                raise KeyboardInterrupt
            return define(cls)

        @kg.kernel
        def compiled_by_no_other_test(x):
            x[0] = 2.0

        gc.disable()
        define, xdsl.irdl.irdl_op_definition = xdsl.irdl.irdl_op_definition, interrupting
        assert interrupted(lambda: compiled_by_no_other_test[1](kg.zeros(1)), ready=lambda: False)
        compiled_by_no_other_test[1](x := kg.zeros(1))
        assert x.item() == 2
    """)


@pytest.mark.cpu_only
def test_ctrl_c_stops_a_compile_at_any_stage(run):
    run("""
        import subprocess
        from kerngrad.compiler import codegen

        @kg.kernel
        def large(x: kg.Array[float], terms: int):
            v = x[kg.tid()]
            for k in kg.static(range(terms)):
                v = v * 0.5 + kg.exp(-v)
            x[kg.tid()] = v

        x, children, start = kg.ones(1), [], subprocess.Popen
        for _ in range(3):  # The first is still importing the compiler.
            assert interrupted(lambda: large[1](x, 4000))
        codegen.LARGE, subprocess.Popen = 0, lambda *a, **k: children.append(start(*a, **k)) or children[-1]
        assert interrupted(lambda: large[1](x, 300), ready=lambda: children)
        assert children[0].wait() != 0
        codegen.LARGE = 10**9
        assert x.item() == 1 and works()
    """)


def test_a_large_module_compiles_alike_in_a_process_of_its_own(monkeypatch):
    @kg.kernel
    def aside(x: kg.Array[float]):
        x[kg.tid()] = kg.exp(x[kg.tid()])

    monkeypatch.setattr(codegen, "LARGE", 0)
    monkeypatch.setattr("kerngrad.lowering.cpu.codegen.emit_object", None)
    aside[1](x := kg.ones(1))
    assert x.item() == pytest.approx(np.e)


@pytest.mark.cpu_only
def test_a_failure_stops_the_other_workers(run):
    run("""
        @kg.kernel
        def fail_or_spin(x: kg.Array[float]):
            i = kg.tid()
            assert i < len(x) // 2
            while x[i] > 0.0:
                x[i] = 1.0

        try:
            fail_or_spin[100_000](kg.ones(100_000))
        except kg.KernelError:
            assert works()
    """)


@pytest.mark.cpu_only
def test_a_child_works_though_other_threads_were_busy_at_the_fork(run):
    run("""
        def compile_for_ever():
            for n in range(10**9):
                @kg.kernel
                def fill(x):
                    x[0] = n
                fill[1](kg.zeros(1))

        x = kg.ones(100_000)
        assert works()
        spin[len(x)](x, len(x))
        for target in (compile_for_ever, lambda: spin[len(x)](x, 0)):
            threading.Thread(target=target, daemon=True).start()
        for _ in range(2):
            time.sleep(0.1)
            if (child := os.fork()) == 0:
                kg.kernel(lambda a: print(a[0]))[1](x)
                os._exit(not (works() and interrupted(lambda: spin[len(x)](kg.ones(len(x)), 0))))
            assert os.waitpid(child, 0)[1] == 0
    """)  # It also exits with both of those threads at work.


@pytest.mark.cpu_only
def test_a_child_works_though_another_thread_was_reading_a_signature(run):
    run("""
        reading = threading.Event()

        @kg.kernel
        def stuck(x: "reading.set() or time.sleep(1000)"):
            pass

        threading.Thread(target=lambda: stuck[1](0), daemon=True).start()
        reading.wait()
        if (child := os.fork()) == 0:
            signal.alarm(100)
            os._exit(not works())
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_many_threads_compile_and_launch_at_once():
    @kg.kernel
    def power(x: kg.Array[float], n: int):
        x[kg.tid()] **= kg.static(n)

    def work(n):
        barrier.wait()
        for _ in range(5):
            x = kg.full(40, 2.0, requires_grad=True)
            with kg.Tape() as tape:
                power[40](x, n)
            tape.backward(grads={x: 1.0})
            results.append((x.grad.numpy() == n * 2.0 ** (n - 1)).all())

    barrier, results = threading.Barrier(8), []
    threads = [threading.Thread(target=work, args=(2 + n % 3,)) for n in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 40


@pytest.mark.cpu_only
def test_running_out_of_memory_loses_nothing(run):
    run("""
        def refused(action):
            try:
                action()
            except MemoryError:
                return True

        assert works() and refused(lambda: kg.zeros((2**20, 2**20)))
        n = 25_000_000
        x, y = kg.full(n, 3.0, requires_grad=True), kg.zeros(n)
        x.grad[0] = 5.0
        with kg.Tape() as tape:
            square[n](x, y)
            loss = kg.sum(y)
        tape.backward(loss, retain_graph=True)
        resource.setrlimit(resource.RLIMIT_AS, (pages(0) + 6 * n, -1))  # room for one shadow of the two
        assert refused(lambda: tape.backward(loss, retain_graph=True))
        hoard = kg.empty(n)
        assert refused(lambda: x.fill(0))  # The tape would have to save it.
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        assert [a.numpy()[[0, -1]].tolist() for a in (x, y, x.grad)] == [[3, 3], [9, 9], [11, 6]]
        tape.backward(loss)
        assert x.grad.numpy()[[0, -1]].tolist() == [17, 12]
    """)


@pytest.mark.cpu_only
def test_more_elements_than_an_i32_counts():
    @kg.kernel
    def far(a: kg.Array[kg.u8], at: kg.Array[int], row: int):
        i = kg.tid()
        a[row, at[i]] = a[row - 1, 2**30 - 20 + i] + 1

    a = kg.zeros((5, 2**30), kg.u8)  # Only the pages that are touched take memory.
    a[3, -20:] = np.arange(20)
    far[20](a, kg.arange(20) * 10**6, 4)
    assert a[4, : 20 * 10**6 : 10**6].numpy().tolist() == list(range(1, 21))
    assert not a[0, : 20 * 10**6 : 10**6].numpy().any()


def test_an_axis_or_a_launch_too_long_is_refused():
    with pytest.raises(ValueError, match="too long for an i32"):
        kg.zeros(2**31, kg.u8)
    with pytest.raises(ValueError, match="too long for an i32"):
        kg.asarray(np.broadcast_to(np.uint8(0), 2**31))
    with pytest.raises(ValueError, match="2147483647"):
        kg.kernel(lambda: None)[2**31]


@pytest.mark.cpu_only
def test_memory_stays_flat(run):
    run("""
        x, y = kg.ones(64, requires_grad=True), kg.zeros(64)

        def launch(n):
            spin[64](y, 64 + n)

        def tape(n):
            with kg.Tape() as tape:
                square[64](x, y)
                square[64](y, y)
            tape.backward(grads={y: x})

        def redefine(n):
            @kg.kernel
            def again(y):
                y[0] = 1.0
            again[1](y)

        def recompile(n):
            @kg.kernel
            def anew(y):
                y[0] = n
            anew[1](y)

        for action, times in [(launch, 100_000), (tape, 10_000), (redefine, 1_000), (recompile, 40)]:
            for n in range(max(times // 10, 64)):  # until a JIT engine has filled up and been replaced
                action(times + n)
            before = pages(1)
            for n in range(times):
                action(n)
            assert (growth := pages(1) - before) < 2 << 20, (action.__name__, growth)
    """)


def test_a_view_or_an_export_keeps_its_memory():
    def parts():
        a = kg.full(100_000, 7.0)
        return a[5:8], kg.from_dlpack(a)[:3], np.asarray(a.to("cpu"))[:3], np.from_dlpack(a.to("cpu"))[:3]

    kept = parts()
    gc.collect()
    others = [kg.full(100_000, 1.0) for _ in range(8)]
    assert [np.asarray(each).tolist() for each in kept] == [[7] * 3] * 4 and others


@pytest.mark.cpu_only
def test_code_loads_where_the_free_pages_lie_far_apart(run):
    run("""
        import mmap
        from kerngrad.runtime.cpu import jit

        loads, load = [], jit.load
        jit.load = lambda *arguments: loads.append(arguments) or load(*arguments)
        spin[1](kg.ones(1), 1)

        def pages(count):
            return [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(count)]

        kept, runs = pages(5000), []  # These fill the holes that there are.
        for _ in range(40):
            kept.append(mmap.mmap(-1, 4 << 30, prot=0, flags=mmap.MAP_PRIVATE))
            runs.append(pages(600))
        for each in runs:
            each.pop().close()
        kept += [load(*arguments) for arguments in loads * 10]
        assert works()
    """)
