"""Keeping the hosts of a `jax.distributed` run in step. On one host, all of this does nothing.

A host that stopped alone would leave the others waiting in their next collective operation.
"""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from mlpfit.base.errors import InputError
from mlpfit.base.types import Indices, PyTree
from mlpfit.training.feed.placement import Placement

Value = TypeVar("Value")
_SUCCEEDED, _FAILED, _BAD_INPUT = range(3)


def is_first(placement: Placement) -> bool:
    return not placement.spans_hosts or jax.process_index() == 0


def from_first(placement: Placement, tree: PyTree) -> PyTree:
    """The first host's arrays."""
    return multihost_utils.broadcast_one_to_all(tree) if placement.spans_hosts else tree


def from_each(value: Value) -> list[Value]:
    """Every host's value, in their order. It travels as a pickle, and may be of any size."""
    content = np.frombuffer(pickle.dumps(value), np.uint8)
    sizes = [(int(high) << 30) + int(low) for high, low in _gather(divmod(len(content), 2**30))]
    padded = multihost_utils.process_allgather(np.pad(content, (0, max(sizes) - len(content))))
    return [pickle.loads(own[:size].tobytes()) for own, size in zip(padded, sizes, strict=True)]


def interrupted_anywhere(placement: Placement, *, here: bool) -> bool:
    """Whether this host has been interrupted. If only another has, this one is too, at once."""
    if any(on_any_host(placement, here)) and not here:
        raise KeyboardInterrupt("Another host was interrupted.")
    return here


def on_any_host(placement: Placement, *flags: bool) -> Sequence[bool]:
    """For each flag, whether any host has it set."""
    if not placement.spans_hosts:
        return flags
    return [bool(of_each_host.any()) for of_each_host in _gather(flags).T]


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
        _gather(_BAD_INPUT if isinstance(error, InputError) else _FAILED)
        raise
    failures = _gather(_SUCCEEDED)
    if failures.any():
        kind = InputError if failures.max() == _BAD_INPUT else RuntimeError
        raise kind(
            f"Host {failures.argmax()} failed, so this one stops too. See that host's error."
        )


def _gather(numbers: int | Sequence[int]) -> Indices:
    """Every host's numbers, along a first axis."""
    return multihost_utils.process_allgather(np.asarray(numbers, np.int32))
