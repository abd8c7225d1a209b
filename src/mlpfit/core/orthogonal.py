"""Random orthogonal matrices from matrix products alone.

`jnp.linalg.qr` hangs under `vmap` on a CPU: jaxlib shares a batch out over XLA's pool, and waits
for it on a thread of that pool, so as many batches as threads leave none to do the work.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_BLOCK = 32
"""So many reflections are applied in one product."""


@jax.jit
def orthonormal(normal: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
    """Uniformly distributed orthonormal columns, from a tall matrix of standard normal numbers.

    Householder's QR reflects each column of such a matrix onto an axis, which leaves the columns
    after it normal and independent. So Q has the same distribution if each reflection is taken
    straight from its column, and nothing is decomposed (Stewart, 1980).
    """
    rows, columns = normal.shape
    axes, x = jnp.eye(columns, rows, dtype=normal.dtype), jnp.triu(normal.T)
    signs = jnp.where((x * axes).sum(1, keepdims=True) < 0, -1, 1).astype(normal.dtype)
    v = x + axes * signs * jnp.linalg.norm(x, axis=1, keepdims=True)
    # Each reflection is then I - v'v. A row of zeros, as in the padding, reflects nothing.
    v *= jax.lax.rsqrt(jnp.maximum((v * v).sum(1, keepdims=True) / 2, 1e-30))
    size = min(_BLOCK, columns)
    v = jnp.pad(v, ((0, -columns % size), (0, 0))).reshape(math.ceil(columns / size), size, rows)

    def apply_block(q: Array, block: Array) -> tuple[Array, None]:
        # The block's reflections together are I - V'TV, where T is the inverse of I + overlaps.
        # Each turn of the loop settles one more row of T.
        overlaps, identity = jnp.triu(block @ block.T, 1), jnp.eye(size, dtype=normal.dtype)
        t = jax.lax.fori_loop(2, size, lambda _, t: identity - overlaps @ t, identity - overlaps)
        return q - block.T @ (t @ (block @ q)), None

    with jax.default_matmul_precision("highest"):
        # Without the signs, some orientations would be favoured.
        q, _ = jax.lax.scan(apply_block, (-signs * axes).T, v, reverse=True)
    return q
