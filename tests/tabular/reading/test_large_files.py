"""A large file is read in another way than a small one, to the same numbers and messages."""

import tracemalloc

import numpy as np
import pytest

from mlpfit import InputError
from mlpfit.tabular.columns.data import read_data
from mlpfit.tabular.columns.roles import ColumnOptions
from mlpfit.tabular.reading import delimited
from mlpfit.tabular.reading.options import ReadOptions


def read(path, options, choices):
    try:
        data = read_data(path, ReadOptions(**options), ColumnOptions(**choices), None)
    except InputError as error:
        return str(error)
    x, y = (matrix.whole().tolist() for matrix in (data.x, data.y))
    return x, y, data.encoding, data.notes, data.warnings


@pytest.mark.parametrize(
    "cells",
    [
        "0.5|-12.25|1e-3|7",
        "1|2|3",
        "1.5||NA|-999| 2.5 ",
        "1.250|2.500",
        "1.250|2,5",
        "1,5|2",
        "007|7|12",
        "1.1|1.10|2.2",
        "9007199254740993|9007199254740992",
        "1_000|5",
        "1e400|inf|2.5",
        "$1.5|$2",
        "none|1|2",
        "| |NA",
        "2024-01-05|2024-03-01",
        "a|b|Total",
    ],
)
@pytest.mark.parametrize("other", ["0.75", "0,75", "75"])
def test_both_ways_agree(cells, other, tmp_path, monkeypatch):
    values = cells.split("|") * 12
    rows = [f"{value};{other};{i % 7}{other}" for i, value in enumerate(values)]
    (tmp_path / "t.csv").write_text("\n".join(["Title", "a;b;y", *rows[:5], "", *rows[5:]]))
    cases = [
        (options, choices)
        for options in ({}, {"decimal": ","}, {"decimal": "."}, {"missing": ["-999"]})
        for choices in ({"target": "y"}, {"target": "a"}, {"target": "y", "categorical": "a"})
    ]
    small = [read(tmp_path / "t.csv", *case) for case in cases]
    monkeypatch.setattr(delimited, "MANY_CELLS", 0)
    assert [read(tmp_path / "t.csv", *case) for case in cases] == small


def test_plain_numbers_never_become_pythons_strings(tmp_path, monkeypatch):
    """Those alone would take 64 bytes a cell."""
    x = np.random.default_rng(0).normal(size=(4000, 20)).round(5)
    np.savetxt(
        tmp_path / "t.csv", x, "%.5f", ",", header=",".join("abcdefghijklmnopqrsy"), comments=""
    )
    monkeypatch.setattr(delimited, "MANY_CELLS", 0)
    options = ReadOptions(encoding="utf-8")
    tracemalloc.start()
    data = read_data(tmp_path / "t.csv", options, ColumnOptions(target="y"), None)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_array_equal(data.x.whole(), x[:, :-1])
    assert peak / x.size < 60
