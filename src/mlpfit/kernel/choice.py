"""Which kernel to use: the machine's fastest, or the one that `MLPFIT_KERNEL` names."""

import logging
import os
from dataclasses import dataclass, replace

from mlpfit.base.checks import choice
from mlpfit.base.errors import InputError
from mlpfit.kernel import library

XLA = "xla"
"""The name for using no kernel."""
_VARIABLE = "MLPFIT_KERNEL"
_LARGE_LAYER = 2**20
"""From this many weights on, the time is all in matrix products, which XLA does as well."""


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
        wanted = choice(wanted, _VARIABLE, (*library.INSTRUCTION_SETS, XLA))
    if wanted == XLA:
        explain_xla(f"{_VARIABLE} asks for it")
        return None
    if not wanted and largest_layer >= _LARGE_LAYER:
        explain_xla(f"it is as fast on a layer of {largest_layer:,} weights")
        return None
    try:
        available = library.load().instruction_sets
    except library.UnavailableError as error:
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
