"""Pickles as released versions wrote them, and as this one does.

Neither the stored ones nor what they gave may ever change.
"""

import io
import json
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import mlpfit
from helpers import DATA, close, numbers, python
from mlpfit import old_pickles
from mlpfit.sklearn import MLPClassifier, MLPRegressor

STORED = sorted((DATA / "stored").glob("pickles-*/*.pkl"))
each_stored = pytest.mark.parametrize("file", STORED, ids=lambda f: f"{f.parent.name}/{f.stem}")
X = np.array([[0.5, -1.0, 2.0], [0.0, 0.25, -0.75], [-1.5, 1.0, 0.125], [1.0, 1.0, -2.0]])
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
HOUSES = [
    {"area": 80.5, "town": "Köln", "lift": True, "sold": "2023-05-17", "age": 12, "price": 900.0},
    {"area": 1500, "town": "Nice", "lift": False, "sold": "2022-02-01", "age": None, "price": 6e3},
]

UNNAMED_RESULTS = {
    ("mlpfit.base.checks", "WithArguments"),
    ("mlpfit.net.affine", "InputScaling"),
    ("mlpfit.net.summary", "Summary"),
    *(("mlpfit.net.weights", name) for name in ("Weights", "NormedWeights", "NormWeights")),
}
"""Classes with no public name, of which a caller can pickle an object by itself."""

# scikit-learn warns of any pickle from another of its versions, whole or not.
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def view_net(net, x=X):
    return {
        "json": net.to_json(),
        "sizes": net.sizes,
        "inputs": net.inputs,
        "outputs": net.outputs,
        "classes": net.classes,
        "predict": net.predict(x),
    }


def view_table_net(net):
    return view_net(net, HOUSES) | {
        "predict_proba": net.predict_proba(HOUSES),
        "predict_records": net.predict_records(HOUSES),
    }


def view_history(history):
    return {
        "figures": dict(history),
        "epochs": history.epochs,
        "stop_reason": history.stop_reason,
        "best_epoch": history.best_epoch,
    }


def view_sweep(sweep):
    return {
        "nets": [view_net(net) for net in sweep],
        "histories": [view_history(history) for history in sweep.histories],
        "table": sweep.table(),
        "folds": sweep.folds,
        "predict": sweep.predict(X),
        "best": sweep.best().table(),
        "out_of_fold": sweep.out_of_fold(),
        "ensemble": sweep.ensemble().predict(X),
    }


def view_table_result(result):
    axes = result.plot(ax=Figure().subplots())
    return {
        "net": view_net(result.net, HOUSES),
        "history": view_history(result.history),
        "scores": result.scores,
        "task": result.task,
        "notes": result.notes,
        "validation_rows": result.validation_rows,
        "plotted": axes.collections[0].get_offsets(),
    }


def view_estimator(estimator, y):
    view = {
        "params": estimator.get_params(),
        "net_": view_net(estimator.net_),
        "history_": view_history(estimator.history_),
        "n_features_in_": estimator.n_features_in_,
        "feature_names_in_": estimator.feature_names_in_,
        "predict": estimator.predict(FRAME),
        "score": np.array(estimator.score(FRAME, y)),
    }
    return view | {"after partial_fit": numbers(estimator.partial_fit(FRAME, y).net_)}


def view_regressor(regressor):
    return view_estimator(regressor, [0.5, -0.25, 1.0, 0.0])


def view_classifier(classifier):
    view = {"classes_": classifier.classes_, "predict_proba": classifier.predict_proba(FRAME)}
    return view | view_estimator(classifier, ["ash", "elm", "oak", "ash"])


def view_layers(parts):
    """Things that hold a name with arguments, such as an activation with a slope."""
    estimator, error = parts["estimator"], parts["error"]
    return {
        "layer": repr(parts["layer"]),
        "is hashable": parts["layer"] in {estimator.hidden_layer_sizes[0]},
        "initializer": parts["initializer"]((2, 2)),
        "weights": list(parts["weights"]._asdict().values()),
        "summary": [str(parts["summary"]), parts["summary"]._repr_html_()],
        "error": [isinstance(error, mlpfit.InputError), str(error)],
        "predict": estimator.predict(X),
        "after partial_fit": numbers(estimator.partial_fit(X, X[:, :2]).net_),
    }


def view_core(parts):
    batch = {"x": X, "y": X[:, 0]}
    state, info = jax.jit(parts["learner"].step)(parts["state"], batch)
    scheduled, _ = parts["scheduled"].step(parts["state"], batch)
    return {
        "after a scheduled step": numbers(mlpfit.Net.from_flax(scheduled.model)),
        "model": np.asarray(parts["model"](X)),
        "info": np.array([parts["info"].loss, info.loss, info.metrics["mae"]]),
        "after a step": numbers(mlpfit.Net.from_flax(state.model)),
    }


