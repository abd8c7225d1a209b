"""Options that several commands share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter

from mlpfit.base.errors import InputError, quote
from mlpfit.tabular.reading.options import ReadOptions

Names = list[str] | None
Sizes = Annotated[list[str] | None, Parameter(consume_multiple=True)]


@Parameter(name="*", group="Reading the table (worked out unless given)")
@dataclass(frozen=True, kw_only=True)
class Reading(ReadOptions):
    """`ReadOptions` as flags. Two fields are declared again, to say how they are typed."""

    dayfirst: Annotated[bool | None, Parameter(negative="--monthfirst")] = None
    missing: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True)] = None
    """Another spelling of an empty cell. Repeat it for more. '' says that -999 is real."""


AUTOMATIC = Reading()


def parse_sizes(given: Sequence[str], option: str) -> list[int]:
    """From `4 64 2`, `4,64,2` or `4-64-2`."""
    text = " ".join(given)
    if not re.fullmatch(r"(\d{1,12}([-, ]+\d{1,12})*)?", text):
        raise InputError(f"{option} is {quote(text)}, but must be whole numbers such as 64,64.")
    return [int(size) for size in re.findall(r"\d+", text)]
