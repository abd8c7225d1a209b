"""Keeping two calls from training one trainer at once."""

import threading

from mlpfit.base import forks


class Exclusive:
    """A lock that is held for the length of a training call, and raises where it would wait."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        forks.claim_jax()
        if not self._lock.acquire(blocking=False):
            raise RuntimeError("This trainer is already training. Wait for that call to end.")

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
