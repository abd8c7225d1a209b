"""`Table`: named columns of equal length, wherever they came from."""

import difflib
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from mlpfit.base.errors import InputError, quote
from mlpfit.tables import numerals
from mlpfit.tables.cells import GAPS, Cells
from mlpfit.tables.options import ReadOptions


def fold_name(name: str) -> str:
    """What two spellings of a header share."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _row(index: int) -> str:
    return f"Row {index}"


@dataclass(frozen=True, eq=False)
class Table:
    columns: Mapping[str, NDArray[Any]]
    length: int
    options: ReadOptions
    where: Callable[[int], str] = _row
    """How a message names a row."""
    categorical: frozenset[str] = frozenset()
    """The columns that a frame declares to be categories."""
    absent: Mapping[str, int] = field(default_factory=dict)
    """Of dict rows, the first that lacks each key."""
    separator: str | None = None
    layout: str = ""
    """What was decided about a file, in words."""
    _cells: dict[str, Cells] = field(default_factory=dict, init=False)

    @cached_property
    def decimal(self) -> str | None:
        """The decimal mark that the table's text shows, if it shows one."""
        marks = [m for name in self.columns for m in numerals.decimal_marks(self[name].texts())]
        return max(".,", key=marks.count) if marks else None

    def find(self, name: str) -> str | None:
        """The column of that name, whatever its letter case and spacing."""
        if name in self.columns:
            return name
        matches = self._by_folded_name.get(fold_name(name), [])
        if len(matches) > 1:
            raise InputError(f"The column {quote(name)} could be any of {quote(matches)}.")
        return matches[0] if matches else None

    def __getitem__(self, name: str) -> Cells:
        if (found := self.find(name)) is None:
            nearest = difflib.get_close_matches(name[:100], self.columns, n=1)
            hint = f" Is it {quote(nearest[0])}?" if nearest else ""
            listed = ", ".join(map(quote, list(self.columns)[:20]))
            more = ", ..." if len(self.columns) > 20 else ""
            raise InputError(f"There is no column {quote(name)}.{hint} Found: {listed}{more}.")
        if found not in self._cells:
            cells = Cells(found, self.columns[found], self, GAPS)
            self._cells[found] = cells.with_gaps(self.options.missing)
        return self._cells[found]

    @cached_property
    def _by_folded_name(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for name in self.columns:
            groups.setdefault(fold_name(name), []).append(name)
        return groups


def by_name(headers: Iterable[Any], arrays: Iterable[NDArray[Any]]) -> dict[str, NDArray[Any]]:
    columns: dict[str, NDArray[Any]] = {}
    for header, array in zip(headers, arrays, strict=True):
        if (name := str(header).strip()) in columns:
            raise InputError(f"Two columns are called {quote(name)}. Rename one.")
        columns[name] = array
    return columns
