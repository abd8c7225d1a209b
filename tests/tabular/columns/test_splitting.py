"""Which rows are held out, and that nothing is learnt from them."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import mlpfit
from helpers import shop
from mlpfit import InputError, fit_table
from mlpfit.tabular.columns import splitting
from mlpfit.tabular.columns.data import read_data
from mlpfit.tabular.columns.roles import ColumnOptions
from mlpfit.tabular.reading.options import ReadOptions
from mlpfit.training.runner import Runner

FRAME = pd.DataFrame(shop(400)).assign(firm=[f"f{i**2 % 41}" for i in range(400)], share=1.0)
UNTRAINED = {"hidden": [], "epochs": 0, "seed": 0}
QUICK = {"hidden": [16], "epochs": 60, "seed": 0}


def folds_of(table, number, **roles):
    data = read_data(table, ReadOptions(), ColumnOptions(target="price", **roles), None)
    return splitting.scoring_folds(data, number, seed=0)


def test_groups_are_held_out_whole_and_are_no_input():
    result = fit_table(FRAME, "price", group="firm", **UNTRAINED)
    held_out = FRAME.firm.iloc[result.validation_rows]
    assert 20 <= len(held_out) <= 60
    assert not set(held_out) & set(FRAME.firm.drop(held_out.index))
    assert "firm" not in result.net.inputs
    folds = folds_of(FRAME, 4, group="firm")
    assert sorted(np.concatenate([fold.validation for fold in folds])) == list(range(400))
    for training, validation in folds:
        assert not set(FRAME.firm[training]) & set(FRAME.firm[validation])
        assert 80 <= len(validation) <= 120


def test_a_class_that_only_the_latest_rows_have_is_learnt():
    table = pd.DataFrame({"day": range(400), "kind": ["old", "new"] * 180 + ["newest"] * 40})
    result = fit_table(table, "kind", time="day", **QUICK)
    assert (result.scores["accuracy"], result.net.predict_labels({"day": 395})) == (0, "newest")


def test_unseen_groups_show_what_a_random_split_hides():
    rng = np.random.default_rng(0)
    firm = np.arange(400) % 10
    table = {"firm": firm, "staff": firm + 0.5, "y": rng.normal(size=10)[firm]}
    options = {"task": "regression", "inputs": ["staff"], "folds": 2, "epochs": 30, "seed": 0}
    assert fit_table(table, "y", **options).scores["r2"] > 0.9
    assert fit_table(table, "y", group="firm", **options).scores["r2"] < 0.2


@pytest.mark.parametrize("as_given", [lambda day: day, str, lambda day: day.toordinal()])
def test_only_later_rows_are_held_out(as_given):
    table = FRAME.assign(sold=FRAME.sold.map(as_given))
    held_out = fit_table(table, "price", time="sold", **UNTRAINED).validation_rows
    assert 38 <= len(held_out) <= 42
    assert FRAME.sold[held_out].min() > FRAME.sold.drop(held_out).max()
    folds = folds_of(table, 3, time="sold")
    assert [round(len(fold.training), -2) for fold in folds] == [100, 200, 300]
    for training, validation in folds:
        assert FRAME.sold[validation].min() > FRAME.sold[training].max()


def test_folds_score_every_row_by_a_net_that_has_not_seen_it():
    halves = np.arange(200), np.arange(200, 400)
    result = fit_table(FRAME, "price", folds=[halves, halves[::-1]], **UNTRAINED)
    means = [FRAME.price[half].mean() for half in halves]
    expected = metrics.root_mean_squared_error(FRAME.price, np.repeat(means[::-1], 200))
    assert (result.scores["rows"], len(result.validation_rows)) == (400, 400)
    assert result.scores["rmse"] == pytest.approx(expected, rel=1e-6)
    assert result.net.predict(FRAME)[0, 0] == pytest.approx(FRAME.price.mean())


def test_what_scores_cannot_show_is_said():
    rare = fit_table(FRAME.assign(y=FRAME.index < 2), "y", **UNTRAINED)
    assert "No scored row is of [True]" in repr(rare)
    listed = fit_table(FRAME, "price", group="firm", folds=[range(50)], **UNTRAINED)
    assert "Whole groups" not in repr(listed)


def test_folds_share_a_timeout(monkeypatch):
    given = []

    def spy(*arguments, member=Runner.member, **options):
        given.append(options["timeout"])
        return member(*arguments, **options)

    monkeypatch.setattr(Runner, "member", spy)
    fit_table(FRAME, "price", folds=3, timeout=4000, **UNTRAINED)
    assert sum(given) == pytest.approx(4000, rel=0.1)


def test_a_validation_table_is_scored_and_all_rows_are_trained_on(tmp_path):
    other = pd.DataFrame(shop(50, seed=1))
    other.iloc[:, ::-1].to_csv(tmp_path / "other.csv", index=False)
    table = FRAME.drop(columns=["firm", "share"])
    result = fit_table(table, "price", validation=tmp_path / "other.csv", **QUICK)
    assert result.net == fit_table(table, "price", validation=other, **QUICK).net
    assert result.scores["r2"] == pytest.approx(
        metrics.r2_score(other.price, result.net.predict(other))
    )
    guess = metrics.mean_absolute_error(other.price, [FRAME.price.mean()] * 50)
    assert result.scores["baseline_mae"] == pytest.approx(guess)
    assert (result.scores["rows"], len(result.validation_rows)) == (50, 0)


def test_nothing_is_learnt_from_the_rows_held_out():
    table = FRAME.assign(firm=[f"f{i % 30}" for i in range(400)])
    first = fit_table(table, "price", epochs=0, validation_split=0.1, seed=0)
    changed = table.copy()
    changed.loc[first.validation_rows, ["area", "age", "price"]] *= 3
    changed.loc[first.validation_rows, ["town", "firm"]] = "new"
    second = fit_table(changed, "price", epochs=0, validation_split=0.1, seed=0)
    assert second.net == first.net
    assert second.scores["rmse"] > 2 * first.scores["rmse"]


def test_a_level_does_not_give_away_the_target_of_its_own_row():
    """With five rows a level, means that had the row's own target would correlate by 0.77."""
    rng = np.random.default_rng(0)
    y = np.repeat(rng.normal(size=200), 5) + rng.normal(size=1000)
    table = pd.DataFrame({"code": pd.Categorical(np.arange(1000) // 5), "price": y})
    data = read_data(table, ReadOptions(), ColumnOptions(target="price"), None)
    split = splitting.encode_split(data, splitting.hold_out(data, 0, 0), seed=0)
    trained_on, shipped = (
        np.corrcoef(own.x[np.arange(1000)][:, -1], y)[0, 1]
        for own in (split.training, split.scored)
    )
    assert 0.5 < trained_on < 0.66
    assert shipped > 0.74


@pytest.mark.parametrize("option", ["group", "time", "weight"])
def test_a_named_column_that_is_absent_or_lacks_a_value_is_refused(option):
    with pytest.raises(InputError, match=f"{option} must name a column.*'shares'"):
        fit_table(FRAME, "price", **{option: "shares"})
    with pytest.raises(InputError, match=r"Row 3.*'age'"):
        fit_table(FRAME, "price", **{option: "age"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": "share"}, "2 different groups or more, but 'share' has 1"),
        ({"group": "town", "folds": 4}, "'town' has 3. That would leave a fold empty"),
        ({"time": "share"}, "2 different times"),
        ({"time": "town"}, "dates or numbers"),
        ({"weight": "town"}, "'town'"),
        ({"weight": np.ones(400)}, "the name of one column"),
        ({"group": "firm", "time": "sold"}, "not both"),
        ({"folds": 3, "validation_split": 0.2}, "not both"),
        ({"folds": 1}, "folds"),
        ({"folds": 401}, "only 400 rows"),
        ({"folds": 3, "patience": 2}, "patience"),
        ({"folds": [([0, 1], [1, 2])]}, "both trains and validates on row 1"),
        ({"validation": FRAME.drop(columns="town")}, "validation.*'town'"),
        ({"class_weight": "balanced"}, "with classes"),
        ({"target": "town", "class_weight": {"Oslo": 2}}, "'Oslo', but the classes"),
        ({"target": "town", "class_weight": "even"}, "balanced"),
        ({"dropout": 1}, "dropout"),
        ({"weight_decay": 0.1, "optimizer": "sgd"}, "adamw"),
    ],
)
def test_bad_ways_to_validate_or_weigh(options, message):
    with pytest.raises(InputError, match=message):
        fit_table(FRAME, **{"target": "price", **UNTRAINED} | options)


@pytest.mark.parametrize(("weights", "message"), [(-1.0, "0 or more"), (0.0, "are all 0")])
def test_weights_that_mean_nothing_are_refused(weights, message):
    with pytest.raises(InputError, match=message):
        mlpfit.fit_table(FRAME.assign(share=weights), "price", weight="share")


@pytest.mark.parametrize("role", ["time", "group"])
@pytest.mark.parametrize("patience", [None, 30])
def test_the_shipped_net_has_learnt_from_the_rows_that_were_scored(role, patience):
    period = np.arange(400) // 40
    table = pd.DataFrame({"period": period, "shop": [f"s{i}" for i in period]})
    table["price"] = np.random.default_rng(0).permutation(10)[period] ** 2 + 0.5
    result = fit_table(
        table, "price", inputs="shop", patience=patience, **{role: "period"}, **QUICK
    )
    assert (len(result.validation_rows), "val_loss" in result.history) == (40, True)
    epochs = result.history.best_epoch if patience else 60
    options = QUICK | {"epochs": epochs, "validation_split": 0}
    assert result.net == fit_table(table, "price", inputs="shop", **options).net
    low, high = result.net.predict_interval({"shop": "s0"})
    assert low < high


def test_rows_that_a_net_may_have_seen_do_not_test_it():
    table = FRAME.drop(columns=["firm", "share"])
    trained = fit_table(table, "price", **QUICK).net
    for options in {"seed": 1}, {"seed": 0, "time": "sold"}:
        with pytest.warns(UserWarning, match="scores are those of training rows"):
            result = fit_table(table, net=trained, epochs=1, **options)
        assert "scored on 400 training rows" in repr(result)
        assert len(result.validation_rows) == 0
        with pytest.raises(InputError, match="no held-out errors"):
            result.net.predict_interval(table)
    with pytest.raises(InputError, match="folds cannot score it"):
        fit_table(table, net=trained, folds=2, epochs=0)


@pytest.mark.parametrize("rows", [400, 30])
def test_a_validation_table_of_training_rows_does_not_test_a_net(rows):
    with pytest.warns(UserWarning, match="rows of validation are also in the table"):
        result = fit_table(FRAME, "price", validation=FRAME.sample(rows, random_state=0), **QUICK)
    assert f"scored on {rows} training rows" in repr(result)
    with pytest.raises(InputError, match="no held-out errors"):
        result.net.predict_interval(FRAME)


@pytest.mark.parametrize("values", [2, 7, 12])
def test_new_rows_that_equal_training_rows_by_chance_do(values):
    rng = np.random.default_rng(0)
    table, other = (dict(zip("aby", rng.integers(0, values, (3, 343)), strict=True)) for _ in "12")
    result = fit_table(table, "y", task="regression", validation=other, **UNTRAINED)
    assert "scored on 343 validation rows" in repr(result)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("target", ["price", "town"])
def test_rows_that_a_net_has_not_seen_do(target):
    table = FRAME.drop(columns=["firm", "share"])
    first = fit_table(table, target, validation_split=0.1, **QUICK)
    more = fit_table(table, net=first.net.to_json(), epochs=1, seed=0)
    np.testing.assert_array_equal(more.validation_rows, first.validation_rows)
    other = fit_table(table, net=first.net, epochs=1, validation=shop(50, seed=1))
    assert "scored on 50 validation rows" in repr(other)
    fresh = fit_table(table[["area", "price"]], "price", net=mlpfit.init([1, 1], seed=0), epochs=1)
    assert len(fresh.validation_rows) == 40


@pytest.mark.parametrize("options", [{}, {"validation_split": 0.3, "hidden": [64]}], ids=str)
def test_copies_of_rows_cannot_make_noise_look_learnt(options):
    rng = np.random.default_rng(0)
    once = pd.DataFrame(rng.normal(size=(120, 6)), columns=list("abcdef"))
    once["y"] = rng.choice(["no", "yes"], 120)
    result = fit_table(pd.concat([once] * 4, ignore_index=True), "y", seed=0, **options)
    assert "360 rows are copies" in " ".join(result.notes)
    assert set(np.bincount(result.validation_rows % 120)) <= {0, 4}
    assert result.scores["accuracy"] < 0.7


@pytest.mark.parametrize("has_few_values", [True, False])
def test_rows_that_are_equal_by_chance_or_measured_again_are_no_copies(has_few_values):
    rng = np.random.default_rng(0)
    x = rng.integers(4, size=(400, 3)) if has_few_values else rng.normal(size=(100, 3)).repeat(4, 0)
    y = x.sum(1) + (0.5 if has_few_values else rng.normal(size=400))
    result = fit_table(pd.DataFrame(x, columns=list("abc")).assign(y=y), "y", hidden=[], epochs=0)
    assert "copies" not in " ".join(result.notes)
