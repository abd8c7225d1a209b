"""The rows that a run trains on and validates on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from mlpfit.base.arrays import FINITE, checked
from mlpfit.base.checks import count, non_negative, number_check
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Indices
from mlpfit.core.objectives import Supervised
from mlpfit.data.fields import Field, Shard
from mlpfit.data.schema import Fields, Schema, index_rule
from mlpfit.encoding.records import is_records

Rows = range | Indices
"""Row numbers. Splits and folds choose rows by number, so that the data is never copied."""

_share = number_check("a number between 0 and 1", lambda value: 0 < value < 1)


@dataclass(frozen=True, eq=False)
class Dataset:
    fields: Fields
    rows: Rows

    @classmethod
    def whole(cls, fields: Fields) -> "Dataset":
        return cls(fields, range(len(next(iter(fields.values())))))

    def pick(self, rows: Indices) -> "Dataset":
        """Some of the rows, counted from this data set's first."""
        own = self.rows
        return Dataset(self.fields, rows + own.start if isinstance(own, range) else own[rows])


def join(data_sets: Sequence[Dataset]) -> list[Dataset]:
    """Whole data sets as stretches of the same fields, so that one gather serves them all."""
    first = data_sets[0].fields
    for i, data in enumerate(data_sets):
        if _layout(data.fields) != _layout(first):
            raise InputError(f"data[{i}] has {_layout(data.fields)}, but data[0] {_layout(first)}.")
    fields = {
        name: replace(field, shards=tuple(s for d in data_sets for s in d.fields[name].shards))
        for name, field in first.items()
    }
    bounds = accumulate((len(data.rows) for data in data_sets), initial=0)
    return [Dataset(fields, range(start, stop)) for start, stop in pairwise(bounds)]


def hold_out(
    schema: Schema, data: Dataset, validation_data: Any, validation_split: Any
) -> tuple[Dataset, Dataset | None]:
    """The training and the validation rows. A split takes the last rows, as TensorFlow.js does."""
    if validation_data is not None and validation_split is not None:
        raise InputError("Give validation_data or validation_split, not both.")
    if validation_data is not None:
        if isinstance(validation_data, Mapping) or is_records(validation_data):
            given = schema.name_fields(validation_data, None)
        elif isinstance(validation_data, list | tuple) and len(validation_data) in (2, 3):
            x, y, weight = (*validation_data, None)[:3]
            given = schema.name_fields(x, y, sample_weight=weight)
        else:
            raise InputError(
                f"validation_data is {quote(validation_data)}, but must be (x, y), "
                "(x, y, sample_weight), records or a dict of fields."
            )
        return data, Dataset.whole(schema.fields(given, "validation_data."))
    if validation_split is None:
        return data, None
    total = len(data.rows)
    cut = math.floor(total * (1 - _share(validation_split, "validation_split")))
    if not 0 < cut < total:
        raise InputError(
            f"validation_split {validation_split} of {total} rows leaves no rows to "
            f"{'validate' if cut else 'train'} on."
        )
    return Dataset(data.fields, data.rows[:cut]), Dataset(data.fields, data.rows[cut:])


def weigh_classes(schema: Schema, fields: Fields, class_weight: Any) -> Fields:
    """The fields, with each row's `sample_weight` multiplied by the weight of its class."""
    if class_weight is None:
        return fields
    if not isinstance(schema.objective, Supervised) or "action" in fields:
        raise InputError("class_weight cannot go with action or an objective. Weigh the rows.")
    table = _class_table(class_weight, max(2, schema.model.sizes[-1]))
    parts, start = [], 0
    for y in fields["y"].blocks():
        rows = range(start, start := start + len(y))
        classes = y.argmax(1) if y.shape[1] > 1 else y[:, 0]
        classes = checked(classes, "For class_weight, y", index_rule(len(table)), rows)
        parts.append(table[classes])
        if (unweighted := np.isnan(parts[-1])).any():
            i = unweighted.argmax()
            raise InputError(f"y[{rows[i]}] is of class {classes[i]}, which class_weight lacks.")
    weights = np.concatenate(parts)
    if "sample_weight" in fields:
        weights *= np.concatenate(list(fields["sample_weight"].blocks()))
    shard = Shard("sample_weight", checked(weights, "sample_weight times class_weight"), True)
    return fields | {"sample_weight": Field((shard,), FINITE, (), on_disk=False)}


def _layout(fields: Fields) -> dict[str, str]:
    return {name: f"{field.rule.dtype} {field.row_shape}" for name, field in fields.items()}


def _class_table(class_weight: Any, classes: int) -> Any:
    if isinstance(class_weight, list | tuple) or np.ndim(class_weight) == 1:
        class_weight = dict(enumerate(class_weight))
    if not isinstance(class_weight, Mapping):
        raise InputError(f"class_weight is {quote(class_weight)}, but must map classes to weights.")
    table = np.full(classes, np.nan)
    for key, weight in class_weight.items():
        # JSON turns the keys into text, and labels are often floats or booleans.
        is_index = str(key).removesuffix(".0").isdecimal() or isinstance(key, bool | np.bool_)
        index = count(int(float(key)) if is_index else key, "A key of class_weight")
        if index >= classes:
            raise InputError(f"class_weight has class {index}, but there are only {classes}.")
        table[index] = non_negative(weight, f"class_weight[{key!r}]")
    return table
