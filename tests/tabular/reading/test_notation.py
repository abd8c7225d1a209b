"""How a column is written is settled once, stored, and used in Python and JavaScript alike."""

from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pytest

import mlpfit
from helpers import DATA, javascript
from mlpfit import InputError

pytestmark = pytest.mark.filterwarnings("ignore:Unlike in training")
REFUSED = None
DAYS = [date(2023, 1, 1) + timedelta(9 * i) for i in range(60)]
HOURS = pd.date_range("2024-01-01", periods=60, freq="101h")
BIRTHS = [date(1940 + i, 3, 15) for i in range(60)]


def days(*moment):
    return (datetime(*moment) - datetime(1970, 1, 1)) / timedelta(1)


def fit(table, **options):
    options = {"hidden": [], "epochs": 0, "validation_split": 0} | options
    return mlpfit.Net.from_json(mlpfit.fit_table(table, "y", **options).net.to_json())


def reader(cells, **options):
    """A net that is fitted to a column of these cells, and gives the number that it reads."""
    frame = pd.DataFrame({"a": cells}) if hasattr(cells, "dtype") else {"a": list(cells)}
    frame["y"] = np.sin(np.arange(len(cells)))
    net = fit(frame, **options)
    return net.with_weights(mlpfit.Net(net.layers, [(np.eye(net.sizes[0], 1), [0])]))


def spelt(values, form):
    return [form.format(value) for value in values]


CASES = {
    "commas": (["1.234,5", "0,5"], {}, {"1.250": 1250, "1,250": 1.25, "1.5": 1.5, "(2,5 €)": -2.5}),
    "given commas": ([1, 2], {"decimal": ","}, {"1.250": 1250, "1,250": 1.25}),
    "points": (["1,234.5", "0.5"], {}, {"1.250": 1.25, "1,250": 1250, "1,5": 1.5}),
    "given points": ([1, 2], {"decimal": "."}, {"1.250": 1.25, "1,250": 1250}),
    "no mark": ([0, 3000], {}, {"1.250": 1.25, "1,250": REFUSED, "1,250.0": 1250, "$7": 7}),
    "bare": ([20, 40], {}, {"40%": REFUSED, "1:30:00": REFUSED, "40": 40}),
    "percentages": (["20%", "45.5%"], {}, {"40%": 0.4, 0.4: 0.4, 40: REFUSED, "$1": REFUSED}),
    "dollars": (["$20", "$45"], {}, {"$7": 7, 7: 7, "€7": REFUSED}),
    "durations": (
        [timedelta(hours=3), timedelta(days=4)],
        {},
        {"76:05:06": 273906, "3 days 04:05:06": 273906, "3 days, 4:05:06": 273906, 90: 90}
        | {"-1 days +23:00:00": -3600, "P3DT4H5M6S": 273906, "2 days": 172800, "45:30": REFUSED},
    ),
    "short durations": (["1:02:03", "23:00:00"], {}, {"36:00:00": 1.5, "1 days 06:00:00": 1.25}),
    "laps": (["1:23.456", "1:31.5"], {}, {"2:00.25": 120.25, "P1D": 86400, "1.00:00:01": 86401}),
    "day first": (
        spelt(DAYS, "{:%d/%m/%Y}"),
        {},
        {
            "01/07/2024": days(2024, 7, 1),
            "1.7.2024": days(2024, 7, 1),
            "2024-01-07": days(2024, 1, 7),
        }
        | {"01/07/24 6:00 pm": days(2024, 7, 1, 18), "07/25/2024": days(2024, 7, 25)},
    ),
    "month first": (spelt(DAYS, "{:%m/%d/%y}"), {}, {"01/07/2024": days(2024, 1, 7)}),
    "given day first": (DAYS, {"dayfirst": True}, {"01/07/2024": days(2024, 7, 1)}),
    "given month first": (
        ["01.02.2024", "03.04.2024"],
        {"dayfirst": False},
        {"01.07.2024": days(2024, 1, 7)},
    ),
    "given year first": (
        ["24-01-10", "24-02-15"],
        {"dayfirst": False},
        {"24-03-01": days(2024, 3, 1)},
    ),
    "no order": (
        DAYS,
        {},
        {"01/07/2024": REFUSED, "31/12/24": REFUSED, "2023-02-30": REFUSED, "2024-W53": REFUSED}
        | {
            "01.07.2024": days(2024, 7, 1),
            "Sept. 1, 2024": days(2024, 9, 1),
            "3/3/2024": days(2024, 3, 3),
        },
    ),
    "months": (
        spelt(DAYS, "{:%Y-%m}"),
        {},
        dict.fromkeys(
            ["2024-07", "07/2024", "Jul/2024", "July, 2024", "Jul-24", "2024Q3", "2024-W27"],
            days(2024, 7, 1),
        ),
    ),
    "short years": (spelt(BIRTHS, "{:%d-%b-%y}"), {}, {"15-Mar-55": days(1955, 3, 15)}),
    "long years": (BIRTHS, {}, {"15-Mar-45": days(1945, 3, 15), "15-Mar-05": days(2005, 3, 15)}),
    "no zone": (
        HOURS,
        {},
        {"2024-07-01 08:00": days(2024, 7, 1, 8), "2024-07-01T08:00Z": days(2024, 7, 1, 8)}
        | {"2024-07-01T08:00+02:00": REFUSED},
    ),
    "an offset": (
        spelt(HOURS, "{:%Y-%m-%dT%H:%M}-05:30"),
        {},
        {"2024-07-01 08:00": days(2024, 7, 1, 13, 30), "2024-07-01T08:00Z": days(2024, 7, 1, 8)},
    ),
    "a zone": (
        HOURS.tz_localize("UTC").tz_convert("Europe/Paris"),
        {},
        {"2024-07-01 08:00": days(2024, 7, 1, 6), "2024-01-01 08:00": days(2024, 1, 1, 7)}
        | {
            "2024-10-27 02:30": days(2024, 10, 27, 0, 30),
            "2024-03-31 12:00": days(2024, 3, 31, 10),
        },
    ),
    "several offsets": (
        ["2024-01-01T08:00+01:00", "2024-07-01T08:00+02:00"],
        {},
        {"2024-07-01 08:00": REFUSED, "2024-07-01 08:00+03": days(2024, 7, 1, 5)},
    ),
}


