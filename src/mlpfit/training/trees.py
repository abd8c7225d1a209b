"""Between the user's tree of nets and arrays, and the tree of models that is trained."""

from typing import Any

import jax
import numpy as np

from mlpfit.base.arrays import as_floats, read_only
from mlpfit.base.errors import InputError, quote
from mlpfit.core.model import Model, is_model, on_host
from mlpfit.encoding.encoding import NO_ENCODING, Encoding
from mlpfit.net.net import Net
from mlpfit.net.weights import from_params


def is_net(node: Any) -> bool:
    """Whether this is a net in any of its three forms."""
    is_json = isinstance(node, dict) and "sizes" in node and ("layers" in node or "dense" in node)
    return is_json or isinstance(node, Net | Model)


def as_net(value: Any, name: str = "net") -> Net:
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


def as_nets(tree: Any) -> Any:
    """The tree with a `Net` for each net and a private float32 copy of each array."""

    def convert(path: Any, leaf: Any) -> Any:
        name = f"net{jax.tree_util.keystr(path)}"
        if is_net(leaf):
            return as_net(leaf, name)._unscaled("An objective")
        return read_only(as_floats(leaf, name))

    return jax.tree.map_with_path(convert, tree, is_leaf=is_net)


def as_models(nets: Any) -> Any:
    return jax.tree.map(lambda leaf: on_host(leaf) if isinstance(leaf, Net) else leaf, nets)


def encoding_of(nets: Any) -> Encoding:
    return nets._encoding if isinstance(nets, Net) else NO_ENCODING


def snapshot(nets: Any, models: Any) -> Any:
    """`nets` with the numbers of `models`. On a CPU nothing is copied."""
    if isinstance(nets, Net):
        return nets._holding(from_params(models.params))
    return jax.tree.map(
        lambda model, net: snapshot(net, model) if is_model(model) else np.asarray(model),
        models,
        nets,
        is_leaf=is_model,
    )
