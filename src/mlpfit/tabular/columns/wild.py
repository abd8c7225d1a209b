"""Wild values: those that lie so far from all the others that they would set the scale alone."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlpfit.base.blocks import Expanding, Matrix, blocks_of
from mlpfit.base.errors import quote
from mlpfit.base.types import Doubles, Indices
from mlpfit.net.names import firm
from mlpfit.tabular.columns.inference import FEW
from mlpfit.tabular.columns.problem import Problem
from mlpfit.tabular.reading.ranges import FAR_WIDTHS, Range

MARGIN = 0.25
"""How far beyond the range of the tame values a wild one is put, in widths of that range."""
_OUTER_SHARE = 0.05
"""Only so many of the distinct values, at each end, may be wild."""
_RARE = 0.01
_RUINOUS_WIDTHS = 20
_SAMPLED_CELLS = 2**22


class Rule(NamedTuple):
    """When values are wild."""

    widths: float
    """The gap between them and the rest, in widths of the rest."""
    share: float
    """The most rows that they may stand in, if that is more than one."""


OF_CLIPPED_INPUTS = Rule(widths=FAR_WIDTHS, share=1)
"""A net that clips its inputs can still tell the wild ones from the others."""
_OF_INPUTS = Rule(widths=FAR_WIDTHS, share=_RARE)


class Tally(NamedTuple):
    """The distinct values of a column in order, and the rows that have each."""

    values: Doubles
    counts: Indices

    def tame_range(self, rule: Rule) -> Range:
        values, counts = self
        rows = counts.sum()
        if len(values) > FEW:
            outer = aside = max(1, int(_OUTER_SHARE * len(values)))
            most_rows = max(1, rule.share * rows)
        else:  # They may be settings, such as 1, 10 and 1,000, so a wild one has to be rare.
            outer, aside, most_rows = 1, 0, min(rule.share, _RARE) * rows

        def last_tame(rising: Doubles, counts: Indices) -> float:
            """The other end is left aside, as it may be wild too."""
            rising, rows_after = rising[aside:], (rows - counts.cumsum())[aside:-1]
            widths = rising[:-1] - rising[0]
            is_wild = (np.diff(rising) > rule.widths * widths) & (widths > 0)
            is_wild &= rows_after <= most_rows
            is_wild[:-outer] = False
            return float(rising[is_wild.argmax() if is_wild.any() else -1])

        return -last_tame(-values[::-1], counts[::-1]), last_tame(values, counts)


def tallies(matrix: Matrix) -> list[Tally]:
    """One for each column. Of a large matrix they are of some rows, and of the extremes."""
    stride = len(matrix) * matrix.shape[1] // _SAMPLED_CELLS + 1
    rows = np.arange(len(matrix))
    if stride > 1:  # Not every so many, which could fall in with a cycle of the rows.
        rows = np.sort(np.random.default_rng(0).choice(rows, len(rows) // stride + 1, False))
    parts = list(blocks_of(matrix, rows))
    if stride > 1:
        ends = np.array([[block.min(0), block.max(0)] for block in blocks_of(matrix)])
        parts.append(np.array([ends[:, 0].min(0), ends[:, 1].max(0)]))
    return [Tally(*np.unique(column, return_counts=True)) for column in np.concatenate(parts).T]


class Bounds(NamedTuple):
    """For each column, the least and the greatest value that training is to see."""

    low: Doubles
    high: Doubles
    are_near: list[bool]
    """Whether each column has wild values among the rows that the bounds were learnt from."""

    @classmethod
    def of(cls, each: list[Tally], rule: Rule) -> "Bounds":
        ends, are_near = [], []
        for tally in each:
            low, high = tally.tame_range(rule)
            are_near.append((low, high) != (tally.values[0], tally.values[-1]))
            margin = (MARGIN if are_near[-1] else rule.widths) * (high - low) or np.inf
            ends.append((low - margin, high + margin))
        low, high = np.array(ends).T
        return cls(low, high, are_near)

    def clip(self, matrix: Matrix) -> Expanding:
        def clipped(rows: Indices) -> Doubles:
            return np.clip(matrix[rows], self.low, self.high)

        return Expanding(clipped, np.arange(len(matrix)), matrix.shape[1])


def with_tame_inputs(training: Problem, held_out: Problem) -> tuple[Problem, Problem]:
    """Both with their wild inputs clipped, for a net that does not clip its own.

    Common ones stay, as the net will meet them raw when it predicts. The first has a warning then.
    """
    each = tallies(training.x)
    bounds = Bounds.of(each, _OF_INPUTS)
    names = training.encoding.input_names if firm(training.encoding.inputs) else ()
    warnings = [
        f"In {quote(names[i]) if names else f'input {i}'}, over {_RARE:.0%} of the values are far "
        "from all others, which a single net will then hardly tell apart. If they stand for gaps, "
        "mark them so. The default net, with no hidden layers given, can cope with them."
        for i, is_near in enumerate(Bounds.of(each, Rule(_RUINOUS_WIDTHS, share=1)).are_near)
        if is_near and not bounds.are_near[i]
    ]
    x = bounds.clip(training.x) if any(bounds.are_near) else training.x
    training = replace(training, x=x, warnings=[*training.warnings, *warnings])
    return training, replace(held_out, x=bounds.clip(held_out.x))


def target_warnings(problem: Problem) -> list[str]:
    """One for each target that has wild values. They are trained on as they are."""
    if problem.targets.classes:
        return []
    warnings = []
    for name, tally in zip(problem.targets.names, tallies(problem.y), strict=True):
        low, high = tally.tame_range(Rule(_RUINOUS_WIDTHS, share=_RARE))
        if (low, high) != (tally.values[0], tally.values[-1]):
            furthest = tally.values[0 if low - tally.values[0] > tally.values[-1] - high else -1]
            warnings.append(
                f"The target {quote(name)} has a few values far from all others, such as "
                f"{furthest:.6g}. They count in full, so correct any that is a mistake."
            )
    return warnings
