"""What `fit_many` returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from statistics import fmean
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from mlpfit.base import text
from mlpfit.base.checks import choice
from mlpfit.base.errors import DivergedError, InputError
from mlpfit.base.imports import exported_from
from mlpfit.base.types import DataLike, Floats, Indices, PyTree
from mlpfit.net.net import Net
from mlpfit.training import plots
from mlpfit.training.history import History, deciding_figure
from mlpfit.training.sweep import ensemble

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Fold = tuple[Indices, Indices]
"""A pair of arrays: the numbers of the training rows, and those of the validation rows."""


@dataclass(frozen=True)
class Trial:
    """One trained member. Pickles hold its fields by name."""

    setting: int
    """The number of its setting."""
    lr: Any
    seed: int
    fold: int | None
    net: PyTree
    history: History
    figures: dict[str, float]
    """The figures of the epoch that the net is from."""
    varied: dict[str, Any] = field(default_factory=dict)
    """Its setting's values from `vary`."""
    has_whole_setting: bool = True
    """False if the sweep was cut short before every member of its setting had made an update."""

    @property
    def interrupted(self) -> bool:
        return self.history.stop_reason == "interrupted"

    @property
    def dropped(self) -> bool:
        return self.history.stop_reason == "halving"

    @property
    def diverged(self) -> bool:
        return self.history.stop_reason == "diverged"


@exported_from("mlpfit")
class Sweep(Sequence[Any]):
    """The result of `fit_many`: a sequence of the members' nets.

    They are ordered by rate, `vary`, seed and fold, with the last varying fastest. The `partial` of
    an error lacks the members that had not begun, and those under way have the `stop_reason`
    `"interrupted"`.
    """

    def __init__(
        self, trials: Sequence[Trial], folds: Sequence[Fold], out_of_fold: Floats | None = None
    ) -> None:
        self._trials = tuple(trials)
        self._folds = tuple(folds)
        self._out_of_fold = out_of_fold

    @property
    def nets(self) -> list[Any]:
        """Each member's net. One that diverged has its last finite weights."""
        return [trial.net for trial in self._trials]

    @property
    def histories(self) -> list[History]:
        """Each member's `History`."""
        return [trial.history for trial in self._trials]

    @property
    def folds(self) -> list[Fold]:
        """The `(train, validation)` row numbers of each fold, where the members share data."""
        return [(training.copy(), validation.copy()) for training, validation in self._folds]

    def table(self) -> list[dict[str, Any]]:
        """A dict for each member, ready for a data frame.

        It has the member's setting, `seed` and `fold`, its `epochs`, `stop_reason` and `diverged`,
        and the figures of the net that was kept.
        """
        return [
            {
                "lr": trial.lr,
                **trial.varied,
                "seed": trial.seed,
                "fold": trial.fold,
                "epochs": trial.history.epochs,
                "stop_reason": trial.history.stop_reason,
                "diverged": trial.diverged,
                **trial.figures,
            }
            for trial in self._trials
        ]

    def predict(self, x: DataLike) -> Floats:
        """Every member's predictions, `(members, rows, out)`.

        Args:
            x: The rows, as for `Net.predict`.
        """
        with np.errstate(over="ignore", invalid="ignore"):  # Diverged members have huge weights.
            return np.stack([net.predict(x) for net in _only_nets(self._trials, "predict")])

    def best(self) -> "Sweep":
        """The members of the setting with the lowest mean validation loss.

        A setting that `halving` dropped ranks after those that went on. One in which a member
        diverged ranks last, and that member is left out. So is an interrupted member with fewer
        epochs than every finished one of its setting. A setting that has such a member, or one that
        never began, is not compared with others.
        """
        return Sweep(best_trials(self._trials), self._folds, self._out_of_fold)

    def out_of_fold(self) -> Floats:
        """Predict each row by the best setting's members that held it out: `(rows, out)`."""
        best_trials(self._trials)  # It raises if there is no best setting.
        if self._out_of_fold is None:
            raise InputError(
                "Out-of-fold predictions need one net a member, one data set, and folds that hold "
                "out every row, each with a member that neither diverged nor was cut short. Pass "
                "folds=5, say."
            )
        return self._out_of_fold.copy()

    def ensemble(self) -> Net:
        """One `Net` that gives the mean of the best setting's members."""
        return ensemble.average(_only_nets(best_trials(self._trials), "ensemble"))

    def plot(self, figure: str | None = None, *, ax: "Axes | None" = None) -> "Axes":
        """Draw each member's curve: the best settings in colour, the rest in grey.

        It needs the extra `plot`.

        Args:
            figure: A key of the histories. By default it is the one that ranks the settings.
            ax: The matplotlib axes to draw on. By default a new figure is made.
        """
        keys = list(dict.fromkeys(key for history in self.histories for key in history))
        key = choice(
            figure or (deciding_figure(keys) if "val_loss" in keys else "loss"), "figure", keys
        )
        settings = [
            (label, [trial.history.get(key, []) for trial in trials if not trial.diverged])
            for label, trials in _in_order_of_rank(self._trials)
        ]
        return plots.sweep(settings, key, ax)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> list[Any]: ...
    def __getitem__(self, index: int | slice) -> Any:
        return self.nets[index] if isinstance(index, slice) else self._trials[index].net

    def __len__(self) -> int:
        return len(self._trials)

    def __repr__(self) -> str:
        diverged = sum(trial.diverged for trial in self._trials)
        interrupted = sum(trial.interrupted for trial in self._trials)
        ending = f", {diverged} diverged" if diverged else ""
        dropped = sum(trial.dropped for trial in self._trials)
        ending += f", {dropped} dropped by halving" if dropped else ""
        ending += f", {interrupted} interrupted" if interrupted else ""
        return f"<Sweep of {len(self)} members{ending}>"

    def _repr_html_(self) -> str:
        keys = list(dict.fromkeys(key for trial in self._trials for key in trial.figures))
        rows: list[Sequence[Any]] = [("setting", "members", "diverged", "epochs", *keys)]
        for label, trials in _in_order_of_rank(self._trials):
            sound = [trial for trial in trials if not trial.diverged]
            means = [
                fmean(t.figures.get(key, math.nan) for t in sound) if sound else None
                for key in keys
            ]
            epochs = round(fmean(trial.history.epochs for trial in trials))
            rows.append((label, len(trials), len(trials) - len(sound), epochs, *means))
        return text.as_html(rows, ["Means over each setting's members, with the best first."])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_trials": [vars(trial) for trial in self._trials]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        trials = [Trial(**fields) for fields in state["_trials"]]
        vars(self).update(state, _trials=tuple(trials))


