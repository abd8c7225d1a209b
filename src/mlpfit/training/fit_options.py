"""The options that steer a run, checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mlpfit.base.checks import Check, count, finite, flag, function, optional, positive, whole
from mlpfit.base.errors import InputError
from mlpfit.training.history import Status


def _log(value: Any, name: str) -> Callable[[str], object] | None:
    if callable(value):
        return value
    return print if flag(value, f"{name}, unless it is a function,") else None


def _timeout(value: Any, name: str) -> float | None:
    is_endless = isinstance(value, float) and value == float("inf")
    return None if value is None or is_endless else positive(value, name)


_CHECKS: dict[str, Check] = {
    "epochs": count,
    "batch_size": whole,
    "shuffle": flag,
    "drop_last": optional(flag),
    "patience": optional(count),
    "target_loss": optional(finite),
    "timeout": _timeout,
    "callback": optional(function),
    "callback_every": whole,
    "log": _log,
    "log_every": whole,
    "progress": optional(flag),
}


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    epochs: int
    batch_size: int
    shuffle: bool
    drop_last: bool | None
    patience: int | None
    target_loss: float | None
    timeout: float | None
    callback: Callable[[Status], object] | None
    callback_every: int
    log: Callable[[str], object] | None
    log_every: int
    progress: bool | None

    @classmethod
    def pick(cls, arguments: dict[str, Any]) -> "FitOptions":
        """Check the options among a call's arguments."""
        return cls(**{name: check(arguments[name], name) for name, check in _CHECKS.items()})

    def check_validation(self, *, validates: bool) -> None:
        if self.patience is not None and not validates:
            raise InputError("patience watches val_loss: give validation_data or validation_split.")
