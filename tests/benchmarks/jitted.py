"""Whole RL runs under the caller's one jit, with the environment in JAX too.

The contenders differ only in their nets. They start from the same weights, draw the same random
numbers, and are updated by the same optax code. Rounding alone can set their scores apart.
"""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import random
from jax.tree_util import Partial

import mlpfit
from benchmarks.measuring import race, report
from mlpfit import Dense

WIDTH, LR, GAMMA = 64, 1e-3, 0.99
ENVS, HORIZON, EPOCHS, MINIBATCHES = 16, 128, 4, 4
STEPS, WARM_UP, BATCH, EPISODE = 10_000, 1000, 128, 200
SEEDS = 8


def new_model(key, inputs, activation, outputs):
    hidden = Dense(WIDTH, activation)
    return mlpfit.init([inputs, hidden, hidden, outputs], seed=0).to_flax().reinit(key)


def new_layers(key, inputs, activation, outputs):
    """The weights of `new_model` in a plain forward pass, which is a callable pytree too."""
    params = new_model(key, inputs, activation, outputs).params
    layers = [(layer["kernel"], layer["bias"]) for _, layer in sorted(params.items())]

    def forward(layers, x):
        for kernel, bias in layers[:-1]:
            x = getattr(jax.nn, activation)(jnp.dot(x, kernel, precision="highest") + bias)
        kernel, bias = layers[-1]
        return jnp.dot(x, kernel, precision="highest") + bias

    return Partial(forward, layers)


def descend(optimizer, loss, params, opt_state):
    updates, opt_state = optimizer.update(jax.grad(loss)(params), opt_state)
    return optax.apply_updates(params, updates), opt_state


def move_cart(state, action):
    _, speed, angle, spin = state.T
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    push = (20 * action - 10 + 0.05 * spin**2 * sin) / 1.1
    turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - cos**2 / 11))
    return state + 0.02 * jnp.stack([speed, push - 0.05 * turn * cos / 1.1, spin, turn], 1)


def of_action(log_probs, action):
    return jnp.where(action, log_probs[:, 1], log_probs[:, 0])


def ppo(new_net, key, rollouts):
    """On CartPole. It gives the mean length of an episode over the last ten rollouts."""
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(LR))

    def act(policy, carry, drawn):
        (state, age), (noise, fresh) = carry, drawn
        log_probs = jax.nn.log_softmax(policy(state))
        action = jnp.argmax(log_probs + noise, 1)
        after = move_cart(state, action)
        is_over = (abs(after[:, 0]) > 2.4) | (abs(after[:, 2]) > 0.2095) | (age >= 499)
        carry = jnp.where(is_over[:, None], fresh, after), jnp.where(is_over, 0, age + 1)
        return carry, (state, action, of_action(log_probs, action), is_over)

    def look_back(later, step):
        error, is_over = step
        advantage = error + 0.94 * ~is_over * later
        return advantage, advantage

    def update(rows, carry, picked):
        state, action, old_log_prob, advantage, target = (field[picked] for field in rows)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)

        def loss(nets):
            policy, value = nets
            ratio = jnp.exp(of_action(jax.nn.log_softmax(policy(state)), action) - old_log_prob)
            gain = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage).mean()
            return 0.5 * jnp.mean((value(state)[:, 0] - target) ** 2) - gain

        return descend(optimizer, loss, *carry), None

    def rollout(carry, key):
        (nets, opt_state), carts = carry
        policy, value = nets
        noise_key, reset_key, order_key = random.split(key, 3)
        noise = random.gumbel(noise_key, (HORIZON, ENVS, 2))
        fresh = random.uniform(reset_key, (HORIZON, ENVS, 4), minval=-0.05, maxval=0.05)
        carts, steps = jax.lax.scan(partial(act, policy), carts, (noise, fresh))
        states, actions, log_probs, is_over = steps

        values = value(jnp.concatenate([states, carts[0][None]]))[..., 0]
        errors = 0.1 + GAMMA * ~is_over * values[1:] - values[:-1]
        _, advantages = jax.lax.scan(look_back, jnp.zeros(ENVS), (errors, is_over), reverse=True)
        fields = states, actions, log_probs, advantages, advantages + values[:-1]
        rows = [field.reshape(-1, *field.shape[2:]) for field in fields]

        shuffle = partial(random.permutation, x=ENVS * HORIZON)
        order = jax.vmap(shuffle)(random.split(order_key, EPOCHS)).reshape(EPOCHS * MINIBATCHES, -1)
        learned, _ = jax.lax.scan(partial(update, rows), (nets, opt_state), order)
        return (learned, carts), is_over.sum()

    policy_key, value_key, run_key = random.split(key, 3)
    nets = new_net(policy_key, 4, "tanh", 2), new_net(value_key, 4, "tanh", 1)
    carry = (nets, optimizer.init(nets)), (jnp.zeros((ENVS, 4)), jnp.zeros(ENVS, int))
    _, episodes = jax.lax.scan(rollout, carry, random.split(run_key, rollouts))
    return 10 * ENVS * HORIZON / episodes[-10:].sum()


