"""From a module to a `Net`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from mlpfit.base.errors import InputError, quote, told
from mlpfit.formats.chain import net_for
from mlpfit.formats.comparing import check_same, trial_rows
from mlpfit.formats.pytorch.functions import replay, to_numpy
from mlpfit.formats.pytorch.recording import PASS_A_PART, label_of, record, restoring
from mlpfit.net.net import Net


def from_torch(given: object) -> Net:
    module = _checked(given)
    with restoring(module), torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            module.eval()
        except Exception as error:
            raise InputError(f"The module's eval() fails: {told(error)}") from error
        tensors = *module.parameters(), *module.buffers()
        like = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
        if like is None:
            raise InputError("The module has no weights in floats, and so no dense layer.")
        net = net_for(replay(module, *record(module, like)))
        x = trial_rows(net)
        try:
            found = np.array(to_numpy(module(torch.tensor(x).to(like))), float, order="C")
        except Exception as error:
            raise InputError(f"The module fails on {len(x)} rows: {told(error)}") from error
        # Some modules skip a batch norm for a lone row. Others cannot take one, which is no harm.
        with suppress(Exception):
            found.reshape(len(x), -1)[0] = to_numpy(module(torch.tensor(x[:1]).to(like))).ravel()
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
        raise InputError(f"module is {quote(given)}, but must be a torch.nn.Module. {PASS_A_PART}")
    # DataParallel and torch.compile wrap a module that computes the same.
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


def _loses_digits(like: torch.Tensor) -> bool:
    """Whether a product of such tensors has fewer digits than float32, as in 16 bits or TF32.

    PyTorch has several settings for that, and reading one raises if another has been set.
    """
    number, side = 1 + 2**-12, 128  # Smaller matrices may keep all their digits regardless.
    x = torch.full((side, side), number, dtype=torch.float32).to(like)
    return bool(torch.nn.functional.linear(x, torch.eye(side).to(like))[0, 0].item() != number)
