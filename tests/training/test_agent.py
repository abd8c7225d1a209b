"""A tree that is trained by part, against the same updates written by hand with optax."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors

import mlpfit
from helpers import close, random_net, regression
from mlpfit import Dense, DivergedError, InputError, Net, Trainer

X, Y = regression(16)
BATCH = {"x": X, "y": Y[:, 0]}


def nets(width=4):
    critic = [3, Dense(width, "tanh", norm="layer"), width, 1]
    critics = [mlpfit.init(critic, seed=seed) for seed in (1, 2)]
    return {"actor": random_net([3, 3]), "critics": critics, "alpha": np.float32(0.5)}


def values(critics, x):
    return jnp.hstack([critic(x) for critic in critics])


def critic_loss(models, batch, context, key):
    future = values(models["critics_target"], models["actor"](batch["x"])).min(1)
    errors = (
        values(models["critics"], batch["x"]) - (batch["y"] + models["alpha"] * future)[:, None]
    )
    return jnp.mean(errors**2), {"td": errors[:, 0]}


def actor_loss(models, batch, context, key):
    value = values(models["critics"], models["actor"](batch["x"])).mean()
    return models["alpha"] * value, {"value": value}


def alpha_loss(models, batch, context, key):
    return (models["alpha"] - models["actor"](batch["x"]).mean()) ** 2, {}


def joint_loss(*arguments):
    return sum(loss(*arguments)[0] for loss in LOSSES.values())


LOSSES = {"critics": critic_loss, "actor": actor_loss, "alpha": alpha_loss}
RATES = {"critics": 0.02, "actor": 0.1, "alpha": 0.05}
MOMENTUM = {"name": "momentum", "momentum": 0.5}
OPTIONS = {
    "objective": LOSSES,
    "optimizer": MOMENTUM,
    "lr": RATES,
    "clip_norm": {"critics": 0.5},
    "targets": {"critics": 0.25},
    "every": {"actor": 2},
    "metrics": ["grad_norm", "lr"],
}


def agent(width=4, **changes):
    return Trainer(nets(width), seed=0, **OPTIONS | changes)


def as_models(tree):
    return jax.tree.map(lambda leaf: leaf.to_flax() if isinstance(leaf, Net) else leaf, tree)


def by_hand(updates, width=4):
    """The models after so many updates, and each update's figures."""
    models = as_models(nets(width))
    models["critics_target"] = models["critics"]
    optimizers = {part: optax.sgd(rate, 0.5) for part, rate in RATES.items()}
    states, figures = {part: optimizers[part].init(models[part]) for part in RATES}, []
    for number in range(1, updates + 1):
        figures.append({})
        for part in LOSSES:
            (loss, metrics), grads = gradient_of(part, models)
            norm = optax.tree.norm(grads)
            figures[-1] |= {f"{part}/loss": loss, f"{part}/grad_norm": norm, **metrics}
            figures[-1][f"{part}/lr"] = RATES[part]
            if part == "actor" and number % 2 and number > 1:
                figures[-1] |= {
                    k: figures[-2][k] for k in ("actor/loss", "actor/grad_norm", "value")
                }
            if part == "critics":
                grads = optax.tree.scale(min(1, 0.5 / norm), grads)
            if part != "actor" or number % 2 == 0:
                change, states[part] = optimizers[part].update(grads, states[part])
                models[part] = optax.apply_updates(models[part], change)
        models["critics_target"] = optax.incremental_update(
            models["critics"], models["critics_target"], 0.25
        )
    return models, figures


def _gradient_of(part, models):
    def loss_of(own):
        return LOSSES[part](models | {part: own}, BATCH, None, None)

    return jax.value_and_grad(loss_of, has_aux=True)(models[part])


gradient_of = jax.jit(_gradient_of, static_argnums=0)


def assert_close(found, expected):
    jax.tree.map(close, found, expected)


def assert_same(one, other):
    assert jax.tree.all(jax.tree.map(lambda a, b: bool(np.all(a == b)), one, other))