def _only_nets(trials: Sequence[Trial], method: str) -> list[Net]:
    if not isinstance(trials[0].net, Net):
        raise InputError(f"{method} needs one net a member, but these members are trees.")
    return [trial.net for trial in trials]


def _by_setting(trials: Sequence[Trial]) -> list[list[Trial]]:
    return [list(members) for _, members in groupby(trials, lambda trial: trial.setting)]


def _in_order_of_rank(trials: Sequence[Trial]) -> list[tuple[str, list[Trial]]]:
    """Each setting with its label. If nothing was held out, they go by their training loss."""
    figure = None if any("val_loss" in trial.figures for trial in trials) else "loss"
    ranked = sorted(_by_setting(trials), key=partial(_rank, figure=figure))
    return [(_label(members[0]), members) for members in ranked]


def _rank(setting: Sequence[Trial], figure: str | None = None) -> tuple[float, ...]:
    """The lowest is the best. Of the settings that halving dropped, the later go first."""
    losses = [
        trial.figures.get(figure or deciding_figure(trial.figures), math.nan) for trial in setting
    ]
    known = [loss for loss in losses if not math.isnan(loss)]
    dropped_at = max((t.history.epochs for t in setting if t.dropped), default=math.inf)
    return sum(t.diverged for t in setting), -dropped_at, fmean(known) if known else math.inf


def _label(trial: Trial) -> str:
    def shown(value: object) -> str:
        if isinstance(value, tuple):
            return f"[{', '.join(map(str, value))}]"
        return f"{value:g}" if isinstance(value, float) else str(value)

    first = f"lr {trial.lr:g}" if isinstance(trial.lr, float) else f"setting {trial.setting}"
    return ", ".join([first, *(f"{key} {shown(value)}" for key, value in trial.varied.items())])


def best_trials(trials: Sequence[Trial]) -> list[Trial]:
    """The sound members of the best setting."""
    settings = _by_setting(trials)
    sound = [trial for trial in trials if not trial.diverged]
    if not sound:
        raise DivergedError("Every member diverged. Try lower rates, clip_norm, or scaled data.")
    if len(settings) == 1:
        return [trial for trial in _far_enough(trials) if not trial.diverged]
    # A mean over some of the folds says more about those folds than about the setting.
    comparable = [
        members
        for members in settings
        if members[0].has_whole_setting
        and len(_far_enough(members)) == len(members)
        and all(trial.history.epochs for trial in members if trial.interrupted)
        and not all(trial.diverged for trial in members)
    ]
    if not comparable:
        raise InputError(
            "The sweep was cut short before any setting had scores for all its seeds and folds, so "
            "the settings cannot be ranked. table() shows how far each member got."
        )
    if all(math.isnan(t.figures.get("val_loss", math.nan)) for t in sound):
        raise InputError(
            f"There is nothing to rank the {len(settings)} settings by, as none has a validation "
            "loss. Give fit_many folds, validation_data or validation_split."
        )
    return [trial for trial in min(comparable, key=_rank) if not trial.diverged]


def _far_enough(setting: Sequence[Trial]) -> list[Trial]:
    """Without the members that were interrupted in fewer epochs than any other took to finish."""
    finished = [trial for trial in setting if not (trial.interrupted or trial.diverged)]
    least = min((trial.history.epochs for trial in finished), default=0)
    return [trial for trial in setting if not trial.interrupted or trial.history.epochs >= least]
