"""The nets of a run are its members. A `fit` has one, and a sweep many."""

from dataclasses import dataclass

from mlpfit.base.errors import InputError, warn
from mlpfit.core.objectives import Objective
from mlpfit.training.feed.batching import Batching
from mlpfit.training.feed.datasets import Dataset
from mlpfit.training.feed.shuffling import Shuffler
from mlpfit.training.feed.validation import Division
from mlpfit.training.fit_options import FitOptions

BATCH_SIZE = 256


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
        searches_line: bool,
        devices: int = 1,
        number: int | None = None,
    ) -> "Member":
        if options.patience is not None and data.validation is None:
            raise InputError("patience watches val_loss: give validation_data or validation_split.")
        rows = len(data.training.rows)
        batch_size = options.batch_size or (rows if searches_line else BATCH_SIZE)
        if searches_line and batch_size < rows:
            warn(
                "This optimizer compares gradients from one update to the next, so it does best "
                "with all the rows in each. For that, leave batch_size out."
            )
        batching = Batching(
            data.training,
            batch_size,
            padded=objective.allows_padding,
            devices=devices,
            drop_last=options.drop_last,
            shuffler=shuffler if options.shuffle else None,
        )
        return cls(batching, data.validation, number)
