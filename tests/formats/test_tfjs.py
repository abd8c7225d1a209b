import json
import os
import shutil

import numpy as np
import pytest

import mlpfit
from helpers import DATA, close, javascript, numbers, random_net, regression
from mlpfit import Dense, InputError
from mlpfit.net.activations import ACTIVATIONS

MODELS = DATA / "tfjs" / "models"
X = regression(9, 3)[0] * 2
KERNEL, BIAS = np.arange(6.0).reshape(3, 2) / 4 - 0.5, np.array([0.5, -1])
Z = X @ KERNEL + BIAS


def layer(kind, name, **config):
    return {"class_name": kind, "config": {"name": name, **config}}


def dense(name="d", **config):
    return layer("Dense", name, **{"units": 2} | config)


INPUT = layer("InputLayer", "in", batch_input_shape=[None, 3])


def model(folder, *layers, tensors=None, kind="Sequential", version="2.15.0", **config):
    tensors = tensors or {"d/kernel": KERNEL, "d/bias": BIAS}
    (folder / "w.bin").write_bytes(b"".join(np.float32(t).tobytes() for t in tensors.values()))
    listed = [{"name": n, "shape": t.shape, "dtype": "float32"} for n, t in tensors.items()]
    topology = {"class_name": kind, "config": {"layers": layers, **config}}
    data = {
        "modelTopology": {"keras_version": version, "model_config": topology},
        "weightsManifest": [{"paths": ["w.bin"], "weights": listed}],
    }
    (folder / "model.json").write_text(json.dumps(data))
    return folder


@pytest.mark.parametrize("folder", sorted(MODELS.iterdir()), ids=lambda folder: folder.name)
def test_recorded_models(folder):
    expected, net = json.loads((folder / "expected.json").read_text()), mlpfit.load(folder)
    assert net == mlpfit.load(folder / "model.json")
    close(numbers(net), numbers(expected["expected_net"]), 1e-7)
    close(net.predict(expected["xs"]), expected["expected_predictions"])
    assert [(x.use_bias, x.trainable) for x in net.layers] == [
        (x["useBias"], x["trainable"]) for x in expected["layers"]
    ]


def test_exports_run_in_tensorflow_js_and_come_back_whole(tmp_path):
    activations = [name for name in ACTIVATIONS.functions if name not in ("gelu_new", "sin")]
    nets = [random_net([3, Dense(4, name), 2]) for name in activations]
    full = Dense(
        4,
        {"name": "leaky_relu", "alpha": 0.25},
        dropout=0.5,
        kernel_initializer={"name": "random_uniform", "minval": -2, "maxval": 2, "seed": 3},
        bias_initializer={"name": "constant", "value": 2},
        kernel_regularizer={"name": "l2", "l2": 0.5},
        bias_regularizer="l1l2",
        kernel_constraint={"name": "max_norm", "max_value": 99},
        name="my_layer",
    )
    frozen = Dense(2, use_bias=False, trainable=False, kernel_initializer="he_uniform", name="é /")
    nets.append(random_net([3, full, Dense(2, name="dense_3"), frozen], inputs=["a", "b", "c"]))
    for i, net in enumerate(nets):
        net.save(tmp_path / str(i), format="tfjs")
    jobs = [
        {"folder": tmp_path / str(i), "x": X.tolist(), "again": tmp_path / f"{i}-again"}
        for i in range(len(nets))
    ]
    results = javascript("tfjs.cjs", jobs)
    for net, job, result in zip(nets, jobs, results, strict=True):
        close(result["y"], net.predict(X))
        assert mlpfit.load(job["folder"]) == net
        again = mlpfit.load(job["again"])  # Loading applied max_norm, which moves the last bits.
        assert again.with_weights(net) == net
        close(numbers(again), numbers(net), 1e-6)
    first, leaky, dropout, _, last = results[-1]["layers"]
    assert first["kernelRegularizer"] == {"className": "L1L2", "config": {"l1": 0, "l2": 0.5}}
    assert first["kernelConstraint"]["config"]["maxValue"] == 99
    assert last["kernelInitializer"]["config"]["mode"] == "fanIn"
    assert (leaky["alpha"], dropout["rate"], last["trainable"]) == (0.25, 0.5, False)


