"""A program written against a release keeps working: the interface may only grow."""

import json

import pytest

from helpers import DATA
from interface import describe, parameters

RELEASES = sorted((DATA / "interface").glob("*.json"))
CHANGED_ON_PURPOSE = {
    f"mlpfit.{name}: batch_size was 'keyword-only = 256', but is 'keyword-only = None'"
    for name in ("Trainer.fit", "fit_many")
}
CHANGED_ON_PURPOSE |= {
    f"mlpfit.{name}: missing was 'keyword-only = ()', but is 'keyword-only = None'"
    for name in ("fit_table", "evaluate")
}
CHANGED_ON_PURPOSE |= {
    f"$ mlpfit {name}: --missing was 'repeatable option = []', but is 'repeatable option = None'"
    for name in ("fit", "predict", "evaluate")
}
CHANGED_ON_PURPOSE |= {
    f"mlpfit.sklearn.{name}: hidden_layer_sizes was 'positional or keyword = (128, 128, 128)', "
    "but is 'positional or keyword = None'"
    for name in ("MLPRegressor", "MLPClassifier")
}
"""Each has its upgrade step in the changelog."""
NEVER_REQUIRED = ("variadic", "alias", "opposite")


def breaks(released, current):
    """What a program written against `released` could trip over, in words."""
    for name, facts in released.items():
        if name not in current:
            yield f"{name} is gone"
            continue
        for fact, old in facts.items():
            new = current[name].get(fact)
            if fact == "parameters":
                yield from (f"{name}: {fault}" for fault in parameter_breaks(old, new or {}))
            elif fact == "bases":
                yield from (f"{name} is no {base}" for base in old if base not in (new or ()))
            elif new != old:
                yield f"{name}: {fact} was {old!r}, but is {new!r}"


def parameter_breaks(old, new):
    for name, was in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif was not in (new[name], kind(new[name])):  # A required one may gain a default.
            yield f"{name} was {was!r}, but is {new[name]!r}"
    for name, added in new.items():
        if name not in old and added == kind(added) and not added.startswith(NEVER_REQUIRED):
            yield f"{name} is new and required"
    before, after = positionals(old), positionals(new)
    if after[: len(before)] != before:
        yield f"the positional order was {before}, but is {after}"


def kind(parameter):
    return parameter.partition(" = ")[0]


def positionals(described):
    return [name for name, parameter in described.items() if "positional" in kind(parameter)]


def test_all_that_was_released_is_still_there():
    assert RELEASES
    current = describe()
    releases = (json.loads(path.read_text("utf-8")) for path in RELEASES)
    assert {fault for each in releases for fault in breaks(each, current)} == CHANGED_ON_PURPOSE


def breaks_in_becoming(function):
    released = parameters(lambda x, y, *, epochs, lr=0.1: None)
    return list(parameter_breaks(released, parameters(function)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, *, lr=0.1, epochs: None,
        lambda x, y, *, epochs=1, lr=0.1: None,
        lambda x, y, *, epochs, seed=None, lr=0.1: None,
        lambda x, y, z=None, *, epochs, lr=0.1, **more: None,
    ],
)
def test_a_signature_may_grow(function):
    assert breaks_in_becoming(function) == []


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda x, y, *, epochs, rate=0.1: None, "lr is gone"),
        (lambda x, y, *, epochs, lr=0.2: None, "but is 'keyword-only = 0.2'"),
        (lambda x, y, *, epochs, lr: None, "but is 'keyword-only'"),
        (lambda x, /, y, *, epochs, lr=0.1: None, "but is 'positional-only'"),
        (lambda x, y, *, epochs, seed, lr=0.1: None, "seed is new and required"),
        (lambda y, x, *, epochs, lr=0.1: None, "positional order"),
    ],
)
def test_any_other_change_of_signature_is_a_break(function, fault):
    (found,) = breaks_in_becoming(function)
    assert fault in found
