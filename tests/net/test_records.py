import json
from contextlib import nullcontext

import numpy as np
import pytest

import mlpfit
from helpers import close, numbers, regression
from mlpfit import Dense, InputError, Trainer

RECORDS = [
    {"input": {"r": 0.1, "g": 0.7}, "output": {"light": 1}},
    {"input": {"b": 0.9, "r": 0.2}, "output": {"dark": 1}},
    {"input": {"g": 0.8}, "output": {"light": 1, "dark": 0}},
]
X, Y = [[0.1, 0.7, 0], [0.2, 0, 0.9], [0, 0.8, 0]], [[1, 0], [0, 1], [1, 0]]
SIZES = [3, 8, Dense(2, "sigmoid")]


def fitted(*data, **names):
    trainer = Trainer(mlpfit.init(SIZES, seed=0, **names), lr=0.05, seed=0)
    trainer.fit(*data, epochs=100)
    return trainer


@pytest.mark.parametrize("sides", [("input", "output"), ("input",), ("output",), ()])
def test_dicts_or_lists_on_either_side_train_as_arrays_do(sides):
    records = [
        {"input": x, "output": y} | {side: record[side] for side in sides}
        for record, x, y in zip(RECORDS, X, Y, strict=True)
    ]
    net = fitted(records).net
    np.testing.assert_array_equal(numbers(net), numbers(fitted(X, Y).net))
    assert net.inputs == (["r", "g", "b"] if "input" in sides else None)
    assert net.outputs == (["light", "dark"] if "output" in sides else None)


def test_names_are_kept_saved_and_frozen(tmp_path):
    trainer = fitted(RECORDS, inputs=["b", "g", "r"], outputs=["dark", "light"])
    trainer.fit([{"input": {"new": 1, "g": 1}, "output": {"light": 1}}], epochs=1)
    trainer.save(tmp_path / "checkpoint")
    trainer.net.save(tmp_path / "net.json")
    net = mlpfit.load(tmp_path / "net.json")
    assert net == Trainer.load(tmp_path / "checkpoint").net
    dark, light = net.predict([0.5, 0, 0]).tolist()
    assert net.predict_records({"b": 0.5, "unknown": 9}) == {"dark": dark, "light": light}
    assert net.classes == ["dark", "light"]
    assert net.predict_labels([r["input"] for r in RECORDS]).tolist() == [[0, 1], [1, 0], [0, 1]]
    assert trainer.evaluate(RECORDS)["loss"] < 0.01


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input": {"r": "high"}, "output": {}}, r"x\[3\]\['r'\] is 'high'"),
        ({"input": {"r": 1}}, "Record 3 .* 'output'"),
        ({"input": {"a": 1}, "output": {}}, "3 inputs, but .* call for 4"),
        ({"input": [1, 2, 3], "output": {}}, r"x\[3\] .* must be a dict"),
    ],
)
def test_a_faulty_record_teaches_no_names(record, message):
    trainer = Trainer(mlpfit.init(SIZES))
    with pytest.raises(InputError, match=message):
        trainer.fit([*RECORDS, record], epochs=1)
    assert trainer.net.inputs is None


def test_fit_table_and_fit_many_take_records():
    net = mlpfit.fit_table(RECORDS * 10, hidden=[16], seed=0).net
    assert net.predict_records(RECORDS)[1] == pytest.approx({"light": 0, "dark": 1}, abs=0.05)
    assert mlpfit.fit_many(SIZES, RECORDS, epochs=1)[0].outputs == ["light", "dark"]


def test_scale_is_learnt_once_from_the_training_rows(tmp_path):
    x, y = regression()
    raw, net = x * [1, 100, 0] + [5, 0, 7], mlpfit.init([3, 4, 1], seed=0)
    trainer, by_hand = Trainer(net, seed=0), Trainer(net, seed=0)
    scaled = (raw - raw[:80].mean(0)) / [*raw[:80, :2].std(0), np.inf]
    for rows, said in (100, nullcontext()), (50, pytest.warns(UserWarning, match="not measured")):
        with said:
            trainer.fit(raw[:rows], y[:rows], epochs=2, scale="standard", validation_split=0.2)
        by_hand.fit(scaled[:rows], y[:rows], epochs=2, validation_split=0.2)
    trainer.net.save(tmp_path / "net.json", plain=True)
    for predict in trainer.predict, trainer.model, mlpfit.load(tmp_path / "net.json").predict:
        close(predict(raw), by_hand.predict(scaled))


def test_predict_reads_the_input_of_records():
    net = mlpfit.init(SIZES, inputs=["r", "g", "b"], seed=0)
    for predictor in net, Trainer(net):
        close(predictor.predict(RECORDS), net.predict(X))
        close(predictor.predict(RECORDS[1]), net.predict(X[1]))


def test_records_in_a_file(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(RECORDS))
    first, second = (mlpfit.fit_table(t, epochs=2, seed=0) for t in (RECORDS, tmp_path / "a.json"))
    assert first.net == second.net


def test_a_table_to_fit_must_have_every_key():
    net = mlpfit.init([2, 1], inputs=["a", "b"], outputs=["y"])
    with pytest.raises(InputError, match="no column 'b'"):
        mlpfit.fit_table({"a": [1, 2], "bb": [3, 4], "y": [5, 6]}, net=net)
