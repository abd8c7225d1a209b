"""Some rows of some fields: what a run trains on, or validates on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from mlpfit.base.errors import InputError
from mlpfit.base.types import AnyArray, Mask, Rows
from mlpfit.training.feed.fields import Fields


@dataclass(frozen=True, eq=False)
class Dataset:
    """Fields, and the numbers of those of their rows that belong to this data set."""

    fields: Fields
    rows: Rows

    @classmethod
    def whole(cls, fields: Fields) -> "Dataset":
        return cls(fields, range(len(next(iter(fields.values())))))

    def counting(self) -> Mask:
        """Which of the rows count. Those of weight 0 do not."""
        if "sample_weight" not in self.fields:
            return np.broadcast_to(True, len(self.rows))
        weights = np.concatenate(list(self.fields["sample_weight"].blocks()))
        return weights[np.asarray(self.rows)] != 0

    def times_counted(self) -> AnyArray:
        """How often each row of the fields counts, up to the last that does. A fold may repeat."""
        if isinstance(self.rows, range) and self.rows.start == 0:
            return self.counting()
        return np.bincount(np.asarray(self.rows)[self.counting()])

    def pick(self, rows: Rows) -> "Dataset":
        """Some of the rows, counted from this data set's first."""
        if isinstance(rows, range):
            return Dataset(self.fields, self.rows[rows.start : rows.stop : rows.step])
        if isinstance(self.rows, range):
            return Dataset(self.fields, self.rows.start + rows)
        return Dataset(self.fields, np.take(self.rows, rows))


def join(data_sets: Sequence[Dataset]) -> list[Dataset]:
    """Whole data sets as stretches of the same fields, so that one gather serves them all."""
    first = data_sets[0].fields
    for i, data in enumerate(data_sets):
        if _layout(data.fields) != _layout(first):
            raise InputError(f"data[{i}] has {_layout(data.fields)}, but data[0] {_layout(first)}.")
    fields = {}
    for name, field in first.items():
        each = [data.fields[name] for data in data_sets]
        shards = tuple(replace(shard, intake=own.intake) for own in each for shard in own.shards)
        fields[name] = replace(field, shards=shards)
    bounds = accumulate((len(data.rows) for data in data_sets), initial=0)
    return [Dataset(fields, range(start, stop)) for start, stop in pairwise(bounds)]


def _layout(fields: Fields) -> dict[str, str]:
    return {name: f"{field.dtype} {field.row_shape}" for name, field in fields.items()}
