"""ONNX files, as PyTorch, tf2onnx, skl2onnx and we write them.

`calls` parses a file and runs it as a check, `outputs` chooses what to read, and `operators`
replays its calls on a `Flow`.
"""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mlpfit.base.errors import listed, quote, warn
from mlpfit.base.files import parse_json
from mlpfit.base.imports import require
from mlpfit.base.saving import write_atomically
from mlpfit.base.types import ArrayLike
from mlpfit.formats.chain import net_for
from mlpfit.formats.comparing import check_same, trial_rows
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.flow import Symbolic
from mlpfit.formats.names import note, with_classes, with_note
from mlpfit.formats.onnx.calls import FROZEN, OnnxGraph
from mlpfit.formats.onnx.operators import replay
from mlpfit.formats.onnx.outputs import interface_of, scores_and_classes
from mlpfit.net.folding import float32_scaling, folded_in_place
from mlpfit.net.graph import Activation, Affine, Fork, Join, Norm, lower, refusal
from mlpfit.net.net import Net
from mlpfit.net.onnx_interface import OnnxInterface, OnnxValue

_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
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
    "softmax": ("Softmax", {"axis": 1}),
    "log_softmax": ("LogSoftmax", {"axis": 1}),
}
_TYPE_NAMES = {"float32": "FLOAT", "float64": "DOUBLE"}
_SPELT_OUT = ("relu6", "swish", "mish", "gelu", "gelu_new")


def read(file: Path, chosen: str | None) -> Net:
    graph = OnnxGraph(file)
    output, classes = scores_and_classes(graph, chosen)
    replayed, noted = replay(graph, output), graph.notes.get("mlpfit")
    # A classifier's file gives labels, which ours does not, so no program could take it for that.
    is_kept = not classes and isinstance(replayed.output, Symbolic) and replayed.output.node.depth
    interface = interface_of(graph, output, replayed, chosen is not None) if is_kept else None
    del graph  # Free its copy of the weights before the net makes another.
    net, run = net_for(replayed.output), replayed.run
    del replayed

    x = trial_rows(net)
    found = run(x)
    # A plain spelling, such as log(1 + exp(x)), overflows where ours does not.
    is_finite = np.isfinite(found).all(1)
    kept = is_finite if is_finite.any() else slice(None)
    causes = "An operator does more there than a net can."
    check_same(net, x[kept], found[kept], "The graph", causes=causes)

    if classes:
        return with_classes(net, classes)
    net = with_note(net, Cursor({"mlpfit": noted and parse_json(noted)}))
    if interface == OnnxInterface.usual(net.sizes[0], net.sizes[-1]):
        return net
    return net._replace(encoding=replace(net._encoding, onnx=interface))


