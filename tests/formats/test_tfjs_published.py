"""Graph models, and the files that ml5.js and Teachable Machine keep beside a model."""

import base64
import json
import shutil

import numpy as np
import pytest

import mlpfit
from helpers import DATA, close, javascript, random_net, regression
from mlpfit import Dense, InputError

X = 2 * regression(9, 4)[0]


def published(folder, net, name="model", **files):
    """The net as another program would have saved it, with these JSON files beside it."""
    net.save(folder, format="tfjs")
    model = json.loads((folder / "model.json").read_text())
    (folder / "model.json").unlink()
    kept = {key: model[key] for key in ("modelTopology", "weightsManifest")}
    for stem, content in ({name: kept} | files).items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder / f"{name}.json"


def number(low, high):
    return {"dtype": "number", "min": low, "max": high}


def label(*values):
    legend = {value: np.eye(len(values))[values.index(value)].tolist() for value in sorted(values)}
    return {"dtype": "string", "min": 0, "max": 1, "uniqueValues": values, "legend": legend}


def meta(inputs, outputs, is_normalized=True):
    return {"inputs": inputs, "outputs": outputs, "isNormalized": is_normalized}


REGRESSOR = random_net([4, 5, Dense(1, "sigmoid")])
CLASSIFIER = random_net([4, 5, Dense(3, "softmax")])
HOUSE = {"area": number(20, 220), "town": label("Nice", "Köln"), "floors": number(3, 3)}
RENT = meta(HOUSE, {"rent": number(500, 1500)})


def test_ml5s_scaling_and_names(tmp_path):
    net = mlpfit.load(published(tmp_path, REGRESSOR, "rent", rent_meta=RENT))
    assert (net.inputs, net.outputs) == (["area", "town", "floors"], ["rent"])
    wanted = 500 + 1000 * REGRESSOR.predict([0.25, 0, 1, 0])
    close(net.predict({"town": "Köln", "floors": 9, "area": 70}), wanted)
    close(net.predict([70, 0, 1, 9]), wanted)
    with pytest.raises(InputError, match="floors"):
        net.predict({"town": "Köln", "area": 70})


def test_ml5s_labels_are_in_the_order_of_training(tmp_path):
    inputs = {str(i): number(-1, 3) for i in range(4)}
    for is_normalized, seen in (True, (X + 1) / 4), (False, X):
        found = meta(inputs, {"digit": label("2", "0", "+")}, is_normalized)
        net = mlpfit.load(published(tmp_path / str(is_normalized), CLASSIFIER, model_meta=found))
        assert (net.inputs, net.outputs, net.classes) == (None, ["digit"], ["2", "0", "+"])
        close(net.predict_proba(X), CLASSIFIER.predict(seen))


def test_numbered_inputs_are_in_javascripts_order(tmp_path):
    inputs = {name: number(0, top) for name, top in [("b", 4), ("10", 3), ("2", 2), ("a", 5)]}
    net = mlpfit.load(published(tmp_path, REGRESSOR, model_meta=meta(inputs, {"0": number(0, 1)})))
    assert net.inputs == ["2", "10", "b", "a"]
    close(net.predict(X), REGRESSOR.predict(X / [2, 3, 4, 5]))


def test_a_net_saved_over_ml5s_is_not_scaled_twice(tmp_path):
    found = meta({name: number(5, 9) for name in "abcd"}, {"rent": number(500, 1500)})
    net = mlpfit.load(published(tmp_path, REGRESSOR, model_meta=found))
    with pytest.warns(UserWarning, match="set isNormalized to false"):
        net.save(tmp_path, format="tfjs")
    assert mlpfit.load(tmp_path) == net


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(RENT)[:-5], "not JSON"),
        (
            json.dumps(meta({"area": number(0, 1)}, RENT["outputs"])),
            "1 inputs, but the model has 4",
        ),
        (json.dumps(meta(HOUSE, {"rent": number(None, 1)})), "outputs.rent needs 'min'"),
    ],
)
def test_a_file_of_ml5s_that_does_not_fit_is_not_ignored(tmp_path, content, message):
    file = published(tmp_path, REGRESSOR)
    (tmp_path / "model_meta.json").write_text(content)
    with pytest.raises(InputError, match=f"model_meta.json lies beside.*{message}.*move it away"):
        mlpfit.load(file)


