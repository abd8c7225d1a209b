"""The commands that run a net on a table: `predict` and `evaluate`."""

import gzip
from json import dumps
from pathlib import Path
from typing import Annotated

import numpy as np
from cyclopts import Parameter

from mlpfit.base.errors import InputError, warn
from mlpfit.base.saving import check_writable, write_atomically
from mlpfit.base.text import as_text
from mlpfit.base.types import AnyArray, DataLike
from mlpfit.cli.options import AUTOMATIC, Names, Reading
from mlpfit.cli.output import as_csv, check_destination, destination, files_of
from mlpfit.formats.load import load
from mlpfit.net.names import firm
from mlpfit.net.net import Net
from mlpfit.tabular import scores
from mlpfit.tabular.columns import encoder, matching
from mlpfit.tabular.columns.choices import ColumnChoices
from mlpfit.tabular.evaluate import read_and_score
from mlpfit.tabular.reading import numerals
from mlpfit.tabular.reading.cells import GAP, Cells
from mlpfit.tabular.reading.options import Expected
from mlpfit.tabular.reading.sources import as_table
from mlpfit.tabular.reading.table import Table


def predict(
    net: Path,
    table: Path,
    /,
    *,
    out: Annotated[Path | None, Parameter(alias="-o")] = None,
    proba: bool = False,
    threshold: float | None = None,
    interval: float | None = None,
    keep: Names = None,
    ignore: Names = None,
    reading: Reading = AUTOMATIC,
) -> None:
    """Predict each row of a table, as CSV.

    Args:
        net: A net in any format that can be read.
        table: A file, or - for standard input. Its columns are matched by name, or in order if
            the net has no names.
        out: The file to write, gzipped if it ends in .gz. By default, standard output.
        proba: Add the probability of each class.
        threshold: Give the positive class wherever its probability is this or more.
            A net that ends in sigmoids then gives a 0 or 1 for each, in place of its outputs.
        interval: Add a low and a high end that hold this share of actual values, such as 0.9.
        keep: A column to copy to the output, such as an identifier. Repeat it for more.
        ignore: A column that a net with no names should skip. Repeat it for more.
    """
    if out is not None:
        out = destination(out)
        check_destination(out, *files_of(net), table)
        if out.suffix.lower() in (".xlsx", ".parquet", ".json", ".jsonl", ".tsv"):
            raise InputError(f"predict writes CSV, which {out} would not be taken for.")
        check_writable(out)
    fitted = load(net)
    source = firm(fitted._encoding.inputs)
    named = [*(fitted.inputs or ()), *(keep or ()), *(ignore or ())]
    rows = as_table(table, reading, encoder.expected_for(source) if source else Expected(named))
    kept = [rows[name] for name in keep or ()]
    skipped = set(map(rows.name_of, [*(keep or ()), *(ignore or ())]))
    x = rows if source else _in_order(fitted, rows, skipped)
    columns = [(cells.name, _as_given(cells)) for cells in kept]
    for name, values in _answers(fitted, x, threshold, interval, proba=proba):
        is_taken = name in dict(columns)
        columns.append((f"predicted {name}" if is_taken else name, values))
    text = as_csv([name for name, _ in columns], [values for _, values in columns])
    if out is None:
        # With PYTHONUNBUFFERED, a write that is cut short is not noticed until the next one.
        print(text.removesuffix("\n"))
    elif out.suffix.lower() == ".gz":
        write_atomically(out, gzip.compress(text.encode(), mtime=0))
    else:
        write_atomically(out, text.encode())


def evaluate(
    net: Path,
    table: Path,
    /,
    *,
    target: Names = None,
    weight: str | None = None,
    ignore: Names = None,
    json: bool = False,
    reading: Reading = AUTOMATIC,
) -> None:
    """Score a net on a table, beside always guessing that table's mean.

    Args:
        net: A net in any format that can be read.
        table: A file with the inputs and the targets, or - for standard input.
        target: The column to compare with, if the net does not name it. Repeat it for several.
        weight: A column that says how much each row counts.
        ignore: A column that a net with no names should skip. Repeat it for more.
        json: Give the scores as JSON.
    """
    columns = ColumnChoices(target=target, weight=weight, ignore=ignore or ())
    figures = read_and_score(load(net), table, reading, columns)
    text = f"{figures['rows']:,} rows\n{as_text(scores.as_grid(figures))}"
    print(dumps(figures) if json else text)


def _in_order(net: Net, table: Table, skipped: set[str]) -> DataLike:
    """The inputs of a net that has no names for them."""
    names = [name for name in table.columns if name not in skipped]
    x = encoder.encode(matching.input_columns(net, table, names), table)
    if any(numerals.parse(name, ".") for name in names):
        warn("The header has numbers. If it is data, give --header 0.")
    return x


def _as_given(cells: Cells) -> AnyArray:
    """Text as it was written, and nothing for a frame's NaN or NaT."""
    is_text = np.array([isinstance(cell, str) for cell in cells.array], bool)
    shown = np.array(list(cells.array), object)
    shown[(cells.codes == GAP) & ~is_text] = None
    return shown


def _answers(
    net: Net, x: DataLike, threshold: float | None, interval: float | None, *, proba: bool
) -> list[tuple[str, AnyArray]]:
    """The columns of the output, each with its name."""
    head = net._head
    names = net.outputs or [f"output {i + 1}" for i in range(head.outputs)]
    gives_labels = head.is_exclusive or threshold is not None
    if gives_labels and not (head.is_exclusive or head.link == "sigmoid"):
        raise InputError(
            "threshold is for a classifier from fit or sigmoid outputs, but this net gives numbers."
        )
    values = net.predict_labels(x, threshold=threshold) if gives_labels else net.predict(x)
    columns = list(zip(names, np.reshape(values, (-1, len(names))).T, strict=True))
    if interval is not None:
        low, high = net.predict_interval(x, level=interval)
        for i, name in enumerate(names):
            columns += [(f"{name} low", low[:, i]), (f"{name} high", high[:, i])]
    if proba:
        chances = net.predict_proba(x)
        targets = zip(names if head.is_exclusive else ["class"], head.classes, strict=True)
        titles = [f"p({name}={label})" for name, labels in targets for label in labels]
        columns += zip(titles, chances.T, strict=True)
    return columns
