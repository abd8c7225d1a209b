"""An optimizer for each part, and `reset`, against trainers that hold just one part."""

import pickle

import jax
import jax.numpy as jnp
import optax
import pytest

from helpers import close, numbers, regression
from mlpfit import InputError, Trainer, core, fit_many, init

X, Y = regression(16)
DATA = {"x": X, "y": Y}
NETS = {"a": init([3, 4, 1], seed=0), "b": init([3, 5, 1], seed=1)}
NEW = init([3, 5, 1], seed=2)


def loss_of(part):
    return lambda models, batch, *_: jnp.mean((models[part](batch["x"]) - batch["y"]) ** 2)


LOSSES = {part: loss_of(part) for part in NETS}


def joint(*arguments):
    return sum(loss(*arguments) for loss in LOSSES.values())


def stepped(trainer, steps=3):
    for _ in range(steps):
        trainer.step(DATA)
    return trainer


def assert_trained_alone(net, start, steps=3, **options):
    close(numbers(net), numbers(stepped(Trainer(start, **options), steps).net))


@pytest.mark.parametrize("objective", [LOSSES, joint], ids=["by part", "joint"])
@pytest.mark.parametrize(
    ("a", "b"),
    [("adagrad", {"name": "sgd", "lr": 0.1}), (optax.adamw, optax.sgd(0.1, momentum=0.5))],
    ids=["named", "optax"],
)
def test_each_part_has_its_optimizer_and_that_ones_rate(objective, a, b):
    nets = stepped(Trainer(NETS, objective=objective, optimizer={"a": a, "b": b})).net
    assert_trained_alone(nets["a"], NETS["a"], optimizer=a)
    assert_trained_alone(nets["b"], NETS["b"], optimizer=b)


@pytest.mark.slow
def test_so_it_has_in_a_sweep_and_in_the_pure_core():
    options = {"objective": LOSSES, "optimizer": {"a": "adamw", "b": optax.lion}, "lr": 0.1}
    _, nets = fit_many(NETS, DATA, epochs=3, vary={"weight_decay": [0, 0.5]}, **options)
    decaying = {"name": "adamw", "weight_decay": 0.5}
    assert_trained_alone(nets["a"], NETS["a"], optimizer=decaying, lr=0.1)
    assert_trained_alone(nets["b"], NETS["b"], optimizer=optax.lion(0.1, weight_decay=0.5))

    learner = core.learner(**options)
    state = learner.init({part: net.to_flax() for part, net in NETS.items()}, jax.random.key(0))
    found = type(NEW).from_flax(learner.step(state, DATA)[0].model["b"])
    assert_trained_alone(found, NETS["b"], 1, optimizer=optax.lion, lr=0.1)


def test_a_learner_pickles_with_them():
    learner = core.learner(objective=joint, optimizer={"a": "sgd", "b": {"name": "adam", "lr": 2}})
    again = pickle.loads(pickle.dumps(learner))
    assert jax.tree.flatten(again) == jax.tree.flatten(learner)


def test_rates_are_set_reported_and_stored_for_the_parts_that_take_one(tmp_path):
    ready = optax.sgd(0.1, momentum=0.5)
    options = {"optimizer": {"a": "adam", "b": ready}, "lr": {"a": 0.5}, "metrics": ["lr"]}
    trainer = Trainer(NETS, objective=LOSSES, **options)
    trainer.lr = {"a": 0.25}
    assert trainer.step(DATA).metrics.keys() == {"a/loss", "b/loss", "a/lr"}
    for lr in 0.1, {"b": 0.1}:
        with pytest.raises(InputError, match="'b', lr cannot be set"):
            trainer.lr = lr

    trainer.save(path := tmp_path / "run.ckpt")
    with pytest.raises(InputError, match="optimizer="):
        Trainer.load(path, objective=LOSSES)
    loaded = Trainer.load(path, objective=LOSSES, optimizer={"b": ready})
    assert loaded.lr == {"a": 0.25}
    assert stepped(loaded).net == stepped(trainer).net


def test_only_the_optimizers_that_are_code_are_asked_for_again(tmp_path):
    Trainer(NETS, objective=LOSSES, optimizer={"a": "sgd", "b": optax.adam}).save(tmp_path / "run")
    with pytest.raises(InputError, match=r"optimizer=\{'b': \.\.\.\}"):
        Trainer.load(tmp_path / "run", objective=LOSSES)


