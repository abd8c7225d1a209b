"""The command `fit`."""

import sys
from dataclasses import asdict
from itertools import count
from json import dumps
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from mlpfit.base.errors import InputError, printable, quote, told
from mlpfit.base.saving import check_writable, descriptor_of
from mlpfit.base.text import as_text
from mlpfit.cli import compile_cache, ctrl_c, streams
from mlpfit.cli.options import AUTOMATIC, Names, Reading, Sizes, parse_sizes
from mlpfit.cli.output import check_destination, destination
from mlpfit.formats.registry import format_for
from mlpfit.net.net import Net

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
    positive: str | None = None,
    inputs: Names = None,
    ignore: Names = None,
    categorical: Names = None,
    hidden: Sizes = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    optimizer: str | None = None,
    loss: str | None = None,
    dropout: float | None = None,
    weight_decay: float | None = None,
    weight: str | None = None,
    class_weight: list[str] | None = None,
    validation_split: float | None = None,
    folds: int | None = None,
    validation: Path | None = None,
    group: str | None = None,
    time: str | None = None,
    patience: int | None = None,
    timeout: float | None = None,
    log: bool | None = None,
    importance: bool = False,
    json: bool = False,
    reading: Reading = AUTOMATIC,
) -> None:
    """Fit a net to a table, save it, and show its scores on held-out rows.

    Args:
        table: A CSV, TSV, xlsx, JSON Lines or Parquet file, or - for standard input. Text may be
            packed as .gz, .bz2, .xz or .zip.
        out: The MlpJson file to write, or - for standard output.
        target: The column to predict. Repeat it for several.
        net: A net to continue from, or a Superalgos tree to build.
        seed: The same seed gives the same net.
        task: regression or classification. By default the target decides.
        positive: Of two classes, the one that scores and thresholds are about. By default the
            rarer.
        inputs: A column to learn from. Repeat it for more. By default all.
        ignore: A column to leave out. Repeat it for more.
        categorical: A column to read as categories. Repeat it for more.
        hidden: The sizes of the hidden layers. By default, the mean of several nets.
        epochs: The number of passes over the rows.
        batch_size: The rows in one update.
        lr: The learning rate.
        optimizer: A name such as adam, in place of the default recipe.
        loss: A name such as mae or huber.
        validation_split: The share of rows held out. By default 0.1.
        folds: Train on all rows, and score by so many more fits that each hold some out.
        validation: Another table to score on.
        group: A column whose groups, such as firms, are held out whole for the scores.
        time: A column of dates or numbers. The latest rows are held out for the scores.
        weight: A column that says how much each row counts.
        class_weight: balanced, or a label and its weight such as fraud=10. Repeat it for more.
        dropout: The share of hidden units that training drops. By default it is chosen.
        weight_decay: How fast weights shrink. By default it is chosen.
        importance: Also show how much the error grows when each column is shuffled.
        patience: Stop after this many epochs without a better validation loss.
        timeout: Stop after about this many seconds.
        log: Write a line for each epoch to standard error.
        json: Give the scores as JSON.
    """
    out = destination(out)
    check_destination(out, table, *([validation] if validation else []))
    if out.is_dir() or format_for(out) in ("onnx", "c"):
        raise InputError(f"fit writes an MlpJson file, which {out} cannot be. Convert it after.")
    check_writable(out)
    sizes = None if hidden is None else parse_sizes(hidden, "hidden")
    by_class = _class_weight(class_weight)
    compile_cache.turn_on()
    from mlpfit.tabular.fitting.fit_table import fit_table

    result = None
    try:
        with ctrl_c.undisguised():
            result = fit_table(
                table,
                target,
                task=task,
                positive=positive,
                net=net,
                seed=seed,
                inputs=inputs,
                ignore=ignore or (),
                categorical=categorical or (),
                hidden=sizes,
                epochs=epochs,
                batch_size=batch_size,
                lr=lr,
                optimizer=optimizer,
                loss=loss,
                dropout=dropout,
                weight_decay=weight_decay,
                weight=weight,
                class_weight=by_class,
                validation_split=validation_split,
                folds=folds,
                validation=validation,
                group=group,
                time=time,
                patience=patience,
                timeout=timeout,
                log=streams.tell if log else False,
                **asdict(reading),
            )
            result.net.save(out)
    except (KeyboardInterrupt, MemoryError) as error:
        _save_beside(out, result.net if result else getattr(error, "partial", None))
        raise
    shown = dumps(result.scores) if json else repr(result)
    if importance and json:
        shown = dumps({**result.scores, "importance": result.importance()})
    elif importance:
        shown += "\n\n" + as_text([("", "importance"), *result.importance().items()])
    has_taken_stdout = descriptor_of(out) == _STDOUT
    print(shown, file=sys.stderr if has_taken_stdout else sys.stdout)


def _class_weight(given: list[str] | None) -> str | dict[str, float] | None:
    if given is None:
        return None
    if len(given) == 1 and "=" not in given[0]:
        return given[0]
    weights = {}
    for entry in given:
        label, _, weight = entry.rpartition("=")
        try:
            weights[label] = float(weight)
        except ValueError:
            raise InputError(
                f"class-weight has {quote(entry)}. Give balanced alone, or each such as fraud=10."
            ) from None
    return weights


def _save_beside(out: Path, net: Net | None) -> None:
    """Under a name that no file has, or for a pipe or a device in the working folder."""
    if net is None:
        return
    if descriptor_of(out) is not None or (out.exists() and not out.is_file()):
        out = Path("net.json")
    endings = (".interrupted" if n == 1 else f".interrupted-{n}" for n in count(1))
    paths = (out.with_name(f"{out.stem}{ending}{out.suffix}") for ending in endings)
    path = next(path for path in paths if not path.exists())
    try:
        net.save(path)
    except OSError as error:
        streams.tell(f"mlpfit: The best net so far could not be saved. {told(error)}")
    else:
        streams.tell(f"mlpfit: The best net so far is in {printable(str(path))}.")
