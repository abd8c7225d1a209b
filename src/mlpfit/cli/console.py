"""How a command hears from whoever started it, by signals, and tells them of trouble."""

import _thread
import atexit
import re
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

_SIGNALS = [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hasattr(signal, "SIGHUP") else [])]
_SECONDS_TO_REPEAT = 0.1
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

signals_received: list[int] = []
_may_interrupt = False


@contextmanager
def handling_signals() -> Iterator[None]:
    """Record Ctrl-C, SIGTERM and SIGHUP in the block, unless the process is to ignore them."""
    taken = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, _on_signal) for number in taken}
    # Python prints and drops what is raised in a finalizer, or in JAX's callback for garbage
    # collection. `_on_signal` will raise it again, so there is nothing to print.
    report = sys.unraisablehook
    sys.unraisablehook = lambda lost: None if signals_received else report(lost)
    try:
        yield
    finally:
        sys.unraisablehook = report
        for number, handler in before.items():
            signal.signal(number, handler)
            # JAX's handler of exit runs after this one. A signal in it would print a traceback, or
            # change the status of a command that is over.
            atexit.register(signal.signal, number, signal.SIG_IGN)


@contextmanager
def interrupts(*, allowed: bool) -> Iterator[None]:
    """Say whether a signal raises `KeyboardInterrupt` in the block. If not, it does so after."""
    global _may_interrupt
    before, _may_interrupt = _may_interrupt, allowed
    try:
        yield
    finally:
        _may_interrupt = before
    stop_if_signalled()


def stop_if_signalled() -> None:
    """A signal's own `KeyboardInterrupt` may have been dropped, or turned into an `ImportError`."""
    if signals_received:
        raise KeyboardInterrupt


def _on_signal(number: int, frame: FrameType | None) -> None:
    if not signals_received:
        _thread.start_new_thread(_repeat, (number,))  # `Thread.start` takes locks that may be held.
    signals_received.append(number)
    # The tidying up after a `KeyboardInterrupt` is left to finish.
    error = sys.exception()
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    if _may_interrupt and error is None:
        raise KeyboardInterrupt


def _repeat(number: int) -> None:
    """A person would press Ctrl-C again if it got lost, but a job scheduler signals only once."""
    time.sleep(_SECONDS_TO_REPEAT)
    while signals_received:
        _thread.interrupt_main(signal.Signals(number))
        time.sleep(_SECONDS_TO_REPEAT)


def tell(message: object) -> None:
    """Write one line to standard error. If nobody can be told, the command still goes on."""
    with suppress(OSError):
        print(without_controls(str(message).replace("\n", " ")), file=sys.stderr)


def without_controls(text: str) -> str:
    """The text with escapes for the characters that a terminal would obey."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
