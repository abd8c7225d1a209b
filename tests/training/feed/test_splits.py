"""The rows that `validation_split` and `folds` hold out."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sklearn.model_selection import train_test_split

from mlpfit import Dense, InputError, Net, Trainer, fit_many, fit_table

ZERO = Net([Dense(1)], [([[0.0]], [0.0])])


def held_out_of(target, **options):
    table = {"x": np.arange(len(target)) % 2, "y": target}
    return fit_table(table, "y", hidden=[], epochs=0, **options).validation_rows


@settings(max_examples=20)
@example([0] * 700 + [1] * 200 + [2] * 100, 0.3, 0)
@given(
    st.lists(st.integers(0, 4), min_size=4, max_size=200), st.floats(0.01, 0.9), st.integers(0, 9)
)
@pytest.mark.filterwarnings("ignore:Under five training rows")
def test_a_table_holds_out_each_class_in_proportion_and_never_whole(classes, share, seed):
    classes = np.array([0, 1, *classes])
    rows = held_out_of(classes, task="classification", validation_split=share, seed=seed)
    assert set(np.delete(classes, rows)) == set(classes)
    spare = np.bincount(classes, minlength=5).clip(1) - 1
    held_out = np.bincount(classes[rows], minlength=5)
    assert np.abs(held_out - len(rows) * spare / spare.sum()).max() <= 1


@pytest.mark.parametrize(("rows", "share"), [(100, 0.2), (7, 0.5), (101, 0.1), (3, 0.01)])
def test_the_tail_is_what_scikit_learn_holds_out_unshuffled(rows, share):
    y = np.arange(rows)
    history = Trainer(ZERO, lr=0, loss="mae").fit(y[:, None], y, epochs=1, validation_split=share)
    training, validation = train_test_split(y, test_size=share, shuffle=False)
    assert history["loss"] + history["val_loss"] == pytest.approx(
        [training.mean(), validation.mean()]
    )


def test_the_default_share_of_a_table_is_a_tenth_up_to_a_limit():
    sizes = [len(held_out_of(np.linspace(0, 1, rows), seed=0)) for rows in (95, 210_000)]
    assert sizes == [10, 20_000]


def test_folds_hold_out_every_row_once():
    folds = fit_many(ZERO, np.ones((10, 1)), np.ones(10), folds=3, epochs=1).folds
    assert sorted(np.concatenate([validation for _, validation in folds])) == list(range(10))
    for training, validation in folds:
        assert sorted([*training, *validation]) == list(range(10))


def test_a_split_that_leaves_one_side_empty_is_refused():
    with pytest.raises(InputError, match="no rows to train on"):
        Trainer(ZERO).fit([[0], [1]], [0, 1], epochs=1, validation_split=0.9)
    with pytest.raises(InputError, match="none to validate on"):
        held_out_of(["a", "b", "c"], validation_split=0.5)
