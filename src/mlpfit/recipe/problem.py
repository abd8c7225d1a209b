"""A table and its user's choices, as the numbers that a net is fitted to or scored on."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from mlpfit.base.arrays import as_array, checked
from mlpfit.base.checks import choice, names
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Doubles, Indices
from mlpfit.encoding import records
from mlpfit.encoding.columns import Target
from mlpfit.encoding.encoding import NO_ENCODING, Columns, Encoding, Targets, by_names
from mlpfit.net.net import Net
from mlpfit.recipe import matching
from mlpfit.recipe.inference import Inference
from mlpfit.tables.table import ReadOptions, Table

MAX_INPUT_CELLS = 2**31
_COARSE_TARGET = 2**17
"""A mean of this many deviations leaves a float32 prediction steps of a hundredth of one."""


@dataclass(frozen=True, eq=False)
class Problem:
    x: Doubles
    y: Doubles
    """Values, or one-hot classes."""
    rows: Indices
    """The table's numbers for the rows of `x` and `y`."""
    encoding: Encoding
    targets: Targets
    notes: list[str]
    warnings: list[str]

    @classmethod
    def read(
        cls,
        given: Any,
        options: ReadOptions,
        target: Any,
        task: str | None,
        net: Net | None,
        inputs: Any = None,
        ignore: Any = (),
        categorical: Any = (),
    ) -> "Problem":
        task = None if task is None else choice(task, "task", ["regression", "classification"])
        table = records.table_or_records(given, options)
        if not isinstance(table, Table):
            if target not in (None, "output") or task == "classification" or inputs or ignore:
                raise InputError("Records name their own inputs and numeric outputs.")
            return cls._of_records(table, net)
        if not table.length:
            raise InputError("The table has no rows.")

        def columns(value: Any, option: str) -> list[str]:
            return list(dict.fromkeys(table[name].name for name in names(value, option)))

        inference = Inference(table, columns(categorical, "categorical"))
        wanted = [] if target is None else columns(target, "target")
        if net is not None:
            targets = matching.target_columns(net, inference, wanted, task)
        elif wanted:
            targets = inference.targets(wanted, task)
        else:
            raise InputError(f"Give target, the column to predict: {quote(list(table.columns))}.")

        barred = columns(targets.names, "target") + columns(ignore, "ignore")
        chosen = list(table.columns) if inputs is None else columns(inputs, "inputs")
        if inputs is not None and (both := set(chosen) & set(barred)):
            raise InputError(f"{quote(min(both))} is in inputs, but is a target or ignored.")
        chosen = [name for name in chosen if name not in barred]
        if net is None:
            source: Any = inference.inputs(chosen, are_chosen=inputs is not None)
        elif net.inputs and (inputs or categorical or set(net.inputs) & set(barred)):
            raise InputError(f"The net keeps its own inputs, {quote(net.inputs)}.")
        else:
            source = matching.input_columns(net, table, chosen)
            columns(source.names, "inputs")  # Keys would read an absent column as zeros.
        if table.length * source.width > MAX_INPUT_CELLS:
            raise InputError(
                f"{table.length:,} rows of {source.width:,} inputs are too many to hold. "
                "Trainer.fit streams arrays of any size."
            )

        values = targets.read(table)
        rows = np.flatnonzero(~np.isnan(values).any(1))
        if not len(rows):
            raise InputError(f"No row has a value for {quote(list(targets.names))}.")
        if len(rows) < table.length:
            first = table.where(int(np.isnan(values).any(1).argmax()))
            inference.warnings.append(
                f"{table.length - len(rows):,} of {table.length:,} rows have no target and are "
                f"left out. The first: {first}."
            )
        x, y = source.encode(table, "table"), targets.expand(values[rows])
        notes = [f"Read with {table.layout}."] * bool(table.layout)
        notes += [_describe(target) for target in targets.targets]
        if net is not None and net.inputs is None:
            notes.append(f"The net's inputs are, in order, {quote(chosen)}.")
        warnings = inference.warnings + _coarse(targets, y)
        x = x if len(rows) == table.length else x[rows]
        return cls(x, y, rows, Encoding(source, targets), targets, notes, warnings)

    @classmethod
    def _of_records(cls, given: Any, net: Net | None) -> "Problem":
        sides = records.side(given, "input"), records.side(given, "output")
        encoding = (net._encoding if net else NO_ENCODING).with_keys_of(*sides)
        x, y = (
            as_array(by_names(keys, side, name), name).astype(float).reshape(len(side), -1)
            for keys, side, name in zip(
                (encoding.inputs, encoding.outputs), sides, ("input", "output"), strict=True
            )
        )
        checked(x, "input"), checked(y, "output")
        if net and (x.shape[1], y.shape[1]) != (net.sizes[0], net.sizes[-1]):
            raise InputError(f"The records map {x.shape[1]} to {y.shape[1]}, unlike {net}.")
        outputs = encoding.outputs.names if encoding.outputs else map(str, range(y.shape[1]))
        targets = Targets(tuple(map(Target, outputs)))
        return cls(x, y, np.arange(len(x)), encoding, targets, ["Regression of records."], [])

    def finish(self, net: Net, training: Indices, *, is_fresh: bool) -> Net:
        """The fitted net with its encoding. An unseen category is made to act as the average."""
        if is_fresh and isinstance(source := self.encoding.inputs, Columns):
            kernel, bias = (array.astype(float) for array in net.weights[0])
            ends = accumulate(column.width for column in source.columns)
            for column, end in zip(source.columns, ends, strict=True):
                hot = self.x[:, (own := slice(end - column.width, end))]
                if column.levels and not net.layers[0].residual and hot.any(1).all():
                    # One of these inputs is 1 in every row, so a constant can move to the bias.
                    seen = (shares := hot[training].mean(0)) > 0
                    average = shares @ kernel[own]
                    kernel[own], bias = (kernel[own] - average) * seen[:, None], bias + average
            net = net._with_layer(0, kernel, bias)
        return net._encoded(replace(self.encoding, scaling=net._encoding.scaling))


def _describe(target: Target) -> str:
    if target.classes:
        return f"Classification of {quote(target.name)} into {quote(list(target.classes))}."
    return f"Regression of {quote(target.name)}."


def _coarse(targets: Targets, y: Doubles) -> list[str]:
    is_coarse = (np.abs(y.mean(0)) > _COARSE_TARGET * y.std(0)) & (np.ptp(y, axis=0) > 0)
    return [
        f"The target {quote(name)} varies too little beside its size for float32 predictions. "
        "Subtract a round number from it."
        for name, coarse in zip(targets.names, is_coarse, strict=False)
        if coarse and not targets.heads
    ]
