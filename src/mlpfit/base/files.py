"""Reading files, within a limit of size."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import IO

from mlpfit.base.errors import InputError, printable, quote
from mlpfit.base.types import FilePath, Json

MAX_FILE_BYTES = 2**30
STANDARD_INPUT = Path("-")
_BLOCK_BYTES = 2**20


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
        return file.read(size) if size else read_stream(file)  # A pipe's size is 0.


def check_weight_bytes(size: int) -> None:
    """Weights that a model keeps in other files, or packed, have the limit of one file in all."""
    if size > MAX_FILE_BYTES:
        raise InputError(f"The weights take more than the limit, {MAX_FILE_BYTES:,} bytes.")


def read_stream(stream: IO[bytes] | BufferedIOBase) -> bytes:
    """All of a stream whose size is not known, so long as it stays within the limit."""
    blocks = []
    size = 0
    while block := stream.read(_BLOCK_BYTES):
        size += len(block)
        if size > MAX_FILE_BYTES:
            raise InputError(f"The content goes on past the limit of {MAX_FILE_BYTES:,} bytes.")
        blocks.append(block)
    return b"".join(blocks)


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
