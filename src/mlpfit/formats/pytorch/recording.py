"""Running a module to note each of PyTorch's functions that its input goes through.

So it does not matter how `forward` is written, or whether a layer is a module or a function.
Symbolic tracing would stop at the first `if x.dim() == 1`. But a run takes just one branch, so a
module that reads its tensors' values is refused, and the net is then checked against the module on
other rows, and on another number of them. Whatever the run does to the module is undone.
"""

import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.nn.modules.lazy import LazyModuleMixin

from mlpfit.base.errors import InputError, printable, quote, told
from mlpfit.base.types import AnyArray, Shape
from mlpfit.formats.flow import check_size

_ROWS = 7
_NOT_DENSE = ("conv", "pooling", "rnn", "sparse", "transformer")
"""Modules of `torch.nn.modules`, whose layers cannot even be run on flat rows."""
PASS_A_PART = (
    "Pass the layers that give the one array you need, such as "
    "torch.nn.Sequential(policy.mlp_extractor.policy_net, policy.action_net)."
)

OVERWRITING = "overwriting"
"""The name of a call that stands for a change to a tensor through another view of its memory."""
_IN_PLACE = ("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__")
_QUERIES = {
    *("device", "dim", "dtype", "is_contiguous", "is_cpu", "is_cuda", "is_floating_point"),
    *("is_meta", "is_nested", "is_sparse", "layout", "len", "ndim", "ndimension", "numel"),
    *("requires_grad", "grad_fn", "shape", "size", "repr", "format", "hash"),
}
"""These functions tell a program nothing of a tensor's values, so it cannot branch on them."""
_MAKING_CONSTANTS = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_tensor")
"""These functions take only a type or a shape from their first argument."""
_IMITATING = ("to", "type_as", "expand_as", "view_as")
"""These functions take only a type or a shape from their second argument."""

_PICKING = (
    *("getitem", "narrow", "select", "index_select", "unbind", "flip"),
    *("chunk", "split", "split_with_sizes", "tensor_split", "hsplit"),
)
"""These functions give some of the values of their first argument."""

_NO_STATE_OF_A_MODULE = (type, ModuleType, torch.optim.Optimizer)


@dataclass(frozen=True)
class Traced:
    """Stands for a tensor that was computed from the input, by the call with this number."""

    number: int


@dataclass(frozen=True)
class TorchCall:
    """One call of a function. The first of a recording is the input itself."""

    name: str
    """The function's name, with no underscores at its ends."""
    place: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    shape: Shape
    """The shape of the result, whose type is `dtype`."""
    dtype: Any
    picked: AnyArray | None = None
    """For a function that picks values: the flat index of each in its first argument."""

    @property
    def sources(self) -> list[int]:
        given = _leaves([*self.arguments, *self.keywords.values()])
        return [each.number for each in given if isinstance(each, Traced)]


def record(module: torch.nn.Module, like: torch.Tensor) -> tuple[list[TorchCall], int]:
    """The calls of a run on tensors of the dtype and device of `like`, and the output's number.

    A module does not say how many inputs it has, so it is tried with each side of each matrix.
    """
    matrices = [each for each in (*module.parameters(), *module.buffers()) if each.ndim == 2]
    failures = []
    for width in dict.fromkeys(matrix.shape[axis] for axis in (1, 0) for matrix in matrices):
        x = torch.rand(_ROWS, width).to(like)
        recording = _Recording(x)
        try:
            with recording.naming_parts_of(module), recording:
                result = module(x)
        except InputError:
            raise
        except Exception as error:
            failures.append((recording.running[-1:], width, error))
        else:
            return recording.calls, recording.number_of_output(result)
    for name, part in module.named_modules():
        homes = (kind.__module__ for kind in type(part).__mro__)
        if any(home.removeprefix("torch.nn.modules.") in _NOT_DENSE for home in homes):
            raise InputError(f"{label_of(name, part)} is no layer of a dense net.")
    if not failures:
        raise InputError("The module has no matrix of weights, and so no dense layer.")
    running, width, cause = failures[0]
    raise InputError(
        f"{''.join(running) or 'The module'} fails when the module is given one array, (rows, "
        f"{width}): {told(cause)} {PASS_A_PART} If it takes only rows of another shape, export "
        "it as ONNX."
    ) from cause


