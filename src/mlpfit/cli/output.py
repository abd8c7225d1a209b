"""Where commands may write, and the CSV of `predict`, in which names and labels stay text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from mlpfit.base.errors import InputError
from mlpfit.base.files import STANDARD_INPUT
from mlpfit.base.types import AnyArray
from mlpfit.cli.console import without_controls
from mlpfit.formats.tfjs.folder import MODEL
from mlpfit.formats.tfjs.metadata import files_beside
from mlpfit.tabular.reading import numerals

_FORMULA = re.compile(
    r"\s*[-+=@\N{FULLWIDTH HYPHEN-MINUS}\N{FULLWIDTH PLUS SIGN}\N{FULLWIDTH EQUALS SIGN}"
    r"\N{FULLWIDTH COMMERCIAL AT}].|[\t\n]",
    re.DOTALL,
)
_CELL_REFERENCE = re.compile(r"\W+[A-Z]+\$?\d")
"""To the table reader -A$1 and -USD5 are amounts, but a spreadsheet would look them up."""


def as_csv(names: Sequence[str], columns: Iterable[AnyArray]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, names))
    cells = (c.astype(str) if c.dtype.kind in "fiub" else map(_cell, c) for c in columns)
    writer.writerows(zip(*cells, strict=True))
    return text.getvalue()


def destination(out: Path) -> Path:
    """The file that `--out` names. As a table's path does, - stands for the standard stream."""
    return Path("/dev/stdout") if out == Path("-") else out


def document_at(path: Path) -> Path:
    """The path itself, or for the folder of a TensorFlow.js model its JSON file."""
    return path / MODEL if path.is_dir() else path


def files_of(net: Path) -> list[Path]:
    """The files that loading the net may read."""
    document = document_at(net)
    weights = [*document.parent.glob("*.bin"), *document.parent.glob("*.data")]
    return [document, *weights, *(files_beside(document) if document.name else ())]


def check_destination(out: Path, *sources: Path) -> None:
    """Refuse to write where there is no folder, or over an input."""
    if not out.absolute().parent.is_dir():
        raise InputError(f"{out} cannot be written, as there is no folder {out.parent}.")
    if not out.is_file():  # A terminal may well be both read and written.
        return
    for source in sources:
        file = Path("/dev/stdin") if source == STANDARD_INPUT else source
        if file.exists() and out.samefile(file):
            raise InputError(f"{out} is also being read, so writing to it would lose it.")


def _cell(value: object) -> str:
    """What a spreadsheet would run as a formula gets a quote in front."""
    text = without_controls("" if value is None else str(value))
    if not _FORMULA.match(text) or (numerals.is_number(text) and not _CELL_REFERENCE.match(text)):
        return text
    return f"'{text}"
