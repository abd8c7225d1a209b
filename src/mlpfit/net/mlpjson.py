"""MlpJson, both ways. This is the one place that knows the stored layout of weights."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import orjson

from mlpfit.base.arrays import as_floats
from mlpfit.base.checks import as_int_if_whole, choice, json_value, whole
from mlpfit.base.errors import InputError, quote, warn
from mlpfit.base.types import Floats, Json, MlpJson
from mlpfit.base.vocabulary import name_of
from mlpfit.encoding import stored
from mlpfit.encoding.encoding import Encoding
from mlpfit.encoding.errors import Errors
from mlpfit.net import graph
from mlpfit.net.activations import NORMS
from mlpfit.net.dense import (
    MAX_LAYERS,
    NORM_OPTIONS,
    TRAINING_OPTIONS,
    Dense,
    function_options,
    layer_from_options,
    plain_layer,
    training_options,
)
from mlpfit.net.weights import Norms, NormWeights, Weights

VERSION = 3
"""The newest that is read. A net is written as the oldest that can hold it."""
_ENTRY_OPTIONS = {"activation": "linear", "residual": False}
"""The options that stand beside `w` and `b`. The dense form spells even these defaults out.

Any other key there may be someone else's, so norms stand under "mlpfit".
"""
_TOP_KEYS = ("sizes", "layers", "dense", "mlpfit")

# The shortest decimal of this one float32 (and its negative) reads back as its neighbour when it
# is rounded twice, by way of a double, as JavaScript and Python both do.
_ROUNDED_TWICE = np.uint32(0x15AE43FD).view(np.float32)


class Contents(NamedTuple):
    """All that a document says of a net."""

    layers: tuple[Dense, ...]
    weights: tuple[Weights, ...]
    encoding: Encoding
    foreign: str
    """Other people's keys, as JSON text of one object for the top and one for each layer."""
    errors: Errors | None = None


def is_mlpjson(data: MlpJson) -> bool:
    """Whether these are our layers, whatever other keys stand beside them."""
    entries = data.get("dense", data.get("layers"))
    first = entries[0] if isinstance(entries, list) and entries else None
    return isinstance(first, Mapping) and isinstance(first.get("w"), list)


def decode(data: object) -> Contents:
    if not isinstance(data, Mapping):
        raise InputError(f"MlpJson is an object with 'sizes' and 'layers', not {quote(data)}.")
    ours = our_section(data)
    form, sizes, entries = _outline(data)
    options = ours.get("layers", [{}] * len(entries))
    _check_objects(options, "mlpfit.layers", len(entries))
    norms = ours.get("norms", [{}] * len(entries))
    _check_objects(norms, "mlpfit.norms", len(entries))

    layers, weights = [], []
    foreign = [_foreign_keys(data, _TOP_KEYS, "")]
    for i, entry in enumerate(entries):
        place = f"{form}[{i}]"
        n_in, n_out = sizes[i], sizes[i + 1]
        why = f"sizes {n_in} -> {n_out}"
        w = _numbers(entry, "w", place, n_in * n_out, why)
        b = _numbers(entry, "b", place, n_out, why)
        if form == "dense":
            layer = _dense_layer(entry, n_out, place)
        else:
            layer = _plain_layer(entry, n_out, place, last=i == len(entries) - 1)
        layer, own_norms = _with_norms(layer, n_in, norms[i], f"mlpfit.norms[{i}]")
        layers.append(_with_options(layer, options[i], f"mlpfit.layers[{i}]"))
        weights.append(Weights.of(w.reshape(n_out, n_in).T, b, own_norms))
        foreign.append(_foreign_keys(entry, ("w", "b", *_ENTRY_OPTIONS), f"{place}."))
        _warn_of_stray_norms(entry, place)
    encoding = stored.decode(ours)
    if form == "layers" and (encoding.scaling or any(norms)):
        effect = "scaling changes the inputs" if encoding.scaling else "norms changes the outputs"
        raise InputError(
            f"mlpfit.{effect}, but readers of 'layers' would ignore it. Rename 'layers' to "
            "'dense' to have it honoured."
        )
    others = json.dumps(foreign) if any(foreign) else ""
    errors = None
    if "errors" in ours:
        place = "mlpfit.errors"
        errors = stored.read_part(json_value(ours["errors"], place), Errors, place)
        errors.check(sizes[-1])
    return Contents(tuple(layers), tuple(weights), encoding, others, errors)