def view_classification(result):
    axes = result.plot("town", ax=Figure().subplots())
    return {
        "net": view_table_net(result.net),
        "scores": result.scores,
        "plotted": axes.images[0].get_array().tolist(),
        "labels": [label.get_text() for label in axes.get_xticklabels()],
    }


def view_cross_validation(result):
    return view_table_result(result) | {
        "importance": np.array(list(result.importance().values())),
        "most important": list(result.importance()),
        "interval": np.array(result.net.predict_interval(HOUSES, level=0.8)),
        "printed": repr(result),
    }


def view_functions(functions):
    """As a queue of jobs may hold them."""
    return {name: function is getattr(mlpfit, name) for name, function in functions.items()}


def view_attributes(attributes):
    mean, std, clip = attributes["scaling"]
    regularizer = dict(attributes["regularizer"])
    return {"mean": mean, "std": std, "clip": clip, "regularizer": regularizer}


VIEWS = {
    "attributes": (dict, view_attributes),
    "functions": (dict, view_functions),
    "layers": (dict, view_layers),
    "core": (dict, view_core),
    "classification": (mlpfit.TableResult, view_classification),
    "net": (mlpfit.Net, view_net),
    "table-net": (mlpfit.Net, view_table_net),
    "history": (mlpfit.History, view_history),
    "sweep": (mlpfit.Sweep, view_sweep),
    "table-result": (mlpfit.TableResult, view_table_result),
    "cross-validation": (mlpfit.TableResult, view_cross_validation),
    "streamed-regressor": (MLPRegressor, view_regressor),
    "regressor": (MLPRegressor, view_regressor),
    "classifier": (MLPClassifier, view_classifier),
}


def assert_holds(found, expected, place):
    """A dict may gain keys, and arrays of floats may round otherwise. All else is exact."""
    if isinstance(found, np.ndarray) and found.dtype.kind == "f":
        close(found, expected)
    elif isinstance(expected, dict):
        assert found.keys() >= expected.keys(), place
        for key in expected:
            assert_holds(found[key], expected[key], f"{place}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), place
        for i in range(len(expected)):
            assert_holds(found[i], expected[i], f"{place}[{i}]")
    else:
        assert found == expected, place


def assert_is_whole(opened, file):
    cls, view = VIEWS[file.stem]
    assert type(opened) is cls
    assert_holds(view(opened), json.loads(file.with_suffix(".json").read_text("utf-8")), file.stem)


def test_each_release_has_its_pickles():
    releases = {file.stem for file in (DATA / "interface").glob("*.json")}
    assert {file.parent.name.removeprefix("pickles-") for file in STORED} == releases


@each_stored
def test_pickles_open_whole(file):
    assert_is_whole(pickle.loads(file.read_bytes()), file)


class Recording(pickle.Unpickler):
    """Notes each class and function that a pickle names."""

    def __init__(self, content):
        super().__init__(io.BytesIO(content))
        self.named = set()

    def find_class(self, module, name):
        self.named.add((module, name))
        return super().find_class(module, name)


def names_of_ours(content):
    unpickler = Recording(content)
    unpickler.load()
    return {(module, name) for module, name in unpickler.named if module.startswith("mlpfit")}


@each_stored
def test_new_pickles_name_only_what_is_public_and_open_whole(file):
    content = pickle.dumps(pickle.loads(file.read_bytes()))
    public = {
        (module.__name__, name)
        for module in (mlpfit, mlpfit.core, mlpfit.sklearn)
        for name in module.__all__
    }
    is_of_parts = file.stem in ("attributes", "layers")
    assert names_of_ours(content) - public <= (UNNAMED_RESULTS if is_of_parts else set())
    assert_is_whole(pickle.loads(content), file)


def test_every_entry_of_the_map_is_there_for_a_stored_pickle():
    named = set().union(*(names_of_ours(path.read_bytes()) for path in STORED))
    mapped = {(module, name) for module, names in old_pickles.MOVED.items() for name in names}
    assert mapped - named == {("mlpfit.net.errors", "DivergedError")}


@pytest.mark.parametrize("name", ["regressor", "sweep", "table-result"])
def test_an_old_pickle_opens_before_anything_has_imported_mlpfit(name):
    code = "import pickle, sys; print(type(pickle.load(open(sys.argv[1], 'rb'))).__name__)"
    file = DATA / "stored" / "pickles-0.1.0" / f"{name}.pkl"
    assert python(code, file).strip() == VIEWS[name][0].__name__


def test_learners_that_vmap_has_stacked_can_be_pickled():
    stacked = jax.vmap(lambda lr: mlpfit.core.learner(lr=lr, clip_norm=2 * lr))(np.float32([1, 3]))
    leaves, structure = jax.tree.flatten(pickle.loads(pickle.dumps(stacked)))
    assert (np.array(leaves).tolist(), structure) == ([[1, 3], [2, 6]], jax.tree.structure(stacked))