def test_teachable_machines_labels(tmp_path):
    found = {"tfjsVersion": "1.7.4", "tmVersion": "2.4.7", "labels": ["Up", "Down", "Class 3"]}
    net = mlpfit.load(published(tmp_path / "a", CLASSIFIER, metadata=found))
    assert net.classes == found["labels"]
    assert (net.predict_labels(X) == np.take(net.classes, CLASSIFIER.predict(X).argmax(1))).all()
    with pytest.warns(UserWarning, match="labels that are alike"):
        net = mlpfit.load(
            published(tmp_path / "b", CLASSIFIER, metadata=found | {"labels": ["a"] * 3})
        )
    assert net.classes == [0, 1, 2]
    with pytest.raises(InputError, match="2 outputs, but the model has 3"):
        mlpfit.load(published(tmp_path / "c", CLASSIFIER, metadata=found | {"labels": ["a", "b"]}))


def test_other_programs_files_of_the_same_names_are_left_alone(tmp_path):
    bare = mlpfit.load(published(tmp_path / "a", CLASSIFIER))
    others = {"metadata": ["x"], "model_meta": {"accuracy": 0.75}}
    assert mlpfit.load(published(tmp_path / "b", CLASSIFIER, **others)) == bare


def test_labels_that_cannot_be_read_earn_a_warning(tmp_path):
    file = published(tmp_path, CLASSIFIER)
    (tmp_path / "metadata.json").write_text('{"labels": ["a", "b", "c",]}')
    with pytest.warns(UserWarning, match=r"labels in metadata\.json are left out.*not JSON"):
        assert mlpfit.load(file).classes == [0, 1, 2]


def graph_with(folder, change):
    shutil.copytree(DATA / "keras" / "keras3-norms-graph", folder)
    model = json.loads((folder / "model.json").read_text())
    nodes = model["modelTopology"]["node"]
    change(model, next(node for node in nodes if node["op"] == "_FusedMatMul"))
    (folder / "model.json").write_text(json.dumps(model))
    return folder


def fusing(*names, **settings):
    def change(model, node):
        listed = [base64.b64encode(name.encode()).decode() for name in names]
        node["attr"] |= {"fused_ops": {"list": {"s": listed}}, **settings}

    return change


def as_early_converters_wrote(model, node):
    del model["format"], model["signature"]
    model["modelTopology"]["node"].reverse()


def test_graph_models_mean_what_they_do_in_tensorflow_js(tmp_path):
    changes = [
        as_early_converters_wrote,
        *(fusing("BiasAdd", name) for name in ("Elu", "Relu6", "Sigmoid")),
        fusing("BiasAdd", "LeakyRelu", leakyrelu_alpha={"f": 0.35}),
    ]
    folders = [graph_with(tmp_path / str(i), change) for i, change in enumerate(changes)]
    jobs = [{"folder": folder, "x": X.reshape(-1, 2, 2).tolist()} for folder in folders]
    for folder, theirs in zip(folders, javascript("tfjs.cjs", jobs), strict=True):
        close(mlpfit.load(folder).predict(X), theirs["y"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model, node: node.update(op="_FusedConv2D"), r"dense_\d.*\(_FusedConv2D\)"),
        (fusing("BiasAdd", "Swish"), "fused with 'Swish'"),
        (fusing("BiasAdd", transpose_a={"b": True}), "_FusedMatMul"),
        (fusing("BiasAdd", "LeakyRelu", leakyrelu_alpha={"f": None}), "alpha needs 'f'"),
        (fusing("BiasAdd", gain={"f": 2}), "has the attribute 'gain'"),
        (fusing("BiasAdd", T={"type": "DT_INT32"}), "computes in 'DT_INT32'"),
        (lambda model, node: model["signature"]["outputs"].update(z=node), "a net has one"),
    ],
)
def test_what_a_graph_model_cannot_have(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        mlpfit.load(graph_with(tmp_path / "model", change))