def encode(contents: Contents, *, plain: bool = False) -> dict[str, Json]:
    """The document, with NumPy vectors for its weights. It is plain if the net allows that."""
    layers, weights, encoding, foreign, errors = contents
    obstacle = _obstacle_to_plain(layers, encoding)
    if plain and obstacle:
        raise InputError(f"Plain MlpJson has relu layers and a linear last one, but {obstacle}.")
    form = "dense" if obstacle else "layers"
    no_foreign_keys: list[dict[str, Json]] = [{}] * (len(layers) + 1)
    foreign_at_top, *foreign_in_layers = json.loads(foreign) if foreign else no_foreign_keys

    entries = []
    for layer, pair, others in zip(layers, weights, foreign_in_layers, strict=True):
        given = _ENTRY_OPTIONS | function_options(layer)
        function = {key: given[key] for key in _ENTRY_OPTIONS} if form == "dense" else {}
        entries.append({**function, **stored_weights(pair), **others})
    sizes = [len(weights[0].kernel), *(layer.units for layer in layers)]
    data: dict[str, Json] = {"sizes": sizes, form: entries}

    options = [training_options(layer) for layer in layers]
    ours = {"layers": options} if any(options) else {}
    if any(own.norms for own in weights):
        ours["norms"] = list(map(_stored_norms, layers, weights))
    ours |= stored.encode(encoding)
    if errors is not None:
        ours["errors"] = stored.plain(errors)
    if ours or form == "dense":
        of_layers = 2 if graph.needs_version_2(layers) else 1
        version = max(of_layers, stored.version_for(encoding), errors.version if errors else 1)
        data["mlpfit"] = {"version": version, **ours}
    return data | foreign_at_top


def stored_weights(weights: Weights) -> dict[str, Floats]:
    """A layer's `w`, which is flat with one output's weights after another's, and its `b`."""
    return {"w": weights.kernel.T.ravel(), "b": weights.bias}


def foreign_with_layers(foreign: str, *, before: int = 0, after: int = 0) -> str:
    """Other people's keys, for a net that gains so many layers at either end."""
    if not foreign:
        return foreign
    at_top, *in_layers = json.loads(foreign)
    return json.dumps([at_top, *[{}] * before, *in_layers, *[{}] * after])


def vector_places(data: MlpJson) -> Iterator[tuple[str, dict[str, Json], str]]:
    """For each vector of weights in a document of ours: a name, the dict it is in, and its key."""
    for i, entry in enumerate(data["dense" if "dense" in data else "layers"]):
        yield from ((f"{i}/{key}", entry, key) for key in "wb")
    for i, norms in enumerate(data.get("mlpfit", {}).get("norms", ())):
        for role, norm in norms.items():
            keys = ("gain", "offset") if norm["name"] == "layer" else ("gain",)
            yield from ((f"{i}/{role}/{key}", norm, key) for key in keys)


def with_lists(data: dict[str, Json]) -> dict[str, Json]:
    """Replace the vectors of an encoded document by the lists that its file would give."""
    for _, holder, key in vector_places(data):
        holder[key] = orjson.loads(_vector_text(holder[key]))
    return data


def to_bytes(value: Json) -> bytes:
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
    activations = ["relu"] * (len(layers) - 1) + ["linear"]
    difference = graph.difference_from_bare(layers, activations)
    if difference is None and encoding.clips:
        return "the inputs are clipped before layers[0]. net.folded() does that in relu layers"
    if difference is None and encoding.scaling:
        return f"{encoding.first_scaled_input()} is offset and scaled before layers[0]"
    return difference


def our_section(data: MlpJson) -> Mapping[str, Json]:
    """What stands under "mlpfit", once its version and its keys are known to be ours."""
    ours = data.get("mlpfit", {"version": 1})
    if not isinstance(ours, Mapping) or "version" not in ours:
        raise InputError(f"mlpfit is {quote(ours)}, but must be an object with a 'version'.")
    if _whole(ours["version"], "mlpfit.version") > VERSION:
        raise InputError(
            f"mlpfit.version is {quote(ours['version'])}, but this release reads up to version "
            f"{VERSION}. Upgrade mlpfit."
        )
    known = ("version", "layers", "norms", *stored.SECTIONS, "errors")
    for key in ours:
        if key not in known:
            raise InputError(f"mlpfit has the key {quote(key)}, but only has {', '.join(known)}.")
    return ours


