"""Stacked models in a trainer, against the same critics in a list and against the pure core."""

import json
import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors

import mlpfit
from helpers import close, python, random_net, regression
from mlpfit import Dense, DivergedError, InputError, Model, Net, Trainer

X, Y = regression(16)
BATCH = {"x": X, "y": Y[:, 0]}
PLAIN = [3, Dense(4, "tanh"), 1]
WITH_OPTIONS = [
    3,
    Dense(4, "tanh", norm="layer", dropout=0.25, kernel_regularizer="l2"),
    Dense(4, "tanh", trainable=False),
    Dense(4, "tanh", use_bias=False, kernel_constraint="unit_norm", lr_scale=0.5),
    1,
]


def critics(layers=PLAIN, seeds=(1, 2, 3)):
    """As many as they have inputs, so that the wrong one of those axes would raise nothing."""
    return [mlpfit.init(layers, seed=seed) for seed in seeds]


def scaled(nets, mean=(1, -2, 0.5)):
    return [net.with_scaling(mean, [2, 0.5, 3], clip=4) for net in nets]


def stack(nets):
    models = [net if isinstance(net, Model) else net.to_flax() for net in nets]
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *models)


def values(models, x, key=None):
    """`(members, rows)`, of a list or of a stacked model."""
    if isinstance(models, list):
        return jnp.stack([model(x, key=key)[:, 0] for model in models])
    return jax.vmap(lambda model: model(x, key=key)[:, 0])(models)


def critic_loss(models, batch, context, key):
    future = values(models["critics_target"], models["actor"](batch["x"])).min(0)
    errors = values(models["critics"], batch["x"], key) - (batch["y"] + 0.5 * future)[None]
    return jnp.mean(errors**2), {"td": errors[0]}


def actor_loss(models, batch, context, key):
    return -values(models["critics"], models["actor"](batch["x"])).mean()


def error_of(models, batch, context, key):
    return jnp.mean((values(models, batch["x"]) - batch["y"][None]) ** 2)


LOSSES = {"critics": critic_loss, "actor": actor_loss}
OPTIONS = {
    "objective": LOSSES,
    "lr": {"critics": 0.02, "actor": 0.01},
    "clip_norm": {"critics": 0.5},
    "targets": {"critics": 0.25},
    "every": {"actor": 2},
}


def tree(part):
    return {"actor": random_net([3, 3]), "critics": part}


def agent(part, **options):
    return Trainer(tree(part), **OPTIONS | options, seed=0)


def assert_close(got, expected):
    for net, other in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (net.layers, net.scaling) == (other.layers, other.scaling)
        jax.tree.map(close, net.to_flax().params, other.to_flax().params)


def is_stacked(model, *axes):
    return isinstance(model, Model) and model.params["Dense_0"]["kernel"].shape[:-2] == axes


@pytest.mark.parametrize("nets", [critics(), scaled(critics(WITH_OPTIONS))], ids=["plain", "rich"])
def test_stacked_critics_train_as_a_list_of_them_does(nets, either_path):
    stacked, listed = agent(stack(nets)), agent(nets)
    assert stacked.net == listed.net
    many = {name: np.stack([field] * 3) for name, field in BATCH.items()}
    for call, data in (Trainer.step, BATCH), (Trainer.step_many, many):
        got, expected = call(stacked, data), call(listed, data)
        jax.tree.map(close, (got.loss, got.metrics), (expected.loss, expected.metrics))
    assert stacked.evaluate(BATCH) == pytest.approx(listed.evaluate(BATCH), abs=1e-5)
    assert_close(stacked.net, listed.net)
    for part in "critics", "critics_target":
        close(values(stacked.model[part], X), [net.predict(X)[:, 0] for net in listed.net[part]])


def test_a_stacked_model_as_the_whole_tree_trains_as_in_the_pure_core():
    models = jax.vmap(critics()[0].to_flax().reinit)(jax.random.split(jax.random.key(0), 4))
    options = {"objective": error_of, "optimizer": optax.lamb, "lr": 0.05}
    trainer, learner = Trainer(models, **options), mlpfit.core.learner(**options)
    state, step = learner.init(models, jax.random.key(0)), jax.jit(learner.step)
    for _ in range(3):
        state, info = step(state, BATCH)
        close(trainer.step(BATCH).loss, info.loss)
    jax.tree.map(close, trainer.model, state.model)
    close([net.predict(X)[:, 0] for net in trainer.net], values(state.model, X))


def test_a_fit_shows_the_members_and_goes_back_to_its_best_epoch():
    trainer, seen = Trainer(stack(critics()), objective=error_of, lr=0.05, seed=0), []
    history = trainer.fit(
        BATCH,
        epochs=50,
        validation_data={"x": X, "y": -Y[:, 0]},
        patience=2,
        callback=lambda status: seen.append(status.net),
    )
    assert history.stop_reason == "patience"
    assert trainer.net == seen[np.argmin(history["val_loss"])] != seen[-1]
    errors = [(net.predict(X) + Y) ** 2 for net in trainer.net]
    close(min(history["val_loss"]), np.mean(errors))


