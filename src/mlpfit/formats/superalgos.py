"""A Superalgos Learning System, saved or running: layers and training options, but no weights."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import mlpfit
from mlpfit.base.checks import Spec, choice, count, finite, flag, whole
from mlpfit.base.errors import InputError, printable, quote, warn
from mlpfit.base.files import about, as_path, parse_json, read_json
from mlpfit.base.imports import exported_from
from mlpfit.base.types import FilePath, Json
from mlpfit.formats.cursor import Cursor
from mlpfit.net.dense import Dense, layer_from_options
from mlpfit.net.init import init
from mlpfit.net.names import Encoding, plain_inputs, plain_outputs
from mlpfit.net.net import Net

_WAY_TO_MODEL = {
    "machineLearningLibrary": "TensorFlow Library",
    "typeOfLearning": "Supervised Learning",
    "typeOfModel": "Artificial Neural Network",
    "model": "Model",
}
_INSTANCES = {
    f"{name} Instance": name
    for name in ("SGD", "Momentum", "Adagrad", "Adadelta", "Adam", "Adamax", "Rmsprop")
}


@exported_from("mlpfit")
def from_superalgos(
    tree: Mapping[str, Any] | FilePath, *, seed: int | None = None, name: str | None = None
) -> "tuple[mlpfit.Trainer[Net], dict[str, Any]]":
    """Build the net and the trainer that a Superalgos tree describes.

    The features' formulas name the net's inputs, and are never run. Their scalers become the option
    `scale`, so the fitted net takes raw numbers.

    Args:
        tree: A workspace or a Learning System, saved or running, or the path of one.
        seed: Decides the starting weights and the shuffling. None draws a fresh one.
        name: The Learning System to use, if a workspace has several.

    Returns:
        A trainer of a fresh net, and the options for `trainer.fit(x, y, **options)`.
    """
    from mlpfit.training.trainer import Trainer  # `load` reads a tree too, and needs no JAX.

    with nullcontext() if isinstance(tree, Mapping) else about(as_path(tree)):
        data = tree if isinstance(tree, Mapping) else read_json(as_path(tree))
        net, options = read(Cursor(data), seed=seed, name=name)
        of_trainer = {key: options.pop(key) for key in ("optimizer", "lr", "loss", "metrics")}
        trainer = Trainer(net, **of_trainer, seed=seed)
    del options["target"]
    if options["scale"] is None:
        del options["scale"]
    return trainer, options


def is_superalgos(data: Cursor) -> bool:
    return data.get("type").value in ("Workspace", "Learning System", *_WAY_TO_MODEL.values())


def read(data: Cursor, *, seed: int | None, name: str | None = None) -> tuple[Net, dict[str, Any]]:
    """A freshly drawn net, and how to train it, under the names that our options have.

    The formulas of the features name the net's inputs, and those of the labels are the `target`.
    `scale` has a scaler or None for each input, or is None if no input has one.
    """
    model = _find_model(data, name)
    stack = _child(_child(model, "api", "Layers API"), "layersModel", "Sequential Model")
    entries = stack["layers"].items()
    layers = [_layer(entry) for entry in entries]
    if not any(layers):
        raise InputError(f"{stack.place} has no Dense Layer.")
    first = next(entry for entry, layer in zip(entries, layers, strict=True) if layer)
    input_layer = stack["inputLayer"]
    saved = input_layer.get("savedPayload").get("referenceParent")
    referred = input_layer.get("referenceParent") or saved
    if not referred or referred.get("id").value != first.get("id").value:
        raise InputError(f"The Input Layer must refer to the first layer, {_named(first).place}.")

    features = input_layer.get("inputFeatures").get("dataFeatures").items()
    shape = _setting(input_layer.get("inputShape"))
    if not shape:
        width = whole(len(features), "With no Input Shape, the number of Data Features")
    elif len(shape.items()) == 1:
        width = shape.items()[0].read(whole)
    else:
        raise shape.fault("but a net takes flat rows, [inputs]")
    net = init([width, *filter(None, layers)], seed=seed)
    if features and len(features) != net.sizes[0]:
        warn(
            f"The Input Shape is {net.sizes[0]}, but there are {len(features)} Data Features, so "
            "their names and scalers are not used."
        )
        features = []
    labelled = stack.get("outputLayer").get("outputLabels").get("dataLabels").items()
    inputs, labels = _formulas(features, "featureFormula"), _formulas(labelled, "labelFormula")
    encoding = Encoding(
        plain_inputs(inputs, "table") if inputs else None,
        plain_outputs(labels, "table") if len(labels) == net.sizes[-1] else None,
    )
    scalers = [_scaler(feature.get("featurePreprocessing")) for feature in features]
    compiling, fitting = model["compile"], model.get("fitDataset")
    optimizer, lr = _optimizer(compiling["optimizer"])
    batching = fitting.get("datasetArgs")
    return net._replace(encoding=encoding), {
        "target": labels,
        "optimizer": optimizer,
        "lr": lr,
        "loss": _config(compiling["lossFunction"])["value"].text(),
        "metrics": _setting(compiling.get("metrics"), []).value,
        "epochs": _setting(fitting.get("epochs"), 1).read(count),
        "batch_size": _setting(batching.get("batchesPerGradientUpdate"), 32).read(whole),
        "shuffle": _setting(batching.get("shuffle"), True, "booleanValue").read(flag),
        "log": _setting(fitting.get("verbose"), 0).read(count) > 0,
        "scale": scalers if any(scalers) else None,
    }


def _find_model(root: Cursor, name: str | None) -> Cursor:
    if not is_superalgos(root):
        raise root.get("type").fault("but must be 'Workspace' or 'Learning System'")
    if root["type"].value == "Workspace":
        roots = [node for node in root["rootNodes"].items() if node.get("machineLearningLibrary")]
        roots = [node for node in roots if node.get("type").value == "Learning System"]
        chosen = [node for node in roots if name in (None, node.get("name").value)]
        if len(chosen) != 1:
            found = quote([node.get("name").value for node in roots])
            raise InputError(
                f"The workspace's Learning Systems with a machineLearningLibrary are {found}, but "
                "one is needed. Pick it with name."
            )
        (root,) = chosen
    start = ["Learning System", *_WAY_TO_MODEL.values()].index(root["type"].text())
    root = _named(root)
    for key, kind in list(_WAY_TO_MODEL.items())[start:]:
        root = _child(root, key, kind)
    return root


def _named(node: Cursor) -> Cursor:
    """The node under the name that its owner sees on the screen."""
    return node.called(f"{printable(node['type'].text()[:60])} {quote(node.get('name').value)}")


def _child(parent: Cursor, key: str, kind: str) -> Cursor:
    child = _named(parent[key])
    if child["type"].value != kind:
        raise InputError(f"{parent.place} holds {child.place}, but only {kind} can be read.")
    return child


def _config(node: Cursor) -> Cursor:
    config = node.get("config")
    if not isinstance(config.value, str):
        return config
    try:
        return Cursor(parse_json(config.value.strip() or "null"), config.place)
    except InputError as error:
        raise InputError(f"{config.place}: {error}") from None


def _setting(node: Cursor, default: Json = None, key: str = "value") -> Cursor:
    found = _config(node).get(key, default)
    return Cursor(default, found.place) if found.value == "" else found


def _layer(entry: Cursor) -> Dense | None:
    entry = _named(entry)
    group = entry.get("typeOfLayer")
    if not group.get("layer"):
        if group and group.get("type").value != "Basic Layers":
            raise InputError(f"{entry.place} holds {_named(group).place}, not a Dense Layer.")
        warn(f"{entry.place} is empty, so it is left out.")
        return None
    node = _child(group.called(entry.place), "layer", "Dense Layer").called(entry.place)
    dtype = _setting(node.get("dtype"), "float32")
    if dtype.value != "float32":
        raise dtype.fault("but a net computes in float32")
    tensor = _setting(node.get("weights").get("tensor"))
    if tensor:
        raise tensor.fault("but a tree cannot hold weights")
    settings = {
        "units": _setting(node.get("dimensionalityUnits"), 1),
        "activation": _setting(node.get("activationFunction")),
        "trainable": _setting(node.get("trainable")),
        "name": _setting(node, key="codeName"),
    }
    for role in ("kernel", "bias"):
        for option in ("Initializer", "Constraint", "Regularizer"):
            settings[role + option] = _setting(node.get(role).get(role + option))
    options = {key: setting.value for key, setting in settings.items() if setting}
    return layer_from_options(options | {"use_bias": bool(node.get("bias"))}, entry.place)


def _formulas(nodes: list[Cursor], key: str) -> list[str]:
    """The nodes' formulas, as names. There are none unless all are there and differ."""
    codes = [node.get(key).get("code", "").text().strip() for node in nodes]
    return codes if len(set(codes) - {""}) == len(codes) else []


def _scaler(preprocessing: Cursor) -> Spec | None:
    if preprocessing.get("standardScaler"):  # It undoes any min-max, which comes first.
        return "standard"
    node = preprocessing.get("minMaxScaler")
    if not node:
        return None
    return {
        "name": "min_max",
        "minimum": _setting(node, 0, "minimum").read(finite),
        "maximum": _setting(node, 1, "maximum").read(finite),
    }


def _optimizer(node: Cursor) -> tuple[Spec, float | None]:
    """The optimizer, and its rate if the tree gives one."""
    node = node.get("optimizerType") or node  # In the older form, the name is on the node itself.
    kind = choice(node["type"].value, node.place, ["Optimizer", "Optimizer by Name", *_INSTANCES])
    given = {key: value.value for key, value in _config(node).entries().items() if value}
    lr = given.pop("learningRate", None)
    if kind in _INSTANCES:
        return {**given, "name": _INSTANCES[kind]}, lr
    return _config(node)["value"].text(), lr
