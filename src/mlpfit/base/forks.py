"""Keeping forked workers away from JAX, whose threads do not survive a fork."""

import os

_jax_started_in: int | None = None
"""The process in which mlpfit has given JAX work."""


def has_inherited_jax() -> bool:
    """Whether this process was forked from one in which mlpfit had started JAX."""
    return _jax_started_in not in (None, os.getpid())


def claim_jax() -> None:
    """Call before giving JAX work. In a forked child it raises, where JAX would hang."""
    global _jax_started_in
    if has_inherited_jax():
        raise RuntimeError(
            "This process was forked after JAX had started, so JAX cannot run in it. Nets still "
            "predict here. To train in workers, use multiprocessing.get_context('spawn')."
        )
    _jax_started_in = os.getpid()
