"""Which rows a step takes: on a CPU, on an accelerator, and for members of different lengths."""

from itertools import permutations

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from mlpfit.training.feed import shuffling
from mlpfit.training.feed.fields import Dataset, Field
from mlpfit.training.feed.schedule import BatchSchedule
from mlpfit.training.feed.shuffling import Shuffler, key_for, scramble, scramble_in_windows


def words(*numbers):
    return np.array(numbers, np.uint32).reshape(-1, 1)


def orders(length, count):
    """One a row, as in that many epochs."""
    keys = key_for(words(7), words(*range(count)))
    return scramble(np.arange(length, dtype=np.uint32)[None], words(length), keys).astype(int)


def test_every_order_of_a_few_rows_is_as_likely_as_any_other():
    found, counts = np.unique(orders(5, 24_000), axis=0, return_counts=True)
    assert list(map(tuple, found)) == list(permutations(range(5)))
    assert stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("length", [1023, 4096, 100_003])
def test_the_batches_of_sorted_data_vary_as_those_of_a_true_shuffle(length):
    batches = orders(length, 10**6 // length)[:, : length // 64 * 64].reshape(-1, 64)
    for column in batches, batches % 2, batches > 0.9 * length:
        expected = column.var() / 64 * (1 - 64 / length)  # Drawing without replacement.
        assert column.mean(1).var() == pytest.approx(expected, rel=0.05)


def test_the_longest_order_does_not_overflow():
    length = shuffling.MAX_SCRAMBLED_ROWS
    found = scramble(words(*range(length - 5000, length)), words(length), words(1))
    assert found.max() < length
    assert len(np.unique(found)) == 5000
    assert stats.kstest(found.ravel() / length, "uniform").pvalue > 0.001


def test_a_disk_is_read_in_long_runs_and_sorted_data_still_mixes():
    places, length = np.arange(2**16, dtype=np.uint32)[None], 2_000_000
    (window,) = scramble_in_windows(places, words(length), words(0), words(64), words(2**16))
    assert np.count_nonzero(np.diff(np.sort(window)) > 1) <= 1024
    assert len(np.unique(window[:256] // 200_000)) == 10


def schedule_of(own_rows, batch_size, *, row_floats=0, shuffled=True, epoch=0, seeds=None):
    """`row_floats` is the width of the rows if they are on disk."""
    fields = {"x": Field((), (5000, row_floats), np.dtype("f4"), on_disk=row_floats > 0)}
    shufflers = [Shuffler([seed], epoch) for seed in seeds or range(len(own_rows)) if shuffled]
    data = [Dataset(fields, rows) for rows in own_rows]
    return BatchSchedule(data, batch_size, batch_size, shufflers=shufflers)


def by_formula(schedule, span):
    return schedule.formula.row_numbers(schedule.position(span), span.capacity, span.width)


def as_drawn(schedule, span):
    return np.array(list(schedule.drawn_row_numbers(span, span.capacity)))


def taken(schedule, way, epochs, capacity):
    """The real rows of each member's steps, one after another."""
    found = [[] for _ in schedule.data]
    for span in schedule.spans(epochs, [capacity]):
        is_real = np.arange(span.width) < schedule.rows(span)[..., None]
        for own, numbers, mask in zip(found, way(schedule, span), is_real, strict=True):
            own += numbers[mask].tolist()
    return found


STRETCHES = st.builds(lambda a, n: range(a, a + n), st.integers(0, 99), st.integers(1, 3000))
LISTS = st.builds(lambda rows: np.array(rows)[::-1], STRETCHES)


@pytest.mark.parametrize("way", [by_formula, as_drawn])
@given(
    own_rows=st.lists(STRETCHES | LISTS, min_size=1, max_size=3),
    batch_size=st.integers(100, 999),
    row_floats=st.sampled_from([0, shuffling.WINDOW_BYTES // 4 // 2100]),
    capacity=st.integers(2, 9),
)
def test_a_member_takes_each_row_once_an_epoch_and_as_if_it_were_alone(
    way, own_rows, batch_size, row_floats, capacity
):
    options = {"batch_size": batch_size, "row_floats": row_floats}
    together = taken(schedule_of(own_rows, **options), way, 2, capacity)
    for seed, (rows, found) in enumerate(zip(own_rows, together, strict=True)):
        assert sorted(found[: len(rows)]) == sorted(found[len(rows) :]) == sorted(rows)
        assert len(rows) < 20 or found[: len(rows)] != found[len(rows) :]
        later = schedule_of([rows], epoch=1, seeds=[seed], **options)
        assert taken(later, way, 1, 30) == [found[len(rows) :]]


@pytest.mark.parametrize("way", [by_formula, as_drawn])
def test_unshuffled_rows_keep_their_order(way):
    schedule = schedule_of([range(3, 8), np.array([9, 1, 9])], 2, shuffled=False)
    assert taken(schedule, way, 2, 4) == [[3, 4, 5, 6, 7] * 2, [9, 1, 9] * 2]


def test_a_device_works_out_the_same_rows_as_the_host():
    rows = [range(3000), np.arange(900)[::-1]]
    schedule = schedule_of(rows, 700, row_floats=shuffling.WINDOW_BYTES // 4 // 2100)
    *_, span = schedule.spans(3, [4])
    on_device = jax.jit(lambda formula, position: formula.row_numbers(position, 4, 700))
    found = on_device(schedule.formula, schedule.position(span))
    np.testing.assert_array_equal(found, by_formula(schedule, span))


@given(st.integers(1, 3000))
def test_fixed_loops_leave_at_most_an_eighth_of_their_steps_empty(steps):
    spans = list(schedule_of([range(steps)], 1).spans(1, [1, 4, 32, 128]))
    assert sum(span.steps for span in spans) == steps
    assert sum(span.capacity for span in spans) <= 1.125 * steps
    assert len(spans) <= steps // 128 + 13
