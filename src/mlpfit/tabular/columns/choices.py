"""What a caller may say about a table's columns, and about the rows to validate on."""

from dataclasses import dataclass

from mlpfit.base.errors import InputError
from mlpfit.base.types import ColumnNames, TableLike
from mlpfit.tabular.columns.positive import Positive
from mlpfit.training.feed.splits import Folds


@dataclass(frozen=True, kw_only=True, eq=False)
class ColumnChoices:
    """The options of `fit_table` that say what each column is for."""

    target: ColumnNames | None = None
    task: str | None = None
    positive: Positive | None = None
    inputs: ColumnNames | None = None
    ignore: ColumnNames = ()
    categorical: ColumnNames = ()
    weight: str | None = None
    group: str | None = None
    time: str | None = None
    loss_is_for_numbers: bool = False
    """Whether the caller has chosen a loss that only a regression would have."""

    def __post_init__(self) -> None:
        if self.group is not None and self.time is not None:
            raise InputError(
                "Give group or time, not both: one scores a net on groups that it has not seen, "
                "and the other on later rows."
            )


@dataclass(frozen=True, kw_only=True, eq=False)
class ValidationChoices:
    """The options `validation_split`, `folds` and `validation`. One at most may be given."""

    share: float | None = None
    folds: Folds | None = None
    table: TableLike = None

    def __post_init__(self) -> None:
        options = {"validation_split": self.share, "folds": self.folds, "validation": self.table}
        given = [name for name, value in options.items() if value is not None]
        if len(given) > 1:
            raise InputError(f"Give {given[0]} or {given[1]}, not both: each picks rows to score.")
