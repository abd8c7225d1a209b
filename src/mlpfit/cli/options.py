"""Options that several commands share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

from cyclopts import Parameter

from mlpfit.base.errors import InputError, quote

Sizes = Annotated[list[str] | None, Parameter(consume_multiple=True)]


@Parameter(name="*", group="Reading the table (worked out unless given)")
@dataclass(frozen=True, kw_only=True)
class Reading:
    sep: str | None = None
    """The separator, such as ";" or "tab"."""
    decimal: str | None = None
    """The decimal mark, "." or ","."""
    header: int | None = None
    """The line that holds the names, counted from 1, or 0 if none does."""
    encoding: str | None = None
    """The text encoding, such as cp1251."""
    sheet: str | None = None
    """The sheet of a workbook."""
    dayfirst: Annotated[bool | None, Parameter(negative="--monthfirst")] = None
    """Whether 01/02/2024 is in February."""
    missing: Annotated[list[str], Parameter(allow_leading_hyphen=True)] = field(
        default_factory=list
    )
    """Another spelling of an empty cell. Repeat it for more."""


AUTOMATIC = Reading()


def parse_sizes(given: Sequence[str], option: str) -> list[int]:
    """From `4 64 2`, `4,64,2` or `4-64-2`."""
    text = " ".join(given)
    if not re.fullmatch(r"(\d{1,12}([-, ]+\d{1,12})*)?", text):
        raise InputError(f"{option} is {quote(text)}, but must be whole numbers such as 64,64.")
    return [int(size) for size in re.findall(r"\d+", text)]
