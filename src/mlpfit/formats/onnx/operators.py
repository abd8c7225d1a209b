"""Replaying an ONNX graph's calls on a `Flow`.

Each operator takes the flow, then a node's inputs, and then its attributes by name. So an attribute
that is not known here is refused, and never ignored.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mlpfit.base.errors import InputError, quote
from mlpfit.base.imports import require
from mlpfit.base.types import AnyArray, Doubles
from mlpfit.formats.flow import ANY_ROWS, TERMS, Flow, Symbolic, Value, as_typed, needed_for
from mlpfit.formats.onnx.calls import (
    FLOAT_TYPES,
    HALF_TYPES,
    PRODUCTS,
    RANDOM,
    WHOLE_TYPES,
    OnnxCall,
    OnnxGraph,
    evaluate,
)

Operator = Callable[..., Value]
Axes = Value | Sequence[int] | None
"""Axes are an attribute in older opsets, and an input in newer ones."""
_SELU = 1.6732632423543772, 1.0507009873554805
_TERMS = (
    *("Abs", "Erf", "Exp", "Log", "Pow", "Reciprocal", "Sqrt"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Where"),
)
_IS_TRAINING = "is in training mode. Export the model again after calling eval()"

_TAKING_SIZES = {("Gather", 0), ("Reshape", 1), ("Expand", 1), ("Shape", 0)}
_TAKING_SIZES |= {("ConstantOfShape", 0), ("Slice", 0), ("Slice", 2)}
"""The operators, with the place of the input, that may read a shape with the number of rows."""
_KEEPING_SHAPE = (
    *("RandomNormalLike", "RandomUniformLike", "Bernoulli", "Clip", "Elu", "Selu", "PRelu"),
    *("Cos", "Tan", "Sinh", "Cosh", "Asinh", "Atan", "Atanh", "Sign", "Floor", "Ceil", "Round"),
    *("HardSwish", "ThresholdedRelu", "Shrink", "CumSum"),
)
"""Operators that a net may lack, and whose value has the shape of their first input."""
_QUANTISED = re.compile(r"(?i:quantize)|QLinear|QGemm|MatMul(Integer|NBits|Bnb4)")


class Replay(NamedTuple):
    source: str
    """The name of the input."""
    output: Value
    element_type: int
    run: Callable[[Doubles], Doubles]
    """It runs the graph itself on rows, once."""


def replay(graph: OnnxGraph, output: str) -> Replay:
    """Replay the calls that the output needs."""
    order = needed_for(output, graph.sources)
    calls = {name: graph.calls[name] for name in order if name in graph.calls}
    shapes_cut = {name: () for name, call in calls.items() if call.operator == "Shape"}
    giving_values = set(needed_for(output, graph.sources | shapes_cut))
    for name, call in calls.items():
        if name not in giving_values and call.operator in _KEEPING_SHAPE:
            calls[name] = replace(call, operator="Identity", inputs=call.inputs[:1], attributes={})
        elif _QUANTISED.search(call.operator):
            raise InputError(
                f"{call.place} shows that the graph is quantised, but a net computes in float32. "
                "Load the model that it was made from."
            )
        elif call.operator in RANDOM:
            raise InputError(
                f"{call.place} draws random numbers, which a net does not. Export the mean or the "
                "logits, or name that value of the graph with output=."
            )
    inputs = [name for name in order if name not in graph.calls and not graph.is_constant(name)]
    shapes = list(map(graph.input_shape, inputs))
    if not inputs:
        raise InputError(f"{quote(output)} is a constant, but a net computes from its inputs.")
    if len(inputs) != 1:
        raise InputError(
            f"The graph has the inputs {quote(inputs)}, but a net has one, with all of a row."
        )
    flow = Flow(shapes[0])
    types = {name: graph.element_type(name) for name in order if name not in calls}
    for name, call in calls.items():  # Before any weights are read.
        with flow.at(call.place):
            if call.operator == "CastLike":
                source, like = call.inputs
                attributes = call.attributes | {"to": types[like]}
                calls[name] = replace(
                    call, operator="Cast", inputs=(source,), attributes=attributes
                )
            elif call.operator not in _OPERATORS or (call.index and call.operator != "Split"):
                raise flow.unknown()
            types[name] = calls[name].element_type(types)
    # A model in 16 bits is read as if in 32. In any other, rounding is part of the function.
    halves = {name: call for name, call in calls.items() if types[name] in HALF_TYPES}
    if not any(call.operator in PRODUCTS for call in halves.values()):
        for name, call in halves.items():
            is_at_ends = name == output and types[name] == types[inputs[0]]
            if call.operator == "Cast" and types[call.inputs[0]] != types[name] and not is_at_ends:
                raise InputError(
                    f"{call.place} rounds its values to 16 bits, which a net does not."
                )

    constants = {name: graph.constant(name) for name in order if graph.is_constant(name)}
    values: dict[str, Value] = {inputs[0]: flow.input, **constants}
    for name, call in calls.items():
        with flow.at(call.place):
            operands = [values[source] if source else None for source in call.inputs]
            values[name] = _as_type(flow, _apply(flow, call, operands), types[name], call)
            if shapes[0][0] == ANY_ROWS and _computes_with_rows(call, operands, values[name]):
                raise flow.fault("converts the number of rows to a value, which a net does not")
    shape_of = {name: value.shape for name, value in values.items()}
    run = partial(evaluate, calls, constants, shape_of, inputs[0])
    return Replay(inputs[0], values[output], types[output], run)


def _apply(flow: Flow, call: OnnxCall, operands: Sequence[Value | None]) -> Value:
    """The value of a call, by the rules of its opset."""
    operator = _OPERATORS[call.operator]
    match call.operator:
        # Before opset 7 training is the default, and until 14 it is told by further outputs.
        case "BatchNormalization" | "Dropout" if call.opset < 7:
            if not call.attributes.get("is_test"):
                raise flow.fault(_IS_TRAINING)
        case "BatchNormalization" if call.outputs > 1:
            raise flow.fault(_IS_TRAINING)
        case "Gemm" | "MatMul" if call.is_frozen:
            operator = partial(_gemm, trainable=False)
        case "Split":
            operator = partial(_split, call.index, call.outputs)
        case "Softmax" if call.opset < 13:
            operator = partial(_softmax_before_13, "softmax")
        case "LogSoftmax" if call.opset < 13:
            operator = partial(_softmax_before_13, "log_softmax")
    return operator(flow, *operands, **call.attributes)


def _as_type(flow: Flow, value: Value, element_type: int, call: OnnxCall) -> Value:
    """The value of a call, in the type that ONNX gives it. Floats have 32 bits at least."""
    if element_type in WHOLE_TYPES and not isinstance(value, Symbolic):
        # This truncates a quotient.
        return flow.computed(partial(np.asarray, dtype=WHOLE_TYPES[element_type]), value)
    if call.operator == "Cast" and element_type not in FLOAT_TYPES:
        raise flow.fault("converts floats to other values, which a net does not")
    if isinstance(value, Symbolic) or value.dtype in (np.float32, np.float64):
        return value
    return flow.computed(partial(np.asarray, dtype=np.float32), value)


def _computes_with_rows(call: OnnxCall, operands: list[Value | None], result: Value) -> bool:
    """Whether a batch's open size goes anywhere but into a shape. No trial could try all sizes."""

    def has_rows(value: Value | None) -> bool:
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "iu" or value.itemsize < 4:
            return False
        return bool(((value % ANY_ROWS == 0) & (value != 0)).any())

    if call.operator == "Equal" and np.all(operands[1] == -1):  # As `expand` looks for a -1.
        return False
    used = (each for i, each in enumerate(operands) if (call.operator, i) not in _TAKING_SIZES)
    return any(map(has_rows, used)) and not has_rows(result)


