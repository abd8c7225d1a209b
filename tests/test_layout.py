"""The direction of imports that docs/architecture.md describes, held against the code."""

import ast
import graphlib
import re
from typing import NamedTuple

from helpers import ROOT

SOURCE = ROOT / "src" / "mlpfit"
PACKAGES = ["base", "kernel", "net", "core", "training", "tabular", "formats", "cli", "sklearn"]
WITH_JAX = (
    *("kernel.xla", "kernel.passes", "kernel.primitive", "kernel.gathering", "kernel.threefry"),
    *("core", "training", "tabular.fitting"),
)
AGAINST_THE_ORDER = {
    # A net converts itself, and has a table encoded, only when it is asked to.
    ("net.net", "core.model"),
    ("net.net", "formats.files"),
    ("net.net", "formats.keras"),
    ("net.net", "formats.pytorch"),
    ("net.net", "formats.scikit_learn"),
    ("net.rows", "tabular.columns.encoder"),
    # It may be given the path of a net to start from.
    ("tabular.fitting.fit_table", "formats.files"),
}
"""Each of these imports stands inside a function."""


class Import(NamedTuple):
    importer: str
    scope: str
    """The class and function that it stands in."""
    module: str


def module_name(path):
    parts = path.relative_to(SOURCE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


TREES = {module_name(path): ast.parse(path.read_text("utf-8")) for path in SOURCE.rglob("*.py")}


def imports_in(importer, node, scope=""):
    """All of them: those inside functions, and those that only a type checker sees."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import):
            yield from (Import(importer, scope, alias.name) for alias in child.names)
        elif isinstance(child, ast.ImportFrom):
            assert child.level == 0, f"{importer} has a relative import"
            for alias in child.names:
                inner = f"{child.module}.{alias.name}"
                is_module = inner in TREES or not inner.startswith("mlpfit")
                yield Import(importer, scope, inner if is_module else child.module)
        elif isinstance(child, ast.ClassDef | ast.FunctionDef):
            yield from imports_in(importer, child, f"{scope}.{child.name}".lstrip("."))
        else:
            yield from imports_in(importer, child, scope)


IMPORTS = [found for name, tree in TREES.items() for found in imports_in(name, tree)]
OUR_IMPORTS = [found for found in IMPORTS if found.module in TREES]


def test_a_package_imports_only_from_those_before_it():
    against = set()
    for found in OUR_IMPORTS:
        importer, module = (name.removeprefix("mlpfit.") for name in (found.importer, found.module))
        package, other = importer.partition(".")[0], module.partition(".")[0]
        if package in PACKAGES and other in PACKAGES[PACKAGES.index(package) + 1 :]:
            assert found.scope, found
            against.add((importer, module))
    assert against == AGAINST_THE_ORDER


def test_the_architecture_lists_every_package_in_that_order():
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    assert re.findall(r"^\| `(\w+)(?:\.py)?` \|", page.split("\n## ")[1], re.MULTILINE) == PACKAGES
    at_the_top = {name.split(".")[1] for name in TREES if name != "mlpfit"}
    assert at_the_top == {*PACKAGES, "__main__", "old_pickles"}


def test_no_imports_go_in_a_circle():
    needs = {name: set() for name in TREES}
    for found in OUR_IMPORTS:
        if not found.scope and "mlpfit" not in (found.importer, found.module):
            needs[found.importer].add(found.module)
    assert set(graphlib.TopologicalSorter(needs).static_order()) == TREES.keys()


def test_jax_stays_in_its_packages_and_its_private_modules_are_left_alone():
    of_jax = [found for found in IMPORTS if found.module.split(".")[0] in ("jax", "flax", "optax")]
    allowed = tuple(f"mlpfit.{name}" for name in WITH_JAX)
    assert [found for found in of_jax if not found.importer.startswith(allowed)] == []
    # This one has a public stand-in, which is used if it moves, but which drops the caller's code.
    private = [found.module for found in of_jax if "._" in found.module]
    assert private == ["jax._src.util.clear_all_caches"]
