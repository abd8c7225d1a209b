"""Writing files: a regular file is replaced in one step, and a pipe or a device is written to."""

import errno
import io
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mlpfit.base.files import as_path
from mlpfit.base.types import FilePath

DRAFT = re.compile(r"\.(?P<target>.*)\.mlpfit-[0-9a-f]{32}\.tmp", re.DOTALL)
"""The name of a file that is about to replace another. Only a killed process leaves one behind."""
NAME_IN_DRAFT = 50
"""So many characters of its target's name keep a draft's within 255 bytes."""
Content = bytes | Callable[[BinaryIO], None]
"""The bytes, or a function that writes them to an empty file, in which it may seek."""


def write_atomically(path: FilePath, content: Content) -> None:
    """Whatever fails, a regular file at `path` is either the old one or the new one, whole."""
    with _prepared(as_path(path), content) as finish:
        finish()


def write_in_order(steps: Sequence[tuple[Path, bytes]]) -> None:
    """Replace several files, one after another. A failure undoes the steps, last first.

    All is on the disk before the first is replaced, so a lack of room or of rights changes nothing.
    """
    begun = []
    try:
        with ExitStack() as drafts:
            finishers = [drafts.enter_context(_prepared(*step)) for step in steps]
            for (path, content), finish in zip(steps, finishers, strict=True):
                begun.append((path, content_of(path), content))
                finish()
    except BaseException:
        with suppress(OSError):  # The first failure is the one to report.
            for path, before, after in reversed(begun):
                _undo(path, before, after)
        raise


def check_writable(path: Path) -> None:
    """Raise what `write_atomically` would, as far as that can be known without changing `path`."""
    with _prepared(path, b"\n"):  # A full disk may still take an empty file.
        pass


def remove_drafts_of(path: Path) -> None:
    """Delete what killed processes have left of their writes, where no other can be under way."""
    target = path.resolve()
    if len(target.name) < NAME_IN_DRAFT:  # A longer name may share its drafts' with another.
        for file in target.parent.glob(".*.tmp"):
            if (draft := DRAFT.fullmatch(file.name)) and draft["target"] == target.name:
                file.unlink(missing_ok=True)


def content_of(path: Path) -> bytes | None:
    """None if there is no regular file at `path`."""
    return path.read_bytes() if path.is_file() else None


def descriptor_of(path: Path) -> int | None:
    """The number of the open file that a path such as /dev/stdout or /dev/fd/63 stands for."""
    if not path.exists():
        return None
    if os.path.realpath(path.parent) == os.path.realpath("/dev/fd") and path.name.isdecimal():
        return int(path.name)
    return descriptor_of(path.parent / path.readlink()) if path.is_symlink() else None


@contextmanager
def _prepared(path: Path, content: Content) -> Iterator[Callable[[], object]]:
    """Do all of a write that a reader cannot see, and give the function that does the rest."""
    try:
        descriptor = descriptor_of(path)
        if descriptor is not None:
            yield lambda: _write_to_descriptor(descriptor, _as_bytes(content))
        elif _is_pipe_or_device(path):
            yield lambda: path.write_bytes(_as_bytes(content))
        else:
            _check_unprotected(path)
            target = path.resolve()  # Write through a link, not over it.
            with _draft_of(target, content) as draft:
                yield lambda: os.replace(draft, target)
    except OSError as error:
        is_named = error.filename and not DRAFT.fullmatch(os.path.basename(str(error.filename)))
        if is_named or error.errno is None:
            raise
        raise type(error)(error.errno, error.strerror, str(path)) from None


def _as_bytes(content: Content) -> bytes:
    if not callable(content):
        return content
    content(file := io.BytesIO())
    return file.getvalue()


def _write_to_descriptor(descriptor: int, content: bytes) -> None:
    # Opening its path anew would empty a file that the shell has redirected to, even with >>.
    with open(descriptor, "wb", closefd=False) as file:
        file.write(content)


def _is_pipe_or_device(path: Path) -> bool:
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return False
    return not stat.S_ISREG(mode) and not stat.S_ISDIR(mode)


def _check_unprotected(path: Path) -> None:
    """Replacing a file asks only for the permission of its folder. This asks for its own."""
    if path.exists():
        os.close(os.open(path, os.O_WRONLY))
        if not path.stat().st_mode & 0o222:  # Root may open even a read-only file.
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


@contextmanager
def _draft_of(target: Path, content: Content) -> Iterator[Path]:
    draft = target.with_name(f".{target.name[:NAME_IN_DRAFT]}.mlpfit-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            if callable(content):
                content(file)
            else:
                file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield draft
    finally:
        try:
            draft.unlink(missing_ok=True)
        except KeyboardInterrupt:
            draft.unlink(missing_ok=True)
            raise


def _undo(path: Path, before: bytes | None, after: bytes) -> None:
    if content_of(path) != after:  # The step was not taken.
        return
    if before is None:
        path.resolve().unlink()
    else:
        write_atomically(path, before)
