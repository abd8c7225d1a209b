import ast
import doctest
import importlib

import pytest

import mlpfit
from helpers import ROOT, python

SOURCE = ROOT / "src" / "mlpfit"
ROOMS = [
    {"cli", "sklearn"},
    *(
        {room}
        for room in [
            "recipe",
            "sweep",
            "training",
            "engine",
            "data",
            "display",
            "core",
            "kernel",
            "formats",
            "net",
            "encoding",
            "tables",
            "base",
            "old_pickles",
        ]
    ),
]
MAY_LOOK_UP = {"Net.to_flax", "Net.save"}


def imports(node, scope=""):
    """Each module imported at run time, with the class and function that does it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING":
            continue
        if isinstance(child, ast.Import):
            yield from ((alias.name, scope) for alias in child.names)
        elif isinstance(child, ast.ImportFrom):
            yield from ((f"{child.module}.{alias.name}", scope) for alias in child.names)
        elif isinstance(child, ast.ClassDef | ast.FunctionDef):
            yield from imports(child, f"{scope}.{child.name}".lstrip("."))
        else:
            yield from imports(child, scope)


def level(room):
    return next(i for i, rooms in enumerate(ROOMS) if room in rooms)


def test_imports_point_down_the_rooms():
    faults = []
    for path in SOURCE.rglob("*.py"):
        room = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        if room.startswith("__"):
            continue
        for module, scope in imports(ast.parse(path.read_text())):
            package, inner, *_ = [*module.split("."), ""]
            looks_up = package == "mlpfit" and inner[:2] != "__" and level(inner) < level(room)
            needs_jax = package in ("jax", "flax", "optax") and room in ("net", "formats")
            is_private = package in ("jax", "flax", "optax") and "._" in module
            if (looks_up and scope not in MAY_LOOK_UP) or needs_jax or is_private:
                faults.append((path.name, module))
    assert not faults


def test_nets_never_import_jax(tmp_path):
    code = """
        import pickle, sys, mlpfit
        net = mlpfit.init([2, mlpfit.Dense(3, "gelu", kernel_initializer="orthogonal"), 1], seed=0)
        net.save(sys.argv[1])
        net = pickle.loads(pickle.dumps(mlpfit.load(sys.argv[1])))
        mlpfit.polyak(net, net.with_weights(net), tau=0.5).predict([1, 2])
        net.summary(), net.to_json(), mlpfit.initializer("heNormal")((2, 2)), dir(mlpfit)
        print([name for name in ("jax", "flax", "optax") if name in sys.modules])
    """
    assert python(code, tmp_path / "net.json") == "[]\n"


def test_importing_changes_no_setting_and_starts_no_backend():
    code = """
        import jax
        before = dict(jax.config.values)
        from mlpfit import *
        assert before == {name: jax.config.values[name] for name in before}
        jax.config.update("jax_num_cpu_devices", 3)  # Refused once a backend has started.
        print(len(jax.devices("cpu")))
    """
    assert python(code) == "3\n"


def test_every_public_name_is_there_and_no_other():
    assert all(getattr(mlpfit, name) for name in mlpfit.__all__)
    assert set(dir(mlpfit)) == {*mlpfit.__all__, "__version__"}
    with pytest.raises(AttributeError, match="Engine"):
        mlpfit.Engine  # noqa: B018


WITH_EXAMPLES = [
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts)
    for path in sorted(SOURCE.rglob("*.py"))
    if ">>>" in path.read_text()
]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_docstring_examples(name):
    result = doctest.testmod(importlib.import_module(name))
    assert result.attempted
    assert not result.failed
