"""`with_scaling`, `folded`, `chain` and `select`, each against the same thing done in NumPy."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import mlpfit
from helpers import close, random_net, regression, shop
from mlpfit import Dense, InputError, Net
from mlpfit.net.affine import Scaling

MEAN, STD = np.array([100, -3, 0.5]), np.array([20, 0.5, 1])
X = np.vstack([3 * regression(40)[0] * STD + MEAN, [[1e9, -1e9, 0]]])
FIRST_LAYERS = {
    "plain": Dense(3, "relu"),
    "no bias": Dense(3, "relu", use_bias=False),
    "norm": Dense(3, "tanh", norm="layer"),
    "pre_norm": Dense(3, pre_norm="rms"),
    "link": Dense(3, "relu", residual=True),
    "bound": Dense(3, kernel_constraint={"name": "max_norm", "max_value": 9}),
    "non_neg": Dense(3, kernel_constraint="non_neg"),
}


@pytest.mark.parametrize("clip", [None, 2])
@pytest.mark.parametrize("first", FIRST_LAYERS)
def test_the_layers_see_scaled_inputs_and_folding_keeps_the_function(first, clip):
    bare, x = random_net([3, FIRST_LAYERS[first], 2]), X if clip else X[:-1]
    net = bare.with_scaling([1, 2, 3], 7, clip=0.1).with_scaling(MEAN, STD, clip)
    expected = bare.predict(np.clip((x - MEAN) / STD, -(clip or np.inf), clip))
    assert net.scaling == (tuple(MEAN), tuple(STD), clip)
    assert net.folded().scaling is bare.scaling is None
    assert Net.from_json(net.to_json()) == net
    assert net.to_json()["mlpfit"]["version"] == (2 if clip or "norm" in first else 1)
    close(net.predict(x), expected)
    close(net.predict(x[0]), expected[0])
    for same in net.folded(), Net.from_flax(net.to_flax()):
        close(same.predict(x), expected, 1e-4)
    close(net.to_flax()(x), expected, 1e-4)


def test_a_folded_plain_net_is_plain_and_keeps_names_and_other_peoples_keys(tmp_path):
    data = random_net([3, 4, 2], inputs=["a", "b", "c"]).to_json() | {"author": "me"}
    data["layers"][0]["note"] = 1
    net = Net.from_json(data).with_scaling(MEAN, STD, clip=3)
    with pytest.raises(InputError, match=r"clipped.*net.folded\(\)"):
        net.save(tmp_path / "net.json", plain=True)
    folded = net.folded().to_json()
    assert (folded["sizes"], folded["author"]) == ([3, 3, 3, 4, 2], "me")
    assert [entry.get("note") for entry in folded["layers"]] == [None, None, 1, None]
    assert net.folded().inputs == ["a", "b", "c"]
    assert net.with_scaling(MEAN, STD).folded().sizes == [3, 4, 2]


def test_a_scaling_makes_no_copy_of_the_rows_for_its_shift():
    scaling, x = Scaling(np.ones(8), np.ones(8)), np.ones((2000, 8))
    tracemalloc.start()
    scaling(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * x.nbytes


def test_a_scaling_shows():
    net = mlpfit.init([3, 2])
    assert repr(net.with_scaling(0, 1)) == "<Net 3-2, inputs scaled>"
    assert repr(net.with_scaling(0, 1, clip=5)) == "<Net 3-2, inputs scaled and clipped>"
    assert "clipped to at most 5" in net.with_scaling(0, 1, clip=5).summary()
    assert "scaled before the first layer: input 1" in net.with_scaling([0, 4, 0], 1).summary()


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_a_clip_hides_no_input_that_is_not_a_number(bad):
    net = mlpfit.init([3, 2]).with_scaling(MEAN, STD, clip=5)
    with pytest.raises(InputError, match=rf"x\[1\] is {bad}"):
        net.predict([0, bad, 0])
    assert not np.isfinite(net.to_flax()(np.array([0, bad, 0]))).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((MEAN, [1, 0, 1]), r"std\[1\] is 0.0, but must be above 0.*give 1"),
        ((MEAN, [1, 1, -2]), r"std\[2\] is -2.0"),
        (([0, np.nan, 0], STD), r"mean\[1\] is nan"),
        ((MEAN[:2], STD), "each of the 3 inputs"),
        ((MEAN, STD[:, None]), r"std has shape \(3, 1\)"),
        ((MEAN, STD, 0), "clip is 0"),
        ((MEAN, STD, (-5, 5)), "clip is"),
    ],
)
def test_a_bad_scaling_says_what_would_fit(arguments, message):
    with pytest.raises(InputError, match=message):
        mlpfit.init([3, 2]).with_scaling(*arguments)


def test_what_float32_cannot_hold_is_not_folded_in_silence():
    net = mlpfit.init([2, 1])
    for call in Net.folded, Net.to_flax:
        with pytest.raises(InputError, match="input 1"):
            call(net.with_scaling([0, 1.7e9], 100))
    with pytest.raises(InputError, match="A clip of 1e"):
        net.with_scaling(0, 1, clip=1e9).folded()
    stuck = net.with_scaling([0, 100.1], [1, 1e-4], clip=5)
    with pytest.warns(UserWarning, match="too few digits.*input 1"):
        model = stuck.to_flax()
    x = np.float32([1, 100.1])
    close(model(x), stuck.predict(x))


def test_a_series_of_means_is_matched_by_name():
    net, frame = mlpfit.init([3, 1], inputs=list("abc")), pd.DataFrame(X[:9], columns=list("abc"))
    turned = frame[list("cba")]
    assert net.with_scaling(turned.mean(), turned.std()) == net.with_scaling(
        frame.mean(), frame.std()
    )


def test_a_measured_scaling_can_be_given_again_even_with_a_constant_input():
    trainer = mlpfit.Trainer(mlpfit.init([3, 1], seed=0))
    trainer.fit(X[:9] * [1, 1, 0], X[:9, 1], epochs=0, scale="standard")
    assert trainer.net.with_scaling(*trainer.net.scaling) == trainer.net


def test_scaling_a_folded_net_again_is_warned_of():
    with pytest.warns(UserWarning, match="comes on top"):
        mlpfit.init([3, 1]).with_scaling(MEAN, STD).folded().with_scaling(MEAN, STD)


def test_a_chain_is_each_net_in_turn():
    trunk = random_net([3, 4, Dense(3, "tanh", norm="layer")], inputs=["a", "b", "c"])
    trunk = trunk.with_scaling(MEAN, STD, clip=2)
    middle = random_net([3, Dense(3, "relu", residual=True)], 1).with_scaling(0.2, 0.5, clip=1)
    head = random_net([3, Dense(2, "softmax")], 2, outputs=["no", "yes"]).with_scaling(1, 2)
    net = mlpfit.chain(trunk, middle, head)
    close(net.predict(X), head.predict(middle.predict(trunk.predict(X))))
    assert (net.inputs, net.classes, net.scaling) == (["a", "b", "c"], ["no", "yes"], trunk.scaling)
    assert mlpfit.chain(trunk) == trunk


@pytest.mark.parametrize(
    ("nets", "message"),
    [
        ([], "at least one"),
        ([[mlpfit.init([3, 2])]], r"nets\[0\] is \[<Net"),
        ([mlpfit.init([3, 2]), mlpfit.init([4, 1])], r"2 outputs.*nets\[1\].*has 4"),
        (
            [mlpfit.init([3, 2], outputs=["a", "b"]), mlpfit.init([2, 1], inputs=["b", "c"])],
            r"inputs of nets\[1\].*'a' is not among them",
        ),
    ],
)
def test_a_bad_chain(nets, message):
    with pytest.raises(InputError, match=message):
        mlpfit.chain(*nets)


@pytest.mark.parametrize(
    ("last", "layers"),
    [
        (Dense(3), 2),
        (Dense(3, "tanh", pre_norm="layer", dropout=0.5), 2),
        (Dense(3, "softmax"), 3),
        (Dense(3, "relu", norm="layer"), 3),
        (Dense(3, norm="rms"), 3),
        (Dense(3, residual=2), 3),
    ],
)
def test_select_gives_those_columns(last, layers):
    net = random_net([3, 4, last], outputs=["p", "q", "r"]).with_scaling(MEAN, STD, clip=3)
    for picks in [2, 0], [1, 1], [-1], np.array([1]), slice(1, None):
        close(net.select(picks).predict(X), net.predict(X)[:, picks])
    assert net.select(["r", "p"]) == net.select([2, 0])
    assert (net.select([2, 0]).outputs, len(net.select([2, 0]).layers)) == (["r", "p"], layers)


@pytest.mark.parametrize(
    "picks", [[], [3], [-4], [True, False, True], [0.5], ["s"], [[0]], None, {0, 1}]
)
def test_a_bad_selection(picks):
    with pytest.raises(InputError, match=r"is empty|from 0 to 2, or some of \['p', 'q', 'r'\]"):
        mlpfit.init([2, 3], outputs=["p", "q", "r"]).select(picks)


def test_select_on_a_tables_net():
    rows, quick = shop(), {"hidden": [4], "epochs": 1, "seed": 0}
    numbers = mlpfit.fit_table(rows, ["area", "price"], **quick).net
    assert numbers.select(["price"]).outputs == ["price"]
    close(numbers.select(["price"]).predict(rows), numbers.predict(rows)[:, 1:])
    classifier = mlpfit.fit_table(rows, "town", **quick).net
    assert classifier.select([0, 1]).classes is None
    close(classifier.select([0, 1]).predict(rows), classifier.predict(rows)[:, :2])
