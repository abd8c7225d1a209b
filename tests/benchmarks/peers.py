"""The same fit in other libraries, each set up as its experts would.

Each function takes sizes and a batch size, and gives `fit(weights, x, y, epochs) -> weights`: a
fresh Adam on mean squared error, shuffled. What can be kept between fits is kept.
"""

import warnings
from functools import partial
from itertools import pairwise

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from mlpfit.training.devices import options_for_loops

LR, EPSILON = 1e-3, 1e-7
MAX_FLAT_WEIGHTS = 2**14
UNROLL = 4


def torch_net(sizes, device):
    import torch

    linears = [torch.nn.Linear(*pair) for pair in pairwise(sizes)]
    layers = [part for linear in linears for part in (linear, torch.nn.ReLU())]
    return torch.nn.Sequential(*layers[:-1]).to(device)


def torch_device():
    """The card, if JAX is on one. A build of PyTorch that cannot use it then raises."""
    return "cuda" if jax.default_backend() == "gpu" else "cpu"


def pytorch(sizes, batch_size, precision="highest", graphs=False):
    import torch

    device = torch_device()
    net = torch_net(sizes, device)
    adam = torch.optim.Adam(net.parameters(), LR, eps=EPSILON, fused=True, capturable=graphs)
    captured = {}

    def step(x, y):
        adam.zero_grad()
        if precision == "bfloat16":
            with torch.autocast(device, torch.bfloat16, cache_enabled=False):
                loss = torch.nn.functional.mse_loss(net(x), y)
        else:
            loss = torch.nn.functional.mse_loss(net(x), y)
        loss.backward()
        adam.step()

    def capture():
        x, y = (torch.zeros(batch_size, n, device=device) for n in (sizes[0], sizes[-1]))
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                step(x, y)
        torch.cuda.synchronize()
        captured.update(x=x, y=y, graph=torch.cuda.CUDAGraph())
        with torch.cuda.graph(captured["graph"]):
            step(x, y)

    def fit(weights, x, y, epochs):
        torch.set_float32_matmul_precision("highest" if precision == "highest" else "high")
        if graphs and not captured:
            capture()
        with torch.no_grad():
            for linear, (kernel, bias) in zip(net[::2], weights, strict=True):
                linear.weight.copy_(torch.tensor(kernel.T))
                linear.bias.copy_(torch.tensor(bias))
            for state in adam.state.values():
                for tensor in state.values():
                    tensor.zero_()
        x, y = torch.from_numpy(x).to(device), torch.from_numpy(y).to(device)
        for _ in range(epochs):
            for rows in torch.randperm(len(x), device=device).split(batch_size):
                if graphs and len(rows) == batch_size:
                    torch.index_select(x, 0, rows, out=captured["x"])
                    torch.index_select(y, 0, rows, out=captured["y"])
                    captured["graph"].replay()
                else:
                    step(x.index_select(0, rows), y.index_select(0, rows))
        return [(p.weight.numpy(force=True).T, p.bias.numpy(force=True)) for p in net[::2]]

    return fit


def keras(sizes, batch_size, **options):
    import keras

    layers = [keras.layers.Dense(units, "relu") for units in sizes[1:-1]]
    net = keras.Sequential([keras.Input(sizes[:1]), *layers, keras.layers.Dense(sizes[-1])])
    net.compile(keras.optimizers.Adam(LR, epsilon=EPSILON), "mse", **options)
    net.optimizer.build(net.trainable_variables)
    fresh = [variable.numpy() for variable in net.optimizer.variables]

    def fit(weights, x, y, epochs):
        net.set_weights([array for pair in weights for array in pair])
        net.optimizer.set_weights(fresh)
        net.fit(x, y, batch_size, epochs, verbose=0)
        return [layer.get_weights() for layer in net.layers]

    return fit


