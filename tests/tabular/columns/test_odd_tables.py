"""What is odd or unlike training is read rightly or named, in a fit and after it."""

import re
import warnings
from datetime import date

import numpy as np
import pandas as pd
import pytest
from plotnine import data as real
from sklearn import datasets

import mlpfit
from helpers import close, javascript, shop
from mlpfit import InputError
from mlpfit.sklearn import MLPRegressor

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROWS = shop(60)
NOISE = np.random.default_rng(0).normal(size=60)


def fit(table, target="y", **options):
    """A fit that trains nothing and scores every row, with the warnings that it gave."""
    layers = {} if "net" in options else {"hidden": []}
    scoring = {} if "folds" in options else {"validation_split": 0}
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        result = mlpfit.fit_table(table, target, epochs=0, seed=0, **layers, **scoring, **options)
    return result, [str(warning.message) for warning in caught]


def net_for(table, target="y", **options):
    """A net with random weights that reads tables as one fitted to this table does."""
    net = fit(table, target, **options)[0].net
    return net.with_weights(mlpfit.init(net.sizes, seed=0))


def columns_of(net):
    return net.to_json()["mlpfit"]["inputs"]["columns"]


def rows_kept(table, **options):
    """Their numbers in the table. Folds score every row that is used."""
    return fit(table, folds=2, **options)[0].validation_rows.tolist()


def encoded(table, target, **options):
    net = net_for(table, target, **options)
    with warnings.catch_warnings(action="ignore"):
        return net.encode(table)


def warnings_of(table, target="y", **options):
    return fit(table, target, **options)[1]


def test_an_ambiguous_number_among_labels_is_a_label():
    net = net_for({"a": ["1,234", "b", "c", "d"] * 15, "y": NOISE})
    assert columns_of(net)[0]["levels"] == ["1,234", "b", "c", "d"]


# Unlike training


@pytest.fixture(scope="module")
def net():
    return net_for(ROWS, "price")


def test_one_warning_names_every_column_that_is_unlike_training(net):
    rows = [row | {"town": "Oslo", "age": None, "sold": "1999-01-01"} for row in ROWS]
    rows[3]["area"] = 1e6
    with pytest.warns(UserWarning, match="Unlike in training") as caught:
        net.predict(rows)
    (warning,) = caught
    assert warning.filename == __file__
    for part in (
        "in 1 of 60 rows (Row 3, has 1e+06)",
        "'town' has the unknown categories ['Oslo'] in 60 of 60 rows",
        "'sold' is far outside its range of 2021-",
        "'age' has only gaps",
    ):
        assert part in str(warning.message)


@pytest.mark.parametrize(
    "change", [{"age": None}, {"age": 90}, {"area": 0}, {"sold": "2027-01-01"}, {"town": "NICE"}]
)
def test_an_ordinary_row_gives_no_warning(net, change):
    assert np.isfinite(net.predict(ROWS[0] | change)).all()


def test_a_column_is_named_if_most_of_it_has_gaps(net):
    net.predict([row | {"area": None} for row in ROWS[:30]] + ROWS[30:])
    with pytest.warns(UserWarning, match="'area' has gaps in 31 of 60 rows"):
        net.predict([row | {"area": None} for row in ROWS[:31]] + ROWS[31:])


@pytest.mark.parametrize(("levels", "rare"), [(3, ""), (3, "abcdef"), (40, ""), (40, "abcdef")])
def test_an_unseen_value_is_named_unless_training_had_many_rare_ones(levels, rare):
    towns = [f"t{i % levels}" for i in range(240)]
    net = net_for({"town": [*towns, *rare], "y": np.resize(NOISE, 240 + len(rare))})
    is_named = levels == 3 or not rare
    for rows in [{"town": "t1."}], [{"town": town} for town in ["t1.", *towns]]:
        with warnings.catch_warnings(record=True, action="always") as caught:
            net.predict(rows)
        assert ["unknown categories ['t1.']" in str(w.message) for w in caught] == [True] * is_named


def test_booleans_as_pandas_writes_them_beside_gaps(net, tmp_path):
    rows, truths = ([ROWS[0] | {"lift": x} for x in xs] for xs in (["1.0", "0.0"], [True, False]))
    close(net.predict(rows), net.predict(truths))
    net.save(tmp_path / "net.mjs")
    (found,) = javascript("module.mjs", [{"file": tmp_path / "net.mjs", "x": rows}])
    close(found, net.predict(truths), 1e-4)


