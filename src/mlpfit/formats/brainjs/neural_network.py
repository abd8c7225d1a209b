"""`NeuralNetwork`: one activation for every layer, and tables of keys."""

from typing import Any

from mlpfit.base.arrays import as_floats
from mlpfit.base.checks import choice, count, finite, proportion, whole
from mlpfit.base.errors import InputError, quote
from mlpfit.base.vocabulary import Spec, name_of
from mlpfit.formats.builder import Builder
from mlpfit.formats.cursor import Cursor
from mlpfit.net import graph
from mlpfit.net.activations import ACTIVATIONS
from mlpfit.net.affine import Scaling
from mlpfit.net.dense import Dense
from mlpfit.net.names import Encoding, plain_inputs, plain_outputs
from mlpfit.net.net import Net

_ACTIVATIONS = ("sigmoid", "tanh", "relu", "leaky_relu")
_SLOPE = 0.01


def read(data: Cursor) -> Net:
    sizes, layers = _outline(data)
    activation: Spec = _activation(data.get("trainOpts"))
    if activation == "leaky_relu":
        slope = data.get("trainOpts").get("leakyReluAlpha", _SLOPE).read(proportion)
        activation = {"name": activation, "alpha": slope}
    builder = Builder(sizes[0])
    for units, layer in zip(sizes[1:], layers[1:], strict=True):
        matrix = layer["weights"].floats(units, builder.width)
        builder.add(Dense(units, activation), matrix.T, layer["biases"].floats(units))
    return _named(builder.net(), _keys(data.get("inputLookup")), _keys(data.get("outputLookup")))


def read_version_1(data: Cursor) -> Net:
    """Its layers are objects of named nodes, and its "leaky-relu" is `0.01 * relu`."""
    sizes, layers = _outline(data)
    activation = _activation(data)
    gain = 1.0
    if activation == "leaky_relu":
        activation, gain = "relu", _SLOPE
    nodes = [_node_names(layer, size) for layer, size in zip(layers, sizes, strict=True)]
    builder = Builder(sizes[0])
    for layer, before, own in zip(layers[1:], nodes, nodes[1:], strict=False):
        matrix = [_weights_by_name(layer[name]["weights"], before) for name in own]
        biases = [layer[name]["bias"].read(finite) for name in own]
        builder.add(
            Dense(len(own)), as_floats(matrix, layer.place).T, as_floats(biases, layer.place)
        )
        builder.scale(Scaling(scale=gain), layer.place)
        builder.activate(activation, layer.place)

    def keys(names: list[str], flag: str) -> list[str] | None:
        return names if data.get(flag).value or not _is_numbered(names) else None

    return _named(builder.net(), keys(nodes[0], "inputLookup"), keys(nodes[-1], "outputLookup"))


def _named(net: Net, inputs: list[str] | None, outputs: list[str] | None) -> Net:
    encoding = Encoding(
        None if inputs is None else plain_inputs(inputs, "keys"),
        None if outputs is None else plain_outputs(outputs, "keys"),
    )
    return net._replace(encoding=encoding)


def fits(net: Net) -> bool:
    """Whether all layers share one of the activations that this form has, and do nothing else."""
    shared = net.layers[0].activation
    is_known = name_of(shared) in _ACTIVATIONS and 0 < _slope(shared) < 1
    return is_known and not graph.difference_from_bare(net.layers, [shared] * len(net.layers))


def encode(net: Net) -> dict[str, Any]:
    layers = [{"weights": kernel.T, "biases": bias} for kernel, bias in net.weights]
    data: dict[str, Any] = {
        "type": "NeuralNetwork",
        "sizes": net.sizes,
        "layers": [{"weights": [], "biases": []}, *layers],
    }
    encoding = net._encoding
    for side, names in ("input", encoding.inputs), ("output", encoding.outputs):
        # A table's columns get no lookup: brain.js would take an absent one for 0.
        lookup = names.place_of if names and names.origin == "keys" else None
        data[f"{side}Lookup"] = lookup
        data[f"{side}LookupLength"] = len(lookup or ())
    shared = net.layers[0].activation
    activation = {"activation": name_of(shared).replace("_", "-"), "leakyReluAlpha": _slope(shared)}
    inputs, *hidden, outputs = net.sizes
    options = {"inputSize": inputs, "hiddenLayers": hidden, "outputSize": outputs}
    return data | {"options": options, "trainOpts": activation | {"timeout": "Infinity"}}


def _outline(data: Cursor) -> tuple[list[int], list[Cursor]]:
    sizes, layers = [size.read(whole) for size in data["sizes"].items()], data["layers"].items()
    if len(sizes) != len(layers) or len(sizes) < 2:
        raise InputError(f"sizes is {quote(sizes)}, but there are {len(layers)} layers.")
    return sizes, layers


def _activation(holder: Cursor) -> str:
    given = holder.get("activation", "sigmoid")
    return choice(given.value, given.place, _ACTIVATIONS)


def _slope(activation: Spec) -> float:
    return ACTIVATIONS.arguments(activation).get("alpha", _SLOPE)


def _keys(lookup: Cursor) -> list[str] | None:
    if not lookup:
        return None
    columns = {key: column.read(count) for key, column in lookup.entries().items()}
    if sorted(columns.values()) != list(range(len(columns))):
        raise lookup.fault("but must give each key its own column, from 0 up")
    return sorted(columns, key=columns.__getitem__)


def _node_names(layer: Cursor, size: int) -> list[str]:
    names = list(layer.entries())
    if len(names) != size:
        raise InputError(f"{layer.place} has {len(names)} nodes, but sizes calls for {size}.")
    return sorted(names, key=int) if _is_numbered(names) else names


def _is_numbered(names: list[str]) -> bool:
    return set(names) == set(map(str, range(len(names))))


def _weights_by_name(weights: Cursor, names: list[str]) -> list[Any]:
    given = weights.value
    if not isinstance(given, dict) or given.keys() != set(names):
        raise weights.fault(f"but must have a number for each of {quote(names)}")
    return [finite(given[name], weights.place) for name in names]
