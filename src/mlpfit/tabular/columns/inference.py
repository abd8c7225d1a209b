"""Working out from a table's cells what its columns are."""

import codecs
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Doubles, Label
from mlpfit.net.names import UNSETTLED, Column, Columns, Names, Notation, Target, Targets, label_key
from mlpfit.tabular.columns import encoder
from mlpfit.tabular.reading import dates, numerals
from mlpfit.tabular.reading.cells import Cells
from mlpfit.tabular.reading.date_cells import DateCells
from mlpfit.tabular.reading.numerals import EXACT_INTEGERS
from mlpfit.tabular.reading.table import Table

MAX_CLASSES = 1000
FEW = 12
"""Up to this many distinct values may be codes, not amounts."""
_NEARLY_ALL = 0.9
"""What counts as nearly all of a column's rows, of those that have a value."""
_ROWS_PER_CODE = 5
"""Whole numbers are codes only if each stands in this many rows, on average."""
_FEWEST_IDENTIFIERS = 5
"""Fewer whole numbers than this may well all differ by chance."""

# A stray is a value that does not parse, in a column where others do. The shares are of its rows.
_SENTINEL_WORDS = 3
"""Up to this many distinct strays among many amounts are sentinels, such as "unknown"."""
_TYPO_ROWS = 2
_TYPO_SHARE = 0.1
"""Strays are typos if they are a minority, and in at most this many rows or this share."""
_MINORITY = 0.5
_MIXED_SHARE = 0.7
"""With a smaller share of strays, a column of categories may not have been meant as one."""

_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid|key)([\W_]|$))"  # user_id
    r"|[a-z]I[dD]$"  # userId
    r"|(?i:^(row|rownames|record|serial|no|nr|#|unnamed: \d+|column 1|_*index_level_\d+_*)$)"
    r"|^\.\.\.1$"  # As R's readr calls a nameless first column.
    r"|(?i:^(row|record|sample)?[\W_]?(idx|index)$)"
)
_COUNTER_NAME = re.compile(
    r"(?i:(^|[\W_])(no|nr)\W*$)|[a-z](No|Nr)$"
    r"|(?i:^(row|line|record|serial|obs|case|sample|customer|account|order|invoice|patient|subject|)"
    r"[\W_]?(num|number|counter|)$)"
)
"""Such a name marks an identifier only if its column counts the rows without a break."""
_SEASON = re.compile(r"\d\d(\d\d)[-/](\d\d)")
_MONTH_AND_TWO_DIGITS = re.compile(r"(0[1-9]|1[0-2])/\d\d")
_LEADING_ZERO = re.compile(r"0\d")
_WHOLE = re.compile(r"[-+]?(0|[1-9]\d*)([.,]0*)?|-?\d\.\d+e\+\d+")
_UNICODE, _WESTERN = ("ascii", "utf"), ("cp1252", "cp1254")
_KINDS_BY_DTYPE = {"b": "boolean", "M": "date"}


