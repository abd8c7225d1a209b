"""From a module to a `Net`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from mlpfit.base.errors import InputError, printable, quote, told
from mlpfit.base.types import AnyArray
from mlpfit.formats.comparing import check_same, trial_rows
from mlpfit.formats.flow import ordering
from mlpfit.formats.flow.chain import net_for
from mlpfit.formats.flow.operations import Flow, Value
from mlpfit.formats.pytorch.functions import CONVERTING, FUNCTIONS, RESHAPING
from mlpfit.formats.pytorch.recording import OVERWRITING, Call, Recording, label_of
from mlpfit.formats.pytorch.restoring import restoring
from mlpfit.formats.pytorch.tracking import Traced
from mlpfit.net.net import Net

_ROWS = 7
_NOT_DENSE = ("conv", "pooling", "rnn", "sparse", "transformer")
"""Modules of `torch.nn.modules`, whose layers cannot even be run on flat rows."""
_PASS_A_PART = (
    "Pass the layers that give the one array you need, such as "
    "torch.nn.Sequential(policy.mlp_extractor.policy_net, policy.action_net)."
)


def from_torch(given: object) -> Net:
    module = _checked(given)
    with restoring(module), torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            module.eval()
        except Exception as error:
            raise InputError(f"The module's eval() fails: {told(error)}") from error
        like = _first_weights(module)
        net = net_for(_replay(module, *_record(module, like)))
        x = trial_rows(net)
        try:
            found = np.array(_array(module(torch.tensor(x).to(like))), float, order="C")
        except Exception as error:
            raise InputError(f"The module fails on {len(x)} rows: {told(error)}") from error
        # Some modules skip a batch norm for a lone row. Others cannot take one, which is no harm.
        with suppress(Exception):
            found.reshape(len(x), -1)[0] = _array(module(torch.tensor(x[:1]).to(like))).ravel()
        is_coarse = _loses_digits(like)
    check_same(net, x, found, "The module", is_coarse=is_coarse)
    return net


def _checked(given: Any) -> torch.nn.Module:
    if isinstance(given, Mapping):
        raise InputError(
            "module is a dict, which as a state_dict has weights but no layers. Load it into its "
            "module, and pass that."
        )
    if not isinstance(given, torch.nn.Module):
        raise InputError(f"module is {quote(given)}, but must be a torch.nn.Module. {_PASS_A_PART}")
    # These two wrap a module that computes the same.
    module = given.module if isinstance(given, torch.nn.DataParallel) else given
    module = getattr(module, "_orig_mod", module)
    for name, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            raise InputError(
                f"{label_of(name, part)} is TorchScript, whose steps cannot be seen. Pass the "
                "module that it was made from, or export it as ONNX."
            )
        tensors = (*part.parameters(recurse=False), *part.buffers(recurse=False))
        if any(torch.nn.parameter.is_lazy(each) or each.is_meta for each in tensors):
            raise InputError(f"{label_of(name, part)} has no weights yet.")
    return module


def _first_weights(module: torch.nn.Module) -> torch.Tensor:
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point():
            return tensor
    raise InputError("The module has no weights in floats, and so no dense layer.")


def _loses_digits(like: torch.Tensor) -> bool:
    """Whether a product of such tensors has fewer digits than float32, as in 16 bits or TF32.

    PyTorch has several settings for that, and reading one raises if another has been set.
    """
    number, side = 1 + 2**-12, 128  # Smaller matrices may keep all their digits regardless.
    x = torch.full((side, side), number, dtype=torch.float32).to(like)
    return bool(torch.nn.functional.linear(x, torch.eye(side).to(like))[0, 0].item() != number)


def _record(module: torch.nn.Module, like: torch.Tensor) -> tuple[list[Call], int]:
    """The calls of a run, and the number of that which gives the output.

    A module does not say how many inputs it has, so it is tried with those of each matrix.
    """
    matrices = [each for each in (*module.parameters(), *module.buffers()) if each.ndim == 2]
    failures = []
    for width in dict.fromkeys(matrix.shape[axis] for axis in (1, 0) for matrix in matrices):
        x = torch.rand(_ROWS, width).to(like)
        recording = Recording(x)
        try:
            with recording.naming_parts_of(module), recording:
                result = module(x)
        except InputError:
            raise
        except Exception as error:
            failures.append((recording.running[-1:], width, error))
        else:
            return recording.calls, _output_of(recording, result)
    for name, part in module.named_modules():
        if _is_not_dense(part):
            raise InputError(f"{label_of(name, part)} is no layer of a dense net.")
    if not failures:
        raise InputError("The module has no matrix of weights, and so no dense layer.")
    running, width, cause = failures[0]
    raise InputError(
        f"{''.join(running) or 'The module'} fails when the module is given one array, (rows, "
        f"{width}): {told(cause)} {_PASS_A_PART} If it takes only rows of another shape, export "
        "it as ONNX."
    ) from cause


def _output_of(recording: Recording, result: Any) -> int:
    if isinstance(result, list | tuple) and len(result) == 1:
        (result,) = result
    if not isinstance(result, torch.Tensor):
        raise InputError(
            f"The module returns a {printable(type(result).__name__)}, but a net gives one array, "
            f"and has no branches. {_PASS_A_PART}"
        )
    if recording.peeks:
        raise InputError(
            f"{recording.peeks[0]} reads or sets single values, so other rows might take another "
            f"course. {_PASS_A_PART}"
        )
    traced = recording.tracker.find(result)
    if traced is None:
        raise InputError("The module's output is not computed from its input by PyTorch.")
    return traced.number


def _replay(module: torch.nn.Module, calls: list[Call], output: int) -> Value:
    flow = Flow(calls[0].shape)
    values: dict[int, Value] = {0: flow.input}
    # A module that is frozen throughout is so for predicting, and not to say what to train.
    is_partly_frozen = any(parameter.requires_grad for parameter in module.parameters())

    def operand(given: Any) -> Any:
        if isinstance(given, Traced):
            return values[given.number]
        return _array(given) if isinstance(given, torch.Tensor) else given

    sources = {number: call.sources for number, call in enumerate(calls)}
    for number in sorted({*ordering.needed_for(output, sources)} - {0}):
        call = calls[number]
        with flow.at(call.place):
            keywords = {key: operand(given) for key, given in call.keywords.items()}
            if call.name == "linear" and is_partly_frozen:
                keywords["trainable"] = not _has_frozen_weights(call)
            values[number] = _apply(flow, call, list(map(operand, call.arguments)), keywords)
    return values[output]


def _apply(flow: Flow, call: Call, arguments: list[Any], keywords: dict[str, Any]) -> Value:
    if call.name == OVERWRITING:
        raise flow.fault("changes values in place that are then read through another tensor")
    if "input" in keywords:
        arguments.insert(0, keywords.pop("input"))
    given = (*arguments, *keywords.values())
    if call.name == "view" and any(isinstance(each, torch.dtype) for each in given):
        raise flow.fault("reads the bits of its values as another dtype")
    is_converted = call.name in CONVERTING and call.dtype.is_floating_point
    if is_converted or call.name in RESHAPING or _only_adds_or_drops_axes(call, arguments):
        return flow.reshape(arguments[0], call.shape)
    if call.name not in FUNCTIONS:
        raise flow.unknown()
    if call.name == "rms_norm":
        eps = arguments.pop() if len(arguments) == 4 else keywords.get("eps")
        computed_in = torch.promote_types(call.dtype, torch.float32)
        keywords["eps"] = torch.finfo(computed_in).eps if eps is None else eps
    return FUNCTIONS[call.name](flow, *arguments, **keywords)


def _only_adds_or_drops_axes(call: Call, arguments: list[Any]) -> bool:
    """As `y[:, 0]` does to a single output."""
    if call.name != "getitem":
        return False
    x, index = arguments
    parts = index if isinstance(index, tuple) else (index,)
    is_basic = all(part is None or part is ... or type(part) in (int, slice) for part in parts)
    return is_basic and torch.Size(x.shape).numel() == torch.Size(call.shape).numel()


def _has_frozen_weights(linear: Call) -> bool:
    weight = linear.keywords["weight"] if "weight" in linear.keywords else linear.arguments[1]
    return isinstance(weight, torch.nn.Parameter) and not weight.requires_grad


def _is_not_dense(part: torch.nn.Module) -> bool:
    homes = (kind.__module__ for kind in type(part).__mro__)
    return any(home.removeprefix("torch.nn.modules.") in _NOT_DENSE for home in homes)


def _array(tensor: torch.Tensor) -> AnyArray:
    is_half = tensor.is_floating_point() and tensor.itemsize < 4
    return (tensor.float() if is_half else tensor).numpy(force=True)
