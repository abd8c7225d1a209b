"""Keeping forked workers away from JAX, whose threads do not survive a fork."""

import os

_started_in: int | None = None


def is_inherited() -> bool:
    """Whether this process was forked from one in which mlpfit had started JAX."""
    return _started_in not in (None, os.getpid())


def claim() -> None:
    """Call before giving JAX work. In a forked child it raises, where JAX would hang."""
    global _started_in
    if is_inherited():
        raise RuntimeError(
            "This process was forked after JAX had started, so JAX cannot run in it. Nets still "
            "predict here. To train in workers, use multiprocessing.get_context('spawn')."
        )
    _started_in = os.getpid()
