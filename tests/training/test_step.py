import gc
import weakref

import numpy as np
import pytest

from helpers import close, in_batches, numbers, regression, sgd_by_hand
from mlpfit import Dense, DivergedError, InputError, Trainer, init
from mlpfit.net.flax_params import Uncut

NET = init([3, 5, 4], seed=0)
X, Y = regression(50)
Y, ACTION, WEIGHT = Y[:, 0], np.arange(50) % 4, np.linspace(0, 2, 50)


def sgd():
    return Trainer(NET, optimizer="sgd", lr=0.1)


def test_a_step_trains_the_chosen_output(either_path):
    trainer = sgd()
    info = trainer.step(X, Y, action=ACTION, sample_weight=WEIGHT)
    residuals = NET.predict(X)[range(50), ACTION] - Y
    assert type(info.residuals) is np.ndarray
    close(info.residuals, residuals)
    close(info.loss, np.mean(WEIGHT * residuals**2))
    close(numbers(trainer.net), sgd_by_hand(NET, [(X, Y, WEIGHT, ACTION)], 0.1))


@pytest.mark.parametrize("shape", [(50,), (50, 1)])
def test_residuals_are_shaped_like_y(shape):
    assert Trainer(init([3, 1])).step(X, Y.reshape(shape)).residuals.shape == shape


def test_step_many_is_steps_in_turn(either_path):
    trainer = sgd()
    action, weight = ACTION.reshape(5, 10), WEIGHT.reshape(5, 10)
    info = trainer.step_many(
        X.reshape(5, 10, 3), Y.reshape(5, 10), action=action, sample_weight=weight
    )
    close(numbers(trainer.net), sgd_by_hand(NET, in_batches(10, X, Y, WEIGHT, ACTION), 0.1))
    close(info.loss, np.mean(weight * info.residuals**2, axis=1))


def test_step_and_fit_share_their_state():
    net = init([3, Dense(5, "tanh", dropout=0.5), 1], seed=0)
    stepped, fitted = Trainer(net, seed=0), Trainer(net, seed=0)
    for batch in in_batches(16, X[:48], Y[:48]):
        stepped.step(*batch)
    fitted.fit(X[:48], Y[:48], epochs=1, batch_size=16, shuffle=False)
    close(numbers(stepped.net), numbers(fitted.net))


def test_predictions_are_never_stale_and_snapshots_never_change():
    trainer = sgd()
    before, model = trainer.net, trainer.model
    trainer.predict(X[0])
    for _ in range(3):
        trainer.step(X, Y, action=ACTION)
        close(trainer.predict(X[0]), trainer.model(X[0]))
    assert before == NET != trainer.net
    close(model(X), NET.predict(X))
    assert not trainer.net.weights[0].kernel.flags.writeable


def test_the_caller_may_overwrite_its_buffers_at_once():
    memory = np.empty(64 * 3 + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4  # JAX uses such an array in place.
    buffer, (x, y) = memory[start : start + 192].reshape(64, 3), regression(64, 3, 4)
    trainer = sgd()
    for _ in range(20):
        buffer[:] = x
        trainer.step(buffer, y)
        buffer[:] = np.nan
    close(numbers(trainer.net), sgd_by_hand(NET, [(x, y)] * 20, 0.1))


def test_large_predictions_compile_once(compilations, either_path):
    trainer, (x, _) = Trainer(init([200, 300, 2], seed=0)), regression(9000, 200)
    close(trainer.predict(x), trainer.net.predict(x))
    compilations.clear()
    for rows in (1, 1500, 4097):
        close(trainer.predict(x[:rows]), trainer.net.predict(x[:rows]))
    assert trainer.predict(x.reshape(3, 3000, 200)).shape == (3, 3000, 2)
    assert not compilations


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action": ACTION - 1}, r"action\[0\] is -1"),
        ({"action": ACTION + 1}, r"action\[3\] is 4"),
        ({"action": ACTION + 2**32}, r"action\[0\]"),
        ({"action": ACTION[:9]}, "action has 9 rows"),
        ({"action": None}, "4 outputs"),
        ({"y": np.zeros((50, 4))}, "one value a row"),
        ({"y": Y * np.nan}, r"y\[0\]"),
        ({"sample_weight": -WEIGHT}, r"sample_weight\[1\]"),
        ({"x": X[0]}, "rows"),
    ],
)
def test_bad_batches_change_nothing(changes, message):
    trainer = sgd()
    with pytest.raises(InputError, match=message):
        trainer.step(**{"x": X, "y": Y, "action": ACTION} | changes)
    assert trainer.net == NET


