"""A whole training loop, data included, jitted and mapped over 64 seeds with the pure core."""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np

import mlpfit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1000)
args = parser.parse_args()

SEEDS = 64
template = mlpfit.init([1, 32, 32, 1]).to_flax()


def train(key: jax.Array, lr: jax.Array) -> tuple[mlpfit.Model, jax.Array]:
    """Learn a sine from fresh rows at every step."""
    learner = mlpfit.core.learner(optimizer="adam", lr=lr, loss="mse")
    weights_key, state_key, data_key = jax.random.split(key, 3)

    def step(state: mlpfit.core.State, key: jax.Array) -> tuple[mlpfit.core.State, jax.Array]:
        x = jax.random.uniform(key, (64, 1), minval=-3, maxval=3)
        state, info = learner.step(state, {"x": x, "y": jnp.sin(x)})
        return state, info.loss

    state = learner.init(template.reinit(weights_key), state_key)
    state, losses = jax.lax.scan(step, state, jax.random.split(data_key, args.steps))
    return state.model, losses[-50:].mean()


train_all = jax.jit(jax.vmap(train, in_axes=(0, None)))
for lr in 1e-4, 1e-3, 1e-2:  # The rate is traced, so only the first one compiles.
    began = time.perf_counter()
    models, losses = train_all(jax.random.split(jax.random.key(0), SEEDS), lr)
    low, median, high = np.quantile(losses, [0.1, 0.5, 0.9])
    seconds = time.perf_counter() - began
    print(f"lr {lr:g}: median loss {median:.5f} ({low:.5f} to {high:.5f}) in {seconds:.1f} s")

best = mlpfit.Net.from_flax(jax.tree.map(lambda leaf: leaf[losses.argmin()], models))
print(f"The best of {SEEDS} nets gives sin(1) = {best.predict([1])[0]:.3f}")
