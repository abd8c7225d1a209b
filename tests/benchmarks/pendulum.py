"""A whole run of SAC on Gymnasium's Pendulum-v1, beside libraries that have SAC built in.

All have 64-64 relu nets, batches of 128, one update a step, and the same rate, discount and tau.
Each run is a new process with its own seed, and is timed whole, with imports and compiling. So
each imports only its own library.
"""

import sys

import numpy as np

STEPS, WARM_UP, BATCH, WIDTH, LR = 10_000, 1000, 128, 64, 1e-3
GAMMA, TAU = 0.99, 0.005
EPISODES = 10


def environment():
    import gymnasium as gym

    return gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(-1), np.float32(1))


def with_mlpfit(seed):
    import mlpfit
    from benchmarks.sac import LOG_STD_RANGE, LOSSES, Agent

    nets = Agent(WIDTH, BATCH, None).nets(seed)
    agent = mlpfit.Trainer(nets, objective=LOSSES, lr=LR, targets={"critics": TAU}, seed=seed)
    env, rng = environment(), np.random.default_rng(seed)
    shapes = {"state": (3,), "action": (1,), "reward": (), "next_state": (3,), "discount": ()}
    replay = {name: np.zeros((STEPS, *shape), np.float32) for name, shape in shapes.items()}
    state, _ = env.reset(seed=seed)
    for t in range(STEPS):
        mean, log_std = agent.net["actor"].predict(state)
        action = np.tanh(mean + np.exp(log_std.clip(*LOG_STD_RANGE)) * rng.normal(size=1))
        next_state, reward, _, timed_out, _ = env.step(action)
        for field, value in zip(
            replay.values(), (state, action, reward, next_state, GAMMA), strict=True
        ):
            field[t] = value
        state = env.reset()[0] if timed_out else next_state
        if t >= WARM_UP:
            rows = rng.integers(t + 1, size=BATCH)
            agent.step({name: field[rows] for name, field in replay.items()})
    actor = agent.net["actor"]
    return lambda state: np.tanh(actor.predict(state)[:1])


def with_baselines(sac, seed):
    model = sac(
        "MlpPolicy",
        environment(),
        learning_rate=LR,
        buffer_size=STEPS,
        learning_starts=WARM_UP,
        batch_size=BATCH,
        tau=TAU,
        gamma=GAMMA,
        policy_kwargs={"net_arch": [WIDTH, WIDTH]},
        seed=seed,
        device="cpu",
    ).learn(STEPS)
    return lambda state: model.predict(state, deterministic=True)[0]


def with_sb3(seed):
    import stable_baselines3

    return with_baselines(stable_baselines3.SAC, seed)


def with_sbx(seed):
    import sbx

    return with_baselines(sbx.SAC, seed)


def with_rltools(seed):
    """It compiles its C++ on the first call, and keeps that on disk."""
    import rltools

    sac = rltools.SAC(
        environment,
        enable_evaluation=False,
        STEP_LIMIT=STEPS,
        N_WARMUP_STEPS=WARM_UP,
        ACTOR_BATCH_SIZE=BATCH,
        CRITIC_BATCH_SIZE=BATCH,
        ACTOR_HIDDEN_DIM=WIDTH,
        CRITIC_HIDDEN_DIM=WIDTH,
        GAMMA=GAMMA,
        CRITIC_POLYAK=1 - TAU,
        OPTIMIZER_ALPHA=LR,
        ALPHA=1.0,
    )
    run = sac.State(seed)
    while not run.step():
        pass
    return run.action


def greedy_return(policy):
    env, total = environment(), 0.0
    for episode in range(EPISODES):
        state, _ = env.reset(seed=10_000 + episode)
        for _ in range(200):
            state, reward, *_ = env.step(np.float32(policy(state)))
            total += reward
    return total / EPISODES


RUNS = {
    "mlpfit": with_mlpfit,
    "Stable-Baselines3": with_sb3,
    "SBX": with_sbx,
    "RLtools": with_rltools,
}

if __name__ == "__main__":
    print(round(greedy_return(RUNS[sys.argv[1]](int(sys.argv[2])))))
