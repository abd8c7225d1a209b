"""The caller's options, the settings that the recipe chooses between, and the work it spends.

The numbers were tuned on the `TUNING` tables of `tests/benchmarks/yardstick.py`. Work is counted
and never timed, so that a seed gives the same net on a busy machine.
"""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from mlpfit.base.checks import below_one, non_negative, whole
from mlpfit.base.errors import InputError, quote
from mlpfit.core.rule import UPDATE_OPTIONS
from mlpfit.net.dense import Dense
from mlpfit.net.net import Net
from mlpfit.training.options import FIT_OPTIONS, checked

Options = dict[str, Any]
"""The training options that the caller gave, under `fit_table`'s names. The recipe picks the rest.

There is always a `seed`. Only a Superalgos tree has `scale`: its scalers, or None.
"""


def checked_options(given: Mapping[str, Any]) -> Options:
    """Those of a call's arguments that are about training and are not None.

    The recipe checks its own three. The options of a fit get the checks of `Trainer.fit`, and those
    of an update are checked when the first net is set up.
    """
    own = {"hidden": _hidden_layers, "dropout": below_one, "weight_decay": non_negative}
    options = {}
    for name, value in given.items():
        if value is None:
            continue
        if name in own:
            options[name] = own[name](value, name)
        elif name in ("seed", *FIT_OPTIONS):
            options[name] = checked(name, value)
        elif name in ("devices", *UPDATE_OPTIONS):
            options[name] = value
    # The check of `timeout` makes None of infinity.
    return {name: value for name, value in options.items() if value is not None}


def _hidden_layers(hidden: object, name: str) -> list[int | Dense]:
    if isinstance(hidden, np.ndarray):
        hidden = hidden.tolist()
    if isinstance(hidden, Integral):
        hidden = [hidden]
    if not isinstance(hidden, Sequence) or isinstance(hidden, str):
        raise InputError(f"{name} is {quote(hidden)}, but must list the hidden layers' sizes.")
    return [
        entry if isinstance(entry, Dense) else whole(entry, f"{name}[{i}]")
        for i, entry in enumerate(hidden)
    ]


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


class Method(NamedTuple):
    """One way to make a member."""

    setting: Setting
    is_from_line: bool
    """Whether it learns what to add to the linear model, or else starts from the mean."""


SETTINGS = (
    Setting(0.1, 0.0, 0.25, epochs=120, fewest_steps=1500, most_steps=3000, lr=0.12),
    Setting(0.12, 0.03, 0.65, epochs=70, fewest_steps=700, most_steps=2500),
    Setting(0.3, 0.07, 0.65, epochs=50, fewest_steps=500, most_steps=2000),
    Setting(0.7, 0.1, 0.5, epochs=35, fewest_steps=350, most_steps=1500),
    Setting(1.5, 0.1, 0.4, epochs=30, fewest_steps=300, most_steps=1200),
    Setting(3.0, 0.15, 0.3, epochs=30, fewest_steps=300, most_steps=1200),
)
"""From the least regularised to the most."""
UNSEARCHED = Setting(0.1, 0.05, 0.4, epochs=40, fewest_steps=2000, most_steps=4000)
"""The setting of a fit that has no pilots, as its length, optimizer or net is the caller's."""
MEMBER_LAYERS = (48, 64)
"""The hidden layers of each net that a default fit averages. The first has most of the weights."""
SMOOTH_LAYERS = (24, 24)
"""Those of the one net that an optimizer with a line search trains."""
LAST_RATE = 3.0
"""The rate of a member's last layer, over that of the others."""
FEWEST_MEMBERS, MOST_MEMBERS, REHEARSED_MEMBERS = 2, 10, 3
"""The last is for a fit that is only scored, and has no pilots that could serve as members."""
MOST_METHODS = len(SETTINGS) + 3
FEWEST_FOR_PILOTS = 20

