import json
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from plotnine import data as real
from sklearn import datasets, metrics

import mlpfit
from helpers import close, numbers, random_net, shop
from mlpfit import InputError, fit_table
from mlpfit.sklearn import MLPClassifier
from mlpfit.tabular import blocks

ROWS = shop(400)
FRAME = pd.DataFrame(ROWS)
QUICK = {"hidden": [16], "epochs": 60, "seed": 0}
SET_ASIDE = QUICK | {"validation_split": 0.1}


@pytest.fixture(scope="module")
def result():
    return fit_table(FRAME, target="price", **SET_ASIDE)


@pytest.mark.slow
def test_the_defaults_on_real_tables():
    digits = datasets.load_digits(as_frame=True).frame
    for frame, target, least in (digits, "target", 0.97), (real.penguins, "species", 0.95):
        test = frame.iloc[::4]
        found = fit_table(frame.drop(test.index), target=target, seed=0)
        assert found.task == "classification"
        assert (found.net.predict_labels(test) == test[target]).mean() >= least


def test_scores_are_in_the_targets_units_on_rows_held_out(result):
    held_out = FRAME.iloc[result.validation_rows]
    predicted, mean = result.net.predict(held_out), FRAME.price.drop(held_out.index).mean()
    expected = {
        "rows": 40,
        "rmse": metrics.root_mean_squared_error(held_out.price, predicted),
        "mae": metrics.mean_absolute_error(held_out.price, predicted),
        "r2": metrics.r2_score(held_out.price, predicted),
        "baseline_rmse": metrics.root_mean_squared_error(held_out.price, [mean] * 40),
    }
    assert {key: result.scores[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert (result.task, result.scores["r2"] > 0.99) == ("regression", True)
    spread = FRAME.price.drop(held_out.index).std(ddof=0)
    assert (expected["rmse"] / spread) ** 2 == pytest.approx(
        min(result.history["val_loss"]), rel=0.01
    )


def test_the_encoding_is_saved_and_columns_are_matched_by_name(result, tmp_path):
    result.net.save(tmp_path / "net.json")
    net, expected = mlpfit.load(tmp_path / "net.json"), result.net.predict(FRAME)
    assert net == pickle.loads(pickle.dumps(net)) == fit_table(FRAME, "price", **SET_ASIDE).net
    np.testing.assert_array_equal(net.predict(FRAME.iloc[:, ::-1].assign(other="x")), expected)
    close(net.predict(ROWS[0]), expected[0])
    assert net.predict_records(ROWS[:1]) == [{"price": pytest.approx(expected[0, 0], rel=1e-5)}]
    assert net.predict(FRAME[:0]).shape == (0, 1)
    with pytest.raises(InputError, match="no column 'town'"):
        net.predict(FRAME.drop(columns="town"))


def test_an_unseen_category_and_a_new_gap_act_as_the_middle(result):
    def price(**changes):
        return result.net.predict(ROWS[0] | changes)[0]

    with pytest.warns(UserWarning, match="Unlike in training"):
        unseen, no_town, no_area = price(town="Oslo"), price(town=None), price(area=None)
    assert price(town="Köln") < unseen == no_town < price(town="Nice")
    assert no_area == pytest.approx(price(area=FRAME.area.drop(result.validation_rows).median()))


def test_a_numeric_table_gives_plain_mlpjson_of_raw_numbers(tmp_path):
    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(5e4, 1e3, 400), rng.normal(0, 1e-6, 400), np.full(400, 7.7)]
    y = x[:, 0] + 1e9 * x[:, 1]
    net = fit_table(dict(zip("abcy", [*x.T, y], strict=True)), "y", **QUICK).net
    net.save(tmp_path / "net.json", plain=True)
    first, last = json.loads((tmp_path / "net.json").read_text())["layers"]
    hidden = np.maximum(x @ np.reshape(first["w"], (16, 3)).T + first["b"], 0)
    assert metrics.r2_score(y, hidden @ last["w"] + last["b"]) > 0.99
    np.testing.assert_array_equal(net.predict(x * [1, 1, -1e6]), net.predict(x))


def test_a_column_that_float32_cannot_fold_keeps_an_offset(tmp_path):
    time = 1.7e9 + np.random.default_rng(0).uniform(-100, 100, 400)
    net = fit_table({"time": time, "y": time - 1.7e9}, "y", **QUICK).net
    net.save(tmp_path / "net.json")
    assert "layers" not in json.loads((tmp_path / "net.json").read_text())
    loaded = mlpfit.load(tmp_path / "net.json")
    trainer = mlpfit.Trainer(loaded)
    for predict in loaded.predict, trainer.predict:
        assert metrics.r2_score(time - 1.7e9, predict(time[:, None])) > 0.999
    assert trainer.evaluate(time[:, None], time - 1.7e9)["loss"] < 4
    with pytest.raises(InputError, match="'time'"):
        net.save(tmp_path / "net.json", plain=True)


@pytest.mark.filterwarnings("ignore:In 'y', letter case tells")
@pytest.mark.parametrize(
    ("values", "task", "classes"),
    [
        (["b", "a", "none"], None, ["a", "b", "none"]),
        (["hid", "hId", "Aa", "AA"], None, ["AA", "Aa", "hId", "hid"]),
        ([True, False], None, [False, True]),
        ([3, 1, 2], None, [1, 2, 3]),
        ([3, 1, 2], "regression", None),
        ([0.5, 1.5], None, None),
        ([0.5, 1.5], "classification", [0.5, 1.5]),
        (range(30), None, None),
    ],
)
def test_the_task(values, task, classes):
    table = {"x": np.linspace(0, 1, 60), "y": [values[i % len(values)] for i in range(60)]}
    found = fit_table(table, "y", task=task, hidden=[], epochs=0)
    assert found.net.classes == classes
    assert found.task == ("classification" if classes else "regression")
    assert found.task in repr(found).lower()


def test_classes_keep_their_shares_and_a_lone_row_is_trained_on():
    labels = np.array(["a"] * 160 + ["b"] * 40 + ["c"])
    table = {"x": np.linspace(0, 1, 201), "y": labels}
    for seed in range(5):
        found = fit_table(table, "y", hidden=[], epochs=0, validation_split=0.245, seed=seed)
        assert np.unique(labels[found.validation_rows], return_counts=True)[1].tolist() == [40, 10]


def test_several_targets():
    found = fit_table(FRAME, ["price", "area"], **QUICK)
    assert found.net.predict(FRAME).shape == (400, 2)
    assert {"price/r2", "area/baseline_rmse"} < set(found.scores)
    table = FRAME.assign(
        size=np.where(FRAME.area > 1000, "large", "small"), dear=FRAME.price > 4000
    )
    net = fit_table(table, ["size", "dear"], **QUICK).net
    assert (net.predict_labels(table) == table[["size", "dear"]]).to_numpy().mean() > 0.95
    close(net.predict_proba(table).sum(1), np.full(400, 2))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("CustomerId", np.arange(400) * 7),
        ("rownames", np.arange(400) * 3),
        ("order_no", np.arange(400) + 7001),
        ("name", [f"p{i}" for i in range(400)]),
    ],
)
def test_identifiers_are_left_out_unless_asked_for(result, name, values):
    table = FRAME.assign(**{name: values})
    with pytest.warns(UserWarning, match=f"'{name}' looks like an identifier"):
        assert fit_table(table, "price", **SET_ASIDE).net == result.net
    if name != "name":
        assert fit_table(table, "price", inputs=[name], hidden=[], epochs=0).net.inputs == [name]


