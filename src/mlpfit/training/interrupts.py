"""Stopping a run between chunks, on Ctrl-C or when its task is cancelled, and keeping its work."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import TypeVar

from mlpfit.base.errors import InputError, told

Result = TypeVar("Result")
stop_request: ContextVar[threading.Event | None] = ContextVar("stop_request", default=None)
"""Set by whoever starts a run in another thread."""
_NOTE = "error.partial "


@contextmanager
def deferred() -> Iterator[threading.Event]:
    """Turn Ctrl-C into an event for the block to look at, and raise it when the block ends.

    A second Ctrl-C raises at once. A program's own handler is left in place.
    """
    event = stop_request.get() or threading.Event()

    def note(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        event.set()

    with _on_ctrl_c(note) as is_handled:
        yield event
    if is_handled and event.is_set():
        raise KeyboardInterrupt


@contextmanager
def carrying(work_so_far: Callable[[], object]) -> Iterator[None]:
    """Give whatever the block raises the attribute `partial`, and a note that says so."""
    try:
        yield
    except BaseException as error:
        with _on_ctrl_c(lambda number, frame: None):  # Another press must not lose the work.
            try:
                partial = work_so_far()
            except Exception as failure:  # Such as a lack of memory. The first error matters more.
                partial, note = None, f"is None, as the work could not be read. {told(failure)}"
            else:
                note = "is None, as there was no work to keep."
            if partial is not None:
                note = f"has the work so far, {partial!r}. At a prompt: sys.last_value.partial"
            # A callback may raise one error again and again, or pass on that of a fit of its own.
            notes = [own for own in getattr(error, "__notes__", ()) if not own.startswith(_NOTE)]
            if partial is not None or not isinstance(error, InputError):  # A refusal says it all.
                notes.append(_NOTE + note)
            vars(error).update(partial=partial, __notes__=notes)
        raise


@contextmanager
def _on_ctrl_c(handler: Callable[[int, FrameType | None], None]) -> Iterator[bool]:
    """Use this handler for the block, unless the program has its own. Say whether it is used."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield False
        return
    try:
        signal.signal(signal.SIGINT, handler)
        yield True
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


async def in_thread(run: Callable[[], Result]) -> Result:
    """Run in a thread. If the task is cancelled, the run has stopped by the time that is raised."""
    import asyncio

    event = threading.Event()

    def stoppable() -> Result:
        stop_request.set(event)
        try:
            return run()
        except StopIteration as error:  # A future cannot hold one, and would never be done.
            raise RuntimeError("A callback raised StopIteration.") from error

    task = asyncio.ensure_future(asyncio.to_thread(stoppable))
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        event.set()
        await asyncio.wait([task])
        task.exception()  # Retrieved, so that asyncio does not log it. The cancellation wins.
        raise
    finally:
        event.set()  # However the waiting has ended, no run goes on with nobody to wait for it.
