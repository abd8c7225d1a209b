"""What a tree may hold beside nets: arrays that stand still, and modules of only weights."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import close, regression
from mlpfit import InputError, Trainer, core, fit_many, init

NET = init([3, 1], seed=0)
X, Y = regression(8)
DATA = {"x": X, "y": Y}
STILL = {
    "steps": 20_000_001,
    "count": np.int32(20_000_001),
    "order": np.array([2, 0, 1]),
    "mask": np.array([True, False, True]),
    "precise": np.array([0.1]),
    "half": np.float16([0.5]),
    "brain": jnp.array([0.5], jnp.bfloat16),
}


def picking(models, batch, context, key):
    x = jnp.where(models["mask"][None], batch["x"][:, models["order"]], 0)
    loss = jnp.mean((models["net"](x) - batch["y"]) ** 2)
    return loss, {"odd": models["steps"] % 2 + models["count"] % 2}


def assert_has_still_parts(tree):
    for name, given in STILL.items():
        np.testing.assert_array_equal(tree[name], np.asarray(given), strict=True)


def test_a_part_that_is_not_trained_keeps_its_dtype_and_digits(tmp_path):
    options = {"objective": {"net": picking}, "optimizer": "adamw"}
    trainer = Trainer({"net": NET, **STILL}, **options)
    info = trainer.step(DATA)
    close(info.loss, np.mean((NET.predict(X[:, [2, 0, 1]] * [1, 0, 1]) - Y) ** 2))
    assert info.metrics["odd"] == 2
    assert_has_still_parts(trainer.net)

    trainer.save(tmp_path / "run.ckpt")
    trainer = Trainer.load(tmp_path / "run.ckpt", **options)
    assert_has_still_parts(trainer.net)
    trainer.net = trainer.net | {"steps": 20_000_002}
    assert trainer.step(DATA).metrics["odd"] == 1


@pytest.mark.slow
def test_so_it_does_in_a_sweep_and_in_the_pure_core():
    (tree,) = fit_many({"net": NET, **STILL}, DATA, objective={"net": picking}, epochs=1)
    assert_has_still_parts(tree)
    learner = core.learner(objective={"net": picking})
    state = learner.init({"net": NET.to_flax(), **STILL}, jax.random.key(0))
    state, info = jax.jit(learner.step)(state, DATA)
    assert (state.model["count"], info.metrics["odd"]) == (20_000_001, 2)


@pytest.mark.parametrize(
    ("tree", "objective", "message"),
    [
        ({"net": NET, "count": np.int32(3)}, picking, r"net\['count'\] has dtype int32"),
        ({"net": NET, "steps": 2**40}, {"net": picking}, "within the range of int32"),
    ],
)
def test_integers_that_would_be_changed_are_refused(tree, objective, message):
    with pytest.raises(InputError, match=message):
        Trainer(tree, objective=objective)


@pytest.mark.slow
def test_modules_that_have_only_weights_train(nnx):
    module = nn.LayerNorm()

    def both(models, batch, context, key):
        return jnp.mean(
            (models["nnx"](module.apply(models["linen"], batch["x"])) - batch["y"]) ** 2
        )

    tree = {"nnx": nnx.Linear(3, 1, rngs=nnx.Rngs(0)), "linen": module.init(jax.random.key(0), X)}
    losses = Trainer(tree, objective=both, lr=0.05).fit(DATA, epochs=100)["loss"]
    assert losses[-1] < losses[0] / 4