def test_constraints_that_loading_would_apply(tmp_path):
    unit = {"class_name": "UnitNorm", "config": {"axis": 0}}
    model(tmp_path, INPUT, dense(kernel_constraint=unit))
    with pytest.warns(UserWarning, match="'d' breaks its kernel_constraint"):
        loaded = mlpfit.load(tmp_path)
    net = random_net([3, Dense(2, kernel_constraint="unit_norm", lr_scale=0.5)])
    with pytest.warns(UserWarning, match="without its lr_scale and kernel_constraint"):
        net.save(tmp_path / "out", format="tfjs")
    assert mlpfit.load(tmp_path / "out") == net
    jobs = [{"folder": folder, "x": X.tolist()} for folder in (tmp_path, tmp_path / "out")]
    for ours, theirs in zip((loaded, net), javascript("tfjs.cjs", jobs), strict=True):
        close(theirs["y"], ours.predict(X))


@pytest.mark.parametrize(
    ("after", "expected", "layers"),
    [
        ([layer("Activation", "a", activation="tanh")], np.tanh(Z), 1),
        ([layer("Dropout", "o", rate=0.5), layer("ReLU", "a")], Z.clip(0), 1),
        (
            [layer("Dropout", "o", rate=0.5), layer("Activation", "a", activation="tanh")],
            np.tanh(Z),
            2,
        ),
        ([layer("ReLU", "a"), layer("Activation", "b", activation="tanh")], np.tanh(Z.clip(0)), 2),
        ([layer("LeakyReLU", "a")], np.maximum(Z, 0.3 * Z), 1),
        ([layer("LeakyReLU", "a", negative_slope=0)], Z.clip(0), 1),
        ([layer("ReLU", "a", max_value=6.0)], Z.clip(0, 6), 1),
        ([layer("Softmax", "a", axis=-1)], np.exp(Z) / np.exp(Z).sum(1)[:, None], 1),
    ],
)
def test_layers_between_dense_ones(tmp_path, after, expected, layers):
    net = mlpfit.load(model(tmp_path, INPUT, dense(), *after))
    close(net.predict(X), expected)
    assert [x.trainable for x in net.layers] == [True, False][:layers]


def test_dropout_on_the_input_and_twice(tmp_path):
    drops = [layer("Dropout", name, rate=0.5) for name in "abc"]
    net = mlpfit.load(model(tmp_path, INPUT, drops[0], dense(), *drops[1:]))
    assert [x.dropout for x in net.layers] == [0.5, 0.75]
    close(net.predict(X), Z)


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        ("hard_sigmoid", (Z / 6 + 0.5).clip(0, 1)),
        ("silu", Z / (1 + np.exp(-Z))),
        ("leaky_relu", np.maximum(Z, 0.2 * Z)),
        (layer("LeakyReLU", "a", negative_slope=0.1), np.maximum(Z, 0.1 * Z)),
    ],
)
def test_keras_3(tmp_path, activation, expected):
    def keras(kind, **config):
        return {"module": "keras", "class_name": kind, "config": config, "registered_name": None}

    options = {
        "dtype": keras("DTypePolicy", name="float32"),
        "kernel_initializer": keras("HeNormal", seed=None),
        "kernel_regularizer": keras("L2", l2=0.25),
    }
    layers = (
        layer("InputLayer", "in", batch_shape=[None, 3]),
        dense(activation=activation, **options),
    )
    tensors = {"sequential/d/kernel": KERNEL, "sequential/d/bias": BIAS}
    net = mlpfit.load(model(tmp_path, *layers, tensors=tensors, version="3.5.0"))
    close(net.predict(X), expected)
    assert net.layers[0].kernel_regularizer == {"name": "l2", "l2": 0.25}
    assert net.layers[0].kernel_initializer == "he_normal"


