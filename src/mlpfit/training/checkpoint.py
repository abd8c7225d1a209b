"""What a trainer keeps in a checkpoint. `mlpfit.training.checkpoint_file` has the file itself."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from mlpfit.base.arrays import FLOAT32
from mlpfit.base.checks import count
from mlpfit.base.errors import InputError, quote
from mlpfit.base.files import about, as_path
from mlpfit.base.saving import Content
from mlpfit.base.types import FilePath, Json, PyTree
from mlpfit.core import resting
from mlpfit.core.leaves import weights_in
from mlpfit.core.model import is_net
from mlpfit.core.objectives import Custom, Part
from mlpfit.core.optimizers import has_own_rate
from mlpfit.core.packing import is_key
from mlpfit.core.rule import UpdateRule, functions_in, is_by_part, of_part, with_targets
from mlpfit.core.update import State, with_evaluation_weights
from mlpfit.core.weights import has_iterates, is_iterate
from mlpfit.net import mlpjson
from mlpfit.net.net import Net
from mlpfit.net.stacked import StackedNets, is_stacked
from mlpfit.training import checkpoint_file
from mlpfit.training import extra as extras
from mlpfit.training.checkpoint_file import Arrays
from mlpfit.training.feed.shuffling import Shuffler
from mlpfit.training.history import History, from_stored, to_stored
from mlpfit.training.nets import has_scaling
from mlpfit.training.scaling import Measurement
from mlpfit.training.states import filled, flattened

_CONTAINERS = {"dict": dict, "list": list, "tuple": tuple}


def encode(
    nets: PyTree,
    rule: UpdateRule,
    state: State,
    shuffler: Shuffler,
    history: History,
    measured: Measurement | None,
    extra: object,
) -> Content:
    """`nets` have the state's weights."""
    arrays: Arrays = {"step": state.step, "key": state.key}
    arrays["shuffle"] = np.array(shuffler.seed, np.uint32)
    past, curves = to_stored(history)
    arrays |= {f"history/{i}": curve for i, curve in enumerate(curves)}
    trained_parts = rule.trained_parts(nets)
    opt_state, latest = resting.apart(state.opt_state, trained_parts)
    arrays |= _optimizer_vectors(opt_state) | {f"parts/{key}": own for key, own in latest.items()}
    leaves = jax.tree.leaves(nets, is_leaf=is_stacked)
    keys = {i: str(jax.random.key_impl(a)) for i, a in enumerate(leaves) if is_key(a)}
    numbers = [jax.random.key_data(a) if i in keys else a for i, a in enumerate(leaves)]
    documents = checkpoint_file.store(numbers, arrays)
    given = rule.options()
    functions = [name for name, value in given.items() if functions_in(value)]
    options = {name: value for name, value in given.items() if name not in functions}
    if is_by_part(each := given["optimizer"]):
        options["optimizer"] = {part: own for part, own in each.items() if not functions_in(own)}
    additions = {
        **({"keys": list(keys.items())} if keys else {}),
        **({"was_divided": True} if rule.was_divided else {}),
        **({} if extra is None else {"extra": extras.encode(extra, arrays)}),
    }
    has_scaled_models = isinstance(rule.objective, Custom) and has_scaling(nets)
    least_version = 2 if rule.parts_named or rule.logged or has_scaled_models else 1
    dtypes = {leaf.dtype for leaf in jax.tree.leaves(nets) if not isinstance(leaf, Net)}
    if (
        additions
        or "optimizer" in rule.parts_named
        or has_iterates(state.opt_state)
        or dtypes - {FLOAT32}
        or any(map(is_stacked, leaves))
        or len(jax.tree.leaves(weights_in(nets))) < len(jax.tree.leaves(nets))
    ):
        least_version = 3
    of_nets = [mlpjson.our_section(own)["version"] for own in documents if isinstance(own, dict)]
    description = {
        "version": max([least_version, *of_nets]),
        "leaves": documents,
        "tree": _skeleton(nets),
        "options": options,
        "functions": functions,
        "epoch": shuffler.epoch,
        **({"parts": trained_parts} if trained_parts else {}),
        **({"scale": measured.to_json()} if measured else {}),
        "history": past,
        **additions,
    }
    return partial(checkpoint_file.write, description, arrays)