def ppo_over_seeds(new_net, key):
    return jax.vmap(partial(ppo, new_net, rollouts=25))(random.split(key, SEEDS)).mean()


def swing(pendulum, action):
    """The next angle and spin, and the reward."""
    angle, spin = pendulum
    cost = ((angle + jnp.pi) % (2 * jnp.pi) - jnp.pi) ** 2 + 0.1 * spin**2 + 0.004 * action**2
    spin = (spin + 0.05 * (15 * jnp.sin(angle) + 6 * action)).clip(-8, 8)
    return jnp.stack([angle + 0.05 * spin, spin]), -cost


def observe(pendulum):
    angle, spin = pendulum
    return jnp.stack([jnp.cos(angle), jnp.sin(angle), spin])


def sample(actor, state, noise):
    mean, log_std = actor(state).T
    log_std = log_std.clip(-5, 2)
    action = jnp.tanh(mean + jnp.exp(log_std) * noise)
    return action, -0.5 * noise**2 - 0.919 - log_std - jnp.log(1.000001 - action**2)


def q_values(critics, state, action):
    return jnp.hstack([critic(jnp.column_stack([state, action])) for critic in critics])


def sac(new_net, key):
    """On Pendulum, with an update a step. It gives the mean return of the last five episodes."""
    adam = optax.adam(LR)

    def update(agent, rows, noise):
        """Each part of the agent but the targets is a pair, of weights and Adam's state."""
        actor, critics, log_alpha, targets = agent
        state, taken, reward, next_state = rows[:, :3], rows[:, 3], rows[:, 4], rows[:, 5:]
        alpha = jnp.exp(log_alpha[0])
        action, log_prob = sample(actor[0], next_state, noise[0])
        y = reward + GAMMA * (q_values(targets, next_state, action).min(1) - alpha * log_prob)

        def critic_loss(nets):
            return jnp.mean((q_values(nets, state, taken) - y[:, None]) ** 2)

        critics = descend(adam, critic_loss, *critics)

        def actor_loss(net):
            action, log_prob = sample(net, state, noise[1])
            return jnp.mean(alpha * log_prob - q_values(critics[0], state, action).min(1))

        entropy = -sample(actor[0], state, noise[1])[1].mean()
        actor = descend(adam, actor_loss, *actor)
        log_alpha = descend(adam, lambda log_alpha: log_alpha * (1 + entropy), *log_alpha)
        return actor, critics, log_alpha, optax.incremental_update(critics[0], targets, 0.005)

    def step(carry, drawn, *, learns):
        (agent, pendulum, replay), (t, fresh, noise, picks) = carry, drawn
        (actor, _), *_ = agent
        pendulum = jnp.where(t % EPISODE == 0, fresh, pendulum)
        action = sample(actor, observe(pendulum)[None], noise[0, :1])[0][0]
        after, reward = swing(pendulum, action)
        replay = replay.at[t].set(jnp.hstack([observe(pendulum), action, reward, observe(after)]))
        if learns:
            agent = update(agent, replay[(picks * t).astype(int)], noise[1:])
        return (agent, after, replay), reward

    actor_key, *critic_keys, reset_key, noise_key, picks_key = random.split(key, 6)
    critics = [new_net(key, 4, "relu", 1) for key in critic_keys]
    parts = new_net(actor_key, 3, "relu", 2), critics, jnp.zeros(())
    agent = (*((part, adam.init(part)) for part in parts), critics)
    drawn = (
        jnp.arange(STEPS),
        random.uniform(reset_key, (STEPS, 2), minval=-1) * jnp.array([[jnp.pi, 1]]),
        random.normal(noise_key, (STEPS, 3, BATCH)),
        random.uniform(picks_key, (STEPS, BATCH)),
    )
    carry = agent, jnp.zeros(2), jnp.zeros((STEPS, 8))
    carry, _ = jax.lax.scan(partial(step, learns=False), carry, [a[:WARM_UP] for a in drawn])
    _, rewards = jax.lax.scan(partial(step, learns=True), carry, [a[WARM_UP:] for a in drawn])
    return rewards[-5 * EPISODE :].sum() / 5


def whole_run(title, run):
    def contender(new_net):
        program = jax.jit(partial(run, new_net))
        return lambda _: float(program(random.key(0)))

    timings = race({"mlpfit": contender(new_model), "layers by hand": contender(new_layers)})
    report(f"{title}, {WIDTH}-{WIDTH} nets", timings, score=float)


ROWS = {
    "jitted-ppo": partial(
        whole_run,
        f"jitted PPO: CartPole, 100 rollouts of {HORIZON} steps by {ENVS} carts",
        partial(ppo, rollouts=100),
    ),
    "jitted-sac": partial(whole_run, f"jitted SAC: Pendulum, {STEPS:,} steps, {BATCH} rows", sac),
    "jitted-seeds": partial(
        whole_run, f"jitted seeds: {SEEDS} runs of PPO under vmap, 25 rollouts", ppo_over_seeds
    ),
}
