"""What commands write. Whatever names and labels say, they stay text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from mlpfit.base.errors import InputError
from mlpfit.base.types import AnyArray

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_FORMULA = re.compile(r"\s*[-+=@\N{FULLWIDTH EQUALS SIGN}].|[\t\n]", re.DOTALL)
_NUMBER = re.compile(r"[-+]?\d+\.?\d*(e[-+]?\d+)?")


def one_line(message: object) -> str:
    return _without_controls(" ".join(str(message).split("\n")))


def as_csv(names: Sequence[str], columns: Iterable[AnyArray]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, names))
    writer.writerows(zip(*map(_cells, columns), strict=True))
    return text.getvalue()


def check_destination(out: Path, *sources: Path | None) -> None:
    """Refuse now what would fail, or would destroy an input, after the work is done."""
    if not out.absolute().parent.is_dir():
        raise InputError(f"{out} cannot be written, as there is no folder {out.parent}.")
    if out.exists() and any(
        source and source.exists() and out.samefile(source) for source in sources
    ):
        raise InputError(f"{out} is also being read, so writing to it would lose it.")


def _cells(column: AnyArray) -> Iterable[str]:
    is_numeric = column.dtype.kind in "fiub"
    return column.astype(str) if is_numeric else map(_cell, column)


def _cell(value: object) -> str:
    """What a spreadsheet would run as a formula gets a quote in front."""
    text = _without_controls("" if value is None else str(value))
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _without_controls(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
