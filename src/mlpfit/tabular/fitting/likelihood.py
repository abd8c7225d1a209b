"""The recipe's usual losses in NumPy, for what it fits on the host: the line, and the blend."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, kl_div

from mlpfit.base.types import AnyArray, Doubles
from mlpfit.net.affine import Scaling
from mlpfit.net.head import split_columns

_LEAST_RATE = 1e-100


class Likelihood(NamedTuple):
    """A loss of a net's outputs: cross-entropy, Poisson's, or else half the squared error."""

    class_counts: tuple[int, ...] = ()
    to_counts: Scaling | None = None
    """From outputs to a softplus's inputs, and from targets to counts."""

    @property
    def is_squared(self) -> bool:
        return not (self.class_counts or self.to_counts)

    def of(self, out: AnyArray, y: AnyArray, weights: AnyArray) -> tuple[float, AnyArray]:
        """The weighted mean over the rows, and its gradient with respect to `out`."""
        if self.class_counts:
            logarithms = self._log_probabilities(out)
            each, slopes = -y * logarithms, np.exp(logarithms) - y
        elif self.to_counts:
            before, counts = self.to_counts(out), self.to_counts(y).clip(0)
            rates = np.logaddexp(0, before) + _LEAST_RATE
            each = kl_div(counts, rates)
            slopes = (1 - counts / rates) * expit(before) * self.to_counts.scale
        else:
            slopes = out - y
            each = np.square(slopes) / 2
        shares = (weights / weights.sum())[:, None]
        return float(np.sum(shares * each, dtype=float)), shares * slopes

    def at_mean(self, y: AnyArray, weights: AnyArray) -> tuple[Doubles, Doubles]:
        """The outputs that always predict the mean target, and the loss's curvature there."""
        mean, half_a_row = np.average(y.astype(float), 0, weights), 0.5 / len(y)
        if self.class_counts:
            shares = mean + half_a_row
            return np.log(shares), shares * np.maximum(1 - mean, half_a_row)
        if self.to_counts:
            rate = np.maximum(self.to_counts(mean), half_a_row)
            before = rate + np.log(-np.expm1(-rate))
            curvature = np.square(expit(before) * self.to_counts.scale) / rate
            return self.to_counts.inverse()(before), curvature
        return mean, np.ones(len(mean))

    def hedged(self, y: AnyArray) -> AnyArray:
        """Labels with one row's worth of doubt among them, so that no fit to them gets certain."""
        if not self.class_counts:
            return y
        even = np.repeat(1 / np.array(self.class_counts, y.dtype), self.class_counts)
        return (len(y) * y + even) / (len(y) + 1)

    def probabilities(self, logits: AnyArray) -> AnyArray:
        return np.exp(self._log_probabilities(logits))

    def _log_probabilities(self, logits: AnyArray) -> AnyArray:
        # NumPy reduces short rows many times faster if each column lies in one piece.
        logarithms = np.array(logits, order="F")
        for part in split_columns(logarithms, self.class_counts):
            part -= part.max(1, keepdims=True)
            part -= np.log(np.exp(part).sum(1, keepdims=True))
        return logarithms
