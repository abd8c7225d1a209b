"""Each way to write a date gives the right day, and what only resembles a date gives none."""

import locale
import shutil
import subprocess
from collections import namedtuple
from datetime import UTC, date, datetime, time, timedelta, timezone

import numpy as np
import pytest

import mlpfit
from helpers import python
from mlpfit.tabular.reading import dates

NEW_YEARS_EVE = 20088
"""2024-12-31: 55 years of 365 days after 1970, and 14 leap days, less one."""
HOUR = 3600
DAY = 24 * HOUR
Days = namedtuple("Days", "day_first month_first year_first")


def days(value):
    written = dates.parse(value)
    return Days(*(written.days(order) if written else np.nan for order in dates.ORDERS))


@pytest.mark.parametrize(
    "value",
    [
        "2024-12-31",
        "2024/12/31",
        "2024.12.31",
        "31 Dec 2024",
        "31-DEC-24",
        "31 Dec. 2024",
        "31 december 2024",
        "31 decembre 2024",
        "December 31, 2024",
        "Dec. 31 24",
        "٢٠٢٤-١٢-٣١",
        date(2024, 12, 31),
        datetime(2024, 12, 31),
        datetime(2024, 12, 31, 2, tzinfo=timezone(timedelta(hours=2))),
    ],
)
def test_ways_to_write_one_day(value):
    assert days(value)[:2] == (NEW_YEARS_EVE, NEW_YEARS_EVE)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1970-1-2", 1),
        ("1 Sept 1970", 243),
        ("Sept. 1, 1970", 243),
        ("1 Januar 1970", 0),
        ("29 Feb 1972", 789),
        ("01.01.68", 98 * 365 + 24),
        ("0001-01-01", -719162),
        *((month, 31) for month in ["1970-02", "1970/2", "1970M02", "02/1970", "02.1970"]),
        *((month, 31) for month in ["Feb 1970", "February 1970", "Feb-70", "1970-Feb"]),
        *((quarter, 90) for quarter in ["1970Q2", "1970-Q2", "Q2 1970"]),
        ("1970-W02", 4),
    ],
)
def test_other_days(text, expected):
    assert days(text)[:2] == (expected, expected)


@pytest.mark.parametrize(("name", "month"), [("Marec", 3), ("Junij", 6), ("Septembar", 9)])
def test_months_of_other_languages_that_start_as_in_english(name, month):
    assert days(f"12 {name} 2020") == days(f"2020-{month}-12")
    assert np.isfinite(days(f"2020-{month}-12")).all()


def test_every_month_by_name():
    names = "January February March April May June July August September October November December"
    starts = [0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334]
    for name, start in zip(names.split(), starts, strict=True):
        assert days(f"1 {name} 1970") == days(f"{name[:3]} 1, 70") == (start, start, start)


@pytest.mark.parametrize(
    ("text", "day_first", "month_first"),
    [
        ("01/02/1970", 31, 1),
        ("1-2-70", 31, 1),
        ("2.1.1970", 1, 31),
        ("31.12.69", -1, np.nan),
        ("13/01/1970", 12, np.nan),
        ("1/13/70 12:00", np.nan, 12.5),
    ],
)
def test_both_orders_are_read(text, day_first, month_first):
    found = days(text)
    np.testing.assert_equal([found.day_first, found.month_first], [day_first, month_first])


@pytest.mark.parametrize(
    ("text", "year_first"),
    [
        ("24-12-31", NEW_YEARS_EVE),
        ("24/12/31 12:00", NEW_YEARS_EVE + 0.5),
        ("24.12.31", NEW_YEARS_EVE),
        ("31.12.2024", np.nan),
        ("31-Dec-24", NEW_YEARS_EVE),
        ("1/12/24", np.nan),
        ("01/02/2024", np.nan),
    ],
)
def test_two_digits_may_be_a_year_that_comes_first(text, year_first):
    np.testing.assert_equal(days(text).year_first, year_first)


@pytest.mark.parametrize(
    ("clock", "seconds"),
    [
        ("8:00", 8 * HOUR),
        ("08:01:02", 8 * HOUR + 62),
        ("08:00:00.25", 8 * HOUR + 0.25),
        ("00:00:00.9999999", 1),
        ("23:59:60", DAY),
        ("8:00 am", 8 * HOUR),
        ("8:00PM", 20 * HOUR),
        ("12:30 am", HOUR / 2),
        ("12:00 pm", 12 * HOUR),
        ("13:00 pm", 13 * HOUR),
        ("08:00Z", 8 * HOUR),
        ("08:00 UTC", 8 * HOUR),
        ("08:00+02", 6 * HOUR),
        ("08:00 -0530", 13.5 * HOUR),
        ("1:00:00 am +02:00", -HOUR),
    ],
)
def test_times_alone_and_after_a_date(clock, seconds):
    assert days(clock).day_first == seconds / DAY
    for start in "2024-12-31T", "31.12.24 ", "Dec 31, 2024, ":
        assert days(start + clock).day_first == (NEW_YEARS_EVE * DAY + seconds) / DAY


def test_time_objects():
    assert days(time(6)) == days(time(6, tzinfo=UTC)) == (0.25, 0.25, 0.25)


@pytest.mark.parametrize(
    "value",
    [
        "12 Market 20",
        "Mayor 3, 2020",
        "1 Decimal 10",
        "1 Ma 2020",
        "2023-02-29",
        "2024-13-01",
        "2024-13",
        "1234-05",
        "2024Q5",
        "2024-12/31",
        "2024-12-311",
        "1.2.10",
        "20241231",
        "2024-12-31 or so",
        "2024-12-31 25:00",
        "8:60",
        "8:00:61",
        "13:00 am",
        "25:00 pm",
        "8:00+25:00",
        "8:00-05:75",
        "2024-12-31T08:00+0160",
        20088,
    ],
)
def test_what_is_no_date(value):
    assert np.isnan(days(value)).all()


@pytest.fixture
def german(tmp_path, monkeypatch):
    """A locale with other names for months, and no am or pm."""
    name = "de_DE.ISO-8859-1"
    if shutil.which("localedef"):
        command = ["localedef", "-i", "de_DE", "-f", "ISO-8859-1", tmp_path / name]
        subprocess.run(command, capture_output=True, check=False)
        monkeypatch.setenv("LOCPATH", str(tmp_path))
    before = locale.setlocale(locale.LC_TIME)
    try:
        locale.setlocale(locale.LC_TIME, name)
    except locale.Error:
        pytest.skip("there is no German locale")
    yield
    monkeypatch.undo()
    locale.setlocale(locale.LC_TIME, before)


@pytest.mark.usefixtures("german")
def test_the_locale_changes_nothing():
    assert days("31 Dec 2024 6:00 pm").day_first == NEW_YEARS_EVE + 0.75
    assert np.isnan(days("31 Dez 2024")).all()


def test_dict_rows_need_no_pandas(tmp_path):
    table = {"sold": [date(2024, 1, 1 + i) for i in range(20)], "y": np.sin(np.arange(20))}
    mlpfit.fit_table(table, "y", hidden=[], epochs=0).net.save(tmp_path / "net.json")
    code = """
        import sys
        sys.modules["pandas"] = sys.modules["dateutil"] = None
        import mlpfit
        print(mlpfit.load(sys.argv[1]).encode([{"sold": "31 Dec 2024"}])[0, 0])
    """
    assert float(python(code, tmp_path / "net.json")) == NEW_YEARS_EVE
