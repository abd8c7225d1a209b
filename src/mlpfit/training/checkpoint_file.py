"""The file of a checkpoint: safetensors, with a JSON description and a checksum in its header.

`mlpfit.training.checkpoint` says what a trainer keeps in one, whose nets can be read without JAX.
`mlpfit.training.sweep.checkpoint` says what a sweep does.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors

from mlpfit.base.errors import InputError, listed, quote
from mlpfit.base.files import parse_json
from mlpfit.base.types import AnyArray, DType, Json
from mlpfit.net import mlpjson
from mlpfit.net.net import Net
from mlpfit.net.stacked import StackedNets

VERSION = 3
"""The newest that is read. A checkpoint is written as the oldest that can hold it."""
_BLOCK = 2**18
"""The numbers that are written or checked at a time."""
_MAX_HEADER_BYTES = 100_000_000
"""safetensors reads no longer one."""
_DTYPES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{"bool": "BOOL", "bfloat16": "BF16", "complex64": "C64"},
}
Arrays = dict[str, AnyArray]
Leaf = Net | StackedNets | AnyArray


def check_dtype(dtype: DType, place: str) -> None:
    if dtype.name not in _DTYPES:
        raise InputError(
            f"{place} has dtype {dtype}, but a checkpoint holds arrays of {', '.join(_DTYPES)}."
        )


def write(description: dict[str, Json], arrays: Arrays, file: BinaryIO) -> None:
    """Write block by block, and take the checksum of just what is written.

    So no array is copied, and one that another thread is filling still gives a file that opens. The
    library's writer could not do that, and it puts the keys of its header in a random order.
    """
    text, entries, end = json.dumps(description), {}, 0
    arrays = {name: np.asarray(arrays[name]) for name in sorted(arrays)}
    for name, array in sorted(arrays.items(), key=lambda pair: -pair[1].itemsize):  # To be aligned.
        check_dtype(array.dtype, name)
        start, end = end, end + array.nbytes
        code = _DTYPES[array.dtype.name]
        entries[name] = {"dtype": code, "shape": array.shape, "data_offsets": [start, end]}
    digest = hashlib.sha256(text.encode())

    def header() -> bytes:
        ours = {"mlpfit": text, "sha256": digest.hexdigest()}
        content = json.dumps({"__metadata__": ours, **entries}, separators=(",", ":")).encode()
        content += b" " * (-len(content) % 8)
        return len(content).to_bytes(8, "little") + content

    if (size := len(header())) > _MAX_HEADER_BYTES:
        raise InputError(
            f"The checkpoint's description takes {size:,} bytes, but the limit is "
            f"{_MAX_HEADER_BYTES:,}. In extra, give a few large arrays in place of long lists."
        )
    for name, array in arrays.items():
        digest.update(_title(name, array.dtype, array.shape))
        file.seek(size + entries[name]["data_offsets"][0])
        flags: Any = ["external_loop", "buffered", "zerosize_ok"]
        dtypes = [array.dtype if array.dtype.isnative else array.dtype.newbyteorder()]
        for block in np.nditer(array, flags, op_dtypes=dtypes, order="C", buffersize=_BLOCK):
            content = np.asarray(block).tobytes()
            digest.update(content)
            file.write(content)
    file.seek(0)
    file.write(header())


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


def read(
    file: Path, is_wanted: Callable[[str], bool], *, of_sweep: bool = False
) -> tuple[dict[str, Json], Arrays]:
    """The description, and the arrays whose names are wanted, once the whole file is checked."""
    file.open("rb").close()  # For Python's own error, if it cannot be opened.
    with safetensors.safe_open(file, "numpy", backend="pread") as stored:  # A map would stay held.
        header = stored.metadata() or {}
        description, arrays = _description(header), {}
        if "sweep" in description and not of_sweep:
            raise InputError(
                "This is the checkpoint of a sweep. For its nets, make that call of fit_many again."
            )
        if of_sweep and "sweep" not in description:
            raise InputError("This is the checkpoint of a Trainer, and not of a sweep.")
        digest = hashlib.sha256(header["mlpfit"].encode())
        for name in sorted(stored.offset_keys()):
            if stored.get_slice(name).get_dtype() == "BF16":
                import ml_dtypes  # noqa: F401 (it teaches NumPy that dtype)
            array = stored.get_tensor(name)
            digest.update(_title(name, array.dtype, array.shape))
            digest.update(array.reshape(-1).view(np.uint8))
            if is_wanted(name):
                arrays[name] = array
            del array  # Before the next is read.
    if header.get("sha256") != digest.hexdigest():
        raise InputError("The checkpoint is damaged: its checksum does not match.")
    return description, arrays


def read_net(file: Path, part: str | None) -> Net:
    """The one net of the tree, or of a part. A net among several is named as in "critics/0"."""
    with blaming_damage():
        description, arrays = read(file, lambda name: name.startswith("net/"))
        leaves = restore(description["leaves"], arrays)
        paths = list(leaf_paths(description["tree"]))
    if len(paths) != len(leaves):  # In an older file, a container that is code counts as one leaf.
        paths = [()] * len(leaves)
    nets = [pair for path, leaf in zip(paths, leaves, strict=True) for pair in _nets_in(leaf, path)]
    found = [net for name, net in nets if part is None or f"{name}/".startswith(f"{part}/")]
    if len(found) == 1:
        return found[0]
    names = [name for name, _ in nets if name]
    advice = f"part can be one of {listed(names)}. " if names else ""
    holder = "The checkpoint" if part is None else f"Under {quote(part)}, the checkpoint"
    raise InputError(
        f"{holder} holds {len(found)} nets, but load gives one. {advice}"
        "Trainer.load(path, ...).net has all that it holds."
    )


def leaf_paths(skeleton: Json, path: tuple[object, ...] = ()) -> Iterator[tuple[object, ...]]:
    """The keys that lead to each leaf of a tree, as `checkpoint` describes it."""
    if isinstance(skeleton, dict):
        ((kind, items),) = skeleton.items()
        for key, inner in enumerate(items) if kind in ("list", "tuple") else items:
            yield from leaf_paths(inner, (*path, key))
    elif skeleton is not None:
        yield path


def _nets_in(leaf: Leaf, path: tuple[object, ...]) -> Iterator[tuple[str, Net]]:
    if isinstance(leaf, Net):
        yield "/".join(map(str, path)), leaf
    elif isinstance(leaf, StackedNets):
        for i, member in enumerate(leaf):
            yield from _nets_in(member, (*path, i))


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


def _title(name: str, dtype: DType, shape: Sequence[int]) -> bytes:
    """What the checksum has before an array's bytes."""
    return f"{name} {dtype.name} {tuple(shape)}".encode()