def test_the_names_that_are_asked_for_show_the_header(saved):
    rows = [f"{'xy'[i % 2]},{i * i % 97},{i * 37 % 101}" for i in range(30)]
    result, warned = fit(saved("town,10,90", *rows), "90")
    assert (result.net.inputs, result.scores["rows"], warned) == (["town", "10"], 30, [])
    assert len(result.net.predict(saved("town,10,90", *rows))) == 30
    with pytest.raises(InputError, match="The first row was read as data"):
        fit(saved("town,10,90", *rows), "95")
    with pytest.raises(InputError, match="If that is more than one column, give sep"):
        fit(saved("hours y", "1 100", "2 107"))


def test_one_odd_row_after_another_is_told_once(net):
    with warnings.catch_warnings(record=True, action="default") as caught:
        for area in 1e6, 2e6:
            net.predict(ROWS[0] | {"area": area})
    assert len(caught) == 1


@pytest.mark.parametrize("value", [250, -1])
def test_far_below_a_range_of_one_magnitude(value):
    with pytest.warns(UserWarning, match=r"'a' is far outside its range of 80000 to 1e\+06"):
        net_for({"a": [1e5, 9e5], "y": [0.5, 1.5]}).predict({"a": value})


def test_a_repeated_sentinel_is_refused_at_prediction_unless_the_fit_said_what_it_is():
    table = pd.DataFrame({"a": 20 + NOISE, "kind": ["p", "q"] * 30, "y": NOISE})
    later = table.drop(columns="y").assign(a=np.r_[[-999] * 3, table.a[3:]])
    quick = {"hidden": [], "epochs": 0}
    with pytest.raises(InputError, match="Row 0, column 'a': 3 of 60 rows have -999"):
        mlpfit.fit_table(table, "y", **quick).net.predict(later)
    as_gaps = mlpfit.fit_table(table, "y", missing=[-999], **quick).net
    assert as_gaps.encode(later)[0, 0] == pytest.approx(20, abs=1)
    as_real = mlpfit.fit_table(table, "y", missing=[], **quick).net
    estimator = MLPRegressor([2], epochs=1).fit(table.drop(columns="y"), table.y)
    for predictor in as_real, estimator:
        with pytest.warns(UserWarning, match="far outside"):
            assert len(predictor.predict(later)) == 60


def test_a_row_of_units_is_named(net, saved):
    file = saved("area,town,lift,sold,age", "-,name,-,-,-", "80,Nice,yes,2023-01-01,3")
    with pytest.warns(UserWarning, match="1 of 2 rows have no value for any input.*line 2"):
        net.predict(file)


def test_what_the_reader_left_out_is_told_by_any_net(saved):
    file = saved("firm,a", "x,1", "y,2", "Total,3")
    for net in net_for({"a": [1, 2], "y": [0.5, 1.5]}), mlpfit.init([1, 1], inputs=["a"]):
        with pytest.warns(UserWarning, match="line 4 holds totals"):
            assert len(net.predict(file)) == 2


def test_a_further_fit_widens_a_range_that_it_goes_far_beyond():
    net = net_for({"a": [1, 2], "y": [0.5, 1.5]})
    result, warned = fit({"a": [3, 500], "y": [0.5, 1.5]}, net=net)
    assert "'a' is far outside its range of 0.8 to 2.2" in warned[0]
    assert columns_of(result.net)[0]["range"] == [0.6, 600]
    nameless = net_for({"a": [3, 500], "y": [0.5, 1.5]}, net=mlpfit.init([1, 1]))
    assert columns_of(nameless)[0]["range"] == [2.5, 600]


@pytest.mark.parametrize("empty", [[None] * 60, np.full(60, np.nan)])
def test_a_column_that_was_empty_may_hold_text(tmp_path, empty):
    table = {"x": NOISE, "remark": empty, "y": 2 * NOISE}
    assert warnings_of(table) == ["The column 'remark' is empty, so it has no effect."]
    net, row = net_for(table), {"x": 1, "remark": "late"}
    close(net.predict(row), net.predict([1, 0]))
    net.save(tmp_path / "net.mjs")
    (found,) = javascript("module.mjs", [{"file": tmp_path / "net.mjs", "x": [row]}])
    close(found, net.predict([row]))


# Summaries and sentinels

DATA = [f"{'xy'[i % 2]},{i % 7},{i * 1.5}" for i in range(40)]


