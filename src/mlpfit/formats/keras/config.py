"""Keras's configs, as Keras 2, Keras 3 and TensorFlow.js write them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

import numpy as np

from mlpfit.base.checks import Spec, name_of
from mlpfit.base.errors import InputError, printable, quote, warn
from mlpfit.base.types import AnyArray, Floats
from mlpfit.formats.cursor import Cursor
from mlpfit.net.dense import CONSTRAINTS, REGULARIZERS, Dense
from mlpfit.net.initializers import Initializer, parse_initializer

MODELS = ("Sequential", "Model", "Functional")
_MAX_NESTING = 16
_LIBRARIES = ("keras", "tf_keras", "tensorflow")
_ROLES = ("kernel", "bias")

# The keys that a config may have. Each is read, or is known to change no prediction.
_OF_ANY_LAYER = (
    *("name", "trainable", "dtype", "autocast", "dynamic"),
    *("batch_input_shape", "batch_shape", "batch_size", "input_dim", "input_dtype", "input_shape"),
)
_OF_WEIGHTS = ("initializer", "regularizer", "constraint")
_OF_A_NORM = (
    *("axis", "epsilon", "center", "scale"),
    *(f"{role}_{option}" for role in ("gamma", "beta") for option in _OF_WEIGHTS),
)
_BY_CLASS = {
    "Model": ("layers", "input_layers", "output_layers", "build_input_shape"),
    "InputLayer": ("sparse", "ragged", "optional"),
    "Dense": (
        *("units", "activation", "use_bias"),
        *(f"{role}_{option}" for role in ("kernel", "bias") for option in _OF_WEIGHTS),
    ),
    **dict.fromkeys(("Dropout", "AlphaDropout", "GaussianDropout"), ("rate", "seed")),
    "GaussianNoise": ("stddev", "seed"),
    "Flatten": ("data_format",),
    "Reshape": ("target_shape",),
    "LayerNormalization": (*_OF_A_NORM, "rms_scaling"),
    "RMSNormalization": ("axis", "epsilon"),
    "BatchNormalization": (
        *_OF_A_NORM,
        *("momentum", "moving_mean_initializer", "moving_variance_initializer", "synchronized"),
        *("fused", "renorm", "renorm_clipping", "renorm_momentum"),
    ),
    "Normalization": ("axis", "mean", "variance", "invert"),
    "Rescaling": ("scale", "offset"),
    "Activation": ("activation",),
    "ReLU": ("max_value", "negative_slope", "threshold"),
    "LeakyReLU": ("alpha", "negative_slope"),
    "ELU": ("alpha",),
    "Softmax": ("axis", "robust_masking"),
}


@dataclass(frozen=True)
class KerasLayer:
    """One layer of the model, of any class."""

    kind: str
    config: Cursor
    """Errors about its values name the layer."""
    name: str
    group: str
    """Where a `.keras` file keeps its weights, such as "layers/dense_1"."""
    is_always_training: bool = False
    source: str | None = None
    """For an Add, the `group` of the earlier layer that it reads beside the one before it."""


def check_keys(kind: str, config: Cursor) -> None:
    """Refuse an unknown key, unless it is null, as Keras writes an option that is off."""
    for key, given in config.entries().items():
        if given and key not in _OF_ANY_LAYER and key not in _BY_CLASS.get(kind, ()):
            raise given.fault("which a net has no place for")


def groups_of(kinds: Iterable[str], parent: str) -> Iterator[str]:
    """Where Keras stores layers of these classes: under the class, with a count for each."""
    seen: Counter[str] = Counter()
    for kind in kinds:
        name = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", kind).lower()
        yield f"{parent}layers/{name}" + (f"_{seen[name]}" if seen[name] else "")
        seen[name] += 1


def as_key(path: str) -> str | None:
    """A path in a `.keras` file as a layer's group and a number, if it leads to weights.

    Keras 2.12 and 2.13 have another name for "layers", and on Windows Keras 2 has backslashes.
    """
    key = path.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers").lstrip("/")
    return key if key.startswith("layers/") and re.search(r"/vars/\d+$", key) else None


def is_users_own(serialized: Cursor) -> bool:
    """Whether a layer or a function is not Keras's, whatever it is called."""
    library, *_ = serialized.get("module", "").text().split(".")
    return bool(serialized.get("registered_name")) and library not in _LIBRARIES


# The order of the layers


