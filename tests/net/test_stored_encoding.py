"""The encoding under a file's "mlpfit" key."""

from decimal import Decimal
from enum import StrEnum

import numpy as np
import pytest

from mlpfit import InputError, Net

DENSE = {"sizes": [2, 2], "dense": [{"activation": "linear", "w": [1, 0, 0, 1], "b": [0, 0]}]}


def read(**sections):
    return Net.from_json(DENSE | {"mlpfit": {"version": 1, **sections}})


def columns(**changes):
    return {"inputs": {"columns": [{"name": "a"}, {"name": "b"} | changes]}}


def test_numpy_numbers_and_other_spellings_are_read_and_defaults_are_left_out():
    given = read(
        inputs={
            "columns": (
                {"Name": StrEnum("Names", ["a"]).a, "kind": "Date", "fill": Decimal(3)},
                {"name": "b", "flag": False},
            )
        },
        scaling={"offset": list(np.array([1.0, 2.0])), "scale": np.float32([2, 4])},
    )
    assert given.to_json()["mlpfit"] == {
        "version": 1,
        "inputs": {"columns": [{"name": "a", "kind": "date", "fill": 3.0}, {"name": "b"}]},
        "scaling": {"offset": [1.0, 2.0], "scale": [2.0, 4.0]},
    }
    assert given.predict([2, 3]).tolist() == [2, 4]


@pytest.mark.parametrize("labels", [[False, True], [1, 2**70], [0.5, 1.0], ["1", "\ud800"]])
def test_labels_keep_their_types(labels):
    found = read(outputs={"targets": [{"name": "y", "classes": labels}]})
    assert repr(Net.from_json(found.to_json()).classes) == repr(labels)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (columns(range=[2, 1]), r"columns\[1\].range is \[2.0, 1.0\], but must be the least"),
        (columns(fill="0"), r"mlpfit.inputs.columns\[1\].fill is '0'. Expected float"),
        (columns(fill=True), r"columns\[1\].fill"),
        (columns(fill=1e39), r"columns\[1\].fill"),
        (columns(name=3), r"columns\[1\].name"),
        (columns(fil=0), r"columns\[1\] is 'fil'.*Did you mean 'fill'"),
        (columns(kind="categorical"), "Did you mean 'category'"),
        (columns(kind="date", periods=[7, 0]), r"columns\[1\].periods\[1\] is 0"),
        (columns(kind="category"), "'b' is of kind category"),
        (columns(periods=[7]), "'b' is of kind number"),
        (columns(kind="category", levels=["Nice", "NICE"]), r"\[1\].levels lists a label twice"),
        (columns(kind="category", levels=[None]), r"columns\[1\].levels\[0\]"),
        (columns(name="a"), "Two of the inputs are called 'a'"),
        ({"inputs": {"columns": [{}]}}, r"columns\[0\] is {}. .*name"),
        ({"inputs": ["a", "b"]}, r"mlpfit.inputs is \[.*object"),
        ({"inputs": {"names": ["a", "b"], "columns": []}}, "'names'"),
        ({"scaling": {"offset": [0, 0]}}, "mlpfit.scaling is .*required field scale"),
        ({"scaling": {"offset": [0, 0], "scale": [1, float("nan")]}}, r"scaling.scale\[1\] is nan"),
        ({"scaling": {"offset": [0, "\ud800"], "scale": [1, 1]}}, "mlpfit.scaling"),
        ({"scaling": {"offset": [0, 0], "scale": [1, 1], "limit": 3}}, "'limit'"),
        ({"scaling": {"offset": [0, 0], "scale": [1, 1], "clip": 0}}, "clip is 0"),
        ({"outputs": {"targets": [{"name": "a", "classes": [1]}, {"name": "b"}]}}, "and without"),
    ],
)
def test_faults_are_placed(sections, message):
    with pytest.raises(InputError, match=message):
        read(**sections)
