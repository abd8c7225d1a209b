"""State without gradients: the new values that an objective gives to what nothing trains."""

from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from helpers import close, regression
from mlpfit import DivergedError, InputError, Trainer, core, fit_many, init

NET = init([3, 1], seed=0)
X, Y = regression(24)
X = X + 5
DATA = {"x": X, "y": Y}
BATCHES = [{"x": X[i : i + 8], "y": Y[i : i + 8]} for i in (0, 8, 16)]
STACKED = {name: values.reshape(3, 8, -1) for name, values in DATA.items()}


def assert_same(tree, other, tolerance=0):
    def numbers(leaf):
        is_key = jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)
        return jax.random.key_data(leaf) if is_key else leaf

    for pair in zip(jax.tree.leaves(tree), jax.tree.leaves(other), strict=True):
        close(*map(numbers, pair), tolerance)


def centred(models, batch, context, key):
    mean, count = models["stats"]["mean"], models["stats"]["count"]
    loss = jnp.mean((models["net"](batch["x"] - mean[None]) - batch["y"]) ** 2)
    new = {"mean": mean + (batch["x"].mean(0) - mean) / (count + 1), "count": count + 1}
    return loss, {}, {"stats": new}


def tree(count=0):
    return {"net": NET.to_flax(), "stats": {"mean": np.zeros(3), "count": count}}


def by_hand(optimizer, batches=BATCHES):
    net, stats = NET.to_flax(), {"mean": jnp.zeros(3), "count": 0}
    opt_state = optimizer.init(net)
    for batch in batches:

        def loss(net, stats=stats, batch=batch):
            value, _, new = centred({"net": net, "stats": stats}, batch, None, None)
            return value, new["stats"]

        (value, stats), grads = jax.value_and_grad(loss, has_aux=True)(net)
        extras = {"value": value, "grad": grads, "value_fn": lambda net, loss=loss: loss(net)[0]}
        updates, opt_state = optimizer.update(grads, opt_state, net, **extras)
        net = optax.apply_updates(net, updates)
    return {"net": net, "stats": stats}


DECAYING = {"optimizer": {"name": "adamw", "weight_decay": 0.5}, "lr": 0.1, "clip_norm": 0.1}
BY_HAND = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.1, eps=1e-7, weight_decay=0.5))


def in_steps(tree, **options):
    trainer = Trainer(tree, **options)
    for batch in BATCHES:
        trainer.step(batch)
    return trainer.model


def in_one_call(tree, **options):
    trainer = Trainer(tree, **options)
    trainer.step_many(STACKED)
    return trainer.model


def in_a_fit(tree, **options):
    trainer = Trainer(tree, **options)
    trainer.fit(DATA, epochs=1, batch_size=8, shuffle=False, validation_data=BATCHES[0])
    trainer.evaluate(DATA)
    return trainer.model


def in_a_sweep(tree, **options):
    _, found = fit_many(tree, DATA, epochs=1, batch_size=8, shuffle=False, seeds=[0, 1], **options)
    return found | {"net": found["net"].to_flax()}


def in_the_core(tree, **options):
    learner = core.learner(**options)
    return jax.lax.scan(learner.step, learner.init(tree, jax.random.key(0)), STACKED)[0].model


WAYS = [in_steps, in_one_call, in_a_fit, in_a_sweep, in_the_core]


@pytest.mark.parametrize("train", WAYS)
def test_a_running_mean_is_kept_in_every_way_of_training(train):
    found = train(tree(), objective={"net": centred}, **DECAYING)
    close(found["stats"]["mean"], X.mean(0))
    assert_same(found, by_hand(BY_HAND), 1e-5)


@pytest.mark.parametrize("more", [{}, {"lr": {"net": 0.1, "stats": 0.1}}])
def test_an_objective_of_the_whole_tree_does_not_train_what_it_returns(more):
    found = in_steps(tree(0.0), objective=centred, **DECAYING | more)
    assert_same(found, by_hand(BY_HAND), 1e-5)


@pytest.mark.slow
def test_nor_does_its_line_search_move_that():
    found = in_steps(tree(0.0), objective=centred, optimizer=optax.lbfgs)
    assert_same(found, by_hand(optax.lbfgs(1.0)), 1e-3)


