"""The disk cache of compiled code."""

import os
import shutil
import stat
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kerngrad as kg
from kerngrad.compiler import backend, codegen
from kerngrad.runtime import cache
from kerngrad.runtime.cpu import jit
from kerngrad.runtime.cpu.device import CPU

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[2]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNGRAD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_environment_chooses_the_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    monkeypatch.setenv("KERNGRAD_CACHE_DIR", "/chosen")
    assert cache.directory() == "/chosen"
    monkeypatch.setenv("KERNGRAD_CACHE_DIR", "")
    assert cache.directory() == "/xdg/kerngrad"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.directory() == "/home/me/.cache/kerngrad"


def test_keys_tell_their_parts_apart():
    keys = [cache.key(*parts) for parts in [(), ("",), ("ab",), ("a", "b"), ("b", "a"), ("ab", b"")]]
    assert len(set(keys)) == len(keys)
    assert cache.key("a", "b") in keys


def test_keys_follow_the_compilers_sources_but_not_their_location(tmp_path):
    package = tmp_path / "kerngrad"
    shutil.copytree(ROOT / "api", package)
    for layer in [path.parent.name for path in ROOT.glob("*/__init__.py") if path.parent.name != "api"]:
        shutil.copytree(ROOT / layer, package / layer, ignore=shutil.ignore_patterns("__pycache__"))

    def key():
        code = "from kerngrad.runtime import cache; print(cache.key('x'), end='')"
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
        return subprocess.check_output(
            [sys.executable, "-S", "-c", code], env=environment, cwd=tmp_path, text=True
        )

    assert key() == cache.key("x")
    with open(package / "passes" / "autodiff" / "__init__.py", "a") as file:
        file.write("\n")
    assert key() != cache.key("x")


def test_entries_are_private_and_come_back(folder):
    key = cache.key("entry")
    assert cache.load(key) is None
    for data in (b"", b"code"):
        cache.store(key, data)
        assert cache.load(key) == data
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b + b"!", lambda b: b[:-1] + b"?"]
)
def test_a_damaged_entry_is_a_miss(folder, damage):
    key = cache.key("entry")
    cache.store(key, b"code")
    (folder / key).write_bytes(damage((folder / key).read_bytes()))
    assert cache.load(key) is None


def test_an_entry_under_another_name_or_of_another_user_is_a_miss(folder, monkeypatch):
    cache.store(cache.key("a"), b"code")
    shutil.copy(folder / cache.key("a"), folder / cache.key("b"))
    assert cache.load(cache.key("b")) is None
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert cache.load(cache.key("a")) is None


def test_readers_never_see_half_an_entry(folder):
    key, versions = cache.key("entry"), [bytes([n]) * 200_000 for n in range(4)]

    def store_and_load(n):
        cache.store(key, versions[n % 4])
        return cache.load(key) in versions

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(store_and_load, range(100)))
    assert os.listdir(folder) == [key]


def test_a_folder_that_cannot_be_written_costs_one_warning(folder):
    folder.write_text("a file is in the way")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cache.store(cache.key("a"), b"code")
        cache.store(cache.key("b"), b"code")
    assert len(caught) == 1 and "KERNGRAD_CACHE_DIR" in str(caught[0].message)
    assert cache.load(cache.key("a")) is None


def test_the_folder_stays_within_its_limit_and_keeps_what_is_in_use(folder, monkeypatch):
    monkeypatch.setenv("KERNGRAD_CACHE_MB", "1")
    cache.store(cache.key("used"), b"code")
    (folder / "notes.txt").write_text("not ours")
    (abandoned := folder / f".{cache.key('killed')}.{'0' * 16}").write_bytes(b"half")
    for n in range(40):
        for path in folder.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 7200))
        assert cache.load(cache.key("used")) == b"code"
        cache.store(cache.key(str(n)), bytes(100_000))
        assert sum(path.stat().st_size for path in folder.iterdir()) < 1 << 20
    assert cache.load(cache.key("39")) and not cache.load(cache.key("0"))
    assert (folder / "notes.txt").exists() and not abandoned.exists()


def test_a_writer_that_is_killed_leaves_no_half_entry(folder):
    code = "from kerngrad.runtime import cache\n"
    code += "while True: cache.store('0' * 64, bytes(1 << 22)); print(flush=True)"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        time.sleep(0.02)
        writer.kill()
    assert cache.load("0" * 64) == bytes(1 << 22)


def test_code_for_another_cpu_is_not_used(folder, monkeypatch):
    def features_compiled_for():
        @kg.kernel
        def fill(x):
            x[0] = 1.0

        seen = []
        monkeypatch.setattr(backend, "generate", lambda *a: seen.append(a[1]) or codegen.generate(*a))
        fill[1](kg.zeros(1))
        return seen

    ours = CPU.target()
    assert features_compiled_for() == [ours] and features_compiled_for() == []
    other = ours._replace(architecture=ours.architecture.replace(jit.host().cpu, "generic"))
    monkeypatch.setattr(CPU, "target", lambda: other)
    assert features_compiled_for() == [other]


PROGRAM = """
import sys
import kerngrad as kg

POWER = {power}
{first}

@kg.struct
class Weights:
    {fields}

@kg.func
def term(x):
    return {factor} * x**POWER * Weights(1, 2).a

@kg.kernel
def total(x: kg.Array[float], loss: kg.Array[float]):
    loss[()] += term(x[kg.tid()])

x, loss = kg.full(100, 2.0, requires_grad=True), kg.zeros(())
with kg.Tape() as tape:
    total[100](x, loss)
tape.backward(loss)
print(round(loss.item()), round(x.grad[0].item()), "compiled" if "xdsl" in sys.modules else "cached")
"""


def run_program(folder, factor=1.0, power=2, fields="a: int; b: int", first="", warnings=0):
    script = folder.parent / "program.py"
    script.write_text(PROGRAM.format(factor=factor, power=power, fields=fields, first=first))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr.count("Warning"), bool(done.stderr)) == (0, warnings, bool(warnings))
    return done.stdout.strip()


def test_a_warm_process_imports_no_xdsl_and_damaged_entries_are_rebuilt(folder):
    assert run_program(folder) == "400 4 compiled"
    assert run_program(folder) == "400 4 cached"
    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert run_program(folder) == "400 4 compiled"
    assert run_program(folder) == "400 4 cached"


def test_editing_a_callee_a_global_or_a_struct_takes_effect(folder):
    assert run_program(folder) == "400 4 compiled"
    assert run_program(folder, factor=3.0) == "1200 12 compiled"
    assert run_program(folder, power=3).startswith("800 12")
    assert run_program(folder, fields="b: int; a: int") == "800 8 compiled"


def test_a_full_disk_costs_a_warning(folder):
    full = (
        "import resource; sys.dont_write_bytecode = True; resource.setrlimit(resource.RLIMIT_FSIZE, (9, 9))"
    )
    assert run_program(folder, first=full, warnings=1) == "400 4 compiled"
    assert not list(folder.iterdir())
