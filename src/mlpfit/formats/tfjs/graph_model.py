"""From a graph model, which is a TensorFlow graph as JSON, to a `Net`."""

import base64
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mlpfit.base.errors import InputError, printable, quote
from mlpfit.base.types import Shape
from mlpfit.formats.chain import net_for
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.flow import ANY_ROWS, TERMS, Flow, Value, check_size, needed_for
from mlpfit.formats.tfjs.folder import Tensors
from mlpfit.net.net import Net

_FLOATS = ("DT_FLOAT", "DT_DOUBLE", 1, 2)
_HALF = ("DT_HALF", 19)
"""TensorFlow.js computes in float32 where a node has this type."""
_ACTIVATIONS = ("Relu", "Relu6", "Elu", "Selu", "Sigmoid", "Tanh", "Softplus", "Softsign", "Sin")
_TERMS = (
    *("Abs", "Erf", "Erfc", "Exp", "Log", "Log1p", "Pow", "Reciprocal", "Rsqrt", "Sqrt", "Square"),
    *("SquaredDifference", "Greater", "GreaterEqual", "Less", "LessEqual", "SelectV2"),
)
_METHODS: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(("Add", "AddV2", "BiasAdd"), Flow.add),
    "AddN": Flow.total,
    "Sub": Flow.subtract,
    "Mul": Flow.multiply,
    "RealDiv": Flow.divide,
    "Neg": Flow.negate,
    "Maximum": Flow.maximum,
    "Minimum": Flow.minimum,
    "ClipByValue": Flow.clip,
    "Softmax": partial(Flow.softmax, axis=-1),
    "LogSoftmax": partial(Flow.softmax, axis=-1, name="log_softmax"),
    "Prelu": Flow.leaky_relu,
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {"Mean": np.mean, "Sum": np.sum, "Max": np.max}
_ATTRIBUTES = {
    "AddN": ("N",),
    "BiasAdd": ("data_format",),
    "Cast": ("SrcT", "DstT", "Truncate"),
    "Const": ("dtype", "value"),
    "LeakyRelu": ("alpha",),
    "MatMul": ("transpose_a", "transpose_b", "grad_a", "grad_b"),
    "_FusedMatMul": (
        *("transpose_a", "transpose_b", "grad_a", "grad_b", "fused_ops", "leakyrelu_alpha"),
        *("num_args", "TArgs", "epsilon"),
    ),
    "Placeholder": ("dtype", "shape"),
    "Reshape": ("Tshape",),
    **dict.fromkeys(_REDUCTIONS, ("keep_dims", "Tidx")),
}
"""The attributes that are read or change no prediction, beside the type `T` of any node."""


def read(data: Cursor, tensors: Tensors) -> Net:
    listed = data["modelTopology"]["node"].items()
    check_size(len(listed))
    nodes = {node["name"].text(): node for node in listed}
    sources = {name: _sources(node) for name, node in nodes.items()}
    output = _output(data, nodes, sources)
    order = needed_for(output, sources)
    for name in order:
        if name not in nodes:
            raise InputError(f"The graph reads {quote(name)}, but has no node of that name.")
    inputs = [name for name in order if nodes[name]["op"].value == "Placeholder"]
    if len(inputs) != 1:
        raise InputError(f"The graph has the inputs {quote(inputs)}, but a net has one.")

    flow = Flow(_input_shape(nodes[inputs[0]]))
    values: dict[str, Value] = {inputs[0]: flow.input}
    for name in order:
        operation = nodes[name]["op"].text()
        attributes, operands = nodes[name].get("attr"), [values[each] for each in sources[name]]
        with flow.at(f"Node {quote(name)} ({printable(operation[:60])})"):
            if operation == "Const":
                values[name] = tensors.take(name)
            elif name not in values:
                if not operands:
                    raise flow.unknown()
                values[name] = _apply(flow, operation, attributes, *operands)
            _check_attributes(flow, operation, attributes)
    return net_for(values[output])


def _check_attributes(flow: Flow, operation: str, attributes: Cursor) -> None:
    for name in attributes.entries():
        # An underscore marks a note of TensorFlow's optimizers, which is no part of the operation.
        if name not in ("T", *_ATTRIBUTES.get(operation, ())) and not name.startswith("_"):
            raise flow.fault(f"has the attribute {quote(name)}, which a net has no place for")
    dtype = attributes.get("T").get("type")
    if dtype and dtype.value not in (*_FLOATS, *_HALF) and operation not in ("Identity", "Reshape"):
        raise flow.fault(f"computes in {quote(dtype.value)}, but a net computes in floats")


