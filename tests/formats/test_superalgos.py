import json

import numpy as np
import pytest

import mlpfit
from helpers import DATA, close, numbers
from mlpfit import Dense, InputError, Trainer

FILE = DATA / "superalgos" / "model.json"
FEATURES = [f"chart.at01hs.candle.{name}" for name in ("open", "close", "max")]
_rng = np.random.default_rng(0)
X = _rng.normal([30_000, 30_000, 0], [500, 500, 1], (300, 3))
Y = (X[:, 1] > X[:, 0]) * 1


def nodes(tree):
    for value in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(value, dict | list):
            yield from nodes(value)
    if isinstance(tree, dict) and "project" in tree:
        yield tree


def tree_with(kind=None, remove=None, **changes):
    """The tree, with the first node of a type changed."""
    tree = json.loads(FILE.read_text())
    if kind:
        node = next(node for node in nodes(tree) if node["type"] == kind)
        node.pop(remove, None)
        node |= changes
    return tree


def test_it_builds_what_the_models_manager_built():
    expected = json.loads((DATA / "superalgos" / "expected.json").read_text())
    trainer, options = mlpfit.from_superalgos(FILE, seed=0)

    def named(option):
        return option and {"name": option["className"], **option["config"]}

    wanted = [
        {key: named(v) if "Regul" in key or "Constr" in key else v for key, v in layer.items()}
        for layer in expected["layers"]
    ]
    assert trainer.net.layers == mlpfit.init([expected["inputSize"], *wanted]).layers
    assert trainer.net.inputs == FEATURES
    assert (options["epochs"], options["batch_size"], options["shuffle"]) == (20, 16, True)
    assert mlpfit.load(FILE) == trainer.net


def test_it_trains_as_on_features_scaled_by_hand(capsys):
    trainer, options = mlpfit.from_superalgos(FILE, seed=0)
    alike = Trainer(trainer.net, lr=0.005, loss="binaryCrossentropy", metrics=["accuracy"], seed=0)
    a, b, c = X.T
    scaled = np.c_[(a - a.min()) / np.ptp(a), (b - b.mean()) / b.std(), c]
    history = trainer.fit(X, Y, **options)
    close(history["loss"], alike.fit(scaled, Y, epochs=20, batch_size=16)["loss"])
    close(trainer.net.predict(X), alike.predict(scaled), 1e-4)
    assert history["accuracy"][-1] > 0.75
    assert not capsys.readouterr().out


def test_a_workspace_and_the_running_form():
    expected, running = mlpfit.from_superalgos(FILE, seed=1)[0].net, tree_with()
    for node in list(nodes(running)):
        node |= {"referenceParent": node.pop("savedPayload", {}).get("referenceParent")}
        node |= {"config": json.loads(node.get("config", "null"))}
    roots = [{"type": "Input Shape"}, {"type": "Learning System", "name": "empty"}, tree_with()]
    workspace = {"type": "Workspace", "rootNodes": roots}
    for tree in running, workspace:
        assert mlpfit.from_superalgos(tree, seed=1)[0].net == expected
    roots.append(tree_with() | {"name": "Other"})
    with pytest.raises(InputError, match="'Direction', 'Other'"):
        mlpfit.from_superalgos(workspace)
    assert mlpfit.from_superalgos(workspace, seed=1, name="Other")[0].net == expected


@pytest.mark.parametrize(
    ("kind", "config", "optimizer"),
    [
        (None, {"value": "sgd"}, {"name": "sgd", "lr": 0.01}),
        ("Optimizer by Name", {"value": "RMSProp"}, {"name": "rmsprop", "lr": 0.001}),
        ("SGD Instance", {"learningRate": 0.3}, None),
        ("Momentum Instance", {"learningRate": 0.1, "momentum": 0.5, "useNesterov": True}, None),
        ("Adagrad Instance", {"learningRate": 0.1, "initialAccumulatorValue": 0.3}, None),
        ("Adadelta Instance", {"learningRate": 0.5, "rho": 0.8, "epsilon": 0.01}, None),
        ("Rmsprop Instance", {"learningRate": 0.01, "decay": 0.5, "centered": True}, None),
    ],
)
def test_optimizers(kind, config, optimizer):
    node = {"type": kind, "config": json.dumps(config)}
    changes = {"optimizerType": node} if kind else {"config": node["config"]}
    trainer, _ = mlpfit.from_superalgos(tree_with("Optimizer", "optimizerType", **changes), seed=0)
    optimizer = optimizer or {"name": kind.split()[0], **config}
    alike = Trainer(
        trainer.net, optimizer=optimizer, loss="binaryCrossentropy", metrics=["accuracy"]
    )
    for each in trainer, alike:
        each.step(X[:8] / 3e4, Y[:8])
    close(numbers(trainer.net), numbers(alike.net), 1e-7)


def test_defaults_and_an_input_shape_with_no_value():
    assert mlpfit.from_superalgos(tree_with("Model", "fitDataset"))[1]["batch_size"] == 32
    assert mlpfit.from_superalgos(tree_with("Verbose", config='{"value": 1}'))[1]["log"] is True
    tree = tree_with("Input Layer", inputShape={"type": "Input Shape", "config": "{}"})
    assert mlpfit.from_superalgos(tree)[0].net.sizes[0] == 3
    tree = tree_with("Input Layer", "inputFeatures", inputShape={"config": {"value": [7]}})
    assert mlpfit.from_superalgos(tree)[0].net.sizes[0] == 7
    tree = tree_with("Dense Layer", "bias", kernel=None, config="", activationFunction=None)
    assert mlpfit.from_superalgos(tree)[0].net.layers[0] == Dense(8, use_bias=False)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        (tree_with("Dense Layer", type="Dropout Layer"), "'hidden1' holds Dropout Layer"),
        (tree_with("Sequential Model", type="Functional Model"), "Functional Model"),
        (tree_with("Layers API", type="Core API"), "Core API"),
        (tree_with("Model", "compile"), "needs 'compile'"),
        (tree_with("Compile", "lossFunction"), "needs 'lossFunction'"),
        (tree_with("Input Layer", "savedPayload"), "must refer to the first layer"),
        (tree_with("Learning System", "machineLearningLibrary"), "machineLearningLibrary"),
        (
            tree_with("Kernel Constraint", config='{"value": "maxNorm|unitNorm"}'),
            "'hidden2'.*Accep",
        ),
        (tree_with("Epochs", config='{"value": 5,}'), "epochs.config: This is not JSON"),
        (tree_with("Dense Layer", weights={"tensor": {"config": {"value": [1]}}}), "cannot hold"),
    ],
)
def test_what_cannot_be_built(tree, message):
    with pytest.raises(InputError, match=message):
        mlpfit.from_superalgos(tree)


@pytest.mark.parametrize("is_named", [True, False])
def test_a_tree_starts_fit_table(is_named):
    columns = dict(zip(FEATURES if is_named else "abc", X.T, strict=True))
    table = dict(reversed(columns.items())) if is_named else columns
    result = mlpfit.fit_table(table | {"up": Y}, "up", net=FILE, seed=0)
    assert (result.history.epochs, result.net.inputs, result.net.classes) == (
        20,
        [*columns],
        [0, 1],
    )
    assert (result.net.predict_labels(table) == Y).mean() > 0.75
