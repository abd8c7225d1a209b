"""The folder in which compiled code outlasts its process.

An entry is one file, named by a hash of its key and of everything else that compiled code depends
on. It appears whole or not at all, so processes need no lock. Loading an entry runs its code, so
only the user's own are read. Whatever goes wrong, the entry is just not there.
"""

import hashlib
import logging
import os
import pickle
import platform
import re
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
from jaxlib import xla_client

import mlpfit
from mlpfit.kernel.library import cores

MAX_BYTES = 100 * 2**20
"""Past this, the entries that were used longest ago are dropped."""
_MAX_SHARE = 1 / 4
"""The most of that which one entry may take."""
_BLOCK_BYTES = 4096
"""The least that a file takes of a disk."""
_OURS = re.compile(r"[0-9a-f]{64}\.(code|[0-9a-f]{32}\.tmp)")
"""An entry, or the draft of one. No other file is ever touched."""
_OFF = ("off", "0", "false", "none")
_CHECKSUM_BYTES = 32
_PROCESSORS = Path("/proc/cpuinfo")
_OF_PROCESSOR = ("model name", "flags", "CPU implementer", "CPU part", "Features")


def is_on() -> bool:
    """Hosts that compile together might wait for one that had found its code."""
    is_wanted = os.environ.get("MLPFIT_CACHE", "").strip().lower() not in _OFF
    return is_wanted and hasattr(os, "getuid") and jax.process_count() == 1


def read(key: bytes) -> Any:
    """The value that was written under this key, or None. The cache `is_on`."""
    with costing_only_time("read"), suppress(FileNotFoundError):
        path = _path_of(key)
        with path.open("rb") as file:
            _check_private(path, os.fstat(file.fileno()))
            checksum, content = file.read(_CHECKSUM_BYTES), file.read(MAX_BYTES)
        if checksum != _checksum(path, content):
            raise ValueError(f"{path} is damaged")
        with suppress(OSError):  # A folder that has become read-only is still of use.
            os.utime(path)
        return pickle.loads(content)
    return None


def write(key: bytes, value: object) -> None:
    """Keep a value that can be pickled. The cache `is_on`."""
    with costing_only_time("written"):
        path, content = _path_of(key), pickle.dumps(value)
        if len(content) > _MAX_SHARE * MAX_BYTES:
            raise ValueError(f"an entry of {len(content):,} bytes is too large")
        # Not `write_atomically`, which follows links and waits for the disk.
        draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        try:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(_checksum(path, content) + content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        _make_room(path.parent)


@contextmanager
def costing_only_time(doing: str) -> Iterator[None]:
    """A block whose failure is only logged, as the code can always be compiled afresh."""
    try:
        yield
    except Exception as error:
        logging.getLogger("mlpfit").info("The compile cache was not %s: %s", doing, error)


def _path_of(key: bytes) -> Path:
    named, caches = (
        os.environ.get(name, "").strip() for name in ("MLPFIT_CACHE", "XDG_CACHE_HOME")
    )
    folder = Path(named or Path(caches if os.path.isabs(caches) else "~/.cache", "mlpfit"))
    folder = folder.expanduser()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _check_private(folder, folder.stat())
    surroundings = _machine(), cores(), _flags(), sorted(jax.config.values.items())
    return folder / f"{hashlib.sha256(repr(surroundings).encode() + key).hexdigest()}.code"


def _check_private(path: Path, status: os.stat_result) -> None:
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"{path} must be your own, and writable by nobody else")


def _checksum(path: Path, content: bytes) -> bytes:
    """It takes in the name, so that one entry cannot pass for another."""
    return hashlib.sha256(path.name.encode() + content).digest()


def _make_room(folder: Path) -> None:
    entries = []
    for entry in os.scandir(folder):
        if _OURS.fullmatch(entry.name):
            with suppress(FileNotFoundError):  # Another process has dropped it.
                status = entry.stat(follow_symlinks=False)
                entries.append((status.st_mtime_ns, status.st_size, entry.path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += max(size, _BLOCK_BYTES)
        if total > MAX_BYTES:
            Path(path).unlink(missing_ok=True)


def _flags() -> object:
    """XLA reads its variables once. So those may since have changed, but its options have not."""
    options = xla_client.CompileOptions()
    _ = options.executable_build_options.debug_options  # Reading them fills them in.
    variables = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    return options.SerializeAsString(), variables


@cache
def _machine() -> str:
    """The software, processor and devices. A home may be shared by machines of many kinds."""
    processor = [platform.node()]  # Where it cannot be looked up, each host keeps to its own code.
    with suppress(OSError), _PROCESSORS.open() as file:
        first = file.read(2**14).split("\n\n")[0].splitlines()
        processor = [line for line in first if line.startswith(_OF_PROCESSOR)] or processor
    devices = [(device.device_kind, device.client.platform_version) for device in jax.devices()]
    versions = [package.__version__ for package in (mlpfit, jax, jaxlib, np)]
    system = platform.python_version(), platform.machine(), platform.libc_ver()
    return repr((versions, system, processor, devices))


def _stamp_of(*packages: str) -> str:
    """A hash that changes with any of their files, as one may be edited under the same version.

    It also has the versions of those that are loaded, whose files may have been replaced since.
    """
    versions = [getattr(sys.modules.get(name), "__version__", None) for name in packages]
    specs = filter(None, map(find_spec, packages))
    stamps = []
    for top in (top for spec in specs for top in spec.submodule_search_locations or ()):
        for folder, _, names in os.walk(top):
            for path in (os.path.join(folder, n) for n in names if n.endswith((".py", ".so"))):
                with suppress(OSError):
                    status = os.stat(path)
                    stamps.append((path, status.st_size, status.st_mtime_ns))
    return hashlib.sha256(repr((versions, sorted(set(stamps)))).encode()).hexdigest()


SOURCES = _stamp_of("mlpfit", "optax", "flax")
"""It stands for the Python that is traced. It is taken now, as a process may outlive an upgrade."""
