"""Between the user's tree of nets and arrays, and the tree of models that is trained."""

from collections.abc import Callable

import jax
import numpy as np

from mlpfit.backend.packing import have_same_structure
from mlpfit.base.arrays import as_floats, read_only
from mlpfit.base.errors import InputError, quote
from mlpfit.base.functions import blaming
from mlpfit.base.types import AnyArray, PyTree
from mlpfit.core import parts
from mlpfit.core.model import NetLike, as_net, for_objective, is_model, is_net, on_host
from mlpfit.core.objectives import Objective
from mlpfit.core.rule import UpdateRule
from mlpfit.core.units import TreeUnits
from mlpfit.encoding.encoding import NO_ENCODING, Encoding
from mlpfit.engine.engine import MemberStart
from mlpfit.net.dense import Dense
from mlpfit.net.flax_params import from_params
from mlpfit.net.net import Net, encoding_of, with_encoding, with_trusted_weights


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


def with_targets(nets: PyTree, rule: UpdateRule) -> PyTree:
    """The tree with the rule's targets, each of which scales its inputs as its part does."""
    nets = parts.with_targets(nets, rule.targets)
    for part in rule.targets:
        name = parts.target_of(part)
        _check_alike(nets[part], nets[name], f"net[{name!r}]", f"net[{part!r}]")
        nets[name] = jax.tree.map(_scaling_like, nets[name], nets[part])
    return nets


def replaced(old: PyTree, given: NetLike | PyTree, rule: UpdateRule) -> PyTree:
    """A trainer's tree with the numbers and the scaling of the given one. It keeps its names."""
    new = as_trained(given, is_tree=not rule.objective.has_one_net)
    if type(new) is dict and new.keys() >= rule.targets.keys():
        new = with_targets(new, rule)
    _check_alike(old, new, "net", "the trainer's")
    return jax.tree.map(
        lambda was, now: was.with_weights(now) if isinstance(was, Net) else now, old, new
    )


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


def _scaling_like(target: Net | AnyArray, online: Net | AnyArray) -> Net | AnyArray:
    if not isinstance(target, Net) or not isinstance(online, Net):
        return target
    return with_encoding(target, encoding_of(target).with_numbers_of(encoding_of(online)))


def _check_alike(model: PyTree, given: PyTree, name: str, model_name: str) -> None:
    """Refuse a tree that differs from its model in more than numbers, names and scaling."""
    wanted, found = (
        {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
        for tree in (model, given)
    )
    if not have_same_structure(model, given):
        absent = [f"lacks {place}" for place in wanted if place and place not in found]
        extra = [f"also has {place}" for place in found if place and place not in wanted]
        difference = [*absent, *extra, "has other containers"][0]
        raise InputError(
            f"{name} {difference}, but must be built like {model_name}: {quote(model)}."
        )
    for place, leaf in wanted.items():
        if _outline(found[place]) != _outline(leaf):
            raise InputError(
                f"{name}{place} is {_describe(found[place])}, but must be like {model_name}: "
                f"{_describe(leaf)}."
            )


def _outline(leaf: Net | AnyArray) -> object:
    if not isinstance(leaf, Net):
        return leaf.shape
    # These options have no effect on a net that has its weights.
    unused = {
        key: getattr(Dense, key) for key in ("kernel_initializer", "bias_initializer", "name")
    }
    return leaf.sizes[0], [vars(layer) | unused for layer in leaf.layers]


def _describe(leaf: Net | AnyArray) -> str:
    if isinstance(leaf, Net):
        return f"a net of {leaf.sizes[0]} inputs and {list(leaf.layers)}"
    return f"an array of shape {leaf.shape}"
