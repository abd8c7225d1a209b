"""Asking the targets how far a linear model may follow each input.

Both questions are about one input at a time, with the others' effects as a first fit has them.
"""

import numpy as np

from mlpfit.base.types import AnyArray, Doubles, Floats, Indices, Mask
from mlpfit.net.affine import reciprocal
from mlpfit.tabular.blocks import in_blocks

_EVIDENCE = 10
"""Outliers count if the squared error falls by so many rows' worth, which chance seldom does."""
_LEVEL, _STANDARD_ERRORS = 0.4, 2
"""A trend has levelled off if half of the range has under this share of the whole one's slope."""
_TAIL = 0.05
"""A half of the range that has under this share of the rows is a long tail."""


def outliers_borne_out(
    z: Doubles, y: Doubles, weights: Floats, outliers: Indices, moves: Doubles
) -> int:
    """How many `outliers`, the nearest first, a line from `z` to `y` fits better where they are.

    In `z` they are clipped, and `moves` would take them back.
    """

    def running(before: AnyArray, changes: AnyArray) -> AnyArray:
        """A sum as none, one, two and so on of the outliers move."""
        return np.cumsum([before, *changes], axis=0)

    w = weights.astype(float)
    y = y - np.average(y, 0, w)
    weighted_moves = w[outliers] * moves
    sums = running(w @ z, weighted_moves)
    squares = running(w @ z**2, weighted_moves * (2 * z[outliers] + moves))
    products = running((w * z) @ y, weighted_moves[:, None] * y[outliers])
    explained = np.square(products).sum(1) * reciprocal(squares - sums**2 / w.sum())
    errors = (w @ np.square(y).sum(1) - explained).clip(0)
    count = int(errors.argmin())
    return count if errors[0] - errors[count] > _EVIDENCE * errors[count] / len(z) else 0


def long_tails(z: Floats) -> Mask:
    """For the low and then the high end of each input, whether it has one."""
    middles = (z.min(0) + z.max(0)) / 2
    above = sum((z[rows] > middles).sum(0) for rows in in_blocks(np.arange(len(z)), z.shape[1]))
    return np.array([len(z) - above, above]) < _TAIL * len(z)


def level_ends(z: Floats, kernel: Doubles, residuals: Floats, weights: Floats) -> Mask:
    """The ends where the targets have left the line of this `kernel`, and are levelling off.

    The line is bent at the middle of each input's range. Smaller pieces would take a season for
    the end of a trend. In a long tail far values are to be expected, so there any doubt counts.
    """
    middles, shares = (z.min(0) + z.max(0)) / 2, weights / weights.sum(dtype=float)
    sums, with_residuals = np.zeros((5, z.shape[1])), np.zeros((2, *kernel.shape))
    residuals = residuals - shares @ residuals
    for rows in in_blocks(np.arange(len(z)), z.shape[1]):
        straight = z[rows].astype(float)
        bent = np.maximum(straight - middles, 0)
        sums += [
            shares[rows] @ own for own in (straight, bent, straight**2, bent**2, straight * bent)
        ]
        with_residuals += [
            own.T @ (shares[rows, None] * residuals[rows]) for own in (straight, bent)
        ]
    of_straight, of_bent, squares, bent_squares, products = sums
    covariance = products - of_straight * of_bent
    overlap = covariance * reciprocal(squares - of_straight**2)
    # What is left of the bend once the straight line's share in it has been taken out
    variance = (bent_squares - of_bent**2 - overlap * covariance).clip(0)
    variance *= variance > 1e-9 * bent_squares
    bend = with_residuals[1] - overlap[:, None] * with_residuals[0]
    size = np.linalg.norm(kernel, axis=1)
    change = (bend * kernel).sum(1) * reciprocal(variance * size)
    slopes = size + change * np.array([-overlap, 1 - overlap])
    noise = shares @ np.square(residuals).mean(1) * (shares @ shares)
    is_clear = change**2 * variance > _STANDARD_ERRORS**2 * noise
    return (slopes < _LEVEL * size) & (is_clear | long_tails(z))
