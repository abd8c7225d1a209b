"""The commands, with their options and their help."""

import gzip
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import count
from json import dumps
from pathlib import Path
from typing import Annotated

import numpy as np
from cyclopts import App, Parameter

import mlpfit
from mlpfit.base.errors import InputError, printable, quote, told, warn
from mlpfit.base.saving import check_writable, descriptor_of, write_atomically
from mlpfit.base.text import as_text
from mlpfit.base.types import AnyArray, DataLike
from mlpfit.cli import console
from mlpfit.cli.output import as_csv, check_destination, destination, document_at, files_of
from mlpfit.formats.files import format_for
from mlpfit.net.names import firm
from mlpfit.net.net import Net
from mlpfit.tabular import scores
from mlpfit.tabular.columns import encoder, roles
from mlpfit.tabular.reading import numerals
from mlpfit.tabular.reading.cells import MISSING, Cells
from mlpfit.tabular.reading.options import Expected, ReadOptions
from mlpfit.tabular.reading.sources import as_table

app = App(
    "mlpfit",
    help="Train dense networks on tables, and keep them as plain JSON.",
    version=mlpfit.__version__,
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
    exit_on_error=False,
    print_error=False,
    suppress_keyboard_interrupt=False,
)
_STDOUT = 1


@Parameter(name="*", group="Reading the table (worked out unless given)")
@dataclass(frozen=True, kw_only=True)
class ReadFlags(ReadOptions):
    """`ReadOptions` as flags. Two fields are declared again, to say how they are typed."""

    dayfirst: Annotated[bool | None, Parameter(negative="--monthfirst")] = None
    missing: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True)] = None
    """Another spelling of an empty cell. Repeat it for more. '' says that -999 is real."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class FitFlags:
    """The options that `fit` hands to `fit_table`, which checks them and has their defaults."""

    target: list[str] | None = None
    """The column to predict. Repeat it for several."""
    net: Path | None = None
    """A net to continue from, or a Superalgos tree to build."""
    seed: int | None = None
    """The same seed gives the same net."""
    task: str | None = None
    """regression or classification. By default the target decides."""
    positive: str | None = None
    """Of two classes, the one that scores and thresholds are about. By default the rarer."""
    inputs: list[str] | None = None
    """A column to learn from. Repeat it for more. By default all."""
    ignore: list[str] | None = None
    """A column to leave out. Repeat it for more."""
    categorical: list[str] | None = None
    """A column to read as categories. Repeat it for more."""
    hidden: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None
    """The sizes of the hidden layers. By default, the mean of several nets."""
    epochs: int | None = None
    """The number of passes over the rows."""
    batch_size: int | None = None
    """The rows in one update."""
    lr: float | None = None
    """The learning rate."""
    optimizer: str | None = None
    """A name such as adam, in place of the default recipe."""
    loss: str | None = None
    """A name such as mae or huber."""
    dropout: float | None = None
    """The share of hidden units that training drops. By default it is chosen."""
    weight_decay: float | None = None
    """How fast weights shrink. By default it is chosen."""
    weight: str | None = None
    """A column that says how much each row counts."""
    class_weight: list[str] | None = None
    """balanced, or a label and its weight such as fraud=10. Repeat it for more."""
    validation_split: float | None = None
    """A share of rows to score on and not to train on. By default the net sees all rows."""
    folds: int | None = None
    """Score by so many more whole fits, which each hold some rows out."""
    validation: Path | None = None
    """Another table to score on."""
    group: str | None = None
    """A column whose groups, such as firms, are held out whole for the scores."""
    time: str | None = None
    """A column of dates or numbers. The latest rows are held out for the scores."""
    patience: int | None = None
    """Stop after this many epochs without a better validation loss."""
    timeout: float | None = None
    """Stop after about this many seconds."""


_NO_READ_FLAGS, _NO_FIT_FLAGS = ReadFlags(), FitFlags()


@app.command(sort_key=0)
def init(
    *sizes: str,
    out: Annotated[Path | None, Parameter(alias="-o")] = None,
    seed: int | None = None,
    activation: str = "relu",
    output_activation: str = "linear",
) -> None:
    """Make a net with fresh weights.

    Args:
        sizes: The number of inputs, then the units of each layer, such as 4 64 64 2.
        out: The file to write. By default, standard output.
        seed: The same seed gives the same weights.
        activation: Of the hidden layers. By default relu.
        output_activation: Of the last layer. By default linear.
    """
    numbers = _sizes(sizes, "sizes")
    inputs, units = numbers[:1], numbers[1:]  # Either may be empty, which `mlpfit.init` refuses.
    hidden = [mlpfit.Dense(size, activation) for size in units[:-1]]
    last = [mlpfit.Dense(size, output_activation) for size in units[-1:]]
    net = mlpfit.init([*inputs, *hidden, *last], seed=seed)
    console.stop_if_signalled()
    if out is None:
        print(dumps(net.to_json()))
    else:
        net.save(destination(out))


@app.command(sort_key=1)
def fit(
    table: Path,
    /,
    *,
    out: Annotated[Path, Parameter(alias="-o")],
    flags: FitFlags = _NO_FIT_FLAGS,
    log: bool | None = None,
    importance: bool = False,
    json: bool = False,
    reading: ReadFlags = _NO_READ_FLAGS,
) -> None:
    """Fit a net to a table, save it, and show the scores of fits that held rows out.

    Args:
        table: A CSV, TSV, xlsx, JSON Lines or Parquet file, or - for standard input. Text may be
            packed as .gz, .bz2, .xz or .zip.
        out: The file to write, in the format of its ending, or - for standard output.
        log: Write a line for each epoch to standard error.
        importance: Also show how much the error grows when each column is shuffled.
        json: Give the scores as JSON.
    """
    out = destination(out)
    check_destination(out, table, *([flags.validation] if flags.validation else []))
    if out.is_dir() or format_for(out) in ("onnx", "c"):
        raise InputError(f"fit writes an MlpJson file, which {out} cannot be. Convert it after.")
    check_writable(out)
    options = {name: value for name, value in asdict(flags).items() if value is not None}
    if flags.hidden is not None:
        options["hidden"] = _sizes(flags.hidden, "hidden")
    if flags.class_weight is not None:
        options["class_weight"] = _class_weight(flags.class_weight)
    with console.interrupts(allowed=False):  # JAX's C++ may abort the process if its start fails.
        from mlpfit import fit_table

    result = None
    try:
        result = fit_table(table, log=console.tell if log else False, **options, **asdict(reading))
        console.stop_if_signalled()
        result.net.save(out)
    except BaseException as error:
        best = result.net if result else getattr(error, "partial", None)
        if best is not None and (console.signals_received or isinstance(error, MemoryError)):
            with console.interrupts(allowed=False):
                _save_beside(out, best)
        raise
    shown = dumps(result.scores) if json else repr(result)
    if importance and json:
        shown = dumps({**result.scores, "importance": result.importance()})
    elif importance:
        shown += "\n\n" + as_text([("", "importance"), *result.importance().items()])
    print(shown, file=sys.stderr if descriptor_of(out) == _STDOUT else sys.stdout)


def _sizes(given: Sequence[str], option: str) -> list[int]:
    """From `4 64 2`, `4,64,2` or `4-64-2`."""
    text = " ".join(given)
    if not re.fullmatch(r"(\d{1,12}([-, ]+\d{1,12})*)?", text):
        raise InputError(f"{option} is {quote(text)}, but must be whole numbers such as 64,64.")
    return [int(size) for size in re.findall(r"\d+", text)]


def _class_weight(given: list[str]) -> str | dict[str, float]:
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


def _save_beside(out: Path, net: Net) -> None:
    """Save under a name that no file has. For a pipe or a device, use the working folder."""
    if descriptor_of(out) is not None or (out.exists() and not out.is_file()):
        out = Path("net.json")
    endings = (".interrupted" if n == 1 else f".interrupted-{n}" for n in count(1))
    paths = (out.with_name(f"{out.stem}{ending}{out.suffix}") for ending in endings)
    path = next(path for path in paths if not path.exists())
    try:
        net.save(path)
    except OSError as error:
        console.tell(f"mlpfit: The best net so far could not be saved. {told(error)}")
    else:
        console.tell(f"mlpfit: The best net so far is in {printable(str(path))}.")


@app.command(sort_key=2)
def predict(
    net: Path,
    table: Path,
    /,
    *,
    out: Annotated[Path | None, Parameter(alias="-o")] = None,
    proba: bool = False,
    threshold: float | None = None,
    interval: float | None = None,
    keep: list[str] | None = None,
    ignore: list[str] | None = None,
    reading: ReadFlags = _NO_READ_FLAGS,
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
    fitted = mlpfit.load(net)
    source = firm(fitted._encoding.inputs)
    named = [*(fitted.inputs or ()), *(keep or ()), *(ignore or ())]
    rows = as_table(table, reading, encoder.expected_for(source) if source else Expected(named))
    kept = [rows[name] for name in keep or ()]
    skipped = set(map(rows.name_of, [*(keep or ()), *(ignore or ())]))
    x: DataLike = rows
    if source is None:  # The net has no names, so it takes the other columns in order.
        names = [name for name in rows.columns if name not in skipped]
        x = encoder.encode(roles.input_columns(fitted, rows, names), rows)
        if any(numerals.parse(name, ".") for name in names):
            warn("The header has numbers. If it is data, give --header 0.")
    columns = [(cells.name, _as_given(cells)) for cells in kept]
    for name, values in _answers(fitted, x, threshold, interval, proba=proba):
        is_taken = name in dict(columns)
        columns.append((f"predicted {name}" if is_taken else name, values))
    text = as_csv([name for name, _ in columns], [values for _, values in columns])
    console.stop_if_signalled()
    if out is None:
        # With PYTHONUNBUFFERED, a write that is cut short is not noticed until the next one.
        print(text.removesuffix("\n"))
    elif out.suffix.lower() == ".gz":
        write_atomically(out, gzip.compress(text.encode(), mtime=0))
    else:
        write_atomically(out, text.encode())


def _as_given(cells: Cells) -> AnyArray:
    """A column with its text as it was written, and None for a frame's NaN or NaT."""
    is_text = np.array([isinstance(cell, str) for cell in cells.array], bool)
    shown = np.array(list(cells.array), object)
    shown[(cells.codes == MISSING) & ~is_text] = None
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


