"""A net remembers the column names of the frames that it was fitted to."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from helpers import close, regression
from mlpfit import Dense, InputError, Net, Trainer, evaluate, fit_many, fit_net, fit_table, init

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X, Y = regression(40, inputs=3, outputs=2)
NET = init([3, 5, 2], seed=0)
FRAME, TARGETS = pd.DataFrame(X, columns=list("abc")), pd.DataFrame(Y, columns=list("uv"))
SHUFFLED = FRAME[list("cab")]


def fitted(x=FRAME, y=TARGETS):
    trainer = Trainer(NET, seed=0)
    trainer.fit(x, y, epochs=1)
    return trainer


def stepped():
    trainer = Trainer(NET, seed=0)
    trainer.step(FRAME, TARGETS)
    return trainer.net


@pytest.mark.parametrize(
    "fit",
    [
        lambda: fitted(pl.from_pandas(FRAME)).net,
        lambda: fitted([FRAME[:9], SHUFFLED[9:]], [Y[:9], Y[9:]]).net,
        lambda: fitted({"x": FRAME, "y": Y}, None).net,
        stepped,
        lambda: Net.from_json(fit_net(NET.to_json(), FRAME, Y, lr=0.1, epochs=1)),
        lambda: pickle.loads(pickle.dumps(fit_many(NET, FRAME, Y, epochs=1)[0])),
    ],
    ids=["polars", "shards", "fields", "step", "fit_net", "fit_many"],
)
def test_the_same_names_in_another_order_are_matched(fit):
    net = fit()
    assert net.inputs == ["a", "b", "c"]
    wider = SHUFFLED.assign(note="text")
    for x in SHUFFLED, wider, pl.from_pandas(wider), pa.Table.from_pandas(wider), [SHUFFLED]:
        close(net.predict(x), net.predict(X))
    close(net.predict(SHUFFLED.iloc[0]), net.predict(X[0]))
    close(net.predict(wider.to_dict("records")), net.predict(X))


def test_later_fits_and_validation_match_both_sides():
    by_name, by_order = fitted(), fitted(X, Y)
    swapped = SHUFFLED, TARGETS[["v", "u"]]
    history = by_name.fit(*swapped, epochs=2, validation_data=swapped)
    assert history == by_order.fit(X, Y, epochs=2, validation_data=(X, Y))
    assert by_name.evaluate(*swapped) == by_order.evaluate(X, Y)
    assert by_name.net.to_json()["layers"] == by_order.net.to_json()["layers"]


RENAMED = FRAME.rename(columns={"b": "B "})
KEYED = init([3, 5, 2], seed=0, inputs=list("abc"), outputs=list("uv"))


@pytest.mark.parametrize(
    "use",
    [
        lambda trainer: trainer.predict(RENAMED),
        lambda trainer: trainer.net.encode(pl.from_pandas(RENAMED)),
        lambda trainer: trainer.net.predict(pa.Table.from_pandas(RENAMED)),
        lambda trainer: trainer.net.predict(RENAMED.iloc[0]),
        lambda trainer: trainer.net.predict([RENAMED.iloc[0], RENAMED.iloc[1]]),
        lambda trainer: trainer.net.with_scaling(RENAMED.mean(), 1),
        lambda trainer: trainer.fit([FRAME, RENAMED], [Y, Y], epochs=1),
        lambda trainer: trainer.fit(X, Y, epochs=1, validation_data=(RENAMED, Y)),
        lambda trainer: trainer.step(RENAMED, Y),
        lambda trainer: trainer.step_many([FRAME, RENAMED], [Y, Y]),
        lambda trainer: fit_many(trainer.net, RENAMED, Y, epochs=1),
    ],
)
def test_a_frame_that_lacks_a_name_is_refused_with_the_nearest(use):
    with pytest.raises(InputError, match=r"no column 'b'\. Is it 'B '\?"):
        use(fitted())


def test_so_is_a_frame_of_targets_and_a_table_to_fit_or_score():
    trainer, table = fitted(), FRAME.join(TARGETS)
    with pytest.raises(InputError, match=r"y has no column 'v'\. Is it 'V'"):
        trainer.evaluate(FRAME, TARGETS.rename(columns={"v": "V"}))
    with pytest.raises(InputError, match="no column 'b'"):
        evaluate(trainer.net, table.rename(columns={"b": "other"}))
    with pytest.raises(InputError, match="no column 'u'"):
        fit_table(table.rename(columns={"u": "w"}), ["v", "w"], net=trainer.net)


def test_columns_that_are_only_numbered_go_by_position(tmp_path):
    net, table = fitted().net, np.hstack([X, Y])
    close(net.predict(pd.DataFrame(X)), net.predict(X))
    np.savetxt(tmp_path / "bare.csv", table, delimiter=",")
    found = evaluate(net, tmp_path / "bare.csv", ["column 4", "column 5"], header=0)
    close(found["column 4/mae"], np.abs(net.predict(X) - Y)[:, 0].mean())


@pytest.mark.parametrize(
    "form", [lambda x: x, lambda x: x.to_dict("list"), lambda x: x.iloc[0], lambda x: [x, x]]
)
def test_only_dict_rows_may_lack_a_name_from_init(form):
    with pytest.raises(InputError, match="no column 'b'"):
        KEYED.predict(form(FRAME[["a", "c"]]))


def test_one_column_cannot_serve_two_names():
    with pytest.raises(InputError, match="no column 'A'"):
        init([2, 1], inputs=["a", "A"]).predict(FRAME)


def test_shards_and_rows_are_matched_for_every_kind_of_names():
    of_table = fit_table(FRAME.join(TARGETS), ["u", "v"], hidden=[], epochs=0).net
    labelled = SHUFFLED.set_axis([f"row {i}" for i in range(40)])
    shards = [labelled[:9], labelled[9:]], [TARGETS[["v", "u"]][:9], TARGETS[9:]]
    for net in KEYED, of_table:
        expected = net.predict(X)
        close(Trainer(net).evaluate(*shards)["loss"], np.square(expected - Y).mean())
        for rows in [row for _, row in labelled.iterrows()], list(labelled.itertuples()):
            close(net.predict(rows), expected)
            close(net.predict(rows[0]), expected[0])


def test_the_index_of_a_column_of_targets_is_no_names():
    values, actions = pd.Series(Y[:, 0], [f"row {i}" for i in range(40)]), np.zeros(40, int)
    trainer = fitted()
    expected = trainer.evaluate(X, Y[:, 0], action=actions)
    assert trainer.evaluate(X, values, action=actions) == expected
    assert trainer.evaluate([X[:9], X[9:]], [values[:9], values[9:]], action=actions) == expected


@pytest.mark.parametrize("columns", [None, ["a", "a", "b"]])
def test_names_that_tell_no_columns_apart_are_not_kept(columns):
    assert "mlpfit" not in fitted(pd.DataFrame(X, columns=columns), Y).net.to_json()


def test_a_refused_step_leaves_no_names():
    trainer = Trainer(NET)
    with pytest.raises(ValueError, match="finite"):
        trainer.step(FRAME * np.inf, Y)
    assert trainer.net == NET


@pytest.mark.parametrize(
    "labels", [[2019, 2020, 2021], ["a", "b", 0], [("p", 1), ("p", 2), ("q", 1)]], ids=str
)
def test_labels_need_not_be_text(labels):
    frame = FRAME.set_axis(pd.Index(labels), axis=1)
    net = fitted(frame).net
    close(net.predict(frame.iloc[:, [2, 0, 1]]), net.predict(X))
    close(net.predict(frame.iloc[0, [2, 0, 1]]), net.predict(X[0]))


def test_rows_of_a_frame_are_matched_too():
    net = fitted().net
    for rows in [row for _, row in SHUFFLED.iterrows()], list(SHUFFLED.itertuples()):
        close(net.predict(rows), net.predict(X))
        close(Trainer(net).predict(rows), net.predict(X))


def test_an_array_at_the_head_of_a_list_does_not_hide_the_names_behind_it():
    shards = [X[:9], FRAME[9:20], SHUFFLED[20:]]
    of_shards = fitted(shards, Y).net
    assert of_shards.inputs == ["a", "b", "c"]
    close(of_shards.predict(X), fitted(X, Y).predict(X))
    for net in of_shards, KEYED:
        for predict in net.predict, Trainer(net).predict:
            close(predict([X[0], SHUFFLED.iloc[1]]), net.predict(X[:2]))
            close(predict(shards), net.predict(X))


@pytest.mark.parametrize(
    "x",
    [
        [pd.DataFrame(X[:9]), FRAME[9:20], SHUFFLED[20:]],
        [(SHUFFLED if i % 2 else FRAME).iloc[i] for i in range(40)],
        [*FRAME[:9].itertuples(index=False), *SHUFFLED[9:].itertuples(index=False)],
    ],
    ids=["a numbered shard first", "series", "named tuples"],
)
def test_the_first_names_in_a_list_put_the_rest_in_order(x):
    net = fitted(x, Y).net
    close(net.predict(SHUFFLED), fitted(X, Y).predict(X))


def test_records_go_by_the_names_of_an_earlier_frame():
    sides = zip(SHUFFLED.to_dict("records"), TARGETS[["v", "u"]].to_dict("records"), strict=True)
    records = [{"input": x, "output": y} for x, y in sides]
    by_records, by_arrays = fitted(), fitted()
    by_records.fit(records, epochs=1)
    by_arrays.fit(X, Y, epochs=1)
    close(by_records.predict(X), by_arrays.predict(X))
    with pytest.raises(InputError, match="no column 'a'"):
        fitted().fit([{"input": {"p": 1, "q": 2, "r": 3}, "output": [0, 1]}], epochs=1)


def test_a_column_of_values_for_actions_is_none_of_the_outputs():
    values, actions = pd.DataFrame({"value": Y[:, 0]}), np.zeros(40, int)
    trainer = fitted()
    expected = np.mean((trainer.predict(X)[:, 0] - Y[:, 0]) ** 2)
    close(trainer.evaluate(FRAME, values, action=actions)["loss"], expected)


def test_a_sweep_gives_a_new_net_the_names_of_the_others():
    sweep = fit_many([NET, fitted().net], SHUFFLED, Y, epochs=0)
    assert [net.inputs for net in sweep] == [list("abc")] * 2


@pytest.mark.parametrize(
    ("loss", "outputs"), [("sparse_categorical_crossentropy", 2), ("binary_crossentropy", 1)]
)
def test_a_table_classifier_is_given_its_labels_under_any_loss(loss, outputs):
    table = FRAME.assign(kind=1 + (X[:, 0] > 0))
    start = init([3, Dense(outputs, "softmax" if outputs > 1 else "sigmoid")], seed=0)
    net = fit_table(table, "kind", net=start, epochs=3, seed=0).net
    chances = net.predict_proba(table)[np.arange(40), table.kind - 1]
    for rows in table.kind > 0, table.kind == 1:
        for y in table[rows], table.kind[rows]:
            found = Trainer(net, loss=loss).evaluate(table[rows], y)
            close(found["loss"], -np.log(chances[rows]).mean())


def test_logits_as_targets_of_a_table_classifier_are_refused():
    net = fit_table(FRAME.assign(kind=X[:, 0] > 0), "kind", hidden=[], epochs=0).net
    with pytest.raises(InputError, match="To train its logits"):
        Trainer(net).evaluate(X, np.full((40, 2), 3.0))
