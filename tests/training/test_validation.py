"""Validation inside the compiled loop, against fits of one epoch at a time with `evaluate`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import close, numbers, regression
from mlpfit import Dense, DivergedError, Trainer, fit_many, init
from mlpfit.training import scoring
from mlpfit.training.feed import schedule

NET = init([3, Dense(16, "relu", dropout=0.1), 1], seed=0)
X, Y = regression(700)
Y = Y + np.random.default_rng(1).normal(size=Y.shape).astype(np.float32)
TRAINING, HELD_OUT = (X[:50], Y[:50]), (X[50:], Y[50:])


def noisy(model, batch, context, key):
    errors = model(batch["x"]) - batch["y"]
    return jnp.mean(errors**2), {"draw": jax.random.uniform(key)}


def one_by_one(epochs, batch_size, **made):
    """The nets and the scores after each epoch."""
    trainer, found = Trainer(NET, lr=0.05, seed=0, **made), []
    for _ in range(epochs):
        trainer.fit(*TRAINING, epochs=1, batch_size=batch_size)
        found.append((trainer.net, trainer.evaluate(*HELD_OUT, batch_size=batch_size)))
    return zip(*found, strict=True)


@pytest.fixture(params=[1024, 7, 2], ids=["one chunk", "chunks across epochs", "calls of its own"])
def any_chunks(request, monkeypatch):
    monkeypatch.setattr(schedule, "_CPU_STEPS", request.param)


@pytest.mark.parametrize("made", [{"metrics": ["r2", "mae"]}, {"objective": noisy}])
def test_each_epoch_has_the_scores_of_evaluate(made, any_chunks, on_cpu):
    nets, scores = one_by_one(9, 16, **made)
    trainer = Trainer(NET, lr=0.05, seed=0, **made)
    history = trainer.fit(*TRAINING, epochs=9, batch_size=16, validation_data=HELD_OUT)
    assert trainer.net == nets[-1]
    for key in scores[0].keys() - {"rows"}:
        close(history[f"val_{key}"], [own[key] for own in scores], 1e-6)
    assert (history.best_epoch, history.kept_epoch) == (np.argmin(history["val_loss"]) + 1, 9)


@pytest.mark.parametrize("patience", [0, 1, 3, 10**12])
def test_patience_stops_and_goes_back_as_a_plain_loop_would(patience, any_chunks, either_path):
    nets, scores = one_by_one(30, 16)
    losses, best, last = [own["loss"] for own in scores], 0, 29
    for epoch in range(1, 30):
        if losses[epoch] < losses[best]:
            best = epoch
        elif epoch - best >= patience:
            last = epoch
            break
    trainer = Trainer(NET, lr=0.05, seed=0)
    options = {"batch_size": 16, "validation_data": HELD_OUT, "patience": patience}
    history = trainer.fit(*TRAINING, epochs=30, **options)
    assert (history.epochs, history.kept_epoch) == (last + 1, best + 1)
    assert trainer.updates == 4 * (best + 1)
    close(numbers(trainer.net), numbers(nets[best]))
    trainer.fit(*TRAINING, epochs=1, batch_size=16)  # The optimizer has gone back too.
    close(numbers(trainer.net), numbers(nets[best + 1]))


def test_the_ledger_overrules_the_device(monkeypatch):
    """As it must where float32 and float64 differ about the better of two epochs."""
    options = {"epochs": 12, "batch_size": 16, "validation_data": HELD_OUT, "patience": 20}
    right, wrong = (Trainer(NET, lr=0.05, seed=0) for _ in range(2))
    assert 1 < right.fit(*TRAINING, **options).best_epoch < 12
    read = scoring.Validator._read  # noqa: SLF001

    def mistaken(validator, result, epochs):
        return read(validator, result, epochs)._replace(
            best=result.state, best_steps=np.array([48])
        )

    monkeypatch.setattr(scoring.Validator, "_read", mistaken)
    wrong.fit(*TRAINING, **options)
    assert wrong.net == right.net


def test_a_validation_loss_that_is_not_finite_ends_the_run_at_that_epoch(either_path):
    def infinite_from_10(y, predicted):
        return jnp.where((y < 0) & (predicted > 10), jnp.inf, (y - predicted) ** 2)[:, 0]

    start = init([1, Dense(1, kernel_initializer="zeros")])
    trainer = Trainer(start, optimizer="sgd", lr=0.01, loss=infinite_from_10)
    # The bias goes 2% of the way to 100 in each epoch, and passes 10 in the sixth.
    with pytest.raises(DivergedError, match="validation loss was inf after epoch 6"):
        trainer.fit([[0]], [100], epochs=50, validation_data=([[0]], [-1]), patience=20)
    assert (trainer.updates, trainer.history.epochs) == (6, 5)


@pytest.mark.parametrize("path", ["on_cpu", "as_gpu"])
def test_no_epoch_of_a_sweep_waits_for_the_host(path, request, calls):
    request.getfixturevalue(path)
    options = {"seeds": range(3), "epochs": 60, "validation_split": 0.2, "patience": 60}
    many = fit_many([3, 4, 1], X[:100], Y[:100], **options)
    assert [call.steps for call in calls] == [60] * (3 if path == "on_cpu" else 1)
    for net, row in zip(many, many.table(), strict=True):
        close(row["val_loss"], np.mean((net.predict(X[80:100]) - Y[80:100]) ** 2))


def test_a_host_that_drives_the_loops_keeps_the_same_epoch(host_drives_loops):
    nets, scores = one_by_one(8, 16)
    trainer = Trainer(NET, lr=0.05, seed=0)
    trainer.fit(*TRAINING, epochs=8, batch_size=16, validation_data=HELD_OUT, patience=8)
    close(numbers(trainer.net), numbers(nets[np.argmin([own["loss"] for own in scores])]))


def test_other_numbers_of_rows_and_another_patience_compile_nothing(compilations, on_cpu):
    Trainer(NET).fit(X[:40], Y[:40], epochs=2, validation_split=0.5, patience=1)
    compilations.clear()
    x, y = regression(400_000)
    Trainer(NET).fit(x, y, epochs=1, validation_split=0.1, patience=5)
    assert not compilations
