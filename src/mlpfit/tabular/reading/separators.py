"""Splitting the lines of delimited text into cells, and working out what to split them at."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from importlib import util
from itertools import islice
from typing import Any

from mlpfit.base.files import MAX_FILE_BYTES
from mlpfit.tabular.reading import dates, numerals
from mlpfit.tabular.reading.grid import ROWS_LOOKED_AT

SPACES = " "
"""The separator that stands for any run of spaces and tabs."""
_SEPARATORS = "\t;|,"
"""The first wins a tie. Commas come last, as they also stand inside numbers and titles."""
_LINE = re.compile(r".*\n|.+")
_CHARACTERS_LOOKED_AT = 2**20
"""The separator is judged by no more of the text than this."""
_MOST_WORDS_OF_A_NAME = 2
"""Lines of so few words, with no number, may be one column of names."""

_Rows = list[list[str]]


def _own_csv_module() -> Any:
    """`csv` limits a cell to 128 kB, by a setting of the whole process. This copy has no limit."""
    spec = util.find_spec("_csv")
    assert spec is not None
    assert spec.loader is not None
    module = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_FILE_BYTES)
    return module


csv = _own_csv_module()


def lines(content: str, sep: str) -> Iterator[str]:
    """The lines as `csv.reader` should get them.

    Lazily, and with no copy: a `StringIO` would take four bytes for each character.
    """
    found = (line[0] for line in _LINE.finditer(content))
    if sep == SPACES:
        return (line.replace("\t", " ").strip() + "\n" for line in found)
    return found


def guess_separator(content: str) -> str:
    """The one that splits the most rows evenly, or a comma if none splits them."""
    sample = content[:_CHARACTERS_LOOKED_AT]
    rows = {sep: _first_rows(sample, sep) for sep in _SEPARATORS}
    even_rows = {sep: _count_even(rows[sep]) for sep in _SEPARATORS}
    best = max(even_rows, key=lambda sep: even_rows[sep])
    if not even_rows[best]:
        best = ","
    return SPACES if _is_lined_up(_first_rows(sample, SPACES), rows[best], best) else best


def _first_rows(sample: str, sep: str) -> _Rows:
    reader = csv.reader(lines(sample, sep), delimiter=sep, skipinitialspace=True)
    rows = []
    with suppress(csv.Error):  # The wrong separator can make a quote seem to stay open.
        for cells in islice(reader, ROWS_LOOKED_AT):
            if cells:
                rows.append(cells)
    return rows


def _count_even(rows: _Rows) -> int:
    """How many rows have the commonest number of cells, or 0 if that number is 1."""
    rows_by_width = Counter(map(len, rows))
    commonest = max(rows_by_width, key=lambda width: (rows_by_width[width], width), default=1)
    return rows_by_width[commonest] if commonest > 1 else 0


def _is_lined_up(by_spaces: _Rows, by_rival: _Rows, rival: str) -> bool:
    """Whether spaces part the columns. They also stand in cells, so even rows are not enough."""
    even, rival_even = _count_even(by_spaces), _count_even(by_rival)
    if not even or even < rival_even or not by_rival:
        return False
    words = [list(map(_which_are_numbers, cells)) for cells in by_rival]
    if 2 * sum(any(map(_is_run_of_numbers, row)) for row in words) >= len(by_rival):
        return True
    if even < len(by_spaces) or even == rival_even:
        return False
    if rival_even:
        return rival == "\t"  # Tabs that line columns up come in runs of any length.
    has_number = any(any(cell) for row in words for cell in row)
    return has_number or len(by_spaces[0]) > _MOST_WORDS_OF_A_NAME


def _which_are_numbers(cell: str) -> list[bool]:
    """One entry a word, or none for a cell that is one value, such as 1 234,5 or 31 Dec 2024."""
    text = cell.strip()
    if dates.is_date(text) or numerals.is_number(text):
        return []
    return list(map(numerals.is_number, text.split()))


def _is_run_of_numbers(are_numbers: list[bool]) -> bool:
    """Unlike prose, or a size such as 3 x 4."""
    return sum(are_numbers) > 2 * are_numbers.count(False)
