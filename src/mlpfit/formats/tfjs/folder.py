"""A model's folder: `model.json`, and the weights that it names, which always belong together."""

import errno
import math
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from mlpfit.base.arrays import MAX_RANK, checked
from mlpfit.base.checks import choice, count, finite
from mlpfit.base.errors import InputError, quote
from mlpfit.base.files import check_weight_bytes, read_json
from mlpfit.base.saving import (
    DRAFT,
    NAME_IN_DRAFT,
    check_writable,
    content_of,
    write_atomically,
    write_in_order,
)
from mlpfit.base.types import DType, Floats, Shape
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.keras.config import as_key

MODEL, WEIGHTS = "model.json", "weights.bin"
_SPARE = re.compile(r"weights-[0-9a-f]{32}\.bin")
"""The name of a copy of the old weights, which stands in while `weights.bin` is replaced."""
_NAMING_WEIGHTS = re.compile(rb'("paths"\s*:\s*\[[^\]]*?"(?:\./)?)weights\.bin"')
_holds_lock = ContextVar("holds_lock", default=False)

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
        """Whether the tensors are named by their place in a `.keras` file, not by their layer."""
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
        files = [path.file_in(self._folder) for path in group["paths"].items()]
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
            if entry.get("group").value == "optimizer":
                continue
            name = entry["name"].text().removesuffix(":0")
            if dtype.kind == "u":
                scale, least = (entry["quantization"][key].read(finite) for key in ("scale", "min"))
                values = values.astype(float) * scale + least
            yield name, checked(values.reshape(shape), quote(name))


def _layout(entry: Cursor) -> tuple[Shape, DType]:
    """The shape of a tensor in the manifest, and the type that it is stored in."""
    sizes = entry["shape"].items()
    shape = tuple(size.read(count) for size in sizes[:MAX_RANK])
    is_sound = shape == (0,) or all(0 < size < 2**31 for size in shape)
    if len(sizes) > MAX_RANK or not is_sound:
        raise entry["shape"].fault("which is not the shape of a weight")
    stored = (entry.get("quantization") or entry)["dtype"]
    return shape, np.dtype(_STORED[choice(stored.value, stored.place, _STORED)])


def read(file: Path) -> tuple[Cursor, Tensors]:
    """A `model.json` and its weights. Both are read again if a save comes between them."""
    if not file.is_file():
        raise InputError("A TensorFlow.js model is read from its folder, and not from a pipe.")
    while True:
        with file.open("rb") as held:  # While it is open, no newer file can have its identity.
            identity = os.fstat(held.fileno())
            try:
                data = Cursor(read_json(file))
                tensors = Tensors(data["weightsManifest"], file.parent)
            except (InputError, FileNotFoundError):
                if os.path.samestat(identity, file.stat()):
                    raise
                continue
            if os.path.samestat(identity, file.stat()):
                return data, tensors


def write(folder: Path, model: bytes, weights: bytes) -> None:
    """Write both files. After a failure the folder is as it was, or absent if it was."""
    if folder.is_symlink() and not folder.exists():
        folder = Path(os.path.realpath(folder))
    if not os.path.lexists(folder):
        with _locking(folder.parent):
            if not os.path.lexists(folder):  # Another save may have come first.
                _create(folder, model, weights)
                return
    if not folder.is_dir():
        problem = "A TensorFlow.js model is a folder, but something else has this name"
        raise FileExistsError(errno.EEXIST, problem, str(folder))
    with _locking(folder):
        try:
            _replace(folder, model, weights)
        finally:
            _remove_leftovers(folder)


def _create(folder: Path, model: bytes, weights: bytes) -> None:
    """Fill the folder under another name, so that it appears whole."""
    draft = folder.with_name(f".{folder.name[:NAME_IN_DRAFT]}.mlpfit.tmp")
    try:
        shutil.rmtree(draft, ignore_errors=True)  # A killed save may have left one.
        draft.mkdir()
        write_atomically(draft / WEIGHTS, weights)
        write_atomically(draft / MODEL, model)
        os.replace(draft, folder)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(folder)) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _replace(folder: Path, model: bytes, weights: bytes) -> None:
    model_file, weights_file = folder / MODEL, folder / WEIGHTS
    check_writable(model_file)
    check_writable(weights_file)
    old_model = content_of(model_file) or b""
    new_pair = [(weights_file, weights), (model_file, model)]
    if old_model == model:  # As when training goes on. No reader can then get a mixture.
        write_atomically(weights_file, weights)
    elif weights_file.is_file() and _NAMING_WEIGHTS.search(old_model):
        # Two files cannot be replaced in one step, so the old model first moves out of the way.
        spare = folder / f"weights-{uuid.uuid4().hex}.bin"
        moved_model = _NAMING_WEIGHTS.sub(rb'\1%s"' % spare.name.encode(), old_model)
        spare.touch()
        shutil.copymode(weights_file, spare)
        write_in_order([(spare, weights_file.read_bytes()), (model_file, moved_model), *new_pair])
        spare.unlink(missing_ok=True)  # Here, so that a Ctrl-C is still followed by tidying up.
    else:
        write_in_order(new_pair)


def _remove_leftovers(folder: Path) -> None:
    """Remove the drafts and the unused spares of this save, and of any that was killed."""
    with suppress(OSError):  # They do no harm, and the next save tries again.
        model = content_of(folder / MODEL) or b""
        for file in folder.iterdir():
            is_unused_spare = _SPARE.fullmatch(file.name) and file.name.encode() not in model
            # A draft of any other file may belong to another net that is being saved here.
            target = draft["target"] if (draft := DRAFT.fullmatch(file.name)) else ""
            if is_unused_spare or target in (MODEL, WEIGHTS) or _SPARE.fullmatch(target):
                file.unlink()


@contextmanager
def _locking(folder: Path) -> Iterator[None]:
    """Wait until no other save is at work in `folder`. A lock on a folder leaves no file."""
    # Windows cannot lock a folder, and a save in a signal's handler would wait for itself.
    if sys.platform == "win32" or _holds_lock.get():
        yield
        return
    import fcntl

    with ExitStack() as held:
        held.callback(_holds_lock.reset, _holds_lock.set(True))
        with suppress(OSError):  # Some network file systems have no locks.
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