def stacked(times):
    return {name: np.stack([field] * times) for name, field in BATCH.items()}


@pytest.mark.parametrize("width", [4, 130])
def test_each_step_is_the_update_by_hand(width):
    trainer, (models, figures) = agent(width), by_hand(4, width)
    assert figures[0]["critics/grad_norm"] > 0.5
    for expected in figures:
        info = trainer.step(BATCH)
        assert_close(info.metrics, expected)
        close(info.loss, sum(expected[f"{part}/loss"] for part in LOSSES))
    assert_close(trainer.model, models)
    assert_close(as_models(trainer.net), models)
    assert trainer.updates == 4


def test_step_many_fit_and_a_sweep_make_the_same_updates(either_path):
    (models, figures), many, fitted = by_hand(3), agent(), agent()
    info = many.step_many(stacked(3))
    assert_close(info.metrics, jax.tree.map(lambda *each: np.stack(each), *figures))
    history = fitted.fit(BATCH, epochs=3, shuffle=False, validation_data=BATCH)
    close(history["td"], [each["td"].mean() for each in figures])
    close(history["actor/lr"], [0.1] * 3)
    close(history["val_alpha/loss"][-1], alpha_loss(models, BATCH, None, None)[0])
    sweep = mlpfit.fit_many(nets(), BATCH, epochs=3, seeds=[0, 1], shuffle=False, **OPTIONS)
    for found in many.net, fitted.net, sweep[1]:
        assert_close(as_models(found), models)
    assert many.updates == fitted.updates == 3


def counting(calls, metrics=lambda models, batch: {}):
    """Under SGD at a rate of 1, its loss falls by 1 whenever "a" moves."""

    def objective(models, batch, context, key):
        jax.debug.callback(lambda: calls.append(1))
        return models["a"] + batch["t"].mean(), metrics(models, batch)

    options = {"optimizer": "sgd", "lr": 1, "every": {"a": 3}}
    return options | {"objective": {"a": objective, "b": lambda models, *_: 0 * models["b"]}}


TIMES = 100 * np.arange(1, 8, dtype=np.float32).reshape(7, 1)
LATEST = [100, 100, 300, 300, 300, 599, 599]


@pytest.mark.parametrize("way", ["step", "step_many", "fit", "resumed", "core"])
def test_a_part_that_sits_out_is_not_computed_and_reports_its_latest_figures(way, tmp_path):
    calls = []
    options = counting(calls, lambda models, batch: {"t": batch["t"].mean(), "none": jnp.nan})
    trainer, found = Trainer({"a": 0.0, "b": 0.0}, **options), []
    if way == "step_many":
        found = trainer.step_many({"t": TIMES}).metrics
    elif way == "fit":
        history = trainer.fit({"t": TIMES}, epochs=1, batch_size=1, shuffle=False)
        close(history["a/loss"], [np.mean(LATEST)])
    elif way == "core":
        learner = mlpfit.core.learner(**options)
        state = learner.init({"a": 0.0, "b": 0.0}, jax.random.key(0))
        found = jax.lax.scan(learner.step, state, {"t": TIMES})[1].metrics
    else:
        for t in TIMES:
            found.append(trainer.step({"t": t}).metrics)
            if way == "resumed":
                trainer.save(tmp_path / "run.ckpt")
                trainer = Trainer.load(tmp_path / "run.ckpt", objective=options["objective"])
        found = jax.tree.map(lambda *each: np.array(each), *found)
    if way != "fit":
        close(found["a/loss"], LATEST)
        close(found["t"], np.round(LATEST, -2))
    jax.effects_barrier()
    assert len(calls) == 3


