"""The options that steer a run, checked."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from mlpfit.base.checks import Check, count, finite, flag, function, optional, positive, whole
from mlpfit.core import settings
from mlpfit.training.history import Status

Callback = Callable[[Status], object]
"""A function of a `Status`. Only a result of True stops the run."""
Logger = Callable[[str], object]
"""A function that is given each line of the log."""


def _log(value: object, name: str) -> object:
    return value if callable(value) else flag(value, f"{name}, unless it is a function,")


def parse_timeout(value: object, name: str) -> float | None:
    is_endless = isinstance(value, float) and value == math.inf
    return None if value is None or is_endless else positive(value, name)


_CHECKS: dict[str, Check] = {
    "epochs": count,
    "batch_size": optional(whole),
    "shuffle": flag,
    "drop_last": optional(flag),
    "patience": optional(count),
    "target_loss": optional(finite),
    "timeout": parse_timeout,
    "callback": optional(function),
    "callback_every": whole,
    "log": _log,
    "log_every": whole,
    "progress": optional(flag),
}


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The options of `Trainer.fit` and `fit_many` that are not data.

    None has a default, so that a caller who forgets to pass one on is found out.
    """

    epochs: int
    batch_size: int | None
    shuffle: bool
    drop_last: bool | None
    patience: int | None
    target_loss: float | None
    timeout: float | None
    callback: Callback | None
    callback_every: int
    log: bool | Logger
    log_every: int
    progress: bool | None

    def __post_init__(self) -> None:
        for option, check in _CHECKS.items():
            object.__setattr__(self, option, check(getattr(self, option), option))
        for option in ("callback", "log"):
            if callable(getattr(self, option)):
                object.__setattr__(self, option, settings.kept_for(getattr(self, option)))

    @property
    def logger(self) -> Logger | None:
        if callable(self.log):
            return self.log
        return print if self.log else None
