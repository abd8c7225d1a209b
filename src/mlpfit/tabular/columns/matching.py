"""Which columns of a table an existing net reads and predicts."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Doubles, Label
from mlpfit.net import rows
from mlpfit.net.names import Column, Columns, Names, Targets, firm, label_key, places_by_number
from mlpfit.net.net import Net
from mlpfit.tabular.columns import levels
from mlpfit.tabular.columns.inference import Inference
from mlpfit.tabular.reading import ranges
from mlpfit.tabular.reading.table import Table


def input_columns(net: Net, table: Table, names: Sequence[str]) -> Columns:
    """The net's own, or if it has none the columns of `names`, as numbers.

    A net that was trained on a frame takes that frame's, unless the table has no names either.
    """
    if own := firm(net._encoding.inputs):
        return own
    from_frame = net._encoding.input_names
    has_names = not ("no header" in table.layout or rows.is_numbering(list(table.columns)))
    if from_frame and (has_names or set(from_frame) <= set(names)):
        found = list(map(table.name_of, from_frame))
        rows.require_names(names, found, "Without its targets and ignored columns, the table")
        names = found
    if len(names) != net.sizes[0]:
        raise InputError(
            f"The net has {net.sizes[0]} inputs with no names, so it needs as many columns, but "
            f"there are {len(names)}: {quote(list(names))}."
        )
    columns = []
    for name in names:
        cells = table[name]
        if cells.array.dtype == object and cells.are_truths():
            columns.append(Column(cells.name, "boolean"))
        else:
            columns.append(Column(cells.name, notation=cells.number_notation()))
    return Names(tuple(columns))


def continued(source: Columns, values: Sequence[Doubles], *, are_new: bool) -> Columns:
    """The columns of a net that goes on to learn from `values`, which is what they read.

    New columns take their range from those. Others keep theirs, unless it would call them far.
    """
    columns = []
    for column, own in zip(source.columns, values, strict=True):
        if are_new and column.kind == "number":
            column = replace(column, range=ranges.range_of(own))
        elif column.range and ranges.are_far(own, column.range).any():
            column = replace(column, range=ranges.range_of(np.append(own, column.range)))
        columns.append(levels.with_hashes(column))
    return Names(tuple(columns), encoding=source.encoding)


def target_columns(
    net: Net, inference: Inference, names: Sequence[str], task: str | None
) -> Targets:
    """The net's own, or if it has none the columns of `names`, read to suit its last layer."""
    encoding = net._encoding
    if encoding.has_unnamed_target and len(names) == 1:
        encoding = encoding.with_target_named(names[0])
    own, width = encoding.outputs, net.sizes[-1]
    if own and own.origin == "table":
        if names and set(names) != set(map(inference.table.find, own.names)):
            raise InputError(
                f"target is {quote(list(names))}, but the net's is {quote(list(own.names))}. "
                "Rename the column, or leave target out."
            )
        if task not in (None, "classification" if own.classes else "regression"):
            raise InputError(f"task is {task!r}, but the net was fitted for the other one.")
        return own
    own_names = own.names if own else ()
    # Targets that share no name with the outputs are the caller's own choice for them.
    if own_names and (not names or set(names) & set(map(inference.table.find, own_names))):
        found = list(map(inference.table.name_of, own_names))
        if names and set(names) != set(found):
            raise InputError(
                f"target is {quote(list(names))}, but the net's outputs are "
                f"{quote(list(own_names))}. Rename the columns, or leave target out."
            )
        names = found
    if not names:
        raise InputError("The net does not name its outputs, so give target.")
    is_binary = width == 1 and bool(net._head.classes)
    if task is None and width != len(names):
        task = "classification"
    elif task is None and not is_binary:
        task = "regression"
    try:
        targets = inference.targets(list(names), task)
    except InputError as error:
        raise InputError(f"{error} The net has {width} outputs to find targets for.") from None
    if is_binary and targets.class_counts == (2,):
        return targets
    if task == "classification" and len(names) == 1:
        known = _classes_of_outputs(targets.columns[0].classes, own_names, width)
        targets = Names((replace(targets.columns[0], classes=known),))
    if targets.width != width:
        raise InputError(
            f"The net has {width} outputs, but {quote(list(names))} needs {targets.width}: one for "
            "each number, or for each class."
        )
    return targets


def _classes_of_outputs(
    labels: tuple[Label, ...], names: tuple[str, ...], width: int
) -> tuple[Label, ...]:
    """The class that each output stands for, even if the table's `labels` happen to lack some."""
    by_key = {label_key(label): label for label in labels}
    are_names = not by_key.keys().isdisjoint(map(label_key, names)) or places_by_number(names)
    if not are_names and set(labels) <= set(range(width)):
        return tuple(range(width))
    if len(names) > 1:  # Reading the column then refuses any other label.
        return tuple(by_key.get(label_key(name), name) for name in names)
    return labels
