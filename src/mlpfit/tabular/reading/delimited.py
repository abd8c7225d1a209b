"""Reading CSV and other delimited text: finding its separator, and splitting it into cells.

The csv module parses it, because pandas pads a short row in silence and has no line numbers.
"""

import importlib.util
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from mlpfit.base.errors import InputError
from mlpfit.base.files import MAX_FILE_BYTES
from mlpfit.tabular.reading import dates, numerals
from mlpfit.tabular.reading.grid import ROWS_LOOKED_AT, Grid, find_table
from mlpfit.tabular.reading.options import Expected, ReadOptions
from mlpfit.tabular.reading.table import TEXT, Table, as_objects, file_name

MANY_CELLS = 2**20
"""A table with so many cells keeps them as `TEXT`, and converts a column only when it is read."""
_SPACES = " "
"""The separator that stands for any run of spaces and tabs."""
_SEPARATORS = "\t;|,"
"""The first wins a tie. Commas come last, as they also stand inside numbers and titles."""
_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?[,;\t]*(?=\n)', re.IGNORECASE)
"""A first line that Excel understands."""
_OTHER_FORMATS = {
    "an ARFF file": re.compile(r"(?:%.*\n|[ \t]*\n)*@relation\s", re.IGNORECASE),
    "a libsvm (svmlight) file": re.compile(
        r"(?:#.*\n)*[-+\d.,e]+(?: qid:\d+)?[ \t]+\d+:[-+\d.e]+(?:[ \t]+\d+:[-+\d.e]+)*[ \t]*[#\n]"
    ),
}
_LINE = re.compile(r".*\n|.+")
_CHARACTERS_LOOKED_AT = 2**20
"""The separator is judged by no more of the text than this."""
_MOST_WORDS_OF_A_NAME = 2
"""Lines of so few words, with no number, may be one column of names."""
_FEWEST_LINES = 3
"""With fewer, the first line is no likelier to have the wrong width than the second."""

# One very long row among many short ones would take far more memory, padded, than its file does.
_CELLS_ALWAYS_ALLOWED = 10**6
_CELLS_ALLOWED_PER_CHARACTER = 20


def _own_csv_module() -> Any:
    """`csv` limits a cell to 128 kB, by a setting of the whole process. This copy has no limit."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_FILE_BYTES)
    return module


_csv = _own_csv_module()


def tidied(content: str) -> str:
    """A file's text, with one kind of line end."""
    # Decoding took one byte-order mark off, but a file that was saved again may have two.
    return content.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_delimited(content: str, path: Path, options: ReadOptions, expected: Expected) -> Table:
    """The table in `content`, which is the `tidied` text of the file at `path`."""
    if "\0" in content:
        raise InputError(
            "This is not text, as it has a NUL character. Tables are read from CSV, TSV, JSON, "
            ".xlsx and .parquet files."
        )
    sep = options.sep
    for kind, start in _OTHER_FORMATS.items():
        if sep is None and start.match(content):
            raise InputError(f"This is {kind}. Read it into a frame, or save it as CSV.")
    declared = _DECLARED_SEPARATOR.match(content)
    if declared:
        sep = sep or declared[1]
        # Its line is emptied and not removed, so that the others keep their numbers.
        content = content[declared.end() :]
    sep = sep or _guess_separator(content[:_CHARACTERS_LOOKED_AT])
    grid, warnings = _split(content, sep), []
    if options.header != 0 and sep in (_SPACES, "\t"):
        warnings = _line_up_header(grid, path)
    table = find_table(grid, file_name(path), options, expected)
    if grid.cells.size < MANY_CELLS:
        table = replace(table, columns=table.columns.changed(as_objects))
    return replace(table, separator=sep, warnings=[*warnings, *table.warnings])


def _guess_separator(sample: str) -> str:
    """The one that splits the most rows evenly, or a comma if none splits them."""
    rows: dict[str, list[list[str]]] = {}
    even: dict[str, int] = {}  # How many rows have the commonest width, or 0 if that width is 1
    for sep in _SEPARATORS + _SPACES:
        reader = _csv.reader(_lines(sample, sep), delimiter=sep, skipinitialspace=True)
        rows[sep] = []
        with suppress(_csv.Error):  # The wrong separator can make a quote seem to stay open.
            rows[sep].extend(filter(None, islice(reader, ROWS_LOOKED_AT)))
        by_width = Counter(map(len, rows[sep]))
        count, width = max(((count, width) for width, count in by_width.items()), default=(0, 1))
        even[sep] = count if width > 1 else 0
    best = max(_SEPARATORS, key=even.__getitem__)
    if not even[best]:
        best = ","
    if not even[_SPACES] or even[_SPACES] < even[best] or not rows[best]:
        return best

    # Spaces also stand inside cells, so even rows are not enough to show that they part columns.
    words = [list(map(_which_words_are_numbers, cells)) for cells in rows[best]]
    # A cell that is mostly numbers is unlike prose, or a size such as 3 x 4.
    has_run = [any(sum(cell) > 2 * cell.count(False) for cell in row) for row in words]
    if 2 * sum(has_run) >= len(words):
        return _SPACES
    if even[_SPACES] < len(rows[_SPACES]) or even[_SPACES] == even[best]:
        return best
    if even[best]:
        return _SPACES if best == "\t" else best  # Tabs that line columns up come in runs.
    has_number = any(any(cell) for row in words for cell in row)
    return _SPACES if has_number or len(rows[_SPACES][0]) > _MOST_WORDS_OF_A_NAME else best


