"""A net's errors on rows that it was not fitted to, from which it gives prediction intervals.

This is split conformal prediction. Each error is divided by the usual size of those at like
predictions, so that intervals are wide where errors are. The structs are stored in MlpJson as
they are, so renaming a field or changing a default changes the file format.
"""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from mlpfit.base.checks import FLOAT32_MAX, number_check
from mlpfit.base.errors import InputError
from mlpfit.base.types import AnyArray, Doubles, Floats
from mlpfit.net.names import Finite

_MOST_KEPT = 999
"""More errors than this are stored as their quantiles."""
_MOST_BINS, _ROWS_A_BIN = 6, 100
_USUAL = 0.75
"""The quantile of a bin's errors that is its spread."""
_LEAST_SPREAD = 0.05
"""The least spread of a bin, as a share of the spread over all rows."""
_OUTLIER = 5
"""An error of so many spreads is nearly its row's target, so it is kept only roughly."""
_FEWEST_AT_A_LIMIT, _HEAP = 5, 3
"""A target's least or greatest value is a limit if it is in this many rows, and in this many times
the rows of the median value."""
_MOST_SCALE_POINTS = 12
"""A target with no more values, at most 1 apart, is a rating whose ends are limits."""
_level = number_check("a number between 0 and 1, such as 0.9", lambda value: 0 < value < 1)


class TargetErrors(Struct, frozen=True, omit_defaults=True):
    """The errors of one output: actual minus predicted, over the spread, in rising order."""

    errors: Annotated[tuple[Finite, ...], Meta(min_length=1)]
    at: Annotated[tuple[Finite, ...], Meta(min_length=1)]
    """Rising predictions. Between them the spread is interpolated, and beyond them it is level."""
    spread: tuple[Annotated[float, Meta(gt=0, le=FLOAT32_MAX)], ...]
    least: Finite | None = None
    """What the target cannot be below, if anything."""
    most: Finite | None = None

    @classmethod
    def of(cls, predicted: Doubles, actual: Doubles, all_targets: Doubles) -> "TargetErrors":
        errors = actual - predicted
        bins = np.clip(len(errors) // _ROWS_A_BIN, 1, _MOST_BINS)
        parts = np.array_split(np.argsort(predicted, kind="stable"), bins)
        at, first = np.unique(_short([np.median(predicted[p]) for p in parts]), return_index=True)
        least = _LEAST_SPREAD * np.quantile(np.abs(errors), _USUAL) or 1.0
        spread = np.maximum([np.quantile(np.abs(errors[parts[i]]), _USUAL) for i in first], least)
        scaled = np.sort(errors / np.interp(predicted, at, spread))
        if len(scaled) > _MOST_KEPT:
            shares = np.arange(1, _MOST_KEPT + 1) / (_MOST_KEPT + 1)
            scaled = np.quantile(scaled, shares, method="weibull")
        sizes = np.maximum(np.abs(scaled), _OUTLIER)
        rough = np.copysign(2 ** (np.ceil(2 * np.log2(sizes)) / 2), scaled)
        scaled = np.where(sizes > _OUTLIER, rough, scaled)
        return cls(_short(scaled), _short(at), _short(spread), *_limits(all_targets))

    def interval(self, predicted: AnyArray, level: float) -> tuple[Doubles, Doubles]:
        # A new error is as likely to fall between any two of these as beyond either end.
        outside = math.floor((len(self.errors) + 1) * (1 - level) / 2 + 1e-9)
        if not outside:
            highest = math.floor(1000 * (1 - 2 / (len(self.errors) + 1))) / 1000
            raise InputError(
                f"level is {level:g}, but the net's {len(self.errors)} held-out errors support "
                f"{highest:g} at most. With folds, a fit holds out more rows."
            )
        low, high = min(self.errors[outside - 1], 0), max(self.errors[-outside], 0)
        spread = np.interp(predicted, self.at, self.spread)
        least = -np.inf if self.least is None else self.least
        most = np.inf if self.most is None else self.most
        lower, upper = predicted + low * spread, predicted + high * spread
        return np.clip(lower, least, most), np.clip(upper, least, most)


class Errors(Struct, frozen=True, omit_defaults=True):
    """The errors of each output. They hold only for the weights that they were measured with."""

    outputs: tuple[TargetErrors, ...] = ()
    """Those of each output of a regression. A classifier has none."""
    unseen: str = ""
    """A hash of all the held-out rows together, if these weights were never trained on them."""

    @property
    def version(self) -> int:
        """The first version of MlpJson that has a place for these errors."""
        has_limits = any((own.least, own.most) != (None, None) for own in self.outputs)
        return 3 if self.unseen or has_limits or not self.outputs else 2

    def check(self, outputs: int) -> None:
        """Refuse what a file has, unless it is in order and fits a net with so many outputs."""
        are_sound = all(
            len(own.at) == len(own.spread)
            and (np.diff(own.at) > 0).all()
            and (np.diff(own.errors) >= 0).all()
            and (own.least is None or own.most is None or own.least <= own.most)
            for own in self.outputs
        )
        if len(self.outputs) not in (0, outputs) or not are_sound:
            raise InputError(
                f"mlpfit.errors must have rising errors, and a spread at each of some rising "
                f"predictions, for each of {outputs} outputs."
            )

    def interval(self, predicted: Floats, level: object) -> tuple[Floats, Floats]:
        share = _level(level, "level")
        ends = [own.interval(predicted[..., i], share) for i, own in enumerate(self.outputs)]
        low, high = np.moveaxis(np.array(ends, np.float32), 0, -1)
        return low, high


def _limits(targets: Doubles) -> tuple[float | None, float | None]:
    """The ends of what a target can be: 0, those of a share, or one that many rows are at."""
    values, counts = np.unique(targets, return_counts=True)
    is_scale = len(values) <= _MOST_SCALE_POINTS and (np.diff(values) <= 1).all()
    usual = 0 if is_scale else _HEAP * np.median(counts)
    least, most = (
        float(values[end]) if counts[end] >= max(_FEWEST_AT_A_LIMIT, usual) else None
        for end in (0, -1)
    )
    low, high = values[0], values[-1]
    if least is None and low >= 0:
        least = 0.0
    if most is None and high <= 0:
        most = 0.0
    # Shares and percentages come close to their end, or spread over most of the way to it.
    for end in (1.0, 100.0) if low >= 0 else ():
        if most is None and high <= end and (high > 0.99 * end or (end == 1 and low < 0.25)):
            most = end
    return least, most


def _short(values: AnyArray) -> tuple[float, ...]:
    """The values with the digits of a float32, which keeps a file short."""
    within = np.clip(values, -FLOAT32_MAX, FLOAT32_MAX)
    return tuple(float(f"{value:.7g}") for value in within)
