"""Quotes in delimited text, and the lines that rows are said to be on."""

from pathlib import Path

import pytest

from mlpfit import InputError
from mlpfit.tabular.reading.delimited import read_delimited
from mlpfit.tabular.reading.options import Expected, ReadOptions


def read(content):
    return read_delimited(content, Path("a.csv"), ReadOptions(), Expected())


def test_rows_keep_their_lines():
    table = read('sep=;\na;b\n1;"x\ny"\n\n2; "p;""q"""\n3;5"')
    assert table.columns["b"].tolist() == ["x\ny", 'p;"q"', '5"']
    assert [table.where(row) for row in range(3)] == [f"a.csv, line {n}" for n in (3, 6, 7)]


@pytest.mark.parametrize(
    "content",
    [
        'a,b\n1,x\n2,"y',
        'a,b\n1,5"\n2,"y\n3,z\n',
        'a,b\n1,x\n2,"y\n3,"z"\n',
    ],
    ids=["on the last line", "after an inch mark", "before a quoted cell"],
)
def test_an_open_quote_is_placed(content):
    with pytest.raises(InputError, match="Line 3 opens a quote"):
        read(content)


def test_a_last_cell_may_span_lines():
    assert read('a,b\n1,"x\ny"\n').columns["b"].tolist() == ["x\ny"]


def test_repeated_cells_share_their_memory():
    first, second = read("a,b\n1,Nice\n2,Nice\n").columns["b"]
    assert first is second
