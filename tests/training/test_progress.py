from contextlib import closing

import pytest

from mlpfit.training import progress
from mlpfit.training.progress import Progress


@pytest.fixture
def clock(monkeypatch):
    """The time, as a list of one number that a test can set."""
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    return now


@pytest.mark.parametrize(("is_watched", "due"), [(True, [False, True]), (False, [False, False])])
def test_a_bar_that_was_not_asked_for_waits_a_second_and_for_a_person(
    is_watched, due, clock, monkeypatch
):
    monkeypatch.setattr(progress.sys.stderr, "isatty", lambda: is_watched)
    bar, found = Progress(None), []
    for clock[0] in 0.9, 1.1:
        found.append(bar.is_due())
    assert found == due


@pytest.mark.parametrize(("timeout", "left"), [(None, "0:00:30 left"), (20, "0:00:10 left")])
def test_the_time_left_follows_the_work_or_the_time_limit(timeout, left, clock, capsys):
    with closing(Progress(True, timeout)) as bar:
        clock[0] = 10
        bar.show(0.25, "[red]here", rows=5000, last=False)
    assert f"[red]here  500 rows/s  {left}" in capsys.readouterr().err
