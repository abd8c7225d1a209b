"""Dividing a call's data into what is trained on and what is validated on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import DataLike
from mlpfit.data import held_out_classes, splits
from mlpfit.data.class_weights import ClassWeights, weigh_classes
from mlpfit.data.datasets import Dataset
from mlpfit.data.fields import Fields
from mlpfit.data.schema import Schema
from mlpfit.data.splits import Folds, Split
from mlpfit.encoding.records import is_records


@dataclass(frozen=True, kw_only=True, eq=False)
class Validation:
    """The options `validation_data`, `validation_split` and `folds`. One at most may be given."""

    data: DataLike = None
    split: float | None = None
    folds: Folds | None = None

    def __post_init__(self) -> None:
        if self.folds is not None and (self.data is not None or self.split is not None):
            raise InputError("folds choose the validation rows, so give no other validation.")
        if self.data is not None and self.split is not None:
            raise InputError("Give validation_data or validation_split, not both.")
        if isinstance(self.folds, Iterator):  # They are gone through once for each data set.
            object.__setattr__(self, "folds", list(self.folds))

    def splits_of(self, rows: int) -> list[Split]:
        """One for each fold, or else just one."""
        if self.folds is not None:
            return splits.in_folds(rows, self.folds)
        return [splits.none(rows) if self.split is None else splits.at_tail(rows, self.split)]


class Division(NamedTuple):
    """The data of one run."""

    training: Dataset
    validation: Dataset | None
    split: Split


def divide(
    schema: Schema,
    data_sets: Sequence[Dataset],
    validation: Validation,
    class_weight: ClassWeights | None,
) -> list[list[Division]]:
    """The divisions of each data set. Class weights apply only to the rows that are trained on."""
    given = None if validation.data is None else _read_validation_data(schema, validation.data)
    # Data sets that `join` has given the same fields must also get the same weighted fields.
    weighted: dict[int, Fields] = {}

    def divisions_of(data: Dataset) -> list[Division]:
        if id(data.fields) not in weighted:
            weighted[id(data.fields)] = weigh_classes(schema, data.fields, class_weight)
        training = Dataset(weighted[id(data.fields)], data.rows)
        divisions = []
        for split in validation.splits_of(len(data.rows)):
            held_out = data.pick(split.validation) if len(split.validation) else given
            if held_out and schema.objective.has_one_net:
                if not held_out.counting().any():
                    raise InputError("No row is left to validate on, as all have a weight of 0.")
                if validation.split is not None:
                    held_out_classes.warn_of(data.pick(split.training), held_out)
            divisions.append(Division(training.pick(split.training), held_out, split))
        return divisions

    return [divisions_of(data) for data in data_sets]


def _read_validation_data(schema: Schema, data: DataLike) -> Dataset:
    if isinstance(data, Mapping) or is_records(data):
        given = schema.name_fields(data, None)
    elif isinstance(data, list | tuple) and len(data) == 2:
        given = schema.name_fields(data[0], data[1])
    elif isinstance(data, list | tuple) and len(data) == 3:
        given = schema.name_fields(data[0], data[1], sample_weight=data[2])
    else:
        raise InputError(
            f"validation_data is {quote(data)}, but must be (x, y), (x, y, sample_weight), "
            "records or a dict of fields."
        )
    return schema.dataset(given, "validation_data.")
