"""PyTorch's modules, both ways.

To import a module, `recording` runs it, and `functions` replays what it did on a `Flow`.
"""

import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from mlpfit.base.errors import InputError, quote, told
from mlpfit.base.types import AnyArray, Doubles
from mlpfit.formats.chain import net_for
from mlpfit.formats.comparing import check_object
from mlpfit.formats.pytorch.functions import replay, to_numpy
from mlpfit.formats.pytorch.recording import PASS_A_PART, label_of, record, restoring
from mlpfit.net import graph
from mlpfit.net.dense import Dense
from mlpfit.net.folding import float32_scaling, keeping_usable_scaling
from mlpfit.net.net import Net

_ACTIVATIONS: dict[str, Callable[..., nn.Module]] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leaky_relu": lambda alpha: nn.LeakyReLU(alpha),
    "elu": nn.ELU,
    "selu": nn.SELU,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "softplus": nn.Softplus,
    "softsign": nn.Softsign,
    "swish": nn.SiLU,
    "mish": nn.Mish,
    "gelu": nn.GELU,
    "gelu_new": lambda: nn.GELU("tanh"),
    "softmax": lambda: nn.Softmax(-1),
    "log_softmax": lambda: nn.LogSoftmax(-1),
}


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

        def run(x: Doubles) -> Doubles:
            found = np.array(to_numpy(module(torch.tensor(x).to(like))), float, order="C")
            # Some modules skip a batch norm for a lone row. Others refuse one, which is no harm.
            with suppress(Exception):
                alone = to_numpy(module(torch.tensor(x[:1]).to(like)))
                found.reshape(len(x), -1)[0] = alone.ravel()
            return found

        check_object(net, run, "The module", is_coarse=_loses_digits(like))
    return net


def _checked(given: Any) -> nn.Module:
    if isinstance(given, Mapping):
        raise InputError(
            "module is a dict, which as a state_dict has weights but no layers. Load it into its "
            "module, and pass that."
        )
    if not isinstance(given, nn.Module):
        raise InputError(f"module is {quote(given)}, but must be a torch.nn.Module. {PASS_A_PART}")
    # DataParallel and torch.compile wrap a module that computes the same.
    module = given.module if isinstance(given, nn.DataParallel) else given
    module = getattr(module, "_orig_mod", module)
    for name, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            raise InputError(
                f"{label_of(name, part)} is TorchScript, whose steps cannot be seen. Pass the "
                "module that it was made from, or export it as ONNX."
            )
        tensors = (*part.parameters(recurse=False), *part.buffers(recurse=False))
        if any(nn.parameter.is_lazy(each) or each.is_meta for each in tensors):
            raise InputError(f"{label_of(name, part)} has no weights yet.")
    return module


def _loses_digits(like: torch.Tensor) -> bool:
    """Whether a product of such tensors has fewer digits than float32, as in 16 bits or TF32.

    PyTorch has several settings for that, and reading one raises if another has been set.
    """
    number, side = 1 + 2**-12, 128  # Smaller matrices may keep all their digits regardless.
    x = torch.full((side, side), number, dtype=torch.float32).to(like)
    return bool(nn.functional.linear(x, torch.eye(side).to(like))[0, 0].item() != number)


def to_torch(net: Net) -> nn.Module:
    """A module that is made of PyTorch's own classes alone.

    It is a `Sequential`, unless a step needs a function that PyTorch has no module for.
    """
    net = keeping_usable_scaling(net)
    scaling = float32_scaling(net, "A PyTorch module")
    parts, program = nn.Module(), fx.Graph()
    x, forked = program.placeholder("x"), {}

    def module(part: nn.Module, x: fx.Node) -> fx.Node:
        name = f"{type(part).__name__.lower()}_{len(program.nodes)}"
        parts.add_module(name, part)
        return program.call_module(name, (x,))

    def function(target: Callable[..., torch.Tensor], *operands: fx.Node | float) -> fx.Node:
        return program.call_function(target, operands)

    def parameter(array: AnyArray, layer: Dense) -> nn.Parameter:
        return nn.Parameter(torch.tensor(array).contiguous(), layer.trainable)

    if scaling is not None:
        steps = ("offset", operator.sub), ("remainder", operator.sub), ("scale", operator.mul)
        for name, target in steps:
            parts.register_buffer(name, torch.tensor(getattr(scaling, name)))
            x = function(target, x, program.get_attr(name))
        if scaling.clip is not None:
            x = function(torch.clamp, x, -float(scaling.clip), float(scaling.clip))
    for operation in graph.lower(net.layers, training=True):
        layer, weights = net.layers[operation.layer], net.weights[operation.layer]
        match operation:
            case graph.Affine(use_bias=use_bias):
                linear = nn.Linear(*weights.kernel.shape, use_bias, device="meta")  # Draws nothing.
                linear.weight = parameter(weights.kernel.T, layer)
                if use_bias:
                    linear.bias = parameter(weights.bias, layer)
                x = module(linear, x)
            case graph.Norm(centres=centres):
                gain, offset = weights.norms[operation.role]
                norm = (nn.LayerNorm if centres else nn.RMSNorm)(len(gain), operation.epsilon)
                norm.weight = parameter(gain, layer)
                if centres:
                    norm.bias = parameter(offset, layer)
                x = module(norm, x)
            case graph.Activation() if operation.name in _ACTIVATIONS:
                x = module(_ACTIVATIONS[operation.name](**operation.arguments), x)
            case graph.Activation(name="hard_sigmoid"):  # PyTorch's slope is 1/6, and ours is 1/5.
                x = module(nn.Hardsigmoid(), function(operator.mul, x, 1.2))
            case graph.Activation(name="sin"):
                x = function(torch.sin, x)
            case graph.Dropout():
                x = module(nn.Dropout(operation.rate), x)
            case graph.Fork():
                forked[operation.layer] = x
            case graph.Join():
                x = function(operator.add, x, forked.pop(operation.layer))
            case _:
                raise graph.refusal(operation, net.layers, "our PyTorch module")
    if not any(node.op == "call_function" for node in program.nodes):
        return nn.Sequential(*parts.children()).eval()
    program.output(x)
    return fx.GraphModule(parts, program, class_name="Net").eval()
