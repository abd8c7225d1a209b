"""MlpJson, both ways. This is the one place that knows how a net is stored.

Keys that are not ours are kept in a net's `_foreign`: as JSON text, so that it is immutable, of one
object for the top of the file and one for each layer.
"""

import codecs
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import msgspec
import numpy as np
import orjson

from mlpfit.base.arrays import as_floats, pack_floats
from mlpfit.base.checks import as_int_if_whole, choice, json_value, keywords, name_of, whole
from mlpfit.base.errors import InputError, quote, warn
from mlpfit.base.types import Floats, Json, MlpJson
from mlpfit.net import graph
from mlpfit.net.activations import NORMS
from mlpfit.net.affine import NO_UNITS, Scaling, Units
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
from mlpfit.net.intervals import Errors, TargetErrors
from mlpfit.net.names import (
    KINDS,
    UNSETTLED,
    Column,
    Columns,
    Encoding,
    Names,
    Target,
    Targets,
    are_distinct,
    of_table,
    plain_inputs,
    plain_outputs,
)
from mlpfit.net.net import Net
from mlpfit.net.onnx_interface import OnnxInterface
from mlpfit.net.weights import Norms, NormWeights, Weights

VERSION = 3
"""The newest version that is read. A net is written in the oldest that can hold it."""
_ENTRY_OPTIONS = {"activation": "linear", "residual": False}
"""The options that stand beside `w` and `b`. The dense form spells even these defaults out.

Any other key there may be someone else's, so norms stand under "mlpfit".
"""
_TOP_KEYS = ("sizes", "layers", "dense", "mlpfit")

# The shortest decimal of this one float32 (and its negative) reads back as its neighbour when it
# is rounded twice, by way of a double, as JavaScript and Python both do.
_ROUNDED_TWICE = np.uint32(0x15AE43FD).view(np.float32)

_SIDES = ("inputs", "outputs")
_ENCODING_KEYS = (*_SIDES, "scaling", "units", "frame", "onnx")
_MISSING_TO_VERSION_1 = frozenset({"-", "missing", "nil", "none"})
"""Categories that a reader of version 1 takes for missing values."""
_MISSING_TO_VERSION_2 = frozenset(
    {"", "#n/a", "--", "-nan", ".", "<na>", "?", "\\n", "n.a."}
    | {"n/a", "na", "nan", "nat", "null", "\N{EN DASH}", "\N{EM DASH}"}
)
"""Categories and classes that a reader of version 2 takes for missing values."""

Stored = TypeVar("Stored", Column, Target, TargetErrors)


def is_mlpjson(data: MlpJson) -> bool:
    """Whether these are our layers, whatever other keys stand beside them."""
    entries = data.get("dense", data.get("layers"))
    first = entries[0] if isinstance(entries, list) and entries else None
    return isinstance(first, Mapping) and isinstance(first.get("w"), list)


def decode(data: object) -> Net:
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
    encoding = decode_encoding(ours)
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
        found = _object(json_value(ours["errors"], place), place, ("outputs", "unseen"))
        errors = Errors(
            _structs(found.get("outputs", []), TargetErrors, f"{place}.outputs"),
            _typed(found.get("unseen", ""), str, f"{place}.unseen"),
        )
        errors.check(sizes[-1])
    return Net(layers, weights)._replace(encoding=encoding, foreign=others, errors=errors)


def encode(net: Net, *, plain: bool = False) -> dict[str, Json]:
    """The document, with NumPy vectors for its weights. It is plain if the net allows that."""
    layers, weights, encoding = net.layers, net.weights, net._encoding
    foreign, errors = net._foreign, net._errors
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
    data: dict[str, Json] = {"sizes": net.sizes, form: entries}

    options = [training_options(layer) for layer in layers]
    ours = {"layers": options} if any(options) else {}
    if any(own.norms for own in weights):
        ours["norms"] = list(map(_stored_norms, layers, weights))
    ours |= encode_encoding(encoding)
    if errors is not None:
        ours["errors"] = plain_json(errors)
    if ours or form == "dense":
        of_layers = 2 if graph.needs_version_2(layers) else 1
        version = max(of_layers, version_for(encoding), errors.version if errors else 1)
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
    known = ("version", "layers", "norms", *_ENCODING_KEYS, "errors")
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
    if isinstance(values, list) and (packed := pack_floats(values)) is not None:
        values = packed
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


