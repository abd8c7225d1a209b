"""Letting validation decide how much to regularise, on folds of the training rows."""

import math
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np

from mlpfit.net.net import Net
from mlpfit.tabular.columns import dividing
from mlpfit.tabular.fitting import settings
from mlpfit.tabular.fitting.net_fitter import NetFitter, PilotResult
from mlpfit.tabular.fitting.settings import SETTINGS, Setting
from mlpfit.tabular.fitting.workers import Workers
from mlpfit.training.progress import Progress

_SHARE_OF_TIMEOUT = 0.4
_CLOSE = 0.05
"""A setting whose loss is within this share of the best gets members too."""


class SearchResult(NamedTuple):
    """The best setting and any close second, with the nets of their pilots."""

    settings: Sequence[Setting] = ()
    pilots: Sequence[Net] = ()


def best_settings(fitter: NetFitter, workers: Workers) -> SearchResult:
    """Try settings with pilot fits, going on to a neighbour while the loss falls enough.

    Nothing is found if the rows are too few to tell.
    """
    training = fitter.training
    first = settings.first_settings(training.rows)
    wanted = settings.pilot_folds(training.rows, fitter.flops(SETTINGS[first[-1]]))
    splits = dividing.for_pilots(fitter.start.training, wanted, fitter.choices.seed or 0)
    if not splits:
        return SearchResult()
    tried: dict[int, list[PilotResult]] = {}
    losses: dict[int, float] = {}

    def pilot(setting: int, fold: int) -> PilotResult:
        # Settings get the same seed for a fold, which takes some noise out of their difference.
        parts = (training.pick(np.asarray(rows)) for rows in splits[fold])
        number = settings.MOST_MEMBERS + fold
        return fitter.pilot(
            SETTINGS[setting], number, (next(parts), next(parts)), _SHARE_OF_TIMEOUT
        )

    with closing(Progress(fitter.choices.progress)) as progress:
        untried, folds = list(first), range(len(splits))
        while untried and not fitter.has_used(_SHARE_OF_TIMEOUT):
            results = iter(
                workers.run([partial(pilot, i, fold) for i in untried for fold in folds])
            )
            for setting in untried:
                tried[setting] = [next(results) for _ in folds]
                losses[setting] = fmean(own.loss for own in tried[setting])
            best = min(losses, key=losses.__getitem__)
            untried = [
                i for i in (best + 1, best - 1) if 0 <= i < len(SETTINGS) and i not in losses
            ]
            work = len(splits) * sum(fitter.flops(SETTINGS[setting]) for setting in losses)
            if not settings.is_worth_more(sorted(losses.values()), work):
                untried = []
            if progress.is_due(last=not untried):
                where = f"{len(losses)} settings tried  val_loss {losses[best]:.4g}"
                share = len(losses) / len(SETTINGS) if untried else 1
                progress.show(share, where, None, last=not untried)
    # A pilot that diverged or ran out of time says nothing about its setting.
    nets = {setting: [own.net for own in each if own.net] for setting, each in tried.items()}
    chosen = _best_and_close({i: losses[i] for i in losses if len(nets[i]) == len(splits)})
    pilots = [net for setting in chosen for net in nets[setting]]
    return SearchResult([SETTINGS[setting] for setting in chosen], pilots)


def _best_and_close(losses: dict[int, float]) -> list[int]:
    ranked = sorted((loss, setting) for setting, loss in losses.items() if math.isfinite(loss))[:2]
    return [
        setting for loss, setting in ranked if loss - ranked[0][0] <= _CLOSE * abs(ranked[0][0])
    ]
