"""Between the user's tree of nets and arrays, and the tree of models that is trained."""

from collections.abc import Callable

import jax
import numpy as np

from mlpfit.base.arrays import as_floats, read_only
from mlpfit.base.functions import blaming
from mlpfit.base.types import AnyArray, PyTree
from mlpfit.core.model import NetLike, as_net, for_objective, is_model, is_net, on_host
from mlpfit.core.objectives import Objective
from mlpfit.core.rule import UpdateRule
from mlpfit.core.units import TreeUnits
from mlpfit.encoding.encoding import NO_ENCODING, Encoding
from mlpfit.engine.engine import MemberStart
from mlpfit.net.flax_params import from_params
from mlpfit.net.net import Net, encoding_of, with_trusted_weights


def as_nets(tree: PyTree) -> PyTree:
    """The tree with a `Net` for each net and a private float32 copy of each array."""

    def convert(path: tuple[object, ...], leaf: PyTree) -> PyTree:
        name = f"net{jax.tree_util.keystr(path)}"
        if is_net(leaf):
            return as_net(leaf, name)
        return read_only(as_floats(leaf, name))

    with blaming("Reading net as a pytree"):
        return jax.tree.map_with_path(convert, tree, is_leaf=is_net)


def as_trained(value: NetLike | PyTree, *, is_tree: bool, name: str = "net") -> PyTree:
    """The option `net`, which is a tree for an objective and one net for a loss."""
    return as_nets(value) if is_tree else as_net(value, name)


def as_models(nets: PyTree, objective: Objective) -> PyTree:
    """The inputs of a loss's one net are scaled on the host. An objective's models do it."""
    return map_nets(on_host if objective.has_one_net else for_objective, nets)


def map_nets(function: Callable[[Net], PyTree], nets: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: function(leaf) if isinstance(leaf, Net) else leaf, nets)


def encoding_of_tree(nets: PyTree) -> Encoding:
    """Only a lone net's encoding applies to a trainer's data."""
    return encoding_of(nets) if isinstance(nets, Net) else NO_ENCODING


def has_scaling(nets: PyTree) -> bool:
    return any(encoding_of(net).scaling for net in _nets_in(nets))


def have_same_units(one: PyTree, other: PyTree) -> bool:
    pairs = zip(_nets_in(one), _nets_in(other), strict=True)
    return all(encoding_of(ours).units == encoding_of(theirs).units for ours, theirs in pairs)


def units_of_tree(nets: PyTree) -> TreeUnits:
    return TreeUnits.of([encoding_of(net).units for net in _nets_in(nets)])


def start_of(nets: PyTree, rule: UpdateRule, key_data: AnyArray) -> MemberStart:
    return MemberStart(rule, as_models(nets, rule.objective), units_of_tree(nets), key_data)


def snapshot(nets: PyTree, models: PyTree) -> PyTree:
    """`nets` with the numbers of `models`. On a CPU nothing is copied."""
    if isinstance(nets, Net):
        return with_trusted_weights(nets, from_params(models.params, len(nets.layers)))
    return jax.tree.map(
        lambda model, net: snapshot(net, model) if is_model(model) else np.asarray(model),
        models,
        nets,
        is_leaf=is_model,
    )


def _nets_in(nets: PyTree) -> list[Net]:
    return [leaf for leaf in jax.tree.leaves(nets) if isinstance(leaf, Net)]
