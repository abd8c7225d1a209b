import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from sklearn.model_selection import train_test_split

from mlpfit import InputError
from mlpfit.training.feed import splits


@example([0] * 700 + [1] * 200 + [2] * 100, 0.3, 0)
@given(
    st.lists(st.integers(0, 4), min_size=6, max_size=200), st.floats(0.01, 0.9), st.integers(0, 9)
)
def test_a_random_split_parts_the_rows_and_keeps_each_class_in_proportion(classes, share, seed):
    classes = np.array(classes)
    training, validation = splits.at_random(classes, share, seed)
    assert sorted([*training, *validation]) == list(range(len(classes)))
    assert set(classes[training]) == set(classes)
    spare = np.bincount(classes, minlength=5).clip(1) - 1
    held_out = np.bincount(classes[validation], minlength=5)
    assert np.abs(held_out - len(validation) * spare / spare.sum()).max() <= 1


@pytest.mark.parametrize(("rows", "share"), [(100, 0.2), (7, 0.5), (101, 0.1), (3, 0.01)])
def test_the_tail_is_what_scikit_learn_holds_out_unshuffled(rows, share):
    expected = train_test_split(list(range(rows)), test_size=share, shuffle=False)
    assert list(map(list, splits.at_tail(rows, share))) == expected


def test_the_default_share_is_a_tenth_up_to_a_limit():
    sizes = [len(splits.at_random(np.zeros(n, int), None, 0).validation) for n in (95, 300_000)]
    assert sizes == [10, 20_000]


def test_folds_hold_out_every_row_once():
    folds = splits.in_folds(10, 3)
    assert sorted(np.concatenate([fold.validation for fold in folds])) == list(range(10))
    for training, validation in folds:
        assert sorted([*training, *validation]) == list(range(10))


def test_a_split_that_leaves_one_side_empty_is_refused():
    with pytest.raises(InputError, match="no rows to train on"):
        splits.at_tail(2, 0.9)
    with pytest.raises(InputError, match="none to validate on"):
        splits.at_random(np.arange(3), 0.5, 0)