@pytest.mark.parametrize(
    ("rows", "lines"),
    [
        ([*DATA, "Summe,115,1170"], [42]),
        ([*DATA, ",115,1170"], [42]),
        ([*DATA, "Moyenne,2.88,29.25"], [42]),
        ([*DATA, "Total,115,1170", "Average,2.875,29.25"], [42, 43]),
        ([*DATA, "Median,3,29.25", "Count,40,40", "Sum,115,1170"], [42, 43, 44]),
        ([*DATA, "All,2.875,1170", "Source: us,,"], [42]),
        ([*DATA, "n,40,40", "mean,2.875,29.25", "25%,1,14.625", "max,6,58.5"], [42, 43, 44, 45]),
        (["All,115,1170", *DATA], [2]),
        ([*DATA[:20], "A,57,285", *DATA[20:], "B,58,885"], [22, 43]),
        (["Total x,57,285", *DATA[:20], "Total y,58,885", *DATA[20:]], [2, 23]),
        ([*DATA[:20], "x Average,2.85,14.25", *DATA[20:], "y Average,2.9,44.25"], [22, 43]),
        (["Mean,2.88,29.25", *DATA], [2]),
    ],
    ids=lambda value: value[-1] if isinstance(value[-1], str) else "",
)
def test_summary_rows_are_left_out(saved, rows, lines):
    places = "; ".join(f"t.csv, line {line}" for line in lines)
    (result, warned), (clean, _) = fit(saved("c,b,y", *rows)), fit(saved("c,b,y", *DATA))
    assert f"are left out: {places}." in warned[0]
    assert result.scores == pytest.approx(clean.scores, rel=1e-6)


@pytest.mark.parametrize("label", ["Subtotal", "s{} total", ""])
@pytest.mark.parametrize("least", [1, 3])
def test_any_number_of_subtotals_is_left_out(saved, label, least):
    rng, lines, kept = np.random.default_rng(0), [], []
    for shop_number in range(300):
        units = rng.integers(10, 200, rng.integers(least, 9))
        kept += range(len(lines), len(lines) + len(units))
        lines += [f"s{shop_number % 4},2024-01-{1 + u % 28},{u},{50 + 9 * u}" for u in units]
        lines += [f",{label.format(shop_number % 4)},{units.sum()},{(50 + 9 * units).sum()}"]
    file = saved("shop,day,units,y", *lines)
    assert rows_kept(file) == kept
    kinds = [column.get("kind", "number") for column in columns_of(net_for(file))]
    assert kinds == ["category", "date", "number"]


def test_subtotals_that_have_been_sorted_away_are_left_out(saved):
    assert len(rows_kept(saved("c,b,y", "Subtotal,57,285", "Subtotal,58,885", *DATA[::-3]))) == 14


@pytest.mark.parametrize("label", ["{} Total", "Total: {}", "{} Average"])
def test_summaries_that_name_their_group_are_found_in_any_order(saved, label):
    rng, lines, summaries = np.random.default_rng(0), [], []
    for region in "North", "North East", "South":
        units = rng.integers(10, 200, 20)
        lines += [f"{region},{u},{50 + 9 * u}" for u in units]
        of = np.mean if "Average" in label else np.sum
        summaries.append(f"{label.format(region)},{of(units)},{of(50 + 9 * units)}")
    mixed = rng.permutation(lines + summaries).tolist()
    kept = rows_kept(saved("region,units,y", *mixed))
    assert sorted(mixed[row] for row in kept) == sorted(lines)


def test_a_product_that_is_called_total_is_kept():
    rng = np.random.default_rng(0)
    table = {name: rng.integers(10, 200, 60) for name in ("units", "y")}
    table["product"] = rng.choice(["Paste", "Paste Total", "Brush"], 60)
    assert len(rows_kept(table)) == 60


def test_rows_are_numbered_as_they_were_given(saved):
    file = saved("c,b,y", "All,115,1170", ",,", *DATA)
    with pytest.warns(UserWarning, match="left out"):
        result = mlpfit.fit_table(file, "y", folds=[range(12)], hidden=[], epochs=0)
    assert result.validation_rows.tolist() == list(range(2, 12))
    assert result.scores["baseline_mae"] == pytest.approx(24.5 * 1.5 - 4.5 * 1.5)


