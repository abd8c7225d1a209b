"""A split at the tail says so if it leaves a class nothing to train on."""

import numpy as np
import pytest

from mlpfit import Trainer, init

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SORTED = np.repeat([0, 1, 2], 10)
LABELS = [
    ("sparse_categorical_crossentropy", 3, SORTED, "2"),
    ("categorical_crossentropy", 3, np.eye(3)[SORTED] * 0.7 + 0.1, "2"),
    ("mse", 3, np.eye(3)[SORTED], "2"),
    ("binary_crossentropy", 1, SORTED == 2, "1"),
    ("hinge", 1, np.where(SORTED == 2, -1, 1), "-1"),
]


def fit(loss, outputs, y):
    Trainer(init([1, outputs]), loss=loss).fit(np.ones((30, 1)), y, epochs=0, validation_split=0.34)


@pytest.mark.parametrize(("loss", "outputs", "y", "unseen"), LABELS)
def test_sorted_labels_warn_and_mixed_ones_do_not(loss, outputs, y, unseen):
    with pytest.warns(UserWarning, match=rf"every row of the classes \[{unseen}\]"):
        fit(loss, outputs, y)
    fit(loss, outputs, y[np.arange(30) * 7 % 30])


def test_numbers_have_no_classes(recwarn):
    fit("mse", 1, SORTED * 0.5)
    assert not recwarn


def test_shares_are_no_classes(recwarn):
    fit("categorical_crossentropy", 3, np.r_[np.full((29, 3), 1 / 3), [[0.2, 0.2, 0.6]]])
    assert not recwarn


def test_a_row_of_weight_zero_teaches_no_class():
    trainer, labels = Trainer(init([1, 2]), loss="sparse_categorical_crossentropy"), [0, 1] * 15
    weights = np.r_[[1, 0] * 10, [1] * 10]
    with pytest.warns(UserWarning, match=r"classes \[1\]"):
        trainer.fit(np.ones((30, 1)), labels, sample_weight=weights, epochs=0, validation_split=0.3)
