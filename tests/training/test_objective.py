import gc
import weakref
from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import close, in_batches, numbers, regression, sgd_by_hand
from mlpfit import Dense, DivergedError, InputError, Model, Net, Trainer, core, init

NET = init([3, 5, 1], seed=0)
X, Y = regression(50)
DATA = {"obs": X, "target": Y}


def squared(model, batch, context, key):
    return jnp.mean((model(batch["obs"]) - batch["target"]) ** 2)


@pytest.mark.parametrize(("drop_last", "last_start"), [(None, 34), (True, 50), (False, 48)])
def test_an_objective_never_sees_padding(drop_last, last_start, either_path):
    trainer = Trainer(NET, objective=squared, optimizer="sgd", lr=0.1)
    trainer.fit(DATA, epochs=2, batch_size=16, shuffle=False, drop_last=drop_last)
    epoch = in_batches(16, X[:48], Y[:48]) + in_batches(16, X[last_start:], Y[last_start:])
    close(numbers(trainer.net), sgd_by_hand(NET, epoch * 2, 0.1))
    close(trainer.evaluate(DATA, batch_size=16)["loss"], np.mean((trainer.predict(X) - Y) ** 2))


def test_every_row_is_trained_on_and_no_tail_compiles(compilations, either_path):
    def counting(times, batch, context, key):
        distinct = (batch["row"][:, None] == batch["row"][None]).sum() == len(batch["row"])
        return -times[batch["row"]].sum(), {"distinct": distinct}

    trainer = Trainer(np.zeros(100), objective=counting, optimizer="sgd", lr=1, seed=0)
    for rows in 100, 77, 65:
        compilations.clear()
        before = trainer.net
        history = trainer.fit({"row": np.arange(rows)}, epochs=1, batch_size=32)
        times = (trainer.net - before)[:rows]
        assert (times.min(), times.max(), times.sum()) == (1, 2, 32 * -(-rows // 32))
        assert history["distinct"] == [1]
    assert not compilations


@pytest.mark.parametrize("cut", [25, 32])
def test_shards_train_as_their_rows_do(cut):
    def flat(model, batch, context, key):
        return jnp.mean((model(batch["obs"])[:, 0] - batch["target"]) ** 2)

    whole = {"obs": X, "target": Y[:, 0]}
    sharded = {name: np.split(field, [cut]) for name, field in whole.items()}
    trainer = Trainer(NET, objective=flat, optimizer="sgd", lr=0.1)
    trainer.fit(sharded, epochs=1, batch_size=10, shuffle=False)
    close(numbers(trainer.net), sgd_by_hand(NET, in_batches(10, X, Y), 0.1))
    assert trainer.evaluate(sharded | {"target": Y[:, 0]}) == trainer.evaluate(whole)


def test_matrices_are_rows_where_another_field_says_so():
    trainer = Trainer(0.0, objective=lambda w, batch, *_: w + batch["board"].sum((1, 2)).mean())
    for beside in [1.0] * 4, [np.ones(9)] * 4:
        scores = trainer.evaluate({"board": [np.ones((3, 3))] * 4, "other": beside})
        assert scores == {"loss": 9, "rows": 4}
    assert trainer.evaluate({"board": [np.ones((1, 9))] * 4, "other": np.ones(4)}) == scores


def test_a_generator_is_sent_to_step():
    with pytest.raises(InputError, match=r"read only once.*Trainer\.step"):
        Trainer(NET).fit(((X, Y) for _ in range(3)), epochs=1)


def test_a_nan_in_the_first_update_is_not_blamed_on_the_rate():
    def entropy(weight, batch, context, key):
        return weight * (jnp.exp(batch["log_p"]) * batch["log_p"]).sum()

    trainer = Trainer(1.0, objective=entropy)
    with pytest.raises(DivergedError, match="No update had been made yet"):
        trainer.step({"log_p": [-np.inf]})
    trainer.step({"log_p": [-1.0]})
    with pytest.raises(DivergedError, match="lower lr"):
        trainer.step({"log_p": [-np.inf]})


def test_a_tree_shares_one_gradient_norm_and_is_mirrored():
    def objective(models, batch, context, key):
        return 3 * models["net"](batch["x"]).mean() + 4 * models["free"][0]

    zero = Net([Dense(1, use_bias=False)], [([[0]], [0])])
    tree = {"net": zero, "free": (np.zeros(()),)}
    trainer = Trainer(tree, objective=objective, optimizer="sgd", lr=1, clip_norm=1)
    trainer.step({"x": [[1.0]]})
    close([trainer.net["net"].weights[0].kernel.item(), *trainer.net["free"]], [-0.6, -0.8])
    assert isinstance(trainer.model["net"], Model)


def test_context_is_traced_and_metrics_are_recorded(compilations):
    def objective(model, batch, context, key):
        return squared(model, batch, context, key), {"clip": context["clip"]}

    trainer = Trainer(NET, objective=objective)
    trainer.fit(DATA, epochs=1, context={"clip": 0.5}, validation_split=0.2)
    compilations.clear()
    history = trainer.fit(DATA, epochs=2, context={"clip": 0.25}, validation_split=0.2)
    assert history["clip"] == history["val_clip"] == [0.25, 0.25]
    assert not compilations
    assert trainer.step(DATA, context={"clip": 2.0}).metrics == {"clip": 2}


def test_fields_keep_their_kind_and_masks():
    def objective(model, batch, context, key):
        assert [batch[name].dtype for name in ("act", "done")] == [np.int32, bool]
        return -jax.nn.log_softmax(model(batch["obs"]) + batch["mask"])[0, batch["act"][0]]

    batch = {"obs": X[:1], "act": [1], "done": [True], "mask": [[-np.inf, 0]]}
    trainer = Trainer(init([3, 2]), objective=objective)
    assert trainer.step(batch).loss == trainer.fit(batch, epochs=1)["loss"][0] == 0


def test_keys_differ_by_step_and_follow_the_seed():
    def objective(weight, batch, context, key):
        return jax.random.uniform(key) + 0 * weight

    first, same, other = (
        Trainer(0.0, objective=objective, seed=seed).fit({"x": [0]}, epochs=5)["loss"]
        for seed in (0, 0, 1)
    )
    assert first == same
    assert len({*first, *other}) == 10


def test_layer_options_hold_under_an_objective():
    layers = [
        Dense(5, trainable=False, kernel_regularizer="l2"),
        Dense(1, kernel_constraint="nonNeg"),
    ]
    net = init([3, *layers], seed=0)
    trainer = Trainer(net, objective=squared, optimizer="adamw")
    penalty = 0.01 * np.sum(net.weights[0].kernel ** 2)
    close(trainer.step(DATA).loss, np.mean((net.predict(X) - Y) ** 2) + penalty)
    assert (trainer.net.weights[0].kernel == net.weights[0].kernel).all()
    assert trainer.net.weights[1].kernel.min() == 0


@pytest.mark.parametrize(
    ("objective", "data", "message"),
    [
        (lambda m, b, c, k: m(b["obs"]), DATA, r"shape \(50, 1\), but must be a scalar"),
        (lambda m, b, c, k: None, DATA, "must be a scalar"),
        (lambda m, b, c, k: (0.0, {"kl": b["obs"]}), DATA, "'kl'"),
        (lambda m, b, c, k: b["adv"].mean(), DATA, "'adv'"),
        (squared, {"obs": X, "target": Y[:, 0]}, "different ranks"),
        (squared, {"obs": X, "target": Y[:9]}, "target has 9 rows"),
        (squared, {"obs": X * np.nan, "target": Y}, r"obs\[0\]\[0\]"),
        (squared, DATA | {"id": np.full(50, 2**40)}, r"id\[0\]"),
    ],
)
def test_bad_objectives_and_batches_change_nothing(objective, data, message):
    trainer = Trainer(NET, objective=objective)
    for train in trainer.step, lambda data: trainer.fit(data, epochs=1):
        with pytest.raises(InputError, match=message):
            train(data)
    assert trainer.net == NET


def test_fresh_lambdas_do_not_pile_up():
    alive = weakref.WeakSet()
    for _ in range(3):
        objective = lambda weight, batch, context, key: weight**2  # noqa: E731
        alive.add(objective)
        Trainer(1.0, objective=objective, optimizer="sgd").step({"x": [0]})
    gc.collect()
    assert list(alive) == [objective]


def test_the_context_takes_nets_in_every_form_and_evaluate_turns_their_dropout_off():
    def through_critics(model, batch, context, key):
        return sum(critic(model(batch["obs"]), key=key).mean() for critic in context)

    critic = init([1, Dense(4, "tanh", dropout=0.5), 1], seed=1)
    context = [critic, critic.to_json(), critic.to_flax()]
    trainer = Trainer(NET, objective=through_critics)
    expected = 3 * critic.predict(NET.predict(X)).mean()
    close(trainer.evaluate(DATA, context=context)["loss"], expected)
    trainer.step(DATA, context=context)
    assert trainer.net != NET


class Transition(NamedTuple):
    obs: dict
    target: np.ndarray


def test_fields_may_be_nested_in_dataclasses_and_tuples():
    @flax.struct.dataclass
    class Observation:
        parts: tuple

    def nested(model, batch, context, key):
        obs = jnp.concatenate(batch["obs"].parts, axis=1)
        return squared(model, batch | {"obs": obs}, context, key)

    info = Trainer(NET, objective=nested).step(
        {"obs": Observation((X[:, :1], X[:, 1:])), "target": Y}
    )
    close(info.loss, np.mean((NET.predict(X) - Y) ** 2))
    rows = Trainer(NET, objective=squared).step({"obs": tuple(X), "target": Y})
    close(rows.loss, info.loss)


def test_nested_fields_arrive_as_they_were_given():
    def nested(model, batch, context, key):
        step = batch["step"]
        obs = jnp.concatenate([step.obs["near"], step.obs["far"]["away"]], axis=1)
        return squared(model, {"obs": obs, "target": step.target}, context, key)

    data = {"step": Transition({"near": X[:, :1], "far": {"away": X[:, 1:]}}, Y)}
    found, flat = Trainer(NET, objective=nested, seed=0), Trainer(NET, objective=squared, seed=0)
    found.fit(data, epochs=2, batch_size=10)
    flat.fit(DATA, epochs=2, batch_size=10)
    close(numbers(found.net), numbers(flat.net))

    learner = core.learner(objective=nested)
    _, info = jax.jit(learner.step)(learner.init(NET.to_flax(), jax.random.key(0)), data)
    close(info.loss, np.mean((NET.predict(X) - Y) ** 2))
    with pytest.raises(InputError, match=r"step\.target has 49 rows, but step\.obs\['near'\] has"):
        found.step({"step": data["step"]._replace(target=Y[1:])})


def test_a_wrong_name_lists_the_models():
    trainer = Trainer({"policy": NET}, objective=lambda models, *_: models["pi"])
    with pytest.raises(InputError, match=r"'pi'.* The models are \['policy'\]"):
        trainer.step(DATA)


def test_a_dict_of_nets_under_a_loss_is_told_to_take_an_objective():
    with pytest.raises(InputError, match=r"dict of nets.*objective"):
        Trainer({"q": init([2, 1])}, targets={"q": 1}, loss="huber")
