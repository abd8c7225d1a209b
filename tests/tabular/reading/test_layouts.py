"""Ordinary files read with no options, and rows that do not arrive as written are named."""

import gzip
import io
import json
import re
import sys
import zipfile

import openpyxl
import pandas as pd
import pytest

from mlpfit import InputError
from mlpfit.base import files
from mlpfit.tabular.reading.options import Expected, ReadOptions
from mlpfit.tabular.reading.sources import as_table

ROWS = [{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]
COLUMNS = {"a": [1, 2], "b": ["x", "y"]}


@pytest.fixture
def read(tmp_path):
    def call(content, name="t.csv", expected=(), **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return as_table(tmp_path / name, ReadOptions(**options), Expected(expected))

    return call


def cells(table):
    return {name: array.tolist() for name, array in table.columns.items()}


@pytest.mark.parametrize(
    "content",
    [
        "1.5,20,oak\n2.5,30,elm\n3.5,10,oak\n",
        "?,20,0\n2.5,30,1\n3.5,10,0\n",
        ",20,oak\n2.5,30,elm\n3.5,10,elm\n",
        "2024-01-05,20,1\n2024-01-06,30,2\n2024-01-07,10,3\n",
        "1,5;20;oak\n2,5;30;oak\n3,5;10;elm\n",
    ],
    ids=["a label", "a marked gap", "an empty cell", "a date", "decimal commas"],
)
def test_a_first_row_like_the_others_is_data(read, content):
    table = read(content)
    assert (table.length, list(table.columns)) == (3, ["column 1", "column 2", "column 3"])
    assert table.warnings == []


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("land,2023,2024\nPeru,1.5,2.5\nChad,3.5,1.5\n", ["land", "2023", "2024"]),
        (",2023,x\nPeru,1.5,2.5\nChad,3.5,1.5\n", ["column 1", "2023", "x"]),
        ("land,2024-01-01\nPeru,1.5\nChad,3.5\n", ["land", "2024-01-01"]),
        ("who,2024-01-01\nAnn,in\nBo,out\n", ["who", "2024-01-01"]),
        ("0,1,2,kind\n0,1,1,x\n1,0,3,y\n", ["0", "1", "2", "kind"]),
        ("0,1,2\n5,1,7\n0,3,2\n", ["0", "1", "2"]),
        ("day,who\n2024-01-01,who\n2024-01-02,me\n", ["day", "who"]),
        ("cap,stem\nred,long\ncap,stem\n", ["cap", "stem"]),
    ],
)
def test_names_may_look_like_data(read, content, names):
    table = read(content)
    assert (table.length, list(table.columns), table.warnings) == (2, names, [])


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("Ann,23,170\nBo,31,181\nCy,19,165\n", "170"),
        ("e,x,s\np,x,y\ne,b,s\np,b,y\n", "s"),
        ("land,2023,2024\nPeru,1800,2500\nChad,2300,1700\n", "2024"),
        ("400,410\n" + "1,0\n0,1\n" * 3, "410"),
        ("0,1\n" + "0.5,1.5\n-0.5,0.1\n" * 3, "1"),
    ],
)
def test_a_first_row_that_may_be_either_is_settled_by_the_names_asked_for(read, content, name):
    lines = content.count("\n")
    assert read(content, expected=[name]).length == read(content, header=1).length == lines - 1
    assert read(content, expected=["column 2"]).length == read(content, header=0).length == lines
    with pytest.raises(InputError, match="Line 1 may be the header or data"):
        read(content)


@pytest.mark.parametrize("expected", [[], ["bead"], ["column 4"]])
def test_a_row_of_units_is_no_header(read, expected):
    table = read("heat,feed,bead,\nkW,m/s,mm,\n" + "1,2,3,4\n5,6,7,8\n" * 3, expected=expected)
    assert list(table.columns) == ["heat", "feed", "bead", "column 4"]


