"""Every optimizer of optax and optax.contrib, against a loop that is written as its manual says."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from optax import contrib

import mlpfit
from helpers import close, regression
from mlpfit import Dense, InputError, Net, Trainer, core, init

X, Y = regression(16, outputs=2)
NET = init([3, 2], seed=0)
START = {"Dense_0": dict(zip(["kernel", "bias"], NET.weights[0], strict=True))}
STEPS = 5


def loss_of(params):
    return jnp.mean((X @ params["Dense_0"]["kernel"] + params["Dense_0"]["bias"][None] - Y) ** 2)


def by_hand(optimizer, needs=(), to_use=lambda state, params: params):
    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(loss_of)(params)
        extras = {"value": value, "grad": grad, "value_fn": loss_of, "obj_fn": loss_of}
        extras["grad_fn"] = lambda params, _: jax.grad(loss_of)(params)
        updates, state = optimizer.update(grad, state, params, **{n: extras[n] for n in needs})
        return optax.apply_updates(params, updates), state

    with jax.numpy_rank_promotion("allow"):
        params, state = START, jax.jit(optimizer.init)(START)
        for _ in range(STEPS):
            params, state = step(params, state)
        return to_use(state, params)["Dense_0"]


def trained(net=NET, steps=STEPS, **options):
    trainer = Trainer(net, **options)
    for _ in range(steps):
        trainer.step(X, Y)
    return trainer


def assert_has(net, layer):
    close(net.weights[0].kernel, layer["kernel"], 1e-4)
    close(net.weights[0].bias, layer["bias"], 1e-4)


def factories():
    """All that make an optimizer of a rate alone, so that one which optax adds is tried too."""
    for module in optax, contrib:
        for name, function in inspect.getmembers(module, callable):
            if name[0].islower() and not name.startswith("scale"):
                first, *others = [*inspect.signature(function).parameters.values(), None]
                is_whole = all(each.default is not each.empty for each in others[:-1])
                if first and first.name.endswith("learning_rate") and is_whole:
                    yield pytest.param(function, id=name)


NEEDS = {
    optax.lbfgs: ["value", "grad", "value_fn"],
    optax.polyak_sgd: ["value"],
    contrib.momo: ["value"],
    contrib.momo_adam: ["value"],
    contrib.sophia: ["obj_fn"],
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("factory", list(factories()))
def test_a_factory_trains_as_it_does_by_hand(factory):
    options = {"needs": NEEDS.get(factory, ())}
    if factory in (contrib.schedule_free_adamw, contrib.schedule_free_sgd):
        options["to_use"] = contrib.schedule_free_eval_params
    optimizer = (lambda lr: factory(lr, key=0)) if factory is optax.noisy_sgd else factory
    trainer = trained(optimizer=optimizer, lr=0.05)
    assert trainer.net != NET
    assert_has(trainer.net, by_hand(optimizer(0.05), **options))


def sam(**options):
    return contrib.sam(
        optax.adam(0.05), optax.chain(contrib.normalize(), optax.sgd(0.1)), **options
    )


def schedule_free():
    return contrib.schedule_free_adamw(0.3, weight_decay=0.1)


def only_kernel(params):
    return {"Dense_0": {"kernel": "free", "bias": "plain"}}


def average_of_kernel(state, params):
    own = state.inner_states["free"].inner_state
    kernel = (params["Dense_0"]["kernel"] - 0.1 * own.z["Dense_0"]["kernel"]) / 0.9
    return {"Dense_0": params["Dense_0"] | {"kernel": kernel}}


def average_of_vector(state, params):
    vector, unravel = ravel_pytree(params)
    return unravel(contrib.schedule_free_eval_params(state, vector))


def taking_only_the_value():
    def update(grads, state, params, *, value):
        return jax.tree.map(lambda g: -0.1 * g / value, grads), state

    return optax.GradientTransformationExtraArgs(lambda params: (), update)


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        pytest.param(
            optax.chain(optax.clip(1), schedule_free()),
            {"to_use": lambda state, params: contrib.schedule_free_eval_params(state[1], params)},
            id="schedule-free in a chain",
        ),
        # After an odd number of steps, SAM stands on the weights that it has pushed uphill.
        pytest.param(sam(), {"to_use": lambda state, _: state.cache}, id="SAM"),
        slow(
            optax.chain(optax.clip(1), sam(opaque_mode=True)),
            {"needs": ["grad_fn"]},
            id="opaque SAM",
        ),
        slow(
            optax.partition({"free": schedule_free(), "plain": optax.sgd(0.1)}, only_kernel),
            {"to_use": average_of_kernel},
            id="schedule-free for some weights",
        ),
        slow(
            optax.flatten(schedule_free()),
            {"to_use": average_of_vector},
            id="schedule-free on one vector",
        ),
        slow(contrib.mechanize(optax.adam(1.0), s_init=0.1), {}, id="mechanize"),
        slow(
            optax.chain(optax.sgd(2.0), contrib.reduce_on_plateau(patience=1)),
            {"needs": ["value"]},
            id="reduce_on_plateau",
        ),
        slow(
            optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
            {"needs": NEEDS[optax.lbfgs]},
            id="backtracking",
        ),
        slow(optax.apply_if_finite(optax.flatten(optax.adam(0.1)), 3), {}, id="wrappers"),
        slow(taking_only_the_value(), {"needs": ["value"]}, id="no spare keywords"),
    ],
)
def test_a_composed_optimizer_trains_as_it_does_by_hand(optimizer, options):
    assert_has(trained(optimizer=optimizer).net, by_hand(optimizer, **options))


@pytest.mark.parametrize(
    ("optimizer", "name"),
    [
        (optax.lookahead(optax.adam(0.05), 5, 0.5), "lookahead"),
        (lambda lr: optax.chain(optax.lookahead(optax.adam(lr), 5, 0.5)), "lookahead"),
        (contrib.dpsgd(0.1, 1.0, 1.0, 0), "dpsgd"),
    ],
)
def test_what_cannot_be_trained_rightly_is_refused_by_name(optimizer, name):
    with pytest.raises(InputError, match=name):
        Trainer(NET, optimizer=optimizer)


def test_a_factory_keeps_its_own_default_rate():
    factories = contrib.prodigy, optax.lbfgs, optax.lion
    rates = [jax.tree.leaves(core.learner(optimizer=factory)) for factory in factories]
    assert rates == [[1], [1], [0.001]]


def test_the_average_is_validated_saved_and_resumed(tmp_path):
    average = by_hand(schedule_free(), to_use=contrib.schedule_free_eval_params)
    first = Trainer(NET, optimizer=schedule_free())
    first.fit(X, Y, epochs=2, batch_size=16)
    first.save(tmp_path / "run.ckpt")
    assert mlpfit.load(tmp_path / "run.ckpt") == first.net
    second = Trainer.load(tmp_path / "run.ckpt", optimizer=schedule_free())
    history = second.fit(X, Y, epochs=STEPS - 2, batch_size=16, validation_data=(X, Y))
    assert_has(second.net, average)
    close(history["val_loss"][-1], loss_of({"Dense_0": average}))


@pytest.mark.slow
def test_the_average_leaves_a_frozen_layer_alone():
    start = init([3, Dense(4, "tanh", trainable=False), 2], seed=0)
    net = trained(start, optimizer=schedule_free()).net
    assert (net.weights[0].kernel == start.weights[0].kernel).all()
    assert (net.weights[1].kernel != start.weights[1].kernel).all()


@pytest.mark.parametrize("option", [{"lr_scale": 0.1}, {"kernel_constraint": "non_neg"}])
def test_options_that_would_miss_the_optimizers_own_weights_are_refused(option):
    with pytest.raises(InputError, match=rf"layers\[0\] has {next(iter(option))}"):
        Trainer(init([3, Dense(2, **option)]), optimizer=schedule_free())


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [contrib.schedule_free_adamw(0.3), sam(), contrib.cocob()])
def test_weights_that_are_set_are_not_pulled_back_to_the_old_ones(optimizer):
    """The slope of this loss is the same everywhere, so only the starting point may differ."""

    def tilted(model, batch, context, key):
        return model(batch["x"]).mean()

    kept, moved = (Trainer(NET, objective=tilted, optimizer=optimizer) for _ in range(2))
    for trainer in kept, moved:
        trainer.step_many({"x": np.stack([X] * 3)})
    kernel, bias = moved.net.weights[0]
    moved.net = new = Net(NET.layers, [(kernel + 5, bias)])
    assert moved.net == new
    for trainer in kept, moved:
        trainer.step_many({"x": np.stack([X] * 3)})
    close(moved.net.weights[0].kernel, kept.net.weights[0].kernel + 5)


@pytest.mark.slow
def test_the_pure_core_gives_the_average_and_follows_an_edit_of_it():
    learner = core.learner(optimizer=schedule_free())
    step = jax.jit(lambda state: learner.step(state, {"x": X, "y": Y})[0])
    state = learner.init(NET.to_flax(), jax.random.key(0))
    for _ in range(STEPS):
        state = step(state)
    average = by_hand(schedule_free(), to_use=contrib.schedule_free_eval_params)
    assert_has(Net.from_flax(state.model), average)
    edited = step(state._replace(model=jax.tree.map(lambda w: w + 5, state.model)))
    assert Net.from_flax(edited.model).weights[0].kernel.min() > 3


@pytest.mark.parametrize(
    "optimizer", ["lbfgs", pytest.param(optax.lbfgs(), marks=pytest.mark.slow)]
)
def test_a_line_search_takes_all_the_rows_by_default(optimizer):
    x, y = regression(300, outputs=2)
    trainer = Trainer(NET, optimizer=optimizer)
    trainer.fit(x, y, epochs=3)
    assert trainer.updates == 3
    (member,) = mlpfit.fit_many(NET, x, y, optimizer=optimizer, epochs=3)
    close(member.predict(x), trainer.predict(x), 1e-4)
