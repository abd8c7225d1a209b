"""What one column takes from the others."""

from mlpfit.tabular.reading.options import ReadOptions
from mlpfit.tabular.reading.sources import as_table


def test_another_column_shows_the_decimal_mark():
    assert as_table({"a": ["1,234"], "b": ["0,5"]})["a"].numbers() == [1.234]
    assert as_table({"a": ["1,234"], "b": ["0.5"]})["a"].numbers() == [1234]


def test_gaps_do_not_sway_the_decimal_mark():
    columns = {"a": ["1,250"] * 3, "b": ["-9.0", "-9.00", "0,5"]}
    assert as_table(columns, ReadOptions(missing=["-9"]))["a"].numbers()[0] == 1.25


def test_a_column_that_is_not_read_may_hold_lists():
    assert as_table([{"a": 1, "tags": ["x", "y"]}])["a"].numbers() == [1]
