"""The recipe: a line is fitted, pilots choose how to add to it, and members are merged with it.

`fit_table`, the estimators and the command line all come here.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Literal, NamedTuple

from mlpfit.base.errors import InputError
from mlpfit.base.types import Doubles
from mlpfit.net.net import Net
from mlpfit.tabular.columns import splitting
from mlpfit.tabular.columns.data import TableData
from mlpfit.tabular.columns.splitting import EncodedSplit
from mlpfit.tabular.fitting import settings
from mlpfit.tabular.fitting.blending import Blend
from mlpfit.tabular.fitting.fit import Fit
from mlpfit.tabular.fitting.groundwork import Groundwork, Trainee, finished
from mlpfit.tabular.fitting.linear import Line
from mlpfit.tabular.fitting.merging import Merger, Trained
from mlpfit.tabular.fitting.rows import Fold
from mlpfit.tabular.fitting.search import Search
from mlpfit.tabular.fitting.settings import MOST_MEMBERS, SETTINGS, UNSEARCHED, Method, Options
from mlpfit.training.history import Status

Role = Literal["shipped", "cross-validated", "rehearsal", "blind rehearsal"]
"""What a fit is for. A cross-validated one is shipped too, and scored on its pilots' folds. A
rehearsal is scored in place of a fit to all rows, and a blind one keeps its last epoch."""
_ON_ALL_ROWS = "The net is trained on all rows. The scores are from pilots that each held some out."
_ON_ONE_FOLD = "The fit was stopped before any net had been trained on all rows."
_LEANING = "With class_weight, probabilities lean towards the classes that it favours."


class Trial(NamedTuple):
    """A net to score, with the rows to score it on."""

    net: Net
    scored: TableData
    trained_on: TableData
    of_line: Doubles
    """What the linear model of the same training rows predicts for the scored ones."""


class Recipe:
    """The training of one fit. `run` does it, and `best_so_far` saves what an error cut short."""

    def __init__(
        self,
        split: EncodedSplit,
        net: Net | None,
        options: Options,
        role: Role,
        blend: Blend | None = None,
    ) -> None:
        """`net` is the one to go on from, and `blend` what a rehearsal's pilots have chosen."""
        self._ground = ground = Groundwork(split, net, options)
        self._options, self._role, self.blend = options, role, blend
        self._has_search = blend is None and settings.has_search(net, options) and ground.splits
        self._search = Search(ground, self._offer)
        self._merger = Merger(ground.start, ground.training, are_drawn=net is None)

        self._members: list[Trainee] = []
        """The first is the leader: it has the history, and alone calls back and logs."""
        self._kept_pilots: list[Trained] = []
        self._best_scored: tuple[float, Trained | None] = math.inf, None
        self._result: Fit | None = None
        self._of_folds: list[tuple[list[Trained], Blend | None]] = []
        """For each fold that a cross-validated fit is scored on: the nets, and their blend."""

    def run(self) -> Fit:
        """Choose the methods, train the members, and merge them."""
        ground, options = self._ground, self._options
        if "patience" in options and not len(ground.held_out):
            raise InputError("patience watches held-out rows, but there are none.")
        if self._has_search:
            self.blend = self._search.run()
        # A length that pilots have chosen is better than what a few held-out rows would say.
        is_length_open = not self.blend and self._role in ("shipped", "rehearsal")
        keeps_best_epoch = is_length_open or "patience" in options
        self._choose_members(keeps_best_epoch=keeps_best_epoch)
        ground.runner.train([own.member for own in self._members])
        for own in self._members:
            own.member.raise_if_diverged()

        first = self._members[0].member.outcome()
        assert first is not None
        leader = self._members[0].with_line(first.nets)
        members, blend, notes = [leader], None, list(ground.start.notes)
        if first.history.stop_reason != "callback":
            members, blend = [leader, *finished(self._members[1:]), *self._kept_pilots], self.blend
        if self._role == "cross-validated":
            self._of_folds = self._stand_ins(members, blend)
            notes.append(_ON_ALL_ROWS if len(members) > 1 else _ON_ONE_FOLD)
            if not ground.is_default_net:  # The leader was only there to be watched.
                members = members[-1:]
        self._result = replace(
            self._merged(members, blend),
            notes=[*notes, *self._notes(len(members), blend)],
            history=first.history,
        )
        self._members, self._search.pilots = [], {}  # They hold the arrays too.
        ground.free_arrays()
        return self._result

    # The members

    def _choose_members(self, *, keeps_best_epoch: bool) -> None:
        """Share the members out among the methods. Pilots serve as some, and the rest are new.

        The leader of a cross-validated fit holds out a fold, so another is trained on all rows.
        """
        ground, pilots = self._ground, self._search.pilots if self.blend else {}
        blend = self.blend or Blend({Method(UNSEARCHED, ground.shares_loss_with_line): 1})
        is_cross_validated = self._role == "cross-validated"
        methods, most_new = blend.dealt(1) * (1 + is_cross_validated), MOST_MEMBERS
        spare: dict[Method, list[Trained]] = {}
        if ground.is_default_net:
            is_small = self._role.endswith("rehearsal") and not pilots
            most = settings.REHEARSED_MEMBERS if is_small else MOST_MEMBERS
            most_new = settings.new_members(ground.flops(methods[0]), has_pilots=bool(pilots))
            methods = blend.dealt(
                max(settings.FEWEST_MEMBERS, math.ceil(most * (1 - blend.of_line)))
            )
        if ground.is_default_net and ground.training.times is None:
            # Pilots on folds in time lack the latest rows. Of the others, each method begins at
            # another fold, so that none is left out much more often than the rest.
            for i, method in enumerate(blend.of_methods if pilots else ()):
                each, cut = finished(pilots[method]), (2 * i + 1) % len(ground.splits)
                spare[method] = each[cut:] + each[:cut]

        for method in methods:
            number = len(self._members)
            if number >= settings.FEWEST_MEMBERS and spare.get(method):
                self._kept_pilots.append(spare[method].pop(0))
            elif number < most_new:
                fold = ground.folds[0] if is_cross_validated and not number else ground.whole
                watching = self._watching(method, number, fold, keeps_best_epoch=keeps_best_epoch)
                self._members.append(ground.trainee(method, number, fold, **watching))

    def _watching(
        self, method: Method, number: int, fold: Fold, *, keeps_best_epoch: bool
    ) -> dict[str, Any]:
        """How a member is validated and stopped."""
        options, patience = self._options, self._options.get("patience")
        held_out = fold.held_out and fold.held_out.arrays_for(method)
        if patience is None and held_out and keeps_best_epoch:
            patience = self._ground.epochs(method, len(fold.training.data))  # It never runs out.
        stopping = {"patience": patience, "timeout": options.get("timeout")}
        if number:
            validation = None if patience is None else held_out
            return stopping | {"validation_data": validation, "progress": False}
        return stopping | {
            "validation_data": held_out,
            "callback": self._after_epoch if held_out or "callback" in options else None,
            "log": options.get("log", False),
            "progress": options.get("progress"),
        }

    def _after_epoch(self, status: Status) -> object:
        latest = self._members[0].with_line(status.net)
        self._offer(status.figures.get("val_loss", math.inf), latest)
        callback = self._options.get("callback")
        return callback and callback(replace(status, net=self._merged([latest], None).raw_net))

    def _merged(
        self, members: Sequence[Trained], blend: Blend | None, line: Line | None = None
    ) -> Fit:
        """The blend's `line` is by default that of all the training rows."""
        ground = self._ground
        if not ground.is_default_net:
            return self._merger.alone(members[0].net)
        return self._merger.blended(members, blend, ground.linear, line or ground.linear.line)

    def _notes(self, members: int, blend: Blend | None) -> list[str]:
        notes = []
        if self.blend:
            level = settings.level_of(self.blend.dealt(1)[0].setting) + 1
            notes.append(f"Validation chose regularisation {level} of {len(SETTINGS)}.")
        if members > 1:
            percent = round(100 * blend.of_line) if blend else 0
            line = f", with {percent}% for the linear model alone" if percent else ""
            notes.append(
                f"The net is the mean of {members} members{line}. The history is that of the first."
            )
        if "class_weight" in self._options:
            notes.append(_LEANING)
        return notes

    # What is scored

    def trial(self, scored: TableData, trained_on: TableData) -> Trial:
        """The finished net on these rows."""
        assert self._result is not None
        linear = self._ground.linear
        of_line = linear.predict(linear.line, scored.x)
        return Trial(self._result.raw_net, scored, trained_on, of_line)

    def trials_of_folds(self) -> list[Trial]:
        """For a cross-validated fit: the nets of each fold, on the rows that it held out."""
        ground, trials = self._ground, []
        each = zip(self._of_folds, ground.splits, ground.linear.of_folds, strict=False)
        for (members, blend), split, line in each:
            trained_on, scored = map(splitting.blind_to(ground.training, split).pick, split)
            net = self._merged(members, blend, line).raw_net
            trials.append(Trial(net, scored, trained_on, ground.linear.predict(line, scored.x)))
        return trials

    def _stand_ins(
        self, members: Sequence[Trained], blend: Blend | None
    ) -> list[tuple[list[Trained], Blend | None]]:
        """For each fold, its pilot of each of the members' methods."""
        if blend is None or len(members) == 1:  # The leader can then speak for itself.
            return [([members[0]], blend)]
        methods = dict.fromkeys(member.method for member in members)
        of_folds = zip(*(finished(self._search.pilots[own]) for own in methods), strict=True)
        return [(list(pilots), blend) for pilots in of_folds]

    # A run that is cut short

    def _offer(self, loss: float, trained: Trained) -> None:
        if math.isfinite(loss) and loss <= self._best_scored[0]:
            self._best_scored = loss, trained

    def finished_net(self) -> Net | None:
        """The mean of the members that have been trained to their end, if any has."""
        if self._result is not None:
            return self._result.raw_net
        members = finished(self._members)
        return self._merged([*members, *self._kept_pilots], self.blend).raw_net if members else None

    def best_so_far(self) -> Net | None:
        """The `finished_net`, or else the net with the lowest held-out loss or the most updates."""
        if (net := self.finished_net()) is not None:
            return net
        (lowest, best), most_updates = self._best_scored, 0
        for own in chain(*self._search.pilots.values(), self._members):
            outcome = own.member.outcome()
            if outcome is None or outcome.divergence:
                continue
            loss = (outcome.history.get("val_loss") or [math.inf])[-1]
            if loss < lowest:
                lowest, best = loss, own.with_line(outcome.nets)
            elif lowest == math.inf and outcome.updates > most_updates:
                most_updates, best = outcome.updates, own.with_line(outcome.nets)
        return None if best is None else self._merged([best], None).raw_net
