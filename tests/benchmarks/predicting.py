"""`Net.predict`, beside ONNX Runtime on the net's own export and NumPy by hand."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import mlpfit
from benchmarks.acting import repeated
from benchmarks.measuring import is_wanted, report
from mlpfit import Dense

NETS = ((16, 64, 64, 1), "tanh"), ((48, 256, 256, 12), "elu")
CALLS_BY_ROWS = {1: 5000, 64: 1000, 100_000: 2}
THREADS = {"ONNX Runtime": 0, "ONNX Runtime, 1 thread": 1}
"""0 leaves the number to the runtime."""
ACTIVATIONS = {"tanh": np.tanh, "elu": lambda x: np.maximum(x, np.expm1(np.minimum(x, 0)))}


def with_onnx_runtime(net, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "net.onnx")
        net.save(path)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    name, outputs = session.get_inputs()[0].name, [session.get_outputs()[0].name]
    return lambda x: session.run(outputs, {name: x})[0]


def by_hand(net, activate):
    (k0, b0), (k1, b1), (k2, b2) = net.weights
    return lambda x: activate(activate(x @ k0 + b0) @ k1 + b1) @ k2 + b2


def predict():
    rng = np.random.default_rng(0)
    for (inputs, *hidden, outputs), activation in NETS:
        net = mlpfit.init([inputs, *(Dense(n, activation) for n in hidden), outputs], seed=0)
        # A new net's biases are zeros, so the results would agree even if one left them out.
        net = mlpfit.Net(net.layers, [(k, rng.normal(0, 0.1, b.shape)) for k, b in net.weights])
        calls = {"mlpfit": net.predict}
        calls |= {name: with_onnx_runtime(net, n) for name, n in THREADS.items() if is_wanted(name)}
        calls["NumPy by hand"] = by_hand(net, ACTIVATIONS[activation])
        for rows, times in CALLS_BY_ROWS.items():
            x = rng.standard_normal((rows, inputs), np.float32)
            timings = repeated(times, **{name: partial(call, x) for name, call in calls.items()})
            ours = timings["mlpfit"].result
            for name, timing in timings.items():
                np.testing.assert_allclose(timing.result, ours, 0, 1e-4, err_msg=name, strict=True)
            title = f"predict: {net}, {activation}, {rows:,} {'row' if rows == 1 else 'rows'}"
            report(title, timings, per=times)


ROWS = {"predict": predict}
