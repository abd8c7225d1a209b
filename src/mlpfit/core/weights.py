"""The weights of a tree of models, as an optimizer sees them and as its updates move them.

Three things lie between: the training options of layers, the units that a net was trained in, and
the joining of arrays into vectors. Each adds nothing to a compiled step that does not use it.
"""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from mlpfit.base.errors import InputError
from mlpfit.base.types import AnyArray, PyTree
from mlpfit.core.leaves import weights_in
from mlpfit.core.model import Model, is_model, map_models, models_in
from mlpfit.core.optimizers import evaluation_weights
from mlpfit.core.packing import MAX_FLAT_WEIGHTS, MAX_JOINED_SIZE, Layout, Packed, group_of
from mlpfit.net import graph
from mlpfit.net.affine import NO_UNITS, Float32Scaling, Scaling, Units
from mlpfit.net.dense import CONSTRAINTS, REGULARIZERS, Dense
from mlpfit.net.flax_params import Params, flax_name

_OF_NORM = "norm"
"""A norm is frozen and scaled with its layer, but has no penalty or constraint."""
_Side = Float32Scaling | None
"""The units of a model's inputs or outputs, if it has any. Only the offset and scale are set, as
checkpoints store just those two with the optimizer's state."""


class TreeUnits(NamedTuple):
    """The standardized units that the raw weights of each model in a tree have absorbed.

    The weights stay raw, so a net predicts the same bytes before a step and after one of rate 0.
    But gradients, penalties and the optimizer see them as they were before the scaling was folded:

        first layer:  kernel = scale * standard kernel,  bias = standard bias - offset @ kernel
        last layer:   both are multiplied by the targets' deviation, and the bias gains their mean
    """

    each: tuple[tuple[_Side, _Side], ...] = ()
    """Those of each model's inputs and outputs. It is empty if no model has any."""

    @classmethod
    def of(cls, units: list[Units]) -> "TreeUnits":
        def side(own: Scaling | None) -> _Side:
            return own.in_float32()._replace(remainder=None, clip=None) if own else None

        if all(own == NO_UNITS for own in units):
            return cls()
        return cls(tuple((side(own.inputs), side(own.outputs)) for own in units))

    @property
    def deviation(self) -> AnyArray | None:
        """The deviation of a lone model's targets, `(1, out)`."""
        if len(self.each) != 1:
            return None
        ((_, outputs),) = self.each
        return None if outputs is None else 1 / outputs.scale[None]

    def of_parts(self, tree: dict[str, PyTree], parts: Collection[str]) -> "TreeUnits":
        """The units of some parts of the dict that these are for."""
        part_of_each = [part for part in sorted(tree) for _ in models_in(tree[part])]
        pairs = zip(part_of_each, self.each, strict=False)
        own = tuple(units for part, units in pairs if part in parts)
        return TreeUnits(own if jax.tree.leaves(own) else ())

    def edit(self, function: Callable[..., None], models: PyTree, params: PyTree) -> PyTree:
        """`params`, after `function(model, inputs, outputs, first, last)` has changed each model's.

        It is given the model's two sides, and copies of the weights of its first and last layers.
        """

        def edited(model: Model, own: Params) -> Params:
            own = {name: dict(layer) for name, layer in own.items()}
            function(model, *next(each), own[flax_name(0)], own[flax_name(len(model.layers) - 1)])
            return own

        if not self.each:
            return params
        each = iter(self.each)
        with jax.numpy_rank_promotion("allow"):  # The members of a stacked model share its units.
            return map_models(edited, models, params)


RAW = TreeUnits()


class InUnits(NamedTuple):
    """An optimizer's state, with the units that it is in. Without any, the state stands alone."""

    units: TreeUnits
    state: PyTree


class Iterate(NamedTuple):
    """The state of an optimizer that takes its gradients at other weights than those to use.

    The models then hold the weights to use, so nets, validation, targets and exports all see those.
    """

    weights: PyTree
    """Those that the optimizer moves, as the models' `params` are laid out."""
    state: PyTree


