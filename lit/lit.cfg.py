"""Configuration for `lit lit`. RUN lines may use `kopt`, `filecheck`, `not` and `%python`."""

import atexit
import importlib.util
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile

import lit.formats

config = globals()["config"]  # lit runs this file with `config` defined

config.name = "kerngrad"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".py"]
config.excludes = ["lit.cfg.py", "forkserver.py", "Inputs"]
config.test_source_root = os.path.dirname(os.path.abspath(__file__))

# Nothing is written into the tree, or into the user's code cache.
config.test_exec_root = tempfile.mkdtemp(prefix="kerngrad-lit-")
atexit.register(shutil.rmtree, config.test_exec_root, ignore_errors=True)
config.environment = {**os.environ, "KERNGRAD_CACHE_DIR": os.path.join(config.test_exec_root, "cache")}
if search_path := os.environ.get("PYTHONPATH"):
    config.environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, search_path.split(os.pathsep)))

forkserver = os.path.join(config.test_source_root, "forkserver.py")
with socket.socket(socket.AF_UNIX) as listener:
    listener.bind(address := os.path.join(config.test_exec_root, "socket"))
    listener.listen()
    server = subprocess.Popen(
        [sys.executable, "-P", forkserver], stdin=listener, stdout=subprocess.DEVNULL, env=config.environment
    )
atexit.register(server.kill)

# A tool that is installed beside lit runs as a module, so its script need not be on PATH.
run_module = shlex.join([sys.executable, "-IS", forkserver, address])
for command, module in {"kopt": "kerngrad.compiler.kopt", "filecheck": "filecheck"}.items():
    if importlib.util.find_spec(module.partition(".")[0]):
        config.substitutions.append((rf"(?<![^\s|;&]){command}(?!\S)", f"{run_module} {module}"))
config.substitutions.append(("%python", shlex.quote(sys.executable)))
