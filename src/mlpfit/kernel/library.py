"""The shared library that is built from `native`: its records, loading it, and choosing from it.

The choice is the machine's fastest instruction set, or the one that `MLPFIT_KERNEL` names.
"""

import ctypes
import os
from functools import cache
from pathlib import Path
from typing import TypeAlias

import numpy as np

import mlpfit.kernel
from mlpfit.base.checks import choice
from mlpfit.base.errors import InputError

INSTRUCTION_SETS = ("avx512", "avx2", "neon")
"""The fastest first."""
XLA = "xla"
"""The name for using no kernel."""
ELEMENTWISE = (
    *("linear", "relu", "relu6", "leaky_relu", "elu", "selu", "sigmoid", "hard_sigmoid"),
    *("tanh", "softplus", "softsign", "swish", "mish", "gelu", "gelu_new", "sin"),
)
"""The kernel's activations, in the order of `Activation` in `native/routines.h`."""
RECORD = np.dtype(
    [
        ("inputs", np.int32),
        ("units", np.int32),
        ("is_norm", np.int32),
        ("epsilon", np.float32),
        ("has_bias", np.int32),
        ("activation", np.int32),
        ("alpha", np.float32),
        ("drops", np.int32),
        ("number", np.uint32),
        ("link", np.int32),
        ("starts_link", np.int32),
    ]
)
"""`Layer` in `native/stack.h`."""
Records: TypeAlias = np.ndarray
"""One `RECORD` for each layer."""
_FILE_NAME = "libmlpfit_kernel.so"
_VARIABLE = "MLPFIT_KERNEL"
_LARGE_LAYER = 2**20
"""From this many weights on, the time is all in matrix products, which XLA and NumPy do as well."""


class UnusedError(Exception):
    """The error for work that the kernel is not to do. Its message says why."""


def choose(largest_layer: int) -> str:
    """The instruction set for layers of up to so many weights. Raises `UnusedError`."""
    wanted = os.environ.get(_VARIABLE, "").strip()
    if wanted:
        wanted = choice(wanted, _VARIABLE, (*INSTRUCTION_SETS, XLA))
    if wanted == XLA:
        raise UnusedError(f"{_VARIABLE} asks for it")
    if not wanted and largest_layer >= _LARGE_LAYER:
        raise UnusedError(f"it is as fast on a layer of {largest_layer:,} weights")
    available = list(load().routines)
    if wanted and wanted not in available:
        names = ", ".join(available)
        raise InputError(f"{_VARIABLE} is {wanted!r}, but this machine has only {names} and {XLA}.")
    return wanted or available[0]


def cannot_run(reason: str) -> UnusedError | InputError:
    """The error for a kernel that is of no use here, which is the user's if they have named it."""
    problem, wanted = f"the kernel cannot run: {reason}", os.environ.get(_VARIABLE, "").strip()
    if wanted.lower() in INSTRUCTION_SETS:
        return InputError(f"{_VARIABLE} is {wanted!r}, but {problem}.")
    return UnusedError(problem)


def count_weights(records: Records) -> np.ndarray:
    """For each layer, those that a row is multiplied by."""
    return np.where(records["is_norm"], 1, records["inputs"]).astype(np.int64) * records["units"]


def cores() -> int:
    """The CPU cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def give_way() -> None:
    """Let any other thread have this core. `os.sched_yield` may keep Python's lock meanwhile."""
    load().exports.sched_yield()


class Library:
    """The loaded library."""

    def __init__(self, path: Path) -> None:
        self.exports = ctypes.CDLL(str(path))
        find = self.exports.mlpfit_routines
        find.restype = ctypes.c_void_p
        self.routines = {name: own for name in INSTRUCTION_SETS if (own := find(name.encode()))}
        """The address of the routines of each instruction set that this processor has."""

    def floats_in(self, memory: str, records: Records, rows: int) -> int:
        """The size of one member's "inference", "tape" or "scratch": see `native/passes.h`."""
        size = self.exports[f"mlpfit_{memory}_size"]
        size.restype = ctypes.c_int64
        return size(records.ctypes, ctypes.c_int64(len(records)), ctypes.c_int64(rows))


def load() -> Library:
    """The library, which is loaded on the first call. Raises what `cannot_run` gives."""
    outcome = load_once()
    if isinstance(outcome, str):
        raise cannot_run(outcome)
    return outcome


@cache
def load_once() -> Library | str:
    """The library, or why there is none. Unlike an exception, that is cached too."""
    # An editable install has two folders: the sources', and the built library's.
    paths = [Path(folder, _FILE_NAME) for folder in mlpfit.kernel.__path__]
    built = next(filter(Path.exists, paths), None)
    if built is None:
        return (
            "it was not built when mlpfit was installed. That takes a C++20 compiler, GCC or "
            "Clang. Install one, and then mlpfit with pip's `--force-reinstall --no-cache-dir`"
        )
    try:
        library = Library(built)
    except (OSError, AttributeError) as error:  # The second, if it was built from older sources.
        return f"its library does not load ({error})"
    return library if library.routines else "this processor has neither AVX2 nor NEON"