def test_warnings_for_rows_with_no_target_and_for_merged_spellings():
    table = FRAME.assign(price=FRAME.price.mask(FRAME.index == 5))
    with pytest.warns(UserWarning, match="1 of 400 rows have no target.*Row 5"):
        fit_table(table, "price", **QUICK)
    with pytest.warns(UserWarning, match="'Nice' and 'NICE' are one label"):
        net = fit_table([*ROWS, ROWS[0] | {"town": "NICE"}], "town", hidden=[], epochs=0).net
    assert len(net.classes) == 3


@pytest.mark.filterwarnings("ignore:The net that was given may")
def test_continuing_starts_from_the_same_function_and_keeps_the_encoding(result):
    later = pd.DataFrame(shop(400, seed=1)).query("town != 'Nice'").iloc[:, ::-1]
    same = fit_table(later, net=result.net, epochs=0).net
    close(same.predict(FRAME), result.net.predict(FRAME), 1e-3)
    raised = later.assign(price=later.price + 2000)
    more = fit_table(raised, net=result.net, epochs=60, seed=0)
    assert more.scores["r2"] > 0.99
    for side in "inputs", "outputs":
        assert more.net.to_json()["mlpfit"][side] == result.net.to_json()["mlpfit"][side]


def test_a_net_with_no_names_takes_columns_in_order_and_keeps_foreign_keys():
    start = mlpfit.init([2, 16, 1], seed=0).to_json() | {"author": "bot"}
    found = fit_table(FRAME[["area", "lift", "price"]], "price", net=start, epochs=60, seed=0)
    assert (found.net.inputs, found.net.to_json()["author"]) == (["area", "lift"], "bot")
    assert found.scores["r2"] > 0.7


