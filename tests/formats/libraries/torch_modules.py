"""Modules as people write them, for the tests of `from_torch` and of PyTorch's ONNX files."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

WIDTH = 4
PLACES = torch.tensor([5, 0, 0, 1, 2, 3])


def trained(module):
    """With every parameter and statistic away from where it starts."""
    random = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if name.endswith("running_var"):
                tensor.uniform_(0.01, 2, generator=random)
            elif name.endswith(("weight", "bias", "running_mean")):
                tensor.normal_(0, 0.7, generator=random)
    return module


class Between(nn.Module):
    """A function of the values and of this module, between two layers."""

    def __init__(self, function):
        super().__init__()
        self.last, self.inner = nn.Linear(6, 3), nn.Linear(6, 6)  # Not in the order of their use
        self.first, self.function = nn.Linear(WIDTH, 6), function
        self.weight, self.bias = nn.Parameter(torch.ones(6)), nn.Parameter(torch.zeros(6))

    def forward(self, x):
        return self.last(self.function(self.first(x), self))


class Normalized(nn.Module):
    """A policy with its observations' statistics and its actions' range."""

    def __init__(self, mean=(1.0, -2, 30, 0), clip=None):
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("variance", torch.tensor([0.5, 4, 100, 1e-4]))
        self.clip, self.layers = clip, around(nn.ReLU())

    def forward(self, x):
        x = torch.as_tensor(x, dtype=torch.float32)
        x = x.unsqueeze(0) if x.dim() == 1 else x.view(x.size(0), -1)
        x = (x - self.mean) / torch.sqrt(self.variance + 1e-8)
        x = x if self.clip is None else x.clamp(-self.clip, self.clip)
        return torch.tanh(self.layers(x)) * torch.tensor([2.0, 1, 0.5]) + 1


class Head(nn.Module):
    """It keeps part of its layer, as a policy keeps the means and not the spreads."""

    def __init__(self, keep):
        super().__init__()
        self.layer, self.keep = nn.Linear(6, 6), keep

    def forward(self, x):
        return torch.tanh(self.keep(self.layer(x.relu())))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 9), nn.GELU(), nn.Linear(9, 6))

    def forward(self, x):
        return x + self.layers(x)


def around(*middle, bias=True):
    return nn.Sequential(nn.Linear(WIDTH, 6, bias), *middle, nn.Linear(6, 3))


def added_in_place(x, own):
    y = own.inner(x)
    y += x
    return y.relu_()


def layer_norm(x, own):
    mean, variance = x.mean(-1, keepdim=True), x.var(-1, unbiased=False, keepdim=True)
    return own.weight * (x - mean) / torch.sqrt(variance + 3e-4) + own.bias


ACTIVATIONS = [
    *(nn.ReLU(inplace=True), nn.ReLU6(), nn.LeakyReLU(), nn.LeakyReLU(0.3), nn.PReLU(), nn.ELU()),
    *(nn.CELU(0.5), nn.SELU(), nn.Sigmoid(), nn.Hardsigmoid(), nn.Tanh(), nn.Hardtanh(-2, 0.5)),
    *(nn.Softplus(), nn.Softplus(2), nn.Softsign(), nn.SiLU(), nn.Mish(), nn.LogSigmoid()),
    *(nn.GELU(), nn.GELU("tanh"), nn.Softmax(1), nn.LogSoftmax(-1), nn.Identity()),
]
FUNCTIONS = {
    "swish": lambda x, own: x * torch.sigmoid(x),
    "quick gelu": lambda x, own: x * torch.sigmoid(1.702 * x),
    "gelu": lambda x, own: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))),
    "gelu_new": lambda x, own: x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))) / 2,
    "leaky": lambda x, own: torch.max(x, 0.15 * x),
    "where": lambda x, own: torch.where(x > 0, x, torch.exp(x) - 1),
    "siren": lambda x, own: torch.sin(3 * x),
    "floor": lambda x, own: x.clamp(min=-0.5),
    "ceiling": lambda x, own: 1 - torch.minimum(x, torch.tensor(0.5)),
    "layer norm": layer_norm,
    "rms norm": lambda x, own: x * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-3) * own.weight,
    "link": lambda x, own: x + 0.5 * F.relu(own.inner(x)),
    "link in place": added_in_place,
    "post norm": lambda x, own: F.layer_norm(x + own.inner(x), [6], own.weight, own.bias),
    "shared": lambda x, own: own.inner(F.tanh(own.inner(x))),
    "far clip": lambda x, own: (40 * x).clamp(-100, 100) / 40,
    "clip of each": lambda x, own: torch.clamp(x, -torch.arange(6.0), torch.tensor([1.0, 50] * 3)),
    "reordered": lambda x, own: torch.softmax(x, 1).index_select(1, PLACES),
    "one group": lambda x, own: torch.cat([x.relu()], -1),
    "log probabilities": lambda x, own: x - x.logsumexp(-1, keepdim=True),
    "matmul": lambda x, own: F.dropout(x @ own.inner.weight.T, 0.5, own.training),
}
HALVES = {
    "chunk": lambda y: y.chunk(2, dim=-1)[0],
    "last chunk": lambda y: y.chunk(3, dim=1)[2],
    "split": lambda y: torch.split(y, [2, 4], dim=1)[1],
    "slice": lambda y: y[..., 1::2],
    "flip": lambda y: y.flip(-1),
    "narrow": lambda y: y.narrow(1, 1, 3),
    "pairs": lambda y: y.view(-1, 3, 2)[:, :, 0],
}
MODULES = {
    **{name: nn.Sequential(around()[0], Head(keep)) for name, keep in HALVES.items()},
    "far clip of inputs": nn.Sequential(nn.Hardtanh(0, 1e6), around()),
    **{repr(activation): around(activation) for activation in ACTIVATIONS},
    **{name: Between(function) for name, function in FUNCTIONS.items()},
    "one layer": nn.Linear(WIDTH, 2, bias=False),
    "layer norms": nn.Sequential(nn.LayerNorm(WIDTH), around(nn.LayerNorm(6, 0.01), nn.Tanh())),
    "bare norm": around(nn.ReLU(), nn.LayerNorm(6, elementwise_affine=False)),
    "rms norms": around(nn.RMSNorm(6), nn.ReLU(), nn.RMSNorm(6, 0.1)),
    "batch norm before": around(nn.BatchNorm1d(6, 0.1), nn.ReLU(), nn.Dropout(0.25), bias=False),
    "batch norm after": around(nn.ReLU(), nn.BatchNorm1d(6, affine=False), nn.Dropout(0.25)),
    "batch norm at ends": nn.Sequential(
        nn.Flatten(), nn.BatchNorm1d(WIDTH), around(nn.ReLU()), nn.Tanh(), nn.BatchNorm1d(3)
    ),
    "blocks": around(Block(), Block(), nn.LayerNorm(6)),
    "weight norm": around(nn.ReLU(), parametrizations.weight_norm(nn.Linear(6, 6)), nn.ReLU()),
    "normalized": Normalized(),
    "clipped": Normalized(clip=1.5),
    "far from 0": Normalized(mean=(1e4, 0, 0, 50)),
}
