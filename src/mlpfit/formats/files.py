"""`load` and `save`: telling a file's format, or saying what to do with one that cannot be read.

MlpJson is read and written here. Any other format is imported only when it is needed, so that a
program that predicts from MlpJson starts soon.
"""

import re
import zipfile
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path
from typing import Any

from mlpfit.base.checks import choice, optional, text
from mlpfit.base.errors import InputError, quote, told, warn
from mlpfit.base.files import about, as_path, read_json
from mlpfit.base.imports import exported_from
from mlpfit.base.types import FilePath
from mlpfit.net import mlpjson
from mlpfit.net.net import Net

_WRITERS = {
    "mlpjson": None,
    "tfjs": "mlpfit.formats.tfjs",
    "brainjs": "mlpfit.formats.brainjs",
    "onnx": "mlpfit.formats.onnx",
    "c": "mlpfit.formats.c",
    "js": "mlpfit.formats.javascript",
}
"""For each format that can be written, the module with its `write(net, path)`."""
_BY_SUFFIX = {".onnx": "onnx", ".h": "c", ".js": "js", ".mjs": "js"}
_SUFFIXES_NOT_WRITTEN = (".c", ".h5", ".hpp", ".keras", ".pt", ".pth", ".safetensors", ".tflite")
_HEAD_BYTES = 256
_CHECKPOINT = rb"....\0\0\0\0\{"
"""Like any safetensors file, it has the length of a JSON header and then the header."""

# What a file that cannot be read is, and what to do with it
_FROM_TORCH = "Load it in PyTorch, and pass the module to Net.from_torch, or export it as ONNX."
_FROM_KERAS = "Load the model in Keras, and pass it to Net.from_keras, or save it as .keras."
_FROM_SKLEARN = "Load it yourself, and pass the estimator to Net.from_sklearn."
_FROM_SOURCE = "Load the model that it was made from, as .keras or ONNX."
_SAVED_MODEL = f"a TensorFlow SavedModel. {_FROM_KERAS}"
_PICKLE = (
    "a pickle, as pickle, joblib and early PyTorch write. None is read, as it could run any code. "
    "If you trust it, load it yourself, and pass it to Net.from_sklearn or Net.from_torch."
)
_BY_NAME = {
    "*saved_model.pb": _SAVED_MODEL,
    "*.pb": f"a TensorFlow graph. {_FROM_SOURCE}",
    "*.mlmodel": f"a Core ML model. {_FROM_SOURCE}",
    **dict.fromkeys(("*.pkl", "*.pickle", "*.joblib"), _PICKLE),
    "*.onnx": "named as ONNX is, but it is empty, damaged or something else.",
    "*.keras": "named as a .keras file is, but it is empty, damaged or something else.",
}
"""These count only for a file that is not JSON, and is not known by its first bytes."""
_BY_START = {
    rb"\x80[\x02-\x05]": _PICKLE,
    rb"([\x81-\x8f]|\xde..)[\xa1-\xbf][ -~]": (
        "a msgpack file, as Flax writes. It has weights but no layers. Read it with "
        "flax.serialization.msgpack_restore, and pass the variables to Net.from_flax."
    ),
    rb"\x78[\x01\x5e\x9c\xda]": f"compressed with zlib, as joblib does. If so, it is {_PICKLE}",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd": "a compressed file. Unpack it first.",
    rb"....TFL3": f"a TensorFlow Lite model. {_FROM_SOURCE}",
    rb"....ORTM": "a model in ONNX Runtime's own format. Load the .onnx that it was made from.",
    rb"GGUF": f"a GGUF model. {_FROM_SOURCE}",
    rb"\x93NUMPY": "a NumPy array. It has no layers, so give those to mlpfit.Net(layers, weights).",
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself. Fetch it: git lfs pull.",
    rb"(?i:\s*<!doctype html)": "a web page. Download the file itself, not the page that shows it.",
    rb"(//|/\*) A net written by mlpfit": "code that mlpfit wrote. Load the net that it came from.",
}
_BY_MEMBER = {
    "policy.pth": (
        "a Stable-Baselines3 model. Load it there, and pass the policy's layers to Net.from_torch."
    ),
    "*/constants.pkl": "a TorchScript model. Export the module that it was made from as ONNX.",
    "*/archive_format": f"a program from torch.export. {_FROM_TORCH}",
    "*/data.pkl": f"a PyTorch file. It holds a pickle, which could run any code. {_FROM_TORCH}",
    "schema.json": f"a skops file. {_FROM_SKLEARN}",
    "*.npy": "NumPy arrays. They have no layers, so give those to mlpfit.Net(layers, weights).",
    "*model.json": "a zip of a TensorFlow.js model. Unpack it, and load its folder.",
    "*": "a zip archive, but not a .keras file. Unpack it first.",
}
_IN_FOLDER = {
    "saved_model.pb": _SAVED_MODEL,
    "model.weights.h5": f"a Keras model that was saved unzipped. {_FROM_KERAS}",
}


