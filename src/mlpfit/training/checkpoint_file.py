"""The file of a checkpoint: safetensors, with a JSON description and a checksum in its header.

`mlpfit.training.checkpoint` says what a trainer keeps in one. Its nets can be read without JAX.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from mlpfit.base.errors import InputError, quote
from mlpfit.base.files import parse_json
from mlpfit.base.types import AnyArray, Json
from mlpfit.net import mlpjson
from mlpfit.net.net import Net
from mlpfit.net.stacked import StackedNets

VERSION = 3
"""The newest that is read. A checkpoint is written as the oldest that can hold it."""
_BLOCK = 2**18
Arrays = dict[str, AnyArray]
Leaf = Net | StackedNets | AnyArray


def to_bytes(description: dict[str, Json], arrays: Arrays) -> bytes:
    text = json.dumps(description)
    # safetensors writes an array's memory as it lies, which scrambles a transposed one.
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    listed = ((name, array.shape, [array]) for name, array in sorted(arrays.items()))
    return safetensors.numpy.save(arrays, {"mlpfit": text, "sha256": _digest(text, listed)})


def store(leaves: Sequence[Leaf], arrays: Arrays, prefix: str = "net") -> list[Json]:
    """Move the leaves' numbers into `arrays`, and give what is left of each net's MlpJson."""
    documents: list[Json] = []
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, StackedNets):
            documents.append(store(leaf, arrays, f"{prefix}/{i}"))
        elif isinstance(leaf, Net):
            documents.append(mlpjson.encode(leaf))
            for place, holder, key in mlpjson.vector_places(documents[-1]):
                arrays[f"{prefix}/{i}/{place}"] = holder.pop(key)
        else:
            documents.append(None)
            arrays[f"{prefix}/{i}"] = np.asarray(leaf)
    return documents


def restore(documents: list[Json], arrays: Arrays, prefix: str = "net") -> list[Leaf]:
    """The leaves that `store` was given."""
    leaves: list[Leaf] = []
    for i, document in enumerate(documents):
        if isinstance(document, list):
            leaves.append(StackedNets(restore(document, arrays, f"{prefix}/{i}")))
        elif document is None:
            leaves.append(arrays[f"{prefix}/{i}"])
        else:
            for place, holder, key in mlpjson.vector_places(document):
                holder[key] = arrays[f"{prefix}/{i}/{place}"]
            leaves.append(Net.from_json(document))
    return leaves


@contextmanager
def blaming_damage() -> Iterator[None]:
    """A block that takes a description's form on trust."""
    try:
        yield
    except InputError:
        raise
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError, AttributeError) as e:
        raise InputError(
            f"This is not a checkpoint, or it is damaged ({e!r}). mlpfit.load opens other nets."
        ) from None


def read(file: Path, is_wanted: Callable[[str], bool]) -> tuple[dict[str, Json], Arrays]:
    """The description, and the arrays whose names are wanted, once the whole file is checked."""
    file.open("rb").close()  # For Python's own error, if it cannot be opened.
    while True:
        # It is opened twice, so that what checking has read is let go before any array is kept.
        with safetensors.safe_open(file, "numpy") as stored:
            header = stored.metadata() or {}
            description = _description(header)
            listed = (_in_blocks(stored, name) for name in sorted(stored.offset_keys()))
            if header.get("sha256") != _digest(header["mlpfit"], listed):
                raise InputError("The checkpoint is damaged: its checksum does not match.")
        with safetensors.safe_open(file, "numpy") as stored:
            if stored.metadata() == header:  # If not, a save has come between.
                names = filter(is_wanted, stored.offset_keys())
                return description, {name: stored.get_tensor(name) for name in names}


def read_net(file: Path) -> Net:
    with blaming_damage():
        description, arrays = read(file, lambda name: name.startswith("net/"))
        leaves = restore(description["leaves"], arrays)
        nets = StackedNets(leaf for leaf in leaves if isinstance(leaf, Net | StackedNets)).nets()
        if len(nets) != 1:
            tree = description["tree"]
            parts = [key for key, _ in tree.get("dict", ())] if isinstance(tree, dict) else []
            named = f" (in the parts {quote(parts)})" if parts else ""
            raise InputError(
                f"The checkpoint holds {len(nets)} nets{named}, but load gives one. "
                "Trainer.load(path, ...).net has the whole tree."
            )
    return nets[0]


def _description(header: dict[str, str]) -> dict[str, Json]:
    if "mlpfit" not in header:
        raise InputError(
            "This is a safetensors file, but not a checkpoint of mlpfit's. It has weights but no "
            "layers. Load it into its model, and pass that to Net.from_torch or Net.from_flax."
        )
    description = parse_json(header["mlpfit"])
    if description["version"] not in range(1, VERSION + 1):
        raise InputError(
            f"The checkpoint has version {quote(description['version'])}, but this release reads "
            f"up to version {VERSION}. Upgrade mlpfit."
        )
    return description


_Listed = tuple[str, Sequence[int], Iterable[AnyArray]]
"""An array's name, its shape, and its numbers in one block or more."""


def _in_blocks(stored: Any, name: str) -> _Listed:
    array = stored.get_slice(name)
    shape = array.get_shape()
    if len(shape) != 1 or shape[0] <= _BLOCK:  # An optimizer's state is one vector.
        return name, shape, [stored.get_tensor(name)]
    starts = range(0, shape[0], _BLOCK)
    return name, shape, (array[start : min(start + _BLOCK, shape[0])] for start in starts)


def _digest(description: str, arrays: Iterable[_Listed]) -> str:
    digest = hashlib.sha256(description.encode())
    for name, shape, blocks in arrays:
        for i, block in enumerate(blocks):
            if i == 0:
                digest.update(f"{name} {block.dtype} {tuple(shape)}".encode())
            digest.update(block.tobytes())
    return digest.hexdigest()
