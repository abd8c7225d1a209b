"""Running a command: results on standard output, and any trouble as one line on standard error."""

import os
import sys
import warnings
from collections.abc import Callable, Sequence

from cyclopts import App, CycloptsError, Parameter

from mlpfit import __version__
from mlpfit.base.errors import DivergedError, InputError
from mlpfit.cli import nets, tables
from mlpfit.cli.output import one_line

app = App(
    "mlpfit",
    help="Train dense networks on tables, and keep them as plain JSON.",
    version=__version__,
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
    exit_on_error=False,
    print_error=False,
    suppress_keyboard_interrupt=False,
)
_COMMANDS: list[Callable[..., None]] = [
    nets.init,
    tables.fit,
    tables.predict,
    tables.evaluate,
    nets.summary,
    nets.convert,
]
for _order, _command in enumerate(_COMMANDS):
    app.command(_command, sort_key=_order)


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 2 for a faulty command line, and 1 for any other failure."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(arguments)
            sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return _fail("Interrupted.", 130)
    except CycloptsError as error:
        return _fail(f"{error} See mlpfit --help.", 2)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}." if error.filename else error, 1)
    except (InputError, DivergedError, MemoryError, ModuleNotFoundError, UnicodeError) as error:
        return _fail(error, 1)
    return 0


def _fail(message: object, status: int) -> int:
    print(f"mlpfit: {one_line(message)}", file=sys.stderr)
    return status


def _show_warning(message: Warning | str, *place: object, **more: object) -> None:
    print(f"mlpfit: warning: {one_line(message)}", file=sys.stderr)