def _gemm(
    flow: Flow,
    x: Value,
    kernel: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    trainable: bool = True,
) -> Value:
    if transA:
        raise flow.mixes_rows()
    kernel = flow.constant(kernel).T if transB else kernel
    x = flow.multiply(flow.product(x, kernel, trainable=trainable), np.array(alpha))
    if bias is None:
        return x
    return flow.add(x, flow.multiply(bias, np.array(beta)))


def _batch_norm(
    flow: Flow,
    x: Value,
    gain: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    if training_mode:
        raise flow.fault(_IS_TRAINING)
    return flow.batch_norm(x, mean, variance, epsilon, gain, offset)


def _norm(
    name: str,
    flow: Flow,
    x: Value,
    gain: Value,
    offset: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    axes = range(len(x.shape))[axis:]
    return flow.affine(flow.normalize(x, name, epsilon, axes), gain, offset)


def _scaler(flow: Flow, x: Value, *, offset: list[float], scale: list[float]) -> Value:
    return flow.multiply(flow.subtract(x, np.array(offset)), np.array(scale))


def _selu(flow: Flow, x: Value, *, alpha: float = _SELU[0], gamma: float = _SELU[1]) -> Value:
    if not np.allclose((alpha, gamma), _SELU, rtol=5e-6):
        raise flow.fault("has other constants than our selu")
    return flow.activate(x, "selu")


def _gelu(flow: Flow, x: Value, *, approximate: bytes = b"none") -> Value:
    return flow.activate(x, {b"none": "gelu", b"tanh": "gelu_new"}[approximate])


def _dropout(
    flow: Flow,
    x: Value,
    rate: Value | None = None,
    is_training: Value | None = None,
    *,
    ratio: float = 0,
    seed: int = 0,
) -> Value:
    if is_training is not None and flow.constant(is_training):
        raise flow.fault(_IS_TRAINING)
    return flow.drop(x, as_typed(ratio if rate is None else flow.constant(rate).item()))


def _cast(flow: Flow, x: Value, *, to: int, saturate: int = 1, round_mode: bytes = b"") -> Value:
    """The reader gives every value its type. The last two attributes are only for 8-bit floats."""
    return x


def _softmax_before_13(name: str, flow: Flow, x: Value, *, axis: int = 1) -> Value:
    """It takes all the axes from `axis` on as one."""
    return flow.reshape(flow.softmax(_flatten(flow, x, axis=axis), -1, name), x.shape)


def _reshape(flow: Flow, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    return flow.reshape(x, [size or x.shape[i] for i, size in enumerate(_listed(flow, shape))])


def _flatten(flow: Flow, x: Value, *, axis: int = 1) -> Value:
    return flow.reshape(x, [int(np.prod(x.shape[:axis])), -1])


def _squeeze(flow: Flow, x: Value, axes: Axes = None) -> Value:
    return flow.reshape_as(x, partial(np.squeeze, axis=_listed(flow, axes) or None))


def _unsqueeze(flow: Flow, x: Value, axes: Axes) -> Value:
    return flow.reshape_as(x, partial(np.expand_dims, axis=_listed(flow, axes)))


def _reduce(
    function: Callable[..., Any],
    flow: Flow,
    x: Value,
    axes: Axes = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    listed = _listed(flow, axes)
    if noop_with_empty_axes and not listed:
        if function is np.linalg.vector_norm:  # x itself in older releases, and |x| in newer.
            raise flow.fault("has no axes, on whose meaning releases of ONNX differ")
        return x
    return flow.reduce(function, x, listed or range(len(x.shape)), keeps_axes=bool(keepdims))


def _concat(flow: Flow, *parts: Value, axis: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    if any(isinstance(part, Symbolic) for part in parts):
        raise flow.fault("sets values side by side, but a net has no branches")
    return flow.computed(lambda *arrays: np.concatenate(arrays, axis), *parts)


def _slice(
    flow: Flow, x: Value, starts: Axes, ends: Axes, axes: Axes = None, steps: Axes = None
) -> Value:
    first, last = _listed(flow, starts), _listed(flow, ends)
    along, strides = _listed(flow, axes) or range(len(first)), _listed(flow, steps)
    for axis, *bounds in zip(along, first, last, strides or [1] * len(first), strict=True):
        x = flow.take(x, slice(*bounds), axis)
    return x


def _split(
    index: int,
    parts: int,
    flow: Flow,
    x: Value,
    split: Axes = None,
    *,
    axis: int = 0,
    num_outputs: int = 0,
) -> Value:
    """One of so many parts. Unless their sizes are given, only the last may be smaller."""
    sizes = _listed(flow, split) or [-(-x.shape[axis] // parts)] * parts
    return flow.take(x, slice(sum(sizes[:index]), sum(sizes[: index + 1])), axis)


def _constant_of_shape(flow: Flow, sizes: Value, *, value: Any = None) -> Value:
    number = 0.0 if value is None else require("onnx", extra="onnx").numpy_helper.to_array(value)
    shape = _listed(flow, sizes)
    fill = partial(np.broadcast_to, shape=shape)
    return flow.computed(fill, np.reshape(number, ()), size=math.prod(shape))


def _expand(flow: Flow, x: Value, sizes: Value) -> Value:
    shape = np.broadcast_shapes(x.shape, _listed(flow, sizes))
    if shape == x.shape:
        return x
    if isinstance(x, Symbolic):
        raise flow.unknown()
    return flow.computed(partial(np.broadcast_to, shape=shape), x, size=math.prod(shape))


def _listed(flow: Flow, numbers: Axes) -> tuple[int, ...]:
    return () if numbers is None else flow.whole_numbers(numbers)


def _activation(name: str) -> Operator:
    return lambda flow, x: flow.activate(x, name)


def _term(function: Callable[..., AnyArray]) -> Operator:
    return lambda flow, *operands: flow.each(function, *operands)


_OPERATORS: dict[str, Operator] = {
    "Gemm": _gemm,
    "MatMul": lambda flow, x, kernel: flow.product(x, kernel),
    "Add": Flow.add,
    "Sum": Flow.total,
    "Sub": Flow.subtract,
    "Mul": Flow.multiply,
    "Div": Flow.divide,
    "Neg": Flow.negate,
    "Max": Flow.maximum,
    "Min": Flow.minimum,
    "Clip": lambda flow, x, min=None, max=None: flow.clip(x, min, max),
    "Scaler": _scaler,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": partial(_norm, "layer"),
    "RMSNormalization": partial(_norm, "rms"),
    "Dropout": _dropout,
    # Activations
    **{
        name: _activation(name.lower())
        for name in ("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "Mish", "Sin")
    },
    "LeakyRelu": lambda flow, x, alpha=0.01: flow.leaky_relu(x, alpha),
    "PRelu": Flow.leaky_relu,
    "Elu": lambda flow, x, alpha=1: flow.elu(x, alpha),
    "Celu": lambda flow, x, alpha=1: flow.celu(x, alpha),
    "Selu": _selu,
    "Gelu": _gelu,
    "Swish": lambda flow, x, *, alpha=1: flow.sharpened(x, "swish", alpha),
    "HardSigmoid": lambda flow, x, alpha=0.2, beta=0.5: flow.hard_sigmoid(x, as_typed(alpha), beta),
    "Softmax": lambda flow, x, axis=-1: flow.softmax(x, axis),
    "LogSoftmax": lambda flow, x, axis=-1: flow.softmax(x, axis, "log_softmax"),
    # The terms of activations and norms that are spelt out
    **{name: _term(TERMS[name.lower()]) for name in _TERMS},
    "ReduceL2": partial(_reduce, np.linalg.vector_norm),
    "ReduceLogSumExp": partial(_reduce, np.logaddexp.reduce),
    "ReduceMax": partial(_reduce, np.max),
    "ReduceMean": partial(_reduce, np.mean),
    "ReduceSum": partial(_reduce, np.sum),
    # Shapes and types
    "Identity": lambda flow, x: x,
    "Cast": _cast,
    "Flatten": _flatten,
    "Reshape": _reshape,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Shape": lambda flow, x, start=0, end=None: np.array(x.shape[start:end], int),
    "Concat": _concat,
    "Gather": lambda flow, x, places, axis=0: flow.take(x, places, axis),
    "Slice": _slice,
    "Split": _split,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Transpose": lambda flow, x, perm=None: flow.constant(x).transpose(perm),
}
