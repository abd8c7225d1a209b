"""A file as people save it gives the net of a clean one, or says what is wrong and where."""

import json
from datetime import time

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import mlpfit
from helpers import close, javascript, numbers, shop
from mlpfit import InputError

ROWS = shop(60)
NAMES = list(ROWS[0])


def fit(table, target="price", **options):
    return mlpfit.fit_table(table, target, hidden=[4], epochs=1, seed=0, **options)


def text(sep=",", decimal=".", gap="", names=NAMES, cell=lambda value: value, rows=ROWS):
    def shown(value):
        written = str(value).replace(".", decimal) if isinstance(value, float) else str(value)
        return cell(gap if value is None else written)

    return "".join(sep.join(map(shown, row)) + "\n" for row in [names, *(r.values() for r in rows)])


def with_cell(row, name, value):
    return text(rows=[r | {name: value} if i == row else r for i, r in enumerate(ROWS)])


def saved(tmp_path, content, name="data.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


def assert_alike(net, clean):
    """They may differ in what they have stored of how their columns were written."""
    np.testing.assert_array_equal(numbers(net), numbers(clean))
    np.testing.assert_array_equal(net.predict(ROWS), clean.predict(ROWS))


@pytest.fixture(scope="module")
def clean():
    return fit(ROWS).net


SAVED = {
    "clean": text(),
    "semicolons and decimal commas": text(";", ","),
    "quoted decimal commas": text(",", ",", cell=lambda value: f'"{value}"'),
    "tabs": text("\t"),
    "bars": text("|"),
    "a sep line": "sep=;\r\n" + text(";", ","),
    "a byte-order mark": text().encode("utf-8-sig"),
    "Windows": text().replace("\n", "\r\n").encode("cp1252"),
    "UTF-16": text("\t").encode("utf-16"),
    "old Mac line ends": text().replace("\n", "\r"),
    "title rows": "Sales, as of May\nby town\n\n" + text(),
    "padded title rows": "Sales;;;;;\n;;;;;\n" + text(";", ","),
    "empty rows": text().replace("\n", "\n\n,,,,,\n", 3) + ",,,,,\n\n",
    "empty columns": "".join(f",{line},,\n" for line in text().splitlines()),
    "spaces": text(cell=lambda value: f" {value} "),
    "totals": text() + "Total,,,,,123456\n",
    "currency": text(rows=[row | {"price": f'"${row["price"]:,}"'} for row in ROWS]),
    **{f"gaps as {gap}": text(gap=gap) for gap in ("NA", "n/a", "NULL", "#N/A", "?", "-", "nan")},
}


@pytest.mark.filterwarnings(
    "ignore:Empty rows among", "ignore:.* holds totals", "ignore:.*no value"
)
@pytest.mark.parametrize("name", SAVED)
def test_ways_of_saving(tmp_path, clean, name):
    file = saved(tmp_path, SAVED[name])
    assert_alike(fit(file).net, clean)
    is_blank = np.isin(np.arange(63), [0, 2, 4]) if name == "empty rows" else np.zeros(60, bool)
    np.testing.assert_array_equal(clean.predict(file)[~is_blank], clean.predict(ROWS))


def test_frames_and_other_files(tmp_path, clean):
    frame, columns = pd.DataFrame(ROWS), {name: [row[name] for row in ROWS] for name in NAMES}
    frame.to_excel(tmp_path / "a.xlsx", index=False, startrow=2, startcol=1)
    frame.to_parquet(tmp_path / "a.parquet")
    for i, ending in enumerate(["\n", "\r\n", "\r"]):
        saved(tmp_path, ending.join(json.dumps(row, default=str) for row in ROWS), f"{i}.jsonl")
    typed = frame.astype({"sold": "datetime64[ns]"}).convert_dtypes()
    frames = [frame, typed, pl.DataFrame(ROWS), pl.LazyFrame(ROWS), pa.table(columns), columns]
    for table in [*frames, *tmp_path.iterdir()]:
        assert fit(table).net == clean, type(table)
        np.testing.assert_array_equal(clean.predict(table), clean.predict(ROWS))


def test_headers_match_in_any_case_and_spacing(tmp_path, clean):
    file = saved(tmp_path, text(names=[f" {name.upper()}" for name in NAMES]))
    np.testing.assert_array_equal(clean.predict(file), clean.predict(ROWS))
    np.testing.assert_array_equal(fit(file).net.predict(ROWS), clean.predict(ROWS))


def test_it_says_what_it_chose(tmp_path):
    notes = fit(saved(tmp_path, SAVED["padded title rows"])).notes
    assert (
        notes[0] == "Read with encoding utf-8, separator ';', decimal mark ',', header on line 3."
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_cell(4, "area", "about 50"), "line 6, column 'area' is 'about 50'"),
        (with_cell(4, "area", "50 m2"), "line 6, column 'area' is '50 m2'"),
        (with_cell(4, "area", "1e39"), "line 6, column 'area' .* float32"),
        (with_cell(4, "area", "inf"), "line 6, column 'area'"),
        (with_cell(9, "price", "sold"), "line 11, column 'price' is 'sold'"),
        (with_cell(4, "sold", "2023-02-30"), "line 6, column 'sold'"),
        (with_cell(4, "area", "12,5"), "Line 6 has 7 cells, but line 1 has 6"),
        (with_cell(4, "town", '"Nice'), "Line 6 opens a quote"),
        (text()[:-20], "Line 61 has"),
        (text(rows=[row | {"area": f"{row['area']} m2"} for row in ROWS]), "a number with a unit"),
        (text(names=["area", *NAMES[:-2], "price"]), "Two columns are called 'area'"),
        (text(names=[*NAMES[:-1], "prize"]), "no column 'price'. Is it 'prize'"),
        (text(rows=[]), "no rows"),
        ("", "empty"),
        (bytes(range(256)), "not text"),
    ],
    ids=lambda value: value[:40] if len(value) < 60 else "",
)
def test_faults_are_placed(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        fit(saved(tmp_path, content))


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.jsonl"])
def test_damaged_files(tmp_path, name):
    with pytest.raises(InputError, match=name):
        fit(saved(tmp_path, text(), name))


def test_what_is_ambiguous_is_asked(tmp_path):
    def fill(file, **options):
        net = fit(file, "y", **options).net
        return net.to_json()["mlpfit"]["inputs"]["columns"][0]["fill"]

    file = saved(tmp_path, "x;y\n" + "1,234;1\n1,234;2\n" * 5)
    with pytest.raises(InputError, match=r"line 2, column 'x'.*decimal"):
        fill(file)
    assert (fill(file, decimal=","), fill(file, decimal=".")) == (1.234, 1234)
    file = saved(tmp_path, "x,y\n" + "01/02/1970,1\n01/02/1970,2\n" * 5)
    with pytest.raises(InputError, match=r"line 2, column 'x'.*dayfirst"):
        fill(file)
    assert (fill(file, dayfirst=True), fill(file, dayfirst=False)) == (31, 1)


def test_overrides(tmp_path, clean):
    content = "a:b:c:d:e:f\n" + text(":", gap="unknown")
    options = {"sep": ":", "header": 2, "encoding": "cp850", "missing": "unknown"}
    net = fit(saved(tmp_path, content.encode("cp850")), **options).net
    np.testing.assert_array_equal(net.predict(ROWS), clean.predict(ROWS))


def test_added_gaps_match_as_numbers_and_stay_with_the_net(tmp_path, clean):
    marked = [row | {"age": -999.0 if row["age"] is None else float(row["age"])} for row in ROWS]
    for table in marked, pd.DataFrame(marked), saved(tmp_path, text(";", ",", rows=marked)):
        net = mlpfit.Net.from_json(fit(table, missing=["-999"]).net.to_json())
        np.testing.assert_array_equal(net.predict(table), clean.predict(ROWS))
    net.save(tmp_path / "net.mjs")
    (found,) = javascript("module.mjs", [{"file": tmp_path / "net.mjs", "x": marked}])
    close(found, clean.predict(ROWS), 1e-4)


@pytest.mark.parametrize("form", ["₹{}", "R$ {}", "USD {}", "{} CHF"])
def test_any_currency(tmp_path, clean, form):
    rows = [row | {"price": form.format(row["price"])} for row in ROWS]
    assert_alike(fit(saved(tmp_path, text(rows=rows))).net, clean)


def test_a_unit_on_most_cells_is_refused():
    rows = [row | {"area": f"{row['area']}{' kg' * (i % 5 > 0)}"} for i, row in enumerate(ROWS)]
    with pytest.raises(InputError, match="a number with a unit"):
        fit(rows)


@pytest.mark.parametrize("labels", [["1.1", "1.10", "1.2"], ["007", "01", "02"]])
def test_codes_that_look_like_numbers_stay_as_written(tmp_path, labels):
    file = saved(tmp_path, text(rows=[r | {"town": labels[i % 3]} for i, r in enumerate(ROWS)]))
    assert fit(file, "town", task="classification").net.classes == labels


def test_a_last_row_called_total_is_data_unless_it_adds_up(tmp_path):
    net = mlpfit.init([1, 1], inputs=["a"])
    assert len(net.predict(saved(tmp_path, "firm,a\nBP,1\nEni,2\nTotal,4\n"))) == 3
    with pytest.warns(UserWarning, match="line 4 holds totals"):
        assert len(net.predict(saved(tmp_path, "firm,a\nBP,1\nEni,2\nTotal,3\n"))) == 2
    assert len(net.predict(saved(tmp_path, "firm,a\nTotal,1\nEni,2\nTotal,3\n"))) == 3
    assert len(net.predict(saved(tmp_path, "firm,a,b\nBP,1,\nEni,2,3\nTotal,4,\n"))) == 3


def test_times_of_day_and_short_dotted_dates(tmp_path, clean):
    assert_alike(fit([row | {"sold": f"{row['sold']:%d.%m.%y}"} for row in ROWS]).net, clean)
    rows = [{"at": f"{i % 24}:{i:02}", "price": i % 24 + i / 60} for i in range(60)]
    net = fit(rows).net
    assert net.sizes[0] == 1
    close(net.predict({"at": time(6)}), net.predict([0.25]))
    net.save(tmp_path / "net.mjs")
    close(*javascript("module.mjs", [{"file": tmp_path / "net.mjs", "x": rows}]), net.predict(rows))


def test_the_encoding_is_reported(tmp_path):
    assert "cp1252" in fit(saved(tmp_path, text().encode("cp1252"))).notes[0]