@dataclass(frozen=True)
class Checkpoint:
    """What a checkpoint file holds, ready to make a trainer of."""

    version: int
    nets: PyTree
    options: dict[str, Any]
    """Those of `Trainer`: the stored ones, overridden by the caller's."""
    shuffler: Shuffler
    history: History
    measured: Measurement | None
    arrays: Arrays
    stored_rate: Json
    """The number that it was saved with, or a dict of them, or None."""
    parts: list[str]
    """Those with an optimizer state of their own, in the order that they were updated."""
    was_divided: bool
    extra: Any

    def has_new_rate(self, part: Part) -> bool:
        """Whether the caller has overridden the number that a part was saved with."""
        stored = of_part(self.stored_rate, part)
        return stored is not None and of_part(self.options.get("lr", stored), part) != stored

    def check_parts(self, parts: list[str]) -> None:
        def describe(names: list[str]) -> str:
            return f"an optimizer for each of {quote(names)}" if names else "one optimizer"

        if parts != self.parts:
            raise InputError(
                f"The checkpoint has {describe(self.parts)}, but these options give "
                f"{describe(parts)}. Pass the parts that it was saved with, in the same order."
            )

    def fill(self, fresh: State, rule: UpdateRule) -> State:
        """A new trainer's state, with the stored numbers in it."""
        opt_state, blanks = resting.apart(fresh.opt_state, self.parts)
        state = self._with_optimizer(fresh._replace(opt_state=opt_state), rule)
        latest = {key: self.arrays.get(f"parts/{key}", blank) for key, blank in blanks.items()}
        if _kinds(latest) != _kinds(blanks):
            raise InputError("The checkpoint is damaged: a part's latest figures do not fit.")
        return state._replace(opt_state=state.opt_state | latest) if latest else state

    def _with_optimizer(self, fresh: State, rule: UpdateRule) -> State:
        if self.version >= 3 or not has_iterates(fresh.opt_state):
            return self._filled(fresh)
        # Before version 3 the nets held the optimizer's iterate, which `fresh` has taken from them.

        def bare(node: PyTree) -> PyTree:
            return node.state if is_iterate(node) else node

        def refilled(node: PyTree, stored: PyTree) -> PyTree:
            return node._replace(state=stored) if is_iterate(node) else stored

        old = fresh.opt_state
        state = self._filled(fresh._replace(opt_state=jax.tree.map(bare, old, is_leaf=is_iterate)))
        opt_state = jax.tree.map(refilled, old, state.opt_state, is_leaf=is_iterate)
        return with_evaluation_weights(rule, state._replace(opt_state=opt_state))

    def _filled(self, fresh: State) -> State:
        wanted = {"step": fresh.step, "key": fresh.key, **_optimizer_vectors(fresh.opt_state)}
        found = {k: v for k, v in self.arrays.items() if k in wanted or k.startswith("optimizer/")}
        if _kinds(found) != _kinds(wanted):
            raise InputError(
                f"The checkpoint holds the state {_kinds(found)}, but this optimizer has "
                f"{_kinds(wanted)}. Pass the optimizer that it was saved with."
            )
        vectors = {name.removeprefix("optimizer/"): vector for name, vector in found.items()}
        return State(fresh.model, filled(fresh.opt_state, vectors), found["step"], found["key"])


def read(path: FilePath, given: Mapping[str, Any]) -> Checkpoint:
    file = as_path(path)
    with about(file), checkpoint_file.blaming_damage():
        return _decode(*checkpoint_file.read(file, lambda name: True), dict(given))


def _decode(description: dict[str, Json], arrays: Arrays, given: dict[str, Any]) -> Checkpoint:
    if "seed" in given:
        raise InputError("A checkpoint carries on its own random state, so it takes no seed.")
    missing = [name for name in description["functions"] if name not in given]
    if missing:
        forms = dict.fromkeys(missing, "...")
        if "optimizer" in missing and "optimizer" in (stored := description["options"]):
            parts = (part for part in description["parts"] if part not in stored["optimizer"])
            forms["optimizer"] = f"{{{', '.join(f'{quote(part)}: ...' for part in parts)}}}"
        again = ", ".join(f"{name}={form}" for name, form in forms.items())
        raise InputError(f"Functions are not stored. Pass them again: Trainer.load(path, {again}).")
    leaves = checkpoint_file.restore(description["leaves"], arrays)
    for i, kind in description.get("keys", ()):
        leaves[i] = jax.random.wrap_key_data(leaves[i], impl=kind)
    like = given.pop("net") if "net" in given else _from_skeleton(description["tree"])
    if type(like) is dict:
        like = with_targets(like, description["options"].get("targets", ()))
    structure: Any = jax.tree.structure(like, is_leaf=lambda node: is_net(node) or is_stacked(node))
    if structure.num_leaves != len(leaves):
        raise InputError(f"net has {structure.num_leaves} parts, but {len(leaves)} are stored.")
    nets = structure.unflatten(leaves)
    _check_names(nets, description["tree"])
    past = description["history"]
    curves = [arrays[f"history/{i}"] for i in range(len(past["keys"]))]
    parts = description.get("parts", [])
    options = _overridden(description["options"], given, parts)
    return Checkpoint(
        description["version"],
        nets,
        options,
        Shuffler(arrays["shuffle"].tolist(), count(description["epoch"], "epoch")),
        from_stored(past, curves),
        Measurement.from_json(description["scale"]) if "scale" in description else None,
        arrays,
        stored_rate=description["options"].get("lr"),
        parts=parts,
        was_divided="was_divided" in description,
        extra=extras.decode(description["extra"], arrays) if "extra" in description else None,
    )


