"""Reading a table, or brain.js's records, into the numbers that a net is fitted to or scored on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from msgspec import structs

from mlpfit.base.arrays import as_array, checked
from mlpfit.base.checks import names
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import DataLike, Doubles, Indices, Label, TableLike
from mlpfit.net.head import split_columns
from mlpfit.net.names import (
    NO_ENCODING,
    Columns,
    Encoding,
    Names,
    Targets,
    firm,
    of_table,
    plain_outputs,
)
from mlpfit.net.net import Net
from mlpfit.net.rows import (
    RECORD_INPUTS,
    Records,
    is_records,
    is_table,
    read,
    side_of,
    with_keys_of,
)
from mlpfit.tabular.blocks import (
    Expanding,
    Matrix,
    blocks_of,
    check_size,
    in_blocks,
    mean_of,
    picked,
)
from mlpfit.tabular.columns import copies, encoder, learning, roles
from mlpfit.tabular.columns.inference import Inference
from mlpfit.tabular.columns.roles import ColumnOptions
from mlpfit.tabular.reading import ranges, summaries
from mlpfit.tabular.reading.labels import UNKNOWN, Labels
from mlpfit.tabular.reading.options import NO_SENTINELS, Expected, ReadOptions
from mlpfit.tabular.reading.sources import as_table
from mlpfit.tabular.reading.table import Table

Positive = Label | list[Label | None]
"""The option `positive`: one label, or one or None for each of several targets."""

_COARSE_TARGET = 2**17
"""If a target's mean is this many deviations, float32 rounds it by a hundredth of a deviation."""


@dataclass(frozen=True, eq=False, kw_only=True)
class TableData:
    """Rows of a table as numbers, in the table's own units, with what the numbers stand for."""

    x: Matrix
    y: Matrix
    """Values, or one-hot classes."""
    rows: Indices
    """The table's numbers for the rows of `x` and `y`."""
    table_length: int
    left_out: Sequence[int] = ()
    """The blank and summary rows of the caller's table. `rows` and `table_length` skip them."""
    encoding: Encoding
    """The names that a fitted net is given."""
    targets: Targets
    """What the columns of `y` are, even if a fitted net is not told."""
    readings: Sequence[Doubles] | None = None
    """For each input column, what `encoder.read_column` gave for the whole table.

    They are kept only until the columns have been learnt from training rows.
    """
    places: Mapping[int, Doubles] = field(default_factory=dict)
    """Of training rows: for each column whose levels have target means, each row's level."""
    weights: Doubles | None = None
    """Each row's weight, which is above 0."""
    groups: Indices | None = None
    times: Doubles | None = None
    originals: Indices | None = None
    """For each row a number that its copies share, if random splits must keep those together."""
    split_by: str | None = None
    """The name of the column that gave the `groups` or the `times`."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.rows)

    def pick(self, rows: Indices | range) -> "TableData":
        """Some of the rows, counted from the first of these."""
        rows = np.asarray(rows, np.intp)
        return replace(
            self,
            x=picked(self.x, rows),
            y=picked(self.y, rows),
            rows=self.rows[rows],
            places={i: own[rows] for i, own in self.places.items()},
            weights=None if self.weights is None else self.weights[rows],
            groups=None if self.groups is None else self.groups[rows],
            times=None if self.times is None else self.times[rows],
            originals=None if self.originals is None else self.originals[rows],
        )

    def given_rows(self) -> Indices:
        """The `rows` as the caller numbers them."""
        every_row = np.arange(self.table_length + len(self.left_out))
        return np.delete(every_row, list(self.left_out))[self.rows]

    def row_weights(self) -> Doubles:
        """The `weights`, or without any 1 for every row."""
        return np.ones(len(self)) if self.weights is None else self.weights

    def strata(self) -> Indices:
        """What a split should keep in proportion: each row's class of the first target, or 0."""
        if not self.targets.classes:
            return np.zeros(len(self), np.intp)
        first = slice(self.targets.class_counts[0])
        return np.concatenate([block[:, first].argmax(1) for block in blocks_of(self.y)])


