"""A Ctrl-C that cannot get lost. SIGTERM and SIGHUP count as one.

Python raises `KeyboardInterrupt` wherever it happens to be. In JAX's callback for garbage
collection that is printed and dropped, and in an import it may become an `ImportError`, which
the importer may well catch. So it is raised again at the next call of a function of mlpfit's.
"""

import atexit
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hasattr(signal, "SIGHUP") else [])]
_received: list[int] = []


class _Interrupt(KeyboardInterrupt):
    """Ctrl-C. If the base class passes through an `exec`, Python dies by the signal as it exits."""


class Stopped(KeyboardInterrupt):
    """How a block ends that has had a signal. It has the number of the first."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextmanager
def always_stopping() -> Iterator[None]:
    """After a signal the block soon ends in `Stopped`, unless it is ignored or another's."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual = signal.SIG_DFL, signal.default_int_handler
    before = {number: signal.getsignal(number) for number in _SIGNALS}
    taken = [number for number in _SIGNALS if before[number] in usual]
    tracer, report = sys.gettrace(), sys.unraisablehook

    def on_signal(number: int, frame: FrameType | None) -> None:
        # Only a person's second press is urgent: `timeout` and a closing terminal signal twice.
        is_urgent = bool(_received) and number == signal.SIGINT
        can_wait = not is_urgent and _is_fragile(frame)
        _received.append(number)
        sys.settrace(_stop_in_our_code)
        if not can_wait and not _is_stopping():
            raise _Interrupt

    def on_dropped(dropped: "sys.UnraisableHookArgs") -> None:
        if _received:
            sys.settrace(_stop_in_our_code)  # Python turns off a tracer that has raised.
        else:
            report(dropped)

    try:
        sys.unraisablehook = on_dropped
        for number in taken:
            signal.signal(number, on_signal)
        yield
    finally:
        sys.settrace(tracer)
        sys.unraisablehook = report
        for number in taken:
            signal.signal(number, before[number])
            # JAX's handler of exit runs after this one. A signal in it would print a traceback, or
            # change the status of a command that is over.
            atexit.register(signal.signal, number, signal.SIG_IGN)
        if _received:
            first = _received[0]
            _received.clear()
            raise Stopped(first)  # In place of whatever error it has become.


@contextmanager
def undisguised() -> Iterator[None]:
    """For a part of such a block that is to be tidied up after Ctrl-C, whatever that has become."""
    try:
        yield
    except Exception as error:
        if _received:
            interrupt = _Interrupt()
            vars(interrupt)["partial"] = getattr(error, "partial", None)
            raise interrupt from None
        raise


def _stop_in_our_code(frame: FrameType, event: str, argument: object) -> None:
    module = _module_of(frame)
    if module.startswith("mlpfit.") and module != __name__ and not _is_stopping():
        raise _Interrupt


def _is_stopping() -> bool:
    """Whether this is the tidying up after a Ctrl-C, which must be left to finish."""
    error = sys.exception()
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _is_fragile(frame: FrameType | None) -> bool:
    """Whether an error here could crash the process.

    A C++ extension may abort if it is starting, and XLA would go on compiling while Python exits.
    """
    return any(
        caller.f_code.co_qualname.startswith("ExtensionFileLoader.")
        or _module_of(caller).startswith("jax.")
        for caller, _ in traceback.walk_stack(frame)
    )


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
