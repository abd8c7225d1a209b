"""Keras models, from a `.keras` or `.h5` file, or alive.

These and TensorFlow.js's layers models differ only in where their weights come from. `config`
orders the layers of each, and `layers` gives them to a builder.
"""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from mlpfit.base.arrays import checked
from mlpfit.base.errors import InputError, quote, told
from mlpfit.base.files import MAX_FILE_BYTES, about, check_weight_bytes, parse_json
from mlpfit.base.imports import require
from mlpfit.base.types import AnyArray, Doubles, Floats, Shape
from mlpfit.formats.comparing import check_object
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.keras.config import MODELS, as_key, groups_of
from mlpfit.formats.keras.layers import KerasReader, check_supported
from mlpfit.net.net import Net

_CONFIG, _METADATA, _WEIGHTS = "config.json", "metadata.json", "model.weights.h5"
_MAX_JSON_BYTES = 2**26
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)


def read(file: Path) -> Net:
    """Read a `.keras` file: a zip of `config.json`, `metadata.json` and weights in HDF5."""
    # The weights are unpacked to a file, as an optimizer's state beside them is twice their size.
    with tempfile.TemporaryFile() as unpacked:
        config, version = _unpack(file, unpacked)
        with _opened(unpacked, _WEIGHTS) as stored:
            paths = {as_key(path): [path] for path in _paths_in(stored)}
            take = _taking(stored, paths, _WEIGHTS)
            return KerasReader(config, take, is_keras_3=not version.startswith("2.")).read().net()


def read_h5(file: Path) -> Net:
    """Read Keras's older format: HDF5, with the config as an attribute."""
    with file.open("rb") as stream, _opened(stream, "This HDF5 file") as stored:
        if "model_config" not in stored.attrs:
            raise InputError(
                "This is an HDF5 file with no Keras model in it. If it has just weights, as a "
                ".weights.h5 does, load them in Keras, and pass the model to Net.from_keras."
            )
        config = Cursor(parse_json(stored.attrs["model_config"]))
        check_supported(config)
        version = np.asarray(stored.attrs["keras_version"], str).item()
        take = _taking(stored, _by_name(config, _paths_in(stored)), "The file")
        reader = KerasReader(
            config,
            lambda key, shape: take("/".join(key.split("/")[-2:]), shape),
            is_keras_3=not version.startswith("2."),
            are_weights_named=True,
        )
        return reader.read().net()


def _by_name(model: Cursor, paths: list[str]) -> dict[str | None, list[str]]:
    """The paths in an `.h5` file for each key such as "dense/kernel", in the order of the layers.

    Each layer has a group. In that of an inner model, only their own paths tell weights apart.
    Keras 2 allows slashes in a layer's name, and a key has only what follows the last.
    """
    config = model["config"]
    layers = config.items() if isinstance(config.value, list) else config["layers"].items()
    kinds = {own["config"].get("name", "").text(): own["class_name"].value for own in layers}
    groups: dict[str, list[str]] = {f"model_weights/{name}": [] for name in kinds}
    for path in paths:
        group = path.rpartition("/")[0]
        while group and group not in groups:
            group = group.rpartition("/")[0]
        groups.get(group, []).append(path)
    found = defaultdict[str | None, list[str]](list)
    for name, kind in kinds.items():
        keys = set()
        for path in groups[f"model_weights/{name}"]:
            *_, parent, role = path.removesuffix(":0").split("/")
            key = f"{parent if kind in MODELS else name.rpartition('/')[2]}/{role}"
            if key in keys:
                raise InputError(f"Two weights are called {quote(key)}. Save the model as .keras.")
            keys.add(key)
            found[key].append(path)
    return found


@contextmanager
def _opened(file: IO[bytes], name: str) -> Iterator[Any]:
    h5py = require("h5py", extra="keras")
    try:
        with h5py.File(file, "r") as stored:
            yield stored
    except InputError:
        raise
    except (OSError, LookupError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{name} is damaged. {told(error)}") from None


def _unpack(file: Path, weights: IO[bytes]) -> tuple[Cursor, str]:
    """The config and Keras's version. The weights are unpacked only if the config is a net's."""
    try:
        with zipfile.ZipFile(file) as archive:
            limits = {
                _CONFIG: _MAX_JSON_BYTES,
                _METADATA: _MAX_JSON_BYTES,
                _WEIGHTS: MAX_FILE_BYTES,
            }
            for name, limit in limits.items():
                _check_member(archive, name, limit)
            config = Cursor(_json(archive, _CONFIG))
            version = Cursor(_json(archive, _METADATA), _METADATA)["keras_version"].text()
            check_supported(config)
            with archive.open(_WEIGHTS) as packed:
                shutil.copyfileobj(packed, weights)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"This .keras file is damaged. {told(error)}") from None
    return config, version