@dataclass
class Inference:
    """Infers the kind of each column of one table, and gathers warnings of its decisions."""

    table: Table
    categorical: Collection[str]
    """The columns that the caller says are categories."""
    loss_is_for_numbers: bool = False
    warnings: list[str] = field(default_factory=list)
    """The decisions so far that a user may want to overrule."""

    def inputs(self, names: list[str], *, are_chosen: bool) -> Columns:
        """The named columns, with all their categories, and nothing yet learnt of their numbers.

        Identifiers are left out, unless the caller chose them.
        """
        columns = []
        for name in names:
            cells = self.table[name]
            column = self._column(cells)
            may_leave_out = not are_chosen and name not in self.categorical
            if may_leave_out and _is_identifier(cells, column, self.table):
                self.warnings.append(
                    f"The column {quote(name)} looks like an identifier, so it is left out. "
                    "To use it, list it in inputs."
                )
                continue
            columns.append(replace(column, missing=self._missing))
            if column.was_empty:
                self.warnings.append(f"The column {quote(name)} is empty, so it has no effect.")
        if not columns:
            raise InputError(" ".join(["There is no column to learn from.", *self.warnings]))
        encoding = codecs.lookup(self.table.encoding or "utf-8").name
        # A Western encoding is stored only if the caller gave it, as detection may miss it again.
        is_western = encoding in _WESTERN and not self.table.options.encoding
        is_usual = is_western or encoding.startswith(_UNICODE)
        return Names(tuple(columns), encoding=None if is_usual else encoding)

    def targets(self, names: list[str], task: str | None) -> Targets:
        """The named columns as outputs: all numbers or all classes, by `task` or by their cells."""
        columns = [self.table[name].as_labels() for name in names]
        for cells in columns:
            if _is_empty(cells):
                raise InputError(f"The target {quote(cells.name)} has no values.")
        is_regression = self._are_amounts(columns) if task is None else task == "regression"
        if is_regression:
            notations = (self.table[name].number_notation() for name in names)
            each = zip(names, notations, strict=True)
            return Names(tuple(Target(name, (), self._missing, own) for name, own in each))
        targets = []
        for cells in columns:
            classes = self._classes(cells)
            targets.append(Target(cells.name, classes, self._missing, _notation_of(cells, classes)))
        return Names(tuple(targets))

    @property
    def _missing(self) -> tuple[str, ...]:
        return tuple(self.table.options.missing or ())

    def _are_amounts(self, targets: list[Cells]) -> bool:
        """Whether the targets call for a regression. Beside an amount, codes are numbers too."""
        by_kind: dict[str, list[Cells]] = {}
        for cells in targets:
            by_kind.setdefault(self.kind(cells), []).append(cells)
        if "date" in by_kind:
            raise InputError(f"The target {quote(by_kind['date'][0].name)} must not be a date.")
        may_follow_loss = self.loss_is_for_numbers and by_kind.keys() == {"number"}
        # Two values stay classes, as such a loss of their probability is that of a 0/1 target.
        if may_follow_loss and any(len(np.unique(cells.as_numbers)) > 2 for cells in targets):
            return True
        amounts = [cells for cells in by_kind.get("number", []) if not _are_codes(cells)]
        if amounts and "category" in by_kind:
            raise InputError(
                f"The target {quote(amounts[0].name)} holds numbers and "
                f"{quote(by_kind['category'][0].name)} labels. Fit one net for each kind."
            )
        return bool(amounts)

    def _column(self, cells: Cells) -> Column:
        kind = self.kind(cells)
        if kind == "boolean" and cells.array.dtype == object:
            as_levels = cells.as_levels()
            # Yes, no and none are three levels, if the column has another way to say missing.
            if not as_levels.are_truths() and (as_levels.has_missing or cells.context.is_typed):
                kind = "category"
        if kind == "category":
            cells = cells.as_levels() if cells.values or cells.context.is_typed else cells
            if cells.values:
                levels = tuple(sorted(self._labels(cells), key=_level_order))
                notation = _notation_of(cells, levels)
                return Column(
                    cells.name, kind, flag=cells.has_missing, levels=levels, notation=notation
                )
            kind = "number"  # A category needs a level, while an empty number is just a constant.
        notation = UNSETTLED
        if kind != "boolean":
            notation = DateCells(cells).notation() if kind == "date" else cells.number_notation()
        column = Column(cells.name, kind, fill=0.0, notation=notation)
        is_missing = np.isnan(encoder.read_column(column, cells))
        if is_missing.all():
            return Column(cells.name, kind, fill=0.0, range=(0.0, 0.0))
        return replace(column, flag=bool(is_missing.any()))

    def kind(self, cells: Cells) -> str:
        """Whether the cells are a "number", a "boolean", a "date" or a "category"."""
        if cells.name in self.categorical or cells.name in self.table.categorical:
            return "category"
        if cells.array.dtype != object:
            return _KINDS_BY_DTYPE.get(cells.array.dtype.kind, "number")
        if cells.are_truths():
            return "boolean"
        if not cells.values and cells.context.is_typed and len(cells.as_levels().values) > 1:
            return "category"
        if len(cells.values) > 1 and all(map(_is_season, cells.values)):
            return "category"
        # Dates come first, as 8:00 is no duration. A look at one cell saves parsing most columns.
        if cells.values and dates.is_date(cells.values[0]) and DateCells(cells).are_dates:
            return "date"
        if self._all_parsed(cells, cells.as_numbers, "a number"):
            return "number"
        if self._all_parsed(cells, DateCells(cells).as_days, "a date"):
            return "date"
        _refuse_units(cells)
        _refuse_short_months(cells)
        return "category"

    def _all_parsed(self, cells: Cells, parsed: Doubles, what: str) -> bool:
        """Whether all values parsed. If most did, the others are faults, not categories."""
        is_stray = np.isnan(parsed)
        if not is_stray.any():
            return True
        first_stray = int(is_stray.argmax())
        stray_rows = cells.counts[is_stray].sum()
        share = stray_rows / cells.counts.sum()
        are_sentinels = is_stray.sum() <= _SENTINEL_WORDS and (~is_stray).sum() > FEW
        are_typos = share < _MINORITY and (share <= _TYPO_SHARE or stray_rows <= _TYPO_ROWS)
        if are_sentinels or are_typos:
            raise cells.fault(
                first_stray,
                f"but most of the column is {what} of one kind. Correct it, or remove its row if "
                "that has units. Or list it in missing, or the column in categorical",
            )
        # A lone number is a label like the others, as 4 is among front, rear and 4-wheel drive.
        if share < _MIXED_SHARE and (~is_stray).sum() > 1:
            mixed = cells.fault(first_stray, f"not {what}, so the column is categories")
            self.warnings.append(str(mixed))
        return False

    def _classes(self, cells: Cells) -> tuple[Label, ...]:
        labels = self._labels(cells)
        if len(labels) < 2:
            raise InputError(
                f"The target {quote(cells.name)} is always {quote(labels[0])}, but a classifier "
                "needs two classes or more."
            )
        if len(labels) > MAX_CLASSES or _hardly_repeat(len(labels), cells):
            raise InputError(
                f"The target {quote(cells.name)} has {len(labels):,} different labels in "
                f"{cells.counts.sum():,} rows. Classes must repeat, and be {MAX_CLASSES} at most."
            )
        if {str(label).lower() for label in labels} == {"true", "false"}:
            return False, True
        return tuple(sorted(labels, key=lambda label: (isinstance(label, str), label)))

    def _commonest(self, cells: Cells) -> list[int]:
        """For each label, the place in `values` of its usual spelling. The commonest come first."""
        keys = label_keys(cells)
        rows_by_key = Counter[str]()
        usual: dict[str, int] = {}
        twins = ""
        for code in np.argsort(-cells.counts, kind="stable").tolist():
            key = keys[code]
            rows_by_key[key] += int(cells.counts[code])
            if key not in usual:
                usual[key] = code
            elif not twins and not numerals.is_number(key):
                twins = f"{quote(cells.values[usual[key]])} and {quote(cells.values[code])}"
        if twins:
            self.warnings.append(
                f"In {quote(cells.name)}, spellings such as {twins} are one label."
            )
        casings = Counter(key.lower() for key in usual)
        apart = [key for key in usual if casings[key.lower()] > 1]
        if apart:
            self.warnings.append(f"In {quote(cells.name)}, letter case tells {quote(apart)} apart.")
        return [usual[key] for key in sorted(usual, key=lambda key: (-rows_by_key[key], key))]

    def _labels(self, cells: Cells) -> list[Label]:
        """Each label in its usual spelling, and in the type that a net's file stores."""
        codes = self._commonest(cells)
        values = [cells.values[code] for code in codes]
        if all(isinstance(value, bool) for value in values):
            return values
        # A delimited file has only text for its numbers, and a sheet may have. Anywhere else,
        # text is meant as text.
        if not (cells.context.is_typed and any(isinstance(value, str) for value in values)):
            numbers = cells.as_numbers[codes]
            if _lose_nothing(numbers, values) and not cells.unit():
                return (numbers.astype(int) if (numbers % 1 == 0).all() else numbers).tolist()
        return [value if isinstance(value, str | int) else label_key(value) for value in values]


