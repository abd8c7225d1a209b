"""Losses, metrics, JavaScript and `predict_proba` read a table classifier's outputs alike."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from helpers import close, javascript, random_net, regression
from mlpfit import Dense, InputError, Net, Trainer, fit_table

X, _ = regression(60)
COUNTS = {"one output": [2], "one target": [3], "two targets": [2, 3]}
CASES = [
    *(("one output", activation) for activation in ("linear", "sigmoid", "tanh")),
    *(
        (targets, activation)
        for targets in ("one target", "two targets")
        for activation in ("linear", "sigmoid", "softmax", "log_softmax", "tanh")
    ),
]


def classifier(targets, activation):
    counts = COUNTS[targets]
    outputs = 1 if targets == "one output" else sum(counts)
    data = random_net([3, Dense(outputs, activation)]).to_json()
    listed = [{"name": f"t{i}", "classes": list("abc"[:n])} for i, n in enumerate(counts)]
    return Net.from_json(data | {"mlpfit": {"version": 1, "outputs": {"targets": listed}}})


def by_hand(net, targets, activation):
    """The probabilities of each target's classes."""
    kernel, bias = net.weights[0]
    logits = X.astype(float) @ kernel + bias
    logits = np.tanh(logits) if activation == "tanh" else logits
    if targets == "one output":
        return [np.c_[expit(-logits), expit(logits)]]
    parts = np.split(logits, np.cumsum(COUNTS[targets])[:-1], axis=1)
    if activation == "sigmoid":
        return [expit(part) / expit(part).sum(1, keepdims=True) for part in parts]
    return [softmax(part, axis=1) for part in parts]


@pytest.mark.parametrize(("targets", "activation"), CASES)
def test_cross_entropy_and_accuracy_are_those_of_the_probabilities(targets, activation):
    net = classifier(targets, activation)
    chances = by_hand(net, targets, activation)
    close(net.predict_proba(X), np.hstack(chances))

    labels = [np.arange(len(X)) % count for count in COUNTS[targets]]
    y = np.hstack([np.eye(p.shape[1])[own] for p, own in zip(chances, labels, strict=True)])
    loss = "binary_crossentropy" if targets == "one output" else "categorical_crossentropy"
    trainer = Trainer(net, loss=loss, metrics=["accuracy", "crossentropy"])
    found = trainer.evaluate(X, y[:, -net.sizes[-1] :])
    pairs = list(zip(chances, labels, strict=True))
    entropy = np.mean([-np.log(p[np.arange(len(X)), own]) for p, own in pairs])
    accuracy = np.mean([p.argmax(1) == own for p, own in pairs])
    close([found["loss"], found["crossentropy"], found["accuracy"]], [entropy, entropy, accuracy])


def test_javascript_gives_the_same_probabilities(tmp_path):
    jobs = []
    for i, case in enumerate(CASES):
        classifier(*case).save(tmp_path / f"{i}.mjs")
        jobs.append({"file": tmp_path / f"{i}.mjs", "name": "predictProba", "x": X.tolist()})
    for case, found in zip(CASES, javascript("module.mjs", jobs), strict=True):
        close(found, np.hstack(by_hand(classifier(*case), *case)))


def test_a_loss_cannot_change_what_a_tables_logits_mean():
    table = {"x": np.full(2000, 0.5), "y": np.where(np.arange(2000) % 10 < 7, "yes", "no")}
    options = {"hidden": [], "epochs": 100, "lr": 0.2, "seed": 0}
    net = fit_table(table, "y", loss="binary_crossentropy", **options).net
    assert net.predict_proba({"x": 0.5})[1] == pytest.approx(0.7, abs=0.02)


def test_one_class_index_cannot_stand_for_two_targets():
    trainer = Trainer(classifier("two targets", "linear"), loss="sparse_categorical_crossentropy")
    with pytest.raises(InputError, match="2 targets"):
        trainer.step(X, np.zeros(len(X)))
