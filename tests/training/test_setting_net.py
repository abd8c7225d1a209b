"""Going on from other weights, or from another scaling, under the same optimizer state."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mlpfit
from helpers import close, gradients, numbers, random_net, regression
from mlpfit import Dense, InputError, Trainer

X, Y = regression(2048)
RAW = 20 * X[:16] + 100


def objective(models, batch, context, key):
    net = models["q"] if isinstance(models, dict) else models
    return jnp.mean((net(batch["x"]) - batch["y"]) ** 2)


def test_a_reset_keeps_the_optimizers_state(compilations):
    old, new = random_net([3, 4, 1], 0), random_net([3, 4, 1], 1)
    trainer = Trainer(old, optimizer={"name": "momentum", "momentum": 0.5}, lr=0.1)
    trainer.step(X[:16], Y[:16])
    compilations.clear()
    trainer.net = new
    assert trainer.net == new
    assert trainer.predict(X[0]) == new.predict(X[0])
    trainer.step(X[:16], Y[:16])
    first, second = (
        np.concatenate([np.append(k.T, b) for k, b in gradients(net.weights, X[:16], Y[:16])[1]])
        for net in (old, new)
    )
    close(numbers(trainer.net), numbers(new) - 0.1 * (second + 0.5 * first))
    assert (trainer.updates, compilations) == (2, [])


@pytest.mark.parametrize("kind", ["loss", "objective", "agent"])
def test_a_normaliser_changes_without_compiling_and_is_never_trained(kind, compilations, tmp_path):
    def wrap(net):
        return {"q": net} if kind == "agent" else net

    def unwrap(tree):
        return tree["q"] if kind == "agent" else tree

    code = {
        "loss": {},
        "objective": {"objective": objective},
        "agent": {"objective": {"q": objective}},
    }
    options = code[kind] | {"optimizer": {"name": "adamw", "weight_decay": 0.5}, "lr": 0.01}
    targets = {"q": 0.5} if kind == "agent" else None
    bare = random_net([3, Dense(4, "tanh", pre_norm="rms"), 1])
    on_scaled = Trainer(wrap(bare), **options)
    trainer = Trainer(wrap(bare.with_scaling(0, 1, clip=9)), targets=targets, **options)
    for i, (mean, std, clip) in enumerate([(100, 20, 1), ([90, 95, 99], 10, 2), (0, 50, 2.2)]):
        tree = trainer.net
        scaled = unwrap(tree).with_scaling(mean, std, clip)
        trainer.net = tree | {"q": scaled} if kind == "agent" else scaled
        loss = trainer.step({"x": RAW, "y": Y[:16]}).loss
        close(loss, on_scaled.step({"x": ((RAW - mean) / std).clip(-clip, clip), "y": Y[:16]}).loss)
        assert unwrap(trainer.net).scaling == scaled.scaling
        if i == 0:
            compilations.clear()
    assert not compilations
    close(numbers(unwrap(trainer.net)), numbers(unwrap(on_scaled.net)))
    close(unwrap(trainer.model)(RAW), unwrap(trainer.net).predict(RAW))
    if kind == "agent":
        assert trainer.net["q_target"].scaling == scaled.scaling
    trainer.save(tmp_path / "run.ckpt")
    resumed = Trainer.load(tmp_path / "run.ckpt", **code[kind])
    for each in trainer, resumed:
        each.step({"x": RAW, "y": Y[:16]})
    assert resumed.net == trainer.net


def test_a_net_in_the_context_brings_its_scaling_as_data(on_cpu, compilations):
    trainer = Trainer({"a": 0.0}, objective=lambda m, batch, net, key: net(batch["x"]).mean())
    for i, mean in enumerate([100, 90, 80, 70]):
        net = random_net([3, 1]).with_scaling(mean, 20, clip=1)
        info = trainer.step({"x": RAW}, context=net.to_flax() if i % 2 else net)
        close(info.loss, net.predict(RAW).mean())
        if i == 0:
            compilations.clear()
    assert not compilations


def test_a_large_prediction_under_an_objective_is_scaled_once():
    net = mlpfit.init([3, 256, 256, 1], seed=0).with_scaling(1, 2, clip=1)
    close(Trainer(net, objective=objective).predict(X), net.predict(X))


def test_a_target_that_is_left_out_is_a_new_copy():
    old, new = random_net([3, 1], 0), random_net([3, 1], 1)
    trainer = Trainer({"q": old}, objective=objective, targets={"q": 0.1})
    trainer.net = trainer.net | {"q": new}
    assert trainer.net == {"q": new, "q_target": old}
    trainer.net = {"q": new.to_flax()}
    assert trainer.net == {"q": new, "q_target": new}


def test_a_net_that_was_folded_goes_on_in_its_units():
    folded = random_net([3, 4, 1]).with_scaling(100, 20).folded()
    trainer, direct = Trainer(mlpfit.init([3, 4, 1])), Trainer(folded)
    trainer.net = folded
    for each in trainer, direct:
        each.step(RAW, Y[:16])
    assert trainer.net == direct.net


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"q": mlpfit.init([3, 1])}, r"net lacks \['shift'\]"),
        ({"q": mlpfit.init([3, 1]), "shift": 0, "more": 0}, r"also has \['more'\]"),
        ({"q": mlpfit.init([3, 2]), "shift": 0}, r"net\['q'\] is a net of 3 inputs and \[Dense\(2"),
        ({"q": mlpfit.init([3, Dense(1, "tanh")]), "shift": 0}, "must be like the trainer's"),
        ({"q": mlpfit.init([3, Dense(1, trainable=False)]), "shift": 0}, "trainable=False"),
        ({"q": mlpfit.init([3, 1]), "shift": [0, 0]}, "lacks"),
        ({"q": mlpfit.init([3, 1]), "shift": np.zeros(2)}, r"shape \(2,\).*shape \(\)"),
        ({"q": mlpfit.init([3, 1]), "shift": np.nan}, "is nan"),
        (mlpfit.init([3, 1]), "must be built like"),
    ],
)
def test_another_kind_of_tree_is_refused_and_nothing_changes(tree, message):
    trainer = Trainer({"q": random_net([3, 1]), "shift": 1.0}, objective=objective)
    with pytest.raises(InputError, match=message):
        trainer.net = tree
    assert trainer.net == {"q": random_net([3, 1]), "shift": 1.0}


def test_a_scaling_survives_the_way_through_a_model(tmp_path):
    net, batch = random_net([3, 4, 1]).with_scaling(100, 20), {"x": RAW, "y": Y[:16]}
    trainer, learner = Trainer(net), mlpfit.core.learner()
    trainer.step(batch)
    state, _ = learner.step(learner.init(net.to_flax(), jax.random.key(0)), batch)
    close(numbers(mlpfit.Net.from_flax(state.model)), numbers(trainer.net))
    before = trainer.net
    trainer.net = trainer.model
    assert trainer.net == before
    Trainer({"q": net}, objective={"q": objective}).save(tmp_path / "agent.ckpt")
    agent = Trainer.load(tmp_path / "agent.ckpt", objective={"q": objective})
    agent.net = {"q": agent.model["q"].reinit(jax.random.key(0))}
    assert agent.net["q"].scaling == net.scaling


def test_a_measured_scaling_stays_apart_in_a_model_and_carries_on_if_it_is_folded():
    trainer, undisturbed = (Trainer(mlpfit.init([3, 4, 1], seed=0), seed=0) for _ in range(2))
    for each in trainer, undisturbed:
        each.fit(RAW, Y[:16], epochs=1, scale="standard")
    assert mlpfit.Net.from_flax(trainer.model) == trainer.net
    close(trainer.model(RAW), trainer.predict(RAW))
    with pytest.warns(UserWarning, match="net has no scaling, unlike the net that it replaces"):
        trainer.net = trainer.net.folded().to_flax()
    for each in trainer, undisturbed:
        each.fit(RAW, Y[:16], epochs=5)
    close(trainer.predict(RAW), undisturbed.predict(RAW), 1e-4)


def test_a_target_is_not_left_with_weights_for_a_scaling_that_is_gone():
    net = random_net([3, 1]).with_scaling(100, 20)
    trainer = Trainer({"q": net}, objective=objective, targets={"q": 0.1})
    with pytest.raises(InputError, match="leave the target out"):
        trainer.net = trainer.net | {"q": net.folded()}
    with pytest.raises(InputError, match=r"^net\['q'\] is a net"):
        trainer.net = trainer.net | {"q": mlpfit.init([3, 2])}


@pytest.mark.parametrize(
    "stored",
    [lambda net: mlpfit.Net.from_json(net.to_json()), lambda net: pickle.loads(pickle.dumps(net))],
)
def test_a_scaling_that_has_been_stored_can_still_be_replaced(stored, tmp_path):
    given, batch = random_net([3, 4, 1]).with_scaling(100, 20), {"x": RAW, "y": Y[:16]}
    trainer = Trainer(stored(given), objective=objective)
    trainer.net = trainer.net.with_scaling(100, 20)
    assert trainer.net == given
    trainer.step(batch)
    trainer.save(tmp_path / "run.ckpt")
    resumed = Trainer.load(tmp_path / "run.ckpt", objective=objective)
    assert resumed.net == trainer.net
    assert resumed.net.scaling == given.scaling
