"""Names and classes in formats that compute only with numbers."""

import json
import os

import onnx
import pytest

import mlpfit
from helpers import shop
from mlpfit import InputError

QUICK = {"hidden": [8], "epochs": 20, "seed": 0}


def test_a_numeric_classifier_takes_its_classes_along(tmp_path):
    rows = [{"area": row["area"], "town": row["town"]} for row in shop()]
    net = mlpfit.fit_table(rows, "town", **QUICK).net
    net.save(tmp_path / "net.onnx")
    note = json.loads(onnx.load(tmp_path / "net.onnx").metadata_props[0].value)
    assert note["outputs"]["targets"][0]["classes"] == net.classes
    for form in "tfjs", "brainjs":
        net.save(tmp_path / form, format=form)
        assert mlpfit.load(tmp_path / form) == net


@pytest.mark.parametrize("form", ["tfjs", "brainjs"])
def test_a_column_encoding_is_refused_by_name(tmp_path, form):
    rows = [row | {"time": 1.7e9 + i % 9 + 0.5} for i, row in enumerate(shop())]
    for column in "town", "sold", "age", "time":
        net = mlpfit.fit_table(rows, "price", inputs=["area", column], hidden=[], epochs=0).net
        with pytest.raises(InputError, match=f"'{column}'"):
            net.save(tmp_path / "out", format=form)
    assert not os.listdir(tmp_path)
