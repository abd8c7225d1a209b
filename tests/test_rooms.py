"""The layout that docs/architecture.md describes, read from that page and held against the code."""

import ast
import graphlib
import re
from typing import NamedTuple

import pytest

from helpers import ROOT

SOURCE = ROOT / "src" / "mlpfit"
LOOKING_DOWN = {
    ("mlpfit.net.net", "Net.save", "mlpfit.formats.registry"),
    ("mlpfit.net.net", "Net.to_flax", "mlpfit.core.model"),
    ("mlpfit.net.net", "Net.to_torch", "mlpfit.libraries.pytorch.writing"),
    ("mlpfit.net.net", "Net.from_torch", "mlpfit.libraries.pytorch.reading"),
    ("mlpfit.net.net", "Net.from_keras", "mlpfit.libraries.keras"),
    ("mlpfit.net.net", "Net.from_sklearn", "mlpfit.libraries.scikit_learn"),
    ("mlpfit.net.net", "", "mlpfit"),  # For the annotation of `to_flax`.
}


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
OUR_IMPORTS = [found for found in IMPORTS if found.module in TREES and found not in LOOKING_DOWN]


def documented_rooms():
    """Each room, top to bottom, with whether it may import JAX."""
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    table = page.split("## Rooms")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \|.*\| ([^|]+) \|$", table, re.MULTILINE)
    return {room: jax != "no" for room, jax in rows}


ROOMS = documented_rooms()


def room_of(module):
    """None for the package itself, and for its modules that are no room."""
    _, room, *_ = [*module.split("."), None]
    return room if room in ROOMS else None


def test_the_page_lists_every_room():
    outside = {name for name in TREES if room_of(name) is None}
    assert outside == {"mlpfit", "mlpfit.__main__", "mlpfit.old_pickles"}
    assert {f"mlpfit.{room}" for room in ROOMS} <= TREES.keys()


def test_a_room_imports_only_from_those_above_it():
    order = list(ROOMS)
    faults = []
    for found in OUR_IMPORTS:
        room, other = room_of(found.importer), room_of(found.module)
        if room in (None, "cli") and other is None:
            continue
        if room and (other is None or order.index(other) > order.index(room)):
            faults.append(found)
    assert not faults
    assert set(IMPORTS) >= LOOKING_DOWN


def test_no_imports_go_in_a_circle():
    needs = {name: set() for name in TREES}
    for found in OUR_IMPORTS:
        needs[found.importer].add(found.module)
    assert set(graphlib.TopologicalSorter(needs).static_order()) == TREES.keys()


def test_jax_stays_in_its_rooms_and_its_private_modules_are_left_alone():
    of_jax = [found for found in IMPORTS if found.module.split(".")[0] in ("jax", "flax", "optax")]
    assert len(of_jax) > 20
    assert [found for found in of_jax if not ROOMS.get(room_of(found.importer))] == []
    # This one has a public stand-in, which is used if it moves, but which drops the caller's code.
    private = [(found.scope, found.module) for found in of_jax if "._" in found.module]
    assert private == [("_forget_traces", "jax._src.util.clear_all_caches")]


@pytest.mark.parametrize("room", ROOMS)
def test_a_room_has_tests_of_its_own(room):
    tests = ROOT / "tests"
    assert [*tests.glob(f"{room}/test_*.py"), *tests.glob(f"test_{room}.py")]


def nodes(kind):
    for name, tree in TREES.items():
        yield from ((name, node) for node in ast.walk(tree) if isinstance(node, kind))


def test_only_the_layer_graph_knows_what_a_link_is():
    readers = {name for name, node in nodes(ast.Attribute) if node.attr == "residual"}
    assert readers == {"mlpfit.net.graph"}


def test_only_the_update_rule_chooses_between_objectives():
    users = {name for name, node in nodes(ast.Name) if node.id in ("Supervised", "Custom")}
    assert users == {"mlpfit.core.rule"}


def test_every_class_says_what_it_is():
    bare = [
        f"{name}.{node.name}" for name, node in nodes(ast.ClassDef) if not ast.get_docstring(node)
    ]
    assert not bare


def test_few_parameters_are_typed_as_anything():
    annotations = [ast.unparse(node.annotation) for _, node in nodes(ast.arg) if node.annotation]
    assert annotations.count("Any") < 0.06 * len(annotations)
