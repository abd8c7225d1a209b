"""Whole fits, against those recorded from TensorFlow.js."""

import numpy as np
import pytest

from helpers import close, numbers, vectors
from mlpfit import Net, Trainer, fit_net, init

CASES = {case["name"]: case for case in vectors("training")["cases"]}
THEIR_KEYS = {"accuracy": "acc", "crossentropy": "ce"}


@pytest.mark.parametrize("case", vectors("fit_net")["cases"], ids=lambda case: case["name"])
def test_fit_net(case, either_path):
    net = Net.from_json(case["net"])
    xs, ys = np.reshape(case["xs"], (-1, net.sizes[0])), case["ys"]
    options = {"epochs": case["epochs"], "batch_size": case["batch_size"], "shuffle": False}
    fitted = fit_net(case["net"], xs.tolist(), ys, lr=case["lr"], **options)
    close(numbers(fitted), numbers(case["expected_net"]), 1e-4)
    close(Net.from_json(fitted).predict(xs).ravel(), case["expected_predictions"], 1e-4)
    close(Trainer(net, lr=case["lr"]).fit(xs, ys, **options)["loss"], case["expected_loss"], 1e-4)


def fit(case):
    net = init([case["net"]["sizes"][0], *case["layers"]]).with_weights(Net.from_json(case["net"]))
    trainer = Trainer(net, **{key: case[key] for key in ("optimizer", "loss", "metrics")})
    options = ("epochs", "batch_size", "validation_split", "class_weight")
    trainer.fit(case["xs"], case["ys"], shuffle=False, **{key: case.get(key) for key in options})
    return trainer


def their_key(key):
    prefix, _, name = key.rpartition("_")
    return "_".join(filter(None, [prefix, THEIR_KEYS.get(name, name)]))


# Leaving penalties out of val_loss is tagged, but is what we do too.
SHARED = [n for n, c in CASES.items() if c.get("quirk") in (None, "val_loss_omits_penalty")]


@pytest.mark.parametrize("name", SHARED)
def test_training(name):
    trainer, expected = fit(CASES[name]), CASES[name]["expected_history"]
    close(numbers(trainer.net), numbers(CASES[name]["expected_net"]))
    assert set(map(their_key, trainer.history)) == set(expected)
    for key, values in trainer.history.items():
        close(values, expected[their_key(key)])


def test_a_plain_fit_applies_constraints():
    net = fit(CASES["constraint_unitNorm_plain_fit"]).net
    kernels = [k for (k, _), x in zip(net.weights, net.layers, strict=True) if x.kernel_constraint]
    close(np.linalg.norm(kernels[0], axis=0), np.ones(kernels[0].shape[1]))