def _level_order(level: Label) -> tuple[bool, Label]:
    """A sort key that does not depend on which spelling of a level is the usual one."""
    return (True, label_key(level)) if isinstance(level, str) else (False, level)


def _notation_of(cells: Cells, labels: Collection[Label]) -> Notation:
    """Labels have a decimal mark only if they are numbers."""
    are_numbers = not any(isinstance(label, str) for label in labels)
    return Notation(decimal=cells.number_notation().decimal) if are_numbers else UNSETTLED


def _is_season(value: object) -> bool:
    """Whether this is two years in a row, as 2011-12 is. Beside 2012-13, that is no month."""
    match = _SEASON.fullmatch(value) if isinstance(value, str) else None
    return match is not None and (int(match[1]) + 1) % 100 == int(match[2])


def _is_empty(cells: Cells) -> bool:
    if cells.array.dtype == object:
        return not cells.values
    # Only NaN and NaT differ from themselves. This saves finding the distinct values.
    return bool((cells.array != cells.array).all())


def _refuse_units(cells: Cells) -> None:
    """Amounts such as 5 kg would otherwise pass for categories, and lose their order."""
    units = [numerals.unit_of(value) for value in cells.values]
    has_unit = np.array([unit is not None for unit in units], bool)
    is_amount = has_unit | ~np.isnan(cells.as_numbers)
    are_amounts = cells.counts[is_amount].sum() > _NEARLY_ALL * cells.counts.sum()
    # Units repeat, unlike the letters of identifiers such as 1000AAQZX.
    units_repeat = 2 * len(set(units)) <= has_unit.sum() and len(set(units)) <= FEW
    if has_unit.sum() > FEW and are_amounts and units_repeat:
        raise cells.fault(
            int(has_unit.argmax()),
            "a number with a unit, like the rest of its column. Move the unit to the header, "
            "or list the column in categorical. If the unit looks garbled, give encoding",
        )


