"""Data, comparisons and a float64 NumPy trainer that shares no code with the library."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import suppress
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pytest

import mlpfit
from mlpfit import Dense
from mlpfit.net.activations import ACTIVATIONS

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "samples"


def vectors(name):
    return json.loads((DATA / "tfjs" / f"{name}.json").read_text())


def close(got, expected, tolerance=1e-5):
    got, expected = np.asarray(got, float), np.asarray(expected, float)
    assert got.shape == expected.shape
    assert (np.abs(got - expected) / (1 + np.abs(expected))).max(initial=0) <= tolerance


def numbers(net):
    """All the weights of a Net or of plain MlpJson, in one vector."""
    data = net if isinstance(net, dict) else net.to_json()
    return np.concatenate([e["w"] + e["b"] for e in data.get("layers") or data["dense"]])


def regression(rows=100, inputs=3, outputs=1, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, inputs)).astype(np.float32)
    return x, np.tanh(x @ rng.normal(size=(inputs, outputs))).astype(np.float32)


def classification(rows=100, inputs=3, classes=3, seed=0):
    x, scores = regression(rows, inputs, classes, seed)
    return x, scores.argmax(1)


def gradients(weights, x, y, row_weights=1.0, action=None):
    """Mean squared error of a plain net, and its gradient by hand."""
    values = [np.asarray(x, float)]
    for i, (kernel, bias) in enumerate(weights):
        z = values[-1] @ kernel + bias
        values.append(z if i == len(weights) - 1 else np.maximum(z, 0))
    out, row_weights = values.pop(), np.reshape(row_weights, (-1, 1))
    if action is None:
        error = (out - np.reshape(y, out.shape)) / np.sqrt(out.shape[1])
        delta = 2 * row_weights * error / np.sqrt(out.shape[1]) / len(out)
    else:
        error = (out - np.reshape(y, (-1, 1))) * np.eye(out.shape[1])[action]
        delta = 2 * row_weights * error / len(out)
    found = []
    for (kernel, _), value in zip(weights[::-1], values[::-1], strict=True):
        found.insert(0, (value.T @ delta, delta.sum(0)))
        delta = (delta @ kernel.T) * (value > 0)
    return (row_weights * error**2).sum() / len(out), found


def sgd_by_hand(net, batches, lr):
    """The numbers of `net` after a step on each `(x, y, [row_weights, [action]])`."""
    weights = [(k.astype(float), b.astype(float)) for k, b in net.weights]
    for batch in batches:
        found = gradients(weights, *batch)[1]
        weights = [
            (k - lr * dk, b - lr * db) for (k, b), (dk, db) in zip(weights, found, strict=True)
        ]
    return np.concatenate([np.append(k.T, b) for k, b in weights])


def in_batches(size, *arrays):
    return [tuple(a[i : i + size] for a in arrays) for i in range(0, len(arrays[0]), size)]


def run(*command, status=0, timeout=300, **options):
    done = subprocess.run(
        [str(part) for part in command], capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def net_or_none(file):
    """What a damaged file gives. Any error but `InputError` goes on up."""
    with suppress(mlpfit.InputError):
        return mlpfit.load(file)
    return None


def python(code, *arguments, **options):
    """What a new interpreter prints."""
    return run(sys.executable, "-c", textwrap.dedent(code), *arguments, **options).stdout


def node(*arguments, **options):
    if not shutil.which("node") and not os.environ.get("CI"):
        pytest.skip("node is not installed")
    return run("node", *arguments, **options).stdout


def javascript_packages():
    folder = ROOT / "tests" / "js" / "node_modules"
    if not folder.exists() and not os.environ.get("CI"):
        pytest.skip("the npm packages are not installed: `make test` installs them, given node")
    return folder


def javascript(script, jobs):
    """Give JSON to a script of `tests/js`, which has the real libraries, and read its JSON."""
    folder = ROOT / "tests" / "js" if script == "module.mjs" else javascript_packages().parent
    return json.loads(node(folder / script, input=json.dumps(jobs, default=str)).split("\n")[-2])


def random_net(sizes, seed=0, **names):
    """With biases, and weights large enough to reach both sides of every kink."""
    net, rng = mlpfit.init(sizes, **names), np.random.default_rng(seed)
    weights = [
        (rng.normal(size=k.shape), rng.normal(size=b.shape) if layer.use_bias else b)
        for layer, (k, b) in zip(net.layers, net.weights, strict=True)
    ]
    norms = [
        {
            role: (
                1 + rng.normal(size=gain.shape) / 2,
                rng.normal(size=gain.shape) * ("rms" not in str(getattr(layer, role))),
            )
            for role, (gain, _) in own.items()
        }
        for layer, own in zip(net.layers, net.norms, strict=True)
    ]
    return net.with_weights(mlpfit.Net(net.layers, weights, norms=norms))


def shop(rows=120, seed=0):
    """Dict rows with every kind of column."""
    rng = np.random.default_rng(seed)
    found = []
    for i in range(rows):
        area, town = round(float(rng.uniform(20, 2000)), 1), ["Köln", "Århus", "Nice"][i % 3]
        lift, day = bool(rng.integers(2)), date(2022, 1, 1) + timedelta(int(rng.integers(900)))
        price = round(3 * area + 900 * (i % 3) + 500 * lift + 0.25, 2)
        age = None if i % 7 == 3 else int(rng.integers(60))
        found.append(
            {"area": area, "town": town, "lift": lift, "sold": day, "age": age, "price": price}
        )
    return found


def every_kind_of_net():
    """Nets of three inputs that have each activation, norm, link and scaling, with their ids."""
    specs = [*ACTIVATIONS.functions, {"name": "leaky_relu", "alpha": -0.3}]
    sizes = {str(spec): [Dense(3, spec, residual=True), Dense(4, spec)] for spec in specs}
    rms = {"name": "rms", "epsilon": 0.01}
    sizes |= {
        "plain": [5, 4, 2],
        "no bias": [Dense(4, "tanh", use_bias=False), Dense(1, use_bias=False)],
        "norms": [Dense(5, "gelu", pre_norm="layer", norm=rms), Dense(4, norm="layer")],
        "pre norms": [Dense(5, "swish"), Dense(4, "mish", pre_norm=rms), Dense(3, pre_norm="rms")],
        "block": [4, Dense(7, "relu", pre_norm="layer"), Dense(4, residual=2), 2],
        "nested links": [3, Dense(3, "tanh", residual=1), Dense(3, "sin", residual=3)],
        "crossing links": [3, Dense(3, "elu", residual=2), Dense(3, "softmax", residual=2)],
        "links from one": [Dense(3, "tanh", residual=1), Dense(3, "tanh", residual=2), 1],
    }
    nets = {name: random_net([3, *layers]) for name, layers in sizes.items()}
    scaling = [1, -2, 0.5], [2, 0.5, 3]
    for name in "plain", "norms", "links from one":
        nets[f"{name}, scaled"] = nets[name].with_scaling(*scaling)
        nets[f"{name}, clipped"] = nets[name].with_scaling(*scaling, clip=1.25)
    return [pytest.param(net, id=name) for name, net in nets.items()]


def in_c(header, x, compiler="cc"):
    """What a header's `predict` gives, compiled as strictly as C99 can be."""
    name = header.stem
    program = f"""
        #include <stdio.h>
        #include "{header.name}"
        int main(void) {{
          float in[{name.upper()}_INPUTS], out[{name.upper()}_OUTPUTS];
          while (fread(in, sizeof in, 1, stdin)) {{
            {name}_predict(in, out);
            fwrite(out, sizeof out, 1, stdout);
          }}
          return 0;
        }}
    """
    return np.frombuffer(
        run_c(header.parent, program, compiler, np.float32(x).tobytes()), "f4"
    ).reshape(len(x), -1)


def c_compiler(name="cc"):
    if not shutil.which(name) and not os.environ.get("CI"):
        pytest.skip(f"{name} is not installed")


def run_c(folder, program, compiler="cc", given=b""):
    """The bytes that a program writes. A compiler with "++" in its name takes it as C++."""
    c_compiler(compiler)
    (folder / "main.c").write_text(f"{program}\n", "utf-8")
    language = ["-x", "c++", "-std=c++11"] if "++" in compiler else ["-std=c99", "-Wvla"]
    kinds = "all", "extra", "pedantic", "shadow", "conversion", "double-promotion", "error"
    warnings = [f"-W{kind}" for kind in kinds]
    run(compiler, *language, *warnings, "-O2", "main.c", "-o", "main", "-lm", cwd=folder)
    return subprocess.run([folder / "main"], input=given, capture_output=True, check=True).stdout