def _apply(flow: Flow, operation: str, attributes: Cursor, x: Value, *rest: Value) -> Value:
    def setting(name: str, kind: str, default: object) -> Any:
        given = attributes.get(name)
        return (given[kind] if given and kind == "f" else given.get(kind, default)).value

    order = attributes.get("data_format").get("s")
    if order and len(x.shape) > 2 and _decoded(order) != "NHWC":
        raise flow.fault(f"has the data_format {quote(_decoded(order))}, but a net has only NHWC")
    if operation in _ACTIVATIONS:
        return flow.activate(x, operation.lower())
    if operation in _TERMS:
        return flow.each(TERMS[operation.lower()], x, *rest)
    if operation in _METHODS:
        return _METHODS[operation](flow, x, *rest)
    if operation in _REDUCTIONS:
        keeps_axes = bool(setting("keep_dims", "b", False))
        return flow.reduce(
            _REDUCTIONS[operation], x, flow.whole_numbers(*rest), keeps_axes=keeps_axes
        )
    match operation:
        case "Identity" | "StopGradient" | "Snapshot":
            return x
        case "IdentityN" if not rest:
            return x
        case "Cast" if setting("DstT", "type", None) in _FLOATS:
            return x
        case "Reshape":
            return flow.reshape(x, flow.whole_numbers(*rest))
        case "LeakyRelu":
            return flow.leaky_relu(x, setting("alpha", "f", 0.2))
        case "MatMul" | "_FusedMatMul" if not setting("transpose_a", "b", False):
            kernel, *more = rest
            is_transposed = setting("transpose_b", "b", False)
            x = flow.product(x, flow.constant(kernel).T if is_transposed else kernel)
            for fused in attributes.get("fused_ops").get("list").get("s").items():
                name = _decoded(fused)
                if name == "LeakyRelu":
                    x = flow.leaky_relu(x, setting("leakyrelu_alpha", "f", 0.2))
                elif name in ("BiasAdd", "Prelu"):
                    x = _METHODS[name](flow, x, more.pop(0))
                elif name in _ACTIVATIONS:
                    x = flow.activate(x, name.lower())
                else:
                    raise flow.fault(f"is fused with {quote(name)}, which a net does not have")
            return x
    raise flow.unknown()


def _sources(node: Cursor) -> list[str]:
    """The nodes whose values a node reads. A name after ^ only says what must run first."""
    names = (source.text() for source in node.get("input").items())
    return [name.removesuffix(":0") for name in names if not name.startswith("^")]


def _output(data: Cursor, nodes: dict[str, Cursor], sources: dict[str, list[str]]) -> str:
    signature = data.get("signature") or data.get("userDefinedMetadata").get("signature")
    listed = signature.get("outputs").entries().values()
    outputs = [output["name"].text().removesuffix(":0") for output in listed]
    if not outputs:
        read = {source for own in sources.values() for source in own}
        outputs = [name for name in nodes if sources[name] and name not in read]
    if len(outputs) != 1:
        raise InputError(f"The graph has the outputs {quote(outputs)}, but a net has one.")
    return outputs[0]


def _input_shape(node: Cursor) -> Shape:
    attributes = node.called(f"Input {quote(node['name'].value)}")["attr"]
    dtype, axes = attributes["dtype"]["type"], attributes["shape"]["shape"]["dim"]
    if dtype.value not in _FLOATS:
        raise dtype.fault("but a net takes floats")
    sizes = [str(axis.get("size", 0).value) for axis in axes.items()]
    if sizes[:1] == ["-1"]:
        sizes[0] = str(ANY_ROWS)
    if len(sizes) < 2 or not all(size.isdecimal() and len(size) < 19 for size in sizes):
        raise axes.fault("but a net takes rows of one known size")
    return tuple(map(int, sizes))


def _decoded(name: Cursor) -> str:
    """The text of an attribute, which converters write in base 64 or as a list of bytes."""
    is_listed = isinstance(name.value, list)
    return (bytes(name.value) if is_listed else base64.b64decode(name.text())).decode()
