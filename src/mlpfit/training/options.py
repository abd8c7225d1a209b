"""The options of a run, each declared once with its default and its check.

`Trainer.fit`, `fit_many`, `fit_table`, the estimators and the command line all check theirs here.
Those of the update itself are in `mlpfit.core.rule`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from mlpfit.base import checks
from mlpfit.base.checks import Check, Spec, count, flag, optional, whole
from mlpfit.base.errors import InputError
from mlpfit.base.types import DataLike
from mlpfit.training.feed.labels import ClassWeight
from mlpfit.training.feed.splits import Folds, check_share
from mlpfit.training.history import Status

Scalers = Spec | Sequence[Spec | None]
"""One scaler for all the inputs or targets, or a list with one or None for each."""
Callback = Callable[[Status], object]
"""A function of a `Status`. Only a result of True stops the run."""
Logger = Callable[[str], object]
"""A function that is given each line of the log."""
BATCH_SIZE = 256
"""What a `batch_size` of None stands for, unless the optimizer needs all the rows."""


def _timeout(value: object, name: str) -> float | None:
    is_endless = isinstance(value, float) and value == math.inf
    return None if value is None or is_endless else checks.positive(value, name)


def _log(value: object, name: str) -> object:
    return value if callable(value) else flag(value, f"{name}, unless it is a function,")


def _folds(value: object, name: str) -> object:
    return list(value) if isinstance(value, Iterator) else value  # Each data set reads them.


@dataclass(frozen=True, kw_only=True, eq=False)
class FitOptions:
    """The options of a fit, checked. `Trainer.fit` says what each one means.

    One that has no check here is checked against the data, when that is read.
    """

    epochs: int = field(metadata={"check": count})
    batch_size: int | None = field(default=None, metadata={"check": optional(whole)})
    shuffle: bool = field(default=True, metadata={"check": flag})
    drop_last: bool | None = field(default=None, metadata={"check": optional(flag)})
    patience: int | None = field(default=None, metadata={"check": optional(count)})
    target_loss: float | None = field(default=None, metadata={"check": optional(checks.finite)})
    timeout: float | None = field(default=None, metadata={"check": _timeout})
    callback: Callback | None = field(default=None, metadata={"check": optional(checks.function)})
    callback_every: int = field(default=1, metadata={"check": whole})
    log: bool | Logger = field(default=False, metadata={"check": _log})
    log_every: int = field(default=1, metadata={"check": whole})
    progress: bool | None = field(default=None, metadata={"check": optional(flag)})
    class_weight: ClassWeight | None = None
    scale: Scalers | None = None
    scale_targets: Scalers | None = None
    validation_data: DataLike = None
    validation_split: float | None = field(default=None, metadata={"check": optional(check_share)})
    folds: Folds | None = field(default=None, metadata={"check": _folds})

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "FitOptions":
        """Check those of a call's arguments that are options of a fit, and pass over the rest."""
        found = {
            name: checked(name, given.get(name, default)) for name, default in FIT_OPTIONS.items()
        }
        has_data, has_split, has_folds = (found[name] is not None for name in _VALIDATIONS)
        if has_folds and (has_data or has_split):
            raise InputError("folds choose the validation rows, so give no other validation.")
        if has_data and has_split:
            raise InputError("Give validation_data or validation_split, not both.")
        for name in "callback", "log":
            if callable(found[name]):
                from mlpfit.core import settings  # So that `checked` can do without JAX.

                found[name] = settings.kept_for(found[name])
        return cls(**found)

    @property
    def logger(self) -> Logger | None:
        if callable(self.log):
            return self.log
        return print if self.log else None

    @cached_property
    def of_run(self) -> tuple[object, ...]:
        """The values that members must share to train in one run: all but those about data."""
        return tuple(getattr(self, name) for name in FIT_OPTIONS if name not in _OF_DATA)


FIT_OPTIONS = {option.name: option.default for option in fields(FitOptions)} | {"epochs": None}
_CHECKS: dict[str, Check | None] = {
    "seed": optional(count),
    **{option.name: option.metadata.get("check") for option in fields(FitOptions)},
}
_VALIDATIONS = ("validation_data", "validation_split", "folds")
_OF_DATA = ("class_weight", "scale", "scale_targets", *_VALIDATIONS)


def checked(name: str, value: Any) -> Any:
    """The value of `seed` or of an option of `FitOptions`, once it has passed its check."""
    check = _CHECKS[name]
    return check(value, name) if check else value
