"""What `fit_table` returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict

from mlpfit.base import text
from mlpfit.base.checks import choice
from mlpfit.base.errors import printable
from mlpfit.base.exporting import exported_from
from mlpfit.base.types import Doubles, Indices
from mlpfit.display import plots
from mlpfit.encoding.columns import Target, Targets
from mlpfit.net.head import split_columns
from mlpfit.net.net import Net
from mlpfit.recipe.scores import as_grid
from mlpfit.training.history import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@exported_from("mlpfit")
@dataclass(frozen=True, eq=False, repr=False)
class TableResult:
    """A net that has been fitted to a table, with its scores and what was decided on the way."""

    net: Net
    """It holds the encoding, so it predicts from tables."""
    history: History
    """By default its losses are those of standardized targets."""
    scores: dict[str, float]
    """On the validation rows, or without any on the training rows."""
    task: str
    """`"regression"` or `"classification"`."""
    notes: list[str]
    """What was decided about the table, in words."""
    validation_rows: Indices
    """The numbers of the rows that were held out."""
    _targets: Targets = field(kw_only=True)
    _predicted: Doubles = field(kw_only=True)
    _actual: Doubles = field(kw_only=True)

    def plot(self, target: str | None = None, *, ax: "Axes | None" = None) -> "Axes":
        """Draw predicted against actual values, or a confusion matrix, for the scored rows."""
        names, counts = self._targets.names, self._targets.class_counts
        i = 0 if target is None else names.index(choice(target, "target", names))
        if not counts:
            return plots.parity(self._actual[:, i], self._predicted[:, i], names[i], ax)
        actual = split_columns(self._actual, counts)[i].argmax(1)
        predicted = split_columns(self._predicted, counts)[i].argmax(1)
        return plots.confusion(actual, predicted, self._targets.classes[i], names[i], ax)

    def __getstate__(self) -> dict[str, Any]:
        targets = [asdict(target) for target in self._targets.targets]
        return {**vars(self), "_targets": {"targets": targets}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        targets = tuple(Target(**fields) for fields in state["_targets"]["targets"])
        vars(self).update(state, _targets=Targets(targets))

    def __repr__(self) -> str:
        return "\n".join([*map(printable, self._lines()), text.as_text(as_grid(self.scores))])

    def _repr_html_(self) -> str:
        return text.as_html(as_grid(self.scores), self._lines())

    def _lines(self) -> list[str]:
        history = self.history
        which = "validation" if len(self.validation_rows) else "training"
        kept = f"epoch {history.best_epoch or history.epochs} of {history.epochs}"
        return [*self.notes, f"{self.net} from {kept}, on {self.scores['rows']:,} {which} rows."]
