"""Each option has one default and one check, at whichever door it is given."""

import inspect

import numpy as np
import pytest

from helpers import regression
from mlpfit import InputError, Trainer, core, fit_many, fit_table, init
from mlpfit.core import rule
from mlpfit.training import options

X, Y = regression(40)


def defaults_of(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name: None if each.default is each.empty else each.default for each in parameters}


@pytest.mark.parametrize(
    ("door", "declared"),
    [
        (Trainer.fit, {name: v for name, v in options.FIT_OPTIONS.items() if name != "folds"}),
        (fit_many, options.FIT_OPTIONS | rule.UPDATE_OPTIONS),
        (Trainer.__init__, rule.UPDATE_OPTIONS),
        (core.learner, rule.UPDATE_OPTIONS),
    ],
)
def test_a_signature_has_every_declared_option_with_its_default(door, declared):
    """The doors pass their arguments on by name, so a misspelt one would be passed over."""
    found = defaults_of(door)
    assert {name: found[name] for name in declared} == declared


@pytest.mark.parametrize(
    "bad",
    [
        {"epochs": -1},
        {"batch_size": 0},
        {"patience": 0.5},
        {"timeout": 0},
        {"callback": 3},
        {"validation_split": 1},
        {"seed": -1},
        {"lr": -1},
        {"clip_norm": 0},
    ],
    ids=str,
)
def test_every_door_refuses_a_value_in_the_same_words(bad):
    made = {name: value for name, value in bad.items() if name in ("seed", "lr", "clip_norm")}
    fit = {"epochs": 1} | {name: value for name, value in bad.items() if name not in made}
    table = {"a": X[:, 0], "b": X[:, 1], "y": np.ravel(Y)}
    messages = set()
    for call in (
        lambda: Trainer(init([3, 1]), **made).fit(X, Y, **fit),
        lambda: fit_many([3, 1], X, Y, **made, **fit),
        lambda: fit_table(table, "y", **made, **fit),
    ):
        with pytest.raises(InputError) as caught:
            call()
        messages.add(str(caught.value))
    assert len(messages) == 1
