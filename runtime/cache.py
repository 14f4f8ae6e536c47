"""The disk cache of compiled code: one checksummed file per entry.

The cache is only ever a short cut. An entry that is missing, damaged or somebody else's is a miss,
and a folder that cannot be written costs one warning. When it outgrows its limit, the entries that have
gone unused for longest are deleted.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
import re
import time
import warnings
from collections.abc import Iterator

_LAYERS = (
    *("language", "protocol", "dialects", "frontend", "passes", "lowering"),
    *("runtime", "compiler", "arrays", "jit", "autograd"),
)
_CHECKSUM_BYTES = 32
_SETTINGS = "KERNGRAD_OPTIMIZE", "KERNGRAD_INLINE"
"""The environment variables that change what the passes make of a kernel."""
_DEFAULT_MB = 1024
_BLOCK = 4096
_HOUR = 3600
_OURS = r"[0-9a-f]{64}|\.[0-9a-f]{64}\.[0-9a-f]{16}"
"""Matches the names of entries and their drafts. The user may have chosen a folder with other files in it."""
_unwritable: set[str] = set()

withheld: dict[str, bytes] | None = None
"""In a compile server, all entries that it has made. Its client stores them."""


def directory() -> str:
    """The cache's folder, according to the environment as it is now."""
    if chosen := os.environ.get("KERNGRAD_CACHE_DIR"):
        return os.path.expanduser(chosen)
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kerngrad")


def key(*parts: str | bytes) -> str:
    """The name of the entry for these inputs and this very compiler."""
    digest = hashlib.sha256(_compiler_digest() + repr([*map(os.environ.get, _SETTINGS)]).encode())
    for part in parts:
        data = part.encode("utf-8", "surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


def load(key: str) -> bytes | None:
    """What was stored under the key, or None."""
    if withheld and key in withheld:
        return withheld[key]
    try:
        with open(os.path.join(directory(), key), "rb") as file:
            # Entries are machine code that we will run, and the folder may be a shared one.
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid():
                return None
            if status.st_mtime < time.time() - _HOUR:
                with contextlib.suppress(OSError):
                    os.utime(file.fileno())
            checksum, data = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return data if checksum == _checksum(key, data) else None


def has(key: str) -> bool:
    """Whether there is an entry under the key, which may yet turn out to be damaged."""
    return os.path.exists(os.path.join(directory(), key))


def store(key: str, data: bytes) -> None:
    """Store an entry. Readers, in any process, see all of it or none."""
    if withheld is not None:
        withheld[key] = data
        return
    folder = directory()
    draft = os.path.join(folder, f".{key}.{os.urandom(8).hex()}")
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(_checksum(key, data) + data)
        os.replace(draft, os.path.join(folder, key))
        # Listing the folder is slow, so it is done about once for each 50th of the limit that is written.
        if int.from_bytes(os.urandom(8)) % (limit := _limit()) < 50 * (len(data) + _BLOCK):
            _prune(folder, limit)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        if folder not in _unwritable:
            _unwritable.add(folder)
            warnings.warn(
                f"kerngrad cannot write its code cache in {folder} ({error.strerror}), so each process will "
                "compile its kernels again. Set KERNGRAD_CACHE_DIR to a writable folder.",
                RuntimeWarning,
                stacklevel=2,
            )


def _limit() -> int:
    setting = os.environ.get("KERNGRAD_CACHE_MB", "").strip() or str(_DEFAULT_MB)
    if not setting.isdecimal() or not int(setting):
        raise ValueError(f"KERNGRAD_CACHE_MB must be a positive whole number, not {setting!r}")
    return int(setting) << 20


def _prune(folder: str, limit: int) -> None:
    """Keep the latest entries, up to three quarters of the limit. Other processes may be doing the same."""
    found = []
    for entry in os.scandir(folder):
        with contextlib.suppress(OSError):
            if re.fullmatch(_OURS, entry.name):
                found.append((entry.stat().st_mtime, entry.stat().st_size + _BLOCK, entry.path))
    room = limit * 3 // 4
    for _, size, path in sorted(found, reverse=True):
        if (room := room - size) < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


@functools.cache
def _compiler_digest() -> bytes:
    """A digest of kerngrad's sources and of the versions of xDSL and llvmlite. It imports none of them."""
    digest = hashlib.blake2b(f"{_version('xdsl')} {_version('llvmlite')}".encode())
    # In an editable install the layers are not inside the package's folder, so each is located by itself.
    for package in ("kerngrad", *(f"kerngrad.{layer}" for layer in _LAYERS)):
        for path in _sources(_folder(package)):
            with open(path, "rb", buffering=0) as file:
                digest.update(f"{os.path.basename(path)} {len(source := file.read())} ".encode() + source)
    return digest.digest()


def _sources(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".pyc", ".ll")) and entry.is_file():
            yield entry.path
        elif entry.is_dir() and entry.name not in ("__pycache__", *_LAYERS):
            yield from _sources(entry.path)


def _folder(package: str) -> str:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    return os.path.dirname(spec.origin)


def _version(package: str) -> str:
    # The name of the metadata folder tells, and importing importlib.metadata costs more than a cache hit.
    neighbours = os.listdir(os.path.dirname(_folder(package)))
    found = [name for name in neighbours if name.startswith(f"{package}-") and name.endswith(".dist-info")]
    if len(found) == 1:
        return found[0].removeprefix(f"{package}-").removesuffix(".dist-info")
    from importlib import metadata

    return metadata.version(package)
