"""The cells of one column, read as numbers, booleans, dates or labels. A gap reads as NaN."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mlpfit.base.checks import FLOAT32_MAX, as_int_if_whole
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Doubles, Indices, Label
from mlpfit.tables import dates, numerals

if TYPE_CHECKING:
    from mlpfit.tables.table import Table

GAPS = frozenset(
    {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "-nan", "nat", "null", "\\n", "?", "."}
    | {"-", "--", "\N{EN DASH}", "\N{EM DASH}", "none", "nil", "missing"}
)
GAPS_OR_WORDS = frozenset({"none", "nil", "missing", "-"})
"""Gaps that are classes when they stand in a target: none, mild and severe, or + and -."""
_WORD = re.compile(r"[^\W\d_]+")
TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


def label_key(label: Any) -> str:
    """What two labels share if they are the same. Case counts in codes, such as Aa, AA and hId."""
    text = " ".join(unicodedata.normalize("NFC", str(as_int_if_whole(label))).split())
    is_word = all(part.isupper() or part[1:] == part[1:].lower() for part in _WORD.findall(text))
    return text.lower() if (len(text) > 2 and is_word) or text.lower() in TRUTH else text


@dataclass(frozen=True, eq=False)
class Cells:
    name: str
    array: NDArray[Any]
    """Numbers, booleans, `datetime64`, or objects of any kind."""
    table: "Table"
    gaps: frozenset[str]
    """The spellings of an empty cell, in lower case. A number stands for all of its spellings."""

    def with_gaps(self, spellings: Sequence[str]) -> "Cells":
        more = {spelling.strip().lower() for spelling in spellings} - self.gaps
        return replace(self, gaps=self.gaps | more) if more else self

    def as_labels(self) -> "Cells":
        """The cells of a target, where "none" is a class unless the others are numbers."""
        if self.array.dtype != object or (self.values and not np.isnan(self.as_numbers).any()):
            return self
        return replace(self, gaps=self.gaps - GAPS_OR_WORDS).with_gaps(self.table.options.missing)

    @property
    def values(self) -> list[Any]:
        """The distinct values that are not gaps, in order of appearance."""
        return self._factorized[0]

    @property
    def codes(self) -> Indices:
        """Each row's place in `values`, or -1 for a gap."""
        return self._factorized[1]

    @cached_property
    def counts(self) -> Indices:
        return np.bincount(self.codes + 1, minlength=len(self.values) + 1)[1:]

    def texts(self) -> Iterator[str]:
        values = self.values if self.array.dtype == object else ()
        return (value for value in values if isinstance(value, str))

    def spread(self, each: Any, gap: float = math.nan) -> NDArray[Any]:
        """One entry a row, from one for each of `values`."""
        return np.append(np.asarray(each, type(gap)), gap)[self.codes]

    @cached_property
    def as_numbers(self) -> Doubles:
        """Each of `values` as a number, or NaN. One with another unit than most is no number."""
        decimal = self._decimal()
        found = [_numeral(value, decimal) for value in self.values]
        units = Counter[str]()
        for numeral, times in zip(found, self.counts.tolist(), strict=True):
            if numeral:
                units[numeral.unit] += times
        unit = max(units, key=units.__getitem__, default="")
        return np.array([n.value if n and n.unit == unit else math.nan for n in found], float)

    @cached_property
    def as_days(self) -> Doubles:
        """Each of `values` as days since 1970, or NaN."""
        given = self.table.options.dayfirst
        day, month = np.fromiter(map(dates.days, self.values), (float, 2), len(self.values)).T
        if given is not None:
            return day if given else month
        lead = np.isfinite(day).sum() - np.isfinite(month).sum()
        if lead == 0 and (differs := np.abs(day - month) > 0).any():
            raise self.fault(
                int(differs.argmax()),
                "which may have the day or the month first. Write it as 2024-12-31, or give "
                "dayfirst",
            )
        return day if lead > 0 else month

    def numbers(self) -> Doubles:
        if self.array.dtype.kind in "fiub":
            numbers = self.array.astype(np.float64)
            numbers[np.isin(numbers, list(self._gap_numbers))] = np.nan
        else:
            numbers = self._all(self.as_numbers, "a number like the others")
        if (huge := np.abs(numbers) > FLOAT32_MAX).any():
            raise self.fault(self.codes[huge.argmax()], "but must be a finite float32 number")
        return numbers

    def are_truths(self) -> bool:
        """Whether all are spellings of true and false."""
        return bool(self.values) and all(label_key(value).lower() in TRUTH for value in self.values)

    def booleans(self) -> Doubles:
        spellings = TRUTH | {"1": 1.0, "0": 0.0}
        found = [spellings.get(label_key(value).lower(), math.nan) for value in self.values]
        return self._all(np.array(found, float), "true or false")

    def days(self) -> Doubles:
        if self.array.dtype.kind == "M":
            return (self.array - np.datetime64(0, "D")) / np.timedelta64(1, "D")
        return self._all(self.as_days, "a date such as 2024-12-31")

    def positions(self, labels: tuple[Label, ...]) -> Indices:
        """Each row's place among `labels`: -1 for a gap, and -2 for any other value."""
        places = {label_key(label): i for i, label in enumerate(labels)}
        found = [places.get(label_key(value), -2) for value in self.values]
        if -2 in found:  # One reader gives 7 or 2.5 where another gave "007" or "2,50".
            decimal = self.table.options.decimal or self.table.decimal or "."
            by_number = {_numeral(label, decimal): i for i, label in enumerate(labels)} | {None: -2}
            found = [
                by_number.get(_numeral(value, decimal), -2) if place == -2 else place
                for value, place in zip(self.values, found, strict=True)
            ]
        return self.spread(found, -1)

    def fault(self, code: int, problem: str) -> InputError:
        """The error for the first cell that holds `values[code]`."""
        row = int((self.codes == code).argmax())
        found = "empty" if code < 0 else quote(self.values[code])
        return InputError(
            f"{self.table.where(row)}, column {quote(self.name)} is {found}, {problem}."
        )

    def _all(self, each: Doubles, wanted: str) -> Doubles:
        if (strays := np.isnan(each)).any():
            raise self.fault(int(strays.argmax()), f"but must be {wanted}, or empty")
        return self.spread(each)

    def _decimal(self) -> str:
        if given := self.table.options.decimal:
            return given
        if marks := numerals.decimal_marks(self.texts()):
            return max(".,", key=marks.count)
        for code, value in enumerate(self.values):
            if isinstance(value, str) and numerals.is_ambiguous(value):
                if self.table.decimal is None and ("," in value or self.table.separator == ";"):
                    raise self.fault(code, "and nothing shows which mark is decimal. Give decimal")
                break
        return self.table.decimal or "."

    @cached_property
    def _gap_numbers(self) -> set[float]:
        return {number.value for gap in self.gaps - GAPS if (number := _numeral(gap, "."))}

    def _is_gap_number(self, cell: Any) -> bool:
        readings = [number.value for mark in ".," if (number := _numeral(cell, mark))]
        return bool(readings) and self._gap_numbers.issuperset(readings)

    @cached_property
    def _factorized(self) -> tuple[list[Any], Indices]:
        array = self.array.astype("M8[us]") if self.array.dtype.kind == "M" else self.array
        raw: dict[Any, int] = {}
        number: Callable[[Any, int], int] = raw.setdefault
        try:
            codes = np.array([number(cell, len(raw)) for cell in array.tolist()], np.intp)
        except TypeError:
            row = next(i for i, cell in enumerate(array) if type(cell).__hash__ is None)
            raise InputError(
                f"{self.table.where(row)}, column {quote(self.name)} is {quote(array[row])}, "
                "but a cell must hold one value."
            ) from None
        clean: dict[Any, int] = {}
        cells = (_clean(cell, self.gaps) for cell in raw)
        if self._gap_numbers:
            cells = (None if self._is_gap_number(cell) else cell for cell in cells)
        merged = [-1 if cell is None else clean.setdefault(cell, len(clean)) for cell in cells]
        return list(clean), np.array(merged, np.intp)[codes]


def _clean(cell: Any, gaps: frozenset[str]) -> Any:
    """The cell as a plain Python value, or None for a gap."""
    if isinstance(cell, str):
        return None if (text := cell.strip()).lower() in gaps else text
    if isinstance(cell, np.datetime64 | np.timedelta64):
        cell = cell.astype(f"{cell.dtype.char}8[us]")
    cell = cell.item() if isinstance(cell, np.generic) else cell
    return cell if (cell == cell) is True else None  # NaN, and pandas's NaT and NA, are not.


def _numeral(value: Any, decimal: str) -> numerals.Numeral | None:
    if isinstance(value, str):
        return numerals.parse(value, decimal)
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, int) and value.bit_length() > 1000:
        value = math.inf
    return numerals.Numeral(float(value), "") if hasattr(value, "__float__") else None
