"""The compiled functions, shared by all trainers of one kind and dropped when long unused."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from mlpfit.core import learning, loops
from mlpfit.core.learning import Learner
from mlpfit.training.placement import Placement

MAX_KINDS = 16


class Programs:
    """`stacked` programs run many members at once, each along the first axis of every array."""

    def __init__(self, placement: Placement, stacked: bool) -> None:
        def jit(function: Callable[..., Any], *axes: int | None, **options: Any) -> Any:
            # JAX keeps compiled code for as long as the function lives, hence a new `partial`.
            bound = partial(function, **options)
            mapped = jax.vmap(bound, in_axes=axes) if stacked else bound
            return jax.jit(mapped, out_shardings=placement.replicated)

        fixed = placement.accelerated or stacked
        self.start = jit(learning.start, 0, 0, 0)
        self.train = jit(loops.train, 0, 0, 0, 0, None, fixed=fixed)
        self.score = jit(loops.score, 0, 0, 0, 0, None, fixed=fixed)
        self.step = jit(loops.train_once, 0, 0, 0, 0, None)
        self.steps = jit(loops.train, 0, 0, 0, 0, None, fixed=fixed, residuals=True)
        self.select = jit(_select, 0, 0, 0)
        self.predict = jax.jit(lambda model, x: model(x))


def programs_for(learner: Learner, models: Any, placement: Placement, stacked: bool) -> Programs:
    leaves, structure = jax.tree.flatten((learner, models))
    shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
    return _cached(structure, shapes, placement, stacked)


@lru_cache(maxsize=MAX_KINDS)
def _cached(structure: Any, shapes: Any, placement: Placement, stacked: bool) -> Programs:
    return Programs(placement, stacked)


def _select(chosen: jax.Array, new: Any, old: Any) -> Any:
    return jax.tree.map(partial(jnp.where, chosen), new, old)
