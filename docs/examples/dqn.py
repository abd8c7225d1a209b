"""Double DQN with prioritized replay, on CartPole-v1."""

import argparse

import gymnasium as gym
import numpy as np

import mlpfit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=100_000)
args = parser.parse_args()

GAMMA = 0.99
BATCH = 128
LEARN_AFTER, LEARN_EVERY = 1000, 4
EXPLORE_STEPS = 15_000  # Random actions fall from all to 5% over this many steps.
ALPHA = 0.6  # How much priority counts in sampling.
EVALUATE_EVERY = 2500

rng = np.random.default_rng(args.seed)
env, test_env = gym.make("CartPole-v1"), gym.make("CartPole-v1")
target = mlpfit.init([4, 120, 84, 2], seed=args.seed)
trainer = mlpfit.Trainer(target, lr=1e-3, loss="huber", clip_norm=10, seed=args.seed)

# The replay buffer: one row for every step.
states, next_states = np.zeros((2, args.steps, 4), np.float32)
rewards, discounts, priorities = np.zeros((3, args.steps))
actions = np.zeros(args.steps, int)


def greedy_return(net: mlpfit.Net, episodes: int = 10) -> float:
    total = 0.0
    for episode in range(episodes):
        state, _ = test_env.reset(seed=10_000 + episode)
        done = False
        while not done:
            state, reward, fell, timed_out, _ = test_env.step(net.predict(state).argmax())
            total, done = total + reward, fell or timed_out
    return total / episodes


best, top_priority = 0.0, 1.0
state, _ = env.reset(seed=args.seed)
for t in range(args.steps):
    explores = rng.random() < max(0.05, 1 - t / EXPLORE_STEPS)
    action = rng.integers(2) if explores else trainer.predict(state).argmax()
    next_state, reward, fell, timed_out, _ = env.step(action)
    states[t], actions[t], rewards[t], next_states[t] = state, action, reward, next_state
    discounts[t], priorities[t] = GAMMA * (not fell), top_priority
    state = env.reset()[0] if fell or timed_out else next_state

    if t >= LEARN_AFTER and t % LEARN_EVERY == 0:
        # Sample by priority, and weigh the rows to undo that bias, fully by the end.
        ladder = np.cumsum(priorities[: t + 1])
        rows = np.searchsorted(ladder, rng.random(BATCH) * ladder[-1])
        weights = priorities[rows] ** -(0.4 + 0.6 * t / args.steps)

        # The online net picks the next action, and the target net values it.
        picks = trainer.predict(next_states[rows]).argmax(1)
        future = target.predict(next_states[rows])[np.arange(BATCH), picks]
        y = rewards[rows] + discounts[rows] * future
        info = trainer.step(
            states[rows], y, action=actions[rows], sample_weight=weights / weights.max()
        )
        priorities[rows] = (np.abs(info.residuals) + 0.01) ** ALPHA
        top_priority = max(top_priority, priorities[rows].max())
        target = mlpfit.polyak(target, trainer.net, tau=0.02)

    if (t + 1) % EVALUATE_EVERY == 0:
        score = greedy_return(trainer.net)
        best = max(best, score)
        print(f"step {t + 1:,}: greedy return {score:.1f}")
        if score == 500:
            break

print(f"Best greedy return: {best:.1f}")