def read_data(
    given: TableLike, reading: ReadOptions, options: ColumnOptions, net: Net | None
) -> TableData:
    """With a `net`, the columns are read as it reads them. Otherwise their kinds are inferred."""
    known = net._encoding if net else NO_ENCODING
    target_names = known.outputs.names if known.outputs else ()
    if options.target is not None:
        target_names = names(options.target, "target")
    wanted = () if options.inputs is None else names(options.inputs, "inputs")
    wanted += () if known.has_unnamed_target else target_names
    table = _table_or_records(given, reading, firm(known.inputs), wanted)

    if not isinstance(table, Table):
        picks_columns = options.target not in (None, "output") or options.inputs or options.ignore
        if picks_columns or options.task == "classification":
            raise InputError("Records name their own inputs and numeric outputs.")
        if (options.weight, options.group, options.time) != (None, None, None):
            raise InputError("Records have no column for weight, group or time.")
        return _of_records(table, known, (net.sizes[0], net.sizes[-1]) if net else None)

    if not table.length:
        raise InputError("The table has no rows.")
    marks = roles.possible_numbers(table, options, net)
    check_size(table.length, inputs=len(marks))
    table, left_out = _without_summaries(table.with_numbers_in(marks))
    categorical = roles.named(table, options.categorical, "categorical")
    inference = Inference(table, categorical, options.loss_is_for_numbers)
    targets = roles.choose_targets(inference, options, net)
    inputs = roles.choose_inputs(inference, options, targets, net)
    data = _of_table(table, inputs, targets, options, inference.warnings, known if net else None)

    notes = [f"Read with {table.description}."] if table.layout else []
    for target in targets.columns:
        name, classes = quote(target.name), quote(list(target.classes))
        task = f"Classification of {name} into {classes}."
        notes.append(task if target.classes else f"Regression of {name}.")
    if net and not firm(known.inputs):
        notes.append(f"The net's inputs are, in order, {quote(list(inputs.names))}.")
    originals = None
    if data.readings is not None and data.split_by is None:
        originals = copies.originals([own[data.rows] for own in data.readings], data.y)
    if originals is not None:
        repeated = len(data) - originals.max() - 1
        notes.append(f"{repeated:,} rows are copies of others, and are held out along with those.")
    return replace(data, notes=notes, left_out=left_out, originals=originals)


def read_like(
    given: TableLike, reading: ReadOptions, like: TableData, weight: str | None
) -> TableData:
    """Another table, read with the targets of `like` and the input columns that it has learnt."""
    inputs, targets = firm(like.encoding.inputs), like.targets
    table = _table_or_records(given, reading, inputs, targets.names)
    are_records = not of_table(like.encoding.outputs)
    if isinstance(table, Table) == are_records:
        raise InputError("It must be records if the training data is, and otherwise a table.")
    if not isinstance(table, Table):
        return _of_records(table, like.encoding, (like.x.shape[1], like.y.shape[1]))
    assert inputs is not None
    marks = encoder.decimal_marks(inputs) | encoder.decimal_marks(targets)
    table, _ = _without_summaries(table.with_numbers_in(marks))
    return _of_table(table, inputs, targets, ColumnOptions(weight=weight), [], like.encoding)


