"""From a table and its user's choices to a `Problem`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mlpfit.base.arrays import as_array, checked
from mlpfit.base.blocks import Expanding, check_size, in_blocks
from mlpfit.base.checks import choice, names
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import ColumnNames, DataLike, Doubles, Indices, TableLike
from mlpfit.net.names import (
    NO_ENCODING,
    Columns,
    Encoding,
    Target,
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
from mlpfit.tabular.columns import encoder, matching, roles
from mlpfit.tabular.columns.choices import ColumnChoices
from mlpfit.tabular.columns.inference import Inference
from mlpfit.tabular.columns.problem import Problem
from mlpfit.tabular.reading import sentinels, summaries
from mlpfit.tabular.reading.options import NO_SENTINELS, Expected, ReadOptions
from mlpfit.tabular.reading.sources import as_table
from mlpfit.tabular.reading.table import Table

_COARSE_TARGET = 2**17
"""A mean of this many deviations leaves a float32 prediction steps of a hundredth of one."""


def read_problem(
    given: TableLike, options: ReadOptions, choices: ColumnChoices, net: Net | None
) -> Problem:
    """With a `net`, the columns are read as it reads them. Otherwise their kinds are inferred."""
    task = choices.task
    if task is not None:
        task = choice(task, "task", ["regression", "classification"])
    table = _table_or_records(given, options, _expected(choices, net))
    if isinstance(table, Table):
        return _of_table(table, choices, task, net)
    picks_columns = choices.target not in (None, "output") or choices.inputs or choices.ignore
    if picks_columns or task == "classification":
        raise InputError("Records name their own inputs and numeric outputs.")
    if (choices.weight, choices.group, choices.time) != (None, None, None):
        raise InputError("Records have no column for weight, group or time.")
    if net is None:
        return _of_records(table, NO_ENCODING, None)
    return _of_records(table, net._encoding, (net.sizes[0], net.sizes[-1]))


def read_like(given: TableLike, options: ReadOptions, like: Problem, weight: str | None) -> Problem:
    """Another table, with the columns and the targets of that problem."""
    source, outputs = firm(like.encoding.inputs), like.encoding.outputs
    table = _table_or_records(given, options, _expecting(source, like.targets.names))
    are_records = not of_table(outputs)
    if isinstance(table, Table) == are_records:
        raise InputError("It must be records if the training data is, and otherwise a table.")
    if not isinstance(table, Table):
        return _of_records(table, like.encoding, (like.x.shape[1], like.y.shape[1]))
    assert source is not None
    table, _ = _without_summaries(
        table.with_numbers_in(encoder.decimal_marks(source) | encoder.decimal_marks(like.targets))
    )
    return _encoded(Inference(table, ()), source, like.targets, ColumnChoices(weight=weight))


def _table_or_records(given: TableLike, options: ReadOptions, known: Expected) -> Table | Records:
    """A table that holds records, as one from a JSON file may, gives those."""
    if is_records(given):
        return given
    table = as_table(given, options, known)
    if table.length and {"input", "output"} <= table.columns.keys():
        inputs, outputs = table.columns["input"], table.columns["output"]
        if isinstance(inputs[0], RECORD_INPUTS):
            return [{"input": x, "output": y} for x, y in zip(inputs, outputs, strict=True)]
    return table


def _expected(choices: ColumnChoices, net: Net | None) -> Expected:
    encoding = net._encoding if net else NO_ENCODING
    targets = encoding.outputs.names if encoding.outputs else ()
    if choices.target is not None:
        targets = names(choices.target, "target")
    inputs = () if choices.inputs is None else names(choices.inputs, "inputs")
    return _expecting(
        firm(encoding.inputs), (*inputs, *(() if encoding.has_unnamed_target else targets))
    )


def _expecting(source: Columns | None, others: Sequence[str]) -> Expected:
    known = encoder.expected_for(source) if source else Expected()
    return Expected((*known.names, *others), known.encoding)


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


def _of_table(table: Table, choices: ColumnChoices, task: str | None, net: Net | None) -> Problem:
    if not table.length:
        raise InputError("The table has no rows.")
    marks = _may_be_numbers(table, choices, task, net)
    check_size(table.length, inputs=len(marks))
    table, left_out = _without_summaries(table.with_numbers_in(marks))
    categorical = _columns(table, choices.categorical, "categorical")
    inference = Inference(table, categorical, choices.loss_is_for_numbers)
    targets = _targets(inference, choices, task, net)
    source = _inputs(inference, choices, targets, net)
    has_names = net is not None and firm(net._encoding.inputs) is not None
    problem = _encoded(inference, source, targets, choices, is_new=net is None, has_names=has_names)

    notes = [f"Read with {table.description}."] if table.layout else []
    notes += [_describe(target) for target in targets.columns]
    if net is not None and not has_names:
        notes.append(f"The net's inputs are, in order, {quote(list(source.names))}.")
    return replace(problem, notes=notes, left_out=left_out)


def _encoded(
    inference: Inference,
    source: Columns,
    targets: Targets,
    choices: ColumnChoices,
    *,
    is_new: bool = False,
    has_names: bool = True,
) -> Problem:
    """Columns that are new are still to be learnt. A net that `has_names` knows their ranges."""
    table = inference.table
    check_size(table.length, inputs=0 if is_new else source.width, outputs=targets.width)
    values = encoder.read_targets(targets, table)
    rows, weights = _rows_with_targets(inference, targets, values), None
    if choices.weight is not None:
        weights = roles.weights(table, choices.weight, rows)
        rows, weights = rows[weights > 0], weights[weights > 0]
    readings = None
    if source.origin == "keys":
        matrix = encoder.read_numbers(source.names, table)
        x = Expanding(matrix.__getitem__, rows, source.width)
        _refuse_sentinels(table, source, matrix.T, targets, values)
    else:
        readings = encoder.read_inputs(source, table)
        x = encoder.expanding(source, readings, rows)
        _refuse_sentinels(table, source, readings, targets, values)
        inference.warnings += encoder.unlike_training(source, table, readings)
        if not is_new:
            source = matching.continued(source, readings, are_new=not has_names)
    return Problem(
        x=x,
        y=Expanding(
            lambda block: encoder.expand_targets(targets, values[block]), rows, targets.width
        ),
        rows=rows,
        table_length=table.length,
        encoding=Encoding(source, targets),
        targets=targets,
        readings=readings if is_new else None,
        weights=weights,
        groups=None if choices.group is None else roles.groups(table, choices.group, rows),
        times=None if choices.time is None else roles.times(table, choices.time, rows),
        warnings=[*table.warnings, *inference.warnings, *_coarse_targets(targets, values[rows])],
    )


def _columns(table: Table, given: ColumnNames, option: str) -> list[str]:
    """The table's own spellings of the columns that an option names, each once."""
    return list(dict.fromkeys(map(table.name_of, names(given, option))))


