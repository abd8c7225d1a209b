"""Keeping the hosts of a `jax.distributed` run in step. On one host, all of this does nothing.

A host that stopped alone would leave the others waiting in their next collective operation.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from mlpfit.base.errors import InputError
from mlpfit.data.placement import Placement


def is_first(placement: Placement) -> bool:
    return not placement.spans_hosts or jax.process_index() == 0


def from_first(placement: Placement, tree: Any) -> Any:
    """The first host's arrays."""
    return multihost_utils.broadcast_one_to_all(tree) if placement.spans_hosts else tree


def greatest(placement: Placement, number: int) -> int:
    return int(_gather(number).max()) if placement.spans_hosts else number


def require_same(placement: Placement, **numbers: int) -> None:
    if placement.spans_hosts:
        found = _gather([number % 2**31 for number in numbers.values()])
        for name, values in zip(numbers, found.T.tolist(), strict=True):
            if len(set(values)) > 1:
                raise InputError(f"Every host must make the same call, but {name} is {values}.")


def together(placement: Placement) -> AbstractContextManager[None]:
    """A block of local work. If it raises on any host, it raises on all."""
    return _together() if placement.spans_hosts else nullcontext()


@contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        _gather(2 if isinstance(error, InputError) else 1)
        raise
    failures = _gather(0)
    if failures.any():
        kind = InputError if failures.max() == 2 else RuntimeError
        raise kind(
            f"Host {failures.argmax()} failed, so this one stops too. See that host's error."
        )


def _gather(numbers: Any) -> Any:
    return multihost_utils.process_allgather(np.asarray(numbers, np.int32))
