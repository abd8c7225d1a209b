"""From a `Net` to a module that is made of PyTorch's own classes alone."""

import operator
from collections.abc import Callable

import torch
from torch import fx, nn

from mlpfit.base.types import AnyArray
from mlpfit.net import graph
from mlpfit.net.affine import Float32Scaling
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


def to_torch(net: Net) -> nn.Module:
    net = keeping_usable_scaling(net)
    program = _Program(net)
    scaler = float32_scaling(net, "A PyTorch module")
    if scaler is not None:
        program.scale(scaler)
    for operation in graph.lower(net.layers, training=True):
        program.add(operation)
    return program.module().eval()


class _Program:
    """A graph of modules, and of functions for what PyTorch has no module for."""

    def __init__(self, net: Net) -> None:
        self._net, self._width = net, net.sizes[0]
        self._parts, self._graph = nn.Module(), fx.Graph()
        self._x = self._graph.placeholder("x")
        self._forked: dict[int, fx.Node] = {}
        self._is_sequence = True

    def module(self) -> nn.Module:
        if self._is_sequence:
            return nn.Sequential(*self._parts.children())
        self._graph.output(self._x)
        return fx.GraphModule(self._parts, self._graph, class_name="Net")

    def scale(self, scaler: Float32Scaling) -> None:
        steps = ("offset", operator.sub), ("remainder", operator.sub), ("scale", operator.mul)
        for name, function in steps:
            self._parts.register_buffer(name, torch.tensor(getattr(scaler, name)))
            self._call(function, self._graph.get_attr(name))
        if scaler.clip is not None:
            self._call(torch.clamp, -float(scaler.clip), float(scaler.clip))

    def add(self, operation: graph.Operation) -> None:
        weights = self._net.weights[operation.layer]
        match operation:
            case graph.Affine(units=units, use_bias=use_bias):
                linear = nn.Linear(self._width, units, use_bias, device="meta")  # It draws nothing.
                self._fill(linear, operation, weights.kernel.T, weights.bias if use_bias else None)
                self._width = units
            case graph.Norm():
                gain, offset = weights.norms[operation.role]
                norm = (nn.LayerNorm if operation.centres else nn.RMSNorm)(
                    self._width, operation.epsilon
                )
                self._fill(norm, operation, gain, offset if operation.centres else None)
            case graph.Activation() if operation.name in _ACTIVATIONS:
                self._append(_ACTIVATIONS[operation.name](**operation.arguments))
            case graph.Activation(name="hard_sigmoid"):
                self._call(operator.mul, 1.2)  # PyTorch's slope is 1/6, and ours is 1/5.
                self._append(nn.Hardsigmoid())
            case graph.Activation(name="sin"):
                self._call(torch.sin)
            case graph.Dropout():
                self._append(nn.Dropout(operation.rate))
            case graph.Fork():
                self._forked[operation.layer] = self._x
            case graph.Join():
                self._call(operator.add, self._forked.pop(operation.layer))
            case _:
                raise graph.refusal(operation, self._net.layers, "our PyTorch module")

    def _fill(
        self, module: nn.Module, operation: graph.Operation, weight: AnyArray, bias: AnyArray | None
    ) -> None:
        trainable = self._net.layers[operation.layer].trainable
        for name, array in ("weight", weight), ("bias", bias):
            if array is not None:
                setattr(module, name, nn.Parameter(torch.tensor(array).contiguous(), trainable))
        self._append(module)

    def _append(self, module: nn.Module) -> None:
        name = f"{type(module).__name__.lower()}_{len(self._graph.nodes)}"
        self._parts.add_module(name, module)
        self._x = self._graph.call_module(name, (self._x,))

    def _call(self, function: Callable[..., torch.Tensor], *others: fx.Node | float) -> None:
        self._x, self._is_sequence = self._graph.call_function(function, (self._x, *others)), False
