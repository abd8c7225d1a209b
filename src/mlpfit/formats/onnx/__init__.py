"""ONNX files, as PyTorch, skl2onnx and we write them.

`calls` parses a file and runs it as a check, and `operators` replays its calls on a `Flow`.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mlpfit.base.errors import InputError, quote
from mlpfit.base.files import parse_json
from mlpfit.base.imports import require
from mlpfit.base.saving import write_atomically
from mlpfit.base.types import ArrayLike
from mlpfit.formats.chain import net_for
from mlpfit.formats.comparing import check_same, trial_rows
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.names import note, with_classes, with_note
from mlpfit.formats.onnx.calls import OnnxGraph
from mlpfit.formats.onnx.operators import replay
from mlpfit.net.folding import float32_scaling, folded_in_place
from mlpfit.net.graph import Activation, Affine, Fork, Join, Norm, lower, refusal
from mlpfit.net.net import Net

_COPIES = ("Identity", "ZipMap")
"""The operators that may stand between a classifier's scores and an output."""
_MOST_COPIES = 16

_OPSET, _IR_VERSION = 17, 8
"""These are old enough for every runtime. Gelu, Mish and RMS norms are newer, and spelt out."""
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
    "softmax": ("Softmax", {"axis": -1}),
    "log_softmax": ("LogSoftmax", {"axis": -1}),
}
_SPELT_OUT = ("relu6", "swish", "mish", "gelu", "gelu_new")


def read(file: Path) -> Net:
    graph = OnnxGraph(file)
    output, classes = _scores_and_classes(graph)
    (value, run), noted = replay(graph, output), graph.notes.get("mlpfit")
    del graph  # Free its copy of the weights before the net makes another.
    net = net_for(value)
    del value

    x = trial_rows(net)
    found = run(x)
    # A plain spelling, such as log(1 + exp(x)), overflows where ours does not.
    is_finite = np.isfinite(found).all(1)
    kept = is_finite if is_finite.any() else slice(None)
    causes = "An operator does more there than a net can."
    check_same(net, x[kept], found[kept], "The graph", causes=causes)

    if classes:
        return with_classes(net, classes)
    return with_note(net, Cursor({"mlpfit": noted and parse_json(noted)}))


# A graph's scores, among the labels and dicts that skl2onnx adds to a classifier's outputs


def _scores_and_classes(graph: OnnxGraph) -> tuple[str, list[Any] | None]:
    """The name of the one output that a net gives, and the labels of any classes."""
    decisions = {output: _decision(graph, output) for output in graph.outputs}
    scores = {_origin(graph, name, _COPIES) for name, found in decisions.items() if found is None}
    if not scores and decisions:
        raise InputError(
            "The graph gives only the likeliest class or action, but a net gives scores. Export "
            "the model without its argmax."
        )
    decided = [found for found in decisions.values() if found is not None]
    if len(scores) != 1 or any(source not in scores for source, _ in decided):
        raise InputError(
            f"The graph has the outputs {quote(graph.outputs)}, but a net has one, and no "
            "branches. Export the layers that give the one you need."
        )
    (name,) = scores
    classes = next((classes for _, classes in decided if classes), None)
    return _without_first_class(graph, name) if classes else name, classes


def _decision(graph: OnnxGraph, output: str) -> tuple[str, list[Any] | None] | None:
    """If an output is labels: the scores that decide them, and the classes if it lists them."""
    name, classes = _origin(graph, output, ("Identity", "Cast", "Reshape")), None
    match _inputs(graph, name, "ArrayFeatureExtractor"):
        case (listed, place) if graph.is_constant(listed):
            name, classes = place, graph.constant(listed).ravel().tolist()
    match _inputs(graph, name, "ArgMax") or _inputs(graph, name, "Binarizer"):
        case (scores,):
            call = graph.calls[name]
            if call.operator == "Binarizer" and call.attributes.get("threshold") != 0.5:
                raise InputError(f"{call.place} has another threshold than a net's, which is 0.5.")
            if call.operator == "ArgMax" and classes and call.attributes.get("axis") not in (1, -1):
                raise InputError(f"{call.place} works across a batch, and not along each row.")
            return _origin(graph, scores, _COPIES), classes
    return None


