"""From a layers model to a `Net`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

import numpy as np

from mlpfit.base.checks import below_one, finite, flag, whole
from mlpfit.base.errors import InputError, printable, quote, warn
from mlpfit.base.vocabulary import Spec
from mlpfit.formats import names
from mlpfit.formats.builder import Builder
from mlpfit.formats.cursor import Cursor, Document
from mlpfit.formats.tfjs import folder
from mlpfit.formats.tfjs.options import as_loaded, read_options, roles_of
from mlpfit.formats.tfjs.tensors import Tensors
from mlpfit.net.activations import ACTIVATIONS, NORMS
from mlpfit.net.dense import layer_from_options
from mlpfit.net.net import Net
from mlpfit.net.weights import NormWeights

_ACTIVATION_LAYERS = ("Activation", "ReLU", "LeakyReLU", "ELU", "Softmax")
_KINDS = ("InputLayer", "Dense", "Dropout", "LayerNormalization", "Add", *_ACTIVATION_LAYERS)
_UNSUPPORTED_OPTIONS = ("activity_regularizer", "noise_shape", "lora_rank", "quantization_config")


@dataclass(frozen=True)
class _Step:
    """One layer of the model, of any class."""

    kind: str
    config: Cursor
    """Its place is the layer's name."""
    name: str = ""
    linked: str | None = None
    """For an Add, the name of the earlier layer that it reads beside the one before it."""


def is_tfjs(data: Cursor) -> bool:
    return bool(data.get("modelTopology") or data.get("weightsManifest"))


def read(document: Document) -> Net:
    form = document.data.get("format", "layers-model")
    if form.value != "layers-model":
        raise form.fault("but only a layers model can be read")
    data, tensors = folder.read(document.file)
    topology = data["modelTopology"]
    steps = list(_steps(topology.get("model_config") or topology))
    metadata = data.get("userDefinedMetadata")
    own_options = metadata.get("mlpfit").get("layers")
    is_keras_3 = _is_keras_3(data, steps[0])

    builder = Builder(_input_width(topology, steps[0]))
    linked = {step.linked for step in steps}
    forks: dict[str, int] = {}
    for step in steps:
        config = step.config
        if step.kind == "Dense":
            _add_dense(builder, config, tensors, own_options.get(config["name"].text()))
        if step.kind == "Dropout":
            builder.drop(config["rate"].read(below_one), config.place)
        elif step.kind == "LayerNormalization":
            _add_norm(builder, step, tensors)
        elif step.linked is not None:
            builder.join(forks[step.linked], config.place)
        elif step.kind != "InputLayer":
            activation = _activation(step)
            # Keras 3 gives hard_sigmoid a slope of 1/6, where TensorFlow.js's is 1/5.
            gain = 5 / 6 if is_keras_3 and activation == "hard_sigmoid" else 1
            builder.activate(activation, config.place, gain=gain)
        if step.name in linked:
            forks[step.name] = builder.fork()
    tensors.check_all_taken()
    return names.with_note(builder.net(), metadata)


def _steps(model: Cursor) -> Iterator[_Step]:
    kind, config = model["class_name"], model["config"]
    if kind.value not in ("Sequential", "Model", "Functional"):
        raise kind.fault("but must be Sequential, or a functional model")
    is_functional = kind.value != "Sequential"
    layers = config.items() if isinstance(config.value, list) else config["layers"].items()
    if not layers:
        raise InputError("The model has no layers.")
    before: list[str] = []
    earlier: set[str] = set()
    for i, layer in enumerate(layers):
        name = (layer.get("name") or layer["config"].get("name", str(i))).text()
        step = _Step(
            layer["class_name"].text(), layer["config"].called(f"Layer {quote(name)}"), name
        )
        _check_supported(step, is_first=i == 0)
        sources = _sources(layer) if is_functional else before
        if step.kind == "Add":
            step = replace(step, linked=_linked(step, sources, before, earlier))
        elif sources != before:
            raise InputError(
                f"{step.config.place} reads {quote(sources)}, not just the layer before it, but a "
                "net has no branches other than residual links."
            )
        before = [name]
        earlier.add(name)
        yield step
    if is_functional:
        ends = config["output_layers"]
        if ends.value not in ([[*before, 0, 0]], [*before, 0, 0]):
            raise ends.fault(f"but must be just the last layer, {quote(before[0])}")


def _linked(step: _Step, sources: list[Any], before: list[str], earlier: set[str]) -> str:
    for latest, other in permutations(sources) if len(sources) == 2 else ():
        if [latest] == before and isinstance(other, str) and other in earlier:
            return other
    raise InputError(
        f"{step.config.place} reads {quote(sources)}, but a net has no branches: an Add must read "
        "the layer before it and one earlier layer."
    )


