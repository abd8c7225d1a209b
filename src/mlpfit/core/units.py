"""Updating a net in the standardized units that its raw weights have absorbed.

The weights stay raw, so a net predicts the same bytes before a step and after one of rate 0. But
gradients, penalties and the optimizer see them as they were before the scaling was folded in:

    first layer:  kernel = scale * standard kernel,  bias = standard bias - offset @ kernel
    last layer:   both are multiplied by the targets' deviation, and the bias gains their mean
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlpfit.base.types import AnyArray, PyTree
from mlpfit.core.model import Model, map_models, models_in
from mlpfit.net.affine import NO_UNITS, Scaling, Units
from mlpfit.net.flax_params import Params, flax_name


class _Side(NamedTuple):
    """A `Scaling` as float32 arrays."""

    offset: AnyArray
    scale: AnyArray


class _ModelUnits(NamedTuple):
    """One model's `Units`."""

    inputs: _Side | None
    outputs: _Side | None


class TreeUnits(NamedTuple):
    """The units of each model in a tree. If none has any it is empty, and changes nothing."""

    each: tuple[_ModelUnits, ...] = ()

    @classmethod
    def of(cls, units: list[Units]) -> "TreeUnits":
        if all(own == NO_UNITS for own in units):
            return cls()
        return cls(tuple(_ModelUnits(_side(own.inputs), _side(own.outputs)) for own in units))

    @property
    def deviation(self) -> AnyArray | None:
        """That of a lone model's targets, `(1, out)`."""
        if len(self.each) != 1 or self.each[0].outputs is None:
            return None
        return 1 / self.each[0].outputs.scale[None]

    def of_parts(self, tree: dict[str, PyTree], parts: Collection[str]) -> "TreeUnits":
        """The units of some parts of the dict that these are for."""
        part_of_each = [part for part in sorted(tree) for _ in models_in(tree[part])]
        pairs = zip(part_of_each, self.each, strict=False)
        own = tuple(units for part, units in pairs if part in parts)
        return TreeUnits(own if jax.tree.leaves(own) else ())

    def standardize(self, models: PyTree, params: PyTree) -> PyTree:
        """The models' own `params`, in standardized units."""
        return self._map(_standardize, models, params)

    def stretch(self, models: PyTree, changes: PyTree) -> PyTree:
        """Changes to standardized weights as changes to raw ones, before `recentre`."""
        return self._map(partial(_rescale, apply=jnp.multiply), models, changes)

    def recentre(self, models: PyTree, params: PyTree) -> PyTree:
        """Let each first bias make up for what its kernel has really moved from the model's."""
        return self._map(_recentre, models, params)

    def moved(self, models: PyTree, raw: PyTree, standard: PyTree, trial: PyTree) -> PyTree:
        """The raw weights for a `trial`. For `standard` itself, they are `raw` to the bit."""
        if not self.each:
            return trial
        changes = self.stretch(models, jax.tree.map(jnp.subtract, trial, standard))
        return self.recentre(models, jax.tree.map(jnp.add, raw, changes))

    def _map(
        self,
        function: Callable[[_ModelUnits, Model, Params], Params],
        models: PyTree,
        params: PyTree,
    ) -> PyTree:
        if not self.each:
            return params
        each = iter(self.each)
        return map_models(lambda model, own: function(next(each), model, own), models, params)


RAW = TreeUnits()


class InUnits(NamedTuple):
    """An optimizer's state, with the units that it is in. Without any, the state stands alone."""

    units: TreeUnits
    state: PyTree

    @classmethod
    def of(cls, opt_state: PyTree) -> "InUnits":
        return opt_state if isinstance(opt_state, cls) else cls(RAW, opt_state)

    def as_opt_state(self) -> PyTree:
        return self if self.units.each else self.state


def _side(scaling: Scaling | None) -> _Side | None:
    if scaling is None:
        return None
    return _Side(np.array(scaling.offset, np.float32), np.array(scaling.scale, np.float32))


def _standardize(units: _ModelUnits, model: Model, params: Params) -> Params:
    params = _copy(params)
    first, last = params[flax_name(0)], params[flax_name(len(model.layers) - 1)]
    if units.inputs and _has_free_bias(model):
        first["bias"] += _product(units.inputs.offset, first["kernel"])
    if units.outputs and "bias" in last:
        last["bias"] -= units.outputs.offset
    return _rescale(units, model, params, jnp.divide)


def _rescale(
    units: _ModelUnits,
    model: Model,
    params: Params,
    apply: Callable[[AnyArray, AnyArray], AnyArray],
) -> Params:
    """`apply` each weight's factor from standardized to raw."""
    params = _copy(params)
    first, last = params[flax_name(0)], params[flax_name(len(model.layers) - 1)]
    if units.inputs:
        first["kernel"] = apply(first["kernel"], units.inputs.scale[:, None])
    if units.outputs:
        deviation = 1 / units.outputs.scale
        last["kernel"] = apply(last["kernel"], deviation[None])
        if "bias" in last:
            last["bias"] = apply(last["bias"], deviation)
    return params


def _recentre(units: _ModelUnits, model: Model, params: Params) -> Params:
    params = _copy(params)
    if units.inputs and _has_free_bias(model):
        first, old = params[flax_name(0)], model.params[flax_name(0)]
        first["bias"] -= _product(units.inputs.offset, first["kernel"] - old["kernel"])
    return params


def _has_free_bias(model: Model) -> bool:
    return model.layers[0].use_bias and model.layers[0].bias_constraint is None


def _product(offset: AnyArray, kernel: AnyArray) -> AnyArray:
    """In full precision whatever the trainer's is, as an offset may be thousands of deviations."""
    return jnp.dot(offset, kernel, precision="highest")


def _copy(params: Params) -> Params:
    return {name: dict(layer) for name, layer in params.items()}
