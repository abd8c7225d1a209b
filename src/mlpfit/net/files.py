"""Reading JSON files, and replacing a file in one step."""

import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from mlpfit.net.errors import InputError, quote

FilePath = str | os.PathLike[str]
MAX_JSON_BYTES = 2**30


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path is {quote(path)}, but must be the path of a file.")
    return Path(path)


def read_json(path: Path) -> Any:
    size = path.stat().st_size
    if size > MAX_JSON_BYTES:
        raise InputError(f"The file has {size:,} bytes, but the limit is {MAX_JSON_BYTES:,}.")
    with path.open("rb") as file:
        return parse_json(file.read(size or MAX_JSON_BYTES))  # A pipe's size is 0.


def parse_json(content: bytes | str) -> Any:
    try:
        return json.loads(content, object_pairs_hook=_without_repeats)
    except InputError:
        raise
    except RecursionError:
        raise InputError("The JSON is nested too deeply to be a net.") from None
    except ValueError as error:
        raise InputError(f"This is not JSON, or it is cut short. {error}.") from None


def write_atomically(path: FilePath, content: bytes) -> None:
    """Whatever fails, the file at `path` is either the old one or the new one, whole."""
    target = as_path(path).resolve()  # Write through a link, not over it.
    draft = target.with_name(f".mlpfit-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        if error.filename is None:
            raise
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"The key {quote(key)} appears twice in one object.")
        found[key] = value
    return found
