"""A net's file tells nothing of single rows, and still recognises what it is given."""

import hashlib
import json
import re

import numpy as np
import pandas as pd
import pytest

import mlpfit
from helpers import DATA, close, javascript
from mlpfit import fit_table

SMALL = {"hidden": [16], "epochs": 60, "seed": 0}
UNTRAINED = {"hidden": [], "epochs": 0, "validation_split": 0}


def columns_of(net):
    return {column["name"]: column for column in net.to_json()["mlpfit"]["inputs"]["columns"]}


@pytest.fixture(scope="module")
def payroll():
    """Thirty people have many rows each, and the last forty rows are of one person each."""
    rng = np.random.default_rng(0)
    person = np.r_[np.arange(560) % 30, 100:140]
    pay = (rng.uniform(3e4, 9e4, 140)[person] + rng.normal(0, 2000, 600)).round()
    note = ["fine", "ok"] * 298 + ["has been ill"] * 4
    table = pd.DataFrame({"who": [f"p{i}@example.com" for i in person], "note": note, "pay": pay})
    return table, fit_table(table, "pay", **SMALL).net


@pytest.mark.parametrize("ending", ["json", "mjs", "onnx", "h", "ckpt"])
def test_no_file_holds_a_value_of_many_or_a_rare_text(payroll, tmp_path, ending):
    _, net = payroll
    (mlpfit.Trainer(net) if ending == "ckpt" else net).save(tmp_path / f"net.{ending}")
    content = (tmp_path / f"net.{ending}").read_bytes()
    assert b"fine" in content
    plain_hash = hashlib.sha256(b"p0@example.com").hexdigest()[:8].encode()
    assert [text for text in (b"@example", b"been ill", plain_hash) if text in content] == []


def test_people_with_many_rows_are_recognised_and_the_others_are_all_alike(payroll):
    table, net = payroll
    assert net.predict(table[:560])[:, 0] == pytest.approx(table.pay[:560], abs=12_000)
    alone = net.encode(table[560:].assign(note="ok"))
    assert (alone == net.encode({"who": "a stranger", "note": "ok"})).all()
    levels = columns_of(net)["who"]["levels"]
    assert (len(levels), levels) == (30, sorted(levels))


def test_a_fit_from_an_older_net_hashes_its_many_levels_and_computes_the_same():
    old = mlpfit.load(DATA / "stored" / "levels-v2.json")
    stored = json.loads((DATA / "stored" / "expected-levels-v2").read_text("utf-8"))
    expected = stored["levels-v2.json"]
    rows = [expected["x"][0] | {"shop": f"s{i}", "price": i} for i in range(1, 19)]
    new = fit_table(rows, net=old, epochs=0, validation_split=0).net
    assert '"s17"' in json.dumps(old.to_json())
    assert not re.search(r'"s\d+"', json.dumps(new.to_json()))
    rows += [rows[0] | {"shop": shop} for shop in ("s19", "s29", None)]
    close(mlpfit.Net.from_json(new.to_json()).predict(rows), old.predict(rows), 1e-4)


def test_a_rare_value_teaches_unseen_ones_nothing():
    table = {"town": ["Lyon", "Nice"] * 100 + ["Oslo"] * 2, "y": [0.5, 2.5] * 100 + [12, 12]}
    result = fit_table(table, "y", **SMALL | {"validation_split": 0})
    with pytest.warns(UserWarning, match="Oslo"):
        close(result.net.predict({"town": ["Lyon", "Nice", "Oslo"]})[:2, 0], [0.5, 2.5], 0.05)
    with pytest.warns(UserWarning, match="Bern"):
        assert 0.5 < result.net.predict({"town": "Bern"})[0] < 3
    assert "fewer than five training rows. Such values are in 2 of 202." in repr(result)


@pytest.mark.parametrize(
    ("levels", "spellings"),
    [
        ([f"Ünï {'x' * 9 * i}" for i in range(20)], lambda level: [f" {level.upper()}"]),
        ([f"{i:03}" for i in range(20)], lambda level: [int(level), str(int(level))]),
        (["7", *(f"{i:03}" for i in range(19))], lambda level: []),
        ([2**62 + i for i in range(20)], lambda level: [str(level)]),
        ([2**62 + i for i in range(3)], lambda level: [str(level)]),
        ([(i + 0.5) / 1e5 for i in range(20)], lambda level: [f"{level:.6f}"]),
        (["NA", "None", *(f"C{i}" for i in range(18))], lambda level: []),
    ],
    ids=[
        "text",
        "zeros",
        "zeros that count",
        "64 bits",
        "few of 64 bits",
        "fractions",
        "like gaps",
    ],
)
def test_each_value_is_recognised_in_python_and_in_javascript(levels, spellings, tmp_path):
    table = {
        "code": [*levels * 6, None],
        "y": np.append(np.arange(6 * len(levels)) % len(levels), 0),
    }
    net = fit_table(table, "y", categorical="code", task="regression", **UNTRAINED).net
    net = net.with_weights(mlpfit.init(net.sizes, seed=0))
    expected = net.predict({"code": [*levels, None]})
    assert len(np.unique(expected)) == len(levels) + 1
    for level, own in zip(levels, expected, strict=False):
        for spelling in spellings(level):
            close(net.predict({"code": spelling}), own)
    net.save(tmp_path / "net.mjs")
    cases = [
        ({"code": cell}, own)
        for level, own in zip(levels, expected, strict=False)
        for cell in [*spellings(level), level]
        if not (isinstance(cell, int) and cell > 2**53)
    ]
    rows, wanted = zip(*cases, strict=True)
    close(*javascript("module.mjs", [{"file": tmp_path / "net.mjs", "x": rows}]), wanted)


