"""The cells of one column, read as numbers, booleans, dates or labels. A gap reads as NaN.

What a cell leaves open, such as the mark in 1.250, is settled by an option, by the column's other
cells or by the `Notation` that training stored. If none settles it, it is an error.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mlpfit.base.checks import FLOAT32_MAX
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Doubles, Indices, Mask
from mlpfit.net.names import TRUTH_WORDS, UNSETTLED, Notation, label_key
from mlpfit.tabular.reading import dates, numerals
from mlpfit.tabular.reading.gaps import GAPS, Gaps
from mlpfit.tabular.reading.labels import UNKNOWN, Labels
from mlpfit.tabular.reading.numerals import MARKS
from mlpfit.tabular.reading.options import NO_SENTINELS, ReadOptions

CellArray: TypeAlias = NDArray[Any]
"""Cells as they were given: numbers, booleans, `datetime64`, or objects of any kind.

A `Table` also has NumPy strings, of which it makes one of those for `Cells`.
"""

GAP = -1
"""The code, or the position, of an empty cell."""

UNCOMPUTED = "\0a formula"
"""What stands for a workbook's formula that has no value. No workbook's text can hold a NUL."""
NOT_COMPUTED = (
    "is a formula that has never been computed. Open the workbook in a spreadsheet program, and "
    "save it."
)

_GAPS_OR_LEVELS = frozenset({"none", "nil"})
"""Gaps that are labels among other labels, as in belted and none."""
GAPS_OR_CLASSES = _GAPS_OR_LEVELS | {"missing", "-"}
"""Gaps that are classes when they stand in a target: none, mild and severe, or + and -."""
_CODE = re.compile(r"[A-Z]{2,5}")
_ZERO_FRACTION = re.compile(r"(?<=\d)[.,]0$")
"""pandas writes a column of booleans with gaps as 1.0 and 0.0."""
_ENDS_IN_ZERO = re.compile(r"0\D*$")
_FEWEST_TO_OVERRULE = 3
_SLIPS = 20
"""Cells that show a mark may be mistyped if so many times more cells leave it open."""
_NO_CURRENCIES = ("%", numerals.DURATION, numerals.SHORT_DURATION)


@dataclass(frozen=True, kw_only=True)
class Context:
    """What the reading of one column depends on, beyond its own cells."""

    options: ReadOptions
    where: Callable[[int], str]
    """How a message names a row."""
    separator: str | None
    """That of a delimited file."""
    is_file: bool
    is_typed: bool
    """Whether gaps and numbers have types of their own, as in a frame, so that text is text."""
    marks_in_use: Callable[[], list[str]]
    """Gives the decimal mark of each column of numbers that shows one, if it is news to the net."""


class _Factorized(NamedTuple):
    """A column as its distinct values, and each row's place among them."""

    values: list[Any]
    codes: Indices


class _Parsed(NamedTuple):
    """Each distinct value as a number in the column's usual unit, or else NaN."""

    numbers: Doubles
    unit: str


