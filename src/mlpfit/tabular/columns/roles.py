"""What each column of a table is for: a target, an input, or the rows' weight, group or time.

The caller's options decide, and so does a net that is given. What is left open is inferred.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from mlpfit.base.checks import choice, names
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import ColumnNames, Doubles, Indices, Label, Mask
from mlpfit.net.names import (
    NO_ENCODING,
    Column,
    Columns,
    Names,
    Targets,
    firm,
    label_key,
    places_by_number,
)
from mlpfit.net.net import Net
from mlpfit.net.rows import is_numbering, require_names
from mlpfit.tabular.columns import encoder
from mlpfit.tabular.columns.inference import Inference, label_keys
from mlpfit.tabular.reading.cells import Cells
from mlpfit.tabular.reading.date_cells import DateCells
from mlpfit.tabular.reading.table import Table


@dataclass(frozen=True, kw_only=True, eq=False)
class ColumnOptions:
    """The options of `fit_table` and `evaluate` that say what each column is for."""

    target: ColumnNames | None = None
    task: str | None = None
    inputs: ColumnNames | None = None
    ignore: ColumnNames = ()
    categorical: ColumnNames = ()
    weight: str | None = None
    group: str | None = None
    time: str | None = None
    loss_is_for_numbers: bool = False
    """Whether the caller has chosen a loss that only a regression would have."""

    def __post_init__(self) -> None:
        if self.group is not None and self.time is not None:
            raise InputError(
                "Give group or time, not both: one scores a net on groups that it has not seen, "
                "and the other on later rows."
            )
        if self.task is not None:
            task = choice(self.task, "task", ["regression", "classification"])
            object.__setattr__(self, "task", task)


def named(table: Table, given: ColumnNames, option: str) -> list[str]:
    """The table's own spellings of the columns that an option names, each once."""
    return list(dict.fromkeys(map(table.name_of, names(given, option))))


def possible_numbers(
    table: Table, options: ColumnOptions, net: Net | None
) -> dict[str, str | None]:
    """The columns in use that neither the caller nor the net takes for labels.

    Each has its decimal mark, if the net has stored one.
    """
    encoding = net._encoding if net else NO_ENCODING
    own_inputs, own_outputs = firm(encoding.inputs), firm(encoding.outputs)
    if options.target is not None:
        targets = named(table, options.target, "target")
    else:
        targets = list(own_outputs.names) if own_outputs else []
    if own_inputs:
        inputs = encoder.decimal_marks(own_inputs)
    else:
        chosen = list(table.columns) if options.inputs is None else options.inputs
        barred = {*targets, *table.categorical, *named(table, options.ignore, "ignore")}
        inputs = {name: None for name in named(table, chosen, "inputs") if name not in barred}
    if options.task == "classification" or encoding.classes:
        targets = []
    known = encoder.decimal_marks(own_outputs) if own_outputs else {}
    labels = set(named(table, options.categorical, "categorical"))
    marks = inputs | {name: known.get(name) for name in targets}
    return {name: mark for name, mark in marks.items() if name not in labels}


# Targets


def choose_targets(inference: Inference, options: ColumnOptions, net: Net | None) -> Targets:
    """A net's own targets, or else the columns that `target` names."""
    table, task = inference.table, options.task
    wanted = [] if options.target is None else named(table, options.target, "target")
    if net is None:
        if not wanted:
            raise InputError(f"Give target, the column to predict: {quote(list(table.columns))}.")
        return inference.targets(wanted, task)

    encoding = net._encoding
    if encoding.has_unnamed_target and len(wanted) == 1:
        encoding = encoding.with_target_named(wanted[0])
    own = encoding.outputs
    if own and own.origin == "table":
        if wanted and set(wanted) != set(map(table.find, own.names)):
            raise InputError(
                f"target is {quote(wanted)}, but the net's is {quote(list(own.names))}. "
                "Rename the column, or leave target out."
            )
        if task not in (None, "classification" if own.classes else "regression"):
            raise InputError(f"task is {task!r}, but the net was fitted for the other one.")
        return own

    own_names = own.names if own else ()
    # Targets that share no name with the outputs are the caller's own choice for them.
    if own_names and (not wanted or set(wanted) & set(map(table.find, own_names))):
        found = list(map(table.name_of, own_names))
        if wanted and set(wanted) != set(found):
            raise InputError(
                f"target is {quote(wanted)}, but the net's outputs are "
                f"{quote(list(own_names))}. Rename the columns, or leave target out."
            )
        wanted = found
    if not wanted:
        raise InputError("The net does not name its outputs, so give target.")
    return _targets_to_suit(net, own_names, inference, wanted, task)


def _targets_to_suit(
    net: Net, own_names: tuple[str, ...], inference: Inference, wanted: list[str], task: str | None
) -> Targets:
    """The `wanted` columns as numbers or as classes, whichever the net's last layer gives."""
    width = net.sizes[-1]
    is_binary = width == 1 and bool(net._head.classes)
    if task is None and width != len(wanted):
        task = "classification"
    elif task is None and not is_binary:
        task = "regression"
    try:
        targets = inference.targets(wanted, task)
    except InputError as error:
        raise InputError(f"{error} The net has {width} outputs to find targets for.") from None
    if is_binary and targets.class_counts == (2,):
        return targets
    if task == "classification" and len(wanted) == 1:
        known = _classes_of_outputs(targets.columns[0].classes, own_names, width)
        targets = Names((structs.replace(targets.columns[0], classes=known),))
    if targets.width != width:
        raise InputError(
            f"The net has {width} outputs, but {quote(wanted)} needs {targets.width}: one for "
            "each number, or for each class."
        )
    return targets


