import ast
import doctest
import importlib
import inspect
import re
import sys

import jedi
import pytest

import mlpfit
from helpers import ROOT, python

SOURCE = ROOT / "src" / "mlpfit"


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


def test_a_fit_loads_only_what_it_uses():
    code = """
        import sys, mlpfit
        trainer = mlpfit.Trainer(mlpfit.init([2, 3, 1]), devices="cpu")
        trainer.fit([[1, 2]], [3], epochs=1)
        print(trainer.kernel, *sys.modules)
    """
    kernel, *loaded = python(code).split()
    unused = {
        "safetensors",
        "scipy",
        "rich",
        "cyclopts",
        "mlpfit.tabular",
        "mlpfit.formats",
    }
    unused |= {"mlpfit.training.sweep", "mlpfit.training.checkpoint", "pandas", "matplotlib"}
    if kernel == "xla":  # Flax brings some of those.
        unused = {name for name in unused if name.startswith("mlpfit.")}
    else:
        unused |= {"flax", "mlpfit.kernel.primitive", "jax.extend"}
    assert not unused.intersection(loaded)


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


def documented_names():
    """The names that the reference has at the top level."""
    page = (ROOT / "docs" / "site" / "reference.md.in").read_text("utf-8")
    return {*re.findall(r"^::: mlpfit\.(\w+)$", page, re.MULTILINE), "core"}


def test_the_package_offers_the_documented_names_and_no_other():
    starred = {}
    exec("from mlpfit import *", starred)
    assert starred.keys() - {"__builtins__"} == documented_names()
    assert set(dir(mlpfit)) == {*documented_names(), "__version__"}
    ours = {
        name
        for name, value in vars(mlpfit).items()
        if not inspect.ismodule(value) and getattr(value, "__module__", "").startswith("mlpfit")
    }
    assert ours - {"__dir__", "__getattr__"} == documented_names() - {"core"}
    with pytest.raises(AttributeError, match="Engine"):
        mlpfit.Engine  # noqa: B018


def completions(code):
    project = jedi.Project(SOURCE.parent)
    script = jedi.Script(code, project=project, environment=jedi.InterpreterEnvironment())
    return {completion.name for completion in script.complete()}


def test_an_editor_finds_every_name_and_completes_a_trainers_net(monkeypatch):
    # jedi cannot follow the import hook of an editable install, and needs none to find the source.
    finders = [finder for finder in sys.meta_path if "editable" not in type(finder).__module__]
    monkeypatch.setattr(sys, "meta_path", finders)
    assert completions("import mlpfit\nmlpfit.") >= documented_names()
    code = "import mlpfit\nmlpfit.Trainer(mlpfit.init([2, 1]), lr=0.1).net."
    assert completions(code) >= {"predict_proba", "to_json", "weights"}


def docstrings_with_examples():
    """Found in the source, as doctest would pass over a class that has been given a public name."""
    for path in sorted(SOURCE.rglob("*.py")):
        module = ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Constant) and ">>> " in str(node.value):
                yield pytest.param(module, node.value, id=f"{module}:{node.lineno}")


@pytest.mark.parametrize(("module", "docstring"), list(docstrings_with_examples()))
@pytest.mark.slow
def test_docstring_examples(module, docstring):
    is_in_reference = "Examples:" in docstring  # A reader types those in with nothing imported.
    names = {} if is_in_reference else dict(vars(importlib.import_module(module)))
    examples = doctest.DocTestParser().get_doctest(docstring, names, module, None, None)
    result = doctest.DocTestRunner().run(examples)
    assert result.attempted
    assert not result.failed