def test_a_net_with_no_usual_loss_for_classes_is_trained_with_the_callers():
    start = mlpfit.init([1, mlpfit.Dense(3, "softplus")], seed=0)
    table = FRAME[["area", "town"]]
    with pytest.raises(InputError, match="softplus cannot give these classes' chances"):
        fit_table(table, "town", net=start, epochs=1, seed=0)
    assert fit_table(table, "town", net=start, loss="mse", epochs=1, seed=0).history.epochs == 1


def test_a_callback_sees_a_net_that_takes_the_table():
    seen = []
    found = fit_table(
        FRAME, "price", callback=lambda s: seen.append(s.net) or s.epoch == 3, **SET_ASIDE
    )
    assert (found.history.stop_reason, len(seen)) == ("callback", 3)
    close(numbers(seen[found.history.best_epoch - 1]), numbers(found.net))


def test_a_second_table_of_the_same_shape_compiles_nothing(result, on_cpu, compilations):
    fit_table(FRAME, "price", **QUICK)
    compilations.clear()
    fit_table(FRAME[:300], "price", hidden=[16], epochs=9, lr=0.01, seed=5)
    assert not compilations


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": None}, "Give target"),
        ({"target": "sold"}, "must not be a date"),
        ({"target": ["price", "town"]}, "one net for each kind"),
        ({"target": "town", "task": "regression"}, "column 'town'"),
        ({"task": "regresion"}, "Did you mean 'regression'"),
        ({"task": "classification"}, "Classes must repeat"),
        ({"inputs": ["area", "price"]}, "'price' is in inputs"),
        ({"ignore": list(FRAME)[:-1]}, "no column to learn from"),
        ({"hidden": [0]}, r"hidden\[0\]"),
        ({"validation_split": 1}, "validation_split"),
        ({"net": mlpfit.init([2, 1])}, "2 inputs with no names"),
    ],
)
def test_bad_choices(options, message):
    with pytest.raises(InputError, match=message):
        fit_table(FRAME, **{"target": "price"} | options)


def test_views_and_plots_show_names_as_text():
    name = "<b>$x^$\x1b[2J"
    table = FRAME.rename(columns={"town": name}).replace("Nice", name)
    found = fit_table(table, name, hidden=[], epochs=2)
    sweep = mlpfit.fit_many([1, 1], [[0], [1]], [0, 1], lr=[0.1, 0.2], epochs=2)
    for shown in found, found.net, found.history, sweep:
        assert "<table>" in shown._repr_html_()
        assert "<b>" not in shown._repr_html_()
    assert "\x1b" not in repr(found) + found.net.summary()
    ax = found.plot()
    ax.figure.canvas.draw()
    assert ax.images[0].get_array().sum() == 40
    assert len(sweep.plot().lines) == 2


def test_a_row_of_a_frame_is_read_by_name(result):
    row = FRAME.iloc[5, ::-1]
    for predictor in result.net, mlpfit.Trainer(result.net):
        close(predictor.predict(row), result.net.predict(FRAME)[5])


def test_metrics_and_relative_losses_see_the_targets_own_units():
    found = fit_table(FRAME, "price", loss="msle", metrics=["mae", "r2"], lr=0.2, **SET_ASIDE)
    history, held_out = found.history, FRAME.iloc[found.validation_rows]
    msle = metrics.mean_squared_log_error(held_out.price, found.net.predict(held_out))
    best = [history[key][history.best_epoch - 1] for key in ("val_loss", "val_mae", "val_r2")]
    assert best == pytest.approx([msle, found.scores["mae"], found.scores["r2"]], rel=1e-2)
    assert found.scores["r2"] > 0.9


def test_metrics_are_in_raw_units_and_another_table_compiles_nothing(compilations):
    x = np.random.default_rng(0).normal(size=64)
    for factor in 1, 1000:
        compilations.clear()
        found = fit_table(
            {"x": x, "y": factor * x}, "y", metrics=["mae"], hidden=[], epochs=1, seed=0
        )
        assert found.history["val_mae"][0] == pytest.approx(found.scores["mae"], rel=1e-4)
    assert not compilations


