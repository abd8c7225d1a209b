"""brain.js networks: `NeuralNetwork` in versions 1 and 2, and `FeedForward`."""

from pathlib import Path
from typing import Any

from mlpfit.base.arrays import as_floats
from mlpfit.base.checks import Spec, choice, count, finite, name_of, proportion, whole
from mlpfit.base.errors import InputError, printable, quote
from mlpfit.base.saving import write_atomically
from mlpfit.base.types import Floats
from mlpfit.formats.builder import Builder
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.names import note, taking_numbers, with_note
from mlpfit.net import graph, mlpjson
from mlpfit.net.activations import ACTIVATIONS
from mlpfit.net.affine import Scaling
from mlpfit.net.dense import Dense
from mlpfit.net.names import Encoding, plain_inputs, plain_outputs
from mlpfit.net.net import Net

_ACTIVATIONS = ("sigmoid", "tanh", "relu", "leaky_relu")
_SLOPE = 0.01

_ACTIVATION_NODES = {
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "Relu": "relu",
    "LeakyRelu": "leaky_relu",
}
_LINKS: dict[str, tuple[str, ...]] = {
    "Random": (),
    **dict.fromkeys(["Multiply", "Add"], ("inputLayer1Index", "inputLayer2Index")),
    **dict.fromkeys([*_ACTIVATION_NODES, "Target"], ("inputLayerIndex",)),
}
"""Each type of FeedForward's nodes after the Input, with its keys for the nodes that it reads."""


def is_brainjs(data: Cursor) -> bool:
    if data.get("type") or data.get("trainOpts"):
        return True
    first = _first_layer(data.get("layers").value)
    return bool(first) and ("weights" in first or all(node == {} for node in first.values()))


def read(data: Cursor) -> Net:
    kind = data.get("type", "NeuralNetwork")
    if kind.value == "FeedForward":
        net = _read_feed_forward(data)
    elif kind.value in ("NeuralNetwork", "NeuralNetworkGPU"):
        is_version_2 = isinstance(_first_layer(data["layers"].value).get("weights"), list)
        net = _read_version_2(data) if is_version_2 else _read_version_1(data)
    else:
        raise kind.fault("but of brain.js's networks only NeuralNetwork and FeedForward are dense")
    return with_note(net, data)


def write(net: Net, path: Path) -> None:
    net = taking_numbers(net, "brain.js")
    # In a NeuralNetwork all layers share one of its activations, and do nothing else.
    shared = net.layers[0].activation
    is_known = name_of(shared) in _ACTIVATIONS and 0 < _slope(shared) < 1
    is_alike = is_known and not graph.difference_from_bare(net.layers, [shared] * len(net.layers))
    data = _as_neural_network(net) if is_alike else _as_feed_forward(net)
    write_atomically(path, mlpjson.to_bytes(data | note(net)) + b"\n")


def _first_layer(layers: object) -> dict[str, object]:
    first = layers[0] if isinstance(layers, list) and layers else None
    return first if isinstance(first, dict) else {}


# `NeuralNetwork` has one activation for every layer, and tables of keys.


def _read_version_2(data: Cursor) -> Net:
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


def _read_version_1(data: Cursor) -> Net:
    """In version 1, layers are objects of named nodes, and "leaky-relu" is `0.01 * relu`."""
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


def _as_neural_network(net: Net) -> dict[str, Any]:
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


# `FeedForward` is a graph of nodes in the order that they run, and its values are columns.


def _read_feed_forward(data: Cursor) -> Net:
    nodes = data["layers"].items()
    if not nodes or nodes[0]["type"].value != "Input" or nodes[0].get("width", 1).value != 1:
        raise InputError("layers[0] must be an Input of width 1, a column.")
    builder = Builder(nodes[0]["height"].read(whole))
    current = 0  # The node that holds the value so far.
    unused: set[int] = set()  # Random nodes, which hold weights, that nothing has read yet.
    product: Floats | None = None  # A matrix that a bias may still follow.

    def take(links: list[int], label: str) -> Cursor:
        """The Random node that is combined with the value so far."""
        other = next((link for link in links if link != current), current)
        if current not in links or other not in unused:
            raise InputError(f"{label} joins nodes {links}, but a net has no branches.")
        unused.remove(other)
        return nodes[other]

    for i, node in enumerate(nodes[1:], start=1):
        kind = node["type"].text()
        label = f"{node.place} ({printable(kind[:60])})"
        if kind not in _LINKS:
            raise InputError(f"{label} is not part of a dense net, which has {', '.join(_LINKS)}.")
        links = [node[key].read(count) for key in _LINKS[kind]]
        if any(link >= i for link in links):
            raise InputError(
                f"{label} reads a node that does not come before it: a cycle, or a gap."
            )
        if kind == "Random":
            unused.add(i)
            continue
        if product is not None:
            bias = take(links, label)["weights"].floats(len(product), 1) if kind == "Add" else None
            builder.add(Dense(len(product)), product.T, None if bias is None else bias[:, 0])
            product = None
        elif kind == "Add":
            raise InputError(f"{label} is not the bias of a Multiply, but a net has no branches.")
        if kind == "Multiply" and links[1] == current:
            matrix = take(links, label)
            product = matrix["weights"].floats(matrix["height"].read(whole), builder.width)
        elif kind != "Add" and links != [current]:
            raise InputError(f"{label} must read node {current}, as a net has no branches.")
        elif kind in _ACTIVATION_NODES:
            builder.activate(_ACTIVATION_NODES[kind], label)
        current = i
    if product is not None:
        builder.add(Dense(len(product)), product.T)
    if unused:
        raise InputError(f"layers[{min(unused)}] (Random) is not part of a dense layer.")
    return builder.net()


def _as_feed_forward(net: Net) -> dict[str, Any]:
    nodes: list[dict[str, Any]] = []

    def add(kind: str, height: int, *links: int, weights: Floats | None = None) -> int:
        width = 1 if weights is None else weights.shape[1]
        node = {"type": kind, "width": width, "height": height, "depth": 0, "weights": weights}
        linked = zip(_LINKS.get(kind, ()), links, strict=True)
        nodes.append(node | {"praxisOpts": None} | dict(linked))
        return len(nodes) - 1

    kinds: dict[Any, str] = {activation: kind for kind, activation in _ACTIVATION_NODES.items()}
    value = add("Input", net.sizes[0])
    width = net.sizes[0]
    for operation in graph.lower(net.layers):
        match operation:
            case graph.Affine():
                kernel, bias = net.weights[operation.layer]
                width = operation.units
                value = add("Multiply", width, add("Random", width, weights=kernel.T), value)
                if operation.use_bias:
                    value = add("Add", width, value, add("Random", width, weights=bias[:, None]))
            case graph.Activation() if operation.spec in kinds:
                value = add(kinds[operation.spec], width, value)
            case _:
                refusal = graph.refusal(operation, net.layers, "brain.js")
                raise InputError(
                    f"{refusal} Its nets are one chain of linear, sigmoid, tanh, relu and "
                    "leaky_relu, of slope 0.01 unless all layers share it."
                )
    ends = {"inputLayerIndex": 0, "outputLayerIndex": add("Target", net.sizes[-1], value)}
    return {"type": "FeedForward", "sizes": [*net.sizes, net.sizes[-1]], **ends, "layers": nodes}