def test_functional_models_are_read_if_they_are_one_chain(tmp_path):
    def load(source, end):
        first = dense() | {"inbound_nodes": [[["in", 0, 0, {}]]]}
        history = {"class_name": "__keras_tensor__", "config": {"keras_history": [source, 0, 0]}}
        last = layer("ReLU", "r") | {"inbound_nodes": [{"args": [history], "kwargs": {}}]}
        ends = [[end, 0, 0]]
        return mlpfit.load(model(tmp_path, INPUT, first, last, kind="Model", output_layers=ends))

    close(load("d", "r").predict(X), Z.clip(0))
    with pytest.raises(InputError, match=r"'r' reads \['in'\].*no branches"):
        load("in", "r")
    with pytest.raises(InputError, match="output_layers"):
        load("d", "d")


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        ("Softmax", {"mask": None, "training": False}, None),
        ("Softmax", {"mask": [[True, False]]}, "argument 'mask'"),
        ("Softmax", {"temperature": 2}, "argument 'temperature'"),
        ("Dropout", {"training": 1}, "drops values when it predicts"),
        ("Dropout", {"training": ["in", 0, 0]}, "argument 'training'"),
    ],
)
def test_a_calls_arguments_are_understood_or_refused(tmp_path, kind, given, message):
    history = {"class_name": "__keras_tensor__", "config": {"keras_history": ["d", 0, 0]}}
    first = dense() | {"inbound_nodes": [[["in", 0, 0, {}]]]}
    for call in [["d", 0, 0, given]], {"args": [history], "kwargs": given}:  # Keras 2, and 3
        last = layer(kind, "z", rate=0.5 if kind == "Dropout" else None) | {"inbound_nodes": [call]}
        model(tmp_path, INPUT, first, last, kind="Model", output_layers=[["z", 0, 0]])
        if message is None:
            close(mlpfit.load(tmp_path).predict(X), np.exp(Z) / np.exp(Z).sum(1, keepdims=True))
        else:
            with pytest.raises(InputError, match=f"'z'.*{message}"):
                mlpfit.load(tmp_path)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([INPUT, layer("Conv2D", "eye"), dense()], "'eye' is of class Conv2D"),
        ([INPUT, dense(activation="exponential")], "'d'.activation is 'exponential'"),
        ([INPUT, dense(activity_regularizer="l1l2")], "'d'.activity_regularizer"),
        ([INPUT, dense(useBias=False)], "'d'.useBias is False"),
        ([INPUT, dense(), layer("ReLU", "r", gain=2)], "'r'.gain is 2"),
        ([INPUT, dense(activation=layer("ELU", "e", beta=2))], "'d'.activation.config.beta"),
        ([INPUT, dense(dtype="int32")], "'d'.dtype"),
        ([INPUT, dense(), layer("ELU", "e", alpha=0.5)], "'e' is .* ELU"),
        ([INPUT, dense(units=10**12)], "'d/kernel' has shape"),
        ([INPUT, dense(use_bias=False)], "'d/bias'.* belong to no"),
        ([INPUT, dense(), dense()], "'d/kernel' once"),
        ([dense(batch_input_shape=[None, 5, 3])], "flat rows"),
        ([dense()], "batch_input_shape"),
        ([layer("ReLU", "r", batch_input_shape=[None, 10**6]), dense()], "too wide"),
    ],
)
def test_what_a_net_cannot_be(tmp_path, layers, message):
    with pytest.raises(InputError, match=message):
        mlpfit.load(model(tmp_path, *layers))


@pytest.mark.parametrize(
    "last",
    [Dense(3, "gelu_new", name="x"), Dense(3, "sin", name="x"), Dense(3, norm="rms", name="x")],
)
def test_what_tensorflow_js_cannot_load(tmp_path, last):
    with pytest.raises(InputError, match=r"layers\[1\] \('x'\)"):
        mlpfit.init([2, 3, last]).save(tmp_path / "out", format="tfjs")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("../weights.bin", "outside"),
        (str(MODELS / "regression" / "weights.bin"), "outside"),
        ("link.bin", "outside"),
        ("gone.bin", "missing"),
        (".", "missing"),
        ("a\0", "not the name"),
        ("short.bin", "hold 8 bytes"),
    ],
)
def test_weight_files(tmp_path, path, message):
    folder = shutil.copytree(MODELS / "regression", tmp_path / "model")
    shutil.copy(folder / "weights.bin", tmp_path)
    (folder / "link.bin").symlink_to(tmp_path / "weights.bin")
    (folder / "short.bin").write_bytes(bytes(8))
    data = json.loads((folder / "model.json").read_text())
    data["weightsManifest"][0]["paths"] = [path]
    (folder / "model.json").write_text(json.dumps(data))
    with pytest.raises(InputError, match=message):
        mlpfit.load(folder)


@pytest.mark.parametrize("steps", range(5))
def test_a_save_that_fails_at_any_step_leaves_one_whole_model(tmp_path, monkeypatch, steps):
    old, new = random_net([3, 2], seed=0), random_net([3, Dense(2, "tanh")], seed=1)
    old.save(tmp_path, format="tfjs")
    replace, allowed = os.replace, iter(range(steps))

    def failing(*paths):
        if next(allowed, None) is None:
            raise OSError("The disk is full.")
        replace(*paths)

    monkeypatch.setattr(os, "replace", failing)
    try:
        new.save(tmp_path, format="tfjs")
    except OSError:
        assert mlpfit.load(tmp_path) in (old, new)
    else:
        assert mlpfit.load(tmp_path) == new
        assert sorted(os.listdir(tmp_path)) == ["model.json", "weights.bin"]
