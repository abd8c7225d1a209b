"""MlpJson, both ways. This is the one place that knows the stored layout of weights."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import orjson

from mlpfit.base.arrays import as_floats
from mlpfit.base.checks import as_int_if_whole, choice, whole
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Floats
from mlpfit.base.vocabulary import spec_to_json
from mlpfit.encoding import stored as encoding_json
from mlpfit.encoding.encoding import Encoding
from mlpfit.net.dense import (
    MAX_LAYERS,
    Dense,
    layer_from_options,
    layer_label,
    plain_layer,
    training_options,
)
from mlpfit.net.weights import Weights

VERSION = 1
MAX_NESTING = 100
_TOP_KEYS = ("sizes", "layers", "dense", "mlpfit")
_FUNCTION_KEYS = ("activation", "residual")

# The shortest decimal of this one float32 (and its negative) reads back as its neighbour when it
# is rounded twice, by way of a double, as JavaScript and Python both do.
_ROUNDED_TWICE = np.uint32(0x15AE43FD).view(np.float32)


class Contents(NamedTuple):
    layers: tuple[Dense, ...]
    weights: tuple[Weights, ...]
    encoding: Encoding
    foreign: str
    """Other people's keys, as JSON text of one object for the top and one for each layer."""


def is_mlpjson(data: Mapping[str, Any]) -> bool:
    """Whether these are our layers, whatever other keys stand beside them."""
    entries = data.get("dense", data.get("layers"))
    first = entries[0] if isinstance(entries, list) and entries else None
    return isinstance(first, Mapping) and isinstance(first.get("w"), list)


def decode(data: Any) -> Contents:
    if not isinstance(data, Mapping):
        raise InputError(f"MlpJson is an object with 'sizes' and 'layers', not {quote(data)}.")
    ours = our_section(data)
    form, sizes, entries = _outline(data)
    options = ours.get("layers", [{}] * len(entries))
    _check_objects(options, "mlpfit.layers", len(entries))

    layers, weights = [], []
    foreign = [_foreign_keys(data, _TOP_KEYS, "")]
    for i, entry in enumerate(entries):
        place, (n_in, n_out) = f"{form}[{i}]", sizes[i : i + 2]
        why = f"sizes {n_in} -> {n_out}"
        w = _numbers(entry, "w", place, n_in * n_out, why)
        b = _numbers(entry, "b", place, n_out, why)
        weights.append(Weights(w.reshape(n_out, n_in).T, b))
        if form == "dense":
            layer = _dense_layer(entry, n_out, place)
        else:
            layer = _plain_layer(entry, n_out, place, last=i == len(entries) - 1)
        layers.append(_with_options(layer, options[i], f"mlpfit.layers[{i}]"))
        foreign.append(_foreign_keys(entry, ("w", "b", *_FUNCTION_KEYS), f"{place}."))
    encoding = encoding_json.decode(ours)
    if encoding.scaling and form == "layers":
        raise InputError(
            "mlpfit.scaling changes the inputs, but readers of 'layers' would ignore it. Rename "
            "'layers' to 'dense' to have it honoured."
        )
    others = json.dumps(foreign) if any(foreign) else ""
    return Contents(tuple(layers), tuple(weights), encoding, others)


def encode(contents: Contents, *, plain: bool = False) -> dict[str, Any]:
    """The document, with NumPy vectors for `w` and `b`."""
    layers, weights, encoding, foreign = contents
    top, *per_layer = json.loads(foreign) if foreign else [{}] * (len(layers) + 1)
    obstacle = _obstacle_to_plain(layers, encoding)
    if plain and obstacle:
        raise InputError(f"Plain MlpJson has relu layers and a linear last one, but {obstacle}.")

    entries = []
    for layer, (kernel, bias), others in zip(layers, weights, per_layer, strict=True):
        function = {"activation": spec_to_json(layer.activation), "residual": layer.residual}
        entries.append(
            {**(function if obstacle else {}), "w": kernel.T.ravel(), "b": bias} | others
        )
    sizes = [len(weights[0].kernel), *(layer.units for layer in layers)]
    data: dict[str, Any] = {"sizes": sizes, "dense" if obstacle else "layers": entries}
    options = [training_options(layer) for layer in layers]
    ours = ({"layers": options} if any(options) else {}) | encoding_json.encode(encoding)
    if obstacle or ours:
        data["mlpfit"] = {"version": VERSION} | ours
    return data | top


