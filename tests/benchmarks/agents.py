"""One update of SAC: an actor, twin critics, a temperature and the critics' targets.

All contenders start from the same weights and make the same update, in the order of CleanRL's: the
critics, the actor, and then the temperature from a fresh action. Each is given NumPy arrays, and
has its critics' loss read.
"""

import copy
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import mlpfit
from benchmarks.acting import repeated
from benchmarks.measuring import is_wanted, race, report
from benchmarks.peers import torch_device
from benchmarks.sac import (
    ACTIONS,
    HALF_LOG_2_PI,
    LOG_STD_RANGE,
    LOSSES,
    LR,
    TARGET_ENTROPY,
    TAU,
    Agent,
)
from mlpfit import Model

CRITIC_PARTS = "critics", "critics_target"


def stack(trees):
    return jax.tree.map(lambda *each: jnp.stack(each), *trees)


def mapped(apply, stacked):
    return lambda x: jax.vmap(apply, (0, None))(stacked, x)


def with_mlpfit(agent):
    trainer = mlpfit.Trainer(
        agent.nets(), objective=LOSSES, lr=LR, targets={"critics": TAU}, seed=0
    )
    batch = agent.batch()
    return lambda: trainer.step(batch).metrics["critics/loss"]


class Mlp(nn.Module):
    width: int
    outputs: int
    has_norm: bool = False

    @nn.compact
    def __call__(self, x):
        for i in range(2):
            x = nn.Dense(self.width, precision="highest")(x)
            x = nn.relu(nn.LayerNorm(1e-5, name=f"Dense_{i}_norm")(x) if self.has_norm else x)
        return nn.Dense(self.outputs, precision="highest")(x)


def by_hand(agent, *, stacked):
    """One jitted call that donates its state, with the critics in a list or under `vmap`."""
    actor, critic = Mlp(agent.width, 2 * ACTIONS), Mlp(agent.width, 1, bool(agent.norm))
    nets, adam, batch = agent.nets(), optax.adam(LR), agent.batch()
    critics = [net.to_flax().params for net in nets["critics"]]
    if stacked:
        critics = stack(critics)
    params = {"actor": nets["actor"].to_flax().params, "critics": critics}
    params = jax.tree.map(
        jnp.array, params | {"critics_target": critics, "log_alpha": np.float32(0)}
    )
    carry = [params, {part: adam.init(params[part]) for part in LOSSES}, jax.random.key(0)]

    def apply(module, own, x):
        return module.apply({"params": own}, x)

    def as_critics(own):
        if stacked:
            return mapped(partial(apply, critic), own)
        return [partial(apply, critic, one) for one in own]

    def as_models(params):
        critics = {part: as_critics(params[part]) for part in CRITIC_PARTS}
        return params | critics | {"actor": partial(apply, actor, params["actor"])}

    def update(params, states, key, batch):
        key, *keys = jax.random.split(key, 4)
        found = {}
        for (part, loss), own_key in zip(LOSSES.items(), keys, strict=True):

            def loss_of(own, params=params, part=part, loss=loss, key=own_key):
                return loss(as_models(params | {part: own}), batch, None, key)

            found[part], grads = jax.value_and_grad(loss_of)(params[part])
            updates, states[part] = adam.update(grads, states[part])
            params = params | {part: optax.apply_updates(params[part], updates)}
        targets = optax.incremental_update(params["critics"], params["critics_target"], TAU)
        return params | {"critics_target": targets}, states, key, found["critics"]

    compiled = jax.jit(update, donate_argnums=(0, 1))

    def body():
        *carry[:], loss = compiled(*carry, batch)
        return float(loss)

    return body


def torch_module(net):
    import torch

    modules = []
    for layer, (kernel, bias) in zip(net.layers, net.weights, strict=True):
        linear = torch.nn.Linear(*kernel.shape)
        linear.load_state_dict({"weight": torch.tensor(kernel.T), "bias": torch.tensor(bias)})
        modules.append(linear)
        if layer.norm:
            modules.append(torch.nn.LayerNorm(layer.units))
        if layer.activation == "relu":
            modules.append(torch.nn.ReLU())
    return torch.nn.Sequential(*modules).to(torch_device())


