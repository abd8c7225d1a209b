"""The cells of one column, read as numbers, booleans, dates or labels. A missing one is NaN.

What a cell leaves open, such as the mark in 1.250, is settled by an option, by the column's other
cells or by the `Notation` that training stored. If none settles it, it is an error.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mlpfit.base.checks import FLOAT32_MAX
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Doubles, Indices, Mask
from mlpfit.net.names import TRUTH_WORDS, UNSETTLED, Notation, label_key
from mlpfit.tabular.reading import dates, numerals
from mlpfit.tabular.reading.labels import UNKNOWN, Labels
from mlpfit.tabular.reading.numerals import MARKS
from mlpfit.tabular.reading.options import NO_SENTINELS, ReadOptions

CellArray: TypeAlias = NDArray[Any]
"""Cells as they were given: numbers, booleans, `datetime64`, or objects of any kind.

A `Table` may also hold NumPy strings, which it converts before it makes `Cells` of them.
"""

MISSING = -1
"""The code, or the position, of an empty cell."""

UNCOMPUTED = "\0a formula"
"""What stands for a workbook's formula that has no value. No workbook's text can hold a NUL."""
NOT_COMPUTED = (
    "is a formula that has never been computed. Open the workbook in a spreadsheet program, and "
    "save it."
)

MISSING_SPELLINGS = frozenset(
    {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "-nan", "nat", "null", "\\n", "?", "."}
    | {"-", "--", "\N{EN DASH}", "\N{EM DASH}", "none", "nil", "missing"}
)
"""The usual spellings of an empty cell."""
_MISSING_OR_LEVELS = frozenset({"none", "nil"})
"""Spellings of an empty cell that are labels among other labels, as in belted and none."""
MISSING_OR_CLASSES = _MISSING_OR_LEVELS | {"missing", "-"}
"""Spellings of an empty cell that are classes in a target: none, mild and severe, or + and -."""
_CODE = re.compile(r"[A-Z]{2,5}")
_ZERO_FRACTION = re.compile(r"(?<=\d)[.,]0$")
"""pandas writes a column of booleans with missing cells as 1.0 and 0.0."""
_ENDS_IN_ZERO = re.compile(r"0\D*$")
_FEWEST_TO_OVERRULE = 3
_TYPO_RATIO = 20
"""Cells that show a mark may be mistyped if so many times more cells leave it open."""
_NO_CURRENCIES = ("%", numerals.DURATION, numerals.SHORT_DURATION)


@dataclass(frozen=True)
class Missing:
    """The spellings of an empty cell, in lower case. None, NaN and the like are always empty."""

    usual: frozenset[str] = MISSING_SPELLINGS
    given: frozenset[str] = frozenset()
    """The caller's. A number or a date stands for all of its spellings: -999 also for -999.0."""

    def adding(self, spellings: Iterable[str] | None) -> "Missing":
        more = {spelling.strip().lower() for spelling in spellings or ()} - self.given
        return Missing(self.usual, self.given | more) if more else self  # This keeps its `numbers`.

    @cached_property
    def numbers(self) -> frozenset[float]:
        """The values of the spellings that are numbers."""
        parsed = map(numerals.from_cell_with_either_mark, self.given)
        return frozenset(numeral.value for numeral in parsed if numeral)

    def clean(self, cell: object) -> object:
        """The cell as a plain Python value with no space around it, or None if it is missing."""
        if isinstance(cell, str):
            value: object = cell.strip()
            spelling = cell.strip().lower()
            if spelling in self.usual or spelling in self.given:
                return None
        else:
            if isinstance(cell, np.datetime64 | np.timedelta64):
                # In any finer unit than microseconds, `item` would give an integer.
                cell = cell.astype(f"{cell.dtype.char}8[us]")
            value = cell.item() if isinstance(cell, np.generic) else cell
            # NaN and NaT differ from themselves, and pandas's NA answers with NA.
            if (value == value) is not True:
                return None
        if self.numbers:
            # The decimal mark is not known yet, so each reading of the value has to be listed.
            parsed = (numerals.from_cell(value, mark) for mark in MARKS)
            readings = {numeral.value for numeral in parsed if numeral}
            if readings and readings <= self.numbers:
                return None
        return value


@dataclass(frozen=True, kw_only=True)
class Context:
    """What the reading of one column depends on, beyond its own cells."""

    options: ReadOptions
    where: Callable[[int], str]
    """How a message names a row."""
    separator: str | None
    """None unless the table is from a delimited file."""
    is_file: bool
    is_typed: bool
    """Whether missing cells and numbers have their own types, as in a frame, so text is text."""
    marks_in_use: Callable[[], list[str]]
    """Gives the decimal mark of each column of numbers that shows another than its stored one."""


