"""The independent random streams that one seed stands for."""

from typing import Any

import numpy as np

from mlpfit.base.checks import count, optional

_TRAINING = 0x7472
"""Sets a trainer's streams apart from those of `mlpfit.init` with the same seed."""


def streams(seed: Any) -> tuple[Any, Any]:
    """Key data for the device, and the seed for shuffling on the host."""
    sequence = np.random.SeedSequence(optional(count)(seed, "seed"), spawn_key=(_TRAINING,))
    words = sequence.generate_state(6)
    return words[:2], words[2:]
