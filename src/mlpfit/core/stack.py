"""The layers as a Flax module: the reference for every other way of computing them."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from mlpfit.base.vocabulary import name_of
from mlpfit.core.activations import activate
from mlpfit.core.outputs import Outputs
from mlpfit.core.precision import MATMUL_PRECISIONS
from mlpfit.net.dense import Dense
from mlpfit.net.weights import flax_name


class Stack(nn.Module):
    """One `flax.linen.Dense` for each layer, named `Dense_0`, `Dense_1` and so on."""

    layers: tuple[Dense, ...]
    precision: str = "highest"

    def __call__(self, x: jax.Array, *, key: jax.Array | None = None) -> jax.Array:
        return self.outputs(x, key).values

    @nn.compact
    def outputs(self, x: jax.Array, key: jax.Array | None) -> Outputs:
        for i, layer in enumerate(self.layers):
            # The last layer stays float32: bfloat16 outputs would have under three digits.
            is_half = self.precision == "bfloat16" and i < len(self.layers) - 1
            logits = nn.Dense(
                layer.units,
                use_bias=layer.use_bias,
                dtype=jnp.bfloat16 if is_half else jnp.float32,
                precision=MATMUL_PRECISIONS[self.precision],
                name=flax_name(i),
            )(x)
            activated = out = activate(layer.activation, logits)
            if layer.dropout and key is not None:
                dropout = nn.Dropout(layer.dropout, deterministic=False)
                out = dropout(out, rng=jax.random.fold_in(key, i))
            x = x + out if layer.residual else out
        if layer.activation == "linear":
            return Outputs(x, x, "linear")
        return Outputs(x, logits, name_of(layer.activation) if x is activated else None)