def _classes_of_outputs(
    labels: tuple[Label, ...], outputs: tuple[str, ...], width: int
) -> tuple[Label, ...]:
    """The class that each output stands for, even if the table's `labels` happen to lack some."""
    by_key = {label_key(label): label for label in labels}
    are_labels = not by_key.keys().isdisjoint(map(label_key, outputs)) or places_by_number(outputs)
    if not are_labels and set(labels) <= set(range(width)):
        return tuple(range(width))
    if len(outputs) > 1:  # Reading the column then refuses any other label.
        return tuple(by_key.get(label_key(name), name) for name in outputs)
    return labels


# Inputs


def choose_inputs(
    inference: Inference, options: ColumnOptions, targets: Targets, net: Net | None
) -> Columns:
    """A net's own inputs, or else those that `inputs` names, or else all that have no other use."""
    table = inference.table
    barred = {*named(table, targets.names, "target"), *named(table, options.ignore, "ignore")}
    if options.inputs is None:
        roles = {"weight": options.weight, "group": options.group}
        skipped = barred | {
            _cells_of(table, name, option).name
            for option, name in roles.items()
            if name is not None
        }
        chosen = [name for name in table.columns if name not in skipped]
    else:
        chosen = named(table, options.inputs, "inputs")
        both = barred.intersection(chosen)
        if both:
            raise InputError(f"{quote(min(both))} is in inputs, but is a target or ignored.")
    if net is None:
        return inference.inputs(chosen, are_chosen=options.inputs is not None)
    own = firm(net._encoding.inputs)
    if own and (options.inputs or options.categorical or barred.intersection(own.names)):
        raise InputError(f"The net keeps its own inputs, {quote(net.inputs)}.")
    return own or input_columns(net, table, chosen)


def input_columns(net: Net, table: Table, chosen: Sequence[str]) -> Columns:
    """The `chosen` columns as numbers, in their order, for a net that has stored no columns.

    A net that was trained on a frame takes that frame's, unless the table has no names either.
    """
    from_frame = net._encoding.input_names
    has_names = not ("no header" in table.layout or is_numbering(list(table.columns)))
    if from_frame and (has_names or set(from_frame) <= set(chosen)):
        found = list(map(table.name_of, from_frame))
        require_names(chosen, found, "Without its targets and ignored columns, the table")
        chosen = found
    if len(chosen) != net.sizes[0]:
        raise InputError(
            f"The net has {net.sizes[0]} inputs with no names, so it needs as many columns, but "
            f"there are {len(chosen)}: {quote(list(chosen))}."
        )
    columns = []
    for name in chosen:
        cells = table[name]
        if cells.array.dtype == object and cells.are_truths():
            columns.append(Column(cells.name, "boolean"))
        else:
            columns.append(Column(cells.name, notation=cells.number_notation()))
    return Names(tuple(columns))


# Weights, groups and times. Only the rows that are used need a value.


def read_weights(table: Table, name: str, rows: Indices) -> Doubles:
    cells = _cells_of(table, name, "weight")
    values = cells.numbers()[rows]
    _refuse(cells, rows, ~(values >= 0), "a weight must be a number, 0 or more")
    if not values.any():
        raise InputError(f"The weights in {quote(cells.name)} are all 0.")
    return values


def read_groups(table: Table, name: str, rows: Indices) -> Indices:
    cells = _cells_of(table, name, "group").as_labels()
    _, of_each_value = np.unique(label_keys(cells), return_inverse=True)
    values = cells.spread(of_each_value.tolist(), fill=-1)[rows]
    _refuse(cells, rows, values < 0, "every row needs a group")
    return values


def read_times(table: Table, name: str, rows: Indices) -> Doubles:
    cells = _cells_of(table, name, "time")
    kind = Inference(replace(table, categorical=frozenset()), categorical=()).kind(cells)
    if kind not in ("date", "number"):
        raise InputError(
            f"time is {quote(cells.name)}, but must name a column of dates or numbers."
        )
    dated = DateCells(cells)
    values = (dated.days(dated.notation()) if kind == "date" else cells.numbers())[rows]
    _refuse(cells, rows, np.isnan(values), "every row needs a time")
    return values


def _cells_of(table: Table, name: object, option: str) -> Cells:
    listed = names(name, option) if isinstance(name, str | int | np.integer) else ()
    if len(listed) != 1:
        raise InputError(f"{option} is {quote(name)}, but must be the name of one column.")
    try:
        return table[listed[0]]
    except InputError as error:
        raise InputError(f"{option} must name a column. {error}") from None


def _refuse(cells: Cells, rows: Indices, is_faulty: Mask, wanted: str) -> None:
    if is_faulty.any():
        raise cells.fault_in_row(int(rows[is_faulty.argmax()]), f"but {wanted}")
