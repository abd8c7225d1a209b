"""The reference and the list of built-in names leave nothing out."""

import inspect
import re

import pytest

import mlpfit
import mlpfit.sklearn
from manual.pages import DOCS
from mlpfit.core.metrics import METRICS
from mlpfit.core.optimizers import OPTIMIZERS
from mlpfit.net.activations import ACTIVATIONS, NORMS
from mlpfit.net.dense import CONSTRAINTS, REGULARIZERS
from mlpfit.net.initializers import INITIALIZERS
from mlpfit.training.scaling import SCALERS

TOP_LEVEL = {
    name: getattr(module, name)
    for module in (mlpfit, mlpfit.core, mlpfit.sklearn)
    for name in module.__all__
    if name != "core"
}
_, *parts = re.split(
    r"^###+ (?:class )?(.+)$", (DOCS / "reference.md").read_text("utf-8"), flags=re.M
)
ENTRIES = {name.replace("\\", ""): text for name, text in zip(parts[::2], parts[1::2], strict=True)}


def test_the_reference_has_every_public_name_and_no_other():
    assert {name.split(".")[0] for name in ENTRIES} == TOP_LEVEL.keys()


@pytest.mark.parametrize("name", [name for name in TOP_LEVEL if inspect.isclass(TOP_LEVEL[name])])
def test_it_has_every_method_and_attribute(name):
    cls = TOP_LEVEL[name]
    for member in {*vars(cls), *inspect.get_annotations(cls)}:
        if not re.match(r"_|set_\w+_request", member):  # scikit-learn adds the latter.
            assert f"{name}.{member}" in ENTRIES or f"| `{member}` |" in ENTRIES[name]


@pytest.mark.parametrize("name", [name for name in ENTRIES if "| Argument |" in ENTRIES[name]])
def test_its_arguments_and_defaults_are_those_of_the_running_code(name):
    top, _, method = name.partition(".")
    function = getattr(TOP_LEVEL[top], method) if method else TOP_LEVEL[top]
    wanted = {
        each.name: "" if each.default is each.empty else repr(each.default)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    }
    table = ENTRIES[name].split("| Argument |")[1].split("\n\n")[0]
    rows = re.findall(r"^\| `\**(\w+)` \| .+? \| (?:`(.+?)`|required|) \| \S", table, re.M)
    assert dict(rows) == wanted


def test_every_built_in_name_is_listed():
    wanted = set()
    of_layers = ACTIVATIONS, NORMS, INITIALIZERS, REGULARIZERS, CONSTRAINTS
    for kind in *of_layers, OPTIMIZERS, METRICS, SCALERS:
        wanted |= {*kind.functions, *kind.aliases, *kind.argument_aliases}
        wanted |= {argument for defaults in kind.defaults.values() for argument in defaults}
    assert wanted - set(re.findall(r"\w+", (DOCS / "built-ins.md").read_text("utf-8"))) == set()
