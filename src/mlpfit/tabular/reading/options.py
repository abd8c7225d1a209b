"""`ReadOptions`: what a caller may say about how a table is written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import date
from numbers import Real
from typing import Any, NamedTuple

from mlpfit.base.checks import flag, names, optional, text, whole
from mlpfit.base.errors import InputError, quote

Spellings = str | Sequence[str]
"""A way to write an empty cell, or several."""

NO_SENTINELS = ""
"""In `missing`, this says that all values that are not listed are real. So does an empty list."""
_NAMED_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " ", "\\s+": " "}
"""White space is hard to type in a shell."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Options for reading a table. Those that are None are worked out from the table itself."""

    sep: str | None = None
    """The separator, such as ";", "tab" or "space"."""
    decimal: str | None = None
    """The decimal mark, "." or ","."""
    header: int | None = None
    """The line that holds the names, counted from 1, or 0 if none does."""
    encoding: str | None = None
    """The text encoding, such as cp1251."""
    sheet: str | None = None
    """The sheet of a workbook."""
    dayfirst: bool | None = None
    """Whether 01/02/2024 is in February."""
    missing: Sequence[str] | None = None
    """More spellings of an empty cell. Empty text says that a value such as -999 is real."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "ReadOptions":
        """Those of a call's arguments that are options for reading. It must have them all."""
        return cls(**{option.name: given[option.name] for option in fields(cls)})

    def __post_init__(self) -> None:
        for name in ("sep", "decimal", "encoding", "sheet"):
            optional(text)(getattr(self, name), name)
        optional(flag)(self.dayfirst, "dayfirst")
        if self.header is not None:
            whole(self.header, "header, the number of its line,", least=0)
        if self.sep in _NAMED_SEPARATORS:
            object.__setattr__(self, "sep", _NAMED_SEPARATORS[self.sep])
        if self.sep is not None and (len(self.sep) != 1 or self.sep in '\r\n"'):
            raise InputError(f"sep is {quote(self.sep)}, but must be one character, such as ';'.")
        if self.decimal not in (None, ".", ","):
            raise InputError(f"decimal is {quote(self.decimal)}, but must be '.' or ','.")
        if self.missing is not None:
            object.__setattr__(self, "missing", _spellings(self.missing) or (NO_SENTINELS,))


class Expected(NamedTuple):
    """What a net or a caller knows of a file before it is read."""

    names: Sequence[str] = ()
    """Names of columns, which show the sheet and the header."""
    encoding: str | None = None
    """The encoding of the file that the net was fitted to. It is tried if a file is not Unicode."""
    has_blank_rows: bool = False
    """Whether empty cells at the end are rows of missing values, not a spreadsheet's padding."""


def _spellings(given: object) -> tuple[str, ...]:
    cells = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(cell, str | Real | date) for cell in cells):
        return names(given, "missing")
    return tuple(map(str, cells))
