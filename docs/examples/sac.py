"""Soft actor-critic on Pendulum-v1: one trainer, one file to resume from, and a policy for node."""

import argparse
import json
import shutil
import subprocess
from pathlib import Path

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

from mlpfit import Dense, Model, Net, Trainer, chain, init

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=10_000)
parser.add_argument("--out", type=Path, default=Path("build/sac"))
parser.add_argument("--resume", action="store_true", help="go on from any sac.ckpt in that folder")
args = parser.parse_args()
CAPACITY = 50_000


def sample(actor: Model, state: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    (mean, log_std), noise = actor(state).T, jax.random.normal(key, (len(state),))
    action = jnp.tanh(mean + jnp.exp(log_std := log_std.clip(-5, 2)) * noise)
    return action, jax.scipy.stats.norm.logpdf(noise) - log_std - jnp.log(1.000001 - action**2)


def values(critics: list[Model], state: jax.Array, action: jax.Array) -> jax.Array:
    return jnp.hstack([critic(jnp.column_stack([state, action])) for critic in critics])


def critic_loss(models: dict, batch: dict, context: None, key: jax.Array) -> jax.Array:
    action, log_prob = sample(models["actor"], batch["next"], key)
    future = values(models["critics_target"], batch["next"], action).min(1)
    y = batch["reward"] + 0.99 * (future - jnp.exp(models["log_alpha"]) * log_prob)
    return jnp.mean((values(models["critics"], batch["state"], batch["action"]) - y[:, None]) ** 2)


def actor_loss(models: dict, batch: dict, context: None, key: jax.Array) -> jax.Array:
    action, log_prob = sample(models["actor"], batch["state"], key)
    value = values(models["critics"], batch["state"], action).min(1)
    return jnp.mean(jnp.exp(models["log_alpha"]) * log_prob - value)


def alpha_loss(models: dict, batch: dict, context: None, key: jax.Array) -> jax.Array:
    _, log_prob = sample(models["actor"], batch["state"], key)
    return models["log_alpha"] * (1 - log_prob.mean())  # It aims at an entropy of -1.


losses = {"critics": critic_loss, "actor": actor_loss, "log_alpha": alpha_loss}
env, rng = gym.make("Pendulum-v1").unwrapped, np.random.default_rng(args.seed)
args.out.mkdir(parents=True, exist_ok=True)
if args.resume and (args.out / "sac.ckpt").exists():
    agent = Trainer.load(args.out / "sac.ckpt", objective=losses)
    start, replay, state = (agent.extra[name] for name in ("t", "replay", "state"))
    rng.bit_generator.state, env.state = agent.extra["rng"], agent.extra["pendulum"]
else:
    hidden = Dense(64, "relu", norm="layer")
    critics = [init([4, hidden, hidden, 1], seed=3 * args.seed + i) for i in (1, 2)]
    nets = {"actor": init([3, 64, 64, 2], seed=3 * args.seed), "critics": critics, "log_alpha": 0.0}
    agent = Trainer(nets, objective=losses, lr=2e-3, targets={"critics": 0.01}, seed=args.seed)
    start, replay = 0, {name: np.zeros((CAPACITY, 3), np.float32) for name in ("state", "next")}
    replay |= {name: np.zeros(CAPACITY, np.float32) for name in ("action", "reward")}

for t in range(start, args.steps):
    if t % 200 == 0:
        state, _ = env.reset(seed=int(rng.integers(2**31)))
    mean, log_std = agent.net["actor"].predict(state)
    action = np.tanh(mean + np.exp(log_std.clip(-5, 2)) * rng.normal())
    row = t % CAPACITY
    replay["state"][row], replay["action"][row] = state, action
    state, replay["reward"][row], *_ = env.step([2 * action])
    replay["next"][row] = state
    if t >= 1000:
        rows = rng.integers(min(t + 1, CAPACITY), size=128)
        agent.step({name: field[rows] for name, field in replay.items()})
    if (t + 1) % 1000 == 0 or t + 1 == args.steps:  # All that the loop carries goes in one file.
        extra = {"t": t + 1, "replay": replay, "state": state, "pendulum": env.state}
        agent.save(args.out / "sac.ckpt", extra=extra | {"rng": rng.bit_generator.state})

squash = Net([Dense(1, "tanh"), Dense(1)], [([[1]], [0]), ([[2]], [0])])
policy = chain(agent.net["actor"].select([0]), squash)  # The greedy one, 2 * tanh(mean).
policy.save(args.out / "policy.mjs")
envs = gym.make_vec("Pendulum-v1", 100)
states, total = envs.reset(seed=10_000)[0], 0.0
for _ in range(200):
    states, rewards, *_ = envs.step(policy.predict(states))
    total += rewards.mean()
print(f"Greedy return after {agent.updates:,} updates: {total:.1f}")

if shutil.which("node"):
    seen = replay["state"][:500].tolist()
    script = f"import('./policy.mjs').then(m => console.log(JSON.stringify(m.predict({seen}))))"
    in_node = json.loads(subprocess.check_output(["node"], input=script, cwd=args.out, text=True))
    print(f"In node, actions differ by at most {np.abs(in_node - policy.predict(seen)).max():.1e}")
