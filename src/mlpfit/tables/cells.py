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
from mlpfit.base.types import Doubles, Indices, Label, Mask
from mlpfit.tables import dates, numerals, ranges
from mlpfit.tables.gaps import Gaps
from mlpfit.tables.options import ReadOptions
from mlpfit.tables.ranges import Range

CellArray: TypeAlias = NDArray[Any]
"""Cells as they were given: numbers, booleans, `datetime64`, or objects of any kind.

A `Table` also has NumPy strings, of which it makes one of those for `Cells`.
"""

GAP = -1
"""The code, or the position, of an empty cell."""
UNKNOWN = -2
"""The position of a value that is none of the labels."""

UNCOMPUTED = "\0a formula"
"""What stands for a workbook's formula that has no value. No workbook's text can hold a NUL."""
NOT_COMPUTED = (
    "is a formula that has never been computed. Open the workbook in a spreadsheet program, and "
    "save it."
)

_GAPS_OR_LEVELS = frozenset({"none", "nil"})
"""Gaps that are labels among other labels, as in belted and none."""
_GAPS_OR_CLASSES = _GAPS_OR_LEVELS | {"missing", "-"}
"""Gaps that are classes when they stand in a target: none, mild and severe, or + and -."""
_TRUTH_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_ZERO_FRACTION = re.compile(r"(?<=\d)[.,]0$")
"""pandas writes a column of booleans with gaps as 1.0 and 0.0."""
_LETTERS = re.compile(r"[^\W\d_]+")
_SHORTEST_WORD = 3
"""Shorter text is taken for a code."""
_DAYS_AHEAD = 366
"""New dates mostly follow those of training, so a range rules out none in the year after it."""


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


class Labels:
    """Some labels, with the ways to look one up. A net keeps them, as there may be thousands."""

    def __init__(self, labels: Sequence[Label]) -> None:
        self._labels = labels
        self.by_key = {label_key(label): place for place, label in enumerate(labels)}
        self.like_gaps = frozenset(str(label).lower() for label in labels) & _GAPS_OR_CLASSES
        """Those that are spelt as a gap is."""
        self._by_number: dict[str, dict[object, int]] = {}

    def by_number(self, decimal: str) -> dict[object, int]:
        """The places of those that are numbers under this decimal mark."""
        if decimal not in self._by_number:
            parsed = (numerals.from_cell(label, decimal) for label in self._labels)
            self._by_number[decimal] = {
                each: i for i, each in enumerate(parsed) if each is not None
            }
        return self._by_number[decimal]


def _is_plain_number(cell: Any) -> bool:
    """Such cells, as in a bot's dict, need no parsing."""
    return type(cell) in (float, int) and abs(cell) <= FLOAT32_MAX