def test_two_axes_of_members_are_lists_of_lists(tmp_path):
    def objective(models, batch, context, key):
        return jax.vmap(lambda row: error_of(row, batch, context, key))(models).mean()

    rows = [scaled(critics()), scaled(critics(seeds=(4, 5, 6)))]
    nested = Trainer(stack(map(stack, rows)), objective=objective)
    flat = Trainer(stack(rows[0] + rows[1]), objective=error_of)
    assert nested.net == rows
    nested.net = rows
    nested.save(tmp_path / "run.ckpt")
    nested = Trainer.load(tmp_path / "run.ckpt", objective=objective)
    close(nested.step(BATCH).loss, flat.step(BATCH).loss)
    assert_close(nested.net, flat.net)
    assert is_stacked(nested.model, 2, 3)


@pytest.mark.parametrize("form", ["a model", "a trainer's nets"])
def test_a_stacked_model_with_a_scaling_stands_in_the_context(form):
    def objective(model, batch, context, key):
        assert is_stacked(context, 3)
        return jnp.mean((model(batch["x"])[:, 0] - values(context, batch["x"]).min(0)) ** 2)

    student, teachers = random_net([3, 1]), scaled(critics())
    context = stack(teachers) if form == "a model" else agent(stack(teachers)).net["critics"]
    expected = np.mean((student.predict(X) - np.min([n.predict(X) for n in teachers], 0)) ** 2)
    close(Trainer(student, objective=objective).step(BATCH, context=context).loss, expected)
    learner = mlpfit.core.learner(objective=objective)
    state = learner.init(student.to_flax(), jax.random.key(0))
    close(learner.step(state, BATCH, context)[1].loss, expected)


def test_the_nets_stay_stacked_wherever_they_go():
    nets, others = agent(stack(critics())).net, critics(seeds=(4, 5, 6))
    mixed = mlpfit.polyak(nets["critics"], others, tau=0.25)
    assert mixed == mlpfit.polyak(critics(), others, tau=0.25)
    assert mlpfit.polyak(others, nets["critics"], tau=1) == critics()
    for part in nets["critics"], mixed, pickle.loads(pickle.dumps(nets))["critics"]:
        trainer = agent(part)
        assert trainer.net["critics"] == part
        assert is_stacked(trainer.model["critics"], 3)
    trainer = Trainer(nets | {"critics_target": others}, **OPTIONS)
    assert is_stacked(trainer.model["critics_target"], 3)
    assert trainer.net["critics_target"] == others


def test_the_class_stays_where_stored_pickles_look_for_it():
    stored = b"cmlpfit.net.stacked\nStackedNets\n."
    assert pickle.loads(stored) is type(agent(stack(critics())).net["critics"])


def test_their_pickle_opens_without_jax(tmp_path):
    (tmp_path / "nets").write_bytes(pickle.dumps(agent(stack(critics())).net))
    python(
        "import pickle, sys\n"
        "pickle.load(open(sys.argv[1], 'rb'))['critics'][2].predict([1, 2, 3])\n"
        "assert 'jax' not in sys.modules",
        tmp_path / "nets",
    )


def test_setting_what_was_read_changes_nothing(compilations):
    trainer, untouched = (agent(stack(scaled(critics()))) for _ in range(2))
    trainer.step(BATCH), untouched.step(BATCH)
    trainer.net["critics"].clear()
    compilations.clear()
    trainer.net = trainer.net
    trainer.net = trainer.model
    trainer.step(BATCH), untouched.step(BATCH)
    assert trainer.net == untouched.net
    assert not compilations


@pytest.mark.filterwarnings("ignore:.* has no scaling, unlike")
@pytest.mark.parametrize("new", [scaled(critics(), (3, 2, 1)), critics()], ids=["scaled", "raw"])
def test_a_list_and_a_stacked_model_can_be_set_for_each_other(new):
    """Raw weights go on in the units of the scaling that they replace."""
    old = scaled(critics(seeds=(4, 5, 6)))
    stacked, listed = agent(stack(old)), agent(old)
    stacked.net, listed.net = tree(new), tree(stack(new))
    assert_close([stacked.net["critics"], stacked.net["critics_target"]], [new, new])
    for _ in range(2):
        close(stacked.step(BATCH).loss, listed.step(BATCH).loss)
    assert_close(stacked.net, listed.net)
    assert is_stacked(stacked.model["critics"], 3)
    assert type(listed.model["critics"]) is list


def changed(layer, role, change):
    models = stack(critics())
    models.params[layer][role] = change(models.params[layer][role])
    return models


def with_member(member):
    nets = agent(stack(critics())).net["critics"]
    nets[1] = member
    return nets