@pytest.mark.parametrize(("cells", "options", "expected"), CASES.values(), ids=CASES)
def test_a_cell_is_read_as_training_settled(cells, options, expected, tmp_path):
    net = reader(cells, **options)
    net.save(tmp_path / "net.mjs")
    jobs = [{"file": tmp_path / "net.mjs", "x": {"a": cell}} for cell in expected]
    for (cell, value), found in zip(expected.items(), javascript("module.mjs", jobs), strict=True):
        if value is REFUSED:
            with pytest.raises(InputError, match="column 'a'"):
                net.predict({"a": cell})
            assert '"a" is' in found["error"], cell
        else:
            assert [net.encode({"a": cell})[0], *found] == pytest.approx([value] * 2, 2e-7), cell


def test_every_kind_of_frame_keeps_its_zone():
    paris = HOURS.tz_localize("UTC").tz_convert("Europe/Paris")
    y = np.sin(np.arange(60))
    objects = [moment.to_pydatetime().astimezone(ZoneInfo("Europe/Paris")) for moment in paris]
    zoned = pl.Series(objects).dt.convert_time_zone("Europe/Paris")  # Older polars makes it UTC.
    for table in pl.DataFrame({"a": zoned, "y": y}), {"a": objects, "y": y}:
        net = fit(table)
        for local in {"a": "2024-07-01 08:00"}, pd.DataFrame({"a": [datetime(2024, 7, 1, 8)]}):
            assert net.encode(local).flat[0] == np.float32(days(2024, 7, 1, 6))
    with pytest.raises(InputError, match="in the zone Europe/Paris, but the times of training had"):
        reader(HOURS).predict(pd.DataFrame({"a": paris}))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/03"] * 3, "may be 2003-02-01 or 2003-01-02. Give dayfirst"),
        (["24-01-10", "24-02-15", "24-03-20"], "may be 2010-01-24 or 2024-01-10"),
        ([f"15-Mar-{year}" for year in range(35, 55)], "may be in 1935 or in 2035"),
        ([f"15-Mar-{year:02}" for year in range(100)], "Write the years with four digits"),
        ([*spelt(range(1, 30), "{}.250"), "1,5"], "Row 29, column 'a' is '1,5'"),
        ([*spelt(range(1, 30), "{},365"), "12,5"], "may be 1365 or 1.365|'12,5'"),
        (["1.250 €", "950 €", "2.400 €"], "may be 1.25 or 1250"),
        ([f"Jan-{day:02}" for day in range(1, 29)], "may end in a day or a year"),
        ([f"{month:02}/24" for month in range(1, 13)], "month with its year or with its day"),
        (["59:30", "1:02:03", "58:10", "57:00"], "'1:02:03'"),
    ],
)
def test_what_training_cannot_settle_is_refused(cells, message):
    with pytest.raises(InputError, match=message):
        reader(cells)