@dataclass(frozen=True)
class Trainee:
    """The models and arrays that one optimizer state trains."""

    models: PyTree
    units: TreeUnits
    opt_state: PyTree
    """As optax has it."""
    is_iterate: bool = False
    """Whether the models have the weights of an `Iterate`, and not those to use."""

    @classmethod
    def of(cls, models: PyTree, stored: PyTree) -> "Trainee":
        """From the models and the optimizer's state as a `State` holds them."""
        units, own = stored if isinstance(stored, InUnits) else (RAW, stored)
        if isinstance(own, Iterate):
            return cls(with_params(models, own.weights), units, own.state, is_iterate=True)
        return cls(models, units, own)

    def stored_state(self) -> PyTree:
        state = Iterate(self.raw, self.opt_state) if self.is_iterate else self.opt_state
        return InUnits(self.units, state) if self.units.each else state

    def models_to_use(self, flat: bool) -> PyTree:
        if not self.is_iterate:
            return self.models
        standard = self.standard()
        # As an update, so that frozen layers stay as they are, and any units apply.
        wanted = evaluation_weights(self.opt_state, standard)
        return self.updated(optax.tree.sub(wanted, standard), flat)

    @cached_property
    def raw(self) -> PyTree:
        return params_of(self.models)

    def standard(self) -> PyTree:
        """The weights as the optimizer sees them."""
        return self.units.edit(_standardize, self.models, self.raw)

    def tried(self, standard: PyTree, trial: PyTree) -> tuple[PyTree, list[Array]]:
        """The models with a `trial` in place of their `standard` weights, and its penalties."""
        models, units = self.models, self.units
        raw = trial = _map_weights(_stop_if_frozen, models, trial)
        if units.each:  # By way of the changes, so that `standard` gives the raw weights exactly.
            changes = units.edit(_stretch, models, jax.tree.map(jnp.subtract, trial, standard))
            raw = units.edit(_recentre, models, jax.tree.map(jnp.add, self.raw, changes))
        penalties = [
            REGULARIZERS.bind(spec)(array)
            for model in models_in(with_params(models, trial))
            for i, layer in enumerate(model.layers)
            for role, array in model.params[flax_name(i)].items()
            if (spec := getattr(layer, f"{role}_regularizer")) is not None
        ]
        return with_params(models, raw), penalties

    def updated(self, updates: PyTree, flat: bool) -> PyTree:
        """The models after an optimizer's updates, which are added as vectors if `flat`."""
        models, units = self.models, self.units
        updates = units.edit(_stretch, models, _map_weights(_scale_update, models, updates))
        if flat:
            updates = jax.tree.map(lambda w, u: jnp.broadcast_to(u, w.shape), self.raw, updates)
            raw = vectors_of(models).map(optax.apply_updates, self.raw, updates)
        else:
            raw = optax.apply_updates(self.raw, updates)
        raw = units.edit(_recentre, models, _map_weights(_constrain, models, raw))
        return with_params(models, raw)


def divided(models: PyTree, opt_state: PyTree, fresh: dict[str, PyTree]) -> dict[str, PyTree]:
    """The state of one optimizer that `is_elementwise`, as one for each part. It is on the host.

    `fresh` has the state that each part's own optimizer would start with.
    """
    parts = sorted(fresh)
    sizes = [optax.tree.size(params_of(models[part])) for part in parts]
    joint = jax.tree.leaves(Trainee.of(models, opt_state).opt_state)
    # However they are joined, the floats are one moment of all the weights after another.
    floats = [np.ravel(leaf) for leaf in joint if leaf.dtype.kind == "f"]
    moments = np.concatenate([np.zeros(0, np.float32), *floats]).reshape(-1, sum(sizes))
    opt_states = {}
    for part, own in zip(parts, np.split(moments, np.cumsum(sizes)[:-1], axis=1), strict=True):
        trainee = Trainee.of(models[part], fresh[part])
        blanks, structure = jax.tree.flatten(trainee.opt_state)
        ends = np.cumsum([leaf.size for leaf in blanks if leaf.dtype.kind == "f"], dtype=int)
        pieces = iter(np.split(own.ravel(), ends))
        counts = (leaf for leaf in joint if leaf.dtype.kind != "f")
        filled = [next(pieces if a.dtype.kind == "f" else counts).reshape(a.shape) for a in blanks]
        trainee = replace(trainee, opt_state=jax.tree.unflatten(structure, filled))
        opt_states[part] = trainee.stored_state()
    return opt_states


def params_of(models: PyTree) -> PyTree:
    """The tree as optax sees it: with each model's `params`, and None for what is no weight."""
    return map_models(lambda model: model.params, weights_in(models))


def with_params(models: PyTree, params: PyTree) -> PyTree:
    def put(old: PyTree, new: PyTree) -> PyTree:
        if is_model(old):
            return replace(old, params=new)
        return old if new is None else new

    return jax.tree.map(put, models, params, is_leaf=is_model)


def without_dropout(models: PyTree) -> PyTree:
    def strip(model: Model) -> Model:
        return replace(model, layers=tuple(replace(layer, dropout=0) for layer in model.layers))

    return map_models(strip, models)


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


def has_iterates(opt_state: PyTree) -> bool:
    """Whether a `State`'s `opt_state` holds an `Iterate`."""
    return any(map(is_iterate, jax.tree.leaves(opt_state, is_leaf=is_iterate)))


