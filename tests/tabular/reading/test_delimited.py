"""Quotes in delimited text, and the lines that rows are said to be on."""

import csv
import io

import pytest

import mlpfit
from mlpfit import InputError
from mlpfit.cli.main import run
from mlpfit.tabular.reading.sources import as_table

NET = mlpfit.init([1, 1], seed=0, inputs=["a"])


@pytest.fixture
def file(tmp_path):
    def call(content):
        (tmp_path / "t.csv").write_text(content)
        return tmp_path / "t.csv"

    return call


@pytest.mark.parametrize(
    ("content", "cells"),
    [
        ('sep=;\na;b\n1;"x\ny"\n\n2; "p;""q"""\n3;5"', ["x\ny", 'p;"q"', '5"']),
        ('a,b\n1,"x\ny"\n', ["x\ny"]),
    ],
    ids=["of every kind", "in a last cell of two lines"],
)
def test_quotes(content, cells, file, tmp_path, capsys):
    NET.save(tmp_path / "net.json")
    assert run(["predict", str(tmp_path / "net.json"), str(file(content)), "--keep", "b"]) == 0
    assert [row["b"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))] == cells


@pytest.mark.parametrize(("cell", "line"), [("1", 3), ("2", 6), ("3", 7)])
def test_rows_keep_their_lines(cell, line, file):
    content = 'sep=;\na;b\n1;"x\ny"\n\n2; "p;""q"""\n3;5"'.replace(cell, "1e39")
    with pytest.raises(InputError, match=f"t.csv, line {line}, column 'a'"):
        NET.predict(file(content))


@pytest.mark.parametrize(
    "content",
    [
        'a,b\n1,x\n2,"y',
        'a,b\n1,5"\n2,"y\n3,z\n',
        'a,b\n1,x\n2,"y\n3,"z"\n',
    ],
    ids=["on the last line", "after an inch mark", "before a quoted cell"],
)
def test_an_open_quote_is_placed(content, file):
    with pytest.raises(InputError, match="Line 3 opens a quote"):
        NET.predict(file(content))


def test_repeated_cells_share_their_memory(file):
    first, second = as_table(file("a,b\n1,Nice\n2,Nice\n")).columns["b"]
    assert first is second
