"""PyTorch's functions on a `Flow`.

Each in the table takes the flow, and then PyTorch's own arguments.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from mlpfit.base.types import AnyArray
from mlpfit.formats.flow import TERMS, Flow, Symbolic, Value, needed_for
from mlpfit.formats.pytorch.recording import OVERWRITING, TorchCall, Traced

Function = Callable[..., Value]
Axes = int | Sequence[int] | None
Operand = Value | float
_LEAST_SOFTPLUS_THRESHOLD = 14
"""PyTorch gives x itself past the threshold. From here on, float32 cannot tell the difference."""

_TERMS = (
    *("abs", "erf", "exp", "log", "log1p", "pow", "reciprocal", "rsqrt", "sqrt", "square"),
    *("ge", "gt", "le", "lt", "where"),
)
_RESHAPING = {
    *("flatten", "ravel", "reshape", "reshape_as", "squeeze", "unflatten", "unsqueeze", "view"),
    *("view_as", "atleast_1d", "atleast_2d"),
}
_CONVERTING = {
    *("as_tensor", "bfloat16", "clone", "contiguous", "cpu", "cuda", "data", "detach", "double"),
    *("float", "half", "requires_grad", "tensor", "to", "type", "type_as"),
}
"""These functions leave values as they are, if they give floats."""


def replay(module: torch.nn.Module, calls: list[TorchCall], output: int) -> Value:
    """The value of the call with the number `output`, from the calls that it needs."""
    flow = Flow(calls[0].shape)
    values: dict[int, Value] = {0: flow.input}
    # A module that is frozen throughout was frozen to predict, and not to say what to train.
    is_partly_frozen = any(parameter.requires_grad for parameter in module.parameters())

    def operand(given: Any) -> Any:
        if isinstance(given, Traced):
            return values[given.number]
        if type(given) in (list, tuple):
            return type(given)(map(operand, given))
        return to_numpy(given) if isinstance(given, torch.Tensor) else given

    sources = {number: call.sources for number, call in enumerate(calls)}
    for number in sorted({*needed_for(output, sources)} - {0}):
        call = calls[number]
        with flow.at(call.place):
            keywords = {key: operand(given) for key, given in call.keywords.items()}
            if call.name == "linear" and is_partly_frozen:
                weight = call.keywords["weight"] if "weight" in call.keywords else call.arguments[1]
                is_frozen = isinstance(weight, torch.nn.Parameter) and not weight.requires_grad
                keywords["trainable"] = not is_frozen
            values[number] = _apply(flow, call, list(map(operand, call.arguments)), keywords)
    return values[output]


def _apply(flow: Flow, call: TorchCall, arguments: list[Any], keywords: dict[str, Any]) -> Value:
    if call.name == OVERWRITING:
        raise flow.fault("changes values in place that are then read through another tensor")
    if "input" in keywords:
        arguments.insert(0, keywords.pop("input"))
    given = (*arguments, *keywords.values())
    if call.name == "view" and any(isinstance(each, torch.dtype) for each in given):
        raise flow.fault("reads the bits of its values as another dtype")
    is_converted = call.name in _CONVERTING and call.dtype.is_floating_point
    if is_converted or call.name in _RESHAPING:
        return flow.reshape(arguments[0], call.shape)
    if call.picked is not None:
        return _pick(flow, arguments[0], call.picked)
    if call.name not in _FUNCTIONS:
        raise flow.unknown()
    if call.name == "rms_norm":
        eps = arguments.pop() if len(arguments) == 4 else keywords.get("eps")
        computed_in = torch.promote_types(call.dtype, torch.float32)
        keywords["eps"] = torch.finfo(computed_in).eps if eps is None else eps
    return _FUNCTIONS[call.name](flow, *arguments, **keywords)


def _pick(flow: Flow, x: Value, picked: AnyArray) -> Value:
    """The values at these flat indices, which must be the same ones of each row."""
    if not isinstance(x, Symbolic):
        return flow.computed(np.take, x, picked)
    width = x.node.width
    rows = math.prod(x.shape) // width
    places = picked.ravel()[: picked.size // rows]
    of_each_row = np.add.outer(width * np.arange(rows), places).ravel()
    if (places >= width).any() or not np.array_equal(picked.ravel(), of_each_row):
        raise flow.mixes_rows()
    if not x.node.depth and not np.array_equal(places, range(width)):
        raise flow.fault("picks some inputs, so their number cannot be told. Export it as ONNX")
    return flow.pick(x, places, picked.shape)


def to_numpy(tensor: torch.Tensor) -> AnyArray:
    is_half = tensor.is_floating_point() and tensor.itemsize < 4
    return (tensor.float() if is_half else tensor).numpy(force=True)


def _linear(
    flow: Flow, input: Value, weight: Value, bias: Value | None = None, trainable: bool = True
) -> Value:
    product = flow.product(input, flow.constant(weight).T, trainable=trainable)
    return flow.affine(product, None, bias)


def _batch_norm(
    flow: Flow,
    x: Value,
    running_mean: Value,
    running_var: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: float = 0,
    eps: float = 1e-5,
) -> Value:
    if training:
        raise flow.fault("uses the statistics of each batch, but a net takes each row by itself")
    return flow.batch_norm(x, running_mean, running_var, eps, weight, bias)


def _layer_norm(
    flow: Flow,
    x: Value,
    normalized_shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> Value:
    axes = range(-len(normalized_shape), 0)
    return flow.affine(flow.normalize(x, "layer", eps, axes), weight, bias)


def _rms_norm(
    flow: Flow,
    x: Value,
    normalized_shape: Sequence[int],
    weight: Value | None = None,
    *,
    eps: float,
) -> Value:
    axes = range(-len(normalized_shape), 0)
    return flow.affine(flow.normalize(x, "rms", eps, axes), weight, None)


def _dropout(
    flow: Flow, x: Value, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Value:
    if training and p:
        raise flow.fault("drops values in eval mode too, so its outputs are random")
    return flow.drop(x, p)


def _other_dropout(
    flow: Flow, x: Value, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Value:
    """A kind of dropout that a net cannot train with."""
    _dropout(flow, x, p, training)
    return flow.leave_out(x) if p else x


def _random_relu(
    flow: Flow,
    x: Value,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Value:
    if training:
        raise flow.fault("has a random slope in eval mode too")
    return flow.leaky_relu(x, (lower + upper) / 2)


def _softplus(flow: Flow, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    if threshold < _LEAST_SOFTPLUS_THRESHOLD:
        raise flow.fault(f"has a threshold of {threshold:g}, but our softplus has none")
    return flow.sharpened(x, "softplus", beta)


def _softmax(
    name: str,
    flow: Flow,
    x: Value,
    dim: int | None = None,
    _stacklevel: int = 0,
    dtype: None = None,
) -> Value:
    implicit = 0 if len(x.shape) in (0, 1, 3) else 1  # PyTorch's rule
    return flow.softmax(x, implicit if dim is None else dim, name)


def _reduce(
    function: Callable[..., Any], flow: Flow, x: Value, dim: Axes = None, keepdim: bool = False
) -> Value:
    axes = range(len(x.shape)) if dim is None else np.ravel(dim).tolist()
    return flow.reduce(function, x, axes, keeps_axes=keepdim)


def _spread(
    function: Callable[..., Any],
    flow: Flow,
    x: Value,
    dim: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: int | None = None,
) -> Value:
    if isinstance(dim, bool):  # It is `unbiased`, and the spread is that of all values.
        raise flow.mixes_rows()
    lost = int(unbiased) if correction is None else correction
    return _reduce(partial(function, ddof=lost), flow, x, dim, keepdim)


def _join(flow: Flow, tensors: Sequence[Value], dim: int = 0, axis: int = 0) -> Value:
    """A policy may join its groups of observations, and have only one."""
    if len(tensors) != 1:
        raise flow.unknown()
    return tensors[0]


def _add(flow: Flow, x: Operand, other: Operand, *, alpha: float = 1) -> Value:
    return flow.add(_value(x), flow.multiply(_value(other), np.array(alpha)))


def _extreme(method: Function, flow: Flow, x: Value, other: Value) -> Value:
    if not hasattr(other, "shape"):  # Then `other` is an axis.
        raise flow.unknown()
    return method(flow, x, other)


def _value(operand: Operand) -> Value:
    return np.array(operand) if isinstance(operand, int | float) else operand


def _binary(method: Function) -> Function:
    return lambda flow, x, other: method(flow, _value(x), _value(other))


def _reflected(method: Function) -> Function:
    return lambda flow, x, other: method(flow, _value(other), _value(x))


def _activation(name: str) -> Function:
    return lambda flow, x, inplace=False: flow.activate(x, name)


def _term(function: Callable[..., AnyArray]) -> Function:
    return lambda flow, *operands: flow.each(function, *map(_value, operands))


_FUNCTIONS: dict[str, Function] = {
    "linear": _linear,
    **dict.fromkeys(("cat", "concat", "concatenate", "hstack"), _join),
    "logsumexp": partial(_reduce, np.logaddexp.reduce),
    **dict.fromkeys(("matmul", "mm"), lambda flow, x, kernel: flow.product(x, kernel)),
    "addmm": lambda flow, bias, x, kernel: flow.add(flow.product(x, kernel), bias),
    **dict.fromkeys(("add", "radd", "iadd"), _add),
    **dict.fromkeys(("sub", "isub", "subtract"), _binary(Flow.subtract)),
    **dict.fromkeys(("mul", "rmul", "imul", "multiply"), _binary(Flow.multiply)),
    **dict.fromkeys(("div", "idiv", "truediv", "divide", "true_divide"), _binary(Flow.divide)),
    "rsub": _reflected(Flow.subtract),
    "rdiv": _reflected(Flow.divide),
    "neg": Flow.negate,
    **dict.fromkeys(("max", "maximum"), partial(_extreme, Flow.maximum)),
    **dict.fromkeys(("min", "minimum"), partial(_extreme, Flow.minimum)),
    **dict.fromkeys(("clamp", "clip"), lambda flow, x, min=None, max=None: flow.clip(x, min, max)),
    "clamp_min": lambda flow, x, min: flow.clip(x, min, None),
    "clamp_max": lambda flow, x, max: flow.clip(x, None, max),
    "hardtanh": lambda flow, x, min_val=-1, max_val=1, inplace=False: flow.clip(
        x, min_val, max_val
    ),
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "dropout": _dropout,
    **dict.fromkeys(("alpha_dropout", "feature_alpha_dropout", "dropout1d"), _other_dropout),
    # Activations
    **{
        name: _activation(name)
        for name in ("relu", "relu6", "selu", "sigmoid", "tanh", "softsign", "silu", "mish", "sin")
    },
    "leaky_relu": lambda flow, x, negative_slope=0.01, inplace=False: flow.leaky_relu(
        x, negative_slope
    ),
    "rrelu": _random_relu,
    "prelu": Flow.leaky_relu,
    "elu": lambda flow, x, alpha=1, inplace=False: flow.elu(x, alpha),
    "celu": lambda flow, x, alpha=1, inplace=False: flow.celu(x, alpha),
    "gelu": lambda flow, x, approximate="none": flow.activate(
        x, {"none": "gelu", "tanh": "gelu_new"}[approximate]
    ),
    "softplus": _softplus,
    "log_sigmoid": lambda flow, x: _softplus(flow, x, beta=-1),
    "hardsigmoid": lambda flow, x, inplace=False: flow.hard_sigmoid(x, 1 / 6, 0.5),
    "softmax": partial(_softmax, "softmax"),
    "log_softmax": partial(_softmax, "log_softmax"),
    # The terms of activations and norms that are spelt out
    **{name: _term(TERMS[name]) for name in _TERMS},
    "amax": partial(_reduce, np.max),
    "mean": partial(_reduce, np.mean),
    "sum": partial(_reduce, np.sum),
    "std": partial(_spread, np.std),
    "var": partial(_spread, np.var),
}
