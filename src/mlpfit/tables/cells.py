"""The cells of one column, read as numbers, booleans, dates or labels. A gap reads as NaN."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mlpfit.base.checks import FLOAT32_MAX, as_int_if_whole
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Doubles, Indices, Label
from mlpfit.tables import dates, numerals
from mlpfit.tables.gaps import Gaps
from mlpfit.tables.options import ReadOptions

CellArray: TypeAlias = NDArray[Any]
"""Cells as they were given: numbers, booleans, `datetime64`, or objects of any kind."""

GAP = -1
"""The code, or the position, of an empty cell."""
UNKNOWN = -2
"""The position of a value that is none of the labels."""

GAPS = frozenset(
    {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "-nan", "nat", "null", "\\n", "?", "."}
    | {"-", "--", "\N{EN DASH}", "\N{EM DASH}", "none", "nil", "missing"}
)
"""The usual spellings of an empty cell."""
_GAPS_OR_CLASSES = frozenset({"none", "nil", "missing", "-"})
"""Gaps that are classes when they stand in a target: none, mild and severe, or + and -."""
_TRUTH_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_LETTERS = re.compile(r"[^\W\d_]+")
_SHORTEST_WORD = 3
"""Shorter text is taken for a code."""


def label_key(label: object) -> str:
    """What two labels share if they are the same. Case counts in codes, such as Aa, AA and hId."""
    text = unicodedata.normalize("NFC", str(as_int_if_whole(label)))
    text = " ".join(text.split())
    is_words = len(text) >= _SHORTEST_WORD and all(map(_is_cased_as_word, _LETTERS.findall(text)))
    if is_words or text.lower() in _TRUTH_WORDS:
        return text.lower()
    return text


def _is_cased_as_word(letters: str) -> bool:
    """True of paris, Paris and PARIS."""
    return letters.isupper() or letters[1:] == letters[1:].lower()


@dataclass(frozen=True, kw_only=True)
class Context:
    """What the reading of one column depends on, beyond its own cells."""

    options: ReadOptions
    where: Callable[[int], str]
    """How a message names a row."""
    separator: str | None
    """That of a delimited file."""
    find_decimal: Callable[[], str | None]
    """Gives the decimal mark that the whole table shows. Its first call scans every column."""


class _Factorized(NamedTuple):
    """A column as its distinct values, and each row's place among them."""

    values: list[Any]
    codes: Indices


