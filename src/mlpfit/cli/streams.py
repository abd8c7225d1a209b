"""The standard streams, whatever they lead to, and the messages on standard error."""

import io
import os
import re
import sys
from contextlib import suppress

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def prepare() -> None:
    """Make a pipe or a file get the same bytes on any system. A terminal keeps its encoding."""
    # A stream that the shell has closed is None, and the next file opened would take its number.
    # These take the numbers instead. Results then fail to be written, and messages are dropped.
    sys.stdin = sys.stdin or os.fdopen(os.open(os.devnull, os.O_RDONLY))
    sys.stdout = sys.stdout or os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")
    sys.stderr = sys.stderr or os.fdopen(os.open(os.devnull, os.O_WRONLY), "w")
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            if not stream.isatty():
                stream.reconfigure(encoding="utf-8", newline="\n")
            stream.reconfigure(errors="backslashreplace")


def drop_unwritable() -> None:
    """Discard output that cannot be written, on which Python would fail again as it exits."""
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except OSError:
            with suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


def tell(message: object) -> None:
    """Write one line to standard error. If nobody can be told, the command still goes on."""
    with suppress(OSError):
        print(without_controls(str(message).replace("\n", " ")), file=sys.stderr)


def without_controls(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
