import json

import pytest

import mlpfit
from helpers import DATA, close, javascript, random_net, regression
from mlpfit import Dense, InputError

CASES = sorted((DATA / "brainjs").iterdir())


def assert_same(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-5, rel=1e-6)


def edited(tmp_path, case, edit):
    data = json.loads((DATA / "brainjs" / case / "model.json").read_text())
    edit(data)
    (tmp_path / "edited.json").write_text(json.dumps(data))
    return tmp_path / "edited.json"


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_recorded_models(folder):
    expected = json.loads((folder / "expected.json").read_text())
    net = mlpfit.load(folder / "model.json")
    assert_same(net.predict_records(expected["inputs"]), expected["outputs"])


def test_recorded_models_go_back_to_brain_js(tmp_path):
    jobs, wanted = [], []
    for folder in CASES:
        expected, file = json.loads((folder / "expected.json").read_text()), tmp_path / folder.name
        net = mlpfit.load(folder / "model.json")
        net.save(file, format="brainjs")
        assert mlpfit.load(file) == net
        jobs.append({"file": file, "x": expected["inputs"]})
        wanted.append(expected["outputs"])
    for got, expected in zip(javascript("brain.cjs", jobs), wanted, strict=True):
        assert_same(got, expected)


def test_the_form_that_is_written(tmp_path):
    leaky, x = {"name": "leaky_relu", "alpha": 0.3}, regression(5)[0]
    nets = [
        ("NeuralNetwork", random_net([3, Dense(4, leaky), Dense(2, leaky)])),
        ("FeedForward", random_net([3, 5, 1])),
        ("FeedForward", random_net([3, 2], inputs=["a", "b", "c"])),
        ("FeedForward", random_net([3, Dense(1, "leaky_relu", use_bias=False), Dense(2, "tanh")])),
    ]
    for i, (_, net) in enumerate(nets):
        net.save(tmp_path / str(i), format="brainjs")
    jobs = [{"file": tmp_path / str(i), "x": x.tolist()} for i in range(len(nets))]
    for (kind, net), job, got in zip(nets, jobs, javascript("brain.cjs", jobs), strict=True):
        assert json.loads(job["file"].read_text())["type"] == kind
        assert mlpfit.load(job["file"]) == net
        close(got, net.predict(x))


@pytest.mark.parametrize(
    "last",
    [Dense(3, "softmax"), Dense(3, residual=True), Dense(3, {"name": "leaky_relu", "alpha": 0.2})],
)
def test_what_brain_js_lacks(tmp_path, last):
    with pytest.raises(InputError, match=r"layers\[1\]"):
        mlpfit.init([2, 3, last]).save(tmp_path / "out", format="brainjs")


def test_version_1_is_matched_by_name_not_by_order(tmp_path):
    def reverse(data):
        data["layers"][1] = dict(reversed(data["layers"][1].items()))
        for node in data["layers"][1].values():
            node["weights"] = dict(reversed(node["weights"].items()))

    case = "nn1-array-in-dict-out"
    expected = mlpfit.load(DATA / "brainjs" / case / "model.json")
    assert mlpfit.load(edited(tmp_path, case, reverse)) == expected


def test_keys_that_look_like_another_format(tmp_path):
    text = (DATA / "brainjs" / "nn1-dict-relu" / "model.json").read_text()
    (tmp_path / "net").write_text(text.replace('"r"', '"w"').replace('"g"', '"weights"'))
    assert mlpfit.load(tmp_path / "net").inputs == ["w", "weights", "b"]
    plain = mlpfit.init([2, 1]).to_json() | {"type": "NeuralNetwork", "trainOpts": {}}
    (tmp_path / "net").write_text(json.dumps(plain))
    assert mlpfit.load(tmp_path / "net").to_json() == plain


@pytest.mark.parametrize(
    ("case", "edit", "message"),
    [
        ("ff-xor", lambda d: d["layers"][5].update(type="Convolution"), r"\[5\] \(Convolution\)"),
        ("ff-xor", lambda d: d["layers"][2].update(inputLayer2Index=2), "cycle"),
        ("ff-xor", lambda d: d["layers"][4].update(inputLayer2Index=0), "no branches"),
        ("ff-xor", lambda d: d["layers"][5].update(inputLayerIndex=2), "no branches"),
        ("ff-xor", lambda d: d["layers"][1].update(height=10**9), r"layers\[1\].weights has shape"),
        ("nn2-xor", lambda d: d.update(type="LSTM"), "'LSTM'"),
        ("nn2-xor", lambda d: d["trainOpts"].update(activation="swish"), "'swish'"),
        ("nn2-dict-relu", lambda d: d["inputLookup"].update(r=1), "its own column"),
        ("nn1-xor", lambda d: d.update(sizes=[2, 10**9, 1]), r"layers\[1\] has 3 nodes"),
    ],
)
def test_faulty_files(tmp_path, case, edit, message):
    with pytest.raises(InputError, match=message):
        mlpfit.load(edited(tmp_path, case, edit))
