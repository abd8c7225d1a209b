"""The inner loop of DQN, and its update beside the same thing written by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import mlpfit
from benchmarks import peers
from benchmarks.measuring import is_wanted, race, report

SIZES, BATCH, TIMES = (4, 120, 84, 2), 128, 300
NET = mlpfit.init(SIZES, seed=0)
_rng = np.random.default_rng(0)
X, Y = _rng.standard_normal((BATCH, 4), np.float32), _rng.standard_normal(BATCH, np.float32)
ACTION = _rng.integers(2, size=BATCH)


def repeated(times, **bodies):
    def loop(body):
        return lambda _: [body() for _ in range(times)][-1]

    return race({name.replace("_", " "): loop(body) for name, body in bodies.items()})


def with_torch():
    import torch

    net = peers.torch_net(SIZES, "cpu")  # One row at a time, a GPU would only slow it.
    adam = torch.optim.Adam(net.parameters(), peers.LR, fused=True)

    def body():
        with torch.inference_mode():
            for row in X[:10]:
                net(torch.from_numpy(row)).numpy()
        x, y, action = map(torch.from_numpy, (X, Y, ACTION))
        loss = torch.nn.functional.mse_loss(net(x).gather(1, action[:, None])[:, 0], y)
        adam.zero_grad()
        loss.backward()
        adam.step()
        return loss.item()

    return body


def act_and_update():
    trainer = mlpfit.Trainer(NET)

    def ours():
        for row in X[:10]:
            trainer.predict(row)
        return trainer.step(X, Y, action=ACTION).loss

    others = {"PyTorch": with_torch()} if is_wanted("PyTorch") else {}
    title = f"act and update: {NET}, ten one-row predictions and a 128-row step"
    report(title, repeated(TIMES, mlpfit=ours, **others), per=TIMES)


def step():
    trainer, module, adam = mlpfit.Trainer(NET), peers.Mlp(SIZES), optax.adam(peers.LR)
    params = jax.device_put(peers.flax_params(NET.weights))
    carry = [params, adam.init(params)]

    @jax.jit
    def update(params, state, x, y, action):
        def loss_of(params):
            chosen = jnp.take_along_axis(module.apply(params, x), action[:, None], 1)[:, 0]
            return jnp.mean((chosen - y) ** 2)

        loss, grads = jax.value_and_grad(loss_of)(params)
        updates, state = adam.update(grads, state)
        return optax.apply_updates(params, updates), state, loss

    def by_hand():
        *carry[:], loss = update(*carry, X, Y, ACTION)
        return float(loss)

    timings = repeated(
        TIMES, mlpfit=lambda: trainer.step(X, Y, action=ACTION).loss, Flax_by_hand=by_hand
    )
    report(f"step: {NET}, 128 rows, the loss read", timings, per=TIMES)


ROWS = {"act-and-update": act_and_update, "step": step}
