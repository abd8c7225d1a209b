import copy
import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import mlpfit
from helpers import close, node, regression
from mlpfit import Dense, InputError, Net

PLAIN = {
    "sizes": [2, 3, 1],
    "layers": [{"w": [1, 2, 3, 4, -5, -6], "b": [0, 1, 2]}, {"w": [1, 10, 100], "b": [0.5]}],
}
FORWARD = """
const [net, rows] = process.argv.slice(1).map((p) => JSON.parse(require("fs").readFileSync(p)));
const run = (row) => net.layers.reduce((x, { w, b }, l) => b.map((sum, o) => {
  x.forEach((value, i) => (sum += w[o * x.length + i] * value));
  return l < net.layers.length - 1 ? Math.max(0, sum) : sum;
}), row);
console.log(JSON.stringify(rows.map(run)));
"""


@st.composite
def nets(draw):
    floats = st.floats(width=32, allow_nan=False, allow_infinity=False)
    sizes = draw(st.lists(st.integers(1, 4), min_size=2, max_size=4))
    layers, weights = [], []
    for n_in, n_out in zip(sizes, sizes[1:], strict=False):  # noqa: RUF007
        activations = ["relu", "linear", "tanh", {"name": "leakyRelu", "alpha": 0.3}]
        layer = Dense(
            n_out,
            draw(st.sampled_from(activations)),
            residual=n_in == n_out and draw(st.booleans()),
            dropout=draw(st.sampled_from([0, 0.25])),
            kernel_constraint=draw(st.sampled_from([None, {"name": "maxNorm", "maxValue": 3}])),
            name=draw(st.none() | st.text(max_size=5)),
        )
        layers.append(layer)
        weights.append([draw(arrays("f4", s, elements=floats)) for s in [(n_in, n_out), n_out]])
    return Net(layers, weights)


@given(nets())
def test_round_trips_are_exact(tmp_path_factory, net):
    path = tmp_path_factory.mktemp("nets") / "net.json"
    net.save(path)
    assert json.loads(path.read_text()) == net.to_json()
    for back in mlpfit.load(path), Net.from_json(net.to_json()), pickle.loads(pickle.dumps(net)):
        assert back.layers == net.layers
        for got, wanted in zip(back.weights, net.weights, strict=True):
            assert [a.tobytes() for a in got] == [a.tobytes() for a in wanted]


def test_the_float_that_a_double_rounds_wrongly_round_trips():
    weight = np.uint32(0x15AE43FD).view(np.float32)
    net = Net([Dense(1)], [([[weight]], [-weight])])
    assert Net.from_json(net.to_json()) == net


def test_w_is_row_major_out_by_in():
    net = Net.from_json(PLAIN)
    assert net.weights[0].kernel.tolist() == [[1, 3, -5], [2, 4, -6]]
    assert net.predict([1, 1]).tolist() == [3 + 80 + 0 + 0.5]
    assert net.to_json() == PLAIN


def test_javascript_runs_a_saved_file(tmp_path):
    x, y = regression(50, 5, 3)
    net = mlpfit.init([5, Dense(7, "relu", dropout=0.1), 6, 3], seed=0)
    net = mlpfit.fit_net(net, x, y, lr=0.01, epochs=3)
    net.save(tmp_path / "net.json", plain=True)
    (tmp_path / "x.json").write_text(json.dumps(x.tolist()))
    out = node("-e", FORWARD, tmp_path / "net.json", tmp_path / "x.json")
    close(json.loads(out), net.predict(x))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([Dense(2, "tanh", name="first"), 1], r"layers\[0\] \('first'\) has activation 'tanh'"),
        ([2, Dense(1, "relu")], r"layers\[1\] has activation 'relu'"),
        ([Dense(2, "relu", residual=True), 1], r"layers\[0\] is residual"),
    ],
)
def test_other_functions_are_not_written_as_plain(tmp_path, layers, message):
    net = mlpfit.init([2, *layers], seed=0)
    assert set(net.to_json()) == {"sizes", "dense", "mlpfit"}
    with pytest.raises(InputError, match=message):
        net.save(tmp_path / "net.json", plain=True)
    assert not list(tmp_path.iterdir())


def test_other_peoples_keys_survive_a_fit(tmp_path):
    data = copy.deepcopy(PLAIN) | {"author": {"id": 2**70, "tags": ["é\ud800", None]}}
    data["layers"][1]["note"] = "head"
    fitted = mlpfit.fit_net(data, [[0, 1]], [1], lr=0.1, epochs=1)
    Net.from_json(fitted).save(tmp_path / "net.json")
    saved = json.loads((tmp_path / "net.json").read_text())
    assert (saved["author"], saved["layers"][1]["note"]) == (data["author"], "head")


def first_layer(**changes):
    return PLAIN | {"layers": [PLAIN["layers"][0] | changes, PLAIN["layers"][1]]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "is an object"),
        ({"sizes": [1, 1]}, "needs 'layers'"),
        (PLAIN | {"dense": []}, "both"),
        (PLAIN | {"sizes": [2]}, "sizes is"),
        (PLAIN | {"sizes": [2, 3]}, "layers has 2 entries"),
        (PLAIN | {"sizes": [2, 0, 1]}, r"sizes\[1\] is 0"),
        (PLAIN | {"sizes": [2, 3.5, 1]}, r"sizes\[1\] is 3.5"),
        (PLAIN | {"sizes": [True, 3, 1]}, r"sizes\[0\] is True"),
        (PLAIN | {"sizes": [10**9, 10**9, 1]}, r"layers\[0\].w has 6 numbers"),
        (PLAIN | {"mlpfit": {"version": 99}}, "Upgrade"),
        (PLAIN | {"mlpfit": {}}, "version"),
        (PLAIN | {"mlpfit": {"version": 1, "layers": [{"dropout": 2}, {}]}}, r"\[0\].dropout"),
        (PLAIN | {"note": float("nan")}, "note"),
        (first_layer(w=[1] * 5), r"layers\[0\].w has 5 numbers, but sizes 2 -> 3 need 6"),
        (first_layer(w=[[1, 2]] * 3), "flat"),
        (first_layer(activation="tanh"), "Rename"),
        *[
            (first_layer(b=[0.5, bad, 0]), r"layers\[0\].b\[1\]")
            for bad in ("1", None, True, float("nan"), float("inf"), 1e39, 10**400, [1], {})
        ],
    ],
)
def test_bad_documents_name_the_place(data, message):
    with pytest.raises(InputError, match=message):
        Net.from_json(data)