@dataclass(frozen=True, eq=False)
class Cells:
    """One column of a table, and the ways to read it.

    Each distinct value is parsed once. So `counts`, `as_numbers` and `as_days` have an entry for
    each of `values`, while `numbers`, `booleans`, `days` and `positions` give one for each row.
    """

    name: str
    array: CellArray
    gaps: Gaps
    context: Context

    def with_gaps(self, spellings: Sequence[str]) -> "Cells":
        """The same cells, with more spellings of a gap."""
        gaps = self.gaps.adding(spellings)
        # A copy would have to parse the column again.
        return self if gaps == self.gaps else replace(self, gaps=gaps)

    def as_labels(self) -> "Cells":
        """The cells of a target, where "none" is a class unless the others are numbers."""
        if self.array.dtype != object:
            return self
        if self.values and not np.isnan(self.as_numbers).any():
            return self
        fewer = Gaps(self.gaps.spellings - _GAPS_OR_CLASSES)
        return replace(self, gaps=fewer.adding(self.context.options.missing))

    @property
    def values(self) -> list[Any]:
        """The distinct values that are not gaps, in order of appearance."""
        return self._factorized.values

    @property
    def codes(self) -> Indices:
        """Each row's place in `values`, or `GAP`."""
        return self._factorized.codes

    @cached_property
    def counts(self) -> Indices:
        """How many rows hold each of `values`."""
        return np.bincount(self.codes[self.codes != GAP], minlength=len(self.values))

    def texts(self) -> Iterator[str]:
        """Those of `values` that are text."""
        values = self.values if self.array.dtype == object else ()
        return (value for value in values if isinstance(value, str))

    def spread(self, each: Doubles | Sequence[float], gap: float = math.nan) -> NDArray[Any]:
        """One entry a row, from one for each of `values`. They take the type of `gap`."""
        # As an index, `GAP` picks the last entry.
        return np.append(np.asarray(each, type(gap)), gap)[self.codes]

    @cached_property
    def as_numbers(self) -> Doubles:
        """Each of `values` as a number, or NaN. One with another unit than most is no number."""
        decimal = self._decimal_mark()
        parsed = [numerals.from_cell(value, decimal) for value in self.values]
        rows_by_unit = Counter[str]()
        for numeral, count in zip(parsed, self.counts.tolist(), strict=True):
            if numeral:
                rows_by_unit[numeral.unit] += count
        unit = max(rows_by_unit, key=lambda unit: rows_by_unit[unit], default="")
        numbers = [
            numeral.value if numeral and numeral.unit == unit else math.nan for numeral in parsed
        ]
        return np.array(numbers, float)

    @cached_property
    def as_days(self) -> Doubles:
        """Each of `values` as days since 1970, or NaN. All are read in one order."""
        readings = np.fromiter(map(dates.days, self.values), (float, 2), len(self.values))
        day_first, month_first = readings.T
        dayfirst = self.context.options.dayfirst
        if dayfirst is None:
            dayfirst = self._is_day_first(day_first, month_first)
        return day_first if dayfirst else month_first

    def numbers(self) -> Doubles:
        """Each row's number. Any other value, or one too large for float32, is an error."""
        if self.array.dtype.kind in "fiub":
            numbers = self.array.astype(np.float64)
            numbers[np.isin(numbers, list(self.gaps.numbers))] = np.nan
        else:
            numbers = self._spread_or_refuse(self.as_numbers, "a number like the others")
        is_huge = np.abs(numbers) > FLOAT32_MAX
        if is_huge.any():
            raise self.fault(self.codes[is_huge.argmax()], "but must be a finite float32 number")
        return numbers

    def are_truths(self) -> bool:
        """Whether there are values, and all are spellings of true and false."""
        if not self.values:
            return False
        return all(label_key(value).lower() in _TRUTH_WORDS for value in self.values)

    def booleans(self) -> Doubles:
        """Each row's 1 for true or 0 for false. Any other value is an error."""
        spellings = _TRUTH_WORDS | {"1": 1.0, "0": 0.0}
        parsed = [spellings.get(label_key(value).lower(), math.nan) for value in self.values]
        return self._spread_or_refuse(np.array(parsed, float), "true or false")

    def days(self) -> Doubles:
        """Each row's days since 1970. A value that is no date or time is an error."""
        if self.array.dtype.kind == "M":
            return (self.array - np.datetime64(0, "D")) / np.timedelta64(1, "D")
        return self._spread_or_refuse(self.as_days, "a date such as 2024-12-31")

    def positions(self, labels: tuple[Label, ...]) -> Indices:
        """Each row's place among `labels`, or else `GAP` or `UNKNOWN`."""
        by_key = {label_key(label): place for place, label in enumerate(labels)}
        places = [by_key.get(label_key(value), UNKNOWN) for value in self.values]
        if UNKNOWN in places:
            places = self._match_as_numbers(places, labels)
        return self.spread(places, GAP)

    def fault(self, code: int, problem: str) -> InputError:
        """The error for the first cell that holds `values[code]`, or for the first `GAP`."""
        row = int((self.codes == code).argmax())
        found = "empty" if code == GAP else quote(self.values[code])
        return InputError(f"{self._place(row)} is {found}, {problem}.")

    def _place(self, row: int) -> str:
        return f"{self.context.where(row)}, column {quote(self.name)}"

    def _spread_or_refuse(self, each: Doubles, wanted: str) -> Doubles:
        is_stray = np.isnan(each)
        if is_stray.any():
            raise self.fault(int(is_stray.argmax()), f"but must be {wanted}, or empty")
        return self.spread(each)

    def _match_as_numbers(self, places: list[int], labels: tuple[Label, ...]) -> list[int]:
        """Fill in unknown places, as one reader gives 7 or 2.5 where another gave 007 or 2,50."""
        decimal = self.context.options.decimal or self.context.find_decimal() or "."
        by_number = {numerals.from_cell(label, decimal): i for i, label in enumerate(labels)}
        by_number.pop(None, None)  # Two texts do not match merely because neither is a number.
        return [
            by_number.get(numerals.from_cell(value, decimal), UNKNOWN)
            if place == UNKNOWN
            else place
            for value, place in zip(self.values, places, strict=True)
        ]

    def _is_day_first(self, day_first: Doubles, month_first: Doubles) -> bool:
        """The order that makes more of the values dates wins. A tie is an error if it matters."""
        lead = np.isfinite(day_first).sum() - np.isfinite(month_first).sum()
        differs = np.abs(day_first - month_first) > 0  # Unlike !=, this is false beside a NaN.
        if lead == 0 and differs.any():
            raise self.fault(
                int(differs.argmax()),
                "which may have the day or the month first. Write it as 2024-12-31, or give "
                "dayfirst",
            )
        return bool(lead > 0)

    def _decimal_mark(self) -> str:
        """The caller's, or else the one that this column shows, or else the whole table's."""
        mark = (
            self.context.options.decimal
            or numerals.commonest_mark(numerals.decimal_marks(self.texts()))
            or self.context.find_decimal()
        )
        if mark:
            return mark
        ambiguous = next(filter(numerals.is_ambiguous, self.texts()), None)
        # 1.234 is taken at face value, except among semicolons, which go with decimal commas.
        if ambiguous and ("," in ambiguous or self.context.separator == ";"):
            problem = "and nothing shows which mark is decimal. Give decimal"
            raise self.fault(self.values.index(ambiguous), problem)
        return "."

    @cached_property
    def _factorized(self) -> _Factorized:
        # Cleaning is slow, so it is done once for each distinct cell. Some of those then merge.
        raw = self._factorize_raw()
        codes: dict[object, int] = {}
        recoded = [
            GAP if value is None else codes.setdefault(value, len(codes))
            for value in map(self.gaps.clean, raw.values)
        ]
        return _Factorized(list(codes), np.array(recoded, np.intp)[raw.codes])

    def _factorize_raw(self) -> _Factorized:
        array = self.array
        if array.dtype.kind == "M":
            array = array.astype("M8[us]")  # In any finer unit, `tolist` would give integers.
        codes: dict[object, int] = {}
        try:
            by_row = [codes.setdefault(cell, len(codes)) for cell in array.tolist()]
        except TypeError:
            row = next(i for i, cell in enumerate(array) if type(cell).__hash__ is None)
            raise InputError(
                f"{self._place(row)} is {quote(array[row])}, but a cell must hold one value."
            ) from None
        return _Factorized(list(codes), np.array(by_row, np.intp))
