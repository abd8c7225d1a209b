"""`FeedForward`: a graph of nodes in the order that they run, on columns."""

from typing import Any

from mlpfit.base.checks import count, whole
from mlpfit.base.errors import InputError, printable
from mlpfit.base.types import Floats
from mlpfit.formats.builder import Builder
from mlpfit.formats.cursor import Cursor
from mlpfit.net import graph
from mlpfit.net.dense import Dense
from mlpfit.net.net import Net

_ACTIVATIONS = {"Sigmoid": "sigmoid", "Tanh": "tanh", "Relu": "relu", "LeakyRelu": "leaky_relu"}
_LINKS: dict[str, tuple[str, ...]] = {
    "Random": (),
    **dict.fromkeys(["Multiply", "Add"], ("inputLayer1Index", "inputLayer2Index")),
    **dict.fromkeys([*_ACTIVATIONS, "Target"], ("inputLayerIndex",)),
}
"""Each type of node after the Input, with its keys for the nodes that it reads."""


def read(data: Cursor) -> Net:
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
        kind, label, links = _describe(node, i)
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
        elif kind in _ACTIVATIONS:
            builder.activate(_ACTIVATIONS[kind], label)
        current = i
    if product is not None:
        builder.add(Dense(len(product)), product.T)
    if unused:
        raise InputError(f"layers[{min(unused)}] (Random) is not part of a dense layer.")
    return builder.net()


def encode(net: Net) -> dict[str, Any]:
    nodes: list[dict[str, Any]] = []

    def add(kind: str, height: int, *links: int, weights: Floats | None = None) -> int:
        width = 1 if weights is None else weights.shape[1]
        node = {"type": kind, "width": width, "height": height, "depth": 0, "weights": weights}
        linked = zip(_LINKS.get(kind, ()), links, strict=True)
        nodes.append(node | {"praxisOpts": None} | dict(linked))
        return len(nodes) - 1

    kinds: dict[Any, str] = {activation: kind for kind, activation in _ACTIVATIONS.items()}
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


def _describe(node: Cursor, index: int) -> tuple[str, str, list[int]]:
    """A node's type, what a message calls it, and the nodes that it reads."""
    kind = node["type"].text()
    label = f"{node.place} ({printable(kind[:60])})"
    if kind not in _LINKS:
        raise InputError(f"{label} is not part of a dense net, which has {', '.join(_LINKS)}.")
    links = [node[key].read(count) for key in _LINKS[kind]]
    if any(link >= index for link in links):
        raise InputError(f"{label} reads a node that does not come before it: a cycle, or a gap.")
    return kind, label, links
