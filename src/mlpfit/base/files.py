"""Reading JSON and text files."""

import bz2
import gzip
import json
import lzma
import os
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import IO, NamedTuple

from mlpfit.base.errors import InputError, printable, quote
from mlpfit.base.extras import require
from mlpfit.base.types import FilePath, Json

MAX_FILE_BYTES = 2**30
STANDARD_INPUT = Path("-")
_BLOCK_BYTES = 2**20
_PACKINGS = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zip": "zip"}
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_CODE_PAGES = (
    *("cp1252", "cp1254", "cp1251", "cp866", "koi8-r", "cp1253", "cp1255", "cp1256"),
    *("cp932", "gb18030", "cp949"),
)
"""A table has few words to judge by. With more to choose from, such as cp1250, Western files are
often misread. With cp1254, which differs from cp1252 in a few letters, they hardly ever are."""


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path is {quote(path)}, but must be the path of a file.")
    return Path(path)


@contextmanager
def about(path: FilePath) -> Iterator[None]:
    """Start the message of an `InputError` with the file that it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{printable(str(path))}: {error}") from None


def read_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size  # The path may by now lead to a newer file.
        if size > MAX_FILE_BYTES:
            raise InputError(f"The file has {size:,} bytes, but the limit is {MAX_FILE_BYTES:,}.")
        return file.read(size) if size else _read_stream(file)  # A pipe's size is 0.


def check_weight_bytes(size: int) -> None:
    """Weights that a model keeps in other files, or packed, have the limit of one file in all."""
    if size > MAX_FILE_BYTES:
        raise InputError(f"The weights take more than the limit, {MAX_FILE_BYTES:,} bytes.")


def _read_stream(stream: IO[bytes] | BufferedIOBase) -> bytes:
    """All of a stream whose size is not known, so long as it stays within the limit."""
    blocks = []
    size = 0
    while block := stream.read(_BLOCK_BYTES):
        size += len(block)
        if size > MAX_FILE_BYTES:
            raise InputError(f"The content goes on past the limit of {MAX_FILE_BYTES:,} bytes.")
        blocks.append(block)
    return b"".join(blocks)


def _read_content(path: Path) -> tuple[bytes, str]:
    """What a file holds once it is unpacked, and the name that it then has."""
    if path == STANDARD_INPUT:
        if not hasattr(sys.stdin, "buffer"):
            raise InputError("There is no standard input to read. Give the path of a file.")
        return _read_stream(sys.stdin.buffer), path.name
    packing = _PACKINGS.get(path.suffix.lower())
    if packing is None:
        return read_bytes(path), path.name
    with path.open("rb") as packed:
        try:
            if packing == "zip":
                return _only_member(zipfile.ZipFile(packed))
            unpacker = {"gzip": gzip, "bzip2": bz2, "xz": lzma}[packing]
            return _read_stream(unpacker.open(packed)), path.stem
        # A zip file raises RuntimeError if it is encrypted, or packed by an unknown method.
        except (
            OSError,
            EOFError,
            RuntimeError,
            zlib.error,
            lzma.LZMAError,
            zipfile.BadZipFile,
        ) as error:
            raise InputError(f"This is not a {packing} file, or it is damaged: {error}.") from None


def _only_member(archive: zipfile.ZipFile) -> tuple[bytes, str]:
    """macOS adds hidden files to an archive, which are passed over."""
    names = [n for n in archive.namelist() if not (n.endswith("/") or Path(n).name.startswith("."))]
    if len(names) != 1:
        raise InputError(f"The zip file has {quote(names)}, but must have just one table.")
    return _read_stream(archive.open(names[0])), names[0]


class Text(NamedTuple):
    """What `read_text` found."""

    content: str
    encoding: str
    suffix: str
    """That of the file's name once it is unpacked, in lower case."""


def read_text(path: Path, encoding: str | None, likely: str | None = None) -> Text:
    """The path `-` is standard input. A file that is not Unicode has the `likely` encoding."""
    content, name = _read_content(path)
    if not content:
        raise InputError("The file is empty.")
    if encoding is None:
        encoding = (
            require("chardet", extra="table").detect(
                content,
                max_bytes=len(content),
                include_encodings=[*_UNICODE, *([likely] if likely else _CODE_PAGES)],
                compat_names=False,
                no_match_encoding="utf-8",
            )["encoding"]
            or "utf-8"
        )
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
    except (LookupError, UnicodeError) as error:
        raise InputError(
            f"This is not text in the encoding {quote(encoding)}: {error}. If it is text, give "
            "encoding. Other tables are read from .xlsx and .parquet files that are not packed."
        ) from None
    return Text(text, encoding, Path(name).suffix.lower())


def read_json(path: Path) -> Json:
    return parse_json(read_bytes(path))


def parse_json(content: bytes | str) -> Json:
    try:
        return json.loads(content, object_pairs_hook=_without_repeats)
    except InputError:  # It is a ValueError too.
        raise
    except RecursionError:
        raise InputError("The JSON is nested too deeply.") from None
    except ValueError as error:
        raise InputError(f"This is not JSON, or it is cut short. {error}.") from None


def _without_repeats(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    found: dict[str, Json] = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"The key {quote(key)} appears twice in one object.")
        found[key] = value
    return found
