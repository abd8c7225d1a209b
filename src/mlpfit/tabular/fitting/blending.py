"""How much each method of training counts in the default net, beside the line."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from mlpfit.base.blas import on_one_thread
from mlpfit.base.types import Doubles, Floats
from mlpfit.tabular.fitting.likelihood import Likelihood
from mlpfit.tabular.fitting.settings import Method

_EVEN_ROWS, _PLAIN_ROWS = 10, 30
"""Even shares for the nets, and a gain of 1, are held to as if so many rows had shown them."""
_LEAST_OF_NETS = 0.05
_CHANCE = 1.5
"""The log-likelihood that fitting a few shares gains on noise."""
_MOST_CELLS = 2**20


class Blend(NamedTuple):
    """A weighted mean of outputs."""

    of_methods: Mapping[Method, float]
    """The shares of the methods in what the line leaves to the nets."""
    of_line: float = 0.0
    gain: float = 1.0
    """A factor on the mean of a classifier's logits, which calibrates it."""

    def dealt(self, members: int) -> list[Method]:
        """A method for each member, as seats are dealt by Sainte-Laguë's rule."""
        shares, methods = self.of_methods, list[Method]()
        for _ in range(members):
            methods.append(max(shares, key=lambda own: shares[own] / (2 * methods.count(own) + 1)))
        return methods


@on_one_thread()
def best_blend(
    of_methods: Mapping[Method, Doubles],
    of_line: Doubles,
    y: Floats,
    weights: Doubles,
    likelihood: Likelihood,
) -> Blend:
    """The blend with the lowest loss, given the outputs for rows that were held out."""
    rows = slice(None, None, y.size // _MOST_CELLS + 1)
    y, weights, nets = y[rows], weights[rows], len(of_methods)
    at_mean, _ = likelihood.at_mean(y, weights)
    effects = np.array([own[rows] - at_mean for own in (*of_methods.values(), of_line)])
    even = np.append(np.full(nets, 1 / nets), 0)

    def loss(shares: Doubles) -> tuple[float, Doubles]:
        value, slopes = likelihood.of(at_mean + np.tensordot(shares, effects, 1), y, weights)
        return value, np.einsum("mro,ro->m", effects, slopes)

    # A squared error weighs as much as a likelihood once it is divided by its variance.
    unit = 2 * loss(even)[0] / y.shape[1] if likelihood.is_squared else 1

    def with_priors(shares: Doubles) -> tuple[float, Doubles]:
        (value, gradient), uneven, excess = loss(shares), shares - even, shares.sum() - 1
        prior = (_EVEN_ROWS * uneven @ uneven + _PLAIN_ROWS * excess**2) / 2
        of_prior = _EVEN_ROWS * uneven + _PLAIN_ROWS * excess
        return value / unit + prior / len(y), gradient / unit + of_prior / len(y)

    limits = [{"type": "ineq", "fun": lambda shares: shares[:nets].sum() - _LEAST_OF_NETS}]
    if not likelihood.class_counts:
        limits.append({"type": "eq", "fun": lambda shares: shares.sum() - 1})
    shares = even
    if unit:
        bounds = [(0, None)] * len(even)
        found = minimize(with_priors, even, jac=True, bounds=bounds, constraints=limits, tol=1e-9)
        shares = found.x.clip(0) if found.success else even
    of_nets = dict(zip(of_methods, (shares[:nets] / shares[:nets].sum()).tolist(), strict=True))
    if unit:
        # What the nets add to the line is shrunk by as much as it may be chance.
        alone = np.eye(nets + 1)[-1]
        evidence = len(y) * (loss(alone)[0] - loss(shares)[0]) / unit
        kept = max(1 - _CHANCE / max(evidence, _CHANCE), _LEAST_OF_NETS / shares[:nets].sum())
        shares = alone + min(kept, 1) * (shares - alone)
    gain = float(shares.sum())
    return Blend(of_nets, float(shares[-1]) / gain, gain if likelihood.class_counts else 1.0)
