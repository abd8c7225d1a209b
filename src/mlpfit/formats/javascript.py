"""Writing an ES module that predicts: `predict.js`, with the net as data in front of it."""

import json
from importlib import resources
from pathlib import Path

from mlpfit.base.files import write_atomically
from mlpfit.base.vocabulary import name_of
from mlpfit.net import head as classes
from mlpfit.net import mlpjson
from mlpfit.net.activations import ACTIVATIONS
from mlpfit.net.net import Net
from mlpfit.tables.cells import GAPS

_HEADING = """\
// A net written by mlpfit. It needs nothing else.
//   import { predict, predictProba, predictLabels, inputs, outputs, classes } from "./this-file";
"""


def write(net: Net, path: Path) -> None:
    stored, encoding = net._document(), net._encoding
    layers = [
        {"activation": name_of(layer.activation), **ACTIVATIONS.arguments(layer.activation)}
        | {"residual": layer.residual, "w": entry["w"], "b": entry["b"]}
        for layer, entry in zip(net.layers, mlpjson.entries_of(stored), strict=True)
    ]
    ours = {key: part for key, part in stored.get("mlpfit", {}).items() if key != "layers"}
    data = ours | {
        "sizes": net.sizes,
        "layers": layers,
        "classes": [list(each) for each in classes.classes_of(encoding, net.layers[-1])],
        "gaps": sorted(GAPS),
    }
    # As one ASCII string with no "<", names stay data, even inside an HTML script element.
    literal = json.dumps(mlpjson.to_bytes(data).decode()).replace("<", "\\u003c")
    runtime = resources.files(__package__).joinpath("predict.js").read_text("ascii")
    write_atomically(path, f"{_HEADING}const NET = JSON.parse({literal});\n\n{runtime}".encode())