def with_torch(agent):
    """With fused Adam, no gradient that it does not use, and the targets moved in one call."""
    import torch

    torch.set_float32_matmul_precision("highest")
    nets, arrays, device = agent.nets(), agent.batch(), torch_device()
    actor = torch_module(nets["actor"])
    critics = torch.nn.ModuleList(map(torch_module, nets["critics"]))
    targets = copy.deepcopy(critics).requires_grad_(False)
    log_alpha = torch.zeros((), requires_grad=True, device=device)
    params = {
        "critics": [*critics.parameters()],
        "actor": [*actor.parameters()],
        "log_alpha": [log_alpha],
    }
    adams = {part: torch.optim.Adam(own, LR, fused=True) for part, own in params.items()}
    target_params = [*targets.parameters()]

    def sample(state):
        mean, log_std = actor(state).chunk(2, dim=1)
        log_std, noise = log_std.clamp(*LOG_STD_RANGE), torch.randn_like(mean)
        action = torch.tanh(mean + log_std.exp() * noise)
        log_prob = -0.5 * noise**2 - log_std - HALF_LOG_2_PI - torch.log(1 - action**2 + 1e-6)
        return action, log_prob.sum(1)

    def values(critics, state, action):
        x = torch.cat([state, action], 1)
        return torch.stack([critic(x)[:, 0] for critic in critics])

    def descend(part, loss):
        adams[part].zero_grad()
        loss.backward(inputs=params[part])
        adams[part].step()

    def body():
        batch = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
        with torch.no_grad():
            alpha, (action, log_prob) = log_alpha.exp(), sample(batch["next_state"])
            future = values(targets, batch["next_state"], action).amin(0) - alpha * log_prob
            y = batch["reward"] + batch["discount"] * future
        loss = (values(critics, batch["state"], batch["action"]) - y).square().mean(1).sum()
        descend("critics", loss)
        action, log_prob = sample(batch["state"])
        descend(
            "actor", (alpha * log_prob - values(critics, batch["state"], action).amin(0)).mean()
        )
        with torch.no_grad():
            _, log_prob = sample(batch["state"])
        descend("log_alpha", -log_alpha * (log_prob.mean() + TARGET_ENTROPY))
        with torch.no_grad():
            torch._foreach_lerp_(target_params, params["critics"], TAU)
        return loss.item()

    return body


def update(agent, times):
    bodies = {
        "mlpfit": with_mlpfit(agent),
        "Flax by hand": by_hand(agent, stacked=False),
        "Flax by hand, stacked": by_hand(agent, stacked=True),
    }
    if is_wanted("PyTorch"):
        bodies["PyTorch"] = with_torch(agent)
    critics = "critics with layer norms" if agent.norm else "critics"
    title = f"SAC update: {agent.width}-{agent.width} actor and {critics}, {agent.rows} rows"
    report(title, repeated(times, **bodies), per=times, loss=float)


def ten_critics():
    """Each round's objectives are new functions, so everything is traced and compiled again."""
    agent = Agent(64, 256, "layer", critics=10)
    nets, batch = agent.nets(), agent.batch()

    def as_list(_):
        losses = {part: partial(loss) for part, loss in LOSSES.items()}
        return mlpfit.Trainer(nets, objective=losses, targets={"critics": TAU}).step(batch)

    def as_one_model(_):
        def under_vmap(loss, models, *rest):
            critics = {part: mapped(Model.__call__, models[part]) for part in CRITIC_PARTS}
            return loss(models | critics, *rest)

        losses = {part: partial(under_vmap, loss) for part, loss in LOSSES.items()}
        learner = mlpfit.core.learner(objective=losses, targets={"critics": TAU})
        critics = stack([net.to_flax() for net in nets["critics"]])
        models = nets | {"actor": nets["actor"].to_flax(), "critics": critics}
        state = jax.jit(learner.init)(models, jax.random.key(0))
        return jax.block_until_ready(jax.jit(learner.step)(state, batch))

    timings = race({"mlpfit": as_list, "one stacked model": as_one_model}, rounds=3)
    report("first SAC update, with compiling: a list of ten critics", timings)


def polyak():
    nets = [mlpfit.init([4, 120, 84, 2], seed=seed) for seed in (0, 1)]
    models = [net.to_flax() for net in nets]
    timings = repeated(
        2000,
        mlpfit=lambda: jax.block_until_ready(mlpfit.polyak(*models, tau=TAU)),
        on_nets=lambda: mlpfit.polyak(*nets, tau=TAU),
    )
    report(f"polyak: on the models of {nets[0]}", timings, per=2000)


ROWS = {
    "sac": partial(update, Agent(64, 128, None), times=300),
    "sac-wide": partial(update, Agent(256, 256, "layer"), times=50),
    "ten-critics": ten_critics,
    "polyak": polyak,
}
