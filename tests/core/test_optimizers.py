"""What the TensorFlow.js vectors do not cover, against the published formulas."""

import math

import jax
import numpy as np
import optax
import pytest

from helpers import close, numbers, regression
from mlpfit import Dense, InputError, Net, Trainer, core, init

X, Y = regression(32)


def descend(steps=6, start=3.0, **options):
    """The one weight of the loss w², whose gradient is 2w."""
    trainer = Trainer(Net([Dense(1, use_bias=False)], [([[start]], [0])]), **options)
    trainer.fit([[1]], [0], epochs=steps)
    return trainer.net.weights[0].kernel.item()


def test_adadelta_is_the_published_one():
    w, squares, changes = 3.0, 0, 0
    for _ in range(6):
        squares = 0.8 * squares + 0.2 * (2 * w) ** 2
        change = 2 * w * np.sqrt((changes + 0.01) / (squares + 0.01))
        changes, w = 0.8 * changes + 0.2 * change**2, w - change
    close(descend(optimizer={"name": "adadelta", "rho": 0.8, "epsilon": 0.01}), w)


def test_clipped_rmsprop_is_brain_js():
    w, squares = 3.0, 0
    for _ in range(6):
        squares = 0.999 * squares + 0.001 * (2 * w) ** 2
        w -= 0.01 * min(5, 2 * w) / np.sqrt(squares + 1e-8) + 0.01 * w
    close(descend(optimizer={"name": "clipped_rmsprop", "regularizationStrength": 0.01}), w)


def test_adamax_keeps_epsilon_inside_the_maximum():
    w, mean, largest = 3.0, 0, 0
    for t in range(1, 7):
        mean, largest = 0.9 * mean + 0.2 * w, max(0.999 * largest, abs(2 * w) + 0.5)
        w -= 0.1 * mean / (1 - 0.9**t) / largest
    close(descend(optimizer={"name": "adamax", "epsilon": 0.5}, lr=0.1), w)


def test_centered_rmsprop_adds_epsilon():
    got = descend(1, 1e-4, optimizer={"name": "rmsprop", "centered": True})
    assert got == pytest.approx(1e-4 - 0.001 * 2e-4 / np.sqrt(0.09 * 4e-8 + 1e-7), rel=1e-4)


def test_adamw_decays_apart_from_the_gradient():
    close(descend(1, optimizer={"name": "adamw", "weight_decay": 0.5}, lr=0.1), 3 - 0.1 - 0.15)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd", "lr": 0.1},
        {"optimizer": {"name": "SGD", "learningRate": 0.1}},
        {"optimizer": optax.sgd, "lr": 0.1},
        {"optimizer": optax.sgd(0.1)},
    ],
)
def test_every_way_to_give_an_optimizer(options):
    close(descend(**options), 3 * 0.8**6)


def test_a_schedule_counts_updates():
    close(descend(3, optimizer="sgd", lr=optax.linear_schedule(0.3, 0, 3)), 3 * 0.4 * 0.6 * 0.8)


def test_optax_transformations_that_need_the_loss():
    assert abs(descend(optimizer=optax.lbfgs())) < 1e-3


def test_clip_norm_is_over_all_weights():
    net = init([3, 4, 1], seed=0)
    trainer = Trainer(net, optimizer="sgd", lr=1, clip_norm=0.01)
    trainer.step(X, 100 * Y)
    close(np.linalg.norm(numbers(trainer.net) - numbers(net)), 0.01)


def test_setting_the_rate_keeps_state_and_compiles_nothing(compilations):
    trainer = Trainer(Net([Dense(1, use_bias=False)], [([[3]], [0])]), optimizer="momentum", lr=0.1)
    trainer.step([[1]], [0])
    compilations.clear()
    trainer.lr = 0.01
    trainer.step([[1]], [0])
    close(trainer.net.weights[0].kernel.item(), 2.4 - 0.01 * (0.9 * 6 + 4.8))
    assert (trainer.lr, compilations) == (0.01, [])


@pytest.mark.parametrize("optimizer", ["adamw", "clipped_rmsprop", optax.lion])
def test_frozen_layers_keep_their_bytes(optimizer):
    net = init([3, Dense(4, "tanh", trainable=False, kernel_constraint="nonNeg"), 1], seed=0)
    trainer = Trainer(net, optimizer=optimizer, lr=0.1)
    trainer.fit(X, Y, epochs=2)
    assert trainer.net.weights[0].kernel.tobytes() == net.weights[0].kernel.tobytes()
    assert (trainer.net.weights[1].kernel != net.weights[1].kernel).all()


