"""Formulas, and others that are very near them. `libraries` has the exporters' spellings."""

import numpy as np
import pytest

from mlpfit import Dense, InputError
from mlpfit.formats.chain import net_for
from mlpfit.formats.flow import Flow, erf


def layers_with(function, width=5):
    flow = Flow((2, 3))
    with flow.at("The formula"):
        hidden = flow.each(function, flow.product(flow.input, np.ones((3, width))))
        return net_for(flow.product(hidden, np.ones((width, 1)))).layers


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def centred(x):
    return x - x.mean(-1, keepdims=True)


def mean_square(x):
    return (x * x).mean(-1, keepdims=True)


@pytest.mark.parametrize("width", [2, 5, 3000])
@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda x: x * sigmoid(x), {"activation": "swish"}),
        (lambda x: x * (1 + erf(x * np.float32(0.70710678))) / 2, {"activation": "gelu"}),
        (lambda x: np.log(1 + np.exp(x)), {"activation": "softplus"}),
        (lambda x: (x + abs(x)) / 2, {"activation": "relu"}),
        (lambda x: np.maximum(x, 1e-4 * x), {"activation": {"name": "leaky_relu", "alpha": 1e-4}}),
        (lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True), {"activation": "softmax"}),
        *(
            (
                lambda x, epsilon=epsilon: centred(x) / np.sqrt(mean_square(centred(x)) + epsilon),
                {"norm": {"name": "layer", "epsilon": epsilon}},
            )
            for epsilon in (1e-12, 1e-6, 1e-3, 1.0)
        ),
        (lambda x: x / np.sqrt(mean_square(x) + 1e-8), {"norm": {"name": "rms", "epsilon": 1e-8}}),
    ],
)
def test_a_formula_is_known_by_its_values(function, options, width):
    assert layers_with(function, width)[0] == Dense(width, use_bias=False, **options)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * sigmoid(1.001 * x),
        lambda x: x * (1 + erf(x * 0.707)) / 2,
        lambda x: x.clip(0, 1e6),
        lambda x: np.where(x > 0.01, x, 0),
        lambda x: np.where(x < -100, x, np.tanh(x)),
        lambda x: np.maximum(x, np.arange(5) / 10 * x),
        lambda x: centred(x) / (np.sqrt(mean_square(centred(x))) + 1e-5),
        lambda x: centred(x) / np.sqrt(mean_square(x) + 1e-5),
        lambda x: x / np.sqrt(mean_square(x)),
        centred,
    ],
)
def test_a_near_miss_is_refused(function):
    with pytest.raises(InputError, match="The formula ends a formula that is no activation"):
        layers_with(function)