@pytest.mark.parametrize(
    ("content", "length", "message"),
    [
        ('"a" "b"\n"1" 5 6\n"2" 7 8\n', 2, "line 1 is one cell short"),
        ("1,2,\na,b,c\n3,4,5\n6,7,8\n", 2, "line 1 has numbers, but is left out"),
        ("1,,3\n4,,6\n", 2, "the last of 3 is called 'column 2'"),
        ("a,b\nx,1\ny,2\nz,3\nTotal,6\n", 3, "line 5 holds totals"),
    ],
)
def test_what_is_moved_or_left_out_is_named(read, content, length, message):
    table = read(content)
    assert (table.length, len(table.warnings)) == (length, 1)
    assert message in table.warnings[0]


@pytest.mark.parametrize(
    "content", ["# a b\n5 6\n7 8\n", "a\tb\nx\t5\t6\ny\t7\t8\n", "   a  b\n0  5  6\n1  7  8\n"]
)
def test_headers_as_numpy_r_and_pandas_write_them(read, content):
    table = read(content)
    assert (table["a"].numbers().tolist(), table["b"].numbers().tolist()) == ([5, 7], [6, 8])


def test_a_title_that_is_one_cell_short_is_no_header(read):
    table = read("Sales\tMay\na\tb\tc\n1\t2\t3\n4\t5\t6\n")
    assert (list(table.columns), table.warnings) == (["a", "b", "c"], [])


@pytest.mark.parametrize("content", ["a,b\n1,5,2\n2,5,3\n", "7\t5\n1\t5\t2\n2\t5\t3\n"])
def test_a_short_first_line_may_hide_decimal_commas_or_a_lost_cell(read, content):
    with pytest.raises(InputError, match="has 3"):
        read(content)


@pytest.mark.parametrize(
    "content",
    [
        'a,b\nx,1\n",2\ny,3\n",4\nz,5\n',
        'a,b\n1,x\n2,"y\n3,z\n4,5"\n',
        'a,b,c\n4,5,6\n1,2,"\n",3,4\n5,6,7\n',
    ],
)
def test_stray_quotes_that_join_rows_are_refused(read, content):
    with pytest.raises(InputError, match=r"Lines 3 to \d look like rows"):
        read(content)


def test_an_address_of_two_lines_is_one_cell(read):
    assert read('n,at,m\n1,"Flat A, Elm Road\nLeeds, UK",2\n3,x,4\n').length == 2


def test_a_header_wider_than_its_rows_is_no_title(read):
    for rows in "x,y\nz,w\nq,r\n", "1,2\n3,4\n5,6\n":
        with pytest.raises(InputError, match="Line 2 has 2 cells, but line 1 has 3"):
            read(f"a,b,c\n{rows}")


def test_an_inch_mark_beside_a_cell_of_several_lines(read):
    table = read('a,b,c\n1,5",x\n\n2,7,"one,\ntwo"\n')
    assert cells(table) == {"a": ["1", "2"], "b": ['5"', "7"], "c": ["x", "one,\ntwo"]}
    assert table.warnings == []


@pytest.mark.parametrize(
    ("content", "second"),
    [
        ("  a    b\n 1.5  20 \n12.5   3\n", ["20", "3"]),
        ("Homes of the year\n\na b\n1.5 20\n12.5 3\n", ["20", "3"]),
        ("a b\n1,5 2,5\n3,5 4,5\n", ["2,5", "4,5"]),
        ("1,5 2,5\n3,5 4,5\n", ["2,5", "4,5"]),
        ("a\tb\n1\t\t2\n300\t4\n", ["2", "4"]),
        ("n kind\n1 oak\n2 elm\n", ["oak", "elm"]),
        ('1.5   2\t"blue van"\n2.5  3\t"small red car"\n0.5 1\tbus\n', ["2", "3", "1"]),
        ('"my a" "my b"\n1 "x, y"\n2 z\n', ["x, y", "z"]),
    ],
)
def test_columns_lined_up_with_spaces(read, content, second):
    for sep in None, "space", r"\s+":
        table = read(content, sep=sep, expected=["column 1"])
        assert (table.separator, list(cells(table).values())[1]) == (" ", second)


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("full name\nAnn Lee\nBo Kim\n", ["full name"]),
        ("room\nRoom 12\nRoom 13\n", ["room"]),
        ("sold at\n2024-01-01 08:00\n2024-01-02 09:00\n", ["sold at"]),
        ("net price\n1 234\n2 345\n", ["net price"]),
        ("full name\tage\nAnn Lee\t30\nBo Kim\t40\n", ["full name", "age"]),
        ("size in mm\ty\n3 x 4\t1\n5 x 6\t2\n", ["size in mm", "y"]),
        ("a, b\n1, 2\n3, 4\n", ["a", "b"]),
        ("at\ty\n1 2\t3\n4 5\t6\n", ["at", "y"]),
    ],
)
def test_spaces_inside_cells_part_nothing(read, content, names):
    assert list(read(content).columns) == names


