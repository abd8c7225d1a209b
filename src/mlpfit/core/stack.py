"""The layers as a Flax module: the reference for every other way of computing them."""

from collections.abc import Callable, Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mlpfit.core.activations import activate
from mlpfit.core.settings import MATMUL_PRECISIONS
from mlpfit.net import graph
from mlpfit.net.dense import Dense
from mlpfit.net.flax_params import flax_name
from mlpfit.net.head import Outputs


class Stack(nn.Module):
    """One `flax.linen.Dense` for each layer, named `Dense_0`, `Dense_1` and so on.

    Its norms are Flax's `LayerNorm` and `RMSNorm`, named like `Dense_0_norm`.
    """

    layers: tuple[Dense, ...]
    precision: str = "highest"
    scale_inputs: Callable[[Array], Array] | None = None

    def __call__(
        self, x: Float[Array, "*batch in"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch out"]:
        return self.outputs(x, key).values

    @nn.compact
    def outputs(
        self,
        x: Float[Array, "*batch in"],
        key: PRNGKeyArray | None,
        rates: Mapping[int, Array | float] | None = None,
    ) -> Outputs:
        """`rates` has that of each layer with dropout, in place of the layer's own."""
        if self.scale_inputs is not None:
            x = self.scale_inputs(x)
        forked = {}
        for operation in graph.lower(self.layers, training=key is not None):
            before = x
            match operation:
                case graph.Affine():
                    x = _dense(operation, self.precision, last=len(self.layers) - 1)(x)
                case graph.Norm():
                    x = _norm(operation)(x)
                case graph.Activation():
                    x = activate(operation.spec, x)
                case graph.Dropout() if key is not None:
                    rate = rates[operation.layer] if rates else operation.rate
                    x = _dropout(x, rate, jax.random.fold_in(key, operation.layer))
                case graph.Fork():
                    forked[operation.layer] = x
                case graph.Join():
                    x = forked.pop(operation.layer) + x
                case _:
                    raise graph.refusal(operation, self.layers, "the Flax module")
        return Outputs(x, before if isinstance(operation, graph.Activation) else None)


def _dropout(x: Array, rate: Array | float, key: PRNGKeyArray) -> Array:
    """What `flax.linen.Dropout` gives, but with the same mask in 64-bit mode."""
    keep = 1 - jnp.asarray(rate, jnp.float32)
    return jnp.where(jax.random.bernoulli(key, keep, x.shape), x / keep.astype(x.dtype), 0)


def _norm(norm: graph.Norm) -> nn.Module:
    # The fast variance is a difference of squares, which loses its digits on a row far from 0.
    return (nn.LayerNorm if norm.centres else nn.RMSNorm)(
        epsilon=norm.epsilon,
        dtype=jnp.float32,
        use_fast_variance=False,
        name=flax_name(norm.layer, norm.role),
    )


def _dense(affine: graph.Affine, precision: str, *, last: int) -> nn.Dense:
    # The last layer stays float32: bfloat16 outputs would have under three digits.
    is_half = precision == "bfloat16" and affine.layer < last
    return nn.Dense(
        affine.units,
        use_bias=affine.use_bias,
        dtype=jnp.bfloat16 if is_half else jnp.float32,
        precision=MATMUL_PRECISIONS[precision],
        name=flax_name(affine.layer),
    )