def scikit_learn(sizes, batch_size):
    from sklearn.neural_network import MLPRegressor

    class FromWeights(MLPRegressor):
        def _init_coef(self, fan_in, fan_out, dtype):
            return tuple(np.array(array, order="C") for array in next(self.weights))

    def fit(weights, x, y, epochs):
        net = FromWeights()
        net.set_params(hidden_layer_sizes=sizes[1:-1], alpha=0, batch_size=batch_size)
        net.set_params(max_iter=epochs, learning_rate_init=LR, epsilon=EPSILON)
        net.weights = iter(weights)
        with warnings.catch_warnings(action="ignore"):
            net.fit(x, y[:, 0] if sizes[-1] == 1 else y)
        return list(zip(net.coefs_, net.intercepts_, strict=True))

    return fit


class Mlp(nn.Module):
    sizes: tuple
    precision: str = "highest"

    @nn.compact
    def __call__(self, x):
        dense = partial(nn.Dense, precision="highest" if self.precision == "highest" else "high")
        dtype = jnp.bfloat16 if self.precision == "bfloat16" else None
        for units in self.sizes[1:-1]:
            x = nn.relu(dense(units, dtype=dtype)(x))
        return dense(self.sizes[-1])(x)


def flax_params(weights):
    return {"params": {f"Dense_{i}": {"kernel": k, "bias": b} for i, (k, b) in enumerate(weights)}}


def flax_weights(params):
    return [(p["kernel"], p["bias"]) for p in jax.device_get(params)["params"].values()]


def flax_epoch(sizes, batch_size, precision="highest", unroll=1):
    """Gives `start(params)` and `epoch(carry, x, y, order)`, a scan that gathers its own batches.

    A small net's Adam works on one flat vector.
    """
    net, adam = Mlp(tuple(sizes), precision), optax.adam(LR, eps=EPSILON)
    if sum(a * b for a, b in pairwise(sizes)) <= MAX_FLAT_WEIGHTS:
        adam = optax.flatten(adam)

    def epoch(carry, x, y, order):
        def step(carry, rows):
            params, state = carry
            inputs, targets = (a.at[rows].get(mode="promise_in_bounds") for a in (x, y))
            grads = jax.grad(lambda p: jnp.mean((net.apply(p, inputs) - targets) ** 2))(params)
            updates, state = adam.update(grads, state)
            return (optax.apply_updates(params, updates), state), None

        whole = len(order) - len(order) % batch_size
        carry, _ = jax.lax.scan(step, carry, order[:whole].reshape(-1, batch_size), unroll=unroll)
        return step(carry, order[whole:])[0] if whole < len(order) else carry

    return lambda params: (params, adam.init(params)), epoch


def capturing():
    """The options with which mlpfit has a card run a whole loop, so that a peer has them too."""
    return options_for_loops(jax.devices()[:1])


def flax(sizes, batch_size, precision="highest", unrolled=False):
    """One jitted scan over each epoch, which compiles again for each new number of rows.

    The data lies on the device. The host shuffles the next epoch meanwhile.
    """
    start, epoch = flax_epoch(sizes, batch_size, precision, UNROLL if unrolled else 1)
    start = jax.jit(start)
    epoch = jax.jit(epoch, donate_argnums=0, compiler_options=capturing() if unrolled else None)

    def fit(weights, x, y, epochs):
        carry, rng = start(flax_params(weights)), np.random.default_rng(0)
        x, y = jax.device_put((x, y))
        for _ in range(epochs):
            carry = epoch(carry, x, y, rng.permutation(len(x)))
        return flax_weights(carry[0])

    return fit


def flax_many(sizes, batch_size):
    """That scan under `vmap`, shuffled on the device. Its weights have a first axis of members."""
    start, epoch = flax_epoch(sizes, batch_size)
    start = jax.jit(jax.vmap(start))

    @partial(jax.jit, donate_argnums=0, compiler_options=capturing())
    def epoch_of_all(carry, x, y, number):
        def of_one(carry, key):
            return epoch(carry, x, y, jax.random.permutation(key, len(x)))

        members = len(jax.tree.leaves(carry)[0])
        return jax.vmap(of_one)(carry, jax.random.split(jax.random.key(number), members))

    def fit(weights, x, y, epochs):
        carry, (x, y) = start(flax_params(weights)), jax.device_put((x, y))
        for number in range(epochs):
            carry = epoch_of_all(carry, x, y, number)
        return flax_weights(carry[0])

    return fit