def with_positive(data: TableData, given: Positive | None, *, is_stored: bool) -> TableData:
    """With the class of two that thresholds, scores and plots are about, for each such target.

    By default it is the rarer class, unless an earlier fit has stored one in the net.
    """
    old = data.targets
    if 2 not in old.class_counts:
        if given is not None:
            raise InputError(f"positive is {quote(given)}, but it takes a target with two classes.")
        return data
    labels = given if isinstance(given, list | tuple) else [given] * len(old.columns)
    if len(labels) != len(old.columns):
        raise InputError(f"positive is {quote(given)}, but the targets are {quote(old.names)}.")
    shares = split_columns(mean_of(data.y), old.class_counts)
    targets, notes = list(old.columns), list(data.notes)
    for i, (target, label) in enumerate(zip(old.columns, labels, strict=True)):
        if len(target.classes) != 2:
            continue
        place = old.positives[i] if is_stored else int(shares[i][1] <= shares[i][0])
        if label is not None:
            place = Labels(target.classes).place(label)
        if place == UNKNOWN:
            raise InputError(
                f"positive is {quote(label)}, but the classes of {quote(target.name)} are "
                f"{quote(list(target.classes))}."
            )
        targets[i] = structs.replace(target, positive=None if place else target.classes[0])
        of_target = f" of {quote(target.name)}" if len(targets) > 1 else ""
        notes.append(f"The positive class{of_target} is {quote(target.classes[place])}.")
    new = Names(tuple(targets))
    return replace(data, targets=new, encoding=replace(data.encoding, outputs=new), notes=notes)


def _table_or_records(
    given: TableLike, reading: ReadOptions, inputs: Columns | None, others: Sequence[str]
) -> Table | Records:
    """A table that holds records, as one from a JSON file may, gives those.

    The names of a net's `inputs`, and the `others` that are wanted, help to find a file's header.
    """
    if is_records(given):
        return given
    known = encoder.expected_for(inputs) if inputs else Expected()
    table = as_table(given, reading, Expected((*known.names, *others), known.encoding))
    if table.length and {"input", "output"} <= table.columns.keys():
        xs, ys = table.columns["input"], table.columns["output"]
        if isinstance(xs[0], RECORD_INPUTS):
            return [{"input": x, "output": y} for x, y in zip(xs, ys, strict=True)]
    return table


def _without_summaries(table: Table) -> tuple[Table, list[int]]:
    """The table without its blank rows and those that sum up others, and which those were."""
    numbers = {}
    for name in table.in_use or ():
        cells = table[name]
        if cells.array.dtype == object:
            if cells.counts @ ~np.isnan(cells.as_numbers) > cells.counts.sum() / 2:
                numbers[name] = cells.spread(
                    np.where(np.isinf(cells.as_numbers), np.nan, cells.as_numbers)
                )
        elif cells.array.dtype.kind in "fiu":
            numbers[name] = cells.numbers()
    found = summaries.summary_rows(table, numbers)
    warnings = [*table.warnings, *summaries.describe(table, found, "are left out")]
    if table.blank_rows:
        warnings.append(
            f"Empty rows among the data are left out, {len(table.blank_rows):,} in all. The first: "
            f"{table.where(table.blank_rows[0])}."
        )
    left_out = sorted({*found, *table.blank_rows})
    if left_out:
        table = replace(
            table.with_rows(np.delete(np.arange(table.length), left_out)), warnings=warnings
        )
    return table, left_out


def _of_table(
    table: Table,
    inputs: Columns,
    targets: Targets,
    options: ColumnOptions,
    earlier_warnings: Sequence[str],
    known: Encoding | None,
) -> TableData:
    """The rows that have a target and a weight.

    `known` is the encoding of the net that reads them. With None the inputs are yet to be learnt.
    """
    check_size(table.length, inputs=inputs.width if known else 0, outputs=targets.width)
    values, warnings = encoder.read_targets(targets, table), list(earlier_warnings)
    lacks_target = np.isnan(values).any(1)
    if lacks_target.all():
        raise InputError(f"No row has a value for {quote(list(targets.names))}.")
    if lacks_target.any():
        warnings.append(
            f"{lacks_target.sum():,} of {table.length:,} rows have no target and are left out. "
            f"The first: {table.where(int(lacks_target.argmax()))}."
        )
    rows, weights = np.flatnonzero(~lacks_target), None
    if options.weight is not None:
        weights = roles.read_weights(table, options.weight, rows)
        rows, weights = rows[weights > 0], weights[weights > 0]

    readings = None
    if inputs.origin == "keys":
        matrix = encoder.read_numbers(inputs.names, table)
        x = Expanding(matrix.__getitem__, rows, inputs.width)
        _refuse_sentinels(table, inputs, matrix.T, targets, values)
    else:
        readings = encoder.read_inputs(inputs, table)
        x = encoder.expanding(inputs, readings, rows)
        _refuse_sentinels(table, inputs, readings, targets, values)
        warnings += encoder.unlike_training(inputs, table, readings)
        if known:
            inputs = learning.continued(inputs, readings, has_ranges=bool(firm(known.inputs)))

    groups = None if options.group is None else roles.read_groups(table, options.group, rows)
    times = None if options.time is None else roles.read_times(table, options.time, rows)
    split_by = options.time if options.group is None else options.group
    return TableData(
        x=x,
        y=Expanding(lambda own: encoder.expand_targets(targets, values[own]), rows, targets.width),
        rows=rows,
        table_length=table.length,
        encoding=Encoding(inputs, targets, onnx=known.onnx if known else None),
        targets=targets,
        readings=None if known else readings,
        weights=weights,
        groups=groups,
        times=times,
        split_by=None if split_by is None else table.name_of(str(split_by)),
        warnings=[*table.warnings, *warnings, *_coarse_targets(targets, values[rows])],
    )