def test_a_part_that_sits_out_gives_no_stale_rows_and_no_metric_under_another_name(tmp_path):
    def many(models, batch):
        return {"each": batch["t"], **{f"m{i:02}": batch["t"].mean() + i for i in range(40)}}

    trainer = Trainer({"a": 0.0, "b": 0.0}, **counting([], many))
    found = trainer.step_many({"t": TIMES[:4]}).metrics
    close(found["a/loss"], LATEST[:4])
    close(found["each"], TIMES[:4])
    close([found["m00"][3], found["m39"][3]], [300, 439])
    trainer.save(tmp_path / "run.ckpt")
    renamed = counting([], lambda models, batch: {"other": -batch["t"].mean()})["objective"]
    resumed = Trainer.load(tmp_path / "run.ckpt", objective=renamed)
    assert resumed.step({"t": TIMES[4]}).metrics["other"] == -500


def test_a_part_cannot_have_the_name_of_anothers_latest_figures():
    with pytest.raises(InputError, match="a/latest"):
        Trainer({"a": 0.0, "b": 0.0, "a/latest": 0.0}, **counting([]))


def test_the_pure_core_makes_the_same_updates_with_traced_numbers():
    def run(rate, tau):
        numbers = {"lr": RATES | {"actor": rate}, "targets": {"critics": tau}}
        learner = mlpfit.core.learner(**OPTIONS | numbers)
        state = learner.init(as_models(nets()), jax.random.key(0))
        return jax.lax.scan(lambda state, _: learner.step(state, BATCH), state, length=3)

    state, info = jax.jit(jax.vmap(run))(jnp.array([0.1, 0]), jnp.array([0.25, 0]))
    models, figures = by_hand(3)
    assert_close(jax.tree.map(lambda leaf: leaf[0], state.model), models)
    close(info.metrics["td"][0], [each["td"] for each in figures])
    still = jax.tree.map(lambda leaf: leaf[1], state.model)
    assert_same(still["critics_target"], as_models(nets())["critics"])


def test_a_learner_by_part_pickles():
    learner = pickle.loads(pickle.dumps(mlpfit.core.learner(**OPTIONS)))
    state = learner.init(as_models(nets()), jax.random.key(0))
    assert_close(jax.jit(learner.step)(state, BATCH)[0].model, by_hand(1)[0])


@pytest.mark.parametrize("clip_norm", [0.1, {"actor": 0.1}])
def test_one_objective_with_rates_by_part(clip_norm):
    trainer = agent(objective=joint_loss, clip_norm=clip_norm, every={"alpha": 2})
    models = trainer.model
    grads = jax.grad(joint_loss)(models, BATCH, None, None)
    norms = {part: optax.tree.norm(grads[part]) for part in RATES}
    info = trainer.step(BATCH)
    close(info.metrics["grad_norm"], np.linalg.norm(list(norms.values())))
    for part, rate in (RATES | {"alpha": 0}).items():
        factor = 0.1 / info.metrics["grad_norm"]
        if isinstance(clip_norm, dict):
            factor = 0.1 / norms[part] if part == "actor" else 1
        assert_close(
            trainer.model[part], optax.tree.add_scale(models[part], -rate * factor, grads[part])
        )


def test_a_part_with_no_objective_stays_and_a_target_can_be_copied_now_and_then():
    trainer = Trainer(
        nets(),
        objective={"critics": critic_loss},
        optimizer={"name": "adamw", "weight_decay": 0.5},
        targets={"critics": 1},
        every={"critics_target": 3},
    )
    trainer.step_many(stacked(2))
    assert trainer.net["critics_target"] == nets()["critics"] != trainer.net["critics"]
    trainer.step(BATCH)
    assert trainer.net["critics_target"] == trainer.net["critics"]
    assert (trainer.net["actor"], trainer.net["alpha"]) == (nets()["actor"], 0.5)


def test_each_part_has_its_own_key_in_each_update():
    def drawing(part):
        return lambda models, batch, context, key: (models[part], {part: jax.random.uniform(key)})

    trainer = Trainer(
        {"a": 0.0, "b": 0.0}, objective={part: drawing(part) for part in "ab"}, seed=0
    )
    metrics = trainer.step_many(stacked(3)).metrics
    assert len({*metrics["a"], *metrics["b"]}) == 6


