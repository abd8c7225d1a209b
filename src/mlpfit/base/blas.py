"""Keeping the products of NumPy and SciPy on one thread for a while."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_lock = threading.RLock()
"""The limit is the whole process's. Blocks that overlapped would each restore the other's."""
_libraries = cache(ThreadpoolController)


@contextmanager
def on_one_thread() -> Iterator[None]:
    """For many small products, whose bytes then do not depend on the number of threads.

    NumPy and SciPy each have a pool that spins while it waits. Taking turns on two cores, as in
    `scipy.optimize`, they were measured to be up to 30 times slower.
    """
    with _lock, _libraries().limit(limits=1, user_api="blas"):
        yield