def _refuse_sentinels(
    table: Table, inputs: Columns, readings: Iterable[Doubles], targets: Targets, values: Doubles
) -> None:
    """Refuse values such as -999, unless the caller says, now or in a past fit, they are real."""
    if NO_SENTINELS in (table.options.missing or ()):
        return
    for column, own in zip(inputs.columns, readings, strict=True):
        encoder.refuse_sentinels(column, table, own)
    for target, own in zip(targets.columns, values.T, strict=True):
        if NO_SENTINELS in target.missing or any(isinstance(c, str) for c in target.classes):
            continue
        if target.classes:
            places = np.nan_to_num(own, nan=len(target.classes)).astype(np.intp)
            own = np.array([*target.classes, np.nan])[places]
        ranges.refuse_sentinels(table, target.name, own)


def _coarse_targets(targets: Targets, y: Doubles) -> list[str]:
    if targets.classes:
        return []
    is_coarse = (np.abs(y.mean(0)) > _COARSE_TARGET * y.std(0)) & (np.ptp(y, axis=0) > 0)
    return [
        f"The target {quote(name)} varies too little beside its size for float32 predictions. "
        "Subtract a round number from it."
        for name, coarse in zip(targets.names, is_coarse, strict=True)
        if coarse
    ]


def _of_records(given: Records, known: Encoding, widths: tuple[int, int] | None) -> TableData:
    """`known` and `widths` are the encoding and the two ends of a net, if there is one."""
    xs, ys = side_of(given, "input"), side_of(given, "output")
    encoding = with_keys_of(known, xs, ys)
    inputs, outputs = firm(encoding.inputs), firm(encoding.outputs)
    check_size(len(xs), inputs=inputs.width if inputs else 0)
    check_size(len(xs), outputs=outputs.width if outputs else 0)

    def matrix_of(rows: list[DataLike], side: Names[Any] | None, name: str) -> Doubles:
        numbers = as_array(read(side, rows, name) if is_table(rows) else rows, name)
        matrix = numbers.astype(float, copy=False).reshape(len(rows), -1)
        for block in in_blocks(np.arange(len(rows)), matrix.shape[1]):
            checked(matrix[block], name, rows=block)
        return matrix

    x, y = matrix_of(xs, inputs, "input"), matrix_of(ys, outputs, "output")
    if widths not in (None, (x.shape[1], y.shape[1])):
        raise InputError(
            f"The records map {x.shape[1]} to {y.shape[1]}, unlike the net, which maps "
            f"{' to '.join(map(str, widths))}."
        )
    return TableData(
        x=x,
        y=y,
        rows=np.arange(len(x)),
        table_length=len(x),
        encoding=encoding,
        targets=plain_outputs(outputs.names if outputs else map(str, range(y.shape[1])), "table"),
        notes=["Regression of records."],
    )