class _Recording(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """The calls that follow from one input, while this is entered."""

    def __init__(self, x: torch.Tensor) -> None:
        super().__init__()
        self.calls = [TorchCall("input", "The input", (), {}, tuple(x.shape), x.dtype)]
        self.running: list[str] = []
        """What a message calls each module that has begun and not ended, the innermost last."""
        self._peeks: list[str] = []
        """The places that have taken values out of tensors, or put some in."""
        self._by_memory: dict[int, dict[object, Traced]] = defaultdict(dict)
        """The call that last wrote each view of each piece of memory, which tensors may share."""
        self._by_memory[_memory(x)][_view(x)] = Traced(0)
        self._kept = [x]
        """Traced tensors stay alive, so that no later tensor gets their memory."""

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
        looked_at = given[:1] if name in _IMITATING else given
        looked_at = given[1:] if name in _MAKING_CONSTANTS else looked_at
        if name in _QUERIES or not any(map(self._find, _leaves(looked_at))):
            return function(*arguments, **keywords)
        noted = list(map(self._noted, given))
        is_in_place = spelt in (f"{name}_", *_IN_PLACE) or keywords.get("inplace") is True
        if is_in_place and isinstance(noted[0], torch.Tensor):  # It is about to be overwritten.
            noted[0] = noted[0].clone()
        own, named = noted[: len(arguments)], zip(keywords, noted[len(arguments) :], strict=True)
        place = f"{self.running[-1] if self.running else 'The module'} calls {name}, which"
        call = partial(TorchCall, name, place, tuple(own), dict(named))

        result = function(*arguments, **keywords)
        tensors = [each for each in _leaves([result]) if isinstance(each, torch.Tensor)]
        if not tensors:
            self._peeks.append(place)
        picks: list[Any] = [None] * len(tensors)
        traced = [isinstance(each, Traced) for each in _leaves(noted)]
        if name in _PICKING and arguments and traced[0] and not any(traced[1:]):
            x = arguments[0]
            numbers = torch.arange(x.numel(), device=x.device).reshape(x.shape)
            pieces = _leaves([function(numbers, *arguments[1:], **keywords)])
            picks = [piece.numpy(force=True) for piece in pieces]
        for tensor, picked in zip(tensors, picks, strict=True):
            views = self._by_memory[_memory(tensor)]
            if is_in_place:  # Any other view of its memory is now of no use.
                spoiling = TorchCall(OVERWRITING, place, (), {}, (), tensor.dtype)
                views.update(dict.fromkeys(views, self._append(spoiling)))
            views[_view(tensor)] = self._append(call(tuple(tensor.shape), tensor.dtype, picked))
            self._kept.append(tensor)
        return result

    def number_of_output(self, result: Any) -> int:
        """The number of the call that gave what the module returned."""
        if isinstance(result, list | tuple) and len(result) == 1:
            (result,) = result
        if not isinstance(result, torch.Tensor):
            raise InputError(
                f"The module returns a {printable(type(result).__name__)}, but a net gives one "
                f"array, and has no branches. {PASS_A_PART}"
            )
        if self._peeks:
            raise InputError(
                f"{self._peeks[0]} reads or sets single values, so other rows might take "
                f"another course. {PASS_A_PART}"
            )
        traced = self._find(result)
        if traced is None:
            raise InputError("The module's output is not computed from its input by PyTorch.")
        return traced.number

    def _find(self, given: object) -> Traced | None:
        if not isinstance(given, torch.Tensor):
            return None
        return self._by_memory.get(_memory(given), {}).get(_view(given))

    def _append(self, call: TorchCall) -> Traced:
        check_size(len(self.calls))
        self.calls.append(call)
        return Traced(len(self.calls) - 1)

    def _noted(self, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return tuple(map(self._noted, given))
        return self._find(given) or given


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


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _view(tensor: torch.Tensor) -> object:
    if tensor.layout != torch.strided:
        return None
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


@contextmanager
def restoring(module: torch.nn.Module) -> Iterator[None]:
    """A block after which the module and the global random states are as they were.

    A deep copy would not do. PyTorch cannot copy some modules, such as one under the older
    `weight_norm`, and a copy's hooks and lambdas would still act on the original.
    """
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
    """`data` is the memory that the tensor had, which other tensors may share."""
    if (tensor.data_ptr(), tensor.shape) != (data.data_ptr(), data.shape):
        tensor.data = data
    # `equal` is quick, but takes a NaN for a change.
    if not (torch.equal(data, values) or torch.allclose(data, values, 0, 0, equal_nan=True)):
        data.copy_(values)
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)


def _restore_array(array: AnyArray, values: AnyArray) -> None:
    if array.tobytes() != values.tobytes():
        array[...] = values


def _contents(container: Any) -> list[Any]:
    """What a container holds. For a dict, that is each key and then its value."""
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
