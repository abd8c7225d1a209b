"""The tensors that a weights manifest lists."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mlpfit.base.arrays import MAX_RANK, checked
from mlpfit.base.checks import choice, count, finite
from mlpfit.base.errors import InputError, quote
from mlpfit.base.files import check_weight_bytes
from mlpfit.base.types import AnyArray, DType, Floats, Shape
from mlpfit.formats.beside import file_in
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.keras.steps import as_key

_STORED = {"float32": "<f4", "int32": "<i4", "float16": "<f2", "uint8": "u1", "uint16": "<u2"}


class Tensors:
    """A model's weights by name. Each can be taken once, so that what is left over shows."""

    def __init__(self, manifest: Cursor, folder: Path) -> None:
        self._left: dict[str, Floats] = {}
        self._by_ending: dict[str, list[str]] = {}
        self._folder = folder
        self._bytes = 0
        for group in manifest.items():
            for name, tensor in self._read_group(group):
                name = as_key(name) or name
                if name in self._left:
                    raise InputError(f"{manifest.place} lists {quote(name)} twice.")
                self._left[name] = tensor
                # Keras 3 puts the model's name in front: sequential/dense/kernel.
                self._by_ending.setdefault("/".join(name.split("/")[-2:]), []).append(name)

    @property
    def are_from_keras_file(self) -> bool:
        """Whether they are named by their place in it, and not by their layer's name."""
        return any(map(as_key, self._left))

    def take(self, name: str, shape: Shape | None = None) -> Floats:
        matches = [name] if name in self._left else self._by_ending.get(name, [])
        if name.endswith(("/mean", "/variance")) and not matches:  # Keras 2 leaves their layer out.
            matches = [name.rpartition("/")[2]]
        if len(matches) != 1 or matches[0] not in self._left:
            raise InputError(f"weightsManifest must list {quote(name)} once, for one layer.")
        tensor = self._left.pop(matches[0])
        if shape is not None and tensor.shape != shape:
            raise InputError(f"{quote(name)} has shape {tensor.shape}, but its layer is {shape}.")
        return tensor

    def check_all_taken(self) -> None:
        # A `Normalization` also stores the number of rows that it has seen.
        left = [name for name in self._left if name.rpartition("/")[2] != "count"]
        if left:
            raise InputError(f"The weights {quote(left)} belong to no dense layer.")

    def _read_group(self, group: Cursor) -> Iterator[tuple[str, Floats]]:
        entries = [(entry, *_layout(entry)) for entry in group["weights"].items()]
        files = [file_in(self._folder, path) for path in group["paths"].items()]
        wanted = sum(math.prod(shape) * dtype.itemsize for _, shape, dtype in entries)
        found = sum(file.stat().st_size for file in files)
        if found != wanted:
            raise InputError(
                f"The files {quote(group['paths'].value)} hold {found:,} bytes, but the weights "
                f"that {group.place} lists take {quote(wanted)}."
            )
        self._bytes += wanted
        check_weight_bytes(self._bytes)
        content = b"".join(file.read_bytes() for file in files)
        if len(content) != found:
            raise InputError(f"The files {quote(group['paths'].value)} changed as they were read.")
        start = 0
        for entry, shape, dtype in entries:
            values = np.frombuffer(content, dtype, math.prod(shape), start)
            start += values.nbytes
            if entry.get("group").value != "optimizer":
                name = entry["name"].text().removesuffix(":0")
                yield name, checked(_dequantized(values, entry).reshape(shape), quote(name))


def _layout(entry: Cursor) -> tuple[Shape, DType]:
    sizes = entry["shape"].items()
    shape = tuple(size.read(count) for size in sizes[:MAX_RANK])
    is_sound = shape == (0,) or all(0 < size < 2**31 for size in shape)
    if len(sizes) > MAX_RANK or not is_sound:
        raise entry["shape"].fault("which is not the shape of a weight")
    stored = (entry.get("quantization") or entry)["dtype"]
    return shape, np.dtype(_STORED[choice(stored.value, stored.place, _STORED)])


def _dequantized(values: AnyArray, entry: Cursor) -> AnyArray:
    if values.dtype.kind != "u":
        return values
    scale, least = (entry["quantization"][key].read(finite) for key in ("scale", "min"))
    return values.astype(float) * scale + least
