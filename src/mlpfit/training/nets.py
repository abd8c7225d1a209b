"""Between a user's tree of nets and arrays, and the tree of models that is trained.

Where the models have a stacked `Model`, the nets have `StackedNets`, with a leaf for each member.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from mlpfit.base.arrays import (
    FINITE,
    as_array,
    as_floats,
    cast,
    checked,
    read_only,
    within,
)
from mlpfit.base.errors import InputError, quote, warn
from mlpfit.base.types import AnyArray, DType, PyTree
from mlpfit.core.functions import blaming
from mlpfit.core.leaves import assignable, check_unshared, map_leaves
from mlpfit.core.model import (
    Model,
    NetLike,
    as_net,
    for_caller,
    for_objective,
    is_model,
    is_net,
    member_axes,
    on_host,
    stack_models,
)
from mlpfit.core.objectives import Objective, Supervised
from mlpfit.core.packing import Layout, is_key
from mlpfit.core.rule import UpdateRule, check_names, target_of, with_targets
from mlpfit.core.weights import TreeUnits
from mlpfit.net.affine import NO_UNITS, Units
from mlpfit.net.dense import Dense
from mlpfit.net.flax_params import Params, Places, Uncut, to_params
from mlpfit.net.graph import starts_with_affine
from mlpfit.net.names import NO_ENCODING, Encoding
from mlpfit.net.net import Net
from mlpfit.net.stacked import StackedNets, is_stacked
from mlpfit.net.surgery import matched_to
from mlpfit.net.weights import without_numbers

Leaf = Net | AnyArray
Vectors = Sequence[AnyArray]
_UNUSED_OPTIONS = {
    option: getattr(Dense, option) for option in ("kernel_initializer", "bias_initializer", "name")
}
"""They have no effect on a net that has its weights, so they may differ."""


def as_nets(value: NetLike | PyTree, *, is_tree: bool, name: str = "net") -> PyTree:
    """The option `net`, with a `Net` for each net: a tree for an objective, and one for a loss."""

    def convert(path: tuple[object, ...], leaf: PyTree) -> PyTree:
        place = f"net{jax.tree_util.keystr(path)}"
        if is_model(leaf) and member_axes(leaf):
            return _as_members(jax.device_get(leaf), place)
        return as_net(leaf, place) if is_net(leaf) else leaf

    if is_tree:
        with blaming("Reading net as a pytree"):
            check_unshared(value, name)
            return jax.tree.map_with_path(convert, value, is_leaf=is_net)
    if is_stacked(value) or (isinstance(value, Model) and member_axes(value)):
        raise InputError(
            f"{name} is several models, stacked, but a loss trains one. To train them together, "
            "give an objective. To train each by itself, give fit_many a list of nets."
        )
    return as_net(value, name)


def _as_members(model: Model, place: str) -> Net | StackedNets:
    """The nets of a stacked model on the host, or the net of one of its members."""
    axes = member_axes(model)
    if not axes:
        try:
            return as_net(model)
        except InputError as error:
            raise InputError(f"In {place}, {error}") from None
    for path, leaf in jax.tree.leaves_with_path(model):
        if np.shape(leaf)[: len(axes)] != axes:
            raise InputError(
                f"{place}{jax.tree_util.keystr(path)} has shape {np.shape(leaf)}, but must start "
                f"with the axes of the members, {axes}, as the first kernel does."
            )
    members = (jax.tree.map(itemgetter(i), model) for i in range(axes[0]))
    return StackedNets(_as_members(own, f"{place}[{i}]") for i, own in enumerate(members))


def _check_stacks(nets: PyTree, name: str = "net") -> None:
    """Refuse stacked nets that one `Model` cannot hold. A caller may have changed their list."""

    def shared(net: Net) -> object:
        return net.sizes, net.layers, net._encoding.scaling

    for path, stack in jax.tree.leaves_with_path(nets, is_leaf=is_stacked):
        if not is_stacked(stack):
            continue
        place = f"{name}{jax.tree_util.keystr(path)}"
        if not stack:
            raise InputError(f"{place} is a stacked model of no members, but needs at least one.")
        for i, member in enumerate(stack):
            if not isinstance(member, Net | StackedNets):
                raise InputError(f"{place}[{i}] is {quote(member)}, but must be a net.")
            _check_stacks(member, f"{place}[{i}]")
            if jax.tree.map(shared, member) != jax.tree.map(shared, stack[0]):
                raise InputError(
                    f"{place}[{i}] and {place}[0] differ in sizes, layers or scaling, but the "
                    "members of a stacked model must share those."
                )


def ready_for(rule: UpdateRule, nets: PyTree) -> PyTree:
    """A tree of `as_nets` as a trainer keeps it: with its own arrays, and the rule's targets."""
    nets = _with_matched_targets(_with_own_arrays(nets, rule), rule)
    _check_stacks(nets)
    return nets


