"""The manual is held to the code: snippets run, links lead somewhere, and lists are whole."""

import inspect
import json
import re
import shlex
import shutil
from contextlib import redirect_stdout

import matplotlib.pyplot as plt
import pandas as pd
import pytest

import mlpfit
import mlpfit.sklearn
from helpers import DATA, ROOT, javascript_packages, node, shop
from mlpfit.cli.main import main
from mlpfit.core.metrics import METRICS
from mlpfit.core.optimizers import OPTIMIZERS
from mlpfit.encoding.scaling import SCALERS
from mlpfit.net.activations import ACTIVATIONS
from mlpfit.net.initializers import INITIALIZERS
from mlpfit.net.regularization import CONSTRAINTS, REGULARIZERS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SET_UP = ("make ", "pip ")


def snippets(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def run_command(line):
    """A shell line that calls mlpfit, in this process. Its output may be sent to a file."""
    command, _, path = line.partition(" > ")
    program, *arguments = shlex.split(command, comments=True)
    assert program == "mlpfit"
    with open(path or "output.txt", "w", encoding="utf-8") as file, redirect_stdout(file):
        assert main(arguments) == 0


def words(name):
    return set(re.findall(r"\w+", (ROOT / "docs" / name).read_text("utf-8")))


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_snippets_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(shop()).to_csv("houses.csv", index=False)
    pd.DataFrame(shop(3, seed=1)).to_csv("new.csv", index=False)
    shutil.copytree(DATA / "tfjs" / "models" / "regression", "my-model")
    shutil.copy(DATA / "superalgos" / "model.json", "learning-system.json")
    names = {}
    for language, code in snippets(page):
        assert language in ("python", "json", "sh", "js")
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "json":
            assert mlpfit.Net.from_json(json.loads(code)).to_json() == json.loads(code)
        elif language == "sh":
            for line in code.splitlines():
                if not line.startswith(SET_UP):
                    run_command(line)
        else:
            if "brain.js" in code:
                (tmp_path / "node_modules").symlink_to(javascript_packages())
            assert node("--input-type=module", input=code)
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([-\w./]*)#?([-\w]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_every_accepted_name_is_listed():
    wanted = set(inspect.signature(mlpfit.Dense).parameters)
    for kind in ACTIVATIONS, INITIALIZERS, REGULARIZERS, CONSTRAINTS, OPTIMIZERS, METRICS, SCALERS:
        wanted |= {*kind.functions, *kind.aliases, *kind.argument_aliases}
        wanted |= {argument for defaults in kind.defaults.values() for argument in defaults}
    assert wanted - words("names.md") == set()


def test_every_public_name_has_a_reference():
    wanted = set()
    for module in mlpfit, mlpfit.core, mlpfit.sklearn:
        for name in module.__all__:
            value = getattr(module, name)
            wanted.add(name)
            if inspect.isfunction(value) or value is mlpfit.Trainer:
                wanted |= set(inspect.signature(value).parameters)
            if inspect.isclass(value) and value is not mlpfit.Dense:
                wanted |= {*vars(value), *vars(value).get("__annotations__", ())}
    wanted |= set(inspect.signature(mlpfit.Trainer.fit).parameters) - {"self"}
    public = {name for name in wanted if not re.match(r"_|set_\w+_request", name)}
    assert public - words("reference.md") == set()
