"""`Table`: named columns of equal length, wherever they came from."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import islice
from pathlib import Path

import numpy as np

from mlpfit.base.errors import InputError, printable, quote
from mlpfit.base.files import STANDARD_INPUT
from mlpfit.base.types import Indices
from mlpfit.tabular.reading import numerals
from mlpfit.tabular.reading.cells import CellArray, Cells, Context, Missing
from mlpfit.tabular.reading.options import ReadOptions

TEXT = np.dtypes.StringDType()
"""The type of a delimited file's cells. Python's own strings take several times the memory."""
_PLAIN = re.compile(r"-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,2})?")
"""A number that a float says just as well: no leading zero, and no more whole digits than fit."""
_USUAL_MISSING = Missing()
_TEXTS_LOOKED_AT = 1000
"""So many texts of a column are enough to tell that it holds numbers, and their decimal mark."""
_NAMES_LISTED = 20
"""How many of a table's columns a message names."""
_LETTERS_COMPARED = 100
"""difflib is quadratic, so only the start of a long name is used to find the nearest."""


def fold_name(name: str) -> str:
    """What two spellings of a header share."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(folded.replace("_", " ").split())


def locator(source: str, unit: str, numbers: Sequence[int] | Indices) -> Callable[[int], str]:
    """A `Table.where` that names each row by its place in a file: "houses.csv, line 7"."""
    return lambda row: f"{source}, {unit} {numbers[row]}"


def file_name(path: Path) -> str:
    """How a message names a file."""
    return "Standard input" if path == STANDARD_INPUT else printable(path.name)


def as_objects(column: CellArray) -> CellArray:
    """A column of `TEXT` as Python's strings. Cells with the same text share one."""
    shared: dict[str, str] = {}
    return np.fromiter((shared.setdefault(text, text) for text in column), object, len(column))


