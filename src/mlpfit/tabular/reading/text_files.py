"""The text of a table's file, which may be packed, and in any common encoding."""

import bz2
import gzip
import lzma
import sys
import zipfile
import zlib
from pathlib import Path

from mlpfit.base.errors import InputError, quote
from mlpfit.base.files import STANDARD_INPUT, read_bytes, read_stream
from mlpfit.base.imports import require

_PACKINGS = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zip": "zip"}
_DAMAGE = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
"""A zip file raises RuntimeError if it is encrypted, or packed by an unknown method."""
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_CODE_PAGES = (
    *("cp1252", "cp1254", "cp1251", "cp866", "koi8-r", "cp1253", "cp1255", "cp1256"),
    *("cp932", "gb18030", "cp949"),
)
"""A table has few words to judge by. With more to choose from, such as cp1250, Western files are
often misread. With cp1254, which differs from cp1252 in a few letters, they hardly ever are."""


def read_text(path: Path, encoding: str | None, likely: str | None) -> tuple[str, str, str]:
    """A file's text, its encoding, and the lower-case suffix of its name once it is unpacked.

    The path `-` is standard input. A file that is not Unicode has the `likely` encoding, if given.
    """
    content, name = _unpacked(path)
    if not content:
        raise InputError("The file is empty.")
    if encoding is None:
        detected = require("chardet", extra="table").detect(
            content,
            max_bytes=len(content),
            include_encodings=[*_UNICODE, *([likely] if likely else _CODE_PAGES)],
            compat_names=False,
            no_match_encoding="utf-8",
        )
        encoding = detected["encoding"] or "utf-8"
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
    except (LookupError, UnicodeError) as error:
        raise InputError(
            f"This is not text in the encoding {quote(encoding)}: {error}. If it is text, give "
            "encoding. Other tables are read from .xlsx and .parquet files that are not packed."
        ) from None
    return text, encoding, Path(name).suffix.lower()


def _unpacked(path: Path) -> tuple[bytes, str]:
    """What a file holds once it is unpacked, and the name that it then has."""
    if path == STANDARD_INPUT:
        if not hasattr(sys.stdin, "buffer"):
            raise InputError("There is no standard input to read. Give the path of a file.")
        return read_stream(sys.stdin.buffer), path.name
    packing = _PACKINGS.get(path.suffix.lower())
    if packing is None:
        return read_bytes(path), path.name
    with path.open("rb") as packed:
        try:
            if packing != "zip":
                unpacker = {"gzip": gzip, "bzip2": bz2, "xz": lzma}[packing]
                return read_stream(unpacker.open(packed)), path.stem
            archive = zipfile.ZipFile(packed)
            files = [name for name in archive.namelist() if not name.endswith("/")]
            # macOS adds hidden files to an archive.
            names = [name for name in files if not Path(name).name.startswith(".")]
            if len(names) != 1:
                raise InputError(f"The zip file has {quote(names)}, but must have just one table.")
            return read_stream(archive.open(names[0])), names[0]
        except _DAMAGE as error:
            raise InputError(f"This is not a {packing} file, or it is damaged: {error}.") from None
