"""Every format, with how it is told apart, read and written."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mlpfit.formats import brainjs, javascript, native, onnx, superalgos
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.document import Document
from mlpfit.formats.tfjs import reading as tfjs_reading
from mlpfit.formats.tfjs import writing as tfjs_writing
from mlpfit.net.net import Net


@dataclass(frozen=True)
class Reader:
    """How a format is recognized and read, in a file that holds a JSON object."""

    recognizes: Callable[[Cursor], bool]
    read: Callable[[Document], Net | superalgos.Setup]


@dataclass(frozen=True)
class Format:
    """One file format. It may be only read, or only written."""

    name: str
    reader: Reader | None = None
    write: Callable[[Net, Path], None] | None = None
    suffixes: tuple[str, ...] = ()
    """The endings of a path that choose this format for writing."""
    aliases: tuple[str, ...] = ()


MLPJSON = Format("mlpjson", Reader(native.is_mlpjson, native.read), native.write)
FORMATS = (
    MLPJSON,
    Format("tfjs", Reader(tfjs_reading.is_tfjs, tfjs_reading.read), tfjs_writing.write),
    Format("superalgos", Reader(superalgos.is_superalgos, superalgos.read)),
    Format("brainjs", Reader(brainjs.is_brainjs, brainjs.read), brainjs.write),
    Format("onnx", write=onnx.write, suffixes=(".onnx",)),
    Format("js", write=javascript.write, suffixes=(".js", ".mjs"), aliases=("javascript",)),
)
"""A file is read by the first that recognizes it."""
