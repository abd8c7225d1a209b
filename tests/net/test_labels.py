"""A classifier is trained on the labels that were meant."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.neural_network import MLPClassifier

import mlpfit
from helpers import classification, numbers, random_net
from mlpfit import Dense, InputError, Net, Trainer
from mlpfit.training.feed.labels import read

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore::sklearn.exceptions.ConvergenceWarning"
)
X, PLACES = classification(60)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
LOW = PLACES < 2
"""Without the top class, the labels 1 and 2 could be indices too."""
SPARSE = "sparse_categorical_crossentropy"


def imported(labels):
    return Net.from_sklearn(MLPClassifier((4,), max_iter=20, random_state=0).fit(FRAME, labels))


def from_a_table(labels):
    return mlpfit.fit_table(FRAME.assign(grade=labels), "grade", hidden=[4], epochs=0, seed=0).net


def loss_of(net, y, loss=SPARSE):
    return Trainer(net, loss=loss).evaluate(X[LOW], y)["loss"]


def by_hand(net, places):
    return pytest.approx(-np.log(net.predict_proba(X[LOW])[np.arange(LOW.sum()), places]).mean())


@pytest.mark.parametrize(
    "form",
    [
        lambda y: pd.Series(y, name="grade"),
        lambda y: pl.Series("grade", y),
        lambda y: pd.DataFrame({"grade": y}),
        lambda y: {"grade": y},
    ],
)
@pytest.mark.parametrize("make", [imported, from_a_table])
def test_a_named_column_holds_labels(make, form):
    net = make(PLACES + 1)
    assert loss_of(net, form(PLACES[LOW] + 1)) == by_hand(net, PLACES[LOW])


@pytest.mark.parametrize("form", [np.array, list, pd.Series, pl.Series, pd.Categorical])
def test_text_is_labels_in_any_column(form):
    words = np.array(["low", "middle", "top"])[PLACES]
    net = imported(words)
    assert loss_of(net, form(words[LOW].tolist())) == by_hand(net, PLACES[LOW])
    with pytest.raises(InputError, match=r"'lo'.*the net's classes"):
        loss_of(net, form(["lo", *words[LOW][1:].tolist()]))


@pytest.mark.parametrize(
    "form", [np.array, list, pd.Series, pl.Series, pd.Categorical, lambda y: np.float32(y)[:, None]]
)
@pytest.mark.parametrize("loss", [SPARSE, "categorical_crossentropy"])
def test_numbers_are_labels_where_the_classes_are_numbers(loss, form):
    net = imported(PLACES + 1)
    assert loss_of(net, form(PLACES[LOW] + 1), loss) == by_hand(net, PLACES[LOW])
    with pytest.raises(InputError, match=r"y\[\d+\].* is 0.*classes are \[1, 2, 3\]"):
        loss_of(net, form(PLACES[LOW]), loss)


def with_classes(classes, outputs=3):
    data = random_net([3, outputs]).to_json()
    targets = {"targets": [{"name": "grade", "classes": classes}]}
    return Net.from_json(data | {"mlpfit": {"version": 1, "outputs": targets}})


@pytest.mark.parametrize(
    ("classes", "labels"),
    [
        ([2, 1, 0], [2, 1, 0]),
        (["1", "2", "3+"], [1, 2, 3]),
        ([0.1, 0.7, 1], np.float32([0.1, 0.7, 1])),
        ([2**60 + 1, 2**60, 5], [2**60 + 1, 2**60, 5]),
        (["low", "middle", "top"], [0, 1, 2]),
    ],
    ids=["unsorted", "text", "fractions", "large", "indices of words"],
)
def test_other_kinds_of_classes(classes, labels):
    net = with_classes(classes)
    assert loss_of(net, np.take(labels, PLACES[LOW])) == by_hand(net, PLACES[LOW])


def test_the_names_of_outputs_are_classes_to_the_sparse_loss():
    net = random_net([3, Dense(3, "softmax")], outputs=["1", "2", "3"])
    for y in PLACES[LOW] + 1, (PLACES[LOW] + 1).astype(str):
        assert loss_of(net, y) == by_hand(net, PLACES[LOW])


def test_the_labels_of_a_lone_output():
    net, places = with_classes([1, 2], outputs=1), PLACES[LOW]
    assert loss_of(net, places + 1, "binary_crossentropy") == by_hand(net, places)
    with pytest.raises(InputError, match=r"is 0, but the net's classes are \[1, 2\]"):
        loss_of(net, places, "binary_crossentropy")
    with pytest.raises(InputError, match="has 2, which is neither a class"):
        loss_of(with_classes([0, 1], outputs=1), places + 1, "mse")


def test_every_way_of_training_reads_labels(tmp_path):
    def mapped(y, name):
        np.save(tmp_path / name, y)
        return np.load(tmp_path / name, mmap_mode="r")

    def trained(first):
        """With the labels `first`, `first + 1` and so on. From 0 they are indices."""
        net, y = with_classes([first, first + 1, first + 2]), PLACES + first
        trainer, xs, ys = Trainer(net, loss=SPARSE, seed=0), [X[:30], X[30:]], [y[:30], y[30:]]
        files = [mapped(part, f"{first} {i}.npy") for i, part in enumerate(ys)]
        weights = {first: 1, str(first + 1): 2, first + 2.0: 5}
        histories = [
            trainer.fit(xs, ys, epochs=1, validation_data=(X, y), class_weight=weights),
            trainer.fit(X, files, epochs=1, class_weight=pd.Series(weights).iloc[::-1]),
            trainer.fit({"x": X, "y": y}, epochs=1, class_weight=[1, 2, 5]),
        ]
        trainer.step(X[:30], y[:30])
        trainer.step_many(np.stack(xs), np.stack(ys))
        trainer.step_many(np.stack(xs), [pd.DataFrame({"grade": part}) for part in ys])
        member = mlpfit.fit_many(net, X, y, loss=SPARSE, epochs=1, seed=0)[0]
        return histories, numbers(trainer.net).tolist(), numbers(member).tolist()

    assert trained(1) == trained(0)


def test_the_keys_of_class_weight_are_labels():
    def loss(classes, class_weight):
        trainer = Trainer(with_classes(classes), loss=SPARSE, seed=0)
        y = np.take(classes, PLACES)
        return trainer.fit(X, y, epochs=1, class_weight=class_weight)["loss"]

    assert loss(list("cab"), {"a": 2, "b": 5, "c": 1}) == loss([0, 1, 2], {0: 1, 1: 2, 2: 5})
    with pytest.raises(InputError, match=r"class_weight has 0, but the classes are \[1, 2, 3\]"):
        loss([1, 2, 3], {0: 1, 1: 2, 2: 5})


@pytest.mark.parametrize("place", [0, 1])
def test_class_weight_tells_apart_names_that_differ_only_in_letter_case(place):
    names = ["CAT", "cat"]
    net = mlpfit.init([3, Dense(2, "softmax")], seed=0, outputs=names)

    def trained(class_weight):
        trainer = Trainer(net, loss="categorical_crossentropy", seed=0)
        trainer.fit(X[:2], np.eye(2), epochs=2, class_weight=class_weight)
        return trainer.net

    assert trained({names[place]: 9}) == trained({place: 9}) != trained({1 - place: 9})


def test_class_weight_needs_one_class_a_row():
    trainer = Trainer(mlpfit.init([3, Dense(2, "sigmoid")]), loss="binary_crossentropy")
    with pytest.raises(InputError, match=r"y\[1\] has several labels or none"):
        trainer.fit(X[:2], [[0, 1], [1, 1]], epochs=1, class_weight=[1, 9])


@pytest.mark.parametrize("spelling", ["{}", " {}", "{} ", "\xa0{}.0"])
def test_numbers_are_labels_where_the_classes_are_text_that_spells_them(spelling):
    net = imported([spelling.format(place + 1) for place in PLACES])
    assert loss_of(net, PLACES[LOW] + 1) == by_hand(net, PLACES[LOW])


def test_many_labels_are_not_copied():
    encoding, y = with_classes([1, 2, 3])._encoding, np.arange(2**22) % 3 + 1
    tracemalloc.start()
    places = read(encoding, y, "y", outputs=3, takes_indices=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < y.nbytes / 3
    np.testing.assert_array_equal(places, y - 1)


def test_labels_that_are_their_own_indices():
    net = imported(PLACES)
    assert loss_of(net, PLACES[LOW]) == by_hand(net, PLACES[LOW])


def test_an_imported_classifier_takes_the_name_of_the_target_that_it_is_given():
    net, table = imported(PLACES + 1), FRAME.assign(grade=PLACES + 1)
    accuracy = np.mean(net.predict_labels(X) == PLACES + 1)
    assert mlpfit.evaluate(net, table, "grade")["accuracy"] == pytest.approx(accuracy)
    tuned = mlpfit.fit_table(table, "grade", net=net, epochs=1, validation_split=0).net
    assert (tuned.outputs, tuned.classes) == (["grade"], [1, 2, 3])
    with pytest.raises(InputError, match="Rename the column"):
        mlpfit.evaluate(tuned, table.assign(other=1), "other")
