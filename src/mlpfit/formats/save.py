"""Writing a net in any format."""

from pathlib import Path

from mlpfit.base.checks import choice
from mlpfit.base.errors import InputError
from mlpfit.formats import native
from mlpfit.formats.registry import FORMATS, MLPJSON
from mlpfit.net.net import Net

_WRITERS = {format.name: format.write for format in FORMATS if format.write}
_BY_SUFFIX = {suffix: format.name for format in FORMATS for suffix in format.suffixes}
_BY_ALIAS = {alias: format.name for format in FORMATS for alias in format.aliases}


def format_for(path: Path) -> str:
    """The format that a path's ending calls for."""
    return _BY_SUFFIX.get(path.suffix.lower(), MLPJSON.name)


def save(net: Net, path: Path, format: str | None, *, plain: bool) -> None:
    name = format_for(path) if format is None else choice(format, "format", _WRITERS, _BY_ALIAS)
    if not plain:
        _WRITERS[name](net, path)
    elif name == MLPJSON.name:
        native.write_plain(net, path)
    else:
        raise InputError(f"plain is a form of MlpJson, but the format is {name!r}.")
