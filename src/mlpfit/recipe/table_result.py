"""What `fit_table` returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mlpfit.base import text as views
from mlpfit.base.checks import choice
from mlpfit.base.errors import printable
from mlpfit.base.types import Doubles, Indices
from mlpfit.display import plots
from mlpfit.encoding.encoding import Targets
from mlpfit.net.head import by_target
from mlpfit.net.net import Net
from mlpfit.recipe.scores import as_rows
from mlpfit.training.history import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class TableResult:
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
        names, heads = self._targets.names, self._targets.heads
        i = 0 if target is None else names.index(choice(target, "target", names))
        if not heads:
            return plots.parity(self._actual[:, i], self._predicted[:, i], names[i], ax)
        actual, predicted = (
            by_target(v, heads)[i].argmax(1) for v in (self._actual, self._predicted)
        )
        return plots.confusion(actual, predicted, self._targets.targets[i].classes, names[i], ax)

    def __repr__(self) -> str:
        return "\n".join([*map(printable, self._lines()), views.as_text(as_rows(self.scores))])

    def _repr_html_(self) -> str:
        return views.as_html(as_rows(self.scores), self._lines())

    def _lines(self) -> list[Any]:
        history, which = self.history, "validation" if len(self.validation_rows) else "training"
        kept = f"epoch {history.best_epoch or history.epochs} of {history.epochs}"
        return [*self.notes, f"{self.net} from {kept}, on {self.scores['rows']:,} {which} rows."]