def test_an_option_wins_over_the_cells():
    with pytest.raises(InputError, match=r"'31\.12\.2024'"):
        reader(["01.02.2024", "31.12.2024"], dayfirst=False)
    with pytest.raises(InputError, match=r"'1\.5'"):
        reader(["1.5", *spelt(range(30), "{},5")], decimal=",")


def test_one_odd_cell_does_not_overrule_training_but_a_whole_column_does():
    net = reader(spelt(DAYS, "{:%d/%m/%Y}"))
    with pytest.raises(InputError, match="Row 3, column 'a' is '07/25/2024'"):
        net.predict({"a": ["01/07/2024", "02/07/2024", "03/07/2024", "07/25/2024"]})
    with pytest.raises(InputError, match="Row 1, column 'a' is '07/25/2024'"):
        net.predict({"a": ["01/07/2024", "07/25/2024"]})
    with pytest.raises(InputError, match="column 'a'"):
        reader([1, 2], decimal=".").predict({"a": ["1,250", "12,5"]})
    assert (net.encode({"a": spelt(DAYS, "{:%m/%d/%Y}")}) == net.encode({"a": DAYS})).all()


@pytest.mark.parametrize(
    ("sep", "neighbours", "value"),
    [
        (",", ["7", "7"], 1.25),
        (",", ['"1,2"', "7"], REFUSED),
        (",", ['"1,2"', "0.5"], 1.25),
        (",", ['"1,2"', '"0,5"'], 1250),
        (";", ["7", "7"], REFUSED),
        (";", ["0,5", "7"], 1250),
        (";", ["1.2", "7"], REFUSED),
        (";", ["1.2", "0,5"], 1250),
        (";", ["1.2", "0.5"], 1.25),
    ],
)
def test_no_single_neighbour_overrules_how_a_file_is_written(saved, sep, neighbours, value):
    rows = [sep.join([f"{i + 1}.250", *neighbours, str(i * i)]) for i in range(20)]
    file = saved(sep.join("abcy"), *rows)
    if value is REFUSED:
        with pytest.raises(InputError, match=r"line 2, column 'a' is '1\.250', which may be"):
            fit(file)
    else:
        net = fit(file)
        assert net.encode(file)[0, 0] == value
        assert net.encode(saved(sep.join("abc"), sep.join(["1.250", "7", "7"])))[0, 0] == value


@pytest.mark.parametrize("unused", [{"ignore": "b"}, {"categorical": "b"}, {"inputs": "a"}])
def test_only_columns_used_as_numbers_have_a_say(saved, unused):
    file = saved("a,b,y", *(f'{1 + i}.250,"1,{i % 2}",{i * i}' for i in range(20)))
    assert fit(file, **unused).encode(file)[0, 0] == 1.25


def test_a_file_that_is_written_in_another_way_than_training_is_not_misread(saved):
    net = fit(saved("a;b;c;y", *(f"{i},5;{i},5;0,{i};{i * i}" for i in range(20))))
    assert net.encode(saved("a,b,c", "1.25,0.5,0.5"))[0, 0] == 1.25
    with pytest.raises(InputError, match=r"may be 1\.25 or 1250"):
        net.encode(saved("a,b,c", "1.250,0.5,0.5"))


def test_a_file_has_no_bare_number_for_a_duration(tmp_path):
    waits = pd.to_timedelta(np.arange(60), "h")
    pd.DataFrame({"a": waits}).to_excel(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="but training had durations"):
        reader(waits).predict(tmp_path / "t.xlsx")


def test_a_target_is_read_as_in_training():
    net = fit({"a": [1, 2] * 5, "y": ["1.000,5", "1.499,5"] * 5})
    assert mlpfit.evaluate(net, {"a": [1], "y": ["1.250"]})["mae"] == 0


def test_a_range_settles_nothing_but_stops_a_reading_that_is_far_outside():
    with pytest.raises(InputError, match=r"may be 1\.25 or 1250"):
        reader([1100, 40_000]).predict({"a": "1.250"})
    assert reader(["1,5", "2,5"]).encode({"a": "1.250"}) == [1250]


def test_an_older_net_reads_as_it_did():
    net = mlpfit.load(DATA / "stored" / "levels-v2.json")
    assert net.encode({"shop": "s1", "area": "350%"})[-1] == 3.5


def test_seasons_are_no_months_and_periods_are():
    assert reader(["2010-11", "2011-12"] * 5).sizes[0] == 2
    months = pd.period_range("2015-01", periods=60, freq="M")
    assert reader(months).encode({"a": months[:1]})[0, 0] == days(2015, 1, 1)