def _with_own_arrays(nets: PyTree, rule: UpdateRule) -> PyTree:
    """With a private copy of each array: in float32 if it is trained, and else in its own dtype."""

    def convert(leaf: PyTree, place: str, is_trained: bool) -> PyTree:
        if isinstance(leaf, Net) or (isinstance(leaf, jax.Array) and is_key(leaf)):
            return leaf
        if is_trained or type(leaf) is float:
            return read_only(as_floats(leaf, place))
        array = as_array(leaf, place)
        checked(array, place, within(_on_device(array)) if array.dtype.kind in "biu" else FINITE)
        return read_only(array, array.dtype)

    return map_leaves(convert, nets, "net", rule.still_parts(nets))


def _with_matched_targets(nets: PyTree, rule: UpdateRule) -> PyTree:
    """The tree with the rule's targets, each of which orders and scales inputs as its part does."""

    def following(part: str, target: Leaf, online: Leaf) -> Leaf:
        if target is online or not isinstance(target, Net) or not isinstance(online, Net):
            return target
        if target._encoding.scaling and not online._encoding.scaling:
            raise InputError(
                f"net[{target_of(part)!r}] scales its inputs, but net[{part!r}] does not, so their "
                "weights cannot be mixed. Scale both, or leave the target out to get a new copy."
            )
        target = matched_to(target, online, f"net[{target_of(part)!r}]")
        theirs = online._encoding
        return target._replace(
            encoding=target._encoding.for_weights_of(theirs).with_numbers_of(theirs)
        )

    nets = with_targets(nets, rule.targets)
    for part, name in zip(rule.targets, rule.target_names, strict=True):
        target = _built_like(nets[part], nets[name], f"net[{name!r}]", f"net[{part!r}]")
        nets[name] = jax.tree.map(partial(following, part), target, nets[part])
    return nets


def as_models(nets: PyTree, objective: Objective) -> PyTree:
    """The inputs of a loss's one net are scaled on the host. An objective's models do it."""
    return _as_models(nets, on_host if isinstance(objective, Supervised) else for_objective)


def as_callers_models(nets: PyTree) -> PyTree:
    """With only weights as the models' leaves."""
    return _as_models(nets, for_caller)


def _as_models(nets: PyTree, as_model: Callable[[Net], Model]) -> PyTree:
    def convert(node: Leaf | StackedNets) -> PyTree:
        if isinstance(node, StackedNets):
            return stack_models(list(map(convert, node)))
        if isinstance(node, Net):
            return as_model(node)
        return node if is_key(node) else cast(node, _on_device(node))

    return jax.tree.map(convert, nets, is_leaf=is_stacked)


def map_nets(function: Callable[[Net], PyTree], nets: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: function(leaf) if isinstance(leaf, Net) else leaf, nets)


def without_weights(nets: PyTree) -> PyTree:
    """The same layers and names, which take no memory to speak of."""
    return map_nets(
        lambda net: net._with_trusted_weights(tuple(map(without_numbers, net.weights))), nets
    )


def encoding_of(nets: PyTree) -> Encoding:
    """Only a lone net's encoding applies to a trainer's data."""
    return nets._encoding if isinstance(nets, Net) else NO_ENCODING


def nets_in(tree: PyTree) -> list[Net]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Net)]


def has_scaling(nets: PyTree) -> bool:
    return any(net._encoding.scaling for net in nets_in(nets))


def units_of(nets: PyTree) -> TreeUnits:
    """Those of each model. A stacked one is trained in the units of its first member."""
    of_each_model = map(nets_in, jax.tree.leaves(nets, is_leaf=is_stacked))
    return TreeUnits.of([own[0]._encoding.units for own in of_each_model if own])


def with_leaves(tree: PyTree, leaves: list[PyTree]) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


class Snapshots:
    """From the vectors of packed models on the host to `nets` with those numbers.

    Nothing is copied, and a net's weights are cut out only when they are first needed. So an RL
    loop that acts with one part pays next to nothing for the others.
    """

    def __init__(self, nets: PyTree, layout: Layout) -> None:
        self._nets, self._layout = nets, layout
        self._structure: Any = jax.tree.structure(nets)
        self._assignable = assignable(nets)
        self._makers: list[Callable[[Vectors], PyTree]] = []
        numbered = layout.structure.unflatten(range(len(layout.slots)))
        jax.tree.map(self._add, numbered, nets, is_leaf=is_model)

    def are_for(self, nets: PyTree, layout: Layout) -> bool:
        if layout is not self._layout and layout == self._layout:
            self._layout = layout  # The next state will have this one, which is quicker to tell.
        return nets is self._nets and layout is self._layout

    def __call__(self, vectors: Vectors) -> PyTree:
        if isinstance(self._nets, Net):
            # An editor finds from this annotation that `Trainer.net` is a `Net`.
            net: Net = self._makers[0](vectors)
            return net
        return self._structure.unflatten([make(vectors) for make in self._makers])

    def _add(self, numbered: PyTree, given: Leaf | StackedNets) -> None:
        if isinstance(given, Net | StackedNets):
            for member, net in enumerate([given] if isinstance(given, Net) else given.nets()):
                self._makers.append(self._maker_of(net, numbered.params, member))
        else:
            slot = self._layout.slots[numbered]
            # NNX would write into a NumPy array, where it replaces one of JAX's.
            is_assignable = self._assignable[len(self._makers)]
            convert: Any = jax.device_put if is_assignable else partial(_as_given, given=given)
            self._makers.append(lambda vectors: convert(slot.cut(vectors[slot.vector])))

    def _maker_of(self, net: Net, numbers: Params, member: int) -> Callable[[Vectors], Net]:
        each = {}
        for module, arrays in to_params(net.layers, net.weights).items():
            for name, array in arrays.items():
                slot = self._layout.slots[numbers[module][name]]
                each[module, name] = slot.vector, slot.start + member * array.size, array.shape
        # A net that is kept must not keep the vectors of the others.
        places, used = Places(len(net.layers), each), {vector for vector, *_ in each.values()}
        return lambda given: net._with_trusted_weights(Uncut(places, {i: given[i] for i in used}))


