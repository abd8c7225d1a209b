"""Losses, metrics, JavaScript and `predict_proba` read a table classifier's outputs alike."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import precision_score, r2_score, recall_score

from helpers import close, javascript, random_net, regression
from mlpfit import Dense, InputError, Net, Trainer, evaluate, fit_table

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


def entropy(y, p):
    return -(y * np.log(p) + (1 - y) * np.log(1 - p)).mean(1)


FORMULAS = {
    "mse": lambda y, p: np.square(y - p).mean(1),
    "mae": lambda y, p: np.abs(y - p).mean(1),
    "kld": lambda y, p: -(y * np.log(p)).sum(1),
    "categorical_crossentropy": lambda y, p: -(y * np.log(p)).sum(1),
    "binary_crossentropy": entropy,
    "categorical_accuracy": lambda y, p: y.argmax(1) == p.argmax(1),
}


@pytest.mark.parametrize(("targets", "activation"), CASES[:2] + CASES[3:7] + CASES[8:10])
def test_every_loss_and_metric_is_that_of_the_probabilities(targets, activation):
    net = classifier(targets, activation)
    chances = by_hand(net, targets, activation)
    hot = [np.eye(count)[np.arange(len(X)) % count] for count in COUNTS[targets]]
    y = np.hstack(hot)[:, -net.sizes[-1] :]
    found = Trainer(net, loss="binary_crossentropy", metrics=[*FORMULAS, "r2"]).evaluate(X, y)
    for name, formula in FORMULAS.items():
        close(found[name], np.mean(list(map(formula, hot, chances))), 1e-4)
    close(found["loss"], found["binary_crossentropy"])
    close(found["r2"], r2_score(y, np.hstack(chances)[:, -net.sizes[-1] :]), 1e-4)


def test_metrics_read_logits_as_the_cross_entropy_does():
    net, y = random_net([3, 2]), np.eye(2)[np.arange(len(X)) % 2]
    found = Trainer(net, loss="binary_crossentropy", metrics=["mse"]).evaluate(X, y)
    close(found["mse"], np.square(expit(net.predict(X)) - y).mean())


def test_the_accuracy_of_a_softmax_is_that_of_its_labels_under_any_loss():
    net, labels = random_net([3, Dense(3, "softmax")]), np.arange(len(X)) % 3
    trainer = Trainer(net, loss="binary_crossentropy", metrics=["accuracy"])
    assert trainer.evaluate(X, np.eye(3)[labels])["correct"] == sum(net.predict_labels(X) == labels)


@pytest.mark.parametrize("loss", ["mse", "kld"])
def test_any_proper_loss_gives_true_probabilities(loss):
    table = {"x": np.full(2000, 0.5), "y": np.where(np.arange(2000) % 10 < 7, "yes", "no")}
    net = fit_table(table, "y", loss=loss, hidden=[], epochs=100, lr=0.2, seed=0).net
    assert net.predict_proba({"x": 0.5})[1] == pytest.approx(0.7, abs=0.02)


def test_sigmoids_of_classes_are_each_trained_to_be_a_probability():
    trainer = Trainer(classifier("one target", "sigmoid"), loss="binary_crossentropy", lr=0.1)
    trainer.fit(np.zeros((10, 3)), np.eye(3)[[0] * 7 + [1, 1, 2]], epochs=500)
    close(trainer.predict(np.zeros(3)), [0.7, 0.2, 0.1], 1e-3)


def test_a_cross_entropy_cannot_train_a_tables_numbers():
    with pytest.raises(InputError, match="would train logits"):
        fit_table({"x": X[:, 0], "y": expit(X[:, 1])}, "y", loss="binary_crossentropy")


def test_one_class_weight_cannot_serve_two_targets():
    trainer = Trainer(classifier("two targets", "linear"))
    with pytest.raises(InputError, match="several targets"):
        trainer.fit(X, np.zeros((len(X), 5)), epochs=1, class_weight=[1, 2, 1, 1, 1])


def precision_and_recall(labels, chances):
    average = "binary" if chances.shape[1] == 2 else "macro"
    return [
        score(labels, chances.argmax(1), average=average, zero_division=0)
        for score in (precision_score, recall_score)
    ]


@pytest.mark.parametrize(
    ("last", "loss"),
    [
        (Dense(2, "softmax"), "mse"),
        (Dense(3, "log_softmax"), "categorical_crossentropy"),
        (Dense(12), "sparse_categorical_crossentropy"),
    ],
)
def test_precision_and_recall_of_a_softmax_are_scikit_learns(last, loss):
    x, _ = regression(700)
    # Sorted, so that batches differ. Of the twelve classes, some are in no row.
    net, labels = random_net([3, last]), np.arange(700) ** 2 * min(last.units, 5) // 700**2
    y = labels if "sparse" in loss else np.eye(last.units)[labels]
    found = Trainer(net, loss=loss, metrics=["precision", "recall"]).evaluate(x, y)
    close([found["precision"], found["recall"]], precision_and_recall(labels, net.predict(x)))


def test_precision_and_recall_of_several_targets_are_their_mean():
    net = classifier("two targets", "sigmoid")
    labels = [np.arange(len(X)) % count for count in (2, 3)]
    y = np.hstack([np.eye(own.max() + 1)[own] for own in labels])
    found = Trainer(net, metrics=["precision", "recall"]).step(X, y).metrics
    each = map(precision_and_recall, labels, by_hand(net, "two targets", "sigmoid"))
    close([found["precision"], found["recall"]], np.mean(list(each), 0))


TAGGER = random_net([3, Dense(3, "sigmoid")], outputs=["p", "q", "r"])
CHANCES = expit(X @ TAGGER.weights[0].kernel + TAGGER.weights[0].bias)


def test_a_multi_label_net_gives_every_label(tmp_path):
    TAGGER.save(tmp_path / "net.mjs")
    job = {"file": tmp_path / "net.mjs", "name": "predictLabels", "x": X.tolist()}
    usual, strict = javascript("module.mjs", [job, job | {"options": {"threshold": 0.8}}])
    assert usual == TAGGER.predict_labels(X).tolist() == (CHANCES > 0.5).tolist()
    assert strict == TAGGER.predict_labels(X, threshold=0.8).tolist() == (CHANCES > 0.8).tolist()
    assert TAGGER.predict_labels(X[0]).tolist() == usual[0]
    assert classifier("one target", "sigmoid").predict_labels(X).shape == (len(X),)


def test_a_multi_label_net_is_scored_by_every_label():
    y = X > 0
    is_right = (CHANCES > 0.5) == y
    found = Trainer(TAGGER, metrics=["accuracy", "recall"]).evaluate(X, y)
    close([found["accuracy"], found["recall"]], [is_right.mean(), is_right[y].mean()])
    scores = evaluate(TAGGER, dict(zip("abcpqr", np.hstack([X, y]).T, strict=True)))
    close([scores[f"{name}/accuracy"] for name in "pqr"], is_right.mean(0))
