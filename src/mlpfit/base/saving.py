"""Replacing a file in one step."""

import os
import shutil
import uuid

from mlpfit.base.files import as_path
from mlpfit.base.types import FilePath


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