def _as_given(now: AnyArray, given: AnyArray) -> AnyArray:
    """An array of the tree in its own dtype, and while it is unchanged with all its digits."""
    if now.dtype == given.dtype:
        return now if is_key(now) else np.asarray(now)
    return read_only(np.where(now == cast(given, now.dtype), given, now), given.dtype)


def _on_device(array: AnyArray) -> DType:
    """The dtype that JAX holds an array in, which has at most 32 bits."""
    return np.dtype(f"{array.dtype.kind}4") if array.dtype.itemsize > 4 else array.dtype


def replaced(old: PyTree, given: PyTree, rule: UpdateRule) -> PyTree:
    """A trainer's tree with the numbers and the scaling of the given one. It keeps its names."""
    new = as_nets(given, is_tree=not isinstance(rule.objective, Supervised))
    new = _with_own_arrays(new, rule)
    if type(new) is dict and new.keys() >= rule.targets.keys():
        new = with_targets(new, rule.targets)
    new = _built_like(old, new, "net", "the trainer's")
    new = jax.tree.map_with_path(_taking_over, old, _with_matched_targets(new, rule))
    _check_stacks(new)
    return new


def with_part(old: PyTree, part: str, given: PyTree, rule: UpdateRule) -> PyTree:
    """`replaced`, for just one part. Its target becomes a new copy."""
    if type(old) is not dict:
        raise InputError("reset is for a part of a dict of nets. Make a new Trainer instead.")
    parts = [name for name in old if name not in rule.target_names]
    check_names("reset", [part], parts, "part of the tree, other than a target")
    target = target_of(part) if part in rule.targets else None
    return replaced(old, {k: own for k, own in old.items() if k != target} | {part: given}, rule)


def _taking_over(path: tuple[object, ...], old: Leaf, new: Leaf) -> Leaf:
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


def _built_like(model: PyTree, given: PyTree, name: str, model_name: str) -> PyTree:
    """The given tree, stacked just where its model is. A list and a stack are interchangeable."""

    def as_lists(node: PyTree) -> PyTree:
        return list(map(as_lists, node)) if is_stacked(node) else node

    lists, given_lists = jax.tree.map(as_lists, (model, given), is_leaf=is_stacked)
    _check_alike(lists, given_lists, name, model_name)
    return with_leaves(model, jax.tree.leaves(given))


def _check_alike(model: PyTree, given: PyTree, name: str, model_name: str) -> None:
    """Refuse a tree that differs from its model in more than numbers, names and scaling."""
    structure: Any = jax.tree.structure(model)
    same_structure = structure == jax.tree.structure(given)
    outlines = [list(map(_outline, jax.tree.leaves(tree))) for tree in (model, given)]
    if same_structure and outlines[0] == outlines[1]:
        return
    wanted, found = (
        {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
        for tree in (model, given)
    )
    if not same_structure:
        absent = [f"lacks {place}" for place in wanted if place and place not in found]
        extra = [f"also has {place}" for place in found if place and place not in wanted]
        other = "has other containers, or a module with another mode, setting or function"
        difference = [*absent, *extra, other][0]
        raise InputError(
            f"{name} {difference}, but must be built like {model_name}: {quote(model)}."
        )
    for place, leaf in wanted.items():
        if _outline(found[place]) != _outline(leaf):
            raise InputError(
                f"{name}{place} is {_describe(found[place])}, but must be like {model_name}: "
                f"{_describe(leaf)}."
            )


def _outline(leaf: Leaf) -> object:
    if not isinstance(leaf, Net):
        return leaf.shape
    return leaf.sizes[0], [vars(layer) | _UNUSED_OPTIONS for layer in leaf.layers]


def _describe(leaf: Leaf) -> str:
    if isinstance(leaf, Net):
        return f"a net of {leaf.sizes[0]} inputs and {list(leaf.layers)}"
    return f"an array of shape {leaf.shape}"
