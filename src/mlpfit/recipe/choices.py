"""What a caller may say about fitting a table. What is None is left to the recipe."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING

from mlpfit.base.types import Names
from mlpfit.net.dense import Dense

if TYPE_CHECKING:  # The commands that only read a table do without JAX.
    from mlpfit.core.losses import Loss
    from mlpfit.core.optimizers import Optimizer, Schedule
    from mlpfit.data.placement import Devices
    from mlpfit.training.fit_options import Callback, Logger


@dataclass(frozen=True, kw_only=True, eq=False)
class ColumnChoices:
    """The options of `fit_table` that say what each column is for."""

    target: Names | None = None
    task: str | None = None
    inputs: Names | None = None
    ignore: Names = ()
    categorical: Names = ()
    loss_is_for_numbers: bool = False
    """Whether the caller has chosen a loss that only a regression would have."""


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainingChoices:
    """The options of `fit_table` that say what net to train, and how."""

    hidden: int | Sequence[int | Dense] | None = None
    seed: int | None = None
    validation_split: float | None = None
    optimizer: "Optimizer | None" = None
    lr: "float | Schedule | None" = None
    loss: "Loss | None" = None
    metrics: "Sequence[Loss] | None" = None
    clip_norm: float | None = None
    devices: "Devices" = None
    precision: str | None = None
    epochs: int | None = None
    batch_size: int | None = None
    shuffle: bool | None = None
    patience: int | None = None
    timeout: float | None = None
    callback: "Callback | None" = None
    log: "bool | Logger | None" = None
    progress: bool | None = None

    def or_else(self, defaults: "TrainingChoices") -> "TrainingChoices":
        """These choices, with those of `defaults` wherever there is none."""
        left_open = [field.name for field in fields(self) if getattr(self, field.name) is None]
        return replace(self, **{name: getattr(defaults, name) for name in left_open})