def entries_of(data: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The layers of a document, whichever form it has."""
    return data["dense" if "dense" in data else "layers"]


def with_lists(data: dict[str, Any]) -> dict[str, Any]:
    """Replace the vectors of an encoded document by the lists that its file would give."""
    for entry in entries_of(data):
        entry["w"], entry["b"] = (orjson.loads(_vector_text(entry[key])) for key in "wb")
    return data


def to_bytes(value: Any) -> bytes:
    """An encoded document as a file's content."""
    # orjson alone would refuse integers past 64 bits and lone surrogates in other people's keys.
    if isinstance(value, np.ndarray):
        return _vector_text(value)
    if isinstance(value, dict):
        return b"{%b}" % b",".join(to_bytes(k) + b":" + to_bytes(v) for k, v in value.items())
    if isinstance(value, list):
        return b"[%b]" % b",".join(map(to_bytes, value))
    return json.dumps(value).encode()


def _vector_text(vector: Floats) -> bytes:
    exact = vector.astype(np.float64) if (np.abs(vector) == _ROUNDED_TWICE).any() else vector
    return orjson.dumps(np.ascontiguousarray(exact), option=orjson.OPT_SERIALIZE_NUMPY)


def _obstacle_to_plain(layers: tuple[Dense, ...], encoding: Encoding) -> str | None:
    for i, layer in enumerate(layers):
        label = layer_label(i, layer)
        if layer.residual:
            return f"{label} is residual"
        if layer.activation != ("linear" if i == len(layers) - 1 else "relu"):
            return f"{label} has activation {layer.activation!r}"
    if encoding.scaling:
        first = (*encoding.scaling.changed_inputs(), 0)[0]
        return f"{encoding.input_name(first)} is offset and scaled before layers[0]"
    return None


def our_section(data: Mapping[str, Any]) -> Mapping[str, Any]:
    ours = data.get("mlpfit", {"version": VERSION})
    if not isinstance(ours, Mapping) or "version" not in ours:
        raise InputError(f"mlpfit is {quote(ours)}, but must be an object with a 'version'.")
    if _whole(ours["version"], "mlpfit.version") > VERSION:
        raise InputError(
            f"mlpfit.version is {quote(ours['version'])}, but this release reads up to version "
            f"{VERSION}. Upgrade mlpfit."
        )
    known = ("version", "layers", *encoding_json.SECTIONS)
    for key in ours:
        if key not in known:
            raise InputError(f"mlpfit has the key {quote(key)}, but only has {', '.join(known)}.")
    return ours


def _outline(data: Mapping[str, Any]) -> tuple[str, list[int], list[Mapping[str, Any]]]:
    if "layers" in data and "dense" in data:
        raise InputError("The net has both 'layers' and 'dense', but must have only one.")
    form = "dense" if "dense" in data else "layers"
    for key in ("sizes", form):
        if key not in data:
            raise InputError(f"MlpJson needs {key!r}, but the keys are {quote(list(data))}.")
    sizes = data["sizes"].tolist() if isinstance(data["sizes"], np.ndarray) else data["sizes"]
    if not isinstance(sizes, list | tuple) or not 2 <= len(sizes) <= MAX_LAYERS + 1:
        raise InputError(
            f"sizes is {quote(sizes)}, but must list the inputs and 1 to {MAX_LAYERS} layers."
        )
    _check_objects(data[form], form, len(sizes) - 1)
    return form, [_whole(size, f"sizes[{i}]") for i, size in enumerate(sizes)], data[form]


def _whole(value: Any, place: str) -> int:
    number = whole(as_int_if_whole(value), place)
    if number >= 2**31:
        raise InputError(f"{place} is {quote(value)}, but must be below {2**31}.")
    return number


def _check_objects(entries: Any, place: str, wanted: int) -> None:
    if not isinstance(entries, list | tuple):
        raise InputError(f"{place} is {quote(entries)}, but must be a list.")
    if len(entries) != wanted:
        raise InputError(f"{place} has {len(entries)} entries, but sizes calls for {wanted}.")
    for i, entry in enumerate(entries):
        if not isinstance(entry, Mapping):
            raise InputError(f"{place}[{i}] is {quote(entry)}, but must be an object.")


def _numbers(entry: Mapping[str, Any], key: str, layer: str, wanted: int, why: str) -> Floats:
    if key not in entry:
        raise InputError(f"{layer} needs {key!r}, but its keys are {quote(list(entry))}.")
    place, values = f"{layer}.{key}", entry[key]
    if isinstance(values, list) and bool in set(map(type, values)):
        i = list(map(type, values)).index(bool)
        raise InputError(f"{place}[{i}] is {values[i]}, but must be a finite number.")
    numbers = as_floats(values, place)
    if numbers.ndim != 1:
        raise InputError(f"{place} has shape {numbers.shape}, but must be a flat list.")
    if len(numbers) != wanted:
        raise InputError(f"{place} has {len(numbers)} numbers, but {why} need {wanted}.")
    return numbers


def _dense_layer(entry: Mapping[str, Any], units: int, place: str) -> Dense:
    if "activation" not in entry:
        raise InputError(f"{place} needs 'activation', but its keys are {quote(list(entry))}.")
    function = {key: entry[key] for key in _FUNCTION_KEYS if key in entry}
    return layer_from_options({"units": units, **function}, place)


def _plain_layer(entry: Mapping[str, Any], units: int, place: str, *, last: bool) -> Dense:
    layer = plain_layer(units, last=last)
    for key in _FUNCTION_KEYS:
        if key in entry and entry[key] != getattr(layer, key):
            raise InputError(
                f"{place}.{key} is {quote(entry[key])}, but readers of 'layers' run it as "
                f"{getattr(layer, key)!r}. Rename 'layers' to 'dense' to have it honoured."
            )
    return layer


def _with_options(layer: Dense, options: Mapping[str, Any], place: str) -> Dense:
    if not options:
        return layer
    function = {key: getattr(layer, key) for key in ("units", *_FUNCTION_KEYS)}
    for key in options:
        choice(key, f"A key of {place}", [name for name in vars(layer) if name not in function])
    return layer_from_options({**function, **options}, place)


def _foreign_keys(entry: Mapping[str, Any], ours: tuple[str, ...], prefix: str) -> dict[str, Any]:
    return {
        key: _as_json(value, f"{prefix}{quote(key)}")
        for key, value in entry.items()
        if key not in ours
    }


def _as_json(value: Any, place: str, depth: int = 0) -> Any:
    """`value` in JSON's own types."""
    if depth > MAX_NESTING:
        raise InputError(f"{place} is nested more than {MAX_NESTING} deep.")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
        return {key: _as_json(inner, place, depth + 1) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(inner, place, depth + 1) for inner in value]
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise InputError(f"{place} holds {quote(value)}, which JSON cannot store.")
