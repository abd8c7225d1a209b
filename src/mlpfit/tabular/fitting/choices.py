"""What a caller may say about the net for a table. What is None is left to the recipe."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

from mlpfit.base.checks import below_one, count, function, non_negative, optional, whole
from mlpfit.core.losses import Loss
from mlpfit.core.optimizers import Optimizer, Schedule
from mlpfit.net.dense import Dense
from mlpfit.tabular.columns.class_weights import ClassWeight
from mlpfit.training.feed.placement import Devices
from mlpfit.training.fit_options import Callback, Logger, parse_timeout

_CHECKS = {
    "seed": count,
    "epochs": count,
    "batch_size": whole,
    "dropout": below_one,
    "weight_decay": non_negative,
    "callback": function,
    "timeout": parse_timeout,
}
"""Of those that the recipe itself reads. The others are left to the trainer."""


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainingChoices:
    """The options of `fit_table` that say what net to train, and how."""

    hidden: int | Sequence[int | Dense] | None = None
    seed: int | None = None
    dropout: float | None = None
    weight_decay: float | None = None
    class_weight: ClassWeight | None = None
    optimizer: Optimizer | None = None
    lr: float | Schedule | None = None
    loss: Loss | None = None
    metrics: Sequence[Loss] | None = None
    clip_norm: float | None = None
    devices: Devices = None
    precision: str | None = None
    epochs: int | None = None
    batch_size: int | None = None
    shuffle: bool | None = None
    patience: int | None = None
    timeout: float | None = None
    callback: Callback | None = None
    log: bool | Logger | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        for option, check in _CHECKS.items():
            object.__setattr__(self, option, optional(check)(getattr(self, option), option))

    def or_else(self, defaults: "TrainingChoices") -> "TrainingChoices":
        """These choices, with those of `defaults` wherever there is none."""
        left_open = [field.name for field in fields(self) if getattr(self, field.name) is None]
        return replace(self, **{name: getattr(defaults, name) for name in left_open})
