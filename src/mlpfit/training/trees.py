"""Between the user's tree of nets and arrays, and the tree of models that is trained."""

from collections.abc import Callable

import jax
import numpy as np

from mlpfit.base import rules
from mlpfit.base.arrays import as_array, as_floats, cast, checked, read_only
from mlpfit.base.functions import blaming
from mlpfit.base.types import AnyArray, DType, PyTree
from mlpfit.core.leaves import map_leaves
from mlpfit.core.model import NetLike, as_net, for_objective, is_model, is_net, on_host
from mlpfit.core.objectives import Objective
from mlpfit.core.rule import UpdateRule
from mlpfit.core.units import TreeUnits
from mlpfit.net.flax_params import from_params
from mlpfit.net.names import NO_ENCODING, Encoding
from mlpfit.net.net import Net
from mlpfit.training.engine import MemberStart


def as_nets(tree: PyTree) -> PyTree:
    """The tree with a `Net` for each net. Its other leaves are left to `with_own_arrays`."""

    def convert(path: tuple[object, ...], leaf: PyTree) -> PyTree:
        return as_net(leaf, f"net{jax.tree_util.keystr(path)}") if is_net(leaf) else leaf

    with blaming("Reading net as a pytree"):
        return jax.tree.map_with_path(convert, tree, is_leaf=is_net)


def with_own_arrays(nets: PyTree, rule: UpdateRule) -> PyTree:
    """With a private copy of each array: in float32 if it is trained, and else in its own dtype."""

    def convert(leaf: PyTree, place: str, is_trained: bool) -> PyTree:
        if isinstance(leaf, Net):
            return leaf
        if is_trained or type(leaf) is float:
            return read_only(as_floats(leaf, place))
        array = as_array(leaf, place)
        checked(
            array,
            place,
            rules.within(_on_device(array)) if array.dtype.kind in "biu" else rules.FINITE,
        )
        return read_only(array, array.dtype)

    return map_leaves(convert, nets, "net", rule.still_parts(nets))


def as_trained(value: NetLike | PyTree, *, is_tree: bool, name: str = "net") -> PyTree:
    """The option `net`, which is a tree for an objective and one net for a loss."""
    return as_nets(value) if is_tree else as_net(value, name)


def as_models(nets: PyTree, objective: Objective) -> PyTree:
    """The inputs of a loss's one net are scaled on the host. An objective's models do it."""
    as_model = on_host if objective.has_one_net else for_objective

    def convert(leaf: Net | AnyArray) -> PyTree:
        return as_model(leaf) if isinstance(leaf, Net) else cast(leaf, _on_device(leaf))

    return jax.tree.map(convert, nets)


def map_nets(function: Callable[[Net], PyTree], nets: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: function(leaf) if isinstance(leaf, Net) else leaf, nets)


def encoding_of_tree(nets: PyTree) -> Encoding:
    """Only a lone net's encoding applies to a trainer's data."""
    return nets._encoding if isinstance(nets, Net) else NO_ENCODING


def has_scaling(nets: PyTree) -> bool:
    return any(net._encoding.scaling for net in _nets_in(nets))


def have_same_units(one: PyTree, other: PyTree) -> bool:
    pairs = zip(_nets_in(one), _nets_in(other), strict=True)
    return all(ours._encoding.units == theirs._encoding.units for ours, theirs in pairs)


def units_of_tree(nets: PyTree) -> TreeUnits:
    return TreeUnits.of([net._encoding.units for net in _nets_in(nets)])


def start_of(nets: PyTree, rule: UpdateRule, key_data: AnyArray) -> MemberStart:
    return MemberStart(rule, as_models(nets, rule.objective), units_of_tree(nets), key_data)


def snapshot(nets: PyTree, models: PyTree) -> PyTree:
    """`nets` with the numbers of `models`. On a CPU nothing is copied."""
    if isinstance(nets, Net):
        # An editor finds from this annotation that `Trainer.net` is a `Net`.
        net: Net = nets._with_trusted_weights(from_params(models.params, len(nets.layers)))
        return net

    def of_leaf(model: PyTree, given: Net | AnyArray) -> PyTree:
        if isinstance(given, Net):
            return snapshot(given, model)
        # Only an array that stands still has another dtype, and the device may lack its digits.
        return np.asarray(model) if given.dtype == rules.FLOAT32 else given

    return jax.tree.map(of_leaf, models, nets, is_leaf=is_model)


def _on_device(array: AnyArray) -> DType:
    """The dtype that JAX holds an array in, which has at most 32 bits."""
    return np.dtype(f"{array.dtype.kind}4") if array.dtype.itemsize > 4 else array.dtype


def _nets_in(nets: PyTree) -> list[Net]:
    return [leaf for leaf in jax.tree.leaves(nets) if isinstance(leaf, Net)]