def steps_of(model: Cursor) -> list[KerasLayer]:
    """The layers in the order that they run, which must be one chain with residual links.

    A model that stands among the layers of another gives its own layers in its place.
    """
    steps = list(_steps(model, parent="", depth=0))
    if not steps:
        raise InputError("The model has no layers.")
    return steps


def _steps(model: Cursor, parent: str, depth: int) -> Iterator[KerasLayer]:
    kind, config = model["class_name"], model["config"]
    if kind.value not in MODELS:
        raise kind.fault(
            "but must be Sequential, or a functional model. For a subclass, put its layers in one "
            "of those"
        )
    if is_users_own(model):
        raise kind.fault("but it is a custom class of that name, whose code a net cannot run")
    if depth > _MAX_NESTING:
        raise InputError(f"The model has others nested more than {_MAX_NESTING} deep.")
    if not isinstance(config.value, list):
        check_keys("Model", config)
    is_functional = kind.value != "Sequential"
    layers = config.items() if isinstance(config.value, list) else config["layers"].items()
    groups = groups_of((layer["class_name"].text() for layer in layers), parent)
    before: list[str] = []
    ends: dict[str, str] = {}
    """For each layer's name, the group of the step that gives its outputs."""
    for i, (layer, group) in enumerate(zip(layers, groups, strict=True)):
        step = _step(layer, str(i), group)
        sources = _sources(layer) if is_functional else before
        if step.kind == "InputLayer" and i:
            raise InputError(f"{step.config.place} is a second input, but a net has one.")
        if any(isinstance(source, int | float) for source in sources):
            raise InputError(
                f"{step.config.place} computes with a bare number. Use a Rescaling layer for that."
            )
        if step.kind == "Add":
            pairs = permutations(sources) if len(sources) == 2 else ()
            others = (other for last, other in pairs if [last] == before and isinstance(other, str))
            source = next((ends[other] for other in others if other in ends), None)
            if source is None:
                raise InputError(
                    f"{step.config.place} reads {quote(sources)}, but a net has no branches: an "
                    "Add must read the layer before it and one earlier layer."
                )
            step = replace(step, source=source)
        elif sources != before:
            raise InputError(
                f"{step.config.place} reads {quote(sources)}, not just the layer before it, but a "
                f"net has no branches other than residual links. Its class is {quote(step.kind)}."
            )
        is_model = step.kind in MODELS
        for inner in _steps(layer, f"{group}/", depth + 1) if is_model else [step]:
            ends[step.name] = inner.group
            yield replace(inner, is_always_training=True) if step.is_always_training else inner
        before = [step.name]
    if is_functional and layers:
        outputs, (last,) = config["output_layers"], before
        # Keras 2 counts a nested model's own definition as its first call.
        allowed = [[last, call, 0] for call in (0, 1)]
        listed = list(outputs.value.values()) if isinstance(outputs.value, dict) else outputs.value
        if listed not in (*allowed, *([output] for output in allowed)):
            raise outputs.fault(f"but must be just the last layer, {quote(last)}")


def _step(layer: Cursor, default_name: str, group: str) -> KerasLayer:
    config, kind = layer["config"], layer["class_name"].text()
    name = (layer.get("name") or config.get("name", default_name)).text()
    if is_users_own(layer):
        raise InputError(
            f"Layer {quote(name)} is of a custom class, {printable(kind[:60])}, whose code a net "
            "cannot run."
        )
    config, is_training = config.called(f"Layer {quote(name)}"), False
    for keyword, given in _arguments(layer, kind):
        if keyword == "training" and given.value in (True, False):
            is_training |= bool(given.value)
        elif given:
            raise InputError(
                f"{config.place} is called with the argument {quote(keyword)}, which a net has no "
                f"place for. Its class is {quote(kind)}."
            )
    return KerasLayer(kind, config, name, group, is_training)


def _sources(layer: Cursor) -> list[Any]:
    """The names of the layers that a layer of a functional model is called on."""
    found = []
    for call in layer.get("inbound_nodes").items():
        if isinstance(call.value, list):
            histories = call.items()
        else:
            # An Add is given one list of tensors.
            given = call["args"].items()[: _tensors_taken(layer["class_name"].text())]
            tensors = given[0].items() if given and isinstance(given[0].value, list) else given
            histories = [
                tensor["config"]["keras_history"]
                if isinstance(tensor.value, dict)
                else Cursor([tensor.value])
                for tensor in tensors
            ]
        for history in (each.value for each in histories):
            found.append(history[0] if isinstance(history, list) and history else history)
    return found