def test_values_keep_their_dtypes_and_are_undone_with_a_diverged_update(tmp_path):
    options = {"objective": {"net": centred}}
    trainer = Trainer(tree(), **options)
    trainer.step(BATCHES[0])
    before = trainer.net
    assert (before["stats"]["mean"].dtype, before["stats"]["count"].dtype) == (float, int)
    with pytest.raises(DivergedError):
        trainer.step({"x": X * 1e30, "y": Y})
    assert_same(trainer.net["stats"], before["stats"])

    trainer.save(tmp_path / "run.ckpt")
    loaded = Trainer.load(tmp_path / "run.ckpt", **options)
    assert loaded.step(DATA).loss == trainer.step(DATA).loss
    assert_same(loaded.model, trainer.model)
    assert before["stats"]["count"] == 1


def test_a_new_value_that_is_not_finite_is_a_divergence_of_its_part():
    def objective(models, batch, context, key):
        return models["net"](batch["x"]).mean(), {}, {"size": models["size"] * 1e15}

    trainer = Trainer({"net": NET, "size": 1.0}, objective={"net": objective})
    with pytest.raises(DivergedError, match="in the part 'size'"):
        trainer.fit(DATA, epochs=5)
    assert trainer.updates == 2
    close(trainer.net["size"], 1e30)


def test_later_objectives_see_the_values_and_one_that_rests_gives_none():
    def counting(models, batch, context, key):
        return models["a"] ** 2, {}, {"count": models["count"] + 1}

    def looking(models, batch, context, key):
        return models["b"] ** 2, {"seen": models["count"]}

    options = {"objective": {"a": counting, "b": looking}, "every": {"a": 2}}
    trainer = Trainer({"a": 1.0, "b": 1.0, "count": 0}, **options)
    assert [trainer.step(DATA).metrics["seen"] for _ in range(5)] == [0, 1, 1, 2, 2]


def test_what_an_objective_of_the_whole_tree_returns_may_sit_updates_out():
    found = in_steps(tree(0.0), objective=centred, every={"stats": 2})["stats"]
    assert_same(found, {"mean": BATCHES[1]["x"].mean(0), "count": 1}, 1e-6)


def test_a_target_follows_floats_and_copies_counts():
    trainer = Trainer(tree(), objective={"net": centred}, targets={"stats": 0.25})
    trainer.step(DATA)
    assert_same(trainer.net["stats_target"], {"count": 1, "mean": X.mean(0) / 4}, 1e-6)


def test_a_net_that_nothing_trains_takes_new_weights_but_no_new_scaling():
    def copying(models, batch, context, key):
        old = replace(models["old"], params=models["net"].params)
        return models["net"](batch["x"]).mean(), {}, {"old": old}

    def overwriting(models, batch, context, key):
        return models["net"](batch["x"]).mean(), {}, {"old": models["net"]}

    nets = {"net": NET.with_scaling(1, 2), "old": init([3, 1], seed=1).with_scaling(3, 4)}
    trainer = Trainer(nets, objective={"net": copying})
    trainer.step(DATA)
    assert trainer.net["old"] == NET.with_scaling(3, 4)
    with pytest.raises(InputError, match=r"models\['old'\].*a net's scaling"):
        Trainer(nets, objective={"net": overwriting}).step(DATA)


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (lambda s: {"stats": s | {"mean": s["mean"][None]}}, r"\['mean'\] has shape \(1, 3\)"),
        (lambda s: {"stats": s | {"count": s["count"] + 0.5}}, r"\['count'\] has dtype float32"),
        (lambda s: {"stats": s | {"count": "one"}}, r"\['count'\] is 'one'"),
        (lambda s: {"stats": {"mean": s["mean"]}}, r"no new value for models\['stats'\]\['count"),
        (lambda s: {"stats": s | {"var": s["mean"]}}, r"value for models\['stats'\]\['var'\], but"),
        (lambda s: {"stat": s}, "'stat', which is no part"),
        (lambda s: {"net": s}, "'net', but that part is trained"),
        (lambda s: {"net_target": s}, "'net_target', but that part is trained, or is the target"),
        (lambda s: s["mean"], "third value"),
    ],
)
def test_wrong_values_are_refused_by_name(new, message):
    def objective(models, batch, context, key):
        return models["net"](batch["x"]).mean(), {}, new(models["stats"])

    trainer = Trainer(tree(), objective={"net": objective}, targets={"net": 0.1})
    with pytest.raises(InputError, match=message):
        trainer.step(DATA)


