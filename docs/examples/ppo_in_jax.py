"""PPO on CartPole, all in JAX: one jit trains several seeds at once, and the best one is saved."""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, random

import mlpfit
from mlpfit import Model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", help="where to save the best policy, such as policy.json")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

SEEDS, ROLLOUTS, CARTS, HORIZON = 4, 40, 16, 128
EPOCHS, BATCH = 4, 256
LR, GAMMA, LAMBDA, CLIP = 3e-3, 0.99, 0.95, 0.2
TIME_LIMIT, TEST_EPISODES = 500, 100

# Templates, for which each seed draws its own weights. The policy gives a logit for each action.
POLICY = mlpfit.init([4, 64, 64, 2]).to_flax()
VALUE = mlpfit.init([4, 64, 64, 1]).to_flax()


class Cart(NamedTuple):
    """Gymnasium's CartPole-v1. It is written for one cart, and `vmap` makes it many."""

    state: Array  # Position, speed, the pole's angle and its spin.
    age: Array  # Steps since the episode began.


def reset(key: Array) -> Cart:
    return Cart(random.uniform(key, (4,), minval=-0.05, maxval=0.05), jnp.int32(0))


def push(cart: Cart, action: Array) -> tuple[Cart, Array]:
    """The cart 0.02 s later, and whether its pole has fallen or it has left the track."""
    gravity, mass, pole_mass, half_length = 9.8, 1.1, 0.1, 0.5
    _, speed, angle, spin = cart.state
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    thrust = (jnp.where(action == 1, 10, -10) + pole_mass * half_length * spin**2 * sin) / mass
    turning = (gravity * sin - cos * thrust) / (half_length * (4 / 3 - pole_mass * cos**2 / mass))
    speeding = thrust - pole_mass * half_length * turning * cos / mass
    state = cart.state + 0.02 * jnp.stack([speed, speeding, spin, turning])
    failed = (jnp.abs(state[0]) > 2.4) | (jnp.abs(state[2]) > jnp.radians(12))
    return Cart(state, cart.age + 1), failed


def collect(models: dict, cart: Cart, key: Array) -> tuple[Cart, dict]:
    """Play one cart for `HORIZON` steps, and give a row to learn from for each."""

    def act(cart: Cart, key: Array) -> tuple[Cart, tuple]:
        action_key, reset_key = random.split(key)
        log_probs = jax.nn.log_softmax(models["policy"](cart.state))
        action = random.categorical(action_key, log_probs)
        row = {"state": cart.state, "action": action, "log_prob": log_probs[action]}
        after, failed = push(cart, action)
        is_over = failed | (after.age == TIME_LIMIT)
        cart = jax.lax.cond(is_over, lambda: reset(reset_key), lambda: after)
        return cart, (row, after.state, failed, is_over)

    def look_back(later: Array, step: tuple) -> tuple[Array, Array]:
        error, is_over = step
        advantage = error + GAMMA * LAMBDA * ~is_over * later
        return advantage, advantage

    cart, (rows, next_states, failed, is_over) = jax.lax.scan(act, cart, random.split(key, HORIZON))
    # Generalised advantages. An episode that only ran out of time keeps its future value, and a
    # step earns 0.1 in place of 1, so that the values stay small.
    values, next_values = models["value"](jnp.stack([rows["state"], next_states]))[..., 0]
    errors = 0.1 + GAMMA * ~failed * next_values - values
    _, advantages = jax.lax.scan(look_back, 0.0, (errors, is_over), reverse=True)
    return cart, rows | {"advantage": advantages, "return": advantages + values}


def ppo_loss(models: dict, batch: dict, context: None, key: Array) -> Array:
    log_probs = jax.nn.log_softmax(models["policy"](batch["state"]))
    taken = jnp.take_along_axis(log_probs, batch["action"][:, None], axis=1)[:, 0]
    ratio = jnp.exp(taken - batch["log_prob"])
    advantage = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
    gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage).mean()
    value_error = jnp.mean((models["value"](batch["state"])[:, 0] - batch["return"]) ** 2)
    return 0.25 * value_error - gain


def train(key: Array) -> Model:
    """A whole run, from fresh weights to a policy."""
    updates = EPOCHS * CARTS * HORIZON // BATCH  # For each rollout.
    lr = optax.linear_schedule(LR, 0, ROLLOUTS * updates)
    learner = mlpfit.core.learner(objective=ppo_loss, lr=lr, clip_norm=0.5)

    def rollout(carry: tuple, key: Array) -> tuple[tuple, None]:
        state, carts = carry
        play_key, order_key = random.split(key)
        collect_all = jax.vmap(collect, in_axes=(None, 0, 0))
        carts, rows = collect_all(state.model, carts, random.split(play_key, CARTS))
        # Each epoch takes all the rows in a new order, a batch for each update.
        epochs = jnp.tile(jnp.arange(CARTS * HORIZON), (EPOCHS, 1))
        order = random.permutation(order_key, epochs, axis=1, independent=True)
        picks = order.reshape(updates, BATCH)
        batches = jax.tree.map(lambda field: jax.lax.collapse(field, 0, 2)[picks], rows)
        state, _ = jax.lax.scan(learner.step, state, batches)
        return (state, carts), None

    policy_key, value_key, state_key, carts_key, run_key = random.split(key, 5)
    models = {"policy": POLICY.reinit(policy_key), "value": VALUE.reinit(value_key)}
    carry = learner.init(models, state_key), jax.vmap(reset)(random.split(carts_key, CARTS))
    (state, _), _ = jax.lax.scan(rollout, carry, random.split(run_key, ROLLOUTS))
    return state.model["policy"]


def greedy_return(policy: Model, key: Array) -> Array:
    """The steps that one episode lasts, when the likelier action is always taken."""

    def act(cart: Cart, _: None) -> tuple[Cart, Array]:
        return push(cart, policy(cart.state).argmax())

    _, failed = jax.lax.scan(act, reset(key), length=TIME_LIMIT)
    return jnp.where(failed.any(), failed.argmax() + 1, TIME_LIMIT)


def train_and_test(key: Array) -> tuple[Model, Array]:
    train_key, test_key = random.split(key)
    policy = train(train_key)
    returns = jax.vmap(greedy_return, (None, 0))(policy, random.split(test_key, TEST_EPISODES))
    return policy, returns.mean()


policies, returns = jax.jit(jax.vmap(train_and_test))(random.split(random.key(args.seed), SEEDS))
print("Greedy return of each seed:", *(f"{value:.1f}" for value in returns))

# Each leaf of `policies` has a first axis of seeds.
best = mlpfit.Net.from_flax(jax.tree.map(lambda leaf: leaf[returns.argmax()], policies))
best.save(args.out, plain=True)
print(f"Saved the best, with {returns.max():.1f}, as {args.out}")
