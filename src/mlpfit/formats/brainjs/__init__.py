"""brain.js networks: `NeuralNetwork` in versions 1 and 2, and `FeedForward`."""

from pathlib import Path

from mlpfit.base.saving import write_atomically
from mlpfit.formats import names
from mlpfit.formats.brainjs import feed_forward, neural_network
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.document import Document
from mlpfit.net import mlpjson
from mlpfit.net.net import Net


def is_brainjs(data: Cursor) -> bool:
    if data.get("type") or data.get("trainOpts"):
        return True
    first = _first_layer(data.get("layers").value)
    return bool(first) and ("weights" in first or all(node == {} for node in first.values()))


def read(document: Document) -> Net:
    data = document.data
    kind = data.get("type", "NeuralNetwork")
    if kind.value == "FeedForward":
        net = feed_forward.read(data)
    elif kind.value in ("NeuralNetwork", "NeuralNetworkGPU"):
        is_version_2 = isinstance(_first_layer(data["layers"].value).get("weights"), list)
        net = (neural_network.read if is_version_2 else neural_network.read_version_1)(data)
    else:
        raise kind.fault("but of brain.js's networks only NeuralNetwork and FeedForward are dense")
    return names.with_note(net, data)


def write(net: Net, path: Path) -> None:
    net = names.taking_numbers(net, "brain.js")
    form = neural_network if neural_network.fits(net) else feed_forward
    write_atomically(path, mlpjson.to_bytes(form.encode(net) | names.note(net)) + b"\n")


def _first_layer(layers: object) -> dict[str, object]:
    first = layers[0] if isinstance(layers, list) and layers else None
    return first if isinstance(first, dict) else {}
