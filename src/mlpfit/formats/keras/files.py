"""Reading a `.keras` file: a zip of `config.json`, `metadata.json` and weights in HDF5."""

import math
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

from mlpfit.base.arrays import checked
from mlpfit.base.errors import InputError, quote, told
from mlpfit.base.extras import require
from mlpfit.base.files import MAX_FILE_BYTES, about, check_weight_bytes, parse_json
from mlpfit.base.types import Floats, Shape
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.keras.layers import Source, check_supported, translate
from mlpfit.formats.keras.steps import as_key
from mlpfit.net.net import Net

CONFIG, METADATA, WEIGHTS = "config.json", "metadata.json", "model.weights.h5"
_MAX_JSON_BYTES = 2**26
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)


def read(file: Path) -> Net:
    # The weights are unpacked to a file, as an optimizer's state beside them is twice their size.
    with tempfile.TemporaryFile() as unpacked:
        config, version = _unpack(file, unpacked)
        h5py = require("h5py", extra="keras")
        try:
            with h5py.File(unpacked, "r") as stored:
                take = _Weights(h5py, stored).take
                is_keras_3 = not version.startswith("2.")
                return translate(Source(config=config, take=take, is_keras_3=is_keras_3)).net()
        except InputError:
            raise
        except (OSError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"{WEIGHTS} is damaged. {told(error)}") from None


def _unpack(file: Path, weights: IO[bytes]) -> tuple[Cursor, str]:
    """The config and Keras's version. The weights are unpacked only if a net can be that."""
    try:
        with zipfile.ZipFile(file) as archive:
            limits = {CONFIG: _MAX_JSON_BYTES, METADATA: _MAX_JSON_BYTES, WEIGHTS: MAX_FILE_BYTES}
            for name, limit in limits.items():
                _check_member(archive, name, limit)
            config = Cursor(_json(archive, CONFIG))
            version = Cursor(_json(archive, METADATA), METADATA)["keras_version"].text()
            check_supported(config)
            with archive.open(WEIGHTS) as packed:
                shutil.copyfileobj(packed, weights)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"This .keras file is damaged. {told(error)}") from None
    return config, version


def _check_member(archive: zipfile.ZipFile, name: str, limit: int) -> None:
    if name not in archive.namelist():
        raise InputError(f"A .keras file holds {name}, but this has none.")
    member = archive.getinfo(name)
    if member.file_size > limit:
        raise InputError(
            f"{name} unpacks to {member.file_size:,} bytes, past the limit, {limit:,}."
        )
    if member.header_offset < 0:
        raise zipfile.BadZipFile(f"{name} starts before the archive does")
    # zipfile unpacks the others with no bound on the memory that one step takes.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f"{name} is compressed in a way that Keras does not use.")


def _json(archive: zipfile.ZipFile, name: str) -> Any:
    with archive.open(name) as member, about(name):
        return parse_json(member.read(_MAX_JSON_BYTES))


class _Weights:
    """The layers' arrays in an open HDF5 file. Nothing is read from any other file."""

    def __init__(self, h5py: Any, stored: Any) -> None:
        self._h5py, self._stored, self._bytes = h5py, stored, 0
        paths: list[str] = []
        stored.visit(paths.append)  # It follows no link.
        self._paths = {as_key(str(path)): path for path in paths}

    def take(self, key: str, shape: Shape) -> Floats:
        found = self._stored[self._paths[key]] if key in self._paths else None
        if not isinstance(found, self._h5py.Dataset):
            raise InputError(f"{WEIGHTS} has no {quote(key)}, which a layer needs.")
        if found.external or found.is_virtual:
            raise InputError(f"{quote(key)} lies outside the .keras file.")
        if found.shape != shape or found.dtype.kind != "f":
            raise InputError(
                f"{quote(key)} is {found.dtype} of shape {found.shape}, but its layer has floats "
                f"of shape {shape}."
            )
        self._bytes += 4 * max(math.prod(shape), math.prod(found.chunks or ()))
        check_weight_bytes(self._bytes)
        return checked(found[...], quote(key))
