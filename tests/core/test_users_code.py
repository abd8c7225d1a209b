"""What JAX cannot do with a user's function is an `InputError` that names that function."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from helpers import close, regression
from mlpfit import InputError, Trainer, init

NET = init([3, 2], seed=0)
X, Y = regression(8, outputs=2)


def rows_against_rows(y, p):
    return ((y[:, 0] - p[:, :1]) ** 2).mean(-1)


def in_numpy(y, p):
    return np.log(p - y).sum(-1)


def looping(y, p):
    return jax.lax.while_loop(lambda v: v.sum() > 1, lambda v: v / 2, p).sum(-1)


BROKEN_UPDATE = optax.GradientTransformation(lambda _: (), lambda g, state, _: ({"w": 1.0}, state))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": rows_against_rows}, r"rows_against_rows combines .* \(n, n\)"),
        ({"metrics": [rows_against_rows]}, r"rows_against_rows combines"),
        ({"loss": in_numpy}, "in_numpy failed. It is traced"),
        ({"metrics": [lambda p: p]}, "metric <lambda> failed. TypeError"),
        ({"loss": looping}, "gradient of the loss or objective failed"),
        ({"lr": lambda step: 0.1 if step < 9 else 0.01}, "schedule .* It is traced"),
        ({"lr": lambda step: "fast"}, "schedule that was given as lr failed"),
        ({"optimizer": lambda lr: optax.sgd(float(lr))}, "^optimizer, .* It is traced"),
        ({"optimizer": BROKEN_UPDATE}, "^optimizer failed"),
        ({"objective": lambda m, b, c, k: m(b["x"])[b["y"] > 0].sum()}, "objective .* traced"),
        ({"objective": lambda m, b, c: 0}, "objective failed. TypeError"),
        ({"objective": lambda m, b, c, k: m(b["x"]) @ b["y"]}, "objective failed"),
    ],
)
def test_the_culprit_is_named(options, message):
    with pytest.raises(InputError, match=message):
        Trainer(NET, **options).step({"x": X, "y": Y})


def test_a_users_own_error_passes():
    class Mine(ValueError):
        pass

    def loss(y, p):
        raise Mine

    with pytest.raises(Mine):
        Trainer(NET, loss=loss).step(X, Y)


def test_a_loss_may_weigh_outputs_and_may_pair_rows_on_purpose():
    def weighted(y, p):
        return (jnp.array([1.0, 3.0]) * (y - p) ** 2).sum(-1)

    def paired(y, p):
        return (y[None, :, 0] - p[:, :1]).mean(-1)

    p = NET.predict(X)
    info = Trainer(NET, loss=weighted, metrics=[paired]).step(X, Y)
    close(info.loss, np.mean((Y - p) ** 2 @ [1, 3]))
    close(info.metrics["paired"], Y[:, 0].mean() - p[:, 0].mean())


def constant(models, batch, context, key):
    return 0.0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: NET.to_flax()(X, key=0), "key is 0"),
        (lambda: NET.to_flax().reinit(0), "key is 0"),
        (lambda: Trainer({1: NET, "a": NET}, objective=constant), "Reading net as a pytree"),
        (
            lambda: Trainer(NET, objective=constant).step(
                {"k": jax.random.split(jax.random.key(0))}
            ),
            "k cannot be read as an array",
        ),
        (lambda: Trainer(NET, loss=lambda y, p: p[:, 0] * 2**40).step(X, Y), "OverflowError"),
    ],
)
def test_what_else_jax_would_choke_on(call, message):
    with pytest.raises(InputError, match=message):
        call()