def test_an_unknown_field_is_named():
    with pytest.raises(InputError, match=r"'actions'.*Did you mean 'action'"):
        sgd().step({"x": X, "y": Y, "actions": ACTION})


def test_divergence_keeps_the_last_finite_step():
    x, y = regression(50, 3, 4)
    x[25] = 1e30
    trainer = sgd()
    with pytest.raises(DivergedError, match="step 3"):
        trainer.step_many(x.reshape(5, 10, 3), y.reshape(5, 10, 4))
    with pytest.raises(DivergedError, match="step 3"):
        trainer.step(x, y)
    close(numbers(trainer.net), sgd_by_hand(NET, in_batches(10, x, y)[:2], 0.1))


@pytest.mark.parametrize("rows", [8, 9])
def test_a_repeated_kind_of_batch_trains_as_lists_do_whatever_changes_between(rows, either_path):
    x, y = regression(rows)

    def run(form):
        trainer, losses = Trainer(init([3, 5, 1], seed=0), seed=0), []
        changes = [
            lambda: setattr(trainer, "lr", 0.1),
            lambda: setattr(trainer, "lr", lambda step: 0.01 * step),
            lambda: setattr(trainer, "net", trainer.net.with_scaling(1, 2)),
            lambda: setattr(trainer, "net", trainer.net.folded()),
            lambda: trainer.fit(x, y, epochs=1),
        ]
        for change in [list, *changes]:
            change()
            for i in range(3):
                info = trainer.step(form(np.float64(x) + i), form(y))
                losses += [info.loss, info.residuals.tolist()]
        return losses, trainer.net

    assert run(np.array) == run(np.ndarray.tolist)


def test_a_repeated_kind_of_batch_is_still_checked_and_keeps_its_last_finite_state():
    trainer, (x, y) = Trainer(init([3, 5, 2], seed=0)), regression(8)
    batch = {"x": x, "y": y[:, 0], "action": np.zeros(8, int)}
    trainer.step(batch), trainer.step(batch)
    before = trainer.net
    for name, fault in ("x", np.nan), ("y", np.inf), ("action", 2), ("action", 2**32):
        with pytest.raises(InputError, match=rf"{name}\[0\]"):
            trainer.step(batch | {name: np.full_like(batch[name], fault)})
    with pytest.raises(DivergedError):
        trainer.step(batch | {"x": x * np.float32(1e30)})
    assert (trainer.net, trainer.updates) == (before, 2)


def test_reading_one_part_cuts_out_no_other(monkeypatch):
    nets = {"actor": init([3, 2], seed=0), "critics": [init([3, 1], seed=1)] * 4}
    trainer = Trainer(nets, objective=lambda models, batch, *_: models["actor"](batch["x"]).sum())
    cuts, cut = [], Uncut.cut
    for _ in range(2):
        trainer.step({"x": np.ones((8, 3), np.float32)})
        cuts.clear()
        monkeypatch.setattr(Uncut, "cut", lambda own: cuts.append(1) or cut(own))
        assert trainer.net["actor"].weights[0].bias[0] < 0
    assert len(cuts) == 1
    assert trainer.net["critics"] == nets["critics"]


def test_a_part_may_get_another_dtype_between_steps():
    def objective(models, batch, *_):
        return models["trained"] * models["still"].sum()

    tree = {"trained": 1.0, "still": np.full(2, 3, np.int32)}
    trainer = Trainer(tree, objective={"trained": objective}, lr=0)
    assert [trainer.step({"x": X}).loss for _ in range(3)] == [6] * 3
    trainer.net = tree | {"still": np.ones(2, bool)}
    assert [trainer.step({"x": X}).loss for _ in range(3)] == [2] * 3


def test_an_agent_whose_objective_is_its_own_method_is_freed():
    class Agent:
        def loss(self, model, batch, *_):
            return model(batch["x"]).mean()

    agent = Agent()
    agent.trainer, alive = Trainer(NET, objective=agent.loss), weakref.ref(agent)
    for _ in range(3):
        agent.trainer.step({"x": X})
        agent.trainer.predict(X)
    del agent
    gc.collect()
    assert alive() is None
