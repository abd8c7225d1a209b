"""Options that several commands share."""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter

from mlpfit.tabular.reading.options import ReadOptions

Names = list[str] | None


@Parameter(name="*", group="Reading the table (worked out unless given)")
@dataclass(frozen=True, kw_only=True)
class Reading(ReadOptions):
    """`ReadOptions` as flags. Two fields are declared again, to say how they are typed."""

    dayfirst: Annotated[bool | None, Parameter(negative="--monthfirst")] = None
    missing: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True)] = None
    """Another spelling of an empty cell. Repeat it for more. '' says that -999 is real."""


AUTOMATIC = Reading()