@pytest.mark.parametrize(
    "document",
    [
        {"data": ROWS},
        {"count": 2, "items": ROWS, "tags": ["p"]},
        {"result": {"records": ROWS}},
        {"fields": [{"name": "a"}], "data": ROWS},
    ],
)
@pytest.mark.parametrize("indent", [None, 1])
def test_rows_inside_an_object(read, document, indent):
    assert cells(read(json.dumps(document, indent=indent), "t.json")) == COLUMNS


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
def test_json_as_pandas_writes_it(read, orient):
    table = read(pd.DataFrame(ROWS).to_json(orient=orient), "t.json")
    assert cells(table).items() >= COLUMNS.items()


def test_json_of_columns(read):
    assert cells(read(json.dumps(COLUMNS), "t.json")) == COLUMNS
    assert read(json.dumps({"input": [1, 2], "output": [3, 4]}), "t.json").length == 1


def test_keys_that_are_spelt_in_two_ways_are_one_unless_a_row_has_both(read):
    found = cells(read('{"area": 1, "x": 1, "X": 5}\n{"Area": 2, "x": 2}\n{}', "t.jsonl"))
    assert found == {"area": [1, 2, None], "x": [1, 2, None], "X": [5, None, None]}


def test_json_that_is_not_one_list_of_rows(read):
    with pytest.raises(InputError, match=r"under \['train', 'test'\]"):
        read(json.dumps({"train": ROWS, "test": ROWS}), "t.json")
    assert cells(read(json.dumps({"a": 1, "parts": ROWS}), "t.jsonl"))["a"] == [1]
    assert cells(read(json.dumps(ROWS[0], indent=1), "t.json")) == {"a": [1], "b": ["x"]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "a,b\n1,x\n2,y\n"),
        ("t.jsonl", "\n".join(map(json.dumps, ROWS))),
        ("t.json", json.dumps(ROWS)),
    ],
)
def test_gzip_and_standard_input(read, monkeypatch, name, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    for table in read(gzip.compress(content.encode()), f"{name}.GZ"), as_table("-"):
        assert (table["a"].numbers().tolist(), table["b"].values) == ([1, 2], ["x", "y"])


def test_a_stream_is_held_to_the_limit_and_damage_is_named(read, monkeypatch):
    content = b"a\n" + b"1\n" * 1000
    for damaged in content, gzip.compress(content)[:-12]:
        with pytest.raises(InputError, match=r"t\.csv\.gz: This is not a gzip file, or it is dam"):
            read(damaged, "t.csv.gz")
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1000)
    with pytest.raises(InputError, match="limit of 1,000 bytes"):
        read(gzip.compress(content), "t.csv.gz")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    with pytest.raises(InputError, match=r"Standard input: .*limit"):
        as_table("-")