def test_random_tables_lose_no_row():
    rng = np.random.default_rng(0)
    kinds = [
        lambda rows: rng.integers(0, 5, rows),
        lambda rows: rng.integers(-3, 4, rows) / 2,
        lambda rows: rng.normal(size=rows),
        lambda rows: rng.lognormal(0, 2, rows).round(1),
        np.arange,
    ]
    for i in range(150):
        rows, draw = rng.choice([60, 400]), kinds[i % 5]
        table = {name: draw(rows) for name in "yabcd"[: rng.integers(1, 6)]}
        table["grade"] = rng.choice(["Poor", "Average", "Total loss"], rows)
        table["note"] = rng.choice(["", "late"], rows)
        assert fit(table, task="regression")[0].scores["rows"] == rows


def test_a_last_row_may_sum_one_column_and_average_the_others(saved):
    rows = [f"{row},{i * i % 17}" for i, row in enumerate(DATA)]
    warned = warnings_of(saved("c,b,y,d", *rows, "Razem,2.875,1170,7.7"))
    assert "are left out: t.csv, line 42." in warned[-1]


def test_summary_rows_in_a_frame_and_at_prediction(saved):
    frame = pd.DataFrame({"a": NOISE + 5, "y": NOISE**2})
    frame.loc[60] = frame.mean()
    assert "are left out: Row 60." in warnings_of(frame)[0]
    with pytest.warns(UserWarning, match=r"get predictions too: t\.csv, line 62\."):
        net_for(frame[:60]).predict(saved(*frame.to_csv(index=False).splitlines()))


@pytest.mark.parametrize(
    "columns",
    [
        {"x": np.linspace(0, 1, 60), "y": np.linspace(0, 7, 60)},
        {"x": np.arange(60) % 4, "y": np.arange(60) % 4 * 100.5},
        {name: np.arange(60) % 12 * (i + 0.5) for i, name in enumerate("abcdy")},
        {"x": [1, 10, 100, 1000] * 15, "y": NOISE},
        {"x": [19, 29, 49, 99, 199, 999] * 10, "y": NOISE},
        {"x": [-5, -2.4, -2.3, -2.2, 0] * 12, "y": NOISE},
        {"x": [4.99, 5.99, 7.99, 9.99, 99.99] * 12, "y": [9, 19, 29, 49, 99, 999] * 10},
        {"x": [64, 128, 256, 32768] * 15, "y": np.logspace(18, 22, 60)},
        {"x": np.append(NOISE[1:] * 9 + 50, -99), "y": NOISE},
        {
            "x": ["Low", "Average", "High"] * 20,
            "a": [10, 20, 30] * 20,
            "b": [25, 45, 65] * 20,
            "y": NOISE,
        },
        {"x": [-200, 20, 25, 30] * 15, "y": NOISE},
        {"x": [0] * 9 + list(range(1970, 2021)), "y": NOISE},
        {"x": [1, 2, 5, 10, 50, 99] * 10, "y": NOISE},
        {"x": np.arange(60) % 9 - 1, "y": np.append(NOISE[5:] + 5, [20] * 5)},
        {"x": ["Poor", "Good", "Average", "Total loss"] * 15, "y": NOISE},
        {"x": ["Poor", "Average", "Good"] * 20, "y": [1, 2, 3] * 20, "z": [2, 4, 6] * 20},
        {"x": np.rint(2 * NOISE + 3), "y": np.where(NOISE > 0, np.exp(NOISE), 0)},
    ],
)
def test_regular_numbers_are_neither_summaries_nor_sentinels(columns):
    # A single net is still told of outliers, as in the column of years and zeros.
    assert [told for told in warnings_of(columns) if "a single net" not in told] == []


@pytest.mark.parametrize(
    ("usual", "sentinels", "named"),
    [
        (NOISE + 5, [-200] * 6, "6 of 66 rows have -200,"),
        (NOISE * 9, [-999], "-999,"),
        (NOISE * 9, [-99.9, 9999] * 3, "-99.9 and 9999,"),
        (NOISE * 1e4 + 5e4, [999999], "999999,"),
        (np.arange(60) % 5, [98, 99] * 3, "98 and 99,"),
        (np.arange(60) + 18, [999999999] * 3, "999999999,"),
        (np.arange(60) + 18, [777, 888, 999] * 3, "777 and 888 and 999,"),
        (np.full(60, 5), [-999] * 3, "-999,"),
        (NOISE, [1e20], "1e+20,"),
        (NOISE * 1e5 + 5e5, [-999], "-999,"),
        (NOISE * 30 + 100, [-999.25] * 2, "-999.25,"),
        (np.arange(60) % 6 + 1, [65535] * 2, "65535,"),
    ],
)
def test_a_sentinel_is_refused_until_missing_says_what_it_is(usual, sentinels, named):
    table = {"a": np.append(usual, sentinels), "b": np.resize(NOISE, 60 + len(sentinels))}
    for target in "ab":
        for missing in None, ["unknown"]:
            with pytest.raises(InputError, match=f"Row 60, column 'a': .*{re.escape(named)}"):
                fit(table, target, missing=missing)
    for missing in [], ["unknown", ""]:
        real_values = encoded(table, "b", missing=missing)
        np.testing.assert_array_equal(real_values[:, 0], np.float32(table["a"]))
    for own in table, table | {"a": np.float32(table["a"])}:
        flags = encoded(own, "b", missing=sentinels)[:, 1]
        assert flags.tolist() == [0] * 60 + [1] * len(sentinels)


