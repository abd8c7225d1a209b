"""What the training options of layers do to an update, over any tree of models and arrays.

Each function adds nothing to the compiled step for a layer that does not use its option.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from mlpfit.core.model import Model, is_model, map_models
from mlpfit.net.dense import Dense
from mlpfit.net.regularization import CONSTRAINTS, REGULARIZERS
from mlpfit.net.weights import flax_name


def params_of(models: Any) -> Any:
    """The tree with each model replaced by its `params`, which is how optax sees it."""
    return map_models(lambda model: model.params, models)


def with_params(models: Any, params: Any) -> Any:
    return map_models(lambda model, own: replace(model, params=own), models, params)


def stop_frozen(models: Any, params: Any) -> Any:
    """Give frozen layers no gradient, so that they count for nothing in its norm either."""
    return _map_weights(
        lambda layer, _, old, w: w if layer.trainable else jax.lax.stop_gradient(w), models, params
    )


def scale_updates(models: Any, updates: Any) -> Any:
    return _map_weights(
        lambda layer, _, old, u: u if layer.lr_scale == 1 else layer.lr_scale * u, models, updates
    )


def constrain(models: Any, updated: Any) -> Any:
    """Project the updated weights, and put back those of frozen layers, which decay would move."""

    def settle(layer: Dense, role: str, old: jax.Array, new: jax.Array) -> jax.Array:
        if not layer.trainable:
            return old
        spec = getattr(layer, f"{role}_constraint")
        return new if spec is None else CONSTRAINTS.bind(spec)(new)

    return _map_weights(settle, models, updated)


def penalties(models: Any) -> list[jax.Array]:
    return [
        REGULARIZERS.bind(spec)(w)
        for model in filter(is_model, jax.tree.leaves(models, is_leaf=is_model))
        for i, layer in enumerate(model.layers)
        for role, w in model.params[flax_name(i)].items()
        if (spec := getattr(layer, f"{role}_regularizer"))
    ]


def without_dropout(models: Any) -> Any:
    return map_models(
        lambda model: replace(model, layers=tuple(replace(x, dropout=0) for x in model.layers)),
        models,
    )


def _map_weights(
    function: Callable[[Dense, str, jax.Array, jax.Array], jax.Array], models: Any, params: Any
) -> Any:
    """Call `function(layer, "kernel" or "bias", the model's array, the array in params)`."""

    def over(model: Model, own: Any) -> Any:
        names = {flax_name(i): layer for i, layer in enumerate(model.layers)}
        return {
            name: {r: function(layer, r, w, own[name][r]) for r, w in model.params[name].items()}
            for name, layer in names.items()
        }

    return map_models(over, models, params)
