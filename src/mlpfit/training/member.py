"""The nets of a run are its members. A `fit` has one, and a sweep many."""

from dataclasses import dataclass

from mlpfit.base.errors import InputError
from mlpfit.core.objectives import Objective
from mlpfit.data.batching import Batching
from mlpfit.data.datasets import Dataset
from mlpfit.data.shuffling import Shuffler
from mlpfit.data.validation import Division
from mlpfit.training.fit_options import FitOptions


@dataclass(frozen=True, eq=False)
class Member:
    """What one net is trained and validated on."""

    batching: Batching
    validation: Dataset | None
    number: int | None
    """Its place in a sweep."""

    @classmethod
    def of(
        cls,
        objective: Objective,
        data: Division,
        shuffler: Shuffler,
        options: FitOptions,
        *,
        devices: int = 1,
        number: int | None = None,
    ) -> "Member":
        if options.patience is not None and data.validation is None:
            raise InputError("patience watches val_loss: give validation_data or validation_split.")
        batching = Batching(
            data.training,
            options.batch_size,
            padded=objective.allows_padding,
            devices=devices,
            drop_last=options.drop_last,
            shuffler=shuffler if options.shuffle else None,
        )
        return cls(batching, data.validation, number)
