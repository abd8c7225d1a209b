"""Reading JSON and text files."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlpfit.base.errors import InputError, printable, quote
from mlpfit.base.extras import require
from mlpfit.base.types import FilePath, Json

MAX_FILE_BYTES = 2**30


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
    size = path.stat().st_size
    if size > MAX_FILE_BYTES:
        raise InputError(f"The file has {size:,} bytes, but the limit is {MAX_FILE_BYTES:,}.")
    with path.open("rb") as file:
        return file.read(size or MAX_FILE_BYTES)  # A pipe's size is 0.


def read_text(path: Path, encoding: str | None) -> tuple[str, str]:
    """The text and its encoding: by default a byte-order mark's, or else UTF-8 or Windows's."""
    content = read_bytes(path)
    if encoding is None:
        decode = require("bs4", extra="table").UnicodeDammit
        decoded = decode(content, user_encodings=["utf-8", "cp1252", "latin-1"])
        return decoded.unicode_markup or "", decoded.original_encoding
    try:
        return content.decode(encoding).removeprefix("\ufeff"), encoding
    except (LookupError, UnicodeError) as error:
        raise InputError(f"The file cannot be read as {quote(encoding)}: {error}.") from None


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
