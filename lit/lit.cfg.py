"""Configuration for `lit lit`. RUN lines may use `kopt`, `filecheck`, `not` and `%python`."""

import atexit
import importlib.util
import os
import shlex
import shutil
import sys
import tempfile

import lit.formats

config = globals()["config"]  # lit runs this file with `config` defined

config.name = "kerngrad"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".py"]
config.excludes = ["lit.cfg.py", "Inputs"]
config.test_source_root = os.path.dirname(os.path.abspath(__file__))

# Nothing is written into the tree, or into the user's code cache.
config.test_exec_root = tempfile.mkdtemp(prefix="kerngrad-lit-")
atexit.register(shutil.rmtree, config.test_exec_root, ignore_errors=True)
config.environment = {**os.environ, "KERNGRAD_CACHE_DIR": os.path.join(config.test_exec_root, "cache")}
if search_path := os.environ.get("PYTHONPATH"):
    config.environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, search_path.split(os.pathsep)))

# A tool that is installed beside lit runs as a module, so its script need not be on PATH.
python = shlex.quote(sys.executable)
for command, module in {"kopt": "kerngrad.compiler.kopt", "filecheck": "filecheck"}.items():
    if importlib.util.find_spec(module.partition(".")[0]):
        config.substitutions.append((rf"(?<![^\s|;&]){command}(?!\S)", f"{python} -m {module}"))
config.substitutions.append(("%python", python))
