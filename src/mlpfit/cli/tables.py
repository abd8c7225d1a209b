"""The commands that take a table: `fit`, `predict` and `evaluate`."""

import sys
import warnings
from functools import partial
from json import dumps
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from cyclopts import Parameter

from mlpfit.base import text as views
from mlpfit.base.errors import InputError
from mlpfit.base.files import write_atomically
from mlpfit.cli import compile_cache
from mlpfit.cli.options import AUTOMATIC, Reading, Sizes, parse_sizes
from mlpfit.cli.output import as_csv, check_destination
from mlpfit.formats.load import load
from mlpfit.formats.save import choose_format
from mlpfit.net import head as classes
from mlpfit.net.net import Net
from mlpfit.recipe import matching, scores
from mlpfit.recipe.problem import Problem
from mlpfit.tables import numerals
from mlpfit.tables.cells import Cells
from mlpfit.tables.sources import as_table
from mlpfit.tables.table import ReadOptions

Names = list[str] | None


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
        table: A CSV, TSV, xlsx, JSON Lines or Parquet file.
        out: The MlpJson file to write.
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
    check_destination(out, table)
    if out.is_dir() or choose_format(out, None, plain=False) == "onnx":
        raise InputError(f"fit writes an MlpJson file, which {out} cannot be. Convert it after.")
    layers = None if hidden is None else parse_sizes(hidden, "hidden")
    compile_cache.turn_on()
    from mlpfit.recipe.fit_table import fit_table

    result = fit_table(
        table,
        target,
        net=net,
        seed=seed,
        task=task,
        inputs=inputs,
        ignore=ignore or (),
        categorical=categorical or (),
        hidden=layers,
        epochs=epochs,
        batch_size=batch_size,
        lr=lr,
        optimizer=optimizer,
        loss=loss,
        validation_split=validation_split,
        patience=patience,
        timeout=timeout,
        log=partial(print, file=sys.stderr) if log else False,
        **vars(reading),
    )
    result.net.save(out)
    print(dumps(result.scores) if json else result)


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
        table: Its columns are matched by name, or in order if the net has no names.
        out: The file to write. By default, standard output.
        proba: Add the probability of each class.
        keep: A column to copy to the output, such as an identifier. Repeat it for more.
        ignore: A column that a net with no names should skip. Repeat it for more.
    """
    if out is not None:
        check_destination(out, net, table)
        if out.suffix.lower() in (".xlsx", ".parquet", ".json", ".jsonl", ".tsv"):
            raise InputError(f"predict writes CSV, which {out} would not be taken for.")
    fitted, rows = load(net), as_table(table, ReadOptions(**vars(reading)))
    kept = [rows[name] for name in keep or ()]
    skipped = {rows[name].name for name in [*(keep or ()), *(ignore or ())]}
    source = matching.input_columns(fitted, rows, [c for c in rows.columns if c not in skipped])
    x = rows if fitted.inputs else source.encode(rows, "table")
    if not fitted.inputs and any(numerals.parse(name, ".") for name in source.names):
        warnings.warn("The header has numbers. If it is data, give --header 0.", stacklevel=1)
    columns = [(cells.name, _as_given(cells)) for cells in kept]
    for name, values in _answers(fitted, x, proba=proba):
        columns.append((f"predicted {name}" if name in dict(columns) else name, values))
    text = as_csv(*zip(*columns, strict=True))
    if out is None:
        sys.stdout.write(text)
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
        table: The inputs and the targets.
        target: The column to compare with, if the net does not name it. Repeat it for several.
        ignore: A column that a net with no names should skip. Repeat it for more.
        json: Give the scores as JSON.
    """
    fitted, options = load(net), ReadOptions(**vars(reading))
    problem = Problem.read(table, options, target, None, fitted, ignore=ignore or ())
    for message in problem.warnings:
        warnings.warn(message, stacklevel=1)
    predicted = scores.predictions(fitted, problem.targets, problem.x)
    figures = scores.score(problem.targets, predicted, problem.y, problem.y.mean(0))
    text = f"{len(problem.y):,} rows\n{views.as_text(scores.as_rows(figures))}"
    print(dumps(figures) if json else text)


def _as_given(cells: Cells) -> Any:
    """Text as it was written, and nothing for a frame's NaN or NaT."""
    pairs = zip(cells.array, cells.codes, strict=True)
    return np.array([v if code >= 0 or isinstance(v, str) else None for v, code in pairs], object)


def _answers(net: Net, x: Any, *, proba: bool) -> list[tuple[str, Any]]:
    """The columns of the output, each with its name."""
    heads = net._encoding.heads
    names = net.outputs or [f"output {i + 1}" for i in range(net.sizes[-1])]
    values = (net.predict_labels if heads else net.predict)(x)
    columns = list(zip(names, np.reshape(values, (-1, len(names))).T, strict=True))
    if proba:
        chances, each = net.predict_proba(x), classes.classes_of(net._encoding, net.layers[-1])
        targets = zip(names if heads else ["class"], each, strict=True)
        titles = [f"p({name}={label})" for name, labels in targets for label in labels]
        columns += zip(titles, chances.T, strict=True)
    return columns
