"""The `extra` of a checkpoint: a caller's own values, as JSON and arrays, and back."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from mlpfit.base.checks import MAX_NESTING
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Json
from mlpfit.core.packing import is_key
from mlpfit.net.net import Net
from mlpfit.net.stacked import StackedNets
from mlpfit.training import checkpoint_file
from mlpfit.training.checkpoint_file import Arrays, Leaf

_SEQUENCES = {"list": list, "tuple": tuple}
_SCALARS = (type(None), bool, int, float, str)


def encode(extra: object, arrays: Arrays, prefix: str = "extra") -> dict[str, Json]:
    """Its description. Its arrays are put in `arrays`, and NumPy's are not copied."""
    leaves: list[Leaf] = []

    def described(value: Any, place: str, depth: int) -> Json:
        if depth > MAX_NESTING:
            raise InputError(f"extra is nested more than {MAX_NESTING} deep.")
        if type(value) in _SCALARS:
            return value
        if isinstance(value, Mapping):
            for key in value:
                if type(key) not in _SCALARS:
                    raise InputError(f"{place} has the key {quote(key)}, which JSON cannot store.")
            pairs = ((key, own, f"{place}[{quote(key)}]") for key, own in value.items())
            return {"dict": [[key, described(own, at, depth + 1)] for key, own, at in pairs]}
        if type(value) in (list, tuple):
            items = (described(own, f"{place}[{i}]", depth + 1) for i, own in enumerate(value))
            return {type(value).__name__: list(items)}
        if isinstance(value, jax.Array) and is_key(value):
            data = described(jax.random.key_data(value), place, depth)
            return {"key": [str(jax.random.key_impl(value)), data]}
        is_array = isinstance(value, np.ndarray | np.generic | jax.Array)
        has_nets = isinstance(value, Net | StackedNets)
        if not has_nets and (not is_array or isinstance(value, np.ma.MaskedArray)):
            raise InputError(
                f"{place} is a {type(value).__name__}, but a checkpoint holds no pickle. Give "
                "dicts, lists and tuples of arrays, nets, numbers, text and None. A NumPy "
                "generator's state is rng.bit_generator.state."
            )
        if not has_nets:
            checkpoint_file.check_dtype(value.dtype, place)
        leaves.append(value)
        return {"scalar" if isinstance(value, np.generic) else "leaf": len(leaves) - 1}

    tree = described(extra, "extra", 0)
    return {"tree": tree, "leaves": checkpoint_file.store(leaves, arrays, prefix)}


def decode(description: dict[str, Json], arrays: Arrays, prefix: str = "extra") -> Any:
    leaves: list[Any] = checkpoint_file.restore(description["leaves"], arrays, prefix)

    def built(node: Json) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        match kind:
            case "dict":
                return {key: built(own) for key, own in content}
            case "key":
                return jax.random.wrap_key_data(built(content[1]), impl=content[0])
            case "leaf":
                return leaves[content]
            case "scalar":
                return leaves[content][()]
        return _SEQUENCES[kind](map(built, content))

    return built(description["tree"])