def _refuse_short_months(cells: Cells) -> None:
    """As categories, the months of 01/24 would lose their order, and a later one be unseen."""
    are_months = all(_MONTH_AND_TWO_DIGITS.fullmatch(str(value)) for value in cells.values)
    if are_months and len({value[:2] for value in cells.values}) >= FEW // 2:
        raise cells.fault(
            0,
            "which may be a month with its year or with its day. Write it with a year of four "
            "digits, or list the column in categorical",
        )


def label_keys(cells: Cells) -> list[str]:
    """For each value, a key that all spellings of its label share. 1.0 is 1, but 01 is not."""
    keys = [label_key(value) for value in cells.values]
    if len(cells.marks()) > 1:
        return keys
    for code, number in enumerate(cells.as_numbers.tolist()):
        if number.is_integer() and abs(number) < EXACT_INTEGERS and _WHOLE.fullmatch(keys[code]):
            keys[code] = str(int(number))
    return keys


def _lose_nothing(numbers: Doubles, values: list[object]) -> bool:
    """Whether the numbers can stand for the values. They cannot for 007, or for 1.1 and 1.10."""
    are_exact = bool((np.abs(numbers) < EXACT_INTEGERS).all())  # False if any is NaN.
    are_distinct = len(set(numbers)) == len(values)
    has_leading_zero = any(_LEADING_ZERO.match(str(value)) for value in values)
    return are_exact and are_distinct and not has_leading_zero


def _are_codes(cells: Cells) -> bool:
    """Whether these are two whole numbers, or a few that each come again and again."""
    values = cells.numbers()
    known = values[~np.isnan(values)]
    distinct = np.unique(known)
    are_long = np.abs(distinct).max(initial=0) >= EXACT_INTEGERS
    count = len(cells.values) if are_long else len(distinct)
    if count < 2 or (distinct % 1).any():
        return False
    return count == 2 or count <= min(FEW, len(known) / _ROWS_PER_CODE)


def _hardly_repeat(distinct: int, cells: Cells) -> bool:
    """Whether nearly every row has a label of its own."""
    return distinct > max(FEW, _NEARLY_ALL * cells.counts.sum())


def _is_identifier(cells: Cells, column: Column, table: Table) -> bool:
    """Whether the column only tells rows apart. Numbers need a name that says so.

    Without one they may be a parameter that was swept.
    """
    if column.kind == "category":
        return _hardly_repeat(len(cells.values), cells)
    is_nameless = "no header" in table.layout and cells.name == "column 1"
    has_name = _IDENTIFIER_NAME.search(cells.name) and not is_nameless
    if column.kind != "number" or not (has_name or is_nameless or _COUNTER_NAME.search(cells.name)):
        return False
    values = cells.numbers()
    known = np.sort(values[~np.isnan(values)])
    if len(known) < _FEWEST_IDENTIFIERS or (known % 1).any():
        return False
    if has_name:
        return len(np.unique(known)) > _NEARLY_ALL * len(known)
    counts_up = len(known) > FEW and bool((np.diff(known) == 1).all())
    return counts_up and not (is_nameless and known[0] not in (0, 1))
