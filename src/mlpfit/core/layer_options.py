"""What the training options of layers do to an update, over any tree of models and arrays.

Each function adds nothing to the compiled step for a layer that does not use its option.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mlpfit.base.errors import InputError
from mlpfit.base.types import PyTree
from mlpfit.core.model import Model, map_models, models_in
from mlpfit.net import graph
from mlpfit.net.dense import Dense
from mlpfit.net.flax_params import Params, flax_name
from mlpfit.net.regularization import CONSTRAINTS, REGULARIZERS

_OF_NORM = "norm"
"""A norm is frozen and scaled with its layer, but has no penalty or constraint."""


def params_of(models: PyTree) -> PyTree:
    """The tree with each model replaced by its `params`, which is how optax sees it."""
    return map_models(lambda model: model.params, models)


def with_params(models: PyTree, params: PyTree) -> PyTree:
    return map_models(lambda model, own: replace(model, params=own), models, params)


def stop_frozen(models: PyTree, params: PyTree) -> PyTree:
    """Give frozen layers no gradient, so that they count for nothing in its norm either."""

    def stop(layer: Dense, role: str, old: Array, weights: Array) -> Array:
        return weights if layer.trainable else jax.lax.stop_gradient(weights)

    return _map_weights(stop, models, params)


def scale_updates(models: PyTree, updates: PyTree) -> PyTree:
    def scale(layer: Dense, role: str, old: Array, update: Array) -> Array:
        return update if layer.lr_scale == 1 else layer.lr_scale * update

    return _map_weights(scale, models, updates)


def constrain(models: PyTree, updated: PyTree) -> PyTree:
    """Project the updated weights, and put back those of frozen layers, which decay would move."""

    def settle(layer: Dense, role: str, old: Array, new: Array) -> Array:
        if not layer.trainable:
            return old
        spec = None if role == _OF_NORM else getattr(layer, f"{role}_constraint")
        if spec is None:
            return new
        # Models that `vmap` has stacked have axes in front, and each is constrained by itself.
        axes = "(i,o)" if role == "kernel" else "(o)"
        return jnp.vectorize(CONSTRAINTS.bind(spec), signature=f"{axes}->{axes}")(new)

    return _map_weights(settle, models, updated)


def check_leave_updates_alone(models: PyTree) -> None:
    """For an optimizer with its own copy of the weights, which these options would not reach."""
    for model in models_in(models):
        for i, layer in enumerate(model.layers):
            for option in "lr_scale", "kernel_constraint", "bias_constraint":
                if layer.trainable and getattr(layer, option) != getattr(Dense, option):
                    raise InputError(
                        f"layers[{i}] has {option}, which cannot go with a schedule-free optimizer "
                        "or SAM: those keep a second copy of the weights, which it would not reach."
                    )


def penalties(models: PyTree) -> list[Float[Array, ""]]:
    found = []
    for model in models_in(models):
        for i, layer in enumerate(model.layers):
            for role, weights in model.params[flax_name(i)].items():
                spec = getattr(layer, f"{role}_regularizer")
                if spec is not None:
                    found.append(REGULARIZERS.bind(spec)(weights))
    return found


def without_dropout(models: PyTree) -> PyTree:
    def strip(model: Model) -> Model:
        return replace(model, layers=tuple(replace(layer, dropout=0) for layer in model.layers))

    return map_models(strip, models)


def _map_weights(
    function: Callable[[Dense, str, Array, Array], Array], models: PyTree, params: PyTree
) -> PyTree:
    """Call `function(layer, "kernel", "bias" or _OF_NORM, the model's array, that in params)`."""

    def over(model: Model, own: Params) -> Params:
        mapped = {}
        for i, layer in enumerate(model.layers):
            name = flax_name(i)
            mapped[name] = {
                role: function(layer, role, old, own[name][role])
                for role, old in model.params[name].items()
            }
            for norm in graph.norms_of(i, layer):
                name = flax_name(i, norm.role)
                mapped[name] = {
                    key: function(layer, _OF_NORM, old, own[name][key])
                    for key, old in model.params[name].items()
                }
        return mapped

    return map_models(over, models, params)
