"""Describing the public interface as plain data. As a script, it prints the description as JSON.

Each name is filed under the way a user reaches it, never under the module that defines it. A
parameter reads `kind`, or `kind = default`. Annotations are left out, as no call depends on them.
"""

import inspect
import json
import re
from importlib.metadata import entry_points

import jax
import pandas as pd

import mlpfit
import mlpfit.sklearn
from helpers import classification, regression
from mlpfit.cli.commands import app
from mlpfit.cli.main import main

MODULES = [mlpfit, mlpfit.core, mlpfit.sklearn]
PRIVATE_CONSTRUCTORS = {
    "History",
    "Initializer",
    "Learner",
    "Model",
    "Status",
    "Sweep",
    "TableResult",
}
OPERATORS = {"__call__", "__getitem__", "__iter__", "__len__"}
# scikit-learn makes these methods, and which of them it makes depends on its version.
ROUTING = re.compile(r"set_\w+_request")


def describe():
    examples = example_objects()
    found = {}
    for module in MODULES:
        for name in public_names(module):
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.ismodule(value):
                found[path] = {"kind": "module"}
            elif inspect.isclass(value):
                found[path] = describe_class(value)
                if inspect.isfunction(constructor(value)) and name not in PRIVATE_CONSTRUCTORS:
                    found[path]["parameters"] = parameters(value)
                found |= members(path, examples.get(value, value))
            elif callable(value):
                found[path] = {"kind": "function", "parameters": parameters(value)}
            else:
                found[path] = {"kind": "attribute"}
    for path, result in unnamed_results(examples).items():
        if isinstance(result, dict):
            found |= {f"{path}[{key!r}]": {"kind": "key"} for key in result}
        else:
            found |= {path: describe_class(type(result))} | members(path, result)
    return dict(sorted((found | commands()).items()))


def public_names(module):
    return [*module.__all__, "__version__"] if module is mlpfit else module.__all__


def example_objects():
    """An object of each public class, since some attributes exist only on objects."""
    x, y = regression()
    frame, labels = pd.DataFrame(x, columns=["a", "b", "c"]), classification()[1]
    net, statuses = mlpfit.init([3, 5, 1], seed=0), []
    trainer, learner = mlpfit.Trainer(net, seed=0), mlpfit.core.learner()
    history = trainer.fit(x, y, epochs=1, callback=statuses.append)
    objects = [
        net,
        net.layers[0],
        net.to_flax(),
        mlpfit.initializer("zeros"),
        trainer,
        history,
        statuses[0],
        learner,
        learner.init(net.to_flax(), jax.random.key(0)),
        trainer.step(x, y),
        mlpfit.fit_many(net, x, y, epochs=1),
        mlpfit.fit_table(frame.assign(y=y), "y", hidden=[], epochs=0, seed=0),
        mlpfit.sklearn.MLPRegressor((), epochs=0, random_state=0).fit(frame, y[:, 0]),
        mlpfit.sklearn.MLPClassifier((), epochs=0, random_state=0).fit(frame, labels),
    ]
    return {type(example): example for example in objects}


def unnamed_results(examples):
    """What public calls return, where its class has no public name."""
    return {
        "mlpfit.Net.weights[0]": examples[mlpfit.Net].weights[0],
        "mlpfit.Net.summary()": examples[mlpfit.Net].summary(),
        "mlpfit.Sweep.table()[0]": examples[mlpfit.Sweep].table()[0],
        "mlpfit.TableResult.scores": examples[mlpfit.TableResult].scores,
        "mlpfit.Trainer.evaluate()": examples[mlpfit.Trainer].evaluate(*regression()),
    }


def is_ours(cls):
    return cls.__module__.partition(".")[0] == "mlpfit"


def constructor(cls):
    return cls.__new__ if issubclass(cls, tuple) else cls.__init__


def describe_class(cls):
    """The bases are those that a program may catch or test for."""
    foreign = [base for base in cls.__mro__[:-1] if not is_ours(base)]
    public = [base.__name__ for base in foreign if "._" not in f"{base.__module__}.{base.__name__}"]
    found = {"kind": "class", "bases": public}
    if issubclass(cls, tuple):
        found["unpacks to"] = list(cls._fields)
    return found


def members(path, example):
    """Fields, properties and plain attributes count as one kind, as they are read alike."""
    cls = example if inspect.isclass(example) else type(example)
    found = {}
    for name in dir(example):
        if (name.startswith("_") and name not in OPERATORS) or ROUTING.fullmatch(name):
            continue
        owner = next((base for base in cls.__mro__ if name in vars(base)), cls)
        if owner.__module__ == "builtins":
            continue
        # Another library's signatures are not ours to promise.
        found[f"{path}.{name}"] = describe_member(example, name) if is_ours(owner) else {}
    return found


def describe_member(example, name):
    definition = inspect.getattr_static(example, name)
    if isinstance(definition, classmethod | staticmethod):
        return {"kind": "class method", "parameters": parameters(getattr(example, name))}
    if inspect.isfunction(definition):
        kind = "async method" if inspect.iscoroutinefunction(definition) else "method"
        return {"kind": kind, "parameters": parameters(getattr(example, name))}
    if isinstance(definition, property) and definition.fset:
        return {"kind": "attribute", "settable": True}
    return {"kind": "attribute"}


def parameters(function):
    found = {}
    for name, parameter in inspect.signature(function).parameters.items():
        found[name] = parameter.kind.description
        if parameter.default is not parameter.empty:
            found[name] += f" = {parameter.default!r}"
    return found


def commands():
    (script,) = entry_points(group="console_scripts", name="mlpfit")
    assert script.load() is main
    found = {}
    for name in app:
        if name.startswith("-"):
            found[f"$ mlpfit {name}"] = {"kind": "flag"}
        else:
            found[f"$ mlpfit {name}"] = {"kind": "command", "parameters": arguments(name)}
    return found


def arguments(command):
    found = {}
    for argument in app[command].assemble_argument_collection(
        default_parameter=app.default_parameter
    ):
        if argument.children:  # A group of flags, each of which is listed too.
            continue
        name, *aliases = argument.parameter.name
        found[name] = argument_kind(argument)
        if argument.field_info.default is not argument.field_info.empty:
            found[name] += f" = {argument.field_info.default!r}"
        found |= dict.fromkeys(aliases, f"alias of {name}")
        found |= dict.fromkeys(argument.negatives, f"opposite of {name}")
    return found


def argument_kind(argument):
    if argument.index is not None:
        return argument.field_info.kind.description
    if argument.hint in (bool, bool | None):
        return "switch"
    if argument.parameter.consume_multiple:
        return "option with several values"
    _, repeats = argument.token_count()
    return "repeatable option" if repeats else "option"


if __name__ == "__main__":
    print(json.dumps(describe(), indent=2))