def test_a_part_whose_rate_cannot_change_does_not_hold_up_another():
    optimizer = {"a": "adam", "b": lambda lr: optax.sgd(0.1)}
    schedule = optax.linear_schedule(0.1, 0, 10)
    trainer = Trainer(NETS, objective=LOSSES, optimizer=optimizer, lr={"a": schedule, "b": 1})
    trainer.lr = {"a": 0.5}
    with pytest.raises(InputError, match="lr cannot change"):
        trainer.lr = {"b": 0.5}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": {"a": "adam"}}, "optimizer has none for 'b'"),
        ({"optimizer": {"a": "adam", "b": "adam", "c": "sgd"}}, "key 'c', which is no part"),
        ({"optimizer": {"a": "adam", "b": "adan"}}, "For the part 'b', optimizer is 'adan'"),
        ({"optimizer": {"a": "adam", "b": "sgd"}, "lr": {"a": 1}}, "lr has no rate for 'b'"),
        ({"optimizer": {"a": "adam", "b": {"name": "sgd", "lr": 1}}, "lr": 1}, "'b'.* twice"),
        ({"optimizer": {}}, "empty dict"),
    ],
)
def test_optimizers_that_do_not_fit_the_parts_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Trainer(NETS, objective=LOSSES, **options)


@pytest.mark.parametrize(
    ("objective", "optimizer"),
    [
        (LOSSES, "adam"),
        (LOSSES, optax.contrib.schedule_free_adamw),
        (joint, "adam"),
        (joint, {"name": "rmsprop", "momentum": 0.5, "centered": True}),
    ],
    ids=["by part", "schedule-free", "joint", "joint with three moments"],
)
def test_a_reset_part_starts_afresh_and_the_others_carry_on(objective, optimizer, tmp_path):
    options = {"optimizer": optimizer, "lr": 0.05}
    trainer = stepped(Trainer(NETS, objective=objective, targets={"b": 0.1}, **options))
    trainer.reset("b", NEW)
    assert (trainer.net["b"], trainer.net["b_target"], trainer.updates) == (NEW, NEW, 3)
    trainer.save(tmp_path / "run.ckpt")
    nets = stepped(trainer).net
    assert_trained_alone(nets["a"], NETS["a"], 6, **options)
    assert_trained_alone(nets["b"], NEW, **options)
    assert stepped(Trainer.load(tmp_path / "run.ckpt", objective=objective, **options)).net == nets


def test_a_reset_keeps_the_names_of_figures_and_the_units_of_a_folded_net():
    folded = NETS["a"].with_scaling(1, 10).folded()
    options = {"objective": joint, "metrics": ["lr", "grad_norm"], "lr": 0.05}
    trainer = stepped(Trainer(NETS | {"a": folded}, **options))
    trainer.reset("b", NEW)
    assert trainer.step(DATA).metrics.keys() == {"lr", "grad_norm"}
    assert_trained_alone(trainer.net["a"], folded, 4, lr=0.05)
    with pytest.raises(InputError, match="lr cannot be set by part"):
        trainer.lr = {"a": 0.1}


def test_any_optimizer_restarts_if_it_has_only_that_part():
    options = {"objective": LOSSES["b"], "optimizer": optax.lion, "targets": {"b": 0.1}}
    trainer = stepped(Trainer({"b": NETS["b"]}, **options))
    trainer.reset("b", NEW)
    assert_trained_alone(stepped(trainer).net["b"], NEW, optimizer=optax.lion)


def test_a_part_that_nothing_trains_is_just_set():
    trainer = Trainer(NETS | {"count": 5}, objective=LOSSES)
    trainer.reset("count", 0)
    assert trainer.net["count"] == 0


@pytest.mark.parametrize(
    ("part", "net", "message"),
    [
        ("c", NEW, "key 'c', which is no part"),
        ("b_target", NEW, "other than a target"),
        ("a", NEW, r"net\['a'\] is a net of .*, but must be like"),
        ("b", NEW, "cannot be reset alone"),
    ],
)
def test_a_reset_that_is_refused_changes_nothing(part, net, message):
    trainer = Trainer(NETS, objective=joint, optimizer=optax.lion, targets={"b": 0.1})
    before = trainer.net
    with pytest.raises(InputError, match=message):
        trainer.reset(part, net)
    assert trainer.net == before


def test_a_lone_net_has_no_parts_to_reset():
    with pytest.raises(InputError, match="new Trainer"):
        Trainer(NEW).reset("b", NEW)
