"""PPO on CartPole-v1: one objective over a policy net and a value net."""

import argparse

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import mlpfit
from mlpfit import Dense

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=200_000)
args = parser.parse_args()

ENVS, HORIZON = 8, 128
GAMMA, LAMBDA = 0.99, 0.95
LR = 1e-3
EVALUATE_EVERY = 5  # Rollouts.


def ppo_loss(models: dict, batch: dict, context: dict, key: jax.Array) -> tuple[jax.Array, dict]:
    log_probs = models["policy"](batch["state"])
    taken = jnp.take_along_axis(log_probs, batch["action"][:, None], axis=1)[:, 0]
    ratio = jnp.exp(taken - batch["log_prob"])
    advantage = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
    clipped = jnp.clip(ratio, 1 - context["clip"], 1 + context["clip"])
    gain = jnp.minimum(ratio * advantage, clipped * advantage).mean()
    value_error = jnp.mean((models["value"](batch["state"])[:, 0] - batch["return"]) ** 2)
    entropy = -(jnp.exp(log_probs) * log_probs).sum(1).mean()
    return -gain + 0.25 * value_error - 0.01 * entropy, {"entropy": entropy}


def make_net(last: Dense, seed: int) -> mlpfit.Net:
    hidden = Dense(64, "tanh", kernel_initializer={"name": "orthogonal", "gain": 2**0.5})
    return mlpfit.init([4, hidden, hidden, last], seed=seed)


def greedy_return(policy: mlpfit.Net, episodes: int = 10) -> float:
    env, total = gym.make("CartPole-v1"), 0.0
    for episode in range(episodes):
        state, _ = env.reset(seed=10_000 + episode)
        done = False
        while not done:
            state, reward, fell, timed_out, _ = env.step(policy.predict(state).argmax())
            total, done = total + reward, fell or timed_out
    return total / episodes


rng = np.random.default_rng(args.seed)
nets = {
    "policy": make_net(Dense(2, "log_softmax", kernel_initializer="zeros"), 2 * args.seed),
    "value": make_net(Dense(1), 2 * args.seed + 1),
}
trainer = mlpfit.Trainer(nets, objective=ppo_loss, lr=LR, clip_norm=0.5, seed=args.seed)
envs = [gym.make("CartPole-v1") for _ in range(ENVS)]
now = np.array([env.reset(seed=args.seed * ENVS + i)[0] for i, env in enumerate(envs)])

best, rollouts = 0.0, args.steps // (ENVS * HORIZON)
for rollout in range(1, rollouts + 1):
    # Act, with no JAX, on a snapshot of the nets.
    policy, value = trainer.net["policy"], trainer.net["value"]
    states, next_states = np.zeros((2, HORIZON, ENVS, 4), np.float32)
    log_probs, rewards, fell, timed_out = np.zeros((4, HORIZON, ENVS))
    actions = np.zeros((HORIZON, ENVS), int)
    for t in range(HORIZON):
        states[t], choices = now, policy.predict(now)
        actions[t] = (choices + rng.gumbel(size=choices.shape)).argmax(1)
        log_probs[t] = choices[np.arange(ENVS), actions[t]]
        for i, env in enumerate(envs):
            next_states[t, i], rewards[t, i], fell[t, i], timed_out[t, i], _ = env.step(
                actions[t, i]
            )
            now[i] = env.reset()[0] if fell[t, i] or timed_out[t, i] else next_states[t, i]

    # Generalised advantages. An episode that only ran out of time keeps its future value.
    values, next_values = value.predict(states)[..., 0], value.predict(next_states)[..., 0]
    advantages = 0.1 * rewards + GAMMA * (1 - fell) * next_values - values
    for t in reversed(range(HORIZON - 1)):
        advantages[t] += GAMMA * LAMBDA * (1 - fell[t]) * (1 - timed_out[t]) * advantages[t + 1]

    # Learn. Neither a new rate nor a new context compiles anything.
    batch = {
        "state": states.reshape(-1, 4),
        "action": actions.ravel(),
        "log_prob": log_probs.ravel(),
        "advantage": advantages.ravel(),
        "return": (advantages + values).ravel(),
    }
    trainer.lr = LR * (1 - (rollout - 1) / rollouts)
    history = trainer.fit(batch, epochs=8, batch_size=128, context={"clip": 0.2})

    if rollout % EVALUATE_EVERY == 0:
        score = greedy_return(trainer.net["policy"])
        best = max(best, score)
        step, entropy = rollout * ENVS * HORIZON, history["entropy"][-1]
        print(f"step {step:,}: greedy return {score:.1f}, entropy {entropy:.2f}")
        if score == 500:
            break

print(f"Best greedy return: {best:.1f}")