def is_iterate(node: object) -> bool:
    return isinstance(node, Iterate)


def has_models_to_join(tree: PyTree) -> bool:
    """Whether a tree's models are each trained as one vector, however large they are.

    Compiling the update of every array of ten critics would take seconds. But past a certain mean
    size of the arrays, joining them would slow a small batch down.
    """
    sizes = [np.size(leaf) for leaf in jax.tree.leaves(tree)]
    return len(models_in(tree)) > 1 and sum(sizes) <= MAX_JOINED_SIZE * len(sizes)


def vectors_of(tree: PyTree) -> Layout:
    """For the `params` of a tree: a vector for each large model, and one for what lies between.

    So the vectors keep the order of the leaves, in which checkpoints store an optimizer's state.
    """
    groups: list[Hashable] = []
    large_so_far = 0
    for node in jax.tree.leaves(weights_in(tree), is_leaf=is_model):
        is_large = _is_large_model(node)
        large_so_far += is_large
        groups += [(large_so_far, is_large)] * len(jax.tree.leaves(params_of(node)))
    return Layout.of(params_of(tree), groups)


def pack_models(tree: PyTree) -> Packed:
    layout = layout_of_models(tree)
    return Packed(layout.join(tree), layout)


def layout_of_models(tree: PyTree) -> Layout:
    """As they are trained, so that a large model's vector is not copied at each call."""
    is_joined = has_models_to_join(tree)
    groups = [
        (i, leaf.dtype) if is_joined and _is_large_model(node) else group_of(leaf)
        for i, node in enumerate(jax.tree.leaves(tree, is_leaf=is_model))
        for leaf in jax.tree.leaves(node)
    ]
    return Layout.of(tree, groups)


def _is_large_model(node: PyTree) -> bool:
    return is_model(node) and optax.tree.size(node.params) > MAX_FLAT_WEIGHTS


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


def _stop_if_frozen(layer: Dense, role: str, old: Array, trial: Array) -> Array:
    """A frozen layer has no gradient, so that it counts for nothing in the gradient's norm."""
    return trial if layer.trainable else jax.lax.stop_gradient(trial)


def _scale_update(layer: Dense, role: str, old: Array, update: Array) -> Array:
    return update if layer.lr_scale == 1 else layer.lr_scale * update


def _constrain(layer: Dense, role: str, old: Array, new: Array) -> Array:
    if not layer.trainable:  # Weight decay would move it.
        return old
    spec = None if role == _OF_NORM else getattr(layer, f"{role}_constraint")
    if spec is None:
        return new
    # Models that `vmap` has stacked have axes in front, and each is constrained by itself.
    axes = "(i,o)" if role == "kernel" else "(o)"
    return jnp.vectorize(CONSTRAINTS.bind(spec), signature=f"{axes}->{axes}")(new)


def _standardize(model: Model, inputs: _Side, outputs: _Side, first: PyTree, last: PyTree) -> None:
    if inputs and _has_free_bias(model):
        first["bias"] += _product(inputs.offset, first["kernel"])
    if outputs and "bias" in last:
        last["bias"] -= outputs.offset
    _rescale(jnp.divide, model, inputs, outputs, first, last)


def _rescale(
    apply: Callable[..., Array],
    _: Model,
    inputs: _Side,
    outputs: _Side,
    first: PyTree,
    last: PyTree,
) -> None:
    """`apply` each weight's factor from standardized to raw."""
    if inputs:
        first["kernel"] = apply(first["kernel"], inputs.scale[:, None])
    if outputs:
        deviation = 1 / outputs.scale
        last["kernel"] = apply(last["kernel"], deviation[None])
        if "bias" in last:
            last["bias"] = apply(last["bias"], deviation)


_stretch = partial(_rescale, jnp.multiply)
"""From changes of standardized weights to changes of raw ones, before `_recentre`."""


def _recentre(model: Model, inputs: _Side, outputs: _Side, first: PyTree, last: PyTree) -> None:
    """Let the first bias make up for what its kernel has really moved from the model's."""
    if inputs and _has_free_bias(model):
        moved = first["kernel"] - model.params[flax_name(0)]["kernel"]
        first["bias"] -= _product(inputs.offset, moved)


def _has_free_bias(model: Model) -> bool:
    return model.layers[0].use_bias and model.layers[0].bias_constraint is None


def _product(offset: AnyArray, kernel: AnyArray) -> AnyArray:
    """In full precision whatever the trainer's is, as an offset may be thousands of deviations."""
    return jnp.dot(offset, kernel, precision="highest")