@dataclass(frozen=True, eq=False)
class Cells:
    """One column of a table, and the ways to read it.

    Each distinct value is parsed once. So `counts` and `as_numbers` have an entry for each of
    `values`, while `numbers`, `booleans` and `positions` give one for each row.
    """

    name: str
    array: CellArray
    gaps: Gaps
    context: Context
    zone: str = ""
    """That of a frame's `datetime64`, which then count in UTC."""
    _by_mark: dict[str, _Parsed] = field(default_factory=dict, init=False)

    def with_gaps(self, spellings: Sequence[str]) -> "Cells":
        """The same cells, with more spellings of a gap."""
        gaps = self.gaps.adding(spellings)
        # A copy would have to parse the column again.
        return self if gaps == self.gaps else replace(self, gaps=gaps)

    def with_labels(self, spellings: frozenset[str]) -> "Cells":
        """The same cells, in which these are no gaps, unless the caller says that they are."""
        if self.array.dtype != object:
            return self
        return replace(self, gaps=Gaps(self.gaps.usual - spellings | {""}, self.gaps.given))

    def as_labels(self) -> "Cells":
        """The cells of a target, where "none" is a class unless the others are numbers."""
        if self.array.dtype != object or (self.values and not np.isnan(self.as_numbers).any()):
            return self
        if self.context.is_typed:
            return self.with_labels(GAPS)
        labels = self.with_labels(GAPS_OR_CLASSES)
        if not self._may_have_code_na():
            return labels
        with_code = labels.with_labels(frozenset({"na"}))
        if not (with_code.has_gaps or NO_SENTINELS in self.gaps.given):
            raise with_code.fault(
                with_code.values.index("NA"),
                "which may be a gap or a code like the others. If it is a gap, list it in missing. "
                "If not, give an empty list for missing",
            )
        return with_code

    def as_levels(self) -> "Cells":
        """The cells of a category. Beside another kind of gap, "missing" is a level too."""
        if not self.has_gaps:
            return self
        if self.context.is_typed:
            return self.with_labels(GAPS)
        code = {"na"} if self._may_have_code_na() else set()
        with_all = self.with_labels(GAPS_OR_CLASSES | code)
        if with_all.has_gaps:
            return with_all
        return self.with_labels(
            _GAPS_OR_LEVELS | (code if NO_SENTINELS in self.gaps.given else set())
        )

    @property
    def values(self) -> list[Any]:
        """The distinct values that are not gaps, in order of appearance."""
        return self._factorized.values

    @property
    def codes(self) -> Indices:
        """Each row's place in `values`, or `GAP`."""
        return self._factorized.codes

    @property
    def has_gaps(self) -> bool:
        return bool((self.codes == GAP).any())

    @cached_property
    def counts(self) -> Indices:
        """How many rows hold each of `values`."""
        return np.bincount(self.codes[self.codes != GAP], minlength=len(self.values))

    @cached_property
    def as_dates(self) -> list[dates.Written | None]:
        """Each of `values` as a date, if it has the form of one. `DateCells` reads them."""
        return list(map(dates.parse, self.values))

    def texts(self) -> Iterator[str]:
        """Those of `values` that are text."""
        values = self.values if self.array.dtype == object else ()
        return (value for value in values if isinstance(value, str))

    def spread(self, each: Doubles | Mask | Sequence[float], gap: float = math.nan) -> NDArray[Any]:
        """One entry a row, from one for each of `values`. They take the type of `gap`."""
        # As an index, `GAP` picks the last entry.
        return np.append(np.asarray(each, type(gap)), gap)[self.codes]

    @property
    def as_numbers(self) -> Doubles:
        """Each of `values` as a number, or NaN. Of two possible readings, it is the likelier."""
        return self._parsed(self.marks()[0]).numbers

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
        for sentinel in self.gaps.numbers:
            with np.errstate(over="ignore"):
                numbers[(numbers == sentinel) | (numbers == np.float32(sentinel))] = np.nan
        is_huge = np.abs(numbers) > FLOAT32_MAX
        if is_huge.any():
            raise self.fault_in_row(int(is_huge.argmax()), "but must be a finite float32 number")
        return numbers

    def unit(self, known: Notation = UNSETTLED) -> str:
        """The one that most of the numbers are written with."""
        return self._parsed(self.marks(known)[0]).unit if self.array.dtype == object else ""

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
            # Other columns can only cast doubt on it, if their file is written in another way.
            others = self.context.marks_in_use() if self.context.separator else []
            return MARKS if len(others) > 2 * others.count(known.decimal) else known.decimal
        if own and not self._may_be_slips(are_showing):
            return own
        votes = self._votes()
        points, commas = map(votes.count, MARKS)
        mark = "." if points > commas else ","
        # A column's few cells are one of the votes, and need another on their side.
        is_clear = points != commas and (not own or (mark == own and votes.count(own) > 1))
        return mark if is_clear else MARKS

    def overrule(self, showing: Mask, ambiguous: Mask) -> bool:
        """Whether so many values show another notation than training's that they are no slips."""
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
        return not (self.context.options.decimal or self.shown_mark) and bool(
            self.are_ambiguous.any()
        )

    def open_mark(self, code: int) -> InputError:
        """The error for a value that may be either of two numbers."""
        one, other = (self._parsed(mark).numbers[code] for mark in MARKS)
        return self.fault(
            code,
            f"which may be {one:.12g} or {other:.12g}. Give decimal, or write it with another "
            "number of decimals",
        )

    def number_notation(self) -> Notation:
        """What these cells settle for later ones.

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
        """Each row's place among `labels`, or else `GAP` or `UNKNOWN`. A label is never a gap."""
        cells = self.with_labels(GAPS)
        mark = cells.marks(known)[0]
        places = [labels.place(value, mark) for value in cells.values]
        for code, place in enumerate(places):
            if place == UNKNOWN and self.gaps.clean(cells.values[code]) is None:
                places[code] = GAP
        return cells.spread(places, GAP)

    def fault(self, code: int, problem: str) -> InputError:
        """The error for the first cell that holds `values[code]`, or for the first `GAP`."""
        return self.fault_in_row(int((self.codes == code).argmax()), problem)

    def fault_in_row(self, row: int, problem: str) -> InputError:
        value = self.gaps.clean(self.array[row])
        found = "empty" if value is None else quote(value)
        return InputError(f"{self._place(row)} is {found}, {problem}.")

    def refuse_strays(self, each: Doubles, wanted: str) -> None:
        """`each` has what `values` were parsed as, with NaN for those that could not be."""
        is_stray = np.isnan(each)
        if is_stray.any():
            raise self.fault(int(is_stray.argmax()), f"but must be {wanted}, or empty")

    def _place(self, row: int) -> str:
        return f"{self.context.where(row)}, column {quote(self.name)}"

    def _may_be_slips(self, are_showing: Mask) -> bool:
        """Whether the values that show a mark are few, and unlike the ambiguous ones."""
        are_few = _SLIPS * self.counts[are_showing].sum() < self.counts[self.are_ambiguous].sum()
        return are_few and all(map(numerals.may_be_a_slip, compress(self.values, are_showing)))

    def _votes(self) -> list[str]:
        """The marks of the columns of numbers, and one more for what is usual in such a file."""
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

    def _parsed(self, decimal: str) -> _Parsed:
        if decimal not in self._by_mark:
            parsed = [numerals.from_cell(value, decimal) for value in self.values]
            rows_by_unit = Counter[str]()
            for numeral, count in zip(parsed, self.counts.tolist(), strict=True):
                if numeral:
                    rows_by_unit[numeral.unit] += count
            unit = max(rows_by_unit, key=lambda unit: rows_by_unit[unit], default="")
            numbers = [each.value if each and each.unit == unit else math.nan for each in parsed]
            self._by_mark[decimal] = _Parsed(np.array(numbers, float), unit)
        return self._by_mark[decimal]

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


def _is_plain_number(cell: Any) -> bool:
    """Such cells, as in a bot's dict, need no parsing."""
    return type(cell) in (float, int) and abs(cell) <= FLOAT32_MAX
