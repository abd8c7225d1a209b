"""Taking a caller's nets in place of a trainer's own, or as the targets of its parts."""

from dataclasses import replace
from functools import partial

import jax

from mlpfit.base.errors import InputError, quote, warn
from mlpfit.base.types import AnyArray, PyTree
from mlpfit.core import parts
from mlpfit.core.packing import have_same_structure
from mlpfit.core.rule import UpdateRule
from mlpfit.net.affine import NO_UNITS, Units
from mlpfit.net.dense import Dense
from mlpfit.net.graph import starts_with_affine
from mlpfit.net.net import Net
from mlpfit.net.surgery import matched_to
from mlpfit.training import trees

Leaf = Net | AnyArray
Path = tuple[object, ...]
_UNUSED_OPTIONS = {
    option: getattr(Dense, option) for option in ("kernel_initializer", "bias_initializer", "name")
}
"""They have no effect on a net that has its weights, so they may differ."""


def with_targets(nets: PyTree, rule: UpdateRule) -> PyTree:
    """The tree with the rule's targets, each of which orders and scales inputs as its part does."""
    nets = parts.with_targets(nets, rule.targets)
    for part, name in zip(rule.targets, rule.target_names, strict=True):
        _check_alike(nets[part], nets[name], f"net[{name!r}]", f"net[{part!r}]")
        nets[name] = jax.tree.map(partial(_following, part), nets[name], nets[part])
    return nets


def replaced(old: PyTree, given: PyTree, rule: UpdateRule) -> PyTree:
    """A trainer's tree with the numbers and the scaling of the given one. It keeps its names."""
    new = trees.as_trained(given, is_tree=not rule.objective.has_one_net)
    new = trees.with_own_arrays(new, rule)
    if type(new) is dict and new.keys() >= rule.targets.keys():
        new = parts.with_targets(new, rule.targets)
    _check_alike(old, new, "net", "the trainer's")
    return jax.tree.map_with_path(_taking_over, old, with_targets(new, rule))


def _taking_over(path: Path, old: Leaf, new: Leaf) -> Leaf:
    if not isinstance(old, Net) or not isinstance(new, Net):
        return new
    new = matched_to(new, old, f"net{jax.tree_util.keystr(path)}")
    theirs = new._encoding
    ours = old._encoding.for_weights_of(theirs)
    if theirs.units == NO_UNITS and theirs.scaling is None:
        # Raw weights, such as a `Model`'s. No one rate suits them, so the old units carry on.
        inputs = ours.units.inputs
        if ours.scaling is not None:
            inputs = (
                None if not starts_with_affine(new.layers) else ours.scaling.as_units(then=inputs)
            )
            warn(
                f"net{jax.tree_util.keystr(path)} has no scaling, unlike the net that it replaces, "
                "so its layers now see raw inputs. To keep that scaling, give it "
                "with_scaling(*old.scaling)."
            )
        theirs = replace(theirs, units=Units(inputs, ours.units.outputs))
    elif theirs.units == NO_UNITS and theirs.scaling == ours.scaling:
        theirs = replace(theirs, units=ours.units)
    return old._with_trusted_weights(new.weights)._replace(encoding=ours.with_numbers_of(theirs))


def _following(part: str, target: Leaf, online: Leaf) -> Leaf:
    if target is online or not isinstance(target, Net) or not isinstance(online, Net):
        return target
    if target._encoding.scaling and not online._encoding.scaling:
        raise InputError(
            f"net[{parts.target_of(part)!r}] scales its inputs, but net[{part!r}] does not, so "
            "their weights cannot be mixed. Scale both, or leave the target out to get a new copy."
        )
    target = matched_to(target, online, f"net[{parts.target_of(part)!r}]")
    theirs = online._encoding
    return target._replace(encoding=target._encoding.for_weights_of(theirs).with_numbers_of(theirs))


def _check_alike(model: PyTree, given: PyTree, name: str, model_name: str) -> None:
    """Refuse a tree that differs from its model in more than numbers, names and scaling."""
    same_structure = have_same_structure(model, given)
    if same_structure and all(map(_is_alike, *map(jax.tree.leaves, (model, given)))):
        return
    wanted, found = (
        {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
        for tree in (model, given)
    )
    if not same_structure:
        absent = [f"lacks {place}" for place in wanted if place and place not in found]
        extra = [f"also has {place}" for place in found if place and place not in wanted]
        difference = [*absent, *extra, "has other containers"][0]
        raise InputError(
            f"{name} {difference}, but must be built like {model_name}: {quote(model)}."
        )
    for place, leaf in wanted.items():
        if not _is_alike(found[place], leaf):
            raise InputError(
                f"{name}{place} is {_describe(found[place])}, but must be like {model_name}: "
                f"{_describe(leaf)}."
            )


def _is_alike(one: Leaf, other: Leaf) -> bool:
    return _outline(one) == _outline(other)


def _outline(leaf: Leaf) -> object:
    if not isinstance(leaf, Net):
        return leaf.shape
    return leaf.sizes[0], [vars(layer) | _UNUSED_OPTIONS for layer in leaf.layers]


def _describe(leaf: Leaf) -> str:
    if isinstance(leaf, Net):
        return f"a net of {leaf.sizes[0]} inputs and {list(leaf.layers)}"
    return f"an array of shape {leaf.shape}"
