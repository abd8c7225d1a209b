"""Ridge, logistic and Poisson regression, with the penalty that suits held-out rows best.

They are fitted in NumPy, where a whole path of penalties takes less time than XLA would need to
compile one update. Every array is float32, and the inputs have been standardized.
"""

import math
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh
from scipy.optimize import minimize, minimize_scalar

from mlpfit.base.types import Doubles, Floats, Indices
from mlpfit.tabular.fitting.likelihood import Likelihood

_MOST_ROTATED = 1024
"""With more inputs, finding their principal axes takes longer than the iterations that it saves."""
_STRONGEST, _WEAKEST, _STEP = 300, 1e-5, 4
"""The path of penalties. A penalty of 1 counts for as much as one row for each input."""
_WORSE, _NO_BETTER = 0.02, 0.001
"""The path ends where the held-out loss has risen by the first share. Among weak penalties, it
also ends where the loss falls by less than the second."""
_MOST_OVERFITTING, _MANY_ROWS = 4, 10
_GAINS = 0.25, 64
"""The limits of the factor on a classifier's logits."""
_STOPPING = {"maxiter": 40, "ftol": 1e-5, "gtol": 1e-7}


class Axes(NamedTuple):
    """Directions among the inputs. With the variance along each, L-BFGS needs few iterations."""

    variances: Doubles
    rotation: Doubles | None
    varying: int
    """The number of inputs that are not constant."""

    @classmethod
    def of(cls, z: Floats) -> "Axes":
        variances = np.einsum("ri,ri->i", z, z).astype(float) / len(z)
        varying = max(int(np.count_nonzero(variances)), 1)
        if z.shape[1] > _MOST_ROTATED:
            return cls(variances, None, varying)
        variances, rotation = eigh(z.T @ z, overwrite_a=True)
        return cls(variances.astype(float).clip(0) / len(z), rotation.astype(float), varying)


class Regression:
    """The linear model of some rows. Those with a weight of 0 are left out."""

    def __init__(
        self, z: Floats, y: Floats, weights: Floats, likelihood: Likelihood, axes: Axes
    ) -> None:
        self.z, self._y, self._weights = z, np.asfortranarray(y), weights
        self._likelihood, self._axes = likelihood, axes
        self.at_mean, self._curvature = likelihood.at_mean(y, weights)
        self.rows_an_input = int(np.count_nonzero(weights)) / axes.varying
        self._latest = np.zeros((z.shape[1] + 1, y.shape[1]))
        """The kernel along the axes, and a last row for what the bias adds to `at_mean`."""

    def solve(self, penalty: float) -> tuple[Doubles, Doubles]:
        """The kernel, and what the bias adds to `at_mean`. It starts from the last solution."""
        z, (variances, rotation, _) = self.z, self._axes
        strength = penalty * self._curvature.mean() / self.rows_an_input
        strengths = np.append(np.full(z.shape[1], strength), 0)[:, None]
        steps = (np.append(variances, 1)[:, None] * self._curvature + strengths) ** -0.5

        def kernel_of(w: Doubles) -> Doubles:
            return w[:-1] if rotation is None else rotation @ w[:-1]

        def loss(flat: Doubles) -> tuple[float, Doubles]:
            w = flat.reshape(steps.shape) * steps
            out = self.effects(kernel_of(w), self.at_mean + w[-1])
            value, slopes = self._likelihood.of(out, self._y, self._weights)
            of_kernel = (slopes.T.astype(np.float32, copy=False) @ z).T
            of_kernel = of_kernel if rotation is None else rotation.T @ of_kernel
            gradient = np.vstack([of_kernel, slopes.sum(0, dtype=float)]) + strengths * w
            return value + np.sum(strengths * w**2) / 2, (gradient * steps).ravel()

        start = (self._latest / steps).ravel()
        found = minimize(loss, start, jac=True, method="L-BFGS-B", options=_STOPPING)
        self._latest = found.x.reshape(steps.shape) * steps
        return kernel_of(self._latest), self._latest[-1]

    def own_loss(self, effects: Floats) -> float:
        """The loss on its training rows."""
        return self._likelihood.of(effects + self.at_mean, self._y, self._weights)[0]

    def effects(self, kernel: Doubles, bias: Doubles) -> Floats:
        """`z @ kernel + bias`, with each output in one piece, as a `Likelihood` is fastest so."""
        return (kernel.T.astype(np.float32) @ self.z.T).T + bias.astype(np.float32)


class Tuning(NamedTuple):
    penalty: float = 1 / _STEP**2
    gain: float = 1.0
    """A factor on a classifier's logits. With many classes and few rows of each, a strong penalty
    finds the best directions, but leaves every class a fair chance."""


class _Tried(NamedTuple):
    loss: float
    training_loss: float
    tuning: Tuning
    solutions: list[tuple[Doubles, Doubles]]


def tune(
    folds: Sequence[tuple[Regression, Indices]],
    y: Floats,
    weights: Floats,
    likelihood: Likelihood,
    deadline: float,
) -> tuple[Tuning, list[tuple[Doubles, Doubles]]]:
    """The best tuning, and what each fold's `solve` gave for it.

    A fold is a regression and the rows that it leaves out. After the `deadline`, on the monotonic
    clock, only one usual penalty is still tried.
    """
    rows = np.concatenate([held_out for _, held_out in folds])
    y, weights = np.asfortranarray(likelihood.hedged(y[rows])), weights[rows]
    means = np.concatenate([np.tile(np.float32(own.at_mean), (len(r), 1)) for own, r in folds])

    def loss(effects: Floats, log_gain: float) -> float:
        return likelihood.of(means + math.exp(log_gain) * effects, y, weights)[0]

    path, penalty = list[_Tried](), float(_STRONGEST)
    while penalty >= _WEAKEST:
        solutions = [own.solve(penalty) for own, _ in folds]
        effects = [own.effects(*found) for (own, _), found in zip(folds, solutions, strict=True)]
        held_out = np.concatenate([own[r] for own, (_, r) in zip(effects, folds, strict=True)])
        log_gain = 0.0
        if likelihood.class_counts:
            bounds, precision = np.log(_GAINS), {"xatol": 0.02}
            log_gain = minimize_scalar(partial(loss, held_out), bounds=bounds, options=precision).x
        found, lowest = loss(held_out, log_gain), min((own.loss for own in path), default=math.inf)
        tuning = Tuning(penalty, math.exp(log_gain))
        path.append(_Tried(found, folds[0][0].own_loss(effects[0]), tuning, solutions))
        is_level = penalty < 1 / _STEP**2 and found > (1 - _NO_BETTER) * lowest
        is_late = time.monotonic() > deadline
        if is_level or found > (1 + _WORSE) * lowest or (is_late and penalty <= 1):
            break
        penalty = min(penalty / _STEP, 1) if is_late else penalty / _STEP

    rows_an_input = folds[0][0].rows_an_input
    if likelihood.is_squared and rows_an_input > _MANY_ROWS:
        # Held-out rows may favour a strong penalty by chance. But it can only win back what
        # overfitting costs, and that is about two rows' worth of error for each input.
        most = (1 + _MOST_OVERFITTING / rows_an_input) * path[-1].training_loss
        path = [own for own in path if own.training_loss <= most] or path
    best = min(path, key=lambda own: own.loss)
    return best.tuning, best.solutions
