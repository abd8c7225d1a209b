"""`Notation`: what training settled about how a column is written."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta


class Notation(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """It is stored in MlpJson, so that no later cell is guessed at. None means not settled."""

    decimal: Literal[".", ","] | None = None
    unit: str | None = None
    """A currency, "%", a kind of duration, or "" for bare numbers."""
    order: Literal["dmy", "mdy", "ymd"] | None = None
    """Of the day, the month and the year in 01/02/03."""
    century: Annotated[int, Meta(ge=1, le=9900)] | None = None
    """The first of the hundred years that two digits stand for."""
    zone: str | None = None
    """That of the times: a name, an offset, "several", or "" if they had none."""


UNSETTLED = Notation()