@pytest.mark.parametrize("by_part", [True, False])
def test_each_part_is_trained_in_its_own_units(tmp_path, by_part):
    random_net([3, 1]).with_scaling(5, 0.01).save(tmp_path / "net.json", plain=True)
    tree = {"a": random_net([3, 1]), "b": mlpfit.load(tmp_path / "net.json")}

    def fitting(part):
        return lambda models, batch, context, key: jnp.mean((models[part](X) - Y) ** 2)

    def both(*arguments):
        return fitting("a")(*arguments) + fitting("b")(*arguments)

    objective = {"b": fitting("b"), "a": fitting("a")} if by_part else both
    trainer = Trainer(tree, objective=objective, targets={"a": 0.5, "b": 0.5})
    trainer.step(BATCH)
    for part, net in tree.items():
        alone = Trainer(net)
        alone.step(X, Y)
        assert_close(trainer.net[part].weights, alone.net.weights)


@pytest.mark.parametrize("width", [4, 130])
def test_one_checkpoint_resumes_the_whole_agent(tmp_path, width):
    path = tmp_path / "agent.ckpt"
    trainer = agent(width, optimizer="adam")
    trainer.step(BATCH)
    trainer.save(path)
    resumed = Trainer.load(path, objective=LOSSES)
    assert (resumed.updates, resumed.lr) == (1, RATES)
    for _ in range(2):
        assert_same(resumed.step(BATCH), trainer.step(BATCH))
    assert_same(resumed.net, trainer.net)
    assert Trainer.load(path, objective=LOSSES, lr={"actor": 1}).lr == RATES | {"actor": 1}
    assert Trainer.load(path, objective=LOSSES, net=nets(width)).updates == 1
    for other in dict(reversed(LOSSES.items())), joint_loss:
        with pytest.raises(
            InputError, match=r"each of \['critics', 'actor', 'alpha'\].*same order"
        ):
            Trainer.load(path, objective=other)


def test_a_checkpoint_by_part_is_one_that_an_older_release_refuses(tmp_path):
    trainer = Trainer({"a": 0.0}, objective=lambda models, *_: models["a"], lr={"a": 0.1})
    trainer.save(tmp_path / "run.ckpt")
    with safetensors.safe_open(tmp_path / "run.ckpt", "numpy") as file:
        assert json.loads(file.metadata()["mlpfit"])["version"] == 2


def test_rates_can_be_set_by_part_without_compiling(compilations):
    trainer = agent()
    trainer.step(BATCH)
    compilations.clear()
    trainer.lr = {"critics": 0}
    before, metrics = trainer.net, trainer.step(BATCH).metrics
    assert trainer.net["critics"] == before["critics"]
    close([metrics["critics/lr"], metrics["actor/lr"]], [0, 0.1])
    trainer.lr = 0.5
    assert trainer.lr == dict.fromkeys(RATES, 0.5)
    assert trainer.step(BATCH).metrics["alpha/lr"] == 0.5
    assert not compilations
    trainer.lr = {"alpha": lambda step: 1 / step}
    close(trainer.step(BATCH).metrics["alpha/lr"], 1 / 3)
    with pytest.raises(TypeError):
        trainer.lr["actor"] = 1
    with pytest.raises(InputError, match="by part from the start"):
        Trainer({"a": 0.0}, objective=joint_loss).lr = {"a": 0.1}


def test_the_norm_and_the_rate_are_logged_under_a_loss_too(tmp_path):
    net, schedule = random_net([3, 1]), optax.linear_schedule(0.1, 0, 10)
    trainer = Trainer(net, lr=schedule, metrics=["mae", "grad_norm", "lr"], clip_norm=1e-3)
    errors = net.predict(X) - Y
    norm = np.linalg.norm(2 * np.hstack([X, np.ones((16, 1))]).T @ errors / 16)
    assert_close(
        trainer.step(X, Y).metrics, {"mae": np.abs(errors).mean(), "grad_norm": norm, "lr": 0.1}
    )
    trainer.save(tmp_path / "run.ckpt")
    trainer = Trainer.load(tmp_path / "run.ckpt", lr=schedule)
    history = trainer.fit(X, Y, epochs=2, validation_split=0.5)
    close(history["lr"], [0.09, 0.08])
    assert list(trainer.evaluate(X, Y)) == ["loss", "rows", "mae"]


