"""Writing ONNX: a graph from `input`, `(batch, in)`, to `output`, `(batch, out)`, in float32."""

import json
import math
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from mlpfit.base.extras import require
from mlpfit.base.saving import write_atomically
from mlpfit.base.types import ArrayLike
from mlpfit.formats import names
from mlpfit.net import graph
from mlpfit.net.affine import Float32Scaling
from mlpfit.net.folding import float32_scaling, folded_in_place
from mlpfit.net.net import Net
from mlpfit.net.weights import NormWeights

_OPSET, _IR_VERSION = 17, 8
"""Old enough for every runtime in use. Gelu, Mish and RMS norms came later, and are spelt out."""
_OPERATORS: dict[str, tuple[str, dict[str, Any]]] = {
    "relu": ("Relu", {}),
    "leaky_relu": ("LeakyRelu", {}),
    "elu": ("Elu", {}),
    "selu": ("Selu", {}),
    "sigmoid": ("Sigmoid", {}),
    "hard_sigmoid": ("HardSigmoid", {"alpha": 0.2, "beta": 0.5}),
    "tanh": ("Tanh", {}),
    "softplus": ("Softplus", {}),
    "softsign": ("Softsign", {}),
    "sin": ("Sin", {}),
    "softmax": ("Softmax", {"axis": -1}),
    "log_softmax": ("LogSoftmax", {"axis": -1}),
}
_SPELT_OUT = ("relu6", "swish", "mish", "gelu", "gelu_new")


def write(net: Net, path: Path) -> None:
    net = folded_in_place(net)
    scaler = float32_scaling(net, "ONNX")
    onnx = require("onnx", extra="onnx")
    nodes = _Nodes(onnx)
    _add_layers(nodes, net, "input" if scaler is None else _scale(nodes, scaler, "input"))
    nodes.nodes[-1].output[0] = "output"

    def rows(name: str, width: int) -> list[Any]:
        return [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", width])]

    ends = rows("input", net.sizes[0]), rows("output", net.sizes[-1])
    model = onnx.helper.make_model(
        onnx.helper.make_graph(nodes.nodes, "net", *ends, nodes.constants),
        producer_name="mlpfit",
        ir_version=_IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
    )
    onnx.helper.set_model_props(model, {key: json.dumps(v) for key, v in names.note(net).items()})
    write_atomically(path, model.SerializeToString())


class _Nodes:
    """The nodes and constants of an ONNX graph, as it is built."""

    def __init__(self, onnx: ModuleType) -> None:
        self._onnx = onnx
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def __call__(self, operator: str, *inputs: str | ArrayLike, **attributes: object) -> str:
        """Add a node, and give the name of its result. Inputs are names or constants."""
        named = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        result = f"{operator}_{len(self.nodes)}"
        self.nodes.append(self._onnx.helper.make_node(operator, named, [result], **attributes))
        return result

    def _constant(self, value: ArrayLike) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(self._onnx.numpy_helper.from_array(np.float32(value), name))
        return name


def _scale(node: _Nodes, scaler: Float32Scaling, x: str) -> str:
    x = node("Mul", node("Sub", node("Sub", x, scaler.offset), scaler.remainder), scaler.scale)
    return x if scaler.clip is None else node("Clip", x, -scaler.clip, scaler.clip)


def _normalize(node: _Nodes, norm: graph.Norm, weights: NormWeights, x: str) -> str:
    if norm.centres:
        return node("LayerNormalization", x, *weights, axis=-1, epsilon=norm.epsilon)
    mean_square = node("ReduceMean", node("Mul", x, x), axes=[-1])
    deviation = node("Sqrt", node("Add", mean_square, norm.epsilon))
    return node("Mul", node("Div", x, deviation), weights.gain)


def _add_layers(node: _Nodes, net: Net, x: str) -> None:
    forked = {}
    for operation in graph.lower(net.layers):
        match operation:
            case graph.Affine():
                kernel, bias = net.weights[operation.layer]
                x = node("Gemm", x, kernel, *([bias] if operation.use_bias else []))
            case graph.Activation() if operation.name in (*_OPERATORS, *_SPELT_OUT):
                x = _activate(node, operation, x)
            case graph.Norm():
                x = _normalize(
                    node, operation, net.weights[operation.layer].norms[operation.role], x
                )
            case graph.Fork():
                forked[operation.layer] = x
            case graph.Join():
                x = node("Add", forked.pop(operation.layer), x)
            case _:
                raise graph.refusal(operation, net.layers, "our ONNX graph")


def _activate(node: _Nodes, activation: graph.Activation, x: str) -> str:
    match activation.name:
        case "relu6":
            return node("Clip", x, 0, 6)
        case "swish":
            return node("Mul", x, node("Sigmoid", x))
        case "mish":
            return node("Mul", x, node("Tanh", node("Softplus", x)))
        case "gelu":
            gate = node("Erf", node("Div", x, math.sqrt(2)))
        case "gelu_new":
            cubic = node("Add", x, node("Mul", node("Pow", x, 3), 0.044715))
            gate = node("Tanh", node("Mul", cubic, math.sqrt(2 / math.pi)))
        case _:
            operator, attributes = _OPERATORS[activation.name]
            return node(operator, x, **attributes, **activation.arguments)
    return node("Mul", node("Mul", x, node("Add", gate, 1)), 0.5)