def _outline(data: MlpJson) -> tuple[str, list[int], list[Mapping[str, Json]]]:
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


def _whole(value: Json, place: str) -> int:
    number = whole(as_int_if_whole(value), place)
    if number >= 2**31:
        raise InputError(f"{place} is {quote(value)}, but must be below {2**31}.")
    return number


def _check_objects(entries: object, place: str, wanted: int) -> None:
    if not isinstance(entries, list | tuple):
        raise InputError(f"{place} is {quote(entries)}, but must be a list.")
    if len(entries) != wanted:
        raise InputError(f"{place} has {len(entries)} entries, but sizes calls for {wanted}.")
    for i, entry in enumerate(entries):
        if not isinstance(entry, Mapping):
            raise InputError(f"{place}[{i}] is {quote(entry)}, but must be an object.")


def _numbers(entry: Mapping[str, Json], key: str, layer: str, wanted: int, why: str) -> Floats:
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


def _dense_layer(entry: Mapping[str, Json], units: int, place: str) -> Dense:
    if "activation" not in entry:
        raise InputError(f"{place} needs 'activation', but its keys are {quote(list(entry))}.")
    function = {key: entry[key] for key in _ENTRY_OPTIONS if key in entry}
    if "residual" in function:
        function["residual"] = as_int_if_whole(function["residual"])
    return layer_from_options({"units": units, **function}, place)


def _plain_layer(entry: Mapping[str, Json], units: int, place: str, *, last: bool) -> Dense:
    layer = plain_layer(units, last=last)
    for key in _ENTRY_OPTIONS:
        if key in entry and entry[key] != getattr(layer, key):
            raise InputError(
                f"{place}.{key} is {quote(entry[key])}, but readers of 'layers' run it as "
                f"{getattr(layer, key)!r}. Rename 'layers' to 'dense' to have it honoured."
            )
    return layer


def _stored_norms(layer: Dense, weights: Weights) -> dict[str, Json]:
    stored_norms = {}
    for norm in graph.norms_of(0, layer):
        gain, offset = weights.norms[norm.role]
        numbers = {"gain": gain, "offset": offset} if norm.centres else {"gain": gain}
        stored_norms[norm.role] = {"name": name_of(norm.spec), "epsilon": norm.epsilon, **numbers}
    return stored_norms


def _with_norms(
    layer: Dense, inputs: int, stored_norms: Mapping[str, Json], place: str
) -> tuple[Dense, Norms]:
    """The layer with the norms that are stored for it, and their numbers."""
    specs: dict[str, Json] = {}
    for role, entry in stored_norms.items():
        if role not in NORM_OPTIONS or not isinstance(entry, Mapping):
            raise InputError(
                f"{place} has {quote(entry)} under {quote(role)}, but must have objects under "
                "'pre_norm' and 'norm'."
            )
        options = {key: value for key, value in entry.items() if key not in NormWeights._fields}
        specs[role] = NORMS.parse(options, f"{place}.{role}")
    layer = replace(layer, **specs) if specs else layer
    norms = {}
    for norm in graph.norms_of(0, layer):
        entry, width = stored_norms[norm.role], norm.width(inputs, layer)
        read = partial(_numbers, entry, layer=f"{place}.{norm.role}", wanted=width, why="the sizes")
        has_offset = norm.centres or "offset" in entry
        offset = read("offset") if has_offset else np.zeros(width, np.float32)
        norms[norm.role] = NormWeights(read("gain"), offset)
    return layer, norms


def _warn_of_stray_norms(entry: Mapping[str, Json], place: str) -> None:
    for role in NORM_OPTIONS:
        value = entry.get(role)
        name = value.get("name") if isinstance(value, Mapping) else value
        if isinstance(name, str) and name in NORMS.functions:
            warn(f"{place}.{role} is kept, but has no effect. Norms stand under mlpfit.norms.")


def _with_options(layer: Dense, options: Mapping[str, Json], place: str) -> Dense:
    if not options:
        return layer
    for key in options:
        choice(key, f"A key of {place}", TRAINING_OPTIONS)
    return layer_from_options({"units": layer.units, **function_options(layer), **options}, place)


def _foreign_keys(entry: Mapping[str, Json], ours: tuple[str, ...], prefix: str) -> dict[str, Json]:
    return {
        key: json_value(value, f"{prefix}{quote(key)}")
        for key, value in entry.items()
        if key not in ours
    }
