"""Running a command: results on standard output, and any trouble as one line on standard error.

This module imports little, as Ctrl-C gives a traceback until `main` has begun.
"""

import signal
import sys
import warnings
from collections.abc import Sequence

from mlpfit.base.errors import DivergedError, InputError
from mlpfit.cli import ctrl_c, streams


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 2 for a faulty command line, 128 + n for signal n, 1 for other failures."""
    try:
        with ctrl_c.always_stopping(), warnings.catch_warnings():
            streams.prepare()
            warnings.showwarning = _show_warning
            return _run(arguments)
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        return 141
    except KeyboardInterrupt as error:
        number = error.number if isinstance(error, ctrl_c.Stopped) else signal.SIGINT
        return _fail("Interrupted.", 128 + number)
    except Exception as error:
        return _fail(_in_words(error), 1)
    finally:
        streams.drop_unwritable()


def _run(arguments: Sequence[str] | None) -> int:
    from cyclopts import CycloptsError

    from mlpfit.cli.app import app

    try:
        app(arguments)
    except CycloptsError as error:
        return _fail(f"{error} See mlpfit --help.", 2)
    sys.stdout.flush()
    return 0


def _show_warning(message: Warning | str, *place: object, **more: object) -> None:
    streams.tell(f"mlpfit: warning: {message}")


def _in_words(error: Exception) -> str:
    match error:
        case InputError() | DivergedError() | ModuleNotFoundError():
            return str(error)
        case OSError(filename=None):
            return f"{error.strerror or error}."
        case OSError():
            return f"{error.filename}: {error.strerror}."
        case MemoryError():
            return f"There is not enough memory. {error}".strip()
    return f"{type(error).__name__}: {error}"


def _fail(message: str, status: int) -> int:
    streams.tell(f"mlpfit: {message}")
    return status