def _check_supported(step: _Step, *, is_first: bool) -> None:
    config = step.config
    if step.kind not in _KINDS or (step.kind == "InputLayer" and not is_first):
        raise InputError(
            f"{config.place} is of class {printable(step.kind[:60])}, but a net has one input and "
            f"then only {', '.join(_KINDS[1:])}."
        )
    for option in _UNSUPPORTED_OPTIONS:
        if config.get(option):
            raise config[option].fault("which a net has no place for")
    dtype = config.get("dtype", "float32")
    if not isinstance(dtype.value, str):  # Keras 3 has a policy object in place of the name.
        dtype = dtype["config"]["name"]
    if dtype.value not in ("float32", "float64"):
        raise dtype.fault("but a net computes in float32")


def _sources(layer: Cursor) -> list[Any]:
    """The names of the layers that a layer of a functional model is called on."""
    found = []
    for call in layer.get("inbound_nodes").items():
        if isinstance(call.value, list):
            histories = call.items()
        else:
            # An Add is given one list of tensors.
            given = call["args"].items()
            tensors = given[0].items() if given and isinstance(given[0].value, list) else given
            histories = [tensor["config"]["keras_history"] for tensor in tensors]
        found += [name.value for history in histories for name in history.items()[:1]]
    return found


def _is_keras_3(data: Cursor, first: _Step) -> bool:
    version = data["modelTopology"].get("keras_version") or data.get("generatedBy", "")
    major = re.match(r"(?:keras v)?(\d{1,3})\.", version.text())
    if major:
        return int(major[1]) >= 3
    return bool(first.config.get("batch_shape"))


def _input_width(topology: Cursor, first: _Step) -> int:
    shape = first.config.get("batch_shape") or first.config.get("batch_input_shape")
    if not shape:
        config = (topology.get("model_config") or topology)["config"]
        built = None if isinstance(config.value, list) else config.get("build_input_shape")
        shape = built or first.config["batch_input_shape"]
    sizes = shape.items()
    if len(sizes) != 2:
        raise shape.fault("but a net takes flat rows, [null, inputs]")
    return sizes[1].read(whole)


def _add_dense(builder: Builder, config: Cursor, tensors: Tensors, ours: Cursor) -> None:
    """`ours` has the options that our writer could tell only in its note."""
    options = read_options(config)
    layer = layer_from_options(options, config.place)
    found = []
    shapes = (builder.width, layer.units), (layer.units,)
    for role, shape in zip(roles_of(layer), shapes, strict=False):
        stored = tensors.take(f"{layer.name}/{role}", shape)
        loaded = as_loaded(layer, role, stored)
        found.append(loaded)
        if loaded is not stored:
            warn(
                f"{config.place} breaks its {role}_constraint, which is applied now, as "
                "TensorFlow.js does on loading."
            )
    options |= {key: option.value for key, option in ours.entries().items()}
    builder.add(layer_from_options(options | {"units": layer.units}, ours.place), *found)


def _add_norm(builder: Builder, step: _Step, tensors: Tensors) -> None:
    config, width = step.config, builder.width
    axis = config.get("axis", -1)
    if axis.value not in (-1, 1, [-1], [1]):
        raise axis.fault("but a net normalizes each row by itself")
    if config.get("rms_scaling", False).read(flag):
        raise config["rms_scaling"].fault("which no norm of ours computes")
    has_gain, has_offset = (config.get(key, True).read(flag) for key in ("scale", "center"))
    weights = NormWeights(
        tensors.take(f"{step.name}/gamma", (width,)) if has_gain else np.ones(width, np.float32),
        tensors.take(f"{step.name}/beta", (width,)) if has_offset else np.zeros(width, np.float32),
    )
    epsilon = config.get("epsilon", 1e-3).value  # The default of Keras and of TensorFlow.js.
    spec = NORMS.parse({"name": "layer", "epsilon": epsilon}, config.place)
    builder.normalize(spec, weights, config.place, is_pre_norm=step.name.endswith("_pre_norm"))


def _activation(step: _Step) -> Spec:
    config = step.config

    def number(key: str, default: float) -> float:
        return config.get(key, default).read(finite)

    if step.kind == "LeakyReLU":
        return _leaky(number("negative_slope", number("alpha", 0.3)))
    if step.kind == "ELU" and number("alpha", 1) == 1:
        return "elu"
    if step.kind == "Softmax" and config.get("axis", -1).value in (-1, 1, [-1], [1]):
        return "softmax"
    if step.kind == "ReLU" and not number("threshold", 0):
        slope, top = number("negative_slope", 0), config.get("max_value").value
        if top is None:
            return _leaky(slope) if slope else "relu"
        if top == 6 and not slope:
            return "relu6"
    if step.kind not in ("Dense", "Activation"):
        raise config.fault(f"a {step.kind} with settings that no activation of ours has")
    given = config.get("activation", "linear")
    if not isinstance(given.value, str):  # Keras takes a layer, or a function, as an activation.
        kind = given["class_name"].text()
        if kind in _ACTIVATION_LAYERS[1:]:
            return _activation(_Step(kind, given["config"]))
        given = given["config"]
    spec = ACTIVATIONS.parse(given.text(), given.place)
    return _leaky(0.2) if spec == "leaky_relu" else spec  # Keras's slope for that name.


def _leaky(slope: float) -> Spec:
    return {"name": "leaky_relu", "alpha": slope}
