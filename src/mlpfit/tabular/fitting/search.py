"""The search: pilots try methods of training on folds, and the held-out rows choose their blend."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from statistics import fmean

import numpy as np

from mlpfit.base.types import Doubles
from mlpfit.tabular.fitting import settings
from mlpfit.tabular.fitting.blending import Blend, best_blend
from mlpfit.tabular.fitting.groundwork import SEARCH_SHARE, Groundwork, Trainee, finished
from mlpfit.tabular.fitting.merging import Trained
from mlpfit.tabular.fitting.rows import Rows
from mlpfit.tabular.fitting.settings import MOST_MEMBERS, SETTINGS, Method
from mlpfit.training.progress import Progress

_BLENDED_SETTINGS = 3
_CLOSE = 0.05
"""Under a loss of the caller's, the methods whose loss is within this share of the best count."""


class Search:
    def __init__(self, ground: Groundwork, offer: Callable[[float, Trained], None]) -> None:
        """`offer` is given each pilot as soon as it has been scored, with its loss."""
        self._ground, self._offer = ground, offer
        self.pilots: dict[Method, list[Trainee]] = {}
        """For each method that has been tried, one on each fold."""
        self._losses: dict[Method, float] = {}

    def run(self) -> Blend | None:
        """The best blend of some methods, unless no method's pilots could finish.

        Two settings are tried, and then the neighbours of the best, for as long as that is worth
        the work. The default net then tries some variants of the best.
        """
        ground, losses = self._ground, self._losses
        are_numbers = not ground.training.targets.classes
        # A line that tells the classes of its training rows apart would leave a net no gradient.
        # And a robust loss would have to undo what an outlying target has done to a squared error.
        is_from_line = ground.shares_loss_with_line and are_numbers
        ladder = [Method(setting, is_from_line) for setting in SETTINGS]
        untried = [ladder[i] for i in settings.first_settings(len(ground.training))]
        with closing(Progress(ground.options.get("progress"))) as progress:
            while untried and not ground.is_out_of_search_time():
                self._try(untried)
                self._show(progress, last=False)
                best = ladder.index(min(losses, key=losses.__getitem__))
                near = (ladder[i] for i in settings.neighbours(best, are_numbers=are_numbers))
                untried = [method for method in near if method not in losses]
                work = len(ground.splits) * sum(map(ground.flops, losses))
                if not settings.is_worth_more(sorted(losses.values()), work):
                    untried = []
            chosen = sorted(losses, key=losses.__getitem__)[:_BLENDED_SETTINGS]
            if chosen and ground.is_default_net and not ground.is_out_of_search_time():
                variants = settings.variants(
                    chosen[0], len(ground.splits) * ground.flops(chosen[0])
                )
                self._try(variants)
                chosen += variants
            self._show(progress, last=True)
        chosen = [method for method in chosen if math.isfinite(losses[method])]
        return self._blend_of(sorted(chosen, key=losses.__getitem__)) if chosen else None

    def _try(self, methods: Sequence[Method]) -> None:
        """Train a pilot on each fold, and note each method's mean loss on the held-out rows."""
        ground, timeout = self._ground, self._ground.options.get("timeout")
        quiet = {"timeout": timeout and SEARCH_SHARE * timeout, "progress": False}
        for method in methods:
            numbered = enumerate(ground.folds, MOST_MEMBERS * (1 + len(self.pilots)))
            self.pilots[method] = [ground.trainee(method, i, fold, **quiet) for i, fold in numbered]
        ground.runner.train([own.member for method in methods for own in self.pilots[method]])
        for method in methods:
            self._losses[method] = fmean(map(self._loss_of, self.pilots[method]))

    def _loss_of(self, pilot: Trainee) -> float:
        """It is infinite if the pilot diverged or ran out of time, which says nothing."""
        ground, outcome = self._ground, pilot.member.outcome()
        if outcome is None or outcome.divergence:
            return math.inf

        def loss_on(rows: Rows | None) -> float:
            assert rows is not None
            return ground.runner.evaluate(pilot.member, rows.arrays_for(pilot.method))["loss"]

        loss = loss_on(pilot.fold.held_out)
        # Rows that no fold has can best compare it with another fold's pilot, or with a member.
        comparable = loss_on(ground.whole.held_out) if ground.whole.held_out else loss
        self._offer(comparable, pilot.with_line(outcome.nets))
        return loss if finished([pilot]) and math.isfinite(loss) else math.inf

    def _blend_of(self, methods: list[Method]) -> Blend:
        """`methods` come in the order of their losses."""
        ground, lowest = self._ground, self._losses[methods[0]]
        if not ground.shares_loss_with_line:
            close = [own for own in methods if self._losses[own] - lowest <= _CLOSE * abs(lowest)]
            return Blend(dict.fromkeys(close, 1 / len(close)))
        held_out = [fold.held_out for fold in ground.folds if fold.held_out]

        def outputs(method: Method) -> Doubles:
            each = zip(held_out, finished(self.pilots[method]), strict=True)
            return np.concatenate([rows.outputs(pilot.net, method) for rows, pilot in each])

        blend = best_blend(
            {method: outputs(method) for method in methods},
            np.concatenate([rows.of_line for rows in held_out], dtype=float),
            np.concatenate([rows.arrays["y"] for rows in held_out]),
            np.concatenate([ground.weights_of(rows.data) for rows in held_out]),
            ground.linear.likelihood,
        )
        return ground.agreed(blend)

    def _show(self, progress: Progress, *, last: bool) -> None:
        if self._losses and progress.is_due(last=last):
            tried, lowest = len(self._losses), min(self._losses.values())
            share = 1 if last else tried / settings.MOST_METHODS
            progress.show(share, f"{tried} settings tried  val_loss {lowest:.4g}", None, last=last)
