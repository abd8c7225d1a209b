import numpy as np
import pandas as pd
import pytest

import mlpfit
from helpers import close, javascript, random_net, regression, shop
from mlpfit import Dense
from mlpfit.net.activations import ACTIVATIONS

SPECS = [*ACTIVATIONS.functions, {"name": "leaky_relu", "alpha": 0.3}]
NETS = [random_net([3, Dense(3, spec, residual=True), Dense(4, spec)]) for spec in SPECS]
X = np.vstack([regression(30)[0], [[0, 0, 0], [40, -30, 20]]]).astype(np.float32)
QUICK = {"hidden": [8], "epochs": 20, "seed": 0}


def test_javascript_has_every_activation(tmp_path):
    for i, net in enumerate(NETS):
        net.save(tmp_path / f"{i}.mjs")
    jobs = [{"file": tmp_path / f"{i}.mjs", "x": X.tolist()} for i in range(len(NETS))]
    for net, got in zip(NETS, javascript("module.mjs", jobs), strict=True):
        close(got, net.predict(X))


def test_javascript_encodes_columns_as_python_does(tmp_path):
    rows = [row | {"time": 1.7e9 + i % 9 + 0.5} for i, row in enumerate(shop())]
    net, file = mlpfit.fit_table(rows, "price", **QUICK).net, tmp_path / "net.mjs"
    net.save(file)
    changes = [
        {"town": "Oslo"},
        {"town": " KÖLN"},
        {"town": None},
        {"area": "N/A"},
        {"lift": "yes"},
    ]
    changes += [{"area": "12.5"}, {"sold": None}, {"sold": "2023-05-06T18:30:00+02:00"}]
    changes += [{"sold": "1969-05-06 07:00"}]
    good = rows[:9] + [rows[0] | change for change in changes]
    bad = [rows[0] | {"area": "5 m2"}, rows[0] | {"sold": "2023-02-30"}, {"area": 1}, [1, 2]]
    jobs = [{"file": file, "x": x} for x in [good, rows[0], *bad]]
    many, one, *errors = javascript("module.mjs", jobs)
    with pytest.warns(UserWarning, match="'sold' is far outside"):
        close(many, net.predict(good), 1e-4)
    assert one == many[0]
    for error, word in zip(errors, ["area", "sold", "town", "length"], strict=True):
        assert word in error["error"]


def test_names_in_javascript_are_data(tmp_path):
    names = ["__proto__", '");process.exit(3);//', "</script>\u2028`${1}`\\", "constructor"]
    rows = [{name: i % (3 + n) + 0.5 for n, name in enumerate(names)} for i in range(60)]
    table = [row | {"a": names[i % 4], "b": i % 2 == 0} for i, row in enumerate(rows)]
    net, file = mlpfit.fit_table(table, ["a", "b"], **QUICK).net, tmp_path / "net.mjs"
    keyed = random_net([4, Dense(2, "sigmoid")], inputs=names, outputs=["x", "y"])
    net.save(file)
    keyed.save(tmp_path / "keyed.mjs")
    assert "</" not in file.read_text("ascii")
    exports = "inputs", "classes", "predictLabels", "predictProba"
    jobs = [{"file": file, "name": name, "x": rows} for name in exports]
    jobs += [{"file": tmp_path / "keyed.mjs", "x": [{names[1]: 2, "other": 1}]}]
    inputs, classes, labels, chances, sparse = javascript("module.mjs", jobs)
    assert (inputs, classes, labels) == (names, net.classes, net.predict_labels(rows).tolist())
    close(chances, net.predict_proba(rows))
    close(sparse, keyed.predict([[0, 2, 0, 0]]))


def test_javascript_refuses_an_option_that_it_would_ignore(tmp_path):
    file = tmp_path / "net.mjs"
    mlpfit.Net([Dense(1, "sigmoid")], [([[1.0]], [0.0])]).save(file)
    given = [{"threshold": 0.9}, 3, 0.9, "0.9", {"treshold": 0.9}]  # `map` passes an index.
    jobs = [{"file": file, "name": "predictLabels", "x": [1], "options": each} for each in given]
    high, usual, *errors = javascript("module.mjs", jobs)
    assert (high, usual) == (0, 1)
    for error, word in zip(errors, ["is 0.9", 'is "0.9"', "treshold"], strict=True):
        assert word in error["error"]


def test_javascript_knows_the_columns_of_the_frame_that_a_net_was_fitted_to(tmp_path):
    frame, file = pd.DataFrame(X[:30], columns=["a", "b", "c"]), tmp_path / "net.mjs"
    net = mlpfit.fit_net(random_net([3, 4, 1]), frame, frame.a, lr=0.01, epochs=1)
    net.save(file)
    rows = [{"c": 3, "a": 1, "b": 2}, [1, 2, 3], {"a": 1, "b": 2}]
    jobs = [{"file": file, "name": "inputs"}, *({"file": file, "x": row} for row in rows)]
    inputs, by_name, in_order, lacking = javascript("module.mjs", jobs)
    assert inputs == ["a", "b", "c"]
    close([by_name, in_order], net.predict([[1, 2, 3]] * 2))
    assert '"c"' in lacking["error"]