def _may_be_numbers(
    table: Table, choices: ColumnChoices, task: str | None, net: Net | None
) -> dict[str, str | None]:
    """The columns in use that neither the caller nor the net takes for labels, with known marks."""
    encoding = net._encoding if net else NO_ENCODING
    own_inputs, own_outputs = firm(encoding.inputs), firm(encoding.outputs)
    if choices.target is not None:
        targets = _columns(table, choices.target, "target")
    else:
        targets = list(own_outputs.names) if own_outputs else []
    if own_inputs:
        inputs = encoder.decimal_marks(own_inputs)
    else:
        chosen = list(table.columns) if choices.inputs is None else choices.inputs
        barred = {*targets, *table.categorical, *_columns(table, choices.ignore, "ignore")}
        inputs = {name: None for name in _columns(table, chosen, "inputs") if name not in barred}
    if task == "classification" or encoding.classes:
        targets = []
    known = encoder.decimal_marks(own_outputs) if own_outputs else {}
    labels = set(_columns(table, choices.categorical, "categorical"))
    marks = inputs | {name: known.get(name) for name in targets}
    return {name: mark for name, mark in marks.items() if name not in labels}


def _targets(
    inference: Inference, choices: ColumnChoices, task: str | None, net: Net | None
) -> Targets:
    table = inference.table
    wanted = [] if choices.target is None else _columns(table, choices.target, "target")
    if net is not None:
        return matching.target_columns(net, inference, wanted, task)
    if not wanted:
        raise InputError(f"Give target, the column to predict: {quote(list(table.columns))}.")
    return inference.targets(wanted, task)