class CellArrays(Mapping[str, CellArray]):
    """A table's columns by name. Each is made when it is first read, so unused ones do no harm."""

    def __init__(self, headers: Iterable[object], make: Callable[[int], CellArray]) -> None:
        """`make` gives the column that has that place among the headers."""
        names = [str(header).strip() for header in headers]
        self._places = {name: place for place, name in enumerate(names)}
        self.repeated = {name for name, uses in Counter(names).items() if uses > 1}
        self._make, self._made = make, dict[str, CellArray]()

    def __getitem__(self, name: str) -> CellArray:
        if name in self.repeated:
            raise InputError(f"Two columns are called {quote(name)}. Rename one, or ignore both.")
        if name not in self._made:
            self._made[name] = self._make(self._places[name])
        return self._made[name]

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def changed(self, change: Callable[[CellArray], CellArray]) -> "CellArrays":
        """These columns, each passed through `change` when it is first read."""
        names = list(self)
        arrays = CellArrays(names, lambda place: change(self[names[place]]))
        arrays.repeated = self.repeated
        return arrays


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns of equal length, with their cells as given. `table[name]` reads one."""

    columns: CellArrays
    length: int
    options: ReadOptions
    where: Callable[[int], str] = "Row {}".format
    """How a message names a row."""
    categorical: frozenset[str] = frozenset()
    """The columns that a frame declares to be categories."""
    zones: Mapping[str, str] = field(default_factory=dict)
    """The time zones that a frame declares."""
    absent: Mapping[str, int] = field(default_factory=dict)
    """For each key that some dict rows lack, the first such row."""
    blank_rows: Sequence[int] = ()
    """The rows of a delimited file or a sheet that have only empty cells."""
    is_file: bool = False
    encoding: str | None = None
    """None unless the table is from a text file."""
    separator: str | None = None
    """None unless the table is from a delimited file."""
    layout: str = ""
    """Where the table was found in a delimited file or a workbook, in words."""
    in_use: Mapping[str, str | None] | None = None
    """The columns that may be used as numbers, if not all, each with its decimal mark if known."""
    warnings: list[str] = field(default_factory=list)
    """What the reader left out or guessed. Whoever uses the table issues them."""
    _cells: dict[str, Cells] = field(default_factory=dict, init=False)

    @property
    def description(self) -> str:
        """What was decided about a delimited file or a workbook, in words."""
        if self.separator is None:
            return self.layout
        decimal = self.options.decimal or max(numerals.MARKS, key=self._marks_in_use().count)
        return (
            f"encoding {self.encoding}, separator {self.separator!r}, decimal mark {decimal!r}, "
            f"{self.layout}"
        )

    def with_numbers_in(self, marks: Mapping[str, str | None]) -> "Table":
        """The same table, in which only those columns are evidence for a decimal mark."""
        in_use = {found: mark for name, mark in marks.items() if (found := self.find(name))}
        return replace(self, in_use=in_use, warnings=list(self.warnings))

    def with_rows(self, rows: Indices) -> "Table":
        """Only those rows. Messages still name each as it stands in this table."""
        return replace(
            self,
            columns=self.columns.changed(lambda array: array[rows]),
            length=len(rows),
            where=lambda row: self.where(int(rows[row])),
            blank_rows=np.flatnonzero(np.isin(rows, self.blank_rows)).tolist(),
        )

    def find(self, name: str) -> str | None:
        """The column of that name, whatever its letter case and spacing."""
        if name in self.columns:
            return name
        matches = self._by_folded_name.get(fold_name(name), [])
        if len(matches) > 1:
            raise InputError(f"The column {quote(name)} could be any of {quote(matches)}.")
        return matches[0] if matches else None

    def name_of(self, name: str) -> str:
        """As `find`, but a column that is not there is an error."""
        found = self.find(name)
        if found is None:
            raise self._no_such_column(name)
        return found

    def __getitem__(self, name: str) -> Cells:
        found = self.name_of(name)
        if found not in self._cells:
            array, zone = self.columns[found], self.zones.get(found, "")
            if array.dtype == TEXT:
                numbers = self._as_plain_numbers(array) if found in (self.in_use or ()) else None
                array = as_objects(array) if numbers is None else numbers
            self._cells[found] = Cells(found, array, self._missing, self._context, zone)
        return self._cells[found]

    def _as_plain_numbers(self, column: CellArray) -> CellArray | None:
        """A column of `TEXT` as floats, if each cell is missing or a plain number."""
        if self.options.decimal == ",":
            return None
        is_plain = np.fromiter(map(bool, map(_PLAIN.fullmatch, column)), bool, len(column))
        if not is_plain.any():
            return None
        if any(self._missing.clean(text) is not None for text in set(column[~is_plain])):
            return None
        texts = column[is_plain]
        with_points = texts[np.strings.find(texts, ".") >= 0][:_TEXTS_LOOKED_AT]
        if len(with_points) and not (self.options.decimal or numerals.shown_mark(with_points)):
            return None
        numbers = np.full(len(column), np.nan)
        numbers[is_plain] = texts.astype(float)
        return numbers

    def _no_such_column(self, name: str) -> InputError:
        nearest = difflib.get_close_matches(name[:_LETTERS_COMPARED], self.columns, n=1)
        hint = f" Is it {quote(nearest[0])}?" if nearest else ""
        listed = ", ".join(map(quote, list(self.columns)[:_NAMES_LISTED]))
        if len(self.columns) > _NAMES_LISTED:
            listed += ", ..."
        message = f"There is no column {quote(name)}.{hint} Found: {listed}."
        if self.layout:
            message += f" The file was read with {self.description}."
        if "no header" in self.layout:
            message += " The first row was read as data. If it has names, give header."
        if self.separator and len(self.columns) == 1:
            message += " If that is more than one column, give sep."
        return InputError(message)

    @cached_property
    def _missing(self) -> Missing:
        return _USUAL_MISSING.adding(self.options.missing)

    @cached_property
    def _marks_in_use(self) -> Callable[[], list[str]]:
        in_use = dict.fromkeys(self.columns) if self.in_use is None else self.in_use
        # This holds no reference to the table, whose cells would then wait for the collector.
        return cache(partial(_shown_marks, self.columns, in_use, self._missing))

    @cached_property
    def _context(self) -> Context:
        return Context(
            options=self.options,
            where=self.where,
            separator=self.separator,
            is_file=self.is_file,
            is_typed=not self.layout,
            marks_in_use=self._marks_in_use,
        )

    @cached_property
    def _by_folded_name(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for name in self.columns:
            groups.setdefault(fold_name(name), []).append(name)
        return groups


def _shown_marks(
    columns: CellArrays, known: Mapping[str, str | None], missing: Missing
) -> list[str]:
    """The mark that each column of nothing but numbers shows, unless it is the one `known`."""
    marks = []
    for name in known.keys() - columns.repeated:
        if columns[name].dtype in (object, TEXT):
            first = list(islice(_distinct_texts(columns[name], missing), _TEXTS_LOOKED_AT))
            mark = numerals.shown_mark(first) if all(map(numerals.is_number, first)) else None
            if mark and mark != known[name]:
                marks.append(mark)
    return marks


def _distinct_texts(array: CellArray, missing: Missing) -> Iterator[str]:
    """The distinct texts that are not missing. Lazy, as only the first are wanted."""
    seen = set()
    for cell in array:
        if isinstance(cell, str):
            text = cell.strip()
            if text not in seen:
                seen.add(text)
                if missing.clean(text) is not None:
                    yield text
