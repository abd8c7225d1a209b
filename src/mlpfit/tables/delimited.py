"""Reading CSV and other delimited text.

The csv module parses it, because pandas pads a short row in silence and has no line numbers.
"""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from mlpfit.base.errors import InputError
from mlpfit.tables.grid import ROWS_LOOKED_AT, Grid, find_table
from mlpfit.tables.options import ReadOptions
from mlpfit.tables.table import Table

_SEPARATORS = "\t;|,"
"""The first wins a tie. Commas come last, as they also stand inside numbers and titles."""
_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?[,;\t]*(?=\n)', re.IGNORECASE)
"""A first line that Excel understands."""
_LINE = re.compile(r".*\n|.+")
_CHARACTERS_LOOKED_AT = 2**20
"""The separator is judged by no more of the text than this."""
_TEXTS_SHARED = 2**16
"""How many distinct texts are remembered, so that cells that repeat one share its memory."""

# One very long row among many short ones would take far more memory, padded, than its file does.
_CELLS_ALWAYS_ALLOWED = 10**6
_CELLS_ALLOWED_PER_CHARACTER = 20


def read_delimited(content: str, path: Path, options: ReadOptions) -> Table:
    """The table in `content`, which is the text of the file at `path`."""
    if "\0" in content:
        raise InputError(
            "This is not text. Tables are read from CSV, TSV, .xlsx, .jsonl and .parquet files. "
            "For UTF-16 without a byte-order mark, give encoding."
        )
    # Decoding took one byte-order mark off, but a file that was saved again may have two.
    content = content.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    sep = options.sep
    declared = _DECLARED_SEPARATOR.match(content)
    if declared:
        sep = sep or declared[1]
        # Its line is emptied and not removed, so that the others keep their numbers.
        content = content[declared.end() :]
    if sep is None:
        sep = _guess_separator(content[:_CHARACTERS_LOOKED_AT])
    table = find_table(_parse(content, sep), path, options)
    decimal = options.decimal or table.decimal or "."
    layout = f"separator {sep!r}, decimal mark {decimal!r}, {table.layout}"
    return replace(table, separator=sep, layout=layout)


def _lines(content: str) -> Iterator[str]:
    """Lazily, and with no copy: a `StringIO` would take four bytes for each character."""
    return (line[0] for line in _LINE.finditer(content))


def _guess_separator(sample: str) -> str:
    """The one that splits the most rows evenly, or a comma if none splits them."""
    even_rows = {sep: _count_even_rows(sample, sep) for sep in _SEPARATORS}
    best = max(even_rows, key=lambda sep: even_rows[sep])
    return best if even_rows[best] else ","


def _count_even_rows(sample: str, sep: str) -> int:
    """How many of the first rows have the commonest number of cells, or 0 if that number is 1."""
    reader = csv.reader(_lines(sample), delimiter=sep, skipinitialspace=True)
    rows_by_width = Counter[int]()
    with suppress(csv.Error):  # The wrong separator can make a quote seem to stay open.
        for cells in islice(reader, ROWS_LOOKED_AT):
            if cells:
                rows_by_width[len(cells)] += 1
    commonest = max(rows_by_width, key=lambda width: (rows_by_width[width], width), default=1)
    return rows_by_width[commonest] if commonest > 1 else 0


def _rows(content: str, sep: str) -> Iterator[tuple[int, list[str]]]:
    """The line that each row starts on, and its cells."""
    # The reader takes the end of the text for a closing quote, unless it is strict, and then it
    # refuses much else. So an empty line is added, which an open quote gives away by swallowing.
    reader = csv.reader(chain(_lines(content), ["\n"]), delimiter=sep, skipinitialspace=True)
    last_two: deque[tuple[int, list[str]]] = deque(maxlen=2)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            last_two.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"Line {line} cannot be read. Is a quote left open? {error}.") from None
    line, cells = last_two[-1]
    is_open = bool(cells)
    if not is_open:
        # It may also have been closed by the quote that was meant to open a later cell.
        line, cells = last_two[0]
        spans_lines = bool(cells) and "\n" in cells[-1]
        is_open = spans_lines and content.count('"') % 2 == 1
    if is_open:
        raise InputError(f"Line {line} opens a quote that is never closed.")


def _parse(content: str, sep: str) -> Grid:
    # A list for each row would take more memory than its cells, so all go into one.
    all_cells: list[str] = []
    row_lines = []
    row_widths = []
    shared: dict[str, str] = {}
    for line, cells in _rows(content, sep):
        if len(shared) > _TEXTS_SHARED:
            shared.clear()
        all_cells.extend(map(shared.setdefault, cells, cells))
        row_lines.append(line)
        row_widths.append(len(cells))
    lines = np.array(row_lines, np.intp)
    widths = np.array(row_widths, np.intp)

    width = widths.max()
    if len(lines) * width > _CELLS_ALWAYS_ALLOWED + _CELLS_ALLOWED_PER_CHARACTER * len(content):
        raise InputError(f"Line {lines[widths.argmax()]} has far more cells than the others.")
    padded = np.full((len(lines), width), "", object)
    is_given = np.arange(width) < widths[:, None]
    padded[is_given] = np.fromiter(all_cells, object, len(all_cells))
    return Grid(cells=padded, widths=widths, lines=lines, unit="line")