@app.command(sort_key=3)
def evaluate(
    net: Path,
    table: Path,
    /,
    *,
    target: list[str] | None = None,
    weight: str | None = None,
    ignore: list[str] | None = None,
    json: bool = False,
    reading: ReadFlags = _NO_READ_FLAGS,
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
    options = {"weight": weight, "ignore": ignore or (), **asdict(reading)}
    figures = mlpfit.evaluate(mlpfit.load(net), table, target, **options)
    text = f"{figures['rows']:,} rows\n{as_text(scores.as_grid(figures))}"
    print(dumps(figures) if json else text)


@app.command(sort_key=4)
def summary(net: Path, /, *, part: str | None = None, output: str | None = None) -> None:
    """Show a net's layers, inputs and outputs.

    Args:
        net: A net in any format that can be read.
        part: Which net of a checkpoint to read, such as actor or critics/0.
        output: Which output of an ONNX graph to read.
    """
    print(mlpfit.load(net, part=part, output=output).summary())


@app.command(sort_key=5)
def convert(
    source: Path,
    out: Path,
    /,
    *,
    format: Annotated[str | None, Parameter(alias="--to")] = None,
    plain: bool = False,
    part: str | None = None,
    output: str | None = None,
) -> None:
    """Write a net in another format.

    Args:
        source: MlpJson, ONNX, a Keras file, a checkpoint, a TensorFlow.js model, a brain.js
            network or a Superalgos tree.
        out: The file to write, - for standard output, or for tfjs the folder.
        format: mlpjson, tfjs, brainjs, onnx, js or c. By default mlpjson, unless OUT ends in
            .onnx, .js, .mjs or .h.
        plain: Refuse a net that readers of plain MlpJson cannot run.
        part: Which net of a checkpoint to read, such as actor or critics/0.
        output: Which output of an ONNX graph to read.
    """
    out = destination(out)
    check_destination(document_at(out), *files_of(source))
    net = mlpfit.load(source, part=part, output=output)
    console.stop_if_signalled()
    net.save(out, format=format, plain=plain)
