"""Threads that run their Python in turns, and step aside only to wait for XLA.

NumPy lets go of the interpreter's lock for each small array. Threads that set up brief runs would
pass it to and fro dozens of times for each, and every such handover has to wake a thread.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import jax

from mlpfit.base.types import PyTree

_taken: ContextVar["threading.Lock | None"] = ContextVar("taken", default=None)


@contextmanager
def taking(turn: "threading.Lock") -> Iterator[None]:
    with turn:
        token = _taken.set(turn)
        try:
            yield
        finally:
            _taken.reset(token)


def step_aside_for(arrays: PyTree) -> None:
    """If this thread has a turn, let the others have theirs until these arrays are ready."""
    if turn := _taken.get():
        turn.release()
        try:
            jax.block_until_ready(arrays)
        finally:
            turn.acquire()
