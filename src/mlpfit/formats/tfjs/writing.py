"""From a `Net` to a layers model."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from mlpfit.base.errors import warn
from mlpfit.base.types import Floats, Json
from mlpfit.formats import names
from mlpfit.formats.tfjs import folder
from mlpfit.formats.tfjs.options import as_loaded, roles_of, write_options
from mlpfit.net import graph
from mlpfit.net.dense import Dense, layer_label, training_options
from mlpfit.net.net import Net
from mlpfit.net.weights import Weights

_LOADABLE = (
    *("relu", "relu6", "elu", "selu", "sigmoid", "hard_sigmoid", "tanh", "softplus", "softsign"),
    *("swish", "mish", "gelu", "softmax", "log_softmax"),
)
"""The activations that TensorFlow.js can load as a Dense layer's own."""
_VALID_NAME = re.compile(r"[A-Za-z0-9][-A-Za-z0-9._]*")


def write(net: Net, path: Path) -> None:
    model, tensors = _encode(names.taking_numbers(net, "A TensorFlow.js model"))
    listed = [{"name": name, "shape": v.shape, "dtype": "float32"} for name, v in tensors.items()]
    content = b"".join(tensor.astype("<f4").tobytes() for tensor in tensors.values())
    model["weightsManifest"] = [{"paths": [folder.WEIGHTS], "weights": listed}]
    place = path.parent if path.name == folder.MODEL else path
    folder.write(place, json.dumps(model).encode(), content)


def _encode(net: Net) -> tuple[dict[str, Json], dict[str, Floats]]:
    """`model.json` without its manifest, and the tensors by name."""
    taken = [layer.name for layer in net.layers]
    steps: list[dict[str, Json]] = []
    tensors: dict[str, Floats] = {}
    left_out: dict[str, Json] = {}
    for operation in graph.lower(net.layers, training=True):
        match operation:
            case graph.Affine(layer=i):
                layer, weights = net.layers[i], net.weights[i]
                name = _name(i, layer, taken)
                told = _expressible(replace(layer, name=name), weights, layer_label(i, layer))
                steps.append(_step("Dense", name, {"activation": "linear", **write_options(told)}))
                for role, array in zip(roles_of(layer), weights, strict=False):
                    tensors[f"{name}/{role}"] = array
                ours = {"name": None, **training_options(layer)}
                kept = {key: value for key, value in ours.items() if getattr(told, key) != value}
                if kept:
                    left_out[name] = kept
            case graph.Activation(name="leaky_relu") if steps:
                leaky_name = _unused(f"{name}_leaky", taken)
                steps.append(_step("LeakyReLU", leaky_name, operation.arguments))
            case graph.Activation() if _can_join(steps, operation):
                steps[-1]["config"]["activation"] = operation.name
            case graph.Dropout() if steps:
                dropout_name = _unused(f"{name}_dropout", taken)
                steps.append(_step("Dropout", dropout_name, {"rate": operation.rate}))
            case _:
                raise graph.refusal(operation, net.layers, "a sequential TensorFlow.js model")
    steps[0]["config"] |= {"batch_input_shape": [None, net.sizes[0]], "dtype": "float32"}
    topology = {"class_name": "Sequential", "config": {"name": "sequential", "layers": steps}}
    model: dict[str, Json] = {
        "format": "layers-model",
        "generatedBy": "mlpfit",
        "convertedBy": None,
        "modelTopology": topology | {"keras_version": "tfjs-layers", "backend": "tensor_flow.js"},
    }
    note = names.note(net, left_out)
    if note:
        model["userDefinedMetadata"] = note
    return model, tensors


def _name(index: int, layer: Dense, taken: list[str | None]) -> str:
    """The layer's own name, if TensorFlow.js takes it and no other layer has it."""
    if layer.name and _VALID_NAME.fullmatch(layer.name) and taken.count(layer.name) == 1:
        return layer.name
    return _unused(f"dense_{index + 1}", taken)


def _step(kind: str, name: str, config: Mapping[str, Json]) -> dict[str, Json]:
    return {"class_name": kind, "config": {"name": name, **config}}


def _can_join(steps: list[dict[str, Json]], activation: graph.Activation) -> bool:
    """Whether the last step is a Dense that has no activation yet, and can load this one."""
    is_free = bool(steps) and steps[-1]["config"].get("activation") == "linear"
    return is_free and activation.name in _LOADABLE


def _expressible(layer: Dense, weights: Weights, label: str) -> Dense:
    """The layer without the training options that TensorFlow.js lacks or would misapply."""
    known = {"name", "dropout", *write_options(layer)}
    lacking = [option for option in training_options(layer) if option not in known]
    without = {option: getattr(Dense, option) for option in lacking}  # Which is its default.
    for role, array in zip(roles_of(layer), weights, strict=False):
        if as_loaded(layer, role, array) is not array:  # Loading would change the predictions.
            without[f"{role}_constraint"] = None
    if without:
        message = f"TensorFlow.js will train {label} without its {' and '.join(without)}."
        warn(message)
    return replace(layer, **without)


def _unused(name: str, taken: list[str | None]) -> str:
    while name in taken:
        name += "_"
    taken.append(name)
    return name
