"""What `fit_table` returns: a net with its scores, its plots and the importance of its columns."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np

from mlpfit.base import text
from mlpfit.base.checks import choice
from mlpfit.base.errors import InputError, printable
from mlpfit.base.imports import exported_from
from mlpfit.base.types import Doubles, Floats, Indices
from mlpfit.net.affine import scaled_inputs
from mlpfit.net.head import split_columns
from mlpfit.net.names import Names, Target, Targets, firm
from mlpfit.net.net import Net
from mlpfit.tabular import plots
from mlpfit.tabular.columns.data import TableData
from mlpfit.tabular.scores import as_grid, log_loss, of_outputs, rankings, rmse
from mlpfit.training.history import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_ROWS, _MOST_CELLS, _FEWEST_ROWS = 4000, 2**21, 200
_SHUFFLED_ROWS, _MOST_SHUFFLES = 4000, 10
"""Few rows are shuffled several times, so that about this many rows are shuffled in all."""


class Sample(NamedTuple):
    """A net and some encoded rows that it was scored on, for `importance` to shuffle."""

    net: Net
    x: Doubles
    y: Doubles
    weights: Doubles

    @classmethod
    def of(cls, net: Net, scored: TableData, *, one_of: int = 1) -> "Sample":
        """If it is `one_of` several, as with folds, it takes only its share of the rows."""
        width = scored.x.shape[1] + scored.y.shape[1]
        most = np.clip(_MOST_CELLS // width, _FEWEST_ROWS, _MOST_ROWS) // one_of + 1
        rows = np.sort(np.random.default_rng(0).permutation(len(scored))[:most])
        return cls(net, scored.x[rows], scored.y[rows], scored.row_weights()[rows])


@exported_from("mlpfit")
@dataclass(frozen=True, eq=False, repr=False)
class TableResult:
    """A net that has been fitted to a table, with its scores and what was decided on the way."""

    net: Net
    """The fitted net. It holds the encoding, so it predicts from tables."""
    history: History
    """The figures of the run. By default its losses are those of standardized targets."""
    scores: dict[str, float]
    """Scores on held-out rows, or on the training rows if none can test the net. Each has a twin
    for a linear model, such as `linear_rmse`, and one for the mean, such as `baseline_rmse`."""
    task: str
    """`"regression"` or `"classification"`."""
    notes: list[str]
    """What was decided about the table, in words."""
    validation_rows: Indices
    """The numbers of the table's rows that were scored, each by a fit that had not seen it. Unless
    `validation_split` set them aside, `net` itself has seen them."""
    _targets: Targets = field(kw_only=True)
    _predicted: Doubles = field(kw_only=True)
    _actual: Doubles = field(kw_only=True)
    _weights: Doubles = field(kw_only=True)
    _folds: Indices = field(kw_only=True)
    _samples: tuple[Sample, ...] = field(kw_only=True)
    """A result that release 0.1.0 pickled has no samples."""
    _is_held_out: bool = field(kw_only=True)

    def importance(self) -> dict[str, float]:
        """For each column, how much the error grows when it is shuffled. The largest comes first.

        The error is the RMSE or the log loss, on up to 4,000 of the scored rows. For several
        numeric targets it is the mean RMSE in deviations of each.
        """
        if not self._samples:
            raise InputError("This result is from 0.1.0, which kept no rows to shuffle. Fit again.")
        return _importance(self._samples, self._targets)

    def plot(
        self, target: str | None = None, *, kind: str | None = None, ax: "Axes | None" = None
    ) -> "Axes":
        """Draw how the net does on the scored rows. It needs the extra `plot`.

        Args:
            target: The target to show, if there are several. By default it is the first.
            kind: For numbers, `"parity"`: predicted against actual values. For classes,
                `"confusion"`, `"roc"`, `"precision_recall"` or `"calibration"`. The default is the
                first of each. `"importance"` suits both. With over 20 classes, `"confusion"` lists
                the pairs that are confused most.
            ax: The matplotlib axes to draw on. By default a new figure is made.
        """
        names, counts = self._targets.names, self._targets.class_counts
        kinds = ["confusion", "roc", "precision_recall", "calibration"] if counts else ["parity"]
        kind = kinds[0] if kind is None else choice(kind, "kind", [*kinds, "importance"])
        i = 0 if target is None else names.index(choice(target, "target", names))
        if kind == "importance":
            error = "log loss" if counts else "RMSE"
            return plots.bars(self.importance(), f"rise in {error} when shuffled", ax)
        if not counts:
            return plots.parity(self._actual[:, i], self._predicted[:, i], names[i], ax)
        actual, chances = (split_columns(own, counts)[i] for own in (self._actual, self._predicted))
        classes = self._targets.classes[i]
        if kind == "confusion":
            return plots.confusion(actual.argmax(1), chances.argmax(1), classes, names[i], ax)
        positive = self._targets.positives[i]
        ranked = rankings(chances, actual, self._weights, self._folds, positive)
        if not ranked:
            raise InputError(f"The scored rows are all of one class, so they have no {kind} curve.")
        labels = {c: f"{names[i]} = {classes[c]}" for c in ranked}
        if kind == "roc":
            each = {labels[c]: plots.roc(ranked[c]) for c in ranked}
            return plots.shares(each, ("false positive rate", "true positive rate"), ax)
        if kind == "precision_recall":
            each = {labels[c]: plots.precision_recall(ranked[c]) for c in ranked}
            return plots.shares(each, ("recall", "precision"), ax, has_diagonal=False)
        each = {
            labels[c]: plots.calibration(chances[:, c], actual[:, c] == 1, self._weights)
            for c in ranked
        }
        return plots.shares(each, ("predicted share", "actual share"), ax, marker="o")

    def __getstate__(self) -> dict[str, Any]:
        samples = list(map(tuple, self._samples))
        targets = {"targets": msgspec.to_builtins(self._targets.columns)}
        return {**vars(self), "_targets": targets, "_samples": samples}

    def __setstate__(self, state: dict[str, Any]) -> None:
        as_in_0_1 = {
            "_weights": np.ones(len(state["_actual"])),
            "_folds": np.zeros(len(state["_actual"]), np.intp),
            "_is_held_out": len(state["validation_rows"]) > 0,
        }
        targets = Names(msgspec.convert(state["_targets"]["targets"], tuple[Target, ...]))
        samples = tuple(Sample(*fields) for fields in state.get("_samples", ()))
        state = dict(state)
        # Before a history knew its kept epoch, the result said whether that was the best.
        if (past := state["history"]).kept_epoch is None and past.epochs:
            is_best = state.get("_is_from_best_epoch", True) and past.best_epoch
            kept = past.best_epoch if is_best else past.epochs
            state["history"] = History(past, past.stop_reason, past.best_epoch, kept)
        state.pop("_is_from_best_epoch", None)
        vars(self).update(as_in_0_1 | state, _targets=targets, _samples=samples)

    def __repr__(self) -> str:
        return "\n".join([*map(printable, self._lines()), text.as_text(as_grid(self.scores))])

    def _repr_html_(self) -> str:
        return text.as_html(as_grid(self.scores), self._lines())

    def _lines(self) -> list[str]:
        history = self.history
        which = "validation" if self._is_held_out else "training"
        kept = f"epoch {history.kept_epoch or 0} of {history.epochs}"
        scored = f"scored on {self.scores['rows']:,} {which} rows"
        return [*self.notes, f"{self.net} from {kept}, {scored}."]


def _importance(samples: Sequence[Sample], targets: Targets) -> dict[str, float]:
    """By column, how much the RMSE or the log loss grows, as a mean over the targets."""
    y = np.concatenate([sample.y for sample in samples])
    weights = np.concatenate([sample.weights for sample in samples])
    shuffles = int(np.clip(_SHUFFLED_ROWS // len(y), 1, _MOST_SHUFFLES))
    # Among several targets, the one with the largest units must not decide alone.
    units = np.where(y.std(0), y.std(0), 1) if targets.width > 1 else 1

    def error(outputs: Iterable[Floats]) -> float:
        each = zip(samples, outputs, strict=True)
        predicted = np.concatenate([of_outputs(own.net, out, targets) for own, out in each])
        if targets.classes:
            return log_loss(predicted, y, weights) / len(targets.classes)
        return float(np.mean(rmse(predicted, y, weights) / units))

    shufflers = [_shuffler(sample, shuffles) for sample in samples]
    unshuffled, found = error(sample.net.predict(sample.x) for sample in samples), {}
    for name in _places(samples[0].net):
        errors = [error(shuffled(name, i) for shuffled in shufflers) for i in range(shuffles)]
        found[name] = float(np.mean(errors)) - unshuffled
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def _shuffler(sample: Sample, shuffles: int) -> Callable[[str, int], Floats]:
    """A function that gives the net's outputs when a column is put in the random order `i`."""
    x = scaled_inputs(sample.x, sample.net._encoding.scaling, "x", None)
    run, places = sample.net._forward.varying(sample.net.weights, x), _places(sample.net)
    orders = [np.random.default_rng(seed).permutation(len(x)) for seed in range(shuffles)]
    return lambda name, i: run(places[name], x[orders[i], places[name]])


def _places(net: Net) -> dict[str, slice]:
    """Where each column's inputs stand. Inputs with no names go by their numbers."""
    if inputs := firm(net._encoding.inputs):
        return dict(zip(inputs.names, inputs.slices, strict=True))
    return {str(i): slice(i, i + 1) for i in range(net.sizes[0])}
