"""Packed files, Parquet, workbooks, encodings, and columns that are not used."""

import bz2
import csv
import json
import lzma
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import mlpfit
from helpers import close
from mlpfit import InputError

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {"town": ["Lille", "Lyon", "Nice"] * 20, "area": RNG.integers(20, 99, 60) + 0.5}
)
FRAME["y"] = FRAME.area * 2.25
CSV = FRAME.to_csv(index=False).encode()


def fit(table, **options):
    return mlpfit.fit_table(table, "y", hidden=[4], epochs=1, seed=0, **options).net


@pytest.fixture(scope="module")
def net():
    return fit(FRAME)


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def test_packed_text_is_read(net, tmp_path):
    (tmp_path / "t.csv.bz2").write_bytes(bz2.compress(CSV))
    (tmp_path / "t.csv.xz").write_bytes(lzma.compress(CSV))
    zipped(tmp_path / "t.csv.zip", {"data/": "", "data/t.csv": CSV, "__MACOSX/data/._t.csv": "x"})
    zipped(tmp_path / "t.zip", {"t.json": FRAME.to_json(orient="split")})
    for file in tmp_path.iterdir():
        assert fit(file) == net, file
        file.write_bytes(file.read_bytes()[:-30])
        with pytest.raises(InputError, match="damaged"):
            fit(file)
    with pytest.raises(InputError, match=r"has \['a.csv', 'b.csv'\], but must have just one"):
        fit(zipped(tmp_path / "two.zip", {"a.csv": CSV, "b.csv": CSV}))


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("% Made up.\n\n@RELATION parts\n@attribute y numeric\n@data\n1\n", "ARFF"),
        ("+1 1:0.5 3:-2e-3\n-1 2:7\n", "libsvm"),
    ],
)
def test_other_formats_are_named(content, name, tmp_path):
    (tmp_path / "t.txt").write_text(content)
    with pytest.raises(InputError, match=f"This is an? {name}"):
        fit(tmp_path / "t.txt")


@pytest.mark.parametrize(
    ("encoding", "towns", "given"),
    [
        ("cp1251", ["Казань", "Москва", "Омск"], False),
        ("koi8-r", ["Казань", "Москва", "Омск"], False),
        ("cp1253", ["Αθήνα", "Πάτρα", "Βόλος"], False),
        ("cp932", ["東京", "大阪", "札幌"], False),
        ("cp1252", ["Málaga", "São Paulo", "Tromsø"], False),
        ("cp1252", ["Málaga", "Madrid", "café"], False),
        ("cp866", ["Казань", "Москва", "Омск"], False),
        ("cp1250", ["Łódź", "Plzeň", "Győr"], True),
        ("cp1252", ["café", "thé", "eau"], True),
    ],
)
def test_an_encoding_is_found_or_given_once(encoding, towns, given, tmp_path):
    frame, file = FRAME.assign(town=towns * 20), tmp_path / "t.csv"
    frame.to_csv(file, index=False, encoding=encoding)
    found = mlpfit.Net.from_json(fit(file, encoding=encoding if given else None).to_json())
    close(found.predict(frame), fit(frame).predict(frame))
    for own in encoding, "utf-8":
        frame[:1].to_csv(file, index=False, encoding=own)
        close(found.predict(file), found.predict(frame[:1]))


def test_prices_that_were_decoded_wrongly_are_not_taken_for_labels():
    with pytest.raises(InputError, match="If the unit looks garbled, give encoding"):
        fit(FRAME.assign(area=[f"\N{CYRILLIC CAPITAL LETTER JE}{area}" for area in FRAME.area]))


@pytest.mark.parametrize("index_name", [None, "day"])
def test_parquet_gives_the_frame_that_was_saved_without_its_index(index_name, tmp_path):
    frame = FRAME.assign(
        zone=pd.Categorical([10, 20, 30, 40] * 15),
        month=pd.period_range("2015-01", periods=60, freq="M"),
        wait=pd.to_timedelta(RNG.integers(9999, size=60), "s"),
        band=pd.cut(FRAME.area, 2).astype(str),
        at=pd.date_range("2024-01-01", periods=60, freq="7h", tz="Asia/Tokyo"),
    ).set_index(pd.date_range("2021-03-01", periods=60, name=index_name))
    frame.to_parquet(tmp_path / "t.parquet")
    assert fit(tmp_path / "t.parquet") == fit(frame)
    if index_name:
        assert fit(tmp_path / "t.parquet", inputs=["day"]) == fit(
            frame.reset_index(), inputs=["day"]
        )


def test_the_sheet_with_the_target_is_read_and_errors_name_it(net, tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"zone": range(300), "km": 1.5}).to_excel(book, sheet_name="zones")
        FRAME.to_excel(book, sheet_name="flats", index=False)
    assert fit(tmp_path / "t.xlsx") == net
    close(net.predict(tmp_path / "t.xlsx"), net.predict(FRAME))
    with pytest.raises(InputError, match="sheet 'flats', row 2, column 'town'"):
        fit(tmp_path / "t.xlsx", weight="town")
    with pytest.raises(
        InputError, match=r"no column 'rent'.*sheet 'zones' of \['zones', 'flats'\]"
    ):
        mlpfit.fit_table(tmp_path / "t.xlsx", "rent")


def test_unused_columns_may_share_a_name_or_be_long(net, tmp_path):
    extra = pd.DataFrame({"note": ["word " * 30_000] + ["x"] * 59})
    frame, limit = pd.concat([FRAME, extra, extra], axis=1), csv.field_size_limit()
    frame.to_csv(tmp_path / "t.csv", index=False)
    arrow = pa.table([frame.iloc[:, i] for i in range(5)], names=list(frame))
    for table in frame, arrow, tmp_path / "t.csv":
        assert fit(table, ignore="note") == fit(table, inputs=["town", "area"]) == net
        close(net.predict(table), net.predict(FRAME))
        with pytest.raises(InputError, match="Two columns are called 'note'"):
            fit(table)
    assert csv.field_size_limit() == limit


def test_keys_that_are_not_read_cost_no_memory_in_other_rows(net, tmp_path):
    rows = [{"town": "Nice", "area": 50, f"tag_{i}": 1} for i in range(3000)]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    net.predict(tmp_path / "t.jsonl")  # The first call imports.
    tracemalloc.start()
    assert len(net.predict(tmp_path / "t.jsonl")) == len(net.predict(rows)) == 3000
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3000 * 3000
