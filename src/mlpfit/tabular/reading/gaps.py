"""`Gaps`: which cells count as empty."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mlpfit.tabular.reading import numerals

GAPS = frozenset(
    {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "-nan", "nat", "null", "\\n", "?", "."}
    | {"-", "--", "\N{EN DASH}", "\N{EM DASH}", "none", "nil", "missing"}
)
"""The usual spellings of an empty cell."""


@dataclass(frozen=True)
class Gaps:
    """The spellings of an empty cell, in lower case. None, NaN and the like are always empty."""

    usual: frozenset[str] = GAPS
    given: frozenset[str] = frozenset()
    """The caller's. A number or a date stands for all of its spellings: -999 also for -999.0."""

    def adding(self, spellings: Iterable[str] | None) -> "Gaps":
        more = {spelling.strip().lower() for spelling in spellings or ()} - self.given
        return Gaps(self.usual, self.given | more) if more else self  # Which keeps its `numbers`.

    @cached_property
    def numbers(self) -> frozenset[float]:
        """The values of the spellings that are numbers."""
        parsed = (numerals.parse(text, ".") or numerals.parse(text, ",") for text in self.given)
        return frozenset(numeral.value for numeral in parsed if numeral)

    def clean(self, cell: object) -> object:
        """The cell as a plain Python value with no space around it, or None if it is a gap."""
        if isinstance(cell, str):
            value: object = cell.strip()
            spelling = cell.strip().lower()
            is_gap = spelling in self.usual or spelling in self.given
        else:
            value = _as_python(cell)
            # NaN and NaT differ from themselves, and pandas's NA answers with NA.
            is_gap = (value == value) is not True
        if is_gap or (self.numbers and self._is_listed_number(value)):
            return None
        return value

    def _is_listed_number(self, value: object) -> bool:
        """The decimal mark is not known yet, so each reading of the value has to be listed."""
        parsed = (numerals.from_cell(value, mark) for mark in numerals.MARKS)
        readings = {numeral.value for numeral in parsed if numeral}
        return bool(readings) and readings <= self.numbers


def _as_python(cell: object) -> object:
    if isinstance(cell, np.datetime64 | np.timedelta64):
        # In any finer unit than microseconds, `item` would give an integer.
        return cell.astype(f"{cell.dtype.char}8[us]").item()
    return cell.item() if isinstance(cell, np.generic) else cell
