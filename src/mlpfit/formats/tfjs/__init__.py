"""TensorFlow.js models: layers models both ways, and graph models to read.

`folder` has their two files, and `metadata` what ml5.js and Teachable Machine put beside those.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mlpfit.base.errors import InputError, warn
from mlpfit.base.types import Floats, Json
from mlpfit.formats import names
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.keras.config import as_loaded, roles_of, steps_of, write_options
from mlpfit.formats.keras.layers import KerasReader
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


def is_tfjs(data: Cursor) -> bool:
    return bool(data.get("modelTopology") or data.get("weightsManifest"))


def read(data: Cursor, file: Path) -> Net:
    form = data.get("format", "layers-model")
    if form.value not in ("layers-model", "graph-model"):
        raise form.fault("but must be 'layers-model' or 'graph-model'")
    data, tensors = folder.read(file)
    topology = data["modelTopology"]
    if topology.get("node"):  # Early converters wrote no format.
        from mlpfit.formats.tfjs import graph_model  # No other JSON format needs a `Flow`.

        return graph_model.read(data, tensors)

    config = topology.get("model_config") or topology
    version = topology.get("keras_version") or data.get("generatedBy", "")
    if major := re.match(r"(?:keras v)?(\d{1,3})\.", version.text()):
        is_keras_3 = int(major[1]) >= 3
    else:
        is_keras_3 = bool(steps_of(config)[0].config.get("batch_shape"))
    user_data = data.get("userDefinedMetadata")
    noted_options = user_data.get("mlpfit").get("layers")
    # A net that we saved over a model of ml5.js's has the scaling in its weights by now.
    is_ours = data.get("generatedBy").value == "mlpfit" or user_data.get("mlpfit")
    found = metadata.ModelMetadata() if is_ours else metadata.beside(file)

    are_weights_named = not tensors.are_from_keras_file
    reader = KerasReader(
        config,
        tensors.take,
        is_keras_3=is_keras_3,
        are_weights_named=are_weights_named,
        is_for_tfjs=True,
        noted_options=noted_options,
    )
    found.scale_inputs(reader.builder)
    builder = reader.read()
    if are_weights_named:
        tensors.check_all_taken()
    return names.with_note(found.finish(builder), user_data)


def write(net: Net, path: Path) -> None:
    net = names.taking_numbers(net, "A TensorFlow.js model")
    layers = _LayersModel(net)
    for operation in graph.lower(net.layers, training=True):
        layers.add(operation)
    topology = layers.topology() | {"keras_version": "tfjs-layers", "backend": "tensor_flow.js"}
    model: dict[str, Json] = {
        "format": "layers-model",
        "generatedBy": "mlpfit",
        "convertedBy": None,
        "modelTopology": topology,
    }
    if note := names.note(net, layers.noted_options):
        model["userDefinedMetadata"] = note
    tensors = layers.tensors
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


class _LayersModel:
    """The layers of a TensorFlow.js model, as they are built from a net's operations."""

    def __init__(self, net: Net) -> None:
        self.tensors: dict[str, Floats] = {}
        self.noted_options: dict[str, Json] = {}
        """For each Dense, the options that only our note can tell."""
        self._net = net
        self._taken = [layer.name for layer in net.layers]
        self._names = []
        for i, name in enumerate(layer.name or "" for layer in net.layers):
            is_usable = _VALID_NAME.fullmatch(name) and self._taken.count(name) == 1
            self._names.append(name if is_usable else _unused(f"dense_{i + 1}", self._taken))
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
            self.noted_options[name] = kept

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


def _step(kind: str, name: str, config: Mapping[str, Json]) -> dict[str, Json]:
    return {"class_name": kind, "config": {"name": name, **config}}


def _expressible(layer: Dense, weights: Weights, label: str) -> Dense:
    """The layer without the training options that TensorFlow.js lacks or would misapply."""
    known = {"name", "dropout", *write_options(layer)}
    lacking = [option for option in training_options(layer) if option not in known]
    without = {option: getattr(Dense, option) for option in lacking}  # The defaults
    for role, array in zip(roles_of(layer), weights, strict=False):
        if as_loaded(layer, role, array) is not array:  # Loading would change the predictions.
            without[f"{role}_constraint"] = None
    if without:
        warn(f"TensorFlow.js will train {label} without its {' and '.join(without)}.")
    return replace(layer, **without)


def _unused(name: str, taken: list[str | None]) -> str:
    while name in taken:
        name += "_"
    taken.append(name)
    return name