# The encoding, as it stands under "mlpfit". Other formats carry it too, as a note.


def plain_json(value: object) -> Json:
    """Structs and tuples in JSON's own types."""
    return json.loads(json.dumps(msgspec.to_builtins(value)))


def encode_encoding(encoding: Encoding) -> dict[str, Json]:
    ours: dict[str, Json] = {}
    frame = {}
    for key, side, listed in (
        ("inputs", encoding.inputs, "columns"),
        ("outputs", encoding.outputs, "targets"),
    ):
        if side is None:
            continue
        if side.origin == "frame":
            frame[key] = list(side.names)
        elif side.origin == "keys":
            ours[key] = {"names": list(side.names)}
        else:
            of_file = {"encoding": side.encoding} if side.encoding else {}
            ours[key] = {listed: plain_json(side.columns), **of_file}
    if encoding.scaling:
        ours["scaling"] = encoding.scaling.to_json()
    if encoding.units != NO_UNITS:
        ours["units"] = {key: own.to_json() for key, own in encoding.units._asdict().items() if own}
    if encoding.onnx:
        ours["onnx"] = plain_json(encoding.onnx)
    return ours | {"frame": frame} if frame else ours


def version_for(encoding: Encoding) -> int:
    """The first version of MlpJson that has a place for all of the encoding."""
    inputs, outputs = of_table(encoding.inputs), of_table(encoding.outputs)
    columns, targets = inputs.columns if inputs else (), outputs.columns if outputs else ()
    levels = {str(level).lower() for column in columns for level in column.levels + column.rare}
    classes = {str(label).lower() for target in targets for label in target.classes}
    if (
        encoding.onnx
        or (inputs and inputs.encoding)
        or any(column.hashed or column.open or column.notation != UNSETTLED for column in columns)
        or any(column.kind == "category" and not column.levels for column in columns)
        or any(target.positive is not None or target.notation != UNSETTLED for target in targets)
        or (levels | classes) & _MISSING_TO_VERSION_2
    ):
        return 3
    if (
        any(column.range or column.statistics for column in columns)
        or levels & _MISSING_TO_VERSION_1
        or any(side and side.origin == "frame" for side in (encoding.inputs, encoding.outputs))
        or encoding.units != NO_UNITS
        or encoding.clips
    ):
        return 2
    return 1


def decode_encoding(ours: Mapping[str, Json]) -> Encoding:
    given = {key: json_value(ours[key], f"mlpfit.{key}") for key in _ENCODING_KEYS if key in ours}

    def lists(key: str, listed: str) -> bool:
        return isinstance(given.get(key), dict) and listed in given[key]

    def keys(key: str) -> tuple[str, ...]:
        found = _object(given[key], f"mlpfit.{key}", ["names"], required=["names"])
        return _typed(found["names"], tuple[str, ...], f"mlpfit.{key}.names")

    frame = {
        key: _typed(names, tuple[str, ...], f"mlpfit.frame.{key}")
        for key, names in _object(given.get("frame", {}), "mlpfit.frame", _SIDES).items()
    }
    inputs = plain_inputs(frame["inputs"], "frame") if frame.get("inputs") else None
    if lists("inputs", "columns"):
        found = _object(given["inputs"], "mlpfit.inputs", ["columns", "encoding"])
        inputs = Names(
            _structs(found["columns"], Column, "mlpfit.inputs.columns"),
            encoding=_typed(found.get("encoding"), str | None, "mlpfit.inputs.encoding"),
        )
        _check_columns(inputs)
    elif "inputs" in given:
        inputs = plain_inputs(keys("inputs"), "keys")

    outputs = plain_outputs(frame["outputs"], "frame") if frame.get("outputs") else None
    if lists("outputs", "targets"):
        found = _object(given["outputs"], "mlpfit.outputs", ["targets"])
        outputs = Names(_structs(found["targets"], Target, "mlpfit.outputs.targets"))
        _check_targets(outputs)
    elif "outputs" in given:
        outputs = plain_outputs(keys("outputs"), "keys")

    units = {
        key: _scaling(data, f"mlpfit.units.{key}")
        for key, data in _object(given.get("units", {}), "mlpfit.units", _SIDES).items()
        if data is not None
    }
    scaling = _scaling(given["scaling"], "mlpfit.scaling") if "scaling" in given else None
    # Its whole numbers may have been saved with a point.
    onnx = _typed(given.get("onnx"), OnnxInterface | None, "mlpfit.onnx", strict=False)
    return Encoding(inputs, outputs, scaling, Units(**units), onnx)


