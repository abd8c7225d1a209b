"""MlpJson as a file. `mlpfit.net.mlpjson` has the document itself."""

from pathlib import Path

from mlpfit.base.saving import write_atomically
from mlpfit.formats.cursor import Cursor, Document
from mlpfit.net import mlpjson
from mlpfit.net.net import Net, document_of, folded_for


def is_mlpjson(data: Cursor) -> bool:
    return mlpjson.is_mlpjson(data.value)


def read(document: Document) -> Net:
    return Net.from_json(document.data.value)


def write(net: Net, path: Path) -> None:
    write_atomically(path, mlpjson.to_bytes(document_of(net)) + b"\n")


def write_plain(net: Net, path: Path) -> None:
    """Write the plain form, with any scaling folded in, or refuse."""
    document = document_of(folded_for(net, "Plain MlpJson"), plain=True)
    write_atomically(path, mlpjson.to_bytes(document) + b"\n")
