"""What makes a call of `fit_many` the same as another, as a digest for each of its parts."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from importlib.metadata import version
from typing import Any

import jax
import numpy as np

from mlpfit.base.types import PyTree
from mlpfit.core import on_kernel, update
from mlpfit.core.functions import name_of_function
from mlpfit.core.packing import is_key
from mlpfit.net.net import Net
from mlpfit.training.compiling import Program
from mlpfit.training.feed.fields import Dataset, Field
from mlpfit.training.member import Member
from mlpfit.training.nets import as_models, nets_in
from mlpfit.training.sweep.members import Members

_OF_DATA = ("scale", "scale_targets", "class_weight")
_OF_FIT = ("epochs", "shuffle", "drop_last", "patience", "target_loss", "timeout")


def of_call(
    members: Members, given_nets: Sequence[PyTree], context: PyTree, halving: int | None
) -> dict[str, str]:
    """By the name that a refusal gives each part. Functions count only by their names."""
    options = next(iter(members)).options
    rules = [member.rule.options() for member in members]
    parts: dict[str, Any] = {
        "the number of members": len(members),
        "halving": halving,
        "seeds": [known["seed"] for known in members.values()],
        "vary": [known["varied"] for known in members.values()],
        "batch_size": [member.batch_size for member in members],
        **{name: getattr(options, name) for name in _OF_FIT},
        # Their values show in the data and the nets. This only gives a refusal the right name.
        **{name: getattr(options, name) is None for name in _OF_DATA},
        **{name: [own.get(name) for own in rules] for name in rules[0]},
        "context": _of_arrays(jax.tree.leaves(context)),
        **_of_data("", [member.training for member in members]),
        **_of_data("the validation's ", [own.validation for own in members if own.validation]),
        "net": [_of_arrays(jax.tree.leaves(nets)) for nets in given_nets]
        + [list(map(_outline, nets_in(member.nets))) for member in members],
    }
    return {
        name: hashlib.sha256(
            json.dumps(part, default=_as_json, sort_keys=True).encode()
        ).hexdigest()
        for name, part in parts.items()
    }


def of_functions(members: Iterable[Member], context: PyTree, platform: str) -> dict[str, str]:
    """What the caller's functions compute, with all the values that they read, if there are any.

    Only their trace shows that. It is written differently by other releases and for other devices,
    so the digest stands under a key that names those.
    """
    traces: dict[tuple[int, ...], bytes] = {}  # Settings differ in no function but a schedule.
    digest = hashlib.sha256()
    for member in members:
        if member.rule.has_callers_code:
            schedules = tuple(id(schedule.function) for schedule in member.rule.schedules)
            if schedules not in traces:
                traces[schedules] = hashlib.sha256(_trace(member, context).encode()).digest()
            digest.update(traces[schedules])
    if not traces:
        return {}
    releases = (f"{name} {version(name)}" for name in ("mlpfit", "jax", "flax", "optax"))
    return {", ".join([*releases, platform]): digest.hexdigest()}


def _trace(member: Member, context: PyTree) -> str:
    rule, rows = member.rule, min(member.batch_size, len(member.training.rows))

    def first_update(models: PyTree, key: jax.Array, step: jax.Array, *data: PyTree) -> PyTree:
        state = update.start(rule, models, key)._replace(step=step)
        with on_kernel.using(None):
            return update.update(rule, state, data[0], rows, data[1])

    batch = {
        name: jax.ShapeDtypeStruct((rows, *field.shape[1:]), field.dtype)
        for name, field in member.training.fields.items()
    }
    arguments = as_models(member.nets, rule.objective), member.key_data, np.int32(0), batch, context
    lowered, _ = Program(first_update, scope=object()).lower(*arguments)
    return lowered.as_text()


def _of_data(prefix: str, each: Sequence[Dataset]) -> dict[str, list[str]]:
    """The members of a fold share their fields and their rows, so each is read only once."""
    of_field: Callable[[Field], str] = cache(lambda field: _of_blocks(field.shape, field.blocks()))
    different = {id(data.rows): data.rows for data in each}
    of_rows = {
        key: repr(rows) if isinstance(rows, range) else _of_arrays([rows])
        for key, rows in different.items()
    }
    parts: dict[str, list[str]] = {}
    for data in each:
        parts.setdefault(f"{prefix}choice of rows", []).append(of_rows[id(data.rows)])
        for name, field in data.fields.items():
            parts.setdefault(f"{prefix}field {name!r}", []).append(of_field(field))
    return parts


def _of_arrays(leaves: Sequence[Any]) -> str:
    """Of arrays, keys and the weights of nets."""
    arrays: list[Any] = []
    for leaf in leaves:
        if isinstance(leaf, Net):
            arrays += [array for layer in leaf.weights for array in layer.arrays]
        else:
            arrays.append(jax.random.key_data(leaf) if is_key(leaf) else leaf)
    return _of_blocks([np.shape(array) for array in arrays], arrays)


def _of_blocks(shape: object, blocks: Iterable[Any]) -> str:
    digest = hashlib.sha256(repr(shape).encode())
    for block in blocks:
        digest.update(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _outline(net: Net) -> object:
    encoding = net._encoding
    scalings = [own and own.to_json() for own in (encoding.scaling, *encoding.units)]
    return net.sizes, repr(net.layers), encoding.input_names, encoding.output_names, scalings


def _as_json(value: Any) -> object:
    if callable(value):
        return name_of_function(value)
    return value.tolist() if hasattr(value, "tolist") else repr(value)
