"""Other widths and depths compile nothing, and the padding that allows it reaches nothing."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import mlpfit
from helpers import close, gradients, numbers, regression, sgd_by_hand
from kernel.stacks import needs_kernel
from mlpfit import Dense, Trainer, init
from mlpfit.core import learner
from mlpfit.core.optimizers import OPTIMIZERS
from mlpfit.core.padding import Padding
from mlpfit.kernel import passes

pytestmark = [needs_kernel, pytest.mark.usefixtures("on_cpu")]
X, Y = regression(64)
# Its arrays come in another order than the kernel's, by their names and by their roles.
DEEP = init(
    [3, Dense(4, "tanh", pre_norm="layer"), *[Dense(4, "elu", residual=True)] * 10, 1], seed=0
)
LARGE = init([3, 150, 150, 1], seed=0)
ELEMENTWISE = [name for name in OPTIMIZERS.functions if name != "lbfgs"]


@pytest.fixture(autouse=True)
def best_kernel(monkeypatch):
    monkeypatch.delenv("MLPFIT_KERNEL", raising=False)


def test_other_layers_compile_nothing_and_are_the_ones_that_run(compilations):
    def use(net):
        trainer = Trainer(net, optimizer="sgd", lr=0.002)
        close(trainer.evaluate(X, Y)["loss"], np.mean((net.predict(X) - Y) ** 2))
        trainer.fit(X, Y, epochs=1)
        trainer.step(X, Y)
        trainer.step_many(X[None], Y[None])
        return trainer.net

    use(init([3, 5, 1], seed=0))
    compilations.clear()
    for hidden in [], [1], [17], [30, 20], [4] * 12:
        net = init([3, *hidden, 1], seed=0)
        close(numbers(use(net)), sgd_by_hand(net, [(X, Y)] * 3, 0.002))
    use(DEEP)
    use(init([3, Dense(9, "gelu", use_bias=False, norm="rms", name="other"), 1], seed=0))
    assert not compilations


def test_dropout_elsewhere_and_at_other_rates_compiles_nothing(compilations, monkeypatch):
    def trained(*hidden):
        trainer = Trainer(init([3, *hidden, 1], seed=0), optimizer="sgd", seed=0)
        trainer.step(X, Y)
        return numbers(trainer.net)

    trained(Dense(5, "relu", dropout=0.5))
    compilations.clear()
    hidden = 6, Dense(7, "tanh", norm="layer", dropout=0.2), Dense(4, dropout=0.6)
    found = trained(*hidden)
    assert not compilations
    monkeypatch.setenv("MLPFIT_KERNEL", "xla")
    close(found, trained(*hidden))


def test_a_new_rate_reaches_a_net_with_dropout():
    trainer = Trainer(init([3, Dense(5, "relu", dropout=0.5), 1], seed=0), optimizer="sgd")
    trainer.step(X, Y)
    before, trainer.lr = trainer.net, 0
    trainer.step(X, Y)
    assert trainer.net == before


def test_forty_widths_need_three_programs(compilations):
    for width in range(5, 205, 5):
        mlpfit.fit_net(init([3, width, width, 1]), X, Y, lr=0.1, epochs=1)
    assert len(compilations) <= 3


@pytest.mark.parametrize("units", [306, 307, 308])
def test_a_net_that_just_fills_a_capacity_or_just_passes_it(units):
    """With 307 units it has 1,536 weights."""
    net = init([3, units, 1], seed=0)
    trainer = Trainer(net, optimizer="sgd", lr=0.1)
    trainer.step(X, Y)
    close(numbers(trainer.net), sgd_by_hand(net, [(X, Y)], 0.1))


def test_a_norm_is_that_of_the_weights_alone():
    net = init([3, 5, 1], seed=0)
    norm = np.sqrt(sum((own**2).sum() for pair in gradients(net.weights, X, Y)[1] for own in pair))
    trainer = Trainer(net, optimizer="sgd", lr=1, clip_norm=norm / 4, metrics=["grad_norm"])
    mlpfit.fit_net(
        init([3, 300, 1]), X, 1e6 * Y, lr=1, epochs=1
    )  # It leaves its numbers in memory.
    close(trainer.step(X, Y).metrics["grad_norm"], norm)
    close(numbers(trainer.net), sgd_by_hand(net, [(X, Y)], 1 / 4))


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_each_optimizer_starts_and_goes_on_as_in_the_pure_core(name):
    core, trainer = learner(optimizer=name), Trainer(DEEP, optimizer=name)
    state, engine = core.init(DEEP.to_flax(), jax.random.key(0)), trainer._engine  # noqa: SLF001
    step = jax.jit(core.step)
    for _ in range(3):
        found = engine.read(engine.state)
        jax.tree.map(close, found.opt_state, state.opt_state)
        jax.tree.map(close, trainer.model, state.model)
        assert trainer.updates == found.step == state.step
        trainer.step(X, Y)
        state, _ = step(state, {"x": X, "y": Y})


def test_a_first_fit_is_one_program(compilations):
    trainer = Trainer(init([3, 5, 1]), loss=lambda y, p: (y - 7 * p)[:, 0] ** 2)
    trainer.fit(X, Y, epochs=1)
    assert len(compilations) == 1


def test_an_optimizer_that_would_divide_the_padding_by_zero_still_trains():
    trainer = Trainer(init([3, 1], seed=0), optimizer={"name": "adam", "epsilon": 0}, lr=0.1)
    losses = trainer.fit(X, Y, epochs=9)["loss"]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("net", [DEEP, LARGE], ids=["deep", "large"])
def test_a_checkpoint_has_no_padding_and_batches_of_any_size_carry_on(net, tmp_path, monkeypatch):
    def train(trainer):
        trainer.fit(X, Y, epochs=1)
        trainer.evaluate(X, Y)
        trainer.step(X[:8], Y[:8])
        return numbers(trainer.net)

    path, trainer = tmp_path / "padded.ckpt", Trainer(net, seed=0, clip_norm=0.1)
    train(trainer)
    trainer.save(path)
    expected = train(trainer)
    np.testing.assert_array_equal(train(Trainer.load(path)), expected)
    monkeypatch.setenv("MLPFIT_KERNEL", "xla")
    never_padded = Trainer.load(path)
    never_padded.save(tmp_path / "again.ckpt")
    np.testing.assert_equal(load_file(tmp_path / "again.ckpt"), load_file(path))
    close(train(never_padded), expected, 1e-4)


def test_steps_on_batches_of_any_size_pad_the_state_only_once(monkeypatch):
    padded, pad = [], Padding.pad
    monkeypatch.setattr(Padding, "pad", lambda *given: padded.append(1) or pad(*given))
    trainer, (x, y) = Trainer(init([3, 5, 1])), regression(300)
    for rows in [100, 300] * 3:
        trainer.step(x[:rows], y[:rows])
    trainer.step_many(x[None], y[None])
    assert len(padded) == 1


def test_a_small_net_that_is_kept_does_not_keep_its_padding():
    memory = mlpfit.fit_net(init([3, 5, 1]), X, Y, lr=0.1, epochs=1).weights[0].kernel
    while isinstance(memory.base, np.ndarray):
        memory = memory.base
    assert memory.size == 26


def test_a_net_with_units_can_be_set_and_then_one_without(monkeypatch):
    net = init([3, 5, 1], seed=0)

    def trained():
        trainer = Trainer(net, lr=0.01)
        for other in (
            net.with_scaling([1, 2, 3], [2, 2, 4]).folded(),
            net.with_scaling([0] * 3, [2] * 3),
        ):
            trainer.step(X, Y)
            trainer.net = other
        trainer.step(X, Y)
        return numbers(trainer.net)

    found = trained()
    monkeypatch.setenv("MLPFIT_KERNEL", "xla")
    close(found, trained())


def test_a_batch_too_large_for_the_kernel_is_left_to_xla_and_the_state_carries_on(monkeypatch):
    monkeypatch.setattr(passes, "MAX_WORKING_BYTES", 20_000)
    monkeypatch.setattr("mlpfit.kernel.primitive.MAX_WORKING_BYTES", 20_000)
    net, kernels = init([3, 41, 2, 1], seed=0), []
    trainer = Trainer(net, optimizer="sgd", lr=0.1)
    batches = [(X[:rows], Y[:rows]) for rows in (8, 64, 8)]
    for batch in batches:
        trainer.step(*batch)
        kernels.append(trainer.kernel == "xla")
    assert kernels == [False, True, False]
    close(numbers(trainer.net), sgd_by_hand(net, batches, 0.1))
