"""Variables as Linen and NNX hand them out."""

import flax.linen as nn
import jax
import numpy as np
import pytest

from helpers import close, regression
from mlpfit import Dense, InputError, Net

X = regression(5)[0]
DENSE = {"kernel": np.ones((3, 2)), "bias": np.zeros(2)}


def counting(key, shape, dtype=np.float32):
    """An initializer that compiles nothing."""
    return np.arange(np.prod(shape), dtype=dtype).reshape(shape) / 4 - 0.5


@pytest.mark.parametrize("boxing", [nn.with_partitioning, nn.with_logical_partitioning])
def test_linens_partitioning_names_are_left_behind(boxing):
    boxed = {
        "kernel_init": boxing(counting, (None, "out")),
        "bias_init": boxing(counting, ("out",)),
    }
    dense = nn.Dense(2, precision="highest", **boxed)
    variables = dense.init(jax.random.key(0), X)
    close(Net.from_flax(variables).predict(X), dense.apply(variables, X))


def test_the_state_of_an_nnx_module_comes_in(nnx):
    named = nnx.with_partitioning(counting, (None, None), eager_sharding=False)
    options = {"kernel_init": named, "bias_init": counting, "rngs": nnx.Rngs(0)}
    first, last = nnx.Linear(3, 4, **options), nnx.Linear(4, 2, use_bias=False, **options)
    net = Net.from_flax(nnx.state(nnx.Sequential(first, nnx.relu, last)))
    assert net.layers == (Dense(4, "relu"), Dense(2, use_bias=False))
    hidden = X @ counting(None, (3, 4)) + counting(None, (4,))
    close(net.predict(X), hidden.clip(0) @ counting(None, (4, 2)))


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"params": DENSE, "batch_stats": {"mean": np.ones(3)}}, r"\['batch_stats'\] beside"),
        ({"params": {"Dense_0": DENSE, "log_std": np.ones(2)}}, "'log_std'"),
        ({"params": DENSE | {"lora_a": np.ones((3, 1))}}, "'lora_a'"),
    ],
)
def test_no_variable_is_dropped(variables, message):
    with pytest.raises(InputError, match=message):
        Net.from_flax(variables)