def write(net: Net, path: Path) -> None:
    """Write a graph in float32, with the interface of the file that the net came from, if any."""
    net = folded_in_place(net)
    scaling = float32_scaling(net, "ONNX")
    onnx = require("onnx", extra="onnx")
    interface = (net._encoding.onnx or OnnxInterface.usual(0, 0)).fitted(
        net.sizes[0], net.sizes[-1]
    )
    source, opset = interface.input, interface.opset
    prefix = ""
    while any(re.match(rf"{prefix}\w+_\d", each.name) for each in (source, *interface.outputs)):
        prefix += "mlpfit/"
    nodes: list[Any] = []
    constants: list[Any] = []

    def constant(value: ArrayLike, dtype: str = "float32") -> str:
        name = f"{prefix}constant_{len(constants)}"
        constants.append(onnx.numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def node(operator: str, *inputs: str | ArrayLike, **attributes: object) -> str:
        """Add a node, and give the name of its result. Inputs are names or constants."""
        if operator == "Clip" and opset < 11:
            inputs, attributes = inputs[:1], {"min": float(inputs[1]), "max": float(inputs[2])}
        named = [value if isinstance(value, str) else constant(value) for value in inputs]
        result = f"{prefix}{operator}_{len(nodes)}"
        nodes.append(onnx.helper.make_node(operator, named, [result], **attributes))
        return result

    def element_type(dtype: str) -> int:
        return int(getattr(onnx.TensorProto, _TYPE_NAMES.get(dtype, dtype.upper())))

    x, forked = source.name, {}
    if source.dtype != "float32":
        x = node("Cast", x, to=element_type("float32"))
    if len(source.shape) != 2:
        x = node("Reshape", x, constant([-1, net.sizes[0]], "int64"))
    if scaling is not None:
        centred = node("Sub", node("Sub", x, scaling.offset), scaling.remainder)
        x = node("Mul", centred, scaling.scale)
        if scaling.clip is not None:
            x = node("Clip", x, -scaling.clip, scaling.clip)
    for operation in lower(net.layers):
        weights = net.weights[operation.layer]
        match operation:
            case Affine():
                mark = {} if net.layers[operation.layer].trainable else {"doc_string": FROZEN}
                if operation.use_bias:
                    x = node("Gemm", x, *weights, **mark)
                else:
                    x = node("MatMul", x, weights.kernel, **mark)
            case Activation() if operation.name in (*_ACTIVATIONS, *_SPELT_OUT):
                x = _activate(node, operation, x)
            case Norm(centres=True) if opset >= 17:
                gain, offset = weights.norms[operation.role]
                x = node("LayerNormalization", x, gain, offset, axis=-1, epsilon=operation.epsilon)
            case Norm():
                gain, offset = weights.norms[operation.role]
                x = node("Sub", x, node("ReduceMean", x, axes=[1])) if operation.centres else x
                mean_square = node("ReduceMean", node("Mul", x, x), axes=[1])
                deviation = node("Sqrt", node("Add", mean_square, operation.epsilon))
                x = node("Mul", node("Div", x, deviation), gain)
                x = node("Add", x, offset) if operation.centres else x
            case Fork():
                forked[operation.layer] = x
            case Join():
                x = node("Add", forked.pop(operation.layer), x)
            case _:
                raise refusal(operation, net.layers, "our ONNX graph")
    first = next(each for each in interface.outputs if each.is_nets)
    if first.shape[1:] != (net.sizes[-1],):
        sizes = [size if isinstance(size, int) else -1 for size in first.shape]
        x = node("Reshape", x, constant(sizes, "int64"))
    if first.dtype != "float32":
        node("Cast", x, to=element_type(first.dtype))
    nodes[-1].output[0] = first.name
    for each in interface.outputs:
        if each is not first:
            given = first.name if each.constant is None else constant(each.as_array(), each.dtype)
            node("Tanh" if each.tanh else "Identity", given)
            nodes[-1].output[0] = each.name

    def declared(values: Sequence[OnnxValue]) -> list[Any]:
        make = onnx.helper.make_tensor_value_info
        return [make(each.name, element_type(each.dtype), each.shape) for each in values]

    opsets = [onnx.helper.make_opsetid("", opset)]
    model = onnx.helper.make_model(
        onnx.helper.make_graph(
            nodes, "net", declared([source]), declared(interface.outputs), constants
        ),
        producer_name="mlpfit",
        ir_version=onnx.helper.find_min_ir_version_for(opsets),
        opset_imports=opsets,
        **{key: getattr(interface, key) for key in ("doc_string", "domain", "model_version")},
    )
    ours = note(net._replace(encoding=replace(net._encoding, onnx=None)))
    notes = dict(interface.metadata) | {key: json.dumps(value) for key, value in ours.items()}
    onnx.helper.set_model_props(model, notes)
    write_atomically(path, model.SerializeToString())
    if interface.left_out:
        warn(
            f"{quote(path.name)} lacks the outputs {listed(interface.left_out)}, which the net's "
            "own file had. A program that reads those cannot use it."
        )


def _activate(node: Callable[..., str], activation: Activation, x: str) -> str:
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
            operator, attributes = _ACTIVATIONS[activation.name]
            return node(operator, x, **attributes, **activation.arguments)
    return node("Mul", node("Mul", x, node("Add", gate, 1)), 0.5)