FAULTS = {
    r"In net\['critics'\]\[2\], layers\[1\]": lambda: changed(
        "Dense_1", "bias", lambda bias: bias.at[2].set(jnp.nan)
    ),
    r"net\['critics'\].params\['Dense_1'\]\['bias'\] has shape \(2, 1\)": lambda: changed(
        "Dense_1", "bias", lambda bias: bias[:2]
    ),
    r"net\['critics'\]\[1\] and net\['critics'\]\[0\] differ": lambda: with_member(
        scaled(critics())[0]
    ),
    r"net\['critics'\]\[1\] ": lambda: with_member(random_net([3, 5, 1])),
    r"net\['critics'\]\[1\] is (an )?array": lambda: with_member(np.zeros(2)),
    r"\['critics'\]( is a stacked model of no|\[0\], but)": lambda: jax.tree.map(
        lambda leaf: leaf[:0], stack(critics())
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_in_a_stacked_model_is_refused_with_its_place(message):
    part, trainer = FAULTS[message](), agent(stack(critics()))
    with pytest.raises(InputError, match=message):
        agent(part)
    with pytest.raises(InputError, match=message):
        trainer.net = tree(part)
    assert trainer.net["critics"] == critics()


def test_another_number_of_members_is_refused():
    trainer = agent(stack(critics()))
    with pytest.raises(InputError, match=r"net lacks \['critics'\]\[2\]"):
        trainer.net = tree(stack(critics()[:2]))
    with pytest.raises(InputError, match=r"net also has \['critics'\]\[3\]"):
        trainer.net = tree(critics(seeds=range(4)))
    with pytest.raises(InputError, match=r"net\['critics_target'\] lacks \[2\]"):
        Trainer(trainer.net | {"critics_target": stack(critics()[:2])}, **OPTIONS)


def test_a_stacked_model_needs_an_objective_that_maps_over_it():
    models = stack(critics())
    for given in models, agent(models).net["critics"]:
        with pytest.raises(InputError, match=r"give an objective.*fit_many a list"):
            Trainer(given)
    with pytest.raises(InputError, match=r"give an objective.*fit_many a list"):
        mlpfit.fit_many(models, X, Y, epochs=1)
    with pytest.raises(InputError, match="stacked by vmap"):
        Trainer(models, objective=lambda models, batch, *_: models(batch["x"]).sum()).step(BATCH)


def test_a_divergence_names_the_stacked_part():
    trainer = agent(stack(critics()))
    with pytest.raises(DivergedError, match="in the part 'critics'"):
        trainer.step(BATCH | {"y": np.full(16, 1e30)})
    assert trainer.net["critics"] == critics()


def test_a_checkpoint_resumes_stacked_to_the_same_bytes(tmp_path):
    trainer, path = agent(stack(scaled(critics(WITH_OPTIONS)))), tmp_path / "run.ckpt"
    trainer.step(BATCH)
    trainer.save(path)
    resumed = Trainer.load(path, objective=LOSSES)
    for each in trainer, resumed:
        each.fit(BATCH, epochs=2, batch_size=8)
    assert resumed.net == trainer.net
    assert is_stacked(resumed.model["critics_target"], 3)
    with safetensors.safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["mlpfit"])["version"] == 3
        assert file.get_tensor("net/1/2/0/w").shape == (12,)
    with pytest.raises(InputError, match="holds 7 nets"):
        mlpfit.load(path)


class Pair(NamedTuple):
    actor: Net
    critics: Model


def test_a_checkpoint_fills_a_stack_in_containers_of_the_callers(tmp_path):
    models, path = stack(critics()), tmp_path / "run.ckpt"
    trainer = Trainer(Pair(**tree(models)), objective=error_of)
    trainer.save(path)
    for like in models, trainer.net.critics:
        resumed = Trainer.load(path, objective=error_of, net=Pair(**tree(like)))
        assert resumed.net == trainer.net
        assert is_stacked(resumed.model.critics, 3)
    # A list would take the optimizer's numbers in another order.
    with pytest.raises(InputError, match="net has 4 parts, but 2 are stored"):
        Trainer.load(path, objective=error_of, net=Pair(**tree(critics())))


def test_each_member_of_a_sweep_has_a_stacked_part(either_path):
    options = {**OPTIONS, "lr": [0.01, 0.03], "vary": {"dropout": [0.25]}, "seed": 0, "epochs": 2}
    nets = scaled(critics())
    stacked, listed = (mlpfit.fit_many(tree(own), BATCH, **options) for own in (stack(nets), nets))
    assert_close(stacked.nets, listed.nets)
    assert is_stacked(agent(stacked[1]["critics"]).model["critics"], 3)
    with pytest.raises(InputError, match=r"net\[1\] and net\[0\] differ"):
        mlpfit.fit_many([tree(stack(nets)), tree(nets)], BATCH, **options)


def test_stacked_nets_are_one_model_to_a_sweeps_objective_and_a_list_to_its_loss():
    trainer = Trainer(stack(critics()), objective=error_of, seed=0)
    nets = trainer.net
    trainer.fit(BATCH, epochs=1)
    for given, members in (nets, 1), ([nets, nets], 2):
        sweep = mlpfit.fit_many(given, BATCH, objective=error_of, seed=0, epochs=1)
        assert_close(sweep.nets, [trainer.net] * members)
    assert mlpfit.fit_many(nets, X, Y, epochs=1).predict(X).shape == (3, 16, 1)
