"""Dividing a call's data into what is trained on and what is validated on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import DataLike
from mlpfit.net.rows import is_records
from mlpfit.training.feed import held_out_classes, splits
from mlpfit.training.feed.class_weights import ClassWeights, weigh_classes
from mlpfit.training.feed.datasets import Dataset
from mlpfit.training.feed.fields import Fields
from mlpfit.training.feed.schema import Schema
from mlpfit.training.feed.splits import Folds, Split

_ADVICE_ON_TAIL = "validation_split takes the last rows, so shuffle the data first."
_ADVICE_ON_FOLDS = "Give folds as (train, validation) rows, with every class among the former."


class Division(NamedTuple):
    """The data of one run."""

    training: Dataset
    validation: Dataset | None
    split: Split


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

    def divide(self, schema: Schema, data: Dataset, class_weight: ClassWeights | None) -> Division:
        """For a lone fit, which has no folds."""
        given = None if self.data is None else self.read_data(schema)
        weighted = weigh_classes(schema, data.fields, class_weight)
        (split,) = self.splits_of(len(data.rows))
        return self.division(schema, data, split, weighted=weighted, given=given)

    def division(
        self,
        schema: Schema,
        data: Dataset,
        split: Split,
        *,
        weighted: Fields,
        given: Dataset | None,
    ) -> Division:
        """`given` is from `read_data`. The fields with class weights are only for training."""
        held_out = data.pick(split.validation) if len(split.validation) else given
        if held_out and schema.objective.has_one_net:
            if not held_out.counting().any():
                raise InputError("No row is left to validate on, as all have a weight of 0.")
            if len(split.validation):
                advice = _ADVICE_ON_FOLDS if self.split is None else _ADVICE_ON_TAIL
                held_out_classes.check(schema, data.pick(split.training), held_out, advice)
        return Division(Dataset(weighted, data.rows).pick(split.training), held_out, split)

    def read_data(self, schema: Schema) -> Dataset:
        data = self.data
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