def _inputs(
    inference: Inference, choices: ColumnChoices, targets: Targets, net: Net | None
) -> Columns:
    table = inference.table
    barred = {*_columns(table, targets.names, "target"), *_columns(table, choices.ignore, "ignore")}
    if choices.inputs is None:
        options = {"weight": choices.weight, "group": choices.group}
        with_roles = {
            roles.cells_for(table, name, option).name
            for option, name in options.items()
            if name is not None
        }
        skipped = barred | with_roles
        chosen = [name for name in table.columns if name not in skipped]
    else:
        chosen = _columns(table, choices.inputs, "inputs")
        both = barred.intersection(chosen)
        if both:
            raise InputError(f"{quote(min(both))} is in inputs, but is a target or ignored.")
    if net is None:
        return inference.inputs(chosen, are_chosen=choices.inputs is not None)
    own = firm(net._encoding.inputs)
    if own and (choices.inputs or choices.categorical or barred.intersection(own.names)):
        raise InputError(f"The net keeps its own inputs, {quote(net.inputs)}.")
    return matching.input_columns(net, table, chosen)


def _rows_with_targets(inference: Inference, targets: Targets, values: Doubles) -> Indices:
    table, lacks_target = inference.table, np.isnan(values).any(1)
    if lacks_target.all():
        raise InputError(f"No row has a value for {quote(list(targets.names))}.")
    if lacks_target.any():
        inference.warnings.append(
            f"{lacks_target.sum():,} of {table.length:,} rows have no target and are left out. "
            f"The first: {table.where(int(lacks_target.argmax()))}."
        )
    return np.flatnonzero(~lacks_target)


def _refuse_sentinels(
    table: Table, source: Columns, readings: Iterable[Doubles], targets: Targets, values: Doubles
) -> None:
    """Unless the caller has said, now or in an earlier fit, that such values are real."""
    if NO_SENTINELS in (table.options.missing or ()):
        return
    for column, own in zip(source.columns, readings, strict=True):
        encoder.refuse_sentinels(column, table, own)
    for target, own in zip(targets.columns, values.T, strict=True):
        if NO_SENTINELS in target.missing or any(isinstance(c, str) for c in target.classes):
            continue
        if target.classes:
            places = np.nan_to_num(own, nan=len(target.classes)).astype(np.intp)
            own = np.array([*target.classes, np.nan])[places]
        sentinels.refuse(table, target.name, own)


def _of_records(given: Records, known: Encoding, widths: tuple[int, int] | None) -> Problem:
    inputs, outputs = side_of(given, "input"), side_of(given, "output")
    encoding = with_keys_of(known, inputs, outputs)
    keys = {"inputs": firm(encoding.inputs), "outputs": firm(encoding.outputs)}
    check_size(len(inputs), **{name: side.width for name, side in keys.items() if side})
    x = _matrix_of(inputs, firm(encoding.inputs), "input")
    y = _matrix_of(outputs, firm(encoding.outputs), "output")
    if widths not in (None, (x.shape[1], y.shape[1])):
        raise InputError(
            f"The records map {x.shape[1]} to {y.shape[1]}, unlike the net, which maps "
            f"{' to '.join(map(str, widths))}."
        )
    own_outputs = firm(encoding.outputs)
    output_names = own_outputs.names if own_outputs else map(str, range(y.shape[1]))
    return Problem(
        x=x,
        y=y,
        rows=np.arange(len(x)),
        table_length=len(x),
        encoding=encoding,
        targets=plain_outputs(output_names, "table"),
        notes=["Regression of records."],
    )


def _matrix_of(rows: list[DataLike], side: Any, name: str) -> Doubles:
    matrix = as_array(read(side, rows, name) if is_table(rows) else rows, name).astype(
        float, copy=False
    )
    matrix = matrix.reshape(len(rows), -1)
    for block in in_blocks(np.arange(len(rows)), matrix.shape[1]):
        checked(matrix[block], name, rows=block)
    return matrix


def _describe(target: Target) -> str:
    if target.classes:
        return f"Classification of {quote(target.name)} into {quote(list(target.classes))}."
    return f"Regression of {quote(target.name)}."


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
