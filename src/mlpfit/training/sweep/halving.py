"""Successive halving: the epochs after which settings are compared, and which of them go on."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from mlpfit.training.history import deciding_figure
from mlpfit.training.member import Member

Setting = Sequence[Member]
"""The members of one setting: one for each seed and fold."""


def stretches(epochs: int, factor: int | None, settings: int) -> list[tuple[range, int]]:
    """The epochs between one comparison and the next, each with the number of settings in it.

    They are counted back from the end, until one setting is left for the last stretch, or the first
    would be shorter than an epoch.
    """
    ends, counts = [epochs], [settings]
    while factor and counts[-1] > 1 and ends[0] >= factor:
        ends.insert(0, ends[0] // factor)
        counts.append(math.ceil(counts[-1] / factor))
    return [(range(*pair), n) for pair, n in zip(pairwise([0, *ends]), counts, strict=True)]


def keep_best(settings: Sequence[Setting], count: int, epoch: int) -> list[Setting]:
    """The best so many after that epoch, in their order. The others' members end where they are.

    A setting that has ended by itself needs no place among them. Nothing later than the epoch is
    looked at, so a sweep that is resumed chooses as it did before.
    """
    settings = [own for own in settings if any(_could_go_on(member, epoch) for member in own)]
    ranked = sorted(range(len(settings)), key=lambda i: _rank(settings[i], epoch))
    for member in (member for i in ranked[count:] for member in settings[i]):
        if member.milestone and member.milestone.pause:
            member.milestone = member.milestone.ended_by("halving")
    return [settings[i] for i in sorted(ranked[:count])]


def _could_go_on(member: Member, epoch: int) -> bool:
    """Whether it was still training at the end of that epoch, whatever has become of it since."""
    assert member.milestone
    history = member.milestone.history
    stopped_itself = history.stop_reason in ("patience", "target_loss", "callback")
    return history.epochs > epoch or (history.epochs == epoch and not stopped_itself)


def _rank(setting: Setting, epoch: int) -> tuple[int, float]:
    """As `Sweep.best` would rank it, had that been the last epoch."""
    diverged, losses = 0, []
    for member in setting:
        assert member.milestone
        history = member.milestone.history
        curve = history[deciding_figure(history)][:epoch]
        if member.milestone.divergence and len(curve) < epoch:
            diverged += 1
        elif curve:
            losses.append(curve[-1] if member.options.patience is None else min(curve))
    return diverged, fmean(losses) if losses else math.inf