@exported_from("mlpfit")
def load(path: FilePath, *, part: str | None = None, output: str | None = None) -> Net:
    """Read a net from MlpJson, ONNX, a Keras file, a checkpoint, brain.js or TensorFlow.js.

    The format is told from the content, and no pickle is ever read. A Superalgos tree is read too.
    It has no weights, so they are drawn with seed 0.

    Args:
        path: The file. For TensorFlow.js, this is `model.json` or its folder.
        part: Which net of a checkpoint to read, such as `"actor"`, or `"critics/0"` for the first
            of a list.
        output: Which output of an ONNX graph to read, or any other of its values. By default it is
            the only one, or the deterministic form of the others.

    Raises:
        InputError: The file does not hold a net that can be read.
        OSError: The file cannot be opened.
    """
    part, output = optional(text)(part, "part"), optional(text)(output, "output")
    return load_with_options(path, seed=0, part=part, output=output)[0]


def load_with_options(
    path: FilePath, *, seed: int | None, part: str | None = None, output: str | None = None
) -> tuple[Net, dict[str, Any] | None]:
    """A file's net, and the options for training it if the file is a Superalgos tree.

    `seed` draws the weights of a tree.
    """
    file = as_path(path)
    with about(file):
        if file.is_dir():
            file = _model_in(file)
        # A pipe can be read only once, so it must hold JSON.
        if file.is_file() and (net := _read_unless_json(file, part, output)) is not None:
            return net, None
        content = read_json(file)
        _refuse_choices(part=part, output=output)
        if not isinstance(content, dict) or mlpjson.is_mlpjson(content):
            return Net.from_json(content), None

        from mlpfit.formats import brainjs, superalgos, tfjs
        from mlpfit.formats.cursor import Cursor
        from mlpfit.formats.tfjs import metadata

        data = Cursor(content)
        if tfjs.is_tfjs(data):
            return tfjs.read(data, file), None
        if superalgos.is_superalgos(data):
            return superalgos.read(data, seed=seed)
        if brainjs.is_brainjs(data):
            return brainjs.read(data), None
        if metadata.is_of_ml5(content) or metadata.is_of_teachable_machine(content):
            raise InputError("This file only describes a model. Load the model.json beside it.")
        if {"class_name", "config"} <= content.keys():
            raise InputError(f"This is the config of a Keras model, with no weights. {_FROM_KERAS}")
        return Net.from_json(content), None  # It says what the file lacks.


def _model_in(folder: Path) -> Path:
    from mlpfit.formats.tfjs.folder import MODEL

    if (folder / MODEL).is_file():
        return folder / MODEL
    for name, kind in _IN_FOLDER.items():
        if (folder / name).is_file():
            raise InputError(f"This is {kind}")
    raise InputError("This is a folder, but has no model.json of TensorFlow.js's.")