def _arguments(layer: Cursor, kind: str) -> Iterator[tuple[str, Cursor]]:
    """The arguments of a layer's calls beside its inputs, each with its keyword or its place."""
    for call in layer.get("inbound_nodes").items():
        if isinstance(call.value, dict):
            further = list(enumerate(call.get("args").items()))[_tensors_taken(kind) :]
            yield from ((f"args[{i}]", given) for i, given in further)
            yield from call.get("kwargs").entries().items()
        else:
            histories = (each for each in call.items() if isinstance(each.value, list))
            for keywords in (given for history in histories for given in history.items()[3:]):
                yield from keywords.entries().items()


def _tensors_taken(kind: str) -> int:
    """`a + b` gives an Add two arguments."""
    return 2 if kind == "Add" else 1


# A Dense layer's training options, both ways


def roles_of(layer: Dense) -> tuple[str, ...]:
    """The weights that the layer has."""
    return _ROLES if layer.use_bias else ("kernel",)


def read_options(config: Cursor) -> dict[str, Any]:
    """Keyword arguments of `Dense`, apart from the activation."""
    options = {key: config.get(key).value for key in ("units", "use_bias", "trainable", "name")}
    for role in _ROLES:
        options[f"{role}_initializer"] = _initializer(config.get(f"{role}_initializer"))
        options[f"{role}_regularizer"] = _regularizer(config.get(f"{role}_regularizer"))
        options[f"{role}_constraint"] = _constraint(config.get(f"{role}_constraint"), role)
    return {key: value for key, value in options.items() if value is not None}


def as_loaded(layer: Dense, role: str, weights: Floats) -> AnyArray:
    """The weights after their constraint, which TensorFlow.js applies when it loads them.

    Weights that already meet the constraint come back as the same object.
    """
    constraint = getattr(layer, f"{role}_constraint")
    if constraint is None:
        return weights
    projected = CONSTRAINTS.bind(constraint)(weights.astype(float))
    return weights if np.allclose(projected, weights, rtol=2e-6, atol=1e-7) else projected


def _named(node: Cursor) -> dict[str, Any]:
    if isinstance(node.value, str):
        return {"name": node.value}
    given = {
        key: v.value for key, v in node.get("config").entries().items() if v and key != "dtype"
    }
    return given | {"name": node["class_name"].text()}


def _initializer(node: Cursor) -> Spec | None:
    """Trained weights do not depend on it, so an unknown initializer only gets a warning."""
    try:
        return parse_initializer(_named(node), node.place) if node else None
    except InputError as error:
        warn(f"{error} The layer gets the default initializer.")
        return None


def _regularizer(node: Cursor) -> Spec | None:
    if not node:
        return None
    rates = REGULARIZERS.arguments(REGULARIZERS.parse(_named(node), node.place))
    used = {term: rate for term, rate in rates.items() if rate}
    return {"name": "".join(used), **used} if used else None


def _constraint(node: Cursor, role: str) -> Spec | None:
    if not node:
        return None
    named = _named(node)
    axis = named.get("axis")
    if isinstance(axis, list) and len(axis) == 1:
        (axis,) = axis
    if axis == -1:  # The last axis, of a kernel's two or a bias's one.
        axis = 1 if role == "kernel" else 0
    if axis is not None:
        named["axis"] = axis
    return CONSTRAINTS.parse(named, node.place)


def write_options(layer: Dense) -> dict[str, Any]:
    def serialized(kind: str, config: dict[str, Any]) -> dict[str, Any]:
        return {"class_name": kind, "config": config}

    config = {key: getattr(layer, key) for key in ("units", "use_bias", "trainable")}
    for role in _ROLES:
        start = Initializer(getattr(layer, f"{role}_initializer")).to_json()
        config[f"{role}_initializer"] = serialized(start["className"], start["config"])
        config[f"{role}_regularizer"] = config[f"{role}_constraint"] = None
        if spec := getattr(layer, f"{role}_regularizer"):
            rates = {"l1": 0, "l2": 0, **REGULARIZERS.arguments(spec)}
            config[f"{role}_regularizer"] = serialized("L1L2", rates)
        if spec := getattr(layer, f"{role}_constraint"):
            kind = name_of(spec).title().replace("_", "")
            config[f"{role}_constraint"] = serialized(kind, CONSTRAINTS.arguments(spec))
    return config
