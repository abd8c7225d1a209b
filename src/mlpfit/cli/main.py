"""Running a command: results on standard output, and any trouble as one line on standard error.

This module imports little, as Ctrl-C gives a traceback until `main` has begun.
"""

import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from mlpfit.base.errors import DivergedError, InputError
from mlpfit.cli import console


def main() -> int:
    """Run the process's command line, and give its exit status. That of signal n is 128 + n."""
    # A stream that the shell has closed is None, and the next file opened would take its number.
    # The null device takes the number instead. Results then fail to be written, and messages are
    # dropped, where `print` would put them among the results.
    if sys.stdin is None:
        os.open(os.devnull, os.O_RDONLY)
    sys.stdout = sys.stdout or os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")
    sys.stderr = sys.stderr or os.fdopen(os.open(os.devnull, os.O_WRONLY), "w")
    with console.handling_signals():
        try:
            with console.interrupts(allowed=True):
                status = run(sys.argv[1:])
        except KeyboardInterrupt:
            number = next(iter(console.signals_received), signal.SIGINT)
            # Python's own shutdown could crash, as XLA may still be compiling in another thread.
            os._exit(_fail("Interrupted.", 128 + number))
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        except OSError:  # Python's shutdown would try again, complain, and change the status.
            os._exit(status)
    return status


def run(arguments: Sequence[str]) -> int:
    """The exit status: 2 for a faulty command line, 141 for a closed pipe, 1 for other failures."""
    with console.interrupts(allowed=False):  # An import may turn one into another error.
        from cyclopts import CycloptsError

        from mlpfit.cli.commands import app

    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            if not stream.isatty():  # A pipe or a file gets the same bytes on any system.
                stream.reconfigure(encoding="utf-8", newline="\n")
            stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: console.tell(f"mlpfit: warning: {message}")
            app(arguments)
        sys.stdout.flush()
    except CycloptsError as error:
        return _fail(f"{error} See mlpfit --help.", 2)
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        return 141
    except Exception as error:
        console.stop_if_signalled()
        return _fail(_in_words(error), 1)
    return 0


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
    console.tell(f"mlpfit: {message}")
    return status
