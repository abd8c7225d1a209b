"""What each column is worth to a net: how much its error grows when the column is shuffled."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mlpfit.base.types import Doubles, Floats
from mlpfit.net.affine import scaled_inputs
from mlpfit.net.names import Targets, firm
from mlpfit.net.net import Net
from mlpfit.tabular import scores
from mlpfit.tabular.columns.problem import Problem

_MOST_ROWS, _MOST_CELLS, _FEWEST_ROWS = 4000, 2**21, 200
_SHUFFLED_ROWS, _MOST_SHUFFLES = 4000, 10
"""Few rows are shuffled several times, to come near so many in all."""


class Sample(NamedTuple):
    """A net, with some of the encoded rows that it was scored on."""

    net: Net
    x: Doubles
    y: Doubles
    weights: Doubles

    @classmethod
    def of(cls, net: Net, scored: Problem, *, one_of: int = 1) -> "Sample":
        """It has its share of the rows, if it is `one_of` several."""
        width = scored.x.shape[1] + scored.y.shape[1]
        most = np.clip(_MOST_CELLS // width, _FEWEST_ROWS, _MOST_ROWS) // one_of + 1
        rows = np.sort(np.random.default_rng(0).permutation(len(scored))[:most])
        return cls(net, scored.x[rows], scored.y[rows], scored.row_weights()[rows])


def importance(samples: Sequence[Sample], targets: Targets) -> dict[str, float]:
    """By column, the largest first. It is in RMSE or log loss, as a mean over the targets."""
    y = np.concatenate([sample.y for sample in samples])
    weights = np.concatenate([sample.weights for sample in samples])
    shuffles = int(np.clip(_SHUFFLED_ROWS // len(y), 1, _MOST_SHUFFLES))
    # Among several targets, the one with the largest units must not decide alone.
    units = np.where(y.std(0), y.std(0), 1) if targets.width > 1 else 1

    def error(outputs: Iterable[Floats]) -> float:
        each = zip(samples, outputs, strict=True)
        predicted = np.concatenate([scores.of_outputs(own.net, out, targets) for own, out in each])
        if targets.classes:
            return scores.log_loss(predicted, y, weights) / len(targets.classes)
        return float(np.mean(scores.rmse(predicted, y, weights) / units))

    shufflers = [_shuffler(sample, shuffles) for sample in samples]
    unshuffled, found = error(sample.net.predict(sample.x) for sample in samples), {}
    for name in _places(samples[0].net):
        errors = [error(shuffled(name, i) for shuffled in shufflers) for i in range(shuffles)]
        found[name] = float(np.mean(errors)) - unshuffled
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def _shuffler(sample: Sample, shuffles: int) -> Callable[[str, int], Floats]:
    """A function that gives the net's outputs when a column is put in one of so many orders."""
    x = scaled_inputs(sample.x, sample.net._encoding.scaling, "x", None)
    run, places = sample.net._forward.varying(sample.net.weights, x), _places(sample.net)
    orders = [np.random.default_rng(seed).permutation(len(x)) for seed in range(shuffles)]
    return lambda name, i: run(places[name], x[orders[i], places[name]])


def _places(net: Net) -> dict[str, slice]:
    """The inputs of each column. Those with no names go by their numbers."""
    if inputs := firm(net._encoding.inputs):
        return dict(zip(inputs.names, inputs.slices, strict=True))
    return {str(i): slice(i, i + 1) for i in range(net.sizes[0])}
