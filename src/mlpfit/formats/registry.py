"""Every format, with how it is recognized, read and written, and how one is chosen to save in."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mlpfit.base.checks import choice
from mlpfit.base.errors import InputError, quote, warn
from mlpfit.base.saving import write_atomically
from mlpfit.formats import brainjs, c, javascript, kinds, superalgos
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.document import Document
from mlpfit.formats.onnx import writing as onnx_writing
from mlpfit.formats.tfjs import reading as tfjs_reading
from mlpfit.formats.tfjs import writing as tfjs_writing
from mlpfit.net import mlpjson
from mlpfit.net.folding import folded_for
from mlpfit.net.net import Net


@dataclass(frozen=True)
class JsonReader:
    """How a format is recognized and read, in a file that holds a JSON object."""

    recognizes: Callable[[Cursor], bool]
    read: Callable[[Document], Net | superalgos.Setup]


@dataclass(frozen=True)
class BinaryReader:
    """How any other format is recognized and read."""

    recognizes: Callable[[kinds.Start], bool]
    read: Callable[[Path], Net]


@dataclass(frozen=True)
class Format:
    """One file format. It may be only read, or only written."""

    name: str
    reader: JsonReader | BinaryReader | None = None
    write: Callable[[Net, Path], None] | None = None
    suffixes: tuple[str, ...] = ()
    """The endings of a path that choose this format for writing."""
    aliases: tuple[str, ...] = ()


def _is_mlpjson(data: Cursor) -> bool:
    return mlpjson.is_mlpjson(data.value)


def _read_mlpjson(document: Document) -> Net:
    return Net.from_json(document.data.value)


def _write_mlpjson(net: Net, path: Path, *, plain: bool = False) -> None:
    write_atomically(path, mlpjson.to_bytes(mlpjson.encode(net, plain=plain)) + b"\n")


# These three are imported when they are needed, so that a bot which loads JSON starts sooner.
def _read_checkpoint(file: Path) -> Net:
    from mlpfit.training import checkpoint_file

    return checkpoint_file.read_net(file)


def _read_keras(file: Path) -> Net:
    from mlpfit.formats.keras import files

    return files.read(file)


def _read_onnx(file: Path) -> Net:
    from mlpfit.formats.onnx import reading

    return reading.read(file)


MLPJSON = Format("mlpjson", JsonReader(_is_mlpjson, _read_mlpjson), _write_mlpjson)
FORMATS = (
    MLPJSON,
    Format("tfjs", JsonReader(tfjs_reading.is_tfjs, tfjs_reading.read), tfjs_writing.write),
    Format("superalgos", JsonReader(superalgos.is_superalgos, superalgos.read)),
    Format("brainjs", JsonReader(brainjs.is_brainjs, brainjs.read), brainjs.write),
    Format("checkpoint", BinaryReader(kinds.is_checkpoint, _read_checkpoint)),
    Format("keras", BinaryReader(kinds.is_keras, _read_keras)),
    Format("onnx", BinaryReader(kinds.is_onnx, _read_onnx), onnx_writing.write, (".onnx",)),
    Format("c", write=c.write, suffixes=(".h",)),
    Format("js", write=javascript.write, suffixes=(".js", ".mjs"), aliases=("javascript",)),
)
"""A file is read by the first that recognizes it."""

_WRITERS = {format.name: format.write for format in FORMATS if format.write}
_BY_SUFFIX = {suffix: format.name for format in FORMATS for suffix in format.suffixes}
_BY_ALIAS = {alias: format.name for format in FORMATS for alias in format.aliases}
_OF_OTHER_FORMATS = (".c", ".h5", ".hpp", ".keras", ".pt", ".pth", ".safetensors", ".tflite")


def format_for(path: Path) -> str:
    """The format that a path's ending calls for."""
    return _BY_SUFFIX.get(path.suffix.lower(), MLPJSON.name)


def warn_if_named_for_a_net(checkpoint: Path) -> None:
    """`trainer.save` and `trainer.net.save` are easily taken for each other."""
    if checkpoint.suffix.lower() in (".json", *_BY_SUFFIX):
        warn(
            f"{quote(checkpoint.name)} gets a binary checkpoint, which only mlpfit reads. To write "
            "the net in the format of that ending, use trainer.net.save."
        )


def save(net: Net, path: Path, format: str | None, *, plain: bool) -> None:
    name = format_for(path) if format is None else choice(format, "format", _WRITERS, _BY_ALIAS)
    if format is None and path.suffix.lower() in _OF_OTHER_FORMATS:
        warn(
            f"{quote(path.name)} gets MlpJson, as its ending chooses no format. Those that do are "
            f"{', '.join(_BY_SUFFIX)}."
        )
    if format is None and path.suffix.lower() == ".ckpt":
        warn(
            f"{quote(path.name)} gets only the net, as MlpJson. For a checkpoint with the "
            "optimizer's state, use trainer.save."
        )
    if not plain:
        _WRITERS[name](net, path)
    elif name == MLPJSON.name:
        _write_mlpjson(folded_for(net, "Plain MlpJson"), path, plain=True)
    else:
        raise InputError(f"plain is a form of MlpJson, but the format is {name!r}.")
