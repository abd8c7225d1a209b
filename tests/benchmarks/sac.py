"""The nets and the objectives of SAC. A whole process is timed with them, so they import little."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import mlpfit
from mlpfit import Dense

STATES, ACTIONS = 3, 1
LR, GAMMA, TAU, TARGET_ENTROPY = 3e-4, 0.99, 0.005, -1.0
LOG_STD_RANGE, HALF_LOG_2_PI = (-5, 2), 0.5 * math.log(2 * math.pi)


class Agent(NamedTuple):
    width: int
    rows: int
    norm: str | None
    critics: int = 2

    def nets(self, seed=0):
        hidden = Dense(self.width, "relu", norm=self.norm)
        sizes = [STATES + ACTIONS, hidden, hidden, 1]
        return {
            "actor": mlpfit.init([STATES, self.width, self.width, 2 * ACTIONS], seed=100 * seed),
            "critics": [mlpfit.init(sizes, seed=100 * seed + 1 + i) for i in range(self.critics)],
            "log_alpha": np.float32(0),
        }

    def batch(self):
        rng = np.random.default_rng(0)
        state, next_state = rng.standard_normal((2, self.rows, STATES), np.float32)
        return {
            "state": state,
            "action": np.tanh(rng.standard_normal((self.rows, ACTIONS), np.float32)),
            "reward": state[:, 0].copy(),
            "next_state": next_state,
            "discount": np.full(self.rows, GAMMA, np.float32),
        }


def sample(actor, state, key):
    mean, log_std = jnp.split(actor(state), 2, axis=1)
    log_std, noise = log_std.clip(*LOG_STD_RANGE), jax.random.normal(key, mean.shape)
    action = jnp.tanh(mean + jnp.exp(log_std) * noise)
    log_prob = -0.5 * noise**2 - log_std - HALF_LOG_2_PI - jnp.log(1 - action**2 + 1e-6)
    return action, log_prob.sum(1)


def values(critics, state, action):
    x = jnp.concatenate([state, action], 1)
    if callable(critics):  # They are stacked.
        return critics(x)[..., 0]
    return jnp.stack([critic(x)[:, 0] for critic in critics])


def critic_loss(models, batch, context, key):
    action, log_prob = sample(models["actor"], batch["next_state"], key)
    future = values(models["critics_target"], batch["next_state"], action).min(0)
    y = batch["reward"] + batch["discount"] * (future - jnp.exp(models["log_alpha"]) * log_prob)
    errors = values(models["critics"], batch["state"], batch["action"]) - y[None]
    return jnp.square(errors).mean(1).sum()


def actor_loss(models, batch, context, key):
    action, log_prob = sample(models["actor"], batch["state"], key)
    value = values(models["critics"], batch["state"], action).min(0)
    return (jnp.exp(models["log_alpha"]) * log_prob - value).mean()


def alpha_loss(models, batch, context, key):
    _, log_prob = sample(models["actor"], batch["state"], key)
    return -models["log_alpha"] * (log_prob.mean() + TARGET_ENTROPY)


LOSSES = {"critics": critic_loss, "actor": actor_loss, "log_alpha": alpha_loss}