_LARGE_ROWS, _GROWTH = 50_000, 0.6
"""Past this many rows, a setting's `most_steps` grow with this power of the rows."""
_FEWEST_EPOCHS, _MOST_EPOCHS = 2, 400
_BATCH_SIZES = {700: 32, 3000: 64, 15_000: 128, 200_000: 256, math.inf: 512}
"""The batch size below each number of rows. With few sizes, like tables share compiled code."""
_PILOT_FOLDS = {FEWEST_FOR_PILOTS: 0, 1500: 5, 4000: 3, 8000: 2, math.inf: 1}
"""The folds that try a method, below each number of rows. Few rows give a noisier loss."""
_SMOOTH, _SHARP = 0.08, 3
"""The factors on the ramps' gain in two variants of a setting."""
_FLOPS_OF_MEMBERS, _FLOPS_OF_A_METHOD, _FLOPS_OF_VARIANTS = 2.2e11, 1e11, 6e10
"""The work for all new members together, for the pilots of one method, and for all variants."""
_FLOPS_OF_A_SEARCH, _CLEAR_GAIN = 1.5e11, 0.02
"""Past this much work, a search goes on only if its best loss leads by this share."""


def has_search(net: Net | None, options: Options) -> bool:
    """Whether the caller leaves it to pilots to choose how to train."""
    return net is None and "epochs" not in options and "optimizer" not in options


def batch_size_for(rows: int) -> int:
    return next(size for limit, size in _BATCH_SIZES.items() if rows < limit)


def first_settings(rows: int) -> tuple[int, int]:
    """The places in `SETTINGS` of the two that a search starts from."""
    return (3, 2) if rows < 8000 else (2, 1)


def neighbours(level: int, *, are_numbers: bool) -> range:
    """The places in `SETTINGS` to try once this one is the best.

    The second leans on the ramps, so smooth numbers may like it less than the first and the third.
    """
    lightest = 0 if are_numbers and level == 2 else max(level - 1, 0)
    return range(lightest, min(level + 2, len(SETTINGS)))


def level_of(setting: Setting) -> int:
    """The place in `SETTINGS` of this one, or of the one that it is a variant of."""
    return [own._replace(ramp_gain=setting.ramp_gain) for own in SETTINGS].index(setting)


def variants(best: Method, flops: float) -> list[Method]:
    """Methods that err otherwise than the `best` of `SETTINGS`, if each takes `flops` to try.

    The first has the other start, and less regularisation, which a mean of nets can afford. The
    second hardly uses the ramps, for smooth targets. The third leans on them, for sharp borders.
    Larger tables get fewer of them, and the largest none.
    """
    setting, is_from_line = best
    lighter = SETTINGS[max(level_of(setting) - 1, 0)]
    others = (setting._replace(ramp_gain=by * setting.ramp_gain) for by in (_SMOOTH, _SHARP))
    each = [Method(lighter, not is_from_line), *(Method(own, is_from_line) for own in others)]
    return each[: max(flops < _FLOPS_OF_MEMBERS, int(_FLOPS_OF_VARIANTS / flops))]


def pilots_a_method(rows: int, flops: float) -> int:
    """How many pilots try each method, if one takes `flops` of work."""
    wanted = next(folds for limit, folds in _PILOT_FOLDS.items() if rows < limit)
    return min(wanted, max(1, int(_FLOPS_OF_A_METHOD / max(flops, 1))))


def is_worth_more(losses: Sequence[float], flops: float) -> bool:
    """Whether to go on with a search that has spent `flops` on these losses, the lowest first."""
    best, second = losses[:2]
    return flops < _FLOPS_OF_A_SEARCH or second - best > _CLEAR_GAIN * abs(best)


def new_members(flops: float, *, has_pilots: bool) -> int:
    """How many members may be trained, if each takes `flops`. Without pilots, work is to spare."""
    work = _FLOPS_OF_MEMBERS * (1 if has_pilots else 2)
    return int(np.clip(work / max(flops, 1), FEWEST_MEMBERS, MOST_MEMBERS))
