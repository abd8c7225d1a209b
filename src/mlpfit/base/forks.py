"""Keeping forked workers away from JAX, whose threads do not survive a fork."""

import os
import sys
from contextlib import suppress
from pathlib import Path

_AN_ANCESTOR = -1
_PF_FORKNOEXEC = 0x40
"""Linux's flag for a process that was forked, and has not run a new program since."""

_jax_started_in: int | None = None
"""The number of the process in which JAX is known to have started."""


def has_inherited_jax() -> bool:
    """Whether this process descends by forks from one in which JAX had started."""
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


def _has_jax_started() -> bool:
    """JAX has no public way to ask, but once it has started it refuses a new number of devices."""
    jax = sys.modules.get("jax")
    if jax is None:
        return False
    devices = jax.config.jax_num_cpu_devices
    try:
        jax.config.update("jax_num_cpu_devices", devices + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", devices)
    return False


def _is_fork_without_xla_threads() -> bool:
    """Only Linux can say. XLA gives its pools' threads names that start with tf_."""
    process = Path("/proc/self")
    if not (process / "stat").exists():
        return False
    flags = int((process / "stat").read_bytes().rpartition(b")")[2].split()[6])
    for thread in (process / "task").iterdir():
        with suppress(OSError):  # The thread has just ended.
            if (thread / "comm").read_bytes().startswith(b"tf_"):
                return False
    return bool(flags & _PF_FORKNOEXEC)


def _before_fork() -> None:
    if _jax_started_in is None and _has_jax_started():
        claim_jax()


# The hook sees every fork from now on. An earlier one shows only in the threads that it lost.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
    if _has_jax_started() and _is_fork_without_xla_threads():
        _jax_started_in = _AN_ANCESTOR
