"""The one or two fits that give a net, and a fair score of it, when no other table is at hand.

Unless the caller sets rows aside, the net that is shipped has seen them all. Its pilots' folds can
then score it. Where they cannot, a rehearsal holds rows out, and a second fit follows its lead.
"""

from typing import NamedTuple

from mlpfit.net.net import Net
from mlpfit.tabular.columns import splitting
from mlpfit.tabular.columns.data import TableData
from mlpfit.tabular.columns.splitting import EncodedSplit, encode_split
from mlpfit.tabular.fitting import settings
from mlpfit.tabular.fitting.fit import Fit
from mlpfit.tabular.fitting.optimizing import epochs_as_far_as
from mlpfit.tabular.fitting.recipe import Recipe, Role
from mlpfit.tabular.fitting.settings import Options
from mlpfit.training.feed import splits
from mlpfit.training.history import History

_FEWEST_TO_PICK = 30


class Plan(NamedTuple):
    """The rows of the first fit, which has the history, and those of any second."""

    first: EncodedSplit
    role: Role = "shipped"
    """That of the first fit."""
    second: EncodedSplit | None = None

    @classmethod
    def of(cls, data: TableData, net: Net | None, options: Options) -> "Plan":
        seed, share = options["seed"], options.get("validation_split")

        def of_every_row() -> EncodedSplit:
            return encode_split(data, splits.none(len(data)), seed)

        is_at_random = data.split_by is None
        has_pilots = settings.has_search(net, options) and len(data) >= settings.FEWEST_FOR_PILOTS
        if is_at_random and share is None and has_pilots and "patience" not in options:
            return cls(of_every_row(), "cross-validated")
        first = encode_split(data, splitting.hold_out(data, share, seed), seed)
        if not len(first.held_out) or (is_at_random and share is not None):
            return cls(first)
        # A few rows, groups or days would flatter the epoch that they had picked.
        may_pick = is_at_random and len(first.held_out) >= _FEWEST_TO_PICK
        return cls(first, "rehearsal" if may_pick else "blind rehearsal", of_every_row())

    @property
    def learnt(self) -> TableData:
        """The training rows of the net that is shipped."""
        return (self.second or self.first).training


class Stages:
    """Runs a plan, and has the best net so far if that is cut short."""

    def __init__(self) -> None:
        self.recipes: list[Recipe] = []

    def run(self, plan: Plan, net: Net | None, options: Options) -> tuple[Fit, Fit]:
        """The first fit, and the one to ship. `options` are those of each."""
        self.recipes.append(first := Recipe(plan.first, net, options, plan.role))
        watched = first.run()
        if plan.second is None:
            return watched, watched
        assert watched.history is not None
        may_overfit = first.blend is None and plan.first.training.split_by is None
        options = _as_long_as(watched.history, unwatched(options), may_overfit=may_overfit)
        self.recipes.append(Recipe(plan.second, net, options, "shipped", first.blend))
        return watched, self.recipes[1].run()

    def best_so_far(self) -> Net | None:
        """A second fit replaces the first once it has a finished member."""
        if not self.recipes:
            return None
        return self.recipes[-1].finished_net() or self.recipes[0].best_so_far()


def unwatched(options: Options) -> Options:
    """The options of any fit but the first, which alone calls back and logs."""
    return {name: value for name, value in options.items() if name not in ("callback", "log")}


def _as_long_as(rehearsal: History, options: Options, *, may_overfit: bool) -> Options:
    """The fit to all rows has nothing to watch, so the rehearsal tells it when to stop."""
    best, epochs = rehearsal.best_epoch or rehearsal.epochs, rehearsal.epochs
    if rehearsal.stop_reason == "timeout":  # It may not have ended its first epoch.
        best = max(best, 1)
    if "patience" in options:
        others = {name: value for name, value in options.items() if name != "patience"}
        return others | {"epochs": best}
    if not may_overfit:
        return options | {"epochs": epochs} if rehearsal.stop_reason == "callback" else options
    if best and rehearsal.stop_reason == "epochs":
        best = epochs_as_far_as(best, epochs, options)
    return options | {"epochs": best}