def test_lr_scale_multiplies_a_layers_updates():
    net = init([3, Dense(4, "tanh", lr_scale=0.1), 1], seed=0)
    trainer = Trainer(net, lr=0.01)
    trainer.step(X, Y)
    for new, old, size in zip(trainer.net.weights, net.weights, [0.001, 0.01], strict=True):
        close(np.abs(new.kernel - old.kernel), np.full(old.kernel.shape, size))


def test_l1_leaves_an_exact_zero_alone():
    net = Net([Dense(1, bias_regularizer="l1")], [([[1]], [0])])
    trainer = Trainer(net, optimizer="sgd")
    trainer.step([[1]], [1])
    assert trainer.net == net


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adan"}, "Did you mean 'adam'.*Accepted: sgd"),
        ({"optimizer": {"name": "adam", "beta1": 1}}, "beta1 is 1"),
        ({"optimizer": {"name": "adam", "momentum": 0.5}}, "Accepted: lr, beta1"),
        ({"optimizer": {"name": "adam", "lr": 0.1}, "lr": 0.2}, "twice"),
        ({"optimizer": optax.adam(0.1), "lr": 0.1}, "ready transformation"),
        ({"optimizer": lambda lr: 5}, "not an optax"),
        ({"lr": -1}, "lr is -1"),
        ({"lr": float("nan")}, "lr is nan"),
        ({"lr": "0.1"}, "lr is '0.1'"),
        ({"clip_norm": 0}, "clip_norm"),
        ({"loss": "meanSquareError"}, "mean_squared_error"),
        ({"metrics": ["acuracy"]}, "Did you mean 'accuracy'"),
        ({"precision": "half"}, "highest, tf32, bfloat16"),
        ({"devices": "abacus"}, "cpu"),
        ({"seed": 1.5}, "seed"),
        ({"loss": "mae", "objective": print}, "objective replaces"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        Trainer(init([3, 1]), **options)


def injected(lr):
    return optax.chain(optax.identity(), optax.inject_hyperparams(optax.sgd)(lr / 2))


def test_a_rate_that_the_optimizer_keeps_in_its_state_follows_lr():
    def schedule(step):
        return 0.2 * (step < 2)

    assert descend(optimizer=injected, lr=schedule) == pytest.approx(3 * 0.8**2)
    trainer = Trainer(Net([Dense(1, use_bias=False)], [([[3]], [0])]), optimizer=injected, lr=0.2)
    trainer.step([[1]], [0])
    trainer.lr = 0.5
    trainer.step([[1]], [0])
    assert trainer.net.weights[0].kernel.item() == pytest.approx(3 * 0.8 * 0.5)


def test_a_hyperparameter_that_the_caller_sets_in_the_state_holds():
    learner = core.learner(optimizer=optax.inject_hyperparams(optax.adamw), lr=0.1)
    net = Net([Dense(1, use_bias=False)], [([[3]], [0])])
    state = learner.init(net.to_flax(), jax.random.key(0))
    state.opt_state.hyperparams["weight_decay"] = np.float32(5)
    state, _ = learner.step(state, {"x": np.zeros((1, 1)), "y": np.zeros(1)})
    assert Net.from_flax(state.model).weights[0].kernel.item() == pytest.approx(3 * (1 - 0.1 * 5))


def test_a_rate_that_is_only_a_starting_value_cannot_change(tmp_path):
    trainer = Trainer(init([3, 1]), optimizer=optax.rprop, lr=0.1)
    trainer.save(tmp_path / "run.ckpt")
    for change in (
        lambda: setattr(trainer, "lr", 0.01),
        lambda: Trainer(init([3, 1]), optimizer=optax.rprop, lr=optax.constant_schedule(0.1)),
        lambda: Trainer.load(tmp_path / "run.ckpt", optimizer=optax.rprop, lr=0.01),
    ):
        with pytest.raises(InputError, match="starting value"):
            change()
    assert Trainer.load(tmp_path / "run.ckpt", optimizer=optax.rprop).lr == trainer.lr == 0.1


def test_multi_steps_is_an_optimizer_and_may_come_from_a_factory():
    ready = optax.MultiSteps(optax.sgd(0.1), 3)
    assert descend(optimizer=ready) == pytest.approx(3 * 0.8**2)
    made = descend(optimizer=lambda lr: optax.MultiSteps(optax.sgd(lr), 2), lr=0.1)
    assert made == pytest.approx(3 * 0.8**3)


def test_the_precision_holds_inside_the_optimizer():
    learner = core.learner(optimizer=optax.contrib.muon)
    state = jax.eval_shape(learner.init, init([3, 8, 1]).to_flax(), jax.random.key(0))
    text = jax.jit(learner.step).lower(state, {"x": X, "y": Y}).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) > 8
    assert all("HIGHEST" in line for line in products)