def _scaling(data: Json, place: str) -> Scaling:
    found = _object(data, place, ["offset", "scale", "clip"], required=["offset", "scale"])
    return Scaling(
        _typed(found["offset"], tuple[float, ...], f"{place}.offset"),
        _typed(found["scale"], tuple[float, ...], f"{place}.scale"),
        _typed(found.get("clip"), float | None, f"{place}.clip"),
    )


def _structs(data: Json, kind: type[Stored], place: str) -> tuple[Stored, ...]:
    structs = []
    for i, entry in enumerate(_typed(data, list, place)):
        fields = _object(entry, f"{place}[{i}]", kind.__struct_fields__)
        if "kind" in fields:
            fields["kind"] = choice(fields["kind"], f"{place}[{i}].kind", KINDS)
        structs.append(_typed(fields, kind, f"{place}[{i}]"))
    return tuple(structs)


def _object(
    data: Json, place: str, keys: Sequence[str], required: Sequence[str] = ()
) -> dict[str, Json]:
    """An object with only these keys, which may be spelt in any of the ways that options may."""
    found = keywords(_typed(data, dict, place), place, keys)
    for key in required:
        if key not in found:
            raise InputError(f"{place} is {quote(found)}. Object missing required field {key}.")
    return found


def _typed(data: Json, kind: Any, place: str, *, strict: bool = True) -> Any:
    """msgspec checks the type. Its error gains the place in the whole file, and what is there."""
    try:
        return msgspec.convert(data, kind, strict=strict)
    except msgspec.ValidationError as error:
        wanted, _, path = str(error).removesuffix("`").partition(" - at `$")
        for key, index in re.findall(r"\.(\w+)|\[(\d+)\]", path):
            data = data[key] if key else data[int(index)]
        raise InputError(f"{place}{path} is {quote(data)}. {wanted.replace('`', '')}.") from None
    except UnicodeError:  # msgspec tried text that is not Unicode for a number.
        raise InputError(f"{place} is {quote(data)}, which has text for a number.") from None


def _check_columns(inputs: Columns) -> None:
    try:
        codecs.lookup(inputs.encoding or "utf-8")
    except (LookupError, ValueError):
        raise InputError(
            f"mlpfit.inputs.encoding is {quote(inputs.encoding)}, which is unknown."
        ) from None
    for i, column in enumerate(inputs.columns):
        levels_fit = bool(column.levels or column.statistics) == (column.kind == "category")
        periods_fit = not column.periods or column.kind == "date"
        if not (levels_fit and periods_fit):
            raise InputError(
                f"The column {quote(column.name)} is of kind {column.kind}, but levels go with a "
                "category, which needs them, and periods with a date."
            )
        if column.range and (column.range[0] > column.range[1] or column.kind == "category"):
            raise InputError(
                f"mlpfit.inputs.columns[{i}].range is {quote(list(column.range))}, but must be the "
                "least and then the greatest value of a column that is not a category."
            )
        if not are_distinct(column.levels + column.rare):
            raise InputError(f"mlpfit.inputs.columns[{i}].levels lists a label twice.")
        wanted = len(column.levels) + len(column.rare) + 1
        lengths = set(map(len, column.statistics))
        if (column.rare or lengths) and lengths != {wanted}:
            raise InputError(
                f"mlpfit.inputs.columns[{i}].statistics must be those of a category, and each "
                f"have {wanted} numbers: for its levels, its rare ones, and all else."
            )


def _check_targets(outputs: Targets) -> None:
    for i, target in enumerate(outputs.columns):
        if not are_distinct(target.classes):
            raise InputError(f"mlpfit.outputs.targets[{i}].classes lists a label twice.")
        is_one_of_two = len(target.classes) == 2 and target.positive in target.classes
        if target.positive is not None and not is_one_of_two:
            raise InputError(
                f"mlpfit.outputs.targets[{i}].positive is {quote(target.positive)}, but must be "
                "one of its two classes."
            )
    if len(outputs.classes) not in (0, len(outputs.columns)):
        raise InputError("mlpfit.outputs has targets with classes and without, but must not.")
