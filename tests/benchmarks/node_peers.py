"""TensorFlow.js and brain.js, each in a node process that already holds the data."""

import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import mlpfit
from benchmarks.measuring import is_wanted
from benchmarks.peers import LR

FOLDER = Path(__file__).parent.parent / "js"


def start(stack, net, x, y, epochs, batch_size):
    """A call for each library, which gives the fitted net. The processes end with `stack`."""
    if not (shutil.which("node") and (FOLDER / "node_modules").exists()):
        return {}
    job = {"weights": net.weights, "x": x, "y": y, "epochs": epochs, "batchSize": batch_size}
    line = json.dumps(job | {"lr": LR}, default=lambda array: array.tolist())

    def peer(library, layers):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        node = stack.enter_context(subprocess.Popen(["node", FOLDER / "fit.cjs", library], **pipes))
        print(line, file=node.stdin, flush=True)

        def fit(_):
            print("fit", file=node.stdin, flush=True)
            return mlpfit.Net(layers, json.loads(node.stdout.readline()))

        return fit

    libraries = {
        "TensorFlow.js, wasm": ("tensorflow", net.layers),
        "brain.js, row by row": ("brainjs", [replace(k, activation="tanh") for k in net.layers]),
    }
    return {name: peer(*library) for name, library in libraries.items() if is_wanted(name)}
