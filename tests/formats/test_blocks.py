"""Nets with norms, longer links and clipped inputs, in each runtime that can compute them."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

import mlpfit
from helpers import close, javascript, random_net, regression
from mlpfit import Dense, InputError

X = np.float32(3 * regression(20)[0] + 5)
SIMBA = [Dense(8, "relu", pre_norm="layer"), Dense(4, residual=2)]
BRO = [Dense(4, "relu", norm="layer", dropout=0.1), Dense(4, norm="layer", residual=2)]
WITH_LAYER_NORMS = [
    random_net([3, Dense(4), *SIMBA, *SIMBA, Dense(2, pre_norm={"name": "layer", "epsilon": 0.5})]),
    random_net([3, BRO[0], *BRO, 1], inputs=["a", "b", "c"]),
    random_net([3, Dense(4), Dense(2, "leaky_relu", pre_norm="layer", norm="layer")]),
    random_net([3, Dense(3, pre_norm="layer", residual=1), 3, Dense(3, "tanh", residual=3)]),
    random_net([3, Dense(3, "relu"), Dense(3, residual=2), Dense(3, "relu", residual=2)]),
]
NETS = [
    *WITH_LAYER_NORMS,
    random_net(
        [3, Dense(5, "sin", norm="rms"), Dense(2, pre_norm={"name": "rms", "epsilon": 0.5})]
    ),
    WITH_LAYER_NORMS[1].with_scaling([5, 4, 6], [1, 2, 3], clip=1.5),
    WITH_LAYER_NORMS[3].with_scaling([5, 4, 6], [1, 2, 3]),
]


@pytest.mark.parametrize("net", NETS, ids=range(len(NETS)))
def test_onnxruntime(net, tmp_path):
    net.save(tmp_path / "net.onnx")
    onnx.checker.check_model(tmp_path / "net.onnx", full_check=True)
    runtime = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    close(runtime.run(["output"], {"input": X})[0], net.predict(X), 1e-4)


def test_node(tmp_path):
    for i, net in enumerate(NETS):
        net.save(tmp_path / f"{i}.mjs")
    jobs = [{"file": tmp_path / f"{i}.mjs", "x": X.tolist()} for i in range(len(NETS))]
    for net, got in zip(NETS, javascript("module.mjs", jobs), strict=True):
        close(got, net.predict(X), 1e-4)


def test_tensorflow_js_runs_them_and_they_come_back_whole(tmp_path):
    nets = [*WITH_LAYER_NORMS, NETS[-2].folded()]
    jobs = [
        {"folder": tmp_path / str(i), "x": X.tolist(), "again": tmp_path / f"{i}-again"}
        for i in range(len(nets))
    ]
    for net, job in zip(nets, jobs, strict=True):
        net.save(job["folder"], format="tfjs")
    for net, job, result in zip(nets, jobs, javascript("tfjs.cjs", jobs), strict=True):
        close(result["y"], net.predict(X), 1e-4)
        assert mlpfit.load(job["folder"]) == net
        close(mlpfit.load(job["again"]).predict(X), net.predict(X))


def test_a_pre_norm_with_no_layer_after_it_gets_one(tmp_path):
    net = random_net([3, Dense(4, "tanh"), Dense(4, pre_norm="layer", use_bias=False)])
    net.save(tmp_path, format="tfjs")
    model = json.loads((tmp_path / "model.json").read_text())
    layers = model["modelTopology"]["config"]["layers"]
    layers[1:] = layers[2], layers[1]  # Dense, Dense and then the norm.
    (tmp_path / "model.json").write_text(json.dumps(model))
    z = np.tanh(X @ net.weights[0].kernel + net.weights[0].bias) @ net.weights[1].kernel
    gain, offset = net.norms[1]["pre_norm"]
    normalized = (z - z.mean(1, keepdims=True)) / np.sqrt(z.var(1, keepdims=True) + 1e-5)
    close(mlpfit.load(tmp_path).predict(X), normalized * gain + offset, 1e-4)


@pytest.mark.parametrize(
    ("net", "forms", "message"),
    [
        (NETS[1], ["brainjs"], r"layers\[0\] has norm 'layer'"),
        (NETS[4], ["brainjs"], r"layers\[1\] is residual"),
        (NETS[5], ["brainjs", "tfjs"], r"layers\[0\] has norm 'rms'"),
        (mlpfit.init([3, Dense(1, "sin")]), ["brainjs", "tfjs"], "has activation 'sin'"),
        (mlpfit.init([3, 1]).with_scaling(0, 1, clip=5), ["brainjs", "tfjs"], r"clip.*folded\(\)"),
    ],
)
def test_other_writers_refuse_by_name(net, forms, message, tmp_path):
    for options in [*({"format": form} for form in forms), {"plain": True}]:
        with pytest.raises(InputError, match=message):
            net.save(tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
