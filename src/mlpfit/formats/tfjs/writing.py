"""From a `Net` to a layers model."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mlpfit.base.errors import InputError, warn
from mlpfit.base.types import Floats, Json
from mlpfit.formats import names
from mlpfit.formats.keras.options import as_loaded, roles_of, write_options
from mlpfit.formats.tfjs import folder, metadata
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
    with suppress(InputError, OSError):
        found = metadata.beside(place / folder.MODEL)
        if found.scales:
            warn(
                f"{found.file} lies beside the model, so ml5.js will scale its inputs and outputs. "
                "If this net takes them unscaled, set isNormalized to false there."
            )


def _encode(net: Net) -> tuple[dict[str, Json], dict[str, Floats]]:
    """`model.json` without its manifest, and the tensors by name."""
    steps = _Steps(net)
    for operation in graph.lower(net.layers, training=True):
        steps.add(operation)
    topology = steps.topology() | {"keras_version": "tfjs-layers", "backend": "tensor_flow.js"}
    model: dict[str, Json] = {
        "format": "layers-model",
        "generatedBy": "mlpfit",
        "convertedBy": None,
        "modelTopology": topology,
    }
    note = names.note(net, steps.left_out)
    if note:
        model["userDefinedMetadata"] = note
    return model, steps.tensors


class _Steps:
    """The layers of a TensorFlow.js model, as they are built from a net's operations."""

    def __init__(self, net: Net) -> None:
        self.tensors: dict[str, Floats] = {}
        self.left_out: dict[str, Json] = {}
        """For each Dense, the options that only our note can tell."""
        self._net = net
        self._taken = [layer.name for layer in net.layers]
        self._names = [_name(i, layer, self._taken) for i, layer in enumerate(net.layers)]
        self._input = _unused("input", self._taken)
        self._steps: list[dict[str, Json]] = []
        self._sources: list[list[str]] = []
        """For each step, the names of those that it reads."""
        self._forked: dict[int, str] = {}

    def add(self, operation: graph.Operation) -> None:
        match operation:
            case graph.Affine():
                self._add_dense(operation.layer)
            case graph.Norm() if operation.centres:
                self._add_norm(operation)
            case graph.Activation(name="leaky_relu"):
                self._append(operation, "LeakyReLU", "leaky", operation.arguments)
            case graph.Activation() if operation.name in _LOADABLE:
                if self._steps and self._steps[-1]["config"].get("activation") == "linear":
                    self._steps[-1]["config"]["activation"] = operation.name
                else:
                    self._append(
                        operation, "Activation", "activation", {"activation": operation.name}
                    )
            case graph.Dropout():
                self._append(operation, "Dropout", "dropout", {"rate": operation.rate})
            case graph.Fork():
                self._forked[operation.layer] = self._latest
            case graph.Join():
                self._append(operation, "Add", "link", {})
                self._sources[-1].append(self._forked[operation.layer])
            case _:
                raise graph.refusal(operation, self._net.layers, "a TensorFlow.js model")

    def topology(self) -> dict[str, Json]:
        """A sequential model, or a functional one if there are links."""
        shape = {"batch_input_shape": [None, self._net.sizes[0]], "dtype": "float32"}
        if not self._forked:
            first, *rest = self._steps
            layers = [first | {"config": first["config"] | shape}, *rest]
            return {"class_name": "Sequential", "config": {"name": "sequential", "layers": layers}}
        layers = [_step("InputLayer", self._input, shape) | {"inbound_nodes": []}]
        for step, sources in zip(self._steps, self._sources, strict=True):
            layers.append(step | {"inbound_nodes": [[[name, 0, 0, {}] for name in sources]]})
        config = {
            "name": "model",
            "layers": [layer | {"name": layer["config"]["name"]} for layer in layers],
            "input_layers": [[self._input, 0, 0]],
            "output_layers": [[self._latest, 0, 0]],
        }
        return {"class_name": "Model", "config": config}

    @property
    def _latest(self) -> str:
        return self._steps[-1]["config"]["name"] if self._steps else self._input

    def _add_dense(self, i: int) -> None:
        layer, weights, name = self._net.layers[i], self._net.weights[i], self._names[i]
        told = _expressible(replace(layer, name=name), weights, layer_label(i, layer))
        self._sources.append([self._latest])
        self._steps.append(_step("Dense", name, {"activation": "linear", **write_options(told)}))
        for role, array in zip(roles_of(layer), weights, strict=False):
            self.tensors[f"{name}/{role}"] = array
        ours = {"name": None, **training_options(layer)}
        kept = {key: value for key, value in ours.items() if getattr(told, key) != value}
        if kept:
            self.left_out[name] = kept

    def _add_norm(self, norm: graph.Norm) -> None:
        trainable = self._net.layers[norm.layer].trainable
        config = {"axis": -1, "epsilon": norm.epsilon, "trainable": trainable}
        self._append(norm, "LayerNormalization", norm.role, config)
        gain, offset = self._net.weights[norm.layer].norms[norm.role]
        self.tensors |= {f"{self._latest}/gamma": gain, f"{self._latest}/beta": offset}

    def _append(
        self, operation: graph.Operation, kind: str, ending: str, config: Mapping[str, Json]
    ) -> None:
        name = _unused(f"{self._names[operation.layer]}_{ending}", self._taken)
        self._sources.append([self._latest])
        self._steps.append(_step(kind, name, config))


def _name(index: int, layer: Dense, taken: list[str | None]) -> str:
    """The layer's own name, if TensorFlow.js takes it and no other layer has it."""
    if layer.name and _VALID_NAME.fullmatch(layer.name) and taken.count(layer.name) == 1:
        return layer.name
    return _unused(f"dense_{index + 1}", taken)


def _step(kind: str, name: str, config: Mapping[str, Json]) -> dict[str, Json]:
    return {"class_name": kind, "config": {"name": name, **config}}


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