def _refuse_choices(**given: str | None) -> None:
    kinds = {"part": "a checkpoint", "output": "an ONNX file"}
    for option, value in given.items():
        if value is not None:
            raise InputError(f"{option} is for {kinds[option]}, which this is not.")


def _read_unless_json(file: Path, part: str | None, output: str | None) -> Net | None:
    """Read or refuse a file by its first bytes and its name. None means that it may be JSON."""
    with file.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)

    def starts_with(pattern: bytes) -> bool:
        return re.match(pattern, head, re.DOTALL) is not None

    if starts_with(_CHECKPOINT):
        from mlpfit.training import checkpoint_file

        _refuse_choices(output=output)
        return checkpoint_file.read_net(file, part)

    members = []
    if head.startswith(b"PK\x03\x04"):
        try:
            with zipfile.ZipFile(file) as archive:
                members = archive.namelist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            raise InputError(
                "This is a zip archive, as .keras and PyTorch files are, but it is damaged or cut "
                f"short. {told(error)}"
            ) from None
    is_h5 = starts_with(rb"\x89HDF")
    if is_h5 or ("config.json" in members and any(".weights." in name for name in members)):
        from mlpfit.formats import keras

        _refuse_choices(part=part, output=output)
        return keras.read_h5(file) if is_h5 else keras.read(file)

    # ONNX's first field is its version. So is a Core ML model's, and a SavedModel's, which is 1.
    if starts_with(rb"\x08[\x02-\x3f]") and file.suffix != ".mlmodel":
        from mlpfit.formats import onnx

        _refuse_choices(part=part)
        return onnx.read(file, output)

    for mark, kind in _BY_START.items():
        if starts_with(mark):
            raise InputError(f"This is {kind}")
    for pattern, kind in _BY_MEMBER.items():
        if any(fnmatchcase(name, pattern) for name in members):
            raise InputError(f"This is {kind}")
    could_be_json = starts_with(rb"[\s\0\xef\xbb\xbf\xfe\xff]*(\{|\[|\s$)")
    for pattern, kind in _BY_NAME.items():
        if fnmatchcase(file.name.lower(), pattern) and not could_be_json:
            raise InputError(f"This is {kind}")
    return None


def format_for(path: Path) -> str:
    """The format that a path's ending calls for."""
    return _BY_SUFFIX.get(path.suffix.lower(), "mlpjson")


def _is_checkpoint(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.match(_CHECKPOINT, file.read(_HEAD_BYTES), re.DOTALL) is not None


def save(net: Net, path: Path, format: str | None, *, plain: bool) -> None:
    # A program that only loads a net needs neither of these.
    from mlpfit.base.saving import write_atomically
    from mlpfit.net.folding import folded_for

    if format is not None:
        format = choice(format, "format", _WRITERS, {"javascript": "js"})
    else:
        format = format_for(path)
        if path.suffix.lower() in _SUFFIXES_NOT_WRITTEN:
            warn(
                f"{quote(path.name)} gets MlpJson, as its ending chooses no format. Those that do "
                f"are {', '.join(_BY_SUFFIX)}."
            )
        elif path.suffix.lower() == ".ckpt":
            if _is_checkpoint(path):
                raise InputError(
                    f"{quote(path.name)} is a checkpoint, and would be replaced by only a net. Use "
                    "trainer.save, or another path."
                )
            warn(
                f"{quote(path.name)} gets only the net, as MlpJson. For a checkpoint with the "
                "optimizer's state, use trainer.save."
            )
    if module := _WRITERS[format]:
        if plain:
            raise InputError(f"plain is a form of MlpJson, but the format is {format!r}.")
        import_module(module).write(net, path)
    else:
        net = folded_for(net, "Plain MlpJson") if plain else net
        write_atomically(path, mlpjson.to_bytes(mlpjson.encode(net, plain=plain)) + b"\n")