def test_categories_take_little_more_than_one_float32_copy():
    rng, rows = np.random.default_rng(0), 20_000
    table = {f"c{j}": [f"k{v}" for v in rng.integers(0, 16, rows)] for j in range(64)}
    options = {"hidden": [], "epochs": 0, "validation_split": 0}
    tracemalloc.start()
    net = fit_table(table | {"y": rng.normal(size=rows)}, "y", **options).net
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert net.sizes[0] == 1024
    assert 4 < peak / (rows * 1024) < 6


@pytest.mark.parametrize("what", ["inputs", "outputs"])
def test_a_table_or_records_past_the_limit_are_refused(what, monkeypatch):
    monkeypatch.setitem(blocks.MAX_CELLS, what, 99)
    records = [{"input": {f"in{i}": 1}, "output": {f"out{i}": 1}} for i in range(10)]
    for table, target in (FRAME, "price"), (records, None):
        with pytest.raises(InputError, match=f"{what} are too many to hold"):
            fit_table(table, target)


def test_a_net_that_was_trained_on_frames_finds_their_columns_in_a_table():
    x = FRAME[["area", "lift"]].astype(float)
    y = pd.DataFrame({"price": FRAME.price, "tax": FRAME.price / 7})
    net = mlpfit.fit_net(random_net([2, 2]), x, y, lr=0.0, epochs=1)
    table = pd.concat([x, y], axis=1).iloc[:, ::-1]
    again = fit_table(table, ["tax", "price"], net=net, epochs=0).net
    close(again.predict(x), net.predict(x), 1e-3)


@pytest.mark.parametrize(("values", "task"), [(5, "regression"), (2, "classification")])
def test_a_loss_for_numbers_overrules_the_guess_that_they_are_classes(values, task):
    table = {"x": np.linspace(0, 1, 60) ** 2, "stars": np.arange(60) % values}
    assert fit_table(table, "stars", hidden=[], epochs=0).task == "classification"
    assert fit_table(table, "stars", loss="mae", hidden=[], epochs=0).task == task


@pytest.mark.parametrize("form", [[1, 3, 1], pd.Series({"Nice": 3})], ids=["list", "Series"])
def test_class_weight_takes_every_form_that_a_trainer_takes(form):
    def nets(class_weight):
        options = {"epochs": 2, "class_weight": class_weight}
        estimator = MLPClassifier([16], random_state=0, **options).fit(FRAME[["area"]], FRAME.town)
        return fit_table(FRAME, "town", **QUICK | options).net, estimator.net_

    assert nets(form) == nets({"Nice": 3}) != nets(None)


@pytest.mark.parametrize("form", [{1: 3}, pd.Series({1: 3})], ids=["dict", "Series"])
def test_a_key_of_class_weight_is_a_label_as_the_tables_cells_are_and_never_an_index(form):
    with pytest.raises(InputError, match="class_weight has 1, but the classes are"):
        fit_table(FRAME, "town", class_weight=form, **QUICK)
    with pytest.raises(InputError, match="class_weight has 1, but the classes are"):
        MLPClassifier([16], epochs=1, class_weight=form).fit(FRAME[["area"]], FRAME.town)


def test_patience_with_nothing_held_out_is_refused_in_the_tables_own_terms():
    with pytest.raises(InputError, match="patience watches held-out rows, but there are none"):
        fit_table(FRAME, "town", patience=2, validation_split=0, **QUICK)


@pytest.mark.parametrize(("spelling", "label"), [("+1", 1), ("1.00", 1), ("-1.0", -1)])
def test_class_weight_takes_a_number_as_the_table_may_spell_it(spelling, label):
    def net(class_weight):
        table = {"x": np.linspace(0, 1, 60), "y": [-1, 1] * 30}
        return fit_table(table, "y", hidden=[], epochs=1, seed=0, class_weight=class_weight).net

    assert net({spelling: 3}) == net({label: 3}) != net(None)
    with pytest.raises(InputError, match=r"class_weight\['.+'\] is -3"):
        net({spelling: -3})


@pytest.mark.parametrize(
    "option",
    [
        {"patience": -1},
        {"shuffle": "no"},
        {"log": 0},
        {"progress": "yes"},
        {"validation_split": 1},
        {"timeout": 0},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_as_a_trainer_does_and_before_any_pilot(option, calls):
    with pytest.raises(InputError) as of_trainer:
        mlpfit.Trainer(mlpfit.init([1, 1])).fit([[0], [1]], [0, 1], epochs=1, **option)
    with pytest.raises(InputError) as of_table:
        fit_table(FRAME, "price", **option)
    assert (str(of_table.value), calls) == (str(of_trainer.value), [])
