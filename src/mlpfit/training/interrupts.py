"""Stopping a run between chunks, on Ctrl-C or when its task is cancelled."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import TypeVar

Result = TypeVar("Result")
stop_request: ContextVar[threading.Event | None] = ContextVar("stop_request", default=None)
"""Set by whoever starts a run in another thread."""


@contextmanager
def deferred() -> Iterator[threading.Event]:
    """Turn Ctrl-C into an event for the block to look at, and raise it when the block ends.

    A second Ctrl-C raises at once. A program's own handler is left in place.
    """
    event = stop_request.get() or threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield event
        return

    def note(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        event.set()

    signal.signal(signal.SIGINT, note)
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if event.is_set():
        raise KeyboardInterrupt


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