def test_what_an_objective_of_the_whole_tree_cannot_return():
    def returning(part):
        return lambda models, *_: (models["w"] ** 2, {}, {part: models[part]})

    with pytest.raises(InputError, match="'net', but that part is trained"):
        Trainer({"net": NET, "w": 1.0}, objective=returning("net")).step(DATA)
    with pytest.raises(InputError, match="none is trained"):
        Trainer({"w": 1.0}, objective=returning("w")).step(DATA)
    with pytest.raises(InputError, match="schedule-free"):
        Trainer(tree(0.0), objective=centred, optimizer=optax.contrib.schedule_free_sgd).step(DATA)


# CrossQ's critics, whose batch norms see the present and the next pairs in one batch


class Critic(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        for width in 8, 1:
            x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
            x = nn.Dense(width)(x if width > 1 else nn.relu(x))
        return x[:, 0]


def crossq_critic_loss(models, batch, context, key):
    now = jnp.hstack([batch["x"], batch["y"]])
    later = jnp.hstack([batch["x"] / 2, models["actor"](batch["x"] / 2)])

    def run(params, stats):
        variables, both = {"params": params, "batch_stats": stats}, jnp.vstack([now, later])
        return Critic().apply(variables, both, True, mutable=["batch_stats"])

    values, new = jax.vmap(run)(models["critics"], models["stats"])
    q, next_q = jnp.split(values, 2, axis=1)
    y = jax.lax.stop_gradient(batch["y"][:, 0] + 0.9 * next_q.min(0))
    return jnp.mean((q - y[None]) ** 2), {}, {"stats": new["batch_stats"]}


def crossq_actor_loss(models, batch, context, key):
    pairs = jnp.hstack([batch["x"], models["actor"](batch["x"])])
    variables = {"params": models["critics"], "batch_stats": models["stats"]}
    return -jax.vmap(lambda own: Critic().apply(own, pairs, False))(variables).min(0).mean()


def test_crossq_matches_a_loop_by_hand():
    keys = jax.random.split(jax.random.key(0), 2)
    variables = jax.vmap(lambda key: Critic().init(key, jnp.ones((1, 4)), False))(keys)
    first = {"critics": variables["params"], "stats": variables["batch_stats"]}
    models = first | {"actor": NET.to_flax()}
    trainer = Trainer(
        models,
        objective={"critics": crossq_critic_loss, "actor": crossq_actor_loss},
        # Adam would blow up the rounding in the gradient of a bias before a batch norm, which is 0.
        optimizer={"critics": "momentum", "actor": {"name": "adam", "beta1": 0.5}},
        lr=0.01,
        every={"actor": 3},
    )
    optimizers = {"critics": optax.sgd(0.01, 0.9), "actor": optax.adam(0.01, b1=0.5, eps=1e-7)}
    states = {part: own.init(models[part]) for part, own in optimizers.items()}

    def descend(part, grads):
        updates, states[part] = optimizers[part].update(grads[part], states[part])
        models[part] = optax.apply_updates(models[part], updates)

    of_critics = jax.jit(jax.grad(lambda *a: crossq_critic_loss(*a, 0, 0)[::2], has_aux=True))
    of_actor = jax.jit(jax.grad(lambda *a: crossq_actor_loss(*a, 0, 0)))
    for step, batch in enumerate(BATCHES * 4, start=1):
        trainer.step(batch)
        grads, new = of_critics(models, batch)
        descend("critics", grads)
        models |= new
        if step % 3 == 0:
            descend("actor", of_actor(models, batch))
    assert_same(trainer.model, models, 1e-4)
    assert abs(trainer.net["stats"]["BatchNorm_0"]["mean"][:, :3]).min() > 2


# Whole Flax modules beside a net


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(use_running_average=False, momentum=0.5)(x)


@pytest.mark.parametrize("is_whole", [False, True])
def test_linens_variables_can_stay_together(is_whole):
    def objective(models, batch, context, key):
        x, new = Encoder().apply(models["encoder"], batch["x"], mutable=["batch_stats"])
        new = models["encoder"] | new if is_whole else new
        return jnp.mean((models["net"](x) - batch["y"]) ** 2), {}, {"encoder": new}

    variables = Encoder().init(jax.random.key(0), X)
    found = in_steps({"encoder": variables, "net": NET}, objective=objective, **DECAYING)["encoder"]
    expected = np.dot([1 / 8, 1 / 4, 1 / 2], STACKED["x"].mean(1))
    close(found["batch_stats"]["BatchNorm_0"]["mean"], expected)
    assert (found["params"]["BatchNorm_0"]["bias"] != 0).all()


def encoder(nnx):
    rngs = nnx.Rngs(0)
    norm, dropout = nnx.BatchNorm(3, momentum=0.5, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
    return nnx.Sequential(norm, dropout, nnx.Linear(3, 3, rngs=rngs))


def encoded(models, batch, context, key):
    module = models["encoder"] if context is None else context
    return jnp.mean((models["net"](module(batch["x"])) - batch["y"]) ** 2)


def in_nnx(nnx):
    """The module and the net after `BATCHES`, by NNX's own transformations."""
    module, net = encoder(nnx), NET.to_flax()
    opt_state = BY_HAND.init((nnx.state(module, nnx.Param), net))

    def loss(module, net, batch):
        return encoded({"encoder": module, "net": net}, batch, None, None)

    for batch in BATCHES:
        grads = nnx.grad(loss, argnums=(0, 1))(module, net, batch)
        params = nnx.state(module, nnx.Param), net
        updates, opt_state = BY_HAND.update(grads, opt_state, params)
        own, net = optax.apply_updates(params, updates)
        nnx.update(module, own)
    return {"encoder": module, "net": net}


@pytest.mark.parametrize(
    "train", [in_a_fit, *(pytest.param(way, marks=pytest.mark.slow) for way in WAYS[3:])]
)
def test_an_nnx_module_trains_as_it_does_in_nnx(nnx, train):
    given = {"encoder": encoder(nnx), "net": NET.to_flax()}
    assert_same(train(given, objective=encoded, **DECAYING), in_nnx(nnx), 1e-5)
    assert_same(given["encoder"], encoder(nnx))


@pytest.mark.slow
def test_so_it_does_when_it_is_split(nnx):
    graph, params, rest = nnx.split(encoder(nnx), nnx.Param, ...)

    def objective(models, batch, context, key):
        module = nnx.merge(graph, models["params"], models["rest"], copy=True)
        loss = encoded(models | {"encoder": module}, batch, None, key)
        return loss, {}, {"rest": nnx.state(module, nnx.Not(nnx.Param))}

    found = in_steps({"params": params, "rest": rest, "net": NET}, objective=objective, **DECAYING)
    module = nnx.merge(graph, found["params"], found["rest"])
    assert_same({"encoder": module, "net": found["net"]}, in_nnx(nnx), 1e-5)


def test_it_is_scored_as_it_predicts_and_resumes_with_its_target(nnx, tmp_path):
    nets = {"encoder": encoder(nnx), "net": NET}
    trainer = Trainer(nets, objective=encoded, targets={"encoder": 0.5})
    trainer.step(DATA)
    module = trainer.net["encoder"]
    close(trainer.net["encoder_target"].layers[0].mean[...], X.mean(0) / 4)
    module(X)  # It is the caller's own.
    module = trainer.net["encoder"]
    module.eval()
    close(trainer.evaluate(DATA)["loss"], np.mean((trainer.net["net"].predict(module(X)) - Y) ** 2))

    trainer.save(tmp_path / "run.ckpt")
    loaded = Trainer.load(tmp_path / "run.ckpt", objective=encoded, net=nets)
    assert loaded.step(DATA).loss == trainer.step(DATA).loss
    assert_same(loaded.model, trainer.model)


def test_a_change_that_would_be_lost_is_refused(nnx):
    class Centring(nnx.Module):
        def __init__(self):
            self.mean = jnp.zeros(3)

        def __call__(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            return x - self.mean[None]

    with pytest.raises(InputError, match=r"changes models\['encoder'\]\.mean, which is trained"):
        Trainer({"encoder": Centring(), "net": NET}, objective=encoded).step(DATA)
    with pytest.raises(InputError, match=r"changes context\.mean"):
        Trainer({"net": NET}, objective=encoded).step(DATA, context=Centring())


def losses_of_one_batch(objective, module):
    trainer = Trainer({"encoder": module, "net": NET}, objective=objective, lr=1e-30)
    return {trainer.step(DATA).loss for _ in range(3)}


def test_a_module_whose_state_a_transformation_would_swallow_is_refused(nnx):
    norm, dropout, linear = encoder(nnx).layers
    for module in nnx.Sequential(norm), nnx.Sequential(dropout, linear):
        for objective in jax.jit(encoded), {"encoder": jax.jit(encoded)}:
            with pytest.raises(InputError, match=r"leaves models\['encoder'\].*nnx\.jit"):
                losses_of_one_batch(objective, module)
    module.eval()
    assert len(losses_of_one_batch(jax.jit(encoded), module)) == 1


def test_under_nnxs_own_jit_it_drops_other_units_each_time(nnx):
    try:
        spread = nnx.jit(lambda module, x: module(x).std())
    except TypeError:
        pytest.skip("nnx.jit of this Flax does not work with this JAX")

    def objective(models, batch, *_):
        return spread(models["encoder"], batch["x"])

    _, dropout, linear = encoder(nnx).layers
    assert len(losses_of_one_batch(objective, nnx.Sequential(dropout, linear))) == 3


def test_a_spectral_norm_keeps_its_power_iteration_and_its_raw_weights(nnx):
    rngs = nnx.Rngs(0)
    module = nnx.SpectralNorm(nnx.Linear(3, 3, rngs=rngs), rngs=rngs)
    kernel = np.array(module.layer_instance.kernel[...])
    trainer = Trainer({"encoder": module, "net": NET}, objective=encoded, lr=1e-30)
    trainer.fit(DATA, epochs=30)
    found = trainer.net["encoder"]
    close(found.layer_instance.kernel[...], kernel, 0)
    (sigma,) = (own for own in jax.tree.leaves(nnx.state(found, nnx.BatchStat)) if not own.ndim)
    close(sigma, np.linalg.norm(kernel, 2), 1e-3)


def test_each_member_of_a_sweep_may_have_its_own_module(nnx):
    nets = [{"encoder": nnx.Linear(3, 3, rngs=nnx.Rngs(seed)), "net": NET} for seed in (0, 1)]
    sweep = fit_many(nets, DATA, objective=encoded, epochs=1, shuffle=False)
    lone = Trainer(nets[1], objective=encoded)
    lone.step(DATA)
    assert_same(sweep[1]["encoder"], lone.net["encoder"], 1e-6)


def test_a_module_with_other_attributes_is_not_filled_by_position(nnx, tmp_path):
    def nets(*names):
        return nnx.Dict({name: nnx.Linear(3, 3, rngs=nnx.Rngs(0)) for name in names})

    Trainer(nets("first", "second"), objective=encoded).save(tmp_path / "run.ckpt")
    with pytest.raises(InputError, match=r"'hidden/bias.*checkpoint has 'first/bias"):
        Trainer.load(tmp_path / "run.ckpt", objective=encoded, net=nets("input", "hidden"))


def test_what_would_be_trained_wrongly_is_refused(nnx):
    layer = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    unknown = {"params": {"w": 1.0}, "stats": {"mean": 0.0}}
    twice, in_two = nnx.Sequential(layer, layer), [nnx.Sequential(layer), nnx.Sequential(layer)]
    for part, message in (twice, "come apart"), (in_two, "come apart"), (unknown, "'stats' beside"):
        nets = {"encoder": part, "net": NET.to_flax()}
        with pytest.raises(InputError, match=message):
            Trainer(nets, objective=encoded)
        with pytest.raises(InputError, match=message):
            core.learner(objective=encoded).init(nets, jax.random.key(0))