def _check_names(nets: PyTree, skeleton: Json) -> None:
    """Refuse a tree whose leaves are not named as the stored ones, which fill it in order."""
    stored, found = (
        ["/".join(map(str, path)) for path in checkpoint_file.leaf_paths(own)]
        for own in (skeleton, _skeleton(nets))
    )
    # In an older file, a container that is code counts as one leaf.
    for old, new in zip(stored, found, strict=True) if len(stored) == len(found) else ():
        if old and not f"{new}/".startswith(f"{old}/"):
            raise InputError(f"net has {quote(new)} where the checkpoint has {quote(old)}.")


def _overridden(stored: dict[str, Json], given: dict[str, Any], parts: list[str]) -> dict[str, Any]:
    """A dict by part changes just the parts that it names, as when `trainer.lr` is set."""
    options = stored | given
    for name in "lr", "clip_norm", "targets", "every":
        old, new = stored.get(name), options.get(name)
        if isinstance(new, Mapping) and old is not None:
            old_by_part = old if isinstance(old, dict) else dict.fromkeys(parts, old)
            options[name] = old_by_part | dict(new)
        elif name == "lr" and isinstance(old, dict):
            options[name] = dict.fromkeys(old, new)
        elif name == "targets" and new is None:  # They are in the tree, and would stand still.
            options[name] = old
    return options | _for_optimizer(stored, given, parts) if "optimizer" in given else options


def _for_optimizer(
    stored: dict[str, Json], given: dict[str, Any], parts: list[str]
) -> dict[str, Any]:
    """What the option `optimizer` overrides. One that brings a rate loses the stored one."""
    old, new = stored.get("optimizer", {}), given["optimizer"]
    if not is_by_part(new):
        return {"lr": None} if has_own_rate(new) and "lr" not in given else {}
    options = {"optimizer": (old if is_by_part(old) else dict.fromkeys(parts, old)) | dict(new)}
    if "lr" not in given and any(map(has_own_rate, new.values())):
        others = (part for part in parts if not has_own_rate(new.get(part)))
        rates = {part: of_part(stored.get("lr"), part) for part in others}
        options["lr"] = {part: lr for part, lr in rates.items() if lr is not None} or None
    return options


def _skeleton(tree: PyTree) -> Json:
    """The containers of a tree, as JSON. A leaf is "leaf", and what JSON cannot build "other"."""
    if type(tree) is dict and all(type(key) in (str, int) for key in tree):
        return {"dict": [[key, _skeleton(value)] for key, value in tree.items()]}
    if type(tree) in (list, tuple):
        return {type(tree).__name__: [_skeleton(value) for value in tree]}
    if tree is None:
        return None
    if isinstance(tree, Net | StackedNets | np.ndarray | jax.Array):
        return "leaf"
    name = partial(jax.tree_util.keystr, simple=True, separator="/")
    leaves = jax.tree.leaves_with_path(tree, is_leaf=is_stacked)
    return {"other": [[name(path), "leaf"] for path, _ in leaves]}


def _from_skeleton(skeleton: Json) -> PyTree:
    if skeleton == "other" or (isinstance(skeleton, dict) and "other" in skeleton):
        raise InputError(
            "The tree has containers that are code. Pass one of the same structure: "
            "Trainer.load(path, net=...)."
        )
    if not isinstance(skeleton, dict):
        return skeleton
    ((kind, items),) = skeleton.items()
    if kind == "dict":
        return {key: _from_skeleton(value) for key, value in items}
    return _CONTAINERS[kind](map(_from_skeleton, items))


def _optimizer_vectors(opt_state: PyTree) -> Arrays:
    return {f"optimizer/{dtype}": vector for dtype, vector in flattened(opt_state).items()}


def _kinds(arrays: Arrays) -> dict[str, str]:
    return {name: f"{array.dtype}{list(array.shape)}" for name, array in sorted(arrays.items())}
