"""Which call last wrote each tensor. Tensors are known by their memory, as many may share it."""

from collections import defaultdict
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Traced:
    """Stands for a tensor that was computed from the input, by the call with this number."""

    number: int


class Tracker:
    """The tensors that have been computed from the input."""

    def __init__(self) -> None:
        self._by_memory: dict[int, dict[object, Traced]] = defaultdict(dict)
        self._kept: list[torch.Tensor] = []
        """So that no later tensor gets their memory."""

    def find(self, given: object) -> Traced | None:
        if not isinstance(given, torch.Tensor):
            return None
        return self._by_memory.get(_memory(given), {}).get(_view(given))

    def add(self, tensor: torch.Tensor, traced: Traced) -> None:
        self._by_memory[_memory(tensor)][_view(tensor)] = traced
        self._kept.append(tensor)

    def overwrite(self, tensor: torch.Tensor, traced: Traced) -> None:
        """For every view of the tensor's memory."""
        views = self._by_memory[_memory(tensor)]
        views.update(dict.fromkeys(views, traced))


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _view(tensor: torch.Tensor) -> object:
    if tensor.layout != torch.strided:
        return None
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