def spoilt(models, batch, context, key):
    return actor_loss(models, batch, context, key)[0] * batch["spoil"].sum()


@pytest.mark.parametrize("way", ["step", "step_many", "fit"])
def test_divergence_names_the_part_and_undoes_the_whole_update(way):
    trainer, sound = (agent(objective=LOSSES | {"actor": spoilt}, every=None) for _ in range(2))
    batches = [BATCH | {"spoil": np.full(16, spoil)} for spoil in (0.1, -np.inf, 0.1)]
    calls = {
        "step": lambda: [trainer.step(batch) for batch in batches],
        "step_many": lambda: trainer.step_many(jax.tree.map(lambda *a: np.stack(a), *batches)),
        "fit": lambda: trainer.fit(
            jax.tree.map(lambda *a: np.concatenate(a), *batches),
            epochs=1,
            batch_size=16,
            shuffle=False,
        ),
    }
    with pytest.raises(DivergedError, match=r"(step|batch) 2, in the part 'actor'\."):
        calls[way]()
    sound.step(batches[0])
    assert_close(trainer.model, sound.model)


def test_divergence_is_found_in_a_large_model_whose_loss_was_finite():
    def steep(models, batch, context, key):
        kernel = models["b"].params["Dense_1"]["kernel"]
        return jnp.sqrt(kernel[5, 5] - jax.lax.stop_gradient(kernel[5, 5]))

    net = mlpfit.init([3, 300, 300])
    with pytest.raises(DivergedError, match="in the part 'b'"):
        Trainer({"a": net, "b": net, "c": None}, objective=steep, lr=dict.fromkeys("abc", 1)).step(
            BATCH
        )


def test_divergence_under_one_objective_names_the_parts_that_it_reached():
    trainer = Trainer({"a": 1.0, "b": 0.0}, objective=lambda m, *_: m["a"] + jnp.sqrt(m["b"]))
    with pytest.raises(DivergedError, match="in the part 'b'"):
        trainer.step(BATCH)


def with_metrics(**metrics):
    return lambda models, batch, context, key: (models["alpha"], metrics)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective": LOSSES | {"critic": critic_loss}}, "'critic'.*Did you mean 'critics'"),
        ({"lr": RATES | {"actr": 1}}, "lr has the key 'actr'.*Accepted: 'actor', 'alpha'"),
        ({"clip_norm": {"q": 1}}, "clip_norm has the key 'q'"),
        ({"targets": {"q": 1}}, "targets has the key 'q'"),
        ({"every": {"q": 1}}, "every has the key 'q'"),
        ({"lr": {"actor": 1}}, "no rate for 'critics'"),
        ({"lr": RATES | {"critics_target": 1}}, "no part that is trained"),
        ({"lr": RATES | {"actor": -1}}, r"lr\['actor'\] is -1"),
        ({"objective": LOSSES | {"critics_target": critic_loss}}, "is a target"),
        ({"objective": {}}, "empty dict"),
        ({"objective": LOSSES | {"actor": 3}}, r"objective\['actor'\] is 3"),
        ({"targets": {"critics": 2}}, r"targets\['critics'\] is 2"),
        ({"targets": 0.1}, "must be a dict"),
        ({"every": {"actor": 0}}, r"every\['actor'\] is 0"),
        ({"every": {"actor": 2**40}}, "at most"),
        ({"objective": None, "net": mlpfit.init([3, 1])}, "only an objective trains"),
        ({"net": [0.0]}, "must be a plain dict such as"),
        ({"net": nets() | {"critics_target": nets(5)["critics"]}}, r"net\['critics_target'\]\[0\]"),
        ({"optimizer": optax.sgd(0.1), "lr": None}, "does not tell its rate"),
        ({"metrics": ["mae"]}, "replaces loss and metrics"),
        ({"objective": LOSSES | {"alpha": with_metrics(td=0.0)}}, "'td'.*a metric of 'critics'"),
        (
            {"objective": LOSSES | {"alpha": with_metrics(m=X)}},
            r"'alpha'.*one value a row: \(16,\)",
        ),
        ({"objective": LOSSES | {"alpha": lambda m, *_: m["beta"]}}, "of 'alpha' asked for 'beta'"),
    ],
)
def test_misfits_say_what_would_fit(changes, message):
    with pytest.raises(InputError, match=message):
        Trainer(**{"net": nets()} | OPTIONS | changes).step(BATCH)


