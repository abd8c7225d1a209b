"""The shared library that is built from `native`: loading it, and choosing a kernel from it.

That is the machine's fastest, or the one that `MLPFIT_KERNEL` names.
"""

import ctypes
import logging
import os
import threading
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import jax
import numpy as np
from numpy.typing import NDArray

import mlpfit.kernel
from mlpfit.base.checks import choice
from mlpfit.base.errors import InputError

INSTRUCTION_SETS = ("avx512", "avx2", "neon")
"""The fastest first."""
FORWARD, BACKWARD = "mlpfit_forward", "mlpfit_backward"
_FILE_NAME = "libmlpfit_kernel.so"
XLA = "xla"
"""The name for using no kernel."""
_VARIABLE = "MLPFIT_KERNEL"
_LARGE_LAYER = 2**20
"""From this many weights on, the time is all in matrix products, which XLA does as well."""
_loading = threading.Lock()


@dataclass(frozen=True)
class Kernel:
    """How to run the passes. No field changes a bit of any result."""

    instruction_set: str
    threads: int
    """The most that one pass may use."""
    work_per_thread: int = 500_000
    """The multiplications that pay for a further thread, if the last pass has left it awake."""

    def from_rest(self) -> "Kernel":
        """For a lone step, which finds the other threads asleep and their caches cold."""
        return replace(self, work_per_thread=4 * self.work_per_thread)

    def threads_for(self, multiplications: int) -> int:
        return max(1, min(self.threads, multiplications // self.work_per_thread))


def choose(threads: int, largest_layer: int) -> Kernel | None:
    """None stands for XLA. A kernel that was asked for by name and cannot run is an error."""
    wanted = os.environ.get(_VARIABLE, "").strip()
    if wanted:
        wanted = choice(wanted, _VARIABLE, (*INSTRUCTION_SETS, XLA))
    if wanted == XLA:
        explain_xla(f"{_VARIABLE} asks for it")
        return None
    if not wanted and largest_layer >= _LARGE_LAYER:
        explain_xla(f"it is as fast on a layer of {largest_layer:,} weights")
        return None
    try:
        available = load().instruction_sets
    except UnavailableError as error:
        problem = f"the kernel cannot run: {error}"
        if wanted:
            raise InputError(f"{_VARIABLE} is {wanted!r}, but {problem}.") from None
        explain_xla(problem)
        return None
    if wanted and wanted not in available:
        names = ", ".join(available)
        raise InputError(f"{_VARIABLE} is {wanted!r}, but this machine has only {names} and {XLA}.")
    return Kernel(wanted or available[0], threads)


def explain_xla(reason: str) -> None:
    logging.getLogger("mlpfit").info("Training runs on XLA, as %s.", reason)


class UnavailableError(Exception):
    """The error for a kernel that cannot run here. Its message says why."""


class Library:
    """The loaded library, whose handlers XLA has accepted."""

    def __init__(self, path: Path) -> None:
        try:
            self._exports = ctypes.CDLL(str(path))
        except OSError as error:
            raise UnavailableError(f"its library does not load ({error})") from error
        self._exports.mlpfit_can_run.restype = ctypes.c_bool
        for function in self._exports.mlpfit_tape_size, self._exports.mlpfit_scratch_size:
            function.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64
            function.restype = ctypes.c_int64

        self.instruction_sets = [
            name for name in INSTRUCTION_SETS if self._exports.mlpfit_can_run(name.encode())
        ]
        if not self.instruction_sets:
            raise UnavailableError("this processor has neither AVX2 nor NEON")
        self._register()

    def tape_size(self, records: NDArray[np.void], rows: int) -> int:
        """The floats that the forward pass leaves for the backward pass."""
        return self._exports.mlpfit_tape_size(records.ctypes, len(records), rows)

    def scratch_size(self, records: NDArray[np.void], rows: int) -> int:
        """The floats that the backward pass works in."""
        return self._exports.mlpfit_scratch_size(records.ctypes, len(records), rows)

    def _register(self) -> None:
        # Once the backend runs, XLA checks a handler's version as it is registered. Before that,
        # a refusal would come later, and stop the backend from starting.
        jax.devices("cpu")
        try:
            for name in FORWARD, BACKWARD:
                handler = jax.ffi.pycapsule(self._exports[name])
                jax.ffi.register_ffi_target(name, handler, platform="cpu")
        except RuntimeError as error:
            raise UnavailableError(
                f"this jaxlib refuses its library ({error}). Install the newest mlpfit"
            ) from error


def load() -> Library:
    """The library, which is loaded on the first call. Raises `UnavailableError`."""
    with _loading:
        outcome = load_once()
    if isinstance(outcome, str):
        raise UnavailableError(outcome)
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
        return Library(built)
    except UnavailableError as error:
        return str(error)
