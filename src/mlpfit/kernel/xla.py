"""Handing the library's custom calls to XLA, and saying how they are to run."""

import logging
from dataclasses import dataclass, replace
from functools import cache

import jax

from mlpfit.kernel import library

PASSES = INFER, FORWARD, BACKWARD = "mlpfit_infer", "mlpfit_forward", "mlpfit_backward"
GATHER, ALL_FINITE, THREEFRY = "mlpfit_gather", "mlpfit_all_finite", "mlpfit_threefry"


@dataclass(frozen=True)
class Kernel:
    """How to run the passes. No instruction set or number of threads changes a result."""

    instruction_set: str
    threads: int
    """The most that one pass may use."""
    work_per_thread: int = 500_000
    """The multiplications that pay for a further thread, if the last pass has left it awake."""
    takes_trifles: bool = True
    """Whether it also takes calls that are too small to gain, as a trainer's kernel does."""

    @classmethod
    def choose(cls, threads: int, largest_layer: int) -> "Kernel":
        """Raises `UnusedError` if XLA is to do the work."""
        instruction_set = library.choose(largest_layer)
        if refusal := register_once(library.load()):
            raise library.cannot_run(refusal)
        return cls(instruction_set, threads)

    def from_rest(self) -> "Kernel":
        """For a lone step, which finds the other threads asleep and their caches cold."""
        return replace(self, work_per_thread=4 * self.work_per_thread)

    def threads_for(self, multiplications: int) -> int:
        return max(1, min(self.threads, multiplications // self.work_per_thread))


def all_finite(arrays: list[jax.Array]) -> jax.Array:
    """Whether these float32 arrays are. Once there is a `Kernel`, this compiles to one call."""
    return jax.ffi.ffi_call(ALL_FINITE, jax.ShapeDtypeStruct((), bool))(*arrays)


def makes_pass(text: str) -> bool:
    """Whether a program's StableHLO calls the kernel for any layers."""
    return any(f"custom_call @{name}(" in text for name in PASSES)


def explain_xla(reason: object) -> None:
    logging.getLogger("mlpfit").info("The layers run on XLA, as %s.", reason)


@cache
def register_once(loaded: library.Library) -> str | None:
    """Hand the custom calls to XLA. If it refuses them, say so."""
    # Once the backend runs, XLA checks a handler's version as it is registered. Before that, a
    # refusal would come later, and stop the backend from starting.
    jax.devices("cpu")
    try:
        for name in *PASSES, GATHER, ALL_FINITE, THREEFRY:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(loaded.exports[name]), "cpu")
    except RuntimeError as error:
        return f"this jaxlib refuses its library ({error}). Install the newest mlpfit"
    return None
