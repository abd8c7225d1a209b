"""Nothing public is missing from the reference, which is generated from the docstrings."""

import inspect
import re

import pytest

from manual.pages import DOCS
from manual.public import PUBLIC, TOP_LEVEL
from mlpfit.core.metrics import METRICS
from mlpfit.core.optimizers import OPTIMIZERS
from mlpfit.encoding.scaling import SCALERS
from mlpfit.net.activations import ACTIVATIONS, NORMS
from mlpfit.net.initializers import INITIALIZERS
from mlpfit.net.regularization import CONSTRAINTS, REGULARIZERS

REFERENCE = (DOCS / "reference.md").read_text("utf-8")
WITH_PRIVATE_CONSTRUCTORS = re.findall(r"::: (\S+)\n.*merge_init_into_class: false", REFERENCE)
BY_SHORT_NAME = {re.sub(r"mlpfit\.(core\.|sklearn\.)?", "", name): PUBLIC[name] for name in PUBLIC}


def test_the_reference_has_every_public_name_and_no_other():
    interface, _ = REFERENCE.split("## Types")
    assert sorted(re.findall(r"^::: (\S+)", interface, re.MULTILINE)) == sorted(TOP_LEVEL)


def test_everything_public_has_a_docstring():
    assert [name for name, value in PUBLIC.items() if not value.__doc__] == []


def listed(value):
    """The names under a docstring's `Args`."""
    section = re.search(r"^Args:\n((?: .*\n?)+)", inspect.cleandoc(value.__doc__), re.MULTILINE)
    return set(re.findall(r"^    \**(\w+):", section[1], re.MULTILINE)) if section else set()


def described(value, seen=()):
    """Those, and the names that are described by whatever the docstring refers to."""
    mentioned = [BY_SHORT_NAME.get(name) for name in re.findall(r"`([\w.]+)`", value.__doc__)]
    others = [other for other in mentioned if other and other not in (value, *seen)]
    return listed(value).union(*(described(other, (value, *others, *seen)) for other in others))


def parameters(value):
    return inspect.signature(value).parameters.keys() - {"self"}


CALLABLE = [
    name
    for name, value in PUBLIC.items()
    if callable(value)
    and name not in WITH_PRIVATE_CONSTRUCTORS
    and not (inspect.isclass(value) and issubclass(value, Exception | tuple))
]


@pytest.mark.parametrize("name", CALLABLE)
def test_every_option_is_described_in_its_docstring_or_one_that_this_names(name):
    value = PUBLIC[name]
    assert listed(value) <= parameters(value)
    if len(parameters(value)) > 1:  # A lone argument may be described in a sentence.
        assert parameters(value) - described(value) <= {"options"}


def test_every_built_in_name_is_listed():
    wanted = set()
    of_layers = ACTIVATIONS, NORMS, INITIALIZERS, REGULARIZERS, CONSTRAINTS
    for kind in *of_layers, OPTIMIZERS, METRICS, SCALERS:
        wanted |= {*kind.functions, *kind.aliases, *kind.argument_aliases}
        wanted |= {argument for defaults in kind.defaults.values() for argument in defaults}
    assert wanted - set(re.findall(r"\w+", (DOCS / "built-ins.md").read_text("utf-8"))) == set()
