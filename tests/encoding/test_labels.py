"""A classifier is trained on the labels that were meant, or its caller is told."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.neural_network import MLPClassifier

import mlpfit
from helpers import classification
from mlpfit import InputError, Net, Trainer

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


@pytest.mark.parametrize("form", [np.array, list, pd.Series, lambda y: np.float32(y)[:, None]])
@pytest.mark.parametrize("make", [imported, from_a_table])
def test_bare_numbers_are_indices_with_a_warning_if_they_could_be_labels(make, form):
    net = make(PLACES + 1)
    with pytest.warns(UserWarning, match=r"class indices.*classes, \[1, 2, 3\].*pass y=\{'"):
        assert loss_of(net, form(PLACES[LOW] + 1)) == by_hand(net, PLACES[LOW] + 1)
    assert loss_of(net, form(PLACES[LOW])) == by_hand(net, PLACES[LOW])


def test_another_column_than_a_tables_target_and_the_labels_of_two_classes_get_it_too():
    with pytest.warns(UserWarning, match="pass y=.'grade'"):
        loss_of(from_a_table(PLACES + 1), pd.Series(PLACES[LOW] + 1, name="other"))
    with pytest.warns(UserWarning, match="read as probabilities"):
        loss_of(imported(PLACES % 2 + 1), PLACES[LOW] + 1, "mse")


def test_labels_that_are_their_own_indices_need_no_warning():
    net = imported(PLACES)
    assert loss_of(net, PLACES[LOW]) == by_hand(net, PLACES[LOW])


def test_an_imported_classifier_takes_the_name_of_the_target_that_it_is_given():
    net, table = imported(PLACES + 1), FRAME.assign(grade=PLACES + 1)
    accuracy = np.mean(net.predict_labels(X) == PLACES + 1)
    assert mlpfit.evaluate(net, table, "grade")["accuracy"] == pytest.approx(accuracy)
    tuned = mlpfit.fit_table(table, "grade", net=net, epochs=1, seed=0).net
    assert (tuned.outputs, tuned.classes) == (["grade"], [1, 2, 3])
    with pytest.raises(InputError, match="Rename the column"):
        mlpfit.evaluate(tuned, table.assign(other=1), "other")