def workbook(hidden=(), stored=None, **sheets):
    """`stored` stands for the XML that openpyxl writes for the formula =1, which has no value."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in rows:
            sheet.append(row)
    written, changed = io.BytesIO(), io.BytesIO()
    book.save(written)
    with zipfile.ZipFile(written) as old, zipfile.ZipFile(changed, "w") as new:
        for name in old.namelist():
            text = old.read(name).decode()
            if stored:
                text = re.sub(r'( t="n")?><f>1</f><v( ?/>|></v>)', stored, text)
            new.writestr(name, text)
    return changed.getvalue()


def test_a_hidden_sheet_is_read_only_by_name(read):
    content = workbook(["old"], new=[["a"], [1]], old=[["a"], [2], [3]])
    assert (cells(read(content, "t.xlsx")), read(content, "t.xlsx").warnings) == ({"a": [1]}, [])
    assert cells(read(content, "t.xlsx", sheet="old")) == {"a": [2, 3]}


def test_sheets_with_the_same_columns_are_refused(read):
    content = workbook(may=[["a"], [1]], june=[["a"], [2], [3]], notes=[["Read me"]])
    with pytest.raises(InputError, match=r"The sheets \['june', 'may'\] have the same columns"):
        read(content, "t.xlsx")
    assert cells(read(content, "t.xlsx", sheet="may")) == {"a": [1]}


def test_sheets_are_compared_by_what_they_hold(read):
    notes = [["Read me"], *[[]] * 20, [*[None] * 20, "far"]]
    content = workbook(notes=notes, june=[["June"], [], ["a"], [2], [3]])
    assert cells(read(content, "t.xlsx", header=3)) == {"a": [2, 3]}


def test_a_cell_that_is_merged_down_is_in_each_row(tmp_path):
    columns = {"town": ["Nice", "Nice", "Nice", "Lyon", "Lyon"], "n": [1, 2, 3, 1, 2]}
    columns["y"] = [5, 3, 8, 1, 9]
    pd.DataFrame(columns).set_index(["town", "n"]).to_excel(tmp_path / "t.xlsx", startrow=2)
    book = openpyxl.load_workbook(tmp_path / "t.xlsx")
    book.active["A1"] = "A title"
    book.active.merge_cells("A1:C2")
    book.save(tmp_path / "t.xlsx")
    assert cells(as_table(tmp_path / "t.xlsx")) == columns


def test_a_formula_with_no_value_is_no_name(read):
    with pytest.raises(InputError, match="The name of column 2 is a formula that has never"):
        read(workbook(data=[["a", "=1"], [1, 2]]), "t.xlsx")


@pytest.mark.parametrize("stored", [None, "><f>1</f><v>0</v>"], ids=["nothing", "a stand-in of 0"])
def test_a_formula_with_no_value_is_refused_where_it_is_used(read, stored):
    table = read(workbook(stored=stored, data=[["a", "b"], [1, 2], [3, "=1"]]), "t.xlsx")
    assert table["a"].numbers().tolist() == [1, 3]
    with pytest.raises(InputError, match="row 3, column 'b' is a formula that has never been"):
        table["b"].numbers()


@pytest.mark.parametrize(
    ("stored", "values", "message"),
    [
        ("><f>1</f><v>7</v>", [2, 7], None),
        (' t="str"><f>1</f><v></v>', [2], None),
        (' t="e"><f>1</f><v>#DIV/0!</v>', [2], "read as gaps, 1 in all. The first is in cell B3"),
    ],
    ids=["a number", "empty text", "an error"],
)
def test_a_formula_gives_its_stored_value(read, stored, values, message):
    table = read(workbook(stored=stored, data=[["a", "b"], [1, 2], [3, "=1"]]), "t.xlsx")
    assert table["b"].values == values
    assert [message in warning for warning in table.warnings] == ([True] if message else [])


@pytest.mark.parametrize(
    ("name", "text", "idle"),
    [("t.csv", "a,b\n1,2\n", ["sheet"]), ("t.jsonl", '{"a": 1}\n', ["sep", "header", "sheet"])],
)
def test_an_option_for_another_kind_of_file_is_named(name, text, idle, tmp_path):
    (tmp_path / name).write_text(text)
    options = ReadOptions(sep=",", header=1, encoding="utf-8", sheet="data")
    assert [said.split()[2] for said in as_table(tmp_path / name, options).warnings] == idle