def _check_member(archive: zipfile.ZipFile, name: str, limit: int) -> None:
    if name not in archive.namelist():
        raise InputError(f"A .keras file holds {name}, but this has none.")
    member = archive.getinfo(name)
    if member.file_size > limit:
        raise InputError(
            f"{name} unpacks to {member.file_size:,} bytes, past the limit, {limit:,}."
        )
    if member.header_offset < 0:
        raise zipfile.BadZipFile(f"{name} starts before the archive does")
    # zipfile unpacks other methods with no bound on the memory that one step takes.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f"{name} is compressed in a way that Keras does not use.")


def _json(archive: zipfile.ZipFile, name: str) -> Any:
    with archive.open(name) as member, about(name):
        return parse_json(member.read(_MAX_JSON_BYTES))


def _paths_in(stored: Any) -> list[str]:
    """Those of the arrays in an open HDF5 file. No link is followed."""
    paths: list[str] = []
    stored.visititems(lambda path, own: paths.append(str(path)) if hasattr(own, "shape") else None)
    return paths


def _taking(
    stored: Any, paths: dict[str | None, list[str]], name: str
) -> Callable[[str, Shape], Floats]:
    """A function that takes each key's arrays in turn from an HDF5 file, and from no other file."""
    size = 0

    def take(key: str, shape: Shape) -> Floats:
        nonlocal size
        if not paths.get(key):
            raise InputError(f"{name} has no {quote(key)}, which a layer needs.")
        found = stored[paths[key].pop(0)]
        if found.external or found.is_virtual:
            raise InputError(f"{quote(key)} lies outside the file.")
        if found.shape != shape or found.dtype.kind != "f":
            raise InputError(
                f"{quote(key)} is {found.dtype} of shape {found.shape}, but its layer has floats "
                f"of shape {shape}."
            )
        size += 4 * max(math.prod(shape), math.prod(found.chunks or ()))
        check_weight_bytes(size)
        return checked(found[...], quote(key))

    return take


def from_keras(model: Any) -> Net:
    """Read a live model of Keras 2 or 3, on any backend."""
    if not (hasattr(model, "to_json") and hasattr(model, "predict_on_batch")):
        raise InputError(
            f"model is {quote(model)}, but must be a keras.Model. mlpfit.load opens a Keras file."
        )
    try:
        text = model.to_json()
    except Exception as error:
        raise InputError(f"Keras cannot describe the model: {told(error)}") from error
    config, variables = Cursor(parse_json(text)), dict(_variables(model, ""))

    def take(key: str, shape: Shape) -> Floats:
        if key not in variables or tuple(variables[key].shape) != shape:
            raise InputError(f"The model has no weights {quote(key)} of shape {shape}.")
        return checked(np.asarray(variables[key].numpy()), quote(key))

    is_keras_3 = not config.get("keras_version", "3").text().startswith("2.")
    net = KerasReader(config, take, is_keras_3=is_keras_3).read().net()
    run = partial(_predictions, model, is_keras_3=is_keras_3)
    check_object(net, run, "The model", is_coarse=not all(map(_is_on_cpu, variables.values())))
    return net


def _predictions(model: Any, x: Doubles, *, is_keras_3: bool) -> AnyArray:
    """This avoids `predict_on_batch`, which leaves compiled code and sets the model's variables."""
    rows = x.reshape(len(x), *model.inputs[0].shape[1:]).astype(np.float32)
    if is_keras_3:
        kinds = model.trainable_variables, model.non_trainable_variables
        values = ([variable.value for variable in kind] for kind in kinds)
        outputs, _ = model.stateless_call(*values, rows, training=False)
    else:
        outputs = model(rows, training=False)
    if isinstance(outputs, dict | list | tuple):
        (outputs,) = outputs.values() if isinstance(outputs, dict) else outputs
    return np.array(outputs.tolist() if hasattr(outputs, "detach") else outputs)  # For PyTorch


def _variables(model: Any, parent: str) -> Iterator[tuple[str, Any]]:
    """The model's variables, each under the key that it would have in a `.keras` file."""
    groups = groups_of((type(layer).__name__ for layer in model.layers), parent)
    for layer, group in zip(model.layers, groups, strict=True):
        if hasattr(layer, "layers"):
            yield from _variables(layer, f"{group}/")
        else:
            yield from ((f"{group}/vars/{i}", each) for i, each in enumerate(layer.weights))


def _is_on_cpu(variable: Any) -> bool:
    """On other devices, most backends multiply in TF32 or bfloat16."""
    tensor = variable if callable(variable.value) else variable.value
    return "cpu" in str(getattr(tensor, "device", "cpu")).lower()
