"""What one column takes from the others."""

import mlpfit

NET = mlpfit.init([2, 1], seed=0, inputs=["a", "b"])


def test_another_column_shows_the_decimal_mark():
    assert NET.encode({"a": ["1,250"], "b": ["0,5"]})[0, 0] == 1.25
    assert NET.encode({"a": ["1,250"], "b": ["0.5"]})[0, 0] == 1250


def test_missing_cells_do_not_sway_the_decimal_mark():
    table = {"a": ["1,250"] * 15, "b": ["-9.0", "-9.00", "0,5"] * 5, "y": range(15)}
    options = {"missing": ["-9"], "task": "regression", "validation_split": 0}
    net = mlpfit.fit_table(table, "y", inputs=["a", "b"], hidden=[], epochs=0, **options).net
    assert net.encode(table)[0, 0] == 1.25


def test_a_column_that_is_not_read_may_hold_lists():
    assert NET.encode([{"a": 1, "b": 2, "tags": ["x", "y"]}]).tolist() == [[1, 2]]
