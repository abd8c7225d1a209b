"""From a `Net` to a layers model."""

import json
import re
import uuid
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlpfit.base.errors import InputError
from mlpfit.base.files import write_atomically
from mlpfit.base.vocabulary import name_of
from mlpfit.formats import names
from mlpfit.formats.tfjs.options import ROLES, as_loaded, write_options
from mlpfit.net.activations import ACTIVATIONS
from mlpfit.net.dense import Dense, layer_label, training_options
from mlpfit.net.net import Net
from mlpfit.net.weights import Weights

_MODEL, _WEIGHTS = "model.json", "weights.bin"
_VALID_NAME = re.compile(r"[A-Za-z0-9][-A-Za-z0-9._]*")


def write(net: Net, path: Path) -> None:
    model, tensors = _encode(names.taking_numbers(net, "A TensorFlow.js model"))
    listed = [{"name": name, "shape": v.shape, "dtype": "float32"} for name, v in tensors.items()]
    content = b"".join(tensor.astype("<f4").tobytes() for tensor in tensors.values())
    folder = path.parent if path.name == _MODEL else path
    folder.mkdir(exist_ok=True)

    def point_to(file: str) -> None:
        write_atomically(folder / file, content)
        manifest = {"weightsManifest": [{"paths": [file], "weights": listed}]}
        write_atomically(folder / _MODEL, json.dumps(model | manifest).encode())

    # Two files cannot be replaced in one step. By way of a third, the folder always holds a pair.
    interim = f"weights-{uuid.uuid4().hex}.bin"
    if (folder / _WEIGHTS).exists():
        point_to(interim)
    point_to(_WEIGHTS)
    (folder / interim).unlink(missing_ok=True)


def _encode(net: Net) -> tuple[dict[str, Any], dict[str, Any]]:
    steps: list[dict[str, Any]] = []
    tensors, left_out = dict[str, Any](), dict[str, Any]()
    given = [layer.name for layer in net.layers]
    for i, (layer, weights) in enumerate(zip(net.layers, net.weights, strict=True)):
        name = layer.name or ""
        if not _VALID_NAME.fullmatch(name) or given.count(name) > 1:
            name = _unused(f"dense_{i + 1}", given)
        told = _expressible(replace(layer, name=name), weights, layer_label(i, layer))
        steps += _steps(told, given)
        tensors |= {f"{name}/{r}": getattr(weights, r) for r in ROLES[: 1 + layer.use_bias]}
        ours = {"name": None} | training_options(layer)
        left_out[name] = {key: v for key, v in ours.items() if getattr(told, key) != v}
    steps[0]["config"] |= {"batch_input_shape": [None, net.sizes[0]], "dtype": "float32"}
    topology = {"class_name": "Sequential", "config": {"name": "sequential", "layers": steps}}
    model = {
        "format": "layers-model",
        "generatedBy": "mlpfit",
        "convertedBy": None,
        "modelTopology": topology | {"keras_version": "tfjs-layers", "backend": "tensor_flow.js"},
    }
    note = names.note(net, layers={name: kept for name, kept in left_out.items() if kept})
    return model | ({"userDefinedMetadata": note} if note else {}), tensors


def _expressible(layer: Dense, weights: Weights, label: str) -> Dense:
    """The layer without the training options that TensorFlow.js lacks or would misapply."""
    if layer.residual or layer.activation == "gelu_new":
        what = "is residual" if layer.residual else "has activation 'gelu_new'"
        raise InputError(f"{label} {what}, which a sequential TensorFlow.js model cannot load.")
    without: dict[str, Any] = {"lr_scale": 1.0} if layer.lr_scale != 1 else {}
    for role, array in zip(ROLES[: 1 + layer.use_bias], weights, strict=False):
        if as_loaded(layer, role, array) is not array:  # Loading would change the predictions.
            without[f"{role}_constraint"] = None
    if without:
        message = f"TensorFlow.js will train {label} without its {' and '.join(without)}."
        warnings.warn(message, stacklevel=2)
    return replace(layer, **without)


def _steps(layer: Dense, taken: list[str | None]) -> Iterator[dict[str, Any]]:
    def step(kind: str, name: Any, **config: Any) -> dict[str, Any]:
        return {"class_name": kind, "config": {"name": name, **config}}

    is_leaky = name_of(layer.activation) == "leaky_relu"
    activation = "linear" if is_leaky else layer.activation
    yield step("Dense", layer.name, activation=activation, **write_options(layer))
    if is_leaky:
        arguments = ACTIVATIONS.arguments(layer.activation)
        yield step("LeakyReLU", _unused(f"{layer.name}_leaky", taken), **arguments)
    if layer.dropout:
        yield step("Dropout", _unused(f"{layer.name}_dropout", taken), rate=layer.dropout)


def _unused(name: str, taken: list[str | None]) -> str:
    while name in taken:
        name += "_"
    taken.append(name)
    return name