def _without_first_class(graph: OnnxGraph, scores: str) -> str:
    """Two classes have the scores `[1 - p, p]`, and a net has just `p`."""
    match _inputs(graph, scores, "Concat"):
        case (first, second) if graph.calls[scores].attributes.get("axis") in (1, -1):
            match _inputs(graph, first, "Sub"):
                case (one, p) if p == second and graph.is_constant(one):
                    return second if np.all(graph.constant(one) == 1) else scores
    return scores


def _origin(graph: OnnxGraph, name: str, passing: tuple[str, ...]) -> str:
    """The value that this one is made from by just these operators."""
    for _ in range(_MOST_COPIES):
        call = graph.calls.get(name)
        if call is None or call.operator not in passing or not call.inputs:
            break
        name = call.inputs[0]
    return name


def _inputs(graph: OnnxGraph, name: str, operator: str) -> tuple[str, ...]:
    """The inputs of the call that gives this value, or none if it is of another operator."""
    call = graph.calls.get(name)
    return call.inputs if call and call.operator == operator else ()


# Writing


def write(net: Net, path: Path) -> None:
    """Write a graph from `input`, `(batch, in)`, to `output`, `(batch, out)`, in float32."""
    net = folded_in_place(net)
    scaling = float32_scaling(net, "ONNX")
    onnx = require("onnx", extra="onnx")
    nodes: list[Any] = []
    constants: list[Any] = []

    def constant(value: ArrayLike) -> str:
        name = f"constant_{len(constants)}"
        constants.append(onnx.numpy_helper.from_array(np.float32(value), name))
        return name

    def node(operator: str, *inputs: str | ArrayLike, **attributes: object) -> str:
        """Add a node, and give the name of its result. Inputs are names or constants."""
        named = [value if isinstance(value, str) else constant(value) for value in inputs]
        result = f"{operator}_{len(nodes)}"
        nodes.append(onnx.helper.make_node(operator, named, [result], **attributes))
        return result

    x, forked = "input", {}
    if scaling is not None:
        centred = node("Sub", node("Sub", x, scaling.offset), scaling.remainder)
        x = node("Mul", centred, scaling.scale)
        if scaling.clip is not None:
            x = node("Clip", x, -scaling.clip, scaling.clip)
    for operation in lower(net.layers):
        weights = net.weights[operation.layer]
        match operation:
            case Affine():
                x = node("Gemm", x, weights.kernel, *([weights.bias] if operation.use_bias else []))
            case Activation() if operation.name in (*_ACTIVATIONS, *_SPELT_OUT):
                x = _activate(node, operation, x)
            case Norm(centres=True):
                gain, offset = weights.norms[operation.role]
                x = node("LayerNormalization", x, gain, offset, axis=-1, epsilon=operation.epsilon)
            case Norm():
                mean_square = node("ReduceMean", node("Mul", x, x), axes=[-1])
                deviation = node("Sqrt", node("Add", mean_square, operation.epsilon))
                x = node("Mul", node("Div", x, deviation), weights.norms[operation.role].gain)
            case Fork():
                forked[operation.layer] = x
            case Join():
                x = node("Add", forked.pop(operation.layer), x)
            case _:
                raise refusal(operation, net.layers, "our ONNX graph")
    nodes[-1].output[0] = "output"

    def rows(name: str, width: int) -> list[Any]:
        return [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", width])]

    ends = rows("input", net.sizes[0]), rows("output", net.sizes[-1])
    model = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, "net", *ends, constants),
        producer_name="mlpfit",
        ir_version=_IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
    )
    onnx.helper.set_model_props(model, {key: json.dumps(v) for key, v in note(net).items()})
    write_atomically(path, model.SerializeToString())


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