def test_a_rate_that_is_kept_twice_over_follows_lr():
    def inner(learning_rate):
        return optax.inject_hyperparams(optax.sgd)(learning_rate)

    found = descend(optimizer=optax.inject_hyperparams(inner), lr=lambda step: 0.1 * (step < 2))
    assert found == pytest.approx(3 * 0.8**2)


@pytest.mark.parametrize(
    "optimizer", [lambda lr: optax.sgd(0.1), optax.inject_hyperparams(optax.rprop)]
)
def test_a_new_rate_that_would_change_no_update_is_refused(optimizer):
    with pytest.raises(InputError, match="does not use it"):
        Trainer(init([3, 1]), optimizer=optimizer).lr = 0.5


@pytest.mark.parametrize("order", [("number", "vector"), ("vector", "number")])
def test_a_new_rate_is_refused_if_any_part_would_not_follow_it(order):
    def for_vectors_only(lr):
        def labels(params):
            return jax.tree.map(lambda leaf: "follows" if leaf.ndim else "fixed", params)

        return optax.multi_transform({"follows": optax.sgd(lr), "fixed": optax.sgd(0.1)}, labels)

    def objective(parts, batch):
        return parts["number"] + parts["vector"].sum()

    parts = {"number": 1.0, "vector": np.ones(2, np.float32)}
    agent = Trainer(parts, objective=dict.fromkeys(order, objective), optimizer=for_vectors_only)
    with pytest.raises(InputError, match="does not use it"):
        agent.lr = 0.5


def test_a_part_of_an_optimizer_is_not_given_the_rate_for_something_else():
    with pytest.raises(InputError, match="first argument is b1"):
        Trainer(init([3, 1]), optimizer=optax.scale_by_adam)


def test_an_optimizer_with_its_own_rate_overrides_a_stored_one(tmp_path):
    Trainer(init([3, 1]), optimizer="sgd", lr=0.1).save(tmp_path / "run.ckpt")
    assert Trainer.load(tmp_path / "run.ckpt", optimizer={"name": "sgd", "lr": 0.5}).lr == 0.5
    assert Trainer.load(tmp_path / "run.ckpt", optimizer=optax.sgd(0.5)).lr is None


def test_lbfgs_finds_the_least_squares_solution():
    x = X * [1, 10, 0.1]
    trainer = Trainer(init([3, 1], seed=0), optimizer="lbfgs")
    trainer.fit(x, Y, epochs=40, batch_size=len(x))
    solution, *_ = np.linalg.lstsq(np.c_[x, np.ones(len(x))], Y[:, 0])
    close(numbers(trainer.net), solution, 1e-3)
    with pytest.warns(UserWarning, match="leave batch_size out"):
        trainer.fit(x, Y, epochs=1, batch_size=16)


def test_another_dropout_or_weight_decay_is_used_and_compiles_nothing(compilations):
    def fitted(dropout, weight_decay):
        net = init([3, Dense(8, "relu", dropout=dropout), 1], seed=0)
        optimizer = {"name": "adamw", "weight_decay": weight_decay}
        trainer = Trainer(net, optimizer=optimizer, lr=0.01, seed=0)
        trainer.fit(X, Y, epochs=5)
        assert trainer.net.layers == net.layers
        return numbers(trainer.net)

    first = fitted(0.1, 0.1)
    compilations.clear()
    assert (fitted(0.5, 0.1) != first).any()
    decayed = fitted(0.1, 2.0)
    assert not compilations
    ready = Trainer(
        init([3, Dense(8, "relu", dropout=0.1), 1], seed=0),
        optimizer=optax.adamw(0.01, eps=1e-7, weight_decay=2.0),
        seed=0,
    )
    ready.fit(X, Y, epochs=5)
    close(decayed, numbers(ready.net))


def test_a_callers_partial_keeps_its_floats_as_python_numbers():
    def factory(lr, momentum):
        return optax.sgd(lr, momentum if momentum > 0 else None)

    def schedule(step, exponent):
        return math.exp(exponent)

    lr = jax.tree_util.Partial(schedule, exponent=math.log(0.1))
    optimizer = jax.tree_util.Partial(factory, momentum=0.0)
    assert descend(optimizer=optimizer, lr=lr) == pytest.approx(3 * 0.8**6)
    assert Trainer(init([3, 1]), lr=lr).lr is lr
    adam = jax.tree_util.Partial(optax.adam, b2=0.999)
    assert descend(optimizer=adam, lr=0.1) == descend(optimizer=optax.adam, lr=0.1)
