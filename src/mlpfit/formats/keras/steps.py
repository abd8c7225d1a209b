"""The layers of a Keras model in the order that they run, once it is known to be one chain."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

from mlpfit.base.errors import InputError, printable, quote
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.keras.keys import check_keys

_MODELS = ("Sequential", "Model", "Functional")
_MAX_NESTING = 16
_LIBRARIES = ("keras", "tf_keras", "tensorflow")


@dataclass(frozen=True)
class Step:
    """One layer of the model, of any class."""

    kind: str
    config: Cursor
    """Its place is the layer's name."""
    name: str
    group: str
    """Where a `.keras` file keeps its weights, such as "layers/dense_1"."""
    is_always_training: bool = False
    source: str | None = None
    """For an Add, the `group` of the earlier layer that it reads beside the one before it."""


def steps_of(model: Cursor) -> list[Step]:
    """A model that stands among the layers of another gives its own layers in its place."""
    steps = list(_steps(model, parent="", depth=0))
    if not steps:
        raise InputError("The model has no layers.")
    return steps


def groups_of(kinds: Iterable[str], parent: str) -> Iterator[str]:
    """Keras stores a model's layers under their class, counting those of each."""
    seen: Counter[str] = Counter()
    for kind in kinds:
        name = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", kind).lower()
        yield f"{parent}layers/{name}" + (f"_{seen[name]}" if seen[name] else "")
        seen[name] += 1


def as_key(path: str) -> str | None:
    """A path in a `.keras` file as a `Step.group` and a number, if it is that of a layer's weights.

    Keras 2.12 and 2.13 have another name for "layers", and on Windows Keras 2 has backslashes.
    """
    key = path.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers").lstrip("/")
    return key if key.startswith("layers/") and re.search(r"/vars/\d+$", key) else None


def is_users_own(serialized: Cursor) -> bool:
    """Whether a layer or a function is not Keras's, whatever it is called."""
    library, *_ = serialized.get("module", "").text().split(".")
    return bool(serialized.get("registered_name")) and library not in _LIBRARIES


def _steps(model: Cursor, parent: str, depth: int) -> Iterator[Step]:
    kind, config = model["class_name"], model["config"]
    if kind.value not in _MODELS:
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
            step = replace(step, source=ends[_linked(step, sources, before, ends)])
        elif sources != before:
            raise InputError(
                f"{step.config.place} reads {quote(sources)}, not just the layer before it, but a "
                f"net has no branches other than residual links. Its class is {quote(step.kind)}."
            )
        is_model = step.kind in _MODELS
        for inner in _steps(layer, f"{group}/", depth + 1) if is_model else [step]:
            ends[step.name] = inner.group
            yield replace(inner, is_always_training=True) if step.is_always_training else inner
        before = [step.name]
    if is_functional and layers:
        _check_outputs(config["output_layers"], before[0])


def _step(layer: Cursor, default_name: str, group: str) -> Step:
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
    return Step(kind, config, name, group, is_training)


def _linked(step: Step, sources: list[Any], before: list[str], earlier: dict[str, str]) -> str:
    for latest, other in permutations(sources) if len(sources) == 2 else ():
        if [latest] == before and isinstance(other, str) and other in earlier:
            return other
    raise InputError(
        f"{step.config.place} reads {quote(sources)}, but a net has no branches: an Add must read "
        "the layer before it and one earlier layer."
    )


def _check_outputs(outputs: Cursor, last: str) -> None:
    # Keras 2 counts a nested model's own definition as its first call.
    allowed = [[last, call, 0] for call in (0, 1)]
    listed = list(outputs.value.values()) if isinstance(outputs.value, dict) else outputs.value
    if listed not in (*allowed, *([output] for output in allowed)):
        raise outputs.fault(f"but must be just the last layer, {quote(last)}")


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
        found += [_first(history) for history in histories]
    return found


def _first(history: Cursor) -> Any:
    is_listed = isinstance(history.value, list) and history.value
    return history.value[0] if is_listed else history.value


def _tensors_taken(kind: str) -> int:
    """`a + b` gives an Add two arguments."""
    return 2 if kind == "Add" else 1


def _arguments(layer: Cursor, kind: str) -> Iterator[tuple[str, Cursor]]:
    """Those of a layer's calls beside its inputs, each with its keyword or its place."""
    for call in layer.get("inbound_nodes").items():
        if isinstance(call.value, dict):
            further = list(enumerate(call.get("args").items()))[_tensors_taken(kind) :]
            yield from ((f"args[{i}]", given) for i, given in further)
            yield from call.get("kwargs").entries().items()
        else:
            histories = (each for each in call.items() if isinstance(each.value, list))
            for keywords in (given for history in histories for given in history.items()[3:]):
                yield from keywords.entries().items()
