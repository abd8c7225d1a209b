"""Undoing whatever a module's own code does to it while it is imported.

A deep copy would not do. PyTorch cannot copy some modules, such as one under the older
`weight_norm`, and a copy's hooks and lambdas would still act on the original.
"""

import random
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.nn.modules.lazy import LazyModuleMixin

from mlpfit.base.types import AnyArray

_NO_STATE_OF_A_MODULE = (type, ModuleType, torch.optim.Optimizer)


@contextmanager
def restoring(module: torch.nn.Module) -> Iterator[None]:
    """A block after which the module and the global random states are as they were."""
    cards = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with ExitStack() as undo, torch.random.fork_rng(devices=cards):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        # A module may keep statistics in a plain object. The objects that this holds in turn are
        # not followed, as they may lead to all of the program.
        waiting: list[tuple[Any, bool]] = [(module, False)]
        seen = set()
        while waiting:
            held, is_in_plain_object = waiting.pop()
            if id(held) in seen or isinstance(held, _NO_STATE_OF_A_MODULE):
                continue
            seen.add(id(held))
            match held:
                case torch.nn.Module():
                    if isinstance(held, LazyModuleMixin):  # Its first call changes its class.
                        undo.callback(setattr, held, "__class__", type(held))
                    waiting.append((vars(held), False))
                case torch.Tensor() if _has_plain_values(held):
                    data = held.data
                    undo.callback(_restore_tensor, held, data, data.clone(), held.requires_grad)
                case np.ndarray() if held.flags.writeable:
                    undo.callback(_restore_array, held, held.copy())
                case torch.Generator():
                    undo.callback(held.set_state, held.get_state())
                case np.random.Generator():
                    undo.callback(setattr, held.bit_generator, "state", held.bit_generator.state)
                case dict() | list() | set() | deque() | tuple():
                    undo.callback(_restore_container, held, _contents(held))
                    waiting += ((each, is_in_plain_object) for each in _contents(held))
                case _ if hasattr(held, "__dict__") and not is_in_plain_object:
                    waiting.append((vars(held), True))
        yield


def _has_plain_values(tensor: torch.Tensor) -> bool:
    is_lazy = torch.nn.parameter.is_lazy(tensor)
    return not is_lazy and tensor.layout == torch.strided and not tensor.is_meta


def _restore_tensor(
    tensor: torch.Tensor, data: torch.Tensor, values: torch.Tensor, requires_grad: bool
) -> None:
    """`data` is the memory that it had, which other tensors may share."""
    if (tensor.data_ptr(), tensor.shape) != (data.data_ptr(), data.shape):
        tensor.data = data
    # The first is quick, but takes a NaN for a change.
    if not (torch.equal(data, values) or torch.allclose(data, values, 0, 0, equal_nan=True)):
        data.copy_(values)
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)


def _restore_array(array: AnyArray, values: AnyArray) -> None:
    if array.tobytes() != values.tobytes():
        array[...] = values


def _contents(container: Any) -> list[Any]:
    """Of a dict, each key and then its value."""
    if isinstance(container, dict):
        return [each for item in container.items() for each in item]
    return list(container)


def _restore_container(container: Any, contents: list[Any]) -> None:
    if list(map(id, _contents(container))) == list(map(id, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
