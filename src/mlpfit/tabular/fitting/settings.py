"""The settings that a fit chooses between, and how much work it spends.

The numbers were tuned on the `TUNING` tables of `tests/benchmarks/yardstick.py`. Work is counted
and never timed, so that a seed gives the same net on a busy machine.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Setting(NamedTuple):
    """One way to train. Noisy targets want strong regularisation, and smooth ones long training."""

    weight_decay: float
    dropout: float
    ramp_gain: float
    """How much a number's ramps count at the start, beside the number itself."""
    epochs: int
    fewest_steps: int
    most_steps: int
    lr: float = 0.05

    def epochs_for(self, rows: int, batch_size: int) -> int:
        steps_per_epoch = math.ceil(rows / batch_size)
        most = self.most_steps * max(1, rows / _LARGE_ROWS) ** _GROWTH
        steps = np.clip(self.epochs * steps_per_epoch, self.fewest_steps, most)
        return int(np.clip(round(steps / steps_per_epoch), _FEWEST_EPOCHS, _MOST_EPOCHS))


SETTINGS = (
    Setting(0.1, 0.0, 0.2, epochs=120, fewest_steps=1500, most_steps=3000, lr=0.12),
    Setting(0.12, 0.03, 0.5, epochs=70, fewest_steps=700, most_steps=2500),
    Setting(0.3, 0.07, 0.5, epochs=50, fewest_steps=500, most_steps=2000),
    Setting(0.7, 0.1, 0.4, epochs=35, fewest_steps=350, most_steps=1500),
    Setting(1.5, 0.1, 0.3, epochs=30, fewest_steps=300, most_steps=1200),
    Setting(3.0, 0.15, 0.25, epochs=30, fewest_steps=300, most_steps=1200),
)
"""From the least regularised to the most."""
UNSEARCHED = Setting(0.1, 0.05, 0.4, epochs=40, fewest_steps=2000, most_steps=4000)
"""For a fit whose length, optimizer or net is the caller's."""
MOST_MEMBERS = 5

_LARGE_ROWS, _GROWTH = 50_000, 0.6
"""Past so many rows, steps grow with this power of them."""
_FEWEST_EPOCHS, _MOST_EPOCHS = 2, 400
_BATCH_SIZES = {700: 32, 3000: 64, 15_000: 128, 200_000: 256, math.inf: 512}
"""For fewer than so many rows. They are few, so that tables of like length share compiled code."""
_PILOT_FOLDS = {20: 0, 1500: 5, 4000: 3, 8000: 2, math.inf: 1}
"""Likewise. Few rows give a noisy loss, so they need more folds."""
_FEWEST_MEMBERS = 2
_FEW_ROWS = 1500
"""With fewer, members are cheap, and would miss the rows that a pilot leaves out."""
_FLOPS_OF_MEMBERS, _FLOPS_OF_A_SETTING = 2.8e11, 1e11
_FLOPS_OF_A_SEARCH, _CLEAR_GAIN = 2.5e11, 0.02
"""Past so much work, a search goes on only after a step that took so much off the loss."""


def batch_size_for(rows: int) -> int:
    return next(size for limit, size in _BATCH_SIZES.items() if rows < limit)


def first_settings(rows: int) -> tuple[int, int]:
    """The places in `SETTINGS` of the two that a search starts from."""
    return (3, 2) if rows < 8000 else (2, 1)


def pilot_folds(rows: int, flops: float) -> int:
    """How many pilots try a setting, if one takes so much work."""
    wanted = next(folds for limit, folds in _PILOT_FOLDS.items() if rows < limit)
    return min(wanted, max(1, int(_FLOPS_OF_A_SETTING / flops)))


def is_worth_more(losses: Sequence[float], flops: float) -> bool:
    """Whether to go on with a search that has found these rising losses with so much work."""
    best, second = losses[:2]
    return flops < _FLOPS_OF_A_SEARCH or second - best > _CLEAR_GAIN * abs(best)


def new_members(rows: int, flops: float, pilots: int) -> int:
    """How many nets to train on all rows, if one takes so much work and so many pilots can join."""
    wanted = int(np.clip(_FLOPS_OF_MEMBERS / max(flops, 1), _FEWEST_MEMBERS, MOST_MEMBERS))
    return wanted if rows < _FEW_ROWS else max(wanted - pilots, wanted // 2)