@dataclass(frozen=True, eq=False)
class Cells:
    """One column of a table, and the ways to read it.

    Each distinct value is parsed once. So `counts` and `as_numbers` have an entry for each of
    `values`, while `numbers`, `booleans` and `positions` give one for each row.
    """

    name: str
    array: CellArray
    missing: Missing
    context: Context
    zone: str = ""
    """The time zone of a frame's `datetime64`, which then count in UTC."""
    _by_mark: dict[str, tuple[Doubles, str]] = field(default_factory=dict, init=False)

    def with_missing(self, spellings: Sequence[str]) -> "Cells":
        """The same cells, with more spellings of an empty cell."""
        missing = self.missing.adding(spellings)
        # A copy would have to parse the column again.
        return self if missing == self.missing else replace(self, missing=missing)

    def with_labels(self, spellings: frozenset[str]) -> "Cells":
        """The same cells, in which these spellings are labels, unless the caller listed them."""
        if self.array.dtype != object:
            return self
        usual = self.missing.usual - spellings | {""}
        return replace(self, missing=Missing(usual, self.missing.given))

    def as_labels(self) -> "Cells":
        """The cells of a target, where "none" is a class unless the others are numbers."""
        if self.array.dtype != object or (self.values and not np.isnan(self.as_numbers).any()):
            return self
        if self.context.is_typed:
            return self.with_labels(MISSING_SPELLINGS)
        labels = self.with_labels(MISSING_OR_CLASSES)
        if not self._may_have_code_na():
            return labels
        with_code = labels.with_labels(frozenset({"na"}))
        if not (with_code.has_missing or NO_SENTINELS in self.missing.given):
            raise with_code.fault(
                with_code.values.index("NA"),
                "which may be a gap or a code like the others. If it is a gap, list it in missing. "
                "If not, give an empty list for missing",
            )
        return with_code

    def as_levels(self) -> "Cells":
        """The cells of a category. Where empty cells are spelt otherwise, "missing" is a level."""
        if not self.has_missing:
            return self
        if self.context.is_typed:
            return self.with_labels(MISSING_SPELLINGS)
        code = {"na"} if self._may_have_code_na() else set()
        with_all = self.with_labels(MISSING_OR_CLASSES | code)
        if with_all.has_missing:
            return with_all
        return self.with_labels(
            _MISSING_OR_LEVELS | (code if NO_SENTINELS in self.missing.given else set())
        )

    @property
    def values(self) -> list[Any]:
        """The distinct values that are not missing, in order of appearance."""
        return self._factorized[0]

    @property
    def codes(self) -> Indices:
        """Each row's place in `values`, or `MISSING`."""
        return self._factorized[1]

    @property
    def has_missing(self) -> bool:
        return bool((self.codes == MISSING).any())

    @cached_property
    def counts(self) -> Indices:
        """How many rows hold each of `values`."""
        return np.bincount(self.codes[self.codes != MISSING], minlength=len(self.values))

    @cached_property
    def as_dates(self) -> list[dates.Written | None]:
        """Each of `values` as a date, if it has the form of one. `DateCells` reads them."""
        return list(map(dates.parse, self.values))

    def texts(self) -> Iterator[str]:
        """Those of `values` that are text."""
        values = self.values if self.array.dtype == object else ()
        return (value for value in values if isinstance(value, str))

    def spread(
        self, each: Doubles | Mask | Sequence[float], fill: float = math.nan
    ) -> NDArray[Any]:
        """From one entry for each of `values` to one a row, all of the type of `fill`."""
        # As an index, `MISSING` picks the last entry.
        return np.append(np.asarray(each, type(fill)), fill)[self.codes]

    @property
    def as_numbers(self) -> Doubles:
        """Each of `values` as a number, or NaN. Of two possible readings, it is the likelier."""
        return self._parsed(self.marks()[0])[0]

    def numbers(self, known: Notation = UNSETTLED) -> Doubles:
        """Each row's number. Any other value, or one too large for float32, is an error."""
        if self.array.dtype.kind in "fiub" or all(map(_is_plain_number, self.array)):
            numbers = self.array.astype(np.float64)
        else:
            marks = self.marks(known)
            each, unit = self._parsed(marks[0])
            self.refuse_strays(each, "a number like the others")
            if len(marks) > 1:
                raise self.open_mark(int(self.are_ambiguous.argmax()))
            if unit and known.unit not in (None, unit) and (known.unit or unit in _NO_CURRENCIES):
                had = f"was written with {quote(known.unit)}" if known.unit else "had bare numbers"
                raise self.fault(0, f"but in training the column {had}. Write it in that way")
            numbers = self.spread(each)
        for sentinel in self.missing.numbers:
            with np.errstate(over="ignore"):
                numbers[(numbers == sentinel) | (numbers == np.float32(sentinel))] = np.nan
        is_huge = np.abs(numbers) > FLOAT32_MAX
        if is_huge.any():
            raise self.fault_in_row(int(is_huge.argmax()), "but must be a finite float32 number")
        return numbers

    def unit(self, known: Notation = UNSETTLED) -> str:
        """The unit that most of the numbers are written with."""
        return self._parsed(self.marks(known)[0])[1] if self.array.dtype == object else ""

    def marks(self, known: Notation = UNSETTLED) -> str:
        """The decimal mark, or if nothing settles it both of them, the likelier first."""
        if self.context.options.decimal:
            return self.context.options.decimal
        if self.array.dtype != object:
            return "."
        own = self.shown_mark
        if not self.are_ambiguous.any():
            return own or known.decimal or "."
        has_mark = [isinstance(value, str) and numerals.has_mark(value) for value in self.values]
        are_showing = np.array(has_mark) & ~self.are_ambiguous
        if known.decimal and own:
            is_clear = own == known.decimal or self.overrule(are_showing, self.are_ambiguous)
            return own if is_clear else MARKS
        if known.decimal:
            # Other columns cannot replace the stored mark, but can unsettle it, if they show that
            # their file is written in another way.
            others = self.context.marks_in_use() if self.context.separator else []
            return MARKS if len(others) > 2 * others.count(known.decimal) else known.decimal
        if own:
            # The values that show it may be typing errors, if they are few and unlike the others.
            showing, ambiguous = self.counts[are_showing], self.counts[self.are_ambiguous]
            are_few = _TYPO_RATIO * showing.sum() < ambiguous.sum()
            suspects = compress(self.values, are_showing)
            if not (are_few and all(map(numerals.may_be_a_typo, suspects))):
                return own
        votes = self._votes()
        points, commas = map(votes.count, MARKS)
        mark = "." if points > commas else ","
        # The column's own mark is one of the votes, and needs another on its side.
        is_clear = points != commas and (not own or (mark == own and votes.count(own) > 1))
        return mark if is_clear else MARKS

    def overrule(self, showing: Mask, ambiguous: Mask) -> bool:
        """Whether enough rows show another notation than training's to rule out typing errors."""
        rows = self.counts[showing].sum()
        return bool(rows >= _FEWEST_TO_OVERRULE and 2 * rows > self.counts[ambiguous].sum())

    @cached_property
    def shown_mark(self) -> str | None:
        """The decimal mark that the column's own cells show."""
        return numerals.shown_mark(self.texts())

    @cached_property
    def are_ambiguous(self) -> Mask:
        """Which of `values` are two different numbers under the two marks."""
        return np.fromiter(map(numerals.is_ambiguous, self.values), bool, len(self.values))

    @property
    def is_taken_at_face_value(self) -> bool:
        """Whether it has numbers such as 1.250, and neither an option nor a cell shows the mark."""
        if self.array.dtype != object or all(map(_is_plain_number, self.array)):
            return False
        is_settled = self.context.options.decimal or self.shown_mark
        return not is_settled and bool(self.are_ambiguous.any())

    def open_mark(self, code: int) -> InputError:
        """The error for a value that may be either of two numbers."""
        one, other = (self._parsed(mark)[0][code] for mark in MARKS)
        return self.fault(
            code,
            f"which may be {one:.12g} or {other:.12g}. Give decimal, or write it with another "
            "number of decimals",
        )

    def number_notation(self) -> Notation:
        """The decimal mark and the unit to store with the net.

        Numbers as any program writes them settle no mark, as they say nothing of a later 1,250.
        """
        mark, unit = self.context.options.decimal, self.unit()
        has_marks = any(map(numerals.has_mark, self.texts()))
        if self.array.dtype.kind == "f":  # A large file's plain numbers come as floats.
            has_marks = bool((self.array > np.floor(self.array)).any())
        if mark is None and has_marks:
            is_plain = self.context.separator != ";" and not any("," in t for t in self.texts())
            mark = self.marks()
            if len(mark) > 1:
                raise self.open_mark(int(self.are_ambiguous.argmax()))
            if is_plain and mark == ".":
                mark = None
        return Notation(decimal=mark, unit=unit)  # type: ignore[arg-type]

    def are_truths(self) -> bool:
        """Whether there are values, and all are spellings of true and false."""
        if not self.values:
            return False
        return all(label_key(value).lower() in TRUTH_WORDS for value in self.values)

    def booleans(self) -> Doubles:
        """Each row's 1 for true or 0 for false. Any other value is an error."""
        keys = (_ZERO_FRACTION.sub("", label_key(value).lower()) for value in self.values)
        spellings = TRUTH_WORDS | {"1": 1.0, "0": 0.0}
        parsed = [spellings.get(key, math.nan) for key in keys]
        self.refuse_strays(np.array(parsed, float), "true or false")
        return self.spread(parsed)

    def positions(self, labels: Labels, known: Notation = UNSETTLED) -> Indices:
        """Each row's place among `labels`, or else `MISSING` or `UNKNOWN`. No label is missing."""
        cells = self.with_labels(MISSING_SPELLINGS)
        mark = cells.marks(known)[0]
        places = [labels.place(value, mark) for value in cells.values]
        for code, place in enumerate(places):
            if place == UNKNOWN and self.missing.clean(cells.values[code]) is None:
                places[code] = MISSING
        return cells.spread(places, MISSING)

    def fault(self, code: int, problem: str) -> InputError:
        """The error for the first cell that holds `values[code]`, or for the first `MISSING`."""
        return self.fault_in_row(int((self.codes == code).argmax()), problem)

    def fault_in_row(self, row: int, problem: str) -> InputError:
        value = self.missing.clean(self.array[row])
        found = "empty" if value is None else quote(value)
        return InputError(f"{self._place(row)} is {found}, {problem}.")

    def refuse_strays(self, each: Doubles, wanted: str) -> None:
        """Refuse the first of `values` that could not be parsed, which is NaN in `each`."""
        is_stray = np.isnan(each)
        if is_stray.any():
            raise self.fault(int(is_stray.argmax()), f"but must be {wanted}, or empty")

    def _place(self, row: int) -> str:
        return f"{self.context.where(row)}, column {quote(self.name)}"

    def _votes(self) -> list[str]:
        """The marks that the columns of numbers show, and the mark that is usual in such a file."""
        separator, shown = self.context.separator, self.context.marks_in_use()
        ambiguous = list(compress(self.values, self.are_ambiguous))
        # Any program may write 1.250, but not beside 950, and 1,250 is common under either mark.
        has_bare = not all(map(numerals.has_mark, self.texts()))
        is_odd = any("," in t or (has_bare and _ENDS_IN_ZERO.search(t)) for t in ambiguous)
        if not (is_odd or self.shown_mark or separator == ";"):
            return [*shown, "."]
        usual = {",": ".", ";": ","}.get(separator or "")
        return [*shown, usual] if shown and usual else shown

    def _may_have_code_na(self) -> bool:
        """Whether NA stands among codes such as EU and APAC, where it may be North America."""
        are_codes = all(isinstance(v, str) and _CODE.fullmatch(v) for v in self.values)
        if not (self.values and are_codes) or self.are_truths():
            return False
        return "NA" in self.with_labels(frozenset({"na"})).values

    def _parsed(self, decimal: str) -> tuple[Doubles, str]:
        """Each of `values` as a number in the column's usual unit or else NaN, and that unit."""
        if decimal not in self._by_mark:
            parsed = [numerals.from_cell(value, decimal) for value in self.values]
            rows_by_unit = Counter[str]()
            for numeral, count in zip(parsed, self.counts.tolist(), strict=True):
                if numeral:
                    rows_by_unit[numeral.unit] += count
            unit = max(rows_by_unit, key=lambda unit: rows_by_unit[unit], default="")
            numbers = [each.value if each and each.unit == unit else math.nan for each in parsed]
            self._by_mark[decimal] = np.array(numbers, float), unit
        return self._by_mark[decimal]

    @cached_property
    def _factorized(self) -> tuple[list[Any], Indices]:
        """`values` and `codes`."""
        array = self.array
        if array.dtype.kind == "M":
            array = array.astype("M8[us]")  # In any finer unit, `tolist` would give integers.
        raw: dict[object, int] = {}
        try:
            by_row = [raw.setdefault(cell, len(raw)) for cell in array.tolist()]
        except TypeError:
            row = next(i for i, cell in enumerate(array) if type(cell).__hash__ is None)
            raise InputError(
                f"{self._place(row)} is {quote(array[row])}, but a cell must hold one value."
            ) from None
        if UNCOMPUTED in raw:
            raise InputError(f"{self._place(by_row.index(raw[UNCOMPUTED]))} {NOT_COMPUTED}")
        # Cleaning is slow, so it is done once for each distinct cell. Some of those then merge.
        cleaned: dict[object, int] = {}
        codes = [
            MISSING if value is None else cleaned.setdefault(value, len(cleaned))
            for value in map(self.missing.clean, raw)
        ]
        return list(cleaned), np.array(codes, np.intp)[np.array(by_row, np.intp)]


def _is_plain_number(cell: Any) -> bool:
    """Whether a cell needs no parsing. This keeps the prediction of one dict row quick."""
    return type(cell) in (float, int) and abs(cell) <= FLOAT32_MAX
