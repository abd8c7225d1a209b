"""A split is refused if it leaves a class nothing to train on."""

import numpy as np
import pytest

from mlpfit import Dense, InputError, Trainer, fit_many, init

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SORTED = np.repeat([0, 1, 2], 10)
LABELS = [
    ("sparse_categorical_crossentropy", 3, SORTED, "2"),
    ("categorical_crossentropy", 3, np.eye(3)[SORTED] * 0.7 + 0.1, "2"),
    ("mse", 3, np.eye(3)[SORTED], "2"),
    ("binary_crossentropy", 1, SORTED == 2, "1"),
    ("mse", Dense(1, "sigmoid"), SORTED == 2, "1"),
    ("binary_crossentropy", 2, np.c_[SORTED > 0, SORTED > 1], "1"),
    ("hinge", 1, np.where(SORTED == 2, -1, 1), "-1"),
]


def fit(loss, outputs, y):
    trainer = Trainer(init([1, outputs]), loss=loss)
    return trainer.fit(np.ones((30, 1)), y, epochs=0, validation_split=0.34)


@pytest.mark.parametrize(("loss", "outputs", "y", "unseen"), LABELS)
def test_sorted_labels_are_refused_and_mixed_ones_are_not(loss, outputs, y, unseen):
    with pytest.raises(InputError, match=rf"every row of the classes \[{unseen}\]"):
        fit(loss, outputs, y)
    fit(loss, outputs, y[np.arange(30) * 7 % 30])


@pytest.mark.parametrize("y", [SORTED * 0.5, SORTED, SORTED - 1, SORTED // 2])
def test_a_regression_has_no_classes_even_on_whole_numbers(y):
    assert fit("mse", 1, y).epochs == 0


def test_shares_are_no_classes():
    y = np.r_[np.full((29, 3), 1 / 3), [[0.2, 0.2, 0.6]]]
    assert fit("categorical_crossentropy", 3, y).epochs == 0


@pytest.mark.parametrize(
    "options", [{"validation_split": 0.1}, {"folds": 3}, {"folds": [range(9), range(27, 30)]}]
)
def test_a_sweep_is_refused_too_with_the_name_of_the_class(options):
    net, y = init([1, Dense(2, "softmax")], outputs=["usual", "rare"]), np.eye(2)[[0] * 29 + [1]]
    with pytest.raises(InputError, match=r"classes \['rare'\]"):
        fit_many(net, np.ones((30, 1)), y, epochs=0, **options)


def test_a_row_of_weight_zero_teaches_no_class():
    trainer, labels = Trainer(init([1, 2]), loss="sparse_categorical_crossentropy"), [0, 1] * 15
    weights = np.r_[[1, 0] * 10, [1] * 10]
    with pytest.raises(InputError, match=r"classes \[1\]"):
        trainer.fit(np.ones((30, 1)), labels, sample_weight=weights, epochs=0, validation_split=0.3)
