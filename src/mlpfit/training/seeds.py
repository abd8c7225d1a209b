"""The independent random streams that one seed stands for."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlpfit.base.checks import count, optional

_TRAINING = 0x7472
"""Sets a trainer's streams apart from those of `mlpfit.init` with the same seed."""


class Streams(NamedTuple):
    """The seeds of a trainer's randomness."""

    key_data: NDArray[np.uint32 | np.uint64]
    """For dropout and an objective's keys, on the device."""
    shuffle_seed: NDArray[np.uint32 | np.uint64]
    """For the order of the rows, on the host."""

    @classmethod
    def of(cls, seed: int | None) -> "Streams":
        sequence = np.random.SeedSequence(optional(count)(seed, "seed"), spawn_key=(_TRAINING,))
        words = sequence.generate_state(6)
        return cls(words[:2], words[2:])
