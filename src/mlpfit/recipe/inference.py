"""Working out from a table's cells what its columns are."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Doubles, Label
from mlpfit.encoding.columns import Column, Columns, Target, Targets
from mlpfit.tables import numerals
from mlpfit.tables.cells import Cells, label_key
from mlpfit.tables.table import Table

MAX_LEVELS = 256
MAX_CLASSES = 1000
FEW = 12
"""Up to this many distinct values may be codes, not amounts."""
_PERIODS = (365.2425, 7.0, 1.0)
_KEY_NAME = re.compile(
    r"(?i:(^|[\W_])(id|idx|uuid|guid|key|index)([\W_]|$))|[a-z]I[dD]$"
    r"|(?i:^(row|record|serial|no|nr|#|unnamed: \d+|column 1|_*index_level_\d+_*)$)"
)
_AXIS_NAME = re.compile(r"(?i)year|month|week|day|date|hour|time|step|epoch|age|^[a-z]\d?$")
_STRAY_ADVICE = "Correct it, or list it in missing, or list the column in categorical"


@dataclass
class Inference:
    """`warnings` collects the decisions that a user may want to overrule."""

    table: Table
    categorical: Collection[str]
    warnings: list[str] = field(default_factory=list)

    def inputs(self, names: list[str], *, are_chosen: bool) -> Columns:
        """Columns that the caller has chosen are never taken for identifiers."""
        columns = []
        for name in names:
            cells = self.table[name]
            column = self._column(cells)
            may_leave = not are_chosen and name not in self.categorical
            if may_leave and _is_identifier(cells, column, is_alone=len(names) == 1):
                self.warnings.append(
                    f"The column {quote(name)} looks like an identifier, so it is left out. "
                    "To use it, list it in inputs."
                )
                continue
            columns.append(replace(column, missing=self._missing))
            if len(column.levels) == MAX_LEVELS < len(cells.values):
                self.warnings.append(
                    f"Only the {MAX_LEVELS} commonest values of {quote(name)} are told apart."
                )
        if not columns:
            raise InputError(" ".join(["There is no column to learn from.", *self.warnings]))
        return Columns(tuple(columns))

    def targets(self, names: list[str], task: str | None) -> Targets:
        cells = [self.table[name].as_labels() for name in names]
        for column in cells:
            if (column.codes < 0).all() if column.array.dtype == object else _is_empty(column):
                raise InputError(f"The target {quote(column.name)} has no values.")
        kinds = [self._kind(column) if task is None else "" for column in cells]
        if "date" in kinds:
            raise InputError(f"The target {quote(names[kinds.index('date')])} must not be a date.")
        amounts = [
            column.name
            for column, kind in zip(cells, kinds, strict=True)
            if kind == "number" and not _are_codes(column.numbers())
        ]
        if amounts and "category" in kinds:
            raise InputError(
                f"The target {quote(amounts[0])} holds numbers and "
                f"{quote(names[kinds.index('category')])} labels. Fit one net for each kind."
            )
        if task == "regression" or amounts:
            return Targets(tuple(Target(name, missing=self._missing) for name in names))
        return Targets(tuple(Target(c.name, self._classes(c), self._missing) for c in cells))

    @property
    def _missing(self) -> tuple[str, ...]:
        return tuple(self.table.options.missing)

    def _column(self, cells: Cells) -> Column:
        kind = self._kind(cells)
        if kind == "category" and cells.values:
            levels = self._commonest(cells)[:MAX_LEVELS]
            is_gapped = bool((cells.codes < 0).any())
            return Column(cells.name, kind, flag=is_gapped, levels=_in_order(cells, levels))
        kind = "number" if kind == "category" else kind
        values = Column(cells.name, kind, fill=0).read(cells)
        known = values[~np.isnan(values)]
        fill = float(np.median(known)) if len(known) else 0.0
        periods = _periods(known) if kind == "date" else ()
        return Column(cells.name, kind, fill, 0 < len(known) < len(values), periods=periods)

    def _kind(self, cells: Cells) -> str:
        if cells.name in self.categorical or cells.name in self.table.categorical:
            return "category"
        if cells.array.dtype != object:
            return {"b": "boolean", "M": "date"}.get(cells.array.dtype.kind, "number")
        if cells.are_truths():
            return "boolean"
        if self._holds(cells, cells.as_numbers, "a number"):
            return "number"
        if self._holds(cells, cells.as_days, "a date"):
            return "date"
        measures = np.array([isinstance(v, str) and numerals.has_unit(v) for v in cells.values])
        amounts = cells.counts[measures | ~np.isnan(cells.as_numbers)].sum()
        if measures.sum() > FEW and amounts > 0.9 * cells.counts.sum():
            raise cells.fault(
                int(measures.argmax()),
                "a number with a unit, like the rest of its column. Move the unit to the header, "
                "or list the column in categorical",
            )
        return "category"

    def _holds(self, cells: Cells, parsed: Doubles, what: str) -> bool:
        """Whether all cells parsed. If most did, the others are faults, not categories."""
        strays = np.isnan(parsed)
        share = cells.counts[strays].sum() / max(1, cells.counts.sum())
        if not strays.any():
            return True
        is_marker = strays.sum() <= 3 and (~strays).sum() > FEW
        if is_marker or (share < 0.5 and (share <= 0.1 or cells.counts[strays].sum() <= 2)):
            problem = f"but most of the column is {what} of one kind. {_STRAY_ADVICE}"
            raise cells.fault(int(strays.argmax()), problem)
        if share < 0.7:
            mixed = cells.fault(int(strays.argmax()), f"not {what}, so the column is categories")
            self.warnings.append(str(mixed))
        return False

    def _classes(self, cells: Cells) -> tuple[Label, ...]:
        labels = _in_order(cells, self._commonest(cells))
        if len(labels) < 2:
            raise InputError(
                f"The target {quote(cells.name)} is always {quote(labels[0])}, but a classifier "
                "needs two classes or more."
            )
        if len(labels) > MAX_CLASSES or len(labels) > max(FEW, 0.9 * cells.counts.sum()):
            raise InputError(
                f"The target {quote(cells.name)} has {len(labels):,} different labels in "
                f"{cells.counts.sum():,} rows. Classes must repeat, and be {MAX_CLASSES} at most."
            )
        if {str(label).lower() for label in labels} == {"true", "false"}:
            return False, True
        return labels

    def _commonest(self, cells: Cells) -> list[int]:
        """For each label, the place in `values` of its usual spelling. The commonest come first."""
        totals, usual, twins = Counter[str](), dict[str, int](), None
        for code in np.argsort(-cells.counts, kind="stable").tolist():
            key = label_key(cells.values[code])
            totals[key] += int(cells.counts[code])
            if usual.setdefault(key, code) != code and not twins:
                twins = " and ".join(quote(cells.values[c]) for c in (usual[key], code))
        if twins:
            self.warnings.append(
                f"In {quote(cells.name)}, spellings such as {twins} are one label."
            )
        cases = Counter(key.lower() for key in usual)
        if apart := [key for key in usual if cases[key.lower()] > 1]:
            self.warnings.append(f"In {quote(cells.name)}, letter case tells {quote(apart)} apart.")
        return [usual[key] for key in sorted(totals, key=lambda key: (-totals[key], key))]


def _is_empty(cells: Cells) -> bool:
    return bool((cells.array != cells.array).all())


def _in_order(cells: Cells, codes: list[int]) -> tuple[Label, ...]:
    """The labels as a file stores them. Text becomes numbers, unless like 007, or 1.1 and 1.10."""
    values = [cells.values[code] for code in codes]
    if all(isinstance(value, bool) for value in values):
        return tuple(sorted(values))
    is_numeric = not any(isinstance(value, str) for value in values) or cells.table.layout
    numbers = cells.as_numbers[codes] if is_numeric else np.array([np.nan])
    is_code = len(set(numbers)) < len(values) or any(re.match(r"0\d", str(v)) for v in values)
    if (np.abs(numbers) < 2**53).all() and not is_code:
        return tuple(int(n) if (numbers % 1 == 0).all() else n for n in np.unique(numbers).tolist())
    texts = (value if isinstance(value, str | int) else label_key(value) for value in values)
    return tuple(sorted(texts, key=label_key))


def _are_codes(values: Doubles) -> bool:
    known = values[~np.isnan(values)]
    distinct = np.unique(known)
    is_whole = bool((distinct % 1 == 0).all())
    return is_whole and 2 <= len(distinct) <= max(2, min(FEW, len(known) / 5))


def _periods(days: Doubles) -> tuple[float, ...]:
    """The cycles that the dates go through, at more than one point."""
    return tuple(p for p in _PERIODS if len(days) and np.ptp(days) >= p and np.ptp(days % p) > 1e-4)


def _is_identifier(cells: Cells, column: Column, *, is_alone: bool) -> bool:
    if column.kind == "category":
        return len(cells.values) > max(FEW, 0.9 * cells.counts.sum())
    if column.kind != "number":
        return False
    values = cells.numbers()
    values = values[~np.isnan(values)]
    if len(values) < 5 or (values % 1).any():
        return False
    if _KEY_NAME.search(cells.name):
        return len(np.unique(values)) > 0.9 * len(values)
    counts_up = len(values) > FEW and bool((np.diff(np.sort(values)) == 1).all())
    return counts_up and not is_alone and not _AXIS_NAME.search(cells.name)
