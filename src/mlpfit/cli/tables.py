"""The commands that take a table: `fit`, `predict` and `evaluate`."""

import gzip
import sys
from json import dumps
from pathlib import Path
from typing import Annotated

import numpy as np
from cyclopts import Parameter

from mlpfit.base.errors import InputError, warn
from mlpfit.base.saving import check_writable, descriptor_of, write_atomically
from mlpfit.base.text import as_text
from mlpfit.base.types import AnyArray, DataLike
from mlpfit.cli import compile_cache, streams
from mlpfit.cli.options import AUTOMATIC, Reading, Sizes, parse_sizes
from mlpfit.cli.output import as_csv, check_destination, destination, files_of
from mlpfit.formats.load import load
from mlpfit.formats.registry import format_for
from mlpfit.net.net import Net, encoding_of, head_of
from mlpfit.recipe import matching, scores
from mlpfit.recipe.choices import ColumnChoices, TrainingChoices
from mlpfit.recipe.reading import read_problem
from mlpfit.tables import numerals
from mlpfit.tables.cells import GAP, Cells
from mlpfit.tables.sources import as_table
from mlpfit.tables.table import Table

Names = list[str] | None
_STDOUT = 1


def fit(
    table: Path,
    /,
    *,
    out: Annotated[Path, Parameter(alias="-o")],
    target: Names = None,
    net: Path | None = None,
    seed: int | None = None,
    task: str | None = None,
    inputs: Names = None,
    ignore: Names = None,
    categorical: Names = None,
    hidden: Sizes = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    optimizer: str | None = None,
    loss: str | None = None,
    validation_split: float | None = None,
    patience: int | None = None,
    timeout: float | None = None,
    log: bool | None = None,
    json: bool = False,
    reading: Reading = AUTOMATIC,
) -> None:
    """Fit a net to a table, save it, and show its scores on held-out rows.

    Args:
        table: A CSV, TSV, .csv.gz, xlsx, JSON Lines or Parquet file, or - for standard input.
        out: The MlpJson file to write, or - for standard output.
        target: The column to predict. Repeat it for several.
        net: A net to continue from, or a Superalgos tree to build.
        seed: The same seed gives the same net.
        task: regression or classification. By default the target decides.
        inputs: A column to learn from. Repeat it for more. By default all.
        ignore: A column to leave out. Repeat it for more.
        categorical: A column to read as categories. Repeat it for more.
        hidden: The sizes of the hidden layers. By default 128,128,128.
        epochs: The number of passes over the rows.
        batch_size: The rows in one update.
        lr: The learning rate.
        optimizer: A name such as adam, in place of the default recipe.
        loss: A name such as mae or huber.
        validation_split: The share of rows held out. By default 0.1.
        patience: Stop after this many epochs without a better validation loss.
        timeout: Stop after about this many seconds.
        log: Write a line for each epoch to standard error.
        json: Give the scores as JSON.
    """
    out = destination(out)
    check_destination(out, table)
    if out.is_dir() or format_for(out) == "onnx":
        raise InputError(f"fit writes an MlpJson file, which {out} cannot be. Convert it after.")
    check_writable(out)
    columns = ColumnChoices(
        target=target, task=task, inputs=inputs, ignore=ignore or (), categorical=categorical or ()
    )
    training = TrainingChoices(
        hidden=None if hidden is None else parse_sizes(hidden, "hidden"),
        seed=seed,
        validation_split=validation_split,
        optimizer=optimizer,
        lr=lr,
        loss=loss,
        epochs=epochs,
        batch_size=batch_size,
        patience=patience,
        timeout=timeout,
        log=streams.tell if log else False,
    )
    compile_cache.turn_on()
    from mlpfit.recipe.fit_table import read_fit_and_score

    result = read_fit_and_score(table, net, reading, columns, training)
    result.net.save(out)
    has_taken_stdout = descriptor_of(out) == _STDOUT
    shown = dumps(result.scores) if json else result
    print(shown, file=sys.stderr if has_taken_stdout else sys.stdout)


def predict(
    net: Path,
    table: Path,
    /,
    *,
    out: Annotated[Path | None, Parameter(alias="-o")] = None,
    proba: bool = False,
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
    rows = as_table(table, reading, fitted.inputs or ())
    kept = [rows[name] for name in keep or ()]
    skipped = {rows[name].name for name in [*(keep or ()), *(ignore or ())]}
    x = rows if encoding_of(fitted).inputs else _in_order(fitted, rows, skipped)
    columns = [(cells.name, _as_given(cells)) for cells in kept]
    for name, values in _answers(fitted, x, proba=proba):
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
    ignore: Names = None,
    json: bool = False,
    reading: Reading = AUTOMATIC,
) -> None:
    """Score a net on a table, beside always guessing that table's mean.

    Args:
        net: A net in any format that can be read.
        table: A file with the inputs and the targets, or - for standard input.
        target: The column to compare with, if the net does not name it. Repeat it for several.
        ignore: A column that a net with no names should skip. Repeat it for more.
        json: Give the scores as JSON.
    """
    fitted = load(net)
    problem = read_problem(
        table, reading, ColumnChoices(target=target, ignore=ignore or ()), fitted
    )
    for message in problem.warnings:
        warn(message)
    rows = np.arange(len(problem.x))
    figures = scores.of_net(fitted, problem, rows, guess_from=rows).scores
    text = f"{len(problem.y):,} rows\n{as_text(scores.as_grid(figures))}"
    print(dumps(figures) if json else text)


def _in_order(net: Net, table: Table, skipped: set[str]) -> DataLike:
    """The inputs of a net that has no names for them."""
    names = [name for name in table.columns if name not in skipped]
    x = matching.input_columns(net, table, names).encode(table, "table")
    if any(numerals.parse(name, ".") for name in names):
        warn("The header has numbers. If it is data, give --header 0.")
    return x


def _as_given(cells: Cells) -> AnyArray:
    """Text as it was written, and nothing for a frame's NaN or NaT."""
    is_text = np.array([isinstance(cell, str) for cell in cells.array], bool)
    shown = np.array(list(cells.array), object)
    shown[(cells.codes == GAP) & ~is_text] = None
    return shown


def _answers(net: Net, x: DataLike, *, proba: bool) -> list[tuple[str, AnyArray]]:
    """The columns of the output, each with its name."""
    head = head_of(net)
    names = net.outputs or [f"output {i + 1}" for i in range(head.outputs)]
    values = net.predict_labels(x) if head.is_exclusive else net.predict(x)
    columns = list(zip(names, np.reshape(values, (-1, len(names))).T, strict=True))
    if proba:
        chances = net.predict_proba(x)
        targets = zip(names if head.is_exclusive else ["class"], head.classes, strict=True)
        titles = [f"p({name}={label})" for name, labels in targets for label in labels]
        columns += zip(titles, chances.T, strict=True)
    return columns