def _which_words_are_numbers(cell: str) -> list[bool]:
    """One entry a word, or none for a cell that is one value, such as 1 234,5 or 31 Dec 2024."""
    text = cell.strip()
    if dates.is_date(text) or numerals.is_number(text):
        return []
    return list(map(numerals.is_number, text.split()))


def _lines(content: str, sep: str) -> Iterator[str]:
    """The lines as `csv.reader` should get them.

    Lazily, and with no copy: a `StringIO` would take four bytes for each character.
    """
    found = (line[0] for line in _LINE.finditer(content))
    if sep == _SPACES:
        return (line.replace("\t", " ").strip() + "\n" for line in found)
    return found


def _split(content: str, sep: str) -> Grid:
    cells = np.empty((content.count("\n") + 1, 0), TEXT)
    most_width = (_CELLS_ALWAYS_ALLOWED + _CELLS_ALLOWED_PER_CHARACTER * len(content)) // len(cells)
    starts, widths = [], []
    line, last_width = 1, 0
    row_lines: list[str] = []  # Those of the row that is being read

    def feed() -> Iterator[str]:
        for text in _lines(content, sep):
            row_lines.append(text)
            yield text
        # The reader would take the end of the text for a closing quote, unless it is strict, and
        # then it refuses much else. Only inside a quote does it want more lines for one row.
        if row_lines:
            raise _open_quote(line)

    try:
        for i, row in enumerate(_csv.reader(feed(), delimiter=sep, skipinitialspace=True)):
            width = len(row)
            if width > most_width:
                raise InputError(f"Line {line} has far more cells than the others.")
            if width > cells.shape[1]:  # It grows by half at least, so that it is seldom copied.
                wider = np.empty((len(cells), max(width, cells.shape[1] * 3 // 2)), TEXT)
                wider[:i, : cells.shape[1]] = cells[:i]
                cells = wider
            cells[i, :width] = row
            starts.append(line)
            widths.append(width)
            if len(row_lines) > 1:
                _refuse_joined_rows(row_lines, line, sep, last_width or width)
            elif width > 1:  # Titles and blank lines say nothing of the table's width.
                last_width = width
            line += len(row_lines)
            row_lines.clear()
    except _csv.Error as error:
        raise InputError(f"Line {line} cannot be read. Is a quote left open? {error}.") from None
    return Grid(
        cells=cells[: len(starts), : max(widths, default=0)],
        widths=np.array(widths, np.intp),
        lines=np.array(starts, np.intp),
        unit="line",
    )


def _open_quote(line: int) -> InputError:
    return InputError(f"Line {line} opens a quote that is never closed.")


def _refuse_joined_rows(lines: list[str], start: int, sep: str, width: int) -> None:
    """Refuse a row of several lines, if stray quotes or ditto marks have made it of whole rows."""
    # Each closing quote must end its cell, but for spaces. If not, it was to open a later cell.
    unspaced = lines if sep == _SPACES else [re.sub('" +', '"', line) for line in lines]
    try:
        list(_csv.reader(unspaced, delimiter=sep, skipinitialspace=True, strict=True))
    except _csv.Error:
        raise _open_quote(start) from None
    at = " +" if sep == _SPACES else re.escape(sep)
    split = [re.split(at, line.strip("\n")) for line in lines if line.strip()]
    if width < 2 or len(split) < 2 or any(len(cells) != width for cells in split):
        return
    has_numbers = any(all(map(numerals.is_number, column)) for column in zip(*split, strict=True))
    if has_numbers or '"' in split[0]:
        raise InputError(
            f"Lines {start} to {start + len(lines) - 1} look like rows, but quotes make them one. "
            "Replace any stray quotes or ditto marks."
        )


def _line_up_header(grid: Grid, path: Path) -> list[str]:
    """Move a first line that is one cell off every other, and give a warning if that is a guess.

    NumPy starts it with a lone #, and R and pandas give no name to the column of row names.
    """
    rows = np.flatnonzero(grid.widths)[:ROWS_LOOKED_AT]
    if len(rows) < _FEWEST_LINES or len(set(grid.widths[rows[1:]])) > 1:
        return []
    first, width = rows[0], grid.widths[rows[1]]
    names, below = grid.cells[first, : grid.widths[first]].tolist(), grid.cells[rows[1:], :width]
    if len(names) == width + 1 and names[0] == "#":
        names, warnings = [*names[1:], ""], []
    elif (
        len(names) == width - 1 > 1
        and not any(map(numerals.is_number, names))
        and len(set(below[:, 0])) == len(below)  # Each row has a name of its own.
        and any(map(numerals.is_number, below[0, 1:]))  # The first line is not a title.
        and any(below[:, -1])  # The rows do not just end in a separator.
    ):
        names = ["", *names]
        warnings = [
            f"{file_name(path)}, line {grid.lines[first]} is one cell short, so the first column "
            "is taken for the names of the rows."
        ]
    else:
        return []
    grid.cells[first, : len(names)] = names
    grid.widths[first] = width
    return warnings
