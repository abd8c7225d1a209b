"""Writing an ES module that predicts: `predict.js`, with the net as data in front of it.

A net that takes tables also gets `cells.js`.
"""

import json
from importlib import resources
from pathlib import Path

import numpy as np

from mlpfit.base.saving import write_atomically
from mlpfit.base.types import Floats, Json
from mlpfit.net import graph, mlpjson
from mlpfit.net.names import Encoding, firm, plain_inputs
from mlpfit.net.net import Net
from mlpfit.tabular.reading import dates, numerals
from mlpfit.tabular.reading.cells import MISSING_SPELLINGS
from mlpfit.tabular.reading.labels import storable

_ACTIVATIONS = (
    *("relu", "relu6", "leaky_relu", "elu", "selu", "sigmoid", "hard_sigmoid", "tanh", "softplus"),
    *("softsign", "swish", "mish", "gelu", "gelu_new", "sin", "softmax", "log_softmax"),
)
"""The activations that `predict.js` has."""
_SYNTAX = {
    "gaps": sorted(MISSING_SPELLINGS),
    "numbers": {mark: pattern.pattern for mark, pattern in numerals.FORMATTED.items()},
    "signs": numerals.SIGNS,
    "durations": numerals.DURATIONS,
    "dates": dates.FORMS,
    "clock": dates.CLOCK,
    "months": dates.MONTH_NAMES,
}
"""How cells may be written. `cells.js` reads them by the same patterns as Python does."""
_DIGITS = "".join(chr(code) for code in range(35, 122) if chr(code) not in "<\\")
"""85 characters that need no escape. Base64 is longer, and a bot's engine may lack `atob`."""
_HEADING = """\
// A net written by mlpfit. It needs nothing else.
//   import { predict, predictProba, predictLabels, predictInterval } from "./this-file";
//   import { inputs, outputs, classes } from "./this-file";
"""


def write(net: Net, path: Path) -> None:
    head, encoding, errors = net._head, net._encoding, net._errors
    inputs = encoding.inputs
    if inputs and inputs.origin == "frame":  # As in Python, its names are numeric columns.
        inputs = plain_inputs(inputs.names, "table")
    data: dict[str, Json] = {
        **mlpjson.encode_encoding(Encoding(inputs, firm(encoding.outputs), encoding.scaling)),
        "sizes": net.sizes,
        "digits": _DIGITS,
        "operations": [_encode(operation, net) for operation in graph.lower(net.layers)],
        "classes": [list(map(storable, labels)) for labels in head.classes],
        "positives": head.positives,
        "conversion": head.conversion,
        "isMultilabel": head.is_multilabel,
        "errors": errors and mlpjson.plain_json(errors).get("outputs"),
    }
    files = ["predict.js"]
    if columns := data.get("inputs", {}).get("columns"):
        files.append("cells.js")
        data["syntax"] = _SYNTAX
        for labels in (column.get(key, []) for column in columns for key in ("levels", "rare")):
            labels[:] = map(storable, labels)
    # As one ASCII string with no "<", names stay data, even inside an HTML script element.
    literal = json.dumps(mlpjson.to_bytes(data).decode()).replace("<", "\\u003c")
    runtime = "\n".join((resources.files(__package__) / name).read_text("ascii") for name in files)
    write_atomically(path, f"{_HEADING}const NET = JSON.parse({literal});\n\n{runtime}".encode())


def _encode(operation: graph.Operation, net: Net) -> dict[str, Json]:
    """What `OPERATIONS` in `predict.js` takes."""
    match operation:
        case graph.Affine():
            return {"kind": "affine", **_packed(*net.weights[operation.layer])}
        case graph.Activation() if operation.name in _ACTIVATIONS:
            return {"kind": "activation", "name": operation.name, **operation.arguments}
        case graph.Norm():
            gain, offset = net.weights[operation.layer].norms[operation.role]
            settings = {"centres": operation.centres, "epsilon": operation.epsilon}
            return {"kind": "norm", **settings, "w": gain, "b": offset}
        case graph.Fork():
            return {"kind": "fork", "layer": operation.layer}
        case graph.Join():
            return {"kind": "join", "layer": operation.layer}
    raise graph.refusal(operation, net.layers, "the JavaScript module")


def _packed(kernel: Floats, bias: Floats) -> dict[str, Json]:
    """A layer without the zeros around each output's weights, which are most of a merged net's.

    An output reads the inputs from its `start` up to its `end`. `w` has those weights, one output's
    after another's, each as the five `_DIGITS` of its float32 bits, the highest first.
    """
    is_used = kernel.T != 0
    starts = is_used.argmax(1)
    ends = np.where(is_used.any(1), len(kernel) - is_used[:, ::-1].argmax(1), 0)
    inputs = np.arange(len(kernel))
    kept = kernel.T[(starts[:, None] <= inputs) & (inputs < ends[:, None])]
    places = len(_DIGITS) ** np.arange(4, -1, -1, dtype=np.uint32)
    digits = kept.view(np.uint32)[:, None] // places % len(_DIGITS)
    text = np.frombuffer(_DIGITS.encode(), np.uint8)[digits].tobytes().decode()
    return {"starts": starts.tolist(), "ends": ends.tolist(), "w": text, "b": bias}