def test_javascript_keeps_the_digits_of_a_class_and_refuses_a_rounded_cell(tmp_path):
    ids = [2**62 + 1, 2**62 + 2]
    table = {"shop": ids * 20, "owner": ids * 20}
    net = fit_table(table, "owner", categorical="shop", **SMALL).net
    net.save(tmp_path / "net.mjs")
    job = {"file": tmp_path / "net.mjs", "name": "predictLabels"}
    rows = [[{"shop": str(one)} for one in ids], {"shop": ids[0]}]
    labels, refusal = javascript("module.mjs", [job | {"x": x} for x in rows])
    assert (labels, net.classes) == (list(map(str, ids)), ids)
    assert "BigInt" in refusal["error"]
    with pytest.warns(UserWarning, match="unknown"):
        assert not net.encode({"shop": 2**62 + 3}).any()


@pytest.mark.parametrize("seed", range(8))
def test_a_range_holds_the_values_and_hides_the_extremes(seed):
    rng = np.random.default_rng(seed)
    scale = 10.0 ** rng.integers(-9, 9)
    table = {
        "a": rng.lognormal(size=99) * scale,
        "b": (rng.normal(size=99) - 9) * scale,
        "c": rng.integers(0, 11, 99) * 10,
        "y": rng.normal(size=99),
    }
    columns = columns_of(fit_table(table, "y", **UNTRAINED).net)
    for name in "abc":
        (low, high), values = columns[name]["range"], table[name]
        assert low < values.min() < values.max() < high < low + 1.6 * np.ptp(values)
    assert columns["a"]["fill"] not in table["a"]
    assert columns["a"]["range"][0] > 0 > columns["b"]["range"][1]


def test_no_knot_of_the_default_net_is_the_value_of_a_row():
    rng = np.random.default_rng(0)
    pay = rng.lognormal(10, 1, 200)
    net = fit_table({"pay": pay, "y": rng.normal(size=200)}, "y", epochs=0, validation_split=0).net
    (first, middle), (second, one) = ((k.astype(float), b) for k, b in net.weights[:2])
    side = np.abs(second).argmax(0)
    knots = (-one / second[side, np.arange(len(side))] - middle[side]) / first[0, side]
    assert len(knots) > 5
    assert knots.min() < pay.min() < pay.max() < knots.max()
    assert np.abs(knots[:, None] / pay - 1).min() > 1e-6


def test_an_outlier_is_not_in_the_errors():
    rng = np.random.default_rng(0)
    table = {"a": rng.normal(size=100), "y": np.append(rng.normal(size=99), 1_234_567)}
    with pytest.warns(UserWarning, match="count in full"):
        net = fit_table(table, "y", folds=2, hidden=[], epochs=0, seed=0).net
    (errors,) = net.to_json()["mlpfit"]["errors"]["outputs"]
    assert errors["errors"][-1] > 10
    assert 2 * np.log2(errors["errors"][-1]) == pytest.approx(
        round(2 * np.log2(errors["errors"][-1]))
    )


@pytest.mark.parametrize("hidden", [None, [4]])
def test_the_only_value_that_is_not_zero_cannot_be_worked_out(hidden):
    bonus, rows = 48213.77, 400
    table = {"bonus": [bonus] + [0] * 399, "y": [0] * 399 + [bonus]}
    net = fit_table(table, "y", task="regression", **UNTRAINED | {"hidden": hidden}).net
    for units in net.to_json()["mlpfit"]["units"].values():
        (offset,), (scale,) = units["offset"], units["scale"]
        for guess in offset * rows, rows / (rows - 1) ** 0.5 / scale:
            assert guess != pytest.approx(bonus, rel=0.02)


def test_a_heavy_row_does_not_decide_its_level():
    rng = np.random.default_rng(0)
    table = {"who": [f"p{i // 10}" for i in range(200)], "y": rng.normal(np.arange(200) // 10)}
    weighed = fit_table(table | {"w": [1, *[1e-6] * 9] * 20}, "y", weight="w", **UNTRAINED)
    assert columns_of(weighed.net) == columns_of(fit_table(table, "y", **UNTRAINED).net)


def test_a_column_with_few_values_keeps_none():
    rng = np.random.default_rng(0)
    table = {"a": rng.normal(size=40), "y": rng.normal(size=40), "tag": list("abcdefghij") * 4}
    table["bonus"] = [None] * 38 + [12345.0, 12347.0]
    table["zeros"] = np.zeros(40)  # These are values, so they get no warning.
    with pytest.warns(UserWarning, match="no effect") as caught:
        net = fit_table(table, "y", **UNTRAINED | {"epochs": 5}).net
    assert len(caught) == 2
    assert "1234" not in json.dumps(columns_of(net)["bonus"])
    assert not mlpfit.Net.from_json(net.to_json()).weights[0].kernel[1:].any()
