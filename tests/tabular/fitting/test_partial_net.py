"""A table's fit that is cut short carries its best net in `error.partial`."""

from itertools import count
from unittest import mock

import numpy as np
import pytest

import mlpfit
from helpers import close, regression, shop
from mlpfit import InputError, fit_table
from mlpfit.sklearn import MLPClassifier
from mlpfit.tabular.fitting.recipe import Recipe
from mlpfit.training.run import Run

ROWS = shop()
SMALL = {"hidden": [8], "epochs": 30, "seed": 0}


def partial_of(error=KeyboardInterrupt, **options):
    with pytest.raises(error) as caught:
        fit_table(ROWS, "price", **options)
    notes = getattr(caught.value, "__notes__", ())
    assert any("error.partial" in note for note in notes) == (error is not InputError)
    return caught.value.partial


def raising_at(call, function, monkeypatch, owner, *, after=False):
    """Make the function of `owner` run out of memory in its call of that number."""
    real, calls = getattr(owner, function), count(1)

    def fail(*arguments, **options):
        if next(calls) != call:
            return real(*arguments, **options)
        if after:
            real(*arguments, **options)
        raise MemoryError

    monkeypatch.setattr(owner, function, fail)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_the_net_is_that_of_the_best_epoch_so_far(error):
    seen = []

    def callback(status):
        seen.append(status)
        if len(seen) > 1 and status.figures["val_loss"] > seen[-2].figures["val_loss"]:
            raise error

    net = partial_of(error, callback=callback, **SMALL | {"lr": 1.0})
    assert net == seen[-2].net != seen[-1].net
    assert net.predict(ROWS).shape == (len(ROWS), 1)


@pytest.mark.parametrize("share", [None, 0])
def test_an_error_in_the_first_line_of_the_log_leaves_the_latest_net(share):
    nets = []
    options = SMALL | {"validation_split": share}
    fit_table(ROWS, "price", callback=lambda status: nets.append(status.net), **options)
    net = partial_of(ZeroDivisionError, log=lambda line: 1 / 0, **options)
    assert net == nets[0 if share is None else -1]  # With nothing held out, one chunk has them all.


def test_there_is_no_net_before_the_first_update():
    assert partial_of(InputError, epochs=-1) is None
    assert partial_of(InputError, ignore=["no such column"]) is None


def test_a_fit_that_ends_in_its_folds_has_the_finished_net(monkeypatch):
    whole = fit_table(ROWS, "price", folds=2, **SMALL).net
    raising_at(3, "run", monkeypatch, Recipe)
    close(partial_of(MemoryError, folds=2, **SMALL).predict(ROWS), whole.predict(ROWS), 0)


def test_a_net_that_is_continued():
    start, nets = fit_table(ROWS, "price", **SMALL).net, []

    def callback(status):
        nets.append(status.net)
        raise KeyboardInterrupt

    assert partial_of(net=start, seed=0, callback=callback) == nets[0] != start


@pytest.fixture
def runs_of_a_fit(on_cpu):
    """A CPU has a run for each pilot and member. This is the number of the pilots'."""
    with mock.patch.object(Run, "train", autospec=True, side_effect=Run.train) as train:
        fit_table(ROWS, "price", seed=0)
    rows = [len(call.args[0].members[0].training.rows) for call in train.call_args_list]
    return sum(own < len(ROWS) for own in rows) - 1  # The first member holds out a fold too.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "after", "is_merged"),
    [
        (lambda pilots: 1, True, False),
        (lambda pilots: 4, False, False),
        (lambda pilots: pilots + 1, False, False),
        (lambda pilots: pilots + 2, True, True),
    ],
    ids=["in the first pilot", "in the search", "after the search", "between members"],
)
def test_each_stage_of_the_default_recipe(call, after, is_merged, runs_of_a_fit, monkeypatch):
    monkeypatch.setattr("mlpfit.training.runner.cores", lambda: 1)
    raising_at(call(runs_of_a_fit), "train", monkeypatch, Run, after=after)
    net = partial_of(MemoryError, seed=0)
    assert mlpfit.evaluate(net, shop(seed=1))["r2"] > 0.9
    assert (net.sizes[-2] // 64 > 1) == is_merged


def test_a_second_fit_to_all_rows_leaves_the_net_of_the_first(monkeypatch):
    first = fit_table(ROWS, "price", validation_split=0.1, **SMALL).net
    raising_at(2, "train", monkeypatch, Run)
    close(partial_of(MemoryError, **SMALL).predict(ROWS), first.predict(ROWS), 0)


def test_an_estimator_stays_as_it_was(monkeypatch):
    x, y = regression(60)
    estimator = MLPClassifier(8, epochs=3, random_state=0).fit(x, np.where(y[:, 0] > 0, "a", "b"))
    before = estimator.predict(x)
    raising_at(1, "train", monkeypatch, Run, after=True)
    with pytest.raises(MemoryError) as caught:
        estimator.fit(x[:, :2], np.where(y[:, 0] > 0, "yes", "no"))
    assert (estimator.predict(x) == before).all()
    assert set(caught.value.partial.predict_labels(x[:, :2])) <= {"yes", "no"}
