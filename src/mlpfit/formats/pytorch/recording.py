"""Running a module, and noting each of PyTorch's functions that its input goes through.

So it does not matter how `forward` is written, or whether a layer is a module or a function.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from mlpfit.base.errors import printable, quote
from mlpfit.base.types import Shape
from mlpfit.formats.flow import ordering
from mlpfit.formats.pytorch.tracking import Traced, Tracker

OVERWRITING = "overwriting"
"""The name of a call that stands for a change to a tensor through another view of its memory."""
_IN_PLACE = ("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__")
_QUERIES = {
    *("device", "dim", "dtype", "is_contiguous", "is_cpu", "is_cuda", "is_floating_point"),
    *("is_meta", "is_nested", "is_sparse", "layout", "len", "ndim", "ndimension", "numel"),
    *("requires_grad", "grad_fn", "shape", "size", "repr", "format", "hash"),
}
"""These tell a program nothing of the values, and so its course cannot depend on those."""
_MAKING_CONSTANTS = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_tensor")
"""These take only a type or a shape from their first argument."""
_TAKING_A_MODEL = ("to", "type_as", "expand_as", "view_as")
"""These take only a type or a shape from their second argument."""


@dataclass(frozen=True)
class Call:
    """One call of a function. The first of a recording is the input itself."""

    name: str
    """With no underscores at its ends."""
    place: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    shape: Shape
    """Of the result, as `dtype` is."""
    dtype: Any

    @property
    def sources(self) -> list[int]:
        given = _leaves([*self.arguments, *self.keywords.values()])
        return [each.number for each in given if isinstance(each, Traced)]


class Recording(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """The calls that follow from one input, while this is entered."""

    def __init__(self, x: torch.Tensor) -> None:
        super().__init__()
        self.calls = [Call("input", "The input", (), {}, tuple(x.shape), x.dtype)]
        self.running: list[str] = []
        """What a message calls each module that has begun and not ended, the innermost last."""
        self.peeks: list[str] = []
        """The places that have taken values out of tensors, or put some in."""
        self.tracker = Tracker()
        self.tracker.add(x, Traced(0))

    @contextmanager
    def naming_parts_of(self, root: torch.nn.Module) -> Iterator[None]:
        def begin(label: str, *_: object) -> None:
            self.running.append(label)

        def end(*_: object) -> None:
            self.running.pop()

        with ExitStack() as hooks:
            for name, module in root.named_modules():
                label = label_of(name, module)
                hooks.enter_context(module.register_forward_pre_hook(partial(begin, label)))
                hooks.enter_context(module.register_forward_hook(end))
            yield

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        arguments: Sequence[Any] = (),
        keywords: dict[str, Any] | None = None,
    ) -> Any:
        keywords, spelt = keywords or {}, _name_of(function)
        name, given = spelt.strip("_"), [*arguments, *keywords.values()]
        looked_at = given[:1] if name in _TAKING_A_MODEL else given
        looked_at = given[1:] if name in _MAKING_CONSTANTS else looked_at
        if name in _QUERIES or not any(map(self.tracker.find, _leaves(looked_at))):
            return function(*arguments, **keywords)
        noted = list(map(self._noted, given))
        is_in_place = spelt in (f"{name}_", *_IN_PLACE) or keywords.get("inplace") is True
        if is_in_place and isinstance(noted[0], torch.Tensor):  # It is about to be overwritten.
            noted[0] = noted[0].clone()
        own, named = noted[: len(arguments)], zip(keywords, noted[len(arguments) :], strict=True)
        place = f"{self.running[-1] if self.running else 'The module'} calls {name}, which"
        call = partial(Call, name, place, tuple(own), dict(named))

        result = function(*arguments, **keywords)
        tensors = [each for each in _leaves([result]) if isinstance(each, torch.Tensor)]
        if not tensors:
            self.peeks.append(place)
        for tensor in tensors:
            if is_in_place:  # Any other view of it is now of no use.
                spoiling = Call(OVERWRITING, place, (), {}, (), tensor.dtype)
                self.tracker.overwrite(tensor, self._append(spoiling))
            self.tracker.add(tensor, self._append(call(tuple(tensor.shape), tensor.dtype)))
        return result

    def _append(self, call: Call) -> Traced:
        ordering.check_size(len(self.calls))
        self.calls.append(call)
        return Traced(len(self.calls) - 1)

    def _noted(self, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return tuple(map(self._noted, given))
        return self.tracker.find(given) or given


def label_of(name: str, module: torch.nn.Module) -> str:
    kind = printable(type(module).__name__)
    return f"Layer {quote(name)} ({kind})" if name else f"The {kind}"


def _name_of(function: Any) -> str:
    """Reading an attribute of a tensor, such as its shape, is a call of a descriptor."""
    name = getattr(function, "__name__", repr(function))
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


def _leaves(given: Sequence[Any]) -> Iterator[Any]:
    for each in given:
        yield from _leaves(each) if isinstance(each, list | tuple) else [each]