@dataclass(frozen=True, kw_only=True)
class Context:
    """What the reading of one column depends on, beyond its own cells."""

    options: ReadOptions
    where: Callable[[int], str]
    """How a message names a row."""
    separator: str | None
    """That of a delimited file."""
    marks_in_use: Callable[[], list[str]]
    """Gives the decimal marks that the columns show which are used as numbers."""
    all_marks: Callable[[], list[str]]
    """The same for every column of numbers. They settle nothing, but may guide a guess."""
    warnings: list[str]
    """The table's, to which a column adds any guess that it makes."""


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
        return self.with_labels(_GAPS_OR_CLASSES)

    def as_levels(self) -> "Cells":
        """The cells of a category. Beside another kind of gap, "missing" is a level too."""
        if not (self.codes == GAP).any():
            return self
        with_all = self.with_labels(_GAPS_OR_CLASSES)
        return with_all if (with_all.codes == GAP).any() else self.with_labels(_GAPS_OR_LEVELS)

    def with_labels(self, spellings: frozenset[str]) -> "Cells":
        """The same cells, in which these are no gaps, unless the caller says that they are."""
        if not spellings or self.array.dtype != object:
            return self
        fewer = Gaps(self.gaps.spellings - spellings)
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

    @property
    def as_numbers(self) -> Doubles:
        """Each of `values` as a number, or NaN. Of two possible readings, it is the likelier."""
        return self._number_readings[0]

    @property
    def as_days(self) -> Doubles:
        """Each of `values` as days since 1970, or NaN. Of possible orders, it is the likeliest."""
        return self._day_readings[0]

    @property
    def is_decimal_open(self) -> bool:
        """Whether the numbers depend on a decimal mark that nothing shows."""
        return len(self._number_readings) > 1

    def numbers(self, known: Range | None = None) -> Doubles:
        """Each row's number. Any other value, or one too large for float32, is an error.

        The column's `known` range may settle what 1.250 is.
        """
        if self.array.dtype.kind in "fiub" or all(map(_is_plain_number, self.array)):
            numbers = self.array.astype(np.float64)
            for marker in self.gaps.numbers:
                numbers[numbers == marker] = np.nan
        else:
            self._refuse_strays(self.as_numbers, "a number like the others")
            numbers = self.spread(self._settled_numbers(known))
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
        keys = (_ZERO_FRACTION.sub("", label_key(value).lower()) for value in self.values)
        spellings = _TRUTH_WORDS | {"1": 1.0, "0": 0.0}
        parsed = [spellings.get(key, math.nan) for key in keys]
        self._refuse_strays(np.array(parsed, float), "true or false")
        return self.spread(parsed)

    def days(self, known: Range | None = None) -> Doubles:
        """Each row's days since 1970. A value that is no date or time is an error.

        The column's `known` range may settle what 01/02/03 is.
        """
        if self.array.dtype.kind == "M":
            return (self.array - np.datetime64(0, "D")) / np.timedelta64(1, "D")
        self._refuse_strays(self.as_days, "a date such as 2024-12-31")
        return self.spread(self._settled_days(known))

    def positions(self, labels: Labels) -> Indices:
        """Each row's place among `labels`, or else `GAP` or `UNKNOWN`."""
        places = [labels.by_key.get(label_key(value), UNKNOWN) for value in self.values]
        if UNKNOWN in places:
            places = self._match_as_numbers(places, labels)
        return self.spread(places, GAP)

    def fault(self, code: int, problem: str) -> InputError:
        """The error for the first cell that holds `values[code]`, or for the first `GAP`."""
        return self.fault_in_row(int((self.codes == code).argmax()), problem)

    def fault_in_row(self, row: int, problem: str) -> InputError:
        code = self.codes[row]
        found = "empty" if code == GAP else quote(self.values[code])
        return InputError(f"{self._place(row)} is {found}, {problem}.")

    def _place(self, row: int) -> str:
        return f"{self.context.where(row)}, column {quote(self.name)}"

    def _refuse_strays(self, each: Doubles, wanted: str) -> None:
        is_stray = np.isnan(each)
        if is_stray.any():
            raise self.fault(int(is_stray.argmax()), f"but must be {wanted}, or empty")

    def _match_as_numbers(self, places: list[int], labels: Labels) -> list[int]:
        """Fill in unknown places, as one reader gives 7 or 2.5 where another gave 007 or 2,50."""
        decimal = self._decimal_marks[0]
        by_number = labels.by_number(decimal)
        return [
            by_number.get(numerals.from_cell(value, decimal), UNKNOWN)
            if place == UNKNOWN
            else place
            for value, place in zip(self.values, places, strict=True)
        ]

    @cached_property
    def _decimal_marks(self) -> str:
        """The marks that the column may have, the likelier first."""
        own = numerals.commonest_mark(numerals.decimal_marks(self.texts()))
        mark = self.context.options.decimal or own
        if mark:
            return mark
        if not any(map(numerals.is_ambiguous, self.texts())):
            return "."
        shown = set(self.context.marks_in_use())
        if len(shown) == 1:
            return shown.pop()
        return ",." if self._guessed_mark == "," else ".,"

    @cached_property
    def _guessed_mark(self) -> str | None:
        """For a column such as 1.234, if there is any ground for a guess."""
        separator = self.context.separator
        # Semicolons go with decimal commas, and 1,234 is common under either mark.
        may_take_at_face_value = separator != ";" and not any("," in text for text in self.texts())
        if may_take_at_face_value and separator in (",", None):
            return "."
        of_all = numerals.commonest_mark(self.context.all_marks())
        return of_all or ("." if may_take_at_face_value else None)

    @cached_property
    def _number_readings(self) -> list[Doubles]:
        return [self._parsed(mark) for mark in self._decimal_marks]

    def _parsed(self, decimal: str) -> Doubles:
        """A value with another unit than most is no number."""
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
    def _day_readings(self) -> list[Doubles]:
        """The different orders that make the most values dates, the likeliest first."""
        by_order = np.fromiter(map(dates.days, self.values), (float, 3), len(self.values))
        day_first, month_first, year_first = by_order.T
        dayfirst = self.context.options.dayfirst
        if dayfirst:
            return [day_first]
        if dayfirst is None:
            return _fullest([day_first, month_first, year_first])
        readings = _fullest([month_first, year_first])
        # The caller may have meant the month, and be wrong about a column such as 31/12/24.
        return _fullest([year_first, day_first]) if readings[0] is year_first else readings

    def _settled_numbers(self, known: Range | None) -> Doubles:
        if not self.is_decimal_open:
            return self.as_numbers
        return self._settle(
            self._number_readings,
            known,
            may_guess=self._guessed_mark is not None,
            show="{:.12g}".format,
            remedy="Nothing shows which mark is decimal. Give decimal",
        )

    def _settled_days(self, known: Range | None) -> Doubles:
        readings = self._day_readings
        if len(readings) == 1:
            return self.as_days
        # Few write the year first in two digits, but the day and the month are evenly matched.
        first, second, *_ = readings
        code = _first_difference(first, second)
        day_first, month_first, _ = dates.days(self.values[code])
        return self._settle(
            readings,
            known,
            ahead=_DAYS_AHEAD,
            may_guess=(first[code], second[code]) != (day_first, month_first),
            show=dates.as_text,
            remedy="Write it as 2024-12-31, or give dayfirst. net.predict has no such option, so "
            "parse the dates first",
        )

    def _settle(
        self,
        readings: list[Doubles],
        known: Range | None,
        *,
        may_guess: bool,
        show: Callable[[float], str],
        remedy: str,
        ahead: float = 0,
    ) -> Doubles:
        """The only reading that the range allows, or else a guess with a warning, or an error."""
        guess = readings[0] if may_guess else None
        if known:
            readings = ranges.likely(readings, known, ahead) or readings
            if len(readings) == 1:
                return readings[0]
            inside = ranges.inside(readings, known)
            if len(inside) == 1:
                guess = inside[0]
        first = readings[0] if guess is None else guess
        rival = next(reading for reading in readings if reading is not first)
        code = _first_difference(first, rival)
        one, other = show(first[code]), show(rival[code])
        if guess is None:
            raise self.fault(code, f"which may be {one} or {other}. {remedy}")
        doubt = str(self.fault(code, f"which is read as {one} but may be {other}. {remedy}"))
        if doubt not in self.context.warnings:
            self.context.warnings.append(doubt)
        return guess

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
        if UNCOMPUTED in codes:
            raise InputError(f"{self._place(by_row.index(codes[UNCOMPUTED]))} {NOT_COMPUTED}")
        return _Factorized(list(codes), np.array(by_row, np.intp))


def _fullest(readings: list[Doubles]) -> list[Doubles]:
    """Those with the fewest NaNs, without any that repeats an earlier one."""
    strays = [np.isnan(reading).sum() for reading in readings]
    kept: list[Doubles] = []
    for reading, count in zip(readings, strays, strict=True):
        if count == min(strays) and all(_differ(reading, other).any() for other in kept):
            kept.append(reading)
    return kept


def _differ(one: Doubles, other: Doubles) -> Mask:
    """Unlike `!=`, this is false beside a NaN."""
    return (one < other) | (one > other)


def _first_difference(one: Doubles, other: Doubles) -> int:
    return int(_differ(one, other).argmax())
