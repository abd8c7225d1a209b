"""Writing a net in any format."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlpfit.base.checks import choice
from mlpfit.base.errors import InputError
from mlpfit.base.files import write_atomically
from mlpfit.formats import brainjs, javascript, onnx
from mlpfit.formats.tfjs import writing as tfjs
from mlpfit.net import mlpjson
from mlpfit.net.net import Net

_WRITERS: dict[str, Callable[[Net, Path], None]] = {
    "tfjs": tfjs.write,
    "brainjs": brainjs.write,
    "onnx": onnx.write,
    "js": javascript.write,
}
_BY_SUFFIX = {".onnx": "onnx", ".js": "js", ".mjs": "js"}


def choose_format(path: Path, format: Any, *, plain: bool) -> str:
    format = _BY_SUFFIX.get(path.suffix.lower(), "mlpjson") if format is None else format
    format = choice(format, "format", ["mlpjson", *_WRITERS], {"javascript": "js"})
    if plain and format != "mlpjson":
        raise InputError(f"plain is a form of MlpJson, but the format is {format!r}.")
    return format


def save(net: Net, path: Path, format: Any, *, plain: bool) -> None:
    format = choose_format(path, format, plain=plain)
    if format in _WRITERS:
        _WRITERS[format](net, path)
    else:
        document = (net._folded() if plain else net)._document(plain=plain)
        write_atomically(path, mlpjson.to_bytes(document) + b"\n")
