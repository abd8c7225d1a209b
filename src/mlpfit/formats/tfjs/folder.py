"""A model's folder, in which `model.json` and the weights that it names always belong together."""

import errno
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from mlpfit.base.errors import InputError
from mlpfit.base.files import read_json
from mlpfit.base.saving import (
    DRAFT,
    NAME_IN_DRAFT,
    check_writable,
    content_of,
    write_atomically,
    write_in_order,
)
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.tfjs.tensors import Tensors

MODEL, WEIGHTS = "model.json", "weights.bin"
_SPARE = re.compile(r"weights-[0-9a-f]{32}\.bin")
"""The name of a copy of the old weights, which stands in while `weights.bin` is replaced."""
_NAMING_WEIGHTS = re.compile(rb'("paths"\s*:\s*\[[^\]]*?"(?:\./)?)weights\.bin"')
_has_turn = ContextVar("has_turn", default=False)


def read(file: Path) -> tuple[Cursor, Tensors]:
    """A `model.json` and its weights. Both are read again if a save comes between them."""
    if not file.is_file():
        raise InputError("A TensorFlow.js model is read from its folder, and not from a pipe.")
    while True:
        with file.open("rb") as held:  # While it is open, no newer file can have its identity.
            identity = os.fstat(held.fileno())
            try:
                data = Cursor(read_json(file))
                tensors = Tensors(data["weightsManifest"], file.parent)
            except (InputError, FileNotFoundError):
                if os.path.samestat(identity, file.stat()):
                    raise
                continue
            if os.path.samestat(identity, file.stat()):
                return data, tensors


def write(folder: Path, model: bytes, weights: bytes) -> None:
    """Write both files. After a failure the folder is as it was, or absent if it was."""
    if folder.is_symlink() and not folder.exists():
        folder = Path(os.path.realpath(folder))
    if not os.path.lexists(folder):
        with _turn_at(folder.parent):
            if not os.path.lexists(folder):  # Another save may have come first.
                _create(folder, model, weights)
                return
    if not folder.is_dir():
        problem = "A TensorFlow.js model is a folder, but something else has this name"
        raise FileExistsError(errno.EEXIST, problem, str(folder))
    with _turn_at(folder):
        try:
            _replace(folder, model, weights)
        finally:
            _remove_leftovers(folder)


def _create(folder: Path, model: bytes, weights: bytes) -> None:
    """Fill the folder under another name, so that it appears whole."""
    draft = folder.with_name(f".{folder.name[:NAME_IN_DRAFT]}.mlpfit.tmp")
    try:
        shutil.rmtree(draft, ignore_errors=True)  # That of a save that was killed
        draft.mkdir()
        write_atomically(draft / WEIGHTS, weights)
        write_atomically(draft / MODEL, model)
        os.replace(draft, folder)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(folder)) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _replace(folder: Path, model: bytes, weights: bytes) -> None:
    model_file, weights_file = folder / MODEL, folder / WEIGHTS
    check_writable(model_file)
    check_writable(weights_file)
    old_model = content_of(model_file) or b""
    new_pair = [(weights_file, weights), (model_file, model)]
    if old_model == model:  # As when training goes on. No reader can then get a mixture.
        write_atomically(weights_file, weights)
    elif weights_file.is_file() and _NAMING_WEIGHTS.search(old_model):
        # Two files cannot be replaced in one step, so the old model first moves out of the way.
        spare = folder / f"weights-{uuid.uuid4().hex}.bin"
        moved_model = _NAMING_WEIGHTS.sub(rb'\1%s"' % spare.name.encode(), old_model)
        spare.touch()
        shutil.copymode(weights_file, spare)
        write_in_order([(spare, weights_file.read_bytes()), (model_file, moved_model), *new_pair])
        spare.unlink(missing_ok=True)  # Here, so that a Ctrl-C is still followed by tidying up.
    else:
        write_in_order(new_pair)


def _remove_leftovers(folder: Path) -> None:
    """Remove the drafts and the unused spares of this save, and of any that was killed."""
    with suppress(OSError):  # They do no harm, and the next save tries again.
        model = content_of(folder / MODEL) or b""
        for file in folder.iterdir():
            is_unused_spare = _SPARE.fullmatch(file.name) and file.name.encode() not in model
            if is_unused_spare or _is_our_draft(file.name):
                file.unlink()


def _is_our_draft(name: str) -> bool:
    """Other nets may be being saved in the same folder."""
    draft = DRAFT.fullmatch(name)
    if draft is None:
        return False
    return draft["target"] in (MODEL, WEIGHTS) or _SPARE.fullmatch(draft["target"]) is not None


@contextmanager
def _turn_at(folder: Path) -> Iterator[None]:
    """Wait until no other save is at work in `folder`. Locking the folder itself leaves no file."""
    # Windows cannot lock a folder, and a save in a signal's handler would wait for itself.
    if sys.platform == "win32" or _has_turn.get():
        yield
        return
    import fcntl

    with ExitStack() as held:
        held.callback(_has_turn.reset, _has_turn.set(True))
        with suppress(OSError):  # Some network file systems have no locks.
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