def test_a_net_remembers_that_a_sentinel_is_real():
    table = {"a": np.append(NOISE, [-999] * 6), "y": np.append([9999] * 6, NOISE)}
    with pytest.warns(UserWarning, match="over 1% of the values are far"):
        net = mlpfit.fit_table(table, "y", missing=[], hidden=[], epochs=0).net
    assert mlpfit.evaluate(net, table)["rows"] == 66
    with pytest.raises(InputError, match="rows have -999"):
        mlpfit.evaluate(net_for({"a": NOISE, "y": NOISE}), table)


@pytest.mark.parametrize("sentinel", [date(1900, 1, 1), date(9999, 12, 31)])
@pytest.mark.parametrize("spell", [str, "{:%d.%m.%Y}".format, lambda day: day])
def test_a_date_may_be_a_sentinel(sentinel, spell):
    rows = [r | {"sold": spell(r["sold"] if i % 20 else sentinel)} for i, r in enumerate(ROWS)]
    with pytest.raises(InputError, match=f"'sold': 3 of 60 rows have {sentinel},"):
        fit(rows, "price")
    gaps = [row | {"sold": row["sold"] if i % 20 else None} for i, row in enumerate(ROWS)]
    found = encoded(rows, "price", missing=[str(sentinel)])
    np.testing.assert_array_equal(found, encoded(gaps, "price"))


def test_a_fit_gives_each_warning_once_and_as_a_note(saved):
    rows = (f"{i},{1e6 if i == 9 else i * i % 37}" for i in range(40))
    with pytest.warns(UserWarning, match="no target|count in full") as caught:
        result = mlpfit.fit_table(saved("a,y", *rows, "5,"), "y", hidden=[], epochs=0)
    assert len(caught) == 2
    assert [str(warning.message) for warning in caught] == result.notes[-3:-1]


def test_real_tables_give_no_warning():
    wine, diabetes = (
        load(as_frame=True).frame for load in (datasets.load_wine, datasets.load_diabetes)
    )
    for frame in wine, diabetes, real.mpg, real.economics, real.faithful:
        target = frame.select_dtypes("number").columns[-1]
        held_out = frame.iloc[::4]
        training = frame.drop(held_out.index)
        result, warned = fit(training, target)
        assert warned == []
        # A net keeps no category that is in fewer than five training rows.
        for name in frame.select_dtypes(exclude=["number", "datetime"]):
            held_out = held_out[training[name].value_counts()[held_out[name]].to_numpy() >= 5]
        assert len(result.net.predict(held_out)) == len(held_out)


# Labels and identifiers


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["0", "1", "0.0", "1.0"], (0, 1)),
        (["0", "1", "0.000e+00", "1.000e+00"], (0, 1)),
        (["1", "+1", "-1", "-1.00"], (-1, 1)),
        (["1", "1.0", "x", "y", "z", "w"], ("1", "w", "x", "y", "z")),
        (["1", "01", "2"], ("01", "1", "2")),
    ],
)
def test_spellings_of_a_whole_number_are_one_class(saved, labels, classes):
    rows = [f"{value},{labels[i % len(labels)]}" for i, value in enumerate(NOISE)]
    result, _ = fit(saved("a,y", *rows), task="classification")
    assert (tuple(result.net.classes), result.scores["rows"]) == (classes, 60)


@pytest.mark.parametrize("form", ["{n}-{a}QZX", "{n}{a}", "{n}-EU", "{n} {a}"])
def test_digits_then_letters_are_an_identifier(form):
    letters = [chr(65 + i % 26) + chr(65 + i // 26) for i in range(60)]
    ids = [form.format(n=1000 + 137 * i, a=a) for i, a in enumerate(letters)]
    assert net_for({"customer": ids, "a": NOISE, "y": NOISE**2}).inputs == ["a"]
