"""Between the user's tree of nets and arrays, and the tree of models that is trained."""

from typing import TypeAlias

import jax
import numpy as np

from mlpfit.base.arrays import as_floats, read_only
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import MlpJson, PyTree
from mlpfit.core.model import Model, is_model, on_host
from mlpfit.encoding.encoding import NO_ENCODING, Encoding
from mlpfit.net.flax_params import from_params
from mlpfit.net.net import Net, encoding_of, with_trusted_weights, without_scaling

NetLike: TypeAlias = Net | Model | MlpJson
"""A net in any of its three forms."""


def is_net(node: object) -> bool:
    """Whether this is a net in any of its three forms."""
    is_json = isinstance(node, dict) and "sizes" in node and ("layers" in node or "dense" in node)
    return is_json or isinstance(node, Net | Model)


def as_net(value: NetLike, name: str = "net") -> Net:
    if isinstance(value, Net):
        return value
    if isinstance(value, Model):
        return Net.from_flax(value)
    if isinstance(value, dict):
        return Net.from_json(value)
    raise InputError(
        f"{name} is {quote(value)}, but must be a Net, a Model or MlpJson. mlpfit.init makes a "
        "net from sizes, and mlpfit.load from a file."
    )


def as_nets(tree: PyTree) -> PyTree:
    """The tree with a `Net` for each net and a private float32 copy of each array."""

    def convert(path: tuple[object, ...], leaf: PyTree) -> PyTree:
        name = f"net{jax.tree_util.keystr(path)}"
        if is_net(leaf):
            return without_scaling(as_net(leaf, name), "An objective")
        return read_only(as_floats(leaf, name))

    return jax.tree.map_with_path(convert, tree, is_leaf=is_net)


def as_trained(value: NetLike | PyTree, *, is_tree: bool, name: str = "net") -> PyTree:
    """The option `net`, which is a tree for an objective and one net for a loss."""
    return as_nets(value) if is_tree else as_net(value, name)


def as_models(nets: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: on_host(leaf) if isinstance(leaf, Net) else leaf, nets)


def encoding_of_tree(nets: PyTree) -> Encoding:
    """Only a lone net's encoding applies to a trainer's data."""
    return encoding_of(nets) if isinstance(nets, Net) else NO_ENCODING


def snapshot(nets: PyTree, models: PyTree) -> PyTree:
    """`nets` with the numbers of `models`. On a CPU nothing is copied."""
    if isinstance(nets, Net):
        return with_trusted_weights(nets, from_params(models.params))
    return jax.tree.map(
        lambda model, net: snapshot(net, model) if is_model(model) else np.asarray(model),
        models,
        nets,
        is_leaf=is_model,
    )