def test_the_pure_core_checks_its_parts_too():
    learner = mlpfit.core.learner(**OPTIONS)
    for extra, message in (
        ({"critics_target": 0.0}, "layers or shapes differ"),
        ({"alpha": []}, "nothing"),
    ):
        with pytest.raises(InputError, match=message):
            learner.init(as_models(nets()) | extra, jax.random.key(0))


@pytest.mark.parametrize("width", [4, 130])
def test_ten_critics_take_no_more_optimizers_than_they_have_vectors(width):
    def first_only(models, batch, context, key):
        return models["critics"][0](batch["x"]).mean()

    learner = mlpfit.core.learner(objective={"critics": first_only})
    state = learner.init(as_models({"critics": nets(width)["critics"] * 5}), jax.random.key(0))
    moments = [leaf for leaf in jax.tree.leaves(state.opt_state) if leaf.ndim]
    assert len(moments) == (2 if width == 4 else 20)


def test_targets_alone_leave_one_optimizer_over_the_other_parts():
    def objective(models, batch, context, key):
        return 3 * models["a"] + 4 * models["z"] + 9 * models["a_target"]

    clipping = optax.chain(optax.clip_by_global_norm(1), optax.sgd(1))
    trainer = Trainer(
        {"a": 0.0, "z": 0.0},
        objective=objective,
        optimizer=optax.masked(clipping, {"a": True, "z": True}),
        targets={"a": 0.5},
        every={"a_target": 2},
    )
    trainer.step_many(stacked(2))
    assert_close(trainer.net, {"a": -1.2, "a_target": -0.6, "z": -1.6})


def test_a_dict_that_is_given_to_load_changes_just_the_parts_that_it_names(tmp_path):
    objectives = dict.fromkeys("ab", lambda models, *_: -10 * (models["a"] + models["b"]))
    stored = {"lr": 1, "clip_norm": {"a": 1, "b": 2}, "targets": {"a": 0.1, "b": 0.5}}
    Trainer({"a": 0.0, "b": 0.0}, objective=objectives, optimizer="sgd", **stored).save(
        tmp_path / "a"
    )
    given = {"lr": {"a": 2}, "clip_norm": {"a": 3}, "targets": {"a": 1}}
    trainer = Trainer.load(tmp_path / "a", objective=objectives, **given)
    trainer.step(BATCH)
    assert_close(trainer.net, {"a": 6, "a_target": 6, "b": 2, "b_target": 1})
    assert json.dumps(trainer.lr) == '{"a": 2.0, "b": 1.0}'


def test_in_the_pure_core_a_target_follows_a_new_scaling():
    learner = mlpfit.core.learner(objective=lambda m, *_: m["q"](X).mean(), targets={"q": 1})
    net = random_net([3, 1])
    state = learner.init({"q": net.with_scaling(0, 1).to_flax()}, jax.random.key(0))
    state = state._replace(model=state.model | {"q": net.with_scaling(1, 2).to_flax()})
    models = learner.step(state, BATCH)[0].model
    close(models["q_target"](X), models["q"](X))
